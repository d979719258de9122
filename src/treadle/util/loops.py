"""Run async work from sync code. `asyncio.run` would wait for ever for a task or thread that does not end."""

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from treadle.util import tasks
from treadle.util.threads import DaemonExecutor

T = TypeVar("T")

_idle: list[asyncio.Runner] = []  # each list operation is atomic, so there is no lock
_last = threading.local()


def run_once(work: Coroutine[Any, Any, T]) -> T:
    """On a new loop, which is then closed."""
    runner = _new_runner()
    try:
        return runner.run(work)
    finally:
        _close(runner)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Calls that follow one another share a loop, so that what a tool opened in one works in the next."""
    runner = _last.runner = _take()
    reusable = False
    try:
        result = runner.run(work, context=contextvars.copy_context())
        reusable = True
        return result
    except Exception:  # but not Ctrl-C, which may have left work half done
        reusable = True
        raise
    finally:
        if reusable and not _has_left_a_task(runner):
            _idle.append(runner)
        else:
            _close(runner)


def _take() -> asyncio.Runner:
    """This thread's last one if it is free, since a tool may keep a connection for each thread."""
    with suppress(AttributeError, ValueError):
        runner: asyncio.Runner = _last.runner
        _idle.remove(runner)
        return runner
    with suppress(IndexError):
        return _idle.pop()
    return _new_runner()


def _new_runner() -> asyncio.Runner:
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # so it is not tied to this thread
    runner.get_loop().set_default_executor(DaemonExecutor())
    return runner


def _close(runner: asyncio.Runner) -> None:
    loop = runner.get_loop()
    if running := asyncio.all_tasks(loop):
        loop.run_until_complete(tasks.stop(running))
    if _has_left_a_task(runner):
        threading.Thread(target=runner.close, name="treadle-left-behind", daemon=True).start()
    else:
        runner.close()


def _has_left_a_task(runner: asyncio.Runner) -> bool:
    return any(map(tasks.is_left, asyncio.all_tasks(runner.get_loop())))


@atexit.register
def _close_idle() -> None:
    while _idle:
        # From Python 3.12 no thread can start now, and closing asks for one once all else is done.
        with suppress(RuntimeError):
            _close(_idle.pop())


def _leave_to_the_parent() -> None:
    """A fork shares each loop's selector with its parent, whose loop would never wake if it were closed."""
    while _idle:
        vars(_idle.pop().get_loop()).update(close=lambda: None, is_closed=lambda: True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
