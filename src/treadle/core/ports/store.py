"""A store keeps journals. It is shared by threads, event loops and processes.

Only the driver that holds a run's lease appends to it. Everyone else posts mail (a message, a decision,
a cancel), which that driver, or the next one, moves into the journal.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from treadle.core.events import Event, Started
from treadle.core.messages import Usage
from treadle.core.outcomes import Request
from treadle.core.setup import Limits
from treadle.core.summary import Summary

Among = Callable[[Summary], bool]  # given the root of a tree: whether a prefix may stand for an id in it
OutcomeName = Literal["running", "waiting", "done", "failed", "incomplete", "limit", "refused", "cancelled"]


class Lease(Struct, frozen=True):
    """One driver's hold on one run. Each claim has a new token."""

    run: str
    token: str


class Mail(Struct, frozen=True):
    id: int
    event: Event


class Query(Struct, frozen=True):
    """Which runs to list, newest first."""

    agent: str | None = None
    outcome: str | None = None  # an outcome's name, or "running" for none yet
    search: str | None = None  # every word occurs in the run's journal, or a descendant's
    since: float | None = None  # created at or after
    until: float | None = None  # created before
    limit: int = 50
    offset: int = 0
    labels: dict[str, str] | None = None  # it has all of these


def memory_scope(agent: str, scope: str | None) -> str:
    """Whose notes a run has. The prefixes keep a caller's scope from being taken for an agent's."""
    return f"agent:{agent}" if scope is None else f"key:{scope}"


class Memory(Protocol):
    """The notes of one scope. Saving under an old key replaces its note."""

    async def save(self, key: str, text: str) -> None: ...

    async def search(self, query: str, limit: int = 10) -> list[tuple[str, str]]:
        """Keys and notes, best match first. A blank query gives the latest."""

    async def forget(self, key: str) -> bool: ...


class Place(Protocol):
    """In the line of those who want to drive one run."""

    async def is_first(self) -> bool: ...

    async def wait(self) -> None:
        """Keep the place, and pause before the next try."""


class Store(Protocol):
    """Every method may raise `StoreError`."""

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that hold it, if any, including those that may appear later."""

    async def begin(self, events: Sequence[Event], summary: Summary) -> Lease | None:
        """Record a run and claim it in one step. None, and no change, if the id exists."""

    async def claim(self, run: str) -> tuple[Lease, Sequence[Mail]]:
        """Take a run whose driver is gone or dead. Raises `RunBusy` or `NotFound`."""

    async def append(
        self,
        lease: Lease,
        seq: int,
        events: Sequence[Event],
        summary: Summary,
        *,
        taken: Sequence[int] = (),
        sync: bool = True,
        release: bool = False,
    ) -> Sequence[Mail]:
        """In one transaction: add `events` after the first `seq`, drop `taken` mail, and return the rest.

        Raises `RunLost` unless the lease still holds and the journal has exactly `seq` events.
        Without `sync` the write survives a crash of the process, but perhaps not a power cut.
        `release` gives up the lease, but only when no mail is left, so that none is stranded.
        """

    async def release(self, lease: Lease) -> None:
        """Give up a lease whatever the mail. Never raises: it is void even if nothing can be written."""

    async def post(self, mail: Mapping[str, Event]) -> None:
        """Durably leave one event for each of these runs, all or none.

        A `Decided` closes its request in the same transaction, or raises `NotFound`, `Expired` or
        `AlreadyDecided`.
        """

    def watch(self, run: str, wake: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `wake` on this event loop soon after `run` gets mail from any process."""

    def waiting_line(self, run: str) -> AbstractAsyncContextManager[Place]:
        """Join the line for a run, which need not exist yet."""

    async def status(self, run: str) -> tuple[int, bool]:
        """The length of a run's journal, and whether it has an outcome and no mail or queued message."""

    async def may_add_message(self, run: str, agent: str) -> bool:
        """False while a service has yet to answer earlier messages of this conversation.

        If no service will, those that are queued become mail, so that the next driver hears them first.
        """

    async def start(self, run: str) -> Started:
        """A journal's first event, without reading the rest. Raises `NotFound`."""

    async def events(self, run: str, after: int = 0) -> list[Event]:
        """The journal, without its first `after` events. Raises `NotFound`."""

    async def summary(self, prefix: str, among: Among | None = None) -> Summary:
        """The run with this id, or else the only one whose generated id starts so. Raises `NotFound`.

        A prefix has at least 4 characters. Trees that `among` leaves out neither match it nor are mentioned.
        """

    async def runs(self, query: Query) -> list[Summary]:
        """Root runs."""

    async def descendants(self, run: str) -> list[Summary]:
        """Every run below this one, oldest first."""

    async def request(self, prefix: str, among: Among | None = None) -> Request:
        """The request, open or not, found as `summary` finds a run. Raises `NotFound`."""

    async def inbox(self, limit: int = 200, offset: int = 0) -> list[Request]:
        """Requests that are open and have not expired, oldest first."""

    async def still_open(self, among: Sequence[Request]) -> list[Request]:
        """Those that nobody has decided, whether or not their journals know yet."""

    async def driven(self, run: str) -> bool:
        """Whether a live driver holds the run."""

    async def journals(self, run: str) -> dict[str, list[Event]]:
        """The journals of a run and then its descendants, as of one moment. Raises `NotFound`."""

    async def due(self, agents: Sequence[str] | None = None, limit: int = 100) -> list[Summary]:
        """Root runs of these agents, or of all, that need a driver and have no live one, oldest first.

        A run needs one if it has mail, has no outcome and is not deferred, or waits for a time that has come.
        """

    async def prune(self, before: float, *, dry_run: bool = False) -> list[str]:
        """Delete the trees of runs that last changed before this time, and return their roots.

        A tree stays if any of its runs is waiting, has no outcome, has mail or is being driven, and
        while a service has yet to deliver its answer.
        """

    async def delete(self, roots: Sequence[str]) -> None:
        """Delete these trees as they stand, with all that they asked for or had yet to send."""

    async def forget(self, scope: str) -> int:
        """Delete the notes of a scope, and return how many they were."""

    async def wipe(self) -> None:
        """Leave nothing in `files` of what `delete` and `forget` have removed, in any process."""

    async def open_batch(self, digest: str, new: str) -> str:
        """The name of the open batch with this digest. If there is none, `new` becomes that."""

    async def close_batch(self, digest: str, name: str) -> None: ...

    async def set_batch_budget(self, key: str, limits: Limits | None, used: Usage) -> None:
        """Keep the tokens and cost of a batch's latest attempt. None says that it has come to an end."""

    async def charge_batch(self, key: str, usage: Usage) -> Usage | None:
        """Add to what a batch has used, and return the tokens and cost so far. None if it has no budget."""

    async def batch_budget(self, key: str) -> Limits | None:
        """Every batch that is unfinished has one, though it may limit nothing."""

    async def expired_folders(self, now: float) -> list[tuple[str, str]]:
        """Runs that ended over `keep` ago or were deleted, each with the folder that was made for it."""

    async def settle_folder(self, run: str, retry_at: float | None = None) -> None:
        """Forget a run's folder, or with `retry_at` leave it until then."""

    async def rebuild(self, summarise: Callable[[Sequence[Event]], Summary]) -> int:
        """Derive summaries and requests from the journals again. Returns the number of runs."""

    def memory(
        self, scope: str, source: Callable[[], str] = str, warn: Callable[[], None] | None = None
    ) -> Memory:
        """A note is marked if `source` names one as it is saved. `warn` is called when one is found."""

    async def mark_untrusted(self, path: str, *, steered: bool = False) -> None:
        """This file or folder may hold untrusted text from now on. If `steered`, its writer had read some."""

    async def unmark_untrusted(self, folder: str) -> None:
        """The folder is gone, with all that was in it."""

    async def is_untrusted(self, path: str, *, steered: bool = False) -> bool:
        """Whether it is marked so, or is inside a folder that is, or holds anything that is."""
