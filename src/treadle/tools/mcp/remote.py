"""A server at a URL, over streamable HTTP or the SSE transport that came before it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from treadle.core.secrets import Scrubber
from treadle.tools.mcp import oauth
from treadle.tools.mcp.config import Server, Transport
from treadle.tools.mcp.streams import MAX_MESSAGE, Streams


@asynccontextmanager
async def streams(
    server: Server,
    transport: Transport,
    posted: Callable[[int], None],
    patience: Callable[[], AbstractContextManager[None]],
    scrub: Scrubber,
) -> AsyncIterator[Streams]:
    """`posted` hears each POST's status, which the SDK drops, in the context of the call that sent it.

    The status is 0 if no response came.
    """

    async def note(response: httpx2.Response) -> None:
        scrub.add(response.request.headers.get("authorization", "").split()[-1:])

    class Client(httpx2.AsyncClient):
        async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
            tell = posted if request.method == "POST" else lambda _: None
            try:
                response = await super().send(request, **options)
            except httpx2.RequestError:
                tell(0)
                raise
            tell(response.status_code)
            return response

    # Slow to load, and a sign-in makes a client for each request.
    trust = await asyncio.to_thread(httpx2.create_ssl_context)

    def client(*_: object, **__: object) -> httpx2.AsyncClient:
        return Client(
            headers=server.headers,
            verify=trust,
            auth=oauth.auth_for(server, patience, lambda: httpx2.AsyncClient(verify=trust), scrub),
            timeout=httpx2.Timeout(30, read=None),  # a call's deadline is the driver's business
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [note]},
        )

    if transport == "sse":
        async with sse_client(
            server.url, httpx_client_factory=client, max_sse_event_size=MAX_MESSAGE
        ) as pair:
            yield pair
        return
    async with (
        client() as http,
        streamable_http_client(
            server.url, http_client=http, max_sse_event_size=MAX_MESSAGE, keep_open_on_network_error=True
        ) as pair,
    ):
        yield pair
