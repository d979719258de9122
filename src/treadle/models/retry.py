"""When to ask again: one run's backoff, and the pauses that all runs in the process share."""

import asyncio
import random
import time
from collections.abc import Hashable

from treadle.core.errors import ModelError
from treadle.core.events import Progress
from treadle.core.ports.model import Emit
from treadle.models.errors import RateLimited

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 8.0  # seconds, as in the official SDKs
_LONGEST_ASKED = 120.0  # the longest delay that a server may ask for
_LONGEST_WITH_FALLBACK = 10.0
_JITTER, _MOST_JITTER = 0.02, 30.0  # seconds for each waiting run, and in all


class _Pause:
    def __init__(self) -> None:
        self.until = 0.0
        self.waiting = 0


_pauses: dict[Hashable, _Pause] = {}


def delay(error: ModelError, failures: int, retries: int, *, last: bool) -> float | None:
    """Seconds until this model is asked again, or None to give it up. `last`: there is no fallback."""
    if isinstance(error, RateLimited) and last:
        retries *= 2  # a rate limit passes, and runs that share one take turns at it
    if error.fault != "unavailable" or failures > retries:
        return None
    if error.retry_after is None:
        return min(_FIRST_DELAY * 2.0 ** min(failures - 1, 10), _LONGEST_DELAY) * random.uniform(0.75, 1)
    if error.retry_after > (_LONGEST_ASKED if last else _LONGEST_WITH_FALLBACK):
        return None
    return error.retry_after * random.uniform(1, 1.1)


def share(key: Hashable, error: ModelError) -> None:
    """Makes every run wait as this one was told to."""
    seconds = error.retry_after
    if seconds is None and isinstance(error, RateLimited):
        seconds = _FIRST_DELAY
    if seconds and seconds <= _LONGEST_ASKED:
        pause = _pauses.setdefault(key, _Pause())
        pause.until = max(pause.until, time.monotonic() + seconds)


def long_paused(key: Hashable) -> bool:
    """Whether a fallback would be better than waiting."""
    return key in _pauses and _pauses[key].until - time.monotonic() > _LONGEST_WITH_FALLBACK


async def wait(key: Hashable, seconds: float, emit: Emit) -> None:
    """Sleeps `seconds` and any shared pause. The more runs wait, the further apart they wake."""
    pause = _pauses.get(key)
    if pause is None or pause.until <= time.monotonic():
        if seconds:
            await asyncio.sleep(seconds)
        return
    if not seconds:
        emit(Progress("Waiting for the provider's rate limit"))
    pause.waiting += 1
    try:
        while (left := max(seconds, pause.until - time.monotonic())) > 0:
            await asyncio.sleep(left + random.uniform(0, min(pause.waiting * _JITTER, _MOST_JITTER)))
            seconds = 0
    finally:
        pause.waiting -= 1
