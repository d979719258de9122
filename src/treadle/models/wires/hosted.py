"""Claude's and Gemini's wires as Bedrock and Vertex AI serve them: at other paths, and with other fields."""

from functools import partial
from urllib.parse import quote

from msgspec.structs import replace

from treadle.core import headers
from treadle.core.messages import View
from treadle.models.wires import anthropic, gemini, wire
from treadle.models.wires.wire import Json, Target, Wire

_LAST_BLOCK_END = b"}]}]}"  # of the block, the content, the message, the messages and the body
_CACHED = b',"cache_control":{"type":"ephemeral"}'


def _bedrock_url(base: str, target: Target) -> str:
    return f"{base}/model/{quote(target.model, safe=':')}/invoke-with-response-stream"


def _bedrock_body(target: Target, view: View) -> bytes:
    """Bedrock reads beta flags from the body."""
    extra = view.settings.extra
    stated = {headers.BETA: ",".join(map(str, extra.get("anthropic_beta") or ()))}
    flags = headers.combined(anthropic.WIRE.headers(view), view.settings.headers, stated)[headers.BETA]
    fields = {"anthropic_version": "bedrock-2023-05-31", "stream": None} | extra
    return _claude(target, view, fields | {"anthropic_beta": flags.split(",") if flags else None})


def _vertex_url(publisher: str, method: str, base: str, target: Target) -> str:
    return f"{base}/publishers/{publisher}/models/{quote(target.model, safe='@')}:{method}"


def _vertex_claude_body(target: Target, view: View) -> bytes:
    return _claude(_apart(target), view, {"anthropic_version": "vertex-2023-10-16"} | view.settings.extra)


def _claude(target: Target, view: View, fields: Json) -> bytes:
    """The model is in the path. Both clouds have rejected a cache mark on the request, so a block has it."""
    extra = {"model": None, "cache_control": None} | fields
    body = anthropic.WIRE.encode(target, replace(view, settings=replace(view.settings, extra=extra)))
    marked = target.profile.cache_marks and "cache_control" not in fields
    if not marked or wire.paused(view) or not body.endswith(_LAST_BLOCK_END):
        return body
    return b"".join((memoryview(body)[: -len(_LAST_BLOCK_END)], _CACHED, _LAST_BLOCK_END))


def _apart(target: Target) -> Target:
    """Signed blocks go back to the provider that made them, and Gemini cannot read Claude's."""
    return replace(target, provider="vertex-claude")


_JSON = {"accept": "application/json", "content-type": "application/json"}
# By provider, and the wire that the model has at its maker.
WIRES = {
    ("bedrock", "anthropic"): Wire(_bedrock_url, _bedrock_body, anthropic.WIRE.reader, lambda view: _JSON),
    ("vertex", "anthropic"): Wire(
        partial(_vertex_url, "anthropic", "streamRawPredict"),
        _vertex_claude_body,
        lambda target, emit: anthropic.WIRE.reader(_apart(target), emit),
        anthropic.WIRE.headers,
    ),
    ("vertex", "gemini"): replace(
        gemini.WIRE, url=partial(_vertex_url, "google", "streamGenerateContent?alt=sse")
    ),
}
