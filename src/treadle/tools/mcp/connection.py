"""One connection to one server. It lives in a task of its own, so the SDK's cancel scopes stay there."""

import asyncio
import contextvars
import logging
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any, Protocol

import anyio
import mcp_types as types
from mcp import Client
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from treadle.core.secrets import Scrubber
from treadle.tools.mcp import callers, faults, quirks, remote
from treadle.tools.mcp.asks import Asks
from treadle.tools.mcp.config import Server, Transport
from treadle.tools.mcp.listing import Listing, listing_of
from treadle.tools.mcp.stdio import Child
from treadle.tools.mcp.streams import Outgoing, Streams

log = logging.getLogger("treadle.mcp")
for _name in ("mcp", "client", log.name):  # or Python prints the SDK's tracebacks for faults that we report
    logging.getLogger(_name).addHandler(logging.NullHandler())

_US = types.Implementation(name="treadle", version=version("treadle"))
_CHANGES = (
    types.ToolListChangedNotification,
    types.PromptListChangedNotification,
    types.ResourceListChangedNotification,
)
_CLOSE_TIME = 3.0
_SHORTEST_PAUSE = 0.05

Way = tuple[Transport, str]  # and the SDK's mode: "auto" tries the current revision first


class Owner(Protocol):
    server: Server
    asks: Asks
    way: Way
    scrub: Scrubber

    def listed(self, listing: Listing) -> None: ...
    def warn(self, problem: str) -> None: ...
    def noise(self, line: str) -> None: ...


class Connection:
    def __init__(self, owner: Owner, after: "Connection | None") -> None:
        self.client: Client | None = None  # once it has started
        self.usable = True
        self.modern = False  # of a revision with no handshake
        self.failure = "it was closed"  # why it did not start
        self.settled = asyncio.Event()  # started, or failed to
        self.fresh = asyncio.Event()  # the listing is up to date
        self.child = Child(owner.server, owner.scrub, owner.noise)
        self._owner = owner
        self._status = 0
        self._calls = 0
        self._pause = _SHORTEST_PAUSE  # between listings
        self._stale, self._stop = asyncio.Event(), asyncio.Event()
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._live(after), context=contextvars.Context())

    @contextmanager
    def held(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if not self.usable:
                self.retire()

    def retire(self) -> None:
        """Take no more calls, and close once those in flight are over."""
        self.usable = False
        if not self._calls:
            self.close()

    def close(self) -> None:
        self.usable = False
        if not self._stop.is_set():
            self._stop.set()
            self._scope.deadline = anyio.current_time() + (_CLOSE_TIME if self.client else 0)

    @property
    def closing(self) -> bool:
        return self._stop.is_set()

    async def _live(self, after: "Connection | None") -> None:
        try:
            if after and after.closing:  # the old process may hold a lock or a port
                await asyncio.wait([after.task])
            del after
            start_time = self._owner.server.start_time
            self._set_deadline(anyio.current_time() + start_time)
            with self._scope:
                await self._try_each_way()
            if self._scope.cancel_called and not self.closing:
                self.failure = (
                    f"it gave no answer in {start_time:g} s. If it needs more, set 'startup_timeout_sec'"
                )
        finally:
            self.usable = False
            self.settled.set()
            self.fresh.set()

    async def _try_each_way(self) -> None:
        way, first = self._owner.way, True
        while True:
            try:
                return await self._serve(way)
            except Exception as group:
                error = faults.innermost(group)
            if first or way[0] == "stdio":
                self.failure = faults.explain(error, self._status)
            if self.client or not first:
                return None
            if way == ("stdio", "auto") and faults.hung_up(error):
                way = ("stdio", "legacy")  # servers on old SDKs die of a method that they do not know
            elif way[0] == "http" and self._status in (400, 404, 405):
                way = ("sse", "legacy")  # the specification's test for the old transport
            else:
                return None
            first = False

    async def _serve(self, way: Way) -> None:
        asks = self._owner.asks
        middleware: list[Any] = [partial(quirks.mend_tools, self._owner.warn)]
        if way[0] == "stdio":
            middleware.append(quirks.cut_discovery_short)
        self.child = Child(self._owner.server, self._owner.scrub, self._owner.noise)
        async with (
            Client(
                self._streams(way[0]),
                mode=way[1],
                client_info=_US,
                sampling_callback=asks.sample,
                elicitation_callback=asks.elicit,
                list_roots_callback=asks.roots if quirks.takes_roots(self._owner.server) else None,
                message_handler=self._notified,
                middleware=middleware,
                cache=None,
                validate_tool_results=False,  # a mismatch must not hide that the tool ran
            ) as client,
            anyio.create_task_group() as tasks,
        ):
            self.modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
            if self.modern:  # before listing, so that no change falls in between
                tasks.start_soon(self._listen, client, listening := asyncio.Event())
                with anyio.move_on_after(1):
                    await listening.wait()
            self._owner.listed(await listing_of(client))
            self._owner.way = way if self.modern or way[0] == "http" else (way[0], "legacy")
            self._set_deadline(math.inf)
            self.client = client
            self.fresh.set()
            self.settled.set()
            tasks.start_soon(self._refresh, client)
            await self._stop.wait()
            tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _streams(self, transport: Transport) -> AsyncIterator[Streams]:
        def posted(status: int) -> None:
            self._status = status
            if caller := callers.current.get():
                caller.status = status
                caller.accepted |= 200 <= status < 300
            if transport == "sse" and not (200 <= status < 300 or status in (307, 308)):
                self.close()  # that transport would leave the call waiting for ever

        def ended() -> None:
            if self.client:
                self.close()

        server = self._owner.server
        opened = (
            self.child.streams()
            if transport == "stdio"
            else remote.streams(server, transport, posted, self._patience, self._owner.scrub)
        )
        async with opened as (incoming, outgoing):
            yield incoming, Outgoing(outgoing.send, ended)

    def _set_deadline(self, deadline: float) -> None:
        if not self.closing:
            self._scope.deadline = deadline

    @contextmanager
    def _patience(self) -> Iterator[None]:
        """A person who is signing in is not a slow server."""
        left = self._scope.deadline - anyio.current_time()
        self._set_deadline(math.inf)
        try:
            yield
        finally:
            self._set_deadline(anyio.current_time() + left)

    async def _notified(self, message: object) -> None:
        if isinstance(message, _CHANGES):
            self._changed()

    def _changed(self) -> None:
        self._stale.set()
        if self._pause == _SHORTEST_PAUSE:  # no call waits for a server that never stops announcing
            self.fresh.clear()

    async def _refresh(self, client: Client) -> None:
        while True:
            await self._stale.wait()
            self._stale.clear()
            try:
                with anyio.fail_after(self._owner.server.start_time):
                    self._owner.listed(await listing_of(client))
            except Exception as error:
                self._owner.warn(f"did not give its changed lists: {faults.explain(error, 0)}.")
            self.fresh.set()
            await anyio.sleep(self._pause)  # some servers announce a change whenever they are listed
            self._pause = min(self._pause * 2, 10) if self._stale.is_set() else _SHORTEST_PAUSE

    async def _listen(self, client: Client, listening: asyncio.Event) -> None:
        """On the current revision a server tells of changes only while it is asked to."""
        offered = client.server_capabilities
        tools, prompts, resources = (
            bool(kind and kind.list_changed) for kind in (offered.tools, offered.prompts, offered.resources)
        )
        pause = 1
        while tools or prompts or resources:
            with suppress(Exception):
                async with client.listen(
                    tools_list_changed=tools, prompts_list_changed=prompts, resources_list_changed=resources
                ) as changes:
                    listening.set()
                    if self.client:
                        self._changed()  # whatever was missed in between
                    async for _ in changes:
                        self._changed()
            listening.set()
            await anyio.sleep(pause)
            pause = min(pause * 2, 60)
        listening.set()
