"""Take out of a record whatever a person's patterns match, as well as secrets."""

import os
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.secrets import STRUCTURAL, Scrubber, secrets_in

T = TypeVar("T")

Patterns = str | Iterable[str]

MARK = "[redacted]"
_MARKS = re.compile(r"\[redacted_*\]")


def is_redacted(text: str) -> bool:
    return _MARKS.search(text) is not None


class Redactor(Scrubber):
    """With `pad`, a mark is as long as what it hides, so that the view fills as it did."""

    def __init__(self, patterns: Patterns = (), *, pad: bool = False) -> None:
        super().__init__(secrets_in(os.environ))
        self._patterns = [_compiled(each) for each in ([patterns] if isinstance(patterns, str) else patterns)]
        self._pad = pad

    def __call__(self, record: T) -> T:
        clean: T = self._clean(record) if self._patterns else super().__call__(record)
        return clean

    def _clean(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(super()._clean(value))
        if isinstance(value, dict):
            return {self._clean(key): self._json(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._json(each) for each in value]
        return super()._clean(value)

    def _field(self, name: str, value: Any) -> Any:
        if name in STRUCTURAL and isinstance(value, tuple):
            return value
        if name == "arguments" and isinstance(value, str):
            return self._arguments(value)
        return self._json(value) if name == "output" else super()._field(name, value)

    def _json(self, value: Any) -> Any:
        """In JSON, a number can be a card's or a person's."""
        if type(value) in (int, float):
            return value if (clean := self._text(str(value))) == str(value) else clean
        return self._clean(value)

    def _arguments(self, text: str) -> Any:
        """Valid JSON stays valid, and no escape hides a match."""
        try:
            value = msgspec.json.decode(text)
            clean = self._json(value)
        except (msgspec.DecodeError, RecursionError):
            return self._clean(text)
        encoded = text if clean == value else msgspec.json.encode(clean).decode()
        return self._text(encoded)  # a pattern may span a key and its value

    def _text(self, text: str) -> str:
        text = text if self._pad else _MARKS.sub(MARK, text)
        for pattern in self._patterns:
            marks, between = [*_MARKS.findall(text), ""], _MARKS.split(text)
            text = "".join(pattern.sub(self._mark, a) + b for a, b in zip(between, marks, strict=True))
        return text

    def _mark(self, found: re.Match[str]) -> str:
        width = len(found[0].encode()) if self._pad else 0
        return found[0] and MARK[:-1].ljust(width - 1, "_") + "]"


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"Cannot redact {pattern!r}: it is not a regular expression ({error}).") from None
