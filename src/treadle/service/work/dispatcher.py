"""Gets each job started: by the engine, or without it while it is away or has stopped giving jobs.

The store records who is doing what, so `rate.concurrent` holds, and a job is done by one worker, either way.
"""

import asyncio
import contextvars
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from treadle.core.errors import StoreError
from treadle.service import logs
from treadle.service.context import ServiceContext
from treadle.stores.database import Connection
from treadle.stores.service import active_jobs
from treadle.stores.service.active_jobs import Job
from treadle.util.tasks import wait_until_set
from treadle.util.threads import preload

if TYPE_CHECKING:
    from treadle.service.work.engine import Engine

CHECK = 1.0  # seconds between checks on the engine
STUCK = 6  # checks in a row at which a job could have started and has not
RESTART = 30.0  # seconds without an engine, after one has failed
_RETRY = 0.25


class Dispatcher:
    def __init__(
        self,
        service: ServiceContext,
        location: str | None,
        worker: str,
        concurrency: int,
        perform: Callable[[Job], Awaitable[None]],
    ) -> None:
        self._service, self._database, self._leases = service, service.database, service.database.leases
        self._location, self._worker, self._concurrency = location, worker, concurrency
        self._perform, self._context = perform, contextvars.copy_context()
        self.tasks: dict[Job, asyncio.Task[None]] = {}  # being done here, or waiting for a place
        self.engine: Engine | None = None  # once it has started, and until it fails
        self._launched: Engine | None = None  # until it has been stopped
        self._direct = False  # jobs do not go through the engine
        self._fault: str | None = None  # of the engine
        self._unstarted: dict[Job, int] = {}  # given to the engine, with the checks that each has failed
        self._driving: Counter[str] = Counter()  # by agent
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # for a place, by agent
        self._freed = asyncio.Event()

    async def submit(self, job: Job) -> bool:
        """False if the same job is already queued or being done, or should be submitted again soon."""
        if self._direct:
            is_new = job not in self.tasks
            self._start(job)
            return is_new
        self._unstarted.setdefault(job, 0)
        if self.engine is None:
            return False
        try:
            return await self.engine.submit(job)
        except Exception as error:
            self._give_up(f"It cannot queue a job: {error!r}")
            return False

    def wake(self, job: Job) -> None:
        if self.engine is not None:
            self.engine.wake(job)

    def forget(self, job: Job) -> None:
        """It is no longer due."""
        self._unstarted.pop(job, None)

    async def run_engine(self) -> None:
        """Until it fails. DBOS is told its queues as it starts, so other queues take another engine too."""
        await self.stop_engine()
        self._fault, limits = None, self._limits()
        try:
            await preload("treadle.service.work.engine")
            from treadle.service.work.engine import Engine

            engine = self._launched = Engine(self._location, self._worker)
            await engine.start(self._service.registry.specs.values(), self._concurrency, self._do)
            if self._direct:
                await engine.drop_all_but(await self._active())
        except Exception as error:
            self._give_up(f"It cannot start: {error}")
        else:
            self.engine, self._direct, self._fault = engine, False, None
            self._unstarted.clear()
            self._service.metrics.engine.set(1)
            logs.info("worker.ready", worker=self._worker, agents=list(limits))
        while self._fault is None and self._limits() == limits:
            await asyncio.sleep(_RETRY)
        await self.stop_engine()
        if self._fault is not None:
            await asyncio.sleep(RESTART)

    async def stop_engine(self) -> None:
        self.engine = None
        if self._launched is not None:
            await self._launched.stop()
            self._launched = None

    async def check_engine(self) -> None:
        """Whatever is wrong, the sign is the same: a job is due and has room, and nobody starts it."""
        active = await self._active() if self._unstarted else set()
        driven, limits = Counter(job.agent for job in active if job.kind == "run"), self._limits()
        room = {
            agent: self._driving[agent] < self._concurrency and (most is None or driven[agent] < most)
            for agent, most in limits.items()
        }
        first: dict[tuple[str, str], Job] = {}  # of each queue; the others are only waiting their turn
        for job in self._unstarted:
            if job not in active and job not in self.tasks and (job.kind != "run" or room.get(job.agent)):
                first.setdefault((job.kind, job.agent), job)
        self._unstarted = dict.fromkeys(self._unstarted, 0) | {
            job: self._unstarted[job] + 1 for job in first.values()
        }
        if max(self._unstarted.values(), default=0) >= STUCK:
            if self.engine is None and not self._direct:  # as on a busy machine; it has not failed
                logs.info("engine.slow", detail="It is still starting. Work goes on without it until then.")
                self._go_direct()
            else:
                self._give_up("It does not start the jobs that are due.")
        for job in first.values():
            if self._unstarted.get(job) == STUCK // 2:  # it may only have lost this one
                await self.submit(job)

    def _give_up(self, why: str) -> None:
        if not self._direct:
            detail = f"{why} Work goes on without the engine, which is started again."
            logs.error("engine.failed", error=self._service.tree.scrub(detail))
        self._fault = why
        self._go_direct()

    def _go_direct(self) -> None:
        self.engine, self._direct = None, True
        self._service.metrics.engine.set(0)
        for job in list(self._unstarted):
            self._start(job)

    def _limits(self) -> dict[str, int | None]:
        return {name: agent.service.rate.concurrent for name, agent in self._service.registry.specs.items()}

    async def _active(self) -> Collection[Job]:
        return await self._database.read(lambda connection: active_jobs.every(connection, self._leases))

    async def _do(self, job: Job) -> None:
        await asyncio.wait([self._start(job)])

    def _start(self, job: Job) -> "asyncio.Task[None]":
        self.forget(job)
        if job not in self.tasks:
            self.tasks[job] = asyncio.create_task(self._hold(job), context=self._context.copy())
            self.tasks[job].add_done_callback(lambda _: self._ended(job))
        return self.tasks[job]

    def _ended(self, job: Job) -> None:
        del self.tasks[job]
        self._freed.set()
        self._service.wake_worker()

    async def _hold(self, job: Job) -> None:
        with self._service.progress.attempt(job.kind, id=job.id):
            if not await self._take(job):
                return
            self._driving[job.agent] += job.kind == "run"
            try:
                await self._perform(job)
            finally:
                self._driving[job.agent] -= job.kind == "run"
                await self._end(job)

    async def _take(self, job: Job) -> bool:
        """Waits for a place, and for the store. False if another worker has it, or this one is stopping."""
        async with self._queues[job.agent if job.kind == "run" else ""]:
            while not self._service.tree.shutting_down:
                self._freed.clear()
                if job.kind != "run" or self._driving[job.agent] < self._concurrency:
                    with suppress(StoreError):  # health tries the store itself
                        work = partial(self._try_taking, job)
                        if (taken := await self._database.write(work, sync=False, quick=True)) is not None:
                            return taken
                await wait_until_set(self._freed, _RETRY)
        return False

    def _try_taking(self, job: Job, connection: Connection) -> bool | None:
        agent = self._service.registry.specs.get(job.agent)
        most = agent.service.rate.concurrent if agent and job.kind == "run" else None
        if most is not None and not active_jobs.has_room(connection, self._leases, job.agent, most):
            return None
        return active_jobs.take(connection, self._leases, job, self._worker)

    async def _end(self, job: Job) -> None:
        """A worker that is stopping does not wait for the store, since its rows will count no longer."""
        work = partial(active_jobs.end, job=job, worker=self._worker)
        while True:
            with suppress(StoreError):
                return await self._database.write(work, sync=False, quick=True)
            if self._service.tree.shutting_down:
                return None
            await asyncio.sleep(_RETRY)
