import asyncio
import inspect
import json
import re
import time
from contextlib import asynccontextmanager

import httpx2
from support.service import OWNER, PATIENCE, TOKEN
from support.wire import call, say

from treadle import Runs, Service, create_app
from treadle.core.events import Said
from treadle.core.messages import text_of


def script(seen):
    """`call NAME {json}` calls a tool, `ramble` never finishes, and anything else is echoed."""
    if seen.prompt.startswith("ramble"):
        return say("Let me begin by", stop="truncated")
    said = seen.said[-1]
    if (asked := re.match(r"call (\w+) ?(\{.*\})?", said)) and seen.last.role != "tool":
        return call(asked[1], **json.loads(asked[2] or "{}"))
    return say(f"echo: {said.splitlines()[0]}")


def client(app):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test", headers=OWNER)


def front(*agents, **options):
    """The API of a service that only records."""
    return client(create_app(Service(agents, token=TOKEN, **options)))


@asynccontextmanager
async def working(*agents, **options):
    async with Service(agents, token=TOKEN, **options) as service:
        yield client(create_app(service))


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := await value if inspect.isawaitable(value := condition()) else value):
        assert time.monotonic() < deadline, "Gave up waiting."
        await asyncio.sleep(0.02)
    return found


async def start(http, agent="agent", prompt="Go.", headers=None, **more):
    response = await http.post("/api/runs", json={"agent": agent, "prompt": prompt, **more}, headers=headers)
    assert response.status_code == 202, response.text
    return response.json()["run"]


async def listed(http, path, count=1, **filters):
    """A list, once it has this many items."""

    async def enough():
        found = (await http.get(f"/api/{path}", params=filters)).json()
        return found if len(found) >= count else None

    return await until(enough)


async def reaches(http, run, outcome, **facts):
    async def reached():
        found = (await http.get(f"/api/runs/{run}")).json()
        return found if (facts | {"outcome": outcome}).items() <= found.items() else None

    return await until(reached)


async def prompt_of(run):
    return next(text_of(event.content) for event in await Runs().events(run) if isinstance(event, Said))
