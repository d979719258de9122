from dataclasses import replace

import pytest
from support import wire as script

from treadle import Agent, ConfigError, Context, Decision, Runs
from treadle.testing import ScriptedModel, call, replay


async def test_live_tools_show_a_changed_result_and_stop_there(record, pay, paid):
    agent, file = await record(call("pay", to="Ann"), call("pay", to="Bob"), "Paid.", tools=[pay])
    assert (await replay(file, agent, live_tools=True)).matches
    assert paid == ["Ann", "Bob"] * 2

    def pay(to: str, amount: int = 1) -> str:
        """Pay someone."""
        paid.append(to)
        raise ValueError("no funds")

    found = (await replay(file, replace(agent, tools=[pay]), live_tools=True)).difference
    assert (found.kind, found.turn, found.recorded, paid[4:]) == ("result", 1, "ok: Paid Ann.", ["Ann"])
    assert "no funds" in found.today


async def test_live_tools_are_gated_by_todays_rules_and_the_recorded_decisions(record, pay, paid):
    async def only_ann(request):
        return Decision("approve" if request.arguments["to"] == "Ann" else "deny")

    both = [call("pay", to="Ann"), call("pay", to="Eve")]
    agent, file = await record(both, "Paid.", tools=[pay], permissions={"ask": ["pay"]}, ask=only_ann)
    paid.clear()
    for rules in ({"deny": ["pay"]}, {"ask": ["pay(Ann)"]}):
        report = await replay(file, replace(agent, permissions=rules), live_tools=True)
        assert (report.difference.kind, paid) == ("gate decision", [])
    assert ((await replay(file, agent, live_tools=True)).matches, paid) == (True, ["Ann"])


async def test_an_approval_covers_only_the_identical_call(record, pay, paid):
    async def approve(request):
        return Decision("approve")

    agent, file = await record(
        call("pay", to="Ann"), "Paid.", tools=[pay], permissions={"ask": ["pay"]}, ask=approve
    )
    file.write_text(file.read_text().replace('\\"Ann\\"', '\\"Eve\\"'))
    assert not (await replay(file, agent, live_tools=True)).matches
    assert paid == ["Ann"]


async def test_a_call_with_redacted_arguments_is_not_run(record, pay, paid):
    agent, file = await record(call("pay", to="Ann"), "Paid.", tools=[pay], redact="Ann")
    report = await replay(file, agent, live_tools=True, redact="Ann")
    assert (report.matches, paid, "was not run" in str(report)) == (True, ["Ann"], True)


async def test_a_live_tool_gets_recorded_answers_and_notes_of_its_own(record):
    async def interview(context: Context) -> str:
        await context.memory.save("name", name := await context.ask("Name?") + (context.deps or ""))
        return name

    async def answer(request):
        return Decision("answer", "Ann: the first")

    agent, file = await record(
        call("interview"), call("search_memory"), "Hi.", tools=[interview, "memory"], ask=answer
    )
    assert (await replay(file, agent, live_tools=True)).difference is None
    assert (await replay(file, agent, live_tools=True, deps="!")).difference.today == "ok: Ann: the first!"
    assert await Runs().store.memory("agent:agent").search("") == [("name", "Ann: the first")]


async def test_a_live_model_is_compared_by_its_calls(record, pay, paid):
    agent, file = await record([call("pay", to="Ann"), call("pay", to="Bob", amount=2)], "Paid.", tools=[pay])

    async def with_model(*replies):
        today = replace(agent, model=ScriptedModel(*replies), instructions="Be new.")
        return (await replay(file, today, live_model=True)).difference, today.model.views

    alike = ["On it.", call("pay", amount=2.0, to="Bob"), call("pay", to="Ann", amount=1)]
    found, views = await with_model(alike, "All settled.")
    assert (found, views[1].instructions[:7]) == (None, "Be new.")
    assert views[1].messages == agent.model.views[1].messages
    found, _ = await with_model([call("pay", to="Ann"), call("pay", to="Eve")])
    assert (found.kind, found.turn) == ("calls", 1)
    assert set(found.diff.splitlines()[2:]) == {
        '- pay {"amount":2,"to":"Bob"}',
        '  pay {"to":"Ann"}',
        '+ pay {"to":"Eve"}',
    }
    found, _ = await with_model(alike, call("pay", to="Cy"))
    assert (found.turn, found.recorded, found.today) == (2, "an answer: Paid.", 'pay {"to":"Cy"}')
    assert "the model fails" in (await with_model())[0].today
    assert sorted(paid) == ["Ann", "Bob"]


async def test_a_live_model_of_another_provider_gets_valid_requests_for_every_agent(wire, pay, paid):
    def turns(task):
        first = script.call("dispatch_agent", agent="clerk", task=task).but(thought="Hmm.")
        return first, script.call("pay", to="Ann"), "Paid.", "Done."

    wire.add(*turns("Pay Ann."), *turns("Please see that Ann is paid."))
    agent = Agent("anthropic:test", agents=[Agent(name="clerk", tools=[pay])])
    run = (await agent.run("Go.")).run
    report = await replay(run, replace(agent, model="gemini:test"), live_model=True)
    assert (report.difference, paid) == (None, ["Ann"])
    assert ["streamGenerateContent" in seen.path for seen in wire.seen] == [False] * 4 + [True] * 4


async def test_a_live_answer_must_be_of_the_output_type(record):
    agent, file = await record('{"n": 1}', output={"type": "object"})
    for answer, matches in [('{"n": 2}', True), ("Two.", False)]:
        assert (
            await replay(file, replace(agent, model=ScriptedModel(answer)), live_model=True)
        ).matches == matches


async def test_live_modes_that_make_no_sense_are_refused(record):
    agent, file = await record("Hello.")
    with pytest.raises(ConfigError, match="not both"):
        await replay(file, agent, live_tools=True, live_model=True)
    with pytest.raises(ConfigError, match="today's agent"):
        await replay(file, live_tools=True)
