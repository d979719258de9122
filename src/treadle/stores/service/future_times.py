"""Bringing back the times that were stored while the clock was ahead. Those after `latest` cannot be true."""

from treadle.stores.database import Connection
from treadle.stores.outbox import EARLY_AFTER
from treadle.stores.spend import DAY


def admissions(connection: Connection, agent: str, now: float, latest: float) -> None:
    """They count against the agent's rate from now, and so for one period."""
    connection.run("UPDATE arrivals SET at = ? WHERE agent = ? AND at > ?", now, agent, latest)


def deliveries(connection: Connection, agent: str, now: float, latest: float, latest_due: float) -> None:
    connection.run(
        "UPDATE outbox SET created = ?, due = ? WHERE created > ? AND agent || '' = ?",
        now,
        now,
        latest,
        agent,
    )
    connection.run(
        "UPDATE outbox SET due = ? WHERE state = 'pending' AND agent = ? AND due > ?", now, agent, latest_due
    )
    connection.run(
        "UPDATE failing_targets SET since = ?, tried = 0, probe_at = 0, held_until = 0"
        " WHERE agent = ? AND tried > ?",
        *(now - EARLY_AFTER, agent, latest),
    )


def outages(connection: Connection, now: float, latest_probe: float, latest_wake: float) -> None:
    """The source may be probed, and its runs try again."""
    connection.run("DELETE FROM outages WHERE ended > ?", latest_probe)
    connection.run("UPDATE outages SET since = ?, probe_at = ? WHERE probe_at > ?", now, now, latest_probe)
    connection.run("UPDATE waits SET wake = ? WHERE call = '' AND wake > ?", now, latest_wake)


def runs(connection: Connection, agent: str, now: float) -> None:
    """Unfinished ones began by now, so an event that comes now is not from before they did."""
    later = "root IS NULL AND agent = ? AND created > ? AND outcome || '' IN ('running', 'waiting')"
    connection.run(f"UPDATE runs SET created = ? WHERE {later}", now, agent, now)


def take_spend(connection: Connection, agent: str, latest: float) -> list[tuple[int, float]]:
    """Remove the sums of days that have not begun, and return each day with its sum."""
    sql = "DELETE FROM spend WHERE agent = ? AND day > ? RETURNING day, cost"
    return connection.run(sql, agent, int(latest // DAY))


def waits(connection: Connection, latest: float) -> list[tuple[str, str, str | None, float]]:
    """The shortest that began after `latest`: the run, the call, its event if any, and its length."""
    sql = "SELECT run, call, event, wake - began FROM waits WHERE began > ? ORDER BY wake - began LIMIT 1000"
    return connection.run(sql, latest)
