"""Gemini, with thought signatures."""

import os
import re
from typing import Any, assert_never
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Media,
    Message,
    Opaque,
    Part,
    Reply,
    Result,
    Results,
    Settings,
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
from treadle.models.wires import schemas, wire
from treadle.models.wires.wire import Count, Json, StreamedText, Target

_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192}

_NAME_PREFIX = "tool."  # goes before a name that starts with a digit or a dash; ours never hold a dot

STOPS: dict[str, StopReason] = {
    "STOP": "end",
    "MAX_TOKENS": "truncated",
    "CONTINUATION": "paused",
    "SAFETY": "refused",
    "RECITATION": "refused",
    "LANGUAGE": "refused",
    "BLOCKLIST": "refused",
    "PROHIBITED_CONTENT": "refused",
    "SPII": "refused",
    "IMAGE_SAFETY": "refused",
    "IMAGE_PROHIBITED_CONTENT": "refused",
    "IMAGE_RECITATION": "refused",
    "ESCALATION": "refused",
    "MODEL_ARMOR": "refused",
    "PUP_LIMITED_DISABLED": "refused",
    "FINISH_REASON_UNSPECIFIED": "unknown",
    "OTHER": "unknown",
    "IMAGE_OTHER": "unknown",
    "NO_IMAGE": "unknown",
    "MALFORMED_FUNCTION_CALL": "malformed",
    "MALFORMED_RESPONSE": "malformed",
    "UNEXPECTED_TOOL_CALL": "malformed",
    "TOO_MANY_TOOL_CALLS": "malformed",
    "MISSING_THOUGHT_SIGNATURE": "unknown",
}


# Requests


def _url(base: str, target: Target) -> str:
    model = quote(target.model.removeprefix("models/"), safe="")
    if not re.search(r"/v1(beta|alpha)?$", base):
        version = os.environ.get("GOOGLE_GENAI_API_VERSION") or ("v1beta" if target.profile.beta else "v1")
        base += "/v1beta" if version == "beta" else f"/{version}"
    return f"{base}/models/{model}:streamGenerateContent?alt=sse"


def _encode(target: Target, view: View) -> bytes:
    known = wire.history(target, view, _tool, _message)
    # Such a model rejects a schema beside tools, even ones that it may not call.
    output = None if view.tools and target.profile.output == "without_tools" else view.output
    config = {
        "maxOutputTokens": view.settings.max_tokens,
        "temperature": view.settings.temperature,
        "thinkingConfig": _thinking(target, view.settings),
        "responseMimeType": None if output is None else "application/json",
        "responseJsonSchema": output and schemas.for_gemini(output),
    }
    token, choice = _continuation_token(target, view), wire.tool_choice(view)
    head: Json = {
        "generationConfig": wire.without_none(config) or None,
        "tools": known.tools and [{"functionDeclarations": known.tools}],
        "toolConfig": choice and {"functionCallingConfig": {"mode": "NONE" if choice == "none" else "ANY"}},
        "systemInstruction": {"parts": [{"text": view.instructions}]} if view.instructions else None,
        "continuationToken": token,
    }
    return wire.body(
        head, view, "contents", known, after=() if token else wire.continuation(target, view, _message)
    )


def _continuation_token(target: Target, view: View) -> str | None:
    """A paused reply goes on when the same request is sent again with its token."""
    last = view.messages[-1] if view.messages else None
    if isinstance(last, Assistant) and isinstance(last.parts[-1], Opaque):
        return wire.from_opaque(target.provider, last.parts[-1]).get("continuationToken")
    return None


def _thinking(target: Target, settings: Settings) -> Json | None:
    if (effort := settings.effort) is None:
        return None
    if target.profile.thinking == "budget":
        return {"thinkingBudget": _BUDGETS.get(effort, 24576), "includeThoughts": effort != "none"}
    return {"thinkingLevel": effort.upper(), "includeThoughts": True}


def _name(tool: str) -> str:
    name = wire.safe_name(tool)
    return name if name[0].isalpha() or name[0] == "_" else _NAME_PREFIX + name


def _tool(spec: ToolSpec) -> Json:
    schema = schemas.for_gemini(schemas.parameters(spec.parameters))
    return {"name": _name(spec.name), "description": spec.description, "parametersJsonSchema": schema}


def _message(target: Target, message: Message) -> list[Json]:
    match message:
        case User():
            return [{"role": "user", "parts": [_part(part) for part in wire.non_blank(message.content)]}]
        case Assistant():
            parts = _assistant(target, message)
            return [{"role": "model", "parts": parts}] if parts else []
        case Results():
            return [{"role": "user", "parts": list(map(_result, message.results))}]
        case _:
            assert_never(message)


def _part(part: Content) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    return {"inlineData": {"mimeType": part.media_type, "data": wire.base64(part)}}


def _assistant(target: Target, message: Assistant) -> list[Json]:
    parts: list[Json] = []
    signed: Json = {}  # for the next text or call
    for part in message.parts:
        match part:
            case Opaque():
                kept = wire.from_opaque(target.provider, part)
                if "part" in kept:
                    parts.append(kept["part"])
                signed = kept.get("next", {})
            case Text() if part.text:
                parts.append({"text": part.text, **signed})
                signed = {}
            case Call():
                if target.profile.signed_calls and not (signed or any("functionCall" in p for p in parts)):
                    signed = {"thoughtSignature": wire.UNSIGNED}
                call = {"id": part.id, "name": _name(part.tool), "args": Raw(wire.arguments(part))}
                parts.append({"functionCall": call, **signed})
                signed = {}
    return parts


def _result(result: Result) -> Json:
    response = {"output" if result.status == "ok" else "error": wire.plain_text(result.content)}
    answer: Json = {"id": result.call.id, "name": _name(result.call.tool), "response": response}
    if media := [_part(part) for part in result.content if isinstance(part, Media)]:
        answer["parts"] = media
    return {"functionResponse": answer}


# Replies


class _Call(Struct):
    id: str | None = None
    name: str | None = None
    args: Any = None


class _Part(Struct, rename="camel", omit_defaults=True):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Struct):
    parts: list[_Part] | None = None


class _Candidate(Struct, rename="camel"):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    continuation_token: str | None = None


class _Usage(Struct, rename="camel"):
    prompt_token_count: Count = None
    tool_use_prompt_token_count: Count = None
    cached_content_token_count: Count = None
    candidates_token_count: Count = None
    thoughts_token_count: Count = None


class _Feedback(Struct, rename="camel"):
    block_reason: str | None = None


class _Chunk(Struct, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


_CHUNKS: msgspec.json.Decoder[_Chunk | list[_Chunk]] = msgspec.json.Decoder(
    _Chunk | list[_Chunk], strict=False
)


class _Reader(wire.ReplyReader):
    def __init__(self, target: Target, emit: Emit) -> None:
        self._provider, self._emit = target.provider, emit
        self._parts: list[Part] = []
        self._text, self._thinking = StreamedText(emit), False
        self._finish: str | None = None
        self._detail = ""
        self._blocked: str | None = None
        self._token: str | None = None
        self._usage = _Usage()

    def _read(self, data: bytes) -> None:
        chunks = wire.loads(_CHUNKS, data)
        for chunk in chunks if isinstance(chunks, list) else [chunks]:
            if chunk.error:
                raise errors.from_stream(chunk.error)
            if chunk.usage_metadata and chunk.usage_metadata.prompt_token_count:
                self._usage = chunk.usage_metadata
            if chunk.prompt_feedback:
                self._blocked = chunk.prompt_feedback.block_reason or self._blocked
            for candidate in chunk.candidates or ():
                if not candidate.index:
                    for part in (candidate.content or _Content()).parts or ():
                        self._add(part)
                    self._finish = candidate.finish_reason or self._finish
                    self._detail = candidate.finish_message or self._detail
                    self._token = candidate.continuation_token or self._token

    def _add(self, part: _Part) -> None:
        """Plain pieces of text are joined. A signed part stays apart, to go back as it came."""
        signature, call, thinking = part.thought_signature, part.function_call, bool(part.thought)
        if signature or call or thinking != self._thinking:
            self._end_text(thinking)
        if signature and (call or (part.text and not thinking)):
            self._parts.append(wire.to_opaque(self._provider, {"next": {"thoughtSignature": signature}}))
        elif signature:
            self._parts.append(wire.to_opaque(self._provider, {"part": part}))
        if call:
            name = (call.name or "").removeprefix(_NAME_PREFIX)
            self._parts.append(Call(call.id or "", name, wire.arguments_text(call.args)))
        self._text.add(part.text)
        if signature:
            self._end_text(thinking)

    def _end_text(self, thinking: bool) -> None:
        if text := self._text.text:
            self._parts.append(Thought(text) if self._thinking else Text(text))
        self._text, self._thinking = StreamedText(self._emit, thought=thinking), thinking

    def progress(self) -> object:
        return len(self._parts), self._text.count

    def reply(self) -> Reply:
        self._end_text(False)
        prompt, hosted, cached, given, thoughts = map(wire.tokens, msgspec.structs.astuple(self._usage))
        usage = Usage(prompt + hosted, given + thoughts, cached)
        if self._blocked:
            return Reply(tuple(self._parts), "refused", usage, self._blocked)
        if self._token and self._finish == "CONTINUATION":
            self._parts.append(wire.to_opaque(self._provider, {"continuationToken": self._token}, bound=True))
        return wire.build_reply(self._parts, STOPS, self._finish, usage, self._detail)


WIRE = wire.Wire(_url, _encode, _Reader)
