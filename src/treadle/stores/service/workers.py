"""Which processes serve which agents. Each holds a lease, so it is judged alive just as a driver is."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.stores.database import Connection, Leases


class Post(NamedTuple):
    """One live process that serves one agent."""

    worker: str
    agent: str
    since: float


def enlist(
    connection: Connection, leases: Leases, worker: str, token: str, agents: Sequence[str], since: float
) -> None:
    if token not in leases.held:
        leases.hold(connection, token)
    rows = [(worker, agent, token, since) for agent in agents]
    connection.run_many("INSERT INTO workers VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)


def roll(connection: Connection, leases: Leases) -> tuple[list[Post], set[str]]:
    """The posts of the living, and the ids of the dead."""
    rows = connection.run("SELECT id, agent, since, token FROM workers")
    living = {token for token in {row[3] for row in rows} if leases.alive(connection, token)}
    return [Post(*row[:3]) for row in rows if row[3] in living], {
        row[0] for row in rows if row[3] not in living
    }


def strike(connection: Connection, workers: set[str]) -> None:
    connection.run_many("DELETE FROM workers WHERE id = ?", [(worker,) for worker in sorted(workers)])
