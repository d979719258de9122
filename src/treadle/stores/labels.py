"""The index of root runs by label. A row has a digest of the name and the value, so any length fits."""

from collections.abc import Mapping
from contextlib import suppress

from treadle.core.errors import StoreError
from treadle.core.summary import Summary
from treadle.stores import codec
from treadle.stores.database import Connection

TABLE = "labels"
_PAGE = 500


def digests(labels: Mapping[str, str]) -> list[str]:
    pairs = ([codec.as_journalled(each) for each in pair] for pair in labels.items())
    return [codec.digest(codec.encode(pair))[:32] for pair in pairs]


def add(connection: Connection, summary: Summary) -> None:
    if summary.labels and not summary.ancestors:
        rows = [(summary.run, label, summary.created) for label in digests(summary.labels)]
        connection.run_many("INSERT INTO labels VALUES (?, ?, ?) ON CONFLICT DO NOTHING", rows)


def add_stored(connection: Connection, summary: bytes) -> None:
    with suppress(StoreError):  # a run that cannot be read must not keep its store from opening
        add(connection, codec.load(connection, summary, Summary))


def fill(connection: Connection) -> None:
    """For the runs that a store had before it had this index."""
    sql, last = f"SELECT id, summary FROM runs WHERE id > ? ORDER BY id LIMIT {_PAGE}", ""
    while rows := connection.run(sql, last):
        for _, summary in rows:
            add_stored(connection, summary)
        last = rows[-1][0]
