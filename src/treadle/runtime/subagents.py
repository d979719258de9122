"""Dispatch: find the sub-agent that a task belongs to, or start one, and drive it (rule 13)."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from treadle.config.spec import AgentSpec
from treadle.core import budget, effects, origins
from treadle.core.apply import fold
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError, NotFound, ToolError
from treadle.core.events import Dispatched, Event, Noticed, Returned, Said
from treadle.core.messages import Content, Media, Text, text_of
from treadle.core.outcomes import Done, Incomplete, Limited, Outcome, Refused
from treadle.core.state import Child, State
from treadle.runtime import attachments
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.checks import typed
from treadle.runtime.journal import Journal, started

Drive = Callable[[ActiveRun], Awaitable[Outcome[Any]]]

GO_ON = "You are given this task again. Go on from where you stopped, and repeat nothing that you have done."


async def drive_child(
    parent: ActiveRun, call: str, agent: AgentSpec, task: Text, key: str, drive: Drive
) -> tuple[Outcome[Any], bool]:
    """The child's outcome, and whether it called the accept tool."""
    key = derive_id(parent.state.run, call, key, length=16)
    child = _take_on(parent, call, agent.name, task.text, key)
    await asyncio.shield(parent.journal.commit())  # a cancel must not tear the parent's write
    async with parent.child_locks[child.run], parent.child_places:
        run = await _open(parent, child, agent, task, key)
        run.report_usage()  # a crash may have come between its spending and its parent's record of it
        parent.children.add(run)
        try:
            outcome = await drive(run)
        except ConfigError as error:
            raise ToolError(f"Agent {agent.name} cannot run. {error}") from None
        finally:
            parent.children.remove(run)
        report_return(parent, run.state)
        if isinstance(outcome, Done) and outcome.attachments and parent.state.outcome is None:
            attachments.pass_up(run, outcome, parent)
    # Peers keep their own critic's signal, which says nothing to the run above them.
    signal = run.state.task.signal if agent.flow is None else None
    accepted = signal is not None and signal.signal == "accept"
    return outcome if accepted else typed(agent, outcome), accepted


def report_return(parent: ActiveRun, state: State) -> None:
    """Tell the parent how its child stopped, and what it did that the parent does not know yet."""
    child = parent.state.subagents.children.get(state.run)
    if child is None or state.outcome is None or parent.state.outcome is not None:
        return
    new = tuple(each for key, each in effects.of_run(state).items() if child.effects.get(key) != each)
    source = origins.of_run(state)
    clean = bool(source) and origins.has_clean_answer(state)
    withheld = tuple(state.actions.withheld[child.withheld :])
    if (
        new
        or withheld
        or (child.outcome, child.untrusted, child.clean) != (state.outcome.name, source, clean)
    ):
        parent.journal.record(Returned(child.run, state.outcome.name, new, source, clean, withheld=withheld))


async def learn_of_old_ones(parent: ActiveRun) -> None:
    """Format 1 recorded only what a child cost, so the rest is read from the children's own journals."""
    state, store = parent.state, parent.tree.store
    unknown = {run for run in state.charged if ":" not in run} - state.subagents.children.keys()
    for each in await store.descendants(state.run) if unknown else ():
        if each.run in unknown:
            events = await store.events(each.run)
            child, task = fold(events), next(event.content for event in events if isinstance(event, Said))
            work = derive_id(each.agent, text_of(task))
            parent.journal.record(Dispatched(child.start.call or "", each.run, each.agent, each.run, work))
            report_return(parent, child)


def _take_on(parent: ActiveRun, call: str, agent: str, task: str, key: str) -> Child:
    state = parent.state
    child, work = state.subagents.by_key.get(key), _work(state, agent, task)
    if child is None:
        if key not in state.charged:
            _admit(parent)
        child = next(
            (each for each in state.subagents.by_work.get(work, ()) if _is_free(state, each, call)), None
        )
    elif not child.owed:
        return child
    parent.journal.record(Dispatched(call, child.run if child else key, agent, key, work))
    return state.subagents.by_key[key]


def _work(state: State, agent: str, task: str) -> str:
    """A step of a flow is the same work throughout a task, whatever it is given."""
    flow, step = state.setup.flow, len(state.task.thread)
    if flow is None:
        return derive_id(agent, task)
    return derive_id(agent, state.subagents.asked, step if flow.peers else min(step, len(flow.agents) - 1))


def _is_free(state: State, child: Child, call: str) -> bool:
    holder = state.batch.get(child.call)
    if child.call != call and holder is not None and holder.phase != "finished":
        return False
    return child.owed or (state.setup.flow is not None and bool(child.effects))


def _admit(parent: ActiveRun) -> None:
    state = parent.state
    for depth, ancestor in enumerate(parent.lineage(), 1):
        if depth > (most := ancestor.state.setup.limits.depth):
            raise ToolError(f"Sub-agents may be nested at most {most} deep. Do this work yourself.")
    if state.budget.children >= (most := state.setup.limits.children):
        raise ToolError(f"One task may start at most {most} sub-agents. Do the rest yourself.")


async def _open(parent: ActiveRun, child: Child, agent: AgentSpec, task: Text, key: str) -> ActiveRun:
    try:
        journal = await parent.tree.patiently(lambda: Journal.claim(parent.tree, child.run))
    except NotFound:
        above = parent.state.start
        start = started(
            agent,
            child.run,
            above.workspace,
            above.scope,
            after=parent.root.state.start,
            dry_run=above.dry_run,
        )
        start = replace(start, ancestors=(*parent.state.start.ancestors, parent.state.run), call=child.call)
        run = ActiveRun(Journal.new(parent.tree, start), agent, parent)
        said = await run.middleware.message(_prompt(parent.state, task), key if key != child.run else "")
        run.journal.add_mail(said, *_shared_budget(parent), *_earlier(parent.state, child))
        return run
    run, heard = ActiveRun(journal, agent, parent), journal.state.subagents.heard
    if key != child.run and key not in heard and _needs_a_message(parent.state, child, journal):
        whole = parent.state.setup.flow or agent.flow or not journal.state.task.prompt
        try:
            journal.add_mail(
                await run.middleware.message(
                    _prompt(parent.state, task if whole else replace(task, text=f"{GO_ON}\n\n{task.text}")),
                    key,
                )
            )
        except BaseException:
            await journal.release()
            raise
    return run


def _needs_a_message(parent: State, child: Child, journal: Journal) -> bool:
    """A child that was only interrupted is resumed. One that came to an end would just end so again."""
    state = journal.state
    if parent.setup.flow is not None or (state.veto and state.veto.subject == "message"):
        return True
    if isinstance(state.outcome, Done):
        return child.task != parent.subagents.asked  # an answer from an earlier task may be out of date
    return isinstance(state.outcome, Incomplete | Limited | Refused) and not (
        state.budget.capped or state.batch
    )


def _prompt(parent: State, task: Text) -> tuple[Content, ...]:
    """A flow has no model to look at what was attached, so its agents are given it."""
    given = parent.task.prompt if parent.setup.flow is not None else []
    return (task, *(part for message in given for part in message.content if isinstance(part, Media)))


def _earlier(parent: State, child: Child) -> list[Event]:
    """A peer starts afresh in each round, and the thread holds only what it said."""
    rounds = (
        parent.subagents.children.values()
        if parent.setup.flow is not None and parent.setup.flow.peers
        else ()
    )
    done = effects.account(
        each for each in rounds if each.agent == child.agent and each.task == parent.subagents.asked
    )
    return [Noticed("earlier", f"You acted in earlier rounds. {done}")] if done else []


def _shared_budget(parent: ActiveRun) -> list[Event]:
    shared: dict[str, float] = {}
    for ancestor in parent.lineage():
        for name, rest in budget.left(ancestor.state).items():
            if name != "turns":
                shared[name] = min(rest, shared.get(name, rest))
    return (
        [Noticed("shared", f"You share what is left with others: {budget.describe(shared)}.")]
        if shared
        else []
    )
