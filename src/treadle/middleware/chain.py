"""Apply a run's middleware to its messages, replies and calls. What comes out is what is journalled.

Text passes the `on_` methods exactly once, outside every `around_` method of the user's, so what a cache
or a fallback returns is screened too. A method that breaks lets nothing through.
"""

import asyncio
import json
import os
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from treadle.core import origins
from treadle.core.errors import Blocked
from treadle.core.events import Delta, Live, Retrying, Said, Vetoed
from treadle.core.messages import (
    NO_USAGE,
    Assistant,
    Call,
    Content,
    Message,
    Opaque,
    Part,
    Reply,
    Result,
    Results,
    Text,
    Thought,
    Usage,
    User,
    View,
)
from treadle.core.outcomes import Failed, Refused
from treadle.core.ports.middleware import RunContext
from treadle.core.ports.model import Emit
from treadle.core.ports.tool import Output
from treadle.middleware.mask import MaskedStream
from treadle.util import tasks

T = TypeVar("T")

Hook = Callable[..., Any]


class Veto(Blocked):
    """A method raised `Blocked`, or broke. `outcome` is how the run ends, where it does."""

    def __init__(self, outcome: Refused | Failed) -> None:
        super().__init__(outcome.detail)
        self.outcome = outcome


class Explained(Exception):
    """A method's fault, in words that quote no text and so may be recorded. They follow its name."""


class Parked(BaseException):
    """Passes through `around_call` when the call waits. It has no result yet, and will start again."""


class Chain:
    def __init__(
        self,
        middleware: Sequence[object],
        context: RunContext,
        seconds: float | None = None,
        built_in: Sequence[object] = (),
        *,
        in_flow: bool = False,
    ) -> None:
        """Outermost first. `built_in` sees only what is journalled. A method has `seconds` of its own."""
        self._context, self._seconds = context, seconds
        self._on_message = _hooks(middleware, "on_message")
        # A flow's steps are no tool's calls, and each of its agents has a chain of its own.
        self._in_flow = in_flow
        self._on_result = _hooks(middleware, "on_result")[::-1]
        self._on_answer = _hooks(middleware, "on_answer")[::-1]
        self._around_model = _hooks(middleware, "around_model")
        self._around_call = _hooks(middleware, "around_call")
        self._built_in = built_in

    async def message(self, content: Sequence[Content], key: str = "") -> Said | Vetoed:
        try:
            kept = await self._screen(self._on_message, content)
        except Veto as veto:
            return _unheard(veto.outcome)
        if self._on_message and all(isinstance(part, Text) and not part.text.strip() for part in kept):
            return _unheard(Refused("middleware", "Middleware left nothing of the message."))
        return Said(kept, key)

    async def imported(self, message: Message) -> Message:
        """Each text passes the method that it would have passed in this run. Raises `Veto`."""
        match message:
            case User(content):
                return User(await self._screen(self._on_message, content))
            case Assistant(parts):
                return Assistant(tuple([await self._imported_part(part) for part in parts]))
            case Results(results):
                return Results(tuple([await self._imported_result(result) for result in results]))

    async def _imported_part(self, part: Part) -> Part:
        if isinstance(part, Call):  # it will never run, so its arguments are only text
            return replace(part, arguments=await self._pass(self._on_answer, part.arguments))
        return Text(await self._pass(self._on_answer, part.text)) if isinstance(part, Text) else part

    async def _imported_result(self, result: Result) -> Result:
        try:
            return replace(result, content=await self.tool_content(result.call.tool, result.content))
        except Veto as veto:
            return Result(result.call, (Text(str(veto)),), "error")

    async def person_text(self, text: str, *, is_message: bool = True) -> str | Vetoed:
        """An answer or an event's data; or what is no message, such as an approver's reason."""
        hooks = [
            hook for hook in self._on_message if is_message or not getattr(hook, "only_for_messages", False)
        ]
        try:
            return await self._pass(hooks, text)
        except Veto as veto:
            return _unheard(veto.outcome)

    @property
    def screens_results(self) -> bool:
        return bool(self._on_result)

    async def tool_text(self, tool: str, text: str) -> str:
        """Raises `Veto`."""
        return await self._pass(self._on_result, text, tool) if text else text

    async def tool_content(self, tool: str, content: Sequence[Content]) -> tuple[Content, ...]:
        """Raises `Veto`."""
        return await self._screen(self._on_result, content, tool)

    def call(self, call: Call, attempt: Callable[[], Awaitable[Output]]) -> Awaitable[Output]:
        """A veto becomes an error result."""
        if (self._around_call or self._on_result) and not self._in_flow:
            attempt = partial(self._screened_call, call, attempt)
        return self._nest(_hooks(self._built_in, "around_call"), call, attempt, _as_output)

    async def _screened_call(self, call: Call, attempt: Callable[[], Awaitable[Output]]) -> Output:
        try:
            output = await self._nest(self._around_call, call, attempt, _as_output)
            return replace(output, content=await self.tool_content(call.tool, output.content))
        except Veto as veto:
            return Output.of(str(veto), "error")

    def reply(
        self, view: View, ask: Callable[[Emit], Awaitable[Reply]], emit: Emit, charge: Callable[[Usage], None]
    ) -> Awaitable[Reply]:
        """Raises `Veto`. `charge` is given the usage of each reply that was paid for and is not returned."""
        for watch in _hooks(self._built_in, "on_live"):
            emit = partial(watch, emit)
        attempt: Callable[[], Awaitable[Reply]] = partial(ask, emit)
        if self._around_model or self._on_answer:
            attempt = partial(self._screened_reply, view, ask, emit, charge)
        return self._nest(_hooks(self._built_in, "around_model"), view, attempt, _as_reply)

    async def _screened_reply(
        self, view: View, ask: Callable[[Emit], Awaitable[Reply]], emit: Emit, charge: Callable[[Usage], None]
    ) -> Reply:
        paid: list[Usage] = []
        streamed: list[str] = []
        stream = MaskedStream.of(self._on_answer)

        def pass_on(event: Live) -> None:
            nonlocal stream
            if isinstance(event, Retrying):
                streamed.clear()
                stream = MaskedStream.of(self._on_answer)
            if not isinstance(event, Delta):
                emit(event)
            elif stream is not None or not self._on_answer:  # other methods can screen only the whole text
                for delta in stream.add(event) if stream else [event]:
                    streamed.append("" if delta.thought else delta.text)
                    emit(delta)

        async def attempt() -> Reply:
            reply = await ask(pass_on)
            paid.append(reply.usage)
            return reply

        try:
            reply = await self._screened_text(await self._nest(self._around_model, view, attempt, _as_reply))
            reply = replace(reply, usage=paid.pop() if paid else NO_USAGE)  # a cached reply costs nothing
        finally:
            for usage in paid:
                charge(usage)
        for part in reply.parts if self._on_answer and not streamed else ():
            if isinstance(part, Thought):
                emit(Delta(part.text, thought=True))
        if (shown := "".join(streamed)) != reply.text:
            if not reply.text.startswith(shown):
                emit(Retrying("Middleware replaced the reply"))
            emit(Delta(reply.text.removeprefix(shown)))
        return reply

    async def _screened_text(self, reply: Reply) -> Reply:
        """A provider may split a text anywhere, so the parts of each kind are screened as one."""
        parts: Sequence[Part] = reply.parts
        kinds: tuple[type[Thought | Text], ...] = (Thought, Text)
        for kind in kinds if self._on_answer else ():
            old = [part.text for part in parts if isinstance(part, kind)]
            if any(old) and (new := await self._pass(self._on_answer, "".join(old))) != "".join(old):
                first = next(index for index, part in enumerate(parts) if isinstance(part, kind))
                rest = [part for part in parts[first:] if not isinstance(part, kind)]
                parts = [*parts[:first], *([kind(new)] if new else []), *rest]
                parts = [part for part in parts if not (isinstance(part, Opaque) and _holds(part, old))]
        return replace(reply, parts=tuple(parts))

    async def _screen(
        self, hooks: list[Hook], content: Sequence[Content], *first: str
    ) -> tuple[Content, ...]:
        return tuple([
            origins.rewritten(part, await self._pass(hooks, part.text, *first))
            if hooks and isinstance(part, Text) else part
            for part in content
        ])  # fmt: skip

    async def _pass(self, hooks: list[Hook], text: str, *first: str) -> str:
        for hook in hooks:
            with _failing_closed(hook):
                text = await tasks.call_within(self._seconds, hook, *first, text, self._context, on_loop=True)
                if not isinstance(text, str):
                    raise _WrongType(text, "the text")
        return text

    def _nest(
        self,
        hooks: list[Hook],
        subject: object,
        attempt: Callable[[], Awaitable[T]],
        as_result: Callable[[Any], T],
    ) -> Awaitable[T]:
        for hook in reversed(hooks):
            attempt = partial(self._around, hook, subject, attempt, as_result)
        return attempt()

    async def _around(
        self, hook: Hook, subject: object, inner: Callable[[], Awaitable[T]], as_result: Callable[[Any], T]
    ) -> T:
        passing: list[Exception] = []  # raised further in, and so not this method's fault
        attempts: set[asyncio.Future[T]] = set()
        deadline, returned = asyncio.timeout(self._seconds), False

        def set_deadline(seconds: float | None) -> None:
            if not (returned or deadline.expired()):
                deadline.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

        async def proceed() -> T:
            if returned:
                raise RuntimeError(f"{_name(hook)} has returned, so it is too late to proceed.")
            set_deadline(None)
            attempts.add(attempt := asyncio.ensure_future(inner()))
            try:
                return await tasks.cancellable(attempt)
            except Exception as error:
                passing.append(error)
                raise
            finally:
                set_deadline(self._seconds)

        try:
            with _failing_closed(hook, passing):
                async with deadline:
                    return as_result(await tasks.cancellable(hook(subject, proceed, self._context)))
        finally:
            returned = True
            await tasks.stop(attempts)  # nothing may outlive its step


class _WrongType(Explained):
    def __init__(self, value: object, wanted: str) -> None:
        super().__init__(f"returned {type(value).__name__}, and must return {wanted}")


@contextmanager
def _failing_closed(hook: Hook, passing: Sequence[Exception] = ()) -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        # Nobody cancelled this step, and the run would wait for its end for ever.
        raise Veto(Failed("middleware", f"Something that {_name(hook)} waited for was cancelled.")) from None
    except Exception as error:
        if error in passing:
            raise
        if isinstance(error, Blocked):
            raise Veto(Refused("middleware", f"Blocked by {_owner(hook)}: {error}".rstrip(": "))) from error
        raise Veto(Failed("middleware", f"The middleware {_name(hook)} {_fault(error)}.")) from error


def _fault(error: Exception) -> str:
    """An exception's message may quote the very text that must stay out of the journal, so it is left out."""
    if isinstance(error, Explained):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if frame.filename not in (__file__, tasks.__file__)), None)
    if isinstance(error, TimeoutError) and (
        own is None or isinstance(error.__cause__, asyncio.CancelledError)
    ):
        return "timed out"
    if own is None:
        return f"could not be called ({error})"
    return f"raised {type(error).__name__} at {os.path.basename(own.filename)}:{own.lineno}"


def _hooks(middleware: Sequence[object], name: str) -> list[Hook]:
    return [hook for each in middleware if (hook := getattr(each, name, None)) is not None]


def _owner(hook: Hook) -> str:
    owner = getattr(hook, "__self__", None)
    return "middleware" if owner is None else type(owner).__name__


def _name(hook: Hook) -> str:
    return str(getattr(hook, "__qualname__", "method")).rpartition("<locals>.")[2]


def _unheard(outcome: Refused | Failed) -> Vetoed:
    again = " The message was not recorded: send it again." if isinstance(outcome, Failed) else ""
    return Vetoed(replace(outcome, detail=outcome.detail + again), "message")


def _as_output(value: object) -> Output:
    if not isinstance(value, Output | str):
        raise _WrongType(value, "what proceed() gave, an Output or text")
    return Output.of(value) if isinstance(value, str) else value


def _as_reply(value: object) -> Reply:
    if not isinstance(value, Reply | str):
        raise _WrongType(value, "what proceed() gave, a Reply or text")
    if isinstance(value, str):
        return Reply((Text(value),), "end")
    try:  # one that cannot be read back is refused now
        return msgspec.convert(msgspec.to_builtins(value), Reply)
    except (TypeError, msgspec.ValidationError):
        raise _WrongType(value, "one with valid fields") from None


def _holds(block: Opaque, texts: Sequence[str]) -> bool:
    """A signed block may carry a copy of a text, as JSON. It cannot be edited, only dropped."""
    spellings = [
        json.dumps(text, ensure_ascii=only_ascii)[1:-1] for text in texts for only_ascii in (True, False)
    ]
    return any(spelling in block.data for spelling in spellings if spelling.strip())
