"""Requests in flight count against the limits that a tree shares, so that many cannot pass one together."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from treadle.core.events import Progress
from treadle.core.labels import BATCH_KEY
from treadle.core.messages import NO_USAGE, Usage
from treadle.core.ports.model import Emit
from treadle.core.ports.store import Query, Store
from treadle.core.setup import Limits
from treadle.core.state import State

ASSUMED_REPLY = 8_192  # tokens, for an agent that sets no `max_tokens`
_PAGE = 500  # of a batch's runs, read at once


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
        return max(each.tokens for each in known), math.inf if unpriced else max(
            each.cost or 0.0 for each in known
        )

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

    def __init__(self, limits: Limits, used: Usage) -> None:
        super().__init__(self._left)
        self._limits, self._used, self._began = limits, used, time.monotonic()
        self._working: dict[str, tuple[State, Usage]] = {}  # each with what `_used` has of it

    def count(self, root: State, before: Usage) -> None:
        """From now on, all that this run has used beyond `before` counts."""
        self._working[root.run] = root, before

    @contextmanager
    def counting(self, root: State) -> Iterator[None]:
        """While it is driven, what this run uses counts at once."""
        self.count(root, before := root.usage)
        try:
            yield
        finally:
            del self._working[root.run]
            self._used += root.usage - before

    def spent(self) -> str | None:
        """The limit of which nothing is left."""
        return next((name for name, rest in self._left().items() if rest <= 0), None)

    def _left(self) -> dict[str, float]:
        limits = self._limits
        rest = {} if limits.time is None else {"time": limits.time - (time.monotonic() - self._began)}
        if limits.tokens is not None or limits.cost is not None:
            used = sum((state.usage - before for state, before in self._working.values()), self._used)
            if limits.tokens is not None:
                rest["tokens"] = limits.tokens - used.tokens
            if limits.cost is not None:  # an unknown cost cannot be shown to be under the limit
                rest["cost"] = 0.0 if used.cost is None else limits.cost - used.cost
        return rest


async def spent_by_batch(store: Store, key: str, limits: Limits, but: str = "") -> Usage:
    """By all its runs so far, `but` one. With nothing to hold it against, it is not worked out."""
    spent, offset = NO_USAGE, 0
    while (limits.cost is not None or limits.tokens is not None) and (
        page := await store.runs(Query(limit=_PAGE, offset=offset, labels={BATCH_KEY: key}))
    ):
        spent, offset = sum((each.usage for each in page if each.run != but), spent), offset + _PAGE
    return spent


async def budget_of_row(store: Store, root: State) -> SharedBudget | None:
    """For a row that is driven outside its batch, as after an approval."""
    if (limits := await store.batch_budget(key := root.start.labels[BATCH_KEY])) is None:
        return None
    shared = SharedBudget(limits, await spent_by_batch(store, key, limits, but=root.run))
    shared.count(root, NO_USAGE)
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
