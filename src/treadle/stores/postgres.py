"""PostgreSQL as a `Database`. Its tables live in the schema `treadle`."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import ConnectionPool, PoolTimeout

from treadle.core.errors import ConfigError, StoreError
from treadle.stores import heartbeats, schema
from treadle.stores.database import Row, Work
from treadle.stores.threads import Threads, on_fork

T = TypeVar("T")

RECONNECT_TIMEOUT = 30.0  # seconds to wait for a database that has gone away
_THREADS = 6
_READ_THREADS = 4  # of those, so that two are always left for writes
_POOL_SIZE = _THREADS + 2  # so the heartbeat, the poll for mail and a search never wait behind other work
_POOL_TIMEOUT = 5.0  # seconds to wait for a connection from the pool
_CLOSE_TIMEOUT = 1.0  # for each of the pool's threads, which may be trying to connect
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
_READ_ONLY = """
    SELECT 1 WHERE current_setting('transaction_read_only') = 'on'
    OR NOT has_table_privilege('treadle.runs', 'INSERT')"""
_OWN_TABLES = f"""
    CREATE TABLE format (number INT NOT NULL); INSERT INTO format VALUES (0);
    CREATE TABLE receipts (id TEXT PRIMARY KEY, number BIGINT NOT NULL, used TIMESTAMPTZ NOT NULL);
    {heartbeats.TABLE}"""

# The pool warns of each failure to connect. Without a handler, Python would print that beside our own error.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())


class _PostgresConnection:
    """A `Connection` to PostgreSQL, whose text cannot hold NUL: that is escaped, keeping the sort order."""

    def __init__(self, driver: psycopg.Connection[Row]) -> None:
        self._driver = driver

    def run(self, sql: str, *values: object) -> list[Row]:
        cursor = self._driver.execute(_translate(sql), [*map(_escape, values)], binary=True)
        return [tuple(map(_unescape, row)) for row in cursor] if cursor.rownumber is not None else []

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        # Not `executemany`: a process that froze in its pipeline would not count as idle, and keep its locks.
        for row in rows:
            self.run(sql, *row)

    def lock(self, table: str) -> None:
        self.run(f"LOCK TABLE {table} IN SHARE ROW EXCLUSIVE MODE")

    def has(self, table: str) -> bool:
        # Not to_regclass, whose cache may not yet show what another process has just made.
        return bool(self.run("SELECT 1 FROM pg_tables WHERE schemaname = 'treadle' AND tablename = ?", table))

    def contains(self, column: str) -> str:
        return f"position(? IN {column}) > 0"

    def script(self, sql: str) -> int:
        """Several statements in one round trip. Returns how many rows the last one touched."""
        return self._driver.execute(sql, prepare=False).set_result(-1).rowcount


def _translate(sql: str) -> str:
    return sql.replace("%", "%%").replace("?", "%s")


def _escape(value: object) -> object:
    return value.replace("\1", "\1\2").replace("\0", "\1\1") if isinstance(value, str) else value


def _unescape(value: object) -> object:
    if isinstance(value, str) and "\1" in value:
        return re.sub("\1([\1\2])", lambda pair: chr(ord(pair[1]) - 1), value)
    return value


class _Receipt:
    """Each write records its number in its transaction, so a retry can tell whether a commit got through."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.number = 0

    def insert_sql(self) -> str:
        """Touches no row if this number is already recorded. Waits if it is about to be."""
        return (
            f"INSERT INTO receipts VALUES ('{self.id}', {self.number}, now()) ON CONFLICT (id)"
            " DO UPDATE SET number = excluded.number, used = now() WHERE receipts.number < excluded.number"
        )


class Postgres:
    files: tuple[Path, ...] = ()

    def __init__(self, url: str) -> None:
        options = _parse(url)
        self._conninfo = make_conninfo("", **options | {"client_encoding": "utf8"})
        host, port = options.get("host", ""), options.get("port")
        self.name = f"postgresql://{host}{f':{port}' if port else ''}/{options.get('dbname', '')}"
        self.leases = heartbeats.Heartbeats(self)
        self._threads = Threads(_THREADS)
        self._read_threads = Threads(_READ_THREADS, within=self._threads)
        self._reached = False
        self._pool: ConnectionPool | None = None
        self._pool_lock = threading.Lock()
        self._inherited: list[ConnectionPool | None] = []
        self._receipts: list[_Receipt] = []
        on_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        # The parent's pool is neither closed, which would end its sessions, nor collected, which takes locks
        # that the parent's threads may have held.
        self._inherited.append(self._pool)
        self._pool = None
        self._pool_lock = threading.Lock()
        self._receipts = []

    async def write(self, work: Work[T], *, sync: bool = True, quick: bool = False) -> T:
        # Always synced: a live driver must not lose an append to a crash of the server.
        return await self._threads.run(partial(self._write, work), finish=True)

    async def read(self, work: Work[T], *, quick: bool = False) -> T:
        return await self._read_threads.run(partial(self._read, work))

    def write_blocking(self, work: Work[T]) -> T:
        return self._write(work, threading.Event())

    def read_blocking(self, work: Work[T], cancelled: threading.Event | None = None) -> T:
        return self._read(work, cancelled or threading.Event())

    async def shrink(self) -> None:
        await self._threads.run(
            partial(
                self._retrying, lambda connection: connection.script("VACUUM entries, blobs, runs, segments")
            )
        )

    def turn_to_wipe(self, cancelled: threading.Event) -> AbstractContextManager[None]:
        return nullcontext()

    def wipe_blocking(self, cancelled: threading.Event) -> None:
        """The files are the server's."""

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close(_CLOSE_TIMEOUT)

    def _read(self, work: Work[T], cancelled: threading.Event) -> T:
        def attempt(connection: _PostgresConnection) -> T:
            connection.script(_BEGIN_READ)
            return work(connection)

        return self._retrying(attempt, cancelled)

    def _write(self, work: Work[T], cancelled: threading.Event) -> T:
        try:
            receipt = self._receipts.pop()
        except IndexError:
            receipt = _Receipt()
        receipt.number += 1
        results: list[T] = []

        def attempt(connection: _PostgresConnection) -> T:
            if connection.script(f"{_BEGIN_WRITE}; {receipt.insert_sql()}"):
                results.append(work(connection))
            return results[-1]

        try:
            return self._retrying(attempt, cancelled)
        finally:
            self._receipts.append(receipt)

    def _retrying(self, attempt: Callable[[_PostgresConnection], T], cancelled: threading.Event) -> T:
        deadline, pause = None, 0.02
        while True:
            try:
                return self._once(attempt)
            except (psycopg.Error, UnicodeError) as error:
                deadline = deadline or time.monotonic() + RECONNECT_TIMEOUT
                if not self._is_transient(error) or time.monotonic() > deadline or cancelled.wait(pause):
                    raise self._explain(error) from None  # the cause may hold the password
            pause = min(pause * 2, 0.5)

    def _once(self, attempt: Callable[[_PostgresConnection], T]) -> T:
        pool = self._open_pool()
        try:
            driver = pool.getconn()
        except PoolTimeout:
            pool.close(_CLOSE_TIMEOUT)  # so that the next attempt finds out why
            raise
        try:
            result = attempt(_PostgresConnection(driver))
            driver.commit()
            return result
        except BaseException as error:
            with suppress(psycopg.Error):
                driver.rollback()
            if isinstance(error, errors.ReadOnlySqlTransaction):
                driver.close()  # a session stays read-only after its database, or its address, no longer is
            raise
        finally:
            if driver.closed:
                pool.close(_CLOSE_TIMEOUT)  # the others were most likely cut too
            pool.putconn(driver)

    def _open_pool(self) -> ConnectionPool:
        if (pool := self._pool) is not None and not pool.closed:
            return pool
        self._prepare()
        with self._pool_lock:
            if self._pool is None or self._pool.closed:
                self._pool = ConnectionPool(
                    self._conninfo,
                    kwargs={"autocommit": True},
                    configure=_configure,
                    min_size=1,
                    max_size=_POOL_SIZE,
                    timeout=_POOL_TIMEOUT,
                    num_workers=1,
                    name="treadle-pool",
                    open=True,
                )
            return self._pool

    def _prepare(self) -> None:
        """Check the format and migrate. This connects directly, because a pool only logs why it cannot."""
        try:
            driver = psycopg.connect(self._conninfo, autocommit=True)
        except psycopg.Error:
            self.leases.unreachable()
            raise
        with closing(driver):
            _configure(driver)
            found = self._format(connection := _PostgresConnection(driver))
            if found < len(schema.MIGRATIONS) and not (found and connection.run(_READ_ONLY)):
                self._migrate(connection)
                driver.commit()
        self._reached = True

    def _format(self, connection: _PostgresConnection) -> int:
        if not connection.has("format"):
            return 0
        [(found,)] = connection.run("SELECT number FROM treadle.format")
        schema.check_format(found, self.name)
        return int(found)

    def _migrate(self, connection: _PostgresConnection) -> None:
        connection.script(f"{_BEGIN_WRITE}; SELECT pg_advisory_xact_lock(hashtext('treadle.migrate'))")
        if not (found := self._format(connection)):  # another process may have won the race
            if not connection.run("SELECT 1 FROM pg_namespace WHERE nspname = 'treadle'"):
                connection.script("CREATE SCHEMA treadle")
            connection.script(_OWN_TABLES)
        schema.migrate(connection, found, _TYPES)
        connection.run("UPDATE format SET number = ?", len(schema.MIGRATIONS))

    def _is_transient(self, error: Exception) -> bool:
        """A server that has never answered is more likely misnamed than restarting, so it is not retried."""
        if isinstance(error, errors.DiskFull | errors.LockNotAvailable | errors.ProgramLimitExceeded):
            return False
        transient = isinstance(error, psycopg.OperationalError | errors.IdleInTransactionSessionTimeout)
        return transient and (self._reached or "the database system is" in str(error))

    def _explain(self, error: Exception) -> StoreError:
        why = " ".join(str(error).partition("\n")[0].split())
        if isinstance(error, errors.DiskFull):
            what = "cannot be written: the disk is full. Free some space, then resume the run"
        elif isinstance(error, errors.ReadOnlySqlTransaction | errors.InsufficientPrivilege):
            what = f"is read-only for this user ({why}). Use the primary server, and a role that may write"
        else:
            what = f"cannot be used ({why}). Check the server, and the URL's address, database and password"
        return StoreError(f"The store {self.name} {what}.")


def _configure(driver: psycopg.Connection[Row]) -> None:
    driver.execute(_SESSION, prepare=False)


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
