"""The time for a service and for stores. It is the system's, but a service doubts a jump of days at first.

So a clock that is a year out for a moment starts no job early, ends no wait, expires no request, and leaves
no time behind. What a clock stored that was wrong for longer is put right by `service/work/clock_repair.py`.
"""

import time

_JUMP = 2 * 86400.0  # seconds
_DOUBT = 10.0  # seconds for which a jump is not believed

_offset: float | None = None  # of the believed time from the monotonic clock, once jumps are doubted
_doubted_since: float | None = None


def doubt_jumps() -> None:
    """From now on, in this process. The system's clock is believed as it is now."""
    global _offset, _doubted_since
    _offset, _doubted_since = time.time() - time.monotonic(), None


def now() -> float:
    global _offset, _doubted_since
    system, steady = time.time(), time.monotonic()
    if _offset is None:
        return system
    if abs(system - steady - _offset) > _JUMP:
        since = _doubted_since = _doubted_since or steady
        if steady - since < _DOUBT:
            return steady + _offset
    _offset, _doubted_since = system - steady, None
    return system
