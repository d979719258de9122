"""`treadle check`: set an agent up as a run would, and say what it has."""

from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from typing import Any

import click
import msgspec

from treadle.cli import guard_check, live_check, mcp_prompts, options
from treadle.cli.guard_check import GuardReport
from treadle.cli.signals import in_loop
from treadle.cli.terminal import output, words
from treadle.cli.terminal.styled import Line, Span, dim, table
from treadle.config.spec import AgentSpec
from treadle.core import budget, tokens
from treadle.core.errors import ConfigError
from treadle.core.events import Noted
from treadle.core.messages import ToolSpec
from treadle.core.setup import AgentSource
from treadle.core.truncation import shorten
from treadle.models import Router, connect, factory
from treadle.runtime import launch
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.context import Update
from treadle.runtime.journal import Journal, started
from treadle.runtime.live_effects import LiveEffects, open_toolsets
from treadle.runtime.routing import default_model, route_of, router_for
from treadle.service.registry import Registry
from treadle.tools.mcp import MCP, Inventory
from treadle.tools.skills import Skills


class AgentReport(msgspec.Struct, frozen=True):
    agent: str
    models: Sequence[str]
    window: int | None
    limits: dict[str, float]
    instruction_tokens: int
    tools: Sequence[ToolSpec]
    skills: Sequence[str]
    middleware: Sequence[str]  # its own, outermost first
    servers: Sequence[Inventory]
    warnings: Sequence[str]
    team: Sequence["AgentReport"]
    guard: GuardReport


@click.command()
@click.argument("path", metavar="[AGENT.md]", required=False)
@options.agent_options
@click.option("--live", is_flag=True, help="Also make one small real exchange with each model.")
@options.store_option
@options.json_option
@in_loop
async def check(path: str | None, given: AgentSource, live: bool, store: str | None, as_json: bool) -> None:
    """Check an agent file, and list its tools and what they cost in tokens. Its MCP servers are started."""
    if path is not None:
        given = AgentSource(options.absolute(path), given.options)
    if given == AgentSource():
        raise click.UsageError("Name an agent file. `treadle init` writes one.")
    agent = options.load(given)
    options.enter(agent.spec.workspace)
    checked = await _examine(agent.spec, None)
    unguarded = guard_check.warnings([(each.agent, each.guard) for each in _everyone(checked)])
    checked = msgspec.structs.replace(checked, warnings=[*checked.warnings, *unguarded])
    Registry([agent])  # raises what would keep a service from serving it
    probes = await live_check.probe(agent.spec) if live else []
    if as_json:
        output.write_json(_report(checked) | ({"live": probes} if live else {}))
    else:
        output.write_lines([*_describe(checked), *live_check.describe(probes)])
    warnings = dict.fromkeys(warning for each in _everyone(checked) for warning in each.warnings)
    for warning in warnings:
        output.warn(warning)
    live_check.exit_if_failed(probes)
    if not as_json:
        output.tell_lines(
            [[Span("ok", "green"), f", with {words.count(len(warnings), 'warning')}" * bool(warnings)]]
        )


async def _examine(agent: AgentSpec, parent: ActiveRun | None) -> AgentReport:
    warnings = [*agent.warnings]

    def watch(update: Update) -> None:
        if isinstance(update.event, Noted):
            warnings.append(update.event.text)

    tree = launch.new_tree({"store": ":memory:", "watch": watch})
    tree.scrub.add(agent.secrets)
    start = started(msgspec.structs.replace(agent, run_workspace=None))  # only a run makes its folder
    run = ActiveRun(Journal.new(tree, start), agent, parent)
    agents = run.agents
    named = next((each.models for each in agents if each.models), [default_model()])
    models = [] if agent.flow else list(map(str, named))
    router = _router(agents, models, warnings) if models else None
    async with AsyncExitStack() as stack:
        inventories: list[Inventory] = []
        for each in agent.toolsets:
            tree.scrub.add(getattr(each, "secrets", ()))
            if isinstance(each, MCP):
                inventories += await (await stack.enter_async_context(each.hold(agent.workspace))).describe()
        effects = LiveEffects(run, router, await open_toolsets(run, router, stack))
        setup = effects.setup()
    await run.journal.commit(release=True)
    limits = {name: most for name in options.LIMITS if (most := getattr(agent.limits, name)) is not None}
    tools = [spec for spec in setup.tools if not (spec.deferred and spec.source == "treadle") and models]
    team = [await _examine(member, run) for member in agent.team]
    instructions = round(tokens.of_text(setup.instructions))
    skills = [name for each in agent.toolsets if isinstance(each, Skills) for name in each.names]
    return AgentReport(
        agent.name,
        models,
        setup.window,
        limits,
        instructions,
        tools,
        skills,
        [getattr(each, "__name__", type(each).__name__) for each in agent.middleware],
        tree.scrub(inventories),
        tree.scrub(warnings),
        team,
        guard_check.examine(agents, effects.tools),
    )


def _router(agents: Sequence[AgentSpec], models: Sequence[str], warnings: list[str]) -> Router | None:
    """A file can be right on a machine that lacks its key, so that alone is only a warning."""
    for model in models:
        if model.partition(":")[0] != "local":
            factory.split(model)
    try:
        route = route_of(agents)
        connect(models, base_url=route.base_url, headers=route.headers)
    except ConfigError as error:
        warnings.append(f"A run cannot start here yet. {error}")
        return None
    return router_for(agents)


def _everyone(checked: AgentReport) -> Iterator[AgentReport]:
    yield checked
    for member in checked.team:
        yield from _everyone(member)


def _tokens(*specs: ToolSpec) -> int:
    return round(tokens.of_tools(specs))


def _report(checked: AgentReport) -> dict[str, Any]:
    def tool(spec: ToolSpec) -> dict[str, Any]:
        return {
            "name": spec.name,
            "source": spec.source,
            "tokens": _tokens(spec),
            "deferred": spec.deferred,
            "kinds": checked.guard.kinds(spec.name),
            "destinations": checked.guard.marks[spec.name].destinations,
        }

    def server(inventory: Inventory) -> dict[str, Any]:
        names = [spec.name for spec in inventory.tools]
        return msgspec.structs.asdict(inventory) | {"tools": names, "tokens": _tokens(*inventory.tools)}

    return msgspec.structs.asdict(checked) | {
        "tools": list(map(tool, checked.tools)),
        "servers": list(map(server, checked.servers)),
        "team": list(map(_report, checked.team)),
        "guard": checked.guard.mode,
    }


def _describe(checked: AgentReport) -> Iterator[Line]:
    shown = [spec for spec in checked.tools if not spec.deferred]
    later = len(checked.tools) - len(shown)
    yield [Span(checked.agent, "bold")]
    facts = {
        "model": ", ".join(checked.models),
        "window": words.count(checked.window, "token") if checked.window else "",
        "limits": budget.describe(checked.limits),
        "instructions": f"about {words.count(checked.instruction_tokens, 'token')}" * bool(checked.models),
        "tools": words.dotted(
            f"{len(shown):,} in each request, about {words.count(_tokens(*shown), 'token')}" * bool(shown),
            f"{later:,} loaded on demand" * bool(later),
        ),
        "guard": checked.guard.mode,
        "skills": ", ".join(checked.skills),
        "middleware": ", ".join(checked.middleware),
        "agents": ", ".join(member.agent for member in checked.team),
    }
    yield from ([dim(f"  {name:<14}"), Span(fact)] for name, fact in facts.items() if fact)
    yield from _tools([spec for spec in checked.tools if not spec.source.startswith("mcp:")], checked.guard)
    for inventory in checked.servers:
        yield from _server(inventory, checked.guard)
    for member in checked.team:
        yield []
        yield from _describe(member)


def _server(inventory: Inventory, guard: GuardReport) -> Iterator[Line]:
    tools = inventory.tools
    cost = f"{words.count(len(tools), 'tool')}, about {words.count(_tokens(*tools), 'token')}"
    yield []
    yield [
        Span(f"  MCP server {inventory.server}", "bold"),
        dim(f" · {cost} · protocol {inventory.protocol}"),
    ]
    yield from _tools(inventory.tools, guard)
    prompts: list[Line] = [[mcp_prompts.usage(each), _about(each.description)] for each in inventory.prompts]
    yield from _section(["PROMPT", ""], prompts)
    resources: list[Line] = [
        [each.uri, _about(each.description or each.name)]
        for each in (*inventory.resources, *inventory.templates)
    ]
    yield from _section(["RESOURCE", ""], resources)


def _tools(specs: Sequence[ToolSpec], guard: GuardReport) -> list[Line]:
    rows: list[Line] = [
        [Span(spec.name, "cyan"), f"{_tokens(spec):,}", guard.describe(spec.name), _about(spec.description)]
        for spec in specs
    ]
    return _section(["TOOL", ">TOKENS", "KIND", ""], rows)


def _section(heads: Sequence[str], rows: Sequence[Line]) -> list[Line]:
    return [[], *(["  ", *line] for line in table(heads, rows))] if rows else []


def _about(description: str) -> Span:
    return dim(shorten(description, 48))
