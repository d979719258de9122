"""The routes under /api. Each reads a request, calls the service, and writes what it gives."""

from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response

from treadle.core.outcomes import Decision
from treadle.core.outcomes import Request as OpenRequest
from treadle.core.ports import store
from treadle.core.summary import report, report_request
from treadle.runtime.context import Update
from treadle.runtime.decisions import answer_text
from treadle.server import schemas
from treadle.server.schemas import described
from treadle.server.web import OperationsDep, download, frames_of, parsed, reply, streamed, while_connected
from treadle.service.operations import Delivery, DeliveryState
from treadle.service.registry import Reloaded
from treadle.util.text import pairs

router = APIRouter(prefix="/api")

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=255)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, le=10**9)]
Text = Annotated[str | None, Query(max_length=1000)]
Moment = Annotated[float | None, Query(allow_inf_nan=False, description="Seconds since the epoch.")]
Labels = Annotated[list[str] | None, Query(max_length=32, description="NAME=VALUE. May be repeated.")]

_FRAME = {"type": "object", "properties": {"id": {"type": "string"}, "data": {"type": "string"}}}
_STREAM = described(None, 404)
_STREAM["responses"][200] = {"content": {"text/event-stream": {"schema": _FRAME}}}
_FILE = described(None, 404)
_FILE["responses"][200] = {"content": {"application/octet-stream": {}}}


@router.post("/runs", **described(schemas.Recorded, 404, 409, 429, takes=schemas.NewRun, status=202))
async def start_run(request: Request, operations: OperationsDep, key: Key = None) -> Response:
    """Record a run. Messages with the same `conversation` continue one run."""
    new = await parsed(request, schemas.NewRun)
    run = await operations.start(
        new.agent,
        new.prompt,
        key=key or None,
        conversation=new.conversation,
        labels=new.labels,
        scope=new.scope,
        history=new.history,
        dry_run=new.dry_run,
    )
    return _recorded(run, await operations.waits_for(run) if new.conversation else [])


def _recorded(run: str, requests: list[OpenRequest]) -> Response:
    waits_for = {"waits_for": list(map(report_request, requests))} if requests else {}
    return reply({"run": run, **waits_for}, 202)


@router.get("/runs", **described(list[schemas.Run]))
async def list_runs(
    request: Request,
    operations: OperationsDep,
    agent: Text = None,
    outcome: store.OutcomeName | None = None,
    search: Text = None,
    since: Moment = None,
    until: Moment = None,
    label: Labels = None,
    limit: Limit = 50,
    offset: Offset = 0,
) -> Response:
    """Root runs, newest first."""
    query = store.Query(agent or None, outcome, search, since, until, limit, offset, pairs(label or []))
    return reply([report(summary) for summary in await while_connected(request, operations.runs(query))])


@router.delete("/runs/{run}", **described(schemas.Deleted, 404))
async def delete_run(run: str, operations: OperationsDep) -> Response:
    """Erase the run's whole tree. A live one is cancelled first. The id must be whole."""
    return reply(schemas.Deleted([await operations.delete(run)]))


@router.get("/runs/{run}", **described(schemas.Run, 404))
async def get_run(run: str, operations: OperationsDep) -> Response:
    return reply(report(await operations.run(run)))


@router.get("/runs/{run}/attachments/{sha256}/{name}", response_class=Response, **_FILE)
async def get_attachment(run: str, sha256: str, name: str, operations: OperationsDep) -> Response:
    """A file that the `attachments` of a run, or of one of its requests, lists."""
    return download(await operations.attachment(run, sha256, name), name)


@router.get("/runs/{run}/events", response_class=Response, **_STREAM)
async def follow_run(
    run: str,
    operations: OperationsDep,
    last: Annotated[str, Header(alias="Last-Event-ID", pattern="^[0-9]{0,18}$")] = "",
    live: bool = False,
) -> Response:
    """The journal as server-sent events, until the run has an outcome. `live` adds deltas, with no id."""
    updates = await operations.follow(run, int(last or 0))
    return streamed(frames_of(updates, partial(_frame, live)))


def _frame(live: bool, update: Update) -> bytes:
    if update.seq is not None:
        return b"id: %d\ndata: %b\n\n" % (update.seq, msgspec.json.encode(update.event))
    return b"data: %b\n\n" % msgspec.json.encode(update.event) if live else b""


@router.post(
    "/runs/{run}/messages", **described(schemas.Recorded, 404, 409, 429, takes=schemas.NewMessage, status=202)
)
async def send_message(run: str, request: Request, operations: OperationsDep, key: Key = None) -> Response:
    """Continue a finished run, or steer a live one."""
    new = await parsed(request, schemas.NewMessage)
    root = await operations.send(run, new.text, key=key or None)
    return _recorded(root, await operations.waits_for(root))


@router.post("/runs/{run}/cancel", **described(schemas.Run, 404))
async def cancel_run(run: str, operations: OperationsDep) -> Response:
    return reply(report(await operations.cancel(run)))


@router.post("/runs/{run}/resume", **described(schemas.Accepted, 404, 409, status=202))
async def resume_run(run: str, operations: OperationsDep) -> Response:
    """Go on with a run that failed, was cancelled or met a limit."""
    return reply(schemas.Accepted(await operations.resume(run)), 202)


@router.post("/resume", **described(schemas.Resumed, 404, status=202))
async def resume_failed(operations: OperationsDep, agent: Text = None, since: Moment = None) -> Response:
    """Go on with each failed run of this service's agents. `since` is of the failure."""
    return reply(schemas.Resumed(await operations.resume_failed(agent or None, since=since)), 202)


@router.post("/events", **described(schemas.Started, 429, takes=schemas.NewEvent, status=202))
async def fire_event(request: Request, operations: OperationsDep, key: Key = None) -> Response:
    """Start each agent that listens for the event. 429 only if admission refused them all."""
    new = await parsed(request, schemas.NewEvent)
    fired = await operations.fire(new.name, new.data, key=key or None)
    return reply(schemas.Started(fired.runs, [rejection.run for rejection in fired.rejections]), 202)


@router.get("/inbox", **described(list[schemas.OpenRequest]))
async def list_inbox(operations: OperationsDep, limit: Limit = 200, offset: Offset = 0) -> Response:
    """Open requests, oldest first."""
    return reply([report_request(each) for each in await operations.inbox(limit, offset)])


@router.post("/inbox/{id}", **described(schemas.Decided, 404, 409, 410, takes=schemas.NewDecision))
async def decide(id: str, request: Request, operations: OperationsDep) -> Response:
    """Settle a request. Its run goes on by itself."""
    operations.caller.require("decide")
    new = await parsed(request, schemas.NewDecision)
    decision = Decision(
        new.decision, new.text or "", always=new.always, to=new.to,
        arguments=new.arguments or {}, unset=new.unset, answer=answer_text(new.answer),
    )  # fmt: skip
    root = await operations.decide(id, decision)
    if await operations.is_served(agent := await operations.agent_of(root)):
        return reply(schemas.Decided(root))
    warning = f"No service has agent {agent} now. Start one, or go on with: treadle resume {root}"
    return reply(schemas.Decided(root, warning))


@router.get("/agents", **described(schemas.Agents))
async def list_agents(operations: OperationsDep) -> Response:
    return reply(schemas.Agents(await operations.agents(), operations.broken(), await operations.stranded()))


@router.post("/agents/{name}/pause", **described(schemas.Paused, 404))
async def pause_agent(name: str, operations: OperationsDep) -> Response:
    """In every process on the store. Triggers still record, and running work parks at its next step."""
    await operations.pause(name)
    return reply(schemas.Paused(name, paused=True))


@router.post("/agents/{name}/unpause", **described(schemas.Paused, 404))
async def unpause_agent(name: str, operations: OperationsDep) -> Response:
    await operations.unpause(name)
    return reply(schemas.Paused(name, paused=False))


@router.post("/pause", **described(schemas.Paused))
async def pause_all(operations: OperationsDep) -> Response:
    """Every agent of the store, also those that are first served later."""
    await operations.pause(None)
    return reply(schemas.Paused(None, paused=True))


@router.post("/unpause", **described(schemas.Paused))
async def unpause_all(operations: OperationsDep) -> Response:
    await operations.unpause(None)
    return reply(schemas.Paused(None, paused=False))


@router.post("/agents/{name}/trigger", **described(schemas.Accepted, 404, 429, status=202))
async def trigger_agent(name: str, operations: OperationsDep, key: Key = None) -> Response:
    """Start the agent's scheduled job now, with its own prompt."""
    return reply(schemas.Accepted(await operations.trigger(name, key=key or None)), 202)


@router.post("/reload", **described(Reloaded))
async def reload(operations: OperationsDep) -> Response:
    """Read the agent files again. The agent of a file that is now broken is served as it was."""
    return reply(await operations.reload())


@router.get("/deliveries", **described(list[Delivery]))
async def list_deliveries(
    operations: OperationsDep,
    state: DeliveryState | None = None,
    run: Text = None,
    agent: Text = None,
    limit: Limit = 50,
    offset: Offset = 0,
) -> Response:
    """The outbox: answers and notifications, newest first."""
    return reply(
        await operations.deliveries(state=state, run=run, agent=agent or None, limit=limit, offset=offset)
    )


@router.post("/deliveries/{id}/retry", **described(Delivery, 404, 409, status=202))
async def retry_delivery(id: str, operations: OperationsDep) -> Response:
    return reply(await operations.retry(id), 202)


@router.post("/deliveries/{id}/dismiss", **described(Delivery, 404, 409))
async def dismiss_delivery(id: str, operations: OperationsDep) -> Response:
    """Give up a delivery that is not sent, so that its run may be pruned."""
    return reply(await operations.dismiss(id))
