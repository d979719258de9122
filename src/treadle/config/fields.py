"""Values as people give them, in a file or in Python, checked and put in their exact form."""

import inspect
import math
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from treadle.core import headers
from treadle.core.durations import seconds
from treadle.core.errors import ConfigError, describe_error
from treadle.core.guard import Guard
from treadle.core.messages import Settings
from treadle.core.ports.middleware import HOOKS, Middleware
from treadle.core.record import Record
from treadle.core.rules import Permissions
from treadle.core.setup import Limits
from treadle.models.profiles import Profile
from treadle.util.text import is_near, listed, suggest

R = TypeVar("R", bound=msgspec.Struct)

_DURATIONS = ("time", "tool_time", "wait_time", "outage", "script_time")
AGENT_NAME = r"\w[\w .-]{0,63}"
RUN = "{run}"
# The variables of a workspace's setup command. They are the shell's to fill in, and never the loader's.
RUN_VARIABLE, TRIGGER_PREFIX, LABEL_PREFIX = "TREADLE_RUN", "TREADLE_TRIGGER_", "TREADLE_LABEL_"


class Review(Record, frozen=True):
    """Review an answer only if the regular expression `matches` it, or the command `unless` fails."""

    matches: str | None = None
    unless: str | None = None

    def __post_init__(self) -> None:
        if self.matches is None and self.unless is None:
            raise ConfigError("A review needs a condition: 'matches' or 'unless'. Or write review: always.")
        try:
            re.compile(self.matches or "")
        except re.error as error:
            raise ConfigError(f"review: 'matches' is not a regular expression ({error}).") from None


class Workspace(Record, frozen=True):
    """A folder for each run: `path` holds `{run}`. `keep` is how long it stays after its run has ended."""

    path: str
    setup: str | None = None
    keep: float | None = None
    setup_in_dry_run: bool = False  # the setup changes nothing outside the folder

    @property
    def is_per_run(self) -> bool:
        return RUN in self.path


def record(kind: type[R], value: object, key: str) -> R:
    """A record, from itself or from a mapping of its fields."""
    given = msgspec.structs.asdict(value) if isinstance(value, kind) else value
    if not isinstance(given, Mapping):
        raise ConfigError(f"{key} takes a mapping of {', '.join(kind.__struct_fields__)}, not {value!r}.")
    given = _lowered(given)
    for name in given:
        if name not in kind.__struct_fields__:
            raise ConfigError(f"{key} has no key '{name}'.{suggest(str(name), kind.__struct_fields__)}")
    try:
        return msgspec.convert(dict(given), kind, strict=False)
    except UnicodeEncodeError:
        raise ConfigError(f"{key}: a value is not valid UTF-8. Type it again.") from None
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key}: {str(error).replace('`$.', '`')}{_choices(kind, str(error))}") from None


def _choices(kind: type[R], error: str) -> str:
    """msgspec names the value that is not one of a field's few, and not those that are."""

    def values(hint: object) -> list[object]:
        inner = list(get_args(hint))
        return inner if get_origin(hint) is Literal else [value for each in inner for value in values(each)]

    found = re.match(r"Invalid enum value .* at `\$\.(\w+)", error)
    known = values(get_type_hints(kind).get(found[1])) if found else []
    return f". Choose from: {', '.join(map(str, known))}." if known else ""


def _lowered(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).lower().replace("-", "_"): value for key, value in mapping.items()}


def settings(value: object) -> Settings:
    given = msgspec.structs.asdict(value) if isinstance(value, Settings) else value
    if isinstance(given, Mapping):
        given = _lowered(given)
        given["headers"] = _headers(given.get("headers") or {})
    checked = record(Settings, given, "settings")
    try:
        msgspec.json.encode(checked.extra)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"settings: 'extra' must hold only JSON values ({error}).") from None
    return checked


def _headers(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ConfigError("settings: 'headers' takes a mapping, such as {X-Team: search}.")
    texts = {}
    for name, each in value.items():
        if not isinstance(each, str | int | float):
            raise ConfigError("settings: each value in 'headers' is one piece of text. Put it in quotes.")
        texts[str(name)] = str(each).lower() if isinstance(each, bool) else str(each)
    headers.validate(texts)
    return texts


def profiles(value: object) -> dict[str, dict[str, Any]]:
    """Only the fields that were given, as the journal will hold them."""
    if not isinstance(value, Mapping) or not all(isinstance(row, Mapping) for row in value.values()):
        raise ConfigError(
            "profiles takes a mapping from a model's name, or a pattern, to what it takes, "
            "as in {'my-model*': {temperature: never}}."
        )
    checked = {}
    for pattern, row in value.items():
        whole = msgspec.to_builtins(record(Profile, row, f"profiles: {pattern}"))
        checked[str(pattern)] = {name: whole[name] for name in _lowered(row)}
    return checked


def permissions(value: object) -> Permissions:
    if isinstance(value, Mapping):
        value = {verdict: listed(rules) for verdict, rules in value.items()}
    return record(Permissions, value, "permissions")


def guard(value: object) -> Guard | None:
    word = str(value).lower() if isinstance(value, str | bool | None) else None
    if word in ("true", "strict"):
        return Guard(strict=word == "strict")
    if word in ("false", "none"):
        return None
    if isinstance(value, Mapping):
        value = _lowered(value)
        lists = value.keys() & {"untrusted", "trusted", "read_only", "exempt"}
        value |= {key: items(value[key]) for key in lists}
        if isinstance(destinations := value.get("destinations"), Mapping):
            value["destinations"] = {tool: items(each) for tool, each in destinations.items()}
    elif not isinstance(value, Guard):
        keys = ", ".join(Guard.__struct_fields__)
        raise ConfigError(f"guard is true, false, strict or a mapping of {keys}, not {value!r}.")
    return record(Guard, value, "guard")


def items(value: object) -> list[Any]:
    """Those of a list, or of text with commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [item for item in listed(value) if item is not None]


def limits(value: object) -> Limits:
    given = msgspec.structs.asdict(value) if isinstance(value, Limits) else value
    if isinstance(given, Mapping):
        given = {
            key: seconds(each) if key in _DURATIONS and each is not None else each
            for key, each in _lowered(given).items()
        }
    checked = record(Limits, given, "limits")
    for name, amount in msgspec.structs.asdict(checked).items():
        if amount is not None and not 0 < amount < 1e100 and (name, amount) != ("outage", 0):
            bound = "below 1e100" if 0 < amount < math.inf else "above zero"
            raise ConfigError(f"limits: '{name}' must be {bound}, not {amount}.")
    return checked


def workspace(value: object) -> Workspace | None:
    if value is None:
        return None
    given = _lowered(value) if isinstance(value, Mapping) else {"path": value}
    if isinstance(path := given.get("path"), os.PathLike):
        given["path"] = os.fspath(path)
    if given.get("keep") is not None:
        given["keep"] = seconds(given["keep"])
    checked = record(Workspace, given, "workspace")
    if checked.keep is not None and not 0 <= checked.keep < math.inf:
        raise ConfigError(f"workspace: 'keep' is a duration such as 7d, not {checked.keep}.")
    if checked.setup and RUN not in os.path.normpath(checked.path):
        raise ConfigError(
            f"workspace: 'setup' makes a folder for each run, so 'path' must hold {RUN}, as in work/{RUN}."
        )
    return msgspec.structs.replace(checked, path=checked.path and os.path.normpath(checked.path))


def include(value: object) -> tuple[str, ...]:
    names = tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed(value))
    for name in names:
        if not isinstance(name, str) or re.match(r"[/~]|\.\.(/|$)", os.path.normpath(name)):
            raise ConfigError(f"include takes files in the workspace, such as AGENTS.md, not {name!r}.")
    return names


def review(value: object) -> object:
    if isinstance(value, Mapping):
        return record(Review, value, "review")
    if not (callable(value) or isinstance(value, Review) or value in (True, False, "always", "never")):
        raise ConfigError(f"review is 'always', 'never' or a condition, not {value!r}.")
    return value


def attach(value: object) -> tuple[str, ...]:
    for glob in (globs := listed(value)):
        if (
            not isinstance(glob, str)
            or not glob
            or glob[0] in "/~"
            or ".." in glob.split("/")
            or "\0" in glob
        ):
            raise ConfigError(f"attach takes globs inside the workspace, such as out/*.csv, not {glob!r}.")
    return globs


def middleware(value: object) -> tuple[Middleware, ...]:
    """A class stands for an instance of it. A misspelt method would protect nothing, so it is an error."""
    found = tuple(map(_middleware_object, listed(value)))
    for each in found:
        name = type(each).__name__
        for method in dir(type(each)):
            if method.startswith(("on_", "around_")) and method not in HOOKS and is_near(method, HOOKS):
                raise ConfigError(f"middleware: {name}.{method} is never called.{suggest(method, HOOKS)}")
        hooks = {hook: getattr(each, hook) for hook in HOOKS if getattr(each, hook, None) is not None}
        if not hooks:
            raise ConfigError(f"middleware takes objects with one of {', '.join(HOOKS)}. A {name} has none.")
        for hook, function in hooks.items():
            if not callable(function) or (
                hook.startswith("around_") and not inspect.iscoroutinefunction(function)
            ):
                kind = "an 'async def' method" if hook.startswith("around_") else "a method"
                raise ConfigError(f"middleware: {name}.{hook} must be {kind}.")
    return found


def _middleware_object(entry: Any) -> Any:
    if isinstance(entry, str):
        return _ready_made(entry, None)
    if isinstance(entry, Mapping) and len(entry) == 1:
        return _ready_made(*next(iter(_lowered(entry).items())))
    return _instance(entry) if inspect.isclass(entry) else entry


class _Check(msgspec.Struct):
    rule: str
    model: str | None = None


def _ready_made(name: str, options: Any) -> Middleware:
    """As a file names it: `mask`, `{mask: [card, {account: PATTERN}]}` or `{check_answer: RULE}`."""
    from treadle.middleware.mask import Mask
    from treadle.middleware.model_checks import CheckAnswer, CheckMessage

    checks: dict[str, type[CheckMessage | CheckAnswer]] = {
        "check_message": CheckMessage,
        "check_answer": CheckAnswer,
    }
    if (name := name.lower()) in checks:
        check = record(_Check, options if isinstance(options, Mapping) else {"rule": options or ""}, name)
        return checks[name](check.rule, check.model)
    if name != "mask":
        known = ["mask", *checks]
        raise ConfigError(
            f"There is no middleware named '{name}'.{suggest(name, known)} Use {', '.join(known)}, "
            "or a Python class or object, written as ./mask.py:Mask."
        )
    entries = listed(options)
    patterns = {str(key): each[key] for each in entries if isinstance(each, Mapping) for key in each}
    return Mask(*(str(each).lower() for each in entries if not isinstance(each, Mapping)), **patterns)


def _instance(kind: type) -> Any:
    try:
        return kind()
    except Exception as error:
        raise ConfigError(
            f"middleware: {kind.__name__}() raised {describe_error(error)}. "
            "If it needs arguments, make an instance and name that."
        ) from error
