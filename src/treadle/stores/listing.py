"""Finding runs: by prefix, by filter, by tree, and by their need of a driver."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from treadle.core.errors import NotFound
from treadle.core.outcomes import Request
from treadle.core.ports.store import Among, Query
from treadle.core.summary import Summary
from treadle.stores import codec, journal, labels
from treadle.stores.database import Connection, Leases, bounded, placeholders
from treadle.util import clock

# A generated id is hexadecimal. Fewer digits than this would too often be some other run's by chance.
_PREFIX = re.compile("[0-9a-f]{4,15}")
_UNREADABLE = "(Upgrade Treadle to read this run.)"
_GENERATED_RUN = re.compile("[0-9a-f]{16}")


def summary(connection: Connection, prefix: str, among: Among | None = None) -> Summary:
    for (body,) in connection.run("SELECT summary FROM runs WHERE id = ?", codec.encodable(prefix)):
        return codec.load(connection, body, Summary)
    # Format 1 did not record `named`, so the shape of the id counts too.
    shaped = filter(_GENERATED_RUN.fullmatch, _starting_with(connection, "runs", prefix))
    matches = [
        run for run in shaped if not summary(connection, run).named and _is_among(connection, run, among)
    ]
    if not matches:
        raise journal.unknown(prefix)
    return summary(connection, _only(matches, "runs", prefix))


def request(connection: Connection, prefix: str, among: Among | None = None) -> Request:
    for (body,) in connection.run("SELECT body FROM requests WHERE id = ?", codec.encodable(prefix)):
        return codec.load(connection, body, Request)
    matches = [
        id
        for id in _starting_with(connection, "requests", prefix)
        if _is_among(connection, request(connection, id).run, among)
    ]
    if not matches:
        raise NotFound(f"There is no request {prefix!r}. `treadle inbox` lists the open ones.")
    return request(connection, _only(matches, "requests", prefix))


def _starting_with(connection: Connection, table: str, prefix: str) -> list[str]:
    if not _PREFIX.fullmatch(prefix):
        return []
    sql = f"SELECT id FROM {table} WHERE id > ? AND id < ? ORDER BY id"
    return [id for (id,) in connection.run(sql, prefix, prefix + "g")]


def _is_among(connection: Connection, run: str, among: Among | None) -> bool:
    return among is None or among(summary(connection, summary(connection, run).root))


def _only(ids: list[str], noun: str, prefix: str) -> str:
    if len(ids) > 1:
        raise NotFound(
            f"Several {noun} start with {prefix!r}, such as {ids[0]} and {ids[1]}. Give more of the id."
        )
    return ids[0]


def filters(query: Query) -> tuple[str, list[object]]:
    """The SQL test for the roots that pass a query's filters other than its labels, and its parameters."""
    tests = {
        "agent = ?": query.agent and codec.encodable(query.agent),
        "outcome = ?": query.outcome,
        "created >= ?": query.since,
        "created < ?": query.until,
    }
    where = [test for test, value in tests.items() if value is not None]
    return " AND ".join(["root IS NULL", *where]), [tests[test] for test in where]


def runs(connection: Connection, query: Query) -> list[Summary]:
    where, values = filters(query)
    sql = f"SELECT id, summary FROM runs WHERE {where} ORDER BY created DESC, id DESC"
    limit, offset = bounded(query.limit), bounded(query.offset)
    if query.labels and not connection.has(labels.TABLE):
        every = (listed(connection, run, body) for run, body in connection.run(sql, *values))
        return list(islice(_labelled(every, query), offset, bounded(offset + limit)))
    if query.labels:
        # The first label's rows are read in order, and the others are looked up.
        first, *others = labels.digests(query.labels)
        where, values = f"{where} AND label = ?", [*values, first]
        if others:
            found = f"SELECT count(*) FROM labels WHERE run = runs.id AND label IN {placeholders(others)}"
            where, values = f"{where} AND ({found}) = ?", [*values, *others, len(set(others))]
        sql = (
            f"SELECT id, summary FROM labels CROSS JOIN runs WHERE id = run AND {where}"
            " ORDER BY began DESC, run DESC"
        )
    rows = connection.run(f"{sql} LIMIT ? OFFSET ?", *values, limit, offset)
    return [listed(connection, run, body) for run, body in rows]


def _labelled(summaries: Iterable[Summary], query: Query) -> Iterator[Summary]:
    wanted = set(labels.digests(query.labels or {}))
    return (each for each in summaries if not wanted or wanted.issubset(labels.digests(each.labels)))


def runs_among(connection: Connection, roots: Sequence[str], query: Query) -> list[Summary]:
    """All of these roots that pass the filters. CROSS JOIN keeps SQLite from using a filter's index."""
    where, values = filters(query)
    rows = connection.run(
        f"WITH among (wanted) AS (VALUES {', '.join(['(?)'] * len(roots))}) SELECT id, summary"
        f" FROM among CROSS JOIN runs WHERE id = wanted AND {where} ORDER BY created DESC, id DESC",
        *roots,
        *values,
    )
    return list(_labelled((listed(connection, run, body) for run, body in rows), query))


def listed(connection: Connection, run: str, body: bytes) -> Summary:
    """A root's summary. One of a newer format gives way to a stand-in, which claims no outcome."""
    try:
        return codec.load(connection, body, Summary)
    except codec.NewerFormat:
        [(agent, created, updated)] = connection.run(
            "SELECT agent, created, updated FROM runs WHERE id = ?", run
        )
        return Summary(run, agent, title=_UNREADABLE, created=created, updated=updated)


def descendants(connection: Connection, run: str) -> list[Summary]:
    rows = connection.run(
        "SELECT summary FROM runs WHERE root = coalesce((SELECT root FROM runs WHERE id = ?), ?)"
        " ORDER BY created, id",
        run,
        run,
    )
    tree = (codec.load(connection, body, Summary) for (body,) in rows)
    return [summary for summary in tree if run in summary.ancestors]


# CROSS JOIN makes SQLite start from the small table, so parked runs are never visited.
_DUE = """
SELECT * FROM (
    SELECT created, id, agent, token FROM runs WHERE root IS NULL AND outcome = 'running'
    AND NOT EXISTS (SELECT 1 FROM waits WHERE run = runs.id AND call = '' AND wake > ?)
    UNION
    SELECT created, runs.id, agent, token FROM mail CROSS JOIN runs WHERE runs.id = mail.run AND root IS NULL
    UNION
    SELECT top.created, top.id, top.agent, top.token FROM requests CROSS JOIN runs CROSS JOIN runs AS top
    WHERE state = 'open' AND expires <= ? AND runs.id = requests.run
    AND top.id = coalesce(runs.root, runs.id) AND top.outcome = 'waiting'
    UNION
    SELECT created, id, agent, token FROM waits CROSS JOIN runs
    WHERE wake <= ? AND runs.id = waits.root AND outcome = 'waiting'
) AS due"""


def due(connection: Connection, leases: Leases, agents: Sequence[str] | None, limit: int) -> list[Summary]:
    if agents is not None and not agents:
        return []
    where = f"WHERE agent IN {placeholders(agents)}" if agents else ""
    found: list[Summary] = []
    alive: dict[str, bool] = {}
    now = clock.now()
    for _, run, _, token in connection.run(
        f"{_DUE} {where} ORDER BY created, id", now, now, now, *(agents or ())
    ):
        if len(found) >= limit:
            break
        if token and (holder := leases.holder_key(token)) not in alive:
            alive[holder] = leases.alive(connection, token)
        if not (token and alive[holder]):
            with suppress(codec.NewerFormat):  # it is left for a newer process
                codec.check_run(connection, run)
                found.append(summary(connection, run))
    return found
