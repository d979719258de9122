"""An answer is kept until it is sent or dismissed."""

import asyncio
import json
import re
import threading
import time

import pytest
from service.kit import front, listed, start, until, working
from support.command import treadle
from support.journals import DONE, count, create, opening, said
from support.service import PATIENCE, TOKEN, receiver

from treadle import Agent, Runs, copy_store
from treadle.stores import codec, open_store, outbox

BROKEN = {"command": "exit 1", "attempts": 1}
TOKENS = {
    "reader": {"token": "token-of-reader", "scopes": ["read"]},
    "other": {"token": "token-of-other", "scopes": ["manage"], "agents": ["other"]},
}

pytestmark = pytest.mark.usefixtures("wire")


async def prune(*words):
    return await asyncio.to_thread(treadle, "prune", "--older-than", "0s", *words)


async def pruned(*words):
    return json.loads((await prune("--json", *words)).stdout)["pruned"]


async def test_an_answer_that_failed_for_good_outlives_pruning_until_it_is_sent(store):
    long = "word " * 1000  # a blob, which the first run shares
    with receiver(410) as out:
        agent = Agent(deliver=[{"webhook": out.url}])
        by_hand = await agent.run(long)
        async with working(agent) as http:
            run = await start(http, prompt=long)
            [failed] = await listed(http, "deliveries", state="failed")
            result = await prune("--json")
            told = {"pruned": [by_hand.run], "kept": {run: "undelivered"}, "dry_run": False}
            assert json.loads(result.stdout) == told
            assert f"Kept 1 run with an answer or a notification still to deliver: {run}." in result.stderr
            await http.post(f"/api/deliveries/{failed['id']}/retry")
            await listed(http, "deliveries", state="sent")
            assert (await http.post(f"/api/deliveries/{failed['id']}/dismiss")).status_code == 409
    assert json.loads(out.posts[-1][2])["output"] == by_hand.output
    assert await pruned() == [run]


async def test_a_manager_dismisses_an_answer_and_a_failed_notice_keeps_nothing(store):
    agent = Agent(deliver=[BROKEN], notify=[BROKEN])
    async with working(agent) as http:
        run = await start(http)
        failed = {each["type"]: each["id"] for each in await listed(http, "deliveries", 2, state="failed")}
    http, route = front(Agent(), tokens=TOKENS), f"/api/deliveries/{failed['run.done']}"
    await http.post(f"{route}/retry")  # its target has been removed
    async with working(Agent()):
        await listed(http, "deliveries", 2, state="failed")
    for name in TOKENS:
        response = await http.post(f"{route}/dismiss", headers={"authorization": f"Bearer token-of-{name}"})
        assert response.status_code == 403
    assert await pruned() == []
    assert [(await http.post(f"{route}/dismiss")).json()["state"] for _ in range(2)] == ["dismissed"] * 2
    assert await pruned() == [run]
    assert (await http.post(f"{route}/retry")).status_code == 404


async def test_a_dismissed_answer_can_be_retried_until_its_run_is_pruned():
    with receiver(410) as out:
        async with working(Agent(deliver=[{"webhook": out.url}])) as http:
            await start(http, prompt="One.")
            [failed] = await listed(http, "deliveries", state="failed")
            await http.post(f"/api/deliveries/{failed['id']}/dismiss")
            assert (await http.post(f"/api/deliveries/{failed['id']}/retry")).status_code == 202
            await listed(http, "deliveries", state="sent")
    assert [json.loads(post[2])["output"] for post in out.posts] == ["echo: One."] * 2


async def test_an_answer_is_owed_to_the_targets_that_its_agent_has_when_a_service_acts_on_it():
    agent = Agent(deliver=[BROKEN])
    run = (await agent.resume(await start(front(agent)))).run
    assert await pruned() == []
    async with working(Agent()) as http:
        await until(lambda: not count(Runs().store, "SELECT count(*) FROM endings"))
        assert (await http.get("/api/deliveries")).json() == []
    assert await pruned() == [run]


async def test_the_agents_page_dismisses_a_failed_delivery():
    async with working(Agent(deliver=[BROKEN])) as http:
        run = await start(http)
        await listed(http, "deliveries", state="failed")
        http.base_url = "http://localhost"
        page = (await http.get("/agents", params={"token": TOKEN}, follow_redirects=True)).text
        form = {"form_key": re.search(r'name="form_key" value="(\w+)"', page)[1], "back": "agents"}
        action = re.search(r'action="([^"]+/dismiss)"', page)[1]
        page = (await http.post(action, data=form, follow_redirects=True)).text
    assert "Dismissed." in page and "Failed deliveries" not in page
    assert await pruned() == [run]


async def test_with_no_service_prune_dismisses_only_the_run_that_is_named(store):
    agent = Agent(deliver=[BROKEN])
    async with working(agent) as http:
        failed = await start(http)
        await listed(http, "deliveries", state="failed")
    unsettled = (await agent.resume(await start(front(agent)))).run
    queued = await start(front(agent))
    waiting = (await Agent(review="always").run("Go.")).run
    assert json.loads((await prune("--json")).stdout)["kept"] == {
        failed: "undelivered", unsettled: "undelivered", queued: "unfinished", waiting: "waiting"
    }  # fmt: skip
    assert (await prune("--dismiss", failed, "--dry-run")).exit_code == 2
    assert (await prune("--dismiss", failed, "--dismiss", "nothing")).exit_code == 2
    assert await pruned("--dismiss", unsettled) == [unsettled]
    assert await pruned("--dismiss", failed[:6]) == [failed]


async def test_a_retried_answer_does_not_replace_the_file_of_a_later_one(tmp_path):
    (folder := tmp_path / "out").touch()
    async with working(Agent(deliver=[{"file": folder / "{run}.md", "attempts": 1}])) as http:
        run = await start(http, prompt="One.", conversation="c")
        [failed] = await listed(http, "deliveries", state="failed")
        folder.unlink()
        await start(http, prompt="Two.", conversation="c")
        await listed(http, "deliveries", state="sent")
        await http.post(f"/api/deliveries/{failed['id']}/retry")
        await listed(http, "deliveries", 2, state="sent")
    files = {path.name: path.read_text() for path in folder.iterdir()}
    assert files == {f"{run}.md": "echo: Two.", f"{run}.{failed['id']}.md": "echo: One."}


def failed_answer(run, text):
    delivery = outbox.Delivery("msg_1", run, "a", "run.done", "", 0, "", 0, 0, "failed")
    return lambda connection: outbox.add(connection, delivery, codec.encode({"output": text}))


async def answer_in(store):
    return json.loads((await store.database.read(lambda link: outbox.get(link, "msg_1")))[1])["output"]


async def test_copying_again_keeps_an_answer_that_only_the_target_has_failed_to_send(store, tmp_path):
    laptop, target, agent = tmp_path / "laptop.db", Runs().store, Agent()
    run = (await agent.run("One.", store=laptop)).run
    await copy_store(laptop, None)
    await target.database.write(failed_answer(run, "x" * 5000))
    await agent.send(run, "Two.", store=laptop)
    assert await copy_store(laptop, None) == 1
    await create(target, *opening("old", said("x" * 5000), outcome=DONE))
    assert await pruned() == ["old"]
    assert await answer_in(target) == "x" * 5000


async def test_pruning_does_not_take_the_blob_of_an_answer_that_is_being_posted(postgres_url):
    store, posted, go_on = open_store(postgres_url), threading.Event(), threading.Event()
    await create(store, *opening("old", said("x" * 5000), outcome=DONE))
    await create(store, *opening("new", outcome=DONE, updated=time.time()))

    def post(connection):
        failed_answer("new", "x" * 5000)(connection)
        posted.set()
        go_on.wait(PATIENCE)

    posting = asyncio.create_task(store.database.write(post))
    await until(posted.is_set)
    pruning = asyncio.create_task(store.prune(1))
    await until(lambda: pruning.done() or count(store, "SELECT count(*) FROM pg_locks WHERE NOT granted"))
    go_on.set()
    assert await asyncio.gather(posting, pruning) == [None, ["old"]]
    assert await answer_in(store) == "x" * 5000
    store.close()
