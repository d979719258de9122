"""Models: one file for each wire protocol, over shared addressing, HTTP and retries."""

from treadle.models.prices import Price
from treadle.models.router import Router
from treadle.models.spelling import connect, raw_request

__all__ = ["Price", "Router", "connect", "raw_request"]
