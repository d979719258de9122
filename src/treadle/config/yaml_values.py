"""YAML that people write, as plain values with the line of each, within limits of depth and size."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError
from treadle.util import front_matter

DEEPEST = 20

Keys = tuple[str | int, ...]  # the way to a value


@dataclass
class YamlReader:
    path: Path
    what: str  # as errors name the text, such as "the front matter"
    most_values: int  # aliases can make a small file stand for a huge one
    lines_before: int = 0
    key: Callable[[Keys, str], str] = lambda above, written: written
    text: Callable[[Keys, str], str] = lambda keys, written: written
    if_twice: str = "Keep one."
    lines: dict[Keys, int] = field(default_factory=dict)
    written: dict[Keys, str] = field(default_factory=dict)  # each scalar as typed, since 1.50 may be text

    def read(self, yaml: str) -> Any:
        """Raises `InvalidYaml` for bad syntax, for which the caller knows the likely cause."""
        try:
            node = front_matter.nodes(yaml)
        except RecursionError:
            raise ConfigError(
                f"{self.path}: {self.what} is nested more than {DEEPEST} levels deep."
            ) from None
        return node and self._value(node, ())

    def _value(self, node: Any, keys: Keys) -> Any:
        self.lines.setdefault(keys, self._line(node))
        if len(keys) > DEEPEST or len(self.lines) > self.most_values:
            limits = f"{DEEPEST} levels and {self.most_values:,} values"
            raise self._error(node, f"{self.what} may hold at most {limits}.")
        if node.id == "scalar":
            self.written[keys] = self.text(keys, _characters(node))
            return _scalar(self.written[keys], str(node.tag).rpartition(":")[2])
        if node.id == "sequence":
            return [self._value(item, (*keys, index)) for index, item in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if key_node.id != "scalar":
                raise self._error(key_node, "a key must be a word. Put quotes around this value.")
            if (key := self.key(keys, _characters(key_node))) in mapping:
                first = self.lines[(*keys, key)]
                raise self._error(key_node, f"'{key}' was already given on line {first}. {self.if_twice}")
            self.lines[(*keys, key)] = self._line(key_node)
            mapping[key] = self._value(value_node, (*keys, key))
        return mapping

    def _line(self, node: Any) -> int:
        return self.lines_before + 1 + int(node.start_mark.line)

    def _error(self, node: Any, message: str) -> ConfigError:
        return ConfigError(f"{self.path}:{self._line(node)}: {message}")


def _characters(node: Any) -> str:
    """JSON writes an emoji as two escapes, which the parser leaves as two halves of a character."""
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _scalar(text: str, kind: str) -> Any:
    """A date stays text, and so does a number with a leading zero, such as an account's."""
    if kind in ("int", "float") and not re.match(r"[-+]?0\d", text):
        with suppress(ValueError):
            return int(text) if kind == "int" else float(text)
    return {"null": None, "bool": text.lower() == "true"}.get(kind, text)
