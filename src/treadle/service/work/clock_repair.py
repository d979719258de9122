"""Puts right what was stored while the clock was wrong, so that nothing waits for a time that is far off.

A stored time that lies ahead does not say which clock was wrong. So a worker remembers what it has brought
back, and restores that if its clock is then set forward again.
"""

import time
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from treadle.config.spec import AgentSpec
from treadle.core.events import EventReceived
from treadle.core.waits import time_is_up
from treadle.runtime.outages import LONGEST_PAUSE
from treadle.service.context import ServiceContext
from treadle.service.outages import LONGEST_DEFERRAL
from treadle.service.triggers import schedule
from treadle.stores import spend
from treadle.stores.database import Connection
from treadle.stores.service import future_times, named_events, timers
from treadle.stores.service.timers import Timer
from treadle.util import clock

_SKEW = 5.0  # seconds by which the clocks of a fleet may differ
_LONGEST_RETRY = 86400.0  # no delivery is put off for longer
_EVERY = 15.0  # seconds between repairs, for another machine's clock


class _Moved(NamedTuple):
    """As they were before."""

    timers: dict[str, Timer]
    spend: list[tuple[str, int, float]]  # agent, day and cost


class ClockRepair:
    def __init__(self, service: ServiceContext) -> None:
        self._service = service
        self._offset, self._repaired = clock.now() - time.monotonic(), -_EVERY
        self._moved = _Moved({}, [])
        self._waits: dict[tuple[str, EventReceived], float] = {}  # by run: when to end it, in monotonic time

    async def end_waits(self) -> None:
        """A wait that began in the future is timed from when it is first seen, so it never ends early."""
        database, latest, steady = self._service.database, clock.now() + _SKEW, time.monotonic()
        for run, call, event, length in await database.read(
            partial(future_times.waits, latest=latest), quick=True
        ):
            self._waits.setdefault((run, EventReceived(call, "", time_is_up(event))), steady + length)
        for run, received in [each for each, end in self._waits.items() if end <= steady]:
            await database.write(partial(named_events.deliver, run=run, received=received), sync=False)
            del self._waits[run, received]

    async def check(self) -> None:
        """Repairs at the start, whenever the clock has been set, and now and then."""
        now = clock.now()
        offset = now - time.monotonic()  # changes only when the time is set, and by as much
        if abs(step := offset - self._offset) < _SKEW and now - self._repaired < _EVERY:
            return
        specs = self._service.registry.specs

        def repair(connection: Connection) -> _Moved:
            moved = _Moved(dict(self._moved.timers), list(self._moved.spend))
            if step >= _SKEW:
                moved = _restore(connection, specs, moved, now)
            future_times.outages(connection, now, now + LONGEST_PAUSE + _SKEW, now + LONGEST_DEFERRAL + _SKEW)
            for agent in map(specs.__getitem__, sorted(specs)):
                latest_due = now if step <= -_SKEW else now + _LONGEST_RETRY
                future_times.deliveries(connection, agent.name, now, now + _SKEW, latest_due)
                future_times.admissions(connection, agent.name, now, now + _SKEW)
                for day, cost in future_times.take_spend(connection, agent.name, now + _SKEW):
                    spend.add(connection, agent.name, int(now // spend.DAY), cost)
                    moved.spend.append((agent.name, day, cost))
                for timer in timers.upcoming(connection, agent.name, float("inf"), 2**62, after=now + _SKEW):
                    if (sooner := _brought_back(agent, timer, now)) is not None:
                        timers.move(connection, sooner)
                        moved.timers.setdefault(timer.id, timer)
            return moved

        self._moved = await self._service.database.write(repair, sync=False)
        self._offset, self._repaired = offset, now


def _brought_back(agent: AgentSpec, timer: Timer, now: float) -> Timer | None:
    """A schedule goes to its next slot. A next run waits as long as its agent asked, counted from now."""
    if (run := timer.scheduled) is not None and run.asked > now + _SKEW:
        return timer._replace(due=now + timer.due - run.asked, scheduled=replace(run, asked=now))
    if (cron := schedule.crons(agent).get(timer.id)) and timer.due > schedule.next_slot(cron, now + _SKEW):
        return timer._replace(due=schedule.next_slot(cron, now))
    return None


def _restore(connection: Connection, specs: dict[str, AgentSpec], moved: _Moved, now: float) -> _Moved:
    """Returns what still lies too far ahead."""
    ahead = {}
    for timer in moved.timers.values():
        if timer.agent in specs and _brought_back(specs[timer.agent], timer, now) is not None:
            ahead[timer.id] = timer
        elif (stored := timers.get(connection, timer.id)) is not None and stored.due < timer.due:
            timers.move(connection, timer)
    today = int(now // spend.DAY)
    for agent, day, cost in moved.spend:
        if day == today:
            spend.add(connection, agent, day, cost)
    return _Moved(ahead, [each for each in moved.spend if each[1] > today])
