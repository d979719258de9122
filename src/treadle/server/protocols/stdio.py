"""A protocol's pair of files as asyncio streams, on every platform and whatever kind of file they are."""

import asyncio
import os
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

_MAX_LINE = 64 * 2**20  # bytes

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@asynccontextmanager
async def streams(incoming: int, outgoing: int) -> AsyncIterator[Streams]:
    """The threads are daemons, so a client that neither writes nor reads cannot keep the process alive."""
    ours, theirs = socket.socketpair()

    def copy_input() -> None:
        with suppress(OSError):
            while data := os.read(incoming, 2**16):
                theirs.sendall(data)
        with suppress(OSError):
            theirs.shutdown(socket.SHUT_WR)

    def copy_output() -> None:
        with suppress(OSError), theirs, open(outgoing, "wb", closefd=False) as file:
            while data := theirs.recv(2**16):
                file.write(data)
                file.flush()

    threading.Thread(target=copy_input, daemon=True).start()
    (output_thread := threading.Thread(target=copy_output, daemon=True)).start()
    reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_LINE)
    try:
        yield reader, writer
    finally:
        writer.close()
        await asyncio.to_thread(output_thread.join, 1.0)
