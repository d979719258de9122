"""The one rule for what is a secret, and the scrubber that keeps secrets out of records (rule 14)."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.events import Delegated
from treadle.core.messages import Call, Opaque, ToolSpec, View
from treadle.core.setup import Origin, Setup

T = TypeVar("T")

MARK = "[secret]"
SHORTEST = 8  # anything shorter would also match ordinary text

# These are matched against a name's words, in lower case with spaces between.
_UNLOCKS = "api|access|secret|private|account|license|master|signing|encryption|auth|app"
_CREDENTIAL = re.compile(
    r"secret|passw(or)?d|passphrase|credential|tokens?\b|\b(keys?|(ssh)?pass|pat|pwd|creds)\b"
    rf"|({_UNLOCKS})keys?\b"
)
_SIGN_IN = re.compile(r"\b(auth|authorization|bearer|cookie|sig|signature)\b")
# Names that are usually about something else: TOKEN_URL, SORT_KEY, MAX_TOKENS.
_ABOUT = re.compile(
    r"\b(file|path|dir|folder|url|uri|endpoint|host|domain|region|arn|vault|store|backend|provider|helper"
    r"|type|mode|method|format|algorithm|name|user|username|id|prefix|field|column|issuer|audience|scopes?"
    r"|ttl|timeout|expiry|lifetime|seconds|ms|limit|budget|count|length|size|version|policy)$"
    r"|\b(sort|sorting|order|group|partition|primary|foreign|unique|range|shard|row|index|lookup|join|dedupe?"
    r"|cache|routing|idempotency|object|s 3|state|config|project|issue|translation) keys?( \d+)?$"
    r"|^(max|min|num) .*tokens?$"
)
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|none|null|[01]?")
_PATH = re.compile(
    r"(~|\.\.?|/[A-Za-z.][a-z_.-]+\d*)/[\w./@ ~+-]*|[A-Za-z]:[\\/].*"
    r"|[\w./~-]+\.(json|pem|p8|p12|pfx)|[\w.-]*/[\w./-]*\.(key|ya?ml|txt)"
)

# A web address may have a token in the user's place. Unlike most names, it is long or holds a digit.
_NO_PASSWORD = r"(?::|:x-oauth-basic)?@(?![^/\s]*@)"
_BEFORE_TOKEN = rf"(?i:https?)://(?=[^/\s:@]{{16}}|[^/\s:@]*\d)(?=[^/\s:@?#]{{8,}}{_NO_PASSWORD})"
_PASSWORDS = (
    re.compile(rf"(?:{_BEFORE_TOKEN}|://[^/\s:@]*:(?!x-oauth-basic@))([^/\s]+?){_NO_PASSWORD}"),
    re.compile(r"^[\w.-]+:(\S+)@(?:tcp|unix)\("),  # Go's address of a MySQL server
    re.compile(r"^jdbc:oracle:\w+:\w+/(\S+)@"),
    re.compile(r"(?i)(?:^|[:=] *)bearer +([\w.~+/-]+=*)(?![\w.~+/-]| \w)"),
)
# `name=value` in a query, a connection string or a list of options, or `Name: value` on a line of its own.
_SETTING = re.compile(r"(?<![\w.-])([\w.-]++) ?= ?(?![=$])|^[ \t]*+([\w.-]++):(?!//) *", re.MULTILINE)
_VALUE = re.compile(r""""([^"]*)"|'([^']*)'|\{([^}]*)\}|((?:(?![&, ]\s?[\w.-]{1,40}=| -)[^;\r\n]){0,4096})""")
_KEY_LINE = re.compile(r'(?!-----|\[|")[^\s=]*[^\s=:]=*')  # no BEGIN or END, heading, setting or sentence
_CUT = re.compile(r"(?=…|\n\[)")  # how we end a text that we shorten: an ellipsis, or a note in brackets

_encode = msgspec.json.Encoder().encode


@lru_cache(maxsize=4096)  # every run asks about every variable
def secrets_of(name: str, value: str) -> tuple[str, ...]:
    """What is secret in a variable, a header or an option: all of it, some parts of it, or nothing."""
    value = value.strip()
    return tuple(dict.fromkeys(filter(None, (*_whole(name, value), *_within(value)))))


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """What to mask for these variables. A password such as `postgres` would take the word out of all text."""
    found = (secret for name, value in environment.items() for secret in secrets_of(name, value))
    return [secret for secret in found if not _is_word(secret)]


def without_secrets(environment: Mapping[str, str], secrets: Sequence[str]) -> dict[str, str]:
    """The variables that a command may have. `secrets` stay out under any name, but a path stays a path."""

    def gives_access(name: str, value: str) -> bool:
        if _is_path(value) or name in ("PATH", "HOME", "PWD", "OLDPWD"):
            return "PWD" not in name and bool(_CREDENTIAL.search(_words(name)))  # a file of credentials
        return any(secret in value for secret in secrets)

    return {
        name: value
        for name, value in environment.items()
        if not (secrets_of(name, value) or gives_access(name, value))
    }


def passwords_in(address: str) -> list[str]:
    """As they are written, and as they are meant."""
    written = [password for pattern in _PASSWORDS for password in pattern.findall(address)]
    return [*written, *map(unquote, written)]


def looks_random(text: str) -> bool:
    """Whether this reads like a generated key, rather than a word, a number or an address."""
    mixed = re.search(r"(?i)[a-z]\d+[a-z]+\d|[a-z][a-z\d]{19}", text)
    return len(text) >= 16 and bool(mixed) and "://" not in text


def _whole(name: str, value: str) -> Iterator[str]:
    words = _words(name)
    if "PRIVATE KEY-----" in value or _is_named_secret(words, value):
        yield re.sub(r"(?i)^(bearer|basic|token)( +|$)", "", value)
        if words.endswith("s") and re.fullmatch(r"[^\s,{]+(, ?[^\s,]+)+", value):  # API_KEYS=one,two
            yield from re.split(", ?", value)


def _is_named_secret(words: str, value: str) -> bool:
    credential = _CREDENTIAL.search(words)
    if not (credential or _SIGN_IN.search(words)) or words.endswith("public key"):
        return False
    if _SWITCH.fullmatch(value) or _is_path(value) or (words == "pwd" and value.startswith("/")):
        return False
    if _ABOUT.search(words) or not (credential or _SIGN_IN.fullmatch(words.rpartition(" ")[2])):
        return looks_random(value)
    if re.search(r"\btokens\b", words):
        return not value.isdigit()
    # Any other KEY may hold a column's name, unless its own name (API_KEY) or the value says otherwise.
    if words.endswith("key") and len(value) < 16 and re.fullmatch(r"[a-z]+([_.][a-z]+)+", value):
        return bool(re.search(f"({_UNLOCKS}) ?key$", words) or _CREDENTIAL.search(_words(value)))
    return True


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def _is_word(text: str) -> bool:
    return len(text) < 16 and text.isalpha() and (text[1:].islower() or text.isupper())


def _is_path(text: str) -> bool:
    """A key in base64 may start with "/" too, but no path has so many capitals and so little else."""
    base64 = re.fullmatch(r"[A-Za-z\d+/]{32,}", text) and ("+" in text or sum(map(str.isupper, text)) > 7)
    return bool(_PATH.fullmatch(text)) and not base64


def _within(text: str) -> Iterator[str]:
    """The secrets that a text marks as such, whatever the text is called."""
    if leaves := _leaves(text):
        for name, leaf in leaves:
            yield from secrets_of(name, leaf)
        return
    yield from passwords_in(text)
    at = 0
    while setting := _SETTING.search(text, at):
        name, at = setting[1] or setting[2], setting.end()
        words = _words(name)
        if (_CREDENTIAL.search(words) or _SIGN_IN.search(words)) and (found := _VALUE.match(text, at)):
            value = "".join(found.groups("")).strip()
            if secrets := [*_whole(name, value), *_whole(name, unquote(value))]:
                yield from secrets
                at = found.end()


def _leaves(text: str) -> list[tuple[str, str]]:
    """Each string in a JSON object or list, with the nearest key above it."""

    def walk(key: str, value: object) -> Iterator[tuple[str, str]]:
        if isinstance(value, str):
            yield key, value
        elif isinstance(value, dict | list):
            for name, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
                yield from walk(name, each)

    with suppress(ValueError, RecursionError):
        if text.startswith(("{", "[")):
            return list(walk("", json.loads(text, strict=False)))
    return []


def _parts(secret: str) -> Iterator[str]:
    """Whatever in a secret is worth as much as the whole, and may be printed without the rest."""
    unnamed = [leaf for key, leaf in _leaves(secret) if not key or (looks_random(leaf) and "@" not in leaf)]
    for part in (secret, *_within(secret), *unnamed):
        lines = map(str.strip, re.split(r"\n|\\n", part))
        yield from (each for each in (part, *filter(_KEY_LINE.fullmatch, lines)) if not _is_word(each))


@lru_cache(maxsize=4096)
def _spellings(secret: str) -> frozenset[str]:
    """A secret and its parts as they are, and as JSON text and addresses escape them."""
    return frozenset(
        spelling
        for part in map(_valid, {secret, *_parts(secret)})
        if len(part) >= SHORTEST
        for spelling in (part, _encode(part)[1:-1].decode(), json.dumps(part)[1:-1], quote(part, safe=""))
    )


# A field's name says how it is scrubbed. One that is not listed here is free text.
# Ids and closed words. Changing one would break the journal, so not even an export does.
STRUCTURAL = frozenset({
    "id", "run", "call", "request", "ancestors", "kind", "verb", "verdict", "status", "stop", "signal",
    "fault", "reason", "topic", "source", "provider", "media_type", "effort", "type", "target", "state",
})  # fmt: skip
# Paths and names that are acted on.
_NAMES = frozenset({
    "workspace", "file", "scope", "agent", "agents", "accept", "name", "full_name", "tool", "tools", "loads",
    "model", "models", "by", "to", "reviewer",
})  # fmt: skip
_ONLY_SHOWN = frozenset({("Gated", "by"), ("Media", "name"), ("Resource", "name")})
_OWN_LABELS = frozenset({"trigger", "by", "after", "face", "event", "webhook", "hops", "repeats"})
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
        return max((overlap(text, secret[:-1]) for secret in self.secrets), default=0)

    def _masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, MARK)
        return _valid(text)

    def _clean(self, value: Any) -> Any:
        if isinstance(value, str):
            value = self._masked(value)
            for secret in self.secrets if _CUT.search(value) else ():
                value = without_cut(value, secret, _telling(secret))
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
            case (ToolSpec(), "parameters") | (Setup() | View(), "output"):
                return self._schema(value)
            case Origin(), "options":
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


def without_cut(text: str, secret: str, least: int) -> str:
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
