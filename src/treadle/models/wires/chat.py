"""Chat Completions requests, for OpenAI and the many servers that imitate it."""

from hashlib import sha256
from typing import assert_never

from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Message,
    Opaque,
    Results,
    Text,
    Thought,
    ToolSpec,
    User,
    View,
    text_of,
)
from treadle.models.profiles import PDF
from treadle.models.wires import openai, schemas, wire
from treadle.models.wires.chat_reader import ChatReader
from treadle.models.wires.wire import Json, Target


def _url(base: str, target: Target) -> str:
    return openai.address(base, target, "chat/completions")


def _encode(target: Target, view: View) -> bytes:
    known = wire.history(target, view, _tool, _message)
    settings, output = view.settings, openai.output_format(view)
    head: Json = {
        "model": target.model,
        "stream": True,
        "stream_options": {"include_usage": True},
        target.profile.max_tokens_field: settings.max_tokens,
        "temperature": settings.temperature,
        "reasoning_effort": settings.effort,
        "response_format": output and {"type": "json_schema", "json_schema": output},
        "tools": known.tools,
        "tool_choice": wire.tool_choice(view),
    }
    if target.profile.cache_marks:
        head["cache_control"] = {"type": "ephemeral"}
    before = [{"role": "system", "content": view.instructions}] if view.instructions else []
    return wire.body(head, view, "messages", known, before, wire.continuation(target, view, _message))


def _tool(spec: ToolSpec) -> Json:
    parameters = schemas.parameters(spec.parameters)
    function = {"name": spec.name, "description": spec.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _message(target: Target, message: Message) -> list[Json]:
    match message:
        case User():
            return [_user(message.content)]
        case Assistant():
            return _assistant(target, message)
        case Results():
            return [
                {"role": "tool", "tool_call_id": _id(target, r.call), "content": wire.plain_text(r.content)}
                for r in message.results
            ]
        case _:
            assert_never(message)


def _user(content: tuple[Content, ...]) -> Json:
    if all(isinstance(part, Text) for part in content):
        return {"role": "user", "content": wire.plain_text(content)}
    return {"role": "user", "content": [_content(part) for part in wire.non_blank(content)]}


def _content(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    data = openai.data_url(part)
    if part.media_type == PDF:
        return {"type": "file", "file": {"filename": openai.file_name(part), "file_data": data}}
    return {"type": "image_url", "image_url": {"url": data}}


def _assistant(target: Target, message: Assistant) -> list[Json]:
    fields: Json = {}
    calls: list[Json] = []
    extra: Json = {}  # for the next call
    for part in message.parts:
        if isinstance(part, Opaque):
            kept = wire.from_opaque(target.name, part)
            extra = kept.get("call", {})
            fields |= kept.get("message", {})
            if "thought" in kept:
                fields[kept["thought"]] = "".join(p.text for p in message.parts if isinstance(p, Thought))
        elif isinstance(part, Call):
            if target.profile.signed_calls and not (extra or calls):
                extra = {"extra_content": {"google": {"thought_signature": wire.UNSIGNED}}}
            function = {"name": wire.safe_name(part.tool), "arguments": wire.arguments(part)}
            calls.append({"id": _id(target, part), "type": "function", "function": function, **extra})
            extra = {}
    text = text_of(message.parts)
    if target.profile.reasoning_back == "always" and not fields:  # also for a reply that another model gave
        fields["reasoning_content"] = ""
    if calls:
        fields["tool_calls"] = calls
    return [{"role": "assistant", "content": text, **fields}] if text or calls else []


def _id(target: Target, call: Call) -> str:
    match target.profile.call_ids:
        case "short":
            return wire.safe_name(call.id, 40)
        case "nine" if not (len(call.id) == 9 and call.id.isascii() and call.id.isalnum()):
            return sha256(call.id.encode(errors="replace")).hexdigest()[:9]
    return call.id  # servers pack meaning into long or odd ids, and want them back unchanged


WIRE = wire.Wire(_url, _encode, ChatReader)
