"""How a driver waits: for its calls and for slow work, and all the while for mail, a cancel or a fault."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from treadle.core.errors import RunLost
from treadle.runtime.journal import Journal
from treadle.util import tasks

T = TypeVar("T")


class Supervisor:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.aborted = False  # whoever awaited the driver was cancelled
        self.calls: set[asyncio.Task[None]] = set()
        self.woken = asyncio.Event()  # a call ended, mail came, or the driver was interrupted
        self._fetches: set[asyncio.Task[None]] = set()  # of mail
        self._fetching, self._fetch_is_due = asyncio.Lock(), False
        self._fault: BaseException | None = None  # of the store, in a call or a fetch
        self._waiting: asyncio.Timeout | None = None  # the wait that `_interrupt` cuts short
        self._ends_at_mail = False  # any mail ends that wait, and not only a cancel

    @property
    def told_to_stop(self) -> bool:
        return self.aborted or self._journal.has_cancel()

    def abort(self) -> None:
        self.aborted = True
        self._interrupt()

    def start(self, call: Callable[[], Awaitable[None]]) -> None:
        self._spawn(call, self.calls)

    async def join(self) -> None:
        if not (self._journal.mail or self._fault):
            await self.woken.wait()
        self._raise_fault()

    async def end_calls(self) -> None:
        if calls := self.calls:
            self.calls = set()
            await tasks.stop(calls)

    def leave(self, call: asyncio.Task[None]) -> None:
        """Go on without a call whose tool will not stop."""
        tasks.leave(call)
        self.calls.discard(call)
        self.woken.set()

    async def interruptibly(
        self, work: Awaitable[T], seconds: float | None = None, *, ends_at_mail: bool = False
    ) -> T | None:
        """The work's result, or None if the time passed or the run was told to stop first."""
        scope, result = asyncio.timeout(0 if self.told_to_stop else seconds), None
        try:
            async with scope:
                self._waiting, self._ends_at_mail = scope, ends_at_mail
                result = await work
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._waiting = None
        self._raise_fault()
        return result

    def on_mail(self) -> None:
        if self._journal.stored and not self._fetch_is_due:
            self._fetch_is_due = True
            self._spawn(self._fetch, self._fetches)

    async def _fetch(self) -> None:
        """One fetch takes all the mail that came while the one before it ran."""
        async with self._fetching:
            self._fetch_is_due = False
            await self._journal.commit(fetch=True)
        if self._journal.has_cancel() or (self._ends_at_mail and self._journal.mail):
            self._interrupt()

    def _spawn(self, work: Callable[[], Awaitable[None]], among: set[asyncio.Task[None]]) -> None:
        if not (task := asyncio.create_task(self._supervise(work, among))).done():  # an eager task may be
            among.add(task)

    async def _supervise(self, work: Callable[[], Awaitable[None]], among: set[asyncio.Task[None]]) -> None:
        """The task wakes the driver itself, since a done callback would take the loop one more pass."""
        task = asyncio.current_task()
        try:
            await work()
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as fault:
            self._fault = self._fault or fault
            self._interrupt()
        finally:
            among.discard(task)
            self.woken.set()

    def _interrupt(self) -> None:
        self.woken.set()
        if self._waiting is not None and not self._waiting.expired():
            self._waiting.reschedule(0)

    def _raise_fault(self) -> None:
        if self._fault is not None:
            raise self._fault
        if not self._journal.held:
            run = self._journal.state.run
            raise RunLost(f"The journal of run {run} could not be written, so its driver stopped.")
