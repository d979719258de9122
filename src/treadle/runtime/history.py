"""Earlier messages, as Chat Completions or Anthropic's API spell them, read into the journal's own."""

import base64
import binascii
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.core.calls import with_unique_ids
from treadle.core.errors import ConfigError, StoreError
from treadle.core.messages import Assistant, Call, Content, Message, Reply, Result, Results, Text, User
from treadle.core.origins import ATTACHMENT
from treadle.middleware.chain import Chain, Veto
from treadle.runtime.prompts import attachment
from treadle.stores import codec


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(Struct):
    id: str
    function: _Function


class _Message(Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any] = {}


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[dict[str, Any]] | None = None
    is_error: bool | None = None


async def read(history: Sequence[Any], chain: Chain) -> tuple[Message, ...]:
    """Checked whole, and then passed through the middleware. Raises `ConfigError`, naming the message."""
    if isinstance(history, str | bytes) or not isinstance(history, Sequence):
        raise ConfigError(f"history is a list of messages, not {type(history).__name__}.")
    reader = _Reader()
    for index, given in enumerate(history):
        with _about(index):
            reader.add(index, given)
    reader.check_answered()
    screened = []
    for index, message in reader.messages:
        with _about(index):
            screened.append(await chain.imported(message))
    return _with_calls_as_screened(screened)


class _BrokenHistory(ConfigError):
    """It names the message."""


@contextmanager
def _about(index: int) -> Iterator[None]:
    try:
        yield
    except _BrokenHistory:
        raise
    except (ConfigError, msgspec.ValidationError, Veto) as error:
        why = str(error).replace("`$.", "`").rstrip(".")
        raise _BrokenHistory(f"history[{index}]: {why}. Nothing was recorded.") from None


def _with_calls_as_screened(messages: list[Message]) -> tuple[Message, ...]:
    """Each result holds a copy of its call."""
    replies = [message for message in messages if isinstance(message, Assistant)]
    calls = {part.id: part for reply in replies for part in reply.parts if isinstance(part, Call)}
    return tuple(
        Results(tuple(replace(each, call=calls[each.call.id]) for each in message.results))
        if isinstance(message, Results)
        else message
        for message in messages
    )


class _Reader:
    def __init__(self) -> None:
        self.messages: list[tuple[int, Message]] = []  # each with the index at which it was given
        self._open: dict[str, Call] = {}  # the latest calls, by their ids as given
        self._results: dict[str, Result] = {}
        self._ids: set[str] = set()

    def add(self, index: int, given: object) -> None:
        message = msgspec.convert(_plain(given), _Message)
        blocks = _blocks(message.content or message.refusal)
        match message.role:
            case "user":
                self._user(index, blocks)
            case "assistant":
                self._reply(index, message, blocks)
            case "tool":
                self._answer(index, message.tool_call_id, _content(blocks))
            case "system" | "developer":
                pass  # the agent's instructions take its place
            case role:
                raise ConfigError(f"its role is {role[:50]!r}, and not user, assistant or tool")

    def _user(self, index: int, blocks: list[dict[str, Any]]) -> None:
        for block in blocks:
            if block.get("type") == "tool_result":
                result = msgspec.convert(block, _ToolResult)
                self._answer(index, result.tool_use_id, _content(_blocks(result.content)), result.is_error)
        if content := _content([block for block in blocks if block.get("type") != "tool_result"]):
            self.check_answered()
            self.messages.append((index, User(content)))

    def check_answered(self) -> None:
        for id in self._open:
            if id not in self._results:
                with _about(self.messages[-1][0]):
                    raise ConfigError(f"its call {id[:80]!r} has no result in the messages that follow it")

    def _reply(self, index: int, message: _Message, blocks: list[dict[str, Any]]) -> None:
        self.check_answered()
        if message.function_call is not None:
            raise ConfigError("`function_call` is not read. Write it as one of `tool_calls`")
        uses = [msgspec.convert(block, _ToolUse) for block in blocks if block.get("type") == "tool_use"]
        calls = [_call(each.id, each.name, each.input) for each in uses]
        calls += [_call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        if len({call.id for call in calls}) < len(calls):
            raise ConfigError("two of its calls have the same id")
        # Signed thinking is valid only after the very request that it answered.
        left_out = ("tool_use", "thinking", "redacted_thinking")
        said = _content([block for block in blocks if block.get("type") not in left_out])
        unique = with_unique_ids(Reply(tuple(calls), "tools"), self._ids, index).calls
        self._ids.update(call.id for call in unique)
        self._open = dict(zip((call.id for call in calls), unique, strict=True))
        parts: tuple[Text | Call, ...] = (*(part for part in said if isinstance(part, Text)), *unique)
        if parts:
            self.messages.append((index, Assistant(parts)))

    def _answer(
        self, index: int, id: str | None, content: tuple[Content, ...], failed: object = False
    ) -> None:
        if id is None:
            raise ConfigError("a tool's result needs a `tool_call_id`")
        if id not in self._open or id in self._results:
            raise ConfigError(f"it is the result of {id[:80]!r}, but no call with that id waits for one")
        self._results[id] = Result(self._open[id], content, "error" if failed else "ok")
        if len(self._results) == len(self._open):
            self.messages.append((index, Results(tuple(self._results[each] for each in self._open))))
            self._open, self._results = {}, {}


def _plain(given: object) -> object:
    """The vendors' SDKs give pydantic models, and a chat that was cut short may hold half of an emoji."""

    def dump(value: Any) -> object:
        return dict(value) if isinstance(value, Mapping) else value.model_dump()

    try:
        return msgspec.json.decode(codec.encode(msgspec.to_builtins(given, enc_hook=dump)))
    except (AttributeError, TypeError, RecursionError, StoreError, msgspec.DecodeError):
        raise ConfigError("it is not a mapping of plain JSON values") from None


def _call(id: str, name: str, arguments: str | dict[str, Any]) -> Call:
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise ConfigError(f"a tool's name is 1 to 64 letters, digits, '_' or '-', not {name[:80]!r}")
    return Call(
        id, name, arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    )


def _blocks(content: str | list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _content(blocks: list[dict[str, Any]]) -> tuple[Content, ...]:
    parts = map(_part, blocks)
    return tuple(part for part in parts if not isinstance(part, Text) or part.text.strip())


def _part(block: dict[str, Any]) -> Content:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return Text(text)
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return Text(text, ATTACHMENT)
        case {"type": "image" | "document", "source": {"type": "base64", "data": str(data)}}:
            return _attached(data)
        case (
            {"image_url": {"url": str(url)}}
            | {"file": {"file_data": str(url)}}
            | {"source": {"url": str(url)}}
        ):
            if url.startswith("data:"):
                return _attached(url.partition(",")[2])
            return Text(f"[A file was attached: {url}]", ATTACHMENT)
    kind = str(block.get("type"))[:50]
    raise ConfigError(f"its part of type {kind!r} is not a whole text, image, PDF, call or result")


def _attached(data: str) -> Content:
    try:
        return attachment("attachment", base64.b64decode(data), "its file")
    except (binascii.Error, ValueError):
        raise ConfigError("its file is not valid base64") from None
