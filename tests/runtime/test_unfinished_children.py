"""Work that a sub-agent has done is never done again because its parent forgot it."""

import asyncio
import itertools

import pytest
from runtime.kit import by_agent, dispatch, member, results
from support.wire import call, calls, error, say

from treadle import Agent, Context, Done, Limits, Peers, Runs, tool
from treadle.testing import replay

PAY = call("pay", to="ann")


@pytest.fixture(autouse=True)
def no_retries(monkeypatch, own_environment):
    monkeypatch.setenv("TREADLE_RETRIES", "0")


def fails(times, then="Paid.", fault=None):
    count = itertools.count()
    return lambda seen: (fault or error(503)) if next(count) < times else then


async def replays(outcome, agent, **options):
    return (await replay(outcome.run, agent, **options)).difference is None


async def test_a_child_that_lost_its_model_goes_on_where_it_stopped(model, pay, paid):
    wire = model(by_agent(boss=[dispatch("w"), dispatch("w"), results], w=[PAY, fails(1)]))
    boss = member("boss", agents=[member("w", tools=[pay])])
    outcome = await boss.run("Go")
    failure, answer = wire.seen[-1].results
    assert (paid, answer, len(await Runs().store.descendants(outcome.run))) == (["ann"], "Paid.", 1)
    assert 'w: pay {"to": "ann"} (ok: Paid ann.)' in failure
    assert outcome.usage.input_tokens == sum(seen.tokens for seen in wire.seen) - wire.seen[2].tokens
    assert await replays(outcome, boss)


async def test_a_task_that_was_finished_and_is_given_again_is_done_again(model, pay, paid):
    model(by_agent(boss=[dispatch("w"), dispatch("w"), dispatch("w"), "Twice."], w=[PAY, fails(1)]))
    assert (await member("boss", agents=[member("w", tools=[pay])]).run("Go")).output == "Twice."
    assert paid == ["ann", "ann"]


async def test_a_grandchild_goes_on_too_and_the_root_is_told_of_it(model, pay, paid):
    wire = model(
        by_agent(boss=[dispatch("m"), dispatch("m"), results], m=[dispatch("w"), fails(1)], w=[PAY, "Yes."])
    )
    await member("boss", agents=[member("m", agents=[member("w", tools=[pay])])]).run("Go")
    assert (paid, "pay" in wire.seen[-1].results[0], wire.seen[-1].results[1]) == (["ann"], True, "Paid.")


@pytest.mark.parametrize(
    "stop", [call("give_up", reason="No."), say("No.", stop="refused"), say("Hm.", stop="NEW"), call("nope")]
)
async def test_a_child_that_came_to_an_end_is_told_to_go_on(model, pay, paid, stop):
    def work(seen):
        if "given this task again" in " ".join(seen.said):
            return "Paid."
        return "So far." if not seen.may_call else stop if seen.results else PAY

    wire = model(by_agent(boss=[dispatch("w"), dispatch("w"), results], w=[work]))
    boss = member("boss", agents=[member("w", tools=[pay, "give_up"], limits=Limits(turns=2))])
    outcome = await boss.run("Go")
    assert (paid, wire.seen[-1].results[1]) == (["ann"], "Paid.")
    assert await replays(outcome, boss)


@pytest.mark.parametrize("again", [dispatch("w", "Please work."), PAY], ids=["reworded", "by the parent"])
async def test_what_an_unfinished_child_did_is_not_done_by_another_unasked(model, pay, paid, again):
    model(by_agent(boss=[dispatch("w"), again], w=[PAY, fails(1)]))
    [request] = (await member("boss", tools=[pay], agents=[member("w", tools=[pay])]).run("Go")).requests
    assert (paid, request.kind, "sub-agent made this call" in request.text) == (["ann"], "uncertain", True)


async def test_siblings_with_work_of_their_own_are_not_held_up_by_one_that_failed(model, pay, paid):
    async def after_a(context: Context) -> str:
        runs = Runs()
        while not any(
            each.outcome for each in await runs.store.descendants((await runs.get(context.run)).root)
        ):
            await asyncio.sleep(0.01)
        return "Now."

    model(
        by_agent(
            boss=[calls(dispatch("a"), dispatch("b")), "Done."],
            a=[PAY, error(503)],
            b=[call("after_a"), PAY, "B"],
        )
    )
    team = [member("a", tools=[pay]), member("b", tools=[pay, after_a])]
    assert ((await member("boss", agents=team).run("Go")).name, paid) == ("done", ["ann", "ann"])


async def test_a_child_goes_on_after_its_parent_has_answered_and_been_asked_again(model, pay, paid):
    model(by_agent(boss=[dispatch("w"), "It failed.", dispatch("w"), "Done."], w=[PAY, fails(1)]))
    boss = member("boss", agents=[member("w", tools=[pay])])
    assert ((await boss.send((await boss.run("Go")).run, "Try again.")).output, paid) == ("Done.", ["ann"])


async def test_after_a_cancel_and_a_message_the_parent_is_told_and_the_child_goes_on(model, pay, paid):
    wire = model(
        by_agent(
            boss=[dispatch("w"), dispatch("w"), results], w=[PAY, fails(1, fault=say("").but(cut="hang"))]
        )
    )
    boss = member("boss", agents=[member("w", tools=[pay])])
    task = asyncio.create_task(boss.run("Go", run_id="r1"))
    while len(wire.seen) < 3:
        await asyncio.sleep(0.01)
    await Runs().cancel("r1")
    await task
    outcome = await boss.send("r1", "Go on.")
    assert (paid, "Paid ann." in outcome.output, outcome.output.endswith("| Paid.")) == (["ann"], True, True)
    assert await replays(outcome, boss)


def paying_whoever(fault):
    return [
        lambda seen: call("pay", to=seen.prompt),
        lambda seen: fault(seen) if seen.prompt == "b" else "Paid.",
    ]


@pytest.mark.parametrize("names", [["a", "b", "c"], ["b"]], ids=["all", "only the one that failed"])
async def test_a_tool_that_is_called_again_finds_its_children(model, pay, paid, names):
    worker = member("w", tools=[pay])

    @tool(idempotent=True)
    async def pay_all(names: list[str], context: Context) -> list[str]:
        return [
            each.name for each in await asyncio.gather(*(context.dispatch(worker, name) for name in names))
        ]

    first, again = call("pay_all", names=["a", "b", "c"]), call("pay_all", names=names)
    wire = model(by_agent(boss=[first, again, "Done."], w=paying_whoever(fails(1))))
    boss = member("boss", tools=[pay_all])
    outcome = await boss.run("Go")
    assert (sorted(paid), "failed" in wire.seen[-1].results[1]) == (["a", "b", "c"], False)
    assert await replays(outcome, boss, live_tools=True)


async def test_a_tool_that_fails_after_its_child_is_done_does_not_lose_that_work(model, pay, paid):
    attempts = itertools.count()

    @tool(idempotent=True)
    async def settle(context: Context) -> str:
        outcome = await context.dispatch(member("w", tools=[pay]), "Work.")
        return str(1 / next(attempts)) + outcome.output

    wire = model(by_agent(boss=[call("settle"), call("settle"), "Done."], w=[PAY, "Paid."]))
    await member("boss", tools=[settle]).run("Go")
    assert (paid, "Paid ann." in wire.seen[-1].results[0], wire.seen[-1].results[1]) == (
        ["ann"],
        True,
        "1.0Paid.",
    )


async def test_a_tools_own_retry_has_the_child_go_on(model, pay, paid):
    @tool(idempotent=True)
    async def insist(context: Context) -> str:
        while not isinstance(outcome := await context.dispatch(member("w", tools=[pay]), "Work."), Done):
            pass
        return outcome.output

    model(by_agent(boss=[call("insist"), results], w=[PAY, fails(2)]))
    assert ((await member("boss", tools=[insist]).run("Go")).output, paid) == ("Paid.", ["ann"])


async def test_a_stage_that_has_acted_gets_the_reviewers_note_and_does_not_start_afresh(model, pay, paid):
    wire = model(by_agent(a=["Facts."], b=[PAY, "Draft.", "Better."]))
    line = Agent(pipeline=[member("a"), member("b", tools=[pay])], review=lambda text: text == "Draft.")
    [request] = (await line.run("Go")).requests
    outcome = await line.resume(await Runs().review(request.id, "retry", "Shorter."))
    assert (outcome.output, paid, "Shorter." in wire.seen[-1].last.text) == ("Better.", ["ann"], True)
    assert await replays(outcome, line)


async def test_a_message_to_a_waiting_pipeline_does_not_make_a_stage_act_again(model, pay, paid):
    model(by_agent(a=[PAY, "Paid.", lambda seen: seen.last.text], b=[lambda seen: seen.prompt]))
    line = Agent(pipeline=[member("a", tools=[pay]), member("b")], review="always")
    [request] = (await line.send((await line.run("Go")).run, "In French.")).requests
    assert (request.text, paid) == ("Go\n\nIn French.", ["ann"])


async def test_a_peer_is_told_what_it_did_in_earlier_rounds(model, pay, paid):
    def write(seen):
        return "Draft." if seen.results or "Paid ann." in " ".join(seen.said) else PAY

    model(by_agent(writer=[write], critic=["Again."]))
    pair = Agent(peers=Peers([member("writer", tools=[pay]), member("critic")], rounds=3))
    outcome = await pair.run("Go")
    assert (outcome.reason, paid) == ("rounds", ["ann"])
    assert await replays(outcome, pair)


@pytest.mark.parametrize("fault", [error(503), say("No.", stop="refused")])
async def test_a_message_to_a_pipeline_that_broke_off_does_not_make_a_stage_act_again(
    model, pay, paid, fault
):
    model(by_agent(a=[PAY, "Paid."], b=[fails(1, "Told.", fault)]))
    line = Agent(pipeline=[member("a", tools=[pay]), member("b")])
    outcome = await line.send((await line.run("Go")).run, "Go on.")
    assert (outcome.output, paid, await replays(outcome, line)) == ("Told.", ["ann"], True)
    assert ((await line.send(outcome.run, "Now the next.")).output, paid) == ("Told.", ["ann", "ann"])


async def test_a_parent_may_look_again_at_what_its_unfinished_child_looked_at(model, tmp_path):
    look = call("shell", command="ls | wc -l")
    model(by_agent(boss=[dispatch("w"), look, "Done."], w=[look, error(503)]))
    options = {"tools": ["shell"], "permissions": {"allow": ["shell"]}}
    boss = member("boss", agents=[member("w", **options)], workspace=tmp_path, **options)
    assert (await boss.run("Go")).name == "done"


async def test_a_message_to_peers_that_broke_off_does_not_make_one_act_again(model, pay, paid):
    model(by_agent(writer=[PAY, "Draft."], critic=[fails(1, call("accept"))]))
    pair = Agent(peers=Peers([member("writer", tools=[pay]), member("critic")], accept="critic"))
    outcome = await pair.send((await pair.run("Go")).run, "Go on.")
    assert (outcome.output, paid, await replays(outcome, pair)) == ("Draft.", ["ann"], True)
