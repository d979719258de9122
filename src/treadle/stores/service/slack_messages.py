"""Where Slack has put our messages, so that one can be updated, or continued in its thread."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from treadle.stores.database import Connection, lock_run, placeholders
from treadle.stores.outbox import Delivery
from treadle.stores.requests import OPEN
from treadle.util import clock


class Posted(NamedTuple):
    delivery: str
    target: str
    run: str  # the root
    agent: str
    channel: str
    ts: str  # Slack's id for the message
    request: str | None
    updates: int  # queued so far


_FIELDS = ", ".join(Posted._fields)


def add(
    connection: Connection, delivery: Delivery, channel: str, ts: str, request: str | None, buttons: bool
) -> None:
    """Unless its run was deleted meanwhile."""
    row = (delivery.id, delivery.target, delivery.run, delivery.agent, channel, ts, request, int(buttons))
    if lock_run(connection, delivery.run):
        connection.run(
            "INSERT INTO slack_messages VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0) ON CONFLICT (delivery, target)"
            " DO UPDATE SET channel = excluded.channel, ts = excluded.ts, buttons = excluded.buttons",
            *row,
        )


def get(connection: Connection, delivery: str, target: str) -> Posted | None:
    sql = f"SELECT {_FIELDS} FROM slack_messages WHERE delivery = ? AND target = ?"
    return next(map(Posted._make, connection.run(sql, delivery, target)), None)


def delivery_at(connection: Connection, agent: str, channel: str, ts: str) -> str | None:
    sql = "SELECT delivery FROM slack_messages WHERE channel = ? AND ts = ? AND agent = ?"
    return next((str(id) for (id,) in connection.run(sql, channel, ts, agent)), None)


def requests_above(connection: Connection, run: str, target: str, ts: str) -> list[str]:
    """Of our messages before `ts`, the requests that came after any other, the latest first."""
    sql = "SELECT request FROM slack_messages WHERE run = ? AND target = ? AND ts < ? ORDER BY ts DESC"
    return [str(id) for (id,) in takewhile(all, connection.run(f"{sql} LIMIT 20", run, target, ts))]


def set_buttons(connection: Connection, posted: Posted) -> None:
    """The message shows its request as open."""
    sql = "UPDATE slack_messages SET buttons = 1 WHERE delivery = ? AND target = ?"
    connection.run(sql, posted.delivery, posted.target)


def outdated(connection: Connection, agents: Sequence[str]) -> list[Posted]:
    """Those that have buttons for a request that is no longer open."""
    sql = (
        f"SELECT {_FIELDS} FROM slack_messages WHERE buttons = 1 AND agent IN {placeholders(agents)}"
        f" AND NOT EXISTS (SELECT 1 FROM requests WHERE id = slack_messages.request AND {OPEN}) LIMIT 200"
    )
    return [*map(Posted._make, connection.run(sql, *agents, clock.now()))]


def count_update(connection: Connection, posted: Posted) -> bool:
    """True for exactly one of those who read this row. The update sets its buttons again, if it has any."""
    sql = (
        "UPDATE slack_messages SET buttons = 0, updates = updates + 1"
        " WHERE delivery = ? AND target = ? AND updates = ? RETURNING 1"
    )
    return bool(connection.run(sql, posted.delivery, posted.target, posted.updates))
