"""OpenAI Responses requests. They are stateless: reasoning travels with them, encrypted."""

from typing import assert_never

from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Message,
    Opaque,
    Results,
    Text,
    ToolSpec,
    User,
    View,
)
from treadle.models.wires import openai, schemas, wire
from treadle.models.wires.responses_reader import ResponsesReader
from treadle.models.wires.wire import Json, Target

reader = ResponsesReader


def url(base: str, target: Target) -> str:
    return openai.address(base, target, "responses")


def headers(target: Target, view: View) -> dict[str, str]:
    return {}


def encode(target: Target, view: View) -> bytes:
    known = wire.history(target, view, _tool, _message)
    settings, output = view.settings, openai.output_format(target, view)
    head: Json = {
        "model": target.model,
        "stream": True,
        "store": False,
        "include": None if target.model.startswith(("gpt-3", "gpt-4")) else ["reasoning.encrypted_content"],
        "max_output_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "reasoning": settings.effort and {"effort": settings.effort},
        "text": output and {"format": {"type": "json_schema", **output}},
        "tools": known.tools,
        "tool_choice": wire.tool_choice(view),
        "instructions": view.instructions or None,
    }
    return wire.body(head, view, "input", known, after=wire.resumed(target, view, _message))


def _tool(spec: ToolSpec) -> Json:
    # Left to itself, this wire makes a tool strict, and every optional argument required.
    definition = {"name": spec.name, "description": spec.description, "strict": False}
    return {"type": "function", **definition, "parameters": schemas.parameters(spec.parameters)}


def _message(target: Target, message: Message) -> list[Json]:
    match message:
        case User():
            return [{"role": "user", "content": _content(target, message.content)}]
        case Assistant():
            return _assistant(target, message)
        case Results():
            return [
                {
                    "type": "function_call_output",
                    "call_id": wire.legal(result.call.id),
                    "output": _content(target, result.content),
                }
                for result in message.results
            ]
        case _:
            assert_never(message)


def _content(target: Target, content: tuple[Content, ...]) -> str | list[Json]:
    if all(isinstance(part, Text) for part in content):
        return wire.prose(content)
    return [_part(target, part) for part in wire.filled(content)]


def _part(target: Target, part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    data = openai.data_url(target, part)
    if part.media_type == wire.PDF:
        return {"type": "input_file", "filename": openai.file_name(part), "file_data": data}
    return {"type": "input_image", "image_url": data, "detail": "auto"}


def _assistant(target: Target, message: Assistant) -> list[Json]:
    items: list[Json] = []
    phase: Json = {}  # of the next text
    for part in message.parts:
        match part:
            case Opaque() if kept := wire.unseal(target.provider, part):
                if "type" in kept:
                    items.append(kept)
                else:
                    phase = kept
            case Text() if part.text:
                items.append({"type": "message", "role": "assistant", "content": part.text, **phase})
                phase = {}
            case Call():
                names = {"call_id": wire.legal(part.id), "name": wire.legal(part.tool)}
                items.append({"type": "function_call", **names, "arguments": wire.arguments(part)})
    while items and items[-1]["type"] == "reasoning":  # it is rejected without the item that it led to
        items.pop()
    return items
