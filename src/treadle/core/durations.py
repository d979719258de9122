"""Durations as people and models write them."""

import re

from treadle.core.errors import ConfigError

_UNITS = {
    spelling: length
    for length, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}


def seconds(duration: object) -> float:
    """A duration written `90s`, `10m`, `1h30m` or `2d`, or as a number of seconds."""
    if isinstance(duration, int | float) and not isinstance(duration, bool):
        return float(str(duration))  # by way of text, a whole number that is too large becomes infinite
    text = "".join(str(duration).lower().split())
    pieces = re.findall(r"(\d+(?:\.\d+)?)([a-z]*)", text[:50])
    whole = bool(pieces) and "".join(map("".join, pieces)) == text
    if not whole or not all(unit in _UNITS or (not unit and len(pieces) == 1) for _, unit in pieces):
        raise ConfigError(f"{duration!r} is not a duration. Write it like 90s, 10m, 1h30m or 2d.")
    return sum(float(number) * _UNITS.get(unit, 1) for number, unit in pieces)
