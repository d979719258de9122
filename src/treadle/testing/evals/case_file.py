"""The values of a case file, each with its line."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.config.document import read_text
from treadle.config.yaml_values import Keys, YamlReader
from treadle.core.errors import ConfigError
from treadle.util.front_matter import InvalidYaml, plain_spaces

_MOST_VALUES = 200_000


@dataclass
class CaseFile:
    """With no path, the cases were given in Python."""

    path: Path | None = None
    values: Any = None
    lines: dict[Keys, int] = field(default_factory=dict)
    written: dict[Keys, str] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path()

    def place(self, keys: Keys) -> str:
        if self.path is None:
            return "cases" + "".join(f"[{key!r}]" for key in keys)
        return f"{self.path}:{self.lines.get(keys, 1)}"

    def error(self, keys: Keys, message: object) -> ConfigError:
        return ConfigError(f"{self.place(keys)}: {message}")


def read(path: Path) -> CaseFile:
    return parse(read_text(path, "the case file"), path)


def parse(text: str, path: Path) -> CaseFile:
    if_twice = "Keep one, or start a new case with '- '."
    reader, text = YamlReader(path, "a case file", _MOST_VALUES, if_twice=if_twice), plain_spaces(text)
    try:
        return CaseFile(path, reader.read(text), reader.lines, reader.written)
    except InvalidYaml as error:
        line = error.line_in(text)
        raise ConfigError(f"{path}:{line + 1}: this is not valid YAML: {error}. {_fix(text, line)}") from None


def _fix(text: str, line: int) -> str:
    if re.match(r" *\t", wrong := "".join(text.split("\n")[line : line + 1])):
        return "Indent with spaces, not tabs."
    if wrong.startswith("```"):
        return "Remove the Markdown fence around it."
    return "Check the indentation, and put quotes around a value that holds ': '."
