"""Writing and reading one run's journal and mail. Each function runs inside a transaction."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from msgspec import Struct

from treadle.core.apply import begin
from treadle.core.errors import NotFound, RunBusy, RunLost, StoreError
from treadle.core.events import FORMAT, CancelRequested, Decided, Event, Started
from treadle.core.ports.store import Lease, Mail
from treadle.core.summary import Summary
from treadle.stores import (
    codec,
    folders,
    labels,
    pending_outcomes,
    queued_messages,
    requests,
    search_index,
    spend,
)
from treadle.stores.codec import Packed
from treadle.stores.database import Connection, Leases, count_post, lock_run

RUNNING = "running"  # the outcome column of a run that has none


class JournalEntry(Struct, frozen=True):
    """What one append records, encoded before the transaction so that the lock is held briefly."""

    events: Sequence[Event]
    summary: Summary
    packed_events: Packed
    packed_summary: Packed


def encode_entry(events: Sequence[Event], summary: Summary) -> JournalEntry:
    return pack_entry(events, summary, codec.encode(events), codec.encode(summary))


def pack_entry(events: Sequence[Event], summary: Summary, journalled: bytes, summed: bytes) -> JournalEntry:
    return JournalEntry(events, summary, codec.pack(journalled), pack_summary(summary, summed))


def pack_summary(summary: Summary, data: bytes) -> Packed:
    """That of a run at work stays whole: the next append replaces it, and its blobs would be left behind."""
    return Packed(data, {}) if summary.outcome is None else codec.pack(data)


def outcome_name(summary: Summary) -> str:
    return summary.outcome.name if summary.outcome else RUNNING


def unknown(run: str) -> NotFound:
    return NotFound(f"There is no run {run!r}. `treadle runs` lists them.")


def lost(run: str) -> RunLost:
    return RunLost(f"This driver no longer holds run {run}: another took it over, or its store was replaced.")


def create(connection: Connection, entry: JournalEntry, token: str | None) -> bool:
    summary = entry.summary
    created = connection.run(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0, '', ?) ON CONFLICT DO NOTHING RETURNING 1",
        summary.run,
        summary.root if summary.ancestors else None,
        summary.agent,
        summary.created,
        summary.updated,
        outcome_name(summary),
        len(entry.events),
        token,
        entry.packed_summary.body,
    )
    if created:
        _record(connection, summary.run, len(entry.events), entry, "")
        search_index.enqueue(connection, summary.run)
        labels.add(connection, summary)
    return bool(created)


def claim(connection: Connection, leases: Leases, lease: Lease) -> list[Mail]:
    # An update, so that the row is locked while its holder is checked.
    rows = connection.run("UPDATE runs SET seq = seq WHERE id = ? RETURNING token, seq", lease.run)
    if not rows:
        raise unknown(lease.run)
    if (holder := rows[0][0]) and leases.alive(connection, holder):
        _, pid, host, *_ = holder.split(" ")
        raise RunBusy(
            f"Run {lease.run} is being driven by process {pid} on {host}. "
            "Wait for it, or use `treadle send` or `treadle cancel`."
        )
    connection.run("UPDATE runs SET token = ? WHERE id = ?", lease.token, lease.run)
    leases.hold(connection, lease.token)
    search_index.enqueue(connection, lease.run, after=rows[0][1])
    return mail(connection, lease.run)


def append(
    connection: Connection, lease: Lease, seq: int, entry: JournalEntry, taken: Sequence[int], release: bool
) -> list[Mail]:
    run, length = lease.run, seq + len(entry.events)
    # Setting no indexed column keeps the usual append to two statements and three pages.
    rows = connection.run(
        "UPDATE runs SET seq = ?, updated = ?, summary = ? WHERE id = ? AND token = ? AND seq = ?"
        " RETURNING outcome, asking, posted",
        length,
        entry.summary.updated,
        entry.packed_summary.body,
        run,
        lease.token,
        seq,
    )
    if not rows:
        raise lost(run)
    outcome, asking, posted = rows[0]
    _record(connection, run, length, entry, asking)
    if outcome != outcome_name(entry.summary):
        connection.run("UPDATE runs SET outcome = ? WHERE id = ?", outcome_name(entry.summary), run)
    if taken:
        connection.run_many("DELETE FROM mail WHERE run = ? AND id = ?", [(run, id) for id in taken])
    left = mail(connection, run) if posted else []
    if release and not left:
        connection.run("UPDATE runs SET token = NULL WHERE id = ?", run)
    return left


def _record(connection: Connection, run: str, length: int, entry: JournalEntry, asking: str) -> None:
    codec.save_blobs(connection, run, entry.packed_summary)
    if entry.events:
        body = codec.save_blobs(connection, run, entry.packed_events)
        connection.run("INSERT INTO entries VALUES (?, ?, ?, ?)", run, length, FORMAT, body)
    requests.on_append(connection, entry.summary, entry.events, asking)
    pending_outcomes.on_append(connection, entry.summary, entry.events, length)
    spend.on_append(connection, entry.summary)
    folders.on_append(connection, entry.summary)


def post(connection: Connection, mail: Mapping[str, Event]) -> dict[str, int]:
    """Returns the id of each run's new mail."""
    ids = {}
    for run in sorted(mail):  # one order for all writers, so that none deadlocks
        # With the row locked, a driver that is releasing it either sees the mail or is already gone.
        if not lock_run(connection, run):
            raise unknown(run)
        codec.check_run(connection, run)
        if isinstance(event := mail[run], Decided):
            requests.decide(connection, run, event)
        elif isinstance(event, CancelRequested):  # it also stops the messages that were sent before it
            queued_messages.release(connection, run)
        ids[run], _ = count_post(connection, run)
        # Whole, since a blob would outlast the mail, with text that middleware has yet to mask.
        body = codec.encode([event])
        connection.run("INSERT INTO mail VALUES (?, ?, ?, ?)", run, ids[run], FORMAT, body)
    return ids


def mail(connection: Connection, run: str) -> list[Mail]:
    rows = connection.run("SELECT id, format, body FROM mail WHERE run = ? ORDER BY id", run)
    return [Mail(id, codec.load_events(connection, format, [body])[0]) for id, format, body in rows]


def start(connection: Connection, run: str) -> Started:
    sql = "SELECT format, body FROM entries WHERE run = ? ORDER BY seq LIMIT 1"
    for format, body in connection.run(sql, run):
        return begin(codec.load_events(connection, format, [body])[0]).start
    raise unknown(run)


def events(connection: Connection, run: str, after: int = 0) -> list[Event]:
    lengths = connection.run("SELECT seq FROM runs WHERE id = ?", run)
    if not lengths:
        raise unknown(run)
    after = min(max(after, 0), lengths[0][0])
    wanted = lengths[0][0] - after
    rows = connection.run(
        "SELECT format, body FROM entries WHERE run = ? AND seq > ? ORDER BY seq", run, after
    )
    found: list[Event] = []
    for format, entries in groupby(rows, itemgetter(0)):
        found += codec.load_events(connection, format, [body for _, body in entries])
    if len(found) < wanted:
        raise StoreError(
            f"The journal of run {run} is corrupt: events are missing. Restore the store from a backup."
        )
    return found[len(found) - wanted :]


def driven(connection: Connection, leases: Leases, run: str) -> bool:
    rows = connection.run("SELECT token FROM runs WHERE id = ? AND token IS NOT NULL", run)
    return bool(rows) and leases.alive(connection, rows[0][0])


def status(connection: Connection, run: str) -> tuple[int, bool]:
    """The length of a run's journal, and whether the run is at rest: it has an outcome, and no mail."""
    sql = "SELECT seq, outcome, EXISTS (SELECT 1 FROM mail WHERE run = runs.id) FROM runs WHERE id = ?"
    for length, outcome, has_mail in connection.run(sql, run):
        return length, outcome != RUNNING and not has_mail
    raise unknown(run)
