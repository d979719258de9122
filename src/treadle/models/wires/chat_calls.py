"""Calls from Chat Completions deltas.

Servers leave indexes and ids out, repeat them across calls, or make up a new id for every delta.
So neither is trusted alone, and a call whose arguments are complete takes no more.
"""

from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from treadle.models.wires import wire
from treadle.models.wires.wire import Json


class Function(Struct):
    name: str | None = None
    arguments: Any = None


class CallDelta(Struct):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Json | None = None  # Gemini's thought signature


class OpenCall(Struct):
    index: int | None
    id: str
    name: str = ""
    pieces: list[str] = []
    extra: Json | None = None

    @property
    def arguments(self) -> str:
        """Some servers send, in each delta, all of the arguments so far."""
        growing = all(later.startswith(piece) for piece, later in pairwise(self.pieces))
        pieces = self.pieces[-1:] if growing and not self.is_whole() else self.pieces
        return wire.arguments_text("".join(pieces))

    def is_whole(self) -> bool:
        try:
            msgspec.json.decode("".join(self.pieces))
        except (ValueError, RecursionError):
            return False
        return True


def add(calls: list[OpenCall], delta: CallDelta) -> None:
    function = delta.function or Function()
    call_id, name, piece = "" if delta.id is None else str(delta.id), function.name or "", function.arguments
    if not isinstance(piece, str):
        piece = "" if piece in (None, {}) else wire.arguments_text(piece)
    only_a_piece = not (call_id or name or delta.extra_content or piece.startswith("{"))
    if piece and only_a_piece and calls and calls[-1].index == delta.index:
        calls[-1].pieces.append(piece)  # as most deltas are
        return
    call = _nearest(calls, delta.index, call_id)
    if call is None or _is_another(call, delta.index, call_id, name, piece):
        if not (call_id or name or piece):
            return
        calls.append(call := OpenCall(delta.index, call_id))
    call.id = call.id or call_id
    call.extra = delta.extra_content or call.extra
    if name != call.name:
        call.name += name
    if piece.startswith("{") and _is_restated(call, piece):
        call.pieces.clear()
    if piece:
        call.pieces.append(piece)


def _nearest(calls: list[OpenCall], index: int | None, call_id: str) -> OpenCall | None:
    """The newest call with this id, or else the newest that the index allows."""
    nearest = None
    for call in reversed(calls):
        if index is None or call.index in (index, None):
            if not call_id or call.id == call_id:
                return call
            nearest = nearest or call
    return nearest


def _is_another(call: OpenCall, index: int | None, call_id: str, name: str, piece: str) -> bool:
    if call_id and call.id and call_id != call.id:
        return bool(name) or index is None
    if not (name and call.name):
        return False
    if name != call.name:
        return bool(call.pieces) or not (call_id or index is not None)  # or else more of the name
    if not piece.lstrip().startswith("{"):
        return not (piece or call_id or index is not None) and call.is_whole()
    return call.is_whole() and not (call_id and _is_restated(call, piece))


def _is_restated(call: OpenCall, piece: str) -> bool:
    """The arguments so far were a placeholder, or are being sent again in full."""
    return "".join(call.pieces) in ("{}", piece) and call.is_whole()
