"""`Agent.map`: many runs under one budget."""

import asyncio
from dataclasses import dataclass, replace

import pytest
from support.postgres import postgres, postgres_url  # noqa: F401

from treadle import Agent, ConfigError, Context, Limits, ModelError, Runs
from treadle.core.messages import Reply, Text, Usage, User, text_of
from treadle.testing import ScriptedModel, call, replay


class Model:
    """Echoes its prompt, or pays whom that names. Each reply costs a dollar."""

    name, priced = "echo", True

    def __init__(self):
        self.heard, self.at_once, self.most_at_once, self.is_down = [], 0, 0, True

    async def reply(self, view, emit):
        prompt = text_of(view.messages[0].content).splitlines()[0]
        self.heard.append(prompt)
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        await asyncio.sleep(0.02 if prompt == "0" else 0.005)
        self.at_once -= 1
        if prompt == "fail" and self.is_down:
            raise ModelError("It is down.")
        if prompt.startswith("pay ") and all(isinstance(each, User) for each in view.messages):
            return Reply((call("pay", to=prompt[4:]),), "tools", Usage(10, 10, cost=1.0))
        return Reply((Text(prompt),), "end", Usage(10, 10, cost=1.0))


def names(outcomes):
    return [each.name for each in outcomes]


@dataclass
class Sum:
    n: int


async def test_outcomes_are_typed_and_in_order_and_only_so_many_run_at_once():
    outcomes = await Agent(model := Model()).map(map(str, range(12)), concurrency=3)
    assert ([each.output for each in outcomes], model.most_at_once) == ([*map(str, range(12))], 3)
    agent = Agent(ScriptedModel('{"n": 1}'), output=Sum)
    for _ in range(2):  # the second comes from the store
        assert [each.output for each in await agent.map(["One"], batch="sums")] == [Sum(1)]
    assert await agent.map([]) == []


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_a_failure_or_an_approval_holds_up_no_row_and_the_same_call_goes_on(
    request, database, pay, paid
):
    runs = Runs(request.getfixturevalue("postgres_url") if database == "postgresql" else None)
    agent = Agent(model := Model(), tools=[pay], permissions={"ask": ["pay(bo)"]})
    prompts = ["pay bo", "fail", "pay ann", "pay ann"]
    first = await agent.map(prompts, concurrency=1, store=runs.store)
    assert (names(first), paid) == (["waiting", "failed", "done", "done"], ["ann", "ann"])
    await runs.approve(first[0].requests[0].id)
    model.is_down = False
    second = await agent.map(prompts, store=runs.store)
    assert (names(second), paid) == (["done"] * 4, ["ann", "ann", "bo"])
    assert [each.run for each in second] == [each.run for each in first]
    third = await agent.map(prompts, store=runs.store)
    assert not {each.run for each in third} & {each.run for each in first}
    runs.store.close()


async def test_an_unfinished_batch_is_not_taken_for_anothers():
    agent, prompts = Agent(Model()), ["Hello", "fail"]
    others = [{"deps": {"user": 1}}, {"deps": {"user": 2}}, {"scope": "a"}, {"labels": {"user": "1"}}, {}]
    firsts = [(await agent.map(prompts, **each))[0] for each in others]
    firsts += [(await replace(agent, instructions="Be brief.").map(prompts))[0]]
    firsts += [(await agent.map(prompts, batch="b", labels={"user": user}))[0] for user in "12"]
    assert len({each.run for each in firsts}) == 8


@pytest.mark.parametrize("permissions", [{}, {"ask": ["pay"]}])
async def test_a_change_to_an_unfinished_batch_does_not_pay_twice(pay, paid, permissions):
    agent = Agent(Model(), tools=[pay], permissions=permissions)
    await agent.map(["pay ann", "fail"], batch="may")
    for changed, prompts in (
        (agent, ["Hi", "pay ann"]),
        (replace(agent, instructions="Hm."), ["a", "pay ann"]),
    ):
        with pytest.raises(ConfigError, match=r"prompts\[1\] has already run.*batch='may'"):
            await changed.map(prompts)
    assert len(await Runs().list()) == 2
    assert names(await agent.map(["fail", "Hi"])) == ["failed", "done"]  # neither has had an effect
    assert len(await agent.map(["pay ann"], labels={"user": "another"})) == 1


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_a_row_that_is_resumed_by_itself_is_held_to_the_batchs_budget(request, database, pay):
    runs = Runs(request.getfixturevalue("postgres_url") if database == "postgresql" else None)
    agent = Agent(model := Model(), tools=[pay], permissions={"ask": ["pay"]})
    prompts, resumed = [f"pay {n}" for n in range(4)], []
    for parked in await agent.map(prompts, limits=Limits(cost=6), store=runs.store):
        resumed.append(await agent.resume(await runs.approve(parked.requests[0].id), store=runs.store))
    assert (names(resumed), len(model.heard)) == (["done", "done", "limit", "limit"], 6)
    assert (await replay(resumed[-1].run, agent, store=runs.store)).matches
    assert names(await agent.map(prompts, limits=Limits(cost=9), store=runs.store)) == ["done"] * 4
    runs.store.close()


async def test_a_named_batch_runs_each_prompt_once_wherever_it_stands():
    agent = Agent(model := Model())
    await agent.map(["a", "b"], batch="letters")
    assert [each.output for each in await agent.map(["c", "b", "a", "a"], batch="letters")] == [*"cbaa"]
    assert sorted(model.heard) == [*"aabc"]


async def test_two_attempts_at_once_drive_each_row_once(pay, paid):
    agent, prompts = Agent(Model(), tools=[pay]), [f"pay {n}" for n in range(6)]
    one, two = await asyncio.gather(*(agent.map(prompts, batch="pay") for _ in range(2)))
    assert (one, sorted(paid)) == (two, [*"012345"])


@pytest.mark.parametrize(("name", "unit"), [("cost", 1), ("tokens", 20)])
async def test_the_budget_is_shared_and_is_not_renewed_by_going_on(pay, name, unit):
    agent, prompts = Agent(model := Model(), tools=[pay]), [f"pay {n}" for n in range(20)]
    for most in (5, 5, 13):
        outcomes = await agent.map(prompts, limits=Limits(**{name: most * unit}))
        assert len(model.heard) == sum(each.usage.cost for each in outcomes) == most
        assert {each.reason for each in outcomes if each.name != "done"} == {name}
    assert (outcomes[-1].run, "not started" in outcomes[-1].detail) == ("", True)
    assert (names(await agent.map(prompts)), len(model.heard)) == (["done"] * 20, 40)


async def test_no_row_starts_after_the_time_limit():
    outcomes = await Agent(Model()).map(["0", "1"], concurrency=1, limits=Limits(time=0.015))
    assert (outcomes[1].reason, outcomes[1].run) == ("time", "")


async def test_an_error_in_the_users_code_fails_only_its_row():
    def instructions(context):
        return f"Row {1 / (int(context.labels['row']) - 2)}"

    assert names(await Agent(Model(), instructions=instructions).map([*"abc"])) == ["done", "failed", "done"]


@pytest.mark.parametrize(
    ("prompts", "options", "why"),
    [
        ("Hello", {}, "a list of prompts"),
        (["a", " "], {}, r"prompts\[1\]: The prompt is empty"),
        (["a"], {"concurrency": 0}, "from 1"),
        (["a"], {"limits": Limits(turns=3)}, "Put 'turns' in the agent's"),
        (["a"], {"limits": Limits(cost=1)}, "price of .* is unknown"),
        (["a"], {"batch": ""}, "1 to 200"),
    ],
)
async def test_a_mistake_is_an_error_before_any_run_starts(wire, prompts, options, why):
    with pytest.raises(ConfigError, match=why):
        await Agent("openai:unpriced").map(prompts, **options)
    assert await Runs().list() == []


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_rows_that_are_driven_apart_see_what_the_others_spend_meanwhile(request, database):
    runs = Runs(request.getfixturevalue("postgres_url") if database == "postgresql" else None)
    turns, reached, may_go_on = [], asyncio.Event(), asyncio.Event()

    async def start() -> str:
        return "Started."

    async def work(context: Context) -> str:
        if context.labels["row"] == "1":
            reached.set()
            await may_go_on.wait()
        return str(len(turns))

    def reply(view):
        turns.append(view)
        return Reply((call("work" if view.messages[1:] else "start"),), "tools", Usage(5, 5))

    agent = Agent(ScriptedModel(*[reply] * 20), tools=[start, work], permissions={"ask": ["start"]})
    parked = await agent.map(["a", "b"], limits=Limits(tokens=60), store=runs.store)
    one, two = [await runs.approve(each.requests[0].id) for each in parked]
    slow = asyncio.create_task(agent.resume(one, store=runs.store))
    await reached.wait()
    quick = await agent.resume(two, store=runs.store)
    may_go_on.set()
    assert (names([await slow, quick]), len(turns)) == (["limit", "limit"], 6)
    runs.store.close()
