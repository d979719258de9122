"""Admission's side of the store. A message is counted against its agent's bounds as it is recorded."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.core.events import Event, Said
from treadle.core.summary import Summary
from treadle.stores import codec, journal, listing
from treadle.stores.database import Connection
from treadle.stores.service import spend

# `|| ''` keeps the planner off the index by agent, which holds every parked run too.
_UNFINISHED = "runs.root IS NULL AND runs.outcome = 'running' AND runs.agent || '' = ?"


class Arrival(NamedTuple):
    id: str  # the same when a sender tries again
    run: str
    agent: str
    at: float
    digest: str


def entry_of(events: Sequence[Event], summary: Summary) -> journal.Entry:
    return journal.Entry(events, summary, codec.pack(codec.encode(events)), codec.pack(codec.encode(summary)))


def take_turn(connection: Connection, agent: str) -> None:
    """Until this transaction ends, no other process admits anything for the agent."""
    connection.run(
        "INSERT INTO gates VALUES (?) ON CONFLICT (agent) DO UPDATE SET agent = excluded.agent", agent
    )


def note(connection: Connection, arrival: Arrival) -> Arrival | None:
    """Returns the earlier arrival with this id, if there is one."""
    if connection.run(
        "INSERT INTO arrivals VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1", *arrival
    ):
        return None
    return Arrival(*connection.run("SELECT * FROM arrivals WHERE id = ?", arrival.id)[0])


def known(connection: Connection, id: str) -> bool:
    return bool(connection.run("SELECT 1 FROM arrivals WHERE id = ?", id))


def start(connection: Connection, entry: journal.Entry) -> bool:
    """Record a run whose outcomes a service will act on. False if it exists."""
    spend.track(connection, entry.summary)
    return journal.create(connection, entry, None)


def add(connection: Connection, run: str, said: Said) -> None:
    """The answer is at the service's cost, even in a run that it did not start."""
    journal.post(connection, {run: said})
    spend.track(connection, listing.summary(connection, run))


def nth_latest(connection: Connection, agent: str, since: float, skip: int) -> float | None:
    """When the arrival came that has `skip` later ones, if that was after `since`."""
    sql = "SELECT at FROM arrivals WHERE agent = ? AND at > ? ORDER BY at DESC LIMIT 1 OFFSET ?"
    rows = connection.run(sql, agent, since, skip)
    return rows[0][0] if rows else None


def unfinished(connection: Connection, agent: str) -> int:
    """Runs that are working, or waiting for a driver."""
    return int(connection.run(f"SELECT count(*) FROM runs WHERE {_UNFINISHED}", agent)[0][0])
