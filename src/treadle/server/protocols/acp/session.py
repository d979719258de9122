"""One session of an editor: its prompts, its requests, and how each prompt ends."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import acp
from acp import RequestError, schema
from msgspec.structs import replace

from treadle.core.apply import fold
from treadle.core.errors import RunBusy
from treadle.core.events import Withdrawn
from treadle.core.messages import Content, text_of
from treadle.core.outcomes import Cancelled, Decision, Done, NotDone, Outcome, Refused, Request, Waiting
from treadle.runtime import launch
from treadle.runtime.agent import Agent
from treadle.runtime.background import Background
from treadle.runtime.context import Update
from treadle.runtime.holding import held
from treadle.runtime.journal import started
from treadle.server.protocols import forms
from treadle.server.protocols.acp import translator
from treadle.server.protocols.acp.translator import AcpTranslator
from treadle.server.protocols.run_client import LocalRunClient, open_requests

_STOPS: dict[str | None, schema.StopReason] = {
    "turns": "max_turn_requests",
    "tokens": "max_tokens",
    "truncated": "max_tokens",
    "context_full": "max_tokens",
}


@dataclass
class Editor:
    connection: acp.Client
    name: str = "an editor"
    has_forms: bool = False


class Session:
    def __init__(self, run: str, agent: Agent[Any], client: LocalRunClient, editor: Editor) -> None:
        self.run, self._agent, self._client, self._editor = run, agent, client, editor
        self._translator = AcpTranslator(run, started(agent.spec, run).workspace, agent.spec.flow is not None)
        self._servers: AsyncExitStack | None = None
        self._background = Background()
        self._task: asyncio.Task[Outcome[Any]] | None = None

    async def prompt(self, content: tuple[Content, ...]) -> schema.PromptResponse:
        if self._task is not None and not self._task.done():
            raise RunBusy("This session is still working on a prompt. Wait for it, or cancel it.")
        self._task = task = asyncio.create_task(self._work(content))
        try:
            await asyncio.wait([task])
        finally:
            self.cancel()
        outcome = Cancelled(run=self.run) if task.cancelled() else task.result()
        if not isinstance(outcome, Waiting):
            await self._send(*self._translator.unfinished())
        if outcome.dry_run:
            await self._send(translator.remark(forms.dry_run_note(outcome)))
        stop = "end_turn" if isinstance(outcome, Done) else await self._stop_reason(outcome)
        return schema.PromptResponse(stop_reason=stop, field_meta={"treadle": _metadata(outcome)})

    async def _work(self, content: tuple[Content, ...]) -> Outcome[Any]:
        if self._servers is None:  # they keep their state from one prompt to the next
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(held(self._agent.spec))
                self._servers = stack.pop_all()
        found = await self._client.find(self.run)
        if question := _question(found.outcome if found else None):
            await self._client.decide(question, Decision("answer", text_of(content), self._editor.name))
        if found is not None and isinstance(found.outcome, Refused):
            await self._withdraw()
        return await self._client.work(
            self._agent, self.run, None if question else content, self._show, self._ask, self._background
        )

    async def _withdraw(self) -> None:
        """ACP leaves a refused prompt out of the next. One that middleware blocked was never in it."""
        store = self._client.runs.store
        if (veto := fold(await store.events(self.run)).veto) is None or veto.subject != "message":
            await store.post({self.run: Withdrawn()})

    async def _stop_reason(self, outcome: NotDone) -> schema.StopReason:
        """Where the protocol has no true reason, the prompt ends in an error, never as a finished turn."""
        if isinstance(outcome, Cancelled):
            return "cancelled"
        if question := _question(outcome):
            await self._send(translator.remark(question.text))
            return "end_turn"
        if (stop := "refusal" if isinstance(outcome, Refused) else _STOPS.get(outcome.reason)) is None:
            raise RequestError(-32603, forms.describe_outcome(outcome), _metadata(outcome))
        if outcome.reason != "middleware":  # the veto has been shown
            await self._send(translator.remark(forms.describe_outcome(outcome)))
        return stop

    async def _ask(self, request: Request) -> Decision | None:
        if request.kind == "question":
            return None  # the run parks, and the next prompt is the answer
        try:
            decision = await self._choice(request)
        except (RequestError, ValueError):
            return None
        if decision and request.call is None:
            await self._send(self._translator.reviewed(request, decision))
        return decision and replace(decision, by=self._editor.name)

    async def _choice(self, request: Request) -> Decision | None:
        """The reply to a permission request is only an option's id, so an edit takes a form after it."""
        choices, call = translator.choices(request), self._translator.permission_call(request)
        fields = forms.edit_fields(request) if self._editor.has_forms else {}
        options = [option for option, _ in choices.values()] + [translator.EDIT] * bool(fields)
        while True:
            response = await self._editor.connection.request_permission(
                session_id=self.run, tool_call=call, options=options
            )
            if isinstance(response.outcome, schema.DeniedOutcome):  # the prompt was cancelled
                self.cancel()
                await asyncio.Event().wait()
            chosen = getattr(response.outcome, "option_id", "")
            if not (fields and chosen == translator.EDIT.option_id):
                return choices[chosen][1] if chosen in choices else None
            if edit := await self._edit(request, call.tool_call_id, fields):
                return edit

    async def _edit(self, request: Request, call: str, fields: dict[str, Any]) -> Decision | None:
        """None if the person closed the form."""
        form = schema.ElicitationSchema(properties=fields)
        response = await self._editor.connection.create_elicitation(
            message=forms.message_of(request),
            mode=schema.ElicitationFormSessionMode(
                session_id=self.run, tool_call_id=call, requested_schema=form
            ),
        )
        if not isinstance(response, schema.AcceptElicitationResponse):
            return None
        filled = response.model_dump()["content"] or {}
        return forms.decision_from(request, filled | {"approved": True, "decision": "approve"})

    async def replay(self) -> None:
        found = await self._client.find(self.run)
        for event in await self._client.runs.events(self.run) if found else ():
            await self._send(*self._translator.history(event))
        if question := _question(found.outcome if found else None):
            await self._send(translator.remark(question.text))

    async def _show(self, update: Update) -> None:
        await self._send(*self._translator.updates(update))

    async def _send(self, *updates: Any) -> None:
        for update in updates:
            await self._editor.connection.session_update(session_id=self.run, update=update)

    def cancel(self) -> None:
        if self._task is not None and not self._task.cancelling():
            self._task.cancel()

    async def close(self) -> None:
        self.cancel()
        if self._task is not None:
            await asyncio.wait([self._task])
        await self._background.aclose()
        if self._servers is not None:
            await self._servers.aclose()
        await launch.remove_old_workspaces(
            launch.new_tree({"store": self._client.runs.store}), self._agent.spec
        )


def _question(outcome: Outcome[Any] | None) -> Request | None:
    return next((each for each in open_requests(outcome) if each.kind == "question"), None)


def _metadata(outcome: Outcome[Any]) -> dict[str, Any]:
    about = {"run": outcome.run, "outcome": outcome.name, "reason": getattr(outcome, "reason", None)}
    return about | ({"dry_run": True} if outcome.dry_run else {})
