"""Requests in flight count against the limits that a tree shares, so that many cannot pass one together."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from treadle.core.events import Progress
from treadle.core.labels import BATCH_KEY
from treadle.core.messages import NO_USAGE, Usage
from treadle.core.ports.model import Emit
from treadle.core.ports.store import Query, Store
from treadle.core.setup import Limits
from treadle.core.state import State

ASSUMED_REPLY = 8_192  # tokens, for an agent that sets no `max_tokens`
_PAGE = 500  # of a batch's runs, read at once

Charge = Callable[[Usage], Awaitable[Usage | None]]  # as `Store.charge_batch`


@dataclass(eq=False)
class Reservation:
    agent: str
    meters: Sequence["Meter"]
    estimate: Usage  # with no cost, if the model gives its price only with its reply
    wide: Usage  # the same with room to spare, until a reply shows how good this agent's estimates are
    spent: str | None = None  # the limit that forbids the request after all
    used: Usage | None = None  # set by whoever gets the reply

    def release(self) -> None:
        for meter in self.meters:
            meter.remove(self)


class Meter:
    """The requests in flight under some limits. `left` is what is not yet spent of each."""

    def __init__(self, left: Callable[[], Mapping[str, float]]) -> None:
        self.left = left
        self._in_flight: list[Reservation] = []
        self._dearest: dict[str, Usage] = {}  # by agent
        self._freed = asyncio.Event()

    def is_limited(self) -> bool:
        return "tokens" in (left := self.left()) or "cost" in left

    def is_full(self) -> bool:
        if not self._in_flight:
            return False
        left, (tokens, costs) = self.left(), zip(*map(self._most, self._in_flight), strict=True)
        return sum(tokens) >= left.get("tokens", math.inf) or ("cost" in left and sum(costs) >= left["cost"])

    def _most(self, reservation: Reservation) -> tuple[float, float]:
        """An estimate can be wrong, so a request counts for no less than the dearest that has ended."""
        tried = reservation.agent in self._dearest
        known = [reservation.estimate if tried else reservation.wide, *self._dearest.values()]
        unpriced = not tried and reservation.wide.cost is None
        cost = math.inf if unpriced else max(each.cost or 0.0 for each in known)
        return max(each.tokens for each in known), cost

    async def wait(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    def add(self, reservation: Reservation) -> None:
        self._in_flight.append(reservation)

    def remove(self, reservation: Reservation) -> None:
        self._in_flight.remove(reservation)
        if (used := reservation.used) is not None:
            known = used, self._dearest.get(reservation.agent, used)
            self._dearest[reservation.agent] = max(known, key=lambda each: (each.cost or 0.0, each.tokens))
        self._freed.set()


class SharedBudget(Meter):
    """The limits on all the runs of a batch together. Its time runs from now."""

    def __init__(self, limits: Limits, used: Usage, charge: Charge | None = None) -> None:
        """`charge` is how it learns what the batch's other drivers spend, if it may have any."""
        super().__init__(self._left)
        self._limits, self._charge, self._began = limits, charge, time.monotonic()
        self._elsewhere = used  # by earlier attempts and other drivers
        self._ended = self._charged = NO_USAGE  # of its own: by runs that have stopped; told to `charge`
        self._working: dict[str, tuple[State, Usage]] = {}  # each with what it had used before
        self._sharing = asyncio.Lock()

    def count(self, root: State) -> None:
        """From now on, what this run uses counts at once."""
        self._working[root.run] = root, root.usage

    @contextmanager
    def counting(self, root: State) -> Iterator[None]:
        self.count(root)
        try:
            yield
        finally:
            self._ended += root.usage - self._working.pop(root.run)[1]

    async def share(self) -> None:
        """Tell the other drivers what was spent here, and learn what they have spent."""
        if self._charge is not None and _limits_usage(self._limits):
            async with self._sharing:
                own = self._own()
                total, self._charged = await self._charge(own - self._charged), own
                self._elsewhere = self._elsewhere if total is None else total - own

    def spent(self) -> str | None:
        """The limit of which nothing is left."""
        return next((name for name, rest in self._left().items() if rest <= 0), None)

    def _own(self) -> Usage:
        return sum((state.usage - before for state, before in self._working.values()), self._ended)

    def _left(self) -> dict[str, float]:
        limits = self._limits
        rest = {} if limits.time is None else {"time": limits.time - (time.monotonic() - self._began)}
        if _limits_usage(limits):
            used = self._elsewhere + self._own()
            if limits.tokens is not None:
                rest["tokens"] = limits.tokens - used.tokens
            if limits.cost is not None:  # an unknown cost cannot be shown to be under the limit
                rest["cost"] = 0.0 if used.cost is None else limits.cost - used.cost
        return rest


def _limits_usage(limits: Limits) -> bool:
    return limits.tokens is not None or limits.cost is not None


async def spent_by_batch(store: Store, key: str, limits: Limits) -> Usage:
    """By all its runs so far. With nothing to hold it against, it is not worked out."""
    spent, offset = NO_USAGE, 0
    while _limits_usage(limits) and (
        page := await store.runs(Query(limit=_PAGE, offset=offset, labels={BATCH_KEY: key}))
    ):
        spent, offset = sum((each.usage for each in page), spent), offset + _PAGE
    return spent


async def budget_of_row(store: Store, root: State) -> SharedBudget | None:
    """For a row that is driven outside its batch, as after an approval."""
    if (limits := await store.batch_budget(key := root.start.labels[BATCH_KEY])) is None:
        return None
    shared = SharedBudget(limits, NO_USAGE, partial(store.charge_batch, key))
    shared.count(root)
    return shared


async def reserve(
    meters: Sequence[Meter], agent: str, estimate: Callable[[int], Usage], most: int | None, emit: Emit
) -> Reservation:
    """Wait until the requests in flight leave room under every limit. Record what is used, then release it.

    `estimate` is given the length of a reply, and `most` is the agent's `max_tokens`.
    """
    meters = [meter for meter in meters if meter.is_limited()]
    if any(map(Meter.is_full, meters)):
        emit(Progress("Waiting for room in the budget. With a lower max_tokens, more requests fit at once"))
    while full := next(filter(Meter.is_full, meters), None):
        await full.wait()
    reservation = Reservation(agent, meters, NO_USAGE, NO_USAGE)
    if meters:
        most = most or ASSUMED_REPLY
        reservation.estimate, reservation.wide = estimate(most), estimate(max(most, ASSUMED_REPLY))
    for meter in meters:
        meter.add(reservation)
    return reservation
