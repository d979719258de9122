"""The only place where state changes. An event that cannot follow is rejected, and changes nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.core import events as e
from treadle.core.apply import calls, children, history, messages, run, scripts
from treadle.core.apply.validate import why_invalid
from treadle.core.errors import JournalError
from treadle.core.state import State


def apply(state: State, event: e.Event) -> None:
    if (why := why_invalid(state, event)) is not None:
        raise JournalError(f"Run {state.run}, event {state.seq + 1} ({type(event).__name__}): {why}.")
    kind, gap = type(event), 0.0
    if event.at > 0:  # a clock that was wrong for a while must not leave the run in the future
        gap, state.now = max(0.0, event.at - state.now), event.at
    # Time with no driver, or spent waiting for a person, is not the run's.
    if not (
        kind in _AFTER_A_WAIT
        or (kind is e.Compacted and state.outcome)
        or (type(event) is e.Noted and event.topic in (e.ANSWER, e.WAITED))
    ):
        state.elapsed += gap
    if kind is e.Replied:
        state.budget.last_latency = gap
    state.seq += 1
    _TRANSITIONS[kind](state, event)
    if state.script is not None and state.script.queued:
        scripts.admit(state, state.script)
    if kind not in _NO_PROGRESS and state.outcome is None:  # a stopped run may be compacted
        state.prior = None


def begin(event: e.Event | None) -> State:
    if not isinstance(event, e.Started):
        raise JournalError("A journal must begin with a 'started' event.")
    return State(event, now=event.at)


def fold(events: Sequence[e.Event]) -> State:
    state = begin(events[0] if events else None)
    for event in events[1:]:
        apply(state, event)
    return state


def unfold(events: Sequence[e.Event]) -> Iterator[tuple[State, e.Event]]:
    """Each event after the first, with the state just before it. That state is changed in place."""
    state = begin(events[0] if events else None)
    for event in events[1:]:
        yield state, event
        apply(state, event)


_NO_PROGRESS = {
    e.Stopped, e.Resumed, e.Forked, e.Configured, e.DepsGiven, e.Noted, e.Woken, e.Charged, e.Dispatched,
    e.Returned, e.Deferred, e.Withdrawn,
}  # fmt: skip
_AFTER_A_WAIT = {e.Resumed, e.Decided, e.Woken, e.EventReceived}


_TRANSITIONS: dict[type[e.Event], Callable[[State, Any], None]] = {
    e.Configured: run.configured,
    e.Resumed: run.resumed,
    e.DepsGiven: run.deps_given,
    e.Forked: run.forked,
    e.Stopped: run.stopped,
    e.CancelRequested: run.cancel_requested,
    e.Charged: run.charged,
    e.Capped: run.capped,
    e.Vetoed: run.vetoed,
    e.Deferred: run.deferred,
    e.WaitStarted: calls.wait_started,
    e.EventReceived: calls.event_received,
    e.Said: messages.said,
    e.Imported: messages.imported,
    e.Withdrawn: messages.withdrawn,
    e.Noticed: messages.noticed,
    e.Replied: messages.replied,
    e.ModelFailed: messages.model_failed,
    e.SummedUp: messages.summed_up,
    e.Checked: messages.checked,
    e.Delegated: calls.delegated,
    e.Dispatched: children.dispatched,
    e.Returned: children.returned,
    e.Gated: calls.gated,
    e.Requested: calls.requested,
    e.Decided: calls.decided,
    e.CallStarted: calls.call_started,
    e.CallParked: calls.call_parked,
    e.ScriptAdvanced: scripts.advanced,
    e.Woken: calls.woken,
    e.CallFinished: calls.call_finished,
    e.Cleared: history.cleared,
    e.Compacted: history.compacted,
    e.Noted: run.noted,
    e.Included: run.included,
    e.Attached: run.attached,
}
