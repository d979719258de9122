import json
import os
import stat
from pathlib import Path

import pytest
from support.command import Terminal, treadle, until
from support.wire import KEY, call, say

from treadle.cli.terminal.asking import decision_in
from treadle.places import data_dir

CTRL_C, CTRL_D = "\x03", "\x04"


def test_requests_are_settled_in_place(wire):
    Path("agent.md").write_text(Path("agent.md").read_text().replace("name:", "review: always\nname:"))
    wire.add(call("mail", to="eve\x1b]0;owned\x07\u202e"), call("ask_human", question="Who, then?"))
    wire.add(call("mail", to="ann"), call("mail", to="bob"), "Sent \x1b[5m[bold]twice.")
    with Terminal("run", "-a", "agent.md", "go") as terminal:
        for shown, prompt, keys in [
            ("to: eve\\x1b]0;owned\\x07\\u202e", "Decision:", "n Not Eve\r"),
            ("Who, then?", "Answer:", "Ann and Bob\r"),
            ("to: ann", "Decision:", "a\r"),
            ("Review needed", "Decision:", "y\r"),
        ]:
            terminal.expect(shown)
            terminal.expect(prompt)
            terminal.type(keys)
        terminal.expect("Sent \\x1b[5m[bold]twice.")
        assert terminal.exit_code() == 0
        assert terminal.echoes
    assert not any(hostile in terminal.raw for hostile in ("\x1b]0;", "\u202e", "\x1b[5m"))
    assert Path("sent.txt").read_text() == "ann\nbob\n"
    assert "Not Eve" in json.dumps(wire.requests[1])
    assert "Ann and Bob" in json.dumps(wire.requests[2])


@pytest.mark.parametrize(("key", "code", "outcome"), [(CTRL_C, 130, "cancelled"), (CTRL_D, 3, "waiting")])
def test_keys_typed_ahead_approve_nothing_and_a_prompt_can_be_left(wire, key, code, outcome):
    wire.add(call("hold"), call("mail", to="ann"))
    with Terminal("run", "-a", "agent.md", "go") as terminal:
        terminal.expect("… hold")
        terminal.type("y\r")
        Path("go").touch()
        terminal.expect("Decision:")
        terminal.type(key)
        assert terminal.exit_code() == code
    assert json.loads(treadle("runs", "--json").stdout)[0]["outcome"] == outcome
    assert not Path("sent.txt").exists()


def test_a_decision_from_elsewhere_ends_the_prompt(wire):
    wire.add(call("mail", to="ann"), "Sent.")
    with Terminal("run", "-a", "agent.md", "go") as terminal:
        terminal.expect("Decision:")
        result = treadle("approve", json.loads(treadle("inbox", "--json").stdout)[0]["id"])
        assert (result.exit_code, terminal.exit_code()) == (0, 0)
    assert Path("sent.txt").read_text() == "ann\n"


@pytest.mark.parametrize("typed", ["", "yes, but only the first", "a bit later", "maybe", "retry"])
@pytest.mark.parametrize("kind", ["approval", "uncertain", "review"])
def test_an_unclear_reply_decides_nothing(typed, kind):
    assert decision_in(typed, kind) is None


def test_a_chat_takes_a_paste_draws_markdown_and_survives_ctrl_c(wire):
    wire.add("Use **bold** List<T>&#x202e;\n\n- one\n- two", say("Slow start").but(cut="hang"), "Still here.")
    with Terminal("chat", "-a", "agent.md") as terminal:
        terminal.expect(">")
        terminal.type(f"\x1b[200~line one\r{KEY}\x1b[201~\r")
        terminal.expect("Use bold List<T>\\u202e")
        terminal.expect("• two")
        terminal.expect(">")
        terminal.type("second\r")
        terminal.expect("Slow")
        terminal.type(CTRL_C)
        terminal.expect("Stopped.")
        terminal.expect(">")
        terminal.type("third\r")
        terminal.expect("Still here.")
        until(lambda: json.loads(treadle("runs", "--json").stdout)[0]["outcome"] == "done")
        terminal.type("/exit\r")
        terminal.expect("treadle chat ")
        assert terminal.exit_code() == 0
    assert wire.requests[0]["messages"][-1]["content"].startswith("line one\n")
    history = data_dir() / "chat-history"
    assert stat.S_IMODE(os.stat(history).st_mode) == 0o600
    assert "second" in history.read_text()
    assert KEY not in history.read_text()


def test_a_reopened_chat_shows_where_it_was_and_asks_what_was_open(wire):
    wire.add(call("mail", to="ann"), "Sent.")
    treadle("run", "-a", "agent.md", "Write to Ann")
    with Terminal("chat", "--continue") as terminal:
        terminal.expect("Write to Ann")
        terminal.expect("Decision:")
        terminal.type("y\r")
        terminal.expect("Sent.")
        terminal.expect(">")
        terminal.process.terminate()
        assert terminal.exit_code() == 130
        assert terminal.echoes
    assert Path("sent.txt").read_text() == "ann\n"
