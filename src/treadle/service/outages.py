"""A circuit breaker that all workers share: while a source is away, one run probes it and the rest wait.

A request may fail for what is in it, so nobody is held back until several runs have failed with no success
between them. A bad key or spent quota fails the run that meets it, and holds the others back at once.
"""

import random
from collections.abc import Callable, Sequence

from treadle.core.events import Deferred
from treadle.core.state import State
from treadle.runtime.outages import LONGEST_PAUSE, pause
from treadle.service import logs
from treadle.stores.database import Connection, Database
from treadle.stores.service import outages
from treadle.stores.service.outages import Outage
from treadle.util import clock

LONGEST_DEFERRAL = 600.0  # seconds
_COUNTED = 2  # of one run's failures in a row. Later ones tell more of the run than of the source
_HOLD_FROM = 5  # counted failures, which takes at least three runs
_LINGER = 60.0  # seconds for which an outage that has ended is remembered
_SPREAD = 10.0  # seconds over which the runs go on once it has
_RUNS_A_SECOND = 50  # that go on, so that a few need not wait that long


class OutageBreaker:
    """Meets `Breaker`. A source that has not failed costs a request nothing."""

    def __init__(self, database: Database, notify: Callable[[Connection, State, Outage], None]) -> None:
        self._database, self._notify = database, notify
        self._known: dict[str, Outage] = {}  # that have not ended, as of the last poll

    def knows(self, source: str) -> bool:
        return source in self._known

    async def blocked(self, source: str, root: State) -> Deferred | None:
        def take_turn(connection: Connection) -> Deferred | None:
            outage, now = outages.lock(connection, source), clock.now()
            if outage is None or not _holds_runs(outage):
                return None
            if outage.probe_at <= now:
                outages.save(connection, outage._replace(probe_at=now + LONGEST_PAUSE))
                return None
            self._notify(connection, root, outage)
            return _deferral(connection, outage, tried=False)

        if not _holds_runs(self._known.get(source)):
            return None
        return await self._database.write(take_turn, sync=False, quick=True)

    async def failed(self, source: str, root: State, fault: str, detail: str) -> Deferred | None:
        failures = root.outage.failures if root.outage and root.outage.latest.source == source else 0
        weight = _HOLD_FROM if fault != "unavailable" else int(failures < _COUNTED)

        def record(connection: Connection) -> tuple[Outage | None, Deferred | None]:
            old, now = outages.lock(connection, source), clock.now()
            alone = Deferred(source, now + pause(failures), detail)
            before = old.failures if old and old.ended is None else 0
            if not before and not weight:  # the source has served others since this run last failed
                return None, alone
            is_same = old is not None and (old.fault == fault or _holds_runs(old))
            agent, since = (old.agent, old.since) if old and is_same else (root.start.agent, now)
            wait = min(max(now - since, 1.0), LONGEST_PAUSE) * random.uniform(0.75, 1)
            outage = Outage(source, agent, fault, detail, since, now + wait, before + weight)
            if old is not None:
                outages.save(connection, outage)
            elif not outages.add(connection, outage):
                return record(connection)
            if fault != "unavailable" and not _holds_runs(old):
                return outage, None
            self._notify(connection, root, outage)
            return outage, _deferral(connection, outage, tried=True) if _holds_runs(outage) else alone

        outage, deferred = await self._database.write(record, sync=False, quick=True)
        if outage is not None:
            if source not in self._known:
                logs.warning("outage.began", source=source, fault=fault, detail=detail)
            self._known[source] = outage
        return deferred

    async def succeeded(self, source: str) -> None:
        def end(connection: Connection) -> None:
            outage, now = outages.lock(connection, source), clock.now()
            if outage is not None and outage.ended is None:
                outages.save(connection, outage._replace(ended=now))
                spread = min(outages.waiting(connection, source) / _RUNS_A_SECOND, _SPREAD)
                outages.wake(connection, _spread_out(connection, source, now, spread))

        if self._known.pop(source, None) is not None:
            await self._database.write(end, sync=False)
            logs.info("outage.ended", source=source)

    async def poll(self, agents: Sequence[str]) -> None:
        """Learn what other workers know, and wake runs of these agents. It writes only what changes."""

        def look(connection: Connection) -> tuple[list[Outage], dict[str, float], list[Outage]]:
            found, now = outages.every(connection), clock.now()
            times = {run: at for each in found for run, at in _to_wake(connection, each, agents, now).items()}
            return found, times, [each for each in found if _is_stale(connection, each, now)]

        def update(connection: Connection) -> None:
            for each in stale:
                outages.remove(connection, each)
            outages.wake(connection, times)

        found, times, stale = await self._database.read(look, quick=True)
        self._known = {each.source: each for each in found if each.ended is None}
        if times or stale:
            await self._database.write(update, sync=False, quick=True)


def _holds_runs(outage: Outage | None) -> bool:
    return outage is not None and outage.ended is None and outage.failures >= _HOLD_FROM


def _deferral(connection: Connection, outage: Outage, *, tried: bool) -> Deferred:
    """The more runs there are, the longer each may wait, since `poll` wakes one of them for each probe."""
    now = clock.now()
    longest = min(5.0 * outages.waiting(connection, outage.source), LONGEST_DEFERRAL - LONGEST_PAUSE)
    until = max(outage.probe_at, now + longest * random.uniform(0.5, 1))
    if tried:  # it goes behind all others, since the fault may lie in its own request
        behind = max(until, outages.last_wake(connection, outage.source)) + 1
        until = min(behind, now + LONGEST_DEFERRAL)
    return Deferred(outage.source, until, outage.detail, tried, shared=True)


def _to_wake(connection: Connection, outage: Outage, agents: Sequence[str], now: float) -> dict[str, float]:
    """The runs that parked just as the outage ended, or one run for a probe that is due."""
    if not _holds_runs(outage):
        return _spread_out(connection, outage.source, now, _SPREAD)
    first = outages.next_to_wake(connection, outage.source, agents) if outage.probe_at <= now else []
    return {run: now for run, wake in first if wake > now}


def _spread_out(connection: Connection, source: str, now: float, seconds: float) -> dict[str, float]:
    late = outages.waking_after(connection, source, now + seconds)
    return {run: now + random.uniform(0, seconds) for run in late}


def _is_stale(connection: Connection, outage: Outage, now: float) -> bool:
    if outage.ended is not None:
        return now - outage.ended > _LINGER
    return now - outage.probe_at > LONGEST_DEFERRAL and not outages.waiting(connection, outage.source)
