"""Split an agent file into front matter and body, and remember the line of every key."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.config.fields import LABEL_PREFIX, RUN_VARIABLE, TRIGGER_PREFIX
from treadle.config.yaml_values import Keys, YamlReader
from treadle.core.errors import ConfigError
from treadle.util import front_matter
from treadle.util.front_matter import InvalidYaml
from treadle.util.interpolation import Reference, from_environment, interpolate
from treadle.util.text import decode

_LARGEST_FILE = 1_000_000
_LARGEST_FRONT_MATTER = 64_000
_MOST_VALUES = 20_000
_OF_NUMBERS = ("context_window", "limits", "next_run", "price", "rate")  # where 010 is ten, and not text
IN_A_FOLDER = ("agent.md", "agent.json")  # a folder with one of these is an agent

_NOT_AGENTS = {"readme", "changelog", "license", "contributing", "skill", "agents", "claude"}
_RETYPED_OPENING = re.compile(
    r"\s*-?[\u2013\u2014][-\u2013\u2014]*\s*\n(?:name|model|tools|permissions):", re.I
)
# Claude Code takes a description with ': ' in it, and writes examples in it with no indentation.
_DESCRIPTION = re.compile(
    r"""^(description: +)([^\s"'|>](?:(?s:.*)</example>)?.*(?:\n +(?![\w-]+:\s)\S.*)*)""", re.MULTILINE | re.I
)
_REFERENCE = re.compile(r"\$?\$\{[^{}\n]*\}")
# YAML gives meaning to the braces and colons of ${VAR:-x}, so the parser sees private-use characters instead.
_ESCAPE = str.maketrans("{}:,[]#", "\ue000\ue001\ue002\ue003\ue004\ue005\ue006")
_UNESCAPE = {code: plain for plain, code in _ESCAPE.items()}


class InAnotherFile(ConfigError):
    """A mistake that is not in the agent's file, and says where it is."""


@dataclass
class Document:
    path: Path
    body: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[Keys, int] = field(default_factory=dict)
    named: bool = False  # its top keys are names that the user chose
    rules: dict[str, int] = field(default_factory=dict)  # the line of each, as they have no keys
    warnings: list[str] = field(default_factory=list)
    prefers_model: bool = False  # its model was named for another program, so its parent's may stand in

    def error(self, keys: Keys, error: ConfigError) -> ConfigError:
        """`error` with its place: the rule, item or innermost key that it quotes, or else `keys`."""
        message = str(error)
        if message.startswith(f"{self.path}:") or isinstance(error, InAnotherFile):
            return error
        quoted = re.search(r"['`]([\w-]+)['`]", message)
        below = (
            line
            for path, line in self.lines.items()
            if quoted and path[: len(keys)] == keys and str(path[-1]).lower() == quoted[1].lower()
        )
        rule = (line for text, line in self.rules.items() if message.startswith(f"{text!r} "))
        item = re.search(r"`(\w+)\[(\d+)\]`", message)
        line = (
            next(rule, None)
            or (item and self.lines.get((*keys, item[1], int(item[2]))))
            or next(below, None)
            or self.lines.get(keys)
        )
        return ConfigError(f"{self.path}:{line}: {message}" if line else f"{self.path}: {message}")


def is_agent_file(file: Path) -> bool:
    return file.suffix.lower() == ".md" and file.name[0] not in "._" and file.stem.lower() not in _NOT_AGENTS


def name_of(stem: str) -> str:
    return re.sub(r"[^\w .-]+", "-", stem).strip(" .-")[:64] or "agent"


def read_text(path: Path, what: str) -> str:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a file, so it cannot be {what}.")
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {what} {path}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{path} is too large for {what}: the limit is {_LARGEST_FILE:,} bytes.")
    return decode(data, path)


def read(path: Path) -> Document:
    document = _split(path)
    if not (document.body or document.values):
        document.warnings.append(f"{path} is empty, so this agent has no instructions and no tools.")
    return document


def _split(path: Path) -> Document:
    text = read_text(path, "the agent file")
    if (front := front_matter.split(text)) is None:
        if re.search(r"^[ \t]*---[ \t]*\n(?:name|model|tools|permissions):", text, re.MULTILINE | re.I):
            raise ConfigError(f"{path}:1: front matter must come first. Move this text below it.")
        if _RETYPED_OPENING.match(text):
            raise ConfigError(
                f"{path}:1: front matter starts with three hyphens, '---', and not a long dash."
            )
        return Document(path, text.strip())
    if front.yaml is None:
        raise ConfigError(
            f"{path}:{front.lines_before or 1}: the front matter never ends. Close it with a line of '---'."
        )
    return with_values(Document(path, front.body), front.yaml, front.lines_before)


def with_values(document: Document, front: str, before: int = 0) -> Document:
    """Fill a document from YAML that starts after `before` lines of its file."""

    def key(above: Keys, written: str) -> str:
        """Treadle's own keys may have any spelling, so `Deny` and `deny` are one key."""
        is_ours = above in ((), ("permissions",)) and not document.named
        return written.lower().replace("-", "_") if is_ours else written.translate(_UNESCAPE)

    reader = YamlReader(document.path, "the front matter", _MOST_VALUES, before, key, _text)
    if not isinstance(values := _read_as_typed(reader, front), dict | None):
        raise ConfigError(f"{document.path}:{before + 1}: front matter is lines of 'key: value'.")
    document.values, document.lines = values or {}, reader.lines
    for keys, text in reader.written.items():
        if keys[:1] == ("permissions",):
            document.rules.setdefault(expand(text, lenient=True), reader.lines[keys])
    return document


def expand(value: Any, *, lenient: bool) -> Any:
    """Fill in `${VAR}` and `${VAR:-default}`. `$${VAR}` stays as `${VAR}`."""

    def fill(reference: Reference) -> str:
        name = reference.name
        if reference.scope or name == "/":  # only an MCP config has these
            return reference.escape + reference.text
        if reference.escape or name == RUN_VARIABLE or name.startswith((TRIGGER_PREFIX, LABEL_PREFIX)):
            return reference.text
        found = from_environment(name, reference.default)
        if found is None and not lenient:
            hint = f"If it is no secret, you can give a default: ${{{name}:-value}}."
            raise ConfigError(f"{name} is not set. Set it in the environment. {hint}")
        return reference.text if found is None else found

    if isinstance(value, dict):
        return {key: expand(each, lenient=lenient) for key, each in value.items()}
    if isinstance(value, list):
        return [expand(each, lenient=lenient) for each in value]
    return interpolate(value, fill) if isinstance(value, str) else value


def _read_as_typed(reader: YamlReader, front: str) -> Any:
    if len(front) > _LARGEST_FRONT_MATTER:
        raise ConfigError(
            f"{reader.path}: the front matter is longer than {_LARGEST_FRONT_MATTER:,} characters."
        )
    front = _REFERENCE.sub(lambda found: found[0].translate(_ESCAPE), front)
    front = front_matter.plain_spaces(front)
    with suppress(InvalidYaml):
        return reader.read(front)
    front = front.replace("\t", "  ")  # YAML forbids tabs where people type them
    with suppress(InvalidYaml):
        return reader.read(front)
    front = _DESCRIPTION.sub(_quoted, front, count=1)
    try:
        return reader.read(front)
    except InvalidYaml as error:
        line = reader.lines_before + 1 + min(error.line_in(front), max(0, front.count("\n") - 1))
        fix = "Check the indentation, and put quotes around a value that holds ': ' or starts with '*'."
        if error.position is not None:
            fix = "Delete that character, which an editor may not show."
        raise ConfigError(f"{reader.path}:{line}: this is not valid YAML: {error}. {fix}") from None


def _quoted(found: re.Match[str]) -> str:
    """With its line breaks after it, so that every other key stays on its line."""
    text = " ".join(found[2].split()).replace("'", "''")
    return f"{found[1]}'{text}'" + "\n" * found[2].count("\n")


def _text(keys: Keys, written: str) -> str:
    if keys and keys[0] in _OF_NUMBERS:
        written = re.sub(r"^0+(?=\d)", "", written)
    return written.translate(_UNESCAPE)
