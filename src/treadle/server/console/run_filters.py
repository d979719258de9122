"""The filters of the list of runs, from the query of its address."""

import time
from datetime import UTC, datetime, timedelta, tzinfo
from typing import get_args
from zoneinfo import ZoneInfo

from treadle.core.errors import ConfigError
from treadle.core.ports.store import OutcomeName, Query
from treadle.util.text import pairs

NAMES = ("agent", "outcome", "search", "period", "since", "until", "zone", "label")
OUTCOMES = get_args(OutcomeName)
PERIODS = {"1h": "Last hour", "night": "Last night", "24h": "Last 24 hours", "168h": "Last 7 days"}
_NIGHT = 18, 8  # the hours at which it begins and ends


def query_of(chosen: dict[str, str]) -> Query:
    """A time with no offset is in the `zone`, which the page's script sets to the reader's."""
    if chosen["outcome"] not in ("", *OUTCOMES):
        raise ConfigError(f"There is no such outcome. Choose from {', '.join(OUTCOMES)}.")
    zone = _zone(chosen["zone"])
    since, until = _period(chosen["period"], zone)
    labels = pairs(filter(None, [chosen["label"]]))
    return Query(
        chosen["agent"] or None,
        chosen["outcome"] or None,
        chosen["search"] or None,
        _moment(chosen["since"], zone) or since,
        _moment(chosen["until"], zone) or until,
        labels={name.strip(): value.strip() for name, value in labels.items()},
    )


def _zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise ConfigError(f"There is no time zone {name[:40]!r}. Write one like Europe/Berlin.") from None


def _period(name: str, zone: tzinfo) -> tuple[float | None, float | None]:
    if name not in ("", *PERIODS):
        raise ConfigError(f"There is no such period. Choose from {', '.join(PERIODS)}.")
    if name != "night":
        return time.time() - 3600 * int(name[:-1]) if name else None, None
    midnight = datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    begins, ends = midnight + timedelta(days=-1, hours=_NIGHT[0]), midnight + timedelta(hours=_NIGHT[1])
    return begins.timestamp(), ends.timestamp()


def _moment(text: str, zone: tzinfo) -> float | None:
    if not text:
        return None
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError(f"Write a time like 2026-01-05T22:00, not {text[:40]!r}.") from None
