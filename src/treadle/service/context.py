"""What the parts of one service share. `Service` makes it, and all else is given it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from treadle.core.state import State
from treadle.runtime import launch
from treadle.runtime.agent import Agent
from treadle.service import stranded
from treadle.service.access import Tokens
from treadle.service.crash_loops import Isolation
from treadle.service.daily_cost import DailyCaps
from treadle.service.delivery import formatting, sending
from treadle.service.delivery.sending import Sender
from treadle.service.errors import Unavailable
from treadle.service.loops import Loops, Progress
from treadle.service.metrics import Metrics
from treadle.service.outages import OutageBreaker
from treadle.service.registry import BrokenFile, Registry
from treadle.service.subscriptions import Subscriptions
from treadle.stores.database import Connection
from treadle.stores.service import outages, pauses
from treadle.stores.service.pauses import Pauses
from treadle.stores.store import SqlStore
from treadle.util import clock

_BURST = 3  # messages being admitted at once, from which the worker holds back

Prepare = Callable[[Agent[Any], dict[str, str]], tuple[Agent[Any], Any] | Awaitable[tuple[Agent[Any], Any]]]


class OwnWorker(Protocol):
    id: str

    async def register_agents(self) -> None:
        """Follow a reload."""


class ServiceContext:
    def __init__(
        self,
        store: SqlStore,
        registry: Registry,
        tokens: Tokens,
        url: str | None,
        deps: Any,
        prepare: Prepare | None,
    ) -> None:
        self.store, self.database, self.registry, self.tokens = store, store.database, registry, tokens
        self.url = url  # the console's, for links in notices
        self.tree = launch.new_tree({"store": store, "deps": deps})  # shared by every run that it drives
        self.prepare = prepare
        self.metrics = Metrics()
        self.subscriptions = Subscriptions(store, self.tree)
        self.sender = Sender(store, self.tree.scrub, self.metrics, url)
        self.worker: OwnWorker | None = None
        self.reloading = asyncio.Lock()
        self.progress, self.isolation = Progress(), Isolation()
        self.loops = Loops(self.tree, self.progress, self.yield_to_admission)
        self.store_probe: asyncio.Task[str | None] | None = None
        self.skip_drain = False  # when stopping, do not wait for running calls
        self.admitting = 0  # messages that are being recorded now
        # For each agent: the free places in its queue, and until when that count holds.
        self.free_places: dict[str, tuple[int, float]] = {}

        self.tree.watchers += [self.subscriptions.publish, self.metrics.watch, self.isolation.watch]
        clock.doubt_jumps()
        self.tree.clock = clock.now
        self.tree.daily = DailyCaps(self.database, registry).meter
        self.tree.breaker = self.outages = OutageBreaker(self.database, self._notify_of_outage)
        self.tree.scrub.add(tokens.secrets)
        self.use_registry()

    def use_registry(self) -> None:
        """At the start, and after each reload."""
        self.tree.served = self.registry.served
        for agent in self.registry.agents.values():
            self.tree.scrub.add(agent.secrets)

    @property
    def broken(self) -> list[BrokenFile]:
        return [BrokenFile(each.file, self.tree.scrub(each.error)) for each in self.registry.broken]

    @property
    def unpaused(self) -> list[str]:
        """The agents whose work should be moving, as of the last `read_pauses`."""
        return [name for name in self.registry.specs if name not in self.tree.paused]

    async def read_pauses(self) -> Pauses:
        """The drivers of this process learn of them too."""
        self.tree.paused = found = await self.database.read(pauses.read, quick=True)
        return found

    async def stranded_work(self) -> list[stranded.Stranded]:
        return await self.database.read(
            lambda connection: stranded.find(connection, self.database.leases, self.registry)
        )

    def begin_shutdown(self) -> None:
        """Start nothing more, and end the streams. Called again, do not wait for running calls either."""
        self.skip_drain, self.tree.shutting_down = self.tree.shutting_down, True

    def check_open(self) -> None:
        if self.tree.shutting_down:
            raise Unavailable("The service is stopping, so this was not recorded. Send it again shortly.")

    def _notify_of_outage(self, connection: Connection, root: State, outage: outages.Outage) -> None:
        """Once for each agent. The run that a bad key failed has had a notice of its own."""
        agent = self.registry.specs.get(root.start.agent)
        if agent is None or root.start.dry_run:
            return
        if outage.fault == "unavailable" or outage.agent != agent.name:
            detail = (
                "This run is waiting, as will others that meet the same fault. "
                f"They go on by themselves. {outage.detail}"
            )
            fields = {"type": "run.deferred", "run": root.run, "agent": agent.name, "reason": outage.fault}
            key = f"{agent.name} {outage.source} {outage.since}"
            sending.enqueue(
                connection, agent, key, formatting.with_links(fields | {"detail": detail}, self.url)
            )

    def wake_worker(self) -> None:
        """There is new work in the store. The worker's next poll would find it too, a moment later."""
        self.loops.wake()

    async def yield_to_admission(self) -> None:
        """A sender cannot wait and a recorded run can, so in a burst the worker pauses for up to 0.5 s."""
        for _ in range(25):
            if self.admitting < _BURST:
                return
            await asyncio.sleep(0.02)
