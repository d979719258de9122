"""The service's protocol routes. They take the same tokens as the API."""

from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response

from treadle.server.web import CallerDep, ServiceDep, body_of
from treadle.service.operations import Operations
from treadle.util.threads import preload

if TYPE_CHECKING:
    from treadle.server.protocols.mcp.endpoint import Endpoint

_MAX_THREAD = 16 * 2**20  # bytes; an AG-UI client sends the whole conversation each time


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    endpoints: dict[str, Endpoint] = {}

    @routes.api_route("/mcp", methods=["GET", "POST", "DELETE"])
    async def mcp(service: ServiceDep, caller: CallerDep) -> Response:
        caller.require("start")
        await preload("treadle.server.protocols.mcp.endpoint")
        from treadle.server.protocols.mcp.endpoint import Endpoint

        if caller.name not in endpoints or endpoints[caller.name].task.done():
            endpoints[caller.name] = Endpoint(service, caller)
        return endpoints[caller.name]

    @routes.post("/ag-ui/{agent}")
    async def ag_ui(agent: str, request: Request, service: ServiceDep, caller: CallerDep) -> Response:
        served = Operations(service, caller).agent(agent)
        body = await body_of(request, _MAX_THREAD)
        await preload("treadle.server.protocols.agui")
        from treadle.server.protocols.agui import respond

        return await respond(service, caller, served, body)

    return routes
