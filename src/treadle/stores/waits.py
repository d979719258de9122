"""The times and events that runs wait for, as an index of their summaries."""

from treadle.core.summary import Summary
from treadle.stores import codec
from treadle.stores.database import Connection


def update(connection: Connection, summary: Summary) -> None:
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
