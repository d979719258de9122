"""Admitted messages (the table `arrivals`). Each is counted against its agent's bounds as it is recorded."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from treadle.core.events import Forked, Said, Vetoed
from treadle.core.messages import NO_USAGE
from treadle.stores import journal, listing, pending_outcomes, queued_messages, spend
from treadle.stores.database import Connection, Leases, lock_run, placeholders

# `|| ''` keeps the planner off the index by agent, which holds every parked run too.
_UNFINISHED = "runs.root IS NULL AND runs.outcome = 'running' AND runs.agent || '' = ?"


class Admission(NamedTuple):
    id: str  # the same when a sender tries again
    run: str
    agent: str
    at: float
    digest: str


def lock_agent(connection: Connection, agent: str) -> None:
    """Lock the agent's row in `gates`, so that nothing else is admitted until this transaction ends."""
    connection.run(
        "INSERT INTO gates VALUES (?) ON CONFLICT (agent) DO UPDATE SET agent = excluded.agent", agent
    )


def record(connection: Connection, admission: Admission) -> Admission | None:
    """Returns the earlier admission with this id, if there is one."""
    if connection.run(
        "INSERT INTO arrivals VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING 1", *admission
    ):
        return None
    return Admission(*connection.run("SELECT * FROM arrivals WHERE id = ?", admission.id)[0])


def exists(connection: Connection, id: str) -> bool:
    return bool(connection.run("SELECT 1 FROM arrivals WHERE id = ?", id))


def start_run(connection: Connection, entry: journal.JournalEntry) -> bool:
    """Record a run whose outcomes a service will act on. False if it exists."""
    if created := journal.create(connection, entry, None):
        inherits = any(isinstance(event, Forked) for event in entry.events)
        spend.track(connection, entry.summary if inherits else replace(entry.summary, usage=NO_USAGE))
        spend.on_append(connection, entry.summary)  # middleware may have asked a model about the message
        pending_outcomes.on_append(connection, entry.summary, entry.events, len(entry.events))  # a refusal
    return created


def add_message(connection: Connection, run: str, said: Said | Vetoed) -> None:
    """The answer is at the service's cost, even in a run that it did not start."""
    journal.post(connection, {run: said})
    spend.track(connection, listing.summary(connection, run))


def queue_message(connection: Connection, leases: Leases, admission: Admission, said: Said | Vetoed) -> None:
    """`add_message`, but the run hears it only once it has stopped for the messages before it."""
    if not lock_run(connection, admission.run):
        raise journal.unknown(admission.run)
    queued_messages.add(connection, admission.run, admission.id, said)
    spend.track(connection, listing.summary(connection, admission.run))
    release_next(connection, leases, admission.run)


def with_next_message(connection: Connection, leases: Leases, agents: Sequence[str]) -> list[str]:
    """The runs of these agents that are free for a message that is queued."""
    sql = (
        f"SELECT DISTINCT run {queued_messages.WAITING_WITH_RUNS}"
        f" AND outcome || '' <> 'running' AND agent || '' IN {placeholders(agents)}"
    )
    found = connection.run(sql, *agents) if agents else []
    return [run for (run,) in found if _is_free(connection, leases, run)]


def release_next(connection: Connection, leases: Leases, run: str) -> None:
    if lock_run(connection, run) and _is_free(connection, leases, run):
        queued_messages.release(connection, run, 1)


def _is_free(connection: Connection, leases: Leases, run: str) -> bool:
    return journal.status(connection, run)[1] and not journal.driven(connection, leases, run)


def anonymise(connection: Connection, runs: Sequence[str]) -> None:
    """They still count against the agent's rate, and tell nothing of the message or its key."""
    sql = f"UPDATE arrivals SET id = id || ?, run = '', digest = '' WHERE run IN {placeholders(runs)}"
    connection.run(sql, os.urandom(8).hex(), *runs)


def nth_latest(connection: Connection, agent: str, since: float, skip: int) -> float | None:
    """When the admission came that has `skip` later ones, if that was after `since`."""
    sql = "SELECT at FROM arrivals WHERE agent = ? AND at > ? ORDER BY at DESC LIMIT 1 OFFSET ?"
    rows = connection.run(sql, agent, since, skip)
    return rows[0][0] if rows else None


def unfinished(connection: Connection, agent: str) -> int:
    """Runs that are working, or waiting for a driver."""
    return int(connection.run(f"SELECT count(*) FROM runs WHERE {_UNFINISHED}", agent)[0][0])
