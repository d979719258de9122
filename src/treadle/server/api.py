"""The routes under /api. Each reads a request, calls the service, and writes what it gives."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from treadle.core.errors import TreadleError
from treadle.core.outcomes import Decision
from treadle.core.ports import store
from treadle.core.summary import report, report_request
from treadle.harness.following import Updates
from treadle.server import shapes
from treadle.server.shapes import described
from treadle.server.web import Calling, Serving, parsed, reply
from treadle.stores.outbox import Delivery, State

router = APIRouter(prefix="/api")

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=255)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, le=10**9)]
Text = Annotated[str | None, Query(max_length=1000)]
Moment = Annotated[float | None, Query(allow_inf_nan=False, description="Seconds since the epoch.")]
OutcomeName = Literal["running", "done", "failed", "waiting", "incomplete", "limit", "refused", "cancelled"]


_FRAME = {"type": "object", "properties": {"id": {"type": "string"}, "data": {"type": "string"}}}
_STREAM = described(None, 404)
_STREAM["responses"][200] = {"content": {"text/event-stream": {"schema": _FRAME}}}


@router.post("/runs", **described(shapes.Accepted, 404, 409, 429, takes=shapes.NewRun, status=202))
async def start_run(request: Request, harness: Serving, caller: Calling, key: Key = None) -> Response:
    """Record a run. Messages with the same `conversation` continue one run."""
    new = await parsed(request, shapes.NewRun)
    run = await harness.start(
        new.agent, new.prompt, key=key or None, conversation=new.conversation, caller=caller
    )
    return reply(shapes.Accepted(run), 202)


@router.get("/runs", **described(list[shapes.Run]))
async def list_runs(
    harness: Serving,
    caller: Calling,
    agent: Text = None,
    outcome: OutcomeName | None = None,
    search: Text = None,
    since: Moment = None,
    until: Moment = None,
    limit: Limit = 50,
    offset: Offset = 0,
) -> Response:
    """Root runs, newest first."""
    query = store.Query(agent or None, outcome, search, since, until, limit, offset)
    return reply([report(summary) for summary in await harness.runs(query, caller=caller)])


@router.get("/runs/{run}", **described(shapes.Run, 404))
async def get_run(run: str, harness: Serving, caller: Calling) -> Response:
    return reply(report(await harness.run(run, caller=caller)))


@router.get("/runs/{run}/events", response_class=Response, **_STREAM)
async def follow_run(
    run: str,
    harness: Serving,
    caller: Calling,
    last: Annotated[str, Header(alias="Last-Event-ID", pattern="^[0-9]{0,18}$")] = "",
    live: bool = False,
) -> Response:
    """The journal as server-sent events, until the run has an outcome. `live` adds deltas, with no id."""
    updates = await harness.follow(run, int(last or 0), caller=caller)
    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
    return StreamingResponse(_frames(updates, live), headers=headers, media_type="text/event-stream")


async def _frames(updates: Updates, live: bool) -> AsyncIterator[bytes]:
    async with aclosing(updates):
        with suppress(TreadleError):  # too late for a status; the client learns it as it reconnects
            async for update in updates:
                if update is None:
                    yield b": alive\n\n"
                elif update.seq is not None:
                    yield b"id: %d\ndata: %b\n\n" % (update.seq, msgspec.json.encode(update.event))
                elif live:
                    yield b"data: %b\n\n" % msgspec.json.encode(update.event)


@router.post(
    "/runs/{run}/messages", **described(shapes.Accepted, 404, 409, 429, takes=shapes.NewMessage, status=202)
)
async def send_message(
    run: str, request: Request, harness: Serving, caller: Calling, key: Key = None
) -> Response:
    """Continue a finished run, or steer a live one."""
    new = await parsed(request, shapes.NewMessage)
    return reply(shapes.Accepted(await harness.send(run, new.text, key=key or None, caller=caller)), 202)


@router.post("/runs/{run}/cancel", **described(shapes.Run, 404))
async def cancel_run(run: str, harness: Serving, caller: Calling) -> Response:
    return reply(report(await harness.cancel(run, caller=caller)))


@router.post("/events", **described(shapes.Started, 429, takes=shapes.NewEvent, status=202))
async def fire_event(request: Request, harness: Serving, caller: Calling, key: Key = None) -> Response:
    """Start each agent that listens for the event. 429 only if admission refused them all."""
    new = await parsed(request, shapes.NewEvent)
    fired = await harness.fire(new.name, new.data, key=key or None, caller=caller)
    return reply(shapes.Started(fired.runs, [rejection.run for rejection in fired.rejections]), 202)


@router.get("/inbox", **described(list[shapes.OpenRequest]))
async def list_inbox(harness: Serving, caller: Calling, limit: Limit = 200, offset: Offset = 0) -> Response:
    """Open requests, oldest first."""
    return reply([report_request(each) for each in await harness.inbox(limit, offset, caller=caller)])


@router.post("/inbox/{id}", **described(shapes.Accepted, 404, 409, 410, takes=shapes.NewDecision))
async def decide(id: str, request: Request, harness: Serving, caller: Calling) -> Response:
    """Settle a request. Its run goes on by itself."""
    caller.require("decide")
    new = await parsed(request, shapes.NewDecision)
    decision = Decision(new.decision, new.text or "", always=new.always, to=new.to)
    return reply(shapes.Accepted(await harness.decide(id, decision, caller=caller)))


@router.get("/agents", **described(shapes.Agents))
async def list_agents(harness: Serving, caller: Calling) -> Response:
    broken = [shapes.BrokenFile(*each) for each in harness.broken(caller=caller)]
    return reply(shapes.Agents(await harness.agents(caller=caller), broken))


@router.get("/deliveries", **described(list[Delivery]))
async def list_deliveries(
    harness: Serving,
    caller: Calling,
    state: State | None = None,
    run: Text = None,
    agent: Text = None,
    limit: Limit = 50,
    offset: Offset = 0,
) -> Response:
    """The outbox: answers and notices, newest first."""
    found = harness.deliveries(
        state=state, run=run, agent=agent or None, limit=limit, offset=offset, caller=caller
    )
    return reply(await found)


@router.post("/deliveries/{id}/retry", **described(Delivery, 404, 409, status=202))
async def retry_delivery(id: str, harness: Serving, caller: Calling) -> Response:
    return reply(await harness.retry(id, caller=caller), 202)
