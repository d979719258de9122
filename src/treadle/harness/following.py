"""Follow a run: its journal from the store, whoever drives it, and live updates if this process does."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress

from treadle.core.summary import Summary
from treadle.harness.errors import Unavailable
from treadle.harness.station import Station
from treadle.runtime.host import Update
from treadle.stores import glances

MOST = 500  # followers at once
BUFFER = 1000  # updates for each. A slow one loses deltas, and reads the rest from the store.
POLL = 0.25  # seconds
QUIET = 15.0


class Followers:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._queues: dict[str, list[asyncio.Queue[Update]]] = {}

    def watch(self, update: Update) -> None:
        for queue in self._queues.get(update.run, ()):
            with suppress(asyncio.QueueFull):
                queue.put_nowait(update)

    def follow(self, summary: Summary, after: int, stay: bool) -> AsyncGenerator[Update | None, None]:
        if sum(map(len, self._queues.values())) >= MOST:
            raise Unavailable(f"{MOST} streams are already open. Close some, or poll the run instead.")
        return self._updates(summary, max(after, 0), stay)

    async def _updates(self, summary: Summary, seen: int, stay: bool) -> AsyncGenerator[Update | None, None]:
        station, run, spoke = self._station, summary.run, time.monotonic()
        queue: asyncio.Queue[Update] = asyncio.Queue(BUFFER)
        self._queues.setdefault(run, []).append(queue)
        try:
            while True:
                length, resting = await station.database.read(
                    lambda link: glances.standing(link, run), quick=True
                )
                if length > seen and queue.empty():
                    for event in await station.host.store.events(run, seen):
                        seen += 1
                        yield Update(run, summary.agent, len(summary.ancestors), event, seen)
                    _drop_stale(queue)
                if queue.empty() and ((resting and not stay) or station.host.leaving):
                    return
                while (update := await _next(queue)) is not None:
                    if update.seq is not None and update.seq > seen + 1:
                        _drop_stale(queue)
                        break
                    if update.seq is None or update.seq > seen:
                        seen = update.seq or seen
                        yield update
                if time.monotonic() - spoke > QUIET:
                    spoke = time.monotonic()
                    yield None
        finally:
            self._queues[run].remove(queue)
            if not self._queues[run]:
                del self._queues[run]


async def _next(queue: asyncio.Queue[Update]) -> Update | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL):
            return await queue.get()
    return None


def _drop_stale(queue: asyncio.Queue[Update]) -> None:
    """The store has every event, and a delta must not come after the reply that it was part of."""
    while not queue.empty():
        queue.get_nowait()
