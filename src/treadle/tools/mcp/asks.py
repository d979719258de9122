"""What a server may ask of us: the model's reply, a person's answer, and the roots."""

from functools import partial
from itertools import groupby
from pathlib import Path

import mcp_types as types

from treadle.core.errors import ToolError
from treadle.core.messages import Assistant, Message, Settings, Text, User, View
from treadle.core.ports.tool import Context
from treadle.tools.mcp import faults, forms
from treadle.tools.mcp.callers import Callers
from treadle.tools.mcp.content import content_of

_STOPS = {"end": "endTurn", "truncated": "maxTokens"}


class Asks:
    def __init__(self, server: str, workspace: Path, callers: Callers) -> None:
        self._server, self._workspace, self._callers = server, workspace, callers

    async def roots(self, context: object) -> types.ListRootsResult:
        root = {"uri": self._workspace.as_uri(), "name": self._workspace.name}
        return types.ListRootsResult.model_validate({"roots": [root]})

    async def sample(
        self, context: object, params: types.CreateMessageRequestParams
    ) -> types.CreateMessageResult | types.ErrorData:
        try:
            view = _view(params)
            reply = await self._callers.asker().errand(
                lambda ctx: ctx.sample(f"{self._server}__sampling", view)
            )
        except ToolError as error:
            return types.ErrorData(code=faults.REJECTED, message=str(error))
        text, stop = reply.text, _STOPS.get(reply.stop, reply.stop)
        for sequence in filter(None, params.stop_sequences or ()):
            if sequence in text:
                text, stop = text.partition(sequence)[0], "stopSequence"
        content = types.TextContent(type="text", text=text)
        return types.CreateMessageResult(
            role="assistant", content=content, model=reply.model, stop_reason=stop
        )

    async def elicit(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        try:
            return await self._callers.asker().errand(partial(self._interview, params))
        except ToolError:
            return types.ElicitResult(action="cancel")

    async def _interview(self, params: types.ElicitRequestParams, ctx: Context) -> types.ElicitResult:
        opening = f"The MCP server '{self._server}' asks: {params.message}"
        if isinstance(params, types.ElicitRequestURLParams):
            agreed = await forms.confirm(
                ctx.ask, f"{opening}\nOpen this page yourself, if you trust it: {params.url}"
            )
            return types.ElicitResult(action="accept" if agreed else "decline")
        answers = await forms.fill(ctx.ask, opening, params.requested_schema)
        if answers is None:
            return types.ElicitResult(action="decline")
        return types.ElicitResult(action="accept", content=answers)


def _view(params: types.CreateMessageRequestParams) -> View:
    """Only what the server sent. It never sees the run's own messages, whatever `includeContext` says."""
    if params.tools:
        raise ToolError("This client does not offer tools in sampling.")
    messages: list[Message] = []
    for role, group in groupby(params.messages, lambda message: message.role):
        blocks = [b for m in group for b in (m.content if isinstance(m.content, list) else [m.content])]
        content = content_of(blocks)
        if role == "user":
            messages.append(User(content or (Text("(empty)"),)))
        elif said := tuple(part for part in content if isinstance(part, Text)):
            messages.append(Assistant(said))
    if not messages or isinstance(messages[-1], Assistant):
        messages.append(User((Text("Continue."),)))
    settings = Settings(max_tokens=max(params.max_tokens, 1), temperature=params.temperature)
    return View(params.system_prompt or "", tuple(messages), settings=settings, memo={})
