"""Models: from a spelling to a reply, through retries, fallback, HTTP and one of the `wires`."""

from treadle.models.prices import Price
from treadle.models.router import Router
from treadle.models.spelling import connect, raw_request

__all__ = ["Price", "Router", "connect", "raw_request"]
