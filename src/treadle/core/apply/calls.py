"""A batch of calls, from the reply that opens it to its last result."""

from collections.abc import Iterable
from contextlib import suppress

from treadle.core import clip, spin
from treadle.core import events as e
from treadle.core.apply import history
from treadle.core.calls import arguments_of, same_call
from treadle.core.errors import ToolError
from treadle.core.messages import (
    Call,
    Result,
    Results,
    text_of,
)
from treadle.core.outcomes import Waiting
from treadle.core.state import LOAD_SKILL, RECALL, Post, Slot, State


def open_batch(state: State, calls: Iterable[Call]) -> None:
    state.reply = None
    for call in calls:
        slot = state.batch[call.id] = Slot(call, state.specs.get(call.tool))
        if state.unknown and not slot.repeatable:
            slot.doubtful = any(same_call(call, other) for other in state.unknown)
        state.call_ids.add(call.id)


def delegated(state: State, event: e.Delegated) -> None:
    open_batch(state, [event.call])


def gated(state: State, event: e.Gated) -> None:
    slot = state.batch[event.call]
    if slot.request is not None and slot.request.kind == "approval":
        moot = event.verdict != "ask" and slot.decided is None
        # A person approved the change that they were shown, and not another.
        if moot or (event.verdict == "ask" and event.preview != slot.preview and not _denied(slot)):
            slot.request = slot.decided = None
    slot.verdict, slot.by, slot.preview = event.verdict, event.by, event.preview


def _denied(slot: Slot) -> bool:
    return slot.decided is not None and (not slot.decided.decision or slot.decided.decision.verb != "approve")


def requested(state: State, event: e.Requested) -> None:
    if event.request.call is None:
        state.review, state.reviewed = event.request, None
    else:
        state.batch[event.request.call].request = event.request


def decided(state: State, event: e.Decided) -> None:
    request = next(each for each in state.requests if each.id == event.request)
    if request.call is None:
        state.reviewed = event
        return
    slot, decision = state.batch[request.call], event.decision
    slot.decided = event
    if decision is not None and decision.verb == "approve" and decision.always and slot.spec is not None:
        state.granted[slot.spec.name] = (decision.by, slot.spec)
        for other in state.batch.values():
            if other.phase == "new" and other.call.tool == slot.call.tool and other.decided is None:
                other.verdict = None


def call_started(state: State, event: e.CallStarted) -> None:
    slot = state.batch[event.call]
    slot.repeated = slot.phase == "lost"
    slot.phase, slot.woken = "running", False
    slot.request = slot.decided = None  # an approval is used once


def call_parked(state: State, event: e.CallParked) -> None:
    slot = state.batch[event.call]
    if slot.woken and isinstance(event.outcome, Waiting):
        slot.phase = "lost"
    else:
        slot.phase, slot.parked = "parked", event.outcome


def woken(state: State, event: e.Woken) -> None:
    for slot in state.batch.values():
        slot.woken = True
        if isinstance(slot.parked, Waiting):
            slot.phase, slot.parked = "lost", None


def call_finished(state: State, event: e.CallFinished) -> None:
    slot, task = state.batch[event.call], state.task
    whole = Result(slot.call, event.content, event.status)
    roomy = slot.spec is not None and slot.spec.pinned
    slot.result = clip.clipped(whole, clip.allowance(state) * (2 if roomy else 1), task.prompt)
    slot.phase, slot.request, slot.decided = "finished", None, None
    slot.fingerprint = hash((slot.call.tool, slot.call.arguments, event.content))
    task.called.add(slot.call.tool)
    if slot.call.tool == LOAD_SKILL and event.status in ("ok", "denied"):
        with suppress(ToolError):  # redaction can spoil the arguments
            state.skills.add(str(arguments_of(slot.call).get("name")))
    if event.status in ("denied", "unknown"):
        task.stopped_short = True
    if event.status == "unknown":
        state.unknown.append(slot.call)
    if event.signal is not None:
        task.signal = event
    if (flow := state.setup.flow) is not None:
        if not slot.abandoned:
            post = Post(arguments_of(slot.call)["agent"], text_of(event.content))
            task.thread.append(post)
            if not flow.peers or post.author == flow.agents[0]:
                task.text = post.text
    elif event.loads or slot.result is not whole:
        history.load(state, event.loads if slot.result is whole else (*event.loads, RECALL))
    for each in reversed(state.batch.values()):  # the last tends to end last
        if each.phase != "finished":
            return
    _close_batch(state)


def _close_batch(state: State) -> None:
    slots, task = state.batch.values(), state.task
    state.batch = {}
    if state.setup.flow is None:
        results, fingerprint = [], 0
        task.errors += 1
        for slot in slots:
            assert slot.result is not None
            results.append(slot.result)
            fingerprint = hash((fingerprint, slot.fingerprint))
            if slot.result.status == "ok":
                task.errors = 0
        if task.errors and all(result.status == "error" for result in results):
            task.failed |= {(result.call.tool, result.call.arguments) for result in results}
        else:
            task.failed.clear()
        history.add(state, Results(tuple(results)))
        task.recent.append(fingerprint)
        task.nudged = task.nudged and spin.spinning(task)
    if state.pending:
        history.hear(state)
