"""A run that this process holds: its journal, its agent, and its place in the tree (rule 13).

This is the context that the rest of the runtime is given. It drives nothing.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial

from msgspec.structs import replace

from treadle.config.spec import AgentSpec
from treadle.core import budget
from treadle.core.batch import approvals_remain
from treadle.core.events import WAITED, Charged, Noted, Progress, Resumed
from treadle.core.labels import BATCH_KEY
from treadle.core.messages import Settings, Usage
from treadle.core.origins import UntrustedText
from treadle.core.outcomes import Outcome
from treadle.core.ports.middleware import RunContext
from treadle.middleware.chain import Chain, Veto
from treadle.middleware.telemetry import tracer
from treadle.runtime import side_requests, spending
from treadle.runtime.background import Background
from treadle.runtime.journal import Journal
from treadle.runtime.spending import Meter, Reservation, SharedBudget
from treadle.runtime.supervisor import Supervisor

MOST_CHILDREN = 100  # of one run that work at once; the rest wait their turn


class ActiveRun:
    def __init__(
        self,
        journal: Journal,
        agent: AgentSpec | None,
        parent: "ActiveRun | None" = None,
        background: Background | None = None,
    ) -> None:
        """A run that is only to be cancelled, or replayed, needs no agent."""
        self.journal, self.agent, self.parent = journal, agent, parent
        self.tree, self.state = journal.tree, journal.state
        # Its own, then its ancestors', whose rules bind it too.
        self.agents: list[AgentSpec] = [*filter(None, [agent]), *(parent.agents if parent else ())]
        self.supervisor = Supervisor(journal)
        self.meter = Meter(partial(budget.left, self.state))
        self.children: set[ActiveRun] = set()  # that are running now
        self.child_places = asyncio.Semaphore(MOST_CHILDREN)
        self.child_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # What `provenance.py` last read for a script, and how far that script had come.
        self.untrusted_texts: tuple[object, list[UntrustedText]] = None, []
        self.background = background or Background(self)
        self._reports: set[asyncio.Task[None]] = set()  # of progress, while middleware looks at them
        description = agent.description if agent else ""
        self.tracing = tracer.tracing(self.state, self.tree.scrub, description) if self.tree.traced else None
        self.retry_at: float | None = None  # it is waiting out an outage in place
        self.leaving = False  # of a root: its tree starts nothing more, and is left for a later driver
        self._batch_budget = self.tree.batch
        self._reported = self.state.usage if parent is None else None  # what its parent has been charged

    @property
    def root(self) -> "ActiveRun":
        return self if self.parent is None else self.parent.root

    @cached_property
    def context(self) -> RunContext:
        charge, state = partial(self.charge, "middleware"), self.state
        ask_model = side_requests.asker(self.agents, self.tree.scrub, charge, lambda: state.setup.models)
        return self.tree.run_context(state.start, self.root.state.start, ask_model)

    @cached_property
    def middleware(self) -> Chain:
        """Its ancestors' are outside its own. An object that several of them list is applied once."""
        listed = {id(each): each for agent in reversed(self.agents) for each in agent.middleware}
        seconds, flow = (self.agent.limits.tool_time, self.agent.flow) if self.agent else (None, None)
        built_in = [self.tracing] if self.tracing else []
        return Chain([*listed.values()], self.context, seconds, built_in, in_flow=flow is not None)

    def note(self, event: Noted) -> None:
        self.journal.record(event)

    def report(self, tool: str, progress: Progress) -> None:
        async def screened() -> None:
            with suppress(Veto):
                message = await self.middleware.tool_text(tool, progress.message)
                self.journal.emit(replace(progress, message=message))

        if not self.middleware.screens_results:
            self.journal.emit(progress)
        elif self.tree.watchers:
            self._reports.add(task := asyncio.create_task(screened()))
            task.add_done_callback(self._reports.discard)

    async def begin_work(self) -> None:
        unheard = await self.background.begin(self)
        if self.journal.stored:
            self.journal.record(
                Resumed(tuple(self.background.kept), approvals_remain(self.state, self.journal.unread))
            )
        for event in unheard:
            self.note(event)

    async def end_work(self, outcome: Outcome[object] | None) -> None:
        """No call outlives the work that started it (rule 11). There is no outcome after an error."""
        try:
            await self.supervisor.end_calls()
        finally:
            await self.background.end(self.state, outcome)

    def must_leave(self) -> bool:
        """Once true, it stays true for the whole tree, or a parent would wait for a child that has left."""
        root, shared = self.root, self.tree.shared
        root.leaving = root.leaving or shared.shutting_down or root.state.start.agent in shared.paused
        return root.leaving

    def lineage(self) -> Iterator["ActiveRun"]:
        """This run, then its parent, up to the root."""
        run: ActiveRun | None = self
        while run is not None:
            yield run
            run = run.parent

    def at_work(self) -> Iterator["ActiveRun"]:
        """This run, and those below it that are running now."""
        yield self
        for child in self.children:
            yield from child.at_work()

    def charge(self, cause: str, usage: Usage) -> None:
        """For a request to a model that is not a turn."""
        if self.state.outcome is None:
            self.journal.record(Charged(f"{cause}:{self.state.seq}", usage))
            self.supervisor.woken.set()
            self.report_usage()

    def report_usage(self) -> None:
        """What a child spends is its ancestors' at once, so that siblings see it before their next turn."""
        state, parent = self.state, self.parent
        if parent is None or self._reported is state.usage:
            return
        self._reported = state.usage
        if parent.state.outcome is None and parent.state.charged.get(state.run) != state.usage:
            parent.journal.record(Charged(state.run, state.usage))
            parent.supervisor.woken.set()  # it commits before it waits again, so lists and caps see this too
        parent.report_usage()

    @asynccontextmanager
    async def reserved(
        self, priced: Callable[[Usage], Usage], tokens: float, settings: Settings
    ) -> AsyncIterator[Reservation]:
        """Room in the tree's budget for a request that sends this many tokens, unless a limit is spent."""

        def estimate(reply: int) -> Usage:
            return priced(Usage(round(max(tokens, 0)), reply))

        batch = await self.root._batch()
        meters = [*(each.meter for each in self.lineage()), *filter(None, [await self._daily(), batch])]
        name, most = self.state.start.agent, settings.max_tokens
        reservation = await spending.reserve(meters, name, estimate, most, self.journal.emit)
        try:
            if batch is not None:
                await self.tree.patiently(batch.share)
            reservation.spent = await self._spent(batch)
            yield reservation
        finally:
            reservation.release()
        if batch is not None:
            await self.tree.patiently(batch.share)

    async def _daily(self) -> Meter | None:
        daily = self.tree.daily
        return None if daily is None else await self.tree.patiently(partial(daily, self.root.state))

    async def _batch(self) -> SharedBudget | None:
        if self._batch_budget is None and BATCH_KEY in self.state.start.labels:
            found = await self.tree.patiently(partial(spending.budget_of_row, self.tree.store, self.state))
            self._batch_budget = self._batch_budget or found  # a sub-agent may have asked meanwhile
        return self._batch_budget

    async def _spent(self, batch: SharedBudget | None) -> str | None:
        if (daily := await self._daily()) is not None and not daily.left()["cost"]:
            return "daily_cost"
        if batch is not None and (reason := batch.spent()):
            return reason
        for each in self.lineage():
            if reason := budget.spent(each.state):
                return reason
        return "time" if self.parent is not None and self.parent.time_left() == 0 else None

    def time_left(self) -> float | None:
        """Until the first time limit of this run or an ancestor."""
        least = None
        for each in self.lineage():
            if (left := budget.time_left(each.state)) is not None:
                left = max(0.0, left - (self.tree.clock() - each.state.now))
                least = left if least is None else min(least, left)
        return least

    def discount_wait(self) -> None:
        """A wait in place has just ended. It does not count against this run's time or its ancestors'."""
        for each in self.lineage():
            if each.state.setup.limits.time is not None and each.state.outcome is None:
                each.journal.record(Noted(WAITED, "The wait does not count against the time."))
