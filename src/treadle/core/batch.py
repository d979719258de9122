"""The calls of one reply: gate them all, ask people, run what may run (rules 9 and 10)."""

from collections.abc import Iterable, Sequence
from typing import assert_never

from msgspec.structs import replace

from treadle.core import budget, dry_run, edits, giving_up, scripts, waits
from treadle.core.events import CallFinished, Decided, Event
from treadle.core.messages import Status, Text
from treadle.core.outcomes import RequestKind, Waiting
from treadle.core.state import ASK_HUMAN, GIVE_UP, CallState, Script, State, is_own
from treadle.core.steps import Abandon, Append, Execute, Gate, Join, Step, Stop

NEVER_STARTED = "This call never started, so it had no effects."
MAY_HAVE_RUN = "This call started and was interrupted. It may have had effects: check before you repeat it."


def advance(state: State) -> Step:
    slots = [slot for slot in state.batch.values() if slot.phase != "finished"]
    if state.script is not None:
        slots.sort(key=lambda slot: not slot.inner)  # so that a script which is abandoned can tell of them
    if abandoned := [_abandoned(slot) for slot in slots if _is_abandoned(state, slot)]:
        return Abandon(abandoned)
    opened = state.requests
    hold_approved = any(request.kind == "approval" for request in opened)
    due = ("due",) if hold_approved else ("due", "postponed")
    ungated = [slot.call for slot in slots if slot.phase == "new" and slot.gating in due]
    if ungated and state.script is not None:  # calls join as others end, and replay must find the same order
        return Gate(ungated)
    for slot in slots:
        if slot.edit is None and (result := _result_without_running(state, slot)) is not None:
            return Append(result)
    if ungated:
        return Gate(ungated)
    for slot in slots:
        if slot.edit is not None:
            return edits.advance(slot, slot.edit)
        if slot.request is None and (kind := _needs(slot)) is not None:
            return waits.request_for(state, slot, kind)
    if opened and (expiry := waits.expiry(state)) is not None:
        return expiry
    ready = _ready(slots, hold_approved) if state.script is None else _ready_in(state.script, hold_approved)
    for slot in filter(waits.is_wait, ready):
        if (step := waits.advance(state, slot)) is not None:
            return step
    calls = [slot.call for slot in ready if not waits.is_wait(slot)]
    if calls and budget.time_left(state) != 0:
        return Execute(calls)
    if state.working:
        return Join()
    if calls:
        return budget.limited(state, "time")
    for slot in slots:
        if slot.parked is not None and not isinstance(slot.parked, Waiting):
            where = f"In agent {slot.parked.agent}: " if slot.parked.agent else ""
            return Stop(replace(slot.parked, detail=where + slot.parked.detail))
    return waits.wait(state)


def approvals_remain(state: State, mail: Sequence[Event]) -> bool:
    """If so the other calls need not be gated again yet, which would cost a whole batch for each decision."""
    decided = {each.request for each in mail if isinstance(each, Decided)}
    return bool(decided) and any(
        each.kind == "approval" and each.id not in decided for each in state.requests
    )


def _needs(slot: CallState) -> RequestKind | None:
    """What a person has to settle before this call may run."""
    if slot.phase == "lost":
        return None if slot.repeatable else "uncertain"
    if slot.phase != "new":
        return None
    if is_own(slot.spec, ASK_HUMAN):
        return "question"
    if slot.doubtful:
        return "uncertain"
    return "approval" if slot.verdict == "ask" else None


def _ready(slots: Iterable[CallState], hold_approved: bool) -> list[CallState]:
    """Calls that may start now. One that is not parallel runs alone, in its place in the order."""
    ready = []
    for position, slot in enumerate(slots):
        alone = slot.spec is not None and not slot.spec.parallel
        if alone and position > 0:
            break
        cleared = slot.request is None or (slot.decided is not None and not hold_approved)
        if cleared and slot.phase in ("new", "lost"):
            ready.append(slot)
        if alone:
            break
    return ready


def _ready_in(script: Script, hold_approved: bool) -> list[CallState]:
    """A script's calls take its place in the order. One that was lost starts again once it can go on."""
    room = scripts.MOST_AT_ONCE - sum(slot.phase == "running" for slot in script.open.values())
    ready = [] if script.is_waiting else _ready([script.slot], hold_approved)
    for slot in _ready(script.open.values(), hold_approved):
        if waits.is_wait(slot) or (room := room - 1) >= 0:
            ready.append(slot)
    return ready


def _is_abandoned(state: State, slot: CallState) -> bool:
    is_orphan = slot.inner and state.script is not None and state.script.slot.phase == "finished"
    return slot.abandoned or ((state.veto is not None or is_orphan) and slot.phase != "running")


def _abandoned(slot: CallState) -> CallFinished:
    if slot.phase == "new" or slot.unsent:
        return CallFinished(slot.call.id, (Text(NEVER_STARTED),), "skipped")
    return CallFinished(slot.call.id, (Text(MAY_HAVE_RUN),), "unknown")


def _result_without_running(state: State, slot: CallState) -> CallFinished | None:
    def result(status: Status, text: str) -> CallFinished:
        return CallFinished(slot.call.id, (Text(text),), status)

    if (ruling := slot.ruling) is not None and slot.verdict == "deny":
        return result(
            "denied", f"Denied by {ruling.by}. The call did not run. Do not try to get around this."
        )
    if slot.phase == "new" and is_own(slot.spec, GIVE_UP) and (advice := giving_up.too_soon(state)):
        return result("error", advice)
    if (instead := dry_run.result(slot)) is not None:
        return instead
    if slot.request is None or slot.decided is None:
        return None
    decision = slot.decided.decision
    if decision is not None and decision.verb == "approve":
        return None
    if decision is not None and decision.verb == "answer":
        return result("ok", decision.text)
    why = "Nobody replied before the request expired." if decision is None else "A person denied this."
    if decision is not None and decision.text:
        why += f" Their reason: {decision.text}"
    match slot.request.kind:
        case "question":
            return result("denied", f"The question was not answered. {why}")
        case "uncertain" if slot.phase == "lost":
            return result("unknown", f"{MAY_HAVE_RUN} It was not run again. {why}")
        case "approval" | "uncertain" | "review":
            return result("denied", f"Denied: the call did not run. {why}")
        case _:
            assert_never(slot.request.kind)
