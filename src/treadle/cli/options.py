"""Options that several commands take."""

import functools
import os
import re
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import click

from treadle.cli.terminal import output
from treadle.core.durations import seconds
from treadle.core.errors import ConfigError
from treadle.core.setup import AgentSource, Setup
from treadle.util import text

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent

F = TypeVar("F", bound=Callable[..., Any])


def _whole_number(least: int) -> Callable[[str], int]:
    """Unlike click's `IntRange`, it adds no formula to the help."""

    def convert(value: str) -> int:
        with suppress(ValueError):
            if (number := int(value)) >= least:
                return number
        raise click.BadParameter(f"{value!r} is not a whole number from {least}.")

    return convert


COUNT = _whole_number(1)


def duration(value: str) -> float:
    try:
        return seconds(value)
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


def when(value: str) -> float:
    """A date or a time, local unless it says otherwise, or a duration before now."""
    if re.fullmatch(r"\d{10}(\.\d+)?", value):  # seconds since the epoch, as --json writes a time
        return float(value)
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(value).timestamp()
    with suppress(ConfigError):
        if not re.fullmatch(r"(19|20)\d\d", value.strip()):  # a year, which would be taken for seconds
            return time.time() - seconds(value)
    raise click.BadParameter(
        f"{value!r} is not a time. Write 2026-03-14, 2026-03-14T09:30, or 2d for two days ago."
    )


def _location(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """A path is made absolute now, since a command may move to its run's workspace."""
    place = value or os.environ.get("TREADLE_STORE")
    return absolute(place) if place and place != ":memory:" and "://" not in place else place


store_option = click.option(
    "--store",
    metavar="PATH|URL",
    callback=_location,
    help="A SQLite file, a postgresql:// URL or :memory:. By default TREADLE_STORE, or your own store.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Run only read-only calls, and list the others."
)
redact_option = click.option(
    "--redact", multiple=True, metavar="REGEX", help="Hide what this matches. May be repeated."
)
attach_option = click.option(
    "--attach",
    multiple=True,
    metavar="FILE",
    callback=lambda context, parameter, paths: tuple(map(absolute, paths)),
    help="An image, a PDF or a text file to send. May be repeated.",
)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


driving_options = together(store_option, json_option, quiet_option)
_file_option = click.option(
    "-a", "--agent", "file", metavar="AGENT.md", help="The agent file.",
    callback=lambda context, parameter, path: None if path is None else absolute(path),
)  # fmt: skip
decision_options = together(_file_option, driving_options)
page_options = together(
    click.option(
        "-n", "--limit", type=COUNT, metavar="N", help="At most this many: 50, or 1000 with --json."
    ),
    click.option("--offset", type=_whole_number(0), default=0, metavar="N", help="Skip this many."),
)


def page_size(limit: int | None, as_json: bool) -> int:
    return limit or (1000 if as_json else 50)


def tell_if_more(found: Sized, size: int, offset: int) -> None:
    if len(found) > size:
        output.tell(f"There are more: add --offset {offset + size}.", "dim")


LIMITS = ("turns", "tokens", "cost", "time")
_overrides = together(
    _file_option,
    click.option("-m", "--model", multiple=True, metavar="NAME", help="The model. Repeat it for fallbacks."),
    click.option("--base-url", metavar="URL", help="The address of the model's server."),
    click.option("--context-window", type=COUNT, metavar="N", help="The model's window, in tokens."),
    click.option("--tools", multiple=True, metavar="LIST", help="Built-in tools or .py files: files,./my.py"),
    click.option("--mcp", multiple=True, metavar="FILE", help="A config of MCP servers. May be repeated."),
    click.option("--skills", multiple=True, metavar="FOLDER", help="A folder of skills. May be repeated."),
    click.option("--allow", multiple=True, metavar="RULE", help="Allow these calls: 'shell(git *)'."),
    click.option("--max-turns", type=COUNT, metavar="N", help="Limit the turns."),
    click.option("--max-tokens", type=COUNT, metavar="N", help="Limit the tokens, in and out."),
    click.option("--max-cost", type=float, metavar="DOLLARS", help="Limit the cost."),
    click.option("--max-time", type=duration, metavar="DURATION", help="Limit the time: 90s, 10m."),
)


def agent_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds -a and the options that override it. The command gets them as `given`, an `AgentSource`."""

    @functools.wraps(command)
    def gathered(*args: Any, file: str | None, **rest: Any) -> Any:
        models, tools = list(rest.pop("model")), rest.pop("tools")
        limits = {name: most for name in LIMITS if (most := rest.pop(f"max_{name}")) is not None}
        options = {
            "model": models[0] if len(models) == 1 else models,
            "base_url": rest.pop("base_url"),
            "context_window": rest.pop("context_window"),
            "mcp": [absolute(config) for config in rest.pop("mcp")],
            "skills": [absolute(folder) for folder in rest.pop("skills")],
            "allow": list(rest.pop("allow")),
            "limits": limits,
        }
        stated = {key: value for key, value in options.items() if value}
        if tools:  # --tools "" is no tools, and not the file's
            stated["tools"] = [tool for entry in tools for tool in _tools(entry)]
        return command(*args, given=AgentSource(file, stated), **rest)

    return _overrides(gathered)


def merged(setup: Setup, given: AgentSource, default_model: str | None = None) -> AgentSource | None:
    """Today's options over those that a run recorded. None if neither says which agent it is."""
    from treadle.config.agent_file import stated
    from treadle.models.factory import same_provider

    if (recorded := setup.origin) is None:
        return given if given.file else None
    old, new, file = dict(recorded.options), given.options, given.file or recorded.file
    if "base_url" in old:
        with suppress(ConfigError):  # a file that cannot be read is reported when it is loaded
            model = (old | new).get("model") or stated(file).get("model") or default_model
            if not same_provider(setup.models or old.get("model"), model):
                del old["base_url"]  # its key must not go to the old host
    both = {
        "limits": old.get("limits", {}) | new.get("limits", {}),
        "allow": list(dict.fromkeys([*old.get("allow", ()), *new.get("allow", ())])),
    }
    return AgentSource(file, old | new | {key: each for key, each in both.items() if each})


def load(origin: AgentSource, *, lenient: bool = False) -> "Agent[Any]":
    """Loading runs the user's tool files, and what they print must not reach standard output."""
    from treadle.runtime.agent import load as load_agent

    output.reserve()
    return load_agent(origin, lenient=lenient)


def enter(workspace: str | os.PathLike[str] | None) -> None:
    """Move to a run's workspace, so that its tools find the same relative paths whoever drives it."""
    try:
        if workspace is not None:
            os.chdir(workspace)
    except OSError as error:
        raise ConfigError(
            f"The workspace {workspace} cannot be entered: {error.strerror}. Create or restore it."
        ) from None


def _tools(entry: str) -> list[str]:
    names = [entry] if os.path.isfile(entry) else [name.strip() for name in entry.split(",")]
    return [absolute(name) if name.lower().endswith(".py") else name for name in names if name]


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    """The callback of an option that is repeated, as in `--label user=12 --label plan=pro`."""
    try:
        return text.pairs(given)
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


def label_option(help: str) -> Callable[[F], F]:
    return click.option(
        "--label",
        "labels",
        multiple=True,
        metavar="NAME=VALUE",
        callback=pairs,
        help=f"{help} May be repeated.",
    )
