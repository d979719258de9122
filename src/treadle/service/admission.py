"""Admission: before any model call, a message is either recorded for a driver or recorded as refused."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from treadle.config.service import Rate
from treadle.config.spec import AgentSpec
from treadle.core import origins
from treadle.core.apply import fold
from treadle.core.calls import derive_id
from treadle.core.errors import NotFound
from treadle.core.events import Event, Said, Started, Stopped, Vetoed
from treadle.core.labels import given
from treadle.core.messages import Text
from treadle.core.outcomes import Refused
from treadle.core.state import summarise
from treadle.middleware.telemetry import tracer
from treadle.runtime import conversations, launch, workspaces
from treadle.runtime.prompts import Prompt, content_of
from treadle.service import daily_cost, logs
from treadle.service.context import ServiceContext
from treadle.service.errors import Conflict, Rejected
from treadle.stores import codec, journal, queued_messages
from treadle.stores.database import Connection
from treadle.stores.journal import JournalEntry
from treadle.stores.service import admissions
from treadle.stores.service.admissions import Admission
from treadle.util import clock, words

_KEPT_OF_REFUSED = 1000  # characters


@dataclass(frozen=True)
class Message:
    """What a trigger brings."""

    agent: AgentSpec
    prompt: Prompt
    labels: dict[str, str]  # `trigger` is the kind; the others say more
    key: str = field(default_factory=lambda: os.urandom(16).hex())  # the same when a sender tries again
    run: str | None = None  # the run that it begins or continues; by default a new one
    scope: str | None = None
    notes: tuple[Event, ...] = ()
    exact: bool = False  # the key may only come again with the same prompt
    opening: tuple[Event, ...] = ()  # a fork's journal so far, which takes the place of the prompt
    history: Sequence[Any] | None = None  # earlier messages, if it begins the run
    payload: Any = None  # of a webhook or an event, for the setup of the run's workspace
    dry_run: bool = False  # even if its agent is not set to dry runs

    @property
    def id(self) -> str:
        """A dry run's is its own, so that the same trigger still starts a real run later."""
        dry = ["dry run"] * (self.dry_run or self.agent.dry_run)
        return derive_id(self.agent.name, self.labels["trigger"], self.key, *dry, length=16)


async def admit(service: ServiceContext, message: Message) -> str:
    """The run's id, once the message is on disk. Raises `Rejected`, once that is on disk."""
    agent, run = message.agent, message.run or message.id
    entry = await _entry(service, message, run)
    said = next(event for event in entry.events if isinstance(event, Said | Vetoed))
    content = said.content if isinstance(said, Said) else ()
    digest = codec.digest(codec.encode([run, content]))[:16]
    admission = Admission(message.id, run, agent.name, entry.summary.created, digest)

    def record(connection: Connection) -> Admission | None:
        if agent.service.rate.runs is not None:
            admissions.lock_agent(connection, agent.name)
        if earlier := admissions.record(connection, admission):
            if message.exact:
                _check_owner(connection, earlier.run, entry)
            return earlier
        _check_rate(service, connection, agent.service.rate, admission)
        daily_cost.check(connection, agent)
        if message.labels["trigger"] == "message" or not admissions.start_run(connection, entry):
            _check_owner(connection, run, entry)
            if conversations.LABEL in message.labels:
                admissions.queue_message(connection, service.database.leases, admission, said)
            else:
                admissions.add_message(connection, run, said)
        return None

    service.admitting += 1
    try:
        earlier = await service.database.write(record, quick=True)
    except Rejected as rejection:
        rejection.run = await refuse(service, message, str(rejection))
        raise
    finally:
        service.admitting -= 1
    if earlier is None:
        service.metrics.accepted.labels(agent.name, message.labels["trigger"]).inc()
        logs.info("run.accepted", run=run, agent=agent.name, trigger=message.labels["trigger"])
        service.wake_worker()
    elif message.exact and earlier.digest != digest:
        raise Conflict(f"This Idempotency-Key started run {earlier.run} with another prompt. Use a new key.")
    return earlier.run if earlier else run


async def refuse(service: ServiceContext, message: Message, why: str) -> str:
    """Record a refusal as a run with an id of its own, so that the message may be admitted another time."""
    run = derive_id(message.id, "refused", length=16)
    stop = Stopped(Refused("admission", why, run=run, agent=message.agent.name))
    entry = await _entry(service, message, run, stop)
    await service.database.write(lambda connection: admissions.start_run(connection, entry), quick=True)
    service.wake_worker()
    return run


async def skip(service: ServiceContext, message: Message, why: str) -> None:
    """Refuse a message, unless it was admitted before."""
    if not await service.database.read(
        lambda connection: admissions.exists(connection, message.id), quick=True
    ):
        await refuse(service, message, why)


async def release_queued(service: ServiceContext, agents: Sequence[str]) -> None:
    """Give each conversation that has stopped its next message."""
    database, leases = service.database, service.database.leases
    for run in await database.read(
        partial(admissions.with_next_message, leases=leases, agents=agents), quick=True
    ):
        # Unsynced: after a power cut the message is still queued.
        await database.write(partial(admissions.release_next, leases=leases, run=run), sync=False, quick=True)


def _check_owner(connection: Connection, run: str, entry: JournalEntry) -> None:
    start = entry.events[0]
    assert isinstance(start, Started)
    if given(start.labels) or start.scope is not None:
        conversations.check_owner(journal.start(connection, run), start, Conflict)


async def _exists(service: ServiceContext, run: str) -> bool:
    try:
        await service.store.status(run)
    except NotFound:
        return False
    return True


def _check_rate(service: ServiceContext, connection: Connection, rate: Rate, admission: Admission) -> None:
    """This admission is already recorded, so it counts itself."""
    agent, since = admission.agent, admission.at - rate.per
    if rate.runs is not None and (oldest := admissions.nth_latest(connection, agent, since, rate.runs)):
        raise Rejected(f"Agent {agent} is at its rate: {rate.runs} in {rate.per:g} seconds.", oldest - since)
    if not _has_free_place(service, connection, rate, agent):
        raise Rejected(
            f"The queue of agent {agent} is full, at {rate.queued} unfinished runs and messages.", 30
        )


def _has_free_place(service: ServiceContext, connection: Connection, rate: Rate, agent: str) -> bool:
    """Counting the queue is slow, so a count is reused for 1 s, until half of the free places are taken."""
    places, until = service.free_places.get(agent, (0, 0.0))
    if places <= 0 or until < time.monotonic():
        taken = admissions.unfinished(connection, agent) + queued_messages.count_waiting(connection, agent)
        free = rate.queued - taken
        places, until = (free + 1) // 2, time.monotonic() + 1
    service.free_places[agent] = places - 1, until
    return places > 0


def _abridged(said: Said) -> Said:
    """Enough to tell what was refused. Kept whole, refused messages could fill the disk."""
    text = words.content(said.content)
    if len(text) > _KEPT_OF_REFUSED:
        text = (
            f"{text[:_KEPT_OF_REFUSED]}\n[… {len(text) - _KEPT_OF_REFUSED:,} more characters were not kept]"
        )
    return replace(said, content=(Text(text, origins.of_message(said.content)),))


async def _entry(service: ServiceContext, message: Message, run: str, *last: Event) -> JournalEntry:
    first = launch.first_event(
        message.agent,
        {"run_id": run, "labels": message.labels, "scope": message.scope, "dry_run": message.dry_run},
    )
    notes = (*message.notes, *tracer.handover())
    if message.opening and not last:
        events = [service.tree.scrub(event) for event in message.opening]
    else:
        # Only middleware and a history need to know whether the run has begun.
        matters = message.agent.screens_messages or message.history is not None
        continues = matters and not last and await _exists(service, run)
        start, history = run if continues else first, None if continues or last else message.history
        earlier = await launch.imported(service.tree, message.agent, first, history)
        said = await launch.message(service.tree, message.agent, start, content_of(message.prompt))
        if not last and isinstance(said, Said):
            given = await workspaces.with_payload(service.tree, message.agent, first, message.payload)
            first, said = (first, given) if isinstance(given, Vetoed) else (given, said)
        if last and isinstance(said, Said):
            said = _abridged(service.tree.scrub(said))  # scrubbed first, as half of a secret would not be
        now = clock.now()
        events = [
            service.tree.scrub(replace(event, at=now)) for event in (first, *earlier, said, *notes, *last)
        ]
    return journal.encode_entry(events, summarise(fold(events)))
