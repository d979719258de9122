"""The ASGI app of a service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from treadle.core.errors import ConfigError, TreadleError
from treadle.server import api, schemas
from treadle.server.console import routes as console
from treadle.server.protocols import routes
from treadle.server.web import OperationsDep, ServiceDep, body_of, error_response, reply
from treadle.service import health as service_health
from treadle.service import logs, slack
from treadle.service.service import Service, context_of
from treadle.service.triggers import webhooks

_hooks = APIRouter()
_probes = APIRouter()

_HOOK = schemas.described(schemas.Accepted, 404, 429, takes=Any, status=202)
_HOOK["responses"][200] = {"description": "Filtered out, or a handshake", **schemas.content(schemas.Ignored)}
_HEALTH: dict[int | str, dict[str, Any]] = {code: schemas.content(schemas.Health) for code in (200, 503)}


def create_app(service: Service) -> FastAPI:
    """Run as it is, the app starts and stops the service. Mounted in another, that one's lifespan must."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with service:
            yield

    app = bare_app(service, lifespan=lifespan, openapi_url="/openapi.json")
    app.include_router(_hooks)
    app.include_router(api.router)
    app.router.routes += console.routes()
    app.include_router(routes.router())
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas.components())
    return app


def bare_app(service: Service, openapi_url: str | None = None, **options: Any) -> FastAPI:
    """Health and metrics alone, as a worker offers them."""
    app = FastAPI(
        **options,
        openapi_url=openapi_url,
        title="Treadle",
        version=version("treadle"),
        docs_url=None,  # those pages load scripts from a CDN
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((TreadleError, RequestValidationError, HTTPException), _explain),
    )
    app.state.service = context_of(service)
    app.include_router(_probes)
    return app


@_hooks.post(f"/hooks/{slack.HOOK}", **schemas.described(schemas.Ignored, 404, takes=Any))
async def receive_from_slack(request: Request, service: ServiceDep) -> Response:
    """A Slack app's presses and events, signed with the `secret` of an agent's Slack entry."""
    return reply(
        schemas.Ignored(challenge=await slack.receive(service, request.headers, await body_of(request)))
    )


@_hooks.post("/hooks/{name}", **_HOOK)
async def receive_webhook(name: str, request: Request, service: ServiceDep) -> Response:
    """Signed as the trigger's `scheme` says. A repeated delivery gets the same run."""

    async def read(most: int) -> bytes:
        try:
            return await body_of(request, most)
        except HTTPException as error:
            if error.status_code == 413:  # the sender may never try again, so the operator must hear of it
                logs.warning("webhook.too_large", webhook=name, max_body=most)
                error.detail = f"A body holds at most {most:,} bytes. Raise the trigger's max_body."
            raise

    received = await webhooks.receive(service, name, request.headers, read)
    if received.run is None:
        return reply(schemas.Ignored(challenge=received.challenge))
    return reply(schemas.Accepted(received.run), 202)


@_probes.head("/healthz", include_in_schema=False)
@_probes.get("/healthz", responses=_HEALTH)
async def health(service: ServiceDep) -> Response:
    problem = await service_health.problem(service)
    return reply(schemas.Health(problem or "ok"), 503 if problem else 200)


@_probes.head("/livez", include_in_schema=False)
@_probes.get("/livez", responses={200: _HEALTH[200]})
async def liveness() -> Response:
    """The process answers. A restart would mend nothing that `/healthz` reports, so this ignores all that."""
    return reply(schemas.Health("ok"))


@_probes.get("/metrics", response_class=PlainTextResponse, **schemas.described(None))
async def metrics(operations: OperationsDep) -> Response:
    """For Prometheus."""
    return Response(await operations.metrics(), media_type=CONTENT_TYPE_LATEST)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        word = {404: "not_found", 413: "too_large"}.get(error.status_code, "invalid")
        headers = dict(error.headers or {})
        path = getattr(request.scope.get("route"), "path", None)
        if "Allow" in headers and (methods := request.app.openapi()["paths"].get(path)):
            headers["Allow"] = ", ".join(methods).upper()  # Starlette names only those of the first route
        return reply({"error": word, "detail": error.detail}, error.status_code, headers)
    if isinstance(error, RequestValidationError):
        error = ConfigError(" ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()))
    return error_response(error, request.app.state.service)
