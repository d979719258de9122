"""`AgentSpec`: an agent's fields, checked and resolved. The runtime is given this, and never the `Agent`."""

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeGuard

from msgspec import Struct

from treadle.config import fields
from treadle.config.service import ServiceSettings, service_settings
from treadle.core.credentials import passwords_in
from treadle.core.errors import ConfigError
from treadle.core.events import Verdict
from treadle.core.guard import Guard
from treadle.core.headers import secret_values
from treadle.core.messages import Settings
from treadle.core.ports.middleware import Middleware, RunContext
from treadle.core.ports.model import Model
from treadle.core.ports.tool import Arguments, Tool, Toolset
from treadle.core.rules import Permissions
from treadle.core.sandbox import Sandbox, strictest
from treadle.core.setup import AgentSource, Flow, Limits
from treadle.core.state import WAIT_FOR_EVENT
from treadle.models import Price
from treadle.tools import control
from treadle.tools.builtin import BUILTINS, builtin
from treadle.tools.python import as_tool, load_tools
from treadle.tools.python.modules import is_installed
from treadle.tools.validation import Validator, validator_for
from treadle.util.text import listed, suggest

_Ruled = Verdict | Awaitable[Verdict | None] | None
Policy = Callable[[str, Arguments], _Ruled] | Callable[[str, Arguments, RunContext], _Ruled]
Instructions = str | Callable[[RunContext], str | Awaitable[str]]


@dataclass(frozen=True)
class Peers:
    """Agents that take turns on one thread. The answer is the first one's latest message.

    They finish when the peer named `accept` calls its accept tool or, with no such peer, when the
    agent's `done_when` passes after a round. Running out of `rounds` is a limit, not an answer.
    """

    agents: Sequence[Any]  # each an `Agent`
    rounds: int | None = None
    accept: str | None = None


class AgentSpec(Struct, frozen=True, eq=False, weakref=True):
    name: str
    description: str
    instructions: Instructions

    models: tuple[str | Model, ...]
    base_url: str | None
    context_window: int | None
    settings: Settings
    profiles: dict[str, dict[str, Any]]
    price: Price | None

    functions: tuple[Tool, ...]
    toolsets: tuple[Toolset, ...]
    workspace: str | None  # that all its runs share
    run_workspace: fields.Workspace | None  # or one for each run
    include: tuple[str, ...]
    sandbox: Sandbox | None  # of its shell

    rules: Permissions
    policy: Policy | None
    policy_takes_context: bool
    guard: Guard | None
    dry_run: bool
    limits: Limits
    middleware: tuple[Middleware, ...]

    output: Validator[Any] | None
    done_when: str | Callable[..., Any] | None
    review: object  # as `Agent.review`
    attach: tuple[str, ...]

    team: tuple["AgentSpec", ...]
    flow: Flow | None
    service: ServiceSettings
    secrets: tuple[str, ...]  # with those of its team and its service settings

    origin: AgentSource | None  # None for an agent that exists only in a program
    files: tuple[Path, ...]  # that it was made from
    code: tuple[object, ...]  # the user's objects that it was made from
    warnings: tuple[str, ...]  # about what it was given, for each of its runs

    def __repr__(self) -> str:
        return f"<agent {self.name}>"  # its fields hold secrets

    @property
    def screens_messages(self) -> bool:
        return any(hasattr(each, "on_message") for each in self.middleware)

    @property
    def waits_for_events(self) -> bool:
        """Whether it, or an agent below it, may. One that a tool dispatches is known only once it waits."""
        specs = (tool.spec for agent in self.with_team() for tool in agent.functions)
        return any((spec.name, spec.source) == (WAIT_FOR_EVENT, "treadle") for spec in specs)

    def with_team(self) -> Iterator["AgentSpec"]:
        """This agent and all below it, each once."""
        found = [self]
        for agent in found:
            found += [member for member in agent.team if member not in found]
            yield agent


def spec_of(agent: object) -> AgentSpec:
    """That of an `Agent`, where a user may have given anything."""
    spec = agent if isinstance(agent, AgentSpec) else getattr(agent, "spec", None)
    if not isinstance(spec, AgentSpec):
        raise ConfigError(f"{agent!r} is not an Agent. To use an agent file, write Agent.load(path).")
    return spec


def resolve(given: Mapping[str, Any], origin: AgentSource | None) -> AgentSpec:
    """`given` holds the fields of an `Agent`. Nothing is started."""
    name = _check(given)
    sources = [source for entry in listed(given["tools"]) for source in tool_sources(entry)]
    sources += _other_sources(given, sources)
    team, flow = _team(given)
    if flow is not None and sources:
        raise ConfigError(f"Agent {name} has no model to use tools. Give them to the agents in it.")
    output = dict(given["output"]) if isinstance(given["output"], Mapping) else given["output"]
    named = [*filter(_is_file, listed(given["tools"]))]
    named += [
        os.path.expanduser(each) for each in listed(given["mcp"]) if isinstance(each, str | os.PathLike)
    ]
    middleware, service = fields.middleware(given["middleware"]), service_settings(given)
    secrets = [*listed(given["secrets"]), *service.secrets, *passwords_in(given["base_url"] or "")]
    settings = fields.settings(given["settings"])
    secrets += secret_values(settings.headers)
    secrets += [secret for member in team for secret in member.secrets]
    code = [*listed(given["tools"]), *listed(given["model"]), *middleware, *getattr(output, "__args__", ())]
    workspace, warnings = fields.workspace(given["workspace"]), [*given["_warnings"]]
    if workspace and workspace.keep is not None and not workspace.is_per_run:
        warnings.append(f"workspace: 'keep' has no effect, since 'path' does not hold {fields.RUN}.")
    return AgentSpec(
        name=name,
        description=given["description"],
        instructions=given["instructions"],
        models=listed(given["model"]),
        base_url=given["base_url"],
        context_window=given["context_window"],
        settings=settings,
        profiles=fields.profiles(given["profiles"]),
        price=given["price"] and fields.record(Price, given["price"], "price"),
        functions=tuple(source for source in sources if isinstance(source, Tool)),
        toolsets=tuple(source for source in sources if not isinstance(source, Tool)),
        workspace=workspace.path if workspace and not workspace.is_per_run else None,
        run_workspace=workspace if workspace and workspace.is_per_run else None,
        include=fields.include(given["include"]),
        sandbox=strictest(getattr(source, "sandbox_settings", None) for source in sources),
        rules=fields.permissions(given["permissions"]),
        policy=given["policy"],
        policy_takes_context=given["policy"] is not None and _takes_context(given["policy"]),
        guard=fields.guard(given["guard"]),
        dry_run=given["dry_run"],
        limits=fields.limits(given["limits"]),
        middleware=middleware,
        output=None if output in (None, str) else validator_for(output),
        done_when=given["done_when"],
        review=fields.review(given["review"]),
        attach=fields.attach(given["attach"]),
        team=team,
        flow=flow,
        service=service,
        secrets=tuple(dict.fromkeys(secrets)),
        origin=origin,
        files=(*given["_files"], *(Path(os.path.abspath(each)) for each in named)),
        code=(
            *code,
            *(given[key] for key in ("instructions", "mcp", "policy", "done_when", "review", "output")),
        ),
        warnings=tuple(warnings),
    )


def _takes_context(policy: Policy) -> bool:
    """A third parameter that has a default is the function's own, unless it is named `context`."""
    try:
        parameters = list(inspect.signature(policy).parameters.values())[2:3]
    except (TypeError, ValueError):
        return False
    return any(
        each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        and (each.default is each.empty or each.name == "context")
        for each in parameters
    )


def calling_file() -> list[Path]:
    """The program that is making an agent holds its rules."""
    frame = inspect.currentframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith("<") and not is_installed(file):
            return [Path(os.path.abspath(file))]
        frame = frame.f_back
    return []


def _check(given: Mapping[str, Any]) -> str:
    """The fields that are used as they are. Returns the name."""
    name, window = given["name"], given["context_window"]
    if not isinstance(name, str) or not re.fullmatch(fields.AGENT_NAME, name):
        raise ConfigError(
            f"An agent's name is 1 to 64 letters, digits, spaces, '.', '_' or '-', not {name!r}."
        )
    expected: dict[str, tuple[Any, str]] = {
        "instructions": (str | Callable, "text or a function"),
        "base_url": (str | None, "text"),
        "workspace": (str | os.PathLike | Mapping | None, "a path or a mapping"),
        "policy": (Callable | None, "a function"),
        "done_when": (str | Callable | None, "a command or a function"),
        "dry_run": (bool, "True or False"),
        "peers": (Peers | None, "Peers([...], accept=...)"),
    }
    for key, (kind, wanted) in expected.items():
        if not isinstance(given[key], kind):
            raise ConfigError(f"{key} must be {wanted}, not {type(given[key]).__name__}.")
    if not all(isinstance(secret, str) for secret in listed(given["secrets"])):
        raise ConfigError("Each of secrets must be text. Is one of them a variable that is not set?")
    if window is not None and (type(window) is not int or window < 1):
        raise ConfigError(f"context_window is a number of tokens above zero, not {window!r}.")
    return name


def tool_sources(entry: object) -> Sequence[Tool | Toolset]:
    """What one entry of `tools` stands for."""
    if isinstance(entry, Mapping):
        return [each for name, options in entry.items() for each in _named(str(name), options)]
    if _is_file(entry):
        return load_tools(entry)
    if isinstance(entry, str):
        return _named(entry, None)
    if not callable(entry) and isinstance(entry, Toolset):
        return [entry]
    return [as_tool(entry)]  # type: ignore[arg-type]  # it says what is wrong with anything else


def _is_file(entry: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(entry, os.PathLike) or (isinstance(entry, str) and entry.lower().endswith(".py"))


def _named(name: str, options: Any) -> Sequence[Tool | Toolset]:
    if name.lower() == "code" and find_spec("pydantic_monty") is None:
        from treadle.util.extras import install_command

        raise ConfigError(f"run_code needs Treadle's code extra. Install it: {install_command('code')}")
    if name.lower() in control.BY_NAME:
        return control.BY_NAME[name.lower()]
    if (found := builtin(name.lower(), options)) is None:
        known = [*BUILTINS, *control.BY_NAME]
        raise ConfigError(
            f"There are no tools named '{name}'.{suggest(name, known)} Use {', '.join(known)}, or a .py file."
        )
    return [found]


def _other_sources(given: Mapping[str, Any], tools: Sequence[Tool | Toolset]) -> list[Toolset]:
    sources: list[Toolset] = []
    if given["skills"]:
        from treadle.tools.builtin.shell import Shell
        from treadle.tools.skills import Skills

        shell = next((each for each in tools if isinstance(each, Shell)), Shell())
        sources.append(Skills(listed(given["skills"]), shell))
    if isinstance(given["mcp"], Sequence | os.PathLike | Mapping):
        from treadle.tools.mcp import MCP

        sources.append(MCP(given["mcp"]))
    elif given["mcp"] is not None:
        sources.append(given["mcp"])
    return sources


def _team(given: Mapping[str, Any]) -> tuple[tuple[AgentSpec, ...], Flow | None]:
    name, peers = given["name"], given["peers"]
    if sum(map(bool, (given["agents"], given["pipeline"], peers))) > 1:
        raise ConfigError(f"Agent {name} may have only one of agents, pipeline and peers.")
    members = [
        spec_of(each) for each in listed(peers.agents if peers else given["pipeline"] or given["agents"])
    ]
    team: dict[str, AgentSpec] = {}
    for member in members:
        if team.setdefault(member.name, member) is not member:
            raise ConfigError(f"Agent {name} has two agents named '{member.name}'. Give each its own name.")
    names = tuple(member.name for member in members)
    if peers is None:
        return tuple(team.values()), Flow(names) if given["pipeline"] else None
    if len(team) < 2:
        raise ConfigError("peers needs at least two agents.")
    if peers.accept is None and peers.rounds is None and given["done_when"] is None:
        raise ConfigError("peers needs a way to end: 'accept' (a peer's name), done_when, or 'rounds'.")
    if peers.accept is not None and peers.accept not in names[1:]:
        raise ConfigError(
            f"accept must name a peer after the first: {', '.join(names[1:])}. It is {peers.accept!r}."
        )
    if peers.accept is not None and team[peers.accept].flow is not None:
        raise ConfigError(f"Agent {peers.accept} has no model to call accept. Name another peer.")
    if peers.rounds is not None and (type(peers.rounds) is not int or peers.rounds < 1):
        raise ConfigError(f"rounds is a whole number above zero, not {peers.rounds!r}.")
    return tuple(team.values()), Flow(names, True, peers.rounds, peers.accept)
