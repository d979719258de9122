"""One tool, whose answer no model could guess."""

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("depot", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def count_stock(item: str) -> int:
    """Count how many of an item are in stock."""
    return 731 if "bolt" in item.lower() else 0


server.run()
