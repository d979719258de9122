"""The list of runs, one run, and what can be done with it."""

import asyncio
import sys
import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace
from starlette.responses import Response

from treadle.core import events as e
from treadle.core.decide import is_unfinished
from treadle.core.errors import NotFound
from treadle.core.outcomes import Waiting
from treadle.core.summary import Summary
from treadle.replay.export import dumps
from treadle.replay.raw_request import request_of
from treadle.runtime.context import Update
from treadle.server.console import inbox, run_filters
from treadle.server.console.labels import status
from treadle.server.console.page import RunPage, run_page, standalone
from treadle.server.console.page_context import PageContext
from treadle.server.console.places import Place, best_match, offset_of
from treadle.server.web import download, frames_of, streamed, while_connected
from treadle.service.errors import Forbidden
from treadle.stores import NewerFormat
from treadle.transcript.projection import text_in
from treadle.transcript.summaries import summaries_of
from treadle.util import words

PAGE = 50  # runs
_SEARCH_PAGE = 20  # fewer, since the journal of each is read for its snippet
_TEXT_PAGE = 100_000  # characters
_TICK = 5  # seconds between updates of the time that a working run has taken


async def listing(ctx: PageContext) -> Response:
    operations, reads = ctx.operations, ctx.caller.may("read")
    page, chosen = ctx.number("page"), {name: ctx.query(name) for name in run_filters.NAMES}
    size = _SEARCH_PAGE if chosen["search"] else PAGE
    query = replace(run_filters.query_of(chosen), limit=size + 1, offset=(page - 1) * size)

    async def find() -> tuple[list[Summary], dict[str, tuple[Place, str] | None]]:
        found, matches = await (operations.runs if reads else operations.own_runs)(query), {}
        for each in found[:size] if reads and query.search else ():
            with suppress(NewerFormat, NotFound):
                journals = await operations.journals(each.run)
                matches[each.run] = await asyncio.to_thread(best_match, journals, chosen["search"])
        return found, matches

    found, matches = await while_connected(ctx.request, find())
    served = operations.served("read" if reads else "start")
    idle = {each.run: await operations.why_idle(each) for each in found[:size]}
    moved = [(each.run, each.updated) for each in found]
    return await ctx.page(
        "runs.html",
        # A search costs too much to repeat every few seconds.
        version="" if query.search else await ctx.version(idle, moved),
        runs=found[:size],
        matches=matches,
        idle=idle,
        chosen=chosen,
        query=query,
        agents=sorted({*served, *(each.agent for each in found), query.agent or ""} - {""}),
        outcomes={name: name.capitalize() for name in run_filters.OUTCOMES},
        periods=run_filters.PERIODS,
        page=page,
        more=len(found) > size,
    )


async def one(ctx: PageContext) -> Response:
    operations = ctx.operations
    try:
        summary = (tree := await operations.tree(ctx.path("run")))[0]
    except Forbidden:  # whoever started it may still have its outcome
        summary = await operations.run(ctx.path("run"))
        version = await ctx.version(summary.updated, type(summary.outcome))
        return await ctx.page("outcome.html", version=version, summary=summary)
    root = await operations.inspect(summary.root)
    requests = await operations.still_open([request for each in tree for request in each.requests])
    stranded = [
        each for each in await operations.stranded() if each.agent == root.agent and is_unfinished(root)
    ]
    # A decision is in the store before it is in the journal, and in a pause it stays so.
    is_decided = isinstance(summary.outcome, Waiting) and summary.outcome.requests and not requests
    current = replace(summary, outcome=None) if is_decided else summary
    idle = await operations.why_idle(current)
    run_status, driven = status(current, idle, root.agent), current.outcome is None and idle is None
    may_read = ctx.caller.may("read", root.agent)
    deliveries = await operations.deliveries(run=summary.run) if may_read else []
    moved = [(each.updated, each.turns, type(each.outcome)) for each in tree]
    asked, now = [(each.id, each.edit_error) for each in requests], time.time()
    facts = moved, run_status, stranded, driven and now // _TICK, asked, deliveries
    if ctx.has(version := await ctx.version(*facts)):
        return Response(status_code=304)
    journals, turn = await operations.journals(summary.run), ctx.number("turn", sys.maxsize)

    def page() -> RunPage:
        summaries = [
            replace(each, elapsed=each.elapsed + max(now - each.updated, 0))
            if driven and each.outcome is None
            else each
            for each in summaries_of(journals)
        ]
        return run_page(journals, summaries, now, turn)

    return await ctx.page(
        "run.html",
        version=version,
        run=await asyncio.to_thread(page),
        root=root,
        run_status=run_status,
        stranded=stranded,
        cards=await inbox.cards_of(ctx, requests[: inbox.PAGE], with_context=False),
        deliveries=deliveries,
        served=operations.serves(root.agent),
        unfinished=root.outcome is None or isinstance(root.outcome, Waiting),
    )


async def live(ctx: PageContext) -> Response:
    """The reply as it arrives, and a word whenever the page should be fetched again."""
    updates = await ctx.operations.follow(ctx.path("run"), ctx.number("after"), stay=True)
    return streamed(frames_of(updates, lambda update: b"data: %b\n\n" % msgspec.json.encode(_news(update))))


def _news(update: Update) -> tuple[str, str]:
    match update.event:
        case e.Asking():
            return "asking", ""
        case e.Delta(text, thought):
            return "thought" if thought else "text", words.safe_lines(text)
        case e.Retrying(message):
            return "retrying", words.safe_lines(message)
        case e.Progress(message):
            return "progress", words.safe_lines(message)
        case e.Replied() | e.ModelFailed() | e.Vetoed() | e.Stopped():
            return "replied", ""
    return "changed", ""


async def raw_request(ctx: PageContext) -> Response:
    summary, turn = await ctx.operations.inspect(ctx.path("run")), ctx.number("turn")
    # A turn that failed may have been answered later, and `event` tells which attempt is meant.
    which = {"turn": turn, "event": ctx.number("event", 0)}
    journal = (await ctx.operations.events(summary.run))[: which["event"] or None]
    sent = await asyncio.to_thread(request_of, journal, turn)
    if ctx.query("download"):
        return download(sent, f"{summary.run}-turn-{turn}.json")
    text = msgspec.json.format(sent).decode()
    return await _paged(ctx, summary, f"Request of turn {turn}", text, "request", which)


async def whole_text(ctx: PageContext) -> Response:
    summary, seq = await ctx.operations.inspect(ctx.path("run")), ctx.number("event")
    if not (events := await ctx.operations.events(summary.run, seq - 1)):
        raise NotFound(f"Run {summary.run} has no event {seq}.")
    if ctx.query("download"):
        return download(text_in(events[0]).encode(errors="replace"), f"{summary.run}-event-{seq}.txt")
    return await _paged(ctx, summary, f"Text of event {seq}", text_in(events[0]), "text", {"event": seq})


async def export(ctx: PageContext) -> Response:
    summary = await ctx.operations.inspect(ctx.path("run"))
    journals = await ctx.operations.journals(summary.root)
    if ctx.query("format") == "html":
        return download((await asyncio.to_thread(standalone, journals)).encode(), f"{summary.root}.html")
    return download(await asyncio.to_thread(dumps, journals), f"{summary.root}.jsonl")


async def attachment(ctx: PageContext) -> Response:
    name = ctx.path("name")
    return download(await ctx.operations.attachment(ctx.path("run"), ctx.path("sha256"), name), name)


async def send(ctx: PageContext) -> Response:
    text, key = ctx.text("text", "Write a message first."), ctx.text("once") or None
    run = await ctx.operations.send(ctx.path("run"), text, key=key)
    return ctx.redirect("runs", run, did="send", fragment="end")


async def cancel(ctx: PageContext) -> Response:
    return ctx.redirect("runs", (await ctx.operations.cancel(ctx.path("run"))).run)


async def resume(ctx: PageContext) -> Response:
    return ctx.redirect("runs", await ctx.operations.resume(ctx.path("run")), did="resume")


async def fork(ctx: PageContext) -> Response:
    once = ctx.text("once") or ctx.once()
    run = await ctx.operations.fork(ctx.path("run"), ctx.number("turn"), ctx.text("text") or None, once)
    return ctx.redirect("runs", run, did="fork")


async def _paged(
    ctx: PageContext, summary: Summary, title: str, text: str, route: str, which: dict[str, int]
) -> Response:
    pages = max(len(text) - 1, 0) // _TEXT_PAGE + 1
    found = await asyncio.to_thread(offset_of, text, ctx.query("find"))
    page = min(ctx.number("page", (found or 0) // _TEXT_PAGE + 1), pages)
    return await ctx.page(
        "text.html",
        summary=summary,
        title=title,
        text=text[(page - 1) * _TEXT_PAGE : page * _TEXT_PAGE],
        size=len(text),
        found=found is not None,
        route=route,
        which=which,
        page=page,
        pages=pages,
    )
