"""A server on today's SDK: on stdio, or on an inherited socket at /mcp and /sse."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, Image, ListRoots, MCPServer, Resolve, Sample
from mcp.shared.exceptions import MCPError
from mcp_types import CreateMessageResult, ListRootsResult, SamplingMessage, TextContent, ToolAnnotations
from pydantic import BaseModel

server = MCPServer("current", instructions="Add before you subtract.", log_level="CRITICAL")


class Person(BaseModel):
    name: str
    age: int = 30


def who(topic: str) -> Elicit[Person]:
    return Elicit(f"Who wants {topic}?", Person)


def poem(topic: str) -> Sample:
    message = SamplingMessage(role="user", content=TextContent(type="text", text=f"Write about {topic}."))
    return Sample([message], max_tokens=50, system_prompt="You are a poet.")


def places() -> ListRoots:
    return ListRoots()


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n", format="png")


@server.tool()
async def count(ctx: Context, topic: str) -> str:
    for step in (1, 2):
        await ctx.report_progress(step, 2, topic)
    return "counted"


@server.tool()
def interview(
    topic: str, person: Annotated[Person, Resolve(who)], verse: Annotated[CreateMessageResult, Resolve(poem)]
) -> str:
    return f"{person.name}, {person.age}: {verse.content.text}"


@server.tool()
def roots(found: Annotated[ListRootsResult, Resolve(places)]) -> str:
    return str(found.roots[0].uri)


@server.tool()
async def grow(ctx: Context, name: str) -> str:
    server.add_tool(lambda: "new", name=name)
    await ctx.notify_tools_changed()
    if ctx.protocol_version < "2026":
        await ctx.session.send_tool_list_changed()
    return "grown"


@server.tool()
async def wait(path: str) -> str:
    Path(path).write_text("started")
    try:
        await anyio.sleep_forever()
    finally:
        Path(path).write_text("cancelled")


@server.tool()
def die(path: str) -> str:
    with open(path, "a") as file:
        file.write("x")
    os._exit(1)


@server.tool()
def give_up(path: str, code: int) -> str:
    """As a gateway does when the server behind it has gone quiet."""
    with open(path, "a") as file:
        file.write("x")
    raise MCPError(code, "No word from upstream")


@server.resource("note://today", description="Today's note")
def today() -> str:
    return "Buy milk."


@server.resource("user://{name}")
def user(name: str) -> str:
    return f"All about {name}."


@server.prompt()
def review(code: str, tone: str = "kind") -> str:
    """Review some code."""
    return f"Give a {tone} review of {code}."


if len(sys.argv) == 1:
    server.run()
else:
    app = server.streamable_http_app()
    app.router.routes += server.sse_app().routes
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
