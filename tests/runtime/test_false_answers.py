"""Nothing that is not an answer ends as `done`, and nothing leaves the view without a word."""

import itertools

import pytest
from runtime.kit import by_agent, dispatch, member, results
from support.wire import MODELS, call, error, overflow, say

from treadle import Agent, Limits, Runs, events
from treadle.testing import replay

CALL = '{"name": "pay", "arguments": {"to": "ann"}}'
LEAKS = [
    f"<tool_call>{CALL}</tool_call>",
    f"I will pay her now.\n<tool_call>\n{CALL}\n</tool_call>\nDone!",
    f"Paying. <tool_call>{CALL}</tool_call>",
    f"<tool_call>{CALL[:20]}",
    f"```xml\n<tool_call>{CALL}</tool_call>\n```",
    '<function_calls>\n<invoke name="pay">\n<parameter name="to">ann</parameter>\n</invoke>',
    "<tool_call>\n<function=pay>\n<parameter=to>ann</parameter>\n</function>\n</tool_call>",
    "<tool_call>pay\n<arg_key>to</arg_key><arg_value>ann</arg_value></tool_call>",
    '<function=pay>{"to": "ann"}</function>',
    f"[TOOL_CALLS] [{CALL}]",
    '[TOOL_CALLS]pay[ARGS]{"to": "ann"}',
    f"<|python_tag|>{CALL}",
    "<\uff5ctool\u2581calls\u2581begin\uff5c><\uff5ctool\u2581call\u2581begin\uff5c>pay",
    '<|tool_calls_section_begin|><|tool_call_begin|>functions.pay:0<|tool_call_argument_begin|>{"to": "ann"}',
    '<|channel|>commentary to=functions.pay <|message|>{"to": "ann"}',
    '```tool_code\nprint(default_api.pay(to="ann"))\n```',
    CALL,
    f"I will pay now.\n{CALL}\n{CALL}",
    CALL.replace("pay", "functions.pay")[:-1],
    '[pay(to="ann")]',
    'pay(to="ann")',
    "<pay><to>ann</to></pay>",
    CALL.replace("pay", "functions.pay"),
    f"I will pay now.\n```json\n{CALL}\n```",
    'Thought: I should pay.\nAction: pay\nAction Input: {"to": "ann"}',
    '```json\n[{"type": "function", "function": {"name": "pay", "parameters": {}}}]\n```',
]


@pytest.mark.parametrize("text", LEAKS)
async def test_a_call_written_as_text_is_neither_run_nor_an_answer(model, pay, paid, text):
    wire = model(lambda seen: text)
    outcome = await Agent(tools=[pay]).run("Go")
    assert (outcome.name, outcome.reason, outcome.turns, paid) == ("incomplete", "call_as_text", 3, [])
    assert "nothing ran" in wire.seen[1].last.text


@pytest.mark.parametrize("spelling", MODELS.values())
async def test_a_model_that_is_told_can_make_the_call_properly(model, pay, paid, spelling):
    model(*[LEAKS[0], LEAKS[0], call("pay", to="ann")] * 2, "Paid.")
    agent = Agent(spelling, tools=[pay])
    outcome = await agent.run("Go")
    assert (outcome.output, paid) == ("Paid.", ["ann", "ann"])
    assert (await replay(outcome.run, agent)).difference is None


@pytest.mark.parametrize(
    "text",
    [
        "Qwen wraps its calls in <tool_call> tags.",
        f"The log holds `<tool_call>{CALL}</tool_call>`",
        f"It looks like this:\n```\n<tool_call>{CALL}</tool_call>\n```",
        f"The server sent <tool_call>{CALL}</tool_call> and did not parse it.",
        '{"name": "Ann", "arguments": ["for", "against"]}',
        '{"sample": "<tool_call>{}</tool_call>"}',
        '{"name": "pay", "description": "Pay someone.", "parameters": {}}',
        "<p>A page.</p>",
        "pay(to) is the tool for that (I think)",
        'Here it is:\n```json\n{"total": 3}\n```',
        "…",
    ],
)
async def test_an_answer_may_speak_of_such_markup(model, pay, text):
    model(text)
    assert (await Agent(tools=[pay]).run("Go")).output == text


@pytest.mark.parametrize(
    "text", ["\u200b", "<|im_end|>", "</s>\n", "<think>Hm, so I should", "</think>", "</tool_call>"]
)
async def test_a_reply_with_nothing_to_read_is_no_answer(model, text):
    model(lambda seen: text)
    assert (await Agent().run("Go")).reason == "empty"


async def test_a_childs_or_a_stages_leaked_call_is_no_answer_either(model, pay):
    model(by_agent(boss=[dispatch("w"), lambda seen: results(seen)[:70]], w=[LEAKS[0]], next=["Fine."]))
    worker = member("w", tools=[pay])
    assert "incomplete (call_as_text)" in (await member("boss", agents=[worker]).run("Go")).output
    assert (await Agent(pipeline=[worker, member("next")]).run("Go")).reason == "call_as_text"


def read(page: int) -> str:
    return f"Page {page}. " + "lorem ipsum " * 10


FIRST = "The code word is " + "very " * 60 + "PELICAN, " + "and so on " * 30 + "to the end."


@pytest.mark.parametrize(
    "later",
    [
        say(""),
        say(" \n"),
        say("<summary></summary>"),
        say("**Summary:** N/A"),
        say("More pages were read."),
        say("I'm sorry, but I can't help with that request. Is there anything else that I could do for you?"),
        say("So far", stop="truncated"),
        say("I cannot.", stop="refused"),
        say('<tool_call>{"name": "read"}</tool_call>'),
        overflow(2500),
    ],
)
async def test_a_summary_is_never_replaced_by_nothing(model, later):
    turns, summaries = itertools.count(), itertools.count()

    def answer(seen):
        if not seen.tools:
            return later if next(summaries) else FIRST
        return (
            call("read", page=turn).but(text="Reading on. " * 20) if (turn := next(turns)) < 70 else "Done."
        )

    wire = model(answer)
    agent = Agent(tools=[read], context_window=2500, limits=Limits(turns=None))
    outcome = await agent.run("Read. " + "Take care. " * 100)
    made = [
        event.summary for event in await Runs().events(outcome.run) if isinstance(event, events.Compacted)
    ]
    assert (outcome.output, len(made) > 3) == ("Done.", True)
    assert all(FIRST in seen.prompt for seen in [seen for seen in wire.seen if not seen.tools][1:])
    assert FIRST in (last := " ".join(wire.seen[-1].said))
    assert last.count("could not be summarised") == 1
    assert max(map(len, made)) < 2000


async def test_an_outage_during_a_summary_loses_nothing(model, monkeypatch):
    monkeypatch.setenv("TREADLE_RETRIES", "0")
    turns, summaries = itertools.count(), iter([FIRST, error(503)])

    def answer(seen):
        if not seen.tools:
            return next(summaries, None) or (f"Still so. {FIRST}" if FIRST in seen.prompt else "Lost.")
        return (
            call("read", page=turn).but(text="Reading on. " * 20) if (turn := next(turns)) < 30 else "Done."
        )

    wire = model(answer)
    agent = Agent(tools=[read], context_window=2500)
    failed = await agent.run("Read.")
    assert (failed.name, (await agent.resume(failed.run)).output) == ("failed", "Done.")
    assert f"Still so. {FIRST}" in " ".join(wire.seen[-1].said)


async def test_a_reviewers_note_can_be_recalled_after_it_has_left_the_view(model):
    turns = itertools.count()

    def answer(seen):
        if not seen.tools:
            return "A summary."
        if 0 < (turn := next(turns)) < 30:
            return call("read", page=turn).but(text="Reading on. " * 20)
        return call("recall", query="figures") if turn == 30 else seen.last.text

    model(answer)
    agent = Agent(tools=[read], context_window=2500, review=lambda text: text == "Go")
    [request] = (await agent.run("Go")).requests
    outcome = await agent.resume(await Runs().review(request.id, "retry", "Add the March figures."))
    assert "Add the March figures." in outcome.output
