"""What the journal needs from a database. Its logic is written once, as plain functions of a `Connection`."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from treadle.core.ports.store import Lease

T = TypeVar("T")
Row = tuple[Any, ...]


class Connection(Protocol):
    """An open transaction. SQL must suit both databases, and marks its parameters with `?`."""

    def run(self, sql: str, *values: object) -> list[Row]: ...

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...

    def lock(self, table: str) -> None:
        """Keep other writers out of a table until this transaction ends."""

    def has(self, table: str) -> bool:
        """A read-only store of an older format lacks the tables of later migrations."""

    def contains(self, column: str) -> str:
        """The SQL test for whether a column of bytes has the next parameter in it."""


Work = Callable[[Connection], T]


class Leases(Protocol):
    """Knows which tokens belong to live drivers."""

    held: set[str]  # by this process

    def token(self) -> str:
        """A new token: a nonce, the pid and the host, and perhaps more, with spaces between."""

    def hold(self, connection: Connection, token: str) -> None: ...

    def alive(self, connection: Connection, token: str) -> bool: ...

    def holder_key(self, token: str) -> str:
        """Equal for tokens that are alive or dead together, so that one check covers them all."""

    def drop(self, token: str) -> None:
        """Forget a token that no run holds."""

    async def revoke(self, lease: Lease) -> None:
        """Invalidate a token that a run may still hold. Never raises."""


class Database(Protocol):
    """Work runs in one transaction, and may be tried again, so it has no other effect that cannot repeat.

    `quick` promises that the work touches a few small rows, so it may run on the event loop.
    A write that is cancelled has wholly happened, or never will, by the time its caller sees the cancel.
    Reads never take all the threads, so a write does not wait for one.
    """

    name: str  # fit to show: it holds no password
    files: tuple[Path, ...]

    @property
    def leases(self) -> Leases: ...

    async def write(self, work: Work[T], *, sync: bool = True, quick: bool = False) -> T: ...

    async def read(self, work: Work[T], *, quick: bool = False) -> T:
        """The work sees one snapshot."""

    def write_blocking(self, work: Work[T]) -> T: ...

    def read_blocking(self, work: Work[T], cancelled: threading.Event | None = None) -> T:
        """Once `cancelled` is set, it gives up waiting for the database."""

    async def shrink(self) -> None:
        """Give back the space of deleted rows."""

    def turn_to_wipe(self, cancelled: threading.Event) -> AbstractContextManager[None]:
        """Waits until no other process is wiping, and keeps them from it."""

    def wipe_blocking(self, cancelled: threading.Event) -> None:
        """Leave nothing of deleted rows in `files`."""

    def close(self) -> None:
        """Close the connections. They open again when they are needed."""


def lock_run(connection: Connection, run: str) -> bool:
    """Until the transaction ends, nobody writes to the run or deletes it. False if it does not exist."""
    return bool(connection.run("UPDATE runs SET seq = seq WHERE id = ? RETURNING 1", run))


def count_post(connection: Connection, run: str) -> tuple[int, int]:
    """The next number for what is posted to a run, and the length of its journal."""
    sql = "UPDATE runs SET posted = posted + 1 WHERE id = ? RETURNING posted, seq"
    [(number, length)] = connection.run(sql, run)
    return number, length


def placeholders(values: Sequence[object]) -> str:
    """The parameter list for `IN`."""
    return f"({', '.join('?' * len(values))})"


def batches(values: Sequence[T], size: int = 500) -> Iterable[Sequence[T]]:
    return (values[start : start + size] for start in range(0, len(values), size))


def bounded(count: int) -> int:
    """A limit or an offset that both databases accept, and read alike."""
    return min(max(count, 0), 2**62)
