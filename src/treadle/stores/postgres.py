"""PostgreSQL as a `Database`. Its tables live in the schema `treadle`."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from treadle.core.errors import ConfigError, StoreError
from treadle.stores import heartbeats, schema
from treadle.stores.database import Row, Work
from treadle.stores.threads import Threads, on_fork

T = TypeVar("T")

PATIENCE = 30.0  # seconds to wait for a database that has gone away
_THREADS = 6
_TYPES = {"text": 'TEXT COLLATE "C"', "int": "BIGINT", "real": "DOUBLE PRECISION", "bytes": "BYTEA"}
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "tcp_user_timeout": "15000",
    "application_name": "treadle",
}
_SESSION = "SET search_path = treadle; SET lock_timeout = '30s'; SET jit = off"
# A process that freezes inside a write must not keep its row locks.
_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '8s'"
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_OWN_TABLES = f"""
    CREATE TABLE format (number INT NOT NULL); INSERT INTO format VALUES (0);
    CREATE TABLE receipts (id TEXT PRIMARY KEY, number BIGINT NOT NULL, used TIMESTAMPTZ NOT NULL);
    {heartbeats.TABLE}"""


class Link:
    """A `Connection` to PostgreSQL, whose text cannot hold NUL: that is escaped, keeping the sort order."""

    def __init__(self, connection: psycopg.Connection[Row]) -> None:
        self.connection = connection

    def run(self, sql: str, *values: object) -> list[Row]:
        cursor = self.connection.execute(_marked(sql), [*map(_escape, values)], binary=True)
        return [tuple(map(_unescape, row)) for row in cursor] if cursor.rownumber is not None else []

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self.connection.cursor().executemany(_marked(sql), [[*map(_escape, row)] for row in rows])

    def lock(self, table: str) -> None:
        self.run(f"LOCK TABLE {table} IN SHARE ROW EXCLUSIVE MODE")

    def script(self, sql: str) -> int:
        """Several statements in one round trip. Returns how many rows the last one touched."""
        return self.connection.execute(sql, prepare=False).set_result(-1).rowcount


def _marked(sql: str) -> str:
    return sql.replace("%", "%%").replace("?", "%s")


def _escape(value: object) -> object:
    return value.replace("\1", "\1\2").replace("\0", "\1\1") if isinstance(value, str) else value


def _unescape(value: object) -> object:
    if isinstance(value, str) and "\1" in value:
        return re.sub("\1([\1\2])", lambda pair: chr(ord(pair[1]) - 1), value)
    return value


class _Receipt:
    """Each write counts itself in its own transaction, so a retry can tell whether a commit got through."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.number = 0

    def stamp(self) -> str:
        """Touches no row if this number is already recorded. Waits if it is about to be."""
        return (
            f"INSERT INTO receipts VALUES ('{self.id}', {self.number}, now()) ON CONFLICT (id)"
            " DO UPDATE SET number = excluded.number, used = now() WHERE receipts.number < excluded.number"
        )


class Postgres:
    files: tuple[Path, ...] = ()

    def __init__(self, url: str) -> None:
        self._options = _parse(url)
        host, port = self._options.get("host", ""), self._options.get("port")
        self.name = f"postgresql://{host}{f':{port}' if port else ''}/{self._options.get('dbname', '')}"
        self.leases = heartbeats.Heartbeats(self)
        self._threads = Threads(_THREADS)
        self._reached = False
        self._reset()
        on_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._idle: list[Link] = []  # psycopg closes a connection only in the process that made it
        self._receipts: list[_Receipt] = []

    async def write(self, work: Work[T], *, sync: bool = True, quick: bool = False) -> T:
        # Always synced: a live driver must not lose an append to a crash of the server.
        return await self._threads.run(partial(self._write, work), settle=True)

    async def read(self, work: Work[T], *, quick: bool = False) -> T:
        return await self._threads.run(partial(self._read, work))

    def write_blocking(self, work: Work[T]) -> T:
        return self._write(work, threading.Event())

    def read_blocking(self, work: Work[T]) -> T:
        return self._read(work, threading.Event())

    async def shrink(self) -> None:
        await self._threads.run(
            partial(self._retrying, lambda link: link.script("VACUUM entries, blobs, runs"))
        )

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().connection.close()

    def _read(self, work: Work[T], cancelled: threading.Event) -> T:
        def attempt(link: Link) -> T:
            link.script(_BEGIN_READ)
            return work(link)

        return self._retrying(attempt, cancelled)

    def _write(self, work: Work[T], cancelled: threading.Event) -> T:
        try:
            receipt = self._receipts.pop()
        except IndexError:
            receipt = _Receipt()
        receipt.number += 1
        results: list[T] = []

        def attempt(link: Link) -> T:
            if link.script(f"{_BEGIN_WRITE}; {receipt.stamp()}"):
                results.append(work(link))
            return results[-1]

        try:
            return self._retrying(attempt, cancelled)
        finally:
            self._receipts.append(receipt)

    def _retrying(self, attempt: Callable[[Link], T], cancelled: threading.Event) -> T:
        deadline, pause = None, 0.02
        while True:
            try:
                return self._once(attempt)
            except (psycopg.Error, UnicodeError) as error:
                deadline = deadline or time.monotonic() + PATIENCE
                if not self._may_pass(error) or time.monotonic() > deadline or cancelled.wait(pause):
                    raise self._explain(error) from None  # the cause may hold the password
            pause = min(pause * 2, 0.5)

    def _once(self, attempt: Callable[[Link], T]) -> T:
        try:
            link = self._idle.pop()
        except IndexError:
            link = self._connect()
        try:
            result = attempt(link)
            link.connection.commit()
            return result
        except BaseException:
            with suppress(psycopg.Error):
                link.connection.rollback()
            raise
        finally:
            if link.connection.closed:
                self.close()  # the others were most likely cut too
            else:
                self._idle.append(link)

    def _connect(self) -> Link:
        try:
            link = Link(
                psycopg.connect(make_conninfo(**self._options), autocommit=True, client_encoding="utf8")
            )
        except psycopg.Error:
            self.leases.unreachable()
            raise
        try:
            link.script(_SESSION)
            if self._format(link) < len(schema.MIGRATIONS):
                self._migrate(link)
        except BaseException:
            link.connection.close()
            raise
        self._reached = True
        return link

    def _format(self, link: Link) -> int:
        # Not to_regclass, whose cache may not yet show what another process has just made.
        if not link.run("SELECT 1 FROM pg_tables WHERE schemaname = 'treadle' AND tablename = 'format'"):
            return 0
        [(found,)] = link.run("SELECT number FROM treadle.format")
        schema.check_format(found, self.name)
        return int(found)

    def _migrate(self, link: Link) -> None:
        link.script(f"{_BEGIN_WRITE}; SELECT pg_advisory_xact_lock(hashtext('treadle.migrate'))")
        if not (found := self._format(link)):  # another process may have won the race
            if not link.run("SELECT 1 FROM pg_namespace WHERE nspname = 'treadle'"):
                link.script("CREATE SCHEMA treadle")
            link.script(_OWN_TABLES)
        schema.migrate(link, found, _TYPES)
        link.run("UPDATE format SET number = ?", len(schema.MIGRATIONS))
        link.connection.commit()

    def _may_pass(self, error: Exception) -> bool:
        """A server that never answered is more likely misnamed than restarting, so that fails at once."""
        if isinstance(error, errors.DiskFull | errors.LockNotAvailable | errors.ProgramLimitExceeded):
            return False
        passing = isinstance(error, psycopg.OperationalError | errors.IdleInTransactionSessionTimeout)
        return passing and (self._reached or "the database system is" in str(error))

    def _explain(self, error: Exception) -> StoreError:
        why = " ".join(str(error).partition("\n")[0].split())
        if isinstance(error, errors.DiskFull):
            what = "cannot be written: the disk is full. Free some space, then resume the run"
        elif isinstance(error, errors.ReadOnlySqlTransaction | errors.InsufficientPrivilege):
            what = f"is read-only for this user ({why}). Use the primary server, and a role that may write"
        else:
            what = f"cannot be used ({why}). Check the server, and the URL's address, database and password"
        return StoreError(f"The store {self.name} {what}.")


def _parse(url: str) -> dict[str, str]:
    """No message quotes the URL: where it is malformed, any part of it may be the password."""
    address, _, path = url.removeprefix("postgresql://").partition("/")
    with suppress(psycopg.Error, UnicodeError):
        options = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        port = options.get("port", "")
        if address.count("@") <= 1 and "@" not in path.partition("?")[0] and re.fullmatch(r"[\d,]*", port):
            return _DEFAULTS | options
    raise ConfigError(
        "The store's URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "and percent-encode any @, /, ? or % in the password."
    )
