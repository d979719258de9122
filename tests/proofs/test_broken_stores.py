"""When the journal cannot be written, the error is clear and no tool runs unrecorded."""

import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys

import pytest
from support.wire import Wire, call

from treadle import Runs
from treadle import events as e

TOOLS = """
def pay(n: int, note: str) -> str:
    open(f"paid-{n}", "w").close()
    return "x" * 3000
"""


def treadle(folder, wire, *arguments, before=None):
    (folder / "tools.py").write_text(TOOLS)
    command = [sys.executable, "-B", "-m", "treadle", *arguments, "--store", "journal.db"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | wire.env, capture_output=True, text=True, preexec_fn=before
    )
    assert "Traceback" not in done.stderr
    return done


def payments(seen):
    return call("pay", n=seen.turn, note="y" * 3000) if seen.turn < 40 else "Done."


async def test_a_disk_that_fills_stops_the_run_before_its_next_effect(tmp_path):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    with Wire(payments) as wire:
        stopped = treadle(tmp_path, wire, "run", "--tools", "tools.py", "Pay.", before=small_disk)
        assert (stopped.returncode, stopped.stdout) == (1, "")
        assert "journal.db" in stopped.stderr

        runs = Runs(tmp_path / "journal.db")
        [run] = await runs.list()
        started = sum(isinstance(event, e.CallStarted) for event in await runs.events(run.run))
        assert 0 < len(list(tmp_path.glob("paid-*"))) <= started
        assert treadle(tmp_path, wire, "resume", run.run).returncode in (0, 3)


def corrupt(path):
    path.write_bytes(path.read_bytes()[:100] + random.Random(0).randbytes(50_000))


def newer(path):
    with sqlite3.connect(path) as database:
        database.execute("PRAGMA user_version = 999")
    database.close()


def read_only(path):
    """Byte 18 is the file's write version, and SQLite opens a later one read-only, even for root."""
    path.write_bytes(path.read_bytes()[:18] + b"\x03" + path.read_bytes()[19:])


@pytest.mark.parametrize(
    ("spoil", "says"), [(corrupt, "corrupt"), (newer, "newer"), (read_only, "read-only")]
)
def test_a_store_that_cannot_be_used_runs_nothing_and_is_left_as_it_was(tmp_path, spoil, says):
    with Wire(["Hello."]) as wire:
        assert treadle(tmp_path, wire, "run", "Hi").returncode == 0
    spoil(tmp_path / "journal.db")
    before = (tmp_path / "journal.db").read_bytes()
    with Wire(payments) as wire:
        refused = treadle(tmp_path, wire, "run", "--tools", "tools.py", "Pay.")
    assert (refused.returncode, wire.seen) == (1, [])
    assert says in refused.stderr
    assert (tmp_path / "journal.db").read_bytes() == before
