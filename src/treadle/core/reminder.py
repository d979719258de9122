"""Models overlook skills, so one that a message names is pointed out beside that message."""

import re

from treadle.core.events import Noticed
from treadle.core.messages import Assistant, Call, User, text_of
from treadle.core.state import LOAD_SKILL, State
from treadle.core.steps import Append, Step

READ = 2000  # characters of the message
MOST = 3


def check(state: State) -> Step | None:
    spec = state.specs.get(LOAD_SKILL)
    if spec is None or spec.source != "builtin" or not state.messages:
        return None
    if not isinstance(message := state.messages[-1], User) or message.notice:
        return None
    words = _stems(text_of(message.content)[:READ])
    shares = {name: _share(name, words) for name in spec.parameters["properties"]["name"].get("enum", ())}
    named = sorted((name for name in shares if shares[name] >= 0.5), key=lambda name: -shares[name])
    if not (names := [name for name in named[:MOST] if not _loaded(state, name)]):
        return None
    advice = f"If so, start your reply with a call to {LOAD_SKILL}."
    return Append(Noticed("skill", f"The skill {' or '.join(names)} may fit this task. {advice}"))


def _share(name: str, words: set[str]) -> float:
    own = _stems(name)
    return len(own & words) / len(own) if own else 0.0


def _stems(text: str) -> set[str]:
    """Five letters without a plural's ending: enough for `travel` to meet `travelling`."""
    return {word.removesuffix("s")[:5] for word in re.findall(r"[^\W_]{3,}", text.lower())}


def _loaded(state: State, name: str) -> bool:
    parts = (part for message in state.messages if isinstance(message, Assistant) for part in message.parts)
    return any(
        isinstance(part, Call) and part.tool == LOAD_SKILL and f'"{name}"' in part.arguments for part in parts
    )
