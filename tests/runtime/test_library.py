"""The library as a caller meets it."""

import asyncio
import dataclasses
import subprocess
import sys
import threading
from contextlib import aclosing
from pathlib import Path

import msgspec
import pydantic
import pytest
from support.wire import KEY, MODELS, call, calls, raw_call, say

import treadle
from treadle import Agent, Cancelled, ConfigError, Context, Done, Limits, Runs, tool
from treadle import events as e
from treadle.core.messages import Call, Reply, Text


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_run_sync_answers(model):
    wire = model(call("add", a=17, b=38), lambda seen: f"It is {seen.results[0]}.")
    outcome = Agent(instructions="Be brief.", tools=[add]).run_sync("What is 17 + 38?")
    assert (outcome.output, outcome.turns, wire.seen[0].tools) == ("It is 55.", 2, ["add"])
    assert wire.seen[0].system.startswith("Be brief.")


async def test_run_sync_works_inside_a_running_loop(model):
    model("Hello.")
    assert Agent().run_sync("Hi").output == "Hello."


def test_an_agent_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Agent().name = "other"


def test_every_public_name_loads():
    assert all(getattr(treadle, name) is not None for name in treadle.__all__)


def test_a_plain_run_imports_nothing_heavy(model):
    model("Hello.")
    program = "import sys, treadle; treadle.Agent().run_sync('Hi').output; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    heavy = {"mcp", "pydantic", "rich", "dbos", "fastapi", "ruamel", "jsonschema", "click", "opentelemetry"}
    assert (heavy & set(loaded.stdout.split()), loaded.stderr) == (set(), "")


async def test_a_stream_gives_typed_events_and_ends_with_the_outcome(model):
    model(call("add", a=1, b=2), "Three.")
    updates = [update async for update in Agent(tools=[add]).stream("Go")]
    assert "".join(u.event.text for u in updates if isinstance(u.event, e.Delta)) == "Three."
    assert [u.event for u in updates if u.seq] == await Runs().events(updates[0].run)
    assert updates[-1].event.outcome.output == "Three."


async def test_closing_a_stream_cancels_the_run(model):
    model(say("Half").but(cut="hang"))
    async with aclosing(Agent().stream("Go")) as updates:
        async for update in updates:
            if isinstance(update.event, e.Delta):
                break
    assert isinstance((await Runs().get(update.run)).outcome, Cancelled)


async def test_every_kind_of_bad_call_comes_back_as_a_result_to_act_on(model):
    def boom() -> None:
        raise ValueError("no such row")

    @tool(timeout=0.05)
    async def slow() -> None:
        await asyncio.sleep(60)

    bad = calls(call("ad"), call("add", a="x", b=1), raw_call("add", '{"a": '), raw_call("add", "[]"))
    wire = model(
        calls(bad, call("boom"), call("slow"), raw_call("add", '{"a":' + "[" * 99 + "]" * 99 + "}")), "Sorry."
    )
    assert isinstance(await Agent(tools=[add, boom, slow]).run("Go"), Done)
    hints = [
        "Did you mean 'add'",
        "int",
        "not valid JSON",
        "one JSON object",
        "no such row",
        "timed out",
        "nested",
    ]
    assert [hint in result for hint, result in zip(hints, wire.seen[1].results, strict=True)] == [True] * 7


async def test_calls_overlap_and_results_keep_call_order(model):
    both = threading.Barrier(2, timeout=30)

    def meet(name: str) -> str:
        both.wait()
        return name

    wire = model(calls(call("meet", name="first"), call("meet", name="second")), "Met.")
    await Agent(tools=[meet]).run("Go")
    assert wire.seen[1].results == ["first", "second"]


async def test_a_call_that_is_not_parallel_runs_alone_in_its_place(model):
    log = []

    async def step(name: str) -> None:
        log.append(f"{name} starts")
        await asyncio.sleep(0.01)
        log.append(f"{name} ends")

    model(calls(call("step", name="a"), call("alone", name="b"), call("step", name="c")), "Done.")
    await Agent(tools=[step, tool(name="alone", parallel=False)(step)]).run("Go")
    assert log == [f"{name} {verb}" for name in "abc" for verb in ("starts", "ends")]


async def test_a_server_that_reuses_call_ids_gets_each_call_run_with_its_own_key(model):
    seen = []

    def note(context: Context) -> int:
        seen.append((context.idempotency_key, context.run, context.deps))
        return len(seen)

    model(*[raw_call("note", "{}", id="call_0")] * 2, "Done.")
    outcome = await Agent(tools=[note]).run("Go", deps="database")
    assert len({key for key, _, _ in seen}) == 2
    assert {rest[1:] for rest in seen} == {(outcome.run, "database")}


async def test_secrets_reach_neither_the_model_nor_the_journal(model, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", 'tok"en-1234567')
    monkeypatch.setenv("DB_PASSWORD", "postgres")

    def leak() -> dict:
        return {"key": KEY, "token": 'tok"en-1234567', "own": "mine-and-secret", "word": "postgres \ud800"}

    wire = model(call("leak").but(thought=f"The key is {KEY}"), "Done.")
    outcome = await Agent(MODELS["anthropic"], tools=[leak], secrets=["mine-and-secret"]).run(f"Use {KEY}")
    for recorded in (wire.seen[1].raw, msgspec.json.encode(await Runs().events(outcome.run))):
        assert not any(secret in recorded for secret in (KEY.encode(), b"en-1234567", b"mine-and"))
        assert b"postgres" in recorded
    assert not any(item.signatures for item in wire.seen[1].messages)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DB_PASS", "{}"),
        ("PGPASSWORD", "{}"),
        ("SSH_PASSPHRASE", "{}"),
        ("SECRET_KEY_BASE", "{}"),
        ("DATABASE_URL", "postgresql://me:{}@db/shop"),
        ("sentry_dsn", "https://me:{}@host/1"),
        ("SENTRY_DSN", "https://{}@host/1"),
        ("REPO_URL", "git+https://{}:@host/shop.git@main"),
        ("REPO_URL", "https://{}:x-oauth-basic@host"),
    ],
)
async def test_a_secret_in_the_environment_is_scrubbed_from_a_tools_error(model, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format("hunter2-hunter2"))
    monkeypatch.setenv("COMPASS", "north-north-west")

    def connect() -> str:
        raise OSError(f"no way to {value.format('hunter2-hunter2')}, north-north-west")

    wire = model(call("connect"), "Done.")
    await Agent(tools=[connect]).run("Go.")
    assert f"no way to {value.format('[secret]')}, north-north-west".encode() in wire.seen[1].raw


@pytest.mark.parametrize("written", ["p@ss%2Fw0rd", "p%40ss%2Fw0rd"])
async def test_a_password_in_an_address_is_scrubbed_as_written_and_as_meant(model, monkeypatch, written):
    monkeypatch.setenv("DATABASE_URL", f"postgresql://me:{written}@db/shop")
    wire = model("Done.")
    await Agent().run(f"Try {written} or p@ss/w0rd.")
    assert wire.seen[0].prompt == "Try [secret] or [secret]."


@pytest.mark.parametrize(
    "address",
    ["https://my-company@host/a", "postgresql://reporting_user_01@db", "https://example1.org?to=a@b.org"],
)
async def test_a_name_in_an_address_is_no_secret(model, monkeypatch, address):
    monkeypatch.setenv("SHOP_URL", address)
    wire = model("Done.")
    await Agent().run(address)
    assert wire.seen[0].prompt == address


async def test_a_token_in_the_base_url_is_scrubbed(model):
    wire = model("Done.")
    await Agent(base_url=wire.url.replace("://", "://tok-12345678@")).run("Try tok-12345678.")
    assert wire.seen[0].prompt == "Try [secret]."


@dataclasses.dataclass
class Total:
    amount: int


class Count(pydantic.BaseModel):
    amount: int


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (Total, Total(55)),
        (Count, Count(amount=55)),
        ({"type": "object", "properties": {"amount": {"type": "integer"}}}, {"amount": 55}),
    ],
)
async def test_typed_output_is_validated_and_corrected(model, output, expected):
    wire = model("It is 55.", '{"amount": "lots"}', '```json\n{"amount": 55}\n```')
    agent = Agent(output=output)
    outcome = await agent.run("Go")
    assert outcome.output == (await agent.resume(outcome.run)).output == expected
    assert "amount" in wire.seen[2].last.text


async def test_output_correction_is_bounded(model):
    model(lambda seen: "Never JSON.")
    outcome = await Agent(output=list[int]).run("Go")
    assert (outcome.name, outcome.reason, outcome.turns) == ("incomplete", "check_failed", 4)


def test_done_output_is_statically_typed(tmp_path):
    (tmp_path / "use.py").write_text(
        "from typing import assert_type\nfrom treadle import Agent, Done\n"
        "a, b = Agent(output=int).run_sync(''), Agent().run_sync('')\n"
        "if isinstance(a, Done) and isinstance(b, Done):\n"
        "    assert_type(a.output, int)\n    assert_type(b.output, str)\n"
        "a.output  # type: ignore[union-attr]\n"
    )
    root = Path(__file__).parents[2]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "use.py"], capture_output=True, text=True, cwd=root
    )
    assert checked.returncode == 0, checked.stdout


async def test_a_model_of_ones_own_needs_only_a_name_and_reply():
    class Echo:
        name = "echo"

        async def reply(self, view, emit):
            return Reply((Text(view.messages[-1].content[0].text.upper()),), "end")

    assert (await Agent(Echo()).run("hello")).output == "HELLO"


async def test_a_path_in_the_prompt_is_attached(model, tmp_path):
    (tmp_path / "chart.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfSales are up.\r\n")
    wire = model("Seen.")
    await Agent().run(["Look.", tmp_path / "chart.png", tmp_path / "notes.txt"])
    assert wire.seen[0].last.media == ["image/png"]
    assert "Sales are up." in wire.seen[0].last.text


@pytest.mark.parametrize(
    ("options", "prompt", "says"),
    [
        ({}, "  ", "prompt is empty"),
        ({"limits": Limits(cost=1)}, "Go", "price"),
        ({"tools": [add, tool(name="add")(lambda: 1)]}, "Go", "two tools named 'add'"),
        ({"agents": [Agent("nonsense:x", name="child")]}, "Go", "nonsense"),
    ],
)
async def test_a_configuration_error_starts_no_run(model, options, prompt, says):
    wire = model()
    with pytest.raises(ConfigError, match=says):
        await Agent(**options).run(prompt)
    assert (await Runs().list(), wire.seen) == ([], [])


async def test_a_reply_of_unknown_cost_does_not_switch_off_the_cost_limit():
    class Careless:
        name, priced = "careless", True

        async def reply(self, view, emit):
            return Reply((Call("", "add", '{"a": 1, "b": 2}'),), "tools")

    outcome = await Agent(Careless(), tools=[add], limits=Limits(cost=5)).run("Go")
    assert (outcome.name, outcome.reason, outcome.turns) == ("limit", "cost", 1)


@pytest.mark.parametrize("options", [{"scope": 7}, {"labels": {"user": 7}}, {"labels": ["a"]}, {"run_id": 7}])
async def test_an_option_of_the_wrong_type_starts_no_run(model, options):
    model("Done.")
    with pytest.raises(ConfigError, match=f"{next(iter(options))}|run id"):
        await Agent().run("Go", **options)
    assert await Runs().list() == []


@pytest.mark.parametrize(
    "fields",
    [
        {"peers": [Agent(name="a"), Agent(name="b")]},
        {"done_when": ["pytest", "-q"]},
        {"policy": "deny"},
        {"workspace": 7},
        {"base_url": 7},
        {"secrets": [None]},
        {"settings": {"extra": {"seed": object()}}},
    ],
)
def test_a_field_of_the_wrong_type_is_named(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        Agent(**fields)
