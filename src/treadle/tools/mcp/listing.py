"""Asks a server what it offers."""

from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import MCPError
from msgspec import Struct
from pydantic import ValidationError

from treadle.tools.mcp import faults
from treadle.tools.mcp.offers import Resource

_MAX_PAGES = 1000


class Listing(Struct, frozen=True):
    tools: tuple[types.Tool, ...] = ()
    prompts: tuple[types.Prompt, ...] = ()
    has_resources: bool = False
    instructions: str = ""


async def listing_of(client: Client) -> Listing:
    offered = client.server_capabilities
    tools: list[types.Tool] = []
    if offered.tools is not None or (offered.prompts is None and offered.resources is None):
        tools = await _all(client.list_tools, "tools", needed=True)  # some servers forget to declare them
    prompts = await _all(client.list_prompts, "prompts") if offered.prompts is not None else []
    # Many servers declare resources and have none, and two idle tools would cost tokens on every turn.
    has_resources = offered.resources is not None and bool(
        await _all(client.list_resources, "resources", pages=1)
        or await _all(client.list_resource_templates, "resource_templates", pages=1)
    )
    once_each = {tool.name: tool for tool in tools}
    return Listing(tuple(once_each.values()), tuple(prompts), has_resources, client.instructions or "")


async def resources_of(client: Client) -> tuple[tuple[Resource, ...], tuple[Resource, ...]]:
    """Resources, then templates."""
    if client.server_capabilities.resources is None:
        return (), ()
    plain = await _all(client.list_resources, "resources")
    templates = await _all(client.list_resource_templates, "resource_templates")
    return (
        tuple(Resource(item.uri, item.name, item.description or "") for item in plain),
        tuple(Resource(item.uri_template, item.name, item.description or "") for item in templates),
    )


async def _all(
    fetch: Callable[..., Awaitable[Any]], field: str, *, needed: bool = False, pages: int = _MAX_PAGES
) -> list[Any]:
    items: list[Any] = []
    cursors: list[str | None] = [None]
    try:
        while len(cursors) <= pages:
            page = await fetch(cursor=cursors[-1])
            items += getattr(page, field)
            if not page.next_cursor or page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
    except (MCPError, ValidationError) as error:
        absent = isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND
        if faults.hung_up(error) or (needed and not absent):
            raise
    return items
