"""For servers that the SDK alone would refuse, wait a long time for, or misconfigure."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import METHOD_NOT_FOUND
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from treadle.tools.mcp.config import Server

Send = Callable[[Any], Awaitable[dict[str, Any]]]

_PROBE_TIME = 0.5


def takes_roots(server: Server) -> bool:
    """The reference filesystem server would swap the folders that the user confined it to for our roots."""
    words = " ".join((server.command, *server.args))
    return not re.search(r"server-filesystem\S* +\S", words)


async def cut_discovery_short(message: Any, send: Send) -> dict[str, Any]:
    """Some old stdio servers never answer a method that they do not know, and the SDK would wait 10 s.

    Silence may also be a slow start, so we give up only once the server has answered something later.
    If that was too soon, a current server refuses the old handshake and the SDK tries discovery again.
    """
    if message.method != "server/discover":
        return await send(message)

    async def nudge() -> None:
        await asyncio.sleep(_PROBE_TIME)
        with suppress(MCPError, ValidationError):
            await message.context.send_ping()
        limit.reschedule(asyncio.get_running_loop().time() + _PROBE_TIME)

    try:
        async with asyncio.timeout(None) as limit:
            nudging = asyncio.create_task(nudge())
            try:
                return await send(message)
            finally:
                nudging.cancel()
    except TimeoutError:
        raise MCPError(METHOD_NOT_FOUND, "The server ignored server/discover") from None


async def mend_tools(warn: Callable[[str], None], message: Any, send: Send) -> dict[str, Any]:
    """The SDK refuses a whole page of tools over one, even for a schema that only leaves out its type."""
    page, version = await send(message), message.context.protocol_version
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page
    kept = []
    for tool in page["tools"]:
        tool = tool if isinstance(tool, dict) else {}
        if isinstance(schema := tool.get("inputSchema") or {}, dict):
            schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
            tool = tool | {"inputSchema": schema | {"type": schema.get("type", "object")}}
        fault = _fault(page | {"tools": [tool]}, version)
        if fault and "outputSchema" in tool:
            del tool["outputSchema"]
            fault = _fault(page | {"tools": [tool]}, version)
        if fault:
            warn(f"offers the tool {tool.get('name')!r}, which is left out: {fault}.")
        else:
            kept.append(tool)
    return page | {"tools": kept}


def _fault(page: dict[str, Any], version: str) -> str:
    try:
        validate_server_result("tools/list", version, page)
    except ValidationError as error:
        for fault in error.errors():
            if fault["loc"][:1] == ("tools",):
                return f"{'.'.join(map(str, fault['loc'][2:]))}: {fault['msg']}"
    return ""
