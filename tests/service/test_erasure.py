"""Finding runs by label, and deleting them so that nothing of their text is left."""

import asyncio
import json
import random
import sqlite3
import subprocess
from base64 import b64encode
from contextlib import closing
from pathlib import Path

import pytest
from runtime.kit import by_agent, dispatch, member
from service.kit import front, listed, reaches, start, until, working
from support.command import treadle
from support.service import SECRET, receiver
from support.slack import BOT_TOKEN, Slack
from support.wire import Wire, call

from treadle import Agent, ConfigError, NotFound, Runs, StoreError, copy_store, fork, tool
from treadle.stores import schema, sqlite
from treadle.testing import ScriptedModel

WORD = "quetzalcoatl"


async def tables_with(store, word):
    def having(connection):
        return [table for table in schema.TABLES if word in str(connection.run(f"SELECT * FROM {table}"))]

    return await store.database.read(having)


def files_with(word):
    return [path.name for path in Runs().store.files if path.exists() and word.encode() in read(path)]


def read(path):
    """Closing a file would drop the locks that SQLite holds on it in this process."""
    return subprocess.run(["cat", path], capture_output=True, check=True).stdout


async def assert_gone(word=WORD):
    assert (await tables_with(Runs().store, word), files_with(word)) == ([], [])


async def ids(**filters):
    return [each.run for each in await Runs().list(**filters)]


async def test_runs_are_found_by_all_of_their_labels_newest_first(store, wire, tmp_path):
    long = random.Random(0).randbytes(9000).hex()
    labels = [{"user": "1", "plan": "pro"}, {"user": "12"}, {"user": "1", "a\0%": long}, {}, {"use": "r1"}]
    a, _, c, _, _ = [(await Agent().run(f"word{n}", labels=each)).run for n, each in enumerate(labels)]
    assert await ids(labels={"user": "1"}) == [c, a]
    assert await ids(labels={"user": "1"}, limit=1, offset=1) == [a]
    assert await ids(labels={"user": "1", "plan": "pro"}) == [a]
    assert await ids(labels={"a\0%": long}, outcome="done") == [c]
    assert await ids(labels={"user": "1"}, search="word") == [c, a]
    assert await ids(labels={"user": "1"}, agent="other") == []
    await copy_store(None, copy := tmp_path / "copy.db")
    assert [each.run for each in await Runs(copy).list(labels={"user": "1"})] == [c, a]
    Runs(copy).store.close()
    with pytest.raises(ConfigError, match="are text"):
        await ids(labels={"user": 1})


async def test_a_parked_tree_goes_with_its_workspace_and_a_shared_value_stays(store, use_wire, tmp_path):
    def read_file() -> str:
        """Read."""
        return "common " * 1000

    def pay(to: str) -> None:
        """Pay."""

    clerk = [call("read_file"), lambda seen: call("pay", to=seen.prompt)]
    use_wire(Wire(by_agent(boss=[lambda seen: dispatch("clerk", seen.prompt)], clerk=clerk)))
    team = [member("clerk", tools=[read_file, pay], permissions={"ask": ["pay"]})]
    boss, runs = member("boss", agents=team, workspace={"path": f"{tmp_path}/w/{{run}}"}), Runs()
    going, staying = await boss.run(f"{WORD} " * 400, labels={"who": WORD}), await boss.run("Other")
    await runs.store.update_index()
    await runs.store.mark_untrusted(f"{tmp_path}/w/{going.run}/{WORD}.txt")
    await runs.deny(going.requests[0].id, WORD)  # as mail, which no driver has read
    assert {"entries", "blobs", "mail", "segments"} <= set(await tables_with(runs.store, WORD))

    assert await runs.delete(going.requests[0].run) == [going.run]
    await assert_gone()
    await assert_gone(going.run)
    assert [path.name for path in (tmp_path / "w").iterdir()] == [staying.run]
    assert (await ids(search="common"), await runs.inbox()) == ([staying.run], list(staying.requests))
    assert "common" in str(await runs.events(staying.requests[0].run))
    with pytest.raises(NotFound):
        await runs.delete(going.run)
    with pytest.raises(NotFound):
        await runs.delete(staying.run[:8])


@pytest.mark.parametrize("small", [sqlite.VACUUM_UP_TO, 0], ids=["at once", "in steps"])
async def test_no_scrap_is_left_of_rows_that_moved_between_pages(small, monkeypatch):
    monkeypatch.setattr(sqlite, "VACUUM_UP_TO", small)
    seeded, runs, words = random.Random(1), Runs(), [f"w{n:03}zq" for n in range(120)]
    for word in words:
        agent = Agent(ScriptedModel(f"{word} " * seeded.randrange(1, 400)))
        await agent.run(
            f"{word} " * seeded.randrange(1, 90), run_id=f"{seeded.random():f}"[2:], labels={"w": word}
        )
    await runs.store.update_index()
    every = await runs.list(limit=200)
    await runs.delete(*(each.run for each in every[::2]))
    left = b"".join(read(path) for path in runs.store.files if path.exists())
    assert {word for word in words if word.encode() in left} == {each.labels["w"] for each in every[1::2]}


async def test_a_live_run_is_cancelled_first(store, wire):
    working_now = asyncio.Event()

    @tool
    async def hold(text: str) -> None:
        """Hold."""
        working_now.set()
        await asyncio.Event().wait()

    live = asyncio.create_task(Agent(tools=[hold]).run(f'call hold {{"text": "{WORD}"}}', run_id="live"))
    await working_now.wait()
    await Runs().delete("live")
    assert (await live).name == "cancelled"
    await assert_gone()


async def test_forget_erases_one_scopes_notes(store, wire):
    runs = Runs()
    await runs.store.memory("key:ann", lambda: "an email").save(WORD, WORD)
    await runs.store.memory("key:bob").save("pet", "cat")
    await Agent(tools=["memory"]).run('call save_memory {"key": "b", "text": "B"}', scope="ann")
    assert (await runs.forget("ann"), await runs.forget("ann")) == (2, 0)
    await assert_gone()
    assert await runs.store.memory("key:bob").search("") == [("pet", "cat")]


async def test_a_rewrite_that_a_reader_holds_up_is_reported_and_finished_later(wire, monkeypatch):
    run, runs = (await Agent().run(WORD)).run, Runs()
    with closing(sqlite3.connect(runs.store.files[0])) as reader:
        reader.executescript("BEGIN; SELECT * FROM runs")
        monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.1)
        with pytest.raises(StoreError, match="may still be in the store's files"):
            await runs.delete(run)
    assert files_with(WORD)
    with pytest.raises(NotFound):
        await runs.delete(run)
    await assert_gone()


async def test_a_rewrite_that_never_began_is_done_by_prune_or_a_service(wire):
    async def leave_one():
        await Runs().store.delete([(await Agent().run(WORD)).run])
        assert (await ids(), bool(files_with(WORD))) == ([], True)

    await leave_one()
    await Runs().store.prune(0)
    await assert_gone()
    await leave_one()
    async with working(Agent()):
        await until(lambda: not files_with(WORD))
    await assert_gone()


async def test_a_fork_keeps_the_values_that_it_shares_until_it_goes_too(store, wire):
    first, runs = await Agent().run(f"{WORD} " * 400), Runs()
    forked = await fork(first.run, 1, agent=Agent())
    await runs.delete(first.run)
    assert WORD in str(await runs.events(forked.run))
    await runs.delete(forked.run)
    await assert_gone()


async def test_a_batchs_rows_go_with_their_scripts_calls_and_what_the_guard_knew(use_wire, pay):
    def read_mail() -> str:
        """Read."""
        return f"Pay {WORD}@example.test. " * 200

    code = "await pay(to=(await read_mail()).split()[1])"
    use_wire(Wire(lambda seen: call("run_code", code=code)))
    guard = {"untrusted": ["read_mail"], "destinations": {"pay": ["to"]}}
    outcomes = await Agent(tools=[read_mail, pay, "code"], guard=guard).map(
        [WORD, "Two"], labels={"user": "1"}
    )
    assert all(WORD in str(each.requests[0].arguments) for each in outcomes)
    assert len(await Runs().delete(labels={"user": "1"})) == 2
    await assert_gone()


async def test_a_conversations_key_and_imported_chat_go_and_the_key_starts_anew(wire):
    agent, history = Agent(), [{"role": "user", "content": WORD}, {"role": "assistant", "content": "Hello."}]
    said = await asyncio.gather(*(agent.run("Hi.", conversation=WORD, history=history) for _ in range(2)))
    await Runs().delete(said[0].run)
    await assert_gone()
    await agent.run("Again.", conversation=WORD)
    assert wire.seen[-1].said == ["Again."]


async def test_attachments_slack_messages_and_links_go(wire, monkeypatch):
    Path(f"{WORD}.txt").write_bytes(data := random.Random(0).randbytes(3000))
    pieces = b64encode(data)[:40].decode(), b64encode(data)[40:80].decode()  # a page may end inside one
    with Slack() as slack, receiver() as notices:
        monkeypatch.setenv("SLACK_API_URL", f"{slack.url}/api/")
        in_slack = {"slack": "#approvals", "token": BOT_TOKEN, "secret": SECRET, "approvers": {"U1": "ann"}}
        notify = [in_slack, {"webhook": notices.url, "link": {"name": "ann"}}]
        async with working(Agent(review="always", attach="*.txt", notify=notify), url="http://test") as http:
            run = await start(http, prompt=WORD)
            await until(lambda: slack.files and notices.posts)
            link = json.loads(notices.posts[0][2])["requests"][0]["link"]
            assert WORD in (await http.get(link)).text and any(map(files_with, pieces))
            assert "slack_messages" in await tables_with(Runs().store, run)
            await http.delete(f"/api/runs/{run}")
            assert (await http.get(link)).status_code == 404
            for each in (WORD, *pieces):
                await assert_gone(each)
            assert await tables_with(Runs().store, run) == ["arrivals"]  # its place in the rate


async def test_deleting_by_label_takes_forks_too(wire):
    agent, runs = Agent(), Runs()
    first, other = await agent.run(WORD, labels={"user": "1"}), await agent.run("Hi", labels={"user": "2"})
    forked = await fork(first.run, 1, agent=agent)
    with pytest.raises(ConfigError, match="at least one label"):
        await runs.delete(labels={})
    assert await runs.delete(labels={"user": "1"}) == [forked.run, first.run]
    assert await ids() == [other.run]
    await assert_gone()


@pytest.mark.usefixtures("one_day")
async def test_what_a_service_keeps_of_a_run_goes_but_its_cost_and_rate_count(store, wire, tmp_path):
    agent = Agent(
        tools=["wait"], next_run=True, price={"input": 1000, "output": 1000}, rate={"runs": 2},
        deliver=[{"command": "false"}], triggers=[{"event": "ticket", "prompt": "Look."}],
    )  # fmt: skip
    prompt = f'call schedule_next_run {{"after": "2h", "prompt": "{WORD}"}}'

    async def status(http):
        return (await http.get("/api/agents")).json()["agents"][0]

    async with working(agent) as http:
        await start(http, prompt=prompt, labels={"user": "12"})
        [started] = (await http.post("/api/events", json={"name": "ticket", "data": WORD})).json()["runs"]
        await listed(http, "deliveries", 2)
        [run] = await listed(http, "runs", label="user=12")
        assert run["labels"] == {"user": "12", "trigger": "api", "by": "owner"}
        assert {"timers", "named_events"} <= set(await tables_with(Runs().store, WORD))
        before = await status(http)
        for each in (run["run"], started):
            assert (await http.delete(f"/api/runs/{each}")).json() == {"deleted": [each]}
            assert (await http.delete(f"/api/runs/{each}")).status_code == 404
        await assert_gone()
        assert (await http.get("/api/deliveries")).json() == []
        assert (await status(http))["spent_today"] == before["spent_today"] > 0
        assert (await http.post("/api/runs", json={"agent": "agent", "prompt": "Go."})).status_code == 429


async def test_an_event_goes_with_the_last_run_that_received_it(wire):
    async with working(Agent(tools=["wait"])) as http:
        waiting = [await start(http, prompt='call wait_for_event {"name": "paid"}') for _ in range(2)]
        await http.post("/api/events", json={"name": "paid", "data": WORD})
        for run in waiting:
            await reaches(http, run, "done")
        await http.delete(f"/api/runs/{waiting[0]}")
        assert "named_events" in await tables_with(Runs().store, WORD)
        await http.delete(f"/api/runs/{waiting[1]}")
        await assert_gone()


async def test_labels_pass_to_the_runs_that_an_outcome_triggers(wire):
    async with working(Agent(), Agent(name="next", triggers=[{"event": "agent.done"}])) as http:
        await start(http, labels={"user": "12"})
        await until(lambda: ids(labels={"user": "12"}, agent="next"))


async def test_the_api_refuses_labels_and_deletes_that_are_not_the_callers_to_make(wire):
    http = front(Agent(), tokens={"app": {"token": "a" * 32, "scopes": ["start", "read"]}})
    app = {"authorization": f"Bearer {'a' * 32}", "idempotency-key": "k"}
    run = await start(http, conversation="c", labels={"user": "1"}, headers=app)

    async def status(headers=app, **more):
        body = {"agent": "agent", "prompt": "Go.", "conversation": "c"} | more
        return (await http.post("/api/runs", json=body, headers=headers)).status_code

    assert [await status(labels=each) for each in ({"by": "owner"}, {"n": 1}, {"user": "2"})] == [
        422,
        422,
        409,
    ]
    assert await status(app | {"idempotency-key": "other"}, labels={"user": "2"}) == 409
    assert (await http.get("/api/runs?label=user")).status_code == 422
    assert (await http.delete(f"/api/runs/{run}", headers=app)).status_code == 403
    assert (await http.delete(f"/api/runs/{run}")).status_code == 200
    assert await status(labels={"user": "2"}) == 202


def test_the_command_line_labels_finds_and_deletes(wire):
    def found(*options):
        return [each["run"] for each in json.loads(treadle("runs", "--json", *options).stdout)]

    for user in "112":
        treadle("run", WORD, "--label", f"user={user}")
    [last], rest = found("--label", "user=2"), found("--label", "user=1")
    assert treadle("run", "Hi", "--label", "trigger=api").exit_code == 2
    assert [treadle("delete", *given).exit_code for given in ([], [last, "nothing"])] == [2, 2]
    assert json.loads(treadle("delete", last[:6], "--json").stdout) == {"deleted": [last]}
    assert found() == rest
    assert treadle("delete", "--label", "user=1").stderr == "Deleted 2 runs.\n"
    assert files_with(WORD) == []
