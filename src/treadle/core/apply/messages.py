"""What a person, the runtime and the model say."""

from itertools import takewhile

from msgspec.structs import replace

from treadle.core import budget, markup, tokens, view
from treadle.core import events as e
from treadle.core.apply import history, reading
from treadle.core.apply.calls import open_batch
from treadle.core.messages import Assistant, Part, Reply, Results, Text, User, text_of
from treadle.core.outcomes import Done, Refused
from treadle.core.secrets import MARK
from treadle.core.state import DONE_WHEN, Budget, PeerMessage, State, Task
from treadle.core.truncation import shorten
from treadle.core.untrusted import unmarked


def said(state: State, event: e.Said) -> None:
    ended = state.task_is_over
    slots = [slot for slot in state.batch.values() if slot.phase != "finished"]
    # After a cancel or a crash, a new message is the person's decision on what was left hanging.
    if ended or any(slot.phase == "lost" and not slot.repeatable and not slot.request for slot in slots):
        for slot in slots:
            if slot.phase != "running":
                slot.abandoned, slot.request, slot.decided = True, None, None
    if ended:
        told = None if state.budget.warned or state.budget.closing else state.budget.told
        state.task, state.budget = Task(), Budget(state.turns, state.usage, state.elapsed, told)
        state.subagents.asked += isinstance(state.prior, Done) and not event.key
    state.usage += event.usage
    reading.said(state, event)
    state.subagents.heard.add(event.key)
    state.title = state.title or shorten(unmarked(text_of(event.content)), 120)
    # It may have been scrubbed before it reached the driver, so any mask counts.
    state.conversation.masked |= MARK in text_of(event.content)
    state.conversation.pending.append(User(event.content))
    if not state.batch:
        history.hear(state)


def imported(state: State, event: e.Imported) -> None:
    state.usage += event.usage
    state.conversation.masked |= MARK in repr(event.messages)
    reading.imported(state, event)
    if event.messages and not isinstance(event.messages[0], User):  # some providers require it
        history.add(state, view.notice("You spoke first."))
    for message in event.messages:
        history.add(state, message)
        if isinstance(message, Results):
            state.conversation.call_ids.update(result.call.id for result in message.results)


def withdrawn(state: State, event: e.Withdrawn) -> None:
    messages, prompt = state.conversation.messages, state.task.prompt
    if isinstance(state.prior, Refused) and prompt:
        latest = prompt.pop()
        history.rewrite(state, takewhile(lambda message: message is not latest, messages))


def noticed(state: State, event: e.Noticed) -> None:
    task = state.task
    if event.topic == "budget":
        state.budget.told, state.budget.warned = state.setup.limits, budget.level(state)
    elif event.topic == "last_turn":
        state.budget.closing, state.budget.told = budget.ending(state) or "turns", None
    elif event.topic == e.JOB:
        state.jobs.lost = []
    elif event.topic == "spin":
        task.attempts.nudged = True
    elif event.topic == "skill":
        state.conversation.may_remind = False
    elif event.topic == "workspace":
        state.conversation.new_workspace = False
    if state.setup.flow is not None and task.thread:
        task.thread.append(PeerMessage(None, event.text))
        task.signal = None
    state.conversation.masked |= MARK in event.text
    history.add(state, view.notice(event.text))
    history.drop_answer(state)


def replied(state: State, event: e.Replied) -> None:
    reply, task, conversation = event.reply, state.task, state.conversation
    state.turns += 1
    task.answered = True
    state.outage = None
    conversation.may_remind = False
    conversation.rejected = reply.stop == "refused"
    state.budget.last_usage = reply.usage
    state.usage += reply.usage
    conversation.scale, conversation.offset = tokens.correction(conversation.size, reply.usage.input_tokens)
    text, calls = reply.text, reply.calls
    continues = task.continued and conversation.reply is not None
    if continues or text.strip():
        task.text = task.text + text if continues else text
    task.continued = reply.stop == "paused" and (continues or bool(text.strip()))
    if calls and reply.stop in ("end", "tools", "paused"):
        history.add(state, Assistant(reply.parts))
        conversation.masked = conversation.masked or any(call.masks for call in calls)
        if task.strikes:
            forgive_replies(task)
        open_batch(state, calls)
        return
    if parts := _kept(reply):
        history.add(state, Assistant(parts))
    conversation.reply = reply
    if reply.stop == "context_full":
        history.overflowed(
            state, reply.usage.tokens if reply.usage.tokens > tokens.estimate(state) / 2 else None
        )
    elif reply.stop in ("end", "tools"):
        empty = reply.stop == "tools" or markup.is_blank(text)
        conversation.flaw = (
            "call_as_text" if markup.is_call(text, state.specs) else "empty" if empty else None
        )
        task.strikes[conversation.flaw or "end"] += 1
    else:
        task.strikes[reply.stop] += 1


def forgive_replies(task: Task) -> None:
    for reason in ("truncated", "empty", "call_as_text", "malformed", "paused"):
        task.strikes.pop(reason, None)


def _kept(reply: Reply) -> tuple[Part, ...]:
    """What the history keeps. Calls that must not run are left out, so none lacks a result (rules 3, 5)."""
    if reply.stop in ("context_full", "malformed"):
        return ()
    if reply.stop == "paused" or (reply.stop in ("end", "tools") and reply.text.strip()):
        return reply.parts
    return (Text(reply.text),) if reply.text.strip() else ()


def model_failed(state: State, event: e.ModelFailed) -> None:
    if event.usage is not None:
        state.usage += event.usage
    if event.fault == "overflow":
        history.overflowed(state, event.window)
    elif event.fault != "time":
        state.failure = event
        state.conversation.rejected |= event.fault == "rejected"


def summed_up(state: State, event: e.SummedUp) -> None:
    state.usage += event.usage
    state.budget.summed_up = True
    if event.text.strip():
        state.task.text = event.text
        history.add(state, Assistant((Text(event.text),)))


def checked(state: State, event: e.Checked) -> None:
    if event.cause == DONE_WHEN:
        reading.read_from(state, DONE_WHEN, event.untrusted)
    if event.edit is None:
        state.review.check = event
        if event.failure is not None:
            state.task.strikes["check"] += 1
    elif event.failure is not None:
        state.review.edit_error = event.failure
    else:
        _take_edit(state, event.edit)
        reviewed = state.review.check.attachments if state.review.check else ()
        state.review.check = replace(event, review=True, attachments=reviewed)


def _take_edit(state: State, answer: str) -> None:
    """The reviewer's answer takes the model's place. No request has held that one yet, so rule 7 stands."""
    review, task, conversation = state.review, state.task, state.conversation
    assert review.decided is not None and review.edit is not None
    review.decided = replace(review.decided, decision=replace(review.edit, answer=None))
    review.reviewer, task.text = None, answer
    if state.setup.flow is None:
        conversation.messages.pop()
        conversation.size -= conversation.sizes.pop()
        history.add(state, Assistant((Text(answer),)))
    elif not state.setup.flow.peers:
        task.thread[-1] = replace(task.thread[-1], text=answer)
