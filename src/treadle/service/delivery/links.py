"""Signed links. One stands for one request and one target until a time, and is spent with its request."""

import hmac
import re
from typing import NamedTuple

from treadle.core.outcomes import Request

PATH = "link"
_TOKEN = re.compile(r"([0-9a-f]{12})-([0-9a-f]{12})-([1-9][0-9]{0,11})-([0-9a-f]{32})")


class Link(NamedTuple):
    request: str
    target: str  # its identity
    expires: int
    signature: str = ""

    def __str__(self) -> str:
        return "-".join(map(str, self))

    def is_signed(self, key: str, request: Request) -> bool:
        return hmac.compare_digest(self.signature, signed(key, request, self.target, self.expires).signature)


def signed(key: str, request: Request, target: str, expires: int) -> Link:
    """The request's time is signed too, since a run that is deleted and started again repeats its ids."""
    message = f"{request.id} {request.created!r} {target} {expires}".encode()
    return Link(request.id, target, expires, hmac.new(key.encode(), message, "sha256").hexdigest()[:32])


def parse(token: str) -> Link | None:
    found = _TOKEN.fullmatch(token)
    return Link(found[1], found[2], int(found[3]), found[4]) if found else None


def masked(text: str) -> str:
    """For an error that quotes what was sent."""
    return _TOKEN.sub("[link]", text)
