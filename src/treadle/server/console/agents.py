"""The service's agents: their schedules, spending and deliveries, and what can be done with each."""

from starlette.responses import Response

from treadle.core.ports.store import Query
from treadle.server.console.page_context import PageContext

_PAGE = 20  # failed deliveries
_RECENT = 20  # runs of each agent


async def listing(ctx: PageContext) -> Response:
    if not ctx.caller.may("read") and ctx.caller.may("start"):
        return await ctx.page(
            "start.html", agents=[each.spec for each in ctx.operations.served("start").values()]
        )
    page = ctx.number("page")
    agents = await ctx.operations.agents()
    recent = {each.name: await ctx.operations.runs(Query(each.name, limit=_RECENT)) for each in agents}
    failed = await ctx.operations.deliveries(state="failed", limit=_PAGE + 1, offset=(page - 1) * _PAGE)
    failing = {
        each.name: bool(await ctx.operations.runs(Query(each.name, "failed", limit=1))) for each in agents
    }
    broken, stranded = ctx.operations.broken(), await ctx.operations.stranded()
    moved = [(run.run, run.updated) for runs in recent.values() for run in runs]
    return await ctx.page(
        "agents.html",
        version=await ctx.version(agents, failed, moved, failing, broken, stranded),
        agents=agents,
        recent=recent,
        failing=failing,
        broken=broken,
        stranded=stranded,
        failed=failed[:_PAGE],
        page=page,
        more=len(failed) > _PAGE,
    )


async def start(ctx: PageContext) -> Response:
    prompt, key = ctx.text("text", "Write what the agent should do."), ctx.text("once") or None
    return ctx.redirect("runs", await ctx.operations.start(ctx.path("agent"), prompt, key=key))


async def pause(ctx: PageContext) -> Response:
    await ctx.operations.pause(ctx.request.path_params.get("agent"))
    return ctx.redirect("agents", did="pause")


async def unpause(ctx: PageContext) -> Response:
    await ctx.operations.unpause(ctx.request.path_params.get("agent"))
    return ctx.redirect("agents", did="unpause")


async def trigger(ctx: PageContext) -> Response:
    return ctx.redirect("runs", await ctx.operations.trigger(ctx.path("agent"), key=ctx.text("once") or None))


async def resume_failed(ctx: PageContext) -> Response:
    resumed = await ctx.operations.resume_failed(agent := ctx.path("agent"))
    return ctx.redirect("runs", agent=agent, did="resume" if resumed else "resume_none")


async def reload(ctx: PageContext) -> Response:
    return ctx.redirect("agents", did="reload_part" if (await ctx.operations.reload()).broken else "reload")


async def retry(ctx: PageContext) -> Response:
    await ctx.operations.retry(ctx.path("delivery"))
    return ctx.back("redeliver")


async def dismiss(ctx: PageContext) -> Response:
    await ctx.operations.dismiss(ctx.path("delivery"))
    return ctx.back("dismiss")
