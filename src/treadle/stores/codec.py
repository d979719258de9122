"""Records to stored bytes and back.

A body is JSON, except that a large value is replaced by its hash between two NUL bytes, and kept once
in the blobs table. JSON never holds a raw NUL, so no text can pass for such a reference.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from treadle.core import nesting
from treadle.core.errors import StoreError
from treadle.core.events import FORMAT, Event
from treadle.stores import upgrades
from treadle.stores.database import Connection, Row, bounded

T = TypeVar("T")

_LARGE = 2048  # bytes of JSON
_DEPTH = 5  # reaches the text of a reply's part, so that it and the final output are one blob

# UPGRADES[n] turns an event of format n, as plain JSON, into one of format n + 1.
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: upgrades.from_format_1}

_encode = msgspec.json.Encoder().encode
_decoders: dict[type, Callable[[bytes | Raw], Any]] = {}


class NewerFormat(StoreError):
    """A record that this Treadle cannot read whole. Its run is refused, and other runs are not affected."""


class Packed(Struct, frozen=True, gc=False):
    body: bytes
    blobs: dict[str, bytes | memoryview]


def encode(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        import json

        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return _encode(json.loads(encodable(text)))  # `json` would write NaN, which is not JSON
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise StoreError(f"This cannot be recorded, because it is not JSON: {error}") from error


def encodable(text: str) -> str:
    """Lone surrogates, as in an undecodable file name, have no UTF-8 form."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def as_journalled(text: str) -> str:
    """For looking text up: the scrubber has put a question mark for each lone surrogate."""
    return text.encode(errors="replace").decode()


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def pack(data: bytes) -> Packed:
    blobs: dict[str, bytes | memoryview] = {}
    return Packed(data if len(data) <= _LARGE else bytes(_shrink(Raw(data), blobs, _DEPTH)), blobs)


def _shrink(value: Raw, blobs: dict[str, bytes | memoryview], depth: int) -> Raw:
    if len(value) <= _LARGE:
        return value
    data: bytes | memoryview = memoryview(value)
    if depth and data[:1] == b"[":
        data = _encode([_shrink(item, blobs, depth - 1) for item in _decoder(list[Raw])(value)])
    elif depth and data[:1] == b"{":
        fields = _decoder(dict[str, Raw])(value)
        data = _encode({name: _shrink(item, blobs, depth - 1) for name, item in fields.items()})
    if len(data) <= _LARGE:
        return Raw(data)
    key = digest(data)
    blobs[key] = data
    return Raw(b"\0%b\0" % key.encode())


def save(connection: Connection, run: str, value: object) -> bytes:
    """Encode a value, store its blobs, and return the body for its row."""
    return save_blobs(connection, run, pack(encode(value)))


def save_blobs(connection: Connection, run: str, packed: Packed) -> bytes:
    """Store the blobs on behalf of `run`, and return the body that refers to them."""
    for key in sorted(packed.blobs):  # one order for all writers, so that none deadlocks
        connection.run("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", key, packed.blobs[key])
        connection.run("INSERT INTO blob_uses VALUES (?, ?) ON CONFLICT DO NOTHING", run, key)
    return packed.body


def unpack(connection: Connection, body: bytes) -> bytes:
    if b"\0" not in body:
        return body
    pieces = body.split(b"\0")
    for index in range(1, len(pieces), 2):
        rows = connection.run("SELECT body FROM blobs WHERE hash = ?", pieces[index].decode("latin-1"))
        if not rows:
            raise _corrupt("a large value is missing")
        pieces[index] = unpack(connection, rows[0][0])
    return b"".join(pieces)


def load(connection: Connection, body: bytes, kind: type[T]) -> T:
    return decode(unpack(connection, body), kind)


def decode(data: bytes, kind: type[T]) -> T:
    try:
        try:
            return _decoder(kind)(data)
        except RecursionError:
            return _decoder(kind)(nesting.cut(data))
    except msgspec.ValidationError as error:
        # It is sound JSON, with a field, a type or a value that is unknown here.
        raise NewerFormat(
            f"A record in the store has a newer format than this Treadle reads ({error}). Upgrade Treadle. "
            "If it is up to date, the record is corrupt: restore the store from a backup."
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _corrupt(error) from error


def load_events(connection: Connection, format: int, bodies: Sequence[bytes]) -> list[Event]:
    """The events of some entries that share a format. One large array decodes faster than many small."""
    _check_format(format)
    body = b"[%b]" % b",".join([inner for body in bodies if (inner := unpack(connection, body)[1:-1])])
    if format < FORMAT:
        body = _encode([upgraded(event, format) for event in decode(body, list[dict[str, Any]])])
    return decode(body, list[Event])


def check_run(connection: Connection, run: str) -> None:
    """Raises `NewerFormat` if a run's journal or mail has one. Of a journal, the last entry is the newest."""
    [formats] = connection.run(
        "SELECT (SELECT format FROM entries WHERE run = ? ORDER BY seq DESC LIMIT 1),"
        " (SELECT max(format) FROM mail WHERE run = ?)",
        *(run, run),
    )
    _check_format(max(format or 0 for format in formats))


def _check_format(format: int) -> None:
    if format > FORMAT:
        raise NewerFormat(
            f"This run has a newer format ({format}) than this Treadle reads ({FORMAT}). Upgrade Treadle."
        )


def readable(
    connection: Connection,
    sql: str,
    values: Sequence[object],
    read: Callable[[Row], T],
    limit: int,
    offset: int = 0,
) -> list[T]:
    """A page of a query. Later rows replace any for which `read` raises `NewerFormat`."""
    found: list[T] = []
    while len(found) < limit:
        rows = connection.run(f"{sql} LIMIT ? OFFSET ?", *values, bounded(limit), bounded(offset))
        for row in rows:
            with suppress(NewerFormat):
                found.append(read(row))
        if len(rows) < limit:
            break
        offset = bounded(offset) + limit
    return found[:limit]


def upgraded(event: dict[str, Any], format: int) -> dict[str, Any]:
    """An event of an older format, as plain JSON, in today's."""
    for old in range(format, FORMAT):
        event = UPGRADES[old](event)
    return event


def _decoder(kind: type[T]) -> Callable[[bytes | Raw], T]:
    if kind not in _decoders:
        _decoders[kind] = msgspec.json.Decoder(kind).decode
    return _decoders[kind]


def _corrupt(why: object) -> StoreError:
    return StoreError(f"A record in the store is corrupt ({why}). Restore the store from a backup.")
