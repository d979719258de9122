"""A model that can give up may neither pass a failure off as an answer, nor give up at the first hurdle."""

from treadle.core import budget
from treadle.core.messages import ToolChoice
from treadle.core.state import GIVE_UP, LOAD_SKILL, SEARCH_TOOLS, State, is_own


def tool_choice(state: State) -> ToolChoice:
    """When every call of the last turn failed, the next either goes on or gives up."""
    return "required" if state.task.attempts.failed and is_own(state.specs.get(GIVE_UP), GIVE_UP) else "auto"


def too_soon(state: State) -> str | None:
    """What the model should try first. It is told once, and never after a denial or a lost call."""
    attempts = state.task.attempts
    if GIVE_UP in attempts.called or attempts.stopped_short or budget.ending(state):
        return None
    unseen = [name for name in (SEARCH_TOOLS, LOAD_SKILL) if name in state.specs]
    if unseen and attempts.called.isdisjoint(unseen):
        return f"Not yet: what you need may be there. First call {' or '.join(unseen)}."
    if attempts.errors == len(attempts.failed) == 1:
        [(tool, _)] = attempts.failed
        return (
            f"Not yet: you have tried only once. Try {tool} again, "
            "and change any argument that the error names."
        )
    return None
