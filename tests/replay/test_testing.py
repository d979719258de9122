import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from treadle import Agent, ModelError, Runs
from treadle.testing import Recorder, ScriptedModel, Trace, assert_replays, call

SUITE = """
import os, pytest
from treadle import Agent

@pytest.mark.parametrize("prompt", ["a/b", "a b"])
def test_greets(recorder, prompt):
    recorder.run_sync(Agent(instructions=os.environ["INSTRUCTIONS"]), prompt).assert_done("Hello.")
"""


def pytest_in(folder, *args):
    plugins = ["--disable-plugin-autoload", "-p", "treadle", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", "--assert=plain", *plugins, *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_fixture_records_once_then_replays_until_told_to_update(folder, wire, monkeypatch):
    Path("test_it.py").write_text(SUITE)
    wire.add(*["Hello."] * 4)
    monkeypatch.setenv("INSTRUCTIONS", "Be kind.")
    assert (pytest_in(folder).returncode, len(wire.seen)) == (0, 2)
    assert len(list(folder.glob("recordings/test_it/test_greets*.jsonl"))) == 2
    monkeypatch.setenv("INSTRUCTIONS", "Be rude.")
    result = pytest_in(folder)
    assert (result.returncode, "+ Be rude." in result.stdout, len(wire.seen)) == (1, True, 2)
    assert (pytest_in(folder, "--treadle-update").returncode, len(wire.seen)) == (0, 4)


def test_the_plugin_loads_next_to_nothing(folder):
    Path("test_other.py").write_text(
        "import sys\ndef test_other():\n"
        "    loaded = {name for name in sys.modules if name.startswith(('treadle', 'msgspec', 'aiohttp'))}\n"
        "    assert loaded == {'treadle', 'treadle.lazy', 'treadle.testing', 'treadle.testing.plugin'}\n"
    )
    result = pytest_in(folder)
    assert result.returncode == 0, result.stdout


async def test_a_recorder_gives_the_same_trace_without_effects_or_a_store(pay, paid):
    @dataclass
    class Bill:
        total: int

    agent = Agent(
        ScriptedModel(call("pay", to="Ann"), '{"total": 1}', '{"total": 0}'), tools=[pay], output=Bill
    )
    sessions = [Recorder("runs/a.jsonl"), Recorder("runs/a.jsonl")]
    first, second = [[await each.run(agent, prompt) for prompt in ("Pay.", "Rest.")] for each in sessions]
    assert (first, paid, await Runs().list()) == (second, ["Ann"], [])
    first[0].assert_done(Bill(1))
    with pytest.raises(AssertionError, match=r"- Pay.\n\+ Wait.\n.*--treadle-update"):
        await Recorder("runs/a.jsonl").run(agent, "Wait.")
    assert_replays("runs/a.2.jsonl", agent)
    with pytest.raises(AssertionError, match="tool schema"):
        assert_replays("runs/a.jsonl", replace(agent, tools=[]))


def test_a_failed_run_is_not_recorded():
    with pytest.raises(AssertionError, match=r"not recorded.*Overloaded"):
        Recorder("a.jsonl").run_sync(Agent(ScriptedModel(ModelError("Overloaded"))), "Go.")
    assert not Path("a.jsonl").exists()


def test_a_script_takes_functions_and_says_when_it_runs_out(pay):
    model = ScriptedModel(call("pay", to="Ann"), lambda view: view.messages[-1].results[0].content[0].text)
    agent = Agent(model, tools=[pay], limits={"cost": 1})
    assert (agent.run_sync("Go.").output, model.unused) == ("Paid Ann.", 0)
    assert "no reply for request 3" in agent.run_sync("Again.").detail


def test_assertions_hold_or_say_what_happened(pay):
    model = ScriptedModel(
        call("dispatch_agent", agent="kid", task="Pay."),
        [call("pay", to=name) for name in ("Ann", "Eve")],
        "Did.",
        "Done.",
    )
    agent = Agent(model, agents=[Agent(name="kid", tools=[pay])], permissions={"deny": ["pay(Eve)"]})
    trace = Trace.of(agent.run_sync("Go."))
    trace.assert_done("Done.")
    trace.assert_outcome("done")
    trace.assert_calls("dispatch_agent", "pay")
    trace.assert_not_called("pay", to="Eve")
    assert trace.assert_called("pay", to="Ann").result == "Paid Ann."
    for wrong in [
        lambda: trace.assert_done("Other."),
        lambda: trace.assert_outcome("limit"),
        lambda: trace.assert_outcome("done", "turns"),
        lambda: trace.assert_calls("pay"),
        lambda: trace.assert_called("pay", to="Eve"),
        lambda: trace.assert_not_called("pay"),
    ]:
        with pytest.raises(AssertionError, match=r'(?s)done: Done.*pay {"to":"Eve"} \(denied, never ran\)'):
            wrong()
