"""A driver's effects, answered from the recording."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from treadle.config.spec import AgentSpec, spec_of
from treadle.core import events as e
from treadle.core.errors import ConfigError, ModelError, ToolError, describe_error
from treadle.core.messages import NO_USAGE, Call, Reply, Text, Usage, View, text_of
from treadle.core.outcomes import Outcome
from treadle.core.ports.model import Emit
from treadle.core.ports.tool import Context, Output
from treadle.core.setup import Setup
from treadle.core.state import DISPATCH, State
from treadle.middleware.chain import Chain
from treadle.models import Router
from treadle.replay import compare, live
from treadle.replay.candidate import Candidate
from treadle.replay.cursor import OWN_WORDS, Cursor
from treadle.replay.mentions import mentioned
from treadle.replay.normalise import reworded
from treadle.replay.playback import Playback
from treadle.replay.redact import is_redacted
from treadle.replay.report import Difference
from treadle.runtime import checks
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.agent import Agent
from treadle.runtime.routing import router_for

# Replays a sub-agent's run.
_Play = Callable[[str, AgentSpec | None, ActiveRun], Awaitable[Outcome[Any] | None]]

_BEFORE_WORK = (e.Noted, e.Said, e.Imported, e.Vetoed, e.Resumed, e.DepsGiven)
_OTHER_WORDS = "An invalid call or answer is rejected in other words today. --live-tools compares them."


class RecordedEffects:
    """Meets `Effects`. With no candidate, the gate and the checks are the recorded ones too."""

    def __init__(
        self, playback: Playback, cursor: Cursor, run: ActiveRun, candidate: Candidate | None, play: _Play
    ) -> None:
        self._playback, self._cursor, self._run, self._candidate = playback, cursor, run, candidate
        self._play = play
        self._state = cursor.state
        self._setups = _setups(cursor)
        self._setup = Setup()  # today's
        self._superseded = False  # this part of the run had an earlier version of the agent
        self._router: Router | None = None
        self._notes: dict[str | None, list[e.Noted]] = defaultdict(list)
        self._tools: dict[str, str] = {}  # of each call
        for event in cursor.events:
            if isinstance(event, e.Noted):
                self._notes[event.call].append(event)
            self._tools |= {call.id: call.tool for call in e.calls_in(event)}
        dispatches = [event for event in cursor.events if isinstance(event, e.Dispatched)]
        continued = {each.child for each in dispatches if each.key != each.child}
        self._share_a_child = {each.call for each in dispatches if each.child in continued}
        cursor.on_setup = self._compare_setups

    async def open(self, stack: AsyncExitStack) -> None:
        agents = self._run.agents
        if self._playback.live_model and not any(setup.flow for setup in self._setups):
            self._router = await stack.enter_async_context(router_for(agents))
        for holder in (agents[0], self._router, *agents[0].toolsets):
            self._playback.mask.add(getattr(holder, "secrets", ()))
        if self._candidate is not None:
            await self._candidate.open(stack)

    def setup(self) -> Setup:
        return self._state.setup

    def needs_instructions(self) -> bool:
        return False  # what the agent's function wrote is in the recording

    async def write_instructions(self) -> None:
        pass

    def _compare_setups(self) -> None:
        """A run that went on with a raised limit or an edited agent had several setups. Any will do."""
        mask, self._setup = self._playback.mask, self._state.setup
        if self._candidate is None:
            return
        self._setup = mask(self._candidate.assemble(self._state.setup))
        as_today = partial(reworded, today=self._setup, own_lines=self._candidate.own_lines())
        recorded = as_today(mask(self._state.setup))
        changed = compare.changed(recorded, self._setup)
        others = (
            [compare.changed(as_today(mask(each)), self._setup) for each in self._setups] if changed else []
        )
        new = [aspect for aspect in changed if all(aspect in each for each in others)]
        if aspect := next((each for each in new if each == "flow" or not self._playback.live_model), None):
            self._cursor.diverge(compare.of_setups(aspect, recorded, self._setup))
        self._superseded = not self._playback.live_tools and bool({*changed} - {*new, "limits"})
        if self._superseded:
            self._playback.note(
                "The agent was edited during the run. The other version's rulings are as recorded."
            )
        names = [getattr(model, "name", model) for model in self._candidate.agent.models]
        if names and not self._playback.live_model and _bare(names) != _bare(recorded.models):
            self._playback.note(
                f"The replies are those of {', '.join(recorded.models)}. Try today's model with --live-model."
            )

    def before_turn(self, state: State) -> None:
        """Where room was made, or a hint given, is in the recording."""

    async def reply(self, view: View, emit: Emit) -> Reply:
        if not isinstance(upcoming := self._cursor.upcoming(), e.Replied):
            # The recording has the summary, or finds that none was due.
            return Reply((Text("recorded"),), "end")
        if self._router is not None and live.acted(upcoming.reply):
            await self._ask_live(self._router, upcoming.reply, emit)
        return replace(upcoming.reply, usage=NO_USAGE)  # it counted the view in the words of that day

    def priced(self, usage: Usage) -> Usage:
        return NO_USAGE

    async def _ask_live(self, router: Router, recorded: Reply, emit: Emit) -> None:
        """If the model acts alike, the run goes on with the recorded reply, which the results belong to."""
        mask, specs = self._playback.mask, {spec.name: spec for spec in self._setup.tools}
        try:
            reply = await router.reply(live.view_with(self._setup, self._state), emit)
        except ModelError as error:
            if error.fault in ("auth", "quota", "unavailable"):  # it says nothing of how the model acts
                raise ConfigError(f"Today's model could not be asked. {error}") from None
            raise
        old, new = (live.action(mask(each), specs) for each in (recorded, reply))
        if old == new == ["an answer"] and self._candidate is not None:
            try:
                checks.parse(self._candidate.agent, reply.text)
            except ToolError as error:
                new = [f"an answer that is not of the output type. {error}"] if self._was_accepted() else new
        if old != new:
            said = [mask(f"an answer: {each.text}") for each in (recorded, reply)]
            old, new = (
                [text] if side == ["an answer"] else side for side, text in zip((old, new), said, strict=True)
            )
            self._cursor.diverge(Difference("calls", "\n".join(old), "\n".join(new)))
        if not recorded.calls:
            self._compare_answers(mask(recorded.text), mask(reply.text))

    def _compare_answers(self, recorded: str, today: str) -> None:
        old, new = live.answer(recorded), live.answer(today)
        if old != new and self._playback.same_answers:
            self._cursor.diverge(Difference("answer", old, new))
        elif old != new:
            self._playback.answer_changed(Difference("answer", old, new), self._state)

    def _was_accepted(self) -> bool:
        later = self._cursor.events[self._state.seq + 1 :]
        check = next((each for each in later if isinstance(each, e.Checked | e.Replied)), None)
        return isinstance(check, e.Checked) and check.failure is None

    async def gate(self, call: Call) -> e.Gated | e.CallFinished:
        upcoming = self._cursor.upcoming()
        recorded = (
            upcoming if isinstance(upcoming, e.Gated | e.CallFinished) and upcoming.call == call.id else None
        )
        unfit = call.masks or (self._playback.live_tools and is_redacted(call.tool + call.arguments))
        if self._candidate is None or (recorded and (self._superseded or unfit)):
            return recorded or e.Gated(call.id, "deny", "the replay, which has no ruling for this call")
        today = await self._candidate.gate(call, recorded)
        if isinstance(recorded, e.CallFinished) and isinstance(today, e.CallFinished):
            self._compare_rejections(recorded, today)
        return today

    async def check(self, text: str) -> e.Checked:
        upcoming = self._cursor.upcoming()
        if not isinstance(upcoming, e.Checked):
            return e.Checked()
        if self._candidate is None or self._superseded or self._playback.live_model:
            return upcoming
        today = await self._candidate.check(text, upcoming)
        if all(each.cause == "output" for each in (upcoming, today)):
            self._compare_rejections(upcoming, today)
        return today

    def _compare_rejections(self, recorded: e.Event, today: e.Event) -> None:
        """The words are Treadle's, a library's or a validator's, so they count only where results do."""
        if self._playback.same(compare.describe(recorded), compare.describe(today)):
            return
        self._playback.note(OWN_WORDS if self._playback.live_tools else _OTHER_WORDS)
        if self._playback.live_tools:
            self._cursor.diverge(compare.of_events(recorded, today, self._state))

    def timeout(self, call: Call) -> float | None:
        if self._candidate is None or not self._is_live(call) or self._children(call):
            return None
        return self._candidate.effects.timeout(call)

    def middleware(self, call: Call) -> Chain | None:
        return self._run.middleware if self._candidate is not None and self._is_live(call) else None

    def _children(self, call: Call) -> list[str]:
        return self._playback.children[self._state.run].get(call.id, [])

    def _is_live(self, call: Call) -> bool:
        spec = self._state.specs.get(call.tool)
        if not self._playback.live_tools or spec is None or not live.runs_live(spec):
            return False
        if call.masks or is_redacted(call.tool + call.arguments):
            self._playback.note("A call with redacted arguments is not the recorded call, so it was not run.")
            return False
        starts = map(self._playback.start, self._playback.journals)
        if any(each.own_workspace and each.workspace and each.workspace in call.arguments for each in starts):
            self._playback.note("A call that names the recorded run's own workspace was not run.")
            return False
        if call.id in self._share_a_child:
            self._playback.note("A sub-agent is replayed whole, so calls that had it go on were not run.")
            return False
        return isinstance(self._cursor.ending(call.id), e.CallFinished)

    async def execute(self, call: Call, context: Context) -> Output:
        recorded, children = self._cursor.ending(call.id), self._children(call)
        if not isinstance(recorded, e.CallFinished):
            return Output(())  # it was lost or parked, and the recording says when
        if self._candidate is not None and self._is_live(call):
            try:
                return await self._run_live(self._candidate, call, context, children)
            except Exception as error:
                if isinstance(error, ToolError) or not self._raised(recorded, error):
                    raise
        for child in children:
            await self.replay_child(child)
        return Output(recorded.content, recorded.status, recorded.loads, recorded.signal)

    async def source_of(self, call: Call) -> str:
        recorded = self._cursor.ending(call.id)
        return recorded.untrusted if isinstance(recorded, e.CallFinished) else ""

    def _raised(self, recorded: e.CallFinished, error: Exception) -> bool:
        """Whether the recorded call raised the same. The last line of such a result is the loop's advice."""
        said = text_of(recorded.content).rpartition("\n")[0]
        return recorded.status != "ok" and self._playback.same(said, describe_error(error))

    async def _run_live(self, today: Candidate, call: Call, context: Context, children: list[str]) -> Output:
        unused = list(children)
        dispatch = partial(self._dispatch, call, children, unused)
        output = await today.effects.execute(
            call, cast(Context, live.LiveContext(context, self._notes[call.id], dispatch))
        )
        if unused:
            self._cursor.diverge(Difference("result", self._task_of(unused[0]), "", compare.spelt(call)))
        return output

    async def _dispatch(
        self, call: Call, children: list[str], unused: list[str], given: Any, task: str
    ) -> Outcome[Any]:
        agent = spec_of(given)
        asked = f"dispatch {agent.name}: {task}"
        child = next(
            (run for run in (*unused, *children) if self._playback.same(self._task_of(run), asked)), None
        )
        if child is None:
            self._cursor.diverge(
                Difference("result", "\n".join(map(self._task_of, unused)), asked, compare.spelt(call))
            )
        with suppress(ValueError):
            unused.remove(child)
        outcome = await self._play(child, agent, self._run)
        if outcome is None:
            raise ToolError(f"Agent {agent.name} never finished in the recording.")
        return checks.typed(agent, outcome)

    def _task_of(self, run: str) -> str:
        said = next((each.content for each in self._playback.journals[run] if isinstance(each, e.Said)), ())
        return f"dispatch {self._playback.start(run).agent}: {text_of(said)}"

    async def replay_child(self, run: str) -> None:
        start, agent = self._playback.start(run), None
        if self._candidate is not None:
            tool = self._tools.get(start.call or "", "")
            agent = _child_agent(self._candidate.agent, tool, partial(self._playback.same, start.agent))
            if agent is None:
                self._playback.note(
                    f"Agent {start.agent} was not found, so it was held against its recorded setup."
                )
        await self._play(run, agent, self._run)


def _setups(cursor: Cursor) -> list[Setup]:
    """Those that the run itself worked under. A fork starts with the last one that it inherited."""
    own = cursor.events[cursor.first :]
    setups = [each.setup for each in own if isinstance(each, e.Configured)]
    replaced = isinstance(
        next((each for each in own if not isinstance(each, _BEFORE_WORK)), None), e.Configured
    )
    return [setup for setup in (setups if replaced else [cursor.state.setup, *setups]) if setup.tools]


def _bare(models: Any) -> list[str]:
    """One provider has several spellings."""
    return [str(name).partition(":")[2] or str(name) for name in models]


def _child_agent(parent: AgentSpec, tool: str, named: Callable[[str], bool]) -> AgentSpec | None:
    """A member of the team, or the one agent of that name that the tool's code mentions."""
    own = next((each for each in parent.functions if each.spec.name == tool), None)
    near: Iterable[object] = (
        parent.team if tool == DISPATCH or own is None else mentioned(own.call, _is_not_ours)
    )
    found = {spec_of(each) for each in near if isinstance(each, Agent | AgentSpec) and named(each.name)}
    return found.pop() if len(found) == 1 else None


def _is_not_ours(function: object) -> bool:
    return not str(function.__module__).startswith("treadle.")
