"""JSON as editors write it: with comments and trailing commas."""

import json
import re
from collections import Counter
from typing import Any

from treadle.core.errors import ConfigError

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[\u00a0\u200b\ufeff]")
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[}}\]])")


class _Object(dict[str, Any]):
    """A JSON object that remembers which keys it was given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def plain(text: str) -> str:
    """Strict JSON, with everything still on its line and column."""
    return _LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text))


def _blank(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])


def parse(text: str, where: object, example: str = "{…}") -> Any:
    """Reads what `plain` returned. `example` is what an empty file should hold."""
    if not text.strip():
        raise ConfigError(f"{where}: the file is empty. It should hold {example}.")
    try:
        return json.loads(text, object_pairs_hook=_Object, strict=False)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        fix = _fix(problem, text[error.pos : error.pos + 1])
        raise ConfigError(
            f"{where}:{error.lineno}:{error.colno}: this is not JSON ({problem}). {fix}"
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{where}: a value is nested too deeply or is too long to be a setting.") from None


def _fix(problem: str, found: str) -> str:
    if found and found in "'\u2018\u2019\u201c\u201d":
        return 'Use straight double quotes (").'
    if found == "`":
        return "Remove the Markdown fence around it."
    if "escape" in problem:
        return "Write each backslash twice."
    return "Look for a missing comma, quote or bracket here or just before."


def line_of(text: str, keys: tuple[str, ...]) -> int:
    """The line of the innermost of these nested keys that can be found."""
    at = 0
    for key in keys:
        if found := re.compile(re.escape(json.dumps(key, ensure_ascii=False)) + r"\s*:").search(text, at):
            at = found.start() + 1
    return text.count("\n", 0, at) + 1
