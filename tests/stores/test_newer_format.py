"""A run that a newer Treadle wrote to is refused, and holds up no other."""

import asyncio
import time

import pytest
from service.kit import front, reaches, script, start, working
from support.command import treadle
from support.journals import DONE, approve, count, create, ids, opening, park, said
from support.service import TOKEN
from support.wire import Wire

from treadle import Agent, StoreError, copy_store
from treadle.core.events import Stopped
from treadle.core.ports.store import Query
from treadle.stores import open_store, pending_outcomes, requests, spend
from treadle.stores.service import timers

UPGRADE = "Upgrade Treadle"


async def run_sql(store, sql, *values):
    await store.database.write(lambda connection: connection.run(sql, *values))


async def rewrite(store, table, column, old, new):
    """Change the first row that holds `old` to what a newer Treadle might have written."""
    rows = await store.database.read(lambda connection: connection.run(f"SELECT {column} FROM {table}"))
    body = next(body for (body,) in rows if old in body)
    await run_sql(store, f"UPDATE {table} SET {column} = ? WHERE {column} = ?", body.replace(old, new), body)


async def raise_format(store, run, table="entries"):
    await run_sql(store, f"UPDATE {table} SET format = 99 WHERE run = ?", run)


async def test_an_unknown_event_is_refused_with_advice_to_upgrade(store):
    await create(store, *opening("r", said("hello")))
    await rewrite(store, "entries", "body", b'"said"', b'"whistled"')
    with pytest.raises(StoreError, match=f"whistled.*{UPGRADE}"):
        await store.events("r")


@pytest.mark.parametrize("changed", ["format", "verb"])
async def test_a_decision_that_is_not_understood_reaches_no_driver(store, changed):
    await park(store, "r", "q")
    await store.post({"r": approve("q")})
    if changed == "format":
        await raise_format(store, "r", "mail")
    else:
        await rewrite(store, "mail", "body", b'"approve"', b'"amend"')
    with pytest.raises(StoreError, match=UPGRADE):
        await store.claim("r")
    assert not await store.driven("r")
    assert count(store, "SELECT count(*) FROM mail") == 1


async def test_a_newer_run_takes_no_mail(store):
    await park(store, "r", "q")
    await raise_format(store, "r")
    with pytest.raises(StoreError, match=UPGRADE):
        await store.post({"r": approve("q")})
    assert count(store, "SELECT state FROM requests") == "open"


@pytest.mark.parametrize("query", [Query(), Query(search="hello")])
async def test_a_newer_summary_is_listed_with_advice_and_no_outcome(store, query):
    await create(store, *opening("new", said("hello"), outcome=DONE, created=2.0))
    await create(store, *opening("old", said("hello"), created=1.0))
    await rewrite(store, "runs", "summary", b'"done"', b'"paused"')
    new, old = await store.runs(query)
    assert (new.run, new.agent, new.created, new.outcome, old.run) == ("new", "a", 2.0, None, "old")
    assert UPGRADE in new.title
    with pytest.raises(StoreError, match=UPGRADE):
        await store.summary("new")


async def test_newer_requests_leave_their_places_in_the_inbox_to_others(store):
    await park(store, "r0", "q0")
    await rewrite(store, "requests", "body", b'"approval"', b'"riddle"')
    _, *others = [await park(store, f"r{n}", f"q{n}", created=float(n)) for n in (1, 2, 3, 4)]
    await raise_format(store, "r1")
    assert await store.inbox() == others
    assert await store.inbox(2) == others[:2]
    assert await store.database.read(lambda connection: requests.inbox(connection, 9, 0, ["a"])) == others
    with pytest.raises(StoreError, match=UPGRADE):
        await store.request("q0")


async def test_newer_runs_are_not_due_and_hide_none_that_is(store):
    await create(store, *opening("summary", outcome=DONE))
    await rewrite(store, "runs", "summary", b'"done"', b'"paused"')
    for run in ("journal", "mail"):
        await create(store, *opening(run))
    await store.post({"summary": said("hello"), "mail": said("hello")})
    await raise_format(store, "journal")
    await raise_format(store, "mail", "mail")
    await create(store, *opening("old", created=1.0))
    assert ids(await store.due(limit=1)) == ["old"]


async def test_the_outcome_of_a_newer_run_is_left_for_a_newer_service(store):
    for run, updated in (("new", 1.0), ("old", 2.0)):
        events, summary = opening(run, Stopped(DONE), labels={"trigger": "api"}, updated=updated)
        await store.database.write(lambda connection, summary=summary: spend.track(connection, summary))
        await create(store, events, summary)
    await raise_format(store, "new")
    [pending] = await store.database.read(lambda connection: pending_outcomes.oldest(connection, ["a"], 1))
    assert pending.run == "old"


async def test_a_timer_with_an_unknown_field_is_kept_and_not_fired(store):
    old = timers.Timer("old", "a", 2.0, timers.ScheduledRun("Go.", {}))
    await store.database.write(lambda connection: timers.add(connection, old))
    await run_sql(store, "INSERT INTO timers VALUES ('new', 'a', 1, ?)", b'{"prompt":"","labels":{},"if":1}')
    assert await store.database.read(lambda connection: timers.upcoming(connection, "a", 9, 1)) == [old]
    with pytest.raises(StoreError, match=UPGRADE):
        await store.database.read(lambda connection: timers.get(connection, "new"))


async def test_a_copy_keeps_what_it_cannot_read_as_it_is(tmp_path, shared):
    source = open_store(tmp_path / "laptop.db")
    await create(source, *opening("r", said("hello"), outcome=DONE))
    await rewrite(source, "runs", "summary", b'"done"', b'"paused"')
    await raise_format(source, "r")
    assert await copy_store(tmp_path / "laptop.db", shared) == 1
    for sql in ("SELECT summary FROM runs", "SELECT format FROM entries", "SELECT body FROM entries"):
        assert count(open_store(shared), sql) == count(source, sql)


async def test_the_command_line_the_console_and_a_service_go_on_with_other_runs(use_wire):
    use_wire(Wire(script))
    store = open_store()
    await park(store, "new-summary", "hidden", agent="agent")
    await rewrite(store, "runs", "summary", b'"waiting"', b'"paused"')
    await park(store, "old", "shown", agent="agent", created=time.time())
    queued = await start(front(Agent()))
    await raise_format(store, queued)
    assert UPGRADE in (await asyncio.to_thread(treadle, "runs")).stdout
    assert UPGRADE in (await asyncio.to_thread(treadle, "show", queued)).stderr
    async with working(Agent()) as http:
        await reaches(http, await start(http), "done")
        assert len((await http.get("/api/runs")).json()) == 4
        http.base_url = "http://localhost"  # the console serves no other host
        await http.get("/", params={"token": TOKEN})
        assert UPGRADE in (await http.get("/runs")).text
        inbox = await http.get("/")
        assert (inbox.status_code, "shown" in inbox.text) == (200, True)
    assert (await store.summary(queued)).outcome is None


async def test_a_decision_with_an_unknown_field_is_never_read_as_a_plain_approval(store):
    await park(store, "r", "q")
    await store.post({"r": approve("q")})
    await rewrite(store, "mail", "body", b'"approve"', b'"approve","only_if":"it rains"')
    with pytest.raises(StoreError, match=f"only_if.*{UPGRADE}"):
        await store.claim("r")
