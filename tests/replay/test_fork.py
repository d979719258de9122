from dataclasses import replace

import pytest
from support import wire as script

from treadle import Agent, ConfigError, Context, Decision, Done, Failed, Runs, Waiting, fork, tool
from treadle.core.events import CallStarted
from treadle.core.messages import User, text_of
from treadle.replay import export as files
from treadle.testing import ScriptedModel, call, replay


def heard(view):
    return [text_of(message.content) for message in view.messages if isinstance(message, User)]


@pytest.mark.parametrize(
    ("turn", "prompt", "messages", "length"),
    [
        (1, None, ["Go."], 1),
        (1, "Stop.", ["Stop."], 1),
        (2, None, ["Go."], 3),
        (2, "Stop.", ["Go.", "Stop."], 4),
        (3, "More.", ["Go.", "More."], 5),
    ],
)
async def test_a_fork_keeps_the_turns_before_its_own(record, pay, paid, turn, prompt, messages, length):
    agent, file = await record(call("pay", to="Ann"), "Paid.", tools=[pay])
    before = await Runs().events(file.stem)
    for source in (file.stem, file):
        today = replace(agent, model=ScriptedModel("Anew."), name="other", instructions="Be new.")
        outcome = await fork(source, turn, prompt, agent=today)
        [view] = today.model.views
        assert (outcome.output, outcome.turns, outcome.agent) == ("Anew.", turn, "other")
        assert (heard(view), len(view.messages), view.instructions[:7]) == (messages, length, "Be new.")
        assert (await replay(outcome.run, today)).difference is None
        assert (await replay(outcome.run, agent)).difference.kind == "instructions"
    assert (await Runs().events(file.stem), paid) == (before, ["Ann"])


@pytest.mark.parametrize("turn", [1, 2])
async def test_no_approval_or_grant_carries_over(record, pay, paid, turn):
    async def always(request):
        return Decision("approve", always=True)

    script = [call("pay", to="Ann"), "Paid.", call("pay", to="Ann")]
    agent, file = await record(*script, tools=[pay], permissions={"ask": ["pay"]}, ask=always)
    outcome = await fork(file.stem, turn, agent=agent)
    assert (type(outcome), paid, await Runs().inbox()) == (Waiting, ["Ann"], list(outcome.requests))
    assert (await replay(outcome.run, agent)).difference is None


async def test_the_fork_of_a_waiting_run_has_requests_of_its_own(pay, paid):
    model = ScriptedModel([call("pay", to="Ann"), call("pay", to="Bob")], "Paid.")
    agent, runs = Agent(model, tools=[pay], permissions={"ask": ["pay"]}), Runs()
    first = await agent.run("Go.")
    await agent.resume(await runs.approve(first.requests[0].id))
    second = await fork(first.run, 2, agent=agent)
    assert (len(second.requests), len(await runs.inbox()), paid) == (2, 3, [])
    for request in second.requests:
        await runs.deny(request.id)
    assert isinstance(await agent.resume(second.run), Done)
    assert await runs.inbox() == [first.requests[1]]


async def test_a_call_that_was_under_way_is_not_repeated_by_the_fork(record):
    started = []

    @tool(idempotent=True)
    def look() -> None:
        started.append(1)

    agent, file = await record(call("look"), "Seen.", "Lost it.", tools=[look])
    journals = files.read(file)
    events = journals[file.stem]
    del events[[type(event) for event in events].index(CallStarted) + 1 :]
    files.write(journals, file)
    assert ((await fork(file, 2, agent=agent)).output, started) == ("Lost it.", [1])
    assert agent.model.views[-1].messages[-1].results[0].status == "unknown"


async def test_idempotency_keys_and_children_are_fresh(record):
    keys = []

    def charge(context: Context) -> None:
        keys.append(context.idempotency_key)

    turns = [[call("charge"), call("dispatch_agent", agent="kid", task="Go.")], "Did it.", "Done."]
    agent, file = await record(*turns, *turns, tools=[charge], agents=[Agent(name="kid")])
    outcome = await fork(file.stem, 1, agent=agent)
    children = {each.run for run in (file.stem, outcome.run) for each in await Runs().store.descendants(run)}
    assert (outcome.output, len(set(keys)), len(children)) == ("Done.", 2, 2)


async def test_signed_blocks_stay_behind(wire, pay):
    wire.add(script.call("pay", to="Ann").but(thought="Signed."), "Paid.", "Anew.")
    agent = Agent("anthropic:test", tools=[pay])
    await fork((await agent.run("Go.")).run, 2, agent=agent)
    assert [b"Signed." in seen.raw for seen in wire.seen] == [False, True, False]


async def test_a_failed_turn_can_be_taken_by_another_model(pay):
    agent = Agent(ScriptedModel(call("pay", to="Ann")), tools=[pay])
    failed = await agent.run("Go.")
    assert isinstance(failed, Failed)
    assert (await fork(failed.run, 2, agent=replace(agent, model=ScriptedModel("Paid.")))).output == "Paid."


async def test_a_pipeline_forks_at_a_step(record):
    agent, file = await record("One.", "Two.", "Another.", pipeline=[Agent(name="a"), Agent(name="b")])
    assert (await fork(file, 2, agent=agent)).output == "Another."
    assert heard(agent.model.views[-1]) == ["One."]


async def test_a_fork_that_cannot_start_leaves_no_run(record):
    agent, file = await record("Hello.")
    for turn, today, message in [
        (0, agent, "no turn 0"),
        (3, agent, "no turn 3"),
        (2, agent, "Give a message"),
        (1, None, "no agent file"),
        (1, Agent("anthropic:test"), "needs a key"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await fork(file.stem, turn, agent=today)
    assert len(await Runs().list()) == 1
