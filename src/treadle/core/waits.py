"""All that a run can wait for. Every kind of wait parks alike, as one `Waiting` outcome.

A wait for a person is a request. One for a time or an event is an `Awaited`, which the store indexes so that
a service can wake the run. One for a sub-agent is its call's `CallParked`. A new kind of wait starts and
ends in `advance`, and says in `wait` what it adds to `Waiting`.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from treadle.core import untrusted
from treadle.core.calls import arguments_of, arguments_or_text, derive_id
from treadle.core.durations import seconds
from treadle.core.errors import ConfigError, ToolError
from treadle.core.events import CallFinished, Decided, Requested, WaitStarted
from treadle.core.messages import Text
from treadle.core.outcomes import Awaited, Outcome, Request, RequestKind, Waiting
from treadle.core.state import SLEEP, WAIT_FOR_EVENT, CallState, State, is_own
from treadle.core.steps import Append, Wait

_ENDED_EARLY = "The wait ended early, because a message came."


def wait(state: State) -> Wait:
    """For the run's own requests and waits, and for whatever its parked calls wait for."""
    own = [
        Waiting(until=each.until, events=(each.event,) if each.event else ())
        for each in state.waits
        if each.call
    ]
    parked = [each.parked for each in state.batch.values() if isinstance(each.parked, Waiting)]
    return Wait(combined([Waiting(requests=state.requests), *own, *parked]))


def combined(waits: Sequence[Waiting]) -> Waiting:
    requests = tuple(request for each in waits for request in each.requests)
    events = tuple(dict.fromkeys(name for each in waits for name in each.events))
    until = min((each.until for each in waits if each.until is not None), default=None)
    if requests or not (events or until):
        reason, detail = None, "The run is waiting for a person."
    elif events:
        reason, detail = "event", f"The run is waiting for the event {' or '.join(events)}."
    else:
        reason, detail = "timer", "The run is sleeping."
    return Waiting(reason, detail, requests=requests, until=until, events=events)


def is_over(outcome: Outcome[Any] | None, now: float) -> bool:
    """Whether time alone has ended the wait of a parked run. All else that ends one comes as mail."""
    ends = (
        [outcome.until, *(each.expires for each in outcome.requests)] if isinstance(outcome, Waiting) else []
    )
    return any(end is not None and end <= now for end in ends)


def is_wait(slot: CallState) -> bool:
    return is_own(slot.spec, SLEEP, WAIT_FOR_EVENT)


def advance(state: State, slot: CallState) -> Append | None:
    """Start or end the wait of a call that is cleared to run. None while it goes on."""
    if (awaited := slot.awaited) is None:
        try:
            return Append(WaitStarted(_awaited(state, slot)))
        except (ToolError, ConfigError) as error:  # a mask can spoil the arguments
            return Append(CallFinished(slot.call.id, (Text(str(error)),), "error"))
    if slot.received is not None:
        text = slot.received.text
    elif awaited.until is not None and awaited.until <= state.now:
        text = time_is_up(awaited.event)
    elif state.conversation.pending:
        text = _ENDED_EARLY
    else:
        return None
    result = CallFinished(slot.call.id, (Text(text),))
    return Append(_for_a_script(result, text, slot) if slot.inner else result)


def _for_a_script(result: CallFinished, text: str, slot: CallState) -> CallFinished:
    """A script reads no prose, so it goes on only if what it waited for has come."""
    if slot.received is not None and slot.received.id:
        return replace(result, content=(Text(untrusted.enclosed(text)),), is_json=True)
    if text == _ENDED_EARLY:
        return replace(result, status="skipped")
    return replace(result, status="error") if slot.awaited and slot.awaited.event else result


def time_is_up(event: str | None) -> str:
    return f"The event {event} did not come in time." if event else "The sleep is over."


def _awaited(state: State, slot: CallState) -> Awaited:
    arguments = arguments_of(slot.call)
    length = arguments.get("duration" if slot.call.tool == SLEEP else "timeout")
    until, name = None if length is None else state.now + seconds(length), str(arguments.get("name", ""))
    return Awaited(
        slot.call.id, until, name, arguments.get("match") or {}, tuple(state.received.get(name, ()))
    )


def request(state: State, kind: RequestKind, **details: Any) -> Append:
    wait = state.setup.limits.wait_time
    opened = Request(
        derive_id(state.run, "request", state.seq),
        kind,
        state.run,
        state.start.agent,
        created=state.now,
        expires=None if wait is None else state.now + wait,
        dry_run=state.start.dry_run,
        **details,
    )
    return Append(Requested(opened))


def request_for(state: State, slot: CallState, kind: RequestKind) -> Append:
    call, ruling = slot.call, slot.ruling
    arguments = arguments_or_text(call)
    if kind == "question":
        text = str(arguments.get("question", ""))
    elif kind == "approval":
        text = f"Approval is required by {ruling and ruling.by}."
        if state.start.dry_run:  # an effect would have been withheld
            text += " This is a dry run, but the call only reads, so it really runs if you approve."
    elif slot.phase == "lost":
        text = "This call started and never finished, so it may have had effects. Approve to run it again."
    elif slot.repeats is not None and slot.repeats.status == "ok":
        text = "A sub-agent made this call before its work broke off. Approve to run it a second time."
    else:
        text = "The same call was made before, and may have had effects. Approve to run it again."
    shown = {name: getattr(ruling, name) for name in ("preview", "diff", "rules", "origins") if ruling}
    schema = slot.spec.parameters if slot.spec and kind != "question" else None
    about = {"call": call.id, "tool": call.tool, "arguments": arguments, "schema": schema}
    return request(state, kind, text=text, **about, **shown)


def expiry(state: State) -> Append | None:
    for opened in state.requests:
        if opened.expires is not None and opened.expires <= state.now:
            return Append(Decided(opened.id))
    return None
