"""Makes commits durable off the event loop. All who are waiting share one flush."""

import asyncio
import queue
import threading
from collections.abc import Callable

from treadle.stores.threads import call_on, on_fork

_IDLE = 5.0  # seconds without work, after which the thread ends
_Waiter = asyncio.Future[None]


class Flusher:
    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._reset()
        on_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._waiters: queue.SimpleQueue[_Waiter] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def flushed(self) -> _Waiter:
        """Resolves after a flush that began after this call."""
        waiter: _Waiter = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiters.put(waiter)
            if not self._running:
                threading.Thread(target=self._serve, name="treadle-flush", daemon=True).start()
                self._running = True
        return waiter

    def _serve(self) -> None:
        while group := self._next_group():
            failure = None
            try:
                self._flush()
            except Exception as error:
                failure = error
            for loop, waiters in group.items():
                call_on(loop, _resolve, waiters, failure)

    def _next_group(self) -> dict[asyncio.AbstractEventLoop, list[_Waiter]]:
        try:
            waiters = [self._waiters.get(timeout=_IDLE)]
        except queue.Empty:
            waiters = []
        with self._lock:
            while not self._waiters.empty():
                waiters.append(self._waiters.get())
            self._running = bool(waiters)
        group: dict[asyncio.AbstractEventLoop, list[_Waiter]] = {}
        for waiter in waiters:
            group.setdefault(waiter.get_loop(), []).append(waiter)
        return group


def _resolve(waiters: list[_Waiter], failure: Exception | None) -> None:
    for waiter in waiters:
        if waiter.done():
            continue
        if failure:
            waiter.set_exception(failure)
        else:
            waiter.set_result(None)
