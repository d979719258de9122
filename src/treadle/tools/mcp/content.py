"""A server's content blocks, as what a model can be shown."""

import base64
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeGuard

import mcp_types

from treadle.core.messages import Content, Media, Text
from treadle.core.ports.tool import Output
from treadle.tools.results import clean, media_type
from treadle.util.encoding import detect


def output_of(result: mcp_types.CallToolResult) -> Output:
    content = content_of(result.content)
    data = result.structured_content
    if data is not None and not _repeats(data, content):
        content += (Text(_encoded(data)),)
    content = content or (Text("(no result)"),)
    if result.is_error or data is None:
        return Output(content, "error" if result.is_error else "ok")
    return Output(content, json=_encoded(data["result"] if _is_wrapper(data) else data))


def schema_of(tool: mcp_types.Tool) -> dict[str, Any] | None:
    """Of the data that `output_of` finds in its results."""
    schema = tool.output_schema or {}
    if _is_wrapper(fields := schema.get("properties")) and isinstance(fields["result"], dict):
        return {"$defs": schema.get("$defs", {}), **fields["result"]}
    return schema


def _is_wrapper(fields: object) -> TypeGuard[dict[str, Any]]:
    """The official Python SDK puts a value that is no object inside one."""
    return isinstance(fields, dict) and list(fields) == ["result"]


def _encoded(data: object) -> str:
    return clean(json.dumps(data, ensure_ascii=False, separators=(",", ":")))


def _repeats(data: object, content: tuple[Content, ...]) -> bool:
    """Most servers send a structured result as text too, and the model needs it only once."""
    if any(_says(part, data) for part in content):
        return True
    if not (content and isinstance(data, dict) and list(data) in (["result"], ["content"])):
        return False
    # The official SDKs wrap a plain value so, and send a list as a block for each item.
    [value] = data.values()
    items = value if isinstance(value, list) else [value]
    one_each = len(items) == len(content) and all(map(_says, content, items))
    return one_each or any(_says(part, value) for part in content)


def _says(part: Content, value: object) -> bool:
    if isinstance(value, dict) and isinstance(value.get("type"), str):  # the data may be the block itself
        if isinstance(value.get("data"), str) and "mimeType" in value:
            return isinstance(part, Media) or str(value["mimeType"]) in part.text
        if value["type"] == "text" and part == Text(clean(str(value.get("text")))):
            return True
    if not isinstance(part, Text):
        return False
    with suppress(ValueError, RecursionError):
        if json.loads(part.text) == value:
            return True
    return part.text == clean(str(value))


def content_of(blocks: Iterable[object]) -> tuple[Content, ...]:
    return tuple(part for part in map(_part, blocks) if part != Text(""))


def _part(block: object) -> Content:
    match block:
        case mcp_types.TextContent() | mcp_types.TextResourceContents():
            return Text(clean(block.text))
        case mcp_types.ImageContent() | mcp_types.AudioContent():
            return _binary(block.data, block.mime_type, "")
        case mcp_types.BlobResourceContents():
            return _binary(block.blob, block.mime_type or "binary data", block.uri)
        case mcp_types.EmbeddedResource(resource=mcp_types.TextResourceContents() as resource):
            return Text(clean(f"[Resource {resource.uri}]\n{resource.text}"))
        case mcp_types.EmbeddedResource():
            return _part(block.resource)
        case mcp_types.ResourceLink():
            return Text(clean(f"[Link to the resource {block.uri}] {block.description or block.name}"))
    return Text(f"[A block of the type '{getattr(block, 'type', '')}', which cannot be shown]")


def _binary(encoded: str, claimed: str, uri: str) -> Content:
    try:
        data = base64.b64decode(encoded + "==")
    except ValueError:
        return Text(clean(f"[{claimed} that is not valid base64]"))
    if kind := media_type(data):  # from the bytes: a provider rejects a whole request over a wrong label
        return Media(kind, data, clean(uri.rpartition("/")[2][:100]))
    is_text = claimed.startswith("text/") or claimed.endswith(("json", "xml", "yaml"))
    if is_text and (encoding := detect(data)):
        guess = f"\n[Read as {encoding.label}.]" if encoding.guessed else ""
        return Text(clean(encoding.decode(data)) + guess)
    return Text(clean(f"[{len(data):,} bytes of {claimed}{uri and f' at {uri}'}, which cannot be shown]"))
