"""One call while it runs: its deadline, what its tool may ask for, and the event that ends it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from treadle.config.spec import spec_of
from treadle.core import origins, tokens, waits
from treadle.core.calls import derive_id
from treadle.core.effects import key_of
from treadle.core.errors import (
    JournalError,
    ModelError,
    RunBusy,
    RunLost,
    StoreError,
    Suspended,
    ToolError,
    describe_error,
)
from treadle.core.events import ANSWER, CallFinished, CallParked, Noted, Progress
from treadle.core.messages import Call, Reply, Text, ToolSpec, User, View, text_of
from treadle.core.outcomes import Decision, Done, Failed, NotDone, Outcome, Request, RequestKind, Waiting
from treadle.core.ports.store import Memory, memory_scope
from treadle.core.ports.tool import Output
from treadle.core.state import DISPATCH, is_own
from treadle.middleware.chain import Parked, Veto
from treadle.runtime import attachments, dry_run, gate, guarding, outages, scripts, subagents
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.effects import Effects
from treadle.tools.errors import is_lost
from treadle.util.tasks import Deadline, is_left
from treadle.util.threads import call_on

CHECK_FIRST = "It may have had effects: check before you repeat it."


async def perform_call(run: ActiveRun, effects: Effects, call: Call, drive: subagents.Drive) -> None:
    """Run the tool and record how the call ended. A cancelled call records nothing: it is lost."""
    await CallContext(run, effects, call, drive)._perform()


class CallContext:
    """Meets `treadle.Context`."""

    def __init__(self, run: ActiveRun, effects: Effects, call: Call, drive: subagents.Drive) -> None:
        self._run, self._effects, self._call, self._drive = run, effects, call, drive
        self._spec, self._slot = run.state.specs.get(call.tool), run.state.batch[call.id]
        self._loop = asyncio.get_running_loop()
        # A sub-agent watches the clock itself, so that it stops with an outcome.
        limits = () if is_own(self._spec, DISPATCH) else (effects.timeout(call), run.time_left())
        self._seconds = min([limit for limit in limits if limit is not None], default=None)
        self._deadline: Deadline  # each attempt has its own
        self._pauses = 0
        self._remaining: float | None = None  # of its time, while it is paused
        self._task = asyncio.current_task(self._loop)
        self._running = False  # the tool
        self._attempts: list[Output | None] = []  # None for one that has not returned
        self._dispatched: defaultdict[str, int] = defaultdict(int)
        self._children: set[asyncio.Task[tuple[Outcome[Any], bool]]] = set()
        self._parked: list[NotDone] = []
        self._files: attachments.Captured = {}
        self._fault: BaseException | None = None
        self._source = ""  # of untrusted text that the call has read
        self.accepted = False  # a child called the accept tool

    @property
    def _open(self) -> bool:
        """The tool is running, and the run still waits for it."""
        return self._running and not is_left(self._task)

    async def _perform(self) -> None:
        output, middleware = None, self._effects.middleware(self._call)
        with suppress(Parked):
            output = await (middleware.call(self._call, self._attempt) if middleware else self._attempt())
        if not is_left(self._task):
            await self._record(output)

    def _leave(self) -> None:
        """The tool has ignored its deadline. The call ends without it, and without its middleware."""
        if self._task is not None and self._open:
            self._run.supervisor.leave(self._task)
            self._run.supervisor.start(self._record_overdue)
            self._task.cancel()

    async def _record_overdue(self) -> None:
        await self._end_children()
        await self._record(
            self._lost(f"{self._timed_out()} It ignored the cancel, and may still be running.")
        )

    async def _record(self, output: Output | None) -> None:
        run = self._run
        if isinstance(self._fault, Suspended) or run.state.outcome is not None:
            return
        if self._fault is not None:
            raise self._fault
        if self._parked:
            run.journal.record(CallParked(self.call, _together(self._parked)))
        elif output is not None and await self._waits_for_its_server(output):
            run.journal.record(CallParked(self.call, Waiting(), unsent=True))
        elif output is not None:
            source = self._source or await self._effects.source_of(self._call)
            run.journal.record(replace(self._finished(await self._with_files(output)), untrusted=source))

    async def _with_files(self, output: Output) -> Output:
        """Only a call that succeeds attaches anything. Others of its batch may have used up the room."""
        try:
            if self._files and output.status == "ok":
                attachments.record(self._run, await attachments.screened(self._run, self._files))
        except ToolError as error:
            return Output.of(f"Its files were not attached. {error}", "error")
        return output

    async def _waits_for_its_server(self, output: Output) -> bool:
        never_sent = output.away and all(each is not None and each.away for each in self._attempts)
        source = outages.tools_of(self._run)
        return never_sent and await outages.wait_out(
            self._run, source, "unavailable", text_of(output.content)
        )

    def _finished(self, output: Output) -> CallFinished:
        """Middleware may replace a result, but cannot hide that the tool may have acted (rule 9)."""
        event = CallFinished(self.call, output.content, output.status, output.loads, output.signal)
        if self._slot.inner and any(each and each.json is not None for each in (output, *self._attempts)):
            event = replace(event, is_json=True)
        if not self._attempts or (own := self._attempts[-1]) is output:
            return event
        if own is None or own.status == "unknown":
            return event if self._is_idempotent() else replace(event, status="unknown")
        if own.status == "ok" and output.status != "ok":
            ran = Text("\nThe call itself ran, so do not repeat it.")
            return replace(event, content=(*output.content, ran), blocked=True)
        return replace(event, loads=output.loads or own.loads, signal=output.signal or own.signal)

    async def _attempt(self) -> Output:
        """Run the tool once. This is what `proceed` does, for the innermost middleware."""
        if self._running or (self._attempts and not self._is_idempotent()):
            raise Veto(
                Failed("middleware", f"Middleware may run {self._call.tool} only once: it is not idempotent.")
            )
        self._running, self._deadline = True, Deadline(self._seconds, self._leave)
        self._attempts.append(None)
        self._dispatched.clear()
        try:
            output = self._attempts[-1] = await self._output()
        finally:
            self._running = False
            await self._end_children()
        if self._parked:
            raise Parked
        return output

    async def _end_children(self) -> None:
        if self._children:
            for child in self._children:
                child.cancel()
            await asyncio.wait(self._children)

    async def _output(self) -> Output:
        try:
            with self._deadline:
                return await self._effects.execute(self._call, self)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            # Nobody cancelled this call, and the run would wait for its result for ever.
            return self._lost("The tool failed: something that it waited for was cancelled.")
        except Exception as error:
            if self._deadline.expired:
                return self._lost(self._timed_out())
            worded = isinstance(error, ToolError | Veto)
            text = str(error) if worded else f"{describe_error(error)}\n{self._advice(error)}"
            return Output.of(text, "unknown" if is_lost(error) else "error")

    def _timed_out(self) -> str:
        return f"The call to {self._call.tool} timed out after {self._seconds or 0:.3g} seconds."

    def _lost(self, why: str) -> Output:
        return Output.of(why if self._is_idempotent() else f"{why} {CHECK_FIRST}", "unknown")

    @property
    def run(self) -> str:
        return self._run.state.run

    @property
    def agent(self) -> str:
        return self._run.context.agent

    @property
    def labels(self) -> Mapping[str, str]:
        return self._run.context.labels

    @property
    def scope(self) -> str | None:
        return self._run.context.scope

    @property
    def call(self) -> str:
        return self._call.id

    @property
    def idempotency_key(self) -> str:
        return key_of(self._run.state, self._slot)

    @property
    def deps(self) -> Any:
        return self._run.tree.deps

    @property
    def workspace(self) -> Path:
        return self._run.context.workspace

    @property
    def memory(self) -> Memory:
        start, prepared = self._run.state.start, self._run.tree.prepared
        if start.scope is None and prepared and prepared.needs_scope:
            raise ToolError(
                "This run has no notes: it was started without a scope, so every tenant would share them. "
                "Go on without notes. The application can pass scope= when it starts a run."
            )
        scope = memory_scope(start.agent, start.scope)
        notes = self._run.tree.store.memory(scope, self._untrusted, self._found_a_marked_note)
        return dry_run.UnchangedMemory(notes) if start.dry_run else notes

    def _found_a_marked_note(self) -> None:
        if not guarding.trusts(self._run.agents, self._call.tool):
            self._source = self._call.tool

    def _untrusted(self) -> str:
        """The source of any untrusted text that may be in what the tool passes on now."""
        state, tool = self._run.state, self._call.tool
        return (
            origins.of_call(state, self._slot)
            or (tool if tool in state.origins.tools else self._source)
            or origins.of_children(self._slot)
        )

    def attach(self, path: str | Path) -> None:
        if not self._running:
            raise ToolError(f"The call to {self._call.tool} has ended, so it can attach nothing.")
        self._files |= attachments.capture(self._run, path, self._files.copy())

    def progress(self, message: str, done: float | None = None, total: float | None = None) -> None:
        progress = Progress(message, done, total, self.call)
        call_on(self._loop, self._run.background.report, self._call.tool, progress)

    async def ask(self, question: str) -> str | None:
        question = await self._run.middleware.tool_text(self._call.tool, question)
        decision = await self._ask_now("question", self._call.tool, question)
        return decision.text if decision is not None and decision.verb == "answer" else None

    async def sample(self, name: str, view: View) -> Reply:
        run = self._run
        if run.middleware.screens_results:
            view = await self._screened(view)
        text = "\n\n".join([view.instructions, *(text_of(getattr(m, "content", ())) for m in view.messages)])
        spec, arguments = ToolSpec(name, "", {"properties": {"prompt": {}}}), {"prompt": text.strip()}
        verdict, by, _ = await gate.rule(run, spec, arguments, None)
        self._note("gate", f"{name}: {verdict}, by {by}")
        if verdict == "ask":
            decision = await self._ask_now("approval", name, "A server asks to use the model.", arguments)
            verdict = "allow" if decision is not None and decision.verb == "approve" else "deny"
        if verdict != "allow":
            raise ToolError(f"Sampling was not allowed. To allow it, add the rule allow: {name}.")
        async with run.reserved(self._effects.priced, tokens.of_view(view), view.settings) as reservation:
            if reason := reservation.spent:
                raise ToolError(f"Sampling was not allowed: the run's {reason} limit was reached.")
            try:
                reply = await self._effects.reply(run.tree.scrub(replace(view, memo={})), lambda _: None)
            except (ModelError, Veto) as error:
                raise ToolError(run.tree.scrub(str(error))) from None
            reservation.used = reply.usage
            if self._open:
                run.charge(f"sampling:{name}", reply.usage)
        self._note("sampling", reply.text)
        return reply

    async def _screened(self, view: View) -> View:
        """A request that a tool makes is that tool's text."""
        chain, tool = self._run.middleware, self._call.tool
        messages = [
            replace(each, content=await chain.tool_content(tool, each.content))
            if isinstance(each, User)
            else each
            for each in view.messages
        ]
        return replace(
            view, instructions=await chain.tool_text(tool, view.instructions), messages=tuple(messages)
        )

    async def dispatch(self, agent: Any, task: str, *, key: str | None = None) -> Outcome[Any]:
        if not self._open:
            raise ToolError(f"The call to {self._call.tool} has ended, so it can start no sub-agent.")
        if not self._is_idempotent():
            raise ToolError("A tool that dispatches runs again after a wait. Mark it @tool(idempotent=True).")
        if asyncio.get_running_loop() is not self._loop:
            raise ToolError("Only an async tool can dispatch. Write it with 'async def'.")
        agent = spec_of(agent)
        if not isinstance(task, str) or not task.strip():
            raise ToolError(f"The task for agent {agent.name} must be text, and not empty.")
        if key is None:
            self._dispatched[same := derive_id(agent.name, task)] += 1
            key = f"{same}:{self._dispatched[same]}"
        child = asyncio.create_task(
            subagents.drive_child(
                self._run, self.call, agent, Text(task, self._untrusted()), key, self._drive
            )
        )
        self._children.add(child)
        try:
            with self.paused():
                outcome, accepted = await asyncio.shield(child)
            self.accepted |= accepted
            in_flow = self._run.state.setup.flow is not None
            if isinstance(outcome, Done) or not (in_flow or isinstance(outcome, Waiting)):
                return outcome
        except (Suspended, StoreError, RunLost, RunBusy, JournalError) as fault:
            self._fault = fault  # the tool's own code must not mistake this for a result
            outcome = Waiting()
        finally:
            if child.done():
                self._children.discard(child)
                self._end_if_parked()
        return await self.park(outcome)

    async def run_script(self, code: str) -> Output:
        return await scripts.run_script(self._run, code, self.paused)

    async def park(self, outcome: NotDone) -> NoReturn:
        """End the call once its other children can go no further. It starts again when the run does."""
        self._parked.append(outcome)
        self._end_if_parked()
        while True:
            await self._loop.create_future()

    def _end_if_parked(self) -> None:
        if self._parked and not self._children:
            self._remaining = None
            self._deadline.reset(0)

    async def _ask_now(
        self, kind: RequestKind, tool: str, text: str, arguments: dict[str, Any] | None = None
    ) -> Decision | None:
        tree, state = self._run.tree, self._run.state
        request = Request(
            derive_id(self.run, "live", state.seq), kind, self.run, state.start.agent, self.call, tool,
            arguments or {}, text, created=tree.clock(), dry_run=state.start.dry_run,
        )  # fmt: skip
        self._note(kind, text)
        decision = None
        if tree.ask is not None:
            with self.paused():
                async with tree.asking:
                    decision = await tree.ask(tree.scrub(request))
            if self._run.parent is not None:
                self._run.parent.discount_wait()
        if decision is not None and decision.is_edit:  # they did not approve it as it is
            decision = Decision("deny", "This request cannot be edited.", decision.by)
        if decision is not None and decision.text:
            heard = await self._run.middleware.person_text(
                decision.text, is_message=decision.verb == "answer"
            )
            decision = (
                replace(decision, text=heard)
                if isinstance(heard, str)
                else Decision("deny", heard.outcome.detail, decision.by)
            )
        said = "declined" if decision is None else f"{decision.verb} by {decision.by or 'a person'}"
        self._note(ANSWER, f"{said}: {decision.text}" if decision and decision.text else said)
        return decision

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waiting for a person or a child is not the tool's own time."""
        if not self._pauses:
            self._remaining = self._deadline.remaining()
            self._deadline.reset(None)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and self._remaining is not None:
                self._deadline.reset(max(self._remaining, 1e-3))

    def _advice(self, error: Exception) -> str:
        tool = self._call.tool
        if is_lost(error) and not self._is_idempotent():
            return CHECK_FIRST
        if (tool, self._call.arguments) in self._run.state.task.attempts.failed:
            return "The same call failed before. Do not repeat it: if there is no other way, give up."
        if isinstance(error, ConnectionError | TimeoutError):
            return f"Such faults often pass. If a repeat is safe, retry now: call {tool} again."
        if isinstance(error, LookupError | ValueError | TypeError | FileNotFoundError):
            return (
                f"An argument may be wrong. Call {tool} with a corrected one, "
                "or first look it up with another tool."
            )
        return (
            f"If this may pass and a repeat is safe, call {tool} again. If an argument is wrong, correct it."
        )

    def _note(self, topic: str, text: str) -> None:
        if self._open:
            self._run.journal.record(Noted(topic, text, self.call))

    def _is_idempotent(self) -> bool:
        return self._spec is not None and self._spec.idempotent


def _together(outcomes: list[NotDone]) -> NotDone:
    if not isinstance(outcomes[0], Waiting):
        return outcomes[0]
    return waits.combined([each for each in outcomes if isinstance(each, Waiting)])
