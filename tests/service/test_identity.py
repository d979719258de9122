"""An id or a name is never taken for one that is nearly the same."""

import pytest
from service.kit import front, start
from support.journals import create, opening, park
from support.service import TOKEN

from treadle import Agent, ConfigError, NotFound, Runs, Service

TOKENS = {
    "ci": {"token": "token-of-ci", "scopes": ["start"]},
    "ann": {"token": "token-of-ann", "scopes": ["read", "decide", "start", "manage"], "agents": ["a"]},
}
MINE, THEIRS = "abcd1".ljust(16, "0"), "abcd2".ljust(16, "0")

pytestmark = pytest.mark.usefixtures("wire", "store")


def bearer(name):
    return {"authorization": f"Bearer token-of-{name}"}


@pytest.mark.parametrize("chosen", ["user-12", "12345", "1234567890123456"])
async def test_no_prefix_stands_for_an_id_that_a_caller_chose(wire, chosen):
    agent = Agent()
    await agent.run("Hello.", run_id=chosen)
    for act in (lambda run: agent.send(run, "Mine?"), agent.resume, Runs().get, Runs().cancel):
        with pytest.raises(NotFound):
            await act(chosen[:-1])
    response = await front(agent).post(f"/api/runs/{chosen[:-1]}/messages", json={"text": "Mine?"})
    assert (response.status_code, len(wire.seen)) == (404, 1)
    assert (await agent.send(chosen, "Again.")).run == chosen


async def test_a_short_id_that_does_not_exist_is_no_prefix_of_a_generated_one():
    agent = Agent()
    run = (await agent.run("Hello.")).run
    with pytest.raises(NotFound):
        await agent.send(run[:3], "Mine?")
    assert (await agent.send(run[:4], "Again.")).run == run


async def test_an_agent_looks_for_a_prefix_only_among_its_own_generated_trees():
    store = Runs().store
    await create(store, *opening(THEIRS, agent="other"))
    await create(store, *opening("user-12", agent="agent", named=True))
    await create(store, *opening(MINE, ancestors=("user-12",)))
    with pytest.raises(NotFound, match="no run 'abcd'"):
        await Agent().send("abcd", "Mine?")


@pytest.mark.parametrize("caller", TOKENS)
async def test_a_prefix_tells_a_caller_nothing_of_runs_that_it_may_not_see(caller):
    http, store = front(Agent(name="a"), Agent(name="b"), tokens=TOKENS), Runs().store

    async def answers(prefix):
        routes = [("GET", f"/api/runs/{prefix}{end}") for end in ("", "/events")]
        routes += [("POST", f"/api/runs/{prefix}/{end}") for end in ("messages", "cancel")]
        routes += [("GET", f"/runs/{prefix}{end}") for end in ("", "/export", "/live", "/text")]
        routes += [("GET", f"/inbox/{prefix}")] * (caller == "ann")
        responses = [
            await http.request(*route, json={"text": "x"}, headers=bearer(caller) | {"host": "localhost"})
            for route in routes
        ]
        return [(each.status_code, each.text) for each in responses]

    before = await answers("abcd")
    assert {status for status, _ in before} == {404}
    for run, above in ((THEIRS, ()), ("abcd3".ljust(16, "0"), (THEIRS,))):
        await park(store, run, run[:12], agent="a" if above else "b", ancestors=above)
        assert await answers("abcd") == before
    await create(store, *opening(MINE, labels={"by": "ci"}))
    assert (await http.get("/api/runs/abcd", headers=bearer(caller))).json()["run"] == MINE
    owners = await http.get("/api/runs/abcd", headers={"authorization": f"Bearer {TOKEN}"})
    assert "Several runs" in owners.text


async def test_a_prefix_decides_only_among_the_requests_of_the_callers_agents():
    http, store = front(Agent(name="a"), tokens=TOKENS), Runs().store

    async def approve():
        return await http.post("/api/inbox/abcd", json={"decision": "approve"}, headers=bearer("ann"))

    before = await approve()
    theirs = await park(store, "theirs", THEIRS[:12], agent="b")
    assert (before.status_code, before.text) == (404, (await approve()).text)
    await park(store, "mine", MINE[:12])
    assert (await approve()).json() == {"run": "mine"}
    assert await store.inbox() == [theirs]


@pytest.mark.parametrize(
    ("to", "others", "reviewer"),
    [
        ("bob", ["Bob"], "bob"),
        ("BOB", ["Bob", "bob"], None),
        ("strasse", ["Straße"], None),
        ("owner", ["Owner"], None),
    ],
)
async def test_a_token_with_nearly_the_reviewers_name_cannot_settle_the_review(to, others, reviewer):
    names = [*others, *filter(None, [reviewer])]
    tokens = {name: {"token": f"token-of-{n}", "scopes": ["decide"]} for n, name in enumerate(names)}
    agent = Agent(review="always")
    http = front(agent, tokens=tokens)
    [first] = (await agent.resume(await start(http))).requests
    [second] = (await agent.resume(await Runs().review(first.id, "escalate", to=to))).requests
    for n, name in enumerate(names):
        response = await http.post(f"/api/inbox/{second.id}", json={"decision": "approve"}, headers=bearer(n))
        assert response.status_code == (200 if name == reviewer else 403)


@pytest.mark.parametrize("name", ["key", "conversation"])
async def test_a_name_that_is_not_unicode_does_not_reach_the_run_of_another(name):
    service = Service(Agent())
    await service.start("agent", "Go.", **{name: "jos?"})
    with pytest.raises(ConfigError, match="valid Unicode"):
        await service.start("agent", "Go.", **{name: "jos\udce9"})
