"""Blocking work, in reusable daemon threads.

The standard executor caps how many calls overlap and joins its threads at exit, so one blocked tool
would hold up Ctrl-C. These threads are simply left behind.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_Job = tuple["asyncio.Future[Any]", contextvars.Context, Callable[..., Any], tuple[Any, ...]]

_IDLE_SECONDS = 30
_idle: list[SimpleQueue[_Job]] = []  # each list operation is atomic, so there is no lock
_importing = threading.Lock()
_loaded: set[str] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


async def in_thread(function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call `function` off the event loop. Cancelling returns at once and leaves it running."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="treadle-tool", daemon=True).start()
    inbox.put((future, contextvars.copy_context(), function, args))
    return await future


async def preload(module: str) -> None:
    """Import a slow module without stalling the loop's other work.

    One at a time: two threads that enter a package by different modules can deadlock, and one then fails.
    """

    def load() -> None:
        with _importing:
            import_module(module)
            _loaded.add(module)

    if module not in _loaded:
        await in_thread(load)


def contained(error: BaseException) -> Exception:
    """`error`, or a stand-in where raising it would end or confuse the event loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    stand_in = RuntimeError(f"the function raised {error!r}")
    stand_in.__cause__ = error
    return stand_in


def _serve(inbox: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _work(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # just taken, so a job is on its way
                _idle.remove(inbox)
                return


def _work(
    inbox: SimpleQueue[_Job],
    future: "asyncio.Future[Any]",
    context: contextvars.Context,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    try:
        value, error = context.run(function, *args), None
    except BaseException as raised:
        value, error = None, contained(raised)
    _idle.append(inbox)  # before the caller wakes, so that its next call finds this thread
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_settle, future, value, error)


def _settle(future: "asyncio.Future[Any]", value: object, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)
