"""Hands each named event to the runs that wait for it, whichever of the two came first."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec

from treadle.core.events import EventReceived
from treadle.service.context import ServiceContext
from treadle.service.triggers import payloads
from treadle.stores.database import Connection
from treadle.stores.service import named_events
from treadle.stores.service.named_events import NamedEvent, Waiter
from treadle.util import clock

_KEPT = 7 * 86400  # seconds, at least, since a run that has failed may be resumed and wait then


async def deliver(service: ServiceContext, agents: Sequence[str]) -> bool:
    """Whether some that were there already are left. Newer ones wait, or a stream would hold up all runs."""

    def unmatched(connection: Connection) -> tuple[list[NamedEvent], list[Waiter]]:
        events = named_events.unmatched_events(connection, agents)
        return events, named_events.unmatched_waiters(connection, agents)

    events, waiters = await service.database.read(unmatched, quick=True) if agents else ([], [])
    more = bool(events and waiters) or named_events.BATCH in (len(events), len(waiters))
    if waiters:  # first, so that an older event is not passed over for a new one
        events = []
    elif not events:
        return False
    pairs = await service.database.read(lambda connection: _pairs(connection, events, waiters))

    def record(connection: Connection) -> None:
        for waiter, event in pairs:
            text = payloads.prompt(f"The event {event.name} came.", f"event {event.name}", _data(event), {})
            received = EventReceived(waiter.awaited.call, event.id, text)
            named_events.deliver(connection, waiter.run, service.tree.scrub(received))
        named_events.compared(connection, events, waiters)

    await service.database.write(record, sync=False)  # after a power cut, both are unmatched again
    return more


async def prune(service: ServiceContext) -> None:
    before = clock.now() - _KEPT
    for name in await service.database.read(lambda connection: named_events.agents_with(connection, before)):
        await service.database.write(partial(named_events.prune, agent=name, before=before), sync=False)


def _pairs(
    connection: Connection, events: list[NamedEvent], waiters: list[Waiter]
) -> list[tuple[Waiter, NamedEvent]]:
    """Each waiter with the first event that ends its wait."""
    data = lru_cache(named_events.BATCH)(_data)  # so that many waiters do not each decode an event
    candidates: list[tuple[Waiter, Iterable[NamedEvent]]] = [
        (each, named_events.events_for(connection, each)) for each in waiters
    ]
    for agent, name in dict.fromkeys((each.agent, each.name) for each in events):
        named = [each for each in events if (each.agent, each.name) == (agent, name)]
        candidates += [(each, named) for each in named_events.waiters_for(connection, agent, name)]
    firsts = (
        (waiter, next((each for each in among if _ends(each, data(each), waiter)), None))
        for waiter, among in candidates
    )
    return [(waiter, event) for waiter, event in firsts if event is not None]


def _ends(event: NamedEvent, data: Any, waiter: Waiter) -> bool:
    awaited = waiter.awaited
    in_time = waiter.began <= event.at and (awaited.until is None or event.at <= awaited.until)
    return in_time and event.id not in awaited.skip and payloads.passes(awaited.match, data, {})


def _data(event: NamedEvent) -> Any:
    return msgspec.json.decode(event.body)
