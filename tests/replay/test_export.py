import json
import os
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import Agent, ConfigError, Runs, export
from treadle import events as e
from treadle.core.messages import Opaque, Reply, Text
from treadle.replay import export as files
from treadle.runtime.blocking import block_on
from treadle.stores import codec
from treadle.testing import ScriptedModel, call, replay


async def test_a_file_holds_the_whole_tree_with_an_event_to_a_line(record, folder):
    helper = Agent(name="helper")
    _, file = await record(
        call("dispatch_agent", agent="helper", task="Help\u2028me"), "Helped.", "Done.", agents=[helper]
    )
    journals, stored = files.read(file), await Runs().store.journals(file.stem)
    assert [events[1:] for events in journals.values()] == [events[1:] for events in stored.values()]
    header, *lines = map(json.loads, file.read_bytes().splitlines())
    assert (header["format"], len(journals), len(lines)) == (e.FORMAT, 2, sum(map(len, stored.values())))
    assert str(folder) not in file.read_text()
    await export(list(journals)[1], "again.jsonl")
    assert (folder / "again.jsonl").read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.strip().encode(),
    ],
)
async def test_a_file_reads_alike_however_it_was_saved(record, saved):
    _, file = await record("Grüße.")
    clean = files.read(file)
    file.write_bytes(saved(file.read_text("utf-8")))
    assert files.read(file) == clean


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [], ":1: this is not an exported run"),
        (lambda lines: lines[1:], ":1: this is not an exported run"),
        (lambda lines: ["name,age", "a,1"], ":1: this is not an exported run"),
        (lambda lines: ['{"treadle": "export", "format": 99}'], ":1: this file has a newer format"),
        (lambda lines: lines[:1], ":1: the file is cut short"),
        (lambda lines: lines[:-2], ":9: the file is cut short"),
        (lambda lines: [*lines[:-1], lines[-1][:30]], ":11: the file is cut short"),
        (lambda lines: [*lines[:3], "<<<<<<< HEAD", *lines[3:]], ":4: this line is damaged"),
        (lambda lines: [*lines[:3], '{"type": "exec"}', *lines[3:]], ":4: this line is damaged"),
        (lambda lines: [*lines[:3], '{"type":"checked","output":' + "[" * 10**5], ":4: this line is damaged"),
        (lambda lines: [line for line in lines if '"gated"' not in line], ":6: .*has not been gated"),
        (lambda lines: lines + lines[1:], ":12: .*starts twice"),
    ],
)
async def test_a_bad_file_is_refused_with_its_line(record, pay, damage, message):
    _, file = await record(call("pay", to="Ann"), "Paid.", tools=[pay])
    file.write_text("\n".join(damage(file.read_text().splitlines())))
    with pytest.raises(ConfigError, match=message):
        files.read(file)


def test_a_huge_or_endless_file_is_refused_unread(folder):
    with open("huge.jsonl", "wb") as file:
        file.truncate(files.LARGEST + 1)
    with pytest.raises(ConfigError, match="larger than an export may be"):
        files.read("huge.jsonl")
    with pytest.raises(ConfigError, match="not an exported run"):
        files.read("/dev/zero")


async def test_an_older_format_is_upgraded_as_in_a_store(record, monkeypatch):
    _, file = await record("Hello.")
    clean = files.read(file)
    file.write_text(file.read_text().replace('"type": "said"', '"type": "spoke"'))
    for module in (e, codec):
        monkeypatch.setattr(module, "FORMAT", module.FORMAT + 1)
    renamed = {codec.FORMAT - 1: lambda event: event | {"type": event["type"].replace("spoke", "said")}}
    monkeypatch.setattr(codec, "UPGRADES", renamed)
    assert files.read(file) == clean


async def test_a_failed_export_leaves_the_old_file_and_the_store(record, monkeypatch):
    _, file = await record("Hello.")
    before = file.read_bytes()
    with pytest.raises(ConfigError, match="belongs to the store"):
        await export(file.stem, os.environ["TREADLE_STORE"])
    with pytest.raises(ConfigError, match="not a regular expression"):
        await export(file.stem, file, redact="(")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConfigError, match="No space left"):
        await export(file.stem, file, redact="Hello")
    assert (file.read_bytes(), list(file.parent.glob(".*"))) == (before, [])


async def test_a_secret_that_is_known_only_today_is_taken_out_too(record, monkeypatch):
    signed = Reply((Opaque("x", "thinks of tok-12345678"), Text("It is tok-12345678.")), "end")
    agent, file = await record(signed)
    monkeypatch.setenv("SERVICE_TOKEN", "tok-12345678")
    await export(file, file)
    assert "tok-12345678" not in file.read_text()
    assert (await replay(file, agent)).matches


async def test_a_redacted_run_replays_with_the_same_patterns(record, pay):
    patterns = [r"[\wë]+@corp\.example", r"\d{6}"]
    agent, file = await record(
        call("pay", to="zoë@corp.example", amount=123456),
        call("pay", to="bob@corp.example"),
        '{"paid": 123456}',
        tools=[pay],
        instructions="Report to boss@corp.example.",
        permissions={"deny": ["pay(bob@*)"]},
        output={"type": "object", "properties": {"paid": {"type": "integer"}}},
        redact=patterns,
    )
    assert "corp.example" not in file.read_text()
    assert ": 123456" not in file.read_text()
    assert (await replay(file, agent, redact=patterns)).matches
    forgot = await replay(file, agent)
    assert (forgot.difference.kind, "--redact" in str(forgot)) == ("instructions", True)
    without_the_rule = await replay(file, replace(agent, permissions={}), redact=patterns)
    assert without_the_rule.difference.kind == "gate decision"


async def test_a_redacted_run_makes_room_where_it_did(record):
    def page(n: int) -> str:
        return f"{n} <private>{'x' * 900}</private>"

    script = [*(call("page", n=n) for n in range(12)), "Read."]
    agent, file = await record(*script, tools=[page], context_window=2000, redact="<private>.*</private>")
    assert '"cleared"' in file.read_text()
    assert "xxx" not in file.read_text()
    assert (await replay(file, agent, redact="<private>.*</private>")).difference is None


@settings(max_examples=40)
@given(st.text(), st.sampled_from([r"\d+", r"[a-z]{5,}", "e", r"\s*", '"']))
def test_any_text_survives_an_export_and_no_match_does(text, pattern):
    def echo(text: str) -> str:
        return text

    agent = Agent(ScriptedModel(call("echo", text=text), f"It said {text}"), tools=[echo])
    outcome = agent.run_sync("Go.", store=":memory:")
    journals = block_on(files.load(outcome.run, ":memory:"))
    assert files.loads(files.dumps(journals), "file")[outcome.run][1:] == journals[outcome.run][1:]
    redacted = files.loads(files.dumps(journals, pattern), "file")
    left = redacted[outcome.run][-1].outcome.output
    assert not any(any(re.findall(pattern, piece)) for piece in left.split("[redacted]"))
