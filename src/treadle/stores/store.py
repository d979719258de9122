"""The `Store` protocol over any `Database`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import TypeVar

from treadle.core.closure import Closure, closure_of, not_recorded
from treadle.core.errors import AlreadyDecided, Expired
from treadle.core.events import Decided, Event, Started
from treadle.core.messages import Usage
from treadle.core.outcomes import Request
from treadle.core.ports.store import Among, Lease, Mail, Memory, Place, Query
from treadle.core.setup import Limits
from treadle.core.summary import Summary
from treadle.stores import (
    codec,
    folders,
    journal,
    listing,
    maintenance,
    open_batches,
    pending_outcomes,
    queued_messages,
    requests,
    search_index,
    untrusted_files,
)
from treadle.stores.database import Connection, Database, Work, lock_run
from treadle.stores.erasure import Eraser
from treadle.stores.journal import JournalEntry
from treadle.stores.notes import Notes
from treadle.stores.search import Search
from treadle.stores.service import pauses, served, workers
from treadle.stores.threads import Threads
from treadle.stores.waiting_line import WaitingLines
from treadle.stores.watch import Watchers
from treadle.util import clock, words

T = TypeVar("T")

_QUICK = 200_000  # bytes that may be hashed and written on the event loop


class SqlStore:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._leases = database.leases
        self._watchers = Watchers(database)
        self._lines = WaitingLines(database)
        self._search = Search(database)
        self._eraser = Eraser(database)
        self._packers = Threads(2)

    def __repr__(self) -> str:
        return f"<store {self.database.name}>"

    @property
    def files(self) -> tuple[Path, ...]:
        return self.database.files

    def close(self) -> None:
        self.database.close()

    async def check(self) -> None:
        """Raises `StoreError` unless the database answers."""
        await self.database.read(lambda connection: connection.run("SELECT 1"), quick=True)

    async def begin(self, events: Sequence[Event], summary: Summary) -> Lease | None:
        entry, quick = await self._entry(events, summary)
        lease = Lease(summary.run, self._leases.token())

        def begin(connection: Connection) -> Lease | None:
            if not journal.create(connection, entry, lease.token):
                return None
            self._leases.hold(connection, lease.token)
            return lease

        return await self._acquire(lease, begin, quick)

    async def claim(self, run: str) -> tuple[Lease, Sequence[Mail]]:
        lease = Lease(run, self._leases.token())
        return lease, await self._acquire(
            lease, lambda connection: journal.claim(connection, self._leases, lease), True
        )

    async def _acquire(self, lease: Lease, work: Work[T], quick: bool) -> T:
        try:
            # Unsynced: no effect follows until a synced append, which makes all before it durable too.
            return await self.database.write(work, sync=False, quick=quick)
        except BaseException:
            await self.release(lease)
            raise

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
        entry, quick = await self._entry(events, summary)

        def append(connection: Connection) -> list[Mail]:
            if lease.token not in self._leases.held:
                raise journal.lost(lease.run)
            return journal.append(connection, lease, seq, entry, taken, release)

        left = await self.database.write(append, sync=sync, quick=quick)
        if release and not left:
            self._leases.drop(lease.token)
        return left

    async def release(self, lease: Lease) -> None:
        if lease.token in self._leases.held:
            await self._leases.revoke(lease)

    async def post(self, mail: Mapping[str, Event]) -> None:
        try:
            ids = await self.database.write(lambda connection: journal.post(connection, mail))
        except (AlreadyDecided, Expired) as error:
            late = next(each for each in mail.values() if isinstance(each, Decided))
            closure = await self.closure(request := await self.request(late.request))
            said = (
                error,
                closure and words.closed(closure),
                late.decision and not_recorded(late.decision.verb),
            )
            advice = f"`treadle show {request.run}` tells how its run stands."
            raise type(error)(" ".join([*(str(each) for each in said if each), advice])) from None
        self._watchers.notify(ids)

    def watch(self, run: str, wake: Callable[[], None]) -> AbstractContextManager[None]:
        return self._watchers.watch(run, wake)

    def waiting_line(self, run: str) -> AbstractAsyncContextManager[Place]:
        return self._lines.join(run)

    async def may_add_message(self, run: str, agent: str) -> bool:
        def release(connection: Connection) -> None:
            if lock_run(connection, run):
                queued_messages.release(connection, run)

        _, at_rest = await self.status(run)
        if at_rest:
            return True
        if await self.is_served(agent) and not await self.is_paused(agent):
            return False
        await self.database.write(release, sync=False, quick=True)
        return True

    async def start(self, run: str) -> Started:
        return await self.database.read(lambda connection: journal.start(connection, run))

    async def events(self, run: str, after: int = 0) -> list[Event]:
        return await self.database.read(lambda connection: journal.events(connection, run, after))

    async def journals(self, run: str) -> dict[str, list[Event]]:
        def journals(connection: Connection) -> dict[str, list[Event]]:
            tree = [run, *(summary.run for summary in listing.descendants(connection, run))]
            return {each: journal.events(connection, each) for each in tree}

        return await self.database.read(journals)

    async def summary(self, prefix: str, among: Among | None = None) -> Summary:
        return await self.database.read(
            lambda connection: listing.summary(connection, prefix, among), quick=True
        )

    async def runs(self, query: Query) -> list[Summary]:
        if query.search and query.search.strip():
            return await self._search.runs(query)
        return await self.database.read(lambda connection: listing.runs(connection, query))

    async def update_index(self) -> None:
        """Add to the search index whatever it lacks. A search is right without this, only slower."""
        await self._search.update_index()

    async def descendants(self, run: str) -> list[Summary]:
        return await self.database.read(lambda connection: listing.descendants(connection, run))

    async def request(self, prefix: str, among: Among | None = None) -> Request:
        return await self.database.read(
            lambda connection: listing.request(connection, prefix, among), quick=True
        )

    async def inbox(self, limit: int = 200, offset: int = 0) -> list[Request]:
        return await self.database.read(lambda connection: requests.inbox(connection, limit, offset))

    async def still_open(self, among: Sequence[Request]) -> list[Request]:
        """A journal learns of a decision only when its run is next driven, and the store knows at once."""
        return await self.database.read(
            lambda connection: [each for each in among if requests.is_open(connection, each.id)]
        )

    async def closure(self, request: Request) -> Closure | None:
        """How, when and by whom it was closed. None while it is open."""

        def closure(connection: Connection) -> Closure | None:
            if requests.is_open(connection, request.id):
                return None
            mail = [each.event for each in journal.mail(connection, request.run)]
            above = listing.summary(connection, request.run).ancestors
            root = journal.events(connection, above[0]) if above else []
            return closure_of(request, journal.events(connection, request.run), mail, root, clock.now())

        return await self.database.read(closure)

    async def status(self, run: str) -> tuple[int, bool]:
        def status(connection: Connection) -> tuple[int, bool]:
            length, at_rest = journal.status(connection, run)
            return length, at_rest and not queued_messages.any_waiting(connection, run)

        return await self.database.read(status, quick=True)

    async def driven(self, run: str) -> bool:
        return await self.database.read(
            lambda connection: journal.driven(connection, self._leases, run), quick=True
        )

    async def is_served(self, agent: str) -> bool:
        """Whether a live `treadle serve` or `treadle worker` on this store has that agent."""
        live = await self.database.read(lambda connection: workers.live(connection, self._leases))
        return any(each.agent == agent for each in live)

    async def ever_served(self) -> list[str]:
        """The names of the agents that a service on this store has had."""
        return list(await self.database.read(served.files))

    async def is_paused(self, agent: str) -> bool:
        return agent in await self.database.read(pauses.read, quick=True)

    async def pause(self, agent: str | None) -> None:
        """None is every agent."""
        await self.database.write(lambda connection: pauses.pause(connection, agent))

    async def unpause(self, agent: str | None) -> None:
        await self.database.write(lambda connection: pauses.unpause(connection, agent, clock.now()))

    async def due(self, agents: Sequence[str] | None = None, limit: int = 100) -> list[Summary]:
        return await self.database.read(
            lambda connection: listing.due(connection, self._leases, agents, limit)
        )

    async def prune(self, before: float, *, dry_run: bool = False) -> list[str]:
        pruned = await maintenance.prune(self.database, before, dry_run)
        if not dry_run:
            await self.wipe()
        return pruned

    async def delete(self, roots: Sequence[str]) -> None:
        await self._eraser.delete(roots)

    async def forget(self, scope: str) -> int:
        return await self._eraser.forget(_scope_key(scope))

    async def wipe(self) -> None:
        await self._eraser.wipe()

    async def open_batch(self, digest: str, new: str) -> str:
        return await self.database.write(lambda connection: open_batches.open(connection, digest, new))

    async def close_batch(self, digest: str, name: str) -> None:
        await self.database.write(lambda connection: open_batches.close(connection, digest, name))

    async def set_batch_budget(self, key: str, limits: Limits | None, used: Usage) -> None:
        await self.database.write(lambda connection: open_batches.set_budget(connection, key, limits, used))

    async def charge_batch(self, key: str, usage: Usage) -> Usage | None:
        return await self.database.write(
            lambda connection: open_batches.charge(connection, key, usage), sync=False, quick=True
        )

    async def batch_budget(self, key: str) -> Limits | None:
        return await self.database.read(lambda connection: open_batches.budget(connection, key), quick=True)

    async def expired_folders(self, now: float) -> list[tuple[str, str]]:
        return await self.database.read(lambda connection: folders.expired(connection, now))

    async def settle_folder(self, run: str, retry_at: float | None = None) -> None:
        await self.database.write(lambda connection: folders.settle(connection, run, retry_at))

    async def kept(self, before: float) -> dict[str, maintenance.Reason]:
        return await maintenance.kept(self.database, before)

    async def dismiss(self, run: str) -> int:
        """Give up what a run has not delivered, so that it can be pruned. Returns how many messages."""
        return await self.database.write(lambda connection: pending_outcomes.dismiss(connection, run))

    async def rebuild(self, summarise: Callable[[Sequence[Event]], Summary]) -> int:
        rebuilt = await maintenance.rebuild(self.database, summarise)
        await self.database.write(search_index.clear)
        await self.update_index()
        return rebuilt

    async def mark_untrusted(self, path: str, *, steered: bool = False) -> None:
        await self.database.write(
            lambda connection: untrusted_files.mark(connection, path, steered), quick=True
        )

    async def unmark_untrusted(self, folder: str) -> None:
        await self.database.write(lambda connection: untrusted_files.unmark(connection, folder))

    async def is_untrusted(self, path: str, *, steered: bool = False) -> bool:
        return await self.database.read(
            lambda connection: untrusted_files.touches(connection, path, steered), quick=True
        )

    def memory(
        self, scope: str, source: Callable[[], str] = str, warn: Callable[[], None] | None = None
    ) -> Memory:
        return Notes(self.database, _scope_key(scope), source, warn)

    async def _entry(self, events: Sequence[Event], summary: Summary) -> tuple[JournalEntry, bool]:
        """What to record, and whether it is small."""
        journalled, summed = codec.encode(events), codec.encode(summary)

        def pack() -> JournalEntry:
            return journal.pack_entry(events, summary, journalled, summed)

        if len(journalled) + len(summed) <= _QUICK:
            return pack(), True
        return await self._packers.run(lambda _: pack()), False


def _scope_key(scope: str) -> str:
    """A digest, so that a scope of any length or characters is a key, and no two are the same."""
    return codec.digest(scope.encode(errors="surrogatepass"))
