"""Copying one store into another, such as a laptop's file into a fleet's PostgreSQL."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from treadle.core.errors import ConfigError, RunBusy, StoreError
from treadle.stores import labels, schema, search_index
from treadle.stores.database import Connection, Database, Row, placeholders
from treadle.stores.location import Location, open_store
from treadle.stores.sqlite_file import connect

_PAGE = 200
# What belongs to a run moves with it, in one transaction. The value is the column that names the run.
_RUN_TABLES = {"runs": "id"} | dict.fromkeys([*schema.RUN_TABLES, "blob_uses", "folders"], "run")
_LARGER_SPEND = "(agent, day) DO UPDATE SET cost = excluded.cost WHERE excluded.cost > spend.cost"


class _Table(NamedTuple):
    name: str
    columns: list[str]
    key: list[str]

    @property
    def select(self) -> str:
        columns = ["NULL" if (self.name, name) == ("runs", "token") else f'"{name}"' for name in self.columns]
        return f"SELECT {', '.join(columns)} FROM {self.name}"  # a lease means nothing in another store

    def insert(self, connection: Connection, rows: Sequence[Row]) -> None:
        conflict = _LARGER_SPEND if self.name == "spend" else "DO NOTHING"
        connection.run_many(
            f"INSERT INTO {self.name} VALUES {placeholders(self.columns)} ON CONFLICT {conflict}", rows
        )


async def copy_store(source: Location, target: Location) -> int:
    """Copy every table, and return how many runs were new to the target or further along than there.

    A day's spend is the larger of the two. Any other row that the target already has stays as it is,
    so a copy can be repeated.
    """
    origin, destination = open_store(source).database, open_store(target).database
    if origin is destination:
        raise ConfigError(f"The source and the target are the same store, {origin.name}.")
    if origin.files and not origin.files[0].exists():
        raise ConfigError(f"There is no store at {origin.name} to copy.")
    return await asyncio.to_thread(origin.read_blocking, partial(_copy, origin=origin, target=destination))


def _copy(source: Connection, origin: Database, target: Database) -> int:
    for run, token in source.run("SELECT id, token FROM runs WHERE token IS NOT NULL"):
        if origin.leases.alive(source, token):
            raise RunBusy(
                f"Run {run} is being driven. Stop everything that uses {origin.name}, then copy it."
            )
    tables = [table for table in _tables() if source.has(table.name)]
    for table in tables:
        if table.name not in _RUN_TABLES:
            for rows in _pages(source, table):
                target.write_blocking(partial(table.insert, rows=rows))
    owned = [table for table in tables if table.name in _RUN_TABLES]
    return sum(
        target.write_blocking(partial(_copy_runs, source=source, tables=owned, page=page))
        for page in _pages(source, _Table("runs", ["id", "seq", "posted"], ["id"]))
    )


def _copy_runs(target: Connection, source: Connection, tables: list[_Table], page: list[Row]) -> int:
    target.lock("runs")
    ids = [run for run, _, _ in page]
    there = {
        run: rest
        for run, *rest in target.run(
            f"SELECT id, seq, posted FROM runs WHERE id IN {placeholders(ids)}", *ids
        )
    }
    runs = [
        run for run, *here in page if run not in there or _is_ahead(source, target, run, here, there[run])
    ]
    for table in tables if runs else ():
        where = f"WHERE {_RUN_TABLES[table.name]} IN {placeholders(runs)}"
        rows = source.run(f"{table.select} {where}", *runs)
        if table.name == "outbox":  # the target keeps the messages that only it has, and so their blobs
            target.run_many("DELETE FROM outbox WHERE id = ?", [row[:1] for row in rows])
        elif table.name != "blob_uses":
            target.run(f"DELETE FROM {table.name} {where}", *runs)
        table.insert(target, rows)
    for run in runs:
        search_index.enqueue(target, run)
        labels.add_stored(target, target.run("SELECT summary FROM runs WHERE id = ?", run)[0][0])
    return len(runs)


def _is_ahead(source: Connection, target: Connection, run: str, here: list[int], there: list[int]) -> bool:
    """Whether the source has more of a run, given each side's counts of events and of mail."""
    last = "SELECT body FROM entries WHERE run = ? AND seq = ?", run, min(here[0], there[0])
    gains = [ours - theirs for ours, theirs in zip(here, there, strict=True)]
    if source.run(*last) != target.run(*last) or min(gains) < 0 < max(gains):
        raise StoreError(
            f"Run {run} has gone on differently in the two stores. Copy into an empty store instead."
        )
    return max(gains) > 0


def _pages(source: Connection, table: _Table) -> Iterator[list[Row]]:
    key = ", ".join(f'"{name}"' for name in table.key)
    rows = source.run(f"{table.select} ORDER BY {key} LIMIT {_PAGE}")
    while rows:
        yield rows
        last = [rows[-1][table.columns.index(name)] for name in table.key]
        rows = source.run(
            f"{table.select} WHERE ({key}) > {placeholders(last)} ORDER BY {key} LIMIT {_PAGE}", *last
        )


def _tables() -> list[_Table]:
    """What the migrations make, read from an empty store, so that a new table needs no mention here."""
    with closing(connect(None)) as empty:

        def columns(table: str, which: str) -> list[str]:
            return [name for (name,) in empty.run(f"SELECT name FROM pragma_table_info(?) {which}", table)]

        return [
            _Table(name, columns(name, "ORDER BY cid"), columns(name, "WHERE pk ORDER BY pk"))
            for (name,) in empty.run("SELECT name FROM sqlite_master WHERE type = 'table'")
            # Processes do not move with their store, and the target indexes its runs itself.
            if name not in ("workers", "active_jobs", "unwiped", labels.TABLE, *search_index.TABLES)
        ]
