import asyncio
import time

import pytest
from service.kit import front, start

from treadle import Agent, Runs

TOKENS = {
    "ci": {"token": "token-of-ci", "scopes": ["start"], "agents": ["a"]},
    "bot": {"token": "token-of-bot", "scopes": "start"},
    "ann": {"token": "token-of-ann", "scopes": ["read", "decide"], "agents": ["b"]},
}
CI, BOT, ANN = ({"authorization": f"Bearer token-of-{name}"} for name in TOKENS)
NEW = {"agent": "agent", "prompt": "Go."}

pytestmark = pytest.mark.usefixtures("wire")


def risky() -> str:
    return "did it"


def team():
    return [
        Agent(name=name, tools=[risky], permissions={"ask": ["risky"]}, triggers=[{"event": "e"}])
        for name in "ab"
    ]


async def test_every_route_of_the_api_wants_a_token():
    http = front(Agent())
    paths = (await http.get("/openapi.json")).json()["paths"]
    guarded = [
        (method, path) for path in paths for method in paths[path] if path.startswith(("/api", "/metrics"))
    ]
    assert len(guarded) > 10
    for method, path in guarded:
        for shown in ("", "Bearer ", "Bearer wrong", b"Bearer \xff"):
            response = await http.request(method, path, headers={"authorization": shown}, content=b"{")
            assert response.status_code == 401, path
    assert (await http.get("/healthz", headers={"authorization": ""})).status_code == 200


async def test_a_caller_who_starts_runs_cannot_approve_them():
    a, b = team()
    http = front(a, b, tokens=TOKENS)
    run = await start(http, "b", "call risky", BOT)
    [request] = (await b.resume(run)).requests
    route, approve = f"/api/inbox/{request.id}", {"decision": "approve"}
    assert (await http.get(f"/api/runs/{run}", headers=BOT)).json()["outcome"] == "waiting"
    assert (await http.post(route, json=approve, headers=BOT)).status_code == 403
    assert (await http.post(route, json={"decision": "retry"}, headers=ANN)).status_code == 422
    twice = await asyncio.gather(*(http.post(route, json=approve, headers=ANN) for _ in range(2)))
    assert sorted(each.status_code for each in twice) == [200, 409]
    assert (await http.post("/api/inbox/nothing", json=approve)).status_code == 404
    await b.resume(run)
    assert [e.decision.by for e in await Runs().events(run) if hasattr(e, "decision")] == ["ann"]


async def test_a_token_reaches_only_its_own_agents(store):
    a, b = team()
    http = front(a, b, tokens=TOKENS)
    of_a, of_b = await start(http, "a", "call risky"), await start(http, "b", "call risky")
    [request] = (await a.resume(of_a)).requests
    await b.resume(of_b)
    for path in ("runs", "inbox"):
        assert [each["run"] for each in (await http.get(f"/api/{path}", headers=ANN)).json()] == [of_b]
    assert len((await http.post("/api/events", json={"name": "e"}, headers=CI)).json()["runs"]) == 1
    refused = [
        await http.post("/api/runs", json=NEW | {"agent": "b"}, headers=CI),
        await http.post(f"/api/inbox/{request.id}", json={"decision": "approve"}, headers=ANN),
        await http.post(f"/api/runs/{of_a}/messages", json={"text": "x"}, headers=CI),
        await http.post(f"/api/runs/{of_b}/cancel", headers=ANN),
        *[
            await http.get(f"/api/runs/{of_a}{end}", headers=who)
            for who in (CI, ANN)
            for end in ("", "/events")
        ],
        await http.get("/metrics", headers=ANN),
    ]
    assert {each.status_code for each in refused} == {403}


async def test_an_escalated_review_takes_the_reviewers_token():
    agent = Agent(name="b", review="always")
    http = front(agent, tokens=TOKENS | {"bob": {"token": "token-of-bob", "scopes": ["decide"]}})
    run = await start(http, "b")
    [first] = (await agent.resume(run)).requests
    await http.post(f"/api/inbox/{first.id}", json={"decision": "escalate", "to": "Bob"}, headers=ANN)
    [second] = (await agent.resume(run)).requests
    for name, status in (("ann", 403), ("bob", 200)):
        headers = {"authorization": f"Bearer token-of-{name}"}
        response = await http.post(f"/api/inbox/{second.id}", json={"decision": "approve"}, headers=headers)
        assert response.status_code == status


async def test_an_idempotency_key_gives_one_run_and_belongs_to_its_caller(store):
    http, key = front(Agent(), tokens=TOKENS), {"Idempotency-Key": "k"}
    assert len(set(await asyncio.gather(*(start(http, headers=key) for _ in range(8))))) == 1
    assert await start(http, headers=key | BOT) != await start(http, headers=key)
    assert (await http.post("/api/runs", json=NEW | {"prompt": "Other."}, headers=key)).status_code == 409
    assert len(await Runs().list()) == 2


async def test_a_conversation_continues_one_run_and_hears_a_repeated_message_once(wire):
    agent = Agent()
    http = front(agent)
    run = await start(http, prompt="One.", conversation="c")
    await agent.resume(run)
    for _ in range(2):
        assert await start(http, prompt="Two.", headers={"Idempotency-Key": "2"}, conversation="c") == run
    await agent.resume(run)
    assert [text.splitlines()[0] for text in wire.seen[-1].said] == ["One.", "Two."]
    assert await start(http, conversation="d") != run


async def test_a_burst_gets_exactly_the_rate_and_the_rest_is_recorded_as_refused(wire, store):
    http = front(Agent(rate={"runs": 5, "per": "1h"}))
    responses = await asyncio.gather(*(http.post("/api/runs", json=NEW) for _ in range(20)))
    refused = [each for each in responses if each.status_code == 429]
    assert len(refused) == 15
    assert 3500 < int(refused[0].headers["retry-after"]) <= 3601
    record = (await http.get(f"/api/runs/{refused[0].json()['run']}")).json()
    assert (record["outcome"], record["reason"], wire.seen) == ("refused", "admission", [])
    assert (await http.post(f"/api/runs/{record['run']}/messages", json={"text": "x"})).status_code == 429


async def test_a_full_queue_refuses_until_a_run_ends():
    agent = Agent(rate={"queued": 2})
    http = front(agent)
    first, _ = await start(http), await start(http)
    assert "queue" in (await http.post("/api/runs", json=NEW)).json()["detail"]
    await agent.resume(first)
    await start(http)


async def test_the_daily_cap_counts_what_runs_cost_and_starts_again_the_next_day(one_day, store, monkeypatch):
    agent = Agent(price={"input": 0, "output": 1e6}, rate={"daily_cost": 1})
    http = front(agent)
    cost = (await agent.resume(await start(http))).usage.cost
    assert (await http.get("/api/agents")).json()["agents"][0]["spent_today"] == cost >= 1
    assert "daily_cost" in (await http.post("/api/runs", json=NEW)).json()["detail"]
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86400)
    await start(http)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"agent": "agnet", "prompt": "x"}', 404, "Did you mean 'agent'"),
        (b'{"agent": "agent"}', 422, "prompt"),
        (b'{"agent": "agent", "prompt": " "}', 422, "empty"),
        (b'{"agent": "agent", "promt": "x"}', 422, "promt"),
        (b"\xff", 422, "JSON"),
        (b" " * 2**21, 413, "at most"),
    ],
    ids=range(6),
)
async def test_a_bad_request_says_what_is_wrong(body, status, words):
    response = await front(Agent()).post("/api/runs", content=body)
    assert (response.status_code, words in response.json()["detail"]) == (status, True)
