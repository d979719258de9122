import asyncio
import time

import pytest
from support.journals import approve, create, opening, park

from treadle.core.errors import AlreadyDecided, Expired, NotFound
from treadle.core.events import Decided, Requested
from treadle.core.outcomes import Request
from treadle.core.summary import Summary


async def test_the_inbox_lists_open_requests_of_all_runs_oldest_first(store):
    new = await park(store, "a", "q1", created=2, expires=time.time() + 3600)
    old = await park(store, "b", "q2", created=1, ancestors=("a",))
    await park(store, "c", "q3", expires=1)
    assert await store.inbox() == [old, new]
    assert await store.inbox(1, 1) == [new]


async def test_of_many_decisions_at_once_one_counts(store):
    request = await park(store, "r", "q")
    results = await asyncio.gather(
        *(store.post({"r": approve("q")}) for _ in range(6)), return_exceptions=True
    )
    assert sorted(type(result).__name__ for result in results) == ["AlreadyDecided"] * 5 + ["NoneType"]
    assert len((await store.claim("r"))[1]) == 1
    assert await store.inbox() == []
    assert await store.request("q") == request


async def test_a_decided_request_stays_closed_though_a_summary_still_lists_it(store):
    first, second = await park(store, "r", "q"), Request("q2", "question", "r")
    lease, _ = await store.claim("r")
    await store.post({"r": approve("q")})
    await store.append(lease, 2, [Requested(second)], Summary("r", "a", requests=(first, second)))
    assert await store.inbox() == [second]


@pytest.mark.parametrize(
    ("events", "error", "message"),
    [
        ([Decided("q")], Expired, "expired"),
        ([approve("q")], AlreadyDecided, "decided"),
        ([], AlreadyDecided, "withdrawn"),
    ],
)
async def test_a_request_that_leaves_the_summary_remembers_why(store, events, error, message):
    await park(store, "r", "q", expires=time.time() + 3600)
    lease, _ = await store.claim("r")
    await store.append(lease, 2, events, Summary("r", "a"))
    assert await store.inbox() == []
    with pytest.raises(error, match=message):
        await store.post({"r": approve("q")})


async def test_a_late_decision_is_refused_and_leaves_no_mail(store):
    await park(store, "r", "q", expires=1)
    with pytest.raises(Expired):
        await store.post({"r": approve("q")})
    assert not (await store.claim("r"))[1]


async def test_a_decision_reaches_only_the_run_that_asked(store):
    request = await park(store, "r", "q")
    await create(store, *opening("other"))
    with pytest.raises(NotFound):
        await store.post({"other": approve("q")})
    assert await store.inbox() == [request]


async def test_a_request_that_was_settled_at_once_can_still_be_found(store):
    request = Request("q", "approval", "r")
    await create(store, *opening("r", Requested(request), approve("q")))
    assert await store.request("q") == request
    assert await store.inbox() == []
