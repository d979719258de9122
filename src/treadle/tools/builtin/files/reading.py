"""Read part of a file of any size or kind, without ever blocking on it."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from treadle.core.errors import ToolError
from treadle.core.messages import Media
from treadle.tools.results import media_type
from treadle.util.encoding import SAMPLE, Encoding, detect_file, named
from treadle.util.files import held_folder, open_resolved
from treadle.util.text import nearest, suggest

Count = Annotated[int, Meta(ge=1)]

_MAX_MEDIA = 5_000_000  # bytes; providers refuse larger images
_MAX_WHOLE = 10_000_000  # characters that a script is given at once
_PAGE = 18_000  # characters; the loop shows a result of this size whole
_MAX_LINE = 100_000
_MAX_SKIP = 200_000_000  # characters before `offset`


@contextmanager
def as_tool_error(name: str) -> Iterator[None]:
    """Raises an `OSError` as a `ToolError` that names the file."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{name}: {error.strerror or error}.") from None


def quoted_for(path: Path) -> Path:
    """The file itself or, if it is missing, the one whose name the error suggests."""
    suggested = None if os.path.lexists(path) else nearest(path.name, _siblings(path))
    return path.with_name(suggested) if suggested else path


def _siblings(path: Path) -> list[str]:
    with suppress(OSError), held_folder(path.parent) as folder:
        return os.listdir(folder)[:2000]
    return []


@contextmanager
def open_regular(path: Path, name: str) -> Iterator[io.BufferedReader]:
    """Refuses a pipe or a device, since opening one could block for ever."""
    with as_tool_error(name):
        if not os.path.lexists(path):
            raise ToolError(f"{name} does not exist.{suggest(path.name, _siblings(path))}")
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            raise ToolError(
                f"{name} is {'a folder' if stat.S_ISDIR(mode) else 'a pipe, socket or device'}, not a file."
            )
        with open_resolved(path) as file:
            yield file


def check_encoding(stated: str) -> None:
    try:
        named(stated or "utf-8")
    except LookupError as error:
        raise ToolError(str(error)) from None


def read(path: Path, name: str, offset: int, limit: int, stated: str) -> str | Media:
    check_encoding(stated)
    with open_regular(path, name) as file:
        head, size = file.read(8192), os.fstat(file.fileno()).st_size
        file.seek(0)
        if kind := media_type(head):
            if size > _MAX_MEDIA:
                raise ToolError(f"{name} has {size:,} bytes, and the limit for {kind} is {_MAX_MEDIA:,}.")
            return Media(kind, file.read(), path.name)
        encoding = _encoding(file, name, stated)
        with encoding.reader(file) as text:
            shown = _lines(text, name, offset, limit)
    if "\ufffd" in shown and (stated or size > SAMPLE):  # detection has not checked these bytes
        return (
            f"{shown}\n[\ufffd marks bytes that are not {encoding.label}. Set `encoding` to the file's own.]"
        )
    return shown + encoding.note


def read_whole(path: Path, name: str, offset: int, limit: int | None, stated: str) -> str:
    """All that was asked for and nothing else, since a script would take a note for a part of the file."""
    check_encoding(stated)
    with open_regular(path, name) as file, _encoding(file, name, stated).reader(file) as text:
        _skip(text, name, offset)
        lines, room = [], _MAX_WHOLE
        for line in islice(iter(lambda: text.readline(room + 1), ""), limit and min(limit, _MAX_WHOLE + 1)):
            if (room := room - len(line)) < 0:
                raise ToolError(
                    f"{name} has more than {_MAX_WHOLE:,} characters. Read it in parts, by offset and limit."
                )
            lines.append(line)
    return "".join(lines)


def _encoding(file: io.BufferedReader, name: str, stated: str) -> Encoding:
    if not (encoding := detect_file(file, stated)):
        size = os.fstat(file.fileno()).st_size
        raise ToolError(
            f"{name} is a binary file of {size:,} bytes. If it is text after all, set `encoding`."
        )
    return encoding


def _skip(text: io.TextIOWrapper, name: str, offset: int) -> int:
    """Go to that line. Returns the number of lines before it, which is less if the file is too short."""
    number, skipped, piece = 1, 0, "\n"
    while number < offset and (following := text.readline(_MAX_LINE)):
        piece = following
        number += piece.endswith("\n")
        if (skipped := skipped + len(piece) + 50) > _MAX_SKIP:  # a line costs time even when it is short
            raise ToolError(f"Line {offset:,} is too far into {name} to read. Search the file instead.")
    return number - piece.endswith("\n")


def _lines(text: io.TextIOWrapper, name: str, offset: int, limit: int) -> str:
    skipped = _skip(text, name, offset)
    lines: list[str] = []
    room = _PAGE
    while line := text.readline(_MAX_LINE + 1):
        if not lines and len(line) > _MAX_LINE:
            return f"{line[:_MAX_LINE]}\n[Line {offset} is cut here. The next is offset={offset + 1}.]"
        if len(lines) == limit or (lines and len(line) > room):
            after = offset + len(lines)
            return "".join([*lines, f"[Lines {offset} to {after - 1}. There is more: use offset={after}.]"])
        lines.append(line)
        room -= len(line)
    if not lines and not skipped:
        return "(empty file)"
    if not lines:
        raise ToolError(f"{name} has only {skipped} lines.")
    return "".join(lines)
