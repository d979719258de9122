"""Which text of a journal is searched, and in what form.

The index keeps text in this form, so a change here needs a migration that empties the index.
"""

from collections.abc import Iterator

import msgspec

from treadle.core.lookalikes import normalized
from treadle.stores import codec


def plain(text: str) -> str:
    """The form in which text is compared: case, and how an accent was typed, do not matter."""
    return normalized("NFKC", text).casefold()


def text_of(entry: bytes) -> str:
    return plain("\n".join(_texts(codec.decode(entry, object))))


def words_in(entry: bytes, words: list[str]) -> list[str]:
    """Those of the words that occur in an entry's text."""
    if b"\\" not in entry:  # with nothing escaped, a word that is not in the JSON is not in its text
        raw = plain(entry.decode(errors="replace"))
        if not any(word in raw for word in words):
            return []
    text = text_of(entry)
    return [word for word in words if word in text]


def _texts(events: object) -> Iterator[str]:
    """What was said and done, without the journal's own field names and tags, or encoded data."""
    values = [events]
    while values:
        value = values.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            skipped = ("type", "data") if value.get("type") in ("media", "opaque", "attached") else ("type",)
            for name, item in value.items():
                if name not in skipped:
                    values.append(_arguments(item) if name == "arguments" else item)


def _arguments(value: object) -> object:
    """A call's arguments are JSON text, in which a model may have escaped any character."""
    try:
        return [value, msgspec.json.decode(value)] if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        return value
