"""Replay a tree of runs: each journal is played to the real driver, a child when its parent calls it."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext, suppress
from functools import cached_property
from typing import Any, cast

from msgspec.structs import replace

from treadle.config.spec import AgentSpec
from treadle.core.errors import ConfigError, Suspended
from treadle.core.events import DepsGiven, Effect, Event, Gated, Requested, Started
from treadle.core.messages import Call
from treadle.core.outcomes import Outcome
from treadle.core.ports.store import Memory, Store
from treadle.core.secrets import Scrubber
from treadle.core.state import folder_of, last_setup
from treadle.core.summary import Summary
from treadle.replay import export
from treadle.replay.candidate import Candidate, lacks_deps
from treadle.replay.cursor import Cursor
from treadle.replay.export import FilePath, Journals
from treadle.replay.playback import Playback
from treadle.replay.recorded import RecordedEffects
from treadle.replay.redact import Patterns, Redactor
from treadle.replay.report import Diverged, Report
from treadle.runtime import driver, workspaces
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.agent import Agent, load
from treadle.runtime.context import TreeContext
from treadle.runtime.journal import started
from treadle.runtime.launch import Location
from treadle.stores.location import private_store
from treadle.util.files import remove_folder

_NO_AGENT = "No agent was given, so the run was held against its recorded setup. Name today's with -a."


async def replay(
    source: FilePath,
    agent: Agent[Any] | None = None,
    *,
    live_tools: bool = False,
    live_model: bool = False,
    same_answers: bool = False,
    redact: Patterns = (),
    store: Location = None,
    deps: Any = None,
) -> Report:
    """Drive `agent` through a run of the store, or an exported file, up to the first difference.

    With no agent, a run of the store has that of its agent file, and a file has only its recorded setup.
    """
    journals, own = await export.load(source, store), not export.is_file(source)
    if agent is None and own and (origin := last_setup(export.root(journals)).origin) is not None:
        agent = load(origin, lenient=not live_tools)
    playback = Playback(journals, Redactor(redact), live_tools, live_model, same_answers)
    return await Player(playback, own=own, deps=deps).replay(agent)


def _with_repeats(events: Sequence[Event]) -> list[Event]:
    """In format 1 a ruling did not say that its call was a repeat. Only the request after it tells."""
    requests = (event.request for event in events if isinstance(event, Requested))
    repeats = {
        each.call for each in requests if each.kind == "uncertain" and each.text.startswith("An identical")
    }
    return [
        replace(event, repeats=Effect(Call(event.call, ""), "", "unknown"))
        if isinstance(event, Gated) and event.call in repeats
        else event
        for event in events
    ]


class _Unshared:
    """For drivers whose mail and sub-runs are recorded. Only live tools' notes and marks reach it."""

    files = ()

    @cached_property
    def _notes(self) -> Store:
        return private_store()

    def watch(self, run: str, wake: object) -> AbstractContextManager[None]:
        return nullcontext()

    async def descendants(self, run: str) -> list[Summary]:
        return []

    async def batch_budget(self, key: str) -> None:
        """Where a batch's budget stopped a row is in the recording."""

    def memory(self, scope: str, source: Callable[[], str], warn: Callable[[], None]) -> Memory:
        return self._notes.memory(scope, source, warn)

    async def journals(self, run: str) -> Journals:
        """The guard looks in these for a passage to show to a person, and a replay asks nobody."""
        return {}

    async def mark_untrusted(self, path: str, *, steered: bool = False) -> None:
        await self._notes.mark_untrusted(path, steered=steered)

    async def is_untrusted(self, path: str, *, steered: bool = False) -> bool:
        return await self._notes.is_untrusted(path, steered=steered)


class Player:
    def __init__(
        self, playback: Playback, *, own: bool, deps: Any = None, stand_in: Agent[Any] | None = None
    ) -> None:
        """An `own` recording is of the user's store. `stand_in` has the live model, if no agent is given."""
        self._playback, self._own, self._stand_in = playback, own, (stand_in or Agent()).spec
        # The clock stands before the run began: when a time limit struck is in the recording.
        self._tree = TreeContext(cast(Store, _Unshared()), deps, clock=lambda: float("-inf"))
        self._workspace = ""
        self._cursors: dict[str, Cursor] = {}

    async def replay(self, agent: Agent[Any] | None) -> Report:
        playback, spec = self._playback, agent.spec if agent else None
        start = playback.start(next(iter(playback.journals)))
        if agent is None and playback.live_tools:
            raise ConfigError("Live tools are those of today's agent. Name it with -a AGENT.md.")
        if agent is None:
            playback.note(_NO_AGENT)
        self._workspace = os.path.abspath(
            (spec or self._stand_in).workspace or export.folder_of(start, own=self._own)
        )
        if start.workspace and not playback.live_tools:
            self._workspace = start.workspace  # recorded calls may spell it out
        with suppress(Diverged):
            await self._play(start.run, spec, None)
        turns = sum(cursor.state.turns for cursor in self._cursors.values())
        found = playback.difference, tuple(playback.notes), tuple(playback.changed_answers)
        return Report(start.run, start.agent, turns, len(self._cursors), *found)

    def _start(
        self, run: str, agent: AgentSpec | None, parent: ActiveRun | None
    ) -> tuple[Started, str | None]:
        """And the folder to make for it: live tools never work in the recorded run's own."""
        recorded = self._playback.start(run)
        if not (self._playback.live_tools and agent and agent.run_workspace):
            return replace(
                recorded, workspace=parent.state.start.workspace if parent else self._workspace
            ), None
        new = started(agent, f"replay-{os.urandom(6).hex()}", after=recorded if self._own else None)
        assert new.own_workspace is not None
        start = replace(recorded, workspace=new.workspace, own_workspace=new.own_workspace)
        return start, folder_of(new.workspace, new.own_workspace.depth)

    def _lacks_deps(self) -> bool:
        had = any(isinstance(each, DepsGiven) for each in export.root(self._playback.journals))
        return had and self._tree.deps is None

    async def _play(self, run: str, agent: AgentSpec | None, parent: ActiveRun | None) -> Outcome[Any] | None:
        """A journal holds all that reached its run from others, so it is played whole, and once."""
        if run in self._cursors:
            return self._cursors[run].state.outcome
        playback = self._playback
        start, made = self._start(run, agent, parent)
        events = [start, *_with_repeats(playback.journals[run][1:])]
        cursor = self._cursors[run] = Cursor(
            dataclasses.replace(self._tree, scrub=Scrubber()), events, playback
        )
        spec = agent or self._stand_in
        if spec.middleware and not playback.live_tools:  # what it returned is in the recording
            spec = replace(spec, middleware=())
        if spec.policy_takes_context and self._lacks_deps():
            playback.note(
                "The policy is given the run's deps, and this replay has none. Its rulings are as recorded."
            )
            spec = replace(spec, policy=lacks_deps)
        place = ActiveRun(cursor, spec, parent)
        candidate = None if agent is None else Candidate(place, playback.mask, live=playback.live_tools)
        effects = RecordedEffects(playback, cursor, place, candidate, self._play)
        async with AsyncExitStack() as stack:
            if made is not None:
                stack.callback(remove_folder, made)
                await workspaces.make(place, start.workspace, made)
            await effects.open(stack)
            while cursor.next_driver():
                with suppress(Suspended):
                    await driver.drive(ActiveRun(cursor, None), lambda _: nullcontext(effects))
            for children in list(playback.children[run].values()):  # those whose call never finished
                for child in children:
                    if playback.difference is None and child not in self._cursors:
                        await effects.replay_child(child)
        return cursor.state.outcome
