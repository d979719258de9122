"""Whose call is a server asking about? Runs share a connection, and must never get each other's questions.

The current revision puts a question in its call's result, and streamable HTTP sends it on that call's
stream, so the context tells. Before that revision, stdio and SSE say nothing. There, runs take turns
with a tool until it has been seen to finish without asking.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import TypeVar

from treadle.core.errors import ToolError
from treadle.core.ports.tool import Context

T = TypeVar("T")

current: ContextVar["Caller | None"] = ContextVar("treadle_mcp_caller", default=None)


class Caller:
    """One request to a server. With no context, as for a prompt, there is nobody to ask."""

    def __init__(self, tool: str, ctx: Context | None, *, read_only: bool) -> None:
        self.tool, self.ctx, self.read_only = tool, ctx, read_only
        self.run = ctx.run if ctx else ""
        self.active = False
        self.status = 0  # of its last HTTP POST
        self.accepted = False  # one of its HTTP POSTs was
        self.fault: Exception | None = None  # ours, such as a failed journal write
        self._errands: set[asyncio.Task[object]] = set()
        self._one_at_a_time = asyncio.Lock()

    async def errand(self, job: Callable[[Context], Awaitable[T]]) -> T:
        """Use the call's context for the server, for no longer than the call lasts. Raises `ToolError`."""

        async def perform() -> T:
            async with self._one_at_a_time:
                if self.ctx is None or not self.active:
                    raise ToolError("No call is open that could answer this.")
                return await job(self.ctx)

        task = asyncio.create_task(perform())
        self._errands.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._errands.discard(task)
        if task.cancelled():
            raise ToolError("The call has ended.")
        if isinstance(error := task.exception(), Exception) and not isinstance(error, ToolError):
            self.fault = error
            raise ToolError("The client could not answer.")
        return task.result()

    def end(self) -> None:
        self.active = False
        for task in self._errands:
            task.cancel()


class Callers:
    """The requests to one server, in order of arrival."""

    def __init__(self) -> None:
        self.blind = False  # nothing ties this connection's questions to calls
        self._queue: list[Caller] = []
        self._moved = asyncio.Event()
        self._asks: dict[str, bool] = {}  # by tool, once seen

    def needs_turn(self, caller: Caller) -> bool:
        return self._asks.get(caller.tool, self.blind)

    def finished(self, caller: Caller) -> None:
        self._asks.setdefault(caller.tool, False)

    @asynccontextmanager
    async def turn(self, caller: Caller) -> AsyncIterator[None]:
        self._queue.append(caller)
        token = current.set(caller)
        try:
            while self._must_wait(caller):
                await self._moved.wait()
            caller.active = True
            yield
        finally:
            current.reset(token)
            caller.end()
            self._queue.remove(caller)
            self._moved.set()
            self._moved = asyncio.Event()

    def _must_wait(self, caller: Caller) -> bool:
        earlier = self._queue[: self._queue.index(caller)]
        return any(o.run != caller.run and (self.needs_turn(o) or self.needs_turn(caller)) for o in earlier)

    def asker(self) -> Caller:
        """The call that the question in hand is for. Raises `ToolError` rather than guess between runs."""
        if caller := current.get():
            return caller
        active = [caller for caller in self._queue if caller.active]
        suspects = [caller for caller in active if self.needs_turn(caller)] or active
        for caller in suspects:
            self._asks[caller.tool] = True
        if len({caller.run for caller in active}) != 1:
            raise ToolError("The client cannot tell which call this is for. Calling the tool again may work.")
        return suspects[0]
