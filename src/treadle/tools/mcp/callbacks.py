"""Answers a server's own requests (sampling, elicitation and roots), each in the run whose call caused it.

Runs share a connection, and must never get each other's questions. The current revision puts a question in
its call's result, and streamable HTTP sends it on that call's stream, so `current_request` names the call.
Before that revision, stdio and SSE do not say. There, runs take turns with a tool until it has been seen to
finish without asking.
"""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from datetime import date, datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import mcp_types

from treadle.core.errors import ConfigError, ToolError
from treadle.core.messages import Assistant, Message, Settings, Text, User, View
from treadle.core.ports.tool import Context
from treadle.tools.mcp import errors
from treadle.tools.mcp.content import content_of
from treadle.tools.mcp.types import ServerConfig
from treadle.tools.validation import BrokenSchema, validator_for
from treadle.util.json_schema import properties_of
from treadle.util.text import listed

T = TypeVar("T")
Ask = Callable[[str], Awaitable[str | None]]
Field = dict[str, Any]

_TRIES = 3
_MAX_FIELDS = 50
_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_KINDS = {"boolean": "yes or no", "integer": "a whole number", "number": "a number"}
_FORMATS: dict[str, tuple[str, Callable[[str], object]]] = {
    "email": ("an email address", re.compile(r"[^@\s]+@[^@\s]+").fullmatch),
    "uri": ("a URL", re.compile(r"[A-Za-z][\w+.-]*:\S+").fullmatch),
    "date": ("a date, like 2030-01-31", date.fromisoformat),
    "date-time": ("a date and time, like 2030-01-31T09:00:00Z", datetime.fromisoformat),
}
_STOPS = {"end": "endTurn", "truncated": "maxTokens"}

current_request: ContextVar["PendingRequest | None"] = ContextVar("treadle_mcp_request", default=None)


class PendingRequest:
    """One request of ours to a server. With no context, as for a prompt, there is nobody to ask."""

    def __init__(self, tool: str, ctx: Context | None, *, read_only: bool) -> None:
        self.tool, self.ctx, self.read_only = tool, ctx, read_only
        self.run = ctx.run if ctx else ""
        self.active = False
        self.status = 0  # of its last HTTP POST
        self.accepted = False  # one of its HTTP POSTs was
        self.callback_error: Exception | None = None  # on our side, such as a failed journal write
        self._callbacks: set[asyncio.Task[object]] = set()
        self._one_at_a_time = asyncio.Lock()

    async def run_callback(self, callback: Callable[[Context], Awaitable[T]]) -> T:
        """Runs it with the call's context, for no longer than the call lasts. Raises `ToolError`."""

        async def run() -> T:
            async with self._one_at_a_time:
                if self.ctx is None or not self.active:
                    raise ToolError("No call is open that could answer this.")
                return await callback(self.ctx)

        task = asyncio.create_task(run())
        self._callbacks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._callbacks.discard(task)
        if task.cancelled():
            raise ToolError("The call has ended.")
        if isinstance(error := task.exception(), Exception) and not isinstance(error, ToolError):
            self.callback_error = error
            raise ToolError("The client could not answer.")
        return task.result()

    def end(self) -> None:
        self.active = False
        for task in self._callbacks:
            task.cancel()


class RequestQueue:
    """Our requests to one server, in order of arrival."""

    def __init__(self) -> None:
        self.ambiguous = False  # the connection does not say which call a question belongs to
        self._queue: list[PendingRequest] = []
        self._changed = asyncio.Event()
        self._asks: dict[str, bool] = {}  # whether each tool asks questions, once that is known

    def needs_turn(self, request: PendingRequest) -> bool:
        return self._asks.get(request.tool, self.ambiguous)

    def finished(self, request: PendingRequest) -> None:
        self._asks.setdefault(request.tool, False)

    @asynccontextmanager
    async def turn(self, request: PendingRequest) -> AsyncIterator[None]:
        self._queue.append(request)
        token = current_request.set(request)
        try:
            while self._must_wait(request):
                await self._changed.wait()
            request.active = True
            yield
        finally:
            current_request.reset(token)
            request.end()
            self._queue.remove(request)
            self._changed.set()
            self._changed = asyncio.Event()

    def _must_wait(self, request: PendingRequest) -> bool:
        earlier = self._queue[: self._queue.index(request)]
        return any(o.run != request.run and (self.needs_turn(o) or self.needs_turn(request)) for o in earlier)

    def origin(self) -> PendingRequest:
        """The call that caused the server's question. Raises `ToolError` rather than guess between runs."""
        if request := current_request.get():
            return request
        active = [request for request in self._queue if request.active]
        candidates = [request for request in active if self.needs_turn(request)] or active
        for request in candidates:
            self._asks[request.tool] = True
        if len({request.run for request in active}) != 1:
            raise ToolError("The client cannot tell which call this is for. Calling the tool again may work.")
        return candidates[0]


class Callbacks:
    def __init__(self, server: ServerConfig, workspace: Path, queue: RequestQueue) -> None:
        self._server, self._workspace, self._queue = server.name, workspace, queue
        # The reference filesystem server would swap the folders that the user confined it to for our roots.
        command_line = " ".join((server.command, *server.args))
        self.gives_roots = not re.search(r"server-filesystem\S* +\S", command_line)

    async def roots(self, context: object) -> mcp_types.ListRootsResult:
        root = {"uri": self._workspace.as_uri(), "name": self._workspace.name}
        return mcp_types.ListRootsResult.model_validate({"roots": [root]})

    async def sample(
        self, context: object, params: mcp_types.CreateMessageRequestParams
    ) -> mcp_types.CreateMessageResult | mcp_types.ErrorData:
        try:
            view = _view(params)
            reply = await self._queue.origin().run_callback(
                lambda ctx: ctx.sample(f"{self._server}__sampling", view)
            )
        except ToolError as error:
            return mcp_types.ErrorData(code=errors.REJECTED, message=str(error))
        text, stop = reply.text, _STOPS.get(reply.stop, reply.stop)
        for sequence in filter(None, params.stop_sequences or ()):
            if sequence in text:
                text, stop = text.partition(sequence)[0], "stopSequence"
        content = mcp_types.TextContent(type="text", text=text)
        return mcp_types.CreateMessageResult(
            role="assistant", content=content, model=reply.model, stop_reason=stop
        )

    async def elicit(self, context: object, params: mcp_types.ElicitRequestParams) -> mcp_types.ElicitResult:
        try:
            return await self._queue.origin().run_callback(partial(self._ask_person, params))
        except ToolError:
            return mcp_types.ElicitResult(action="cancel")

    async def _ask_person(
        self, params: mcp_types.ElicitRequestParams, ctx: Context
    ) -> mcp_types.ElicitResult:
        opening = f"The MCP server '{self._server}' asks: {params.message}"
        if isinstance(params, mcp_types.ElicitRequestURLParams):
            agreed = await _confirm(
                ctx.ask, f"{opening}\nOpen this page yourself, if you trust it: {params.url}"
            )
            return mcp_types.ElicitResult(action="accept" if agreed else "decline")
        answers = await _fill(ctx.ask, opening, params.requested_schema)
        if answers is None:
            return mcp_types.ElicitResult(action="decline")
        return mcp_types.ElicitResult(action="accept", content=answers)


def _view(params: mcp_types.CreateMessageRequestParams) -> View:
    """Only what the server sent. It never sees the run's own messages, whatever `includeContext` says."""
    if params.tools:
        raise ToolError("This client does not offer tools in sampling.")
    messages: list[Message] = []
    for role, group in groupby(params.messages, lambda message: message.role):
        blocks = [b for m in group for b in (m.content if isinstance(m.content, list) else [m.content])]
        content = content_of(blocks)
        if role == "user":
            messages.append(User(content or (Text("(empty)"),)))
        elif said := tuple(part for part in content if isinstance(part, Text)):
            messages.append(Assistant(said))
    if not messages or isinstance(messages[-1], Assistant):
        messages.append(User((Text("Continue."),)))
    settings = Settings(max_tokens=max(params.max_tokens, 1), temperature=params.temperature)
    return View(params.system_prompt or "", tuple(messages), settings=settings, memo={})


async def _confirm(ask: Ask, opening: str) -> bool:
    return await _ask_field(ask, f"{opening}\nGo on?", {"type": "boolean"}, required=True) == [True]


async def _fill(ask: Ask, opening: str, schema: dict[str, Any]) -> dict[str, Any] | None:
    """Asks a form as one question for each field. None if the person declined or gave no valid answer."""
    fields = {name: field for name, field in properties_of(schema).items() if isinstance(field, dict)}
    if not fields:
        return {} if await _confirm(ask, opening) else None
    if len(fields) > _MAX_FIELDS:
        raise ToolError("The form has too many fields.")
    answers: dict[str, Any] = {}
    for name, field in fields.items():
        label = ": ".join(
            str(text) for text in (field.get("title") or name, field.get("description")) if text
        )
        given = await _ask_field(ask, f"{opening}\n{label}", field, name in listed(schema.get("required")))
        if given is None:
            return None
        if given:
            answers[name] = given[0]
    return answers


async def _ask_field(ask: Ask, label: str, field: Field, required: bool) -> list[Any] | None:
    """One value, no value for an optional field left blank, or None to give up."""
    hint = _hint(field, required)
    question = f"{label} ({hint})" if hint else label
    problem = ""
    for _ in range(_TRIES):
        text = await ask(problem + question)
        if text is None:
            return None
        if not text.strip() and field.get("default") is not None:
            return [field["default"]]
        if not text.strip() and not required:
            return []
        try:
            return [_checked(_value(text.strip(), field), field)]
        except ToolError as error:
            problem = f"{str(error).rstrip('.')}.\n"
    return None


def _hint(field: Field, required: bool) -> str:
    items = field.get("items")
    if choices := _choices(items if isinstance(items, dict) else field):
        named = ", ".join(v if v == title else f"{v} for {title}" for v, title in choices.items())
        kind = f"any of {named}, with commas between" if items else f"one of {named}"
    else:
        kind = _expected(field)
    if (default := field.get("default")) is not None:
        shown = ("no", "yes")[default] if isinstance(default, bool) else default
        blank = f"blank for {', '.join(map(str, shown)) if isinstance(shown, list) else shown}"
    else:
        blank = "" if required else "optional"
    return "; ".join(filter(None, (kind, blank)))


def _expected(field: Field) -> str:
    return _KINDS.get(str(field.get("type"))) or _FORMATS.get(str(field.get("format")), ("",))[0]


def _choices(field: Field) -> dict[str, str]:
    """Titles by value."""
    if values := listed(field.get("enum")):
        titles = listed(field.get("enumNames"))
        return {str(value): str(titles[i] if i < len(titles) else value) for i, value in enumerate(values)}
    options = [
        o for o in listed(field.get("oneOf") or field.get("anyOf")) if isinstance(o, dict) and "const" in o
    ]
    return {str(option["const"]): str(option.get("title", option["const"])) for option in options}


def _value(text: str, field: Field) -> Any:
    if not text:
        raise ToolError("This needs an answer")
    if (choices := _choices(field)) and text not in choices:
        text = next((v for v, title in choices.items() if text.lower() in (v.lower(), title.lower())), "")
        if not text:
            raise ToolError("That is not one of the choices")
    with suppress(KeyError, ValueError):
        match field.get("type"):
            case "array":
                items = field["items"] if isinstance(field.get("items"), dict) else {}
                return [_value(item.strip(), items) for item in text.split(",") if item.strip()]
            case "boolean":
                return _BOOLEANS[text.lower()]
            case "integer":
                return int(text)
            case "number":
                if math.isfinite(number := float(text)):
                    return int(number) if number.is_integer() else number
            case _:
                if _FORMATS.get(str(field.get("format")), ("", bool))[1](text):
                    return text
    raise ToolError(f"That is not {_expected(field)}")


def _checked(value: Any, field: Field) -> Any:
    with suppress(ConfigError, BrokenSchema):  # a broken schema is the server's to enforce
        validator_for(field).convert(value)
    return value
