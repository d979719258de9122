"""OpenAI Responses. Requests are stateless: reasoning travels with them, encrypted."""

from typing import Any, assert_never

import msgspec
from msgspec import Struct

from treadle.core.errors import ModelError
from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Message,
    Opaque,
    Part,
    Reply,
    Results,
    StopReason,
    Text,
    Thought,
    ToolSpec,
    Usage,
    User,
    View,
)
from treadle.core.ports.model import Emit
from treadle.models import errors
from treadle.models.profiles import PDF
from treadle.models.wires import openai, schemas, wire
from treadle.models.wires.wire import Count, Json, StreamedText, Target

# By the reason of an incomplete response, the error code of a failed one, or else the status.
STOPS: dict[str, StopReason] = {
    "completed": "end",
    "max_output_tokens": "truncated",
    "max_messages": "truncated",
    "reasoning_deadline_exceeded": "truncated",
    "steered": "paused",
    "refusal": "refused",
    "content_filter": "refused",
    "bio_policy": "refused",
    "misalignment_policy_violation": "refused",
    "image_content_policy_violation": "refused",
    "incomplete": "unknown",
    "cancelled": "unknown",
    "queued": "unknown",
    "in_progress": "unknown",
}


# Requests


def _url(base: str, target: Target) -> str:
    return openai.address(base, target, "responses")


def _encode(target: Target, view: View) -> bytes:
    known = wire.history(target, view, _tool, _message)
    settings, output = view.settings, openai.output_format(view)
    head: Json = {
        "model": target.model,
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "reasoning": settings.effort and {"effort": settings.effort},
        "text": output and {"format": {"type": "json_schema", **output}},
        "tools": known.tools,
        "tool_choice": wire.tool_choice(view),
        "instructions": view.instructions or None,
    }
    return wire.body(head, view, "input", known, after=wire.continuation(target, view, _message))


def _tool(spec: ToolSpec) -> Json:
    # Left to itself, this wire makes a tool strict, and every optional argument required.
    definition = {"name": spec.name, "description": spec.description, "strict": False}
    return {"type": "function", **definition, "parameters": schemas.parameters(spec.parameters)}


def _message(target: Target, message: Message) -> list[Json]:
    match message:
        case User():
            return [{"role": "user", "content": _content(message.content)}]
        case Assistant():
            return _assistant(target, message)
        case Results():
            return [
                {
                    "type": "function_call_output",
                    "call_id": wire.safe_name(result.call.id),
                    "output": _content(result.content),
                }
                for result in message.results
            ]
        case _:
            assert_never(message)


def _content(content: tuple[Content, ...]) -> str | list[Json]:
    if all(isinstance(part, Text) for part in content):
        return wire.plain_text(content)
    return [_part(part) for part in wire.non_blank(content)]


def _part(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    data = openai.data_url(part)
    if part.media_type == PDF:
        return {"type": "input_file", "filename": openai.file_name(part), "file_data": data}
    return {"type": "input_image", "image_url": data, "detail": "auto"}


def _assistant(target: Target, message: Assistant) -> list[Json]:
    items: list[Json] = []
    phase: Json = {}  # of the next text
    for part in message.parts:
        match part:
            case Opaque() if kept := wire.from_opaque(target.provider, part):
                if "type" in kept:
                    items.append(kept)
                else:
                    phase = kept
            case Text() if part.text:
                items.append({"type": "message", "role": "assistant", "content": part.text, **phase})
                phase = {}
            case Call():
                names = {"call_id": wire.safe_name(part.id), "name": wire.safe_name(part.tool)}
                items.append({"type": "function_call", **names, "arguments": wire.arguments(part)})
    while items and items[-1]["type"] == "reasoning":  # it is rejected without the item that it led to
        items.pop()
    return items


# Replies


class _Piece(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    status: str | None = None
    content: list[_Piece] | None = None
    phase: str | None = None
    summary: list[_Piece] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None


class _Usage(Struct):
    input_tokens: Count = None
    output_tokens: Count = None
    total_tokens: Count = None
    input_tokens_details: openai.TokenDetails | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str | None = None
    output: list[Json] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    item: Json | None = None
    response: _Response | None = None
    error: Any = None
    status: Any = None  # when the server did not stream


_EVENT = msgspec.json.Decoder(_Event, strict=False)
_RESPONSE = msgspec.json.Decoder(_Response, strict=False)
_ITEM = msgspec.json.Decoder(_Item)
_FINAL = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class _Reader(wire.ReplyReader):
    def __init__(self, target: Target, emit: Emit) -> None:
        self._provider = target.provider
        self._text, self._thought = StreamedText(emit), StreamedText(emit, thought=True)
        self._items: list[Json] = []
        self._calls_begun = self._other_deltas = 0
        self._response = _Response()

    def _read(self, data: bytes) -> None:
        event = wire.loads(_EVENT, data)
        match event.type:
            case "response.output_text.delta" | "response.refusal.delta" if isinstance(event.delta, str):
                self._text.add(event.delta)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._thought.add(event.delta if isinstance(event.delta, str) else "")
            case "response.output_item.added" if event.item:
                self._calls_begun += event.item.get("type") == "function_call"
            case "response.output_item.done" if event.item:  # when it is added, an item may be partial
                self._items.append(event.item)
            case kind if kind in _FINAL and event.response:
                self._response, self.done = event.response, True
                self._response.status = event.response.status or kind.removeprefix("response.")
            case "" if event.status == "failed" or (isinstance(event.status, str) and not event.error):
                self._response = wire.loads(_RESPONSE, data)
            case _ if event.error or event.type == "error":
                raise wire.event_error(data)
            case _ if event.delta:  # as of a call's arguments, which come again whole
                self._other_deltas += 1

    def progress(self) -> object:
        return self._text.count, self._thought.count, len(self._items), self._calls_begun, self._other_deltas

    def reply(self) -> Reply:
        response, raw = self._response, self._raw_stop()
        # Servers differ in whether items come one by one, at the end, or both.
        sources = max(self._items, response.output or [], key=len)
        items = [wire.loads(_ITEM, wire.dumps(source)) for source in sources]
        parts = [part for pair in zip(items, sources, strict=True) for part in self._parts(*pair)]
        if self._text.text and not any(isinstance(part, Text) for part in parts):
            parts.append(Text(self._text.text))
        if not self._text.text:
            self._text.add("".join(part.text for part in parts if isinstance(part, Text)))
        if any(piece.refusal for item in items for piece in item.content or ()):
            raw = raw and "refusal"
        elif raw == "completed" and any(item.status == "incomplete" for item in items):
            raw = "max_output_tokens"
        elif raw == "completed" and sum(isinstance(part, Call) for part in parts) < self._calls_begun:
            raise ModelError("the response began a tool call and never finished it.", "unavailable")
        usage = response.usage or _Usage()
        details = usage.input_tokens_details or openai.TokenDetails()
        counts = (usage.input_tokens, details.cached_tokens, details.cache_write_tokens)
        taken, read, written = map(wire.tokens, counts)
        given = wire.output_tokens(usage.output_tokens, taken, usage.total_tokens)
        return wire.build_reply(parts, STOPS, raw, Usage(taken, given, read, written))

    def _raw_stop(self) -> str | None:
        response = self._response
        if response.status != "failed":
            return (response.incomplete_details or _Incomplete()).reason or response.status
        if not isinstance(response.error, dict):
            raise ModelError("the response failed, and no reason was given.", "unavailable")
        if STOPS.get(code := str(response.error.get("code"))) != "refused":
            raise errors.from_stream(response.error)
        return code

    def _parts(self, item: _Item, source: Json) -> list[Part]:
        parts: list[Part] = []
        match item.type:
            case "message" if text := "".join(p.text or p.refusal or "" for p in item.content or ()):
                if item.phase:
                    parts.append(wire.to_opaque(self._provider, {"phase": item.phase}))
                parts.append(Text(text))
            case "function_call":
                parts.append(Call(item.call_id or "", item.name or "", wire.arguments_text(item.arguments)))
            case "reasoning":
                if thought := "\n\n".join(p.text or "" for p in item.summary or item.content or ()):
                    parts.append(Thought(thought))
                if item.encrypted_content or item.content:  # an id alone names something that was not stored
                    # With its id, OpenAI wants that of the next item too, and ours have none.
                    unsent = dict.fromkeys(("status", "id") if item.encrypted_content else ("status",))
                    parts.append(wire.to_opaque(self._provider, wire.without_none(source | unsent)))
        return parts


WIRE = wire.Wire(_url, _encode, _Reader)
