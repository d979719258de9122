import time

import pytest
from support.journals import DONE, create, ids, opening, park, said

from treadle.core.errors import NotFound
from treadle.core.events import Replied
from treadle.core.messages import Call, Reply
from treadle.core.outcomes import Cancelled, Failed, Waiting
from treadle.core.ports.store import Query
from treadle.core.summary import Summary
from treadle.stores import search


async def test_root_runs_are_listed_newest_first_and_filtered(store):
    await create(store, *opening("r1", created=1, outcome=DONE))
    await create(store, *opening("r2", created=2, agent="b"))
    await create(store, *opening("child", created=4, ancestors=("r1",)))
    lease = await store.begin(*opening("r3", created=3, agent="b"))
    await store.append(lease, 1, [], Summary("r3", "b", created=3, outcome=Failed()))
    for query, expected in {
        Query(): ["r3", "r2", "r1"],
        Query(agent="b"): ["r3", "r2"],
        Query(outcome="running"): ["r2"],
        Query(agent="b", outcome="failed"): ["r3"],
        Query(since=2, until=3): ["r2"],
        Query(limit=1, offset=1): ["r2"],
        Query(limit=10**30, search=" "): ["r3", "r2", "r1"],
        Query(limit=-1): [],
    }.items():
        assert ids(await store.runs(query)) == expected, query


async def test_a_unique_prefix_is_enough_and_an_exact_id_wins(store):
    for run in ("ab", "abc1", "abd2"):
        await park(store, run, f"q{run}")
    assert (await store.summary("ab")).run == "ab"
    assert (await store.summary("abc")).run == "abc1"
    assert (await store.request("qabd")).run == "abd2"
    with pytest.raises(NotFound, match="Several runs"):
        await store.summary("a")
    for prefix in ("", "%", "a_c", "abc\0", "\udcff"):
        with pytest.raises(NotFound, match="no run"):
            await store.summary(prefix)


async def test_a_tree_is_listed_and_loaded_from_any_of_its_runs(store):
    tree = {"root": (), "z": ("root",), "y": ("root", "z"), "x": ("root",), "other": ()}
    for created, (run, ancestors) in enumerate(tree.items()):
        await create(store, *opening(run, said(run), ancestors=ancestors, created=created))
    assert ids(await store.descendants("root")) == ["z", "y", "x"]
    assert await store.journals("z") == {"z": await store.events("z"), "y": await store.events("y")}


async def test_a_run_is_due_when_it_needs_a_driver_and_has_none(store):
    await create(store, *opening("new", created=1))
    await create(store, *opening("mailed", created=2, outcome=DONE, agent="b"))
    await store.post({"mailed": said("more")})
    await create(store, *opening("parent", created=3, outcome=Waiting()))
    await park(store, "child", "q1", expires=1, ancestors=("parent",))
    await create(store, *opening("cancelled", outcome=Cancelled()))
    await park(store, "left", "q2", expires=1, ancestors=("cancelled",))
    await park(store, "parked", "q3", expires=time.time() + 3600)
    await create(store, *opening("done", outcome=DONE))
    lease = await store.begin(*opening("driven", created=0))
    assert ids(await store.due()) == ["new", "mailed", "parent"]
    assert ids(await store.due(["a"], 1)) == ["new"]
    assert await store.due([]) == []
    await store.release(lease)
    assert ids(await store.due(["a"])) == ["driven", "new", "parent"]


async def test_search_finds_every_word_anywhere_in_a_tree(store):
    call = Replied(Reply((Call("c", "look", '{"city": "Z\\u00fcrich"}'),), "tools"))
    await create(store, *opening("r1", said("Die STRASSE zum Café"), call, created=1))
    await create(store, *opening("kid", said("pad " * 2000 + "東京都の天気\nnext"), ancestors=("r1",)))
    await create(
        store, *opening("r2", said('100% "sure" OR a_b* C:\\new\0 cafe\u0301'), created=2, agent="b")
    )
    for words, expected in {
        "CAFÉ": ["r2", "r1"],
        "straße 東京": ["r1"],
        "zürich": ["r1"],
        "straße sure": [],
        '% "sure" OR a_b* c:\\new\0': ["r2"],
        "c_f%": [],
        "nnext": [],
        "content": [],
        "said": [],
    }.items():
        assert ids(await store.runs(Query(search=words))) == expected, words
    assert ids(await store.runs(Query(search="café", agent="a"))) == ["r1"]


async def test_search_pages_through_runs_of_the_same_age(store, monkeypatch):
    monkeypatch.setattr(search, "_PAGE", 2)
    for n in range(9):
        await create(store, *opening(f"r{n}", said("odd" if n % 2 else "even")))
    assert ids(await store.runs(Query(search="even", offset=1, limit=3))) == ["r6", "r4", "r2"]
