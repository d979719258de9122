"""`treadle run --each`."""

import json
import signal
from pathlib import Path

import pytest
from support.command import PATIENCE, Terminal, spawn, treadle, until
from support.wire import Wire, call, error

GREET = "Greet {name} in {home town}."


@pytest.fixture(autouse=True)
def wire(use_wire):
    def script(seen):
        tool, _, to = (prompt := seen.prompt.splitlines()[0]).partition(" ")
        if tool in ("mail", "hold") and not seen.results:
            return call(tool, **{"to": to} if to else {})
        return error(400) if tool == "fail" else prompt

    return use_wire(Wire(script))


def each(data, prompt, *options):
    Path("rows").write_bytes(data if isinstance(data, bytes) else data.encode())
    return treadle("run", "-a", "agent.md", "--each", "rows", prompt, *options)


def column(result, name):
    return [json.loads(line)[name] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    "data",
    [
        'name,home town\n"Lee, {name}",Malmö\nBo,007\n',
        '\ufeffName ; Home_Town;\r\n"Lee, {name}"; Malmö;\r\n;;\r\n\r\nBo;007;\r\n',
        "name\thome town\rLee, {name}\tMalmö\rname\thome town\rBo\t007".encode("utf-16"),
        "sep=|\nCustomers, March\n\nhome town|name\nMalmö|Lee, {name}\n007|Bo\n",
        '\n{"name": "Lee, {name}", "home town": "Malm\\u00f6"}\r\n{"Home Town": "007", "name": "Bo"}',
    ],
)
def test_rows_are_read_as_people_save_them(data):
    result = each(data, GREET)
    assert column(result, "output") == ["Greet Lee, {name} in Malmö.", "Greet Bo in 007."]
    assert (result.exit_code, column(result, "row"), "2 of 2 rows done" in result.stderr) == (0, [1, 2], True)


def test_json_values_and_braces_in_the_prompt_stay_as_written():
    prompt = '{a} [{b}] {c} {{a}} {"x": {"y": 1}} {}'
    result = treadle("run", "--each", "-", prompt, input='{"a": 1.50, "b": null, "c": [true]}')
    assert column(result, "output") == ['1.50 [] [true] {a} {"x": {"y": 1}} {}']
    assert "line 1 has nothing for 'b'" in result.stderr


@pytest.mark.parametrize(
    ("data", "prompt", "why"),
    [
        (
            "name;town\nAnn;Leeds",
            "Hi {nmae}",
            "line 1: There is no column 'nmae', only 'name', 'town'. Did you",
        ),
        ("name\nAnn\nBo", "Hi {Ann}", "no column 'Ann'"),
        ("name\nAnn", "Hi", "needs a column in braces"),
        ("name,name\nAnn,Bo", "Hi {name}", "2 columns are called 'name'"),
        ("name,home town\nAnn,Leeds\nLee, Bo,York", GREET, "line 3: It has 3 values"),
        ("name,home town\nAnn,Leeds\nTotal: 1", GREET, "line 3: It ends before the column 'home town'"),
        ('name,home town\nAnn,Leeds\n"Bo,York\nCy,Hull', GREET, "line 3: Its quotes do not match"),
        ("name,sum\nAnn,2\nTotal,2\n", "{name}", "line 3: The last row looks like a total"),
        ('// today\n{"a": 1}', "{a}", "line 1: It is not one whole JSON object"),
        ("```csv\nname\nAnn\n```", "{name}", "line 1: It begins a Markdown fence"),
        ("a,b\n1,2\n,3", "{a}", "line 3: Its prompt is empty"),
        ('{"a": 1}\n{"b": 1}', "{a}", "line 2: There is no column 'a'"),
        ('{"a": 1}\n{"a": ', "{a}", "line 2: It is not one whole JSON object"),
        ('[{"a": 1}]', "{a}", "is a JSON array"),
        ("name\n", "{name}", "has no rows"),
        ("", "{name}", "has no rows"),
        (b"PK\x03\x04" + bytes(range(256)), "{name}", "is not text"),
    ],
)
def test_a_bad_file_is_an_error_before_any_run_starts(wire, data, prompt, why):
    result = each(data, prompt)
    assert (result.exit_code, result.stdout, wire.seen) == (2, "", [])
    assert why in result.stderr


def test_a_partial_batch_is_never_a_success_and_goes_on_without_repeating():
    result = each("job\nmail ann\nfail\nhello", "{job}", "--concurrency", 1, "-q")
    assert (result.exit_code, column(result, "outcome")) == (1, ["waiting", "failed", "done"])
    assert "1 of 3 rows done, 1 waiting, 1 failed" in result.stderr
    corrected = "job\nmail ann\nhi\nhello", "{job}", "--batch", column(result, "labels")[0]["batch"]
    assert each(*corrected).exit_code == 3
    treadle("approve", column(result, "requests")[0][0]["id"])
    again = each(*corrected)
    assert (again.exit_code, "3 rows had ended before" in again.stderr) == (0, True)
    assert Path("sent.txt").read_text() == "ann\n"


@pytest.mark.parametrize("last", ["fail", "hello"])
def test_changed_rows_do_not_repeat_an_effect_unless_a_new_name_says_so(last):
    Path("agent.md").write_text("---\ntools: [./tools.py]\n---\n")
    name = column(each(f"job\nhi\nmail ann\n{last}", "{job}"), "labels")[0]["batch"]
    changed = "job\nhi\nmail ann\nmail bo", "{job}"
    refused = each(*changed)
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert "row 2 has already run" in refused.stderr
    assert f"--batch {name}." in refused.stderr
    assert (each(*changed, "--batch", name).exit_code, Path("sent.txt").read_text()) == (0, "ann\nbo\n")
    assert each(*changed, "--batch", "again").exit_code == 0
    assert sorted(Path("sent.txt").read_text().split()) == ["ann", "ann", "bo", "bo"]


def test_an_edited_prompt_repeats_no_effect_unless_a_new_name_says_so():
    Path("agent.md").write_text("---\ntools: [./tools.py]\n---\n")
    rows, edited = "job,tone\nhi,kind\nmail ann,kind\nmail ann,kind\n", "{job}\nBe {tone}."
    first = each(rows, "{job}")
    refused = each(rows, edited)
    assert (refused.exit_code, "row 2 has already run" in refused.stderr) == (2, True)
    same = each(rows + "mail bo,curt", edited, "--batch", column(first, "labels")[0]["batch"])
    assert [run in column(first, "run") for run in column(same, "run")] == [False, True, True, False]
    assert "not used for 2 rows" in same.stderr
    assert Path("sent.txt").read_text().split() == ["ann", "ann", "bo"]
    assert each(rows, edited, "--batch", "again").exit_code == 0
    assert Path("sent.txt").read_text().count("ann") == 4


def test_an_edited_prompt_does_not_ask_again_for_a_row_that_waits():
    asked = [each("to\nann", prompt, "--batch", "b") for prompt in ("mail {to}", "mail {to}\nPlease.")]
    assert column(asked[0], "requests") == column(asked[1], "requests") != [[]]


def test_a_corrected_row_whose_old_run_still_waits_is_pointed_out():
    assert "still waits" not in each("job\nmail anm", "{job}", "--batch", "b").stderr
    assert "still waits" in each("job\nmail ann", "{job}", "--batch", "b").stderr


def test_the_limits_hold_for_all_rows_together(wire):
    rows = "n\n" + "\n".join(map(str, range(30)))
    result = each(rows, "Row {n}", "--max-tokens", 3000)
    assert (result.exit_code, column(result, "run")[-1], "not started" in result.stderr) == (5, None, True)
    assert (each(rows, "Row {n}").exit_code, len(wire.seen)) == (0, 30)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_batch_goes_on_where_it_stopped(number):
    Path("agent.md").write_text("---\ntools: [./tools.py]\n---\n")
    Path("rows").write_text("job\nmail a\nmail b\nhold\nmail c")
    command = "run", "-a", "agent.md", "--each", "rows", "{job}", "--concurrency", 1
    with spawn(*command) as process:
        until(Path("held").exists)
        process.send_signal(number)
        out, err = process.communicate(timeout=PATIENCE)
    assert len(out.splitlines()) == 2
    if number == signal.SIGINT:
        assert (process.returncode, b"2 of 4 rows done, 2 interrupted" in err) == (130, True)
    assert column(treadle(*command), "outcome") == ["done", "done", "waiting", "done"]
    assert Path("sent.txt").read_text() == "a\nb\nc\n"


def test_a_terminal_shows_a_bar():
    Path("rows").write_text("job\nhello\nhold")
    with Terminal("run", "-a", "agent.md", "--each", "rows", "{job}") as terminal:
        terminal.expect("1/2")
        Path("go").touch()
        terminal.expect("2 of 2 rows done")
        assert terminal.exit_code() == 0


@pytest.mark.parametrize(
    ("prompt", "trusted", "outcome"),
    [
        ("mail {to}", "", "waiting"),
        ("mail {to}", "rows", "done"),
        ("mail ann@corp.example\n{to}", "", "done"),
    ],
)
def test_under_a_guard_the_prompt_vouches_and_the_rows_do_not(prompt, trusted, outcome):
    guard = f"guard: {{destinations: {{mail: to}}, trusted: [{trusted}]}}"
    Path("agent.md").write_text(f"---\ntools: [./tools.py]\n{guard}\n---\n")
    assert column(each("to\neve@evil.example\n", prompt), "outcome") == [outcome]
