"""Following a run to its outcome: its journal from the store, and its deltas if this process drives it."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from itertools import groupby
from typing import Any, Self

from msgspec.structs import replace

from treadle.core.events import Asking, Delta, Resumed, Retrying, Said, Stopped, Vetoed
from treadle.core.outcomes import Outcome, Waiting
from treadle.core.summary import Summary
from treadle.runtime.context import TreeContext, Update
from treadle.service import draft_filter
from treadle.service.errors import Unavailable
from treadle.stores import journal, queued_messages
from treadle.stores.database import Connection
from treadle.stores.store import SqlStore
from treadle.util.tasks import wait_until_set

_MOST_OPEN = 500  # subscriptions at once
_BUFFER = 1000  # updates for each. A slow subscriber loses deltas, and reads the rest from the store.
_REMEMBERED = 1000  # runs whose reply so far is kept for a subscriber who comes in the middle of it
POLL = 0.25  # seconds
KEEP_ALIVE = 15.0


class Subscriptions:
    """Hands the updates that this process makes to the open subscriptions."""

    def __init__(self, store: SqlStore, tree: TreeContext) -> None:
        self.store, self.tree = store, tree
        self.by_run: dict[str, list[Subscription]] = {}
        self._replies: dict[str, list[Update]] = {}  # by run: its last event, and the reply since

    def publish(self, update: Update) -> None:
        self._remember(update)
        for subscription in self.by_run.get(update.run, ()):
            subscription.put(update)

    def _remember(self, update: Update) -> None:
        replies, run, event = self._replies, update.run, update.event
        if update.seq is not None:
            replies.pop(run, None)
            if not isinstance(event, Stopped):
                replies[run] = [update]
            if len(replies) > _REMEMBERED:  # a run that is paused or taken over never stops here
                del replies[next(iter(replies))]
        elif run in replies and isinstance(event, Delta):
            replies[run].append(update)
        elif run in replies and isinstance(event, Asking | Retrying):
            replies[run][1:] = [update]

    def reply_so_far(self, run: str, after: int) -> Iterator[Update]:
        """After the event that it follows, so that it waits its turn. Its deltas are joined."""
        updates = self._replies.get(run, [])
        if len(updates) > 1 and (updates[0].seq or 0) >= after:
            for thought, group in groupby(updates, lambda each: getattr(each.event, "thought", None)):
                some = list(group)
                text = "".join(each.event.text for each in some if isinstance(each.event, Delta))
                yield from some if thought is None else [replace(some[0], event=Delta(text, thought))]

    def subscribe(
        self,
        run: Summary,
        after: int = 0,
        *,
        stay: bool = False,
        drafts: bool = True,
        message: str | None = None,
    ) -> "Subscription":
        if sum(map(len, self.by_run.values())) >= _MOST_OPEN:
            raise Unavailable(f"{_MOST_OPEN} streams are already open. Close some, or poll the run instead.")
        return Subscription(self, run, max(after, 0), stay, drafts, message)


class Subscription:
    """One run's updates, until it is at rest or the service stops. With `stay`, only the latter ends them.

        with subscription:
            async for update in subscription: ...
        subscription.outcome()

    It may be used again, as after a decision, and goes on from where it was. With the id of a `message`, it
    leaves out what comes of the conversation's other messages.
    """

    def __init__(
        self, source: Subscriptions, run: Summary, after: int, stay: bool, drafts: bool, message: str | None
    ) -> None:
        self._source, self._run, self._stay, self._drafts = source, run, stay, drafts
        self._message = message
        self._seen = after  # events of the journal
        self._heard = False  # whether the message is among those
        self._stopped: Stopped | None = None  # the last of those since the message, unless the run went on
        self._buffer: deque[Update] = deque(maxlen=_BUFFER)
        self._arrived = asyncio.Event()
        self._outcome: Outcome[Any] | None = None
        self._began = False

    def __enter__(self) -> Self:
        if not self._began:
            self._buffer.extend(self._source.reply_so_far(self._run.run, self._seen))
        self._began = True
        self._source.by_run.setdefault(self._run.run, []).append(self)
        return self

    def __exit__(self, *_: object) -> None:
        by_run, run = self._source.by_run, self._run.run
        by_run[run].remove(self)
        if not by_run[run]:
            del by_run[run]

    def put(self, update: Update) -> None:
        self._buffer.append(update)
        self._arrived.set()

    async def __aiter__(self) -> AsyncIterator[Update]:
        async for update in self.with_keep_alive():
            if update is not None:
                yield update

    async def after(self, send: Callable[[], Awaitable[object]]) -> AsyncGenerator[Update, None]:
        """Send a message, and return the updates from there on. It listens first, so as to miss no delta."""

        async def updates() -> AsyncGenerator[Any, None]:
            with self:
                await send()
                yield None
                async for update in self:
                    yield update

        await anext(begun := updates())
        return begun

    async def with_keep_alive(self) -> AsyncIterator[Update | None]:
        """The same, with a None now and then, at which an interface can show that its connection is alive."""
        self._outcome, kept_alive = None, time.monotonic()
        while True:
            async for update in self._catch_up():
                if shown := update if self._drafts else draft_filter.update(update):
                    yield shown
            if self._outcome is not None or self._source.tree.shutting_down:
                return
            if time.monotonic() - kept_alive > KEEP_ALIVE:
                kept_alive = time.monotonic()
                yield None
            await wait_until_set(self._arrived, POLL)
            self._arrived.clear()

    def outcome(self) -> Outcome[Any]:
        """Once the updates have ended. Raises `Unavailable` if the service stopped before the run did."""
        if self._outcome is None:
            raise Unavailable(f"The service is stopping. Run {self._run.run} goes on when it is back.")
        return self._outcome

    async def _catch_up(self) -> AsyncIterator[Update]:
        """The updates so far. If they are the last, this sets the outcome."""
        store, run = self._source.store, self._run.run
        if self._message is not None:
            async for update in self._of_message(self._message):
                yield update
            return
        length, at_rest = await store.status(run)
        async for update in self._new(length):
            yield update
        if at_rest and not self._stay:
            summary = await store.summary(run)  # it has no outcome if it has just been continued
            self._outcome = (summary if self._drafts else draft_filter.summary(summary)).outcome

    async def _of_message(self, message: str) -> AsyncIterator[Update]:
        """After a wait it asks the store again, since what follows may be the next message's."""
        run = self._run.run

        def look(connection: Connection) -> tuple[queued_messages.Part | None, int, bool]:
            return queued_messages.part_of(connection, run, message), *journal.status(connection, run)

        while True:
            part, length, at_rest = await self._source.store.database.read(look, quick=True)
            if part is None:
                return
            if self._seen < part.after:
                self._seen = part.after
                while self._buffer and (self._buffer[0].seq or 0) <= part.after:
                    self._buffer.popleft()
            end = part.until or (length if at_rest else math.inf)
            stop = self._stopped.outcome if self._stopped else None
            if stop is not None and (self._seen >= end or not isinstance(stop, Waiting)):
                self._outcome = stop if self._drafts else draft_filter.outcome(stop)
                return
            async for update in self._new(length):
                yield update
                self._heard |= isinstance(update.event, Said | Vetoed)
                if self._heard and isinstance(update.event, Stopped):
                    self._stopped = update.event
                    break
                if isinstance(update.event, Resumed):
                    self._stopped = None
            else:
                return

    async def _new(self, length: int) -> AsyncIterator[Update]:
        """What this process has published, and then whatever more a journal of this length has."""
        run = self._run
        for update in self._buffered():
            yield update
        for event in await self._source.store.events(run.run, self._seen) if length > self._seen else ():
            self._seen += 1
            yield Update(run.run, run.agent, len(run.ancestors), event, self._seen)

    def _buffered(self) -> Iterator[Update]:
        """Those that come next with no gap. The store has the events of the rest."""
        buffer = self._buffer
        seen = [place for place, each in enumerate(buffer, 1) if each.seq and each.seq <= self._seen]
        for _ in range(max(seen, default=0)):
            buffer.popleft()  # a delta must not come after the reply that it was part of
        while buffer and buffer[0].seq in (None, self._seen + 1):
            self._seen = buffer[0].seq or self._seen
            yield buffer.popleft()
