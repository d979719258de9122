"""The examples of each pattern, against a scripted model."""

from pathlib import Path

import pytest
from support.wire import call, calls

from treadle import Agent

ROOT = Path(__file__).parents[2]
PLANS = ["examples/orchestrator/plans/basic.txt", "examples/orchestrator/plans/team.txt"]


def orchestrated(seen):
    if seen.results:
        return " ".join(seen.results)
    if "dispatch_agent" in seen.tools:
        return calls(*(call("dispatch_agent", agent="reader", task=plan) for plan in PLANS))
    return call("read_file", path=seen.prompt)


@pytest.mark.parametrize(
    ("example", "script", "words"),
    [
        ("orchestrator", orchestrated, ["5 euros", "20 euros"]),
        ("pipeline", lambda seen: f"{seen.system.split()[0]}({seen.prompt})", ["Turn(List(Go))"]),
        ("peers", lambda seen: call("accept") if seen.tools else "Ride on.", ["Ride on."]),
    ],
)
async def test_the_example_runs(model, monkeypatch, example, script, words):
    model(script)
    monkeypatch.chdir(ROOT)
    outcome = await Agent.load(f"examples/{example}/agent.md").run("Go")
    assert all(word in outcome.output for word in words)
