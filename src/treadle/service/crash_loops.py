"""Finds which of the runs that died with a process is the one that kills it.

A crash costs every run in flight a driver. So the more drivers a run has lost in a row, the fewer such runs
are driven together, and it loses its last two only with the process to itself.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import takewhile

from treadle.core import events as e
from treadle.core.apply import fold
from treadle.core.errors import Suspended
from treadle.core.ports.store import Store
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.context import Update
from treadle.util.tasks import wait_until_set

SUSPECT_FROM = 3  # lost drivers. 32 such runs are driven at once, and half as many for each further one
ALONE_FROM = 8
MOST_STALLS = 10
CLEARING = 30.0  # seconds for which a run that is to be alone waits for those under no suspicion
_NOTICED = 5.0  # seconds of waiting, after which health tells of it

_PROGRESS = (e.Replied, e.CallFinished)


async def stalls(store: Store, run: str) -> int:
    """How many drivers have taken the run since it, or a sub-agent, last got further."""
    resumed = _lately_resumed(await store.events(run))
    if len(resumed) < SUSPECT_FROM:
        return len(resumed)
    below = [events for each, events in (await store.journals(run)).items() if each != run]
    moved = max((each.at for events in below for each in events if isinstance(each, _PROGRESS)), default=0)
    return sum(at > moved for at in resumed)


async def explain(store: Store, run: str, count: int) -> str:
    """The detail of the run's failure. It names the calls that were cut short, in any run of the tree."""
    tools = {
        f"{slot.call.tool} (agent {state.start.agent})": None
        for state in map(fold, (await store.journals(run)).values())
        for slot in state.batch.values()
        if state.outcome is None and slot.phase in ("running", "lost") and not slot.children
    }
    cause = (
        f"It was calling {' and '.join(tools)}, which may be killing them. Look at that."
        if tools
        else "No call was running, so look at what starts its tools, and at its middleware."
    )
    return f"{count} drivers in a row ended before the run got further. {cause} Then: treadle resume {run}"


def _lately_resumed(events: Sequence[e.Event]) -> list[float]:
    lately = takewhile(lambda event: not _is_a_fresh_start(event), reversed(events))
    return [event.at for event in lately if isinstance(event, e.Resumed)]


def _is_a_fresh_start(event: e.Event) -> bool:
    is_pause = isinstance(event, e.Noted) and event.topic == e.PAUSED
    return is_pause or isinstance(event, (*_PROGRESS, e.Deferred, e.Stopped))


class Isolation:
    """Decides which runs this process may drive together."""

    def __init__(self) -> None:
        self._driven: set[ActiveRun] = set()
        self._suspects: dict[ActiveRun, int] = {}  # of those, with their stalls
        self._clearing: dict[ActiveRun, float] = {}  # those that wait to be alone, and until when
        self._waiting: dict[ActiveRun, float] = {}  # since when
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def turn(self, run: ActiveRun, stalls: int) -> AsyncIterator[None]:
        await self._wait(run, stalls)
        self._driven.add(run)
        if stalls >= SUSPECT_FROM:
            self._suspects[run] = stalls
        try:
            yield
        finally:
            self._driven.remove(run)
            self._clear_suspicion([run])

    def watch(self, update: Update) -> None:
        if self._suspects and isinstance(update.event, _PROGRESS):
            self._clear_suspicion(
                [root for root in self._suspects if update.run in (each.state.run for each in root.at_work())]
            )

    def problem(self) -> str | None:
        held = any(time.monotonic() - since > _NOTICED for since in self._waiting.values())
        return "runs are held back to find one that kills its process" if held else None

    async def _wait(self, run: ActiveRun, stalls: int) -> None:
        self._waiting[run] = time.monotonic()
        if stalls >= ALONE_FROM:
            self._clearing[run] = time.monotonic() + CLEARING
        try:
            while not self._may_start(run, stalls):
                await wait_until_set(self._changed, 1)
                if run.must_leave():
                    raise Suspended(run.state.run)
        finally:
            del self._waiting[run]
            self._clearing.pop(run, None)

    def _may_start(self, run: ActiveRun, stalls: int) -> bool:
        now, worst = time.monotonic(), max([stalls, *self._suspects.values()])
        if stalls >= ALONE_FROM:
            return not (self._driven if now < self._clearing[run] else self._suspects)
        if worst >= ALONE_FROM or any(now < until for until in self._clearing.values()):
            return False
        return stalls < SUSPECT_FROM or len(self._suspects) < 1 << (ALONE_FROM - worst)

    def _clear_suspicion(self, runs: Iterable[ActiveRun]) -> None:
        for run in runs:
            self._suspects.pop(run, None)
            self._changed.set()
            self._changed = asyncio.Event()
