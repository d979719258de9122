"""What a wire protocol consists of, and the parts of encoding and decoding that they share."""

import json
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from treadle.core.errors import ModelError
from treadle.core.events import Delta
from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Media,
    Message,
    Opaque,
    Part,
    Reply,
    StopReason,
    Text,
    ToolChoice,
    ToolSpec,
    Usage,
    User,
    View,
)
from treadle.core.ports.model import Emit
from treadle.models import errors
from treadle.models.profiles import Profile

T = TypeVar("T")
Json = dict[str, Any]
Count = float | None  # of tokens, as a server states it; see `tokens`

_BLANK = "(empty)"  # providers reject empty text
CONTINUE = User((Text("Continue."),))
UNSIGNED = "skip_thought_signature_validator"  # stands in on a call that Gemini did not sign

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SURROGATE = "[\ud800-\udfff]"
_OBJECT = msgspec.json.Decoder(Json)


class Target(Struct, frozen=True):
    """All that a request's body may depend on besides the view, so that the journal can rebuild it."""

    provider: str
    model: str
    profile: Profile

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}"


class NoReply(ModelError):
    """Nothing in the body was part of a reply on this wire."""


class ReplyReader(ABC):
    """Builds one reply from a stream's events, or from a plain JSON body."""

    done = False  # nothing more will come

    def feed(self, data: bytes) -> None:
        """Gateways send these two on any wire: one to end a stream, and one to keep it alive."""
        if data == b"[DONE]":
            self.done = True
        elif data != b"null":
            self._read(data)

    @abstractmethod
    def _read(self, data: bytes) -> None: ...

    @abstractmethod
    def progress(self) -> object:
        """A value that changes when the reply grows, and not at a ping or an empty delta."""

    @abstractmethod
    def reply(self) -> Reply: ...


class Wire(Struct, frozen=True):
    """Each wire's module has one, named `WIRE`."""

    url: Callable[[str, Target], str]  # from the base URL
    encode: Callable[[Target, View], bytes]
    reader: Callable[[Target, Emit], ReplyReader]
    headers: Callable[[View], dict[str, str]] = lambda view: {}


class StreamedText:
    """Text that is still arriving."""

    def __init__(self, emit: Emit, *, thought: bool = False) -> None:
        self._emit, self._thought = emit, thought
        self._pieces: list[str] = []

    def add(self, text: str | None) -> None:
        if text:
            self._pieces.append(text)
            self._emit(Delta(text, self._thought))

    @property
    def count(self) -> int:
        return len(self._pieces)

    @property
    def text(self) -> str:
        return "".join(self._pieces)


class History:
    """A view's tools and messages as one model's JSON, kept in the view's memo and only ever extended."""

    def __init__(self, tools: list[Json]) -> None:
        self.tools = msgspec.Raw(dumps(tools)) if tools else None
        self.count = 0
        self.items = bytearray()  # each one follows a comma


def history(
    target: Target,
    view: View,
    tool: Callable[[ToolSpec], Json],
    message: Callable[[Target, Message], list[Json]],
) -> History:
    """Brings the history up to date. A paused reply at the end is left to the wire."""
    known: History | None = view.memo.get(target.name)
    if known is None:
        known = view.memo[target.name] = History([_adapted(tool, spec) for spec in view.tools])
    items: list[Json] = []
    added = view.messages[known.count : len(view.messages) - len(paused(view))]
    for each in added:
        items += message(target, each)
    known.items += _items(items)
    known.count += len(added)
    return known


def _adapted(tool: Callable[[ToolSpec], Json], spec: ToolSpec) -> Json:
    """One tool's malformed schema must not fail every request, so it is shown as text."""
    try:
        return tool(spec)
    except (TypeError, ValueError, RecursionError):
        return tool(schema_as_text(spec))


def schema_as_text(spec: ToolSpec) -> ToolSpec:
    schema = {"type": "object", "description": dumps(spec.parameters).decode()}
    return msgspec.structs.replace(spec, parameters=schema)


def tool_choice(view: View) -> ToolChoice | None:
    """None where a request should say nothing about it."""
    return view.tool_choice if view.tools and view.tool_choice != "auto" else None


def paused(view: View) -> tuple[Message, ...]:
    """The pieces of a reply that is to be continued."""
    end = len(view.messages)
    while end and isinstance(view.messages[end - 1], Assistant):
        end -= 1
    return view.messages[end:]


def continuation(target: Target, view: View, message: Callable[[Target, Message], list[Json]]) -> list[Json]:
    """The end of a request whose last reply was paused in a way that this wire cannot continue."""
    if not (pieces := paused(view)):
        return []
    return [item for piece in (*pieces, CONTINUE) for item in message(target, piece)]


def body(
    head: Json, view: View, key: str, known: History, before: Sequence[Json] = (), after: Sequence[Json] = ()
) -> bytes:
    """The messages go last, so that each request extends the one before it (rule 7)."""
    fields = _merged(head, view.settings.extra)
    if key in fields:
        raise ModelError(f"The setting `extra` may not replace `{key}`. Remove it.")
    first = _items(before)
    items = (first[1:], known.items) if first else (memoryview(known.items)[1:],)
    last = _items(after)
    opening = dumps({**fields, key: []})[:-2]
    return b"".join((opening, *items, last if first or known.items else last[1:], b"]}"))


def _merged(base: Json, extra: Mapping[str, Any]) -> Json:
    """Objects merge key by key, and None removes a key."""
    result = {**base}
    for key, value in extra.items():
        old = result.get(key)
        result[key] = _merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return without_none(result)


def without_none(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _items(items: Sequence[Json]) -> bytes:
    return b"," + dumps(items)[1:-1] if items else b""


def dumps(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # half of a surrogate pair, as in a file name that is not UTF-8
        return _without_surrogates(
            json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
        )


def _plain(raw: msgspec.Raw) -> object:
    return msgspec.json.decode(raw)


def _without_surrogates(text: str) -> bytes:
    return re.sub(_SURROGATE, "\ufffd", text).encode()


def loads(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except ValueError:  # some servers cut a character in two between chunks
            value = json.loads(data.decode(errors="replace"), strict=False)
            return decoder.decode(_without_surrogates(json.dumps(value, ensure_ascii=False)))
    except (ValueError, RecursionError) as error:
        text = errors.quote(data.decode(errors="replace"), 200)
        raise ModelError(f"the reply could not be read ({error}): {text}", "unavailable") from None


def event_error(data: bytes) -> ModelError:
    """What an event that reports an error means."""
    return errors.from_stream(loads(_OBJECT, data))


def build_reply(
    parts: Sequence[Part], stops: Mapping[str, StopReason], raw: str | None, usage: Usage, detail: str = ""
) -> Reply:
    """Maps the provider's stop reason (rule 1). Many servers say "end" after a complete call (rule 3)."""
    if not raw:
        raise (ModelError if parts else NoReply)("the reply ended with no stop reason.", "unavailable")
    stop = stops.get(raw, "unknown")
    if stop == "end" and any(isinstance(part, Call) for part in parts):
        stop = "tools"
    return Reply(
        tuple(parts), stop, usage, raw, detail=errors.quote(detail, 600) if stop == "malformed" else ""
    )


def tokens(count: Count) -> int:
    """Servers send -1 for a count that they lack, which is no reason to lose the reply."""
    return round(count) if count and 0 < count < 2**40 else 0


def output_tokens(given: Count, taken: Count, total: Count) -> int:
    """xAI, and Gemini behind Chat Completions, count reasoning only in the total."""
    return max(tokens(given), tokens(total) - tokens(taken) if tokens(taken) else 0)


def arguments_text(value: object) -> str:
    """Servers send a call's arguments as JSON text, as an object, or blank or null for none."""
    if isinstance(value, str):
        return "{}" if value.strip() in ("", "null") else value
    return "{}" if value is None else dumps(value).decode()


def arguments(call: Call) -> str:
    """The text of a JSON object. Servers parse the history, so anything else is wrapped in one."""
    try:
        _OBJECT.decode(call.arguments)
    except (ValueError, RecursionError):
        return dumps({"invalid_arguments": call.arguments} if call.arguments.strip() else {}).decode()
    return call.arguments


def safe_name(name: str, limit: int = 64) -> str:
    """An id or a tool's name that every provider takes. It may come from another, or be made up."""
    if len(name) <= limit and _NAME.fullmatch(name):
        return name
    digest = sha256(name.encode(errors="replace")).hexdigest()[:12]
    return "_".join([*_NAME.findall(name)])[: limit - 13] + "_" + digest


def to_opaque(provider: str, value: Json, *, bound: bool = False) -> Opaque:
    return Opaque(provider, dumps(value).decode(), bound)


def from_opaque(provider: str, part: Opaque) -> Json:
    """Empty for another provider's block (rule 6), and for one that was damaged in an exported file."""
    try:
        return _OBJECT.decode(part.data) if part.provider == provider else {}
    except (ValueError, RecursionError):
        return {}


def non_blank(content: Iterable[Content]) -> list[Content]:
    return [part for part in content if isinstance(part, Media) or part.text.strip()] or [Text(_BLANK)]


def plain_text(content: Sequence[Content]) -> str:
    """The text alone, and never blank."""
    text = "\n".join([part.text for part in content if isinstance(part, Text)])
    if text.strip():
        return text
    return "(attached)" if any(isinstance(part, Media) for part in content) else _BLANK


def base64(media: Media) -> str:
    return b64encode(media.data).decode()
