"""MCP over streamable HTTP. Each token has a server of its own, so none can use another's session."""

import asyncio
import contextvars

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.server.protocols.mcp.server import server_for
from treadle.server.protocols.service_client import ServiceRunClient
from treadle.server.web import LARGEST_BODY
from treadle.service.access import Caller
from treadle.service.context import ServiceContext
from treadle.service.errors import Unavailable

_MAX_SESSIONS = 1000  # of one token
_GRACE = 1.5  # seconds for open calls to say that the service is stopping


class Endpoint(Response):
    """It lasts from a token's first request until the service stops, and is the response to all of them."""

    def __init__(self, service: ServiceContext, caller: Caller) -> None:
        super().__init__()
        if service.tree.shutting_down:
            raise Unavailable("The service is stopping. Try again shortly.")
        server = server_for(ServiceRunClient(service, caller))
        self._manager = StreamableHTTPSessionManager(
            server, max_request_body_size=LARGEST_BODY, max_sessions=_MAX_SESSIONS
        )
        self._ready = asyncio.Event()
        self.task = asyncio.create_task(self._serve(service), context=contextvars.Context())

    async def _serve(self, service: ServiceContext) -> None:
        async with self._manager.run():
            self._ready.set()
            while not service.tree.shutting_down:
                await asyncio.sleep(0.5)
            await asyncio.sleep(_GRACE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._ready.wait()
        await self._manager.handle_request(scope, receive, send)
