"""The models and sources of tools that are known to be away, and the runs that wait for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.stores.database import Connection, placeholders


class Outage(NamedTuple):
    source: str
    agent: str  # whose run met it first
    fault: str
    detail: str
    since: float
    probe_at: float  # when one run may next try
    failures: int  # that count towards holding other runs back
    ended: float | None = None  # the row stays a while, for runs that were parking just then


def every(connection: Connection) -> list[Outage]:
    return [Outage(*row) for row in connection.run("SELECT * FROM outages ORDER BY since")]


def lock(connection: Connection, source: str) -> Outage | None:
    rows = connection.run("UPDATE outages SET since = since WHERE source = ? RETURNING *", source)
    return Outage(*rows[0]) if rows else None


def add(connection: Connection, outage: Outage) -> bool:
    """False if another process has just added it."""
    sql = "INSERT INTO outages VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1"
    return bool(connection.run(sql, *outage))


def save(connection: Connection, outage: Outage) -> None:
    columns = "agent = ?, fault = ?, detail = ?, since = ?, probe_at = ?, failures = ?, ended = ?"
    connection.run(f"UPDATE outages SET {columns} WHERE source = ?", *outage[1:], outage.source)


def remove(connection: Connection, outage: Outage) -> None:
    connection.run("DELETE FROM outages WHERE source = ? AND probe_at = ?", outage.source, outage.probe_at)


def waiting(connection: Connection, source: str) -> int:
    return int(connection.run("SELECT count(*) FROM waits WHERE source = ?", source)[0][0])


def last_wake(connection: Connection, source: str) -> float:
    return float(connection.run("SELECT max(wake) FROM waits WHERE source = ?", source)[0][0] or 0)


def deferred(connection: Connection, agents: Sequence[str]) -> dict[str, int]:
    """How many runs of each of these agents are waiting out an outage."""
    sql = (
        "SELECT agent, count(*) FROM waits CROSS JOIN runs WHERE call = '' AND runs.id = waits.run"
        f" AND agent IN {placeholders(agents)} GROUP BY agent"
    )
    return (
        {row[0]: row[1] for row in connection.run(sql, *agents)} if agents and connection.has("waits") else {}
    )


def faults(connection: Connection, agents: Sequence[str]) -> set[str]:
    """Of the outages that runs of these agents are waiting out together."""
    return {each.fault for each in every(connection) if next_to_wake(connection, each.source, agents)}


def next_to_wake(connection: Connection, source: str, agents: Sequence[str]) -> list[tuple[str, float]]:
    """At most one run, with its time."""
    sql = (
        "SELECT run, wake FROM waits CROSS JOIN runs WHERE source = ? AND runs.id = waits.run"
        f" AND agent IN {placeholders(agents)} ORDER BY wake LIMIT 1"
    )
    return connection.run(sql, source, *agents) if agents else []


def waking_after(connection: Connection, source: str, time: float) -> list[str]:
    sql = "SELECT run FROM waits WHERE source = ? AND wake > ?"
    return [run for (run,) in connection.run(sql, source, time)]


def wake(connection: Connection, times: Mapping[str, float]) -> None:
    """Bring these runs' next tries forward."""
    connection.run_many(
        "UPDATE waits SET wake = ? WHERE run = ? AND call = '' AND wake > ?",
        [(time, run, time) for run, time in sorted(times.items())],
    )
