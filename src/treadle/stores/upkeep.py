"""Pruning old runs, and rebuilding what is derived from journals."""

from collections.abc import Callable, Sequence
from functools import partial

from treadle.core.events import Decided, Event
from treadle.core.summary import Summary
from treadle.stores import codec, journal, requests
from treadle.stores.database import Connection, Database, Leases, batches, marks
from treadle.stores.service import endings

_BATCH = 50  # runs in one transaction, so that live runs can write between them
_UNFINISHED = (journal.RUNNING, "waiting")


async def prune(database: Database, before: float, dry_run: bool) -> list[str]:
    sql = "SELECT id FROM runs WHERE root IS NULL AND updated < ? AND outcome NOT IN (?, ?) ORDER BY created"
    rows = await database.read(lambda connection: connection.run(sql, before, *_UNFINISHED))
    pruned: list[str] = []
    for roots in batches([root for (root,) in rows], _BATCH):
        work = partial(_prune, leases=database.leases, roots=roots, before=before, dry_run=dry_run)
        pruned += await (database.read(work) if dry_run else database.write(work))
    if pruned and not dry_run:
        await database.shrink()
    return pruned


def _prune(
    connection: Connection, leases: Leases, roots: Sequence[str], before: float, dry_run: bool
) -> list[str]:
    if not dry_run:
        connection.lock("runs")  # so no run is claimed, gets mail or takes up a blob meanwhile
    trees = {root: tree for root in roots if (tree := _finished_tree(connection, leases, root, before))}
    if not dry_run:
        for runs in batches([run for tree in trees.values() for run in tree]):
            _delete(connection, runs)
    return list(trees)


def _finished_tree(connection: Connection, leases: Leases, root: str, before: float) -> list[str]:
    """Every run of the tree, or none if any is recent, unfinished, driven, has mail or is undelivered."""
    if endings.owed(connection, root):
        return []
    rows = connection.run(
        "SELECT id, updated, outcome, token, EXISTS (SELECT 1 FROM mail WHERE run = runs.id)"
        " FROM runs WHERE id = ? OR root = ?",
        root,
        root,
    )
    for _, updated, outcome, token, has_mail in rows:
        if (
            updated >= before
            or outcome in _UNFINISHED
            or has_mail
            or (token and leases.alive(connection, token))
        ):
            return []
    return [row[0] for row in rows]


def _delete(connection: Connection, runs: Sequence[str]) -> None:
    used = connection.run(f"DELETE FROM blob_uses WHERE run IN {marks(runs)} RETURNING hash", *runs)
    connection.run_many(
        "DELETE FROM blobs WHERE hash = ? AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE hash = blobs.hash)",
        set(used),
    )
    for table in ("entries", "requests", "arrivals", "tended", "outbox"):
        connection.run(f"DELETE FROM {table} WHERE run IN {marks(runs)}", *runs)
    connection.run(f"DELETE FROM runs WHERE id IN {marks(runs)}", *runs)


async def rebuild(database: Database, summarise: Callable[[Sequence[Event]], Summary]) -> int:
    sql = "SELECT run, max(seq) FROM entries GROUP BY run ORDER BY run"
    runs = [run for run, _ in await database.read(lambda connection: connection.run(sql))]
    for some in batches(runs, _BATCH):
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
        [(posted,)] = connection.run("SELECT coalesce(max(id), 0) FROM mail WHERE run = ?", run)
        connection.run(
            "INSERT INTO runs VALUES (?, NULL, '', 0, 0, '', ?, NULL, ?, '', ?) ON CONFLICT DO NOTHING",
            *(run, length, posted, b""),
        )
        events = journal.events(connection, run)
        _project(connection, summarise(events), events)


def _project(connection: Connection, summary: Summary, events: Sequence[Event]) -> None:
    run = summary.run
    connection.run(
        "UPDATE runs SET root = ?, agent = ?, created = ?, updated = ?, outcome = ?, summary = ?"
        " WHERE id = ?",
        summary.root if summary.ancestors else None,
        summary.agent,
        summary.created,
        summary.updated,
        journal.outcome_name(summary),
        codec.keep(connection, run, codec.pack(codec.encode(summary))),
        run,
    )
    connection.run("DELETE FROM requests WHERE run = ?", run)
    requests.follow(connection, summary, events, "unknown")
    for mail in journal.mail(connection, run):
        if isinstance(mail.event, Decided):
            requests.close(connection, mail.event)
