import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.command import treadle
from support.wire import Wire, error, say


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.md").write_text("Answer.")


def test_results_can_be_saved_and_compared_with_and_text_stays_text(use_wire):
    answers = {"a": say("<img src=x>\x1b[2J\x00"), "b": say("no"), "c": error(400), "d": say("yes")}
    wire = use_wire(Wire(lambda seen: answers[seen.prompt]))
    Path("cases.yaml").write_text(
        "".join(f"- {{prompt: {p}, expect: {{contains: 'yes'}}}}\n" for p in "abcd")
    )
    first = treadle("eval", "cases.yaml", "-a", "agent.md", "--json", "--junit", "r.xml", "--html", "r.html")
    found = json.loads(first.stdout)
    assert (first.exit_code, found["passed"], found["failed"], found["errors"], found["total"]) == (
        1,
        1,
        2,
        1,
        4,
    )
    assert ElementTree.parse("r.xml").getroot().attrib == {"tests": "4", "failures": "2", "errors": "1"}
    assert "<img" not in Path("r.html").read_text()
    Path("old.json").write_text(first.stdout)
    answers |= {"b": say("yes"), "c": say("yes"), "d": say("no")}
    wire.seen.clear()
    second = treadle(
        "eval", "cases.yaml", "-a", "agent.md", "--against", "old.json", "--fresh", "--min", "0.5"
    )
    assert (second.exit_code, len(wire.seen), "\x1b" in second.stdout) == (0, 4, False)
    assert "Won: b (0/1 to 1/1)\nLost: d (1/1 to 0/1)\n" in second.stdout
    assert "could be chance" in second.stdout and "Not compared: 1 case" in second.stdout


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("- prompt: b\n  expect: {contain: x}", "3: 'expect' has no key 'contain'. Did you mean"),
        ("- prompt: b\n  contains: x", "3: a case has no key 'contains'. Put it under 'expect'."),
        ("  prompt: b", "2: 'prompt' was already given on line 1"),
        ("- expect: {outcome: done}", "2: a case needs a 'prompt'"),
        ("- prompt: b\n  expect:", "3: 'expect' must be a mapping"),
        ("- prompt: b\n  expect: {outcome: finished}", "3: there is no outcome 'finished'"),
        ("- prompt: b\n  expect: {contains: ''}", "3: 'contains' takes text that is not empty"),
        ("- prompt: b\n  expect: {outcome: limit, output: 3}", "3: 'output' checks the answer"),
        ("- prompt: b\n  expect:\n    calls:\n    - refund(order=1)", "5: write each call as"),
        ("- prompt: b\n  expect: {not_calls: [refnud]}", "3: the agent has no tool 'refnud'"),
        ("- prompt: b\n  expect: {check: ./shop.py:nope}", "3: .* has no function 'nope'"),
        ("- recording: gone.jsonl", "2: .*gone.jsonl"),
        ("- prompt: b\n\texpect: {}", "3: .*Indent with spaces"),
        ("- {prompt: b, labels: {trigger: api}}", "2: Treadle sets the label"),
        ("- prompt: Say: b", "2: this is not valid YAML"),
    ],
)
def test_a_wrong_case_is_refused_with_its_line_before_anything_is_spent(wire, second, message):
    Path("shop.py").write_text("def refund(order: str) -> str:\n    return 'Refunded.'\n")
    Path("cases.yaml").write_text(f"- prompt: a\n{second}\n")
    result = treadle("eval", "cases.yaml", "-a", "agent.md", "--tools", "shop.py")
    assert (result.exit_code, wire.seen) == (2, []) and re.search(f"cases.yaml:{message}", result.stderr)


def test_a_past_run_becomes_a_case_once_with_its_labels_and_without_what_is_redacted(wire):
    wire.add("Hello.", "Hello.")
    run = json.loads(treadle("run", "--json", "--label", "user=12", 'I am "ann@x.org":\n#hi').stdout)["run"]
    assert treadle("eval", "cases.yaml", "--add", run, "--redact", r"\w+@x\.org").exit_code == 0
    assert treadle("eval", "cases.yaml", "--add", run).exit_code == 2
    (case,) = json.loads(treadle("eval", "cases.yaml", "-a", "agent.md", "--json").stdout)["cases"]
    again = json.loads(treadle("show", case["attempts"][0]["run"], "--json").stdout)
    assert (case["passed"], again["labels"]["user"]) == (1, "12")
    assert "ann@" not in Path("cases.yaml").read_text() + wire.seen[-1].prompt


def test_an_added_case_keeps_the_files_line_ends(wire):
    wire.add("Hello.")
    Path("cases.yaml").write_bytes(b"- prompt: a\r\n")
    treadle("eval", "cases.yaml", "--add", json.loads(treadle("run", "--json", "Hi.").stdout)["run"])
    saved = Path("cases.yaml").read_bytes()
    assert saved.count(b"\r\n") == saved.count(b"\n") == saved.count(b"\r") > 3


def test_a_file_is_read_as_people_save_it(wire):
    wire.add("Agent 007 costs 1.50, café.")
    text = "- Prompt:\xa0Who?\r\n  Expect:\r\n    contains: [007, 1.50, CAFE\u0301]\r\n    Not-Calls: pay\r\n"
    Path("cases.yaml").write_text(text, encoding="utf-16", newline="")
    result = treadle("eval", "cases.yaml", "-a", "agent.md")
    assert result.exit_code == 0 and "cases.yaml:4: no run was offered a tool 'pay'" in result.stdout
