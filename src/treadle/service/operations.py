"""What the API, the console and the protocols can do with a service, checked against the caller's scopes."""

import asyncio
import os
from collections.abc import AsyncGenerator, Container, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from treadle.core import attachments
from treadle.core.apply import begin
from treadle.core.calls import derive_id
from treadle.core.closure import Closure
from treadle.core.errors import ConfigError, NotFound
from treadle.core.events import Event, Requested, Stopped
from treadle.core.labels import checked, given, refuse_own
from treadle.core.outcomes import Decision, Done, Outcome, Request
from treadle.core.ports.store import Query
from treadle.core.summary import Summary
from treadle.replay.fork import check_turn, forked
from treadle.runtime import conversations
from treadle.runtime.agent import Agent
from treadle.runtime.context import Update
from treadle.runtime.journal import started
from treadle.runtime.launch import check_message
from treadle.runtime.prompts import Prompt
from treadle.runtime.runs import Runs
from treadle.service import admission, draft_filter, logs, status, steering
from treadle.service.access import OWNER, Caller, Scope
from treadle.service.admission import Message
from treadle.service.context import ServiceContext
from treadle.service.errors import Conflict, Forbidden, Unserved
from treadle.service.idle import Idle, why_idle
from treadle.service.registry import BrokenFile, Reloaded
from treadle.service.request_history import History, history_of
from treadle.service.status import AgentStatus
from treadle.service.stranded import Stranded
from treadle.service.subscriptions import Subscription
from treadle.service.triggers import events, payloads, schedule
from treadle.service.triggers.events import Fired
from treadle.stores import outbox, requests
from treadle.stores.outbox import Delivery, DeliveryState

__all__ = ["Delivery", "DeliveryState", "Operations"]


class MessageOptions(TypedDict, total=False):
    key: str | None  # a repeat with the same key gets the same run
    conversation: str | None  # messages with the same one continue one run
    labels: dict[str, str] | None
    scope: str | None  # whose notes the run uses
    history: Sequence[Any] | None  # earlier messages, for a run that begins now
    dry_run: bool  # withhold every call that is not read-only


class Operations:
    """Each raises `Forbidden` if the caller may not do it."""

    def __init__(self, service: ServiceContext, caller: Caller) -> None:
        self.caller, self._service = caller, service
        self._store, self._registry = service.store, service.registry

    # Starting. Each returns once the work is on disk, and raises `Rejected` if admission says no.

    async def start(self, agent: str, prompt: Prompt, **options: Unpack[MessageOptions]) -> str:
        return await admission.admit(self._service, self._message(agent, prompt, options))

    async def start_stream(
        self, agent: str, prompt: Prompt, **options: Unpack[MessageOptions]
    ) -> AsyncGenerator[Update, None]:
        """`start`, and then the updates that come of this message. It is for a caller who may see drafts."""
        self.caller.require("read", agent)
        message = self._message(agent, prompt, options)
        subscription = self._service.subscriptions.subscribe(
            Summary(message.run or message.id, agent), message=message.id
        )
        return await subscription.after(partial(admission.admit, self._service, message))

    async def start_and_follow(
        self, agent: str, prompt: Prompt, **options: Unpack[MessageOptions]
    ) -> Subscription:
        """`start_stream` for any caller. It misses the deltas of replies that end before it is read."""
        message = self._message(agent, prompt, options)
        summary, sees_drafts = await self._readable(await admission.admit(self._service, message))
        return self._service.subscriptions.subscribe(summary, drafts=sees_drafts, message=message.id)

    def _message(self, agent: str, prompt: Prompt, options: MessageOptions) -> Message:
        if unknown := options.keys() - MessageOptions.__optional_keys__:
            raise TypeError(f"A message takes no option {min(unknown)!r}.")
        self.caller.require("start", agent)
        if (scope := options.get("scope")) is not None:  # it opens the notes of whoever has that scope
            self.caller.require("manage", agent)
        self._service.check_open()
        refuse_own(labels := checked(options.get("labels") or {}))
        labels, run = labels | {"trigger": "api", "by": self.caller.name}, None
        dry_run = bool(options.get("dry_run"))
        if conversation := options.get("conversation"):
            labels[conversations.LABEL], run = conversation, self.run_of(agent, conversation, dry_run=dry_run)
        spec, key = self._registry.agent(agent).spec, self._key(options.get("key"))
        history = options.get("history")
        return Message(spec, prompt, labels, key, run, scope, exact=True, history=history, dry_run=dry_run)

    async def waits_for(self, run: str) -> list[Request]:
        """The requests that hold up a message to this run, if the caller may see the run."""
        try:
            summary, sees_drafts = await self._readable(run)
        except (Forbidden, NotFound):
            return []
        found = await conversations.open_requests(self._store, summary)
        return found if sees_drafts else list(map(draft_filter.request, found))

    def run_of(self, agent: str, conversation: str, *, dry_run: bool = False) -> str:
        """The id that a conversation's run has, or will have. Each caller's conversations are its own."""
        dry_run = dry_run or self._registry.agent(agent).spec.dry_run
        return conversations.run_of(agent, conversation, self.caller.name, dry_run=dry_run)

    async def send(self, run: str, prompt: Prompt, *, key: str | None = None) -> str:
        """Continue a finished run, or steer a live one."""
        _, root = await self._find(run, "start", unless_own="manage")
        self._service.check_open()
        labels = given(root.labels) | {"trigger": "message", "by": self.caller.name, "after": root.run}
        check_message(agent := self._registry.agent(root.agent).spec, root, Conflict)
        message = Message(agent, prompt, labels, self._key(key), root.run, exact=True, dry_run=root.dry_run)
        return await admission.admit(self._service, message)

    async def fork(self, run: str, turn: int, prompt: Prompt | None, key: str) -> str:
        """Start a fork of this run's tree. The same key again gets the same run."""
        root = await self._store.summary((await self.inspect(run)).root)
        self.caller.require("start", root.agent)
        self._service.check_open()
        events = await self._store.events(root.run)
        check_turn(events, turn)
        agent = self._registry.agent(root.agent).spec
        labels = given(root.labels) | {"trigger": "fork", "by": self.caller.name}
        new = derive_id(root.run, self.caller.name, key, length=16)
        old = begin(events[0]).start
        folder = "." if old.own_workspace else old.workspace
        start = started(agent, new, folder, old.scope, labels, after=old)
        opening = await forked(self._service.tree, agent, events, turn, prompt, start, own=True)
        message = Message(agent, "A fork.", labels, new, new, opening=tuple(opening), dry_run=root.dry_run)
        return await admission.admit(self._service, message)

    async def fire(self, name: str, data: Any = None, *, key: str | None = None) -> Fired:
        """Start the agents that listen for this event, among those that the caller may start.

        Raises `Rejected` only if admission refused them all.
        """
        self.caller.require("start")
        self._service.check_open()
        reaches = partial(self.caller.may, "start")
        data, labels = payloads.shallow(data), {"by": self.caller.name}
        fired = await events.fire(self._service, reaches, name, data, self._key(key), labels)
        if fired.rejections and not fired.runs:
            raise fired.rejections[0]
        return fired

    def _key(self, key: str | None) -> str:
        """Each caller has keys of its own, so that none can reach another's runs by guessing."""
        if key is not None and not 0 < len(key) <= 255:
            raise ConfigError("An idempotency key has 1 to 255 characters.")
        return f"{self.caller.name}\0{conversations.valid_unicode(key) if key else os.urandom(16).hex()}"

    # Deciding and managing

    async def decide(self, request: str, decision: Decision) -> str:
        """Returns the root run. Raises `NotFound`, `Expired`, `AlreadyDecided` or `Conflict`."""
        self.caller.require("decide")
        found, by = await self.request(request), self.caller.name
        if not self.is_reviewer(found):
            raise Forbidden(f"This review was escalated to {found.reviewer}, so it takes their token.")
        agent = await self.agent_of(found.run)
        if decision.verb == "escalate" and decision.to:
            self._check_reviewer(decision.to, agent)
        if not self.serves(agent) and await self.still_open([found]):
            for each in await self._service.stranded_work():
                if each.agent == agent and each.ours:
                    raise Unserved(f"Nothing would run, so this request stays open. {each.detail}")
        root = await Runs(self._store).decide(found.id, self._service.tree.scrub(replace(decision, by=by)))
        logs.info("request.decided", request=found.id, run=root, decision=decision.verb, by=by)
        self._service.wake_worker()
        return root

    def reviewers(self, agent: str) -> list[str]:
        """The names of the others who may decide this agent's requests."""
        names = [each.name for each in self._service.tokens.callers if each.may("decide", agent)]
        spec = self._registry.specs.get(agent)
        names += spec.service.deciders if spec else []
        return [name for name in dict.fromkeys(names) if name != self.caller.name]

    def _check_reviewer(self, name: str, agent: str) -> None:
        """A name that nobody has would lock out all but the owner, which matters if there are others."""
        others = self.reviewers(agent)
        is_alone = not others and len(self._service.tokens.callers) == 1
        if not is_alone and name.lower() not in [each.lower() for each in (self.caller.name, *others)]:
            names = ", ".join(others) or "nobody"
            raise ConfigError(f"Nobody named {name[:64]!r} may decide this. It can be escalated to {names}.")

    def is_reviewer(self, request: Request) -> bool:
        """False if it was escalated to someone else."""
        if request.reviewer and not self.caller.has_token:
            return request.reviewer.lower() == self.caller.name.lower()
        return not request.reviewer or self.caller in (OWNER, self._service.tokens.named(request.reviewer))

    async def cancel(self, run: str) -> Summary:
        _, root = await self._find(run, None, unless_own="manage")
        summary = await Runs(self._store).cancel(root.run, by=self.caller.name)
        self._service.wake_worker()
        try:
            return await self.run(root.run)
        except Forbidden:
            return draft_filter.bare(summary)

    async def delete(self, run: str) -> str:
        """Having started a run is not enough, since its journal is the record of what it did."""
        self.caller.require("manage")
        try:
            await self._find(run, "manage")
        except NotFound:
            await self._store.wipe()  # a retry finishes a delete that was cut short, though its run is gone
            raise
        [root] = await Runs(self._store).delete(run)
        logs.info("run.deleted", run=root, by=self.caller.name)
        return root

    async def pause(self, agent: str | None) -> None:
        """None is every agent of the store."""
        await self._check_pausable(agent)
        await self._store.pause(agent)
        await self._service.read_pauses()
        logs.info("agent.paused", agent=agent or "all", by=self.caller.name)

    async def unpause(self, agent: str | None) -> None:
        await self._check_pausable(agent)
        await self._store.unpause(agent)
        logs.info("agent.unpaused", agent=agent or "all", by=self.caller.name)
        self._service.wake_worker()

    async def _check_pausable(self, agent: str | None) -> None:
        if agent is None:
            self._require_all("manage", "This acts on every agent, so it takes")
            return
        self.caller.require("manage", agent)
        if agent not in await self._store.ever_served():
            self._registry.agent(agent)

    def _require_all(self, scope: Scope, why: str) -> None:
        self.caller.require(scope)
        if self.caller.agents:
            raise Forbidden(f"{why} a token that is not limited to some.")

    async def trigger(self, agent: str, *, key: str | None = None) -> str:
        """Start the agent's scheduled job now. It passes admission like any other."""
        self.caller.require("manage", agent)
        self._service.check_open()
        spec = self._registry.agent(agent).spec
        return await schedule.start_now(self._service, spec, self._key(key), self.caller.name)

    async def resume(self, run: str) -> str:
        """Returns the root run. Raises `Conflict` if it has not ended, or has nothing left to do."""
        _, root = await self._find(run, "manage")
        if not await self.is_served(root.agent):
            raise Unserved(f"No service has agent {root.agent}. Go on with: treadle resume {root.run}")
        await steering.reopen(self._service.tree, root.run)
        logs.info("run.resumed", run=root.run, agent=root.agent, by=self.caller.name)
        self._service.wake_worker()
        return root.run

    async def resume_failed(self, agent: str | None = None, *, since: float | None = None) -> list[str]:
        """Those of this service's agents that the caller manages, or of one."""
        self.caller.require("manage", agent)
        names, resumed = [self._registry.agent(agent).name] if agent else self.served("manage"), []
        for name in names:
            for each in await steering.failed_since(self._store, since, name):
                with suppress(Conflict):
                    resumed.append(await self.resume(each.run))
        return resumed

    async def reload(self) -> Reloaded:
        self._require_all("manage", "This acts on every agent, so it takes")
        self._service.check_open()
        return await steering.reload(self._service)

    async def retry(self, delivery_id: str) -> Delivery:
        """Try a delivery that failed for good again, under the same id."""
        found = await self._delivery(delivery_id)
        pending = await self._service.sender.retry(self._registry.specs.get(found.agent), found)
        self._service.wake_worker()
        return pending

    async def dismiss(self, delivery_id: str) -> Delivery:
        """Give up a delivery that is not sent, so that its run may be pruned."""
        found = await self._service.sender.dismiss(await self._delivery(delivery_id))
        logs.info("delivery.dismissed", id=found.id, run=found.run, by=self.caller.name)
        return found

    async def _delivery(self, delivery_id: str) -> Delivery:
        self.caller.require("manage")
        found = await self._service.sender.find(delivery_id)
        self.caller.require("manage", found.agent)
        return found

    # Reading

    async def run(self, run: str) -> Summary:
        summary, sees_drafts = await self._readable(run)
        return summary if sees_drafts else draft_filter.summary(summary)

    async def inspect(self, run: str) -> Summary:
        """The same, for an interface that goes on to read the whole journal."""
        summary, sees_drafts = await self._readable(run)
        if not sees_drafts:
            raise Forbidden("This agent's answers are reviewed, so its journals take the scope 'read'.")
        return summary

    async def root_of(self, run: str) -> Summary:
        """The top of the tree of a run that the caller may see, or whose requests it may."""
        return (await self._find(run, None, unless_own=self._inbox_scope))[1]

    async def tree(self, run: str) -> list[Summary]:
        """A run, and then all below it."""
        summary = await self.inspect(run)
        return [summary, *await self._store.descendants(summary.run)]

    async def events(self, run: str, after: int = 0) -> list[Event]:
        return await self._store.events((await self.inspect(run)).run, after)

    async def journals(self, run: str) -> dict[str, list[Event]]:
        """Its own is first, and then those of all below it."""
        return await self._store.journals((await self.inspect(run)).run)

    async def stops(self, run: str) -> tuple[int, dict[int, Outcome[Any]]]:
        """The length of a run's journal, and each outcome that it has had, by its place in that."""
        summary, sees_drafts = await self._readable(run)
        journal = await self._store.events(summary.run)
        stops = {seq: each.outcome for seq, each in enumerate(journal, 1) if isinstance(each, Stopped)}
        return len(journal), {
            n: each if sees_drafts else draft_filter.outcome(each) for n, each in stops.items()
        }

    async def attachment(self, run: str, sha256: str, name: str) -> bytes:
        """Of an answer or a draft of this run, among those that the caller may see."""
        summary, root = await self._find(run, None, unless_own=self._inbox_scope)
        sees_drafts = self.caller.may("read", root.agent) or self.caller.may("decide", root.agent)
        sees_answers = self.caller.may("read", root.agent) or (summary is root and self._is_own(root))
        journal = await self._store.events(summary.run)
        for event in journal:
            match event:
                case Requested(Request(attachments=files)) if sees_drafts:
                    pass
                case Stopped(Done(attachments=files)) if sees_answers:
                    pass
                case _:
                    continue
            for each in files:
                if (each.sha256, each.name) == (sha256, name):
                    return attachments.read(journal, [each]).popitem()[1]
        raise NotFound(f"Run {summary.run} has no such attached file.")

    async def why_idle(self, run: Summary) -> Idle:
        return await why_idle(run, self._store)

    async def still_open(self, among: Sequence[Request]) -> list[Request]:
        return await self._store.still_open(among)

    async def runs(self, query: Query) -> list[Summary]:
        self.caller.require("read", query.agent)
        if query.agent is not None or not self.caller.agents:
            return await self._store.runs(query)
        page = replace(query, limit=query.offset + query.limit, offset=0)
        found = [
            each for name in self.caller.agents for each in await self._store.runs(replace(page, agent=name))
        ]
        found.sort(key=lambda each: (each.created, each.run), reverse=True)
        return found[query.offset : page.limit]

    async def own_runs(self, query: Query) -> list[Summary]:
        """Those that the caller started, without their drafts, which a search could tell of."""
        self.caller.require("start", query.agent)
        query = replace(query, search=None, labels={**(query.labels or {}), "by": self.caller.name})
        found = await self._store.runs(query)
        return [draft_filter.summary(each) for each in found if self.caller.may("start", each.agent)]

    async def inbox(self, limit: int = 200, offset: int = 0, agent: str | None = None) -> list[Request]:
        """`agent` is that of a request's root."""
        self.caller.require(self._inbox_scope, agent)
        agents = [agent] if agent else self.caller.agents
        return await self._service.database.read(
            lambda connection: requests.inbox(connection, limit, offset, agents)
        )

    @property
    def _inbox_scope(self) -> Scope:
        return "decide" if self.caller.may("decide") else "read"

    async def request(self, request: str) -> Request:
        """Open or not."""
        self.caller.require(scope := self._inbox_scope)
        found = await self._store.request(request, lambda root: self.caller.may(scope, root.agent))
        self.caller.require(scope, await self.agent_of(found.run))
        return found

    async def agent_of(self, run: str) -> str:
        """At the top of a request's run. A summary would do, but it holds all of the run's open requests."""
        start = await self._store.start(run)
        return (await self._store.start(start.ancestors[0]) if start.ancestors else start).agent

    async def closure(self, request: str) -> Closure | None:
        """How, when and by whom it was closed. None while it is open."""
        return await self._store.closure(await self.request(request))

    async def histories(self, requests: Sequence[str]) -> list[History]:
        """Of requests of one run, whose journal is read once."""
        found = [await self.request(each) for each in requests]
        (run,) = {each.run for each in found}
        if any(each.kind == "uncertain" for each in found):
            journals = await self._store.journals((await self._store.summary(run)).root)
        else:
            journals = {run: await self._store.events(run)}
        return await asyncio.to_thread(lambda: [history_of(each, journals) for each in found])

    async def follow(self, run: str, after: int = 0, *, stay: bool = False) -> Subscription:
        """Its events after the first `after`, its deltas if this process drives it, and its outcome."""
        summary, sees_drafts = await self._readable(run)
        return self._service.subscriptions.subscribe(summary, after, stay=stay, drafts=sees_drafts)

    async def agents(self) -> list[AgentStatus]:
        self.caller.require("read")
        visible = [agent for agent in self._registry.specs.values() if self.caller.may("read", agent.name)]
        return await status.statuses(self._service, visible)

    def served(self, scope: Scope) -> dict[str, Agent[Any]]:
        """This service's agents, among those for which the caller has a scope."""
        return {name: each for name, each in self._registry.agents.items() if self.caller.may(scope, name)}

    def agent(self, name: str) -> Agent[Any]:
        """One that the caller may start."""
        self.caller.require("start", name)
        return self._registry.agent(name)

    def serves(self, agent: str) -> bool:
        return agent in self._registry.agents

    async def is_served(self, agent: str) -> bool:
        """By this service, or by another live one on the store."""
        return self.serves(agent) or await self._store.is_served(agent)

    async def paused(self) -> Container[str]:
        return await self._service.read_pauses()

    async def stranded(self) -> list[Stranded]:
        """The agents that have unfinished runs, and that nobody serves."""
        found = await self._service.stranded_work()
        return [each for each in found if self.caller.may(self._inbox_scope, each.agent)]

    def broken(self) -> list[BrokenFile]:
        """The agent files that could not be served."""
        self.caller.require("read")
        return [] if self.caller.agents else self._service.broken

    async def deliveries(
        self,
        *,
        state: DeliveryState | None = None,
        run: str | None = None,
        agent: str | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> list[Delivery]:
        """Answers and notices, newest first."""
        self.caller.require("read", agent)
        agents = [agent] if agent else self.caller.agents
        return await self._service.database.read(
            lambda connection: outbox.find(connection, agents, state, run, limit, offset)
        )

    async def metrics(self) -> bytes:
        """In Prometheus's text format."""
        self._require_all("read", "Metrics cover every agent, so they take")
        return await status.exposition(self._service)

    async def _readable(self, run: str) -> tuple[Summary, bool]:
        """A run that the caller may see, and whether that includes what has not passed review."""
        summary, root = await self._find(run, None, unless_own="read")
        name = root.agent
        agent = self._registry.specs.get(name)
        unreviewed = agent is not None and not draft_filter.has_review(agent)
        return summary, unreviewed or self.caller.may("read", name) or self.caller.may("decide", name)

    def _is_own(self, root: Summary) -> bool:
        return self.caller.may("start", root.agent) and root.labels.get("by") == self.caller.name

    async def _find(
        self, run: str, always: Scope | None, unless_own: Scope | None = None
    ) -> tuple[Summary, Summary]:
        """A run and the top of its tree, if the caller has the scopes for it.

        A prefix is looked for only where the caller has them, or may read, so it tells of no other run.
        """

        def needed(root: Summary) -> list[Scope]:
            return [scope for scope in (always, None if self._is_own(root) else unless_own) if scope]

        def visible(root: Summary) -> bool:
            may = partial(self.caller.may, agent=root.agent)
            return may("read") or all(map(may, needed(root)))

        summary = await self._store.summary(run, visible)
        root = summary if summary.parent is None else await self._store.summary(summary.root)
        for scope in needed(root):
            self.caller.require(scope, root.agent)
        return summary, root
