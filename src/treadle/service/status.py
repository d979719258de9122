"""Each agent's status, for the API, the console and the metrics."""

import asyncio
from contextlib import suppress

from msgspec import Struct
from prometheus_client import generate_latest

from treadle.config.service import Cron, Hook, OnSlack, Rate, Trigger
from treadle.config.spec import AgentSpec
from treadle.core.errors import StoreError
from treadle.service import health, logs
from treadle.service.context import ServiceContext
from treadle.service.delivery import targets
from treadle.service.triggers import schedule
from treadle.service.triggers.schedule import Upcoming
from treadle.stores import outbox, requests, spend
from treadle.stores.database import Connection
from treadle.stores.service import admissions, outages, pauses
from treadle.util import clock


class AgentStatus(Struct, frozen=True):
    """Holds no secret."""

    name: str
    description: str
    file: str | None
    triggers: list[str]
    deliver: list[str]
    notify: list[str]
    rate: Rate
    upcoming: list[Upcoming]  # soonest first
    spent_today: float  # US dollars, against `rate.daily_cost`
    unfinished: int  # runs that are working or queued
    pending_deliveries: int
    failed_deliveries: int
    paused: bool
    deferred: int  # of the unfinished runs, those that are waiting out an outage
    dry_run: bool = False


async def statuses(service: ServiceContext, agents: list[AgentSpec]) -> list[AgentStatus]:
    return service.tree.scrub(
        await service.database.read(lambda connection: [_status(connection, each) for each in agents])
    )


async def log_problems(service: ServiceContext) -> None:
    """What an operator should hear of at the start, and after a reload."""
    registry, paused = service.registry, await service.read_pauses()
    for broken in service.broken:
        logs.error("agent.broken", file=broken.file, error=broken.error)
    for warning in [*registry.warnings, *service.tokens.unknown_agents(registry.agents)]:
        logs.warning("agent.warning", warning=warning)
    for name, agent in registry.specs.items():
        if service.url is None and any(each.link for each in agent.service.notify):
            warning = f"The notifications of agent {name} go with no link. Set --url or TREADLE_URL."
            logs.warning("agent.warning", warning=warning)
    for name in filter(paused.__contains__, registry.agents):
        logs.warning("agent.paused", agent=name, detail=f"Its runs wait until: treadle unpause {name}")
    for each in await service.stranded_work():
        logs.warning("agent.stranded", agent=each.agent, runs=each.runs, detail=each.detail)


async def exposition(service: ServiceContext) -> bytes:
    """While the store cannot be read, the gauges that come from it stay as they last were."""
    metrics, problem = service.metrics, await health.problem(service)
    with suppress(StoreError, TimeoutError):
        async with asyncio.timeout(3 if problem else None):
            await _read_gauges(service)
    metrics.healthy.clear()
    metrics.healthy.labels(problem or "").set(problem is None)
    return generate_latest(metrics.registry)


async def _read_gauges(service: ServiceContext) -> None:
    metrics, stranded = service.metrics, await service.stranded_work()
    metrics.broken.set(len(service.registry.broken))
    metrics.requests.set(await service.database.read(requests.count_open))
    found = await statuses(service, list(service.registry.specs.values()))
    by_agent = metrics.unfinished, metrics.deferred, metrics.paused, metrics.spent, metrics.deliveries
    for gauge in (*by_agent, metrics.stranded):
        gauge.clear()  # an agent may have gone since
    for each in stranded:
        metrics.stranded.labels(each.agent).set(each.runs)
    for status in found:
        metrics.deferred.labels(status.name).set(status.deferred)
        metrics.paused.labels(status.name).set(status.paused)
        metrics.unfinished.labels(status.name).set(status.unfinished)
        metrics.spent.labels(status.name).set(status.spent_today)
        metrics.deliveries.labels(status.name, "pending").set(status.pending_deliveries)
        metrics.deliveries.labels(status.name, "failed").set(status.failed_deliveries)


def _status(connection: Connection, agent: AgentSpec) -> AgentStatus:
    settings = agent.service
    return AgentStatus(
        agent.name,
        agent.description,
        agent.origin.file if agent.origin else None,
        [*map(_trigger_label, settings.triggers)],
        [*map(targets.label, settings.deliver)],
        [*map(targets.label, settings.notify)],
        settings.rate,
        schedule.upcoming(connection, agent),
        spend.today(connection, agent.name, clock.now()),
        admissions.unfinished(connection, agent.name),
        outbox.count(connection, agent.name, "pending"),
        outbox.count(connection, agent.name, "failed"),
        agent.name in pauses.read(connection),
        outages.deferred(connection, [agent.name]).get(agent.name, 0),
        agent.dry_run,
    )


def _trigger_label(trigger: Trigger) -> str:
    if isinstance(trigger, Cron):
        return f"cron {trigger.cron} ({trigger.timezone})"
    if isinstance(trigger, Hook):
        return f"webhook /hooks/{trigger.webhook} ({trigger.scheme})"
    if isinstance(trigger, OnSlack):
        return targets.label(trigger)
    return f"event {trigger.event}"
