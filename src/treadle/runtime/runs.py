"""`Runs`: look at the runs in a store and act on them, from any process."""

import asyncio
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from treadle.core import attachments
from treadle.core.apply import fold
from treadle.core.decide import is_unfinished
from treadle.core.errors import ConfigError, NotFound
from treadle.core.events import Event
from treadle.core.labels import checked
from treadle.core.outcomes import Decision, Request
from treadle.core.ports.store import Query, memory_scope
from treadle.core.state import last_setup, summarise
from treadle.core.summary import Summary
from treadle.runtime import decisions, driver, workspaces
from treadle.runtime.agent import Agent, load
from treadle.runtime.launch import Location, checked_scope, new_tree

if TYPE_CHECKING:
    import builtins

CANCEL_PATIENCE = 10.0  # seconds to wait for a live driver to stop


class Runs:
    """The first 4 or more characters are enough for an id that Treadle generated, if they are unique.

    A decision is recorded durably, and returns the root run to resume: `await agent.resume(run)`.
    """

    def __init__(self, store: Location = None) -> None:
        self._tree = new_tree({"store": store})
        self.store = self._tree.store

    async def list(
        self,
        *,
        agent: str | None = None,
        outcome: str | None = None,
        search: str | None = None,
        since: float | None = None,
        until: float | None = None,
        labels: dict[str, str] | None = None,
        limit: int = 50,
        offset: int = 0,
    ) -> "builtins.list[Summary]":
        """Root runs, newest first. Each has all the `labels`."""
        query = Query(agent, outcome, search, since, until, limit, offset, checked(labels or {}))
        return await self.store.runs(query)

    async def get(self, run: str) -> Summary:
        return await self.store.summary(run)

    async def events(self, run: str) -> "builtins.list[Event]":
        return await self.store.events((await self.get(run)).run)

    async def attachments(self, run: str) -> dict[str, bytes]:
        """The files of the run's answer, or of its draft under review, by name."""
        summary = await self.get(run)
        return attachments.read(await self.store.events(summary.run), summary.attachments)

    async def inbox(self, limit: int = 200, offset: int = 0) -> "builtins.list[Request]":
        return await self.store.inbox(limit, offset)

    async def approve(
        self, request: str, *, by: str = "", always: bool = False, arguments: dict[str, Any] | None = None
    ) -> str:
        """The named `arguments` replace the model's. If the gate refuses them, the request opens again."""
        return await self.decide(
            request, Decision("approve", by=by, always=always, arguments=arguments or {})
        )

    async def deny(self, request: str, reason: str = "", *, by: str = "") -> str:
        return await self.decide(request, Decision("deny", reason, by))

    async def answer(self, request: str, text: str, *, by: str = "") -> str:
        return await self.decide(request, Decision("answer", text, by))

    async def review(
        self,
        request: str,
        verb: Literal["approve", "reject", "retry", "escalate"],
        note: str = "",
        *,
        by: str = "",
        to: str | None = None,
        answer: object = None,
    ) -> str:
        """With "approve", `answer` replaces the model's: text, or a value of the output type."""
        return await self.decide(
            request, Decision(verb, note, by, to=to, answer=decisions.answer_text(answer))
        )

    async def decide(self, request: str, decision: Decision) -> str:
        """Raises `NotFound`, `Expired` or `AlreadyDecided`, or `ConfigError` for an unfit edit."""
        found = await self.store.request(request)
        # Not from its summary, which holds all its open requests and would be read once for each of them.
        ancestors = (await self.store.start(found.run)).ancestors
        await decisions.post(self._tree, found, decision, ancestors)
        return ancestors[0] if ancestors else found.run

    async def cancel(self, run: str, *, by: str = "") -> Summary:
        """Cancel the tree that this run belongs to. One that has answered every message stays as it is."""
        root = await self.get((await self.get(run)).root)
        _, at_rest = await self.store.status(root.run)
        # A driver that has only just taken the run has not yet written that it goes on.
        if is_unfinished(root) or not at_rest or await self.store.driven(root.run):
            await driver.cancel(self._tree, root.run, by)
            for _ in range(int(CANCEL_PATIENCE / 0.05)):
                if not await self.store.driven(root.run):
                    break
                await asyncio.sleep(0.05)
            # A driver that was already leaving, as for a pause, has not read the cancel.
            if (await self.get(root.run)).outcome is None and not await self.store.driven(root.run):
                await driver.cancel(self._tree, root.run, by)
        return await self.get(root.run)

    async def delete(self, *runs: str, labels: dict[str, str] | None = None) -> "builtins.list[str]":
        """Erase the trees of these runs, or of all that have these labels. Returns their roots.

        A live one is cancelled first. Ids must be whole, or deleting one twice could take another run.
        """
        if labels is not None and (runs or not labels):
            raise ConfigError("Name the runs to delete, or else give at least one label.")
        try:
            found = await self.list(labels=labels, limit=sys.maxsize) if labels else []
            found += [await self.store.summary(run, lambda _: False) for run in runs]
            roots = [*dict.fromkeys(each.root for each in found)]
            live = [root for root in roots if await self.store.driven(root)]
            await asyncio.gather(*map(self._stop, live))
            await self.store.delete(roots)
            await workspaces.remove_expired(self._tree)
        finally:  # so that trying again finishes a delete that was cut short, though its run is gone
            await self.store.wipe()
        return roots

    async def _stop(self, root: str) -> None:
        """A driver that does not stop in time loses its run, and so can start nothing more (rule 12)."""
        with suppress(NotFound):
            await self.cancel(root)

    async def forget(self, scope: str) -> int:
        """Erase the notes of the runs that were given this `scope`. Returns how many notes that was."""
        count = await self.store.forget(memory_scope("", checked_scope(scope)))
        await self.store.wipe()
        return count

    async def rebuild(self) -> int:
        """Derive the lists of runs and requests from the journals again. Returns the number of runs."""
        return await self.store.rebuild(lambda events: summarise(fold(events)))

    async def agent(self, run: str) -> Agent[Any]:
        """The agent of this run's tree, read again from its file and options."""
        root = (await self.get(run)).root
        if (origin := last_setup(await self.store.events(root)).origin) is None:
            raise ConfigError(
                f"Run {run} has no agent file. Go on from its program: await agent.resume({run!r})."
            )
        return load(origin)
