"""Results go to standard output, and everything else to standard error."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import IO, Any, TextIO, cast

import click

from treadle.cli.terminal.styled import Line, Span, Style, block, folded, render
from treadle.core.markup import UNSAFE
from treadle.util.words import safe_lines

_RESERVED = "treadle.stdout"


def reserve() -> None:
    """Keep standard output for results. From now on, what tools print goes to standard error."""
    context = click.get_current_context()
    if _RESERVED in context.meta:
        return
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        # For good, since a tool's thread or exit handler may outlive the command.
        sys.stdout.flush()
        context.meta[_RESERVED] = os.fdopen(os.dup(1), "w", encoding="utf-8", closefd=False)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
    else:
        context.meta[_RESERVED] = sys.stdout
        context.with_resource(redirect_stdout(sys.stderr))


def stdout() -> TextIO:
    return cast(TextIO, click.get_current_context().meta.get(_RESERVED, sys.stdout))


def is_terminal(stream: IO[Any] | None) -> bool:
    return stream is not None and stream.isatty()


def can_draw(stream: IO[Any] | None) -> bool:
    return is_terminal(stream) and os.environ.get("TERM") != "dumb"


def write(text: str) -> None:
    """A result: untouched for a pipe or a file, and made safe for a terminal."""
    write_bytes((safe_lines(text) if is_terminal(stdout()) else text).encode(errors="replace"))


def write_bytes(data: bytes) -> None:
    if (stream := stdout()) is None:
        return
    try:
        stream.buffer.write(data)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or closing it would fail again
        raise


def write_lines(lines: Iterable[Line]) -> None:
    write_bytes(_joined(lines, stdout()).encode())


def write_json(*values: object) -> None:
    """One line for each value."""
    write_bytes("".join([f"{to_json(value)}\n" for value in values]).encode())


def to_json(value: object) -> str:
    import json

    import msgspec

    return UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1], msgspec.json.encode(value).decode())


def tell_lines(lines: Iterable[Line]) -> None:
    tell_raw(_joined(lines, sys.stderr))


def tell(text: str, style: Style = "") -> None:
    tell_lines(block(text, style))


def warn(text: str) -> None:
    tell(f"warning: {text}", "yellow")


def error(message: str) -> None:
    first, *rest = block(message) or [[]]
    tell_lines([[Span("Error: ", "red"), *first], *rest])


def tell_raw(text: str) -> None:
    """Text that is already safe. A run goes on when nobody reads its progress."""
    if text and sys.stderr is not None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _joined(lines: Iterable[Line], stream: IO[Any] | None) -> str:
    colour = can_draw(stream) and not os.environ.get("NO_COLOR")
    if stream is not None and can_draw(stream):
        with suppress(OSError):
            lines = folded(lines, os.get_terminal_size(stream.fileno()).columns)
    return "".join([f"{render(line, colour)}\n" for line in lines])


def command_line(*words: str) -> str:
    """A command to show, which reaches the same store as this one."""
    context = click.get_current_context()
    line = " ".join(["treadle", *words])
    store = context.params.get("store")
    if store and context.get_parameter_source("store") is click.core.ParameterSource.COMMANDLINE:
        shown = "URL" if "://" in store else shlex.quote(store)  # a URL may hold a password
        line += f" --store {shown}"
    return line


_undo: list[Callable[[], None]] = []  # what puts the terminal back as it was


@contextmanager
def undoing(undo: Callable[[], None]) -> Iterator[None]:
    """Like `finally`, but it also holds when the process has to end at once."""
    _undo.append(undo)
    try:
        yield
    finally:
        _undo.remove(undo)
        undo()


def undo_all() -> None:
    for undo in _undo[::-1]:
        undo()
