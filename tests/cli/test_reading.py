import json
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command import treadle
from support.wire import MODELS, call, error, say

from treadle.cli.terminal.styled import block, dim, folded, render
from treadle.util.words import safe


def run(*args):
    return json.loads(treadle("run", "--json", *args).stdout)["run"]


def listed(*args):
    return [each["run"] for each in json.loads(treadle("runs", "--json", *args).stdout)]


def test_runs_are_searched_and_filtered(wire):
    wire.add(call("echo", text="a rare walrus"), "ok", error(401))
    done, failed = run("-a", "agent.md", "first"), run("second \x1b[2J")
    assert listed() == listed("--since", "1h") == [failed, done]
    assert listed("--search", "walrus") == listed("--agent", "clerk") == listed("--offset", 1) == [done]
    assert listed("--outcome", "failed") == listed("--limit", 1) == [failed]
    assert listed("--until", "2020-01-01") == []
    assert "--offset 1" in treadle("runs", "-n", 1).stderr
    assert treadle("runs", "--since", "lately").exit_code == 2
    _, newest, _ = treadle("runs").stdout.splitlines()
    assert all(part in newest for part in (failed, "failed: auth", "second \\x1b[2J"))


def test_a_transcript_tells_the_run_in_order(wire):
    wire.add(call("echo", text="x" * 3000 + "END").but(text="Looking.", thought="Hmm."), "All \x1b[2Jdone.")
    id = run("-a", "agent.md", "Look at it")
    shown = treadle("show", id[:5]).stdout
    parts = (
        "> Look at it",
        "turn 1",
        "Hmm.",
        "Looking.",
        "→ echo",
        "← echo",
        "1,003 more",
        "\\x1b[2Jdone",
        "done ·",
    )
    assert [shown.index(part) for part in parts] == sorted(shown.index(part) for part in parts)
    assert treadle("show", id, "--full").stdout.count("END") == 2
    assert "Looking." not in treadle("show", id, "--turn", 2).stdout
    events = [json.loads(line) for line in treadle("show", id, "--events").stdout.splitlines()]
    assert (events[0]["type"], events[-1]["type"]) == ("started", "stopped")


@pytest.mark.parametrize("model", MODELS.values())
def test_a_turns_raw_request_is_the_bytes_that_were_sent(wire, model):
    wire.add(call("add", a=1, b=2).but(thought="Hmm."), call("echo", text="é"), error(400))
    id = run("-a", "agent.md", "--model", model, "go")
    shown = [treadle("show", id, "--turn", turn, "--raw") for turn in (1, 2, 3, 4)]
    assert [each.stdout_bytes for each in shown[:3]] == [seen.raw for seen in wire.seen]
    assert shown[3].exit_code == 2


def test_show_draws_the_tree_of_sub_agents_from_a_store_or_an_export(wire):
    Path("lead.md").write_text("---\nagents: [./agent.md]\n---\n")
    wire.add(
        call("dispatch_agent", agent="clerk", task="Do"), say("No.", stop="refused", usage=(70, 7)), "ok"
    )
    id = run("-a", "lead.md", "go")
    shown = treadle("show", id).stdout
    [child] = json.loads(treadle("show", id, "--json").stdout)["descendants"]
    [row] = [line.split() for line in shown.splitlines() if line.startswith("└─")]
    assert row[1:7] == ["clerk", child["run"], "refused:", "model", "1", "77"]
    assert treadle("export", id, "-o", "run.jsonl").exit_code == 0
    assert treadle("show", "run.jsonl", "--store", "empty.db").stdout == shown


def test_show_says_where_the_context_went(wire):
    Path("big.txt").write_text("word " * 1600)
    wire.add(call("read_file", path="big.txt").but(usage=(700, 9)), say("ok", usage=(2900, 2, 600)))
    id = run("--tools", "files", "go")
    first, second = json.loads(treadle("show", id, "--context", "--json").stdout)
    assert (first["total"], first["results"], second["total"]) == (700, 0, 2900)
    assert second["results"] > second["tools"] > second["instructions"] > 0
    assert treadle("show", id, "--context").stdout.splitlines()[2].split()[6:8] == ["2,900", "600"]


def test_the_context_shrinks_where_it_was_compacted(wire):
    wire.add(*[call("echo", text=f"{n} " * 250) for n in range(12)])
    wire.add(*["ok"] * 5)
    id = run("--tools", "tools.py", "--context-window", 3000, "go")
    turns = json.loads(treadle("show", id, "--context", "--json").stdout)
    at = next(position for position, turn in enumerate(turns) if turn["compacted"])
    assert turns[at]["results"] < turns[at - 1]["results"]


def test_prune_deletes_only_old_runs_that_have_ended(wire):
    wire.add("ok", call("mail", to="ann"))
    done, waiting = run("go"), run("-a", "agent.md", "go")
    assert json.loads(treadle("prune", "--json").stdout)["pruned"] == []
    assert treadle("prune", "--older-than", "0s", "--dry-run").stdout == f"{done}\n"
    assert listed() == [waiting, done]
    assert "Deleted 1 run." in treadle("prune", "--older-than", "0s").stderr
    assert listed() == [waiting]


def test_a_copied_store_goes_on_with_its_runs(wire):
    wire.add(call("mail", to="ann"), "Sent.")
    run("-a", "agent.md", "go")
    assert json.loads(treadle("copy", "other.db", "--json").stdout) == {"copied": 1}
    [request] = json.loads(treadle("inbox", "--json", "--store", "other.db").stdout)
    assert treadle("approve", request["id"], "--store", "other.db").stdout == "Sent.\n"


@given(st.text(st.characters(), max_size=200), st.integers(10, 60))
def test_no_text_can_steer_a_terminal_and_folding_loses_none(text, columns):
    drawn = [render(line, False) for line in folded([[dim("│ "), text]], columns)]
    assert "".join(line.removeprefix("│ ") for line in drawn) == safe(text)
    for character in "".join(render(line, False) for line in block(text)).replace("\t", ""):
        assert unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp")
        assert unicodedata.bidirectional(character) not in ("LRO", "RLO", "LRE", "RLE", "LRI", "RLI", "FSI")
