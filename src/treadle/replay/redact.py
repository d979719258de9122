"""Take out of a record whatever a person's patterns match, as well as secrets."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from treadle.core.credentials import secrets_in
from treadle.core.errors import ConfigError
from treadle.core.events import Attached, DepsGiven
from treadle.core.secrets import STRUCTURAL, Scrubber, is_names

T = TypeVar("T")

Patterns = str | Iterable[str]

_MARK = "[redacted]"


def is_redacted(text: str) -> bool:
    return _MARK in text


class Redactor(Scrubber):
    """For what leaves the store. Nothing acts on its paths and names, so they are masked like any text."""

    def __init__(self, patterns: Patterns = ()) -> None:
        super().__init__(secrets_in(os.environ))
        self._patterns = [_compiled(each) for each in ([patterns] if isinstance(patterns, str) else patterns)]

    def __call__(self, record: T) -> T:
        clean: T = self._clean(record)
        return clean

    def _clean(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(super()._clean(value))
        if isinstance(value, dict):
            return {self._clean(key): self._json(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._json(each) for each in value]
        return super()._clean(value)

    def _field(self, record: Struct, name: str, value: Any) -> Any:
        if name == "masks":  # a digest would let whoever has the file test a guess
            return ("?",) * len(value)
        if isinstance(record, DepsGiven) and name == "digest":
            return ""
        if isinstance(record, Attached) and name == "data":
            with suppress(UnicodeDecodeError):  # no pattern can be held against any other file
                return self._clean(value.decode()).encode()
        if name == "source":  # it may name a server, but replay reads it, so no pattern applies
            return self._masked(value)
        if name in STRUCTURAL and is_names(value):
            return super()._field(record, name, value)
        if name == "arguments" and isinstance(value, str):
            return self._arguments(value)
        return self._json(value) if name == "output" else self._clean(value)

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
        for pattern in self._patterns:
            text = _MARK.join(
                pattern.sub(lambda found: found[0] and _MARK, part) for part in text.split(_MARK)
            )
        return text


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"Cannot redact {pattern!r}: it is not a regular expression ({error}).") from None
