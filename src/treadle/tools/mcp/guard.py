"""Runs a stdio server and ends all that it started, once it exits or Treadle does.

    python guard.py LIFELINE COMMAND...

LIFELINE is a pipe that only Treadle can write to, so it closes even on `kill -9`. SIGTERM skips the
server's time to leave by itself. This is a script: it imports nothing of Treadle's.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE = 2.0  # seconds to exit once its input closes
_TERM_GRACE = 1.0
_PR_SET_CHILD_SUBREAPER = 36


def main(lifeline: int, argv: list[str]) -> int:
    leave, childless = threading.Event(), threading.Event()
    code = 128 + signal.SIGKILL

    def reap() -> None:
        nonlocal code
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == server.pid:
                    code = os.waitstatus_to_exitcode(status)
                    leave.set()
        childless.set()

    def watch() -> None:
        os.read(lifeline, 1)
        leave.wait(GRACE)
        leave.set()

    # A handler must not take the lock that the interrupted thread may hold.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=leave.set).start())
    _adopt_orphans()
    try:
        server = subprocess.Popen(argv, start_new_session=True)
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr)
        return 127
    nowhere = os.open(os.devnull, os.O_RDWR)
    for pipe in (0, 1):  # the server's alone, so that each side sees the other close them
        os.dup2(nowhere, pipe)
    for job in (reap, watch):
        threading.Thread(target=job, daemon=True).start()
    while not leave.wait(1):  # a signal that lands on another thread is handled between waits
        pass
    _signal_all(server.pid, signal.SIGTERM)
    childless.wait(_TERM_GRACE)
    for _ in range(100):  # each generation that dies leaves us the next
        _signal_all(server.pid, signal.SIGKILL)
        if childless.wait(0.02):
            break
    return code if code >= 0 else 128 - code


def _adopt_orphans() -> None:
    """On Linux, a descendant that leaves the process group still comes back to us."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _signal_all(group: int, number: int) -> None:
    with suppress(OSError):
        os.killpg(group, number)
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            parent, its_group = map(int, file.read().rpartition(b")")[2].split()[1:3])
            if parent == os.getpid() and its_group != group:
                os.kill(int(pid), number)


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2:]))
