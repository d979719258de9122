"""A server on SDK 1.6, of the 2024-11-05 revision: on stdio, or on an inherited socket at /sse."""

import socket
import sys

import uvicorn
from mcp.server.fastmcp import FastMCP

server = FastMCP("old", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


if len(sys.argv) == 1:
    server.run()
else:
    config = uvicorn.Config(server.sse_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
