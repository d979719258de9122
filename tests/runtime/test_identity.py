"""A run's prompt, its `deps` and its reviewer are never swapped without a word."""

import logging
from dataclasses import dataclass

import pytest
from support.wire import call

from treadle import Agent, ConfigError, Context, Runs, events, fork


class Connection:
    def __init__(self, user="app"):
        self.user = user


@dataclass
class User:
    name: str
    database: Connection | None = None


def warnings_of(updates):
    return [u.event.text for u in updates if isinstance(u.event, events.Noted) and u.event.topic == "warning"]


@pytest.mark.parametrize("first", ["Hello.", call("ask_human", question="Which?")], ids=["done", "waiting"])
@pytest.mark.parametrize(("prompt", "warned"), [("Something else.", 1), ("Go", 0)])
async def test_streaming_a_run_that_exists_ends_with_how_it_stands(model, caplog, first, prompt, warned):
    wire = model(first)
    agent = Agent(tools=["ask_human"])
    outcome = await agent.run("Go", run_id="r1")
    with caplog.at_level(logging.WARNING, "treadle"):
        updates = [update async for update in agent.stream(prompt, run_id="r1")]
    assert (updates[-1].event.outcome, len(wire.seen)) == (outcome, 1)
    assert ["was not used" in text for text in warnings_of(updates) + caplog.messages] == [True] * 2 * warned


@pytest.fixture
def seen():
    return []


@pytest.fixture
def agent(model, seen):
    def refund(context: Context) -> str:
        seen.append(context.deps)
        return "Refunded."

    model(lambda request: "Done." if request.results else call("refund"))
    return Agent(tools=[refund], permissions={"ask": ["refund"]})


async def test_a_run_that_had_deps_does_not_go_on_without_any(agent, seen):
    [request] = (await agent.run("Go", deps="ANN")).requests
    run = await Runs().approve(request.id)
    for go_on in (
        agent.resume(run),
        agent.send(run, "More."),
        agent.run("Go", run_id=run),
        fork(run, 1, agent=agent),
    ):
        with pytest.raises(ConfigError, match=r"started with deps \(str\)"):
            await go_on
    assert ((await agent.resume(run, deps="ANN")).output, seen) == ("Done.", ["ANN"])
    assert "ANN" not in str(journal := await Runs().events(run))
    assert sum(isinstance(event, events.Said) for event in journal) == 1


@pytest.mark.parametrize(
    ("first", "second", "warned"),
    [
        ("ANN", "BOB", 1),
        (User("ann"), User("bob"), 1),
        (User("ann", Connection()), User("bob", Connection()), 1),
        (User("ann", Connection()), User("ann", Connection()), 0),
        (Connection("ann"), Connection("bob"), 1),
        (None, "BOB", 1),
        (Connection(), User("ann"), 1),
        (User("ann"), User("ann"), 0),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, 0),
        (Connection(), Connection(), 0),
    ],
)
async def test_whoever_gives_a_run_other_deps_is_told(agent, seen, caplog, first, second, warned):
    [request], updates = (await agent.run("Go", deps=first)).requests, []
    await agent.resume(await Runs().approve(request.id), deps=second, watch=updates.append)
    assert (seen, len(warnings_of(updates))) == ([second], warned)
    assert caplog.messages == warnings_of(updates)


async def test_an_escalated_review_stays_with_its_reviewer_until_they_approve(model):
    model(lambda seen: f"Draft {seen.turn}.")
    agent, runs = Agent(review="always"), Runs()

    async def reviewed(request, verb, **options):
        return await agent.resume(await runs.review(request.id, verb, **options))

    [request] = (await agent.run("Go", run_id="r1")).requests
    [request] = (await reviewed(request, "escalate", to="bob")).requests
    [request] = (await reviewed(request, "retry")).requests
    assert (request.text, request.reviewer) == ("Draft 2.", "bob")
    [request] = (await reviewed(request, "escalate")).requests
    assert request.reviewer == "bob"
    assert (await fork("r1", 2, agent=agent)).requests[0].reviewer == "bob"
    assert (await agent.send("r1", "Shorter.")).requests[0].reviewer == "bob"
    await runs.cancel("r1")
    [request] = (await agent.resume("r1")).requests
    assert (await reviewed(request, "reject")).name == "refused"
    [request] = (await agent.send("r1", "The same again.")).requests
    assert request.reviewer == "bob"
    assert (await reviewed(request, "approve")).name == "done"
    assert (await agent.send("r1", "Next.")).requests[0].reviewer is None


async def test_a_draft_goes_to_its_reviewer_even_if_it_no_longer_meets_the_condition(model):
    model("We refund $5,000.", "We send $5,000 back.")
    agent = Agent(review={"matches": "refund"})
    outcome = await agent.run("Go")
    for verb in ("escalate", "retry"):
        outcome = await agent.resume(await Runs().review(outcome.requests[0].id, verb, to="bob"))
    assert [(each.text, each.reviewer) for each in outcome.requests] == [("We send $5,000 back.", "bob")]


async def test_a_stages_review_stays_with_the_reviewer_who_rejected_it(model):
    model(lambda seen: "Draft.")
    line = Agent(pipeline=[Agent(name="stage", review="always")])
    outcome = await line.run("Go")
    for verb in ("escalate", "reject"):
        outcome = await line.resume(await Runs().review(outcome.requests[0].id, verb, to="bob"))
    assert (await line.send(outcome.run, "Again.")).requests[0].reviewer == "bob"
