"""The only place where state changes. An event that cannot follow is rejected, and changes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from treadle.core import budget, clip, compaction, size, spin, view
from treadle.core import events as e
from treadle.core.calls import arguments_of, same_call
from treadle.core.errors import JournalError
from treadle.core.follows import objection
from treadle.core.messages import (
    NO_USAGE,
    Assistant,
    Call,
    Message,
    Part,
    Reply,
    Result,
    Results,
    Text,
    User,
    text_of,
)
from treadle.core.outcomes import Cancelled, Incomplete, Waiting
from treadle.core.state import RECALL, Post, Slot, State, Task
from treadle.core.text import shorten


def apply(state: State, event: e.Event) -> None:
    if (why := objection(state, event)) is not None:
        raise JournalError(f"Run {state.run}, event {state.seq + 1} ({type(event).__name__}): {why}.")
    kind, gap = type(event), 0.0
    if event.at > state.now:
        gap, state.now = event.at - state.now, event.at
    if not _ends_a_wait(event):
        state.elapsed += gap
    if kind is e.Replied:
        state.task.last_latency = gap
    state.seq += 1
    _TRANSITIONS[kind](state, event)
    if kind not in _STANDSTILL:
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


_STANDSTILL = {e.Stopped, e.Resumed, e.Forked, e.Configured, e.Noted, e.Woken, e.Charged}
_AFTER_A_WAIT = {e.Resumed, e.Decided, e.Woken}


def _ends_a_wait(event: e.Event) -> bool:
    """Time with no driver, or spent waiting for a person, is not the run's."""
    return event.topic == "answer" if type(event) is e.Noted else type(event) in _AFTER_A_WAIT


# The run


def _configured(state: State, event: e.Configured) -> None:
    old, new = state.setup, event.setup
    state.setup, state.specs = new, {spec.name: spec for spec in new.tools}
    if state.briefing is None:
        state.briefing, state.told = budget.briefing(new.limits), new.limits
    if new.limits != old.limits:
        state.task.closing, state.task.summed_up = None, False
    if (new.models, new.window) != (old.models, old.window):
        _forget_window(state)
    if (new.models, new.settings) != (old.models, old.settings):
        _forgive_replies(state.task)
    shown = view.shown_tools(state)
    if (new.instructions, shown, new.output) != (old.instructions, state.shown, old.output) or not state.size:
        state.shown = shown
        _rewrite(state, state.messages)
    state.memo = {}
    for slot in state.batch.values():
        spec = state.specs.get(slot.call.tool)
        if slot.spec == spec or slot.phase not in ("new", "lost"):
            continue
        # An approval is bound to the definition (rule 10), and so is the claim that repeating is safe.
        slot.spec = spec if slot.phase == "new" or slot.repeatable else None
        slot.verdict = slot.request = slot.decided = None


def _resumed(state: State, event: e.Resumed) -> None:
    if isinstance(state.outcome, Incomplete):
        state.check = None  # the world may have been put right since
        if state.outcome.reason == "context_full" and state.learnt_window is not None:
            _forget_window(state)
    if state.outcome is not None:
        state.failure = state.capped = None
    state.outcome = None
    for slot in state.batch.values():
        if slot.phase in ("running", "parked"):
            slot.phase, slot.parked = "lost", None
        elif slot.phase == "new":
            slot.verdict = None  # today's rules decide


def _forked(state: State, event: e.Forked) -> None:
    state.granted.clear()
    state.check = state.review = state.reviewed = state.trace = None
    for slot in state.batch.values():
        slot.verdict = slot.request = slot.decided = None
    _rewrite(state, state.messages)


def _noted(state: State, event: e.Noted) -> None:
    if event.topic == e.TRACE:
        state.trace = event.text


def _stopped(state: State, event: e.Stopped) -> None:
    state.outcome = state.prior = event.outcome
    state.cancelling = False
    if isinstance(event.outcome, Cancelled):
        # Its requests leave the inbox, and its unused approvals lapse.
        state.review = state.reviewed = None
        for slot in state.batch.values():
            if slot.decided is None or (slot.decided.decision and slot.decided.decision.verb == "approve"):
                slot.request = slot.decided = None


def _cancel_requested(state: State, event: e.CancelRequested) -> None:
    state.cancelling = True


def _charged(state: State, event: e.Charged) -> None:
    if event.source not in state.charged and ":" not in event.source:
        state.task.children += 1
    state.usage = state.usage.plus(event.usage).plus(state.charged.get(event.source, NO_USAGE), -1)
    state.charged[event.source] = event.usage


def _capped(state: State, event: e.Capped) -> None:
    state.capped = event.reason


# Messages and replies


def _said(state: State, event: e.Said) -> None:
    ended = state.prior is not None and not isinstance(state.prior, Waiting)
    slots = [slot for slot in state.batch.values() if slot.phase != "finished"]
    # After a cancel or a crash, a new message is the person's decision on what was left hanging.
    if ended or any(slot.phase == "lost" and not slot.repeatable and not slot.request for slot in slots):
        for slot in slots:
            if slot.phase != "running":
                slot.abandoned, slot.request, slot.decided = True, None, None
    if ended:
        if state.task.warned or state.task.closing:
            state.told = None
        state.task = Task(state.turns, state.usage, state.elapsed)
    state.title = state.title or shorten(text_of(event.content), 120)
    state.pending.append(User(event.content))
    if not state.batch:
        _hear(state)


def _hear(state: State) -> None:
    """Show the model what was said while its calls were open."""
    task = state.task
    for message in state.pending:
        _add(state, message)
        task.prompt.append(message)
    task.thread.clear()  # a flow's work so far answered a prompt that has changed
    state.pending.clear()
    state.unknown.clear()
    task.strikes.clear()
    task.recent.clear()
    task.errors, task.nudged, task.signal = 0, False, None
    _drop_answer(state)


def _noticed(state: State, event: e.Noticed) -> None:
    task = state.task
    if event.topic == "budget":
        state.told, task.warned = state.setup.limits, budget.level(state)
    elif event.topic == "last_turn":
        task.closing, state.told = budget.ending(state) or "turns", None
    elif event.topic == "spin":
        task.nudged = True
    if state.setup.flow is not None and task.thread:
        task.thread.append(Post(None, event.text))
        task.signal = None
    _add(state, view.notice(event.text))
    _drop_answer(state)


def _drop_answer(state: State) -> None:
    state.reply = state.check = state.review = state.reviewed = None


def _replied(state: State, event: e.Replied) -> None:
    reply, task = event.reply, state.task
    state.turns += 1
    task.last_usage = reply.usage
    state.usage += reply.usage
    state.scale, state.offset = size.correction(state.size, reply.usage.input_tokens)
    text = reply.text
    continues = task.continued and state.reply is not None
    if continues or text.strip():
        task.text = task.text + text if continues else text
    task.continued = reply.stop == "paused" and (continues or bool(text.strip()))
    if parts := _kept(reply):
        _add(state, Assistant(parts))
    if calls := [part for part in parts if isinstance(part, Call)]:
        if task.strikes:
            _forgive_replies(task)
        _open_batch(state, calls)
        return
    state.reply = reply
    if reply.stop == "context_full":
        _overflowed(state, reply.usage.tokens if reply.usage.tokens > size.estimate(state) / 2 else None)
    elif reply.stop == "tools" or (reply.stop == "end" and not text.strip()):
        task.strikes["empty"] += 1
    else:
        task.strikes[reply.stop] += 1


def _forgive_replies(task: Task) -> None:
    for reason in ("truncated", "empty", "paused"):
        task.strikes.pop(reason, None)


def _kept(reply: Reply) -> tuple[Part, ...]:
    """What the history keeps. Calls that must not run are left out, so none lacks a result (rules 3, 5)."""
    if reply.stop == "context_full":
        return ()
    if reply.stop == "paused" or (reply.stop in ("end", "tools") and (reply.calls or reply.text.strip())):
        return reply.parts
    return (Text(reply.text),) if reply.text.strip() else ()


def _model_failed(state: State, event: e.ModelFailed) -> None:
    if event.usage is not None:
        state.usage += event.usage
    if event.fault == "overflow":
        _overflowed(state, event.window)
    elif event.fault != "time":
        state.failure = event


def _summed_up(state: State, event: e.SummedUp) -> None:
    state.usage += event.usage
    state.task.summed_up = True
    if event.text.strip():
        state.task.text = event.text
        _add(state, Assistant((Text(event.text),)))


def _checked(state: State, event: e.Checked) -> None:
    state.check = event
    if event.failure is not None:
        state.task.strikes["check"] += 1


# Calls


def _open_batch(state: State, calls: Iterable[Call]) -> None:
    state.reply = None
    for call in calls:
        slot = state.batch[call.id] = Slot(call, state.specs.get(call.tool))
        if state.unknown and not slot.repeatable:
            slot.doubtful = any(same_call(call, other) for other in state.unknown)
        state.call_ids.add(call.id)


def _delegated(state: State, event: e.Delegated) -> None:
    _open_batch(state, [event.call])


def _gated(state: State, event: e.Gated) -> None:
    slot = state.batch[event.call]
    if slot.request is not None and slot.request.kind == "approval":
        moot = event.verdict != "ask" and slot.decided is None
        # A person approved the change that they were shown, and not another.
        if moot or (event.verdict == "ask" and event.preview != slot.preview and not _denied(slot)):
            slot.request = slot.decided = None
    slot.verdict, slot.by, slot.preview = event.verdict, event.by, event.preview


def _denied(slot: Slot) -> bool:
    return slot.decided is not None and (not slot.decided.decision or slot.decided.decision.verb != "approve")


def _requested(state: State, event: e.Requested) -> None:
    if event.request.call is None:
        state.review, state.reviewed = event.request, None
    else:
        state.batch[event.request.call].request = event.request


def _decided(state: State, event: e.Decided) -> None:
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


def _call_started(state: State, event: e.CallStarted) -> None:
    slot = state.batch[event.call]
    slot.repeated = slot.phase == "lost"
    slot.phase, slot.woken = "running", False
    slot.request = slot.decided = None  # an approval is used once


def _call_parked(state: State, event: e.CallParked) -> None:
    slot = state.batch[event.call]
    if slot.woken and isinstance(event.outcome, Waiting):
        slot.phase = "lost"
    else:
        slot.phase, slot.parked = "parked", event.outcome


def _woken(state: State, event: e.Woken) -> None:
    for slot in state.batch.values():
        slot.woken = True
        if isinstance(slot.parked, Waiting):
            slot.phase, slot.parked = "lost", None


def _call_finished(state: State, event: e.CallFinished) -> None:
    slot, task = state.batch[event.call], state.task
    whole = Result(slot.call, event.content, event.status)
    roomy = slot.spec is not None and slot.spec.pinned
    slot.result = clip.clipped(whole, clip.allowance(state) * (2 if roomy else 1))
    slot.phase, slot.request, slot.decided = "finished", None, None
    slot.fingerprint = hash((slot.call.tool, slot.call.arguments, event.content))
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
        _load(state, event.loads if slot.result is whole else (*event.loads, RECALL))
    if all(each.phase == "finished" for each in reversed(state.batch.values())):  # the last tends to end last
        _close_batch(state)


def _close_batch(state: State) -> None:
    slots, task = state.batch.values(), state.task
    state.batch = {}
    if state.setup.flow is None:
        results = tuple([slot.result for slot in slots if slot.result is not None])
        _add(state, Results(results))
        task.recent.append(hash(tuple([slot.fingerprint for slot in slots])))
        task.errors = 0 if "ok" in [result.status for result in results] else task.errors + 1
        task.nudged = task.nudged and spin.spinning(task)
    if state.pending:
        _hear(state)


# The view


def _add(state: State, message: Message) -> None:
    state.messages.append(message)
    state.sizes.append(tokens := size.of_message(message))
    state.size += tokens


def _rewrite(state: State, messages: Iterable[Message]) -> None:
    """The next request will not extend the last one."""
    known = dict(zip(map(id, state.messages), state.sizes, strict=True))
    state.messages, state.memo = view.unbound(messages), {}
    state.sizes = [known.get(id(message)) or size.of_message(message) for message in state.messages]
    state.size = size.of_text(view.instructions(state)) + size.of_tools(state.shown) + sum(state.sizes)


def _load(state: State, names: Iterable[str]) -> None:
    state.loaded += [name for name in dict.fromkeys(names) if name not in state.loaded]
    if (shown := view.shown_tools(state)) != state.shown:
        state.shown = shown
        _rewrite(state, state.messages)


def _overflowed(state: State, window: int | None) -> None:
    estimate = size.estimate(state)
    state.overflow, state.learnt_window = True, window or max(1, int(0.9 * estimate))
    if state.learnt_window > estimate:  # it did not fit, so the estimate was low
        state.scale = min(4.0, state.scale * state.learnt_window / max(estimate, 1.0))


def _forget_window(state: State) -> None:
    state.learnt_window, state.overflow, state.scale, state.offset = None, False, 1.0, 0.0


def _cleared(state: State, event: e.Cleared) -> None:
    _make_room(state, event.upto, compaction.clear(state, state.messages[: event.upto]))


def _compacted(state: State, event: e.Compacted) -> None:
    state.usage += event.usage
    _make_room(state, event.upto, compaction.compact(state, state.messages[: event.upto], event.summary))


def _make_room(state: State, upto: int, head: list[Message]) -> None:
    state.overflow, state.offset = False, 0.0
    _rewrite(state, head + state.messages[upto:])
    _load(state, [RECALL])


_TRANSITIONS: dict[type[e.Event], Callable[[State, Any], None]] = {
    e.Configured: _configured,
    e.Resumed: _resumed,
    e.Forked: _forked,
    e.Stopped: _stopped,
    e.CancelRequested: _cancel_requested,
    e.Charged: _charged,
    e.Capped: _capped,
    e.Said: _said,
    e.Noticed: _noticed,
    e.Replied: _replied,
    e.ModelFailed: _model_failed,
    e.SummedUp: _summed_up,
    e.Checked: _checked,
    e.Delegated: _delegated,
    e.Gated: _gated,
    e.Requested: _requested,
    e.Decided: _decided,
    e.CallStarted: _call_started,
    e.CallParked: _call_parked,
    e.Woken: _woken,
    e.CallFinished: _call_finished,
    e.Cleared: _cleared,
    e.Compacted: _compacted,
    e.Noted: _noted,
}
