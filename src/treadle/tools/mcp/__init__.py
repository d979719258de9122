"""MCP servers as tools. The SDK is slow to import, so only opening a toolset loads it."""

from treadle.tools.mcp.offers import Argument, Inventory, Prompt, Resource
from treadle.tools.mcp.toolset import MCP

__all__ = ["MCP", "Argument", "Inventory", "Prompt", "Resource"]
