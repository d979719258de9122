"""What must be sent about a run: its answer, or a notice.

A row is "pending", then "sent" or "failed", or "dismissed" by a person. The last two can be retried.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from treadle.stores import codec
from treadle.stores.database import Connection, bounded, lock_run, placeholders

DeliveryState = Literal["pending", "sent", "failed", "dismissed"]
ANSWER = "run.done"  # the type that carries an answer; any other is a notice
_FEW = 5  # while fewer of a target's messages have failed, the fault may be theirs, and others do not wait
EARLY_AFTER = 20.0  # seconds of failures after which a message is tried before it is due, as a probe
_PENDING = "FROM outbox WHERE state = 'pending' AND agent = ?"


class Delivery(Struct, frozen=True):
    """One message for one target. Its id is the same at every attempt."""

    id: str
    run: str
    agent: str
    type: str
    target: str  # a digest, because an address may hold a key
    place: int  # of the target in the agent's list
    label: str  # the target, fit to show
    created: float
    due: float  # of the next attempt, or else of the last
    state: DeliveryState = "pending"
    attempts: int = 0
    error: str | None = None


class Failing(NamedTuple):
    """A target whose last attempt failed."""

    since: float
    tried: float
    probe_at: float
    held_until: float  # as its Retry-After asked


_SELECT = f"SELECT {', '.join(Delivery.__struct_fields__)} FROM outbox"


def add(connection: Connection, delivery: Delivery, body: bytes) -> None:
    lock_run(connection, delivery.run)  # or a prune could delete the message or its blob
    row = (*astuple(delivery), codec.save_blobs(connection, delivery.run, codec.pack(body)))
    connection.run(f"INSERT INTO outbox VALUES {placeholders(row)} ON CONFLICT DO NOTHING", *row)


def get(connection: Connection, id: str) -> tuple[Delivery, bytes] | None:
    rows = connection.run("SELECT * FROM outbox WHERE id = ?", codec.encodable(id))
    return (Delivery(*rows[0][:-1]), codec.unpack(connection, rows[0][-1])) if rows else None


def update(connection: Connection, old: Delivery, new: Delivery) -> bool:
    """False if someone else has changed the row since `old` was read."""
    lock_run(connection, old.run)
    changed = connection.run(
        "UPDATE outbox SET target = ?, label = ?, due = ?, state = ?, attempts = ?, error = ?"
        " WHERE id = ? AND state = ? AND attempts = ? RETURNING 1",
        *(new.target, new.label, new.due, new.state, new.attempts, new.error),
        *(old.id, old.state, old.attempts),
    )
    return bool(changed)


def dismiss(connection: Connection, *, id: str | None = None, run: str | None = None) -> int:
    """Give up one message, or all of a run's, unless already sent. Returns how many that was."""
    sql = (
        "UPDATE outbox SET state = 'dismissed'"
        " WHERE (id = ? OR run = ?) AND state || '' IN ('pending', 'failed') RETURNING 1"
    )
    return len(connection.run(sql, id, run))


def due(connection: Connection, agent: str, now: float, limit: int) -> list[tuple[str, float]]:
    """What to try now: up to `limit` for each target, so that one's backlog never hides another's."""
    found: list[tuple[str, float]] = []
    following, target = f"SELECT target {_PENDING} AND target > ? ORDER BY target LIMIT 1", ""
    while rows := connection.run(following, agent, target):
        target = rows[0][0]
        found += due_to(connection, agent, target, now, limit)
    return found


def due_to(
    connection: Connection, agent: str, target: str, now: float, limit: int
) -> list[tuple[str, float]]:
    """A target that is down gets one message at a time, to find out whether it is back."""
    pending = f"{_PENDING} AND target = ?"
    first = connection.run(f"SELECT id, due {pending} ORDER BY due, id LIMIT ?", agent, target, limit)
    ready = [(id, at) for id, at in first if at <= now]
    if (state := failing(connection, agent, target)) is None:
        return ready
    if now < state.held_until:
        return []
    failed = f"SELECT 1 {pending} AND error IS NOT NULL ORDER BY due DESC LIMIT {_FEW}"
    if ready and len(connection.run(failed, agent, target)) < _FEW:
        return ready
    if now >= state.probe_at and (ready or now - state.since >= EARLY_AFTER):
        return [(id, state.probe_at) for id, _ in first[:1]]
    return []


def failing(connection: Connection, agent: str, target: str) -> Failing | None:
    sql = f"SELECT {', '.join(Failing._fields)} FROM failing_targets WHERE agent = ? AND target = ?"
    return next(map(Failing._make, connection.run(sql, agent, target)), None)


def set_failing(connection: Connection, agent: str, target: str, state: Failing) -> None:
    changes = ", ".join(f"{name} = excluded.{name}" for name in Failing._fields)
    connection.run(
        "INSERT INTO failing_targets VALUES (?, ?, ?, ?, ?, ?)"
        f" ON CONFLICT (agent, target) DO UPDATE SET {changes}",
        *(agent, target, *state),
    )


def set_working(connection: Connection, agent: str, target: str, latest: float) -> None:
    """Everything that is owed to the target becomes due, by `latest`."""
    connection.run("DELETE FROM failing_targets WHERE agent = ? AND target = ?", agent, target)
    sql = "UPDATE outbox SET due = ? WHERE state = 'pending' AND agent = ? AND target = ? AND due > ?"
    connection.run(sql, latest, agent, target, latest)


def parts_sent(connection: Connection, delivery: Delivery) -> int:
    sql = "SELECT parts FROM sent_parts WHERE delivery = ? AND target = ?"
    return next((int(parts) for (parts,) in connection.run(sql, delivery.id, delivery.target)), 0)


def set_parts_sent(connection: Connection, delivery: Delivery, parts: int) -> None:
    connection.run(
        "INSERT INTO sent_parts VALUES (?, ?, ?)"
        " ON CONFLICT (delivery, target) DO UPDATE SET parts = excluded.parts",
        *(delivery.id, delivery.target, parts),
    )


def find(
    connection: Connection,
    agents: Sequence[str] | None,
    state: str | None,
    run: str | None,
    limit: int,
    offset: int,
) -> list[Delivery]:
    """Newest first."""
    filters = {"agent": agents, "state": state and [state], "run": run and [run]}
    tests = {column: values for column, values in filters.items() if values}
    where = " AND ".join(
        ["TRUE", *(f"{column} IN {placeholders(values)}" for column, values in tests.items())]
    )
    rows = connection.run(
        f"{_SELECT} WHERE {where} ORDER BY created DESC, id LIMIT ? OFFSET ?",
        *(codec.encodable(value) for values in tests.values() for value in values),
        *(bounded(limit), bounded(offset)),
    )
    return [Delivery(*row) for row in rows]


def count(connection: Connection, agent: str, state: DeliveryState) -> int:
    return int(
        connection.run("SELECT count(*) FROM outbox WHERE state = ? AND agent = ?", state, agent)[0][0]
    )


def recent(connection: Connection, agent: str, type: str, since: float) -> int:
    """For how many runs such a message was added."""
    sql = "SELECT count(DISTINCT run) FROM outbox WHERE created > ? AND agent || '' = ? AND type = ?"
    return int(connection.run(sql, since, agent, type)[0][0])
