"""The worker: it polls the store, does the jobs that the engine gives it, and drains when it stops."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import ClassVar

from treadle.config.spec import AgentSpec
from treadle.core.errors import ConfigError, StoreError
from treadle.core.ports.store import Lease
from treadle.runtime import workspaces
from treadle.service import logs, steering
from treadle.service.context import ServiceContext
from treadle.service.delivery import sending
from treadle.service.loops import POLL
from treadle.service.triggers import schedule
from treadle.service.work import awaited_events, drive_run, malloc, on_outcome
from treadle.service.work.dispatcher import CHECK, Dispatcher
from treadle.service.work.scheduler import Scheduler
from treadle.stores import pending_outcomes
from treadle.stores.database import Connection
from treadle.stores.service import served, workers
from treadle.stores.service.active_jobs import Job
from treadle.util import clock
from treadle.util.threads import in_thread

RECOVER = 2.0  # seconds between checks for jobs that nobody is doing
SLACK = 1.0  # seconds between checks for messages whose request has been settled
CLEAN_UP = 30.0
STORE_PATIENCE = 3600.0  # seconds for which a driver keeps its calls and results while the store fails
_STOP_TIMEOUT = 5.0  # for each last step of stopping, in case the database is gone

# What does each kind of job. `scheduler.py` says which are due.
JOBS: dict[str, Callable[[ServiceContext, AgentSpec, str], Awaitable[None]]] = {
    "run": drive_run.drive,
    "timer": schedule.fire,
    "delivery": lambda service, agent, id: service.sender.attempt(agent, id),
}


class Worker:
    _running: ClassVar[bool] = False

    def __init__(self, service: ServiceContext, engine_location: str | None, concurrency: int) -> None:
        self.id = os.urandom(8).hex()
        self._service, self._database, self._progress = service, service.database, service.progress
        self._agents: dict[str, AgentSpec] = {}  # as last registered
        self._token, self._since = service.database.leases.token(), clock.now()
        self._dispatcher = Dispatcher(service, engine_location, self.id, concurrency, self._perform)

    async def start(self) -> None:
        """Returns once the agents count as served. The engine takes longer, and nothing waits for it."""
        if Worker._running:
            raise ConfigError("This process already runs a service. Give that one all the agents.")
        await self.register_agents()
        Worker._running, self._service.tree.store_patience = True, STORE_PATIENCE
        self._start_loops()

    async def register_agents(self) -> None:
        """Those of the registry, if a reload has changed it."""
        registry = self._service.registry
        if (agents := registry.specs) is self._agents:
            return
        files = dict.fromkeys(agents, "") | {each.name: str(path) for path, each in registry.files.items()}

        def register(connection: Connection) -> None:
            now = clock.now()
            workers.register(connection, self._database.leases, self.id, self._token, list(agents), now)
            served.record(connection, files)
            for name in sorted(agents):
                schedule.register(connection, agents[name], now)

        await self._database.write(register)
        self._agents = agents

    async def stop(self, seconds: float, loops: set["asyncio.Task[None]"]) -> None:
        """Running calls get this long to finish. Every run is left as another driver can take it.

        `loops` have just been cancelled.
        """
        jobs = self._dispatcher.tasks.values()
        closing = asyncio.create_task(self._stop_engine(loops))
        deadline = time.monotonic() + seconds
        while jobs and time.monotonic() < deadline and not self._service.skip_drain:
            await asyncio.wait(list(jobs), timeout=0.1)
        self._service.tree.store_patience = 0
        for job in jobs:
            job.cancel()
        await asyncio.wait([closing, *jobs], timeout=2 * _STOP_TIMEOUT)
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT):
                await self._database.write(lambda connection: workers.remove(connection, {self.id}))
        await self._database.leases.revoke(Lease("", self._token))
        Worker._running = False

    async def _stop_engine(self, loops: set["asyncio.Task[None]"]) -> None:
        await asyncio.wait(loops)
        await self._dispatcher.stop_engine()

    def _start_loops(self) -> None:
        scheduler, loops = Scheduler(self._service, self._dispatcher), self._service.loops
        loops.every(POLL, "engine", self._dispatcher.run_engine)
        loops.poll("runs", scheduler.submit_runs)
        loops.poll("timers and deliveries", scheduler.submit_timers_and_deliveries)
        loops.poll("outcomes", self._act_on_outcomes)
        loops.every(SLACK, "Slack messages", self._update_slack)
        loops.poll("commands", lambda: steering.answer_commands(self._service, self.id))
        loops.every(RECOVER, "agents", self._retry_registering)
        loops.every(CHECK, "stuck jobs", self._dispatcher.check_engine)
        loops.every(RECOVER, "recovery", self._recover_dead_workers)
        loops.every(CLEAN_UP, "finished jobs", self._drop_finished)
        loops.every(CLEAN_UP, "old events", lambda: awaited_events.prune(self._service))
        loops.every(RECOVER, "workspaces", lambda: workspaces.remove_expired(self._service.tree))
        loops.every(CLEAN_UP, "erasure", self._service.store.wipe)  # one that a restart cut short
        loops.every(CLEAN_UP, "memory", lambda: in_thread(malloc.trim))

    async def _act_on_outcomes(self) -> None:
        if not (names := list(self._service.registry.specs)):
            return
        for pending in await self._database.read(
            lambda connection: pending_outcomes.oldest(connection, names, 200)
        ):
            with self._progress.attempt("outcome", run=pending.run):
                await on_outcome.act_on(self._service, pending)
                self._service.wake_worker()
            self._progress.moved()

    async def _update_slack(self) -> None:
        if await sending.update_slack(self._database, self._service.registry.specs):
            self._service.wake_worker()

    async def _perform(self, job: Job) -> None:
        agent = self._service.registry.specs.get(job.agent)
        if agent is not None and not self._service.tree.shutting_down:
            await JOBS[job.kind](self._service, agent, job.id)

    async def _retry_registering(self) -> None:
        async with self._service.reloading:
            await self.register_agents()

    async def _drop_finished(self) -> None:
        self._progress.forget_old_failures()
        if (engine := self._dispatcher.engine) is not None:
            await engine.drop_finished()

    async def _recover_dead_workers(self) -> None:
        """The engine has no heartbeat, so it is told who is dead. Leases make a wrong verdict harmless."""
        engine = self._dispatcher.engine
        # First, so that a worker that has only just begun is registered.
        holders = await engine.holders() if engine else set()
        registered, dead = await self._database.read(
            lambda connection: workers.live_and_dead(connection, self._database.leases)
        )
        live = {each.worker for each in registered}
        if self.id not in live:  # it was frozen, and taken for dead
            await self._database.write(self._register)
        if lost := dead - {self.id}:  # one that stopped cleanly may leave jobs too, but is not registered
            logs.warning("worker.lost", workers=sorted(lost))
        if engine and (gone := holders - live - {self.id}):
            await engine.recover(gone)
            self._service.wake_worker()
        if lost:
            await self._database.write(lambda connection: workers.remove(connection, lost))

    def _register(self, connection: Connection) -> None:
        names = list(self._agents)
        workers.register(connection, self._database.leases, self.id, self._token, names, self._since)
