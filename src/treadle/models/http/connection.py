"""One connection, which carries one exchange at a time and ends when it has been silent for too long."""

import asyncio
import math
import ssl
from typing import cast

from treadle.models.http.response import Response

KEEP_ALIVE = 60.0  # seconds between exchanges; longer than most tool calls


class Connection(asyncio.Protocol):
    """Its coroutines raise `OSError`, which includes `TimeoutError`."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.failure: OSError | None = None  # why it is closed
        self._loop = asyncio.get_running_loop()
        self._response: Response | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._patience = self._due = math.inf
        self._alarm = math.inf  # when the timer is set for, which not every loop's timers can say
        self._timer: asyncio.TimerHandle | None = None

    async def send(self, request: bytes, patience: float = math.inf) -> Response:
        """Returns once the head has come. `patience` is how many seconds of silence to allow."""
        self._response = response = Response()
        self._allow(patience)
        if not self._transport.is_closing():  # uvloop would raise a RuntimeError
            self._transport.write(request)
        while not response.status:
            await self._news()
        return response

    async def read(self, response: Response) -> bytes:
        """As much of the body as has come, or nothing at its end."""
        while not (response.pieces or response.complete):
            await self._news()
        data = b"".join(response.pieces)
        response.pieces.clear()
        return data

    async def secure(self, trust: ssl.SSLContext, host: str) -> None:
        """Begin TLS inside a proxy's tunnel."""
        if self.failure is not None:
            raise self.failure
        self._response = None
        transport = await self._loop.start_tls(self._transport, self, trust, server_hostname=host)
        self._transport = cast(asyncio.Transport, transport)

    def rest(self) -> bool:
        """End an exchange. False if that had to close the connection."""
        # A server may answer before it has read the request, and would take the rest for another.
        clean = self._response is not None and self._response.reusable
        self._response = None
        if self.failure or not clean or self._transport.get_write_buffer_size():
            self.close()
            return False
        self._allow(KEEP_ALIVE)
        return True

    def close(self, why: OSError | None = None) -> None:
        if self.failure is None:
            self.failure = why or ConnectionAbortedError()
            self._transport.abort()
            if self._timer is not None:
                self._timer.cancel()
            self._wake()

    def _news(self) -> asyncio.Future[None]:
        if self.failure is not None:
            raise self.failure
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _allow(self, silence: float) -> None:
        """Data only moves the deadline, and one timer follows it, so a packet costs no timer."""
        self._patience, self._due = silence, self._loop.time() + silence
        if self.failure is None and self._due < self._alarm:
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._alarm = self._due
        self._timer = self._loop.call_at(self._due, self._check) if self._due < math.inf else None

    def _check(self) -> None:
        """A loop reads before it runs timers, so one that stood still sees first what came meanwhile."""
        if self._due <= self._alarm:
            self.close(TimeoutError())
        else:
            self._set_timer()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._response is None or self._response.complete:  # nobody asked for this
            return self.close()
        self._due = self._loop.time() + self._patience
        try:
            self._response.feed(data)
        except OSError as error:
            self.close(error)
        return self._wake()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        if self._response is not None and self.failure is None and error is None:
            self._response.end()
        self.close(ConnectionResetError())
