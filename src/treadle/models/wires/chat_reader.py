"""Chat Completions replies, as compatible servers really send them."""

from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from treadle.core.errors import ModelError
from treadle.core.messages import Call, Part, Reply, StopReason, Text, Thought, Usage
from treadle.core.ports.model import Emit
from treadle.models import errors
from treadle.models.wires import openai, wire
from treadle.models.wires.think_tags import LeadingThought
from treadle.models.wires.wire import Count, Json, StreamedText, Target

_UNSTATED = "[DONE]"  # stands in for the reason, from a server that never gives one

STOPS: dict[str, StopReason] = {
    "stop": "end",
    "tool_calls": "tools",
    "function_call": "tools",
    "length": "truncated",
    "content_filter": "refused",
    "refusal": "refused",
    "eos": "end",  # Together
    "eos_token": "end",  # Text Generation Inference
    "stop_sequence": "end",
    "model_length": "context_full",  # Mistral
    # Gateways pass on the word of the provider behind them.
    "end": "end",
    "end_turn": "end",
    "tool_use": "tools",
    "max_tokens": "truncated",
    "STOP": "end",
    "MAX_TOKENS": "truncated",
    "SAFETY": "refused",
    "MALFORMED_FUNCTION_CALL": "malformed",
    "malformed_function_call": "malformed",
    "function_call_filter: MALFORMED_FUNCTION_CALL": "malformed",
    "UNEXPECTED_TOOL_CALL": "malformed",
    _UNSTATED: "end",
}


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Json | None = None  # Gemini's thought signature


class _OpenCall(Struct):
    index: int | None
    id: str
    name: str = ""
    pieces: list[str] = []
    extra: Json | None = None

    @property
    def arguments(self) -> str:
        """Some servers send, in each delta, all of the arguments so far."""
        growing = all(later.startswith(piece) for piece, later in pairwise(self.pieces))
        pieces = self.pieces[-1:] if growing and not self.is_whole() else self.pieces
        return wire.arguments_text("".join(pieces))

    def is_whole(self) -> bool:
        try:
            msgspec.json.decode("".join(self.pieces))
        except (ValueError, RecursionError):
            return False
        return True


class _Piece(Struct):
    text: str | None = None
    thinking: "str | list[_Piece] | None" = None  # Mistral


class _Delta(Struct):
    content: str | list[_Piece] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None  # OpenRouter
    tool_calls: list[_CallDelta] | None = None
    function_call: _Function | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None  # when the server did not stream, or repeats what it streamed
    finish_reason: str | None = None
    native_finish_reason: Any = None  # OpenRouter
    error: Any = None


class _Usage(Struct):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_tokens_details: openai.TokenDetails | None = None
    prompt_cache_hit_tokens: Count = None  # DeepSeek
    cost: Any = None  # OpenRouter


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_CHUNK = msgspec.json.Decoder(_Chunk, strict=False)


class ChatReader(wire.ReplyReader):
    def __init__(self, target: Target, emit: Emit) -> None:
        self._target = target
        self._text, self._thought = StreamedText(emit), StreamedText(emit, thought=True)
        self._tags = LeadingThought(self._text, self._thought)
        self._thought_field = ""
        self._details: list[Json] = []
        self._calls: list[_OpenCall] = []
        self._streamed = self._whole = False
        self._message: _Delta | None = None  # the last one that came beside or after deltas
        self._finish: str | None = None
        self._refused = False
        self._usage = _Usage()

    def _read(self, data: bytes) -> None:
        chunk = wire.loads(_CHUNK, data)
        if chunk.error or chunk.object == "error":
            raise wire.event_error(data)
        if chunk.usage and (chunk.usage.prompt_tokens or chunk.usage.completion_tokens):
            self._usage = chunk.usage
        for choice in chunk.choices or ():
            if STOPS.get(str(choice.native_finish_reason)) == "malformed":
                choice.finish_reason, choice.error = choice.native_finish_reason, None
            if choice.error or choice.finish_reason == "error":
                raise errors.from_stream(choice.error or "the model failed in mid-reply")
            if choice.index:
                continue
            if choice.delta:
                self._streamed = True
                self._add(choice.delta)
            if choice.message and self._streamed:
                self._message = choice.message
            elif choice.message:
                self._whole = True
                self._add_whole(choice.message)
            # A gateway may add a bland "stop" after the real reason.
            if choice.finish_reason and STOPS.get(self._finish or "stop") in ("end", "tools"):
                self._finish = choice.finish_reason

    def _add(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:  # vLLM sends the same text in both
            self._thought_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._thought.add(thought)
        if isinstance(delta.content, str):
            self._tags.add(delta.content)
        elif delta.content:
            for piece in delta.content:
                inner = piece.thinking
                self._thought.add("".join(p.text or "" for p in inner) if isinstance(inner, list) else inner)
                self._tags.add(piece.text or "")
        if delta.refusal:
            self._refused = True
            self._text.add(delta.refusal)
        for detail in delta.reasoning_details or ():
            self._add_detail(detail)
        for call in delta.tool_calls or ():
            _add_call(self._calls, call)
        if delta.function_call and (delta.function_call.name or delta.function_call.arguments):
            _add_call(self._calls, _CallDelta(function=delta.function_call))

    def _add_detail(self, detail: Json) -> None:
        """A block's text comes in pieces, and its signature after them."""
        last = self._details[-1] if self._details else {}
        field = next((key for key in ("text", "summary") if detail.get("type") == f"reasoning.{key}"), None)
        if field and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            text = f"{last.get(field) or ''}{detail.get(field) or ''}"
            last |= {key: value for key, value in detail.items() if value} | {field: text}
        else:
            self._details.append(detail)

    def _complete(self, message: _Delta) -> None:
        """A whole message adds only what no delta brought."""
        if self._thought.text:
            message.reasoning = message.reasoning_content = None
        if self._details:
            message.reasoning_details = None
        if self._tags.begun or self._refused:
            message.content = message.refusal = None
        if self._calls:
            message.tool_calls = message.function_call = None
        self._add_whole(message)

    def _add_whole(self, message: _Delta) -> None:
        for position, call in enumerate(message.tool_calls or ()):
            call.index = position
        self._add(message)

    def progress(self) -> object:
        pieces = [sum(map(len, call.pieces)) for call in self._calls]
        return self._text.count, self._thought.count, pieces, len(str(self._details))

    def reply(self) -> Reply:
        if self._message:
            self._complete(self._message)
        self._tags.close()
        parts: list[Part] = []
        if thought := self._thought.text:
            parts.append(Thought(thought))
        if self._details:
            details = {"message": {"reasoning_details": self._details}}
            parts.append(
                wire.to_opaque(self._target.name, details, bound=self._target.profile.bound_reasoning)
            )
        elif self._thought_field and self._calls:  # DeepSeek and Kimi reject a call without its reasoning
            parts.append(wire.to_opaque(self._target.name, {"thought": self._thought_field}))
        if text := self._text.text:
            parts.append(Text(text))
        for call in self._calls:
            if call.extra:
                parts.append(wire.to_opaque(self._target.name, {"call": {"extra_content": call.extra}}))
            parts.append(Call(call.id, call.name, call.arguments))
        raw = "refusal" if self._refused and self._finish else self._finish
        if not raw and parts and (self.done or self._whole):
            if self._target.profile.stop_reason:
                raise ModelError(
                    "the reply ended with no stop reason. If this server never gives one, set "
                    f"profiles: {{{self._target.model!r}: {{stop_reason: false}}}}.",
                    "unavailable",
                )
            raw = _UNSTATED
        return wire.build_reply(parts, STOPS, raw, self._counted())

    def _counted(self) -> Usage:
        usage = self._usage
        details = usage.prompt_tokens_details or openai.TokenDetails()
        total = None if details.audio_tokens else usage.total_tokens  # Mistral counts audio only there
        billed = self._target.provider == "openrouter" and isinstance(usage.cost, int | float)
        return Usage(
            wire.tokens(usage.prompt_tokens),
            wire.output_tokens(usage.completion_tokens, usage.prompt_tokens, total),
            wire.tokens(details.cached_tokens or usage.prompt_cache_hit_tokens),
            wire.tokens(details.cache_write_tokens),
            float(usage.cost) if billed and 0 <= usage.cost < 1e9 else None,
        )


def _add_call(calls: list[_OpenCall], delta: _CallDelta) -> None:
    """Servers leave indexes and ids out, repeat them across calls, or make up a new id for every delta.

    So neither is trusted alone, and a call whose arguments are complete takes no more.
    """
    function = delta.function or _Function()
    call_id, name, piece = "" if delta.id is None else str(delta.id), function.name or "", function.arguments
    if not isinstance(piece, str):
        piece = "" if piece in (None, {}) else wire.arguments_text(piece)
    only_a_piece = not (call_id or name or delta.extra_content or piece.startswith("{"))
    if piece and only_a_piece and calls and calls[-1].index == delta.index:
        calls[-1].pieces.append(piece)  # as most deltas are
        return
    call = _nearest(calls, delta.index, call_id)
    if call is None or _is_another(call, delta.index, call_id, name, piece):
        if not (call_id or name or piece):
            return
        calls.append(call := _OpenCall(delta.index, call_id))
    call.id = call.id or call_id
    call.extra = delta.extra_content or call.extra
    if name != call.name:
        call.name += name
    if piece.startswith("{") and _is_restated(call, piece):
        call.pieces.clear()
    if piece:
        call.pieces.append(piece)


def _nearest(calls: list[_OpenCall], index: int | None, call_id: str) -> _OpenCall | None:
    """The newest call with this id, or else the newest that the index allows."""
    nearest = None
    for call in reversed(calls):
        if index is None or call.index in (index, None):
            if not call_id or call.id == call_id:
                return call
            nearest = nearest or call
    return nearest


def _is_another(call: _OpenCall, index: int | None, call_id: str, name: str, piece: str) -> bool:
    if call_id and call.id and call_id != call.id:
        return bool(name) or index is None
    if not (name and call.name):
        return False
    if name != call.name:
        return bool(call.pieces) or not (call_id or index is not None)  # or else more of the name
    if not piece.lstrip().startswith("{"):
        return not (piece or call_id or index is not None) and call.is_whole()
    return call.is_whole() and not (call_id and _is_restated(call, piece))


def _is_restated(call: _OpenCall, piece: str) -> bool:
    """The arguments so far were a placeholder, or are being sent again in full."""
    return "".join(call.pieces) in ("{}", piece) and call.is_whole()
