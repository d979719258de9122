import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.journals import DONE, count, create, opening, said

from treadle.core.errors import NotFound, RunBusy, RunLost, StoreError
from treadle.core.events import Checked, Configured, Replied, Stopped
from treadle.core.messages import Reply, Text, ToolSpec
from treadle.core.outcomes import Done, Request
from treadle.core.ports.store import Query
from treadle.core.setup import Setup
from treadle.core.summary import Summary
from treadle.stores import codec, open_store

R = Summary("r", "a")


async def test_a_journal_reads_back_from_any_point(store):
    events, _ = opening("r", *map(said, "abcde"))
    lease = await store.begin(events[:2], R)
    await store.append(lease, 2, events[2:5], R, sync=False)
    await store.append(lease, 5, [], R)
    await store.append(lease, 5, events[5:], Summary("r", "a", turns=3))
    for after in range(8):
        assert await store.events("r", after) == events[after:]
    assert (await store.summary("r")).turns == 3


async def test_an_id_is_recorded_once(store):
    assert await create(store, *opening("r", said("first")))
    assert not await create(store, *opening("r", said("second")))
    assert await store.begin(*opening("r", said("third"))) is None
    assert await store.events("r", 1) == [said("first")]
    assert not await store.driven("r")


async def test_an_unknown_run_is_not_found(store):
    for call in (
        store.events,
        store.claim,
        store.summary,
        store.journals,
        lambda run: store.post({run: said("")}),
    ):
        with pytest.raises(NotFound, match="nope"):
            await call("nope")
    assert not await store.driven("nope")


@pytest.mark.parametrize("seq", [0, 2])
async def test_an_append_must_follow_the_last_event(store, seq):
    lease = await store.begin(*opening("r"))
    with pytest.raises(RunLost):
        await store.append(lease, seq, [said("x")], R)
    assert len(await store.events("r")) == 1


async def test_a_run_has_one_driver_and_an_old_lease_is_void(store):
    old = await store.begin(*opening("r"))
    assert await store.driven("r")
    with pytest.raises(RunBusy, match=str(os.getpid())):
        await store.claim("r")
    await store.release(old)
    with pytest.raises(RunLost):
        await store.append(old, 1, [said("x")], R)
    new, _ = await store.claim("r")
    await store.release(old)
    await store.append(new, 1, [said("y")], R, release=True)
    assert not await store.driven("r")
    assert await store.events("r", 1) == [said("y")]


async def test_a_driver_keeps_its_lease_until_it_has_taken_all_mail(store):
    await create(store, *opening("r"))
    await store.post({"r": said("one")})
    lease, [one] = await store.claim("r")
    await store.post({"r": said("two")})
    [two] = await store.append(lease, 1, [one.event], R, taken=[one.id], release=True)
    assert await store.driven("r")
    assert not await store.append(lease, 2, [two.event], R, taken=[two.id], release=True)
    assert not await store.driven("r")
    assert await store.events("r", 1) == [said("one"), said("two")]


async def test_mail_reaches_all_its_runs_or_none(store):
    await create(store, *opening("a"))
    with pytest.raises(NotFound):
        await store.post({"a": said("x"), "b": said("y")})
    assert not (await store.claim("a"))[1]


async def test_mail_wakes_its_own_watcher_only(store):
    await create(store, *opening("r"))
    ours, theirs, gone = asyncio.Event(), asyncio.Event(), asyncio.Event()
    with store.watch("r", gone.set):
        pass
    with store.watch("r", ours.set), store.watch("other", theirs.set):
        for _ in range(2):
            await store.post({"r": said("x")})
            await asyncio.wait_for(ours.wait(), 30)
            ours.clear()
    assert not theirs.is_set()
    assert not gone.is_set()


@pytest.mark.parametrize("size", [10, 400_000])
async def test_a_cancelled_append_is_all_or_nothing_and_never_lands_late(store, size):
    lease, seq = await store.begin(*opening("r")), 1
    for steps in range(12):
        pair = [said(f"{steps}" * size), said("end")]
        task = asyncio.create_task(store.append(lease, seq, pair, R))
        for _ in range(steps):
            await asyncio.sleep(0.0005 if steps > 3 else 0)
        task.cancel()
        await asyncio.wait([task])
        landed = await store.events("r", seq)
        assert landed in ([], pair)
        seq += len(landed)
        await store.append(lease, seq, [], R)


def test_threads_with_their_own_loops_share_a_store(store):
    async def drive(run):
        lease = await store.begin(*opening(run))
        for seq in range(1, 6):
            await store.append(
                lease, seq, [said(run)], Summary(run, "a"), sync=seq % 2 == 0, release=seq == 5
            )
        return await store.events(run, 1) == [said(run)] * 5

    async def several(thread):
        return all(await asyncio.gather(*(drive(f"{thread}-{n}") for n in range(8))))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda thread: asyncio.run(several(thread)), range(4)))


@pytest.mark.parametrize("repeat", [1, 2000])
async def test_any_text_comes_back_as_it_went_in(store, repeat):
    text = "a\0b\1\1\2 %s ? ' \" \\u0000 é 日本 🧵\n" * repeat
    events, summary = opening("r", said(text), agent=text[:30], title=text, outcome=Done({text: text}))
    await create(store, events, summary)
    assert await store.events("r") == events
    assert await store.runs(Query(agent=text[:30])) == [summary]


async def test_a_lone_surrogate_is_replaced_rather_than_losing_the_event(store):
    await create(store, *opening("r", said("caf\udce9")))
    assert await store.events("r", 1) == [said("caf\ufffd")]


async def test_a_value_that_is_not_json_is_refused(store):
    with pytest.raises(StoreError, match="not JSON"):
        await create(store, *opening("r", Checked(output=object())))


TEXTS = st.builds(lambda text, times: text * times, st.text(max_size=5), st.sampled_from([1, 1500]))
JSON = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=12,
)


@settings(max_examples=40)
@given(JSON)
def test_values_of_any_shape_and_size_survive_being_split_into_blobs(value):
    async def check():
        store, run = open_store(":memory:"), os.urandom(8).hex()
        await create(store, *opening(run, Checked(output=value), outcome=DONE))
        assert await store.events(run, 1) == [Checked(output=value)]

    asyncio.run(check())


def stored(store):
    columns = [("entries", "body"), ("blobs", "body"), ("runs", "summary")]
    return sum(count(store, f"SELECT coalesce(sum(length({c})), 0) FROM {table}") for table, c in columns)


async def test_the_summaries_of_a_run_at_work_leave_nothing_behind(store):
    requests = tuple(Request(f"q{n}", "approval", "r", text="x" * 100) for n in range(100))
    events, summary = opening("r")
    lease = await store.begin(events, summary)
    for decided in range(50):
        await store.append(lease, len(events), [], replace(summary, requests=requests[decided:]))
    assert (await store.summary("r")).requests == requests[49:]
    assert count(store, "SELECT count(*) FROM blobs") == 0


async def test_the_same_tools_are_stored_once_whatever_the_instructions(store):
    tools = tuple(ToolSpec(f"tool{n}", "d" * 500, {}) for n in range(100))
    for n in range(20):
        await create(store, *opening(f"r{n}", Configured(Setup(instructions=f"Task {n}", tools=tools))))
    assert stored(store) < 70_000
    assert (await store.events("r7"))[1].setup.tools == tools


async def test_a_long_answer_is_stored_once(store):
    answer = "word " * 20_000
    events = Replied(Reply((Text(answer),), "end")), Stopped(Done(answer))
    await create(store, *opening("r", *events, outcome=Done(answer)))
    assert stored(store) < len(answer) * 1.1


async def test_old_events_are_upgraded_as_they_are_read(store, monkeypatch):
    await create(store, *opening("r", said("old")))
    monkeypatch.setattr(codec, "FORMAT", codec.FORMAT + 1)
    monkeypatch.setitem(codec.UPGRADES, codec.FORMAT - 1, lambda event: event | {"at": 7.0})
    assert [event.at for event in await store.events("r")] == [7.0, 7.0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE entries SET format = 99", "newer format"),
        ("DELETE FROM entries", "events are missing"),
        ("DELETE FROM blobs", "value is missing"),
        ("UPDATE blobs SET body = substr(body, 1, 9)", "corrupt"),
    ],
)
async def test_a_journal_that_cannot_be_read_whole_says_why(store, damage, message):
    await create(store, *opening("r", said("x" * 9000)))
    await store.database.write(lambda connection: connection.run(damage))
    with pytest.raises(StoreError, match=message):
        await store.events("r")


async def test_among_many_appends_at_once_a_fault_or_a_cancel_harms_only_its_own(store):
    leases = await asyncio.gather(*(store.begin(*opening(f"r{n}")) for n in range(20)))
    appends = [
        asyncio.create_task(
            store.append(lease, 9 if n == 5 else 1, [said(lease.run)], Summary(lease.run, "a"))
        )
        for n, lease in enumerate(leases)
    ]
    await asyncio.sleep(0)
    appends[3].cancel()
    await asyncio.wait(appends)
    assert isinstance(appends[5].exception(), RunLost)
    assert await store.events("r5", 1) == []
    for n in set(range(20)) - {3, 5}:
        assert appends[n].result() == []
        assert await store.events(f"r{n}", 1) == [said(f"r{n}")]
