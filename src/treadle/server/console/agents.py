"""The agents of this service: their schedules, spending and deliveries, and a way to start each."""

from starlette.responses import Response

from treadle.core.ports.store import Query
from treadle.server.console.visit import Visit

PAGE = 20  # failed deliveries
RECENT = 20  # runs of each agent


async def listing(visit: Visit) -> Response:
    page = visit.number("page")
    agents = await visit.operations.agents()
    recent = {each.name: await visit.operations.runs(Query(each.name, limit=RECENT)) for each in agents}
    failed = await visit.operations.deliveries(state="failed", limit=PAGE + 1, offset=(page - 1) * PAGE)
    moved = [(run.run, run.updated) for runs in recent.values() for run in runs]
    return await visit.page(
        "agents.html",
        version=await visit.version(agents, failed, moved),
        agents=agents,
        recent=recent,
        broken=visit.operations.broken(),
        failed=failed[:PAGE],
        page=page,
        more=len(failed) > PAGE,
    )


async def start(visit: Visit) -> Response:
    prompt, key = visit.text("text", "Write what the agent should do."), visit.text("once") or None
    return visit.redirect("runs", await visit.operations.start(visit.path("agent"), prompt, key=key))


async def retry(visit: Visit) -> Response:
    await visit.operations.retry(visit.path("delivery"))
    return visit.back("redeliver")


async def dismiss(visit: Visit) -> Response:
    await visit.operations.dismiss(visit.path("delivery"))
    return visit.back("dismiss")
