"""Deadlines and shutdown that hold even for code that swallows its cancellation.

Python can only ask a task to stop. One that has not stopped `GRACE` seconds later is left behind.
"""

import asyncio
import contextvars
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

from treadle.util.threads import in_thread

T = TypeVar("T")

GRACE = 5.0  # seconds for a cancelled task to clean up

_left: set[asyncio.Future[Any]] = set()


def leave(task: asyncio.Future[Any]) -> None:
    """Nothing will wait for this task again, and its result is dropped."""
    _left.add(task)
    task.add_done_callback(_forget)


def is_left(task: asyncio.Future[Any] | None) -> bool:
    return task in _left


def _forget(task: asyncio.Future[Any]) -> None:
    _left.discard(task)
    if not task.cancelled():
        task.exception()  # or asyncio would log it


async def stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel these, and wait while they clean up."""
    if running := [task for task in tasks if not is_left(task) and task.cancel()]:
        try:
            await asyncio.wait(running, timeout=GRACE)
        finally:
            for task in running:
                leave(task)


async def wait_until_set(event: asyncio.Event, seconds: float) -> None:
    """For at most so many seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def cancellable(work: Awaitable[T]) -> T:
    """Await a user's code in a task of its own, so that a timeout or a cancel ends the wait in any case."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await stop([task])
        raise
    return task.result()


async def call_within(
    seconds: float | None, function: Callable[..., Any], *arguments: object, on_loop: bool = False
) -> Any:
    """The result of a user's function, sync or async. Raises `TimeoutError`."""
    try:
        async with asyncio.timeout(seconds) as deadline:
            result = function(*arguments) if on_loop else await in_thread(function, *arguments)
            return await cancellable(result) if inspect.isawaitable(result) else result
    except TimeoutError:
        if not deadline.expired():
            raise
        raise TimeoutError(f"it timed out after {seconds:.3g} seconds.") from None


@asynccontextmanager
async def entered(
    manager: AbstractAsyncContextManager[T],
    name: str,
    to_open: float | None,
    to_close: float,
    late: Exception,
) -> AsyncIterator[T]:
    """A user's context manager, with seconds for each end. Raises `late` if it does not open in time.

    One task does both, since cancel scopes and task groups must be left by the task that entered them.
    """
    loop = asyncio.get_running_loop()
    opened: asyncio.Future[tuple[T, contextvars.Context]] = loop.create_future()
    closing: asyncio.Future[Exception | None] = loop.create_future()

    async def hold() -> None:
        async with manager as value:
            opened.set_result((value, contextvars.copy_context()))
            if (error := await asyncio.shield(closing)) is not None:
                raise error

    task, failure = asyncio.create_task(hold()), None
    either: list[asyncio.Future[Any]] = [opened, task]
    try:
        await asyncio.wait(either, timeout=to_open, return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            raise (task.done() and task.exception()) or late
        value, context = opened.result()
        for variable, setting in context.items():  # as if it had been entered here
            variable.set(setting)
        yield value
    except Exception as error:
        failure = error
        raise
    finally:
        closing.set_result(failure)
        try:
            if opened.done() and not (await asyncio.wait([task], timeout=to_close))[0]:
                logging.getLogger("treadle").warning("%s did not close within %g seconds.", name, to_close)
            elif opened.done() and not task.cancelled() and task.exception() is not failure:
                task.result()
        finally:
            await stop([task])


class Deadline:
    """Cancels the task that is inside it, as `asyncio.timeout` does, and calls `overdue` if that stays."""

    def __init__(self, seconds: float | None, overdue: Callable[[], None]) -> None:
        self.expired = False
        self._seconds, self._overdue = seconds, overdue
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        self.reset(self._seconds)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        del self._overdue  # or this and its owner would be a cycle, which only the garbage collector frees
        if self._timer is not None:
            self._timer.cancel()
        if self.expired and task is not None and not task.uncancel() and kind is asyncio.CancelledError:
            raise TimeoutError

    def remaining(self) -> float | None:
        return None if self._timer is None else self._timer.when() - self._loop.time()

    def reset(self, seconds: float | None) -> None:
        """From now. This does nothing once it has expired, or outside the block."""
        if self._task is not None and not self.expired:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = (
                None if seconds is None else self._loop.call_later(seconds, self._expire, self._task)
            )

    def _expire(self, task: asyncio.Task[Any]) -> None:
        self.expired = True
        task.cancel()
        self._timer = self._loop.call_later(GRACE, self._overdue)


def after(seconds: float, action: Callable[[], object]) -> threading.Timer:
    """A timer that fires even if the event loop is blocked, and does not keep the process alive."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer
