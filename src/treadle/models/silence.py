"""A timeout that each sign of life puts off. Unlike aiohttp's, it sets no timer for each packet."""

import asyncio
import math
from typing import Any, Self


class Silence:
    """Raises `TimeoutError` once `seconds` pass with no call to `heard`. None is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self._loop = asyncio.get_running_loop()
        self._scope = asyncio.timeout(None)
        self._timer: asyncio.Handle | None = None
        self.heard()

    def heard(self) -> None:
        self._due = self._loop.time() + self._seconds

    async def __aenter__(self) -> Self:
        await self._scope.__aenter__()
        if self._due < math.inf:
            self._timer = self._loop.call_at(self._due, self._check)
        return self

    async def __aexit__(self, *failure: Any) -> None:
        if self._timer:
            self._timer.cancel()
        await self._scope.__aexit__(*failure)

    def _check(self, last: bool = False) -> None:
        if self._due > self._loop.time():
            self._timer = self._loop.call_at(self._due, self._check)
        elif last:
            self._scope.reschedule(0)
        else:  # if it was the loop that stood still, let the reader see what came meanwhile
            self._timer = self._loop.call_soon(self._check, True)
