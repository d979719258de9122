"""The YAML between two lines of `---` at the top of a Markdown file. The parser is imported on first use."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.nesting import DEEPEST

if TYPE_CHECKING:
    from ruamel.yaml import YAML

# Pasted text brings spaces and marks that an editor does not show.
_INVISIBLE = r"(?:[^\S\n]|[\u200b-\u200f\u2060\ufeff])"
_OPENING = re.compile(rf"(?:\n|{_INVISIBLE})*---{_INVISIBLE}*(?:\n|\Z)")
_CLOSING = re.compile(rf"^(?:---|\.\.\.){_INVISIBLE}*$", re.MULTILINE)


class FrontMatter(NamedTuple):
    yaml: str | None  # None if it is never closed
    body: str
    lines_before: int  # how many lines of the file come before the YAML


class InvalidYaml(Exception):
    def __init__(self, problem: str, line: int, position: int | None) -> None:
        super().__init__(problem)
        self._line, self.position = line, position  # a forbidden character has only a position

    def line_in(self, yaml: str) -> int:
        """From 0."""
        return self._line if self.position is None else yaml.count("\n", 0, self.position)


def split(text: str) -> FrontMatter | None:
    """None if the text does not start with front matter."""
    if (opening := _OPENING.match(text)) is None:
        return None
    lines_before = text.count("\n", 0, opening.end())
    if (closing := _CLOSING.search(text, opening.end())) is None:
        return FrontMatter(None, "", lines_before)
    return FrontMatter(text[opening.end() : closing.start()], text[closing.end() :].strip(), lines_before)


def plain_spaces(yaml: str) -> str:
    """Pasted text has no-break spaces where YAML needs plain ones."""
    return re.sub("(?m)^[ \xa0]+|(?<=[:,-])\xa0", lambda found: " " * len(found[0]), yaml)


def nodes(yaml: str) -> Any:
    """Its tree of nodes, which know their lines. Raises `InvalidYaml`, or `RecursionError`."""
    return _parsed(yaml, "safe", lambda parser: parser.compose(yaml))


def texts(yaml: str) -> Any:
    """Its values, with every scalar as text. Raises as `nodes` does."""
    return _parsed(yaml, "base", lambda parser: parser.load(yaml))


def _parsed(yaml: str, schema: str, read: Callable[["YAML"], Any]) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.error import YAMLError

    if re.search(rf"(?:[\[{{]\s*){{{DEEPEST}}}", yaml):  # the parser would take seconds to say so
        raise RecursionError
    parser = YAML(typ=schema, pure=True)
    parser.max_depth = DEEPEST
    parser.composer.warn_double_anchors = False  # YAML allows them
    try:
        return read(parser)
    except MaxDepthExceededError:
        raise RecursionError from None
    except (YAMLError, ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        line = getattr(getattr(error, "problem_mark", None), "line", 0)
        raise InvalidYaml(problem, line, getattr(error, "position", None)) from None
