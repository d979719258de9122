"""The scrubber that keeps secrets out of records (rule 14). `credentials.py` says what is one."""

import json
import re
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from treadle.core.calls import arguments_of
from treadle.core.credentials import parts_of
from treadle.core.errors import ToolError
from treadle.core.events import Delegated
from treadle.core.labels import OWN
from treadle.core.messages import Call, Opaque, ToolSpec, View
from treadle.core.outcomes import Request
from treadle.core.regex import regex
from treadle.core.setup import AgentSource, Setup

T = TypeVar("T")

MARK = "[secret]"
SHORTEST = 8  # anything shorter would also match ordinary text

_CUT = regex(r"(?=…|\n\[)")  # how we end a text that we shorten: an ellipsis, or a note in brackets

_encode = msgspec.json.Encoder().encode


@lru_cache(maxsize=4096)
def _spellings(secret: str) -> frozenset[str]:
    """A secret and its parts as they are, and as JSON text and addresses escape them."""
    return frozenset(
        spelling
        for part in map(_valid, {secret, *parts_of(secret)})
        if len(part) >= SHORTEST
        for spelling in (part, _encode(part)[1:-1].decode(), json.dumps(part)[1:-1], quote(part, safe=""))
    )


# A field's name says how it is scrubbed. One that is not listed here is free text.
# Ids and closed words. Changing one would break the journal, so not even an export does.
STRUCTURAL = frozenset({
    "id", "run", "call", "request", "ancestors", "kind", "verb", "verdict", "status", "stop", "signal",
    "fault", "reason", "topic", "source", "provider", "media_type", "effort", "type", "target", "state",
    "cause", "subject", "skip", "tool_choice", "sha256",
})  # fmt: skip
# Paths and names that are acted on.
_NAMES = frozenset({
    "workspace", "file", "scope", "agent", "agents", "accept", "name", "full_name", "tool", "tools", "loads",
    "model", "models", "by", "to", "reviewer",
})  # fmt: skip
_ONLY_SHOWN = frozenset({("Gated", "by"), ("Media", "name"), ("Resource", "name"), ("Attachment", "name")})
_OWN_LABELS = OWN - {"conversation"}  # that one holds a key that a caller chose
# The parts of a JSON Schema that say which values are valid, and those whose keys are a user's names.
_BINDING = frozenset({
    "type", "required", "dependentRequired", "enum", "const", "pattern", "format", "discriminator",
    "$ref", "$id", "$anchor", "$schema",
})  # fmt: skip
_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})


class Scrubber:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.given: set[str] = set()
        self.secrets: list[str] = []  # every part and spelling of those given, the longest first
        self._needles: set[bytes] = set()
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        if new := {secret for secret in map(str.strip, secrets) if len(secret) >= SHORTEST} - self.given:
            self.given |= new
            known = set(self.secrets).union(*map(_spellings, new))
            self.secrets = sorted(known, key=lambda secret: (-len(secret), secret))
            self._needles = {_encode(secret[: _telling(secret)])[1:-1] for secret in known}

    def discard(self, secrets: set[str]) -> None:
        if gone := self.given & secrets:
            kept = Scrubber(self.given - gone)
            self.given, self.secrets, self._needles = kept.given, kept.secrets, kept._needles

    def __call__(self, record: T) -> T:
        """The record without secrets or lone surrogates: itself, if it had none.

        A signed block that held one is dropped.
        """
        try:
            encoded = _encode(record)
            if not any(map(encoded.__contains__, self._needles)):
                return record
        except UnicodeEncodeError:
            pass
        clean: T = self._clean(record)
        return record if clean == record else clean

    def unfinished(self, text: str) -> int:
        """How many characters at the end of a text may be the start of a secret that goes on after it."""
        return max([overlap(text, secret[:-1]) for secret in self.secrets if secret[0] in text], default=0)

    def _masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, MARK)
        return _valid(text)

    def _clean(self, value: Any) -> Any:
        if isinstance(value, str):
            value = self._masked(value)
            for secret in self.secrets if _CUT.search(value) else ():
                value = _without_cut(value, secret, _telling(secret))
            return value
        if isinstance(value, Struct):
            fields = zip(value.__struct_fields__, astuple(value), strict=True)
            return replace(value, **{name: self._field(value, name, each) for name, each in fields})
        if isinstance(value, dict):
            return {self._clean(key): self._clean(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            cleaned = [(each, self._clean(each)) for each in value]
            return type(value)(new for old, new in cleaned if not isinstance(old, Opaque) or new == old)
        return value

    def _field(self, record: Struct, name: str, value: Any) -> Any:
        match record, name:
            case (ToolSpec(), "parameters") | (Request(), "schema") | (Setup() | View(), "output"):
                return self._schema(value)
            case AgentSource(), "options":
                return {key: self._option(key, each) for key, each in value.items()}
            case Call(), "arguments":
                return self._masked(value)
            case Delegated(), "call":
                return self._delegation(value)
            case _, "labels":
                return {self._label(key, key): self._label(key, each) for key, each in value.items()}
        kept = name in STRUCTURAL or (name in _NAMES and (type(record).__name__, name) not in _ONLY_SHOWN)
        return _kept(value) if kept and is_names(value) else self._clean(value)

    def _label(self, key: str, text: str) -> Any:
        return _valid(text) if key in _OWN_LABELS else self._clean(text)

    def _schema(self, schema: Any) -> Any:
        """Its prose, defaults and examples are scrubbed. What a valid value is stays the same."""
        if isinstance(schema, list):
            return list(map(self._schema, schema))
        if not isinstance(schema, dict):
            return self._clean(schema)
        clean = {}
        for key, value in schema.items():
            if key in _BY_NAME and isinstance(value, dict):
                value = {_kept(name): self._schema(each) for name, each in value.items()}
            elif key in ("default", "examples"):
                value = self._clean(value)
            else:
                value = _kept(value) if key in _BINDING else self._schema(value)
            clean[_kept(key)] = value
        return clean

    def _option(self, name: str, value: Any) -> Any:
        """The agent is loaded again from these. Only an address or a rule's pattern can hold a credential."""
        if name == "base_url" and (parts := re.fullmatch(r"(.*?//(?:[^/]*@)?)([^/?]*)(.*)", str(value))):
            return self._clean(parts[1]) + _valid(parts[2]) + self._clean(parts[3])
        if name == "allow":
            rules = (rule.partition("(") for rule in value)
            return [_valid(tool) + bracket + self._clean(pattern) for tool, bracket, pattern in rules]
        return self._clean(value) if name == "base_url" else _kept(value)

    def _delegation(self, call: Call) -> Any:
        """A flow's step names its agent among its arguments."""
        try:
            old = arguments_of(call)
        except ToolError:
            return self._clean(call)
        new = {key: each if key == "agent" else self._clean(each) for key, each in old.items()}
        return call if new == old else replace(call, arguments=_encode(new).decode())


# The scrubber of the run that this task works for, so that a command can be kept from that run's secrets.
current: ContextVar[Scrubber | None] = ContextVar("treadle_scrubber", default=None)


def is_names(value: object) -> bool:
    """One string, or a tuple of them, rather than records that have fields of their own."""
    return isinstance(value, str) or (isinstance(value, tuple) and all(isinstance(v, str) for v in value))


def overlap(before: Sequence[Any], after: Sequence[Any]) -> int:
    """The length of the longest end of `before` that `after` starts with."""
    lengths = range(min(len(before), len(after)), 0, -1)
    return next((n for n in lengths if before[-n] == after[0] and before[-n:] == after[:n]), 0)


def _without_cut(text: str, secret: str, least: int) -> str:
    """Masks the start of a secret, of `least` characters or more, that a shortened text ends with."""
    if secret[:least] not in text:
        return text
    pieces = _CUT.split(text)
    for index, piece in enumerate(pieces[:-1]):
        if (length := overlap(piece, secret)) >= least:
            pieces[index] = piece[:-length] + MARK
    return "".join(pieces)


def _telling(secret: str) -> int:
    """How much of its start gives a secret away. Less may be a prefix that all keys of its kind share."""
    return len(secret) if secret.startswith(("-----", "{")) else max(SHORTEST, min(len(secret) // 2, 16))


def _kept(value: Any) -> Any:
    if isinstance(value, dict):
        return {_kept(key): _kept(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_kept, value))
    return _valid(value) if isinstance(value, str) else value


def _valid(text: str) -> str:
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
