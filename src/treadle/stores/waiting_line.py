"""Callers that wait to drive the same run take it in the order that they came, from any process.

The lease still decides who drives. A place in the line only says whose turn it is to try.
"""

import asyncio
import itertools
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from treadle.core.errors import StoreError
from treadle.stores.database import Connection, Database
from treadle.util import clock

POLL = 0.05  # seconds
_RENEW = 1.0
_LAPSE = 5.0  # seconds after which a place that was not renewed is a dead process's

_numbers = itertools.count()


class WaitingLines:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._own: set[tuple[str, str]] = set()  # runs and tickets, known here before they are stored

    @asynccontextmanager
    async def join(self, run: str) -> AsyncIterator["_Place"]:
        ticket = f"{time.time_ns():020} {next(_numbers):012} {os.urandom(4).hex()}"
        place = _Place(self._database, self._own, run, ticket)
        self._own.add((run, ticket))
        try:
            yield place
        finally:
            self._own.discard((run, ticket))
            if place.renewed is not None:
                with suppress(StoreError):  # it lapses
                    await self._database.write(place.remove, sync=False, quick=True)


class _Place:
    """Meets `Place`. It is stored only once its caller has to wait."""

    def __init__(self, database: Database, own: set[tuple[str, str]], run: str, ticket: str) -> None:
        self._database, self._own, self._run, self._ticket = database, own, run, ticket
        self.renewed: float | None = None

    async def is_first(self) -> bool:
        if any(run == self._run and ticket < self._ticket for run, ticket in self._own.copy()):
            return False
        return not await self._database.read(self._has_others_ahead, quick=True)

    async def wait(self) -> None:
        if self.renewed is None or time.monotonic() - self.renewed > _RENEW:
            self.renewed = time.monotonic()
            await self._database.write(self._renew, sync=False, quick=True)
        await asyncio.sleep(POLL)

    def _has_others_ahead(self, connection: Connection) -> bool:
        sql = "SELECT 1 FROM waiting_line WHERE run = ? AND ticket < ? AND seen BETWEEN ? AND ? LIMIT 1"
        now = clock.now()
        return connection.has("waiting_line") and bool(
            connection.run(sql, self._run, self._ticket, now - _LAPSE, now + _LAPSE)
        )

    def _renew(self, connection: Connection) -> None:
        sql = "INSERT INTO waiting_line VALUES (?, ?, ?) ON CONFLICT (run, ticket) DO UPDATE SET seen = ?"
        now = clock.now()
        connection.run(sql, self._run, self._ticket, now, now)

    def remove(self, connection: Connection) -> None:
        sql = "DELETE FROM waiting_line WHERE (run = ? AND ticket = ?) OR seen < ?"
        connection.run(sql, self._run, self._ticket, clock.now() - _LAPSE)
