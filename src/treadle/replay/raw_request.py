"""A turn's request as it was sent, rebuilt from the journal."""

from collections.abc import Sequence

from treadle.core import events as e
from treadle.core.apply import unfold
from treadle.core.errors import ConfigError
from treadle.core.giving_up import tool_choice
from treadle.core.messages import ToolChoice
from treadle.core.state import State
from treadle.core.view import view
from treadle.models import raw_request
from treadle.util import words


def request_of(journal: Sequence[e.Event], turn: int) -> bytes:
    """The request that was answered or, for a turn that got no reply, the last that failed."""
    failed, turns = None, 0
    for state, event in unfold(journal):
        turns += isinstance(event, e.Replied)
        if state.turns + 1 == turn and isinstance(event, e.Replied):
            return _body(state, event.reply.model, event.tool_choice or tool_choice(state))
        if state.turns + 1 == turn and isinstance(event, e.ModelFailed):
            failed = _body(state, state.setup.models[0], tool_choice(state))
    if failed is None:
        raise no_turn(turn, turns)
    return failed


def _body(state: State, model: str, choice: ToolChoice) -> bytes:
    setup, adaptations = state.setup, state.conversation.adaptations
    return raw_request(model, view(state, choice), setup.profiles, adaptations, setup.resolved_profiles)


def no_turn(turn: int, turns: int) -> ConfigError:
    return ConfigError(f"There is no turn {turn}: the run has {words.count(turns, 'turn')}.")
