"""Once a fault of the store, the engine or a tool has passed, work goes on. Until then, health says so."""

import asyncio
import logging
import os
import sqlite3
from contextlib import closing, contextmanager

import pytest
from service.kit import front, listed, reaches, start, until, working

from treadle import Agent, Context, Runs, events, tool
from treadle.core.errors import StoreError
from treadle.runtime import launch
from treadle.runtime.journal import Journal
from treadle.stores import open_store

pytestmark = pytest.mark.usefixtures("wire")


async def health_is(http, status):
    async def said():
        return status in (await http.get("/healthz")).text

    await until(said)


class Held:
    """A tool whose calls wait to be let go."""

    def __init__(self):
        self.calls, self.inside, self.most, self.go_on = 0, 0, 0, asyncio.Event()

    async def hold(self) -> str:
        self.calls, self.inside = self.calls + 1, self.inside + 1
        self.most = max(self.most, self.inside)
        await self.go_on.wait()
        self.inside -= 1
        return "held"


@contextmanager
def read_only(request):
    if files := open_store().files:
        files[0].chmod(0o400)
        yield
        for each in files:
            if each.exists():
                each.chmod(0o600)
        return
    cluster, name = request.getfixturevalue("postgres"), os.environ["TREADLE_STORE"].rpartition("/")[2]
    cluster.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    cluster.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
    yield
    cluster.sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")


@pytest.mark.usefixtures("store")
async def test_results_are_kept_until_the_store_can_be_written_again(request):
    held = Held()
    async with working(Agent(tools=[held.hold], rate={"concurrent": 2})) as http:
        for _ in range(4):
            await start(http, prompt="call hold")
        await until(lambda: held.inside == 2)
        await health_is(http, "ok")  # a backlog behind long calls
        with read_only(request):
            held.go_on.set()
            await until(lambda: not held.inside)
            await health_is(http, "the store cannot be written")
            assert 'healthy{reason="the store cannot be written"} 0' in (await http.get("/metrics")).text
            assert (await http.get("/livez")).status_code == 200
        await listed(http, "runs", 4, outcome="done")
        await health_is(http, "ok")
    assert (held.calls, held.most) == (4, 2)


async def test_an_append_that_was_written_though_it_failed_is_not_written_twice(monkeypatch):
    held, store = Held(), open_store()
    append, failed = store.append, []

    async def losing_a_reply(lease, seq, new, summary, **options):
        mail = await append(lease, seq, new, summary, **options)
        if any(isinstance(each, events.CallStarted) for each in new) and not failed:
            failed.append(seq)
            raise StoreError("The sync failed.")
        return mail

    monkeypatch.setattr(type(store), "append", staticmethod(losing_a_reply))
    held.go_on.set()
    async with working(Agent(tools=[held.hold])) as http:
        await reaches(http, run := await start(http, prompt="call hold"), "done")
    started = [each for each in await Runs().events(run) if isinstance(each, events.CallStarted)]
    assert (len(failed), len(started), held.calls) == (1, 1, 1)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE workflow_status SET status = 'PENDING', queue_name = 'runs agent'",  # ends were not recorded
        "DELETE FROM queues",  # which ends their threads
        "ALTER TABLE workflow_status RENAME TO gone",
    ],
)
async def test_no_state_of_the_engine_stops_work_or_lifts_its_limit(damage, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("treadle.service.work.worker.CHECK", 0.1)
    monkeypatch.setattr("treadle.service.work.dispatcher.RESTART", 0.5)
    caplog.set_level(logging.INFO, "treadle.service")
    held = Held()

    def in_engine(sql):
        with closing(sqlite3.connect(tmp_path / "journal.db-engine", timeout=30)) as engine, engine:
            return engine.execute(sql).fetchall()

    agent = Agent(tools=[held.hold], rate={"concurrent": 1})
    async with working(agent, store=tmp_path / "journal.db") as http:
        await until(lambda: "worker.ready" in caplog.text)
        await reaches(http, await start(http), "done")
        await until(lambda: not in_engine("SELECT 1 FROM workflow_status WHERE status = 'PENDING'"))
        in_engine(damage)
        for _ in range(3):
            await start(http, prompt="call hold")
        await until(lambda: held.inside)
        if "gone" not in damage:
            await until(lambda: caplog.text.count("worker.ready") > 1)
        held.go_on.set()
        await listed(http, "runs", 4, outcome="done")
        await health_is(http, "ok")
    assert (held.calls, held.most) == (3, 1)


async def test_an_engine_that_is_slow_to_start_holds_up_no_run_and_is_no_error(monkeypatch, caplog):
    loaded = asyncio.Event()
    monkeypatch.setattr("treadle.service.work.worker.CHECK", 0.05)
    monkeypatch.setattr("treadle.service.work.dispatcher.preload", lambda _: loaded.wait())
    caplog.set_level(logging.INFO, "treadle.service")
    async with working(Agent()) as http:
        await reaches(http, await start(http), "done")
        assert ("engine.slow" in caplog.text, "engine.failed" in caplog.text) == (True, False)
        loaded.set()
        await until(lambda: "worker.ready" in caplog.text)


async def test_the_workers_loops_come_back_and_health_names_work_that_keeps_failing():
    def in_store(sql):
        return open_store().database.write(lambda connection: connection.run(sql))

    async with working(Agent()) as http:
        assert [task.cancel() for task in asyncio.all_tasks() if task.get_name().startswith("treadle ")]
        await in_store("CREATE TRIGGER no BEFORE DELETE ON endings BEGIN SELECT RAISE(FAIL, 'no'); END")
        await reaches(http, await start(http), "done")
        await health_is(http, "outcomes are due and do not move")
        await in_store("DROP TRIGGER no")
        await health_is(http, "ok")


async def test_only_the_run_whose_sub_agent_kills_the_process_ends_as_a_crash_loop():
    """Every call but the culprit's returns, unless the culprit is running too."""
    inside, killed = [], asyncio.Event()

    @tool(idempotent=True)
    async def work(name: str) -> str:
        inside.append(name)
        if name != "culprit":
            await asyncio.sleep(0.2)
        if "culprit" in inside or not serving:
            killed.set()
            await asyncio.Future()
        inside.remove(name)
        return "worked"

    async def crash(run):
        tree = launch.new_tree({})
        driver = asyncio.create_task(launch.resume(tree, agent.spec, run))
        await until(lambda: inside)
        tree.shutting_down = True  # so the journal is left as a crash would leave it
        driver.cancel()
        await asyncio.wait([driver])
        inside.clear()
        journal = await Journal.claim(tree, run)
        for _ in range(9):  # as many more drivers that died
            journal.record(events.Resumed())
        await journal.commit(release=True)

    child = Agent(name="child", tools=[work])

    @tool(idempotent=True)
    async def delegate(context: Context, name: str) -> str:
        return (await context.dispatch(child, f'call work {{"name": "{name}"}}')).name

    agent, serving = Agent(tools=[delegate]), False
    runs = [
        await start(front(agent), prompt=f'call delegate {{"name": "{name}"}}')
        for name in ("a", "culprit", "b")
    ]
    for run in runs:
        await crash(run)
    serving = True
    killed.clear()
    async with working(agent, drain=0):
        await until(killed.is_set)
    inside.clear()
    async with working(agent) as http:
        failed = await reaches(http, runs[1], "failed", reason="crash_loop")
        assert "It was calling work (agent child), which" in failed["detail"]
        await reaches(http, runs[0], "done")
        await reaches(http, runs[2], "done")
