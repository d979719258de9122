"""What the model sees now. The journal keeps everything; the view may not."""

from collections.abc import Iterable

from treadle.core.giving_up import must_call
from treadle.core.messages import Assistant, Call, Message, Text, ToolChoice, ToolSpec, User, View
from treadle.core.state import State

_UNBOUND = frozenset({Text, Call})


def view(state: State, *, may_call: bool = True) -> View:
    setup = state.setup
    tool_choice: ToolChoice = "none" if not may_call else "required" if must_call(state) else "auto"
    return View(
        instructions(state),
        tuple(state.messages),
        state.shown,
        setup.settings,
        setup.output,
        tool_choice,
        setup.limits.tokens,
        state.memo,
    )


def instructions(state: State) -> str:
    return "\n\n".join(filter(None, (state.setup.instructions, state.briefing)))


def shown_tools(state: State) -> tuple[ToolSpec, ...]:
    """Tools that were loaded come last, so the definitions before them stay as they were."""
    loaded = [state.specs[name] for name in state.loaded if name in state.specs]
    return (*(spec for spec in state.setup.tools if not spec.deferred), *(s for s in loaded if s.deferred))


def notice(text: str) -> User:
    return User((Text(f"[Notice from the harness] {text}"),), notice=True)


def unbound(messages: Iterable[Message]) -> list[Message]:
    """Without opaque blocks, which may be bound to all that came before them (rule 6)."""
    kept: list[Message] = []
    for message in messages:
        if not isinstance(message, Assistant) or _UNBOUND.issuperset(map(type, message.parts)):
            kept.append(message)
        elif parts := tuple([part for part in message.parts if type(part) in _UNBOUND]):
            kept.append(Assistant(parts))
    return kept
