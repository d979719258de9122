"""A batch with many approvals costs little for each, however they are decided."""

import asyncio

import pytest

from treadle import Agent, Decision, Limits, Mask, Runs
from treadle import events as e
from treadle.testing import ScriptedModel, call, replay

CARD = "4111 1111 1111 1111"


def payer(count, paid, **options):
    def pay(n: int) -> str:
        paid.append(n)
        return "Paid."

    model = ScriptedModel([call("pay", n=n) for n in range(count)], "Done.")
    return Agent(model, tools=[pay], **{"permissions": {"ask": ["pay"]}} | options)


def counted(monkeypatch, name):
    """The arguments of each call to this method of the store."""
    store, seen = Runs().store, []
    method = getattr(type(store), name)
    monkeypatch.setattr(type(store), name, lambda *args, **more: seen.append(args) or method(*args, **more))
    return seen


async def test_quick_approvals_in_place_share_their_commits(monkeypatch):
    monkeypatch.setattr("treadle.runtime.driver.GATHER_TIME", 60)
    appends, paid = counted(monkeypatch, "append"), []

    async def ask(request):
        return Decision("deny" if request.arguments["n"] == 7 else "approve")

    assert (await payer(60, paid).run("Pay.", ask=ask)).output == "Done."
    assert sorted(paid) == [n for n in range(60) if n != 7]
    assert sum(any(isinstance(event, e.Decided) for event in each[3]) for each in appends) == 1


async def test_an_approval_counts_though_the_next_request_is_left_to_expire():
    async def ask(request):
        return Decision("approve") if request.arguments["n"] == 0 else await asyncio.Future()

    await payer(2, paid := [], limits=Limits(wait_time=0.5)).run("Pay.", ask=ask)
    assert paid == [0]


async def test_deciding_one_at_a_time_gates_each_call_only_at_the_start_and_the_end():
    outcome = await (agent := payer(12, paid := [])).run("Pay.")
    for request in outcome.requests:
        outcome = await agent.resume(await Runs().approve(request.id))
    assert (outcome.output, sorted(paid)) == ("Done.", [*range(12)])
    assert sum(isinstance(event, e.Gated) for event in await Runs().events(outcome.run)) == 24
    assert (await replay(outcome.run, agent)).matches


@pytest.mark.parametrize("changes_at", [1, 2])
async def test_an_early_approval_still_meets_the_policy_of_the_day_that_it_runs(changes_at):
    verdicts = {}
    agent = payer(3, paid := [], permissions={}, policy=lambda tool, given: verdicts.get(given["n"], "ask"))
    for number, request in enumerate((await agent.run("Pay.")).requests):
        verdicts |= {0: "deny"} if number == changes_at else {}
        await agent.resume(await Runs().approve(request.id))
    assert sorted(paid) == [1, 2]


async def test_a_decision_in_place_is_masked_once_and_before_the_store_has_it(monkeypatch):
    class Tag:
        def on_message(self, text, context):
            return f"{text}!"

    async def ask(request):
        return Decision("deny", f"Not {CARD}")

    posts = counted(monkeypatch, "post")
    outcome = await payer(1, [], middleware=[Mask(), Tag()]).run("Pay.", ask=ask)
    [decided] = [each for each in await Runs().events(outcome.run) if isinstance(each, e.Decided)]
    assert [each.decision.text for each in (decided, posts[0][1][outcome.run])] == ["Not [card]!"] * 2


async def test_a_long_reason_from_elsewhere_is_not_kept_once_a_driver_has_masked_it():
    runs, agent = Runs(), payer(1, [], middleware=[Mask()])
    [request] = (await agent.run("Pay.")).requests
    await agent.resume(await runs.deny(request.id, f"{CARD} " + "No. " * 1000))
    await runs.store.wipe()
    assert not [path for path in runs.store.files if path.is_file() and CARD.encode() in path.read_bytes()]
