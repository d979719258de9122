"""The resting connections that every run on an event loop shares. They close with their last holder."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiohappyeyeballs import AddrInfoType

    from treadle.models.http.connection import Connection


class _Pool:
    def __init__(self) -> None:
        self.holders = 0
        self.resting: defaultdict[Hashable, list[Connection]] = defaultdict(list)
        self.lookups: dict[tuple[str, int], asyncio.Task[Sequence[AddrInfoType]]] = {}


_pools: defaultdict[asyncio.AbstractEventLoop, _Pool] = defaultdict(_Pool)


def hold() -> None:
    _pools[asyncio.get_running_loop()].holders += 1


async def release() -> None:
    loop = asyncio.get_running_loop()
    pool = _pools[loop]
    pool.holders -= 1
    if not pool.holders:
        del _pools[loop]
        for lookup in pool.lookups.values():
            lookup.cancel()
        for connections in pool.resting.values():
            for connection in connections:
                connection.close()
        await asyncio.sleep(0)  # a socket closes on the loop's next pass


async def addresses(host: str, port: int) -> "Sequence[AddrInfoType]":
    """Runs that connect at once share a lookup. Hundreds would queue for a few threads, and time out."""
    loop = asyncio.get_running_loop()
    lookups = _pools[loop].lookups
    if (lookup := lookups.get((host, port))) is None or lookup.done():
        lookup = lookups[host, port] = loop.create_task(loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        lookup.add_done_callback(lambda ended: ended.cancelled() or ended.exception())  # all may have left
    await asyncio.wait([lookup])
    return lookup.result()


def take(way: Hashable) -> "Connection | None":
    """The one that was used last, since a server is the least likely to have dropped it."""
    connections = _pools[asyncio.get_running_loop()].resting[way]
    while connections:
        if (connection := connections.pop()).failure is None:
            return connection
    return None


def give_back(way: Hashable, connection: "Connection") -> None:
    if connection.rest():
        _pools[asyncio.get_running_loop()].resting[way].append(connection)
