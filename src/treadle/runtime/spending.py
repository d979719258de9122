"""Requests in flight count against the limits that a tree shares, so that many cannot pass one together."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from treadle.core.events import Progress
from treadle.core.messages import NO_USAGE, Usage
from treadle.core.ports.model import Emit

ASSUMED_REPLY = 8_192  # tokens, for an agent that sets no `max_tokens`


@dataclass(eq=False)
class Reservation:
    agent: str
    estimate: Usage  # with no cost, if the model gives its price only with its reply
    wide: Usage  # the same with room to spare, until a reply shows how good this agent's estimates are
    spent: str | None = None  # the limit that forbids the request after all
    used: Usage | None = None  # set by whoever gets the reply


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


@asynccontextmanager
async def reserved(
    meters: Sequence[Meter], agent: str, estimate: Callable[[int], Usage], most: int | None, emit: Emit
) -> AsyncIterator[Reservation]:
    """Wait until the requests in flight leave room under every limit. Record what is used before leaving.

    `estimate` is given the length of a reply, and `most` is the agent's `max_tokens`.
    """
    meters = [meter for meter in meters if meter.is_limited()]
    if any(map(Meter.is_full, meters)):
        emit(Progress("Waiting for room in the budget. With a lower max_tokens, more requests fit at once"))
    while full := next(filter(Meter.is_full, meters), None):
        await full.wait()
    reservation = Reservation(agent, NO_USAGE, NO_USAGE)
    if meters:
        most = most or ASSUMED_REPLY
        reservation.estimate, reservation.wide = estimate(most), estimate(max(most, ASSUMED_REPLY))
    for meter in meters:
        meter.add(reservation)
    try:
        yield reservation
    finally:
        for meter in meters:
            meter.remove(reservation)
