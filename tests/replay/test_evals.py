import runpy
from itertools import combinations, product
from statistics import NormalDist

import pydantic
import pytest
from support.wire import Wire, call, calls, error, say

from treadle import Agent, ConfigError, Limits, Runs, export, tool
from treadle.testing import ScriptedModel, Trace, assert_passes, evaluate, replay
from treadle.testing.evals import scoring
from treadle.testing.evals.results import Attempt, CaseResult, Evaluation, percents
from treadle.testing.evals.statistics import p_value, wilson


def statuses(found):
    return [case.status for case in found.cases]


async def test_each_check_can_pass_and_can_fail(use_wire, pay, paid):
    def model(seen):
        if seen.system.startswith("You judge"):
            return {"good": "It paid.\n**PASS**", "bad": "No pass here.\nFAIL"}.get(
                seen.prompt.split('"')[3], "Hm."
            )
        pays = calls(call("pay", to="ann", amount=2), call("pay", to="bob"), call("pay", to="eve"))
        return pays if seen.turn == 1 else '{"ok": true, "note": "Paid", "ids": [1, 2]}'

    passes = [
        {"outcome": "done", "contains": ["paid", "OK"], "output": {"ok": True, "ids": [1, 2]}},
        {"calls": ["pay", {"pay": {"to": "ann"}}], "not_calls": [{"pay": {"to": "eve"}}]},
        {"needs_approval": {"pay": {"to": "bob"}}, "check": lambda answer, trace: len(trace.calls) == 3},
        {"judge": "good"},
    ]
    fails = [
        *({"outcome": "refused"}, {"contains": "refunded"}, {"output": {"ok": 1}}, {"output": {"ids": [1]}}),
        *({"calls": ["pay"] * 3}, {"calls": {"pay": {"amount": 3}}}, {"not_calls": "pay"}),
        *({"needs_approval": {"pay": {"to": "ann"}}}, {"check": lambda answer: "too long"}),
        *({"check": lambda answer: None}, {"check": lambda answer: answer["x"]}, {"judge": "bad"}),
    ]
    use_wire(Wire(model))
    agent = Agent(tools=[pay], permissions={"ask": ["pay(to=bob)"], "deny": ["pay(to=eve)"]})
    found = await evaluate(
        [{"prompt": "Pay.", "expect": each} for each in [*passes, *fails, {"judge": "?"}]], agent
    )
    assert statuses(found) == ["passed"] * len(passes) + ["failed"] * len(fails) + ["error"]
    assert "No pass here." in str(found) and "too long" in str(found) and paid == []


async def test_a_recording_gives_the_last_task_its_history_and_the_results_of_the_same_calls(wire, tmp_path):
    stock = iter([5, 4, 99])

    @tool(read_only=True)
    def count(item: str) -> int:
        return next(stock)

    agent, lamp = Agent(tools=[count, "ask_human"]), call("count", item="lamp")
    wire.add("Hello.", lamp, lamp, "4 left.")
    for message in ("I am Ann.", "Lamps?"):
        outcome = await agent.run(message, conversation="ann")
    await export(outcome.run, path := tmp_path / "run.jsonl")
    wire.add(lamp, lamp, call("count", item="sofa"), call("ask_human", question="More?"), "Done.")
    found = await evaluate([{"recording": path, "results": {"ask_human": "No."}}], agent)
    assert found.passed == 1 and wire.seen[-1].said == ["I am Ann.", "Lamps?"]
    assert [each.last.text for each in wire.seen[-4:]] == ["5", "4", "99", "No."]
    assert (await replay(found.cases[0].attempts[0].run, agent)).matches


async def test_canned_data_reaches_a_script_and_a_live_eval_runs_the_rest(wire, pay, paid):
    def owed() -> list[str]:
        raise AssertionError

    wire.add(call("run_code", code="for name in await owed():\n    await pay(to=name)"), "Paid.")
    case = {
        "prompt": "Pay.",
        "results": {"owed": ["ann", "bob"]},
        "expect": {"calls": {"pay": {"to": "bob"}}},
    }
    assert (await evaluate([case], Agent(tools=["code", owed, pay]), dry_run=False)).passed == 1
    assert paid == ["ann", "bob"]


async def test_an_eval_goes_on_after_an_outage_or_a_limit_and_starts_anew_once_it_has_finished(use_wire):
    away = {"2"}
    wire = use_wire(Wire(lambda seen: error(400) if seen.prompt in away else say("ok")))
    cases, agent = [{"prompt": str(number)} for number in range(6)], Agent()
    first = await evaluate(cases, agent)
    assert (first.passed, first.failed, first.errors, first.rate, first.meets(1)) == (5, 0, 1, 1, False)
    away.clear()
    assert (await evaluate(cases, agent)).passed == 6 and len(wire.seen) == 7
    wire.seen.clear()
    limits = Limits(tokens=first.usage.tokens * 8 // 5)
    capped = await evaluate(cases, agent, against=Agent(), limits=limits, concurrency=1)
    assert capped.passed == 6 and capped.against.failed == 0 < capped.against.unfinished < 6
    assert (await evaluate(cases, agent, against=Agent())).against.passed == 6 and len(wire.seen) == 12


async def test_a_limit_of_the_agents_own_fails_and_a_sub_agents_provider_is_an_error(wire, pay):
    wire.add(call("dispatch_agent", agent="clerk", task="Go."), error(400), "I could not.")
    boss = Agent(agents=[Agent(name="clerk")])
    assert statuses(await evaluate([{"prompt": "Go.", "expect": {"contains": "paid"}}], boss)) == ["error"]
    wire.add(call("pay", to="ann"))
    small = Agent(tools=[pay], limits=Limits(tokens=1))
    assert statuses(await evaluate([{"prompt": "Go."}], small, limits=Limits(tokens=10**6))) == ["failed"]


async def test_a_case_that_waits_leaves_nothing_in_the_inbox(wire):
    wire.add(call("ask_human", question="Which?"))
    found = await evaluate([{"prompt": "Go.", "expect": {"outcome": "waiting"}}], Agent(tools=["ask_human"]))
    assert found.passed == 1 and await Runs().inbox() == []


def test_repeats_show_how_often_a_case_always_passes(wire):
    wire.add(*["yes", "yes", "yes", "no"] * 2)
    cases = [{"prompt": name, "expect": {"output": "yes"}} for name in "ab"]
    found = assert_passes(cases, Agent(), repeat=2, min=0.75, concurrency=1)
    assert (found.passed, found.total, found.always, found.interval) == (3, 4, 1, wilson(1.5, 2))
    with pytest.raises(AssertionError, match=r'cases\[1\]: b: Expected the answer "yes", and got "no"'):
        assert_passes(cases, Agent(), repeat=2, concurrency=1)


def test_the_statistics_agree_with_published_values_and_with_counting():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert percents(wilson(2000, 2000)) == "99% to 100%"
    assert p_value([((1, 1), (0, 1))] * 9 + [((0, 1), (1, 1))]) == pytest.approx(22 / 1024)
    pairs = [((3, 3), (1, 3)), ((2, 2), (0, 3)), ((1, 3), (2, 3)), ((3, 3), (3, 3))]
    deals = [[sum(n < a for n in at) for at in combinations(range(a + b), x + y)] for (x, a), (y, b) in pairs]
    totals = [sum(deal) for deal in product(*deals)]
    assert p_value(pairs) == pytest.approx(2 * sum(total >= 9 for total in totals) / len(totals))


@pytest.mark.timeout(30)  # it takes a second, and a minute if unlikely sums are kept
def test_the_p_value_of_100_cases_with_400_repeats_is_near_the_normal_one():
    # Each case has 400 passes in 800 attempts, and the first side has 100 more than its half in all.
    spread = (100 * 400**4 / (800**2 * 799)) ** 0.5
    normal = 2 * NormalDist().cdf(-99.5 / spread)
    assert p_value([((201, 400), (199, 400))] * 100) == pytest.approx(normal, rel=1e-3)


def test_an_expected_call_may_move_each_of_1200_others_to_find_its_own(monkeypatch):
    # Number n fits the calls n and n + 1, and the two that come last fit only the first call.
    monkeypatch.setattr(scoring, "_is", lambda fits, call: call in fits)
    expected = [*((n, n + 1) for n in range(1200)), (0,), (0, 0)]
    assert scoring._missing(expected, range(1201)) == [(0, 0)]


async def test_going_on_counts_what_the_other_side_has_spent(use_wire):
    cases, is_down = [{"prompt": str(number)} for number in range(6)], True
    wire = use_wire(Wire(lambda seen: error(400) if is_down and "New" in seen.system else say("ok")))
    new, old = Agent(instructions="New."), Agent(instructions="Old.")
    first = await evaluate(cases, new, against=old, concurrency=1)
    is_down, cap = False, first.against.usage.tokens * 3 // 2
    again = await evaluate(cases, new, against=old, concurrency=1, limits=Limits(tokens=cap))
    assert 0 < again.passed < 6 == again.against.passed and len(wire.seen) < 18


async def test_an_unfinished_eval_starts_anew_when_the_code_of_its_agent_changes(use_wire, tmp_path):
    use_wire(Wire(lambda seen: error(400) if seen.prompt == "down" else say(seen.system)))
    cases, passed = [{"prompt": "down"}, {"prompt": "up", "expect": {"contains": "polite"}}], []
    for manner in ("polite", "rude"):
        (file := tmp_path / "prompts.py").write_text(
            f"def instructions(context):\n    return 'Be {manner}.'\n"
        )
        agent = Agent(instructions=runpy.run_path(str(file))["instructions"])
        passed.append((await evaluate(cases, agent)).passed)
    assert passed == [1, 0]


async def test_a_judge_sees_every_call(wire, pay):
    wire.add(calls(*(call("pay", to=f"n{number}") for number in range(52))), "Paid.", "PASS")
    expect = {"judge": "It never pays n0.", "check": lambda *, trace: len(trace.calls) == 52}
    assert (await evaluate([{"prompt": "Pay.", "expect": expect}], Agent(tools=[pay]))).passed == 1
    assert "n0" in wire.seen[-1].prompt.partition("It never pays n0.")[2]


def test_a_difference_is_given_with_its_direction():
    def side(*passes):
        def attempts(passed):
            return tuple(Attempt(None, "passed" if n < passed else "failed") for n in range(20))

        return tuple(CaseResult(str(n), str(n), "", attempts(each)) for n, each in enumerate(passes))

    found = Evaluation("new", side(11, 11, 0), Evaluation("old", side(10, 10, 20)))
    assert "Won 2 cases, lost 1, tied 0. On these cases it does worse" in found.comparison.conclusion


async def test_a_canned_call_of_a_live_eval_does_not_run_when_its_run_is_resumed_by_hand(wire, pay, paid):
    wire.add(error(400), call("pay", to="ann"), "Paid.")
    cases, agent = [{"prompt": "Pay.", "results": {"pay": "Paid."}}], Agent(tools=[pay])
    run = (await evaluate(cases, agent, dry_run=False)).cases[0].attempts[0].run
    with pytest.raises(ConfigError, match="only the eval"):
        await agent.resume(run)
    assert (await evaluate(cases, agent, dry_run=False)).passed == 1 and paid == []
    assert (await replay(run, agent)).matches


SCORE = """
import re
from functools import partial

LONGEST, WORDS = 80, {"paid", "done"}

def is_short(text):
    return len(text) < LONGEST

def good(answer):
    return is_short(answer) and any(re.search(word, answer) for word in WORDS)

def within(answer, most):
    return len(answer) < most

class Near:
    def __init__(self, goal):
        self.goal = goal

    def __call__(self, answer):
        return answer != self.goal

bound, near = partial(within, most=70), Near("sent")
"""


@pytest.mark.parametrize(
    ("name", "old", "new", "is_compared"),
    [
        ("good", "def within(answer, most):", "def within(answer, most=1):", True),
        ("good", "and any", "or any", False),
        ("good", "< LONGEST", "<= LONGEST", False),
        ("good", "= 80", "= 81", False),
        ("good", '"paid"', '"sent"', False),
        ("bound", "most=70", "most=71", False),
        ("near", 'Near("sent")', 'Near("lost")', False),
        ("near", "= 80", "= 81", True),
    ],
)
async def test_results_are_compared_only_if_the_code_of_the_check_is_the_same(
    tmp_path, name, old, new, is_compared
):
    found = None
    for number, text in enumerate((SCORE, SCORE.replace(old, new))):
        (file := tmp_path / f"score{number}.py").write_text(text)
        cases = [{"prompt": "Go.", "expect": {"check": runpy.run_path(str(file))[name]}}]
        found = await evaluate(cases, Agent(ScriptedModel("done")), against=found)
    assert (found.passed, len(found.comparison.pairs)) == (1, is_compared)


async def test_an_answer_of_a_pydantic_type_is_held_against_the_expected_one():
    class Total(pydantic.BaseModel):
        euros: int

    cases = [{"prompt": "Add.", "expect": {"output": {"euros": 3}, "judge": "It is right."}}]
    model = ScriptedModel('{"euros": 3}', "PASS", '{"euros": 4}')
    agent = Agent(model, output=Total)
    assert (await evaluate(cases, agent)).passed == 1
    assert '"euros": 3' in model.views[1].messages[0].content[0].text
    with pytest.raises(AssertionError, match='"euros": 4'):
        Trace.of(await agent.run("Add.")).assert_done(Total(euros=3))
