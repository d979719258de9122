"""Deciding each of a run's many requests must not read all of them each time."""

from service.kit import front

from treadle import Agent, Runs
from treadle.stores import listing
from treadle.testing import ScriptedModel, call


def pay(to: str) -> str:
    """Pay someone."""
    return "Paid."


async def test_a_decision_does_not_read_the_summary_that_holds_every_open_request(monkeypatch):
    model = ScriptedModel([call("pay", to=name) for name in "abc"])
    agent = Agent(model, tools=[pay], permissions={"ask": ["pay"]})
    waiting, http = await agent.run("Pay them."), front(agent)
    with monkeypatch.context() as patch:
        patch.delattr(listing, "summary")
        for request in waiting.requests:
            response = await http.post(f"/api/inbox/{request.id}", json={"decision": "approve"})
            assert response.json() == {"run": waiting.run}
    assert await Runs().inbox() == []
