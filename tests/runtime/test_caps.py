"""A cap holds across a whole tree, with the requests in flight counted."""

import asyncio
import random
import threading
from collections import Counter

import pytest
from runtime.kit import by_agent, dispatch, member, results
from support.wire import call, calls, say

from treadle import Agent, Context, Limits, Price, Runs, Settings, Usage, events, tool
from treadle.core.messages import Reply, Text, User, View
from treadle.runtime import launch
from treadle.runtime.prompts import content_of
from treadle.testing import ScriptedModel
from treadle.testing import call as scripted_call

PRICE = Price(input=3, output=15)
EACH = (100, 1150)  # tokens in and out
ONE = PRICE.cost(Usage(*EACH))


def fan_out(worker, count):
    @tool(idempotent=True)
    async def survey(context: Context) -> dict:
        outcomes = await asyncio.gather(*(context.dispatch(worker, f"Topic {n}") for n in range(count)))
        return Counter(outcome.name for outcome in outcomes)

    return survey


@pytest.mark.parametrize("settings", [Settings(), Settings(max_tokens=1150), Settings(max_tokens=100)])
async def test_five_hundred_children_pass_a_cap_by_at_most_one_request(model, settings):
    wire = model(
        by_agent(boss=[call("survey").but(usage=(100, 10))], w=[say("Found.", usage=EACH, delay=0.02)])
    )
    survey = fan_out(member("w", settings=settings), 500)
    outcome = await member("boss", tools=[survey], price=PRICE, limits=Limits(cost=0.5, children=500)).run(
        "Go"
    )
    assert (outcome.name, outcome.reason) == ("limit", "cost")
    assert 0.5 <= outcome.usage.cost < 0.5 + ONE
    assert outcome.usage.cost == pytest.approx(PRICE.cost(Usage(100, 10)) + (len(wire.seen) - 1) * ONE)


@pytest.mark.parametrize("seed", range(6))
async def test_the_bound_holds_at_any_depth_for_cost_and_for_tokens(model, seed):
    rng = random.Random(seed)

    def costing(reply):
        return lambda seen: reply.but(usage=(seen.tokens // 2, rng.randint(1, 2000)), delay=rng.random() / 50)

    def many(name):
        return costing(calls(*(dispatch(name, f"Part {n}") for n in range(8))))

    model(
        by_agent(boss=[many("m"), costing(say("A"))], m=[many("w"), costing(say("B"))], w=[costing(say("C"))])
    )
    options = {"settings": Settings(max_tokens=2000)}
    name, cap, one = [("cost", 0.4, PRICE.cost(Usage(500, 2000))), ("tokens", 30_000, 2500)][seed % 2]
    middle = member("m", agents=[member("w", **options)], **options)
    outcome = await member("boss", agents=[middle], price=PRICE, limits={name: cap}, **options).run("Go")
    assert outcome.reason == name
    assert cap <= getattr(outcome.usage, name) < cap + one


async def test_a_model_that_names_its_price_only_afterwards_is_first_asked_alone(model):
    class Dear:
        name, priced = "dear", True

        async def reply(self, view, emit):
            await asyncio.sleep(0.01)
            return Reply((Text("Found."),), "end", Usage(1, 1, cost=0.1))

    model(call("survey").but(usage=(10, 10)))
    survey = fan_out(Agent(Dear(), name="w"), 50)
    outcome = await member("boss", tools=[survey], price=PRICE, limits=Limits(cost=0.5)).run("Go")
    assert 0.5 <= outcome.usage.cost < 0.6


async def test_sampling_counts_while_it_is_in_flight(model):
    async def ponder(context: Context) -> None:
        view = View("w", (User((Text("Think."),)),))
        await asyncio.gather(*(context.sample("think", view) for _ in range(100)), return_exceptions=True)

    model(by_agent(boss=[call("ponder").but(usage=(10, 10))], w=[say("Hm.", usage=EACH, delay=0.02)]))
    boss = member(
        "boss", tools=[ponder], price=PRICE, limits=Limits(cost=0.2), permissions={"allow": ["think"]}
    )
    assert 0.2 <= (await boss.run("Go")).usage.cost < 0.2 + ONE


async def test_children_work_a_hundred_at_a_time_and_a_roomy_cap_does_not_slow_them(model):
    together, working, most = threading.Barrier(100, timeout=60), set(), []

    def meet(seen):
        together.wait()
        return "Found."

    def watch(update):
        if update.depth and isinstance(update.event, events.Started | events.Stopped):
            working.symmetric_difference_update({update.run})
            most.append(len(working))

    model(by_agent(boss=[call("survey"), results], w=[meet]))
    boss = member("boss", tools=[fan_out(member("w"), 200)], price=PRICE, limits=Limits(cost=100))
    assert ("200" in (await boss.run("Go", watch=watch)).output, max(most)) == (True, 100)


async def test_with_a_higher_cap_only_the_children_that_were_stopped_work(model):
    script = [call("survey").but(usage=(10, 10))] * 2 + [lambda seen: seen.results[-1]]
    wire = model(by_agent(boss=script, w=[say("Found.", usage=EACH)]))
    tools = [fan_out(member("w"), 40)]
    stopped = await member("boss", tools=tools, price=PRICE, limits=Limits(cost=0.2)).run("Go")
    outcome = await member("boss", tools=tools, price=PRICE, limits=Limits(cost=9)).resume(stopped.run)
    assert ("40" in outcome.output, sum(seen.system.startswith("w") for seen in wire.seen)) == (True, 40)


async def test_a_run_that_waits_for_room_can_be_cancelled(model):
    wire = model(by_agent(boss=[call("survey")], w=[say("").but(cut="hang")]))
    boss = member("boss", tools=[fan_out(member("w"), 40)], price=PRICE, limits=Limits(cost=0.1))
    task = asyncio.create_task(boss.run("Go", run_id="r1"))
    while len(wire.seen) < 2:
        await asyncio.sleep(0.01)
    await Runs().cancel("r1")
    assert ((await task).name, len(wire.seen)) == ("cancelled", 2)


async def test_what_a_grandchild_has_spent_is_in_the_roots_total_while_it_still_works(model):
    async def look() -> str:
        while (await Runs().get("r1")).usage.cost < ONE:
            await asyncio.sleep(0.01)
        return "Seen."

    cheap = {"usage": (1, 1)}
    model(
        by_agent(
            boss=[dispatch("m").but(**cheap), results],
            m=[dispatch("w").but(**cheap), results],
            w=[call("look").but(usage=EACH), results],
        )
    )
    boss = member("boss", agents=[member("m", agents=[member("w", tools=[look])])], price=PRICE)
    assert (await boss.run("Go", run_id="r1")).output == "Seen."


async def test_a_run_that_stops_short_of_its_time_limit_says_how_much_it_used():
    now = [1000.0]

    def slow(view):
        now[0] += 187
        return "Half of it." if view.tool_choice == "none" else scripted_call("look")

    def look() -> str:
        return "Nothing."

    tree, agent = launch.new_tree({}), Agent(ScriptedModel(slow, slow), tools=[look], limits=Limits(time=480))
    tree.clock = lambda: now[0]
    outcome = await launch.start(tree, agent.spec, content_of("Go."), {})
    assert outcome.detail.startswith("After 374 seconds, too little was left of the limit of 480 seconds")
