"""Run a command on an event loop, where Ctrl-C and SIGTERM cancel it and let it record that."""

import asyncio
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec

from treadle.cli import INTERRUPTED
from treadle.cli.terminal import output
from treadle.util import loops, tasks
from treadle.util.signals import handling

P = ParamSpec("P")

_STOP_TIME = 8.0  # seconds for an orderly stop: longer than the driver gives a cancelled tool
_SAME_SIGNAL = (
    0.5  # seconds; a launcher such as `uv run` may pass on the signal that the terminal also sent us
)


def in_loop(command: Callable[P, Coroutine[Any, Any, int | None]]) -> Callable[P, None]:
    """Makes an async function a command. It returns the exit code, or None for 0."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        async def main() -> int | None:
            task = asyncio.current_task()
            assert task is not None
            with cancelling(task, signal.SIGINT, signal.SIGTERM):
                try:
                    return await command(*args, **kwargs)
                except asyncio.CancelledError:
                    return INTERRUPTED
                finally:
                    if task.cancelling():
                        tasks.after(1.0, lambda: os._exit(INTERRUPTED))  # a tool's own thread may never end

        if code := loops.run_once(main()):
            sys.exit(code)

    return run


@contextmanager
def cancelling(task: "asyncio.Task[Any]", *signals: signal.Signals) -> Iterator[None]:
    """A signal cancels the task. A second one, or a task that will not stop, ends the process."""
    came: list[tuple[float, threading.Timer]] = []

    def handle() -> None:
        if not came:
            came.append((time.monotonic(), tasks.after(_STOP_TIME, _abandon)))
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif time.monotonic() - came[0][0] > _SAME_SIGNAL:
            _abandon()

    try:
        with handling(handle, *signals):
            yield
    finally:
        for _, timer in came:
            timer.cancel()


def _abandon() -> None:
    """The journal is safe at every moment, so this is no worse than a crash."""
    output.undo_all()
    cursor = "\x1b[?25h" if output.can_draw(sys.__stderr__) else ""
    with suppress(OSError):
        os.write(
            2, f"{cursor}\nStopped without waiting. `treadle runs` lists what can be resumed.\n".encode()
        )
    os._exit(INTERRUPTED)
