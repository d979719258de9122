"""Sub-agents, pipelines and peers."""

import asyncio
import threading
from dataclasses import replace

import pytest
from runtime.kit import by_agent, dispatch, member, results
from support.wire import call, calls, error, say

from treadle import Agent, ConfigError, Context, Limits, Peers, Runs, tool


async def test_children_start_fresh_run_in_parallel_and_return_only_their_answers(model, pay):
    together = threading.Barrier(3, timeout=30)

    def meet(seen):
        together.wait()
        return call("pay", to=seen.prompt)

    wire = model(
        by_agent(
            boss=[calls(*(dispatch("w", task) for task in "abc")), results],
            w=[meet, lambda seen: seen.prompt.upper()],
        )
    )
    updates = []
    outcome = await member("boss", agents=[member("w", tools=[pay])]).run("Secret plan", watch=updates.append)
    assert outcome.output == "A | B | C"
    assert all(b"Secret plan" not in seen.raw and seen.tools == ["pay"] for seen in wire.seen[1:-1])
    assert b"Paid" not in wire.seen[-1].raw
    assert outcome.usage.input_tokens == sum(seen.tokens for seen in wire.seen)
    assert {(update.agent, update.depth) for update in updates} == {("boss", 0), ("w", 1)}
    assert [each.run for each in await Runs().list()] == [outcome.run]


async def test_a_child_that_is_not_done_returns_marked(model):
    model(by_agent(boss=[dispatch("w"), results], w=[say("The total is", stop="truncated")]))
    text = (await member("boss", agents=[member("w")]).run("Go")).output
    assert "incomplete (truncated)" in text
    assert "not an answer:\nThe total is" in text


async def test_a_grandchild_is_bound_by_the_roots_rules_and_asks_in_the_one_inbox(model, pay, paid):
    model(
        by_agent(
            boss=[dispatch("m"), results],
            m=[dispatch("w"), results],
            w=[calls(call("pay", to="a"), call("pay", to="x")), "Paid."],
        )
    )
    worker = member("w", tools=[pay], permissions={"allow": ["pay"]})
    boss = member(
        "boss", agents=[member("m", agents=[worker])], permissions={"ask": ["pay"], "deny": ["pay(x)"]}
    )
    waiting = await boss.run("Go")
    [request] = await Runs().inbox()
    assert (waiting.requests, request.agent) == ((request,), "w")
    assert ((await boss.resume(await Runs().approve(request.id))).output, paid) == ("Paid.", ["a"])


async def test_a_parents_allow_grants_a_child_nothing(model):
    model(by_agent(boss=[dispatch("w")], w=[call("shell", command="echo hi")]))
    boss = member("boss", agents=[member("w", tools=["shell"])], permissions={"allow": ["shell"]})
    assert [request.tool for request in (await boss.run("Go")).requests] == ["shell"]


async def test_a_child_goes_on_when_approved_while_its_sibling_still_works(model, pay, paid):
    async def until_paid() -> str:
        while not (inbox := await Runs().inbox()):
            await asyncio.sleep(0.01)
        await Runs().approve(inbox[0].id)
        while not paid:
            await asyncio.sleep(0.01)
        return "Seen."

    model(
        by_agent(
            boss=[calls(dispatch("a"), dispatch("b")), results],
            a=[call("pay", to="a"), "A"],
            b=[call("until_paid"), "B"],
        )
    )
    team = [member("a", tools=[pay], permissions={"ask": ["pay"]}), member("b", tools=[until_paid])]
    assert (await member("boss", agents=team).run("Go")).output == "A | B"


async def test_children_share_what_is_left_of_the_budget(model, pay):
    each = (90, 10)
    model(
        by_agent(
            boss=[calls(*(dispatch("w", task) for task in "abc"), usage=each)],
            w=[lambda seen: call("pay", to=str(seen.number)).but(usage=each)],
        )
    )
    outcome = await member("boss", agents=[member("w", tools=[pay])], limits=Limits(tokens=1000)).run("Go")
    assert (outcome.name, outcome.reason) == ("limit", "tokens")
    assert 1000 <= outcome.usage.tokens <= 1200


async def test_cancelling_stops_every_descendant_running_or_parked(model, pay):
    napping = asyncio.Event()

    async def nap() -> None:
        napping.set()
        await asyncio.sleep(60)

    model(
        by_agent(
            boss=[dispatch("m")],
            m=[calls(dispatch("a"), dispatch("b"))],
            a=[call("pay", to="a")],
            b=[call("nap")],
        )
    )
    team = [member("a", tools=[pay], permissions={"ask": ["pay"]}), member("b", tools=[nap])]
    task, runs = asyncio.create_task(member("boss", agents=[member("m", agents=team)]).run("Go")), Runs()
    while not (inbox := await runs.inbox()):
        await asyncio.sleep(0.01)
    await napping.wait()
    await runs.cancel(inbox[0].run)
    outcome = await task
    assert [each.outcome.name for each in await runs.store.descendants(outcome.run)] == ["cancelled"] * 3
    assert (outcome.name, await runs.inbox()) == ("cancelled", [])


async def test_depth_and_fan_out_are_bounded(model):
    model(
        by_agent(boss=[calls(*(dispatch("m", task) for task in "abc")), results], m=[dispatch("w"), results])
    )
    boss = member("boss", agents=[member("m", agents=[member("w")])], limits=Limits(depth=1, children=2))
    text = (await boss.run("Go")).output
    assert (text.count("at most 1 deep"), text.count("at most 2 sub-agents")) == (2, 1)


async def test_own_code_can_dispatch_only_from_an_idempotent_tool(model):
    async def count(context: Context) -> int:
        return sum((await context.dispatch(member("w", output=list[int]), "Count.")).output)

    model(by_agent(boss=[calls(call("safe"), call("count")), results], w=["[1, 2]"]))
    text = (await member("boss", tools=[tool(name="safe", idempotent=True)(count), count]).run("Go")).output
    assert text.startswith("3 | ")
    assert "idempotent=True" in text


async def test_a_pipeline_stops_at_a_stage_that_is_not_done_and_resumes_there(model):
    long = "x" * 100_000
    wire = model(long, error(401), lambda seen: str(len(seen.prompt)), lambda seen: f"<{seen.prompt}>")
    line = Agent(pipeline=[member("a"), member("b"), member("c")])
    failed = await line.run("Go")
    assert (failed.name, failed.reason, failed.agent) == ("failed", "auth", "agent")
    assert failed.detail.startswith("In agent b: ")
    assert (await line.resume(failed.run)).output == "<100000>"
    assert [seen.system[0] for seen in wire.seen] == list("abbc")


async def test_a_review_sends_a_pipelines_answer_back_to_its_last_stage(model):
    wire = model("Facts.", "Draft.", "Better.")
    line = Agent(pipeline=[member("a"), member("b")], review=lambda text: text == "Draft.")
    [request] = (await line.run("Go")).requests
    assert (await line.resume(await Runs().review(request.id, "retry", "Shorter."))).output == "Better."
    assert all(text in wire.seen[2].prompt for text in ("Facts.", "Draft.", "Shorter."))


PAIR = [member("writer"), member("critic")]


async def test_peers_end_on_the_accept_tool_and_never_on_prose(model):
    wire = model("One.", "I accept.", "Two.", call("accept"))
    pair = Agent(peers=Peers(PAIR, rounds=1, accept="critic"))
    limited = await pair.run("Write.")
    assert (limited.name, limited.reason, limited.partial) == ("limit", "rounds", "One.")
    assert (
        await replace(pair, peers=Peers(PAIR, rounds=2, accept="critic")).resume(limited.run)
    ).output == "Two."
    assert [seen.tools for seen in wire.seen] == [[], ["accept"]] * 2
    assert "critic wrote:\n> I accept." in wire.seen[2].prompt


async def test_peers_can_end_on_a_check(model):
    wire = model("One.", "More.", "Two.", "Good.")
    pair = Agent(peers=Peers(PAIR), done_when=lambda text: text == "Two." or "Count higher.")
    assert (await pair.run("Write.")).output == "Two."
    assert "Count higher." in wire.seen[2].prompt


def test_peers_need_an_end_condition():
    with pytest.raises(ConfigError, match="a way to end"):
        Agent(peers=Peers(PAIR))


async def test_a_pipeline_can_be_dispatched_to(model):
    model(by_agent(boss=[dispatch("line"), results], a=["A"], b=[lambda seen: seen.prompt + "B"]))
    line = Agent(name="line", pipeline=[member("a"), member("b")])
    assert (await member("boss", agents=[line]).run("Go")).output == "AB"


async def test_an_accept_ends_only_its_own_peers(model):
    model(by_agent(boss=[dispatch("pair"), "Mine."], writer=["Draft."], critic=[call("accept")]))
    pair = Agent(name="pair", peers=Peers(PAIR, accept="critic"))
    outcome = await member("boss", agents=[pair], review="always").run("Go")
    assert [(request.kind, request.text) for request in getattr(outcome, "requests", ())] == [
        ("review", "Mine.")
    ]


def test_the_peer_that_accepts_needs_a_model():
    with pytest.raises(ConfigError, match="no model"):
        Agent(peers=Peers([member("writer"), Agent(name="line", pipeline=PAIR)], accept="line"))


async def test_a_child_works_in_its_own_workspace_if_it_has_one(model, tmp_path):
    def where(context: Context) -> str:
        return context.workspace.name

    (own := tmp_path / "own").mkdir()
    script = [call("where"), results]
    model(by_agent(boss=[calls(dispatch("a"), dispatch("b")), results], a=script, b=script))
    team = [member("a", tools=[where], workspace=own), member("b", tools=[where])]
    outcome = await member("boss", agents=team, workspace=tmp_path).run("Go")
    assert outcome.output == f"own | {tmp_path.name}"


async def test_a_childs_secret_is_kept_out_of_its_parents_journal(model):
    wire = model("Done.")
    boss = member("boss", agents=[member("w", secrets=["hunter2-hunter2"])])
    outcome = await boss.run("Use hunter2-hunter2", labels={"key": "hunter2-hunter2"})
    assert "hunter2" not in f"{await Runs().events(outcome.run)} {wire.requests}"


async def test_a_run_id_cannot_take_over_another_agents_run_or_a_child(model, pay, paid):
    model(by_agent(boss=[dispatch("w")], w=[call("pay", to="a"), "Paid."]))
    worker = member("w", tools=[pay])
    waiting = await member("boss", agents=[worker], permissions={"ask": ["pay"]}).run("Go")
    for run in (waiting.requests[0].run, waiting.run):
        with pytest.raises(ConfigError, match="belongs to"):
            await worker.run("Go", run_id=run)
    assert (paid, await Runs().inbox()) == ([], list(waiting.requests))


async def test_own_code_cannot_dispatch_an_empty_task(model):
    @tool(idempotent=True)
    async def delegate(context: Context) -> None:
        await context.dispatch(member("w"), " ")

    model(by_agent(boss=[call("delegate"), results], w=["What?"]))
    assert "task" in (await member("boss", tools=[delegate]).run("Go")).output
