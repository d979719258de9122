"""A server with no reasoning parser leaves the model's thought in its text, between tags."""

import re
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from treadle.core.events import Delta, Retrying
from treadle.core.messages import Reply, Text, Thought
from treadle.core.ports.model import Emit
from treadle.models.wires.wire import StreamedText

_OPEN, _CLOSE = "<think>", "</think>"
# Each opening tag, by its closing one.
_TAGS = {
    _CLOSE: _OPEN,
    "</thought>": "<thought>",
    "</seed:think>": "<seed:think>",
    "[/THINK]": "[THINK]",
    "◁/think▷": "◁think▷",
}


class LeadingThought:
    """Keeps a thought that opens the text out of it as it streams. `separated` finds the other kinds."""

    def __init__(self, text: StreamedText, thought: StreamedText) -> None:
        self._text, self._thought = text, thought
        self._state = "start"
        self._held = ""

    @property
    def begun(self) -> bool:
        return self._state != "start"

    def add(self, piece: str) -> None:
        if self._state == "text":
            return self._text.add(piece)
        held, self._held = self._held + piece, ""
        if self._state == "start":
            start = held.lstrip()
            if start.startswith(_OPEN):
                self._state, held = "thought", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start) and len(held) < 100:
                self._held, held = held, ""
            else:
                self._state = "text"
        if self._state == "thought":
            thought, closed, held = held.partition(_CLOSE)
            if closed:
                self._state = "gap"
            else:
                thought, self._held = thought[: -len(_CLOSE)], thought[-len(_CLOSE) :]
            self._thought.add(thought)
        if self._state == "gap" and (held := held.lstrip()):
            self._state = "text"
        return self._text.add(held)

    def close(self) -> None:
        (self._thought if self._state == "thought" else self._text).add(self._held)


def separated(reply: Reply, emit: Emit) -> Reply:
    """Some templates open the tag themselves, so a thought shows only when it ends, after it was streamed."""
    text = reply.text
    closing = min((tag for tag in _TAGS if tag in text), key=text.index, default=None)
    if closing is None or any(isinstance(part, Thought) for part in reply.parts):
        return reply
    before, _, after = text.partition(closing)
    thought = before.lstrip().removeprefix(_TAGS[closing])
    if not before.lstrip().startswith(_TAGS[closing]) and _is_quoted(before, closing, after):
        return reply
    thought, answer = thought.strip(), after.lstrip()
    emit(Retrying("The text so far was the model's reasoning"))
    found = [part for part in (Thought(thought), Text(answer)) if part.text]
    for part in found:
        emit(Delta(part.text, isinstance(part, Thought)))
    first = next(at for at, part in enumerate(reply.parts) if isinstance(part, Text))
    rest = [part for part in reply.parts[first:] if not isinstance(part, Text)]
    return replace(reply, parts=(*reply.parts[:first], *found, *rest))


def _is_quoted(before: str, closing: str, after: str) -> bool:
    """Whether the answer speaks of the tag: beside its opening, in code, in quotes, or inside a sentence."""
    if _TAGS[closing] in before or before.count("```") % 2 or before.rpartition("\n")[2].count("`") % 2:
        return True
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(before + closing + after)
        return True
    return bool(re.fullmatch(r"\w [ .,;:?]|.?([\"'])\1", before[-2:] + after[:1]))
