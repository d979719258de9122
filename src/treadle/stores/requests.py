"""What runs wait for: requests, so that each is found quickly and decided once, and times and events.

A request is "open" until it is "decided", "expired" or "withdrawn". It opens again only if its driver asks
it again, after an edit that was not taken.
"""

from collections.abc import Sequence
from functools import partial

from treadle.core.errors import AlreadyDecided, Expired, NotFound
from treadle.core.events import Decided, Event, Requested
from treadle.core.outcomes import Request
from treadle.core.summary import Summary
from treadle.stores import codec
from treadle.stores.database import Connection, Row, placeholders
from treadle.util import clock

OPEN = "state = 'open' AND (expires IS NULL OR expires > ?)"  # given the time
_REQUEST_EVENTS = frozenset({Requested, Decided})


def on_append(connection: Connection, summary: Summary, events: Sequence[Event], asking: str) -> None:
    """Bring a run's requests and waits in line with its summary. `asking` is their digest from last time."""
    waited_for = (*summary.requests, *summary.waits)
    latest = codec.digest(codec.encode(waited_for))[:16] if waited_for else ""
    if latest == asking and _REQUEST_EVENTS.isdisjoint(map(type, events)):
        return
    run, listed = summary.run, {request.id for request in summary.requests}
    asked = {event.request.id: event.request for event in events if isinstance(event, Requested)}
    for request in asked.values():
        _save(connection, run, request)
        if request.edit_error:
            _set_state(connection, request.id, "open")
    decided = {event.request: _state(event) for event in events if isinstance(event, Decided)}
    # `|| ''` keeps the planner off the inbox index, which holds every run's open requests.
    for (id,) in connection.run("SELECT id FROM requests WHERE run = ? AND state || '' = 'open'", run):
        if id not in listed:
            _set_state(connection, id, decided.get(id, "withdrawn"))
    _update_waits(connection, summary)
    connection.run("UPDATE runs SET asking = ? WHERE id = ?", latest, run)


def decide(connection: Connection, run: str, event: Decided) -> None:
    id = event.request
    rows = connection.run("SELECT state, expires FROM requests WHERE id = ? AND run = ?", id, run)
    if not rows:
        raise NotFound(f"Run {run} has no request {id!r}. `treadle inbox` lists the open ones.")
    (state, expires), made = rows[0], event.made or clock.now()
    late = state == "open" and event.decision is not None and expires is not None and expires <= made
    if late or state == "expired":
        raise Expired(f"Request {id} has expired.")
    if state != "open":
        raise AlreadyDecided(f"Request {id} was already {state}.")
    close(connection, event)


def close(connection: Connection, event: Decided) -> None:
    _set_state(connection, event.request, _state(event))


def inbox(connection: Connection, limit: int, offset: int, agents: Sequence[str] = ()) -> list[Request]:
    """The open requests, oldest first: all, or those in the trees of these agents' runs."""
    sql = f"SELECT run, body FROM requests WHERE {OPEN}"
    if agents:
        sql += (
            " AND (SELECT top.agent FROM runs CROSS JOIN runs AS top WHERE runs.id = requests.run"
            f" AND top.id = coalesce(runs.root, runs.id)) IN {placeholders(agents)}"
        )
    load = partial(_load, connection)
    return codec.readable(
        connection, f"{sql} ORDER BY created, id", [clock.now(), *agents], load, limit, offset
    )


def _load(connection: Connection, row: Row) -> Request:
    run, body = row
    codec.check_run(connection, run)
    return codec.load(connection, body, Request)


def count_open(connection: Connection) -> int:
    return int(connection.run(f"SELECT count(*) FROM requests WHERE {OPEN}", clock.now())[0][0])


def is_open(connection: Connection, id: str) -> bool:
    sql = f"SELECT 1 FROM requests WHERE id = ? AND {OPEN}"
    return bool(connection.run(sql, id, clock.now()))


def _state(event: Decided) -> str:
    return "expired" if event.decision is None else "decided"


def _save(connection: Connection, run: str, request: Request) -> None:
    connection.run(
        "INSERT INTO requests VALUES (?, ?, 'open', ?, ?, ?)"
        " ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, body = excluded.body"
        " WHERE requests.run = excluded.run",
        request.id,
        run,
        request.created,
        request.expires,
        codec.save(connection, run, request),
    )


def _set_state(connection: Connection, id: str, state: str) -> None:
    connection.run("UPDATE requests SET state = ? WHERE id = ?", state, id)


def _update_waits(connection: Connection, summary: Summary) -> None:
    """Bring a run's rows in line with its summary. A service's own marks on a call's row are kept."""
    run, listed = summary.run, {each.call: each for each in summary.waits}
    for (call,) in connection.run("SELECT call FROM waits WHERE run = ?", run):
        if not call or call not in listed:
            connection.run("DELETE FROM waits WHERE run = ? AND call = ?", run, call)
    for each in listed.values():
        connection.run(
            "INSERT INTO waits VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(run, each.call, summary.root, each.until, each.source or None, each.event or None),
            *((1, codec.encode(each)) if each.event else (None, None)),
            summary.updated if each.call and each.until is not None else None,
        )
