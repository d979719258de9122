"""Runs a long-lived child, and ends all that it started once it exits or Treadle does.

    python reaper.py PIPE COMMAND...

Only Treadle can write to PIPE, so it closes even on `kill -9`. SIGTERM skips the child's time to exit by
itself. `process.ChildProcess` starts this as a script, so it imports nothing of Treadle's.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE = 2.0  # seconds to exit once its input closes
NOT_STARTED = 127
_TERM_GRACE = 1.0
_PR_SET_CHILD_SUBREAPER = 36


def kill_group(leader: int, number: int) -> None:
    with suppress(OSError):  # all of it has exited
        os.killpg(leader, number)


def exit_code(returncode: int) -> int:
    """As a shell reports it: 128 and the signal's number, for a process that a signal ended."""
    return returncode if returncode >= 0 else 128 - returncode


def _main(parent_pipe: int, argv: list[str]) -> int:
    stop, childless = threading.Event(), threading.Event()
    code = 128 + signal.SIGKILL

    def reap() -> None:
        nonlocal code
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == child.pid:
                    code = os.waitstatus_to_exitcode(status)
                    stop.set()
        childless.set()

    def watch() -> None:
        os.read(parent_pipe, 1)
        stop.wait(GRACE)
        stop.set()

    # A handler must not take the lock that the interrupted thread may hold.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    _adopt_orphans()
    try:
        child = subprocess.Popen(argv, start_new_session=True)
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr)
        return NOT_STARTED
    null = os.open(os.devnull, os.O_RDWR)
    for pipe in (0, 1):  # the child's alone, so that each side sees the other close them
        os.dup2(null, pipe)
    for job in (reap, watch):
        threading.Thread(target=job, daemon=True).start()
    while not stop.wait(1):  # a signal that lands on another thread is handled between waits
        pass
    _signal_all(child.pid, signal.SIGTERM)
    childless.wait(_TERM_GRACE)
    for _ in range(100):  # the children of each process that dies become ours
        _signal_all(child.pid, signal.SIGKILL)
        if childless.wait(0.02):
            break
    return exit_code(code)


def _adopt_orphans() -> None:
    """On Linux, a descendant that leaves the process group still comes back to us."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _signal_all(group: int, number: int) -> None:
    kill_group(group, number)
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            parent, its_group = map(int, file.read().rpartition(b")")[2].split()[1:3])
            if parent == os.getpid() and its_group != group:
                os.kill(int(pid), number)


if __name__ == "__main__":
    os._exit(_main(int(sys.argv[1]), sys.argv[2:]))
