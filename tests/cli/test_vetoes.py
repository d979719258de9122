"""What middleware kept back is shown as that, in the terminal, on a page and in a trace."""

import json
from pathlib import Path

import pytest
from support.command import treadle

from treadle import Agent, Blocked
from treadle.core import events as e
from treadle.core.messages import Call, Reply, Text
from treadle.replay import export
from treadle.testing import ScriptedModel, Trace, call


class NoWalrus:
    def on_message(self, text, context):
        if "walrus" in text:
            raise Blocked("No walruses.")
        return text

    on_answer = on_message

    def on_result(self, tool, text, context):
        return self.on_message(text, context)


def look() -> str:
    """Look around."""
    return "a walrus"


def run(prompt, *script):
    return Agent(ScriptedModel(*script), tools=[look], middleware=[NoWalrus()]).run_sync(prompt)


@pytest.mark.parametrize(
    ("prompt", "note"), [("a walrus", "blocked a message"), ("hello", "reply, which was not recorded")]
)
def test_a_veto_is_shown_with_its_reason(prompt, note):
    outcome = run(prompt, "I am the walrus.")
    for options in ([], ["--html"]):
        shown = treadle("show", outcome.run, *options).stdout
        assert note in shown and "No walruses." in shown and "I am the" not in shown


def test_a_call_whose_result_was_withheld_is_shown_to_have_run():
    outcome = run("hello", call("look"), "Nothing.")
    assert "← look ran, result withheld" in treadle("show", outcome.run).stdout
    assert "Result withheld" in treadle("show", outcome.run, "--html").stdout
    assert Trace.of(outcome).assert_called("look").blocked


def test_check_lists_the_middleware():
    Path("mask.py").write_text("class Mask:\n    def on_message(self, text, context):\n        return text\n")
    Path("masked.md").write_text("---\nmiddleware: [./mask.py:Mask]\n---\nBe brief.\n")
    assert "middleware    Mask" in treadle("check", "masked.md").stdout
    assert json.loads(treadle("check", "masked.md", "--json").stdout)["middleware"] == ["Mask"]


def test_what_the_model_was_told_with_a_result_is_shown():
    journal = [
        e.Started("r", "clerk"),
        e.Said((Text("go"),)),
        e.Replied(Reply((Call("c", "look"),), "tools")),
        e.CallFinished("c", (Text("It broke."),), "error", addendum="\n\n[One letter was sent.]"),
    ]
    export.write({"r": journal}, "run.jsonl")
    assert "Told the model: [One letter was sent.]" in treadle("show", "run.jsonl").stdout
    assert "[One letter was sent.]" in treadle("show", "run.jsonl", "--html").stdout
    assert Trace.of("run.jsonl").calls[0].result.endswith("[One letter was sent.]")
