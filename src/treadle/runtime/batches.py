"""A batch: one run for each of many prompts, under one budget.

A row's run has an id that derives from the batch's name and the row's prompt. So a batch that is given
again finds its runs in the store, and goes on with those that have work left.
"""

import asyncio
import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from treadle.config import fields
from treadle.config.spec import AgentSpec
from treadle.core import budget, effects
from treadle.core.apply import fold
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError, NotFound, RunBusy, StoreError, TreadleError, describe_error
from treadle.core.events import Imported
from treadle.core.labels import BATCH_KEY, RECORD_KEY, ROW_KEY, checked
from treadle.core.messages import NO_USAGE, Content, Text, Usage
from treadle.core.outcomes import Done, Failed, Incomplete, Limited, Outcome, Refused, Waiting
from treadle.core.ports.store import Query
from treadle.core.setup import Limits
from treadle.core.summary import Summary
from treadle.runtime import guarding, launch
from treadle.runtime.checks import typed
from treadle.runtime.context import CannedResults
from treadle.runtime.holding import held
from treadle.runtime.journal import Journal, log
from treadle.runtime.prompts import Prompt, content_of
from treadle.runtime.routing import check_models, route_of
from treadle.runtime.spending import SharedBudget, spent_by_batch
from treadle.stores import codec

SHARED = ("tokens", "cost", "time")  # the limits that a batch can have
LONGEST_NAME = 200

Prompts = Iterable[tuple[Content, ...]]  # read several times, so that they need not be held in memory


class BatchOptions(launch.DriveOptions, total=False):
    scope: str | None
    labels: dict[str, str]
    dry_run: bool


class Row(NamedTuple):
    number: int  # from 1
    run: str
    keys: dict[str, str]  # the labels by which it is found in any batch
    content: tuple[Content, ...]


class Staging(NamedTuple):
    """What an eval gives a row besides its prompt."""

    canned: CannedResults | None = None
    history: Imported | None = None
    labels: Mapping[str, str] = {}


class Result(NamedTuple):
    number: int
    outcome: Outcome[Any]  # with no `run`, if the row was never started
    is_old: bool = False  # it had ended before this attempt at the batch


OnResult = Callable[[Result], Awaitable[None]]


def _words(content: tuple[Content, ...]) -> bytes:
    """Without their origins, so that a change to the guard does not make a row run again."""
    return codec.encode([Text(part.text) if isinstance(part, Text) else part for part in content])


class Batch:
    def __init__(
        self,
        agent: AgentSpec,
        prompts: Prompts,
        concurrency: int,
        limits: Limits | None,
        options: BatchOptions,
        records: Iterable[str] = (),
    ) -> None:
        """What would be wrong for every row is an error now.

        `records` has, for each prompt, the values that it was made from, by which its row is still known
        after an edit of the template.
        """
        if unknown := options.keys() - BatchOptions.__optional_keys__:
            raise TypeError(f"A batch takes no option {min(unknown)!r}.")
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigError(f"concurrency is a whole number from 1, not {concurrency!r}.")
        self._agent, self._prompts, self._concurrency = agent, prompts, concurrency
        self._limits, self._tree = _shared(limits), launch.new_tree(options)
        self._scope, self._labels = options.get("scope"), checked(options.get("labels") or {})
        self._start: launch.StartOptions = {"scope": self._scope, "dry_run": options.get("dry_run", False)}
        self._is_dry = launch.first_event(agent, self._start).dry_run
        cost = self._limits.cost or agent.limits.cost
        check_models([replace(agent, limits=replace(agent.limits, cost=cost))], ())
        self.store, self._records = self._tree.store, records
        self.kept = 0  # rows that kept the run of an earlier template

    def digest(self) -> str:
        """Of what tells one job from another. Limits and rules do not, since they change between tries."""
        rows = hashlib.sha256()
        for content in self._prompts:
            rows.update(_words(content))
        return self._prefix() + derive_id(self._owner(), self._deps(), rows.hexdigest())

    def _prefix(self) -> str:
        """How the digest begins for every batch of this agent, as long as the agent stays as it is."""
        return derive_id([_described(each) for each in self._agent.with_team()], length=6) + "-"

    def _deps(self) -> object:
        return (deps := self._tree.fingerprint) and (deps.kind, deps.digest)

    def key(self, name: str) -> str:
        return derive_id(name, self._owner())

    def _owner(self) -> tuple[object, ...]:
        """A real batch must not take the rows of a dry run for its own, as done."""
        return self._agent.name, self._scope, sorted(self._labels.items()), *["dry run"] * self._is_dry

    async def earlier(self, name: str) -> tuple[int, str] | None:
        """The number of a row that would repeat its work in another batch, and that batch's name.

        The other batch is unfinished, or has a digest for its name and differs only in its prompts.
        """
        prefix = self._prefix()
        for row in self._rows(name):
            queries = (Query(limit=1, labels={label: key}) for label, key in row.keys.items())
            for twin in [each for query in queries for each in await self.store.runs(query)]:
                if (other := twin.labels["batch"]) == name or await self._find(row):
                    continue
                is_near = other.startswith(prefix) or await self.store.batch_budget(twin.labels[BATCH_KEY])
                if is_near and await self._may_have_acted(twin):
                    return row.number, other
        return None

    async def _may_have_acted(self, run: Summary) -> bool:
        team = [*self._agent.with_team()]
        tools = (tool for agent in team for tool in agent.functions)
        read_only = {tool.spec.name for tool in tools if guarding.is_read_only(tool, team)}
        return isinstance(run.outcome, Waiting) or any(
            effects.any_in(events, fold(events).specs, read_only)
            for events in (await self.store.journals(run.run)).values()
        )

    async def attempt(self, name: str, on_result: OnResult) -> bool:
        """Drive it, and say whether it has come to an end. Until then, the store keeps its budget."""
        has_ended = True

        async def note(result: Result) -> None:
            nonlocal has_ended
            has_ended &= isinstance(result.outcome, Done | Refused | Incomplete)
            await on_result(result)

        key = self.key(_checked_name(name))
        spent = await spent_by_batch(self.store, key, self._limits)  # or going on would renew the budget
        await self.store.set_batch_budget(key, self._limits, spent)
        shared = SharedBudget(self._limits, spent, partial(self.store.charge_batch, key))
        await self._drive(name, note, shared, lambda number: Staging())
        if has_ended:
            await self.store.set_batch_budget(key, None, NO_USAGE)
        return has_ended

    async def drive(
        self,
        name: str,
        on_result: OnResult,
        *,
        spent: Usage = NO_USAGE,
        staging: Callable[[int], Staging] = lambda number: Staging(),
    ) -> None:
        """As `attempt`, with no budget in the store. `spent` is what others have used of its limits."""
        spent += await spent_by_batch(self.store, self.key(name), self._limits)
        await self._drive(name, on_result, SharedBudget(self._limits, spent), staging)

    async def _drive(
        self, name: str, on_result: OnResult, shared: SharedBudget, staging: Callable[[int], Staging]
    ) -> None:
        """Results come as their rows end. Cancelling this cancels the rows that are under way."""
        self._tree, rows = dataclasses.replace(self._tree, batch=shared), self._rows(name)

        async def work() -> None:
            for row in rows:
                row = row._replace(run=await self._run_of(name, row))
                await on_result(await self._settle(name, row, shared, staging(row.number)))
                await asyncio.sleep(0)  # a row that has ended waits for nothing, and a cancel must get in

        async with AsyncExitStack() as stack:
            if self._agent.run_workspace is None:
                await stack.enter_async_context(held(self._agent))
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(self._concurrency, sum(1 for _ in self._prompts))):
                        workers.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _rows(self, name: str) -> Iterator[Row]:
        """An id does not depend on the row's place, so a named batch may gain, lose or reorder rows."""
        seen, owner, deps = Counter[str](), self._owner(), self._deps()
        records = iter(self._records)
        for number, content in enumerate(self._prompts, 1):
            seen[key := codec.digest(_words(content))[:20]] += 1
            run = derive_id(name, owner, key, seen[key], length=16)
            keys = {ROW_KEY: derive_id(owner, deps, key, length=16)}
            if (record := next(records, None)) is not None:
                seen[record := derive_id(record, length=16)] += 1
                keys[RECORD_KEY] = derive_id(owner, deps, record, seen[record], length=16)
            yield Row(number, run, keys, content)

    async def _run_of(self, name: str, row: Row) -> str:
        """A row that has acted under another template keeps that run, or its effects would be repeated."""
        if RECORD_KEY in row.keys:
            labels = {RECORD_KEY: row.keys[RECORD_KEY], BATCH_KEY: self.key(name)}
            for twin in await self.store.runs(Query(labels=labels)):
                if twin.run != row.run and await self._may_have_acted(twin):
                    self.kept += 1
                    return twin.run
        return row.run

    async def _find(self, row: Row) -> Summary | None:
        with suppress(NotFound):
            return await self.store.summary(row.run)
        return None

    async def _settle(self, name: str, row: Row, shared: SharedBudget, staging: Staging) -> Result:
        """Only a store that fails ends the batch."""
        try:
            async with self.store.waiting_line(row.run) as place:
                while True:
                    with suppress(RunBusy):
                        return await self._drive_row(name, row, shared, staging)
                    await place.wait()
        except StoreError:
            raise
        except TreadleError as error:
            failed = Failed("config", str(error))
        except Exception as error:
            log.exception("Row %d of batch %s failed; the others go on.", row.number, name)
            failed = Failed("internal", describe_error(error))
        run = row.run if await self._find(row) else ""
        return Result(row.number, self._tree.scrub(replace(failed, run=run, agent=self._agent.name)))

    async def _drive_row(self, name: str, row: Row, shared: SharedBudget, staging: Staging) -> Result:
        agent, tree = self._agent, self._tree
        if staging.canned is not None:
            tree = dataclasses.replace(tree, canned=staging.canned)
        if (summary := await self._find(row)) is not None:
            if isinstance(summary.outcome, Done | Refused):
                return Result(row.number, typed(agent, summary.outcome), is_old=True)
            journal = await Journal.claim(tree, row.run)
        elif reason := shared.spent():
            limit = budget.describe({reason: getattr(self._limits, reason)})
            why = f"The batch's limit of {limit} was reached, so this row was not started."
            return Result(row.number, Limited(reason, why, agent=agent.name))
        else:
            labels = {**self._labels, **staging.labels, "batch": name, "row": str(row.number)}
            labels |= {BATCH_KEY: self.key(name), **row.keys}
            start = launch.first_event(agent, self._start | {"run_id": row.run, "labels": labels})
            journal = Journal.new(tree, start)
            journal.add_mail(
                *filter(None, [staging.history]), await launch.message(tree, agent, start, row.content)
            )
        with shared.counting(journal.state):
            return Result(row.number, await launch.drive(journal, agent))


async def outcomes(
    agent: AgentSpec,
    prompts: Iterable[Prompt],
    concurrency: int,
    limits: Limits | None,
    name: str | None,
    options: BatchOptions,
) -> list[Outcome[Any]]:
    """`Agent.map`. With no name, the same prompts are a new batch once the last one has come to an end."""
    batch, results = Batch(agent, _contents(prompts), concurrency, limits, options), list[Result]()

    async def collect(result: Result) -> None:
        results.append(result)

    if name is not None:
        await batch.attempt(name, collect)
    else:
        name = await batch.store.open_batch(digest := batch.digest(), os.urandom(6).hex())
        if found := await batch.earlier(name):
            raise ConfigError(
                f"prompts[{found[0] - 1}] has already run in another batch, and could repeat its effects. "
                f"To go on with that batch and run only what is new or unfinished, pass batch={found[1]!r}. "
                "To run every prompt anew, pass another name."
            )
        has_ended = await batch.attempt(name, collect)
        if old := sum(each.is_old for each in results):
            log.warning("Batch %s was unfinished, so %d of its outcomes are from before.", name, old)
        if has_ended:
            await batch.store.close_batch(digest, name)
    return [each.outcome for each in sorted(results, key=lambda each: each.number)]


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME):
        raise ConfigError(f"A batch's name is text of 1 to {LONGEST_NAME} characters.")
    return name


def _contents(prompts: Iterable[Prompt]) -> Prompts:
    if isinstance(prompts, str | bytes | dict) or not isinstance(prompts, Iterable):
        raise ConfigError(f"map takes a list of prompts, not {type(prompts).__name__}.")
    contents = []
    for index, prompt in enumerate(prompts):
        try:
            contents.append(content_of(prompt))
        except ConfigError as error:
            raise ConfigError(f"prompts[{index}]: {error}") from None
    return contents


def _shared(given: Limits | None) -> Limits:
    limits = fields.limits(given or Limits())
    for name, amount in msgspec.structs.asdict(limits).items():
        if name not in SHARED and amount not in (None, getattr(Limits(), name)):
            raise ConfigError(f"A batch's limits are tokens, cost and time. Put '{name}' in the agent's.")
    return limits


def _described(agent: AgentSpec) -> tuple[object, ...]:
    """The same in every process."""
    models = [each if isinstance(each, str) else each.name for each in route_of([agent]).models]
    instructions = agent.instructions if isinstance(agent.instructions, str) else ""
    tools = [each.spec.name for each in agent.functions], [type(each).__name__ for each in agent.toolsets]
    folder = agent.run_workspace.path if agent.run_workspace else os.path.abspath(agent.workspace or "")
    return agent.name, models, instructions, tools, agent.output and agent.output.schema, folder
