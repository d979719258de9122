"""Opening a SQLite store: creating it privately, checking that it is ours, and explaining its errors."""

import errno
import os
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from treadle.core.errors import StoreError
from treadle.stores import schema
from treadle.stores.database import Row

# By default each connection slowly fills 2 MB with pages that the system has cached anyway.
_SMALL_CACHE = "PRAGMA cache_size = -256"

_APPLICATION = int.from_bytes(b"Trdl")
_TYPES = {"text": "TEXT", "int": "INTEGER", "real": "REAL", "bytes": "BLOB"}
_OLDEST = (3, 35)  # for RETURNING


class SQLiteConnection(sqlite3.Connection):
    """A `Connection` to SQLite."""

    def run(self, sql: str, *values: object) -> list[Row]:
        return self.execute(sql, values).fetchall()

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self.executemany(sql, rows)

    def lock(self, table: str) -> None:
        """A writer already has the whole file."""

    def has(self, table: str) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", table))

    def contains(self, column: str) -> str:
        return f"instr({column}, ?) > 0"


def connect(path: Path | None) -> SQLiteConnection:
    """A connection that never waits for a lock, to a store of today's format, unless it is read-only."""
    if sqlite3.sqlite_version_info < _OLDEST:
        raise StoreError(f"Treadle needs SQLite 3.35 or newer, and this Python has {sqlite3.sqlite_version}.")
    target = _uri(path) if path else ":memory:"
    connection = sqlite3.connect(
        target, timeout=0, isolation_level=None, check_same_thread=False, factory=SQLiteConnection, uri=True
    )
    try:
        # Nothing is changed until the file is known to be ours.
        found = _format(connection, path)
        connection.run("PRAGMA synchronous = NORMAL")
        # A checkpoint syncs, so it must not run on the event loop.
        connection.run("PRAGMA wal_autocheckpoint = 0")
        connection.run("PRAGMA temp_store = MEMORY")
        connection.run("PRAGMA secure_delete = ON")  # sqlite_rewrite.py relies on it
        connection.run(_SMALL_CACHE)
        connection.run("PRAGMA journal_size_limit = 8000000")
        if found == 0:
            # Each table and index takes a page, a commit logs whole ones, and rows fill small ones better.
            connection.run("PRAGMA page_size = 1024")
            connection.run("PRAGMA auto_vacuum = INCREMENTAL")
        if "mode=rw" in target and connection.run("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"The store {path} is on a file system with no shared memory. Use a local disk.")
        if found < len(schema.MIGRATIONS) and not (found and "?mode=ro" in target):
            _migrate(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def connect_engine(path: str) -> sqlite3.Connection:
    """A connection to the file beside the store in which the service's engine keeps its jobs."""
    # Each length of a list of ids is another statement, and a cache of those would fill for hours.
    connection = sqlite3.connect(path, timeout=30, check_same_thread=False, cached_statements=0)
    with suppress(sqlite3.OperationalError):  # another process is doing the same
        connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")  # a job that a power cut loses is handed over again
    connection.execute(_SMALL_CACHE)
    return connection


def _uri(path: Path) -> str:
    if not path.exists():
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
        # SQLite gives its side files the mode of this one.
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    if not path.is_file():
        raise StoreError(f"The store {path} is not a file. Name a file, such as {path / 'journal.db'}.")
    # Root may write anything, but whoever took away write permission meant it.
    if path.stat().st_mode & 0o222 and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        return f"{path.as_uri()}?mode=rw"
    # With no log there is no writer, and SQLite must not try to make one.
    return f"{path.as_uri()}?mode=ro" + ("" if os.path.exists(f"{path}-wal") else "&immutable=1")


def _format(connection: SQLiteConnection, path: Path | None) -> int:
    [(application, found, tables)] = connection.run(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    )
    if application != _APPLICATION and (application or found or tables):
        raise StoreError(
            f"{path} is another program's SQLite database, not a Treadle store. Name another file."
        )
    schema.check_format(found, str(path))
    return int(found)


def _migrate(connection: SQLiteConnection, path: Path | None) -> None:
    connection.run("BEGIN IMMEDIATE")
    # The format is read again, because another process may have migrated first.
    schema.migrate(connection, _format(connection, path), _TYPES)
    connection.run(f"PRAGMA application_id = {_APPLICATION}")
    connection.run(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")
    connection.commit()


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_busy(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


def explain(error: Exception, store: str) -> StoreError:
    code, number = _code(error), getattr(error, "errno", None)
    if code == sqlite3.SQLITE_FULL or number in (errno.ENOSPC, errno.EDQUOT):
        what = "cannot be written: the disk is full. Free some space, then resume the run"
    elif code == sqlite3.SQLITE_READONLY or number in (errno.EROFS, errno.EACCES, errno.EPERM):
        what = "is read-only. Make it and its folder writable, or name another store"
    elif code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        what = f"is corrupt, or is not a store ({error}). Restore it from a backup, or name another store"
    elif code == sqlite3.SQLITE_IOERR:
        what = f"cannot be used ({error}). Check whether the disk is full or failing, then resume the run"
    elif code == sqlite3.SQLITE_TOOBIG or isinstance(error, OverflowError):
        what = f"cannot hold a value this large ({error})"
    elif is_busy(error):
        what = "stays locked by another process. End whatever holds it, then try again"
    else:
        what = f"cannot be used ({error}). Check its path and permissions, or name another store"
    return StoreError(f"The store {store} {what}.")
