"""The store and the exports of format 2 stay here for good. `format_2.py` has the agents that made them."""

import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import get_args

import pytest
from compatibility import format_2
from runtime.kit import later
from service.kit import until
from support.slack import Slack
from support.wire import Wire

from treadle import Limits, Service, events
from treadle.core.apply import fold
from treadle.replay.export import read
from treadle.stores.schema import TABLES
from treadle.stores.sqlite_file import connect
from treadle.testing import replay

HERE = Path(__file__).parent
EXPORTS = [HERE / "2.jsonl", *sorted((HERE / "2.exports").iterdir())]
# Their rows last only as long as a process, or one piece of its work.
PASSING = {"workers", "active_jobs", "commands", "waiting_line", "unwiped"}
is_todays = pytest.mark.skipif(events.FORMAT > 2, reason="a later format has more")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "work").mkdir()
    return folder


@pytest.fixture
def runs(open_copy, folder):
    format_2.relocate(store := shutil.copy(HERE / "2.store", folder), format_2.ROOT, str(folder))
    return open_copy(store)


@pytest.fixture
def agents(use_wire, paid, folder):
    use_wire(Wire(format_2.MODEL))
    return format_2.agents(paid, folder)


def absent_from(journals):
    held = {type(event) for journal in journals for event in journal}
    return [kind.__name__ for kind in get_args(events.Event) if kind not in held]


@is_todays
async def test_the_store_and_the_exports_hold_every_kind_of_event(runs):
    trees = [await runs.store.journals(each.run) for each in await runs.list(limit=100)]
    assert absent_from(journal for tree in trees for journal in tree.values()) == []
    assert absent_from(journal for path in EXPORTS for journal in read(path).values()) == []


@is_todays
def test_the_store_has_todays_tables_with_rows_in_each(tmp_path):
    def definitions(run):
        names = run("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        return {name: sql.split() for name, sql in names}

    with closing(sqlite3.connect(shutil.copy(HERE / "2.store", tmp_path))) as frozen:
        empty = {name for name in TABLES if not frozen.execute(f"SELECT 1 FROM {name}").fetchone()}
        with closing(connect(None)) as new:
            assert definitions(frozen.execute) == definitions(new.run), "A released migration never changes."
    assert empty - PASSING == set()


async def test_the_store_opens_whole_and_can_be_rebuilt(runs, folder):
    async def facts():
        return await runs.list(limit=100), await runs.inbox()

    listed, inbox = before = await facts()
    [done] = await runs.list(labels={"team": "sums"})
    assert (done.run, done.outcome.output, done.turns) == ("finished", "55", 4)
    assert await runs.attachments("finished") == {"sum.txt": b"55"}
    assert await runs.list(search="WHAT 17 +") == [done]
    assert await runs.store.is_untrusted(str(folder / "sum.txt"))
    assert {each.kind for each in inbox} == {"approval", "question", "review"}
    assert await runs.rebuild() > len(listed) > 20
    assert await facts() == before
    assert await runs.forget("user-12") == 1


async def test_runs_that_a_program_left_parked_go_on_to_their_end(runs, agents, paid, folder):
    async def approved(name):
        """Its outcome and what it paid, once all that it asks for is approved."""
        paid.clear()
        assert (await runs.get(name)).outcome.name == "waiting"
        outcome = await agents[name].resume(name)
        while outcome.name == "waiting":
            [request] = outcome.requests
            await (
                runs.answer(request.id, "Yes.") if request.kind == "question" else runs.approve(request.id)
            )
            outcome = await agents[name].resume(name)
        return outcome.output, paid[:]

    [origin] = (await runs.get("guarded")).requests[0].origins
    assert (origin.value, origin.source) == ("eve@example.com", "read_inbox")
    assert (await approved("guarded"))[1] == [("eve@example.com", 1)]
    assert (await approved("edited"))[1] == [("bob", 40)]
    assert await approved("scripted") == ('["Paid ann.","Paid bob.","Paid eve."]', [("bob", 1), ("eve", 1)])
    assert await approved("boss") == ("Paid ann.", [("ann", 50)])
    assert (await runs.get("sleeper")).outcome.reason == "timer"
    assert (await later(agents["sleeper"], "sleeper", 2 * 86400)).output == "Awake."
    assert await approved("writer") == ("A draft.", [])
    assert await approved("dry") == ("Planned.", [])
    assert [each.arguments["to"] for each in (await runs.get("dry")).outcome.withheld] == ["ann", "bob"]
    assert await approved("builder") == ("Built.", [("ann", 50)])
    assert (folder / "builder" / "seed.txt").read_text() == "seed\n"


async def test_a_conversation_and_a_batch_go_on(runs, agents, paid):
    outcome = await agents["chat"].run("Thanks.", conversation="user-12")
    assert "My card is [card]." in outcome.output and outcome.output.endswith("Thanks.")

    [request] = [each for each in await runs.inbox() if each.agent == "rows"]
    await runs.approve(request.id)
    before = len(await runs.list(limit=100))
    outcomes = await agents["rows"].map(["Look.", "A refund."], limits=Limits(cost=5))
    assert [each.output for each in outcomes] == ["Nothing to do.", "Paid ann."]
    assert (paid, len(await runs.list(limit=100))) == ([("ann", 50)], before)


async def test_a_service_finishes_what_the_last_one_left(runs, agents, paid, tmp_path, monkeypatch):
    async def has_answered(case, text):
        [run] = await runs.list(labels={"case": case})
        return text in getattr(run.outcome, "output", "")

    with Slack() as slack:
        monkeypatch.setenv("SLACK_API_URL", f"{slack.url}/api/")
        monkeypatch.setenv("REPORT", str(report := tmp_path / "report.txt"))
        async with Service(
            [agents[name] for name in format_2.SERVED], url="https://agents.example.com"
        ) as service:
            await service.fire("build", {"id": 7, "state": "green"})
            [request] = [each for each in await runs.inbox() if each.agent == "approver"]
            await runs.approve(request.id)
            await until(partial(has_answered, "listener", "green"))
            await until(partial(has_answered, "approver", "Paid ann."))
            assert paid == [("ann", 50)]
            await until(partial(has_answered, "stalled", "At last."))
            await until(lambda: report.exists() and "The report." in report.read_text())

            assert (await runs.list(labels={"case": "paused"}))[0].outcome is None
            await service.unpause("paused")
            await until(partial(has_answered, "paused", "The second answer."))


async def test_an_export_reads_as_its_store_does(runs):
    for path in EXPORTS:
        exported = read(path)
        stored = await runs.store.journals(next(iter(exported)))
        assert [[*map(type, each)] for each in exported.values()] == [
            [*map(type, each)] for each in stored.values()
        ]
        for one, other in zip(exported.values(), stored.values(), strict=True):
            assert (fold(one).outcome, fold(one).usage) == (fold(other).outcome, fold(other).usage)


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
async def test_an_export_replays(path):
    assert (await replay(path)).difference is None
