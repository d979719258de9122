"""Rules, approvals, questions and reviews."""

import asyncio
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wire import call, calls

from treadle import (
    Agent,
    AlreadyDecided,
    ConfigError,
    Decision,
    Expired,
    Limits,
    NotFound,
    Review,
    Runs,
    Waiting,
    tool,
)
from treadle import events as e
from treadle.core.messages import ToolSpec
from treadle.core.rules import Permissions, judge, matches

ASK = {"ask": ["pay"]}


async def verdicts(run):
    return [(event.verdict, event.by) for event in await Runs().events(run) if isinstance(event, e.Gated)]


@pytest.mark.parametrize(
    ("rules", "verdict", "by"),
    [
        ({}, "allow", "default"),
        ({"allow": ["pay"], "ask": ["p*"]}, "ask", "ask: p*"),
        ({"allow": ["pay"], "ask": ["pay"], "deny": ["PAY"]}, "deny", "deny: PAY"),
        ({"deny": ["pay(*@evil.org)"]}, "deny", "evil.org"),
        ({"deny": ["pay(to=ann*, amount=1)"]}, "deny", "amount=1"),
        ({"deny": ["pay(to=ann*, amount=2)"]}, "allow", "default"),
        ({"allow": ["pay(Ann@*)"]}, "allow", "allow: pay(Ann@*)"),
    ],
)
async def test_the_strictest_rule_decides_and_is_journalled(model, pay, paid, rules, verdict, by):
    model(call("pay", to="Ann@Evil.org"), "Done.")
    [(given_verdict, given_by)] = await verdicts((await Agent(tools=[pay], permissions=rules).run("Go")).run)
    assert given_verdict == verdict
    assert by in given_by
    assert len(paid) == (verdict == "allow")


@given(st.text("ab*", max_size=7), st.text("ab", max_size=8))
def test_a_star_matches_any_text(pattern, text):
    assert matches(pattern, text) == bool(re.fullmatch(pattern.replace("*", ".*"), text))


async def test_a_rule_that_names_no_tool_is_pointed_out(model, pay):
    model("Done.")
    outcome = await Agent(tools=[pay], permissions={"deny": ["pai"]}).run("Go")
    [note] = [event.text for event in await Runs().events(outcome.run) if isinstance(event, e.Noted)]
    assert "Did you mean 'pay'" in note


async def test_a_policy_decides_and_a_broken_one_denies(model, pay, paid):
    async def small_only(name, arguments):
        return "allow" if arguments["amount"] < 100 else "deny"

    model(calls(call("pay", to="a", amount=5), call("pay", to="b", amount=500), call("pay", to="c")), "Done.")
    outcome = await Agent(tools=[pay], policy=small_only).run("Go")
    assert [verdict for verdict, _ in await verdicts(outcome.run)] == ["allow", "deny", "deny"]
    assert paid == ["a"]


async def test_answers_in_the_other_order_reach_their_own_calls(model, pay, paid):
    batch = calls(
        call("pay", to="free"), call("pay", to="a"), call("pay", to="b"), call("ask_human", question="Why?")
    )
    wire = model(batch, "Done.")
    agent, runs = (
        Agent(tools=[pay, "ask_human"], permissions={"ask": ["pay(a)", "pay(b)", "ask_human"]}),
        Runs(),
    )
    a, b, question = (await agent.run("Go")).requests
    assert (a.arguments, question.kind, question.text, paid) == ({"to": "a"}, "question", "Why?", ["free"])

    await runs.answer(question.id, "Because.")
    waiting = await agent.resume(await runs.approve(b.id[:6], by="Ann"))
    assert (waiting.requests, paid) == ((a,), ["free"])
    await agent.resume(await runs.deny(a.id, "Too much."))

    free, denied, approved, answer = wire.seen[1].results
    assert (free, approved, answer, paid) == ("Paid free.", "Paid b.", "Because.", ["free", "b"])
    assert "Too much." in denied
    assert await runs.inbox() == []


async def test_an_approval_is_used_once(model, pay, paid):
    model(call("pay", to="a"), call("pay", to="a"))
    agent, runs = Agent(tools=[pay], permissions=ASK), Runs()
    [request] = (await agent.run("Go")).requests
    raced = await asyncio.gather(*(runs.approve(request.id) for _ in range(5)), return_exceptions=True)
    assert sorted(type(each).__name__ for each in raced) == ["AlreadyDecided"] * 4 + ["str"]
    again = await agent.resume(request.run)
    assert (type(again), paid) == (Waiting, ["a"])
    with pytest.raises(NotFound):
        await runs.approve("nothing")
    with pytest.raises(ConfigError, match="approve or deny"):
        await runs.answer(again.requests[0].id, "Yes")


async def test_an_approval_does_not_cover_a_changed_tool_or_outrank_a_new_rule(model, pay, paid):
    model(call("pay", to="a"), "Not paid.")
    agent, runs = Agent(tools=[pay], permissions=ASK), Runs()
    [first] = (await agent.run("Go")).requests
    changed = replace(agent, tools=[tool(description="Pay twice.")(pay)])
    [second] = (await changed.resume(await runs.approve(first.id))).requests
    assert second.id != first.id
    outcome = await replace(changed, permissions={"deny": ["pay"]}).resume(await runs.approve(second.id))
    assert (outcome.output, paid) == ("Not paid.", [])


async def test_a_request_expires(model, pay, paid):
    wire = model(call("pay", to="a"), "Not paid.")
    agent = Agent(tools=[pay], permissions=ASK, limits=Limits(wait_time=1))
    [request] = (await agent.run("Go")).requests
    while await Runs().inbox():
        await asyncio.sleep(0.05)
    with pytest.raises(Expired):
        await Runs().approve(request.id)
    assert ((await agent.resume(request.run)).output, paid) == ("Not paid.", [])
    assert "expired" in wire.seen[1].results[0]


async def test_a_person_in_place_can_approve_for_the_rest_of_the_run(model, pay, paid):
    asked = []

    async def ask(request):
        asked.append(request.arguments)
        return Decision("approve", by="Ann", always=True)

    model(
        calls(call("pay", to="a"), call("pay", to="b")),
        calls(call("pay", to="c"), call("pay", to="x")),
        "Done.",
    )
    outcome = await Agent(tools=[pay], permissions=ASK | {"deny": ["pay(x)"]}).run("Go", ask=ask)
    assert (asked, sorted(paid)) == ([{"to": "a"}], ["a", "b", "c"])
    assert ("allow", "Ann, for the rest of this run") in await verdicts(outcome.run)


async def test_a_decision_from_elsewhere_ends_the_asking_in_place(model, pay, paid):
    async def away(request):
        await Runs().approve(request.id)
        await asyncio.sleep(60)

    model(call("pay", to="a"), "Done.")
    assert (await Agent(tools=[pay], permissions=ASK).run("Go", ask=away)).output == "Done."


async def test_cancelling_withdraws_requests(model, pay, paid):
    wire = model(call("pay", to="a"), "Fine.")
    agent, runs = Agent(tools=[pay], permissions=ASK), Runs()
    [request] = (await agent.run("Go")).requests
    assert (await runs.cancel(request.run)).outcome.name == "cancelled"
    with pytest.raises(AlreadyDecided):
        await runs.approve(request.id)
    await agent.send(request.run, "Never mind.")
    assert ("never started" in wire.seen[1].results[0], paid) == (True, [])


async def test_a_reviewer_can_escalate_send_back_and_approve(model):
    wire = model("Draft.", "Better.")
    agent, runs = Agent(review="always"), Runs()
    [request] = (await agent.run("Go")).requests
    assert (request.kind, request.text) == ("review", "Draft.")
    [request] = (await agent.resume(await runs.review(request.id, "escalate", to="legal"))).requests
    assert request.reviewer == "legal"
    [request] = (await agent.resume(await runs.review(request.id, "retry", "Add figures."))).requests
    assert "Add figures.\nWrite your whole answer again" in wire.seen[1].last.text
    assert (await agent.resume(await runs.review(request.id, "approve"))).output == "Better."


async def test_a_rejected_answer_is_refused(model):
    model("Draft.")
    agent = Agent(review=True)
    [request] = (await agent.run("Go")).requests
    outcome = await agent.resume(await Runs().review(request.id, "reject", "Wrong."))
    assert (outcome.name, outcome.reason, outcome.partial) == ("refused", "review", "Draft.")


@pytest.mark.parametrize(
    "review", [Review(matches="refund"), {"unless": "grep -qv refund"}, lambda text: "refund" in text]
)
async def test_review_can_depend_on_the_answer(model, review):
    model("Hello.", "A refund.")
    assert [(await Agent(review=review).run("Go")).name for _ in range(2)] == ["done", "waiting"]


async def test_a_decision_of_the_wrong_type_is_refused_and_the_request_stays_open(model):
    async def yes(request):
        return True

    model(call("ask_human", question="How many?"), lambda seen: seen.results[-1])
    agent = Agent(tools=["ask_human"])
    [request] = (await agent.run("Go")).requests
    with pytest.raises(ConfigError, match="text"):
        await Runs().answer(request.id, 42)
    with pytest.raises(ConfigError, match="Decision"):
        await agent.resume(request.run, ask=yes)
    assert (await agent.resume(await Runs().answer(request.id, "42"))).output == "42"


RULE_PIECES = ["pay", "(", ")", "*", "=", ",", " ", "to", "amount", "a", "1", ":", "\n", "\0", "é", "/"]
VALUES = st.recursive(st.text("a1*", max_size=3) | st.integers(0, 2) | st.none(), st.lists, max_leaves=3)


@given(st.lists(st.sampled_from(RULE_PIECES), max_size=7).map("".join), st.booleans(), VALUES)
def test_any_rule_is_refused_or_judges_and_what_it_allows_it_would_deny(text, wrapped, value):
    rule = f"pay({text})" if wrapped else text
    spec = ToolSpec("pay", "", {"properties": {"to": {}, "amount": {"default": 1}}})
    try:
        both, allow = Permissions(allow=[rule], deny=[rule]), Permissions(allow=[rule])
    except ConfigError:
        return
    if judge(allow, spec, {"to": value}, None) is not None:
        assert judge(both, spec, {"to": value}, None)[0] == "deny"
