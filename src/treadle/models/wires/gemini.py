"""Gemini requests, with thought signatures."""

import os
import re
from typing import assert_never
from urllib.parse import quote

from msgspec import Raw

from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Media,
    Message,
    Opaque,
    Results,
    Settings,
    Text,
    ToolSpec,
    User,
    View,
)
from treadle.models.wires import schemas, wire
from treadle.models.wires.gemini_reader import NAME_PREFIX, GeminiReader
from treadle.models.wires.wire import Json, Target

reader = GeminiReader

_MEDIA = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", wire.PDF)
_UNSIGNED = "skip_thought_signature_validator"  # stands in on a call that Gemini did not sign
_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192}
_LEVELS = {"none": "MINIMAL", "xhigh": "HIGH", "max": "HIGH"}


def url(base: str, target: Target) -> str:
    model = quote(target.model.removeprefix("models/"), safe="")
    if not re.search(r"/v1(beta|alpha)?$", base):
        version = os.environ.get("GOOGLE_GENAI_API_VERSION") or "v1"
        base += "/v1beta" if version == "beta" else f"/{version}"
    return f"{base}/models/{model}:streamGenerateContent?alt=sse"


def headers(target: Target, view: View) -> dict[str, str]:
    return {}


def encode(target: Target, view: View) -> bytes:
    known = wire.history(target, view, _tool, _message)
    output = None if view.tools and _is_early(target) else view.output  # early models take one or the other
    config = {
        "maxOutputTokens": view.settings.max_tokens,
        "temperature": view.settings.temperature,
        "thinkingConfig": _thinking(target, view.settings),
        "responseMimeType": None if output is None else "application/json",
        "responseJsonSchema": output and schemas.for_gemini(output),
    }
    token, choice = _continuation(target, view), wire.tool_choice(view)
    head: Json = {
        "generationConfig": wire.present(config) or None,
        "tools": known.tools and [{"functionDeclarations": known.tools}],
        "toolConfig": choice and {"functionCallingConfig": {"mode": "NONE" if choice == "none" else "ANY"}},
        "systemInstruction": {"parts": [{"text": view.instructions}]} if view.instructions else None,
        "continuationToken": token,
    }
    return wire.body(
        head, view, "contents", known, after=() if token else wire.resumed(target, view, _message)
    )


def _is_early(target: Target) -> bool:
    """Before Gemini 3."""
    return bool(re.search(r"gemini-[12]\b", target.model))


def _continuation(target: Target, view: View) -> str | None:
    """A paused reply goes on when the same request is sent again with its token."""
    last = view.messages[-1] if view.messages else None
    if isinstance(last, Assistant) and isinstance(last.parts[-1], Opaque):
        return wire.unseal(target.provider, last.parts[-1]).get("continuationToken")
    return None


def _thinking(target: Target, settings: Settings) -> Json | None:
    if (effort := settings.effort) is None:
        return None
    if _is_early(target):
        return {"thinkingBudget": _BUDGETS.get(effort, 24576), "includeThoughts": effort != "none"}
    return {"thinkingLevel": _LEVELS.get(effort, effort.upper()), "includeThoughts": effort != "none"}


def _name(tool: str) -> str:
    name = wire.legal(tool)
    return name if name[0].isalpha() or name[0] == "_" else NAME_PREFIX + name


def _tool(spec: ToolSpec) -> Json:
    schema = schemas.for_gemini(schemas.parameters(spec.parameters))
    return {"name": _name(spec.name), "description": spec.description, "parametersJsonSchema": schema}


def _message(target: Target, message: Message) -> list[Json]:
    match message:
        case User():
            return [{"role": "user", "parts": [_part(target, part) for part in wire.filled(message.content)]}]
        case Assistant():
            parts = _assistant(target, message)
            return [{"role": "model", "parts": parts}] if parts else []
        case Results():
            return _results(target, message)
        case _:
            assert_never(message)


def _part(target: Target, part: Content) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    return {"inlineData": {"mimeType": part.media_type, "data": wire.base64(target, part, _MEDIA)}}


def _assistant(target: Target, message: Assistant) -> list[Json]:
    parts: list[Json] = []
    signed: Json = {}  # for the next text or call
    for part in message.parts:
        match part:
            case Opaque():
                kept = wire.unseal(target.provider, part)
                if "part" in kept:
                    parts.append(kept["part"])
                signed = kept.get("next", {})
            case Text() if part.text:
                parts.append({"text": part.text, **signed})
                signed = {}
            case Call():
                if not (signed or _is_early(target) or any("functionCall" in each for each in parts)):
                    signed = {"thoughtSignature": _UNSIGNED}
                call = {"id": part.id, "name": _name(part.tool), "args": Raw(wire.arguments(part))}
                parts.append({"functionCall": call, **signed})
                signed = {}
    return parts


def _results(target: Target, message: Results) -> list[Json]:
    parts: list[Json] = []
    attached: list[Json] = []  # early models take none inside a result
    for result in message.results:
        response = {"output" if result.status == "ok" else "error": wire.prose(result.content)}
        answer: Json = {"id": result.call.id, "name": _name(result.call.tool), "response": response}
        media = [_part(target, part) for part in result.content if isinstance(part, Media)]
        if media and _is_early(target):
            attached += [_part(target, wire.caption(result)), *media]
        elif media:
            answer["parts"] = media
        parts.append({"functionResponse": answer})
    return [{"role": "user", "parts": each} for each in (parts, attached) if each]
