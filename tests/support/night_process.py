"""`treadle`, with a wall clock that a night can move: `python night_process.py serve ...`

NIGHT_CLOCK names a file of eight bytes, which hold the seconds that the clock is ahead. NIGHT_BREAK may name
one of `BREAKS`, a fault of the product to put back, so as to see that the night finds it.
"""

import math
import mmap
import os
import struct
import time
from importlib import import_module
from unittest.mock import patch


def follow_clock(path):
    with open(path, "rb") as file:
        ahead = mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + int(struct.unpack("d", ahead)[0] * 1e9)
    time.time = lambda: time.time_ns() / 1e9


def fail_in_an_outage():
    patch("treadle.runtime.outages.IN_A_SERVICE", 0.0).start()


def believe_any_clock():
    patch("treadle.util.clock._JUMP", math.inf).start()
    patch("treadle.service.work.clock_repair.ClockRepair.check", _nothing).start()


def always_be_healthy():
    patch("treadle.service.health.problem", _nothing).start()


async def _nothing(_):
    return None


# Each with whether a fault of a night brings it out.
BREAKS = {
    "outage": (fail_in_an_outage, lambda fault: (fault.kind, fault.way) == ("model outage", 503)),
    "clock": (believe_any_clock, lambda fault: fault.kind == "clock jump" and fault.way > 0),
    "health": (always_be_healthy, lambda fault: fault.kind == "full disk" and fault.end - fault.start > 8),
}

if __name__ == "__main__":
    follow_clock(os.environ["NIGHT_CLOCK"])
    for slow in ("dbos", "mcp"):  # now, or on a busy machine their first use would look like stuck work
        import_module(slow)
    if broken := os.environ.get("NIGHT_BREAK"):
        BREAKS[broken][0]()
    from treadle.cli import main

    main(prog_name="treadle")
