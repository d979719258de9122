"""Anthropic Messages, with thinking blocks and prompt caching."""

from typing import Any, assert_never

import msgspec
from msgspec import Raw, Struct

from treadle.core.errors import ModelError
from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Effort,
    Message,
    Opaque,
    Part,
    Reply,
    Result,
    Results,
    StopReason,
    Text,
    Thought,
    ToolSpec,
    Usage,
    User,
    View,
    text_of,
)
from treadle.core.ports.model import Emit
from treadle.models.profiles import PDF, Profile
from treadle.models.wires import schemas, wire
from treadle.models.wires.wire import Count, Json, StreamedText, Target

_VERSION = "2023-06-01"  # compatible servers know it, and later ones reject `temperature`
_CACHED = {"type": "ephemeral"}
_THINKING = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 20000, "max": 24000}
_LEAST_TASK_BUDGET = 20_000
_MOST_OPTIONAL, _MOST_UNIONS = 24, 16  # in an output schema

STOPS: dict[str, StopReason] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tools",
    "max_tokens": "truncated",
    "pause_turn": "paused",
    "compaction": "paused",
    "model_context_window_exceeded": "context_full",
    "refusal": "refused",
    "schema_enforcement_failed": "unknown",
    "server_timeout": "unknown",
}


# Requests


def _url(base: str, target: Target) -> str:
    return f"{base.removesuffix('/v1')}/v1/messages"


def _headers(view: View) -> dict[str, str]:
    beta = {"anthropic-beta": "task-budgets-2026-03-13"} if _task_budget(view) else {}
    return {"anthropic-version": _VERSION, **beta}


def _encode(target: Target, view: View) -> bytes:
    known = wire.history(target, view, _tool, _message)
    settings, profile = view.settings, target.profile
    most = settings.max_tokens or profile.default_max_tokens
    thinking, effort = _thinking(settings.effort, profile, most)
    config = wire.without_none(
        {"effort": effort, "format": _output_format(view), "task_budget": _task_budget(view)}
    )
    system, cached = view.instructions, {"cache_control": _CACHED} if profile.cache_marks else {}
    head: Json = {
        "model": target.model,
        "stream": True,
        "max_tokens": most,
        "temperature": settings.temperature,
        "thinking": thinking,
        "output_config": config or None,
        # This mark moves with the last message. The one on `system` lets other runs share the prefix.
        **cached,
        "tools": known.tools,
        # A call is never forced: that cannot go with thinking, and it empties the cache of messages.
        "tool_choice": {"type": "none"} if wire.tool_choice(view) == "none" else None,
        "system": [{"type": "text", "text": system, **cached}] if system.strip() else None,
    }
    return wire.body(head, view, "messages", known, after=_ending(target, view))


def _ending(target: Target, view: View) -> list[Json]:
    """A paused reply goes back as it is, but a request may not end in white space."""
    pieces = [piece for piece in wire.paused(view) if isinstance(piece, Assistant)]
    if pieces and text_of(pieces[-1].parts[-1:])[-1:].isspace():
        return wire.continuation(target, view, _message)
    return [item for piece in pieces for item in _message(target, piece)]


def _thinking(effort: Effort | None, profile: Profile, most: int) -> tuple[Json | None, str | None]:
    if effort is None:
        return None, None
    if effort == "none":
        return {"type": "disabled"}, None
    if profile.thinking == "level":
        return {"type": "adaptive"}, "low" if effort == "minimal" else effort
    budget = min(_THINKING[effort], most * 3 // 4)  # the answer needs room too
    return {"type": "enabled", "budget_tokens": budget} if budget >= _THINKING["minimal"] else None, None


def _task_budget(view: View) -> Json | None:
    enough = (view.token_budget or 0) >= _LEAST_TASK_BUDGET
    return {"type": "tokens", "total": view.token_budget} if enough else None


def _output_format(view: View) -> Json | None:
    schema = view.output and schemas.rooted(view.output)
    if not schema or schemas.is_recursive(schema):
        return None
    closed = schemas.closed(schema, most_optional=_MOST_OPTIONAL, most_unions=_MOST_UNIONS)
    return closed and {"type": "json_schema", "schema": closed}


def _tool(spec: ToolSpec) -> Json:
    return {
        "name": spec.name,
        "description": spec.description,
        "input_schema": schemas.parameters(spec.parameters),
    }


def _message(target: Target, message: Message) -> list[Json]:
    match message:
        case User():
            return [{"role": "user", "content": _content(message.content)}]
        case Assistant():
            blocks = [block for part in message.parts if (block := _block(target, part))]
            return [{"role": "assistant", "content": blocks}] if blocks else []
        case Results():
            return [{"role": "user", "content": [_result(result) for result in message.results]}]
        case _:
            assert_never(message)


def _content(content: tuple[Content, ...]) -> list[Json]:
    blocks: list[Json] = []
    for part in wire.non_blank(content):
        if isinstance(part, Text):
            blocks.append({"type": "text", "text": part.text})
        else:
            source = {"type": "base64", "media_type": part.media_type, "data": wire.base64(part)}
            blocks.append({"type": "document" if part.media_type == PDF else "image", "source": source})
    return blocks


def _block(target: Target, part: Part) -> Json | None:
    match part:
        case Text() if part.text.strip():
            return {"type": "text", "text": part.text}
        case Call():
            names = {"id": wire.safe_name(part.id), "name": wire.safe_name(part.tool)}
            return {"type": "tool_use", **names, "input": Raw(wire.arguments(part))}
        case Opaque():
            return wire.from_opaque(target.provider, part)
    return None


def _result(result: Result) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": wire.safe_name(result.call.id)}
    if all(isinstance(part, Text) for part in result.content):
        block["content"] = wire.plain_text(result.content)
    else:
        block["content"] = _content(result.content)
    return block if result.status == "ok" else block | {"is_error": True}


# Replies


class _Usage(Struct):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None


class _Delta(Struct):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Struct):
    """An event, or the whole message when the server did not stream."""

    type: str = ""
    index: int = 0
    message: "_Event | str | None" = None
    content_block: Json | None = None
    delta: _Delta | None = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event, strict=False)
_OBJECT = msgspec.json.Decoder(Json)


class _Block:
    def __init__(self, start: Json, emit: Emit) -> None:
        self._start, self._kind = start, start.get("type")
        self._text = StreamedText(emit, thought=self._kind == "thinking")
        self._text.add(self._field("text") or self._field("thinking"))
        self._signature = self._field("signature")
        self._input: list[str] = []

    def _field(self, name: str) -> str:
        return str(self._start.get(name) or "")

    def add(self, delta: _Delta) -> None:
        self._text.add(delta.text or delta.thinking)
        self._signature += delta.signature or ""
        if delta.partial_json:
            self._input.append(delta.partial_json)

    def progress(self) -> int:
        return self._text.count + len(self._signature) + len(self._input)

    def parts(self, target: Target) -> list[Part]:
        provider, bound = target.provider, target.profile.bound_reasoning
        text, arguments = self._text.text, "".join(self._input).strip()
        match self._kind:
            case "text":
                return [Text(text)] if text else []
            case "tool_use":
                given = wire.arguments_text(arguments or self._start.get("input"))
                return [Call(self._field("id"), self._field("name"), given)]
            case "thinking":
                signed = {"type": "thinking", "thinking": text, "signature": self._signature}
                shown: list[Part] = [Thought(text)] if text else []
                return [*shown, wire.to_opaque(provider, signed, bound=bound)] if self._signature else shown
        # Redacted thinking, and the blocks of any hosted tool that `extra` switched on.
        try:
            filled = {"input": _OBJECT.decode(arguments)} if arguments else {}
        except (ValueError, RecursionError):
            return []  # cut short
        return [wire.to_opaque(provider, self._start | filled, bound=bound)]


class _Reader(wire.ReplyReader):
    def __init__(self, target: Target, emit: Emit) -> None:
        self._target, self._emit = target, emit
        self._blocks: list[_Block] = []
        self._open: dict[int, _Block] = {}
        self._stop: str | None = None
        self._counts: dict[str, int] = {}

    def _read(self, data: bytes) -> None:
        event = wire.loads(_EVENT, data)
        match event.type:
            case "content_block_delta" if event.delta:
                if event.index not in self._open:
                    raise ModelError("the stream added to a block that it never started.", "unavailable")
                self._open[event.index].add(event.delta)
            case "content_block_start" if event.content_block:
                self._begin(event.index, event.content_block)
            case "message_start" if isinstance(event.message, _Event):
                self._take(event.message)
            case "message" | "" if event.content is not None or event.stop_reason:
                self._take(event)
            case "message_delta":
                self._stop = (event.delta and event.delta.stop_reason) or self._stop
                self._count(event.usage)
            case "message_stop":
                self.done = True
            case _ if event.error or event.type == "error":
                raise wire.event_error(data)

    def _begin(self, index: int, start: Json) -> None:
        self._open[index] = _Block(start, self._emit)
        self._blocks.append(self._open[index])

    def _take(self, message: _Event) -> None:
        for index, block in enumerate(message.content or ()):
            self._begin(index, block)
        self._stop = message.stop_reason
        self._count(message.usage)

    def _count(self, usage: _Usage | None) -> None:
        """The counts are running totals."""
        if usage:
            stated = msgspec.structs.asdict(usage).items()
            self._counts |= {name: count for name, value in stated if (count := wire.tokens(value))}

    def progress(self) -> object:
        return [block.progress() for block in self._blocks]

    def reply(self) -> Reply:
        parts = tuple(part for block in self._blocks for part in block.parts(self._target))
        taken, given, read, written = (self._counts.get(name, 0) for name in _Usage.__struct_fields__)
        return wire.build_reply(parts, STOPS, self._stop, Usage(taken + read + written, given, read, written))


WIRE = wire.Wire(_url, _encode, _Reader, _headers)
