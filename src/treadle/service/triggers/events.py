"""A named event, turned into a message for each agent that listens for it."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from treadle.config.service import OnEvent
from treadle.core.calls import derive_id
from treadle.core.messages import Text
from treadle.service import admission, stranded
from treadle.service.admission import Message
from treadle.service.context import ServiceContext
from treadle.service.errors import Rejected
from treadle.service.triggers import payloads
from treadle.stores import codec
from treadle.stores.database import Connection
from treadle.stores.service import named_events
from treadle.util import clock

MOST_HOPS = 10  # agents that set each other off, in a row


class Fired(Struct, frozen=True):
    runs: list[str]
    rejections: list[Rejected]


async def fire(
    service: ServiceContext,
    reaches: Callable[[str], bool],
    name: str,
    data: Any,
    key: str,
    labels: Mapping[str, str],
) -> Fired:
    """Start one run of each agent that it `reaches` and that listens for it, and keep it for their waits."""
    fired = Fired([], [])
    firing = await _keep(service, reaches, name, data, key, labels.get("after"))
    for agent in [each for each in service.registry.specs.values() if reaches(each.name)]:
        listening = (
            each for each in agent.service.triggers if isinstance(each, OnEvent) and each.event == name
        )
        trigger = next((each for each in listening if payloads.passes(each.filter, data, {})), None)
        if trigger is None:
            continue
        prompt = Text(
            payloads.prompt(trigger.prompt, trigger.source, data, {}), trigger.source, trigger.prompt
        )
        about = {**labels, "trigger": "event", "event": name}
        message = Message(agent, prompt, about, f"{name}\0{key}", payload=data)
        if int(labels.get("hops", 0)) > MOST_HOPS:
            why = f"{MOST_HOPS} runs in a row were started by the one before. Look for a loop of triggers."
            await admission.refuse(service, message, why)
            continue
        try:
            fired.runs.append(await admission.admit(service, message))
        except Rejected as rejection:
            fired.rejections.append(rejection)
    if firing and (runs := [*fired.runs, *(each.run for each in fired.rejections)]):
        await service.database.write(
            lambda connection: [named_events.add_use(connection, run, firing) for run in runs], sync=False
        )
    return fired


async def _keep(
    service: ServiceContext,
    reaches: Callable[[str], bool],
    name: str,
    data: Any,
    key: str,
    source: str | None,
) -> str | None:
    """Before any run is started for it, so that such a run does not get it a second time.

    `source` is the run whose outcome it tells of. Returns the id of this firing, if it was kept.
    """

    def may_wait(connection: Connection) -> list[str]:
        served = [
            each.name
            for each in service.registry.specs.values()
            if each.waits_for_events or named_events.is_awaited(connection, each.name, name)
        ]
        # The sender will not send it again when a renamed or broken file is back.
        return list(filter(reaches, [*served, *stranded.lost_with_runs(connection, service.registry)]))

    def add(connection: Connection) -> None:
        if source is not None and not named_events.add_use(connection, source, firing):
            return
        for agent in waiting:
            id = derive_id(agent, name, key, length=16)
            named_events.add(connection, named_events.NamedEvent(id, agent, name, clock.now(), body, firing))

    name = codec.encodable(name)
    if not (waiting := await service.database.read(may_wait, quick=True)):
        return None
    body, firing = codec.encode(service.tree.scrub(data)), derive_id(name, key, length=16)
    await service.database.write(add)
    service.wake_worker()
    return firing
