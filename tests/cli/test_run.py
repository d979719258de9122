import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import PATIENCE, spawn, treadle
from support.wire import KEY, call, calls, error, say

from treadle.cli import COMMANDS

HOSTILE = "a\x1b[2J\x1b]0;t\x07\x9b1m\r\u202eb [red]c[/red]"


def test_the_answer_alone_is_on_standard_output_and_progress_is_on_standard_error(wire):
    wire.add(call("add", a=17, b=38).but(text="Adding.", usage=(900, 20)), "It is 55.")
    result = treadle("run", "-a", "agent.md", "What is 17 + 38?")
    assert (result.exit_code, result.stdout) == (0, "It is 55.\n")
    for shown in ("Adding.", "add(a=17, b=38)", "add: 55", "900 tokens in, 20 out", "done · 2 turns"):
        assert shown in result.stderr
    assert "\x1b" not in result.stderr


def test_a_piped_answer_is_untouched_while_progress_spells_out_controls(wire):
    wire.add(call("echo", text=HOSTILE), f"  {HOSTILE}\r\n{'long ' * 100}\n\n")
    result = treadle("run", "-a", "agent.md", "go")
    assert result.stdout_bytes.decode() == f"  {HOSTILE}\r\n{'long ' * 100}\n\n"
    assert not set(result.stderr_bytes.decode()) & set("\x1b\x07\x9b\r\u202e")
    assert "\\u202eb [red]c[/red]" in result.stderr


@pytest.mark.parametrize(
    ("script", "code", "outcome", "reason"),
    [
        ([error(401)], 1, "failed", "auth"),
        ([call("mail", to="ann")], 3, "waiting", None),
        ([say("half", stop="truncated")] * 3, 4, "incomplete", "truncated"),
        ([call("add", a=n, b=1) for n in range(6)], 5, "limit", "turns"),
        ([say("No.", stop="refused")], 6, "refused", "model"),
    ],
)
def test_every_other_outcome_has_its_exit_code_and_prints_no_answer(wire, script, code, outcome, reason):
    wire.add(*script)
    plain = treadle("run", "-a", "agent.md", "--max-turns", 4, "go")
    assert (plain.exit_code, plain.stdout) == (code, "")
    assert outcome in plain.stderr
    wire.add(*script)
    result = treadle("run", "-a", "agent.md", "--max-turns", 4, "--json", "go")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["outcome"], report["reason"]) == (code, outcome, reason)
    assert report["output"] is None


def test_json_is_one_object_with_the_totals(wire):
    wire.add(say(HOSTILE, usage=(912, 80)))
    result = treadle("run", "-a", "agent.md", "--json", "-q", "go")
    report = json.loads(result.stdout)
    assert (report["agent"], report["output"], report["turns"], report["requests"]) == (
        "clerk",
        HOSTILE,
        1,
        [],
    )
    assert report["usage"].items() >= {"input_tokens": 912, "output_tokens": 80, "cost": None}.items()
    assert result.stdout.isascii()
    assert result.stderr == ""


def test_a_typed_answer_is_printed_as_json(wire):
    Path("typed.md").write_text("---\noutput: {type: object}\n---\n")
    wire.add('{"total": 55}')
    assert json.loads(treadle("run", "-a", "typed.md", "go").stdout) == {"total": 55}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dash_reads_the_prompt_from_standard_input(wire, encoding):
    wire.add("ok")
    assert treadle("run", "-", input="première\r\nligne".encode(encoding)).exit_code == 0
    assert wire.requests[0]["messages"][-1]["content"] == "première\nligne"


def test_files_are_attached(wire):
    Path("dot.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))
    Path("notes.txt").write_text("Buy milk.")
    wire.add("ok")
    assert treadle("run", "--attach", "dot.png", "--attach", "notes.txt", "Look").exit_code == 0
    sent = json.dumps(wire.requests[0]["messages"][-1])
    assert "data:image/png;base64," in sent
    assert "Buy milk." in sent


def test_an_attachment_that_is_not_utf8_is_read_and_the_guess_is_named(wire):
    Path("people.csv").write_bytes("name\r\nJosé Müller\r\n".encode("cp1252"))
    wire.add("ok")
    assert treadle("run", "--attach", "people.csv", "Look").exit_code == 0
    sent = json.dumps(wire.requests[0]["messages"][-1], ensure_ascii=False)
    assert "(a guess):\\nname\\nJosé Müller\\n" in sent


def test_options_override_the_agent_file(wire):
    wire.add(call("shell", command="echo hi"), "ok")
    options = ["--model", "anthropic:other", "--tools", "shell,tools.py", "--tools", "files"]
    assert treadle("run", "-a", "agent.md", *options, "--allow", "shell(echo *)", "go").exit_code == 0
    names = {tool["name"] for tool in wire.requests[0]["tools"]}
    assert wire.requests[0]["model"] == "other"
    assert names > {"shell", "add", "read_file"}
    assert "ask_human" not in names


def test_retries_warnings_and_sub_agents_are_shown(wire):
    Path("lead.md").write_text("---\nagents: [./agent.md]\n---\n")
    wire.add(error(503, "Busy", headers={"retry-after": "0"}))
    wire.add(calls(call("dispatch_agent", agent="clerk", task="Add")), call("add", a=1, b=2), "3", "It is 3.")
    shown = treadle("run", "-a", "lead.md", "go").stderr
    assert "Busy" in shown
    assert any("[clerk " in line and "add(a=1, b=2)" in line for line in shown.splitlines())
    Path("typo.md").write_text("---\ntools: [shell]\npermissions: {deny: [shel]}\n---\n")
    wire.add("ok")
    assert "warning: The rule 'shel'" in treadle("run", "-a", "typo.md", "-q", "go").stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "-a", "missing.md", "go"], "missing.md"),
        (["run", "--model", "antropic:x", "go"], "Did you mean 'anthropic'"),
        (["run", "--tools", "shel", "go"], "Did you mean 'shell'"),
        (["run", "--max-turns", "0", "go"], "--max-turns"),
        (["run", "--max-cost", "nan", "go"], "cost"),
        (["run", "--max-time", "soon", "go"], "not a duration"),
        (["run", "--attach", "missing.png", "go"], "Cannot attach"),
        (["run", "--store", "mysql://x", "go"], "A store cannot be"),
        (["run", " "], "The prompt is empty"),
        (["run", "caf\udce9"], "not UTF-8"),
        (["rnu", "go"], "Did you mean 'run'"),
    ],
)
def test_a_mistake_exits_2_with_a_message_and_starts_no_run(args, message):
    result = treadle(*args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert treadle("runs", "--json").stdout == "[]\n"


def test_a_store_that_cannot_be_used_exits_1(wire):
    Path("broken.db").write_text("This is not a database. " * 100)
    result = treadle("run", "--store", "broken.db", "go")
    assert (result.exit_code, wire.requests) == (1, [])
    assert "broken.db" in result.stderr


def test_a_key_is_never_shown(wire):
    wire.add(error(401, f"Bad key {KEY}"))
    result = treadle("run", "--json", "go")
    assert "Bad key" in result.stderr
    assert KEY not in result.output


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_a_store(command):
    assert "--store" in treadle(command, "--help").stdout


def test_what_tools_print_stays_off_standard_output(wire):
    with open("tools.py", "a") as file:
        file.write("print('on import')\nimport atexit\natexit.register(lambda: print('at exit'))\n")
    wire.add(call("noisy"), "ok")
    out, err = spawn("run", "-a", "agent.md", "go").communicate(timeout=PATIENCE)
    assert out == b"ok\n"
    for noise in (b"on import", b"from print", b"from the descriptor", b"from a child", b"at exit"):
        assert noise in err


@pytest.mark.parametrize(("closed", "code"), [("stdout", 141), ("stderr", 0)])
def test_a_closed_pipe_is_quiet_and_the_run_finishes(wire, closed, code):
    wire.add(call("add", a=1, b=2), "3")
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn("run", "-a", "agent.md", "go", **{closed: writer})
    os.close(writer)
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == code
    assert b"Error" not in (err or out)
    assert json.loads(treadle("runs", "--json").stdout)[0]["outcome"] == "done"


def test_a_piped_run_loads_nothing_that_draws(wire):
    wire.add("ok")
    command = [sys.executable, "-X", "importtime", "-m", "treadle", "run", "go"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "aiohttp" in loaded
    assert not loaded & {"rich", "prompt_toolkit", "mcp", "pydantic", "dbos", "markdown_it"}


def test_store_and_json_may_come_before_the_command(wire):
    wire.add("ok")
    run = json.loads(treadle("--store", "other.db", "--json", "run", "go").stdout)["run"]
    assert [each["run"] for each in json.loads(treadle("--store=other.db", "runs", "--json").stdout)] == [run]
    assert treadle("runs", "--json").stdout == "[]\n"


def test_an_empty_list_of_tools_takes_the_files_away(wire):
    wire.add("ok")
    assert treadle("run", "-a", "agent.md", "--tools", "", "go").exit_code == 0
    assert not wire.requests[0].get("tools")


def test_a_prompt_that_is_only_an_agents_file_gets_a_warning(wire):
    wire.add("ok", "ok")
    assert "put -a before it" in treadle("run", "agent.md").stderr
    assert "warning" not in treadle("run", "-a", "agent.md", "agent.md").stderr


@pytest.mark.parametrize(
    ("words", "hint"),
    [(["-5 + 3?"], "after --"), (["what", "now"], "Put quotes"), (["agent.md", "go"], "Put -a before")],
)
def test_a_prompt_that_is_taken_for_something_else_gets_a_hint(wire, words, hint):
    result = treadle("run", *words)
    assert (result.exit_code, hint in result.stderr) == (2, True)
    wire.add("ok")
    assert treadle("run", "--", " ".join(words)).exit_code == 0
    assert wire.requests[0]["messages"][-1]["content"] == " ".join(words)


def test_the_summary_at_a_limit_is_not_shown_as_a_turn(wire):
    wire.add(call("add", a=1, b=1), "So far: 2.")
    shown = treadle("run", "-a", "agent.md", "--max-turns", 1, "go").stderr
    assert "summary\n  │ So far: 2." in shown
    assert "turn 2" not in shown


@pytest.mark.parametrize(("count", "code", "results"), [(1000, 0, 1000), (1001, 1, 0)])
def test_one_reply_may_make_a_thousand_calls_and_no_more(wire, count, code, results):
    wire.add(calls(*(call("add", a=each, b=1) for each in range(count))), "ok")
    result = treadle("run", "-a", "agent.md", "go")
    assert (result.exit_code, result.stderr.count("← add")) == (code, results)
    assert ("the limit is 1,000" in result.stderr) == bool(code)


def test_a_pipelines_results_go_by_the_names_of_its_stages(wire):
    Path("polish.md").write_text("Polish it.")
    Path("line.md").write_text("---\npipeline: [./agent.md, ./polish.md]\n---\n")
    wire.add("Draft.", "Final.")
    run = json.loads(treadle("run", "-a", "line.md", "--json", "go").stdout)["run"]
    shown = treadle("show", run).stdout
    assert all(line in shown for line in ("← clerk: Draft.", "← polish: Final."))
