"""Seeded junk for what the command line parses: it is read rightly or refused, and never a traceback."""

import csv
import io
import json
import random
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.command import treadle
from support.junk import JUNK, junk
from support.wire import Wire

from treadle import ConfigError
from treadle.cli import options, rows

ROUNDS = 60


@pytest.fixture(autouse=True)
def wire(use_wire):
    return use_wire(Wire(lambda seen: "Fine."))


def prompts(data, template):
    return [row.prompt for row in rows.read(io.BytesIO(data), "rows", rows.Template(template), str)]


def table(chance):
    """The bytes of a file of rows, and the values in it."""
    pieces = ["a", "Bö", " ", ",", ";", "\t", "|", '"', "\n", "{x}", "1.50", "'", "\\", "日本"]
    cell = lambda: f"v{''.join(chance.choices(pieces, k=chance.randrange(4)))}".strip()  # noqa: E731
    values = [(cell(), cell()) for _ in range(chance.randint(1, 5))]
    file, end = io.StringIO(), chance.choice(["\n", "\r\n"])
    if chance.random() < 0.3:
        file.writelines(json.dumps({"x": x, "y": y}, ensure_ascii=False) + end for x, y in values)
    else:
        csv.writer(file, delimiter=chance.choice(",;\t|"), lineterminator=end).writerows(
            [("x", "y"), *values]
        )
    return file.getvalue().encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])), values


def test_every_value_of_a_well_formed_file_reaches_its_prompt():
    for seed in range(ROUNDS * 3):
        data, values = table(random.Random(seed))
        assert prompts(data, "{x}<{y}") == [f"{x}<{y}" for x, y in values], data


def test_a_damaged_file_or_template_is_read_or_refused():
    for seed in range(ROUNDS * 3):
        data = bytearray(table(chance := random.Random(seed))[0])
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data) + 1)
            data[at : at + chance.randrange(3)] = junk(chance).encode(errors="replace")
        template = "".join(chance.choices(["{x}", "{Y}", "{", "}", "{{", "}}", " ", '"', "x", "\n"], k=4))
        with suppress(ConfigError):
            assert all(prompt.strip() for prompt in prompts(bytes(data), template))


def test_a_long_unclosed_brace_is_text():
    text = "{x} {" + "a" * 500_000
    assert rows.Template(text).filled({"x": "1"}) == "1" + text[3:]


def test_a_junk_option_is_taken_or_refused():
    run = json.loads(treadle("run", "Hi", "--json").stdout)["run"]
    commands = [
        *(("runs", name) for name in ("--since", "--until", "--label", "--limit", "--offset", "--search")),
        *(("run", "Hi", name) for name in ("--label", "--max-time", "--max-cost", "--max-turns")),
        ("prune", "--dry-run", "--older-than"),
        ("resume", "--failed", "--since"),
        ("delete", "--label"),
        ("show", run, "--turn"),
        ("approve", "none", "--set"),
    ]
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        value = chance.choice(["", "a="]) + junk(chance).replace("\0", "")  # no argument can hold a NUL
        assert treadle(*chance.choice(commands), value).exit_code in (0, 2, 5), (seed, value)


def test_a_limit_that_no_float_holds_is_refused():
    assert "must be below" in treadle("run", "Hi", "--max-turns", "9" * 400).stderr


def test_a_time_is_never_taken_for_a_number_of_seconds():
    assert options.when("1767000000.5") == 1767000000.5
    assert options.when("90") == pytest.approx(time.time() - 90, abs=60)
    assert "is not a time" in treadle("runs", "--since", "2026").stderr


def test_a_junk_command_in_a_chat_is_done_or_refused():
    Path("a b.txt").write_text("Hello.")
    names = ["/attach", "/cost", "/show", "/new", "/help", "/exit", "/x", "/", "//", "/a__b", "/Cost"]
    for seed in range(ROUNDS // 2):
        chance = random.Random(seed)
        argument = chance.choice(["", "a b.txt", chance.choice(JUNK).replace("/", "")])
        line = chance.choice(names) + chance.choice(["", " ", "\t"]) + argument
        assert treadle("chat", input=line.encode(errors="replace")).exit_code in (0, 2), (seed, line)


@pytest.mark.parametrize("line", ["/show me the files", "/exit now", "/NEW\tplan"])
def test_words_after_a_command_that_takes_none_are_not_dropped(wire, line):
    result = treadle("chat", input=line)
    assert (result.exit_code, "takes nothing after it" in result.stderr, wire.seen) == (2, True, [])
