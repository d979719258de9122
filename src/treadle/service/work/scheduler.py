"""Polls the store for what is due, and submits it to the engine. A job that the engine loses comes again.

Nothing is submitted ahead of its time, so the engine never holds a time that the store has since changed.
"""

import asyncio
import time

from treadle.config.spec import AgentSpec
from treadle.service import admission
from treadle.service.context import ServiceContext
from treadle.service.delivery.sending import MOST_AT_ONCE
from treadle.service.triggers import schedule
from treadle.service.work import awaited_events
from treadle.service.work.clock_repair import ClockRepair
from treadle.service.work.dispatcher import Dispatcher
from treadle.stores import outbox
from treadle.stores.database import Connection
from treadle.stores.service import timers
from treadle.stores.service.active_jobs import Job
from treadle.util import clock

MOST_QUEUED = 100  # of one agent's runs, or timers, in the engine; the rest of a burst waits in the store
RESUBMIT = 10.0  # seconds after which a job that is still due is submitted again

Due = tuple[Job, float]  # with its time; for a run, when it last changed
Backoff = dict[Due, tuple[float, float]]  # when to submit it again, and the pause before that


class Scheduler:
    """Runs are polled apart from the rest, so that a backlog of them delays no timer or delivery."""

    def __init__(self, service: ServiceContext, dispatcher: Dispatcher) -> None:
        self._service, self._dispatcher = service, dispatcher
        self._runs: Backoff = {}
        self._others: Backoff = {}
        self._clock_repair = ClockRepair(service)

    async def submit_runs(self) -> None:
        await self._service.read_pauses()
        store, names = self._service.store, self._service.unpaused
        await self._service.outages.poll(names)
        # Events come before any wait is taken to have timed out.
        while await awaited_events.deliver(self._service, names):
            pass
        await admission.release_queued(self._service, names)
        began = time.monotonic()
        found = await store.due(names, MOST_QUEUED)
        if len(found) == MOST_QUEUED and len(names) > 1:  # one agent's backlog must not hide another's runs
            found = [summary for name in names for summary in await store.due([name], MOST_QUEUED)]
        if len(found) >= MOST_QUEUED:  # a poll is slow when the backlog is long, and must leave time for work
            await asyncio.sleep(min(5 * (time.monotonic() - began), 1))
        await self._submit([(Job("run", each.agent, each.run), each.updated) for each in found], self._runs)

    async def submit_timers_and_deliveries(self) -> None:
        await self._clock_repair.check()
        await self._clock_repair.end_waits()
        agents, paused = self._service.registry.specs.values(), self._service.tree.paused
        due = await self._service.database.read(
            lambda connection: [
                each
                for agent in agents
                for each in _timers_and_deliveries(connection, agent, agent.name in paused)
            ]
        )
        await self._submit(due, self._others)

    async def _submit(self, due: list[Due], backoff: Backoff) -> None:
        for done in backoff.keys() - due:
            del backoff[done]
            self._dispatcher.forget(done[0])
        for job, at in due:
            again, pause = backoff.get((job, at), (0.0, 0.025))
            if again <= time.monotonic():
                await self._service.yield_to_admission()
                # A job that is not accepted is another worker's, or its last round has only just ended.
                pause = RESUBMIT if await self._dispatcher.submit(job) else min(pause * 2, RESUBMIT)
                backoff[job, at] = time.monotonic() + pause, pause
                self._service.progress.moved()
        # Once for all of an agent's jobs, since polling a queue costs more than a short run does.
        for job in {job.agent: job for job, _ in due}.values():
            self._dispatcher.wake(job)


def _timers_and_deliveries(connection: Connection, agent: AgentSpec, paused: bool) -> list[Due]:
    name, now, crons = agent.name, clock.now(), {} if paused else schedule.crons(agent)
    due_timers = timers.upcoming(connection, name, now, MOST_QUEUED)
    return [
        *(
            (Job("timer", name, each.id), each.due)
            for each in due_timers
            if each.scheduled or each.id in crons
        ),
        *((Job("delivery", name, id), at) for id, at in outbox.due(connection, name, now, MOST_AT_ONCE)),
    ]
