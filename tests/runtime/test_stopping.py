"""A run says truly why it stopped."""

import pytest
from support.wire import MODELS, call, error, overflow, say

from treadle import Agent, Done, Failed, Incomplete, Runs
from treadle import events as e


@pytest.mark.parametrize("spelling", MODELS.values())
@pytest.mark.parametrize(
    ("stop", "outcome", "reason", "turns"),
    [("truncated", "incomplete", "truncated", 3), ("refused", "refused", "model", 1)],
)
async def test_calls_of_a_cut_or_refused_reply_never_run(
    model, pay, paid, spelling, stop, outcome, reason, turns
):
    model(lambda seen: call("pay", to="a").but(text="I will", stop=stop))
    result = await Agent(spelling, tools=[pay]).run("Go")
    assert (result.name, result.reason, result.partial, result.turns) == (outcome, reason, "I will", turns)
    assert not hasattr(result, "output")
    assert paid == []


async def test_an_unknown_stop_reason_is_named_and_runs_nothing(model, pay, paid):
    model(call("pay", to="a").but(stop="moon_phase"))
    result = await Agent(tools=[pay]).run("Go")
    assert (type(result), result.reason, paid) == (Incomplete, "unknown_stop", [])
    assert "moon_phase" in result.detail


async def test_the_model_is_told_of_a_truncation_and_the_fragment_is_not_in_the_answer(model):
    wire = model(say("The total is", stop="truncated"), "55")
    assert (await Agent().run("Go")).output == "55"
    assert "output limit" in wire.seen[1].last.text


@pytest.mark.parametrize("reply", [say(""), say(" \n"), say("I will call it.", stop="tools")])
async def test_a_reply_with_no_answer_and_no_call_is_empty(model, reply):
    model(lambda seen: reply)
    result = await Agent().run("Go")
    assert (type(result), result.reason, result.turns) == (Incomplete, "empty", 3)


async def test_prose_is_never_a_signal(model):
    model("I cannot help with that. ERROR: truncated")
    assert isinstance(await Agent().run("Go"), Done)


async def test_a_complete_call_runs_though_the_reply_says_end(model, pay, paid):
    model(call("pay", to="a").but(stop="end"), "Paid.")
    assert ((await Agent(tools=[pay]).run("Go")).output, paid) == ("Paid.", ["a"])


async def test_a_paused_reply_is_continued_and_joined(model):
    wire = model(say("One,", stop="paused"), say(" two,", stop="paused"), " three.")
    assert (await Agent(MODELS["anthropic"]).run("Count")).output == "One, two, three."
    assert wire.seen[1].last.role == "assistant"


async def test_pauses_are_bounded(model):
    model(lambda seen: say("…", stop="paused"))
    result = await Agent(MODELS["anthropic"]).run("Go")
    assert (type(result), result.reason, result.turns) == (Incomplete, "paused", 9)


async def test_a_full_context_with_nothing_to_free_says_what_does_not_fit(model):
    model(say("The start", stop="context_full"))
    result = await Agent(MODELS["anthropic"]).run("Go")
    assert (result.name, result.reason, result.partial) == ("incomplete", "context_full", "The start")
    assert "your messages" in result.detail


async def test_only_the_request_is_retried_after_a_tool_ran(model, pay, paid):
    model(
        call("pay", to="a"), error(500, headers={"retry-after": "0"}), say("Half").but(cut="clean"), "Paid."
    )
    result = await Agent(tools=[pay]).run("Go")
    assert (result.output, result.turns, paid) == ("Paid.", 2, ["a"])


async def test_a_failed_run_goes_on_once_the_cause_is_fixed(model, pay, paid):
    model(call("pay", to="a"), error(401), "Paid.")
    agent = Agent(tools=[pay])
    failed = await agent.run("Go")
    assert (type(failed), failed.reason) == (Failed, "auth")
    assert ((await agent.resume(failed.run)).output, paid) == ("Paid.", ["a"])


async def test_resuming_a_done_run_changes_nothing(model):
    model("Once.")
    done = await Agent().run("Go", run_id="nightly")
    before = await Runs().events("nightly")
    assert await Agent().resume("nightly") == await Agent().run("Go", run_id="nightly") == done
    assert await Runs().events("nightly") == before


async def test_a_server_that_drops_part_of_the_prompt_gives_no_answer(model):
    model(lambda seen: say("Made up.", usage=(2048, 3)))
    result = await Agent().run("many different words " * 3000)
    assert (result.name, result.reason, result.partial) == ("incomplete", "context_full", None)
    said = [event.message for event in await Runs().events(result.run) if isinstance(event, e.ModelFailed)]
    assert "read only 2,048 tokens" in said[0]


async def test_text_that_tokenises_well_is_not_taken_for_a_dropped_prompt(model):
    model(say("Fine.", usage=(700, 3)))
    assert (await Agent().run(("-" * 80 + " " * 80 + "\n") * 200)).output == "Fine."


async def test_a_pause_that_overflows_stops_and_is_not_asked_for_again_and_again(model):
    wire = model(say("First, ", stop="paused"), *[overflow(1000)] * 5)
    outcome = await Agent("anthropic:test").run("Go")
    assert (outcome.reason, len(wire.seen)) == ("context_full", 2)


async def test_a_paused_reply_is_joined_across_a_compaction(model):
    def read() -> str:
        return "lorem ipsum " * 500

    model(call("read"), say("First, ", stop="paused"), overflow(1500), "second.")
    assert (await Agent("anthropic:test", tools=[read]).run("Go")).output == "First, second."


async def test_a_truncated_run_goes_on_once_max_tokens_is_raised(model):
    model(*[say("The total", stop="truncated")] * 3, "The total is 55.")
    stopped = await Agent().run("Go")
    assert await Agent().resume(stopped.run) == stopped
    assert (await Agent(settings={"max_tokens": 9000}).resume(stopped.run)).output == "The total is 55."


async def test_a_full_run_goes_on_once_the_server_has_a_larger_window(model):
    wire = model("Read.", window=1000)
    stopped = await Agent().run("word " * 2000)
    assert stopped.reason == "context_full"
    wire.window = None
    assert (await Agent().resume(stopped.run)).name == "done"
