"""The inside of a `Service`: its lifetime, and every operation that a face offers on it."""

import asyncio
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError, StoreError
from treadle.core.events import Event, Started
from treadle.core.outcomes import Decision, Request
from treadle.core.ports.store import Query
from treadle.core.summary import Summary
from treadle.harness import admission, logs, overview, withholding
from treadle.harness.access import OWNER, Caller, Scope, Tokens
from treadle.harness.admission import Message
from treadle.harness.delivery import sending
from treadle.harness.errors import Forbidden, Unavailable
from treadle.harness.following import Followers, Updates
from treadle.harness.overview import AgentStatus
from treadle.harness.roster import Broken, Roster, Source
from treadle.harness.station import Station
from treadle.harness.triggers import events, payloads, webhooks
from treadle.harness.triggers.events import Fired
from treadle.harness.triggers.webhooks import Received
from treadle.harness.work import engine
from treadle.harness.work.worker import Worker
from treadle.runtime import launch
from treadle.runtime.prompts import Prompt
from treadle.runtime.runs import Runs
from treadle.stores import glances, open_store, outbox
from treadle.stores.outbox import Delivery
from treadle.tools.box import listed


class Harness:
    """Between `open` and `close`, it also works: it drives runs, fires schedules and delivers.

    Each operation takes the `Caller` that a token stands for, and raises `Forbidden` if that may not do it.
    """

    def __init__(
        self,
        agents: Source | Iterable[Source],
        *,
        store: str | os.PathLike[str] | None,
        token: str | None,
        tokens: Mapping[str, Mapping[str, Any]] | None,
        url: str | None,
        deps: Any,
        concurrency: int,
        drain: float,
    ) -> None:
        self.store = open_store(store)
        self.token = token or os.environ.get("TREADLE_TOKEN", "").strip() or secrets.token_urlsafe(24)
        self.url = _checked_url(url or os.environ.get("TREADLE_URL", ""))
        self.roster = Roster(listed(agents))
        self.host = launch.host_for({"store": self.store, "deps": deps})
        self.tokens = Tokens(self.token, tokens or {})
        self._station = Station(self.roster, self.host, self.store.database, self.url)
        self._followers = Followers(self._station)
        self._runs = Runs(self.store)
        self._engine = engine.location(self.store, store)
        self._worker: Worker | None = None
        self._concurrency, self._drain, self._hurry = concurrency, drain, asyncio.Event()
        self.host.watchers += [self._followers.watch, self._station.metrics.watch]
        password = "" if self.store.files else urlsplit(self._engine or "").password or ""
        self.host.scrub.add([*self.tokens.secrets, password, unquote(password)])
        for agent in self.roster.agents.values():
            self.host.scrub.add(agent.secrets)

    # Lifetime

    async def open(self) -> None:
        self.host.leaving = False
        self._hurry.clear()
        await self._station.database.read(lambda connection: None)  # a store that cannot be used says so now
        for broken in self.roster.broken:
            logs.error("agent.broken", file=broken.file, error=self.host.scrub(broken.error))
        for warning in [*self.roster.warnings, *self.tokens.strangers(self.roster.agents)]:
            logs.warning("agent.warning", warning=warning)
        if self.roster.agents:
            worker = Worker(self._station, self._engine, self._concurrency)
            await worker.start()
            self._worker = worker

    async def close(self) -> None:
        self.host.leaving = True
        worker, self._worker = self._worker, None
        if worker is not None:
            await worker.stop(self._drain, self._hurry)

    def leave(self) -> None:
        """Start nothing more, and end the streams. Called again, do not wait for running calls either."""
        if self.host.leaving:
            self._hurry.set()
        self.host.leaving = True

    async def trouble(self) -> str | None:
        """Why the service is not healthy, in words that anyone may see."""
        if self.host.leaving:
            return "stopping"
        if self._worker is not None and self._worker.trouble:
            return "the engine cannot start"
        try:
            async with asyncio.timeout(3):
                await self._station.database.read(lambda connection: connection.run("SELECT 1"), quick=True)
        except (StoreError, TimeoutError):
            return "the store cannot be reached"
        return None

    # Starting. Each returns once the work is on disk, and raises `Rejected` if admission says no.

    async def start(
        self,
        agent: str,
        prompt: Prompt,
        *,
        key: str | None = None,  # a repeat with the same key gets the same run
        conversation: str | None = None,  # messages with the same one continue one run
        caller: Caller = OWNER,
    ) -> str:
        caller.require("start", agent)
        self._check_open()
        labels = {"trigger": "api", "by": caller.name} | (
            {"conversation": conversation} if conversation else {}
        )
        run = conversation and self.run_of(agent, conversation, caller=caller)
        message = Message(self.roster.agent(agent), prompt, labels, _key(caller, key), run, exact=True)
        return await admission.admit(self._station, message)

    def run_of(self, agent: str, conversation: str, *, caller: Caller = OWNER) -> str:
        """The id that a conversation's run has, or will have. Each caller's conversations are its own."""
        return derive_id(agent, "conversation", caller.name, conversation, length=16)

    async def send(self, run: str, prompt: Prompt, *, key: str | None = None, caller: Caller = OWNER) -> str:
        """Continue a finished run, or steer a live one."""
        root = await self._root(run, caller, "start", unless_own="manage")
        self._check_open()
        labels = {"trigger": "message", "by": caller.name, "after": root.run}
        message = Message(
            self.roster.agent(root.agent), prompt, labels, _key(caller, key), root.run, exact=True
        )
        return await admission.admit(self._station, message)

    async def adopt(self, journal: Sequence[Event], *, caller: Caller = OWNER) -> str:
        """Start a fork, whose journal begins as this one. The same journal again gets the same run."""
        start, *past = journal
        assert isinstance(start, Started)
        caller.require("start", start.agent)
        self._check_open()
        agent, labels = self.roster.agent(start.agent), {"trigger": "fork", "by": caller.name}
        opening = replace(start, labels=labels), *past
        message = Message(agent, "A fork.", labels, start.run, start.run, opening=opening)
        return await admission.admit(self._station, message)

    async def fire(
        self, name: str, data: Any = None, *, key: str | None = None, caller: Caller = OWNER
    ) -> Fired:
        """Start the agents that listen for this event, among those that the caller may start.

        Raises `Rejected` only if admission refused them all.
        """
        caller.require("start")
        self._check_open()
        agents = [agent for agent in self.roster.agents.values() if caller.may("start", agent.name)]
        data, labels = payloads.shallow(data), {"by": caller.name}
        fired = await events.fire(self._station, agents, name, data, _key(caller, key), labels)
        if fired.rejections and not fired.runs:
            raise fired.rejections[0]
        return fired

    async def receive(self, webhook: str, headers: Mapping[str, str], body: bytes) -> Received:
        """A webhook's signature stands in for a token."""
        self._check_open()
        return await webhooks.receive(self._station, webhook, headers, body)

    def _check_open(self) -> None:
        if self.host.leaving:
            raise Unavailable("The service is stopping, so this was not recorded. Send it again shortly.")

    # Deciding and managing

    async def decide(self, request: str, decision: Decision, *, caller: Caller = OWNER) -> str:
        """Returns the root run. Raises `NotFound`, `Expired` or `AlreadyDecided`."""
        caller.require("decide")
        found = await self.store.request(request)
        await self._root(found.run, caller, "decide")
        if found.reviewer and caller != OWNER and caller.name.casefold() != found.reviewer.casefold():
            raise Forbidden(f"This review was escalated to {found.reviewer}, so it takes their token.")
        root = await self._runs.decide(found.id, self.host.scrub(replace(decision, by=caller.name)))
        logs.info("request.decided", request=found.id, run=root, decision=decision.verb, by=caller.name)
        self._station.stir()
        return root

    async def cancel(self, run: str, *, caller: Caller = OWNER) -> Summary:
        root = await self._root(run, caller, None, unless_own="manage")
        summary = await self._runs.cancel(root.run, by=caller.name)
        self._station.stir()
        try:
            return await self.run(root.run, caller=caller)
        except Forbidden:
            return withholding.bare(summary)

    async def retry(self, delivery_id: str, *, caller: Caller = OWNER) -> Delivery:
        """Try a delivery that failed for good again, under the same id."""
        caller.require("manage")
        found = await sending.find(self._station, delivery_id)
        caller.require("manage", found.agent)
        return await sending.retry(self._station, found)

    # Looking

    async def run(self, run: str, *, caller: Caller = OWNER) -> Summary:
        summary, sees_drafts = await self._look(run, caller)
        return summary if sees_drafts else withholding.summary(summary)

    async def inspect(self, run: str, *, caller: Caller = OWNER) -> Summary:
        """The same, for a face that goes on to read the whole journal."""
        summary, sees_drafts = await self._look(run, caller)
        if not sees_drafts:
            raise Forbidden("This agent's answers are reviewed, so its journals take the scope 'read'.")
        return summary

    async def runs(self, query: Query, *, caller: Caller = OWNER) -> list[Summary]:
        caller.require("read", query.agent)
        if query.agent is not None or not caller.agents:
            return await self.store.runs(query)
        page = replace(query, limit=query.offset + query.limit, offset=0)
        found = [each for name in caller.agents for each in await self.store.runs(replace(page, agent=name))]
        return sorted(found, key=lambda each: (each.created, each.run), reverse=True)[
            query.offset : page.limit
        ]

    async def inbox(self, limit: int = 200, offset: int = 0, *, caller: Caller = OWNER) -> list[Request]:
        caller.require("decide" if caller.may("decide") else "read")
        if not caller.agents:
            return await self.store.inbox(limit, offset)
        return await self._station.database.read(
            lambda link: glances.inbox_of(link, caller.agents, limit, offset)
        )

    async def follow(
        self, run: str, after: int = 0, *, stay: bool = False, caller: Caller = OWNER
    ) -> Updates:
        """The run's events after the first `after`, and its deltas while this process drives it.

        It ends when the run is at rest, or with `stay` when the service stops. A None comes now and then,
        for a face to keep its connection alive with. Close it when done: `contextlib.aclosing`.
        """
        summary, sees_drafts = await self._look(run, caller)
        updates = self._followers.follow(summary, after, stay)
        return updates if sees_drafts else _without_drafts(updates)

    async def agents(self, *, caller: Caller = OWNER) -> list[AgentStatus]:
        caller.require("read")
        visible = [agent for agent in self.roster.agents.values() if caller.may("read", agent.name)]
        return await overview.statuses(self._station, visible)

    def broken(self, *, caller: Caller = OWNER) -> list[Broken]:
        """The agent files that could not be served."""
        caller.require("read")
        return (
            [] if caller.agents else [Broken(file, self.host.scrub(why)) for file, why in self.roster.broken]
        )

    async def deliveries(
        self,
        *,
        state: outbox.State | None = None,
        run: str | None = None,
        agent: str | None = None,
        limit: int = 50,
        offset: int = 0,
        caller: Caller = OWNER,
    ) -> list[Delivery]:
        """Answers and notices, newest first."""
        caller.require("read", agent)
        agents = [agent] if agent else caller.agents
        return await self._station.database.read(
            lambda link: outbox.find(link, agents, state, run, limit, offset)
        )

    async def metrics(self, *, caller: Caller = OWNER) -> bytes:
        """In Prometheus's text format."""
        caller.require("read")
        if caller.agents:
            raise Forbidden("Metrics cover every agent, so they take a token that is not limited to some.")
        return await overview.exposition(self._station)

    async def _look(self, run: str, caller: Caller) -> tuple[Summary, bool]:
        """A run that the caller may see, and whether that includes what has not passed review."""
        summary = await self.store.summary(run)
        name = (await self._root(summary.root, caller, None, unless_own="read")).agent
        agent = self.roster.agents.get(name)
        unguarded = agent is not None and not withholding.has_review(agent)
        return summary, unguarded or caller.may("read", name) or caller.may("decide", name)

    async def _root(
        self, run: str, caller: Caller, always: Scope | None, unless_own: Scope | None = None
    ) -> Summary:
        """The top of a run's tree, if the caller has the scopes for it. Its own runs are those it started."""
        root = await self.store.summary(run)
        root = root if root.parent is None else await self.store.summary(root.root)
        own = caller.may("start", root.agent) and root.labels.get("by") == caller.name
        for scope in filter(None, (always, None if own else unless_own)):
            caller.require(scope, root.agent)
        return root


async def _without_drafts(updates: Updates) -> Updates:
    async with aclosing(updates):
        async for update in updates:
            if update is None or (update := withholding.update(update)):
                yield update


def _checked_url(url: str) -> str | None:
    if url.strip() and not re.fullmatch(
        r"https?://(\[[0-9a-fA-F:]+]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", url.strip(), re.A
    ):
        raise ConfigError(f"The console's address is written like https://agents.example.org, not {url!r}.")
    return url.strip().rstrip("/") or None


def _key(caller: Caller, key: str | None) -> str:
    """Each caller has keys of its own, so that none can reach another's runs by guessing."""
    if key is not None and not 0 < len(key) <= 255:
        raise ConfigError("An idempotency key has 1 to 255 characters.")
    return f"{caller.name}\0{key or os.urandom(16).hex()}"
