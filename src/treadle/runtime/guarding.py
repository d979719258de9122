"""The guard in a live run: its part of the gate, and the origins of what leaves or enters the journal."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from treadle.config.spec import AgentSpec
from treadle.core import events as e
from treadle.core import guard, masks, origins
from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.guard import Guard, Objection, Vouchers
from treadle.core.literals import Literals, passed_to
from treadle.core.messages import Call, Marks
from treadle.core.ports.tool import Arguments, Tool
from treadle.core.sandbox import is_offline, strictest
from treadle.core.scripts import source_of
from treadle.core.state import DONE_WHEN, HISTORY, INCLUDE, State
from treadle.runtime import checks, provenance
from treadle.runtime.active_run import ActiveRun
from treadle.tools.code.signatures import functions, parameters

MOST_ORIGINS = 20  # that one request lists


def guards_of(agents: Iterable[AgentSpec]) -> list[Guard]:
    return [agent.guard for agent in agents if agent.guard is not None]


def is_read_only(tool: Tool, agents: Sequence[AgentSpec]) -> bool:
    """Whether a call to this tool changes nothing itself. `agents` are a run's, and need have no guard."""
    return guard.marks_of(tool, guards_of(agents)).read_only


def sources(run: ActiveRun, tools: dict[str, Tool]) -> tuple[str, ...]:
    """The tools whose results are untrusted, with any that the run has called and has no longer."""
    guards = guards_of(run.agents)
    called = run.state.origins.called
    imports = HISTORY in called or any(isinstance(each, e.Imported) for each in run.journal.unread)
    by_default = {INCLUDE: bool(run.agents[0].include), HISTORY: imports}

    def is_source(name: str) -> bool:
        listed = any(guard.lists(each.untrusted, name) for each in guards)
        return listed or (by_default.get(name, False) and not trusts(run.agents, name))

    return (
        *(name for name, tool in tools.items() if guard.marks_of(tool, guards).untrusted),
        *filter(is_source, sorted({*by_default, *({DONE_WHEN, *called} - tools.keys())})),
    )


def trusts(agents: Sequence[AgentSpec], name: str) -> bool:
    """Whether the guard is told to trust a tool, whichever run wrote the files or notes that it reads."""
    return any(guard.lists(each.trusted, name) for each in guards_of(agents)[-1:])


async def judge(run: ActiveRun, call: Call, tool: Tool, arguments: Arguments) -> e.Gated | None:
    """The guard's verdict, or None if it leaves the call to the rules."""
    if not (guards := guards_of(run.agents)):
        return None
    slot = run.state.batch[call.id]
    if slot.edit is not None or slot.proposed is not None:  # a person wrote this version, and approved it
        return None
    verdict: e.Verdict = "deny" if any(each.then == "deny" for each in guards) else "ask"
    if not (source := origins.of_call(run.state, slot)):
        if not await _may_run_steered_files(run, call, tool, arguments, guards):
            return None
        by = "the guard, as this command could run files that were written after untrusted text was read"
        return e.Gated(call.id, verdict, by, cause="workspace")
    if (found := _objection(run, call, tool, arguments, guards)) is None:
        return None
    by = f"the guard, as the run has read untrusted text from {source} and {found.reason}"
    if len(found.origins) > MOST_ORIGINS:
        by += f" ({len(found.origins):,} values, of which {MOST_ORIGINS} are listed)"
    listed = found.origins[:MOST_ORIGINS]
    traced = listed if verdict == "deny" else await provenance.traced(run, listed)
    return e.Gated(call.id, verdict, by, cause="guard", origins=traced)


async def _may_run_steered_files(
    run: ActiveRun, call: Call, tool: Tool, arguments: Arguments, guards: Sequence[Guard]
) -> bool:
    """A run that has read nothing would otherwise run, with a network, what an exposed one left."""
    if tool.reads is None or tool.writes is not None or guard.is_exempt(tool.spec, guards):
        return False
    is_a_way_out = guard.is_checked(guard.marks_of(tool, guards))
    return is_a_way_out and await is_marked(run, call.tool, tool.reads(arguments), steered=True)


def _objection(
    run: ActiveRun, call: Call, tool: Tool, arguments: Arguments, guards: Sequence[Guard]
) -> Objection | None:
    if guard.is_exempt(tool.spec, guards):
        return None
    marks = guard.marks_of(tool, guards)
    if marks.local and _written_by(tool) and (runner := _runner(run, guards)):
        marks = Marks(destinations=marks.destinations)
        found = guard.objection(tool, marks, arguments, _vouchers(run, call, guards))
        return found and Objection(f"{runner} with a network could run what this call writes", found.origins)
    if not guard.is_checked(marks):
        return None
    return guard.objection(tool, marks, arguments, _vouchers(run, call, guards))


def _written_by(tool: Tool) -> Callable[[Arguments], Path] | None:
    """A command may write anywhere in the folder that it works on."""
    return tool.writes or (None if tool.marks.read_only or tool.spec.idempotent else tool.reads)


def _runner(run: ActiveRun, guards: Sequence[Guard]) -> str | None:
    """A test suite or a server runs the workspace's code, so what is written there does not stay there."""

    def is_exempt(name: str) -> bool:
        return all(guard.lists(each.exempt, name) for each in guards)

    def has_a_check(agent: AgentSpec, offline: bool) -> bool:
        offline |= is_offline(agent.sandbox)
        shared = any(is_offline(member.sandbox) and member.workspace is None for member in agent.team)
        own = checks.runs_commands(agent) and not (offline or shared or is_exempt(DONE_WHEN))
        return own or any(has_a_check(member, offline) for member in agent.team)

    for each in run.lineage():
        offline = is_offline(strictest(agent.sandbox for agent in each.agents))
        if each.agent is not None and has_a_check(each.agent, offline):
            return "a check"
        if not offline and each.state.jobs.running() and not is_exempt("shell"):
            return "a background job"
    return None


def _vouchers(run: ActiveRun, call: Call, guards: Sequence[Guard]) -> Vouchers:
    """Not the whole of a setup's instructions: a server or a file of the workspace wrote some of those."""
    texts: list[Sequence[str]] = []
    for each in run.lineage():
        if each.agent is not None:
            own = each.state.setup.written if callable(each.agent.instructions) else each.agent.instructions
            texts.append([own or ""])
        texts.append(each.state.origins.written)
        if INCLUDE not in each.state.origins.tools:
            texts.append([*each.state.conversation.included.values()])
    allow = [rule for agent in run.agents for rule in agent.rules.allow]
    return Vouchers(texts, allow, any(each.strict for each in guards), _literals(run.state, call))


def _literals(state: State, call: Call) -> Callable[[str], Literals]:
    """By parameter. A script that was written before any untrusted text was read is the user's intent."""
    script = state.script
    if script is None or call.id not in script.open or origins.of_call(state, script.slot):
        return lambda parameter: Literals()
    code = source_of(arguments_of(script.slot.call)["code"])
    function, spec = next(
        each for each in functions(script.specs.values()).items() if each[1].name == call.tool
    )
    known = {
        own: passed_to(code, function, n, name) for n, (name, own) in enumerate(parameters(spec).items())
    }
    return lambda parameter: known.get(parameter, Literals())


def tracks_files(run: ActiveRun) -> bool:
    """A tree with no guard never asks the store about a file."""
    return any(each.guard is not None for agent in run.agents for each in agent.with_team())


async def before_writing(run: ActiveRun, call: Call, tool: Tool) -> None:
    """What a call may write is marked before it runs, so that no reader can come between the two."""
    if (place := _written_by(tool)) is None:
        return
    state = run.state
    steered = bool(origins.of_call(state, state.batch[call.id]))
    if steered or call.tool in state.origins.tools or await reads_a_marked_file(run, call, tool):
        path = os.path.realpath(place(arguments_of(call)))
        await run.tree.patiently(lambda: run.tree.store.mark_untrusted(path, steered=steered))


async def before_setup(run: ActiveRun, workspace: str) -> None:
    """A setup command has the network, and what it fetches is usually a repository that others write to."""
    if tracks_files(run) and not trusts(run.agents, origins.SETUP):
        await run.tree.patiently(lambda: run.tree.store.mark_untrusted(os.path.realpath(workspace)))


async def reads_a_marked_file(run: ActiveRun, call: Call, tool: Tool) -> bool:
    if tool.reads is None:
        return False
    try:
        path = tool.reads(arguments_of(masks.as_written(call, run.tree.scrub.secrets)))
    except ToolError:  # a link has been changed since the gate
        path = Path(run.state.start.workspace)
    return await is_marked(run, call.tool, path)


async def is_marked(run: ActiveRun, reader: str, path: Path, *, steered: bool = False) -> bool:
    """Whether this file, or any in this folder, may hold untrusted text."""
    if trusts(run.agents, reader):
        return False
    real = os.path.realpath(path)
    return await run.tree.patiently(lambda: run.tree.store.is_untrusted(real, steered=steered))
