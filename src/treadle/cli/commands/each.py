"""`treadle run --each`."""

import asyncio
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from treadle.cli import INTERRUPTED, options, rows
from treadle.cli.terminal import output, words
from treadle.cli.terminal.tally import Tally
from treadle.core import events as e
from treadle.core.errors import ConfigError
from treadle.core.labels import BATCH_KEY
from treadle.core.messages import Content, Text
from treadle.core.origins import ROWS
from treadle.core.ports.store import Query
from treadle.core.setup import AgentSource, Limits
from treadle.core.summary import Summary, report
from treadle.runtime import guarding
from treadle.runtime.batches import SHARED, Batch, BatchOptions, Result
from treadle.runtime.context import Update
from treadle.runtime.prompts import content_of
from treadle.stores import codec

_MOST_WARNINGS = 20


class _Spool:
    """Texts in a temporary file, so that memory stays flat and a later edit of the rows changes nothing."""

    def __init__(self, stack: ExitStack) -> None:
        self._file, self.count = stack.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115

    def add(self, text: str) -> None:
        self._file.write(codec.encode(text) + b"\n")
        self.count += 1

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        return map(msgspec.json.decode, self._file)


@dataclass
class _Prompts:
    texts: _Spool
    marks: Text  # what each prompt says of its origin
    attached: tuple[Content, ...]

    def __iter__(self) -> Iterator[tuple[Content, ...]]:
        return ((replace(self.marks, text=text), *self.attached) for text in self.texts)


def _read(path: str, template: rows.Template, stack: ExitStack) -> tuple[_Spool, _Spool]:
    """The rows' prompts, and their records."""
    name, prompts, records = "Standard input" if path == "-" else path, _Spool(stack), _Spool(stack)
    file = sys.stdin.buffer if path == "-" else stack.enter_context(_opened(path))
    if path == "-" or not file.seekable():
        shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        file = copy
    for row in rows.read(file, name, template, output.warn):
        prompts.add(row.prompt)
        records.add(row.record)
    if not prompts.count:
        raise ConfigError(f"{name} has no rows. A CSV file needs a header, and rows below it.")
    return prompts, records


def _opened(path: str) -> BinaryIO:
    try:
        return open(options.absolute(path), "rb")
    except OSError as error:
        raise ConfigError(f"The rows cannot be read from {path}: {error.strerror}.") from None


async def run_each(
    path: str,
    prompt: str,
    attach: tuple[str, ...],
    given: AgentSource,
    concurrency: int,
    name: str | None,
    how: BatchOptions,
    quiet: bool,
) -> int:
    with ExitStack() as stack:
        attached = content_of([*map(Path, attach)]) if attach else ()
        texts, records = _read(path, rows.Template(prompt), stack)
        agent = options.load(given)
        options.enter(agent.spec.workspace)
        marks = Text("") if guarding.trusts([agent.spec], ROWS) else Text("", ROWS, prompt)
        limits = Limits(
            **{key: most for key, most in given.options.get("limits", {}).items() if key in SHARED}
        )
        tally, warned = Tally(texts.count, quiet), set[str]()

        def watch(update: Update) -> None:
            if not (isinstance(note := update.event, e.Noted) and note.topic == "warning"):
                return
            if note.text not in warned and len(warned) < _MOST_WARNINGS:
                warned.add(note.text)
                with tally.paused():
                    output.warn(note.text)

        prompts = _Prompts(texts, marks, attached)
        batch = Batch(agent.spec, prompts, concurrency, limits, {**how, "watch": watch}, records)
        return await _drive(batch, name or await _own_name(batch), tally, quiet)


async def _own_name(batch: Batch) -> str:
    if found := await batch.earlier(name := batch.digest()):
        raise ConfigError(
            "The rows, the prompt or the agent have changed, so this is a new batch. "
            f"Its row {found[0]} has already run in another, and could repeat its effects. To go on with "
            f"that batch and run only what is new or unfinished, add --batch {shlex.quote(found[1])}. "
            "To run every row anew, add --batch NEW-NAME."
        )
    return name


async def _drive(batch: Batch, name: str, tally: Tally, quiet: bool) -> int:
    early: dict[int, dict[str, object]] = {}  # rows that ended before one above them
    printed = old = 0

    async def on_result(result: Result) -> None:
        nonlocal printed, old
        outcome = result.outcome
        summary = await batch.store.summary(outcome.run) if outcome.run else Summary("", outcome.agent)
        early[result.number] = report(replace(summary, outcome=outcome)) | {"run": outcome.run or None}
        tally.add(result.number, outcome)
        old += result.is_old
        while printed + 1 in early:
            printed += 1
            with tally.paused() if output.is_terminal(output.stdout()) else ExitStack():
                output.write_json({"row": printed, **early.pop(printed)})

    if not quiet:
        output.tell(f"Batch {name}: {words.count(tally.rows, 'row')}.", "dim")
    try:
        with tally.showing():
            await batch.attempt(name, on_result)
        code = tally.exit_code
    except asyncio.CancelledError:
        code = INTERRUPTED
    if batch.kept:
        output.warn(
            f"The new prompt was not used for {words.count(batch.kept, 'row')} that had already acted, "
            "or asked to, under an earlier one."
        )
    if old:
        output.tell(
            f"{words.count(old, 'row')} had ended before, and did not run again. "
            "To run all anew, add --batch NEW-NAME."
        )
    if code != INTERRUPTED:
        await _warn_of_dropped_rows(batch, name, tally.counts["waiting"])
    if code or not quiet:
        output.tell_lines([tally.summary(name)])
    if code:
        first = f"Settle what waits ({output.command_line('inbox')}). " if tally.counts["waiting"] else ""
        more = ", with a higher limit" if tally.counts["not started"] or tally.counts["limit"] else ""
        output.tell(
            f"{first}To go on, give this command again{more}. "
            f"If you change the rows, the prompt or the agent, add --batch {shlex.quote(name)}."
        )
    return code


async def _warn_of_dropped_rows(batch: Batch, name: str, waiting: int) -> None:
    """A row that was corrected is a new run, and whoever approves both pays twice."""
    query = Query(outcome="waiting", limit=1, offset=waiting, labels={BATCH_KEY: batch.key(name)})
    if await batch.store.runs(query):
        output.warn(
            "A row that was since changed or removed still waits, and would run if it were approved. "
            f"Find it with `{output.command_line('inbox')}`, and cancel its run."
        )
