"""The agents of this service: their schedules, spending and deliveries, and a way to start each."""

from starlette.responses import Response

from treadle.core.ports.store import Query
from treadle.server.console.visit import Visit

PAGE = 20  # failed deliveries
RECENT = 20  # runs of each agent


async def listing(visit: Visit) -> Response:
    harness, caller, page = visit.harness, visit.caller, visit.number("page")
    agents = await harness.agents(caller=caller)
    recent = {each.name: await harness.runs(Query(each.name, limit=RECENT), caller=caller) for each in agents}
    failed = await harness.deliveries(state="failed", limit=PAGE + 1, offset=(page - 1) * PAGE, caller=caller)
    moved = [(run.run, run.updated) for runs in recent.values() for run in runs]
    return await visit.page(
        "agents.html",
        version=await visit.version(agents, failed, moved),
        agents=agents,
        recent=recent,
        broken=harness.broken(caller=caller),
        failed=failed[:PAGE],
        page=page,
        more=len(failed) > PAGE,
    )


async def start(visit: Visit) -> Response:
    prompt, key = visit.text("text", "Write what the agent should do."), visit.text("once") or None
    return visit.redirect(
        "runs", await visit.harness.start(visit.path("agent"), prompt, key=key, caller=visit.caller)
    )


async def retry(visit: Visit) -> Response:
    await visit.harness.retry(visit.path("delivery"), caller=visit.caller)
    return visit.back("redeliver")
