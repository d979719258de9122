"""Pruning old runs, and rebuilding what is derived from journals."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from treadle.core.events import Decided, Event
from treadle.core.summary import Summary
from treadle.stores import (
    codec,
    folders,
    journal,
    labels,
    pending_outcomes,
    queued_messages,
    requests,
    schema,
    search_index,
)
from treadle.stores.database import Connection, Database, Leases, Row, batches, placeholders

BATCH = 50  # runs in one transaction, so that live runs can write between them
_UNFINISHED = (journal.RUNNING, "waiting")

Reason = Literal["undelivered", "waiting", "unfinished", "recent"]


async def prune(database: Database, before: float, dry_run: bool) -> list[str]:
    pruned: list[str] = []
    ended = [root for root, outcome in await _old(database, before) if outcome not in _UNFINISHED]
    for roots in batches(ended, BATCH):
        work = partial(_prune, leases=database.leases, roots=roots, before=before, dry_run=dry_run)
        pruned += await (database.read(work) if dry_run else database.write(work))
    if pruned and not dry_run:
        sql = "DELETE FROM arrivals WHERE run = '' AND at < ?"  # of runs that were deleted on request
        await database.write(lambda connection: connection.run(sql, before))
        await database.shrink()
    return pruned


async def kept(database: Database, before: float) -> dict[str, Reason]:
    """The roots that are old enough to prune and must stay, each with the reason."""
    roots = [root for root, _ in await _old(database, before)]
    return await database.read(lambda connection: _kept(connection, database.leases, roots, before))


async def _old(database: Database, before: float) -> list[Row]:
    sql = "SELECT id, outcome FROM runs WHERE root IS NULL AND updated < ? ORDER BY created"
    return await database.read(lambda connection: connection.run(sql, before))


def _prune(
    connection: Connection, leases: Leases, roots: Sequence[str], before: float, dry_run: bool
) -> list[str]:
    if not dry_run:
        connection.lock("runs")  # so no run is claimed, gets mail or takes up a blob meanwhile
    staying = _kept(connection, leases, roots, before)
    trees = {root: each for root in roots if root not in staying and (each := tree(connection, root))}
    if not dry_run:
        for runs in batches([run for each in trees.values() for run in each]):
            delete(connection, runs)
    return list(trees)


def tree(connection: Connection, root: str) -> list[str]:
    return [run for (run,) in connection.run("SELECT id FROM runs WHERE id = ? OR root = ?", root, root)]


def _kept(connection: Connection, leases: Leases, roots: Sequence[str], before: float) -> dict[str, Reason]:
    return {root: why for root in roots if (why := _why_kept(connection, leases, root, before))}


def _why_kept(connection: Connection, leases: Leases, root: str, before: float) -> Reason | None:
    rows = connection.run(
        "SELECT updated, outcome, token, EXISTS (SELECT 1 FROM mail WHERE run = runs.id)"
        " FROM runs WHERE id = ? OR root = ?",
        root,
        root,
    )
    for updated, outcome, token, has_mail in rows:
        if outcome == "waiting":
            return "waiting"
        if outcome == journal.RUNNING or has_mail or (token and leases.alive(connection, token)):
            return "unfinished"
        if updated >= before:
            return "recent"
    if queued_messages.any_waiting(connection, root):
        return "unfinished"
    return "undelivered" if pending_outcomes.undelivered(connection, root) else None


def delete(connection: Connection, runs: Sequence[str]) -> None:
    """Whole trees, given all their runs. What they spent stays counted."""
    search_index.forget(connection, runs)
    folders.on_delete(connection, runs)
    used = connection.run(f"DELETE FROM blob_uses WHERE run IN {placeholders(runs)} RETURNING hash", *runs)
    connection.run_many(
        "DELETE FROM blobs WHERE hash = ? AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE hash = blobs.hash)",
        set(used),
    )
    deliveries = f"SELECT id FROM outbox WHERE run IN {placeholders(runs)}"
    connection.run(f"DELETE FROM sent_parts WHERE delivery IN ({deliveries})", *runs)
    for table in (*schema.RUN_TABLES, labels.TABLE):
        connection.run(f"DELETE FROM {table} WHERE run IN {placeholders(runs)}", *runs)
    connection.run(f"DELETE FROM runs WHERE id IN {placeholders(runs)}", *runs)


async def rebuild(database: Database, summarise: Callable[[Sequence[Event]], Summary]) -> int:
    sql = "SELECT run, max(seq) FROM entries GROUP BY run ORDER BY run"
    runs = [run for run, _ in await database.read(lambda connection: connection.run(sql))]
    for some in batches(runs, BATCH):
        await database.write(partial(_rebuild, runs=some, summarise=summarise))
    return len(runs)


def _rebuild(
    connection: Connection, runs: Sequence[str], summarise: Callable[[Sequence[Event]], Summary]
) -> None:
    connection.lock("runs")
    for run in runs:
        [(length,)] = connection.run("SELECT max(seq) FROM entries WHERE run = ?", run)
        if length is None:  # pruned meanwhile
            continue
        numbers = "SELECT id FROM mail WHERE run = ? UNION SELECT place FROM queued_messages WHERE run = ?"
        [(posted,)] = connection.run(f"SELECT coalesce(max(id), 0) FROM ({numbers}) AS taken", run, run)
        connection.run(
            "INSERT INTO runs VALUES (?, NULL, '', 0, 0, '', ?, NULL, ?, '', ?) ON CONFLICT DO NOTHING",
            *(run, length, posted, b""),
        )
        events = journal.events(connection, run)
        _save_derived(connection, summarise(events), events)


def _save_derived(connection: Connection, summary: Summary, events: Sequence[Event]) -> None:
    run = summary.run
    connection.run(
        "UPDATE runs SET root = ?, agent = ?, created = ?, updated = ?, outcome = ?, summary = ?"
        " WHERE id = ?",
        summary.root if summary.ancestors else None,
        summary.agent,
        summary.created,
        summary.updated,
        journal.outcome_name(summary),
        codec.save_blobs(connection, run, journal.pack_summary(summary, codec.encode(summary))),
        run,
    )
    connection.run("DELETE FROM requests WHERE run = ?", run)
    requests.on_append(connection, summary, events, "unknown")
    folders.on_append(connection, summary)
    labels.add(connection, summary)
    for mail in journal.mail(connection, run):
        if isinstance(mail.event, Decided):
            requests.close(connection, mail.event)
