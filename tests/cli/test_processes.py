import json
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.command import PATIENCE, spawn, treadle, until
from support.wire import call


@contextmanager
def held(wire, tool="hold"):
    """A process whose run is blocked in a tool, and that run."""
    wire.add(call(tool))
    with spawn("run", "-a", "agent.md", "--json", "go") as process:
        try:
            until(Path("held").exists)
            yield process, json.loads(treadle("runs", "--json").stdout)[0]["run"]
        finally:
            process.kill()


def outcome_of(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert b"Traceback" not in err
    return process.returncode, json.loads(out)["outcome"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_a_blocked_tool_and_the_run_can_go_on(wire, number):
    with held(wire) as (process, run):
        process.send_signal(number)
        assert outcome_of(process) == (130, "cancelled")
    wire.add("Fine.")
    assert treadle("send", run, "Never mind").stdout == "Fine.\n"


def test_a_second_signal_ends_a_process_whose_event_loop_is_blocked(wire):
    with held(wire, "freeze") as (process, _):
        until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        assert process.returncode == 130
    assert "no driver" in treadle("runs").stdout


def test_show_tells_a_live_run_from_a_crashed_one(wire):
    with held(wire) as (_, run):
        assert treadle("show", run).stdout.splitlines()[-1].startswith("running")
    standing, way_on = treadle("show", run).stdout.splitlines()[-2:]
    assert standing.startswith("no driver")
    assert way_on == f"To go on: treadle resume {run}"


def test_a_live_run_hears_a_message_from_a_process_that_cannot_load_its_agent(wire):
    with held(wire) as (process, run):
        Path("agent.md").unlink()
        assert treadle("send", run, "Also this").exit_code == 0
        wire.add("Both done.")
        Path("go").touch()
        assert outcome_of(process) == (0, "done")
    assert wire.requests[-1]["messages"][-1]["content"] == "Also this"


def test_a_run_raises_no_python_warning(wire, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "always")
    wire.add(call("add", a=1, b=2), "3")
    with spawn("run", "-a", "agent.md", "--quiet", "go") as process:
        assert process.communicate(timeout=PATIENCE) == (b"3\n", b"")


def test_a_signal_ends_the_wait_for_standard_input():
    Path("tools.py").write_text("open('loaded', 'w')\ndef ping() -> str: ...")
    with spawn("run", "-a", "agent.md", "-", stdin=subprocess.PIPE) as process:
        until(Path("loaded").exists)
        process.terminate()
        assert (process.wait(PATIENCE), process.stderr.read()) == (130, b"")


def test_a_live_run_refuses_a_second_driver_and_hears_a_message(wire):
    with held(wire) as (process, run):
        assert json.loads(treadle("runs", "--json", "--outcome", "running").stdout)[0]["outcome"] is None
        refused, sent = treadle("resume", run), treadle("send", run, "Also this")
        assert (refused.exit_code, sent.exit_code, sent.stdout) == (1, 0, "")
        assert "is live" in sent.stderr
        wire.add("Both done.")
        Path("go").touch()
        assert outcome_of(process) == (0, "done")
    assert wire.requests[-1]["messages"][-1]["content"] == "Also this"


def test_cancel_stops_a_run_in_another_process(wire):
    with held(wire) as (process, run):
        assert treadle("cancel", run).exit_code == 0
        assert outcome_of(process) == (130, "cancelled")


def test_after_a_kill_a_person_decides_whether_the_call_runs_again(wire):
    with held(wire) as (_, run):
        pass
    Path("held").unlink()
    [request] = json.loads(treadle("resume", run, "--json").stdout)["requests"]
    assert (request["kind"], Path("held").exists()) == ("uncertain", False)
    Path("go").touch()
    wire.add("Done.")
    assert treadle("approve", request["id"]).stdout == "Done.\n"
    assert Path("held").exists()


def test_a_decision_is_left_to_the_service_that_has_the_agent(wire):
    wire.add(call("mail", to="ann"), "Sent.")
    parked = json.loads(treadle("run", "-a", "agent.md", "--json", "go").stdout)
    with spawn("worker", "agent.md", stderr=subprocess.DEVNULL) as worker:
        try:
            assert b"clerk" in worker.stdout.readline()
            result = treadle("approve", parked["requests"][0]["id"])
            assert (result.exit_code, result.stdout) == (0, "")
            assert "The service that runs clerk" in result.stderr
            until(lambda: json.loads(treadle("runs", "--json").stdout)[0]["outcome"] == "done")
        finally:
            worker.kill()
    assert Path("sent.txt").read_text() == "ann\n"
