"""What follows an outcome: its delivery or notice, its events, and the next run.

Every id here derives from the outcome's place in its journal, so a crash halfway does nothing twice.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from treadle.config.spec import AgentSpec
from treadle.core import origins
from treadle.core.apply import unfold
from treadle.core.calls import derive_id
from treadle.core.errors import NotFound
from treadle.core.events import CallFinished, Event, Started, Stopped
from treadle.core.labels import given
from treadle.core.outcomes import Cancelled, Done, Outcome, Refused, Waiting
from treadle.runtime import next_run
from treadle.service import logs
from treadle.service.context import ServiceContext
from treadle.service.delivery import formatting, sending
from treadle.service.triggers import events
from treadle.stores import outbox, pending_outcomes
from treadle.stores.database import Connection
from treadle.stores.pending_outcomes import PendingOutcome
from treadle.stores.service import timers
from treadle.stores.service.timers import ScheduledRun, Timer
from treadle.util import clock

_REFUSALS_A_MINUTE = 20  # that are notified; a flood of rejections must not become a flood of email
_COUNTS = ("hops", "repeats")  # labels that a run passes on to those it causes


async def act_on(service: ServiceContext, pending: PendingOutcome) -> None:
    agent = service.registry.specs[pending.agent]
    try:
        start, *before, stop = (await service.store.events(pending.run))[: pending.seq]
    except NotFound:  # deleted meanwhile
        return
    assert isinstance(start, Started) and isinstance(stop, Stopped)
    outcome, key = stop.outcome, f"{pending.run} {pending.seq}"
    fields = formatting.with_links(formatting.outcome_fields(outcome, start.labels), service.url)
    is_new = _is_new(outcome, before)
    is_real = not start.dry_run
    if is_new and is_real:
        await _fire_events(service, start, fields, key)
    timer = _next_run_timer(agent, start, before, outcome) if is_real else None

    def record(connection: Connection) -> bool:
        if not pending_outcomes.remove(connection, pending):
            return False
        if is_new and is_real and not _flooding(connection, agent, outcome):
            sending.enqueue(connection, agent, key, fields)
        if timer is not None:
            timers.add(connection, timer)
        return True

    # Unsynced: if a power cut undoes this, it is done again, with the same ids.
    if await service.database.write(record, sync=False, quick=True) and is_new:
        reason = fields.get("reason") or ""
        service.metrics.outcomes.labels(agent.name, outcome.name, reason).inc()
        log = logs.info if isinstance(outcome, Done | Waiting) else logs.warning
        detail = None if isinstance(outcome, Waiting) else fields.get("detail")
        log(
            fields["type"],
            run=pending.run,
            agent=agent.name,
            reason=reason,
            detail=detail,
            turns=outcome.turns,
            dry_run=start.dry_run or None,
        )


def _is_new(outcome: Outcome[Any], before: Sequence[Event]) -> bool:
    """False for a run that was resumed and has parked again on the same requests."""
    if not isinstance(outcome, Waiting):
        return True
    waits = [
        each.outcome for each in before if isinstance(each, Stopped) and isinstance(each.outcome, Waiting)
    ]
    news = attrgetter("id", "reviewer", "edit_error")
    notified = {news(request) for wait in waits for request in wait.requests}
    return any(news(request) not in notified for request in outcome.requests)


def _flooding(connection: Connection, agent: AgentSpec, outcome: Outcome[Any]) -> bool:
    if not (agent.service.notify and isinstance(outcome, Refused) and outcome.reason == "admission"):
        return False
    return outbox.recent(connection, agent.name, "run.refused", clock.now() - 60) >= _REFUSALS_A_MINUTE


async def _fire_events(service: ServiceContext, start: Started, fields: dict[str, Any], key: str) -> None:
    labels = _inherited_labels(start, "hops")
    if int(labels["hops"]) > events.MOST_HOPS + 1:  # this is the refusal that ended a loop
        return
    for word in ["waiting"] if fields["outcome"] == "waiting" else [fields["outcome"], "finished"]:
        await events.fire(service, lambda _: True, f"{start.agent}.{word}", fields, key, labels)


def _next_run_timer(
    agent: AgentSpec, start: Started, before: list[Event], outcome: Outcome[Any]
) -> Timer | None:
    if agent.service.next_run is None or isinstance(outcome, Waiting | Cancelled | Refused):
        return None
    ends = [
        n for n, each in enumerate(before) if isinstance(each, Stopped) and each.outcome.name != "waiting"
    ]
    if (asked := next_run.asked(before[ends[-1] :] if ends else before)) is None:
        return None
    call, due, prompt = asked
    at, source = next(
        (event.at, origins.of_call(state, state.batch[call]))
        for state, event in unfold([start, *before])
        if isinstance(event, CallFinished) and event.call == call
    )
    labels = _inherited_labels(start, "repeats") | {"trigger": "next_run"}
    scheduled = ScheduledRun(prompt, labels, start.scope, at, source)
    return Timer(derive_id(start.run, call, length=16), agent.name, due, scheduled)


def _inherited_labels(start: Started, counted: str) -> dict[str, str]:
    counts = {name: start.labels[name] for name in _COUNTS if name in start.labels}
    return given(start.labels) | counts | {counted: str(int(counts.get(counted, 0)) + 1), "after": start.run}
