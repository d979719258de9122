"""Through a service, each message of a conversation gets an answer of its own."""

import asyncio
import json
import time
from functools import partial

import pytest
from service.kit import front, listed, reaches, start, working

from treadle import Agent, Runs, Service, events, tool
from treadle.testing import replay


async def answers(updates):
    """The streamed text and the outcomes."""
    found = [each.event async for each in await updates]
    text = "".join(each.text for each in found if isinstance(each, events.Delta))
    stops = [each.outcome for each in found if isinstance(each, events.Stopped)]
    return text, [getattr(each, "output", each.name) for each in stops]


def with_a_held_call():
    entered, go_on = asyncio.Event(), asyncio.Event()

    @tool(read_only=True)
    async def hold() -> str:
        entered.set()
        await go_on.wait()
        return "Held."

    return Agent(tools=[hold]), entered, go_on


async def test_simultaneous_streams_and_their_repeats_each_get_their_own_answer(wire, store):
    async with Service([agent := Agent()]) as service:

        def say(text):
            return answers(service.start_stream("agent", text, conversation="c", key=text))

        texts = ["One.", "Two.", "Three.", "Four."]
        assert await asyncio.gather(*map(say, texts)) == [
            (f"echo: {each}", [f"echo: {each}"]) for each in texts
        ]
        assert [(await say(each))[1] for each in texts] == [[f"echo: {each}"] for each in texts]
    [run] = await Runs().list()
    assert (len(wire.seen), (await replay(run.run, agent)).difference) == (4, None)


async def test_queued_messages_outlast_a_restart_and_a_prune_and_are_each_delivered(wire, store, tmp_path):
    agent = Agent(deliver=[{"file": str(tmp_path / "answer-{id}")}])
    for text in "ABC":
        run = await start(front(agent), prompt=text, conversation="c")
    assert (await agent.resume(run)).output == "echo: A"  # a program's driver takes no queued message
    await Runs().store.dismiss(run)
    assert await Runs().store.prune(time.time() + 60) == []
    async with working(agent) as http:
        await listed(http, "deliveries", 2, state="sent")
    assert sorted(each.read_text().strip() for each in tmp_path.glob("answer-*")) == ["echo: B", "echo: C"]


async def test_a_program_waits_for_the_messages_that_a_service_has_queued(wire):
    async with Service([agent := Agent()]) as service:
        for text in "AB":
            await service.start("agent", text, conversation="c")
        assert (await agent.run("C", conversation="c")).output == "echo: C"
    assert [seen.said[-1] for seen in wire.seen] == ["A", "B", "C"]


async def test_one_conversations_messages_count_against_the_queue(wire):
    agent = Agent(rate={"queued": 3})
    http, message = front(agent), {"agent": "agent", "prompt": "Hello.", "conversation": "c"}
    replies = [await http.post("/api/runs", json=message) for _ in range(5)]
    assert [reply.status_code for reply in replies] == [202, 202, 202, 429, 429]


async def test_a_cancel_also_stops_the_queued_messages(wire):
    agent, entered, _ = with_a_held_call()
    async with Service([agent]) as service:
        run = await service.start("agent", "call hold", conversation="c")
        await entered.wait()
        queued = asyncio.create_task(
            answers(asyncio.sleep(0, await service.start_stream("agent", "Two.", conversation="c")))
        )
        await service.runs.cancel(run)
        assert await queued == ("", ["cancelled"])
        assert (await answers(service.start_stream("agent", "Three.", conversation="c")))[1] == [
            "echo: Three."
        ]
    assert (len(wire.seen), wire.seen[-1].said[-2:]) == (2, ["Two.", "Three."])


@pytest.mark.parametrize("released", [False, True])
async def test_a_cancel_between_two_answers_stops_the_queued_messages(wire, store, released):
    service = Service([agent := Agent()])
    run = await service.start("agent", "A", conversation="c")
    if released:  # B is then mail, which no driver has taken yet
        await agent.resume(run)
    streams = [await service.start_stream("agent", text, conversation="c") for text in "BC"]
    if not released:
        await agent.resume(run)
    assert (await Runs().cancel(run)).outcome.name == "cancelled"
    assert [await answers(asyncio.sleep(0, each)) for each in streams] == [("", ["cancelled"])] * 2
    assert (await agent.run("D", conversation="c")).output == "echo: D"
    assert [seen.said for seen in wire.seen] == [["A"], ["A", "B", "C", "D"]]
    assert (await replay(run, agent)).difference is None


async def test_a_stream_leaves_out_the_answer_to_a_programs_message(wire):
    async with Service([agent := Agent()]) as service:
        say = partial(service.start_stream, "agent", "A", conversation="c", key="A")
        await answers(say())
        assert (await agent.run("B", conversation="c")).output == "echo: B"
        assert (await answers(say()))[1] == ["echo: A"]


async def test_send_still_steers_a_conversation_that_is_at_work(wire):
    agent, entered, go_on = with_a_held_call()
    async with working(agent) as http:
        run = await start(http, prompt="call hold", conversation="c")
        await entered.wait()
        await http.post(f"/api/runs/{run}/messages", json={"text": "Hurry."})
        go_on.set()
        await reaches(http, run, "done", output="echo: Hurry.", turns=2)


async def test_two_ag_ui_clients_of_one_thread_each_get_their_own_answer(wire):
    async def say(text):
        body = {"threadId": "t", "runId": text, "messages": [{"id": text, "role": "user", "content": text}]}
        lines = (await http.post("/ag-ui/agent", json=body | {"tools": [], "context": []})).text.splitlines()
        return "".join(json.loads(line[5:]).get("delta", "") for line in lines if line.startswith("data:"))

    async with working(Agent()) as http:
        assert await asyncio.gather(say("A"), say("B")) == ["echo: A", "echo: B"]
