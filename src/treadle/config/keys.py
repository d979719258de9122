"""Each key of an agent file, and how its value becomes the `Agent` field of that name."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec.structs import asdict, replace

from treadle.config import fields, service
from treadle.config.document import IN_A_FOLDER, InAnotherFile, is_agent_file, read_text
from treadle.config.spec import Peers, tool_sources
from treadle.core.errors import ConfigError
from treadle.models import Price, factory
from treadle.tools.python import load_function
from treadle.tools.validation import validator_for
from treadle.util import front_matter
from treadle.util.text import listed, suggest

_IN_A_FILE = r"([^\s:]+\.py):(\w+)"


@dataclass(frozen=True)
class LoadContext:
    """What a value may refer to."""

    folder: Path
    load: Callable[[Path, Sequence[Any]], object]  # with the tools for an agent whose file lists none
    files: list[Path] = field(default_factory=list)  # those that define the agent, so far

    def file(self, value: object) -> Path:
        self.files.append(self.path(value))
        return self.files[-1]

    def path(self, value: object) -> Path:
        if "\0" in (text := _text(value, self)):
            raise ConfigError("A path cannot hold the character \\0. Write a backslash twice, or as '/'.")
        return Path(os.path.abspath(self.folder / os.path.expanduser(text)))


def _text(value: object, context: LoadContext) -> str:
    if isinstance(value, dict | list):
        raise ConfigError("This takes one piece of text. If it holds ': ' or brackets, put it in quotes.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _number(value: object, context: LoadContext) -> int:
    if not re.fullmatch(r"[1-9]\d{0,11}", str(value)):
        raise ConfigError(f"This takes a whole number above zero, such as 8000, not {value!r}.")
    return int(str(value))


def _flag(value: object, context: LoadContext) -> bool:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    if (flag := words.get(str(value).lower())) is None:
        raise ConfigError(f"This takes true or false, not {value!r}.")
    return flag


def _models(value: object, context: LoadContext) -> list[str]:
    names = [_text(item, context) for item in fields.items(value)]
    for name in names:
        if name.partition(":")[0] != "local" and "${" not in name:  # a lenient load leaves variables unfilled
            factory.split(name)
    return [
        f"local:{context.path(name[6:])}" if name.startswith(("local:.", "local:~")) else name
        for name in names
    ]


def _tools(value: object, context: LoadContext) -> list[Any]:
    entries = [
        context.file(each) if str(each).lower().endswith(".py") else each for each in fields.items(value)
    ]
    if wrong := [each for each in entries if not isinstance(each, str | dict | Path)]:
        raise ConfigError(f"{wrong[0]!r} is not a toolset's name or a .py file.")
    return [source for entry in entries for source in tool_sources(entry)]


def _mcp(value: Any, context: LoadContext) -> object:
    from treadle.tools.mcp import MCP

    context.files.extend(context.path(each) for each in listed(value) if isinstance(each, str))
    return MCP(value, base=context.folder)


def _workspace(value: object, context: LoadContext) -> object:
    if not isinstance(value, dict) or (checked := fields.workspace(value)) is None:
        return context.path(value)
    return asdict(replace(checked, path=str(context.path(checked.path))))


def _function(value: object, context: LoadContext) -> Callable[..., Any] | None:
    """`./file.py:name`, if that is how the value is written."""
    found = re.fullmatch(_IN_A_FILE, value) if isinstance(value, str) else None
    return found and load_function(context.file(found[1]), found[2])


def _policy(value: object, context: LoadContext) -> Callable[..., Any]:
    if (function := _function(value, context)) is None:
        raise ConfigError("A policy is a Python function, written as ./policy.py:name.")
    return function


def _middleware(value: object, context: LoadContext) -> object:
    return fields.middleware([_python_name(each, context) for each in fields.items(value)])


def _python_name(value: object, context: LoadContext) -> object:
    if not isinstance(value, str) or not (found := re.fullmatch(_IN_A_FILE, value)):
        return value
    from treadle.tools.python.modules import load_module

    names = {
        name: each for name, each in vars(load_module(context.file(found[1]))).items() if name[:2] != "__"
    }
    if found[2] not in names:
        raise ConfigError(f"{found[1]} has nothing named '{found[2]}'.{suggest(found[2], names)}")
    return names[found[2]]


def _output(value: object, context: LoadContext) -> object:
    if isinstance(value, str) and (kind := _function(value, context)) is not None:
        return kind
    if not isinstance(value, dict):
        return _schema(context.file(value))
    validator_for(value)
    return value


def _schema(path: Path) -> dict[str, Any]:
    from treadle.util import jsonc

    text = jsonc.plain(read_text(path, "the output schema"))
    try:
        schema = text.strip() and jsonc.parse(text, path)
    except ConfigError as error:
        raise InAnotherFile(str(error)) from None
    if not isinstance(schema, dict):
        raise InAnotherFile(f'{path} is not a JSON Schema. It should hold one object: {{"type": …}}.')
    try:
        validator_for(plain := cast(dict[str, Any], msgspec.to_builtins(schema)))
    except ConfigError as error:
        place = re.search(r"\$((?:\.[\w$-]+|\[\d+\])+)", str(error))
        line = jsonc.line_of(text, tuple(re.findall(r"\.([\w$-]+)", place[1])) if place else ())
        raise InAnotherFile(f"{path}:{line}: {error}") from None
    return plain


def _review(value: object, context: LoadContext) -> object:
    return _function(value, context) or fields.review(value.lower() if isinstance(value, str) else value)


def _agents(value: object, context: LoadContext) -> list[object]:
    return [context.load(context.path(item), ()) for item in fields.items(value)]


class _Members(msgspec.Struct):
    path: str
    tools: Any = None


def _team(value: object, context: LoadContext) -> list[object]:
    team = []
    for item in fields.items(value):
        given = fields.record(_Members, item, "agents") if isinstance(item, dict) else None
        tools = _tools(given.tools, context) if given and given.tools else []
        team += [context.load(path, tools) for path in _agent_files(given.path if given else item, context)]
    return team


def _agent_files(item: object, context: LoadContext) -> list[Path]:
    """A folder that is not one agent stands for the agents in it, and in the folders below it."""
    path = context.path(item)
    if not os.path.isdir(path) or any((path / name).exists() for name in IN_A_FOLDER):
        return [path]
    context.files.append(path)  # a new file in it would be a new agent
    found: list[Path] = []
    for parent, folders, names in os.walk(path):
        folders[:] = [] if "SKILL.md" in names else sorted(name for name in folders if name[0] not in "._")
        files = sorted(filter(is_agent_file, (Path(parent, name) for name in names)))
        found += files if parent == str(path) else filter(_is_described, files)
    if not found:
        raise ConfigError(f"The folder {path} holds no agent files. Each is a .md file.")
    return found


def _is_described(file: Path) -> bool:
    """Folders further down also hold notes."""
    front = front_matter.split(read_text(file, "the agent file"))
    return bool(front and re.search(r"(?im)^description:", front.yaml or ""))


class _Peers(msgspec.Struct):
    agents: list[str]
    rounds: int | None = None
    accept: str | None = None


def _peers(value: object, context: LoadContext) -> Peers:
    peers = fields.record(_Peers, {"agents": value} if isinstance(value, list) else value, "peers")
    return Peers(_agents(peers.agents, context), peers.rounds, peers.accept)


def _targets(value: object, context: LoadContext, key: str) -> list[service.Target]:
    return [
        replace(each, file=str(context.path(each.file))) if isinstance(each, service.ToFile) else each
        for each in service.targets(value, key)
    ]


KEYS: dict[str, Callable[[Any, LoadContext], object]] = {
    "name": _text,
    "description": _text,
    "model": _models,
    "base_url": _text,
    "context_window": _number,
    "settings": lambda value, context: fields.settings(value),
    "profiles": lambda value, context: fields.profiles(value),
    "price": lambda value, context: fields.record(Price, value, "price"),
    "tools": _tools,
    "mcp": _mcp,
    "skills": lambda value, context: [context.path(item) for item in fields.items(value)],
    "workspace": _workspace,
    "include": lambda value, context: fields.include(fields.items(value)),
    "permissions": lambda value, context: fields.permissions(value),
    "policy": _policy,
    "guard": lambda value, context: fields.guard(value) or False,
    "dry_run": _flag,
    "limits": lambda value, context: fields.limits(value),
    "middleware": _middleware,
    "output": _output,
    "done_when": lambda value, context: _function(value, context) or _text(value, context),
    "review": _review,
    "attach": lambda value, context: fields.attach(value),
    "agents": _team,
    "pipeline": _agents,
    "peers": _peers,
    "triggers": lambda value, context: service.triggers(value),
    "rate": lambda value, context: service.rate(value),
    "deliver": lambda value, context: _targets(value, context, "deliver"),
    "notify": lambda value, context: _targets(value, context, "notify"),
    "next_run": lambda value, context: service.next_run(value) or False,
    "secrets": lambda value, context: [_text(item, context) for item in listed(value)],
}
