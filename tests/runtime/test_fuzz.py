"""Seeded mutations of what users and models write. Each is taken, or refused with an error of our own.

FUZZ=200 makes that many times as many inputs.
"""

import copy
import json
import os
import random
import unicodedata
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import pytest

from treadle import Agent, ConfigError, Decision, Mask, RunContext, Runs, TreadleError
from treadle import events as e
from treadle.core import guard, literals, origins, rules, vouching
from treadle.core.apply import fold
from treadle.core.decide import decide
from treadle.core.messages import Assistant, Call, Marks, Results, ToolSpec
from treadle.core.ports.tool import Tool
from treadle.core.state import summarise
from treadle.core.view import view
from treadle.middleware.chain import Chain
from treadle.runtime import history
from treadle.stores import codec
from treadle.testing import ScriptedModel, call

SCALE = int(os.environ.get("FUZZ", "1"))
PIECES = [
    *"*?[](){}<>|,;:=@./\\'\"`^$-+#%& \n\t\0",
    *("\ufeff", "\u200b", "\u00a0", "\u201c", "\u3002", "\u3042", "\ud800", "İ", "é", "²", "٣"),
    *(
        "to=",
        "to",
        "git ",
        "a",
        "1,000",
        "1e999",
        "https://",
        "ann@corp.example",
        "..",
        "%40",
        "&#64;",
        "\\u0040",
    ),
    *("[secret]", "```", "[a-", "[z-a]", "{a,b}", ".*", "@AGENTS.md", "@docs/a.md", "@../x.md"),
]
ODD = [None, True, 0, -1, 1.5, 10**30, "", [], {}, [[]], {"": None}, "user", "tool", "x"]
SCHEMA = {"properties": {"to": {}, "body": {}, "message": {"properties": {"cc": {}}}}}


def text(chance, most=8):
    return "".join(chance.choices(PIECES, k=chance.randint(0, most)))


def value(chance):
    return copy.deepcopy(chance.choice(ODD)) if chance.random() < 0.6 else text(chance)


def mutated(chance, data):
    """With one or two values replaced, dropped, repeated or taken from elsewhere in it."""

    def places(each):
        for key in each if isinstance(each, dict) else range(len(each)) if isinstance(each, list) else ():
            yield each, key
            yield from places(each[key])

    data = json.loads(json.dumps(data))
    for _ in range(chance.randint(1, 2)):
        if not (every := list(places(data))):
            break
        (holder, key), (other, other_key), how = chance.choice(every), chance.choice(every), chance.random()
        if how < 0.3:
            del holder[key]
        elif how < 0.45 and isinstance(holder, list):
            holder.insert(chance.randrange(len(holder)), copy.deepcopy(holder[key]))
        else:
            holder[key] = value(chance) if how < 0.85 else copy.deepcopy(other[other_key])
    return data


def chances(count):
    return (random.Random(seed) for seed in range(count * SCALE))


async def test_an_imported_history_is_refused_or_can_be_stored_and_sent():
    png = {"type": "base64", "data": "iVBORw0KGgoAAAANSUhEUg=="}
    given = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image", "source": png}]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "One."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"n": "1"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Two."}]},
        {"role": "user", "content": [{"image_url": {"url": "data:text/plain;base64,SGk="}}]},
        {"role": "assistant", "content": "Hello"},
    ]
    chain = Chain([], RunContext("run", "agent"))
    for chance in chances(300):
        try:
            messages = await history.read(mutated(chance, given), chain)
        except ConfigError as error:
            assert str(error).startswith("history[")
            continue
        codec.decode(codec.encode([e.Imported(messages)]), list[e.Event])
        for message, after in zip(messages, (*messages[1:], None), strict=False):
            parts = message.parts if isinstance(message, Assistant) else ()
            answered = [each.call for each in after.results] if isinstance(after, Results) else []
            assert [part for part in parts if isinstance(part, Call)] == answered


def test_a_rule_is_refused_or_denies_all_that_it_would_allow():
    spec = ToolSpec("send", "", SCHEMA)
    for chance in chances(300):
        pattern = text(chance, 5)
        rule = chance.choice([f"send({pattern})", f"send(to={pattern})", pattern])
        with suppress(ConfigError):
            allow, deny = rules.Permissions(allow=[rule]), rules.Permissions(deny=[rule])
            for given in (pattern.replace("*", "a"), value(chance)):
                arguments = json.loads(codec.encode({"to": given}))  # as they come from a model
                is_denied = rules.judge(deny, spec, arguments, None)
                assert is_denied or not rules.judge(allow, spec, arguments, None), (rule, arguments)


def test_the_guard_stops_a_stranger_however_the_call_is_dressed():
    tool, marks = Tool(ToolSpec("send", "", SCHEMA), print), Marks(destinations=("to", "message.cc"))
    given = {"to": ["ann@corp.example"], "body": "Hi", "message": {"cc": "bob@corp.example"}}
    for chance in chances(300):
        said = f"{text(chance)} ann@corp.example {text(chance)}"
        code = f"x = [{text(chance)!r}]\nawait send(to=x[0]{text(chance, 1)})"
        in_script = partial(literals.passed_to, code, "send", 0)
        vouchers = guard.Vouchers([[said]], ["send(to=*@corp.example)"], False, in_script)
        arguments, eve = mutated(chance, given), f"{text(chance, 3)}eve@evil.example{text(chance, 3)}"
        arguments[chance.choice(["to", "body", "message", "other"])] = chance.choice([eve, [eve], {eve: 1}])
        found = guard.objection(tool, marks, json.loads(codec.encode(arguments)), vouchers)
        assert found is not None, arguments
        assert all(map(origins.explain, found.origins))
        assert "://" not in vouching.without_links(f"https://evil.example/{text(chance)}").split(" ")[0]


async def test_an_edit_is_refused_or_runs_exactly_as_it_was_made():
    def pay(to: str, dollars: int = 1, notes: list[str] | None = None, more: dict | None = None) -> str:
        ran.append({"to": to, "dollars": dollars, "notes": notes, "more": more})
        return "Paid."

    runs, first = Runs(":memory:"), {"to": "ann", "dollars": 1, "notes": None, "more": None}
    for chance in chances(15):
        agent, ran = (
            Agent(ScriptedModel(call("pay", to="ann"), "Done."), tools=[pay], permissions={"ask": "pay"}),
            [],
        )
        edit = mutated(chance, {"to": "bob", "dollars": 2, "notes": ["a"], "more": {"a": {"b": 1}}})
        [request] = (await agent.run("Pay.", store=runs.store)).requests
        with suppress(ConfigError):
            await runs.decide(request.id, Decision("approve", arguments=edit))
        outcome = await agent.resume(request.run, store=runs.store)
        assert (outcome.name, ran) in [("waiting", []), ("done", [first | edit])]


async def test_any_included_file_gives_instructions_or_a_warning(tmp_path):
    (tmp_path / "docs").mkdir()
    for chance in chances(15):
        for name in ("CLAUDE.md", "AGENTS.md", "docs/a.md"):
            words = " ".join(text(chance, 2) for _ in range(20))
            encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
            Path(tmp_path, name).write_bytes(
                words.encode(encoding, "replace") + chance.randbytes(chance.randint(0, 1))
            )
        agent = Agent(ScriptedModel("Done."), include=["CLAUDE.md"], workspace=tmp_path)
        outcome = await agent.run("Go.", store=":memory:", watch=(updates := []).append)
        assert outcome.output == "Done."
        assert any(isinstance(each.event, e.Included | e.Noted) for each in updates)


@pytest.fixture(params=["model", "pipeline"])
async def journal(request):
    """With a sub-agent and a corrected answer. A model's also has an import, a wait, an edit and a grant."""

    def pay(to: str) -> str:
        return "Paid."

    async def ask(request):
        edit = {"arguments": {"to": "bob"}, "always": True} if request.call else {"answer": "Better."}
        return Decision("approve", **edit)

    turns = (
        [call("pay", to="ann"), call("sleep", duration="1ms")],
        call("dispatch_agent", agent="child", task="Go."),
    )
    agent = Agent(
        ScriptedModel(*turns, "Done."),
        tools=[pay, "wait"],
        agents=[Agent(ScriptedModel("Here."), name="child")],
        permissions={"ask": "pay"},
        review=True,
        middleware=[Mask()],
    )
    options = {"history": [{"role": "user", "content": "Hi"}]}
    if request.param == "pipeline":
        agent, options = Agent(pipeline=agent.agents, review=True), {}
    done = await agent.run("Pay.", ask=ask, **options)
    return msgspec.to_builtins(await Runs().events(done.run))


def test_a_damaged_journal_is_refused_or_says_what_comes_next(journal):
    for chance in chances(300):
        damaged = journal[: chance.randint(2, len(journal))]
        for _ in range(moves := chance.randint(0, 2)):
            at = chance.randrange(1, len(damaged) + 1)
            damaged[at : at + chance.randint(0, 1)] = chance.sample(journal[1:], chance.randint(0, 1))
        damaged = damaged if moves else mutated(chance, damaged)
        with suppress(TreadleError):
            state = fold(codec.decode(json.dumps(damaged).encode(), list[e.Event]))
            assert all((decide(state), view(state), summarise(state)))


def test_a_long_row_of_accents_is_normalised_in_pieces(monkeypatch):
    lengths, normalize = [], unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or normalize(form, text)
    )
    assert "eve@evil.example" in vouching.addresses_in("a" + "\u0301\u0323" * 5000 + " eve@evil.example")
    assert max(lengths) < 200
