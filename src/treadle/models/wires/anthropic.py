"""Anthropic Messages requests, with thinking blocks and prompt caching."""

import re
from functools import cache
from typing import assert_never

from msgspec import Raw

from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Message,
    Opaque,
    Part,
    Result,
    Results,
    Settings,
    Text,
    ToolSpec,
    User,
    View,
    text_of,
)
from treadle.models.wires import schemas, wire
from treadle.models.wires.anthropic_reader import AnthropicReader
from treadle.models.wires.wire import Json, Target

reader = AnthropicReader

_VERSION = "2023-06-01"  # compatible servers know it, and later ones reject `temperature`
_CACHED = {"type": "ephemeral"}
_THINKING = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 20000, "max": 24000}
_LEAST_TASK_BUDGET = 20_000
_MOST_OPTIONAL, _MOST_UNIONS = 24, 16  # in an output schema


def url(base: str, target: Target) -> str:
    return f"{base.removesuffix('/v1')}/v1/messages"


def headers(target: Target, view: View) -> dict[str, str]:
    beta = {"anthropic-beta": "task-budgets-2026-03-13"} if _task_budget(target, view) else {}
    return {"anthropic-version": _VERSION, **beta}


def encode(target: Target, view: View) -> bytes:
    known = wire.history(target, view, _tool, _message)
    settings, version = view.settings, _version(target.model)
    most = settings.max_tokens or _default_max_tokens(version)
    thinking, effort = _thinking(settings, version, most)
    output = _output_format(view, version)
    config = wire.present({"effort": effort, "format": output, "task_budget": _task_budget(target, view)})
    system = view.instructions
    head: Json = {
        "model": target.model,
        "stream": True,
        "max_tokens": most,
        "temperature": settings.temperature,
        "thinking": thinking,
        "output_config": config or None,
        # This mark moves with the last message. The one on `system` lets other runs share the prefix.
        "cache_control": _CACHED,
        "tools": known.tools,
        # A call is never forced: that cannot go with thinking, and it empties the cache of messages.
        "tool_choice": {"type": "none"} if wire.tool_choice(view) == "none" else None,
        "system": [{"type": "text", "text": system, "cache_control": _CACHED}] if system.strip() else None,
    }
    return wire.body(head, view, "messages", known, after=_ending(target, view))


def _ending(target: Target, view: View) -> list[Json]:
    """A paused reply goes back as it is, but a request may not end in white space."""
    pieces = [piece for piece in wire.paused(view) if isinstance(piece, Assistant)]
    if pieces and text_of(pieces[-1].parts[-1:])[-1:].isspace():
        return wire.resumed(target, view, _message)
    return [item for piece in pieces for item in _message(target, piece)]


@cache
def _version(model: str) -> tuple[int, int] | None:
    """Claude's, or None for a compatible server's model."""
    found = re.search(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?", model)
    return (int(found[1]), int(found[2] or 0)) if found else None


def _default_max_tokens(version: tuple[int, int] | None) -> int:
    if version is None or version == (3, 5):
        return 8192
    return 4096 if version < (3, 5) else 32000


def _thinking(
    settings: Settings, version: tuple[int, int] | None, most: int
) -> tuple[Json | None, str | None]:
    effort = settings.effort
    if effort is None:
        return None, None
    if effort == "none":
        return {"type": "disabled"}, None
    if version is None or version >= (4, 6):
        return {"type": "adaptive"}, "low" if effort == "minimal" else effort
    budget = min(_THINKING[effort], most * 3 // 4)  # the answer needs room too
    return {"type": "enabled", "budget_tokens": budget} if budget >= _THINKING["minimal"] else None, None


def _task_budget(target: Target, view: View) -> Json | None:
    since = (5, 5) if "sonnet" in target.model or "haiku" in target.model else (4, 7)
    if (view.token_budget or 0) < _LEAST_TASK_BUDGET or (_version(target.model) or (0, 0)) < since:
        return None
    return {"type": "tokens", "total": view.token_budget}


def _output_format(view: View, version: tuple[int, int] | None) -> Json | None:
    schema = view.output and schemas.rooted(view.output)
    if not schema or (version and version < (4, 5)) or schemas.is_recursive(schema):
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
            return [{"role": "user", "content": _content(target, message.content)}]
        case Assistant():
            blocks = [block for part in message.parts if (block := _block(target, part))]
            return [{"role": "assistant", "content": blocks}] if blocks else []
        case Results():
            return [{"role": "user", "content": [_result(target, result) for result in message.results]}]
        case _:
            assert_never(message)


def _content(target: Target, content: tuple[Content, ...]) -> list[Json]:
    blocks: list[Json] = []
    for part in wire.filled(content):
        if isinstance(part, Text):
            blocks.append({"type": "text", "text": part.text})
        else:
            source = {"type": "base64", "media_type": part.media_type, "data": wire.base64(target, part)}
            blocks.append({"type": "document" if part.media_type == wire.PDF else "image", "source": source})
    return blocks


def _block(target: Target, part: Part) -> Json | None:
    match part:
        case Text() if part.text.strip():
            return {"type": "text", "text": part.text}
        case Call():
            names = {"id": wire.legal(part.id), "name": wire.legal(part.tool)}
            return {"type": "tool_use", **names, "input": Raw(wire.arguments(part))}
        case Opaque():
            return wire.unseal(target.provider, part)
    return None


def _result(target: Target, result: Result) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": wire.legal(result.call.id)}
    if all(isinstance(part, Text) for part in result.content):
        block["content"] = wire.prose(result.content)
    else:
        block["content"] = _content(target, result.content)
    return block if result.status == "ok" else block | {"is_error": True}
