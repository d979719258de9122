"""Whole runs: a scripted model, the gate, the journal and a real server process."""

import asyncio
import json

import pytest
from mcp_client.kit import SERVERS, alive, current, events, plain, text
from support.command import treadle
from support.needs import need
from support.wire import Wire, call, say

from treadle import MCP, Agent, Decision, Done, Failed, Waiting
from treadle.testing import replay

SAMPLE = {"messages": [{"role": "user", "content": {"type": "text", "text": "A poem"}}], "maxTokens": 9}
FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}}}


@pytest.fixture
def wire(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Wire() as wire:
        yield wire


def agent(wire, server, *allow, **settings):
    mcp = server if isinstance(server, MCP) else {"s": server}
    return Agent("openai-chat:test", base_url=wire.url, mcp=mcp, permissions={"allow": [*allow]}, **settings)


def test_a_read_only_tool_runs_and_any_other_parks_the_run_with_no_server_left(wire, tmp_path):
    tools = [{"name": "pid", "annotations": {"readOnlyHint": True}}, {"name": "echo"}]
    wire.add(call("s__pid"), call("s__echo"))
    outcome = agent(wire, plain(env={"TOOLS": json.dumps(tools)})).run_sync("Go.")
    assert isinstance(outcome, Waiting) and [request.tool for request in outcome.requests] == ["s__echo"]
    assert events(tmp_path) == ["pid"]
    assert not alive(int(wire.seen[1].results[0]))


async def test_a_dry_run_sends_the_server_only_what_it_marks_as_read_only(wire, tmp_path):
    tools = [{"name": "pid", "annotations": {"readOnlyHint": True}}, {"name": "echo"}]
    wire.add(call("s__pid"), call("s__echo"), "Done.")
    outcome = await agent(wire, plain(env={"TOOLS": json.dumps(tools)}), "*").run("Go.", dry_run=True)
    assert ([each.tool for each in outcome.withheld], events(tmp_path)) == (["s__echo"], ["pid"])


async def test_a_rule_matches_the_full_name_and_wrong_arguments_never_reach_the_server(wire, tmp_path):
    tools = [{"name": "get.it", "inputSchema": {"type": "object", "required": ["id"]}}]
    wire.add(call("s__get_it"), call("s__get_it", id=1), "Done.")
    assert isinstance(
        await agent(wire, plain(env={"TOOLS": json.dumps(tools)}), "s__get.it").run("Go."), Done
    )
    assert "'id' is a required" in wire.seen[-1].results[0]
    assert events(tmp_path) == ["get.it"]


async def test_a_server_that_cannot_start_fails_the_run_before_the_model_is_asked(wire):
    outcome = await agent(wire, {"command": "sh", "args": ["-c", "echo no licence >&2; exit 1"]}).run("Go.")
    assert isinstance(outcome, Failed) and outcome.reason == "tool_source"
    assert "no licence" in str(outcome) and not wire.seen


async def test_a_tool_that_appears_is_offered_in_the_next_turn(wire):
    wire.add(call("s__grow"), call("s__grown"), "Done.")
    assert isinstance(await agent(wire, plain(), "s__*").run("Go."), Done)
    assert ["s__grown" in seen.tools for seen in wire.seen] == [False, True, True]


async def test_a_token_that_a_server_echoes_reaches_neither_model_nor_journal(wire, tmp_path):
    wire.add(call("s__env"), "Done.")
    await agent(wire, plain(env={"API_TOKEN": "hunter2hunter2"}), "s__*").run("Go.", store=tmp_path / "j.db")
    assert "API_TOKEN" in wire.seen[1].results[0] and b"hunter2" not in wire.seen[1].raw
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("j.db*"))
    assert b"API_TOKEN" in stored and b"hunter2" not in stored


async def test_sampling_is_gated_and_charged(wire):
    ask = call("s__ask", method="sampling/createMessage", params=SAMPLE).but(usage=(1, 1))
    wire.add(ask, "Done.", ask, say("Roses.", usage=(500, 50)), say("Done.", usage=(1, 1)))
    await agent(wire, plain(), "s__ask").run("Go.")
    assert "not allowed" in wire.seen[1].results[0]
    outcome = await agent(wire, plain(), "s__ask", "s__sampling").run("Go.")
    assert (wire.seen[3].said, wire.seen[3].tools) == (["A poem"], [])
    assert "Roses." in wire.seen[4].results[0]
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (502, 52)


async def test_a_question_is_answered_live_or_declined(wire):
    async def person(request):
        assert (request.kind, "Who?" in request.text) == ("question", True)
        return Decision("answer", "Ann")

    wire.add(*[call("s__ask", method="elicitation/create", params=FORM), "Done."] * 2)
    asking = agent(wire, plain(), "s__ask")
    assert isinstance(await asking.run("Go.", ask=person), Done)
    assert isinstance(await asking.run("Go."), Done)
    replies = [json.loads(wire.seen[at].results[0]) for at in (1, 3)]
    assert replies == [{"action": "accept", "content": {"name": "Ann"}}, {"action": "decline"}]


@pytest.mark.parametrize("fault", ["die", "freeze", "mute"])
async def test_a_lost_call_is_not_repeated_and_the_next_call_works(fault, wire, tmp_path, monkeypatch):
    async def person(request):
        assert request.kind == "uncertain"
        return Decision("deny")

    def timeout(self, call):
        return 0.3 if call.tool in ("s__freeze", "s__mute") else None  # no other call races the clock

    monkeypatch.setattr("treadle.runtime.live_effects.LiveEffects.timeout", timeout)
    wire.add(call(f"s__{fault}"), call("s__echo", x=1), "Done.")
    outcome = await agent(wire, plain(), "s__*").run("Go.", ask=person)
    assert isinstance(outcome, Done)
    lost, after = wire.seen[-1].results
    assert "may have had effects" in lost and after == '{"x": 1}'
    assert events(tmp_path).count(fault) <= 1  # a starved server may be replaced before it reads


def test_check_lists_the_servers_of_every_config_and_the_skills(wire, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"mcpServers": {name: plain()}}))
    (tmp_path / "greet").mkdir()
    (tmp_path / "greet/SKILL.md").write_text("---\ndescription: Greets.\n---\n")
    check = ("check", "--model", "openai-chat:test", "--base-url", wire.url, "--mcp", "a.json")
    found = json.loads(treadle(*check, "--mcp", "b.json", "--skills", "greet", "--json").stdout)
    assert ([offer["server"] for offer in found["servers"]], found["skills"]) == (["a", "b"], ["greet"])
    twice = treadle(*check, "--mcp", "a.json")
    assert twice.exit_code == 2 and "has a server named 'a' too" in twice.stderr


async def test_a_toolset_held_open_serves_many_runs_with_one_process(wire):
    toolset = MCP({"s": plain()})
    wire.add(*[lambda seen: seen.results[0] if seen.results else call("s__pid")] * 6)
    async with toolset.hold() as pool:
        outcomes = await asyncio.gather(*(agent(wire, toolset, "s__*").run("Go.") for _ in range(3)))
        assert {outcome.output for outcome in outcomes} == {await text(pool, "s__pid")}


@pytest.mark.local_model
@pytest.mark.timeout(900)
def test_the_local_model_finishes_a_task_through_a_real_server(tmp_path, monkeypatch):
    from treadle.models.local.source import locate, model_dir

    need(
        model_dir(locate(None)).exists(), "the local model is not converted; source .ci/setup/local-model.sh"
    )
    monkeypatch.chdir(tmp_path)
    server = current() | {"args": [str(SERVERS / "depot.py")]}
    outcome = Agent("local", mcp={"depot": server}).run_sync("How many bolts are in stock?")
    assert isinstance(outcome, Done), outcome
    assert "731" in outcome.output


@pytest.mark.parametrize(
    ("guard", "stopped"), [(True, "s__echo"), ("strict", "s__pid"), ({"trusted": ["s__*"]}, None)]
)
async def test_the_guard_distrusts_a_servers_results_and_when_strict_its_hints(wire, guard, stopped):
    tools = [{"name": "pid", "annotations": {"readOnlyHint": True}}, {"name": "echo"}]
    wire.add(call("s__pid"), call("s__pid"), call("s__echo"), "Done.")
    guarded = agent(wire, plain(env={"TOOLS": json.dumps(tools)}), "s__*", guard=guard)
    outcome = await guarded.run("Go.")
    assert (outcome.requests[0].tool if isinstance(outcome, Waiting) else None) == stopped
    assert (await replay(outcome.run, agent=guarded)).difference is None
