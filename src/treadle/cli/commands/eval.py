"""`treadle eval`."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from treadle.cli import options
from treadle.cli.signals import in_loop
from treadle.cli.terminal import output, words
from treadle.cli.terminal.styled import Line, Span, Style, block, dim, table
from treadle.config.agent_file import stated
from treadle.core.ports.store import Store
from treadle.core.setup import AgentSource, Limits
from treadle.core.truncation import shorten
from treadle.replay import export
from treadle.runtime.launch import store_at
from treadle.testing.evals import recordings
from treadle.testing.evals.junit import junit
from treadle.testing.evals.results import CaseResult, Evaluation, percents, saved
from treadle.testing.evals.running import evaluate
from treadle.util.files import save

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent

_STYLES: dict[str, Style] = {"passed": "green", "failed": "red"}
_EVERY = 10.0  # seconds between lines of progress
_MOST_REASONS = 5  # for one case. The JSON has them all


def _to_write(context: click.Context, option: click.Parameter, value: str | None) -> Path | None:
    """A report that cannot be written is an error before anything is spent."""
    if value is None:
        return None
    path = Path(os.path.realpath(options.absolute(value)))
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise click.BadParameter(f"{value} cannot be written. Name a file in a folder that exists.")
    return path


@click.command("eval")
@click.argument("cases", type=click.Path(path_type=Path))
@options.agent_options
@click.option("--against", metavar="OLD", help="Compare with this agent file, or with saved --json results.")
@click.option("--repeat", type=options.COUNT, default=1, metavar="N", help="Attempts at each case.")
@click.option(
    "--min", "least", type=click.FloatRange(0, 1), default=1.0, metavar="SHARE",
    help="Exit 1 if a smaller share passes. 1 by default.",
)  # fmt: skip
@click.option("--judge", metavar="NAME", help="The model that judges. By default the agent's.")
@click.option("--live", is_flag=True, help="No dry run: calls with no canned result really happen.")
@click.option("--concurrency", type=options.COUNT, default=8, metavar="N", help="Runs at once. 8 by default.")
@click.option("--fresh", is_flag=True, help="Start over, even if this eval is unfinished.")
@click.option("--junit", "xml", metavar="FILE", callback=_to_write, help="Also write JUnit XML.")
@click.option("--html", metavar="FILE", callback=_to_write, help="Also write a page that links to the runs.")
@click.option("--add", metavar="RUN|FILE", help="Run nothing, and add this past run to CASES.")
@options.redact_option
@options.driving_options
@in_loop
async def evaluate_cases(
    cases: Path,
    given: AgentSource,
    against: str | None,
    repeat: int,
    least: float,
    judge: str | None,
    live: bool,
    concurrency: int,
    fresh: bool,
    xml: Path | None,
    html: Path | None,
    add: str | None,
    redact: tuple[str, ...],
    store: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Run an agent on the cases of a YAML file, and check its outcomes, answers and calls.

    Each is a dry run. --max-cost and --max-tokens hold for the whole eval, and the same command goes on
    with one that is unfinished.
    """
    if add is not None:
        line = recordings.add_case(cases, await export.load(add, store), redact)
        output.tell(f"Added a case at {cases}:{line}. Under its 'expect', say what the run should have done.")
        if as_json:
            output.write_json({"file": str(cases), "line": line})
        return 0
    if redact:
        raise click.UsageError("--redact goes with --add.")
    if not (given.file or given.options):
        raise click.UsageError("Name the agent to evaluate: -a AGENT.md.")
    if {xml, html} & {Path(os.path.realpath(each)) for each in (cases, given.file, against) if each}:
        raise click.UsageError("A report would replace one of this eval's own files. Choose another name.")
    own = dict(given.options.get("limits", {}))
    limits = Limits(cost=own.pop("cost", None), tokens=own.pop("tokens", None))
    given = replace(
        given, options={key: each for key, each in (given.options | {"limits": own}).items() if each != {}}
    )
    agent, old = options.load(given), None if against is None else _other(options.absolute(against), given)
    if agent.spec.workspace:
        cases = cases.absolute()
    options.enter(agent.spec.workspace)
    if live:
        output.tell("This is no dry run: the effects of calls with no canned result are real.", "yellow")
    opened = store_at(store)
    found = await evaluate(
        cases, agent, against=old, repeat=repeat, dry_run=not live, judge=judge, concurrency=concurrency,
        limits=limits, fresh=fresh, store=opened, progress=None if quiet else _progress(),
    )  # fmt: skip
    if as_json:
        output.write_json(found.report())
        output.tell("\n".join(found.notes), "yellow")
    else:
        output.write_lines(_lines(found))
    if xml is not None:
        save(xml, junit(found))
    if html is not None:
        await _write_pages(found, html, opened, with_old=not isinstance(old, Evaluation))
    if not (passes := found.meets(least)):
        all_scored = found.passed + found.failed == found.total
        why = "" if all_scored else " An attempt that was not scored counts as not passed."
        output.tell(f"Below --min {least:g}.{why}", "red")
    return 0 if passes else 1


def _other(path: str, given: AgentSource) -> "Agent[Any] | Evaluation":
    """The options hold for it too, except where its file says otherwise."""
    if results := saved(Path(path)):
        return results
    own = stated(path).keys() - {"limits"}
    own |= {"base_url"} if "model" in own and "model" in given.options else set()
    return options.load(
        AgentSource(path, {key: each for key, each in given.options.items() if key not in own})
    )


def _progress() -> Callable[[int, int], None]:
    told = time.monotonic()

    def tell(ended: int, total: int) -> None:
        nonlocal told
        if time.monotonic() - told >= _EVERY:
            told = time.monotonic()
            output.tell(f"{ended:,} of {words.count(total, 'run')} ended.", "dim")

    return tell


def _lines(found: Evaluation) -> Iterator[Line]:
    for case in found.cases:
        judged = dict.fromkeys(each.judge for each in case.attempts if each.status == "passed" and each.judge)
        if told := [*case.reasons, *(f"The judge: {shorten(each, 300)}" for each in judged)][:_MOST_REASONS]:
            run = next(each.run for each in case.attempts if each.status == case.status)
            if run is not None:
                yield [Span(case.name, "bold"), dim(f" · {case.place} · run {run}")]
                yield from (line for each in told for line in block(each, lead=["  "]))
                yield []
    repeated = found.total > len(found.cases)
    heads = ["CASE", "RESULT", ">PASSED", *["95% INTERVAL"] * repeated, ">TOKENS", ">COST"]
    rows: list[Line] = []
    for case, old in found.rows():
        row: list[Span | str] = [
            shorten(case.name, 60),
            Span(case.status, _STYLES.get(case.status, "yellow")),
        ]
        row += [case.score, *[percents(case.interval)] * repeated, *_spent(case)]
        if found.against:
            row += [old.score, *_spent(old)] if old else ["-"] * 3
        rows.append(row)
    yield from table(heads + [">OLD PASSED", ">OLD TOKENS", ">OLD COST"] * bool(found.against), rows)
    yield []
    yield from ([line] for line in found.summary())


def _spent(case: CaseResult) -> list[str]:
    return [f"{case.usage.tokens:,}", words.money(case.usage.cost) or "-"]


async def _write_pages(found: Evaluation, path: Path, store: Store, *, with_old: bool) -> None:
    """Each run's page is a file in a folder beside it, so that a CI service can keep them all."""
    from treadle.server.console.page import standalone, to_share

    cases = [*found.cases, *(found.against.cases if found.against and with_old else ())]
    runs = {each.run for case in cases for each in case.attempts if each.run}
    os.makedirs(folder := path.with_name(f"{path.stem}-runs"), exist_ok=True)
    for run in runs:
        save(folder / f"{run}.html", standalone(await store.journals(run)).encode())
    values = {"found": found, "runs": runs, "folder": folder.name, "percents": percents}
    save(path, to_share("eval.html", values).encode())
