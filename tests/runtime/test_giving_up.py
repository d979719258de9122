"""What follows a failed call, with and without `give_up`."""

import pytest
from support.wire import MODELS, call, calls, error

from treadle import Agent, Limits, tool

QUIT = call("give_up", reason="No way.")


@tool(idempotent=True)
def find(name: str) -> str:
    """Find an order."""
    if name != "kettle":
        raise {"down": ConnectionError, "busy": RuntimeError}.get(name, LookupError)(f"No {name}.")
    return "Found."


def agent(model=None, **options):
    return Agent(model, tools=[find, "give_up"], **options)


async def test_an_agent_can_give_up_with_a_reason(model):
    model(QUIT)
    outcome = await agent().run("Will it rain?")
    assert (outcome.name, outcome.reason, outcome.detail) == ("incomplete", "gave_up", "No way.")


@pytest.mark.parametrize("wire_name", MODELS)
async def test_a_call_is_demanded_only_straight_after_a_failure(model, wire_name):
    wire = model(call("find", name="ketle"), call("find", name="kettle"), "Found.")
    assert (await agent(MODELS[wire_name]).run("Go.")).output == "Found."
    assert [seen.must_call for seen in wire.seen] == [False, wire_name != "anthropic", False]


@pytest.mark.parametrize(
    ("tools", "reply", "permissions"),
    [
        ([find], call("find", name="x"), {}),
        ([find, "give_up"], calls(call("find", name="x"), call("find", name="kettle")), {}),
        ([find, "give_up"], call("find", name="x"), {"deny": ["find"]}),
    ],
    ids=["it cannot give up", "one call worked", "it was denied"],
)
async def test_no_call_is_demanded_when(model, tools, reply, permissions):
    wire = model(reply, "Well.")
    assert (await Agent(tools=tools, permissions=permissions).run("Go.")).output == "Well."
    assert not wire.seen[1].must_call


async def test_a_new_message_may_be_answered_whatever_failed_before_it(model):
    wire = model(call("find", name="x"), call("find", name="y"), QUIT, "Sorry.")
    await agent().send((await agent().run("Go.")).run, "Why?")
    assert [seen.must_call for seen in wire.seen] == [False, True, True, False]


async def test_a_server_that_rejects_the_demand_is_asked_without_it(model):
    wire = model(call("find", name="x"), error(400, "tool_choice is not supported"), "There is none.")
    assert (await agent().run("Go.")).output == "There is none."
    assert [seen.must_call for seen in wire.seen] == [False, True, False]


async def test_giving_up_after_one_failure_is_turned_down_once(model):
    wire = model(call("find", name="down"), QUIT, QUIT)
    outcome = await agent().run("Go.")
    assert (outcome.reason, outcome.turns) == ("gave_up", 3)
    assert "Not yet: you have tried only once. Try find again" in wire.seen[2].results[-1]


@pytest.mark.parametrize(("first", "refused"), [(QUIT, True), (call("load_skill", name="refunds"), False)])
async def test_giving_up_is_turned_down_until_a_skill_has_been_looked_at(model, tmp_path, first, refused):
    (tmp_path / "refunds").mkdir()
    (tmp_path / "refunds" / "SKILL.md").write_text("---\nname: refunds\ndescription: Refunds.\n---\nNever.")
    wire = model(first, QUIT)
    assert (await agent(skills=[tmp_path / "refunds"]).run("Go.")).reason == "gave_up"
    assert ("First call load_skill" in wire.seen[1].results[-1]) == refused


async def test_giving_up_stands_after_a_denial_and_on_the_last_turn(model):
    model(call("find", name="secret"), call("find", name="kettle"), call("find", name="x"), QUIT)
    assert (await agent(permissions={"deny": ["find(secret)"]}).run("Go.")).reason == "gave_up"
    model(call("find", name="x"), QUIT)
    assert (await agent(limits=Limits(turns=2)).run("Go.")).reason == "gave_up"


async def test_the_advice_after_an_exception_fits_it(model):
    wire = model(*(call("find", name=name) for name in ("x", "busy", "down", "down")), "No.")
    await Agent(tools=[find]).run("Go.")
    wrong, unclear, passing, repeated = wire.seen[4].results
    assert wrong.startswith("LookupError: No x.\nAn argument may be wrong.")
    assert "If this may pass" in unclear
    assert "If a repeat is safe, retry now" in passing
    assert "Do not repeat it" in repeated
