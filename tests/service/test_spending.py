"""What is spent counts at once, and `daily_cost` holds for work that has started."""

import asyncio
import json
import re
import sys
import threading
import time

import pytest
from service.kit import front, listed, reaches, script, start, until, working
from support.command import treadle
from support.wire import Wire, call, say

from treadle import Agent, Context, Runs, copy_store, tool

PRICE = {"input": 0, "output": 1000}
COST = 0.02  # of each request

SAMPLER = """
from mcp.server.mcpserver import Context, MCPServer, Resolve, Sample
from mcp_types import CreateMessageResult, SamplingMessage, TextContent
from typing import Annotated
server = MCPServer("s", log_level="CRITICAL")

def ask():
    return Sample([SamplingMessage(role="user", content=TextContent(text="Hm?"))], max_tokens=50)

@server.tool()
def muse(reply: Annotated[CreateMessageResult, Resolve(ask)]) -> str:
    return reply.content.text * 300

server.run()
"""

pytestmark = pytest.mark.usefixtures("one_day")


@pytest.fixture
def wire(use_wire, monkeypatch, tmp_path):
    """`loop TOOL` calls that tool for as long as it may."""

    def priced(seen):
        looping = seen.tools and (asked := re.match(r"loop (\w+)", seen.prompt))
        return (call(asked[1], n=seen.number) if looping else script(seen)).but(usage=(seen.tokens, 20))

    monkeypatch.chdir(tmp_path)
    return use_wire(Wire(priced))


def step(n: int) -> int:
    return n


async def spent(http):
    return (await http.get("/api/agents")).json()["agents"][0]["spent_today"]


async def metric(http, name):
    return float(re.search(rf"^treadle_{name} (\S+)", (await http.get("/metrics")).text, re.M)[1])


@pytest.fixture
async def held():
    """A tool that returns once `go` is set. `calls` has an item for each that has begun."""

    async def hold() -> str:
        hold.calls.append(None)
        await hold.go.wait()
        return "Let go."

    hold.calls, hold.go = [], asyncio.Event()
    return hold


async def test_what_running_children_have_spent_is_shown_everywhere_and_closes_admission(wire, store, held):
    child = Agent(name="child", tools=[held], price=PRICE)

    @tool(idempotent=True)
    async def fan_out(context: Context) -> None:
        await asyncio.gather(*(context.dispatch(child, f"call hold\n{n}") for n in range(4)))

    async def counted():
        return await spent(http) == 0.1

    async with working(Agent(tools=[fan_out], price=PRICE, rate={"daily_cost": 0.1})) as http:
        run = await start(http, prompt="call fan_out")
        await until(counted)
        assert (await http.get(f"/api/runs/{run}")).json()["usage"]["cost"] == 0.1
        assert await metric(http, 'spent_today_dollars{agent="agent"}') == 0.1
        for page in ("/agents", "/runs", f"/runs/{run}"):
            assert re.search(r"[>\s]\$0\.10*\s*<", (await http.get(f"http://localhost{page}")).text), page
        [row] = json.loads((await asyncio.to_thread(treadle, "runs", "--json")).stdout)
        assert row["usage"]["cost"] == 0.1
        assert (await http.post("/api/runs", json={"agent": "agent", "prompt": "Go."})).status_code == 429
        held.go.set()
        await reaches(http, run, "limit", reason="daily_cost")
    assert len(wire.seen) == 5


async def test_a_run_that_was_left_still_counts_and_only_on_the_day_that_it_spent(
    wire, store, held, monkeypatch
):
    agent = Agent(tools=[tool(idempotent=True)(held)], price=PRICE)
    async with working(agent, drain=0) as http:
        run = await start(http, prompt="call hold")
        await until(lambda: held.calls)
    assert (await Runs().get(run)).outcome is None
    assert await spent(http) == COST
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86400)
    assert await spent(http) == 0


async def test_a_message_to_a_run_that_the_service_did_not_start_counts_but_delivers_nothing(wire, store):
    agent = Agent(price=PRICE, deliver=[{"file": "answer.md"}])
    run = (await agent.run("By hand.")).run
    async with working(agent) as http:
        await http.post(f"/api/runs/{run}/messages", json={"text": "More."})
        await reaches(http, run, "done", turns=2)
        assert await spent(http) == COST
        assert await Runs().store.prune(time.time() + 1) == [run]
        assert await spent(http) == COST


async def test_copying_again_brings_what_was_spent_since(wire, store, tmp_path):
    agent, laptop = Agent(price=PRICE), tmp_path / "laptop.db"
    for _ in range(2):
        await agent.resume(await start(front(agent, store=laptop)), store=laptop)
        await copy_store(laptop, None)
    assert await spent(front(agent)) == 2 * COST


async def test_one_long_run_passes_the_cap_by_one_request_at_most_and_can_go_on(wire, store):
    def capped(dollars):
        return Agent(tools=[step], price=PRICE, rate={"daily_cost": dollars})

    async with working(capped(0.09)) as http:
        run = await start(http, prompt="loop step")
        await reaches(http, run, "limit", reason="daily_cost")
        assert await spent(http) == 0.1
    async with working(capped(0.13)) as http:
        await http.post(f"/api/runs/{run}/messages", json={"text": "Go on."})
        await reaches(http, run, "limit", reason="daily_cost", turns=7)


@pytest.mark.parametrize("prompt", ["Go.", "loop step", "call fan_out"])
async def test_a_burst_of_runs_or_of_children_passes_the_cap_by_one_request_at_most(wire, store, prompt):
    @tool(idempotent=True)
    async def fan_out(context: Context) -> None:
        await asyncio.gather(*(context.dispatch(Agent(name="child"), f"Go {n}.") for n in range(20)))

    async def ended():
        return not await Runs().list(outcome="running")

    options = {"settings": {"max_tokens": 20}, "price": PRICE, "rate": {"daily_cost": 0.19}}
    agent = Agent(tools=[step, fan_out], **options)
    for _ in range(2 if "fan_out" in prompt else 16):
        await start(front(agent), prompt=prompt)
    async with working(agent) as http:
        await until(ended)
        assert await spent(http) == round(len(wire.seen) * COST, 9) == 0.2


async def test_requests_that_fit_under_the_cap_go_at_once_and_one_that_waits_can_be_cancelled(use_wire):
    go = threading.Event()
    wire = use_wire(Wire(lambda seen: (seen.number == 1 or go.wait(60)) and say("Done.", usage=(1, 20))))
    async with working(Agent(price=PRICE, settings={"max_tokens": 20}, rate={"daily_cost": 0.07})) as http:
        await reaches(http, await start(http), "done")
        for _ in range(3):
            await start(http)
        await until(lambda: len(wire.seen) == 4)
        last = await start(http)
        await until(lambda: Runs().store.driven(last))
        assert (await http.post(f"/api/runs/{last}/cancel")).json()["outcome"] == "cancelled"
        go.set()
        await listed(http, "runs", 4, outcome="done")
    assert len(wire.seen) == 4


async def test_a_run_whose_cost_becomes_unknown_stops(wire):
    @tool(idempotent=True)
    async def consult(context: Context) -> None:
        await context.dispatch(Agent("anthropic:test", name="unpriced"), "Go.")

    async with working(Agent(tools=[consult], price=PRICE, rate={"daily_cost": 5})) as http:
        await reaches(http, await start(http, prompt="call consult"), "limit", reason="daily_cost")


async def test_the_token_metric_counts_compaction_summing_up_and_sampling_once(use_wire, tmp_path):
    def muser(seen):
        answer = call("s__muse") if seen.tools else say(f"Words {seen.number}. ")
        return answer.but(usage=(seen.tokens, 20))

    wire = use_wire(Wire(muser))
    (tmp_path / "server.py").write_text(SAMPLER)
    agent = Agent(
        mcp={"mcpServers": {"s": {"command": sys.executable, "args": [str(tmp_path / "server.py")]}}},
        permissions={"allow": ["s__*"]},
        limits={"turns": 8},
        context_window=2000,
    )
    async with working(agent) as http:
        run = await start(http)
        turns = (await reaches(http, run, "limit"))["turns"]
        await http.post(f"/api/runs/{run}/messages", json={"text": "More."})
        await reaches(http, run, "limit", turns=2 * turns)
        kinds = {type(event).__name__ for event in await Runs().events(run)}
        assert {"Compacted", "SummedUp", "Charged"} <= kinds
        assert await metric(http, 'tokens_total{agent="agent",direction="output"}') == 20 * len(wire.seen)
