"""What every transport hands to the SDK."""

from collections.abc import Awaitable, Callable
from typing import Self

from mcp.client._transport import TransportStreams as Streams
from mcp.shared.message import SessionMessage

__all__ = ["MAX_MESSAGE", "Outgoing", "Streams"]

MAX_MESSAGE = 64 << 20


class Outgoing:
    """The stream to a server. The SDK closes it when the server's side ends, which is how we hear of that."""

    def __init__(
        self, send: Callable[[SessionMessage], Awaitable[None]], closed: Callable[[], None] = lambda: None
    ) -> None:
        self._send, self._closed = send, closed

    async def send(self, item: SessionMessage, /) -> None:
        await self._send(item)

    async def aclose(self) -> None:
        self._closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
