import asyncio
import os

import pytest
from support.journals import create, opening, park, said, until

from treadle.core.errors import RunBusy
from treadle.stores import open_store


async def test_processes_race_to_create_drive_and_decide_and_each_happens_once(shared, spawn):
    racers = [spawn("race", shared, name, 8) for name in "wxyz"]

    def go():
        for racer in racers:
            racer.say()
        return sorted(racer.hear() for racer in racers)

    assert [racer.hear() for racer in racers] == ["ready"] * 4
    assert go() == ["False", "False", "False", "True"]
    assert [racer.hear() for racer in racers] == ["finished"] * 4
    store = open_store(shared)
    texts = [event.content[0].text for event in await store.events("shared", 1)]
    assert sorted(texts) == [f"{name} {n}" for name in "wxyz" for n in range(8)]
    await park(store, "parked", "q")
    assert go() == ["AlreadyDecided"] * 3 + ["decided"]


async def test_a_live_driver_is_refused_and_a_killed_one_is_taken_over_at_once(shared, spawn):
    store, holder = open_store(shared), spawn("hold", shared, "r")
    assert holder.hear() == "ready"
    with pytest.raises(RunBusy, match=f"process {holder.pid} on "):
        await store.claim("r")
    assert await store.due() == []
    holder.kill()
    holder.wait()
    assert len(await store.due()) == 1
    await store.claim("r")


async def test_a_killed_writer_loses_no_acknowledged_append_and_tears_none(shared, spawn):
    store = open_store(shared)
    await create(store, *opening("r"))
    for appends in (3, 40):
        writer = spawn("write", shared, "r")
        heard = [writer.hear() for _ in range(appends)]
        writer.kill()
        heard += writer.stdout.read().split()
        writer.wait()
        events = await store.events("r")
        assert len(events) - int(heard[-1]) in (0, 2)
        assert events[2::2] == [said(str(seq)) for seq in range(1, len(events), 2)]


async def test_mail_from_another_process_wakes_a_watcher(shared, spawn):
    store, woken = open_store(shared), asyncio.Event()
    await store.begin(*opening("r"))
    with store.watch("r", woken.set):
        spawn("post", shared, "r")
        await asyncio.wait_for(woken.wait(), 60)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
async def test_a_fork_inherits_no_lease_and_can_use_the_store(shared, spawn):
    parent = spawn("fork", shared)
    assert parent.hear() == "ready"
    parent.wait()
    parent.say()
    assert [parent.hear(), parent.hear()] == ["RunLost", "begun"]
    store = open_store(shared)
    await store.claim("parent")
    assert await store.driven("child")
    parent.say()

    async def child_is_gone():
        return not await store.driven("child")

    await until(child_is_gone)
