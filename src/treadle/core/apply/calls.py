"""A batch of calls, from the reply that opens it to its last result."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from treadle.core import dry_run, effects, loop_detection, origins, truncation
from treadle.core import events as e
from treadle.core.apply import children, history, reading, scripts
from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.messages import Call, Result, Results, Text, text_of
from treadle.core.outcomes import Waiting
from treadle.core.secrets import MARK
from treadle.core.state import LOAD_SKILL, RECALL, CallState, Grant, PeerMessage, State


def open_batch(state: State, calls: Iterable[Call]) -> None:
    state.conversation.reply = None
    for call in calls:
        state.batch[call.id] = CallState(call, state.specs.get(call.tool))
        state.conversation.call_ids.add(call.id)


def delegated(state: State, event: e.Delegated) -> None:
    open_batch(state, [event.call])


def gated(state: State, event: e.Gated) -> None:
    slot = state.batch[event.call]
    if event.edit is not None:
        if event.verdict == "deny":
            slot.edit_error = event.by if event.cause == "invalid" else f"Denied by {event.by}."
            return
        _take_edit(state, slot, event.edit, event.preview)
        event = replace(event, edit=None)
    if slot.request is not None and slot.request.kind == "approval":
        # Someone who tried to change the call does not want it to run as it is, whatever now allows that.
        moot = event.verdict != "ask" and slot.decided is None and not slot.request.edit_error
        # A person approved the change that they were shown, and not another.
        shown = slot.request.preview, slot.request.diff
        changed = event.verdict == "ask" and (event.preview, event.diff) != shown
        if moot or ((changed or (event.repeats and not slot.repeatable)) and not _denied(slot)):
            slot.request = slot.decided = None
    slot.ruling, slot.gating = event, "done"


def _take_edit(state: State, slot: CallState, call: Call, preview: str) -> None:
    """From here on it is an approval like any other, of the person's version."""
    assert slot.request is not None and slot.decided is not None and slot.edit is not None
    if slot.phase == "lost" and (effect := effects.of_call(state, slot, "unknown")):
        children.remember(state, effect)
        slot.ran_as = slot.call
    with suppress(ToolError):  # a mask can spoil the arguments
        state.origins.written += origins.typed_in(slot.proposed or slot.call, call)
    slot.proposed, slot.call = slot.proposed or slot.call, call
    slot.request = replace(slot.request, preview=preview)
    slot.decided = replace(slot.decided, decision=replace(slot.edit, arguments={}, unset=()))
    _grant(state, slot)


def _denied(slot: CallState) -> bool:
    return slot.decided is not None and (not slot.decided.decision or slot.decided.decision.verb != "approve")


def requested(state: State, event: e.Requested) -> None:
    if event.request.call is None:
        state.review.request, state.review.decided = event.request, None
        return
    slot = state.batch[event.request.call]
    if slot.edit is not None:  # it was not taken
        slot.decided = None
    slot.request = event.request


def decided(state: State, event: e.Decided) -> None:
    request = next(each for each in state.requests if each.id == event.request)
    reading.decided(state, event)
    if request.call is None:
        state.review.decided, state.review.edit_error, decision = event, None, event.decision
        if decision and decision.verb == "escalate":
            state.review.reviewer = decision.to or state.review.reviewer
        elif decision and decision.verb == "approve" and not decision.is_edit:
            state.review.reviewer = None
        return
    slot = state.batch[request.call]
    slot.decided, slot.edit_error = event, None
    if slot.edit is None:
        _grant(state, slot)


def _grant(state: State, slot: CallState) -> None:
    decision = slot.decided.decision if slot.decided else None
    if decision and decision.verb == "approve" and (decision.always or decision.rules) and slot.spec:
        if decision.always:
            state.grants.tools[slot.spec.name] = (decision.by, slot.spec)
        elif slot.ruling is not None:
            state.grants.rules.append(Grant(decision.rules, slot.spec, slot.ruling.reasons, decision.by))
        for other in state.batch.values():
            if other.phase == "new" and other.call.tool == slot.call.tool and other.decided is None:
                other.gating = "due"


def call_started(state: State, event: e.CallStarted) -> None:
    slot = state.batch[event.call]
    slot.repeated = slot.phase == "lost"
    slot.phase, slot.woken, slot.unsent = "running", False, False
    slot.request = slot.decided = None  # an approval is used once
    scripts.started(state, slot)


def call_parked(state: State, event: e.CallParked) -> None:
    slot = state.batch[event.call]
    slot.unsent = event.unsent
    if event.unsent or (slot.woken and isinstance(event.outcome, Waiting)):
        slot.phase = "lost"
    else:
        slot.phase, slot.parked = "parked", event.outcome


def wait_started(state: State, event: e.WaitStarted) -> None:
    state.batch[event.awaited.call].awaited = event.awaited


def event_received(state: State, event: e.EventReceived) -> None:
    slot = state.batch[event.call]
    assert slot.awaited is not None
    slot.received = event
    state.received.setdefault(slot.awaited.event, []).append(event.id)


def woken(state: State, event: e.Woken) -> None:
    if state.outage is not None:
        state.outage.parked = False
    for slot in state.batch.values():
        slot.woken = True
        if isinstance(slot.parked, Waiting):
            slot.phase, slot.parked = "lost", None


def call_finished(state: State, event: e.CallFinished) -> None:
    slot, task = state.batch[event.call], state.task
    source = reading.call_finished(state, slot, event)
    shown = truncation.plan(state, event) if event.shown is None else event.shown
    content = truncation.clipped(event.content, shown)
    content = (*content, Text(event.addendum)) if event.addendum else content
    slot.result = Result(slot.call, content, event.status, event.addendum if slot.proposed else "")
    if event.masked or slot.children:
        state.conversation.masked |= MARK in text_of((*event.content, *slot.result.content))
    status = "unknown" if event.blocked else event.status  # the model cannot tell what the call did
    if slot.children:
        children.call_ended(state, slot, status)
    if (
        slot.phase != "new"
        and not slot.unsent
        and (effect := effects.of_call(state, slot, status, event.content))
    ):
        children.remember(state, effect)
    if event.instead:
        dry_run.add_to_plan(state, slot)
    acted = slot.inner and effects.has_acted(slot)
    slot.phase, slot.request, slot.decided = "finished", None, None
    # Time has passed in a wait, so a poll that sleeps between its looks is not a loop.
    did = slot.call.tool, slot.call.arguments, event.content, slot.awaited and state.seq
    slot.fingerprint = hash((slot.fingerprint, did))  # a script's has those of its calls already
    slot.awaited = None
    task.attempts.called.add(slot.call.tool)
    if slot.call.tool == LOAD_SKILL and event.status in ("ok", "denied"):
        with suppress(ToolError):  # redaction can spoil the arguments
            state.conversation.skills.add(str(arguments_of(slot.call).get("name")))
    if event.status in ("denied", "unknown") and not _may_retry(slot):
        task.attempts.stopped_short = True
    if event.signal is not None:
        task.signal = event
    if state.script is not None:
        scripts.call_ended(state, state.script, slot, event, acted)
    if (flow := state.setup.flow) is not None:
        if not slot.abandoned and state.veto is None:
            post = PeerMessage(arguments_of(slot.call)["agent"], text_of(event.content), source)
            task.thread.append(post)
            if not flow.peers or post.author == flow.agents[0]:
                task.text = post.text
    elif event.loads or shown:
        history.load(state, (*event.loads, RECALL) if shown else event.loads)
    for each in reversed(state.batch.values()):  # the last tends to end last
        if each.phase != "finished":
            return
    _close_batch(state)


def _may_retry(slot: CallState) -> bool:
    """Whether the call failed in a way that the model may put right by itself."""
    status = slot.result and slot.result.status
    return status == "error" or (status == "unknown" and slot.repeatable)


def _close_batch(state: State) -> None:
    slots, task = state.batch.values(), state.task
    state.batch = {}
    if state.setup.flow is None:
        results, fingerprint = [], 0
        task.attempts.errors += 1
        for slot in slots:
            assert slot.result is not None
            results.append(slot.result)
            fingerprint = hash((fingerprint, slot.fingerprint))
            if slot.result.status == "ok":
                task.attempts.errors = 0
        if task.attempts.errors and all(map(_may_retry, slots)):
            task.attempts.failed |= {(result.call.tool, result.call.arguments) for result in results}
        else:
            task.attempts.failed.clear()
        history.add(state, Results(tuple(results)))
        task.attempts.recent.append(fingerprint)
        task.attempts.nudged = task.attempts.nudged and loop_detection.is_looping(task.attempts)
    if state.conversation.pending:
        history.hear(state)
