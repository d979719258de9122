"""The `RunClient` that acts on a service, on behalf of one caller."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from treadle.core.errors import AlreadyDecided, Expired, TreadleError
from treadle.core.events import PAUSED, Noted
from treadle.core.outcomes import Decision, Outcome, Request
from treadle.core.summary import Summary
from treadle.runtime.agent import Agent
from treadle.runtime.context import Ask, Update
from treadle.runtime.prompts import Prompt
from treadle.server.protocols.run_client import Show, open_requests
from treadle.service.access import Caller
from treadle.service.context import ServiceContext
from treadle.service.operations import Operations
from treadle.transcript.delays import pause_of


class ServiceRunClient:
    """Everything goes through the service, so the caller's scopes and the agent's admission hold."""

    def __init__(self, service: ServiceContext, caller: Caller) -> None:
        self._service, self._caller = service, caller
        self._operations = Operations(service, caller)

    @property
    def agents(self) -> Mapping[str, Agent[Any]]:
        return self._operations.served("start")

    def may_decide(self, agent: Agent[Any]) -> bool:
        return self._caller.may("decide", agent.name)

    def is_reviewer(self, request: Request) -> bool:
        return self._operations.is_reviewer(request)

    async def summary(self, run: str) -> Summary:
        return await self._operations.run(run)

    async def decide(self, request: Request, decision: Decision) -> None:
        with suppress(AlreadyDecided, Expired):
            await self._operations.decide(request.id, decision)

    async def work(
        self, agent: Agent[Any], run: str | None, prompt: Prompt | None, show: Show, ask: Ask | None
    ) -> Outcome[Any]:
        seen = 0 if run is None else (await self._operations.stops(run))[0]
        if run is None:
            run = await self._operations.start(agent.name, prompt or "")
        elif prompt is not None:
            await self._operations.send(run, prompt)
        async with self.cancel_on_disconnect(run):
            if agent.name in await self._operations.paused():
                await show(Update(run, agent.name, 0, Noted(PAUSED, str(pause_of(agent.name)))))
            subscription = await self._operations.follow(run, seen)
            while True:
                with subscription:
                    async for update in subscription:
                        await show(update)
                outcome = subscription.outcome()
                if ask is None or not await self._ask(outcome, ask):
                    return outcome

    async def _ask(self, outcome: Outcome[Any], ask: Ask) -> bool:
        """Whether a request was decided, so that the run goes on."""
        for request in filter(self.is_reviewer, open_requests(outcome)):
            if (decision := await ask(request)) is not None:
                await self.decide(request, decision)
                return True
        return False

    @asynccontextmanager
    async def cancel_on_disconnect(self, run: str) -> AsyncIterator[None]:
        """A client that disconnects cancels its working run, unless the service is shutting down."""
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            if not self._service.tree.shutting_down:
                with anyio.CancelScope(shield=True), suppress(TreadleError):
                    if (await self.summary(run)).outcome is None:  # a request stays open for the inbox
                        await self._operations.cancel(run)
            raise
