"""A run's work as spans, under the GenAI semantic conventions."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from treadle.core.errors import ModelError, Suspended
from treadle.core.events import TRACE, Delta, Event, Live, Noted, Retrying, Said
from treadle.core.messages import Call, Reply, Result, Usage, View
from treadle.core.outcomes import Cancelled, Done, Outcome, Waiting
from treadle.core.ports.middleware import RunContext
from treadle.core.ports.model import Emit
from treadle.core.ports.tool import Output
from treadle.core.secrets import Scrubber
from treadle.core.state import State
from treadle.middleware.chain import Parked
from treadle.middleware.telemetry import content, setting

Attributes = dict[str, Any]

_W3C = TraceContextTextMapPropagator()
_PROVIDERS = {
    "gemini": "gcp.gemini",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
}


def current_trace() -> tuple[Noted, ...]:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier)
    return (Noted(TRACE, carrier["traceparent"]),) if carrier else ()


class Tracing:
    """Middleware, with two methods that only the runtime's own can have: `work` and `on_live`."""

    def __init__(self, tracer: Tracer, state: State, scrub: Scrubber, description: str) -> None:
        self._tracer, self._state, self._scrub, self._description = tracer, state, scrub, description
        self._began: dict[Span, float] = {}  # of requests that have had no delta yet
        capture = setting("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
        self._capture = capture in ("true", "span_only", "span_and_event")

    @contextmanager
    def work(self, mail: Sequence[Event], record: Callable[[Event], None]) -> Iterator[None]:
        """From when a driver takes the run up until it has stopped."""
        state, before = self._state, self._state.usage
        attributes = {
            "gen_ai.agent.name": state.start.agent,
            "gen_ai.agent.description": self._description or None,
            "treadle.trigger": state.start.labels.get("trigger"),
        }
        parent = self._earlier(mail)
        with self._span("invoke_agent", state.start.agent, attributes, parent=parent) as span:
            if parent is None and not state.start.ancestors:
                for note in current_trace():
                    record(note)
            yield
            span.set_attributes(_model(state.setup.models) | _usage(state.usage - before))
            if state.outcome is not None:
                self._conclude(span, state.outcome)

    def _earlier(self, mail: Sequence[Event]) -> Context | None:
        """A task is one trace, whichever processes drive it. The next message begins another."""
        state = self._state
        if state.trace is None or (state.task_is_over and any(isinstance(each, Said) for each in mail)):
            return None
        return _W3C.extract({"traceparent": state.trace})

    def _conclude(self, span: Span, outcome: Outcome[Any]) -> None:
        span.set_attribute("treadle.outcome", outcome.name)
        if self._captures(span):
            span.set_attributes(content.of_task(self._state.task.prompt, outcome))
        if isinstance(outcome, Waiting):
            span.set_attribute("treadle.requests", [request.id for request in outcome.requests])
        elif not isinstance(outcome, Done | Cancelled):
            self._fail(span, ".".join(filter(None, (outcome.name, outcome.reason))), outcome.detail)

    async def around_call(
        self, call: Call, proceed: Callable[[], Awaitable[Output]], context: RunContext
    ) -> Output:
        spec = self._state.specs.get(call.tool)
        attributes = {
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
            "treadle.tool.source": spec and spec.source,
        }
        status, result = "interrupted", None
        with self._span("execute_tool", call.tool, attributes) as span:
            try:
                output = await proceed()
                status, result = output.status, Result(call, output.content)
                return output
            except Parked:
                status = "parked"
                raise
            finally:
                span.set_attribute("treadle.call.status", status)
                if self._captures(span):
                    span.set_attributes(content.of_call(call, self._scrub(result)))
                if status in ("error", "unknown"):
                    self._fail(span, f"tool_{status}")

    def on_live(self, emit: Emit, event: Live) -> None:
        span = trace.get_current_span()
        if isinstance(event, Retrying):
            span.add_event("treadle.retry", {"treadle.delay": event.delay})
        elif isinstance(event, Delta) and (began := self._began.pop(span, None)) is not None:
            span.set_attribute("gen_ai.response.time_to_first_chunk", time.monotonic() - began)
        emit(event)

    async def around_model(
        self, view: View, proceed: Callable[[], Awaitable[Reply]], context: RunContext
    ) -> Reply:
        attributes: Attributes = _model(self._state.setup.models) | {
            "gen_ai.request.max_tokens": view.settings.max_tokens,
            "gen_ai.request.temperature": view.settings.temperature,
            "gen_ai.request.stream": True,
            "gen_ai.output.type": "json" if view.output else None,
        }
        with self._span("chat", attributes.get("gen_ai.request.model", ""), attributes) as span:
            if self._captures(span):
                span.set_attributes(content.of_view(view))
            self._began[span] = time.monotonic()
            try:
                reply = await proceed()
            finally:
                self._began.pop(span, None)
            span.set_attributes(_model([reply.model], "response") | _usage(reply.usage))
            span.set_attribute("gen_ai.response.finish_reasons", [reply.raw_stop or reply.stop])
            if self._captures(span):
                span.set_attributes(content.of_reply(self._scrub(reply)))
            return reply

    @contextmanager
    def _span(
        self, operation: str, target: str, attributes: Attributes, parent: Context | None = None
    ) -> Iterator[Span]:
        start, here = self._state.start, trace.get_current_span().get_span_context()
        attributes = attributes | {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": (*start.ancestors, start.run)[0],
            "treadle.run": start.run,
            "treadle.dry_run": start.dry_run or None,
        }
        with self._tracer.start_as_current_span(
            f"{operation} {target}".strip(),
            parent,
            SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            self._scrub({name: value for name, value in attributes.items() if value is not None}),
            [Link(here)] if parent is not None and here.is_valid else None,
            record_exception=False,  # its message may hold content, or a secret
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Suspended:
                raise
            except Exception as error:
                self._fail(
                    span, error.fault if isinstance(error, ModelError) else type(error).__name__, error
                )
                raise

    def _fail(self, span: Span, kind: str, detail: object = "") -> None:
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, (self._capture and self._scrub(str(detail))) or kind)

    def _captures(self, span: Span) -> bool:
        return self._capture and span.is_recording()


def _model(spellings: Sequence[str], side: str = "request") -> Attributes:
    if not spellings:
        return {}
    prefix, _, name = spellings[0].partition(":")
    family = prefix.removesuffix("-chat").removesuffix("-responses")
    return {"gen_ai.provider.name": _PROVIDERS.get(family, family), f"gen_ai.{side}.model": name or prefix}


def _usage(usage: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
    } | ({} if usage.cost is None else {"treadle.cost": usage.cost})
