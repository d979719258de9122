"""Where a protocol's runs are driven: in this process, or by a service on behalf of one caller."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from treadle.core.errors import AlreadyDecided, ConfigError, Expired, NotFound, RunBusy, TreadleError
from treadle.core.events import Stopped
from treadle.core.outcomes import Decision, Outcome, Request, Waiting
from treadle.core.summary import Summary
from treadle.harness.errors import Unavailable
from treadle.runtime import launch
from treadle.runtime.agent import Agent
from treadle.runtime.host import Ask, Host, Update
from treadle.runtime.prompts import Prompt, content_of
from treadle.runtime.runs import Runs
from treadle.stores import glances

if TYPE_CHECKING:
    from treadle.harness.access import Caller
    from treadle.harness.operations import Harness

Show = Callable[[Update], Awaitable[None]]


class Desk(Protocol):
    @property
    def agents(self) -> Mapping[str, Agent[Any]]: ...

    def may_decide(self, agent: Agent[Any]) -> bool: ...

    async def summary(self, run: str) -> Summary: ...

    async def decide(self, request: Request, decision: Decision) -> None:
        """A request that was settled elsewhere in the meantime stays as it was settled."""

    async def work(
        self, agent: Agent[Any], run: str | None, prompt: Prompt | None, show: Show, ask: Ask | None
    ) -> Outcome[Any]:
        """Start a run, or go on with one, until it stops. Cancelling this cancels the run."""


class OwnDesk:
    def __init__(self, agents: Sequence[Agent[Any]], store: launch.Location, face: str) -> None:
        self.agents = {agent.name: agent for agent in agents}
        if twice := [agent.name for agent in agents if self.agents[agent.name] is not agent]:
            raise ConfigError(f"Two agents are named '{twice[0]}'. Give each its own name.")
        self.runs, self._labels = Runs(store), {"face": face}

    def may_decide(self, agent: Agent[Any]) -> bool:
        return True

    async def summary(self, run: str) -> Summary:
        return await self.runs.get(run)

    async def decide(self, request: Request, decision: Decision) -> None:
        with suppress(AlreadyDecided, Expired):
            await self.runs.decide(request.id, decision)

    async def work(
        self, agent: Agent[Any], run: str | None, prompt: Prompt | None, show: Show, ask: Ask | None
    ) -> Outcome[Any]:
        """A run that does not exist yet is started under that id."""
        updates: asyncio.Queue[Update | None] = asyncio.Queue()
        stops: list[Outcome[Any]] = []  # as the journal has them: plain JSON, and scrubbed

        async def ask_in_order(request: Request) -> Decision | None:
            await updates.join()  # a client must have seen a call before it is asked about it
            return await ask(request) if ask else None

        options: launch.DriveOptions = {"store": self.runs.store, "watch": updates.put_nowait}
        host = launch.host_for(options | {"ask": ask_in_order if ask else None})
        async with _running(self._drive(host, agent, run, prompt)) as task:
            task.add_done_callback(lambda _: updates.put_nowait(None))
            while (update := await updates.get()) is not None:
                if not update.depth and isinstance(update.event, Stopped):
                    stops.append(update.event.outcome)
                await show(update)
                updates.task_done()
        outcome = task.result()
        return stops[-1] if stops else (await self.summary(outcome.run)).outcome or outcome

    async def _drive(
        self, host: Host, agent: Agent[Any], run: str | None, prompt: Prompt | None
    ) -> Outcome[Any]:
        if run is not None and prompt is None:
            return await launch.resume(host, agent, run)
        content = content_of(prompt or "")
        if run is None or await self.find(run) is None:
            return await launch.start(host, agent, content, {"run_id": run, "labels": self._labels})
        if (outcome := await launch.send(host, agent, run, content)) is None:
            raise RunBusy(f"Run {run} is being driven elsewhere. It will hear this message at its next turn.")
        return outcome

    async def find(self, run: str) -> Summary | None:
        with suppress(NotFound):
            return await self.summary(run)
        return None


@asynccontextmanager
async def _running(work: Coroutine[Any, Any, Outcome[Any]]) -> AsyncIterator["asyncio.Task[Outcome[Any]]"]:
    """anyio cancels at every await, and a driver needs to be cancelled once and then left to record it."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        if task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])


class ServiceDesk:
    """Everything goes through the service, so the caller's scopes and the agent's admission hold."""

    def __init__(self, harness: "Harness", caller: "Caller") -> None:
        self._harness, self._caller = harness, caller

    @property
    def agents(self) -> Mapping[str, Agent[Any]]:
        served = self._harness.roster.agents
        return {name: agent for name, agent in served.items() if self._caller.may("start", name)}

    def may_decide(self, agent: Agent[Any]) -> bool:
        return self._caller.may("decide", agent.name)

    async def summary(self, run: str) -> Summary:
        return await self._harness.run(run, caller=self._caller)

    async def decide(self, request: Request, decision: Decision) -> None:
        with suppress(AlreadyDecided, Expired):
            await self._harness.decide(request.id, decision, caller=self._caller)

    async def work(
        self, agent: Agent[Any], run: str | None, prompt: Prompt | None, show: Show, ask: Ask | None
    ) -> Outcome[Any]:
        harness, caller = self._harness, self._caller
        seen = 0 if run is None else len(await harness.store.events(run))
        if run is None:
            run = await harness.start(agent.name, prompt or "", caller=caller)
        elif prompt is not None:
            await harness.send(run, prompt, caller=caller)
        async with self.attending(run):
            while True:
                async with aclosing(await harness.follow(run, seen, caller=caller)) as updates:
                    async for update in updates:
                        if update is not None:
                            seen = update.seq or seen
                            await show(update)
                if (outcome := await self.outcome(run)) is None:
                    continue
                if not isinstance(outcome, Waiting) or ask is None or not await self._ask(outcome, ask):
                    return outcome

    async def _ask(self, outcome: Waiting, ask: Ask) -> bool:
        for request in outcome.requests:
            if (decision := await ask(request)) is not None:
                await self.decide(request, decision)
                return True
        return False

    async def outcome(self, run: str) -> Outcome[Any] | None:
        """None if the run has been taken up again."""
        if self._harness.host.leaving:  # an outcome with mail behind it answers an earlier message
            _, resting = await self._harness.store.database.read(lambda link: glances.standing(link, run))
            if not resting:
                raise Unavailable(f"The service is stopping. Run {run} goes on when it is back.")
        return (await self.summary(run)).outcome

    @asynccontextmanager
    async def attending(self, run: str) -> AsyncIterator[None]:
        """A client that hangs up has pressed stop. One whose service goes down has not."""
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            if not self._harness.host.leaving:
                with anyio.CancelScope(shield=True), suppress(TreadleError):
                    if (await self.summary(run)).outcome is None:  # a request stays open for the inbox
                        await self._harness.cancel(run, caller=self._caller)
            raise
