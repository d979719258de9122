"""Reloading, starting a scheduled job and resuming: in this process, or by asking a worker on the store."""

import asyncio
import os
import time
from collections.abc import Collection
from functools import partial

import msgspec
from msgspec import Struct

from treadle.core.decide import has_work
from treadle.core.errors import ConfigError, RunBusy, TreadleError
from treadle.core.events import Resumed
from treadle.core.outcomes import Waiting
from treadle.core.ports.store import Query, Store
from treadle.core.summary import Summary
from treadle.runtime.context import TreeContext
from treadle.runtime.journal import Journal
from treadle.service import logs, status
from treadle.service.context import ServiceContext
from treadle.service.errors import Conflict, Unavailable
from treadle.service.registry import Reloaded
from treadle.service.triggers import schedule
from treadle.stores import codec
from treadle.stores.database import Database
from treadle.stores.service import commands, workers
from treadle.stores.service.commands import Command
from treadle.util.threads import in_thread

_REPLY_TIMEOUT = 30.0  # seconds for a worker to reply


class Reply(Struct, frozen=True):
    """A worker's, to a command."""

    run: str = ""
    reloaded: Reloaded | None = None
    error: str = ""
    invalid: bool = False  # the command was at fault


async def reload_here(service: ServiceContext) -> Reloaded:
    """A run that is at work keeps its old agent until it stops or parks."""
    async with service.reloading:
        registry, before = service.registry, service.registry.agents.keys()
        registry.adopt(await in_thread(registry.read_again))
        service.use_registry()
        if service.worker is not None:
            await service.worker.register_agents()
        now, broken = registry.agents.keys(), service.broken
    reloaded = Reloaded(list(now), sorted(now - before), sorted(before - now), broken)
    logs.info("service.reloaded", agents=reloaded.agents, added=reloaded.added, removed=reloaded.removed)
    await status.log_problems(service)
    return reloaded


async def reload(service: ServiceContext) -> Reloaded:
    """Here, and in every worker that shares an agent with this process."""
    here, own = await reload_here(service), service.worker.id if service.worker else ""
    others = await workers_of(service.database, {*here.agents, *here.removed}) - {own}
    return merged([here, *await reload_workers(service.database, others)])


async def reload_workers(database: Database, ids: Collection[str]) -> list[Reloaded]:
    return [each.reloaded for each in await ask(database, ids) if each.reloaded]


def merged(reports: list[Reloaded]) -> Reloaded:
    fields = zip(*map(msgspec.structs.astuple, reports), strict=True)
    return Reloaded(*([*dict.fromkeys(item for each in field for item in each)] for field in fields))


async def workers_of(database: Database, agents: Collection[str] | None = None) -> set[str]:
    """The live workers that serve one of these agents, or any."""
    live = await database.read(lambda connection: workers.live(connection, database.leases))
    return {each.worker for each in live if agents is None or each.agent in agents}


async def ask(database: Database, ids: Collection[str], agent: str | None = None) -> list[Reply]:
    """Have these workers start this agent's scheduled job, or with no agent reload."""
    if not ids:
        return []
    command, deadline = Command(os.urandom(8).hex(), agent), time.monotonic() + _REPLY_TIMEOUT
    await database.write(lambda connection: commands.post(connection, command, ids))
    try:
        while len(found := await database.read(partial(commands.replies, id=command.id))) < len(ids):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"{len(ids) - len(found)} of {len(ids)} workers did not reply in {_REPLY_TIMEOUT:g} "
                    "seconds. Their logs say whether they did it."
                )
            await asyncio.sleep(0.1)
    finally:
        await database.write(partial(commands.remove, id=command.id))
    replies = [codec.decode(each, Reply) for each in found]
    if failed := next((each for each in replies if each.error), None):
        raise (ConfigError if failed.invalid else TreadleError)(failed.error)
    return replies


async def answer_commands(service: ServiceContext, worker: str) -> None:
    for id, agent in await service.database.read(partial(commands.unanswered, worker=worker), quick=True):
        try:
            if agent is None:
                reply = Reply(reloaded=await reload_here(service))
            else:
                reply = Reply(await schedule.start_now(service, service.registry.agent(agent).spec, id))
        except TreadleError as error:
            reply = Reply(error=service.tree.scrub(str(error)), invalid=isinstance(error, ConfigError))
        await service.database.write(
            partial(commands.answer, worker=worker, id=id, reply=codec.encode(reply))
        )


async def failed_since(store: Store, since: float | None, agent: str | None = None) -> list[Summary]:
    """The roots that stand as failed, oldest first. `since` is of the failure, and not of the start."""
    found = await store.runs(Query(agent, "failed", limit=2**62))
    return [each for each in reversed(found) if since is None or each.updated >= since]


async def reopen(tree: TreeContext, root: str) -> None:
    """Take away a run's outcome, so that a service that has its agent goes on with it."""
    try:
        journal = await Journal.claim(tree, root)
    except RunBusy:
        raise Conflict(f"Run {root} is at work, so there is nothing to resume.") from None
    try:
        if isinstance(journal.state.outcome, Waiting | None):
            raise Conflict(f"Run {root} has not ended, so there is nothing to resume.")
        if not has_work(journal.state, ()):
            raise Conflict(f"Run {root} has nothing left to do. To continue it, send it a message.")
        journal.record(Resumed())
        await journal.commit(sync=True, release=True)
    finally:
        await journal.release()
