"""The connections that every run on an event loop shares."""

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiohttp import ClientSession

_KEEP_ALIVE = 60.0  # seconds; longer than most tool calls


class _Pool:
    """It opens on first use and closes with its last holder."""

    def __init__(self) -> None:
        self.holders = 0
        self.session: ClientSession | None = None


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


def hold() -> None:
    _pools.setdefault(asyncio.get_running_loop(), _Pool()).holders += 1


async def release() -> None:
    loop = asyncio.get_running_loop()
    pool = _pools[loop]
    pool.holders -= 1
    if not pool.holders:
        del _pools[loop]
        if pool.session:
            await pool.session.close()


def session() -> "ClientSession":
    pool = _pools[asyncio.get_running_loop()]
    if pool.session is None:
        from aiohttp import ClientSession, DummyCookieJar, TCPConnector

        connector = TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE)
        pool.session = ClientSession(connector=connector, cookie_jar=DummyCookieJar())
    return pool.session
