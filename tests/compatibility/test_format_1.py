"""The store and the export of format 1 stay here for good.

The store holds a finished run, with a sub-agent, an approval and a compaction, and a run that is waiting.
The export is of the finished one.
"""

from pathlib import Path

import pytest
from support.wire import MODELS, Wire

from treadle import Agent
from treadle.core.apply import fold
from treadle.core.state import summarise
from treadle.replay.export import read
from treadle.testing import replay

HERE = Path(__file__).parent


@pytest.fixture
def runs(open_copy):
    return open_copy(HERE / "1.store")


async def test_a_store_opens_whole_and_can_be_rebuilt(runs):
    for _ in range(2):
        waiting, done = await runs.list()
        assert (done.outcome.output, done.turns, done.usage.input_tokens) == ("55", 6, 7818)
        assert (done.labels, waiting.outcome.name) == ({"team": "sums"}, "waiting")
        assert [(each.tool, each.arguments) for each in await runs.inbox()] == [("send", {"to": "office"})]
        assert await runs.store.memory("agent:agent").search("") == [("sum", "17 + 38 is 55")]
        assert await runs.rebuild() == 3


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_store_is_listed_and_searched_even_if_it_cannot_be_migrated(open_copy, read_only):
    runs = open_copy(HERE / "1.store", read_only)
    waiting, done = await runs.list()
    assert len(await runs.inbox()) == 1
    assert [await runs.list(labels={"team": team}) for team in ("sums", "sum")] == [[done], []]
    for _ in range(2):
        assert await runs.list(search="WHAT 17 +") == [done]
        assert await runs.list(search="offic", outcome="waiting") == [waiting]
        assert await runs.list(search="xylophone") == []
        if not read_only:
            await runs.store.update_index()


async def test_a_run_that_was_left_waiting_goes_on(runs, use_wire):
    def send(to: str) -> str:
        """Send it."""
        return f"Sent to the {to}."

    use_wire(Wire(lambda seen: seen.results[0]))
    [request] = await runs.inbox()
    agent = Agent(MODELS["anthropic"], tools=[send], permissions={"ask": ["send"]})
    outcome = await agent.resume(await runs.approve(request.id), store=runs.store)
    assert outcome.output == "Sent to the office."


async def test_a_finished_run_goes_on_with_a_new_message(runs, use_wire):
    use_wire(Wire(lambda seen: "\n".join(seen.said)))
    before = await runs.events("finished")
    outcome = await Agent(MODELS["anthropic"]).send("finished", "Thanks.", store=runs.store)
    assert "What is 17 + 38?" in outcome.output and "Thanks." in outcome.output
    assert (await runs.events("finished"))[: len(before)] == before


async def test_an_export_reads_as_its_store_does_and_replays(runs):
    exported, stored = read(HERE / "1.jsonl"), await runs.store.journals("finished")
    assert [summarise(fold(each)) for each in exported.values()] == [
        summarise(fold(each)) for each in stored.values()
    ]
    report = await replay(HERE / "1.jsonl")
    assert (report.difference, report.turns) == (None, 8)
