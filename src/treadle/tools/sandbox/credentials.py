"""A command has a placeholder for each credential. The proxy swaps the two, in each direction."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError
from treadle.core.sandbox import Host, Sandbox
from treadle.core.secrets import SHORTEST

# A host may store or reflect any other header, and would hand the credential to whoever reads that.
_AUTHENTICATES = re.compile(rb"(?i)auth(?!or\b)|token|(?<!idempotency-)key|secret|passw|credential|cookie")


class Credentials:
    """Raises `ConfigError` if a variable cannot be used."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._hosts = sandbox.credentials
        self.values = {name: _value(name) for name, _ in self._hosts}
        # The same in every run, so that one which a command saved still works after a wait.
        self.placeholders = {name: f"treadle-placeholder-{derive_id(name)}" for name in self.values}
        self._swaps = {
            spelling: self.placeholders[name].encode()
            for name, value in self.values.items()
            for spelling in _spellings(value)
        }
        self._longest = max(map(len, self._swaps), default=0)
        longest_first = sorted(self._swaps, key=len, reverse=True)  # one credential may start with another
        self._spelling = re.compile(b"|".join(map(re.escape, longest_first)))

    def are_for(self, target: Host) -> bool:
        return any(host.covers(target) for _, host in self._hosts)

    def put_in(self, header: bytes, value: bytes, target: Host, *, tls: bool) -> bytes:
        """In clear text, a credential goes only to this machine, or to a port that was named for that."""
        if not _AUTHENTICATES.search(header):
            return value
        for name, host in self._hosts:
            if host.covers(target) and (tls or target.is_loopback or host.port not in (None, 443)):
                value = _replaced(value, self.placeholders[name].encode(), self.values[name].encode())
        return value

    def take_out(self, data: bytes) -> bytes:
        return self._spelling.sub(lambda found: self._swaps[found[0]], data) if self._are_in(data) else data

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """What of a body may be passed on now, and an end that may be the start of a credential.

        Only a whole credential moves the cut, or where it is would tell a command how one starts.
        """
        cut = max(len(data) - self._longest, data.rfind(b"\n") + 1)
        for found in self._spelling.finditer(data) if self._are_in(data) else ():
            if found.start() < cut < found.end():
                cut = found.start()
        return self.take_out(data[:cut]), data[cut:]

    def _are_in(self, data: bytes) -> bool:
        """This is twenty times as quick as the regular expression."""
        return any(spelling in data for spelling in self._swaps)


def _value(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise ConfigError(f"The sandbox's credential {name} is not set. Set that variable, or take it out.")
    if len(value) < SHORTEST or not (value.isascii() and value.isprintable()):
        raise ConfigError(
            f"The sandbox's credential {name} must be one line of {SHORTEST} or more ASCII characters, "
            "since it is sent in a header and looked for in the reply."
        )
    return value


def _replaced(value: bytes, placeholder: bytes, secret: bytes) -> bytes:
    scheme, _, encoded = value.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            if placeholder in (plain := base64.b64decode(encoded.strip(), validate=True)):
                return b"Basic " + base64.b64encode(plain.replace(placeholder, secret))
    return value.replace(placeholder, secret)


def _spellings(value: str) -> Iterator[bytes]:
    """As a host may echo it: plain or within base64, and then escaped for JSON or an address."""
    forms = {value}
    for offset in range(3):  # the characters at either end also depend on what is beside it
        encoded = base64.b64encode(bytes(offset) + value.encode()).decode()
        middle = encoded[(offset * 4 + 2) // 3 : (offset + len(value)) * 4 // 3]
        forms |= {middle, middle.replace("+", "-").replace("/", "_")}
    for form in forms:
        escaped = json.dumps(form)[1:-1]
        for each in (form, escaped, escaped.replace("/", "\\/"), quote(form), quote(form, safe="")):
            yield each.encode()
