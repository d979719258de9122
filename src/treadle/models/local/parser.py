"""Sorts what the model writes into thought, text and a call, as it arrives."""

import re
import uuid

import msgspec

from treadle.core.events import Delta
from treadle.core.messages import Call, Part, Text, Thought
from treadle.core.ports.model import Emit
from treadle.core.record import Record
from treadle.models.local.prompt import CALL, END_CALL, END_THINK, is_json

# Small models sometimes open a reply with a call that has no tag, the wrong tag or a code fence.
_WRAPPER = r"(?:<[^<>{]{0,30}>?|`{1,3}[a-z]{0,4})?"
_BARE_START = '{"name":"'
_BARE_CALL = re.compile(rf'{_WRAPPER}\s*+(?=\{{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)")')
_CLOSER = re.compile(r"(?<=\})\s*(?:</\w*>?|`+)$")
_NAME = re.compile(r"""["']name["']\s*:\s*["']([\w-]{1,64})["']""", re.ASCII)
_NO_NAME = "malformed_call"


class OutputParser:
    def __init__(self, emit: Emit, tools: bool, thinking: bool) -> None:
        self._emit = emit
        self._tools = tools
        self.thinking = thinking
        self._thought = ""
        self._text = ""
        self._held = ""  # not shown yet, because it may turn out to be markup
        self._call: str | None = None

    @property
    def called(self) -> bool:
        """A whole call was read. Left to go on, the model would add another, with invented arguments."""
        call = self._call or ""
        return END_CALL in call or (call.rstrip().endswith("}") and is_json(call))

    def feed(self, piece: str) -> None:
        if self._call is not None:
            self._call += piece
            return
        self._held += piece
        if not (self._text or self.thinking):
            self._held = self._held.lstrip()  # a model may write blanks until its limit
        mark = END_THINK if self.thinking else CALL
        before, found, after = self._held.partition(mark)
        if found and (self.thinking or self._tools):
            self._show(before.rstrip())
            self._held, self._call, self.thinking = "", None if self.thinking else "", False
            self.feed(after)
        elif self._may_be_bare_call():
            if bare := _BARE_CALL.match(self._held):
                self._held, self._call = "", self._held[bare.end() :]
        else:
            overlap = next(n for n in reversed(range(len(mark))) if self._held.endswith(mark[:n]))
            safe = self._held[: len(self._held) - overlap].rstrip()
            self._held = self._held[len(safe) :]
            self._show(safe)

    def finish(self) -> tuple[Part, ...]:
        self._show(self._held.rstrip())
        parts: list[Part] = [Thought(self._thought)] if self._thought else []
        if self._text:
            parts.append(Text(self._text))
        if self._call is not None:
            parts.append(_parse(_CLOSER.sub("", self._call.partition(END_CALL)[0].strip())))
        return tuple(parts)

    def _may_be_bare_call(self) -> bool:
        if self.thinking or self._text or not self._tools:
            return False
        start = re.sub(f"^{_WRAPPER}", "", "".join(self._held[:100].split()))
        return start.startswith(_BARE_START) or _BARE_START.startswith(start)

    def _show(self, text: str) -> None:
        if not (self._thought if self.thinking else self._text):
            text = text.lstrip()
        if self.thinking:
            self._thought += text
        else:
            self._text += text
        if text:
            self._emit(Delta(text, thought=self.thinking))


class _Envelope(Record, frozen=True):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


def _parse(body: str) -> Call:
    """A malformed call stays a call, one that cannot run, so that the model is told and tries again."""
    key = f"call_{uuid.uuid4().hex[:12]}"
    if not is_json(body):
        name = _NAME.search(body)
        return Call(key, name[1] if name else _NO_NAME, body)
    try:
        envelope = msgspec.json.decode(body, type=_Envelope)
    except msgspec.ValidationError:
        return Call(key, _NO_NAME, body)
    return Call(key, envelope.name or _NO_NAME, bytes(envelope.arguments).decode())
