"""Why the service is not healthy, in words that anyone may see."""

import asyncio
from contextlib import suppress
from functools import partial

from treadle.core.errors import StoreError
from treadle.service.context import ServiceContext
from treadle.stores.database import Connection
from treadle.stores.service import active_jobs, outages

_PATIENCE = 3.0  # seconds for the store to answer
_UNREACHABLE = "the store cannot be reached"
_NEED_A_PERSON = {"auth": "a model that refuses its key", "quota": "a model whose quota is spent"}


async def problem(service: ServiceContext) -> str | None:
    if service.tree.shutting_down:
        return "stopping"
    if found := await _store_problem(service) or service.progress.problem() or service.isolation.problem():
        return found
    try:
        async with asyncio.timeout(_PATIENCE):
            paused = await service.read_pauses()
            if any(each.ours and each.agent not in paused for each in await service.stranded_work()):
                return "runs are waiting for an agent that is no longer served"
            return await service.database.read(partial(_outage, agents=service.unpaused))
    except (StoreError, TimeoutError):
        return _UNREACHABLE


def _outage(connection: Connection, agents: list[str]) -> str | None:
    if not outages.deferred(connection, agents):
        return None
    faults = outages.faults(connection, agents)
    named = (words for fault, words in _NEED_A_PERSON.items() if fault in faults)
    return f"runs are waiting for {next(named, 'a model or a source of tools')}"


async def _store_problem(service: ServiceContext) -> str | None:
    """All who ask share one probe. A write cannot be cut short, so one that hangs is left running."""
    if service.store_probe is None or service.store_probe.done():
        service.store_probe = asyncio.create_task(_probe_store(service))
    done, _ = await asyncio.wait([service.store_probe], timeout=_PATIENCE)
    return done.pop().result() if done else "the store is locked, or cannot be reached"


async def _probe_store(service: ServiceContext) -> str | None:
    try:
        await service.store.check()
    except StoreError:
        return _UNREACHABLE
    with suppress(StoreError):
        if service.registry.specs:  # a console alone may be for a read-only store
            await service.database.write(active_jobs.try_writing, sync=False, quick=True)
        if not service.tree.awaiting_store:  # a small write may fit where a driver's does not
            return None
    return "the store cannot be written"
