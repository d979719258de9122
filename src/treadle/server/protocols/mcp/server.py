"""Agents as the tools of an MCP server."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from importlib.metadata import version
from typing import Any, cast

import mcp_types as types
import msgspec
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from treadle.core import events as e
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError, NotFound, TreadleError
from treadle.core.outcomes import Decision, Done, Outcome, Request, Waiting
from treadle.core.summary import Summary, report
from treadle.runtime.agent import Agent
from treadle.runtime.context import Update
from treadle.server.protocols import forms
from treadle.server.protocols.run_client import RunClient, is_root, open_requests
from treadle.server.protocols.stdio import Streams
from treadle.service import draft_filter
from treadle.service.delivery import formatting
from treadle.transcript.notices import describe_wait
from treadle.util.text import suggest
from treadle.util.words import pretty

Result = types.CallToolResult | types.InputRequiredResult

_HEARTBEAT = 15.0  # seconds; clients give up on a call that says nothing for a minute

_INPUT = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "The task, with all that the agent needs to know."},
        "run": {
            "type": "string",
            "description": "Only to go on with an earlier run: its id. `prompt` may then be left out.",
        },
    },
    "additionalProperties": False,
}
_REPORTED = ("run", "agent", "outcome", "reason", "detail", "output", "turns", "usage", "requests")


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    run: str | None = None


def server_for(client: RunClient) -> Server[Any]:
    async def list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_tool(name, agent) for name, agent in _offered(client).items()])

    async def call_tool(context: ServerRequestContext[Any], params: types.CallToolRequestParams) -> Result:
        if (agent := (offered := _offered(client)).get(params.name)) is None:
            hint = suggest(params.name, offered)
            raise MCPError(types.INVALID_PARAMS, f"There is no tool named {params.name!r}.{hint}")
        try:
            return await _Call(client, agent, context).result(params)
        except TreadleError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)

    return Server("treadle", version=version("treadle"), on_list_tools=list_tools, on_call_tool=call_tool)


def _offered(client: RunClient) -> dict[str, Agent[Any]]:
    """By names that every model provider takes."""
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in client.agents}
    taken = Counter(plain.values())
    offered = {}
    for name, each in plain.items():
        clashes = each != name and taken[each] > 1
        offered[f"{each[:57]}_{derive_id(name, length=6)}" if clashes else each] = client.agents[name]
    return offered


def _tool(name: str, agent: Agent[Any]) -> types.Tool:
    description = agent.description or f"Give the agent {agent.name} a task, and get its answer."
    return types.Tool(name=name, title=agent.name, description=description, input_schema=_INPUT)


class _Call:
    def __init__(self, client: RunClient, agent: Agent[Any], context: ServerRequestContext[Any]) -> None:
        self._client, self._agent, self._context, self._session = client, agent, context, context.session
        self._steps, self._activity = 0, "Starting"
        peer = self._session.client_params
        self._by = f"MCP client {peer.client_info.name}" if peer else "an MCP client"

    async def result(self, params: types.CallToolRequestParams) -> Result:
        """The current revision asks in a result, and calls again. Older ones ask while the call is open."""
        run, prompt = await self._arguments(params)
        modern, can_ask = self._context.protocol_version in MODERN_PROTOCOL_VERSIONS, self._can_ask()
        if run is not None and params.request_state is not None:
            can_ask = await self._apply_responses(run, params.input_responses or {}) and can_ask
        ask = self._ask if can_ask and not modern and self._session.can_send_request else None
        heartbeat = asyncio.create_task(self._heartbeat())
        try:
            outcome = await self._client.work(self._agent, run, prompt, self._show, ask)
        finally:
            heartbeat.cancel()
        if can_ask and modern and (theirs := [*filter(self._client.is_reviewer, open_requests(outcome))]):
            asked: types.InputRequests = {
                request.id: types.ElicitRequest(params=_form(request)) for request in theirs
            }
            return types.InputRequiredResult(input_requests=asked, request_state=outcome.run)
        return _result(outcome)

    async def _arguments(self, params: types.CallToolRequestParams) -> tuple[str | None, str | None]:
        try:
            given = msgspec.convert(params.arguments or {}, _Arguments)
        except msgspec.ValidationError as error:
            raise ConfigError(f"The arguments are `prompt` and perhaps `run`, both text. {error}") from None
        if not (run := params.request_state or given.run):
            return None, given.prompt or ""
        found = await self._client.summary(run)
        if not is_root(found, run, self._agent):
            raise NotFound(f"Agent {self._agent.name} has no run {run!r}. Leave `run` out to start one.")
        return run, None if params.request_state else given.prompt or None

    def _can_ask(self) -> bool:
        capabilities = self._session.client_capabilities
        offer = capabilities.elicitation if capabilities else None
        has_forms = offer is not None and (offer.form is not None or offer.url is None)
        return has_forms and self._client.may_decide(self._agent)

    async def _apply_responses(self, run: str, responses: types.InputResponses) -> bool:
        """False if the person dismissed a form, so that it is not shown again at once."""
        outcome, all_taken = (await self._client.summary(run)).outcome, True
        for request in open_requests(outcome):
            if (decision := self._decision(request, responses.get(request.id))) is not None:
                await self._client.decide(request, decision)
            elif request.id in responses or not responses:
                all_taken = False
        return all_taken

    async def _ask(self, request: Request) -> Decision | None:
        with suppress(MCPError, ValueError):  # a client that fails to ask is one that cannot be asked
            form, call = _form(request), self._context.request_id
            response = await self._session.elicit_form(form.message, form.requested_schema, call)
            return self._decision(request, response)
        return None

    def _decision(self, request: Request, response: object) -> Decision | None:
        match response:
            case types.ElicitResult(action="accept", content=form):
                return forms.decision_from(request, form, self._by)
            case types.ElicitResult(action="decline"):
                return forms.declined(request, self._by)
        return None

    async def _show(self, update: Update) -> None:
        if activity := _activity_in(update.event):
            self._activity = f"{update.agent}: {activity}"
            await self._report()

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT)
            await self._report()

    async def _report(self) -> None:
        self._steps += 1
        await self._session.report_progress(self._steps, message=self._activity)


def _activity_in(event: e.Event | e.Live) -> str:
    match event:
        case e.Asking(turn):
            return f"turn {turn}"
        case e.Replied(reply) if reply.calls:
            return f"calling {', '.join(call.tool for call in reply.calls)}"
        case e.ScriptAdvanced(calls=calls) if calls:
            return f"calling {', '.join(dict.fromkeys(call.tool for call in calls))}"
        case e.WaitStarted() | e.Deferred():
            return describe_wait(event)
        case e.Progress(message) | e.Retrying(message) | e.Noted("warning" | e.PAUSED, message):
            return message
    return ""


def _form(request: Request) -> types.ElicitRequestFormParams:
    message, schema = forms.message_of(request), forms.schema_of(request, flat=True)
    return types.ElicitRequestFormParams(message=message, requested_schema=schema)


def _result(outcome: Outcome[Any]) -> types.CallToolResult:
    if isinstance(outcome, Waiting):
        outcome = draft_filter.outcome(outcome)
    whole = report(
        Summary(outcome.run, outcome.agent, turns=outcome.turns, usage=outcome.usage, outcome=outcome)
    )
    lines = [pretty(outcome.output) if isinstance(outcome, Done) else forms.describe_outcome(outcome)]
    if outcome.dry_run:
        lines.append(forms.dry_run_note(outcome))
    if isinstance(outcome, Waiting) and outcome.requests:
        lines.append("Tell the user. Only they may decide, in Treadle's console or with these commands:")
        for request in outcome.requests:
            subject = request.text if request.kind == "question" else request.tool or "the answer"
            lines.append(f"- {request.kind} ({subject}): {formatting.command_for(request.kind, request.id)}")
    if isinstance(outcome, Waiting):
        lines.append(f'Afterwards, call this tool with {{"run": "{outcome.run}"}} to get the answer.')
    return types.CallToolResult(
        content=[types.TextContent(text="\n".join(lines))],
        structured_content={name: whole[name] for name in _REPORTED},
        is_error=not isinstance(outcome, Done),
    )


async def serve(client: RunClient, streams: Streams) -> None:
    """Until the client closes its end."""
    server, file = server_for(client), cast(Any, _Lines(*streams))
    async with stdio_server(file, file) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


class _Lines:
    """As much of a text file as the SDK uses."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def __aiter__(self) -> AsyncIterator[str]:
        with suppress(ConnectionError):
            while not self._reader.at_eof():
                try:
                    line = (await self._reader.readline()).decode(errors="replace")
                except ValueError:
                    line = "too long"  # the SDK answers that it cannot parse this
                if line.strip():
                    yield line

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        with suppress(ConnectionError):
            await self._writer.drain()
