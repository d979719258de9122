"""`rate.daily_cost`: checked as a run is admitted and begins, and then at each request."""

from treadle.config.spec import AgentSpec
from treadle.core.state import State
from treadle.runtime.spending import Meter, Reservation
from treadle.service.errors import Rejected
from treadle.service.registry import Registry
from treadle.stores import spend
from treadle.stores.database import Connection, Database
from treadle.util import clock


def check(connection: Connection, agent: AgentSpec) -> None:
    """Raises `Rejected` if the agent has spent its cap."""
    now, cap = clock.now(), agent.service.rate.daily_cost
    if cap is not None and (spent := spend.today(connection, agent.name, now)) >= cap:
        raise Rejected(
            f"Agent {agent.name} has spent ${spent:g} of its daily_cost of ${cap:g}. "
            "That starts again at midnight UTC.",
            spend.DAY - now % spend.DAY,
        )


class _Day(Meter):
    """A reply is in the store a moment after it has come, so this process also keeps a sum of its own."""

    def __init__(self, number: int, cap: float) -> None:
        super().__init__(lambda: {"cost": max(0.0, round(cap - self.spent, 9))})
        self.number, self.cap, self.spent = number, cap, 0.0

    def remove(self, reservation: Reservation) -> None:
        self.spent += (reservation.used and reservation.used.cost) or 0.0
        super().remove(reservation)


class DailyCaps:
    def __init__(self, database: Database, registry: Registry) -> None:
        self._database, self._registry = database, registry
        self._days: dict[str, _Day] = {}  # by agent

    async def meter(self, root: State) -> Meter | None:
        """With what other processes have spent. None for a tree that no cap covers."""
        agent, now, cost = self._registry.specs.get(root.start.agent), clock.now(), root.usage.cost
        if agent is None or (cap := agent.service.rate.daily_cost) is None:
            return None

        def spent_today(connection: Connection) -> float | None:
            if (counted := spend.counted(connection, root.run)) is None:
                return None
            return spend.today(connection, agent.name, now) + max((cost or 0.0) - counted, 0)

        if (spent := await self._database.read(spent_today, quick=True)) is None:
            return None
        number = int(now // spend.DAY)
        if cost is None:  # a cost that has become unknown cannot be shown to be under the cap
            return _Day(number, 0.0)
        if (day := self._days.get(agent.name)) is None or (day.number, day.cap) != (number, cap):
            day = self._days[agent.name] = _Day(number, cap)
        day.spent = max(day.spent, spent)
        return day
