"""The service's periodic work, and which of it is failing or hanging."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from treadle.core.errors import TreadleError
from treadle.runtime.context import TreeContext
from treadle.service import logs
from treadle.util.tasks import wait_until_set

POLL = 0.25  # seconds between polls of the store, for what the clock or another process has made due
HANGING = 10.0  # seconds in which a poll has handed on nothing and has not ended
FORGET = 25.0  # seconds after a failure; work that is still due has been tried again by then

# The steps that due work depends on, and that work in words.
_WORK = {
    "runs": "runs",
    "run": "runs",
    "timers and deliveries": "timers and deliveries",
    "timer": "timers",
    "delivery": "deliveries",
    "outcomes": "outcomes",
    "outcome": "outcomes",
}


Step = Callable[[], Awaitable[object]]


class Progress:
    """Lets health tell when due work does not move."""

    def __init__(self) -> None:
        self._failed: dict[tuple[str, ...], float] = {}  # by step and id, unless it has succeeded since
        self._polls: dict[object, tuple[str, float]] = {}  # by task: the step, and when it last moved

    @contextmanager
    def attempt(self, step: str, **fields: str) -> Iterator[None]:
        """An error is logged and goes no further. The store still holds the work, so it is tried again."""
        key = (step, *fields.values())
        try:
            yield
        except Exception as error:
            if key not in self._failed:  # or a full disk would get several lines a second
                traced = None if isinstance(error, TreadleError) else error
                logs.error("worker.error", traced, step=step, error=str(error), **fields)
            self._failed[key] = time.monotonic()
        else:
            self._failed.pop(key, None)

    @contextmanager
    def poll(self, step: str) -> Iterator[None]:
        """An attempt that should end soon, or else call `moved` as it goes."""
        self._polls[task := asyncio.current_task()] = step, time.monotonic()
        try:
            with self.attempt(step):
                yield
        finally:
            del self._polls[task]

    def moved(self) -> None:
        if (task := asyncio.current_task()) in self._polls:
            self._polls[task] = self._polls[task][0], time.monotonic()

    def forget_old_failures(self) -> None:
        """Another worker may have done the work, or a person cancelled it."""
        now = time.monotonic()
        self._failed = {key: at for key, at in self._failed.items() if now - at < FORGET}

    def problem(self) -> str | None:
        self.forget_old_failures()
        hanging = [step for step, at in self._polls.values() if time.monotonic() - at > HANGING]
        stuck = [_WORK[step] for step in (*hanging, *(key[0] for key in self._failed)) if step in _WORK]
        return f"{stuck[0]} are due and do not move" if stuck else None


class Loops:
    def __init__(self, tree: TreeContext, progress: Progress, before_poll: Step) -> None:
        self._tree, self._progress, self._before_poll = tree, progress, before_poll
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake_events: list[asyncio.Event] = []

    def every(self, seconds: float, name: str, step: Step) -> None:
        async def loop() -> None:
            while True:
                with self._progress.attempt(name):
                    await step()
                await asyncio.sleep(seconds)

        self._keep_running(name, loop)

    def poll(self, name: str, step: Step) -> None:
        """Take this step every `POLL` seconds, and at each `wake`."""
        self._wake_events.append(woken := asyncio.Event())

        async def loop() -> None:
            while True:
                await self._before_poll()
                woken.clear()
                with self._progress.poll(name):
                    await step()
                await asyncio.sleep(0.02)  # so that a burst is taken in batches
                await wait_until_set(woken, POLL)

        self._keep_running(name, loop)

    def wake(self) -> None:
        for event in self._wake_events:
            event.set()

    def cancel(self) -> set["asyncio.Task[None]"]:
        """End them all. Returns their tasks."""
        tasks, self._tasks, self._wake_events = self._tasks, set(), []
        for each in tasks:
            each.cancel()
        return tasks

    def _keep_running(self, name: str, loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Only `cancel` ends a loop for good. A tool may cancel a task that is not its own."""

        def restart(ended: "asyncio.Task[None]") -> None:
            if ended in self._tasks and not self._tree.shutting_down:
                self._tasks.remove(ended)
                logs.error("worker.restarted", None if ended.cancelled() else ended.exception(), step=name)
                self._keep_running(name, loop)

        self._tasks.add(task := asyncio.create_task(loop(), name=f"treadle {name}"))
        task.add_done_callback(restart)
