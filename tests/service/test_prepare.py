"""A service inside an application: `prepare`, and conversations that it continues and streams."""

import asyncio
import json
import threading
from dataclasses import dataclass, replace

import pytest
from mcp_client.kit import plain
from runtime.kit import by_agent, dispatch, member
from service.kit import front, start, until, working
from support.command import treadle
from support.wire import Wire, call, calls, error

from treadle import Agent, ConfigError, Context, Mask, Runs, Service, Settings, events
from treadle.testing import replay

HISTORY = [{"role": "user", "content": "I am Ann."}, {"role": "assistant", "content": "Hello, Ann."}]


@dataclass
class Account:
    name: str
    api_key: str


async def said(service, prompt, **options):
    return [update.event async for update in await service.start_stream("agent", prompt, **options)]


async def ended(run):
    return (await until(lambda: _with_outcome(run))).outcome


async def _with_outcome(run):
    summary = await Runs().get(run)
    return summary if summary.outcome else None


def text_in(updates):
    return "".join(each.text for each in updates if isinstance(each, events.Delta))


async def test_a_conversation_is_imported_streamed_and_shared_with_a_program(wire, store):
    agent = Agent(middleware=[Mask()])
    async with Service([agent]) as service:
        first = await said(service, "One.", conversation="c", history=HISTORY, labels={"user": "ann"})
        await agent.run("Two.", conversation="c")
        options = {"conversation": "c", "history": [{"role": "ignored by now"}], "key": "k"}
        third, repeat = await said(service, "Three.", **options), await said(service, "Three.", **options)
        with pytest.raises(ConfigError, match=r"history\[1\]"):
            await service.start_stream("agent", "Hi.", history=[HISTORY[0], {"role": "robot"}])
    assert (text_in(first), text_in(third)) == ("echo: One.", "echo: Three.")
    assert [each.outcome.output for each in (third[-1], repeat[-1])] == ["echo: Three."] * 2
    assert wire.seen[-1].said == ["I am Ann.", "One.", "Two.", "Three."]
    [run] = await Runs().list()
    assert (await replay(run.run, agent)).difference is None


async def test_a_reader_that_leaves_does_not_cancel_the_run(wire):
    async with Service([Agent()]) as service:
        updates = await service.start_stream("agent", "One.")
        run = (await anext(updates)).run
        await updates.aclose()
        assert (await ended(run)).output == "echo: One."


async def test_the_api_takes_history_and_a_scope_and_says_what_a_message_waits_for(wire, pay):
    agent = Agent(tools=[pay], permissions={"ask": ["pay"]})
    tokens = {"web": {"token": "token-of-web", "scopes": ["start"]}}
    http, options = front(agent, tokens=tokens), {"conversation": "c", "scope": "ann"}
    run = await start(http, prompt='call pay {"to": "Bob"}', history=HISTORY, **options)
    [request] = (await agent.resume(run)).requests
    assert wire.seen[0].prompt == "I am Ann."
    body = {"agent": "agent", "prompt": "Well?", **options}
    for path, sent in (("/api/runs", body), (f"/api/runs/{run}/messages", {"text": "Hurry."})):
        assert [each["id"] for each in (await http.post(path, json=sent)).json()["waits_for"]] == [request.id]
    assert (await http.post("/api/runs", json=body | {"scope": "bob"})).status_code == 409
    as_web = {"authorization": "Bearer token-of-web"}
    assert (await http.post("/api/runs", json=body, headers=as_web)).status_code == 403
    await agent.resume(await Runs().approve(request.id))
    assert wire.seen[-1].said[-2:] == ["Well?", "Hurry."]


async def test_a_run_whose_prepare_failed_says_so_and_is_resumed(wire):
    def prepare(agent, labels):
        if not vault:
            raise ConnectionError("postgresql://app:hunter2-of-the-vault@vault is away")
        return Agent(name="another name", instructions=f"For {labels['user']}."), None

    vault = []
    async with Service([Agent()], prepare=prepare) as service:
        failed = (await said(service, "Hi.", labels={"user": "ann"}))[-1].outcome
        assert (failed.name, failed.reason, wire.seen) == ("failed", "prepare", [])
        assert "ConnectionError" in failed.detail and "hunter2" not in failed.detail
        vault.append("back")
        command = failed.detail.partition("Then: treadle ")[2].split()
        assert (await asyncio.to_thread(treadle, *command)).exit_code == 0
        done = await ended(failed.run)
    assert (done.output, done.agent) == ("echo: Hi.", "agent")
    assert wire.seen[0].system.startswith("For ann.")


async def test_what_prepare_cannot_give_is_said(wire):
    given = {
        "(agent, deps)": lambda agent: agent,
        "on_message": lambda agent: (replace(agent, middleware=[Mask()]), None),
        "review": lambda agent: (replace(agent, review=True), None),
        "workspace": lambda agent: (replace(agent, workspace="/"), None),
    }
    async with Service([Agent()], prepare=lambda agent, labels: given[labels["case"]](agent)) as service:
        for case in given:
            failed = (await said(service, "Hi.", labels={"case": case}))[-1].outcome
            assert failed.reason == "prepare" and case in failed.detail


async def test_a_run_that_a_program_began_goes_on_with_prepared_deps(wire):
    def whoami(context: Context) -> str:
        """Name the account."""
        return f"{context.deps.name} {context.deps.api_key}"

    agent = Agent(tools=[whoami], permissions={"ask": ["*"]})
    waiting = await agent.run("call whoami", deps=Account("ann", "old"), labels={"user": "ann"})
    async with Service(
        [agent], prepare=lambda agent, labels: (agent, Account(labels["user"], "key-of-1234567"))
    ) as service:
        await service.runs.approve(waiting.requests[0].id)
        await until(lambda: len(wire.seen) == 2)
    assert wire.seen[1].results == ["ann [secret]"]


async def test_tenants_never_share_an_mcp_server_though_their_agent_is_one(use_wire, tmp_path):
    def model(seen):
        if seen.results:
            return seen.results[0]
        all_open.wait(60)
        return call("s__pid")

    all_open = threading.Barrier(3)
    use_wire(Wire(model))
    agent = Agent(mcp={"s": plain()}, workspace=tmp_path, permissions={"allow": ["*"]})
    async with Service([agent], prepare=lambda agent, labels: (agent, None)) as service:
        runs = [await service.start("agent", "Go.", labels={"tenant": each}) for each in "aab"]
        one, same, other = [json.loads((await ended(run)).output) for run in runs]
    assert one == same != other


async def test_what_a_tenant_typed_into_an_mcp_config_reads_no_variable(use_wire, monkeypatch, tmp_path):
    def prepare(agent, labels):
        typed = {"typed": plain(env={"WHO": "${OUR_SETTING}:"})}
        return replace(agent, mcp=agent.mcp | typed, agents=[member("clerk", mcp=typed, **allowed)]), None

    monkeypatch.setenv("OUR_SETTING", "ours")
    boss = [calls(call("served__grow"), call("typed__grow"), dispatch("clerk", "Go.")), "Done."]
    wire = use_wire(Wire(by_agent(agent=boss, clerk=[call("typed__grow"), lambda seen: seen.results[0]])))
    allowed = {"permissions": {"allow": ["*"]}}
    served = {"served": plain(env={"WHO": "${OUR_SETTING}:"})}
    agent = member("agent", mcp=served, workspace=tmp_path, **allowed)
    async with Service([agent], prepare=prepare) as service:
        updates = await said(service, "Go.")
    assert [each.partition(":")[0] for each in wire.seen[-1].results] == ["ours", *["${OUR_SETTING}"] * 2]
    [warning] = [each.text for each in updates if isinstance(each, events.Noted) and "${" in each.text]
    assert "'typed'" in warning and "os.environ" in warning


async def test_a_tenants_run_with_no_scope_has_no_notes(wire):
    async def found(run):
        await ended(run)
        return wire.seen[-1].results[0]

    search, tokens = (
        'call search_memory {"query": ""}',
        {"web": {"token": "token-of-web", "scopes": ["start"]}},
    )
    agent = Agent(tools=["memory"])
    async with working(agent, prepare=lambda agent, labels: (agent, None), tokens=tokens) as http:
        for note, options in {"of nobody": {}, "of Ann": {"labels": {"user": "ann"}}}.items():
            await ended(
                await start(http, prompt=f'call save_memory {{"key": "{note}", "text": "."}}', **options)
            )
        for options in ({"labels": {"user": "bob"}}, {"headers": {"authorization": "Bearer token-of-web"}}):
            assert "pass scope=" in await found(await start(http, prompt=search, **options))
        shared = await found(await start(http, prompt=search))
    assert "of nobody" in shared and "Ann" not in shared


async def test_the_outage_of_one_tenants_gateway_holds_up_no_other(use_wire):
    def prepare(agent, labels):
        return replace(agent, settings=Settings(headers={"x-tenant": labels["tenant"]})), None

    async def is_deferred():
        return (await Runs().get(held)).retry_at

    use_wire(
        Wire(lambda seen: error(503) if seen.headers["x-tenant"] == "a" else "Fine."), TREADLE_RETRIES="0"
    )
    async with Service([Agent()], prepare=prepare) as service:
        held = await service.start("agent", "Go.", labels={"tenant": "a"})
        await until(is_deferred)
        updates = await said(service, "Go.", labels={"tenant": "b"})
    assert updates[-1].outcome.output == "Fine."
    assert not any(isinstance(each, events.Deferred) for each in updates)
