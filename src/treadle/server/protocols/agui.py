"""AG-UI, for web front ends. A thread is one run, and each request streams a part of its journal."""

from collections.abc import AsyncIterator, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from pydantic import ValidationError
from starlette.responses import Response

from treadle.core import events as e
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError, NotFound, TreadleError
from treadle.core.messages import Call, Content, Text
from treadle.core.outcomes import Cancelled, Decision, Done, Outcome, Request, RequestKind, Waiting
from treadle.runtime.agent import Agent
from treadle.server.protocols import forms
from treadle.server.protocols.deltas import Chunk, Deltas
from treadle.server.protocols.run_client import open_requests
from treadle.server.protocols.service_client import ServiceRunClient
from treadle.server.web import KEEP_ALIVE, status_of, streamed
from treadle.service import draft_filter
from treadle.service.access import Caller
from treadle.service.context import ServiceContext
from treadle.service.operations import Operations
from treadle.service.subscriptions import Subscription
from treadle.transcript.delays import Delay, pause_of
from treadle.transcript.notices import describe_wait
from treadle.transcript.projection import CallEntry, InnerCalls, Notice, Projection, Turn

Events = Iterator[ag.BaseEvent]

_REASONS: dict[RequestKind, str] = {
    "approval": "tool_call",
    "uncertain": "tool_call",
    "question": "input_required",
    "review": "confirmation",
}


async def respond(service: ServiceContext, caller: Caller, agent: Agent[Any], body: bytes) -> Response:
    """Whatever is refused is refused with an HTTP status, before the stream begins."""
    given = _parsed(body)
    operations, client = Operations(service, caller), ServiceRunClient(service, caller)
    conversation = f"ag-ui:{given.thread_id}"
    run = operations.run_of(agent.name, conversation)
    try:
        length, stops = await operations.stops(run)
    except NotFound:
        length, stops = 0, {}
    seen, decisions = await _resuming(operations, given.resume or [], length, stops)
    last = given.messages[-1] if given.messages else None
    if not length and not isinstance(last, ag.UserMessage):
        raise ConfigError("A new thread must end with a user's message.")
    for request, decision in decisions:
        await client.decide(request, decision)
    updates = None
    if isinstance(last, ag.UserMessage):
        key = derive_id(conversation, last.id, length=32)  # a message that is sent again counts once
        updates = await operations.start_and_follow(
            agent.name, _content(last), key=key, conversation=conversation
        )
    if updates is None or given.resume:
        updates = await operations.follow(run, seen)
    translator = AgUiTranslator(given, run, agent, client.may_decide(agent))
    pause = pause_of(agent.name) if agent.name in await operations.paused() else None
    return streamed(_frames(client, run, updates, translator, pause))


def _parsed(body: bytes) -> ag.RunAgentInput:
    try:
        given = ag.RunAgentInput.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "body"
        raise ConfigError(f"The body is not AG-UI's RunAgentInput. {where}: {first['msg']}.") from None
    if not 0 < len(given.thread_id) <= 200:
        raise ConfigError("A threadId has 1 to 200 characters.")
    return given


async def _resuming(
    operations: Operations, entries: list[ag.ResumeEntry], length: int, stops: dict[int, Outcome[Any]]
) -> tuple[int, list[tuple[Request, Decision]]]:
    """Where the client's knowledge of the journal ends, and its decisions on requests that are still open."""
    raised = {
        request.id: (seq, request) for seq, outcome in stops.items() for request in open_requests(outcome)
    }
    seen, decisions = length, []
    for entry in {entry.interrupt_id: entry for entry in entries}.values():
        if entry.interrupt_id not in raised:
            raise NotFound(f"This thread has no interrupt {entry.interrupt_id[:64]!r}.")
        seq, request = raised[entry.interrupt_id]
        seen = min(seen, seq)
        if await operations.still_open([request]):
            decisions.append((request, _decision(request, entry)))
    return seen, decisions


def _decision(request: Request, entry: ag.ResumeEntry) -> Decision:
    if entry.status == "cancelled":
        return forms.declined(request)
    if (decision := forms.decision_from(request, entry.payload)) is None:
        raise ConfigError(f"The payload for interrupt {request.id} does not fit its responseSchema.")
    return decision


def _content(message: ag.UserMessage) -> list[Content]:
    if isinstance(message.content, str):
        return [Text(message.content)]
    content: list[Content] = []
    for part in message.content:
        if isinstance(part, ag.TextPart):
            content.append(Text(part.text))
        elif isinstance(part.source, ag.DataSource):
            content.append(forms.attached(part.type, part.source.value))
        else:
            raise ConfigError(f"Cannot attach the {part.type}: links are not followed. Send its data inline.")
    return content


async def _frames(
    client: ServiceRunClient,
    run: str,
    updates: Subscription,
    translator: "AgUiTranslator",
    pause: Delay | None,
) -> AsyncIterator[bytes]:
    async with client.cancel_on_disconnect(run):
        yield _encoded([translator.opening(), *([_waiting(str(pause))] if pause else [])])
        try:
            with updates:
                async for update in updates.with_keep_alive():
                    yield KEEP_ALIVE if update is None else _encoded(translator.events(update.event))
            ending = translator.ending(updates.outcome())
        except TreadleError as error:
            ending = iter([ag.RunErrorEvent(message=str(error), code=status_of(error)[1])])
    yield _encoded(ending)


def _waiting(message: str) -> ag.BaseEvent:
    return ag.CustomEvent(name="treadle.waiting", value={"message": message})


def _encoded(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(EventEncoder().encode, events)).encode()


class AgUiTranslator:
    """A run's events as AG-UI's."""

    def __init__(self, given: ag.RunAgentInput, run: str, agent: Agent[Any], may_decide: bool) -> None:
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}
        self._run, self._may_decide, self._dry_run = run, may_decide, agent.spec.dry_run
        unreviewed = draft_filter.has_review(agent.spec) and not may_decide
        self._deltas = Deltas(answer_only=unreviewed or agent.spec.flow is not None)
        self._projection = Projection()
        self._open: Chunk | None = None  # the first chunk of the message that has not been ended

    def opening(self) -> ag.BaseEvent:
        metadata = {"treadle": {"run": self._run, **({"dry_run": True} if self._dry_run else {})}}
        return ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION, metadata=metadata)

    def events(self, event: e.Event | e.Live) -> Events:
        if void := self._deltas.voided_by(event):
            yield from self._close()
            yield ag.CustomEvent(name="treadle.void", value={"messageIds": void})
        for chunk in self._deltas.chunks(event):
            yield from self._message(chunk)
        match self._projection.add(event):
            case Turn(calls=calls):
                said = self._open.message if self._open and not self._open.thought else None
                yield from self._close()
                for each in calls:
                    yield from _call(each.call, said or f"calls-{calls[0].call.id}")
            case InnerCalls(calls):
                for each in calls:
                    yield from _call(each.call, f"calls-{calls[0].call.id}")
            case CallEntry(call=call, result=result) as entry if result is not None:
                edited = {"arguments": entry.arguments} if entry.proposed else {}
                withheld = {"withheld": True} if result.instead == "withheld" else {}
                yield ag.ToolCallResultEvent(
                    message_id=f"result-{call.id}",
                    tool_call_id=call.id,
                    content=forms.result_text(result.content),
                    metadata={"treadle": {"status": result.status, **edited, **withheld}},
                )
            case Notice(event=e.WaitStarted() | e.Deferred() as wait):
                yield _waiting(f"{describe_wait(wait)}.")
            case Notice(event=e.Noted(e.PAUSED, text)):
                yield _waiting(text)
            case Notice(event=e.Vetoed() as veto):
                blocked = {"subject": veto.subject, "message": forms.veto_text(veto)}
                yield ag.CustomEvent(name="treadle.blocked", value=blocked)
        if isinstance(event, e.Progress):
            value = {"message": event.message, "done": event.done, "total": event.total}
            yield ag.CustomEvent(name="treadle.progress", value=value | {"toolCallId": event.call})

    def ending(self, outcome: Outcome[Any]) -> Events:
        yield from self._close()
        match outcome:
            case Done(output=output):
                yield ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedSuccessOutcome(), result=output)
            case Waiting(requests=requests) if requests:  # an interrupt is something to answer
                waiting = ag.RunFinishedInterruptOutcome(interrupts=[*map(self._interrupt, requests)])
                yield ag.RunFinishedEvent(**self._ids, outcome=waiting)
            case Cancelled():
                yield ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedCancelledOutcome())
            case short:
                code = ".".join(filter(None, (short.name, short.reason)))
                yield ag.RunErrorEvent(message=forms.describe_outcome(short), code=code)

    def _interrupt(self, request: Request) -> ag.Interrupt:
        expires = request.expires and datetime.fromtimestamp(request.expires, UTC).isoformat()
        names = ("kind", "agent", "tool", "arguments", "preview", "schema")
        about = {name: getattr(request, name) for name in names}
        return ag.Interrupt(
            id=request.id,
            reason=_REASONS[request.kind],
            message=forms.message_of(request if self._may_decide else draft_filter.request(request)),
            tool_call_id=request.call if request.run == self._run else None,
            response_schema=forms.schema_of(request),
            expires_at=expires or None,
            metadata={"treadle": about},
        )

    def _message(self, chunk: Chunk) -> Events:
        if self._open is None or self._open.message != chunk.message:
            yield from self._close()
            self._open = chunk
            if chunk.thought:
                yield ag.ReasoningStartEvent(message_id=chunk.message)
                yield ag.ReasoningMessageStartEvent(message_id=chunk.message)
            else:
                yield ag.TextMessageStartEvent(message_id=chunk.message, role="assistant")
        kind = ag.ReasoningMessageContentEvent if chunk.thought else ag.TextMessageContentEvent
        yield kind(message_id=chunk.message, delta=chunk.text)

    def _close(self) -> Events:
        chunk, self._open = self._open, None
        if chunk is not None and chunk.thought:
            yield ag.ReasoningMessageEndEvent(message_id=chunk.message)
            yield ag.ReasoningEndEvent(message_id=chunk.message)
        elif chunk is not None:
            yield ag.TextMessageEndEvent(message_id=chunk.message)


def _call(call: Call, message: str) -> Events:
    yield ag.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.tool, parent_message_id=message)
    yield ag.ToolCallArgsEvent(tool_call_id=call.id, delta=call.arguments)
    yield ag.ToolCallEndEvent(tool_call_id=call.id)
