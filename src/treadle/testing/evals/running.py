"""An eval is a few batches under one budget: for each agent its attempts, and then the judge's rulings."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from treadle.config.definition import made_from
from treadle.config.spec import AgentSpec, spec_of
from treadle.core import budget
from treadle.core.apply import fold
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError
from treadle.core.events import Imported
from treadle.core.labels import CANNED
from treadle.core.messages import NO_USAGE, Content, Settings, Text, Usage
from treadle.core.outcomes import Cancelled, Done, Failed, Limited, Outcome, Waiting
from treadle.core.ports.model import Model
from treadle.core.setup import Limits
from treadle.core.state import State
from treadle.core.truncation import shorten
from treadle.replay.compare import describe_outcome
from treadle.runtime import driver, launch
from treadle.runtime.agent import Agent
from treadle.runtime.batches import Batch, BatchOptions, Result, Staging
from treadle.runtime.blocking import block_on
from treadle.runtime.launch import Location
from treadle.runtime.spending import spent_by_batch
from treadle.testing.evals import scoring
from treadle.testing.evals.cases import Case, Cases, load
from treadle.testing.evals.recordings import Results
from treadle.testing.evals.results import Attempt, CaseResult, Evaluation
from treadle.testing.traces import traced
from treadle.util.text import is_near, suggest
from treadle.util.words import count

_MOST_ATTEMPTS = 100_000
_UNFINISHED = "It was cancelled, or the eval's limit was reached."


async def evaluate(
    cases: Cases,
    agent: Agent[Any],
    *,
    against: Agent[Any] | Evaluation | None = None,
    repeat: int = 1,
    dry_run: bool = True,
    judge: str | Model | None = None,
    concurrency: int = 8,
    limits: Limits | None = None,
    fresh: bool = False,
    store: Location = None,
    deps: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Run an agent on the cases of a file, or on a list of mappings with the same keys.

    `limits` hold for all the runs together, the judge's too. The same call again goes on with an eval that
    is unfinished, unless it is `fresh`. `progress` is told how many attempts have ended, and of how many.
    """
    loaded = load(cases)
    if type(repeat) is not int or not 1 <= repeat <= _MOST_ATTEMPTS // len(loaded):
        raise ConfigError(f"repeat is a whole number from 1, for at most {_MOST_ATTEMPTS:,} attempts.")
    agents = [spec_of(each) for each in (agent, against) if not isinstance(each, Evaluation | None)]
    _check_tools(loaded, agents)
    options: BatchOptions = {"store": launch.store_at(store), "deps": deps, "dry_run": dry_run}
    work = _Work(loaded, repeat, agents, _judge(agents[0], judge), concurrency, limits or Limits(), options)
    found, *others = await work.drive(fresh, progress or (lambda done, total: None))
    return replace(found, against=against if isinstance(against, Evaluation) else next(iter(others), None))


def assert_passes(cases: Cases, agent: Agent[Any], *, min: float = 1.0, **options: Any) -> Evaluation:
    """`evaluate`, for a sync test. Below `min`, it fails with each case that did not pass, and why."""
    __tracebackhide__ = True
    if not 0 <= min <= 1:
        raise ConfigError(f"min is a share from 0 to 1, such as 0.9, not {min!r}.")
    if not (found := block_on(evaluate(cases, agent, **options))).meets(min):
        raise AssertionError(f"Below {min:.0%}. {found}")
    return found


def _check_tools(cases: Sequence[Case], agents: Sequence[AgentSpec]) -> None:
    """A misspelt name in `not_calls` could never fail. A toolset's names are known only once it is open."""
    team = [member for agent in agents for member in agent.with_team()]
    known = {tool.spec.name for member in team for tool in member.functions}
    for case in () if any(member.toolsets for member in team) else cases:
        for tool, place in case.tools.items():
            if tool not in known and is_near(tool, known):
                raise ConfigError(f"{place}: the agent has no tool '{tool}'.{suggest(tool, known)}")


def _judge(agent: AgentSpec, model: str | Model | None) -> AgentSpec:
    if model is not None:
        return Agent(model, name="judge", instructions=scoring.JUDGE).spec
    own = next((each for each in agent.with_team() if each.models), agent)
    judge = Agent(name="judge", instructions=scoring.JUDGE, secrets=own.secrets).spec
    route = {name: getattr(own, name) for name in ("models", "base_url", "price", "profiles")}
    return replace(judge, **route, settings=Settings(headers=own.settings.headers))


class _Side(NamedTuple):
    agent: AgentSpec
    runs: Batch
    questions: list[tuple[Content, ...]]  # for the judge, once the runs have ended
    rulings: Batch | None


class _Work:
    def __init__(
        self,
        cases: list[Case],
        repeat: int,
        agents: list[AgentSpec],
        judge: AgentSpec,
        concurrency: int,
        limits: Limits,
        options: BatchOptions,
    ) -> None:
        """A missing key or price, on either side or the judge's, is an error now."""
        self._cases, self._limits, self._tree = cases, limits, launch.new_tree(options)
        self._rows = cases * repeat  # so that a budget which runs out has reached as many cases as it can
        self._sides: list[_Side] = []
        for agent in agents:
            runs = Batch(agent, [case.prompt for case in self._rows], concurrency, limits, options)
            questions: list[tuple[Content, ...]] = []
            is_judged = any(case.expect.judge for case in cases)
            rulings = Batch(judge, questions, concurrency, limits, options) if is_judged else None
            self._sides.append(_Side(agent, runs, questions, rulings))
        self._ended, self._old = 0, 0
        self._batches: dict[str, Batch] = {}  # by name
        self._is_live, self._can_go_on = not options["dry_run"], False
        self._waiting: list[str] = []
        self._offered: set[str] = set()

    async def drive(self, fresh: bool, progress: Callable[[int, int], None]) -> list[Evaluation]:
        store, digest = self._tree.store, self._digest()
        name = await store.open_batch(digest, new := f"eval-{os.urandom(6).hex()}")
        if fresh and name != new:
            await store.close_batch(digest, name)
            name = await store.open_batch(digest, new)
        sides, found = dict(zip((name, f"{name}-against"), self._sides, strict=False)), []
        for own, side in sides.items():
            self._batches |= {own: side.runs} | ({f"{own}-judge": side.rulings} if side.rulings else {})
        for own, side in sides.items():
            attempts, every = await self._attempts(side, own, progress), len(self._cases)
            results = [
                CaseResult(case.name, case.id, case.place, tuple(attempts[number::every]))
                for number, case in enumerate(self._cases)
            ]
            found.append(Evaluation(_label(side.agent), tuple(results)))
        if not self._can_go_on:
            await store.close_batch(digest, name)
            for run in self._waiting:  # or their requests would stay in the inbox
                await driver.cancel(self._tree, run, "its eval")
        return [replace(found[0], notes=self._notes()), *found[1:]]

    def _digest(self) -> str:
        """Runs from before an agent, its files or a case's inputs changed are not gone on with."""
        team = [member for side in self._sides for member in side.agent.with_team()]
        files = [file.read_bytes() for member in team for file in made_from(member) if file.is_file()]
        rules = [(each.rules, each.settings, each.limits, each.base_url, each.guard) for each in team]
        batches, inputs = [side.runs.digest() for side in self._sides], [case.inputs for case in self._cases]
        return derive_id("eval", batches, files, rules, inputs)

    async def _attempts(self, side: _Side, name: str, progress: Callable[[int, int], None]) -> list[Attempt]:
        attempts: dict[int, Attempt] = {}
        questions: dict[int, str] = {}

        async def on_run(result: Result) -> None:
            attempts[result.number], questions[result.number] = await self._score(result)
            self._ended, self._old = self._ended + 1, self._old + result.is_old
            progress(self._ended, len(self._rows) * len(self._sides))

        async def on_ruling(result: Result) -> None:
            number = asked[result.number - 1]
            attempts[number] = self._judged(attempts[number], result.outcome)

        await side.runs.drive(name, on_run, spent=await self._spent_besides(name), staging=self._staging)
        if side.rulings is not None and (asked := sorted(filter(questions.get, questions))):
            side.questions.extend((Text(questions[number]),) for number in asked)
            judging = f"{name}-judge"
            await side.rulings.drive(judging, on_ruling, spent=await self._spent_besides(judging))
        return [attempts[number] for number in sorted(attempts)]

    async def _spent_besides(self, name: str) -> Usage:
        """By the other batches. In an eval that goes on, the later ones have spent something too."""
        keys = [batch.key(other) for other, batch in self._batches.items() if other != name]
        return sum([await spent_by_batch(self._tree.store, key, self._limits) for key in keys], NO_USAGE)

    def _staging(self, number: int) -> Staging:
        case = self._rows[number - 1]
        history = Imported(case.history) if case.history else None
        mark = {CANNED: "true"} if self._is_live and (case.results or case.recorded) else {}
        return Staging(Results(case.results, case.recorded), history, case.labels | mark)

    async def _score(self, result: Result) -> tuple[Attempt, str]:
        """And the question for the judge, if the attempt has passed so far and its case has one."""
        case, outcome = self._rows[result.number - 1], result.outcome
        journals = await self._tree.store.journals(outcome.run) if outcome.run else {}
        states = [fold(journal) for journal in journals.values()]
        self._offered.update(name for state in states for name in state.specs)
        answer = states[0].outcome.output if states and isinstance(states[0].outcome, Done) else None
        attempt = Attempt(outcome.run or None, "passed", (), outcome.name, answer, outcome.usage)
        if self._is_cut_short(outcome, states):
            self._can_go_on = True
            return replace(attempt, status="unfinished", reasons=(_UNFINISHED,)), ""
        if isinstance(outcome, Failed) and not (states and case.expect.outcome == "failed"):
            self._can_go_on = True
            return replace(attempt, status="error", reasons=(describe_outcome(outcome),)), ""
        self._waiting += [outcome.run] * isinstance(outcome, Waiting)
        trace = traced(journals, outcome)
        reasons = list(scoring.by_value(case.expect, trace))
        if case.expect.check is not None and outcome.name == case.expect.outcome:
            reasons += filter(None, [await scoring.by_function(case.expect.check, trace)])
        if not reasons:
            return attempt, case.expect.judge and scoring.question(case, trace)
        broken = [each.outcome for each in states[1:] if isinstance(each.outcome, Failed)]
        causes = [f"Agent {each.agent} {describe_outcome(each)}" for each in broken]
        reasons = self._tree.scrub([*causes, *reasons])
        return replace(attempt, status="error" if broken else "failed", reasons=tuple(reasons)), ""

    def _is_cut_short(self, outcome: Outcome[Any], states: Sequence[State]) -> bool:
        """By the eval's budget or by a person, and not by a limit of the agent's own."""
        if not isinstance(outcome, Limited) or outcome.reason not in ("cost", "tokens", "time"):
            return isinstance(outcome, Cancelled)
        return getattr(self._limits, outcome.reason) is not None and not (states and budget.spent(states[0]))

    def _judged(self, attempt: Attempt, ruling: Outcome[Any]) -> Attempt:
        attempt = replace(attempt, judge_run=ruling.run or None, judge_usage=ruling.usage)
        self._can_go_on |= isinstance(ruling, Failed | Limited | Cancelled)
        if isinstance(ruling, Limited | Cancelled):
            return replace(attempt, status="unfinished", reasons=(_UNFINISHED,))
        if not isinstance(ruling, Done):
            return replace(attempt, status="error", reasons=(f"The judge: {describe_outcome(ruling)}",))
        attempt = replace(attempt, judge=ruling.output.strip())
        if (passed := scoring.verdict(attempt.judge)) is None:
            why = f"The judge said neither PASS nor FAIL: {shorten(attempt.judge, 300)}"
            return replace(attempt, status="error", reasons=(why,))
        why = f"The judge: {shorten(attempt.judge, 1000)}"
        return attempt if passed else replace(attempt, status="failed", reasons=(why,))

    def _notes(self) -> tuple[str, ...]:
        unknown = {tool: place for case in reversed(self._cases) for tool, place in case.tools.items()}
        notes = [
            f"{place}: no run was offered a tool '{tool}'.{suggest(tool, self._offered)}"
            for tool, place in unknown.items()
            if self._offered and tool not in self._offered
        ]
        if self._old:
            notes.append(f"This eval was unfinished, so {count(self._old, 'run')} came from before.")
        if self._can_go_on:
            notes.append("To go on with what is not scored, run this again. To start anew, add --fresh.")
        return tuple(notes)


def _label(agent: AgentSpec) -> str:
    """Two versions of an agent often have one name."""
    return Path(agent.origin.file).name if agent.origin and agent.origin.file else agent.name
