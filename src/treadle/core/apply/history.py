"""The messages and tools that the model is shown, and how room is made among them."""

from collections.abc import Iterable

from treadle.core import compaction, tokens, view
from treadle.core import events as e
from treadle.core.messages import Message
from treadle.core.state import RECALL, Conversation, State


def add(state: State, message: Message) -> None:
    conversation = state.conversation
    conversation.messages.append(message)
    conversation.sizes.append(size := tokens.of_message(message))
    conversation.size += size


def rewrite(state: State, messages: Iterable[Message]) -> None:
    """The next request will not extend the last one."""
    conversation = state.conversation
    known = dict(zip(map(id, conversation.messages), conversation.sizes, strict=True))
    conversation.messages, conversation.memo = view.unbound(messages), {}
    conversation.sizes = [known.get(id(each)) or tokens.of_message(each) for each in conversation.messages]
    fixed = tokens.of_text(view.instructions(state)) + tokens.of_tools(conversation.shown)
    conversation.size = fixed + sum(conversation.sizes)


def load(state: State, names: Iterable[str]) -> None:
    conversation = state.conversation
    conversation.loaded += [name for name in dict.fromkeys(names) if name not in conversation.loaded]
    if (shown := view.shown_tools(state)) != conversation.shown:
        conversation.shown = shown
        rewrite(state, conversation.messages)


def overflowed(state: State, window: int | None) -> None:
    conversation, estimate = state.conversation, tokens.estimate(state)
    window = window or max(1, int(0.9 * estimate))
    conversation.overflow, conversation.learnt_window = True, window
    if window > estimate:  # it did not fit, so the estimate was low
        conversation.scale = min(4.0, conversation.scale * window / max(estimate, 1.0))


def forget_window(conversation: Conversation) -> None:
    conversation.learnt_window, conversation.overflow = None, False
    conversation.scale, conversation.offset = 1.0, 0.0


def cleared(state: State, event: e.Cleared) -> None:
    head = compaction.clear(state, state.conversation.messages[: event.upto])
    _make_room(state, event.upto, head if event.longest is None else compaction.cut(head, event.longest))


def compacted(state: State, event: e.Compacted) -> None:
    state.usage += event.usage
    state.conversation.summary = event.summary
    old = state.conversation.messages[: event.upto]
    _make_room(state, event.upto, compaction.compact(state, old, event.summary))


def _make_room(state: State, upto: int, head: list[Message]) -> None:
    state.conversation.overflow, state.conversation.offset = False, 0.0
    rewrite(state, head + state.conversation.messages[upto:])
    load(state, [RECALL])


def hear(state: State) -> None:
    """Show the model what was said while its calls were open."""
    task = state.task
    for message in state.conversation.pending:
        add(state, message)
        task.prompt.append(message)
        state.conversation.may_remind = True
    task.thread.clear()  # a flow's work so far answered a prompt that has changed
    state.conversation.pending.clear()
    task.strikes.clear()
    task.attempts.recent.clear()
    task.attempts.failed.clear()
    task.attempts.errors, task.attempts.nudged, task.signal = 0, False, None
    drop_answer(state)


def drop_answer(state: State) -> None:
    state.conversation.reply = state.review.check = state.review.request = state.review.decided = None
