"""Seeded junk in the console's addresses and forms, and in the API's queries: no request ends in a 500."""

import random
import re
from urllib.parse import urlencode

import httpx2
from support.junk import junk
from support.service import TOKEN

from treadle import Agent, Service, create_app
from treadle.testing import ScriptedModel, call

ROUNDS = 150

QUERIES = {
    "/": "page agent kind did",
    "/runs": "page agent outcome search period since until zone label",
    "/runs/RUN": "turn event find script",
    "/runs/RUN/request": "turn event page find download",
    "/runs/RUN/text": "event page find download",
    "/runs/RUN/export": "format",
    "/agents": "page",
    "/api/runs": "agent search since until label limit offset",
    "/api/deliveries": "run agent state",
}
FORMS = {
    "/inbox": "text selected-REQUEST back",
    "/inbox/REQUEST": "text to argument-0 argument-1 argument-2 answer back",
    "/runs/RUN/send": "text once",
    "/runs/RUN/fork": "turn text once",
    "/agents/clerk/start": "text once",
    "/sign-in": "token back",
}
VERBS = ["edit", "edit", "edit", "approve", "deny", "always", "rules", "escalate", "answer", "retry"]


def pay(to: str, dollars: float, tags: list[str] | None = None) -> str:
    """Pay someone."""
    return "Paid."


async def test_junk_is_taken_or_refused():
    model = ScriptedModel(*[call("pay", to="ann", dollars=1)] * ROUNDS)
    agent = Agent(model, name="clerk", tools=[pay], permissions={"ask": ["pay"]})
    transport = httpx2.ASGITransport(create_app(Service([agent], token=TOKEN)))
    headers = {"authorization": f"Bearer {TOKEN}"}
    http = httpx2.AsyncClient(transport=transport, base_url="http://localhost", headers=headers)
    page = await http.get("/", params={"token": TOKEN}, follow_redirects=True)
    key, statuses, waiting = re.search(r'name="form_key" value="(\w+)"', page.text)[1], set(), None
    for seed in range(ROUNDS):
        chance, waiting = random.Random(seed), waiting or await agent.run("Pay Ann.")
        path, names = chance.choice([*QUERIES.items(), *FORMS.items()])
        path, names = (
            each.replace("RUN", waiting.run).replace("REQUEST", waiting.requests[0].id)
            for each in (path, names)
        )
        fields = {name: junk(chance) for name in names.split() if chance.random() < 0.4}
        if chance.random() < 0.05:
            path = path.replace(waiting.run, urlencode({"": junk(chance)}, errors="replace")[1:])
        if "back" in names or "once" in names:
            fields |= {"form_key": key, "verb": chance.choice(VERBS)}
            response = await http.post(path, content=urlencode(fields, errors="surrogateescape"))
            waiting = None if response.status_code == 303 else waiting
        else:
            response = await http.get(f"{path}?{urlencode(fields, errors='surrogateescape')}")
        assert response.status_code < 500, (seed, path, fields)
        assert not response.headers.get("location", "").startswith("//"), (seed, path, fields)
        statuses.add(response.status_code)
    assert {200, 303, 422} <= statuses
