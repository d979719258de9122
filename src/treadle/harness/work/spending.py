"""`daily_cost` for work that was admitted: no request begins past it, and a burst starts only as it fits."""

import asyncio
import time
from collections import Counter, defaultdict
from typing import Any

from treadle.core.events import Charged
from treadle.core.ports.store import Query
from treadle.core.state import State
from treadle.harness.metrics import usage_in
from treadle.harness.station import Station
from treadle.harness.work import driving
from treadle.runtime.agent import Agent
from treadle.runtime.host import Update
from treadle.stores.database import Connection
from treadle.stores.service import spend

POLL = 0.05  # seconds
RECENT = 50  # runs


async def capped(station: Station, root: State) -> str | None:
    """The host's check before each request to a model."""
    agent = station.roster.agents.get(root.start.agent)
    if agent is None or (cap := agent.duties.rate.daily_cost) is None:
        return None
    cost = root.usage.cost

    def reached(connection: Connection) -> bool:
        if (counted := spend.counted(connection, root.run)) is None:
            return False
        # A cost that has become unknown cannot be shown to be under the cap.
        return (
            cost is None or spend.today(connection, agent.name, time.time()) + max(cost - counted, 0) >= cap
        )

    return "daily_cost" if await station.database.read(reached, quick=True) else None


class Pacer:
    """Holds a run back while one request from each that is under way could reach the cap.

    The run waits before it is claimed, so it can be cancelled, or left for another worker, meanwhile.
    """

    def __init__(self) -> None:
        self._dearest: dict[str, float] = {}  # each agent's request, or sub-agent, that cost the most
        self._under_way: Counter[str] = Counter()
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def watch(self, update: Update) -> None:
        event = update.event
        usage = event.usage if isinstance(event, Charged) and event.usage.tokens else usage_in(event)
        if usage is not None and not update.depth:
            self._dearest[update.agent] = max(self._dearest.get(update.agent, 0.0), usage.cost or 0.0)

    async def drive(self, station: Station, agent: Agent[Any], run: str) -> None:
        if (cap := agent.duties.rate.daily_cost) is not None:
            async with self._queues[agent.name]:
                if agent.name not in self._dearest:
                    await self._recall(station, agent.name)
                while not station.host.leaving and not await self._may_start(station, agent.name, cap):
                    await asyncio.sleep(POLL)
            if station.host.leaving:
                return
        self._under_way[agent.name] += 1
        try:
            await driving.drive(station, agent, run)
        finally:
            self._under_way[agent.name] -= 1

    async def _recall(self, station: Station, agent: str) -> None:
        """After a restart, the first run may spend an hour in a tool, and the rest must not wait for that."""
        earlier = await station.host.store.runs(Query(agent, limit=RECENT))
        if costs := [run.usage.cost / run.turns for run in earlier if run.usage.cost and run.turns]:
            self._dearest.setdefault(agent, max(costs))

    async def _may_start(self, station: Station, agent: str, cap: float) -> bool:
        # Counted before the read, so that a run that ends meanwhile is in one figure or the other.
        if not (under_way := self._under_way[agent]):
            return True
        spent = await station.database.read(lambda link: spend.today(link, agent, time.time()), quick=True)
        # Past the cap it stops at once. Until a request has a price, one is taken to cost all of it.
        return spent >= cap or spent + under_way * self._dearest.get(agent, cap) < cap
