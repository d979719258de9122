"""Servers' tools and resources as Treadle's tools, under names that every provider accepts."""

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mcp_types
from mcp import Client

from treadle.core.errors import ConfigError, ToolSourceError
from treadle.core.messages import Marks, Text, ToolSpec, text_of
from treadle.core.ports.tool import Arguments, Context, Output, Tool
from treadle.core.truncation import shorten
from treadle.tools.mcp import errors
from treadle.tools.mcp.callbacks import PendingRequest
from treadle.tools.mcp.client import ServerClient
from treadle.tools.mcp.content import content_of, output_of, schema_of
from treadle.tools.mcp.errors import ResultLost, ServerAway
from treadle.tools.mcp.listing import resources_of
from treadle.tools.results import clean
from treadle.tools.validation import BrokenSchema, validator_for

_MAX_NAME = 64
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_URI = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}


class _Offered(NamedTuple):
    client: ServerClient
    key: tuple[str, ...]  # for `assign_names`
    tool: mcp_types.Tool
    call: Callable[[Client, Arguments, Context], Awaitable[Output]]


def tools_of(clients: Sequence[ServerClient]) -> tuple[Tool, ...]:
    offered = [
        each
        for client in clients
        for each in _offered(client)
        if client.server.allowed_tools is None or each.tool.name in client.server.allowed_tools
    ]
    return tuple(map(_tool, assign_names([each.key for each in offered]), offered))


def _offered(client: ServerClient) -> Iterator[_Offered]:
    server = client.server.name
    for tool in client.listing.tools:
        yield _Offered(client, (server, tool.name), tool, functools.partial(_call_tool, tool.name))
    if client.listing.has_resources:
        hints = mcp_types.ToolAnnotations(read_only_hint=True)
        lists = f"List the resources of {server}."
        reads = f"Read a resource of {server} by its URI, or a filled-in template."
        for name, description, schema, call in (
            ("list_resources", lists, _NO_ARGUMENTS, _list_resources),
            ("read_resource", reads, _URI, _read_resource),
        ):
            tool = mcp_types.Tool(name=name, description=description, input_schema=schema, annotations=hints)
            yield _Offered(client, (server, name, "resources"), tool, call)


def _tool(name: str, offered: _Offered) -> Tool:
    client, tool = offered.client, offered.tool
    hints = tool.annotations or mcp_types.ToolAnnotations()
    read_only = hints.read_only_hint is True
    full = _full_name(client.server.name, tool.name)
    spec = ToolSpec(
        name,
        clean(tool.description or tool.title or ""),
        tool.input_schema,
        full_name="" if full == name else full,
        source=f"mcp:{client.server.name}",
        idempotent=read_only or hints.idempotent_hint is True,
        parallel=read_only,
        trusted=read_only,
    )

    @functools.cache  # at the first call: checking hundreds of schemas would slow every start
    def checker() -> Callable[[Any], object]:
        try:
            return validator_for(tool.input_schema).convert
        except ConfigError as error:
            unchecked(error)
            return lambda arguments: arguments

    def validate(arguments: Arguments) -> None:
        try:
            checker()(arguments)
        except BrokenSchema as error:
            unchecked(error)

    def unchecked(why: Exception) -> None:
        client.reporter.warn(f"must check the arguments of '{tool.name}' itself. {why}")

    async def call(arguments: Arguments, ctx: Context) -> Output:
        try:
            request = PendingRequest(name, ctx, read_only=read_only)
            return await client.send(request, lambda sdk: offered.call(sdk, arguments, ctx))
        except ServerAway as error:
            return Output((Text(clean(str(error))),), "error", away=True)
        except ToolSourceError as error:
            return Output.of(clean(str(error)), "unknown" if isinstance(error, ResultLost) else "error")
        finally:
            while client.reporter.unreported:
                ctx.progress(client.reporter.unreported.pop(0))

    marks = Marks(untrusted=True, read_only=read_only, hinted=read_only)
    return Tool(spec, call, validate=validate, returns=functools.partial(schema_of, tool), marks=marks)


async def _call_tool(name: str, client: Client, arguments: Arguments, ctx: Context) -> Output:
    async def progress(progress: float, total: float | None, message: str | None) -> None:
        ctx.progress(message or "", progress, total)

    result = await client.call_tool(name, arguments, progress_callback=progress)
    output = output_of(result)
    if result.is_error and errors.lacks_result(text_of(output.content)):
        return Output((*output.content, Text("\nThe call may have had effects.")), "unknown")
    try:
        if not result.is_error:
            await client.session.validate_tool_result(name, result)
    except Exception as error:  # whatever went wrong here, the tool has run
        note = f"\n[The tool ran, but its result breaks its own schema: {shorten(str(error), 300)}]"
        return Output((*output.content, Text(clean(note))))
    return output


async def _list_resources(client: Client, arguments: Arguments, ctx: Context) -> Output:
    lines = []
    for heading, items in zip(("Resources:", "Templates:"), await resources_of(client), strict=True):
        if items:
            lines += [heading, *(f"{i.uri}  {shorten(i.description or i.name, 200)}" for i in items)]
    return Output.of(clean("\n".join(lines)) or "There are no resources.")


async def _read_resource(client: Client, arguments: Arguments, ctx: Context) -> Output:
    result = await client.read_resource(arguments["uri"])
    return Output(content_of(result.contents) or (Text("(empty)"),))


def _full_name(server: str, tool: str) -> str:
    return f"{server}__{tool}"


def assign_names(keys: Sequence[tuple[str, ...]]) -> list[str]:
    """A different name for each different key: a server, a tool, and anything more that sets it apart.

    A key gets the same name in whatever order the keys come.
    """
    cleaned = [re.sub(r"^(?=[0-9-])|[^A-Za-z0-9_-]", "_", _full_name(*key[:2])) for key in keys]
    untouched = [len(key) == 2 and name == _full_name(*key) for key, name in zip(keys, cleaned, strict=True)]
    claims = Counter(cleaned)
    owners = Counter(name for name, own in zip(cleaned, untouched, strict=True) if own)
    kept = {
        key: name
        for key, name, own in zip(keys, cleaned, untouched, strict=True)
        if len(name) <= _MAX_NAME and (claims[name] == 1 or (own and owners[name] == 1))
    }
    taken = set(kept.values())
    return [kept.get(key) or _with_hash(name, key, taken) for key, name in zip(keys, cleaned, strict=True)]


def _with_hash(name: str, key: tuple[str, ...], taken: set[str]) -> str:
    stem = name if len(name) <= _MAX_NAME - 9 else f"{name[:24]}_{name[-30:]}"  # both ends say something
    digest = ascii(key)
    while True:
        digest = hashlib.sha256(digest.encode()).hexdigest()
        if (hashed := f"{stem}_{digest[:8]}") not in taken:
            taken.add(hashed)
            return hashed
