"""How many threads the model can keep busy."""

import os
import sys
from pathlib import Path

MOST = 16  # beyond this, memory is the limit


def cores(system: Path = Path("/sys")) -> int | None:
    """The physical cores that this process may use, within its container's quota. None if unknown."""
    if sys.platform != "linux":
        return None
    try:
        lists = (f"devices/system/cpu/cpu{n}/topology/thread_siblings_list" for n in os.sched_getaffinity(0))
        physical = len({(system / each).read_text() for each in lists})
    except OSError:
        return None
    return min(physical, _quota(system), MOST)


def _quota(system: Path) -> int:
    try:
        allowed, period = (system / "fs/cgroup/cpu.max").read_text().split()
        return max(1, int(allowed) // int(period))
    except (OSError, ValueError):  # no such file, or "max"
        return MOST
