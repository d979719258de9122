"""ACP's methods: sessions are opened, listed, prompted and closed here."""

import asyncio
import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, cast

import acp
from acp import RequestError, schema

from treadle.core.errors import ConfigError, NotFound, TreadleError
from treadle.core.messages import Content, Text
from treadle.core.origins import ATTACHMENT
from treadle.runtime.agent import Agent
from treadle.runtime.launch import Location
from treadle.runtime.prompts import content_of
from treadle.server.protocols import forms
from treadle.server.protocols.acp.session import Editor, Session
from treadle.server.protocols.run_client import LABEL, LocalRunClient, is_root
from treadle.server.protocols.stdio import Streams
from treadle.tools.mcp import MCP
from treadle.util.text import listed

PAGE = 50  # runs

_CAPABILITIES = schema.AgentCapabilities(
    load_session=True,
    prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
    mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
    session_capabilities=schema.SessionCapabilities(
        list=schema.SessionListCapabilities(),
        resume=schema.SessionResumeCapabilities(),
        close=schema.SessionCloseCapabilities(),
    ),
)


async def serve(agent: Agent[Any], store: Location, streams: Streams) -> None:
    """Until the editor closes its end."""
    methods = _Methods(agent, LocalRunClient([agent], store, "acp"))
    try:
        await acp.run_agent(cast(acp.Agent, methods), streams[1], streams[0])
    finally:
        await asyncio.gather(*(session.close() for session in methods.sessions.values()))


class _Methods:
    """The protocol's methods. The SDK answers "method not found" for those that are left out."""

    def __init__(self, agent: Agent[Any], client: LocalRunClient) -> None:
        self._agent, self._client = agent, client
        self.sessions: dict[str, Session] = {}

    def on_connect(self, editor: acp.Client) -> None:
        self._editor = Editor(editor)

    async def initialize(
        self, client_info: Any = None, client_capabilities: Any = None, **_: Any
    ) -> schema.InitializeResponse:
        if client_info:
            self._editor.name = client_info.name
        elicitation = client_capabilities and client_capabilities.elicitation
        self._editor.has_forms = bool(elicitation and elicitation.form)
        about = schema.Implementation(name="treadle", title=self._agent.name, version=version("treadle"))
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION, agent_capabilities=_CAPABILITIES, agent_info=about
        )

    async def new_session(self, cwd: str, mcp_servers: Any = None, **_: Any) -> schema.NewSessionResponse:
        with _as_rpc_error():
            return schema.NewSessionResponse(session_id=self._open(os.urandom(8).hex(), cwd, mcp_servers).run)

    async def resume_session(
        self, session_id: str, mcp_servers: Any = None, **_: Any
    ) -> schema.ResumeSessionResponse:
        """A run keeps the workspace that it began with."""
        with _as_rpc_error():
            found = await self._client.find(session_id)
            if found and is_root(found, session_id, self._agent):
                await self.close_session(session_id)
                self._open(session_id, await self._workspace(session_id), mcp_servers)
            self._session(session_id)  # one that has had no prompt is in no store
        return schema.ResumeSessionResponse()

    async def load_session(
        self, session_id: str, mcp_servers: Any = None, **_: Any
    ) -> schema.LoadSessionResponse:
        await self.resume_session(session_id, mcp_servers)
        with _as_rpc_error():
            await self._session(session_id).replay()
        return schema.LoadSessionResponse()

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        with _as_rpc_error():
            if cursor and not (cursor.isdecimal() and len(cursor) < 10):
                raise ConfigError("That cursor did not come from session/list.")
            offset, sessions = int(cursor or 0), []
            page = await self._client.runs.list(agent=self._agent.name, limit=PAGE, offset=offset)
            for each in (each for each in page if each.labels.get(LABEL) == "acp"):
                where, updated = await self._workspace(each.run), datetime.fromtimestamp(each.updated, UTC)
                if cwd is None or self._agent.workspace or os.path.abspath(cwd) == where:
                    about: dict[str, Any] = {"title": each.title, "updated_at": updated.isoformat()}
                    sessions.append(schema.SessionInfo(session_id=each.run, cwd=cwd or where, **about))
        more = str(offset + PAGE) if len(page) == PAGE else None
        return schema.ListSessionsResponse(sessions=sessions, next_cursor=more)

    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        if (session := self.sessions.pop(session_id, None)) is not None:
            await session.close()
        return schema.CloseSessionResponse()

    async def prompt(self, session_id: str, prompt: Sequence[Any], **_: Any) -> schema.PromptResponse:
        with _as_rpc_error():
            return await self._session(session_id).prompt(content_of([*map(_content, prompt)]))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session_id in self.sessions:
            self.sessions[session_id].cancel()

    def _open(self, run: str, cwd: str, servers: Sequence[Any] | None) -> Session:
        if not os.path.isabs(cwd) or not os.path.isdir(cwd):
            raise ConfigError(f"The session's folder, {cwd}, must be the absolute path of a folder.")
        agent = _in_editor(self._agent, cwd, servers or ())
        self.sessions[run] = Session(run, agent, self._client, self._editor)
        return self.sessions[run]

    def _session(self, run: str) -> Session:
        if run not in self.sessions:
            raise NotFound(
                f"Agent {self._agent.name} has no session {run!r} here. Load it, or start a new one."
            )
        return self.sessions[run]

    async def _workspace(self, run: str) -> str:
        return (await self._client.runs.store.start(run)).workspace


def _in_editor(agent: Agent[Any], cwd: str, servers: Sequence[Any]) -> Agent[Any]:
    """Adds the editor's folder and servers. The agent's own win, since its workspace is a boundary."""
    own = {name for each in agent.spec.toolsets if isinstance(each, MCP) for name in each.servers}
    config = {each.name: _server(each) for each in servers if each.name not in own}
    added = [MCP({"mcpServers": config})] if config and agent.spec.flow is None else []
    tools = [*listed(agent.tools), *added]
    return dataclasses.replace(
        agent, workspace=agent.workspace or cwd, tools=tools, _origin=agent.spec.origin
    )


def _server(server: object) -> dict[str, Any]:
    match server:
        case schema.McpServerStdio(command=command, args=args, env=env):
            return {"command": command, "args": args, "env": {each.name: each.value for each in env}}
        case schema.HttpMcpServer(url=url, headers=headers) | schema.SseMcpServer(url=url, headers=headers):
            return {"type": server.type, "url": url, "headers": {each.name: each.value for each in headers}}
    raise ConfigError("An editor's MCP server must use stdio, HTTP or SSE.")


def _content(block: object) -> Content:
    match block:
        case schema.TextContentBlock(text=text):
            return Text(text)
        case schema.ResourceContentBlock(name=name, uri=uri):
            return Text(f"[{name}]({uri})")
        case schema.ImageContentBlock(data=data):
            return forms.attached("image", data)
        case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents(uri=uri, text=text)):
            return Text(f"\n\nThe file {uri}:\n{text}\n", ATTACHMENT)
        case schema.EmbeddedResourceContentBlock(resource=schema.BlobResourceContents(uri=uri, blob=blob)):
            return forms.attached(uri, blob)
    raise ConfigError("A prompt may hold text, images and files, but not audio.")


@contextmanager
def _as_rpc_error() -> Iterator[None]:
    try:
        yield
    except TreadleError as error:
        code = -32002 if isinstance(error, NotFound) else -32602 if isinstance(error, ConfigError) else -32603
        raise RequestError(code, str(error)) from None
