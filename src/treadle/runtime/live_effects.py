"""A driver's real effects: an agent's model, tools and checks, opened for a run."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from treadle.config import loosening
from treadle.core import compaction, masks, secrets
from treadle.core.batch import MAY_HAVE_RUN
from treadle.core.calls import arguments_of
from treadle.core.errors import ConfigError, ToolError, ToolSourceError
from treadle.core.events import CallFinished, Checked, Delta, Gated, Live, Noted, Retrying
from treadle.core.labels import CANNED
from treadle.core.messages import Call, Marks, Reply, Text, Usage, View
from treadle.core.outcomes import Failed
from treadle.core.ports.model import Emit
from treadle.core.ports.tool import Context, Output, Site, Tool, Toolbox, Toolset, starts_nothing
from treadle.core.scripts import is_script
from treadle.core.setup import Setup, ToolsetSnapshot
from treadle.core.state import DONE_WHEN, State
from treadle.core.steps import Step
from treadle.middleware.chain import Chain, Veto
from treadle.models import Adaptations, Router
from treadle.runtime import (
    attachments,
    checks,
    control_tools,
    deps,
    dry_run,
    gate,
    guarding,
    instructions,
    misspellings,
    outages,
    skill_hint,
    workspaces,
)
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.routing import check_models, profiles_for, router_for
from treadle.runtime.site import site_for_checks, site_of
from treadle.tools.code.signatures import with_signatures
from treadle.tools.results import output_of
from treadle.tools.search import defer
from treadle.util import tasks

CLOSE_TIME = 30.0  # seconds for a toolset of the user's, or `tool_time` if that is less


@asynccontextmanager
async def open_live(run: ActiveRun) -> AsyncIterator["LiveEffects"]:
    agent = run.agents[0]
    recorded = next(filter(None, (each.state.setup.models for each in run.lineage())), ())
    router = None if agent.flow else router_for(run.agents, recorded)
    if run.parent is None:
        if CANNED in run.state.start.labels and run.tree.canned is None:
            raise ConfigError(
                f"Run {run.state.run} is an eval's. Without its canned results those calls would really "
                "run, so only the eval can go on with it. Run the eval again."
            )
        _note_deps(run)
        for member in agent.team:
            check_models([member, agent], recorded)
    for warning in () if run.state.setup.tools else agent.warnings:
        run.journal.warn(warning)
    await workspaces.ensure(run)
    async with AsyncExitStack() as stack:
        if router is not None:
            await stack.enter_async_context(router)
        effects = LiveEffects(run, router, await open_toolsets(run, router, stack))
        for warning in loosening.loosened(run.state, effects.setup()):
            run.journal.warn(warning)
        yield effects


async def open_toolsets(run: ActiveRun, router: Router | None, stack: AsyncExitStack) -> list[Toolbox]:
    agent, boxes = run.agents[0], []
    _keep_secrets(run, agent, router, *agent.toolsets)
    for toolset in agent.toolsets:
        boxes.append(await stack.enter_async_context(_opened(toolset, site_of(run), agent.limits.tool_time)))
        if not (hasattr(boxes[-1], "tools") and hasattr(boxes[-1], "instructions")):
            raise ConfigError(f"{_name(toolset)}.open must yield an object with `tools` and `instructions`.")
        _keep_secrets(run, toolset)  # some are known only once it has a workspace
    return boxes


def _opened(toolset: Toolset, site: Site, seconds: float | None) -> AbstractAsyncContextManager[Toolbox]:
    """Our own toolsets keep their own deadlines."""
    if type(toolset).__module__.startswith("treadle.tools."):
        return toolset.open(site)
    name = f"The toolset {_name(toolset)}"
    late = ToolSourceError(f"{name} did not open within {seconds or 0:g} seconds (limits.tool_time).")
    return tasks.entered(toolset.open(site), name, seconds, min(seconds or CLOSE_TIME, CLOSE_TIME), late)


def _note_deps(run: ActiveRun) -> None:
    state, given = run.state, run.tree.fingerprint
    deps.require(state.deps.kind if state.deps else None, given)
    if warning := deps.change(state, given):
        run.journal.warn(warning)
    if given is not None and not deps.same(state.deps, given):
        run.journal.record(given)


def _keep_secrets(run: ActiveRun, *holders: object) -> None:
    run.tree.scrub.add([secret for holder in holders for secret in getattr(holder, "secrets", ())])


class LiveEffects:
    """Meets `Effects`."""

    def __init__(self, run: ActiveRun, router: Router | None, boxes: Sequence[Toolbox]) -> None:
        self._run, self._router, self._boxes = run, router, boxes
        self._agents = run.agents
        self._agent = self._agents[0]
        self._own = [*self._agent.functions, *control_tools.for_run(run, self._agent)]
        self._offered = [box.tools for box in boxes]
        self._written = (run.state.setup.written or "") if callable(self._agent.instructions) else None
        self._just_opened = True
        self._tracks_files = guarding.tracks_files(run)
        self._warned: set[str] = set()
        self._tools, self._setup = self._assemble()
        if self._setup.tools != run.state.setup.tools:
            for warning in misspellings.warnings(self._agent, self._setup.tools):
                run.journal.record(Noted("warning", warning))

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self._tools

    def setup(self) -> Setup:
        for index, box in enumerate(self._boxes):
            if box.tools is not self._offered[index]:
                self._offered = [each.tools for each in self._boxes]
                self._tools, self._setup = self._assemble()
        return self._setup

    def needs_instructions(self) -> bool:
        just_opened, self._just_opened = self._just_opened, False
        return self._written is not None and instructions.are_due(self._run, just_opened=just_opened)

    async def write_instructions(self) -> Failed | None:
        if isinstance(written := await instructions.write(self._run), Failed):
            return written
        if written != self._written:
            self._written = written
            self._tools, self._setup = self._assemble()
        return None

    def _assemble(self) -> tuple[dict[str, Tool], Setup]:
        agent, router = self._agent, self._router
        window = agent.context_window or (router.window if router else None)
        tools: dict[str, Tool] = {}
        every = [*self._own, *(tool for offered in self._offered for tool in offered)]
        for tool in defer(with_signatures(every), window):
            if tools.setdefault(tool.spec.name, tool) is not tool:
                raise ConfigError(f"Agent {agent.name} has two tools named '{tool.spec.name}'. Rename one.")
        own = agent.instructions if isinstance(agent.instructions, str) else self._written
        texts = [own, *(box.instructions for box in self._boxes), checks.instructions(agent)]
        is_member = len(self._agents) > 1 and agent in self._agents[1].team
        setup = Setup(
            models=router.names if router else (),
            instructions="\n\n".join(filter(None, texts)),
            tools=tuple([tool.spec for tool in tools.values()]),
            settings=replace(agent.settings, headers={}),  # the router has them
            limits=agent.limits,
            window=window,
            output=agent.output.schema if agent.output else None,
            checked=agent.done_when is not None,
            flow=agent.flow,
            origin=agent.origin,
            sources=guarding.sources(self._run, tools),
            screened=any(each.screens_messages for each in self._agents),
            offers=tuple(
                _snapshot(toolset, box)
                for toolset, box in zip(agent.toolsets, self._boxes, strict=True)
                if not starts_nothing(toolset)
            ),
            bounds=() if is_member else loosening.bounds_of(agent, Path(self._run.state.start.workspace)),
            profiles=profiles_for(self._agents),
            resolved_profiles=router.resolved_profiles if router else {},
            written=self._written,
        )
        # As it will read from the journal, so that an unchanged agent compares equal after a restart.
        return tools, msgspec.json.decode(msgspec.json.encode(self._run.tree.scrub(setup)), type=Setup)

    def before_turn(self, state: State) -> Step | None:
        return self._include() or compaction.check(state) or skill_hint.check(state)

    def _include(self) -> Step | None:
        if not (self._agent.include or self._run.state.conversation.included):
            return None
        from treadle.runtime import include

        return include.check(self._run, self._warned)

    async def reply(self, view: View, emit: Emit) -> Reply:
        run, router, sent = self._run, self._router, view
        assert router is not None  # a flow is never asked
        if view.settings.extra:  # the journal's copy may have a mask in a credential's place
            sent = replace(view, settings=replace(view.settings, extra=self._agent.settings.extra))
        secrets.current.set(run.tree.scrub)  # a cloud's model adds the tokens that it gets
        with _scrubbed_deltas(run.tree.scrub, emit) as emit:
            conversation = run.state.conversation
            adaptations = Adaptations(
                conversation.adaptations,
                run.journal.warn,
                conversation.rejected,
                partial(run.charge, "refusal"),
                partial(outages.model_is_away, run),
            )
            ask, charge = partial(router.reply, sent, run=adaptations), partial(run.charge, "middleware")
            reply = await run.middleware.reply(view, ask, emit, charge)
        return reply if reply.model else replace(reply, model=router.names[0])

    def priced(self, usage: Usage) -> Usage:
        return replace(usage, cost=self._router.highest_cost(usage) if self._router else None)

    async def gate(self, call: Call, *, protect: bool = True) -> Gated | CallFinished:
        return await gate.gate(self._run, call, self._tools.get(call.tool), protect=protect)

    def timeout(self, call: Call) -> float | None:
        tool = self._tools.get(call.tool)
        return (tool and tool.timeout) or self._agent.limits.tool_time

    def middleware(self, call: Call) -> Chain | None:
        return self._run.middleware

    async def execute(self, call: Call, context: Context) -> Output:
        if (tool := self._tools.get(call.tool)) is None:
            raise ToolError(f"The tool '{call.tool}' is no longer offered.")
        if dry_run.withholds(self._run, tool):
            raise ToolError(f"The tool '{call.tool}' is no longer read-only, and this is a dry run.")
        slot = self._run.state.batch.get(call.id)
        if slot is not None and slot.repeated and (tool.spec.source != "treadle" or is_script(tool.spec)):
            ruling = await self.gate(call)  # the rules may have changed since it first started
            if isinstance(ruling, Gated) and ruling.verdict == "deny":
                return Output.of(f"{MAY_HAVE_RUN} It was not run again: denied by {ruling.by}.", "unknown")
        call = masks.as_written(call, self._run.tree.scrub.secrets)
        await gate.confirm(self._run, call, tool)
        if self._tracks_files:
            await guarding.before_writing(self._run, call, tool)
        secrets.current.set(self._run.tree.scrub)  # each call has a task of its own
        is_inner = slot is not None and slot.inner
        tool = (is_inner and tool.for_scripts) or tool
        try:
            output = output_of(await tool.call(arguments_of(call), context))
        finally:
            _keep_secrets(self._run, *self._boxes)  # a call may have signed in again
        if is_inner and output.json is not None:
            # Data travels as its text, so that middleware and the scrubber see all that a script is given.
            return replace(output, content=(Text(output.json),))
        return output

    async def source_of(self, call: Call) -> str:
        tool = self._tools.get(call.tool)
        if not self._tracks_files or tool is None:
            return ""
        return call.tool if await guarding.reads_a_marked_file(self._run, call, tool) else ""

    async def check(self, text: str) -> Checked:
        run = self._run
        secrets.current.set(run.tree.scrub)
        site = Site(Path(run.state.start.workspace), lambda warning: None)
        agent = dry_run.checks_of(run)
        if checks.runs_commands(agent) and site.workspace.is_dir():
            site = await site_for_checks(run)
        checked = dry_run.unreviewed(run, await checks.check(agent, text, site))
        if checked.failure is None:
            for warning in loosening.changed_scripts(self._agent, [each.state for each in run.lineage()]):
                site.warn(warning)
            # A corrected answer keeps the files that were reviewed.
            if (self._agent.attach or run.state.files.attached) and run.state.review.edit is None:
                try:
                    return replace(checked, attachments=await attachments.for_answer(run))
                except ToolError as error:
                    return Checked(f"The answer's files cannot be attached. {error}", cause="attach")
        elif checked.cause == "done_when":  # it quotes a command's output, or a function's words
            untrusted = self._tracks_files and await guarding.is_marked(run, DONE_WHEN, site.workspace)
            try:
                failure = await run.middleware.tool_text(DONE_WHEN, checked.failure)
                return replace(checked, failure=failure, untrusted=untrusted)
            except Veto as veto:
                return replace(checked, failure=f"The check failed. {veto}", untrusted=untrusted)
        return checked


def _snapshot(toolset: Toolset, box: Toolbox) -> ToolsetSnapshot:
    marks = {tool.spec.name: tool.marks for tool in box.tools if tool.marks != Marks()}
    return ToolsetSnapshot(
        _name(toolset), box.instructions, tuple(tool.spec.name for tool in box.tools), marks
    )


def _name(toolset: Toolset) -> str:
    return str(getattr(toolset, "name", type(toolset).__name__))


@contextmanager
def _scrubbed_deltas(scrub: secrets.Scrubber, emit: Emit) -> Iterator[Emit]:
    """Holds back the end of a delta that may start a secret, since half of one would not be scrubbed."""
    held = Delta("")

    def flush() -> None:
        if held.text:
            emit(held)

    def pass_on(event: Live) -> None:
        nonlocal held
        if not isinstance(event, Delta):
            held = Delta("") if isinstance(event, Retrying) else held
            return emit(event)
        if event.thought != held.thought:
            flush()
            held = Delta("")
        text = scrub(held.text + event.text)
        ready = len(text) - scrub.unfinished(text)
        held = Delta(text[ready:], event.thought)
        return emit(Delta(text[:ready], event.thought)) if ready else None

    yield pass_on
    flush()
