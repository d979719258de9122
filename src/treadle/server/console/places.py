"""Places in a transcript that a person looks for: its errors, and the words of a search."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup

from treadle.core import events as e
from treadle.core.lookalikes import normalized
from treadle.core.truncation import shorten
from treadle.core.untrusted import unmarked
from treadle.server.console.labels import label
from treadle.transcript.projection import Entry, Turn, project, text_in
from treadle.util.words import safe_lines

_SNIPPET = 160  # characters


class Place(NamedTuple):
    run: str
    turn: int
    seq: int  # of its event
    what: str
    event: e.Event
    is_error: bool = False

    @property
    def text(self) -> str:
        return text_in(self.event)


def errors_in(run: str, entries: Sequence[Entry]) -> list[Place]:
    return sorted((place for place in _places(run, entries) if place.is_error), key=lambda place: place.seq)


def best_match(journals: Mapping[str, Sequence[e.Event]], search: str) -> tuple[Place, str] | None:
    """The first place with the most of the words, and its text around them."""
    pattern, wanted = _pattern(search), len(set(search.casefold().split()))
    best, most = None, 0
    for place in (each for run, journal in journals.items() for each in _places(run, project(journal))):
        found = len({word.casefold() for word in pattern.findall(_composed(place.text))})
        if found > most:
            best, most = place, found
        if most >= wanted:
            break
    return best and (best, around(unmarked(best.text), search, _SNIPPET))


def offset_of(text: str, search: str) -> int | None:
    found = _pattern(search).search(text) if search else None
    return found and found.start()


def around(text: str, search: str, size: int) -> str:
    text = _composed(text)
    start = max((offset_of(text, search) or 0) - size // 4, 0)
    return "…" * bool(start) + text[start : start + size] + "…" * (start + size < len(text))


def marked(text: str, search: str) -> Markup:
    pieces = map(safe_lines, _pattern(search).split(text) if search else [text])
    return Markup("").join(
        Markup('<mark class="match">{}</mark>').format(piece) if place % 2 else piece
        for place, piece in enumerate(pieces)
    )


def _pattern(search: str) -> re.Pattern[str]:
    longest_first = sorted(_composed(search).split(), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})", re.IGNORECASE)


def _composed(text: str) -> str:
    return normalized("NFKC", text)


def _places(run: str, entries: Sequence[Entry]) -> Iterator[Place]:
    for entry in entries:
        if not isinstance(entry, Turn):
            if heading := label(entry):
                yield Place(run, entry.turn, entry.seq, heading.text, entry.event, heading.tone == "failed")
            continue
        if entry.reply is not None:
            yield Place(run, entry.turn, entry.seq, "The model", e.Replied(entry.reply))
        for call in entry.all_calls:
            if call.result is not None:
                failed = call.result.status in ("error", "unknown")
                yield Place(
                    run, entry.turn, call.result_seq, shorten(call.call.tool, 64), call.result, failed
                )
