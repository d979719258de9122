"""Runs that the clock starts: cron slots, and the times that agents ask for.

A run's id derives from its slot, so however many workers fire a slot, and however often, it is one run.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from croniter import croniter
from msgspec import Struct

from treadle.config.service import Cron
from treadle.config.spec import AgentSpec
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError
from treadle.core.events import Noted
from treadle.core.messages import Text
from treadle.service import admission, logs
from treadle.service.admission import Message
from treadle.service.context import ServiceContext
from treadle.service.errors import Rejected
from treadle.stores.database import Connection
from treadle.stores.service import timers, workers
from treadle.stores.service.timers import Timer
from treadle.util import clock

_LATE = (
    120.0  # seconds after which a slot counts as missed though a service was up, as on a laptop that slept
)


class Upcoming(Struct, frozen=True):
    at: float
    prompt: str
    cron: str | None = None  # None: the agent asked for it
    timezone: str | None = None


def crons(agent: AgentSpec) -> dict[str, Cron]:
    """By timer id, which outlives an edit of the prompt."""
    found: dict[str, Cron] = {}
    for trigger in agent.service.triggers:
        if isinstance(trigger, Cron):
            id = derive_id(agent.name, trigger.cron, trigger.timezone)
            while id in found:
                id = derive_id(id)
            found[id] = trigger
    return found


def register(connection: Connection, agent: AgentSpec, now: float) -> None:
    timers.set_crons(connection, agent.name, {id: next_slot(each, now) for id, each in crons(agent).items()})


def upcoming(connection: Connection, agent: AgentSpec) -> list[Upcoming]:
    now = clock.now()
    slots = [
        Upcoming(next_slot(each, now), each.prompt, each.cron, each.timezone)
        for each in crons(agent).values()
    ]
    for timer in timers.upcoming(connection, agent.name, float("inf"), 20):
        if timer.scheduled is not None:
            slots.append(Upcoming(timer.due, timer.scheduled.prompt))
    return sorted(slots, key=lambda slot: slot.at)


async def start_now(service: ServiceContext, agent: AgentSpec, key: str, by: str = "") -> str:
    """Start the agent's first schedule out of turn. Its slots stay as they are."""
    if (trigger := next(iter(crons(agent).values()), None)) is None:
        raise ConfigError(
            f"Agent {agent.name} has no cron trigger, and so no scheduled job. Start a run with a prompt."
        )
    prompt = f"{trigger.prompt}\n\nStarted by hand, at {_local(clock.now(), trigger)}."
    labels = {"trigger": "cron", "slot": "by hand"} | ({"by": by} if by else {})
    return await admission.admit(service, Message(agent, prompt, labels, key))


async def fire(service: ServiceContext, agent: AgentSpec, id: str) -> None:
    """Start what a timer stands for, and only then move it on."""
    timer = await service.database.read(lambda connection: timers.get(connection, id), quick=True)
    if timer is None or timer.due > clock.now():
        return
    if (scheduled := timer.scheduled) is not None:
        with suppress(Rejected):
            await admission.admit(
                service,
                Message(
                    agent,
                    Text(scheduled.prompt, scheduled.untrusted),
                    scheduled.labels,
                    id,
                    scope=scheduled.scope,
                ),
            )
        await service.database.write(lambda connection: timers.remove(connection, id), quick=True)
    elif (trigger := crons(agent).get(id)) is not None:
        await _catch_up(service, agent, trigger, timer)


async def _catch_up(service: ServiceContext, agent: AgentSpec, trigger: Cron, timer: Timer) -> None:
    database, now = service.database, clock.now()
    live = await database.read(lambda connection: workers.live(connection, database.leases))
    if (unpaused := (await service.read_pauses()).ended(agent.name)) is None:
        return
    started = min([each.since for each in live if each.agent == agent.name], default=0)
    # A slot before this time had no service to start it. A time after now is from a clock that was wrong.
    served_since = max(each for each in (now - _LATE, started, unpaused) if each <= clock.now())
    cause = "the agent was paused" if timer.due < unpaused <= clock.now() else "no service was running"
    while timer.due <= now:
        missed = timer.due < served_since
        with suppress(Rejected):
            await _start_slot(service, agent, trigger, timer, served_since if missed else None, cause)
        timer = timer._replace(due=next_slot(trigger, served_since if missed else timer.due))
        await _advance(service, timer)


async def _advance(service: ServiceContext, timer: Timer) -> None:
    await service.database.write(
        lambda connection: timers.advance(connection, timer.id, timer.due), quick=True
    )


async def _start_slot(
    service: ServiceContext, agent: AgentSpec, trigger: Cron, timer: Timer, missed: float | None, cause: str
) -> None:
    """`missed` is when the agent was served again, if it was not for this slot, and `cause` is why not."""
    slot = _local(timer.due, trigger)
    labels = {"trigger": "cron", "slot": slot}
    key = f"{timer.id} {timer.due}"
    if missed is None:
        await admission.admit(
            service, Message(agent, f"{trigger.prompt}\n\nScheduled for {slot}.", labels, key)
        )
        return
    back = _local(missed, trigger)
    why = f"The schedule '{trigger.cron}' was missed from {slot} until {back}, because {cause}."
    prompt = f"{trigger.prompt}\n\nScheduled for {slot}, and started late, at {back}."
    message = Message(agent, prompt, labels | {"missed": back}, key, notes=(Noted("warning", why),))
    logs.warning("cron.missed", agent=agent.name, slot=slot, until=back, policy=trigger.missed)
    await (
        admission.admit(service, message)
        if trigger.missed == "run"
        else admission.skip(service, message, why)
    )


def _local(moment: float, trigger: Cron) -> str:
    return datetime.fromtimestamp(moment, ZoneInfo(trigger.timezone)).isoformat(timespec="seconds")


def next_slot(trigger: Cron, after: float) -> float:
    """The first slot that is later than `after`.

    A schedule that names its hours fires once for each time that it names: at the first 01:30 of an autumn
    night, and as the clocks jump for a 02:30 that spring leaves out. One for every hour follows real time.
    """
    zone = ZoneInfo(trigger.timezone)
    start = datetime.fromtimestamp(int(after), zone)
    if croniter(trigger.cron, second_at_beginning=True).expanded[1] == ["*"]:
        return _next(trigger, start).timestamp()
    wall = start.replace(tzinfo=None)
    while True:
        wall = _next(trigger, wall)
        if (slot := _instant(wall, zone)) > after:
            return slot


def _next(trigger: Cron, start: datetime) -> datetime:
    found: datetime = croniter(trigger.cron, start, second_at_beginning=True).get_next(datetime)
    return found


def _instant(wall: datetime, zone: ZoneInfo) -> float:
    while (local := wall.replace(tzinfo=zone, fold=0)).astimezone(UTC).astimezone(zone) != local:
        wall = wall.replace(second=0) + timedelta(minutes=1)
    return local.timestamp()
