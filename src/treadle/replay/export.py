"""A run and its sub-runs as one JSON Lines file: a header, then each journal, an event to a line.

A file is data. Reading one starts, imports and opens nothing that it names.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.core import events as e
from treadle.core.apply import apply, begin
from treadle.core.errors import ConfigError, JournalError
from treadle.core.state import State
from treadle.core.truncation import shorten
from treadle.replay.redact import Patterns, Redactor
from treadle.runtime.launch import Location, store_at
from treadle.stores import codec
from treadle.util.files import save
from treadle.util.text import decode

FilePath = str | os.PathLike[str]
Journals = dict[str, list[e.Event]]  # the root first, and each parent before its children

LARGEST = 2**30  # bytes
_AGAIN = "Export the run again."
_PATH = re.compile(r"""[\s(='"](/|[A-Za-z]:\\)""")  # the start of an absolute one

_event = msgspec.json.Decoder(e.Event).decode


class _Header(msgspec.Struct, tag_field="treadle", tag="export"):
    format: int
    events: dict[str, int]  # how many each run has, so that a cut file is noticed


async def export(run: FilePath, path: FilePath, *, redact: Patterns = (), store: Location = None) -> None:
    """Write the tree of a run, or of an exported file, without secrets or what `redact` matches."""
    write(await load(run, store), path, redact, store)


def root(journals: Journals) -> list[e.Event]:
    return next(iter(journals.values()))


def folder_of(start: e.Started, *, own: bool) -> str:
    """Where tools work when they really run, unless the agent says. A file has no say in that."""
    return start.workspace if own and not start.own_workspace and os.path.isdir(start.workspace) else "."


def is_file(source: FilePath) -> bool:
    """No run's id holds a dot or a slash."""
    return not isinstance(source, str) or any(each in source for each in "./\\") or os.path.isfile(source)


async def load(source: FilePath, store: Location = None) -> Journals:
    """The whole tree that a run, or a prefix of its id, belongs to; or the one in a file."""
    if is_file(source):
        return read(source)
    opened = store_at(store)
    return await opened.journals((await opened.summary(os.fspath(source))).root)


def write(
    journals: Mapping[str, Sequence[e.Event]], path: FilePath, redact: Patterns = (), store: Location = None
) -> None:
    """The file appears whole or not at all, and never in the place of `store`."""
    data, target = dumps(journals, redact), Path(os.path.realpath(path))
    if target in store_at(store).files:
        raise ConfigError(f"{path} belongs to the store. Choose another file.")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)  # a pipe or a device, which must not be replaced
        else:
            save(target, data)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


def dumps(journals: Mapping[str, Sequence[e.Event]], redact: Patterns = ()) -> bytes:
    events = [_without_origin(event) for journal in journals.values() for event in journal]
    clean = Redactor(redact)
    header = _Header(e.FORMAT, {run: len(journal) for run, journal in journals.items()})
    lines = [codec.encode(each) for each in (header, *map(clean, _without_workspace(events)))]
    data = b"".join([msgspec.json.format(line, indent=0) + b"\n" for line in lines])
    try:
        loads(data, "the export")
    except ConfigError as error:
        why = str(error).removesuffix(_AGAIN)
        raise ConfigError(
            f"What is left after redaction is no journal ({why}). Use narrower patterns."
        ) from None
    return data


def _without_origin(event: e.Event) -> e.Event:
    """It holds this machine's paths, as rules may, and a command line. Nobody may act on a file's."""
    if not isinstance(event, e.Configured):
        return event
    bounds = [
        each for each in event.setup.bounds if not any(map(_PATH.search, each.restrictions + each.grants))
    ]
    return replace(event, setup=replace(event.setup, origin=None, bounds=tuple(bounds)))


def _without_workspace(events: list[e.Event]) -> list[e.Event]:
    """The workspace's path stays only if the run spelt it out, since its calls then depend on it."""
    bare = [replace(each, workspace="") if isinstance(each, e.Started) else each for each in events]
    workspace = begin(events[0]).start.workspace
    return events if codec.encode(workspace)[1:-1] in codec.encode(bare) else bare


def read(path: FilePath) -> Journals:
    """Raises `ConfigError`, with the line, unless the file holds a whole tree of valid journals."""
    data = bytearray()
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # a pipe has none
            while max(size, len(data)) <= LARGEST and (chunk := file.read(2**20)):
                data += chunk
                if data.find(b"{", 0, 100) < 0:
                    raise _foreign(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if max(size, len(data)) > LARGEST:
        raise ConfigError(f"{path} is larger than an export may be ({LARGEST // 2**20} MB).")
    return loads(bytes(data), path)


def loads(data: bytes, where: object) -> Journals:
    lines = [each for each in enumerate(decode(data, where).split("\n"), 1) if each[1].strip()]
    header = _header(lines[0][1] if lines else "", where)
    journals: Journals = {}
    state: State | None = None
    for number, line in lines[1:]:
        try:
            event = _event(line if header.format == e.FORMAT else _upgraded(line, header.format))
            if state is None or isinstance(event, e.Started):
                state = _begin(event, journals)
            else:
                apply(state, event)
        except (msgspec.DecodeError, JournalError, RecursionError) as error:
            cut = number == lines[-1][0] and "truncated" in str(error)
            why = "the file is cut short" if cut else f"this line is damaged ({shorten(str(error), 200)})"
            raise ConfigError(f"{where}:{number}: {why}. {_AGAIN}") from None
        journals.setdefault(state.run, []).append(event)
    found = {run: len(journal) for run, journal in journals.items()}
    if not found or found != header.events:
        counts = (
            f"it has {sum(found.values())} events, and its first line lists {sum(header.events.values())}"
        )
        raise ConfigError(f"{where}:{lines[-1][0]}: the file is cut short or was edited: {counts}. {_AGAIN}")
    return journals


def _header(line: str, where: object) -> _Header:
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
        if fields.get("treadle") != "export" or type(format := fields.get("format")) is not int:
            raise _foreign(where)
        if format > e.FORMAT:
            raise ConfigError(
                f"{where}:1: this file has a newer format ({format}) than this Treadle reads ({e.FORMAT}). "
                "Upgrade Treadle."
            )
        if format < 1:
            raise _foreign(where)
        return msgspec.convert(fields, _Header)
    except (msgspec.DecodeError, RecursionError):
        raise _foreign(where) from None


def _foreign(where: object) -> ConfigError:
    return ConfigError(
        f'{where}:1: this is not an exported run, which starts with {{"treadle": "export", …}}. '
        "Make one with `treadle export RUN -o FILE`."
    )


def _upgraded(line: str, format: int) -> bytes:
    return codec.encode(codec.upgraded(msgspec.json.decode(line, type=dict[str, Any]), format))


def _begin(event: e.Event, journals: Journals) -> State:
    state = begin(event)
    if state.run in journals:
        raise JournalError(f"run {state.run} starts twice")
    above = state.start.ancestors
    if journals:
        parent = journals.get(above[-1]) if above else None
        if parent is None or begin(parent[0]).start.ancestors != above[:-1]:
            raise JournalError(f"run {state.run} is not below a run before it")
    return state
