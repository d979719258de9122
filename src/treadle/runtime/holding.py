"""An agent's MCP servers, held open across runs."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.core.ports.tool import Site

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent
    from treadle.tools.mcp.box import Box


def site_for(agent: "Agent[Any]") -> Site:
    """Whoever joins the open servers is given their warnings again, so none is shown here."""
    return Site(Path(agent.workspace or Path.cwd()), lambda warning: None)


@asynccontextmanager
async def held(agent: "Agent[Any]") -> AsyncIterator[list["Box"]]:
    """The servers of the whole tree. Runs join them while they are open."""
    from treadle.tools.mcp import MCP

    site = site_for(agent)
    async with AsyncExitStack() as stack:
        toolsets = [each for member in _tree(agent) for each in member.parts.toolsets]
        yield [await stack.enter_async_context(each.open(site)) for each in toolsets if isinstance(each, MCP)]


def _tree(agent: "Agent[Any]") -> Iterator["Agent[Any]"]:
    yield agent
    for member in agent.parts.team:
        yield from _tree(member)
