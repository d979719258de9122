"""Named events, kept for the runs that wait for them now or will do so later.

A new event and a new wait are both marked `unmatched`. Each is committed before it is compared with the other
kind, so however they interleave, at least one of the two comparisons sees the pair.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.core.events import Event, EventReceived, Woken
from treadle.core.outcomes import Awaited, Waiting
from treadle.stores import codec, journal, listing
from treadle.stores.database import Connection, lock_run, placeholders
from treadle.stores.service import future_times

BATCH = 100


class NamedEvent(NamedTuple):
    id: str
    agent: str  # each has its own copy, since a caller may reach only some agents
    name: str
    at: float
    body: bytes  # JSON
    firing: str  # the same in each agent's copy


class Waiter(NamedTuple):
    run: str
    agent: str  # of its root
    began: float  # when its root did
    awaited: Awaited


def add(connection: Connection, event: NamedEvent) -> None:
    sql = "INSERT INTO named_events VALUES (?, ?, ?, ?, ?, ?, 1) ON CONFLICT DO NOTHING RETURNING 1"
    if connection.run(sql, *event):
        future_times.runs(connection, event.agent, event.at)


def add_use(connection: Connection, run: str, firing: str) -> bool:
    """False if the run has been deleted."""
    if exists := lock_run(connection, run):
        connection.run("INSERT INTO event_uses VALUES (?, ?) ON CONFLICT DO NOTHING", run, firing)
    return exists


def remove_unshared(connection: Connection, runs: Sequence[str]) -> None:
    """The events that these runs have used, and no other run has."""
    used = connection.run(f"DELETE FROM event_uses WHERE run IN {placeholders(runs)} RETURNING firing", *runs)
    unused = "NOT EXISTS (SELECT 1 FROM event_uses WHERE firing = named_events.firing)"
    connection.run_many(f"DELETE FROM named_events WHERE firing = ? AND {unused}", set(used))


def is_awaited(connection: Connection, agent: str, name: str) -> bool:
    sql = "SELECT 1 FROM waits CROSS JOIN runs WHERE event = ? AND runs.id = waits.root AND agent = ? LIMIT 1"
    return bool(connection.run(sql, name, agent))


def unmatched_events(connection: Connection, agents: Sequence[str]) -> list[NamedEvent]:
    where = f"unmatched = 1 AND agent IN {placeholders(agents)} ORDER BY at, id LIMIT {BATCH}"
    return list(_events(connection, where, *agents))


def unmatched_waiters(connection: Connection, agents: Sequence[str]) -> list[Waiter]:
    return list(
        _waiters(connection, f"unmatched = 1 AND agent IN {placeholders(agents)} LIMIT {BATCH}", *agents)
    )


def events_for(connection: Connection, waiter: Waiter) -> Iterator[NamedEvent]:
    """Oldest first, a page at a time."""
    where = f"agent = ? AND name = ? AND (at, id) > (?, ?) ORDER BY at, id LIMIT {BATCH}"
    after = waiter.began, ""
    while page := list(_events(connection, where, waiter.agent, waiter.awaited.event, *after)):
        yield from page
        after = page[-1].at, page[-1].id


def waiters_for(connection: Connection, agent: str, name: str) -> list[Waiter]:
    return list(_waiters(connection, "event = ? AND agent = ? AND unmatched IS NULL", name, agent))


def deliver(connection: Connection, run: str, received: EventReceived) -> None:
    """Once. A tree that has ended is not woken, and has the event if it is resumed."""
    still_open = "run = ? AND call = ? AND (event IS NOT NULL OR began IS NOT NULL)"
    if not connection.run(f"SELECT 1 FROM waits WHERE {still_open}", run, received.call):
        return  # the run may have been deleted, too
    summary = listing.summary(connection, run)
    for each in sorted([run, *summary.ancestors]):  # in the order that a driver and `post` lock them
        lock_run(connection, each)
    sql = f"UPDATE waits SET event = NULL, unmatched = NULL, began = NULL WHERE {still_open} RETURNING 1"
    if connection.run(sql, run, received.call):
        outcome = listing.summary(connection, summary.root).outcome
        woken = summary.ancestors if outcome is None or isinstance(outcome, Waiting) else ()
        mail: dict[str, Event] = {run: received, **dict.fromkeys(woken, Woken())}
        journal.post(connection, mail)
        for (firing,) in connection.run("SELECT firing FROM named_events WHERE id = ?", received.id):
            add_use(connection, run, firing)


def compared(connection: Connection, events: Sequence[NamedEvent], waiters: Sequence[Waiter]) -> None:
    connection.run_many(
        "UPDATE named_events SET unmatched = NULL WHERE id = ?", [(each.id,) for each in events]
    )
    calls = [(each.run, each.awaited.call) for each in waiters]
    connection.run_many("UPDATE waits SET unmatched = NULL WHERE run = ? AND call = ?", calls)


def agents_with(connection: Connection, before: float) -> list[str]:
    """Those that have events from before this time."""
    return [
        agent for (agent,) in connection.run("SELECT DISTINCT agent FROM named_events WHERE at < ?", before)
    ]


def prune(connection: Connection, agent: str, before: float) -> None:
    """Those from before this time, and from before each of the agent's unfinished runs began."""
    for outcome in (journal.RUNNING, Waiting.name):
        sql = "SELECT min(created) FROM runs WHERE root IS NULL AND outcome = ? AND agent = ?"
        before = min(before, connection.run(sql, outcome, agent)[0][0] or before)
    connection.run("DELETE FROM named_events WHERE agent = ? AND at < ?", agent, before)


def _events(connection: Connection, where: str, *values: object) -> Iterator[NamedEvent]:
    sql = f"SELECT {', '.join(NamedEvent._fields)} FROM named_events WHERE {where}"
    for row in connection.run(sql, *values):
        yield NamedEvent(*row)


def _waiters(connection: Connection, where: str, *values: object) -> Iterator[Waiter]:
    sql = (
        f"SELECT run, agent, created, body FROM waits CROSS JOIN runs WHERE runs.id = waits.root AND {where}"
    )
    for run, agent, began, body in connection.run(sql, *values):
        yield Waiter(run, agent, began, codec.load(connection, body, Awaited))
