"""A service as a process: its socket, its signals and its way of stopping."""

import asyncio
import errno
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from treadle.core.errors import ConfigError, TreadleError
from treadle.service import logs, steering
from treadle.service.service import Service, context_of
from treadle.stores.threads import on_fork
from treadle.util import tasks
from treadle.util.signals import handling

_CONNECTIONS = 2000  # more are answered 503
HEADER_TIME = 30.0  # seconds
_STOP_TIME = 25.0  # seconds past the drain, after which the process ends as a crash would


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run` handles them


class _HttpProtocol(H11Protocol):
    """uvicorn waits for ever for a request's headers, so silent clients could take every connection."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_a_request()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._expect_a_request()  # first, because a pipelined request may begin at once
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _expect_a_request(self) -> None:
        self._deadline = self.loop.call_later(HEADER_TIME, self._give_up, self.cycle)

    def _give_up(self, last_request: object) -> None:
        if self.cycle is last_request:
            self.transport.close()


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
        http=_HttpProtocol,
        ws="none",
        log_config=None,
        access_log=False,  # the console's link holds a token
        server_header=False,
        limit_concurrency=_CONNECTIONS,
        timeout_keep_alive=int(HEADER_TIME),  # the usual 5 s would race clients that keep one as long
        timeout_graceful_shutdown=3,
    )
    return _Server(config)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} is in use. Stop what listens there, or choose another with --port."
            ) from None
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error}. Check --host and --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    on_fork(after_in_child=listener.close)  # or a tool's child that outlives this process keeps the port
    return listener


async def run(
    service: Service, app: ASGIApp, listener: socket.socket | None, ready: Callable[[], None], drain: float
) -> None:
    """Until SIGTERM or Ctrl-C. A second one does not wait for running calls. SIGHUP reloads."""
    _allow_many_files()
    sys.setswitchinterval(0.001)  # or the engine's threads hold up the loop for 5 ms at each system call
    context, stopping, hung_up = context_of(service), asyncio.Event(), asyncio.Event()

    signalled: list[bool] = []

    def stop() -> None:
        logs.info("service.hurrying" if stopping.is_set() else "service.draining")
        context.begin_shutdown()
        stopping.set()

    def on_signal() -> None:
        """This is called even if a tool has blocked the event loop."""
        tasks.after(_STOP_TIME + (0 if signalled else drain), lambda: os._exit(1))
        signalled.append(True)
        soon(stop)

    async def reload_when_told() -> None:
        while await hung_up.wait():
            hung_up.clear()
            try:
                await steering.reload_here(context)
            except TreadleError as error:
                logs.error("reload.failed", error=str(error))

    server, serving, soon = server_for(app), None, asyncio.get_running_loop().call_soon_threadsafe
    with (
        handling(on_signal, signal.SIGINT, signal.SIGTERM),
        handling(partial(soon, hung_up.set), signal.SIGHUP),
    ):
        async with service:
            reloading = asyncio.create_task(reload_when_told())
            if listener is not None:
                serving = asyncio.create_task(server.serve([listener]))
                serving.add_done_callback(lambda _: stopping.set())
            ready()
            await stopping.wait()
            reloading.cancel()
            server.should_exit = True
        if serving is not None:
            await serving
    logs.info("service.stopped")


def _allow_many_files() -> None:
    """Each run in flight holds a connection to its model, and the usual soft limit is 256 or 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_000 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
