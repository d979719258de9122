"""The gate: whether a call may run is decided here, outside the model (rule 10)."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from treadle.config import definition
from treadle.config.spec import AgentSpec
from treadle.core import grants, masks
from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError, describe_error
from treadle.core.events import CallFinished, GateCause, Gated, Verdict
from treadle.core.messages import Call, Text, ToolSpec
from treadle.core.ports.tool import Arguments, Subjects, Tool
from treadle.core.rules import judge
from treadle.core.state import ASK_HUMAN, State
from treadle.core.truncation import shorten
from treadle.middleware.chain import Veto
from treadle.runtime import dry_run, guarding, workspaces
from treadle.runtime.active_run import ActiveRun
from treadle.util.tasks import call_within
from treadle.util.text import suggest
from treadle.util.threads import in_thread

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Ruling(NamedTuple):
    verdict: Verdict
    by: str
    cause: GateCause


async def gate(
    run: ActiveRun, call: Call, tool: Tool | None, *, protect: bool = True
) -> Gated | CallFinished:
    """Without `protect`, no file counts as defining the run's agents, and no diff is made."""
    if tool is None:
        return _invalid(call, _no_such_tool(call.tool, run.state))
    try:
        # The loop's own tools only pass words on, to a person or to another model.
        if run.state.conversation.masked and tool.spec.source != "treadle":
            masks.refuse_a_copy(call)
        call = masks.as_written(call, run.tree.scrub.secrets)
    except ToolError as error:
        return _invalid(call, str(error))
    gated: Gated | CallFinished
    try:
        gated = await dry_run.amend(run, call, tool, await _judge(run, call, tool, protect))
    except ToolError as error:
        gated = _invalid(call, str(error))
    except Exception as error:  # a validator of the user's own
        gated = _invalid(call, f"The call did not run. {describe_error(error)}")
    try:  # an error or a preview may quote what the tool has read
        if isinstance(gated, CallFinished):
            return replace(gated, content=await run.middleware.tool_content(call.tool, gated.content))
        if (canned := gated.canned) is not None:
            content = await run.middleware.tool_content(call.tool, canned.content)
            gated = replace(gated, canned=replace(canned, content=content))
        if gated.preview:
            return replace(gated, preview=await run.middleware.tool_text(call.tool, gated.preview))
    except Veto as veto:
        return _invalid(call, f"The call did not run. {veto}")
    return replace(gated, diff=await workspaces.diff(run)) if protect and gated.verdict == "ask" else gated


async def _judge(run: ActiveRun, call: Call, tool: Tool, protect: bool) -> Gated:
    state, spec, arguments = run.state, tool.spec, arguments_of(call)
    if tool.validate is not None:
        tool.validate(arguments)
    if spec.source == "treadle" and (spec.name == ASK_HUMAN or state.setup.flow is not None):
        return Gated(call.id, "allow", "the harness", cause="runtime")
    subjects = tool.subjects(arguments) if tool.subjects is not None else None
    verdict, by, cause = await rule(run, spec, arguments, subjects)
    if protect and verdict != "deny" and (defining := await _defining(run, tool, arguments)):
        verdict, by, cause = "ask", defining, "definition"
    guarded = await guarding.judge(run, call, tool, arguments) if verdict != "deny" else None
    if guarded is not None and guarded.verdict == "deny":
        return guarded
    if guarded is not None and cause != "definition":
        verdict, by, cause = "ask", guarded.by, guarded.cause
    if verdict != "ask":
        return Gated(call.id, verdict, by, cause=cause)
    person, granted = state.grants.tools.get(spec.name, ("", None))
    each_time = cause in ("definition", "guard", "workspace") or (subjects is not None and subjects.unclear)
    if granted is not None and granted == state.specs[spec.name] and not each_time:
        return Gated(call.id, "allow", f"{person or 'a person'}, for the rest of this run", cause="person")
    gated = Gated(call.id, "ask", by, cause=cause, origins=guarded.origins if guarded else ())
    if not each_time:
        lineage = [agent.rules for agent in run.agents]
        gated = grants.apply_to(gated, state, lineage, state.specs.get(spec.name, spec), arguments, subjects)
    if gated.verdict == "ask" and tool.preview:
        return replace(
            gated, preview=await call_within(run.agents[0].limits.tool_time, tool.preview, arguments)
        )
    return gated


def _invalid(call: Call, why: str) -> CallFinished:
    return CallFinished(call.id, (Text(why),), "error")


async def confirm(run: ActiveRun, call: Call, tool: Tool) -> None:
    """Raises `ToolError` if this call's path has come to lead to a defining file since it was gated."""
    if tool.writes is not None:
        defining, ruling = await _defining(run, tool, arguments_of(call)), run.state.batch[call.id].ruling
        if defining is not None and (ruling is None or defining != ruling.by):
            raise ToolError(
                f"Nothing was written: approval is now required by {defining}. Call again to ask."
            )


async def _defining(run: ActiveRun, tool: Tool, arguments: Arguments) -> str | None:
    """An agent cannot change what defines it without a person, whatever its rules allow."""
    if not definition.may_change_files(tool):
        return None
    workspace = Path(run.state.start.workspace)
    name = await in_thread(definition.changed_by, run.agents, run.tree.served, workspace, tool, arguments)
    return name and f"the agent's definition, which includes {name}"


async def rule(run: ActiveRun, spec: ToolSpec, arguments: Arguments, subjects: Subjects | None) -> Ruling:
    """The strictest ruling of an agent and its ancestors, who can forbid or ask but cannot allow."""
    rulings: list[Ruling] = []
    for level, agent in enumerate(run.agents):
        found: dict[GateCause, tuple[Verdict, str] | None] = {
            "rule": judge(agent.rules, spec, arguments, subjects)
        }
        if agent.policy is not None:
            found["policy"] = await _by_policy(run, agent, spec, arguments)
        for cause, ruling in found.items():
            if ruling is not None and level == 0:
                rulings.append(Ruling(*ruling, cause))
            elif ruling is not None and ruling[0] != "allow":
                rulings.append(Ruling(ruling[0], f"{ruling[1]}, of agent {agent.name}", cause))
    if rulings:
        return max(rulings, key=lambda ruling: _STRICTNESS[ruling.verdict])
    if spec.trusted:
        return Ruling("allow", "default", "default")
    return Ruling("ask", "default, as no rule allows it", "default")


async def _by_policy(
    run: ActiveRun, agent: AgentSpec, spec: ToolSpec, arguments: Arguments
) -> tuple[Verdict, str] | None:
    """A policy that breaks or hangs denies."""
    policy, context = agent.policy, [run.context] if agent.policy_takes_context else []
    assert policy is not None
    name = f"the policy {getattr(policy, '__name__', type(policy).__name__)}"
    try:
        # A sync policy may use what belongs to the program's thread, such as a SQLite connection.
        verdict = await call_within(
            agent.limits.tool_time, policy, spec.full_name or spec.name, arguments, *context, on_loop=True
        )
    except Exception as error:
        return "deny", f"{name}, which raised {describe_error(error)}"
    if verdict is None:
        return None
    if verdict not in ("allow", "ask", "deny"):
        return "deny", f"{name}, which returned {verdict!r} and not allow, ask, deny or None"
    return verdict, name


def _no_such_tool(name: str, state: State) -> str:
    shown = [spec.name for spec in state.conversation.shown]
    known = f"The tools are: {', '.join(shown)}." if shown else "You have no tools; answer without one."
    return f"Unknown tool '{shorten(name, 80)}'.{suggest(name, state.specs)} {known}"
