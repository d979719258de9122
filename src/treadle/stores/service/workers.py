"""Which processes serve which agents. Each holds a lease, so its liveness is checked as a driver's is."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.stores.database import Connection, Leases


class Registration(NamedTuple):
    """One live process that serves one agent."""

    worker: str
    agent: str
    since: float


def register(
    connection: Connection, leases: Leases, worker: str, token: str, agents: Sequence[str], since: float
) -> None:
    if token not in leases.held:
        leases.hold(connection, token)
    for (agent,) in connection.run("SELECT agent FROM workers WHERE id = ?", worker):
        if agent not in agents:
            connection.run("DELETE FROM workers WHERE id = ? AND agent = ?", worker, agent)
    rows = [(worker, agent, token, since) for agent in agents]
    connection.run_many("INSERT INTO workers VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)


def live(connection: Connection, leases: Leases) -> list[Registration]:
    return live_and_dead(connection, leases)[0]


def live_and_dead(connection: Connection, leases: Leases) -> tuple[list[Registration], set[str]]:
    """The registrations of live workers, and the ids of dead ones."""
    rows = connection.run("SELECT id, agent, since, token FROM workers")
    alive = {token for token in {token for *_, token in rows} if leases.alive(connection, token)}
    live = [Registration(id, agent, since) for id, agent, since, token in rows if token in alive]
    return live, {id for id, *_, token in rows if token not in alive}


def remove(connection: Connection, workers: set[str]) -> None:
    rows = [(worker,) for worker in sorted(workers)]
    connection.run_many("DELETE FROM workers WHERE id = ?", rows)
    connection.run_many("DELETE FROM commands WHERE worker = ? AND reply IS NULL", rows)
    connection.run_many("DELETE FROM active_jobs WHERE worker = ?", rows)
