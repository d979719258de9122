"""What every route shares: who is calling, a bounded body, streams, and errors as JSON."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import msgspec
from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treadle.core.errors import AlreadyDecided, ConfigError, Expired, NotFound, StoreError, TreadleError
from treadle.runtime.context import Update
from treadle.service.access import Caller
from treadle.service.context import ServiceContext
from treadle.service.errors import Conflict, Forbidden, Rejected, Unauthenticated, Unavailable
from treadle.service.operations import Operations
from treadle.service.subscriptions import Subscription

T = TypeVar("T")

LARGEST_BODY = 2**20  # bytes
_BODY_TIME = 30.0  # seconds
KEEP_ALIVE = b": alive\n\n"

_ERRORS: dict[type[Exception], tuple[int, str]] = {
    ConfigError: (422, "invalid"),
    Unauthenticated: (401, "unauthenticated"),
    Forbidden: (403, "forbidden"),
    NotFound: (404, "not_found"),
    AlreadyDecided: (409, "already_decided"),
    Conflict: (409, "conflict"),
    Expired: (410, "expired"),
    Rejected: (429, "rejected"),
    Unavailable: (503, "unavailable"),
    StoreError: (503, "unavailable"),
}
_bearer = HTTPBearer(auto_error=False, description="TREADLE_TOKEN, or a token with scopes.")


async def _service(request: Request) -> ServiceContext:
    service: ServiceContext = request.app.state.service
    return service


ServiceDep = Annotated[ServiceContext, Depends(_service)]


async def _caller(
    service: ServiceDep, shown: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    return service.tokens.authenticate(shown.credentials if shown else None)


CallerDep = Annotated[Caller, Depends(_caller)]


async def _operations(request: Request, service: ServiceDep, caller: CallerDep) -> Operations:
    # Unknown parameters are passed over, but whoever sends this one expects no effect.
    if request.method != "GET" and "dry_run" in request.query_params:
        raise ConfigError('Nothing was done. Only POST /api/runs takes "dry_run": true, and in its body.')
    return Operations(service, caller)


OperationsDep = Annotated[Operations, Depends(_operations)]


async def body_of(request: Request, most: int = LARGEST_BODY) -> bytes:
    """Reads no more than the limit, whatever the sender claims or sends."""
    too_large = HTTPException(413, f"A body holds at most {most:,} bytes. Send a link instead.")
    if (length := request.headers.get("content-length", "")).isdecimal() and float(length) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIME):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {_BODY_TIME:g} seconds.") from None
    return bytes(body)


async def parsed(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode((await body_of(request)).removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(
            f"The body is not the JSON that /openapi.json gives for this route. {error}"
        ) from None


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the caller hangs up, which an ASGI server does not do. It discards the body."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, waiting = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(408, "The caller hung up before the answer was ready.")
        return working.result()
    finally:
        working.cancel()
        waiting.cancel()


def reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    safe = {"x-content-type-options": "nosniff", "cache-control": "no-store"}
    return Response(msgspec.json.encode(value), status, safe | (headers or {}), "application/json")


def download(data: bytes, name: str) -> Response:
    """A model may have written the file, so no browser may show it as a page of ours."""
    quoted = quote(name, safe="")
    named = f'filename="{name}"' if quoted == name else f"filename*=UTF-8''{quoted}"
    headers = {
        "content-disposition": f"attachment; {named}",
        "content-security-policy": "sandbox; default-src 'none'",
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }
    return Response(data, headers=headers, media_type="application/octet-stream")


def streamed(frames: AsyncIterator[bytes]) -> Response:
    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
    return StreamingResponse(frames, headers=headers, media_type="text/event-stream")


async def frames_of(subscription: Subscription, frame: Callable[[Update], bytes]) -> AsyncIterator[bytes]:
    """Server-sent events. An update whose frame is empty is left out."""
    # After an error it is too late for a status; the client learns of it as it reconnects.
    with subscription, suppress(TreadleError):
        async for update in subscription.with_keep_alive():
            if data := KEEP_ALIVE if update is None else frame(update):
                yield data


def status_of(error: Exception) -> tuple[int, str]:
    """The HTTP status for one of Treadle's errors, and one word for programs."""
    return next((each for kind, each in _ERRORS.items() if isinstance(error, kind)), (500, "internal"))


def error_response(error: Exception, service: ServiceContext) -> Response:
    status, word = status_of(error)
    body: dict[str, Any] = {"error": word, "detail": service.tree.scrub(str(error))}
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "5"}}.get(status, {})
    if isinstance(error, Rejected):
        body["run"], headers["retry-after"] = error.run, str(math.ceil(error.retry_after))
    return reply(body, status, headers)
