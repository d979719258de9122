"""Starting a run, sending to it, resuming it and following it. Each ends in the same call to the driver."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any, TypedDict

from msgspec.structs import replace

from treadle.config.spec import AgentSpec
from treadle.core.errors import ConfigError, NotFound, RunBusy, TreadleError
from treadle.core.events import Imported, Noted, Said, Started, Stopped, Vetoed
from treadle.core.labels import checked
from treadle.core.messages import NO_USAGE, Content, Usage, User
from treadle.core.outcomes import Outcome, Waiting
from treadle.core.ports.store import Store
from treadle.core.state import last_setup
from treadle.core.summary import Summary
from treadle.middleware.chain import Chain
from treadle.runtime import conversations, deps, driver, side_requests, workspaces
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.background import Background
from treadle.runtime.checks import typed
from treadle.runtime.context import Ask, TreeContext, Update, Watch
from treadle.runtime.journal import Journal, log, started
from treadle.runtime.routing import check_models
from treadle.stores import open_store

Location = str | os.PathLike[str] | Store | None


class DriveOptions(TypedDict, total=False):
    store: Location  # a path, a postgresql:// URL or ":memory:"; by default TREADLE_STORE
    deps: Any  # for tools, as `Context.deps`
    ask: Ask | None  # settles requests in place; without it, a run that needs a person parks
    watch: Watch | None  # is given each update as it happens


class StartOptions(DriveOptions, total=False):
    run_id: str | None  # if this run exists it is resumed, so a job that is started twice runs once
    scope: str | None  # whose memory to use, in place of the agent's
    labels: dict[str, str]
    dry_run: bool  # withhold every call that is not read-only
    conversation: str | None  # messages to this agent with exactly this key continue one run
    history: Sequence[Any] | None  # earlier messages, for a run or a conversation that begins now


def store_at(location: Location) -> Store:
    return open_store(location) if location is None or isinstance(location, str | os.PathLike) else location


def new_tree(options: DriveOptions, background: Background | None = None) -> TreeContext:
    watchers = [watch] if (watch := options.get("watch")) else []
    store, ask = store_at(options.get("store")), options.get("ask")
    return TreeContext(store, options.get("deps"), ask, watchers, traced=True, background=background)


def tree_to_go_on(options: DriveOptions) -> TreeContext:
    """For a run that exists. Passing over `dry_run` in silence would let its effects happen."""
    if options.get("dry_run"):
        raise ConfigError(
            "A run is dry or real from its start, so resume and send take no dry_run. "
            "To try a real run's next step, use fork(run, turn, dry_run=True)."
        )
    return new_tree(options)


def first_event(agent: AgentSpec, options: StartOptions) -> Started:
    if unknown := options.keys() - StartOptions.__optional_keys__:
        raise TypeError(f"A run takes no option {min(unknown)!r}.")
    run = options.get("run_id")
    if run and not (isinstance(run, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", run)):
        raise ConfigError(f"A run id is 1 to 64 letters, digits, '_' or '-', not {run!r}.")
    scope = None if options.get("scope") is None else checked_scope(options["scope"])
    labels, dry_run = checked(options.get("labels") or {}), bool(options.get("dry_run"))
    return started(agent, run, scope=scope, labels=labels, dry_run=dry_run)


def checked_scope(scope: object) -> str:
    if not isinstance(scope, str):
        raise ConfigError(f"scope must be text, not {type(scope).__name__}.")
    return scope


async def message(
    tree: TreeContext, agent: AgentSpec, run: Started | str, content: tuple[Content, ...]
) -> Said | Vetoed:
    """What a message to a root run comes to. Every one passes here before it is stored anywhere."""
    tree.scrub.add(agent.secrets)
    if not agent.screens_messages:
        return Said(content)
    chain, used = _chain(tree, agent, await tree.store.start(run) if isinstance(run, str) else run)
    said = await chain.message(content)
    return replace(said, usage=sum(used, NO_USAGE))


async def imported(
    tree: TreeContext, agent: AgentSpec, start: Started, messages: Sequence[Any] | None
) -> list[Imported]:
    """What a history comes to, if it holds anything."""
    if messages is None:
        return []
    from treadle.runtime import history

    chain, used = _chain(tree, agent, start)
    screened = await history.read(messages, chain)
    return [Imported(screened, sum(used, NO_USAGE))] if screened else []


def _chain(tree: TreeContext, agent: AgentSpec, start: Started) -> tuple[Chain, list[Usage]]:
    """For text that no driver has yet. The list gets what its middleware spends."""
    used: list[Usage] = []
    context = tree.run_context(start, start, side_requests.asker([agent], tree.scrub, used.append))
    return Chain(agent.middleware, context, agent.limits.tool_time), used


async def drive(journal: Journal, agent: AgentSpec) -> Outcome[Any]:
    tree = journal.tree
    outcome = await driver.drive(ActiveRun(journal, agent, background=tree.background))
    if tree.background is None:  # a chat needs its folder until it ends
        await remove_old_workspaces(tree, agent)
    return typed(agent, outcome)


async def remove_old_workspaces(tree: TreeContext, agent: AgentSpec) -> None:
    """There may be no service to do it."""
    if any(each.run_workspace for each in agent.with_team()):
        await workspaces.remove_expired(tree)


async def start(
    tree: TreeContext,
    agent: AgentSpec,
    content: tuple[Content, ...],
    options: StartOptions,
    *,
    generated: bool = False,
) -> Outcome[Any]:
    if options.get("conversation") is not None:
        return await _converse(tree, agent, content, options)
    first = replace(first_event(agent, options), named=bool(options.get("run_id")) and not generated)
    said = await message(tree, agent, first, content)
    journal = await _existing(tree, first) if options.get("run_id") else None
    if journal is None:
        journal = Journal.new(tree, first)
        journal.add_mail(*await imported(tree, agent, first, options.get("history")), said)
        return await drive(journal, agent)
    state, length = journal.state, journal.state.seq
    heard = (*state.conversation.messages, *state.conversation.pending)
    if not isinstance(said, Said) or User(tree.scrub(said.content)) not in heard:
        text = f"Run {state.run} exists, so this prompt was not used. To add it to that run, use send."
        log.warning("%s", text)
        journal.publish(Noted("warning", text, at=tree.clock()))
    outcome = await drive(journal, agent)
    # If it had ended already, whoever watches still waits to hear how.
    if state.seq == length and state.outcome is not None:
        journal.publish(Stopped(state.outcome, at=state.now))
    return outcome


async def _converse(
    tree: TreeContext, agent: AgentSpec, content: tuple[Content, ...], options: StartOptions
) -> Outcome[Any]:
    """Each message waits for those before it, so that its caller gets an answer of its own."""
    if options.get("run_id"):
        raise ConfigError("A conversation's run has an id of its own, so give no run_id with it.")
    key, first = options["conversation"], first_event(agent, options)
    run = conversations.run_of(agent.name, key, dry_run=first.dry_run)
    first = replace(first, run=run, labels={**first.labels, conversations.LABEL: str(key)})
    async with AsyncExitStack() as stack:
        async with tree.store.waiting_line(run) as place:
            take_turn = partial(_take_turn, tree, agent, first, content, options)
            while not (await place.is_first() and (taken := await take_turn())):
                await place.wait()
            if isinstance(taken, Journal):
                stack.push_async_callback(taken.release)  # in case of a cancel before the driver has it
        if isinstance(taken, Journal):
            return await drive(taken, agent)
    Journal.new(tree, first).publish(Stopped(taken, at=tree.clock()))
    return taken


async def _take_turn(
    tree: TreeContext, agent: AgentSpec, first: Started, content: tuple[Content, ...], options: StartOptions
) -> Journal | Waiting | None:
    """The run, with the message in it; or what its live driver waits for; or None while that one works."""
    try:
        summary = await tree.store.summary(first.run)
    except NotFound:
        return await _begin(tree, agent, first, content, options.get("history"))
    if await tree.store.driven(first.run):
        if not (requests := await conversations.open_requests(tree.store, summary)):
            return None
        conversations.check_owner(await tree.store.start(first.run), tree.scrub(first))
        await post(tree, agent, first.run, content)
        detail = "The message is recorded. The model will hear it once these requests are settled."
        totals = {"run": summary.run, "agent": summary.agent, "turns": summary.turns, "usage": summary.usage}
        return replace(Waiting(None, detail, requests=tuple(requests)), **totals)
    with suppress(RunBusy, NotFound):
        if not await tree.store.may_add_message(first.run, first.agent):
            return None
        journal = await Journal.claim(tree, first.run)
        try:
            conversations.check_owner(journal.state.start, tree.scrub(first))
            journal.add_mail(await message(tree, agent, journal.state.start, content))
        except BaseException:
            await journal.release()
            raise
        return journal
    return None


async def _begin(
    tree: TreeContext, agent: AgentSpec, first: Started, content: tuple[Content, ...], history: Any
) -> Journal | None:
    """It is stored at once, so that the next message finds it. None if another process was quicker."""
    check_models([agent], ())
    journal = Journal.new(tree, first)
    for event in (*await imported(tree, agent, first, history), await message(tree, agent, first, content)):
        journal.record(event)
    with suppress(RunBusy):
        await journal.commit()
        return journal
    return None


async def _existing(tree: TreeContext, first: Started) -> Journal | None:
    run = first.run
    try:
        journal = await Journal.claim(tree, run)
    except NotFound:
        return None
    start = journal.state.start
    # Driven as a root, a sub-agent would be free of its parent's rules.
    if start.ancestors or start.agent != first.agent:
        await journal.release()
        owner = f"the team of run {start.ancestors[0]}" if start.ancestors else f"agent '{start.agent}'"
        raise ConfigError(f"Run {run} exists, and belongs to {owner}. Choose another run id.")
    if start.dry_run != first.dry_run:
        await journal.release()
        kind = "a dry run" if start.dry_run else "not a dry run"
        raise ConfigError(f"Run {run} exists, and is {kind}. Choose another run id.")
    return journal


async def resume(tree: TreeContext, agent: AgentSpec, run: str) -> Outcome[Any]:
    """Drive the tree that this run, or prefix, belongs to. Raises `RunBusy` if it has a live driver."""
    root = await root_of(tree, agent, run)
    return await drive(await Journal.claim(tree, root.run), agent)


async def send(
    tree: TreeContext, agent: AgentSpec, run: str, content: tuple[Content, ...]
) -> Outcome[Any] | None:
    root = await post(tree, agent, run, content)
    try:
        return await resume(tree, agent, root)
    except RunBusy:
        return None


async def post(tree: TreeContext, agent: AgentSpec, run: str, content: tuple[Content, ...]) -> str:
    """Leave a message for the root, and name it. An error leaves none, so a retry says it once."""
    summary = await root_of(tree, agent, run)
    check_message(agent, summary)
    if not await tree.store.driven(root := summary.run):
        deps.require(summary.deps, tree.fingerprint)
        check_models([agent], () if agent.models else last_setup(await tree.store.events(root)).models)
    await tree.store.post({root: tree.scrub(await message(tree, agent, root, content))})
    return root


def check_message(agent: AgentSpec, root: Summary, fault: type[TreadleError] = ConfigError) -> None:
    """A real run stays real, so an agent that is set to dry runs gives it no new work."""
    if agent.dry_run and not root.dry_run:
        raise fault(f"Agent {agent.name} has dry_run set, and run {root.run} is a real one. Fork it instead.")


async def root_of(tree: TreeContext, agent: AgentSpec, run: str) -> Summary:
    # Where callers choose the ids, one that does not exist must not be taken for a sub-agent's.
    summary = await tree.store.summary(run, lambda root: root.agent == agent.name and not root.named)
    root = summary if summary.parent is None else await tree.store.summary(summary.root)
    if root.agent != agent.name:
        raise ConfigError(
            f"Run {root.run} belongs to agent '{root.agent}', not '{agent.name}'. "
            f"If it is the same agent, give it its old name (name: {root.agent}). If not, fork the run."
        )
    return root


class Follower:
    """The updates of a tree while some work drives it. An error of the work is raised after the last."""

    def __init__(self, tree: TreeContext, work: Coroutine[Any, Any, Outcome[Any]]) -> None:
        self._queue: asyncio.Queue[Update | None] = asyncio.Queue()
        tree.watchers.append(self._queue.put_nowait)
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(lambda _: self._queue.put_nowait(None))

    async def __aiter__(self) -> AsyncIterator[Update]:
        while (update := await self._queue.get()) is not None:
            yield update
            self._queue.task_done()
        self.task.result()

    async def caught_up(self) -> None:
        """Wait until the reader has dealt with every update so far."""
        await self._queue.join()

    async def aclose(self) -> None:
        """Cancel the work if it has not ended, and wait for it to record that."""
        if self.task.cancel():
            await asyncio.wait([self.task])


def following(tree: TreeContext, work: Coroutine[Any, Any, Outcome[Any]]) -> "aclosing[Follower]":
    """For `async with`. Leaving before the end of the updates cancels the work."""
    return aclosing(Follower(tree, work))
