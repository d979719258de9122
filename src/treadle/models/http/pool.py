"""The resting connections that every run on an event loop shares. They close with their last holder."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.models.http.connection import Connection


class _Pool:
    def __init__(self) -> None:
        self.holders = 0
        self.resting: defaultdict[Hashable, list[Connection]] = defaultdict(list)


_pools: defaultdict[asyncio.AbstractEventLoop, _Pool] = defaultdict(_Pool)


def hold() -> None:
    _pools[asyncio.get_running_loop()].holders += 1


async def release() -> None:
    loop = asyncio.get_running_loop()
    pool = _pools[loop]
    pool.holders -= 1
    if not pool.holders:
        del _pools[loop]
        for connections in pool.resting.values():
            for connection in connections:
                connection.close()
        await asyncio.sleep(0)  # a socket closes on the loop's next pass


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
