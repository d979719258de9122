"""The messages of a conversation wait here, so that each gets an answer of its own.

One becomes mail once its run has stopped. Its row then keeps the length that the journal had, so that
whoever sent it can find its answer.
"""

from typing import NamedTuple

from treadle.core.events import FORMAT, Event
from treadle.stores import codec
from treadle.stores.database import Connection, count_post

_WAITING = "FROM queued_messages WHERE run = ? AND after IS NULL"
WAITING_WITH_RUNS = "FROM queued_messages CROSS JOIN runs WHERE after IS NULL AND runs.id = run"


class Part(NamedTuple):
    """The events of a journal that came of one message."""

    after: int
    until: int | None  # where the next message's part begins, if it has


def add(connection: Connection, run: str, id: str, message: Event) -> None:
    """The caller has locked the run."""
    codec.check_run(connection, run)
    place, _ = count_post(connection, run)
    body = codec.save(connection, run, [message])
    connection.run("INSERT INTO queued_messages VALUES (?, ?, ?, ?, ?, NULL)", run, place, id, FORMAT, body)


def release(connection: Connection, run: str, most: int = 2**62) -> None:
    """Turn the oldest into mail. The caller has locked the run."""
    for place, format, body in connection.run(
        f"SELECT place, format, body {_WAITING} ORDER BY place LIMIT ?", run, most
    ):
        id, length = count_post(connection, run)
        connection.run("INSERT INTO mail VALUES (?, ?, ?, ?)", run, id, format, body)
        sql = "UPDATE queued_messages SET body = NULL, after = ? WHERE run = ? AND place = ?"
        connection.run(sql, length, run, place)


def any_waiting(connection: Connection, run: str) -> bool:
    return connection.has("queued_messages") and bool(connection.run(f"SELECT 1 {_WAITING} LIMIT 1", run))


def count_waiting(connection: Connection, agent: str) -> int:
    return int(connection.run(f"SELECT count(*) {WAITING_WITH_RUNS} AND agent || '' = ?", agent)[0][0])


def part_of(connection: Connection, run: str, id: str) -> Part | None:
    """None while the message waits. One that began its run has no row."""
    rows = connection.run("SELECT place, after FROM queued_messages WHERE run = ? AND id = ?", run, id)
    place, after = rows[0] if rows else (0, 0)
    sql = "SELECT after FROM queued_messages WHERE run = ? AND place > ? ORDER BY place LIMIT 1"
    following = connection.run(sql, run, place)
    return None if after is None else Part(after, following[0][0] if following else None)
