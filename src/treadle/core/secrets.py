"""Nothing is recorded or shown to the model before its secrets are taken out (rule 14)."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.core.messages import Opaque

T = TypeVar("T")

MARK = "[secret]"
SHORTEST = 8  # anything shorter would also match ordinary text

SECRET_NAME = re.compile(
    r"(?:(?:^|_)(?:KEY|KEY_BASE|PASS|PAT)|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?)$", re.I
)
# A web address may have a token in the user's place. Unlike most names, it is long or holds a digit.
_NO_PASSWORD = r"(?::|:x-oauth-basic)?@(?![^/\s]*@)"
_BEFORE_TOKEN = rf"(?i:https?)://(?=[^/\s:@]{{16}}|[^/\s:@]*\d)(?=[^/\s:@?#]{{8,}}{_NO_PASSWORD})"
URL_PASSWORD = re.compile(rf"(?:{_BEFORE_TOKEN}|://[^/\s:@]*:)([^/\s]+?){_NO_PASSWORD}")

# Fields that hold ids and closed words. Changing one would break the journal, and none can hold a secret.
STRUCTURAL = frozenset({
    "id", "run", "call", "request", "ancestors", "kind", "verb", "verdict", "status", "stop", "signal",
    "fault", "reason", "topic", "source", "provider", "media_type", "effort",
})  # fmt: skip

_encode = msgspec.json.Encoder().encode


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """What variables hold that are named like secrets, and passwords in addresses. No path or plain word."""
    values: list[str] = []
    for name in filter(_may_hold_one, environment):
        value = environment[name]
        values += [value] if SECRET_NAME.search(name) else passwords_in(value)
    return [value for value in values if not (value.startswith("/") or (value.isalpha() and len(value) < 16))]


def passwords_in(address: str) -> list[str]:
    """As they are written, and as they are meant."""
    written = URL_PASSWORD.findall(address)
    return [*written, *map(unquote, written)]


@lru_cache(maxsize=4096)  # every run asks about every name
def _may_hold_one(name: str) -> bool:
    return bool(SECRET_NAME.search(name)) or name.upper().endswith(("URL", "URI", "DSN", "PROXY", "_STORE"))


class Scrubber:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets: list[str] = []
        self._needles: list[bytes] = []
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        plain = {_valid(secret.strip()) for secret in secrets if len(secret.strip()) >= SHORTEST}
        if plain.issubset(self.secrets):
            return
        # Arguments and many results are JSON text, in which a secret is escaped.
        known = {*self.secrets, *plain, *(_encode(secret)[1:-1].decode() for secret in plain)}
        self.secrets = sorted(known, key=len, reverse=True)
        self._needles = [_encode(secret)[1:-1] for secret in self.secrets]

    def __call__(self, record: T) -> T:
        """The record without secrets or lone surrogates. A signed block that held one is dropped."""
        try:
            encoded = _encode(record)
            if not any(map(encoded.__contains__, self._needles)):
                return record
        except UnicodeEncodeError:
            pass
        clean: T = self._clean(record)
        return clean

    def _clean(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self.secrets:
                value = value.replace(secret, MARK)
            return _valid(value)
        if isinstance(value, Struct):
            fields = {name: getattr(value, name) for name in value.__struct_fields__}
            return replace(value, **{name: self._field(name, each) for name, each in fields.items()})
        if isinstance(value, dict):
            return {self._clean(key): self._clean(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            cleaned = [(each, self._clean(each)) for each in value]
            return type(value)(new for old, new in cleaned if not isinstance(old, Opaque) or new == old)
        return value

    def _field(self, name: str, value: Any) -> Any:
        return _valid(value) if name in STRUCTURAL and isinstance(value, str) else self._clean(value)


def _valid(text: str) -> str:
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
