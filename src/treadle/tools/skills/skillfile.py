"""Find and read `SKILL.md` files. The format is at https://agentskills.io/specification."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError
from treadle.core.truncation import shorten
from treadle.tools.results import clean
from treadle.util import front_matter
from treadle.util.encoding import detect_file
from treadle.util.front_matter import InvalidYaml
from treadle.util.text import decode, suggest

_MAX_BYTES = 1_000_000
_MAX_FRONT = 20_000  # characters
_MAX_DESCRIPTION = 1024
_MAX_DEPTH = 4
_BARE_VALUE = re.compile(
    r"""^([\w-]+):(?:[ \t]++|(?<=description:)[ \t]*+\n[ \t]++)([^\s|>].*(?:\n[ \t]+\S.*)*)""", re.MULTILINE
)
_QUOTED = re.compile(r"""(["']).*\1""", re.DOTALL)
_NUMBER_SIGN = re.compile(r"""^description:[ \t]+[^\s"'|>].* #\S""", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    file: Path


def find_skills(paths: Iterable[str | os.PathLike[str]], warn: Callable[[str], None]) -> dict[str, Skill]:
    """A faulty skill is left out with a warning, so that the others still work. The first of a name wins."""
    skills: dict[str, Skill] = {}
    seen: set[str] = set()
    for path in (Path(path).expanduser().absolute() for path in paths):
        if not path.exists():
            raise ConfigError(f"There are no skills at {path}: it does not exist.")
        for file in _files(path, seen, warn, 0) if path.is_dir() else [path]:
            try:
                skill = _read(file, warn)
            except ConfigError as error:
                warn(f"A skill was left out. {error}")
                continue
            if skill.name in skills:
                warn(f"A skill was left out. {file}: '{skill.name}' is taken by {skills[skill.name].file}.")
            skills.setdefault(skill.name, skill)
    return skills


def _files(folder: Path, seen: set[str], warn: Callable[[str], None], depth: int) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        warn(f"{folder} cannot be searched for skills: {error.strerror}.")
        return
    found = [entry for entry in entries if entry.name.lower() == "skill.md"][:1]
    for entry in entries if not found and depth < _MAX_DEPTH else ():
        if entry.is_symlink() and not entry.exists():
            warn(f"{entry} is a link to nothing, so no skill was read from it.")
        elif _looks_like_a_skill(entry):
            warn(f"{entry} was not read as a skill. Name it SKILL.md, in a folder of its own.")
        elif entry.is_dir() and entry.name not in (".git", "node_modules", "__pycache__", ".venv"):
            found += _files(entry, seen, warn, depth + 1)
    if not found and depth < 2 and (depth == 0 or not folder.name.startswith(".")):
        warn(f"{folder} holds no SKILL.md, so no skill was read from it.")
    yield from found


def _looks_like_a_skill(file: Path) -> bool:
    if ".md" in file.name.lower() and file.is_file():
        with suppress(OSError), file.open("rb") as opened:
            head = encoding.reader(opened).read(2000) if (encoding := detect_file(opened)) else ""
            return head.startswith("---") and "\nname:" in head and "\ndescription:" in head
    return False


def _read(file: Path, warn: Callable[[str], None]) -> Skill:
    try:
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"{file}: a skill is a text file of at most {_MAX_BYTES:,} bytes.")
        text = decode(file.read_bytes(), file)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from None
    if (parts := front_matter.split(text)) is None or parts.yaml is None:
        raise ConfigError(f"{file}:1: it must start with a name and a description between two '---' lines.")
    front = _fields(parts.yaml, file, parts.lines_before)
    name, description = front.get("name") or file.parent.name, front.get("description")
    if not isinstance(description, str) or not description.strip() or not isinstance(name, str):
        near = "" if "description" in front or not suggest("description", front) else " Is the key misspelt?"
        raise ConfigError(f"{file}: its front matter needs a 'name' and a 'description', both text.{near}")
    if isinstance(disabled := front.get("disable-model-invocation"), str) and disabled.lower() == "true":
        raise ConfigError(f"{file}: it sets disable-model-invocation.")
    name = clean(shorten(name, 64))
    if name != file.parent.name or name != name.lower() or not re.fullmatch(r"[^\W_]+(-[^\W_]+)*", name):
        warn(f"{file}: loaded, but the name '{name}' should be its folder's, in lower case with hyphens.")
    if len(description) > _MAX_DESCRIPTION:
        warn(f"{file}: its description was cut to {_MAX_DESCRIPTION:,} characters.")
    return Skill(name, clean(shorten(description, _MAX_DESCRIPTION)), parts.body, file)


@lru_cache(maxsize=1024)  # skills are read for every run, and YAML is slow
def _fields(text: str, file: Path, lines_before: int) -> dict[str, Any]:
    if len(text) > _MAX_FRONT:
        raise ConfigError(f"{file}: its front matter is longer than {_MAX_FRONT:,} characters.")
    text = text.replace("\t", "  ").replace("\xa0", " ")
    # Other clients take `description: Use when: ...`, which is not YAML. And `#12` is no comment.
    quoted = _BARE_VALUE.sub(_quote, text)
    errors: list[InvalidYaml] = []
    tried = (quoted, text) if _NUMBER_SIGN.search(text) else (text, quoted)
    for attempt in tried:
        try:
            front = front_matter.texts(attempt)
        except InvalidYaml as error:
            errors.append(error)
            continue
        except RecursionError:
            errors.append(InvalidYaml("it is nested too deeply", 0, None))
            continue
        found = {str(key).lower(): value for key, value in front.items()} if isinstance(front, dict) else {}
        if attempt == quoted or errors or isinstance(found.get("description", ""), str):
            return found
    line, problem = lines_before + 1 + errors[0].line_in(tried[0]), shorten(str(errors[0]), 200)
    raise ConfigError(f"{file}:{line}: the front matter is not valid YAML: {problem}.")


def _quote(pair: re.Match[str]) -> str:
    value = pair[2].strip()
    return pair[0] if _QUOTED.fullmatch(value) else f"{pair[1]}: {json.dumps(value, ensure_ascii=False)}"
