"""The outbox: each message is tried, with growing pauses, until it is sent or has failed for good.

Meanwhile a failing target is probed with one message at a time, and once it takes one, it gets the rest.
"""

import random
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from treadle.config.service import OnSlack, Target, ToSlack
from treadle.config.spec import AgentSpec
from treadle.core.calls import derive_id
from treadle.core.errors import NotFound
from treadle.core.outcomes import Request
from treadle.core.secrets import Scrubber
from treadle.service import logs
from treadle.service.delivery import formatting, links, slack, targets
from treadle.service.delivery.message import Message, Undelivered, complete
from treadle.service.errors import Conflict
from treadle.service.metrics import Metrics
from treadle.stores import codec, outbox
from treadle.stores.database import Connection, Database
from treadle.stores.outbox import Delivery, Failing
from treadle.stores.service import slack_messages
from treadle.stores.store import SqlStore
from treadle.util import clock

PAUSES = (1, 3, 10, 60, 300, 1800, 7200, 21600, 43200)  # seconds after each failure; the last repeats
MOST_AT_ONCE = 25  # messages under way to one target
PROBE = 20.0  # seconds between probes of a failing target, until a sixtieth of its outage is more
_LONGEST_PROBE = 300.0


def enqueue(connection: Connection, agent: AgentSpec, key: str, fields: Mapping[str, Any]) -> None:
    """Add a message for each target that its type goes to. The same `key` gives the same ids."""
    for target in _recipients(agent, fields):
        if isinstance(target, ToSlack) and fields.get("requests"):
            for request in fields["requests"]:
                _ask_in_slack(connection, agent, target, {**fields, "requests": [request]})
        else:
            add(connection, agent, target, key, fields)


def add(
    connection: Connection, agent: AgentSpec, target: Target, key: str, fields: Mapping[str, Any]
) -> None:
    now, id, type = clock.now(), _id(key, target), fields["type"]
    place = _targets(agent, type).index(target)
    delivery = Delivery(
        id, fields["run"], agent.name, type, targets.identity(target), place, targets.label(target), now, now
    )
    outbox.add(connection, delivery, codec.encode({"id": id, **fields}))


def _recipients(agent: AgentSpec, fields: Mapping[str, Any]) -> tuple[Target, ...]:
    """A run that began in Slack also tells its thread, which is then the only place there for an answer."""
    listed, labels = _listed(agent, fields["type"]), fields.get("labels", {})
    from_slack = labels.get("trigger") == "slack" and {slack.CHANNEL, slack.THREAD} <= labels.keys()
    if not from_slack or (thread := agent.service.slack_trigger(labels[slack.CHANNEL])) is None:
        return listed
    is_answer = fields["type"] == outbox.ANSWER
    return (*(each for each in listed if not (is_answer and isinstance(each, ToSlack))), thread)


def _id(key: str, target: Target) -> str:
    return f"msg_{derive_id(key, targets.identity(target), length=24)}"


def _ask_in_slack(connection: Connection, agent: AgentSpec, target: ToSlack, fields: dict[str, Any]) -> None:
    """A request has one message, however often its run parks. It may have been closed, and be open again."""
    key = fields["requests"][0]["id"]
    if posted := slack_messages.get(connection, _id(key, target), targets.identity(target)):
        _update_in_slack(connection, agent, posted)
    else:
        add(connection, agent, target, key, fields)


def adopt_copy(connection: Connection, target: ToSlack, request: str, channel: str, ts: str) -> None:
    """A button was pressed in this message. If we do not know it, it is kept up to date from now on.

    Slack takes no idempotency key, so a crash just after a post leads to a second message.
    """
    if channel and ts and (found := outbox.get(connection, _id(request, target))):
        delivery = found[0]
        if slack_messages.delivery_at(connection, delivery.agent, channel, ts) is None:
            copy = replace(delivery, id=f"{delivery.id} {ts}")
            slack_messages.add(connection, copy, channel, ts, request, buttons=True)


async def update_slack(database: Database, agents: Mapping[str, AgentSpec]) -> bool:
    """Add an update for each message whose request has closed, however that was. False if there is none."""
    names = [name for name, agent in agents.items() if agent.service.slack]
    found = await database.read(lambda each: slack_messages.outdated(each, names)) if names else []
    for posted in found:
        await database.write(partial(_update_in_slack, agent=agents[posted.agent], posted=posted), quick=True)
    return bool(found)


def _update_in_slack(connection: Connection, agent: AgentSpec, posted: slack_messages.Posted) -> None:
    target = _target(agent, slack.UPDATE, posted.target)
    if slack_messages.count_update(connection, posted) and target is not None:
        fields = {"type": slack.UPDATE, "run": posted.run, "agent": agent.name, "message": posted.delivery}
        add(connection, agent, target, f"{posted.delivery} {posted.updates}", fields)


class Sender:
    def __init__(self, store: SqlStore, scrub: Scrubber, metrics: Metrics, url: str | None) -> None:
        self._store, self._database = store, store.database
        self._scrub, self._metrics, self._url = scrub, metrics, url

    async def attempt(self, agent: AgentSpec, id: str) -> None:
        if (found := await self._database.read(lambda connection: _if_due(connection, id))) is None:
            return
        old, body, parts = found
        failure = await self._send(agent, old, body, parts)
        new = self._scrub(_after_attempt(old, _target(agent, old.type, old.target), failure))

        def record(connection: Connection) -> None:
            _record_target(connection, old, failure)
            if outbox.update(connection, old, new) and new.state == "failed" and new.type == outbox.ANSWER:
                detail = f"Delivery {id} to {new.label} failed for good. {new.error}"
                fields = {"type": "delivery.failed", "run": new.run, "agent": new.agent, "delivery": id}
                notice = formatting.with_links(fields | {"detail": detail}, self._url)
                enqueue(connection, agent, f"{id} {new.due}", notice)

        await self._database.write(record, quick=True)
        self._metrics.attempts.labels(agent.name, new.state).inc()
        log, event = {
            "sent": (logs.info, "delivery.sent"),
            "pending": (logs.warning, "delivery.retrying"),
            "failed": (logs.warning, "delivery.failed"),
        }[new.state]
        log(event, id=id, run=new.run, type=new.type, to=new.label, attempts=new.attempts, error=new.error)

    async def _send(
        self, agent: AgentSpec, delivery: Delivery, body: bytes, parts: int
    ) -> Undelivered | None:
        """Why it failed, if it did."""

        async def on_part(count: int) -> None:
            await self._database.write(
                lambda connection: outbox.set_parts_sent(connection, delivery, count), quick=True
            )

        if (target := _target(agent, delivery.type, delivery.target)) is None:
            return Undelivered("The agent no longer has this target.", final=True)
        folder = Path(agent.origin.file).parent if agent.origin and agent.origin.file else Path.cwd()
        try:
            fields = codec.decode(body, dict[str, Any])
            await complete(self._store, target, delivery.target, fields, self._url)
            await targets.send(
                self._store, target, Message(delivery, fields, folder, parts, on_part), self._url
            )
        except Undelivered as failure:
            return failure
        except Exception as error:
            return Undelivered(f"Sending failed: {type(error).__name__}.")
        return None

    async def has_asked(self, target: ToSlack, request: Request) -> bool:
        """Whether all of the request's message is in Slack."""
        found = await self._database.read(lambda connection: outbox.get(connection, _id(request.id, target)))
        return found is not None and found[0].state == "sent"

    async def find(self, id: str) -> Delivery:
        if found := await self._database.read(lambda connection: outbox.get(connection, id)):
            return found[0]
        raise NotFound(f"There is no delivery {id[:100]!r}. GET /api/deliveries lists them.")

    async def retry(self, agent: AgentSpec | None, old: Delivery) -> Delivery:
        """If the target's address was corrected meanwhile, the message goes to the one now in its place."""
        new = replace(old, state="pending", attempts=0, due=clock.now())
        if agent is not None and _target(agent, old.type, old.target) is None:
            for successor in _listed(agent, old.type)[old.place : old.place + 1]:
                new = replace(new, target=targets.identity(successor), label=targets.label(successor))

        def record(connection: Connection) -> bool:
            if changed := outbox.update(connection, old, new):  # whoever retries has seen to the target
                outbox.set_working(connection, new.agent, new.target, new.due)
            return changed

        if old.state not in ("failed", "dismissed") or not await self._database.write(record):
            raise Conflict(f"Delivery {old.id} has not failed for good, so there is nothing to retry.")
        return new

    async def dismiss(self, old: Delivery) -> Delivery:
        await self._database.write(lambda connection: outbox.dismiss(connection, id=old.id))
        if (new := await self.find(old.id)).state != "dismissed":
            raise Conflict(f"Delivery {old.id} was sent, so there is nothing to dismiss.")
        return new


def _if_due(connection: Connection, id: str) -> tuple[Delivery, bytes, int] | None:
    """With its body, and how many of its parts were sent."""
    if (found := outbox.get(connection, id)) is None:
        return None
    delivery, body = found
    due = outbox.due_to(connection, delivery.agent, delivery.target, clock.now(), MOST_AT_ONCE)
    return (delivery, body, outbox.parts_sent(connection, delivery)) if id in dict(due) else None


def _after_attempt(old: Delivery, target: Target | None, failure: Undelivered | None) -> Delivery:
    now = clock.now()
    new = replace(old, attempts=old.attempts + 1, due=now, error=failure and links.masked(str(failure)))
    if failure is None:
        return replace(new, state="sent")
    if target is not None and not failure.final:
        if old.due > now:  # a probe, which must not use up the message's attempts
            return replace(old, error=new.error)
        if failure.throttled:
            return replace(old, error=new.error, due=now + _jittered(max(_retry_after(failure), 1)))
        if new.attempts < target.attempts:
            pause = max(PAUSES[min(new.attempts, len(PAUSES)) - 1], _retry_after(failure))
            return replace(new, due=now + _jittered(pause))
    return replace(new, state="failed")


def _record_target(connection: Connection, delivery: Delivery, failure: Undelivered | None) -> None:
    now, agent, target = clock.now(), delivery.agent, delivery.target
    before = outbox.failing(connection, agent, target)
    if failure is None:
        # An attempt that began before a Retry-After does not lift it.
        if before is not None and before.held_until <= now:
            # Not all at once after a short fault, or one bad message would use an attempt at each success.
            outbox.set_working(connection, agent, target, max(now, before.since + PROBE))
    elif before is not None or not failure.message_at_fault:
        since, held = (before.since, before.held_until) if before else (now, 0.0)
        pause = min(max(now - since, 1), max(PROBE, (now - since) / 60), _LONGEST_PROBE)
        if asked := _retry_after(failure):
            held = max(held, now + _jittered(asked))
        outbox.set_failing(connection, agent, target, Failing(since, now, now + _jittered(pause), held))


def _retry_after(failure: Undelivered) -> float:
    return min(failure.retry_after or 0.0, PAUSES[-1])


def _jittered(seconds: float) -> float:
    """Never less, and at most a quarter or half a minute more."""
    return seconds + random.uniform(0, min(seconds / 4, 30))


def _targets(agent: AgentSpec, type: str) -> tuple[Target, ...]:
    """All that such a message may be for. A Slack trigger takes the replies in its threads."""
    return (*_listed(agent, type), *(each for each in agent.service.triggers if isinstance(each, OnSlack)))


def _listed(agent: AgentSpec, type: str) -> tuple[Target, ...]:
    return agent.service.deliver if type == outbox.ANSWER else agent.service.notify


def _target(agent: AgentSpec, type: str, identity: str) -> Target | None:
    return next((each for each in _targets(agent, type) if targets.identity(each) == identity), None)
