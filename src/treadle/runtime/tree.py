"""Sub-agents: each is a run of its own, and the tree has one budget, one inbox and one cancel (rule 13)."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from treadle.core import budget
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError, NotFound, RunBusy, ToolError
from treadle.core.events import CancelRequested, Charged, Decided, Event, Noted, Noticed, Said, Started, Woken
from treadle.core.messages import Content, Media, Text
from treadle.core.outcomes import VERBS, Decision, Outcome, Request, Waiting
from treadle.runtime.host import Host
from treadle.runtime.journal import Journal

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent
    from treadle.runtime.call import CallContext
    from treadle.runtime.driver import Driver


def lineage(driver: "Driver | None") -> Iterator["Driver"]:
    """This driver, then its parent, up to the root."""
    while driver is not None:
        yield driver
        driver = driver.parent


def agents(driver: "Driver") -> list["Agent[Any]"]:
    return [each.agent for each in lineage(driver) if each.agent is not None]


async def drive_child(
    parent: "Driver", context: "CallContext", agent: "Agent[Any]", task: str, key: str
) -> Outcome[Any]:
    from treadle.runtime.answers import typed
    from treadle.runtime.driver import Driver

    run = derive_id(parent.state.run, context.call, key, length=16)
    _admit(parent, run)
    try:
        journal = await Journal.claim(parent.host, run)
    except NotFound:
        start = parent.state.start
        workspace = os.path.abspath(agent.workspace) if agent.workspace else start.workspace
        started = Started(
            run, agent.name, workspace, (*start.ancestors, start.run), context.call, start.scope
        )
        journal = Journal.new(parent.host, started, Said(_prompt(parent, task)), *_shared_budget(parent))
    child = Driver(journal, agent, parent)
    report_usage(child)  # a crash may have come between its spending and its parent's record of it
    try:
        outcome = await child.drive()
    except ConfigError as error:
        raise ToolError(f"Agent {agent.name} cannot run. {error}") from None
    # Peers keep their own critic's signal, which says nothing to the run above them.
    signal = journal.state.task.signal if agent.parts.flow is None else None
    if signal is not None and signal.signal == "accept":
        context.accepted = True
        return outcome
    return typed(agent, outcome)


def _admit(parent: "Driver", run: str) -> None:
    state = parent.state
    if run in state.charged:
        return
    for depth, ancestor in enumerate(lineage(parent), 1):
        if depth > (most := ancestor.state.setup.limits.depth):
            raise ToolError(f"Sub-agents may be nested at most {most} deep. Do this work yourself.")
    if state.task.children >= (most := state.setup.limits.children):
        raise ToolError(f"One task may start at most {most} sub-agents. Do the rest yourself.")
    parent.journal.record(Charged(run))


def _prompt(parent: "Driver", task: str) -> tuple[Content, ...]:
    """A flow has no model to look at what was attached, so its agents are given it."""
    given = parent.state.task.prompt if parent.state.setup.flow is not None else []
    return (Text(task), *(part for message in given for part in message.content if isinstance(part, Media)))


def _shared_budget(parent: "Driver") -> list[Event]:
    shared: dict[str, float] = {}
    for ancestor in lineage(parent):
        for name, rest in budget.left(ancestor.state).items():
            if name != "turns":
                shared[name] = min(rest, shared.get(name, rest))
    return (
        [Noticed("shared", f"You share what is left with others: {budget.describe(shared)}.")]
        if shared
        else []
    )


def report_usage(driver: "Driver") -> None:
    """What a child spends is its ancestors' at once, so that siblings see it before their next turn."""
    while (parent := driver.parent) is not None and driver.reported is not driver.state.usage:
        driver.reported = driver.state.usage
        if parent.state.outcome is None and parent.state.charged.get(driver.state.run) != driver.reported:
            parent.journal.record(Charged(driver.state.run, driver.reported))
            parent.vigil.stirred.set()  # it commits before it waits again, so lists and caps see this too
        driver = parent


async def shared_limit_spent(driver: "Driver") -> str | None:
    if driver.host.capped is not None:
        *_, root = lineage(driver)
        if reason := await driver.host.capped(root.state):
            return reason
    for ancestor in lineage(driver.parent):
        if reason := budget.spent(ancestor.state):
            return reason
    return "time" if driver.parent is not None and time_left(driver.parent) == 0 else None


def time_left(driver: "Driver") -> float | None:
    """Until the first time limit of this run or an ancestor."""
    least = None
    for each in lineage(driver):
        if (left := budget.time_left(each.state)) is not None:
            left = max(0.0, left - (driver.host.clock() - each.state.now))
            least = left if least is None else min(least, left)
    return least


def stop_the_clocks(driver: "Driver | None") -> None:
    """A wait for a person has just ended. It does not count against this run's time, or its ancestors'."""
    for each in lineage(driver):
        if each.state.setup.limits.time is not None and each.state.outcome is None:
            each.journal.record(Noted("answer", "The wait for a person does not count against the time."))


async def post_decision(host: Host, request: Request, decided: Decided, ancestors: Sequence[str]) -> None:
    """The decision goes to the run that asked, and wakes those above it."""
    if decided.decision is not None:
        _check_decision(request, decided.decision)
    await host.store.post({request.run: host.scrub(decided), **dict.fromkeys(ancestors, Woken())})


def _check_decision(request: Request, decision: object) -> None:
    """One that was stored with the wrong types could not be read back, and its run could never go on."""
    if not isinstance(decision, Decision):
        raise ConfigError(f"Request {request.id} takes a Decision, not {type(decision).__name__}.")
    if decision.verb not in (verbs := VERBS[request.kind]):
        raise ConfigError(
            f"Request {request.id} is of kind '{request.kind}', so it takes {' or '.join(verbs)}, "
            f"not {decision.verb}."
        )
    try:
        msgspec.convert(msgspec.structs.asdict(decision), Decision)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The decision on request {request.id}: {str(error).replace('`$.', '`')}") from None


async def cancel(host: Host, run: str, by: str = "") -> None:
    """Tell the run's driver to stop it, or do so here if it has none."""
    from treadle.runtime.driver import Driver

    await host.store.post({run: CancelRequested(by)})
    with suppress(RunBusy):
        await Driver(await Journal.claim(host, run), None).drive()


async def close_descendants(driver: "Driver") -> None:
    """Cancel the parked and the crashed, which nothing will now resume, and count what they had used."""
    state, store = driver.state, driver.host.store
    for each in reversed(await store.descendants(state.run)):
        if each.outcome is None or isinstance(each.outcome, Waiting) or each.requests:
            await cancel(driver.host, each.run, "its parent")
            each = await store.summary(each.run)
        if each.parent == state.run and state.charged.get(each.run) != each.usage:
            driver.journal.record(Charged(each.run, each.usage))
