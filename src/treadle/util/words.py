"""Numbers and text as people read them, in a terminal or on a page."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from treadle.core.closure import Closure
from treadle.core.markup import UNSAFE
from treadle.core.messages import Content, Text
from treadle.core.outcomes import Attachment

STOPS = {
    "truncated": "The reply was cut off at the output limit.",
    "paused": "The provider paused the reply.",
    "context_full": "The context window is full.",
    "refused": "The model refused.",
    "malformed": "The provider threw the reply away as malformed.",
    "unknown": "The model stopped for an unknown reason.",
}


def safe(text: str) -> str:
    """One line, in which whatever a screen would obey or hide is spelt out."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def safe_lines(text: str) -> str:
    return "\n".join(map(safe, text.replace("\r\n", "\n").split("\n")))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def money(cost: float | None) -> str:
    if not cost:
        return ""
    return "<$0.0001" if cost < 0.0001 else f"${cost:,.{2 if cost >= 1 else 4}f}"


def span_of(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.1f}s"
    for unit, length, part, lesser in (("d", 86400, "h", 3600), ("h", 3600, "m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}{seconds % length // lesser:02.0f}{part}"
    return f"{seconds // 60:.0f}m{int(seconds % 60):02}s"


def in_utc(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def closed(closure: Closure) -> str:
    """As in "Approved by ann, at 2026-01-05 09:14:03 UTC."."""
    at = f", at {in_utc(closure.at)}" if closure.at else ""  # format 1 did not record it in mail
    return f"{closure.headline}{at}. {closure.why}".strip()


def pretty(value: object) -> str:
    """Text as it is, and anything else as indented JSON."""
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=model_as_data)).decode()


def model_as_data(value: Any) -> Any:
    """An `enc_hook` for msgspec, which knows every other kind of typed answer, but not pydantic's."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return value.model_dump(mode="json", by_alias=True)


def attachment(file: Attachment) -> str:
    return f"{file.name} ({count(file.size, 'byte')})"


def content(parts: Iterable[Content]) -> str:
    return "\n".join(
        part.text if isinstance(part, Text) else f"[{part.name or part.media_type}, {len(part.data):,} bytes]"
        for part in parts
    )
