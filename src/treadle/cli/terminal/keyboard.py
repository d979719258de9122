"""Standard input, read so that a signal never waits for it."""

import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from treadle.cli.terminal import output
from treadle.cli.terminal.output import undoing
from treadle.core.errors import ConfigError
from treadle.core.outcomes import Request
from treadle.runtime.prompts import LARGEST_FILE
from treadle.util.text import decode
from treadle.util.threads import in_thread


def attended() -> bool:
    """Whether a person can be asked. A job in the background would be stopped if it tried."""
    if not (output.is_terminal(sys.stdin) and output.is_terminal(sys.stderr)):
        return False
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, AttributeError):
        return True


def user() -> str:
    """Who decides, for the journal."""
    from getpass import getuser

    try:
        return getuser()
    except (OSError, KeyError):
        return ""


def is_reviewer(request: Request) -> bool:
    """False if it was escalated to someone else."""
    return not request.reviewer or request.reviewer.lower() == user().lower()


async def text_of(argument: str) -> str:
    """The argument, or all of standard input for "-"."""
    if argument != "-":
        return argument
    data = bytearray()
    while chunk := await _read():
        data += chunk
        _refuse_excess(data)
    return decode(bytes(data), "standard input")


async def lines() -> AsyncIterator[str]:
    """Each line as soon as it is whole, so that a program can talk through a pipe."""
    data = bytearray()
    while chunk := await _read():
        *whole, rest = chunk.split(b"\n")
        for piece in whole:
            yield decode(bytes(data + piece), "standard input").rstrip("\n")
            data.clear()
        data += rest
        _refuse_excess(data)
    yield decode(bytes(data), "standard input")


@contextmanager
def without_echo() -> Iterator[None]:
    """Keys wait unseen for the next prompt, and do not tear what is being drawn."""
    # A pager at the other end of a pipe sets the terminal's modes too.
    if sys.platform == "win32" or not (attended() and output.is_terminal(output.stdout())):
        yield
        return
    import termios

    def set_modes(modes: list[Any]) -> None:
        if attended():  # the job may have been sent to the background since
            with suppress(termios.error):
                termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)

    before = termios.tcgetattr(sys.stdin)
    set_modes([*before[:3], before[3] & ~termios.ECHO, *before[4:]])
    with undoing(lambda: set_modes(before)):
        yield


async def _read() -> bytes:
    """Unbuffered: a thread that is left holding the buffer's lock would crash the exit."""
    if sys.stdin is None:
        return b""
    source = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    return await in_thread(source.read, 2**20) or b""


def _refuse_excess(data: bytearray) -> None:
    if len(data) > LARGEST_FILE:
        raise ConfigError(
            f"Standard input is larger than {LARGEST_FILE // 2**20} MB. "
            "Save it in the workspace, and let the agent read it with --tools files."
        )
