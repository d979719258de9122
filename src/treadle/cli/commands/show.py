"""`treadle show`."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from treadle.cli import options
from treadle.cli.load_run import journals_of
from treadle.cli.signals import in_loop
from treadle.cli.terminal import output, words
from treadle.cli.terminal.event_lines import transcript
from treadle.cli.terminal.outcome import ending
from treadle.cli.terminal.styled import Line, Span, dim, table
from treadle.core import events as e
from treadle.core.outcomes import Waiting
from treadle.core.state import last_setup
from treadle.core.summary import Summary, report
from treadle.replay.raw_request import no_turn, request_of
from treadle.service.idle import Idle, why_idle
from treadle.stores import open_store
from treadle.transcript.context_usage import SHARES, TurnUsage, usage_by_turn
from treadle.transcript.projection import Turn, project
from treadle.transcript.summaries import by_parent, summaries_of


@click.command()
@click.argument("run")
@click.option("--events", is_flag=True, help="Print the journal as JSON Lines.")
@click.option("--turn", type=options.COUNT, metavar="N", help="Show this turn alone.")
@click.option("--raw", is_flag=True, help="With --turn: print that turn's request as it was sent.")
@click.option("--context", is_flag=True, help="Show where the context went, turn by turn.")
@click.option("--full", is_flag=True, help="Show long results whole.")
@click.option("--html", is_flag=True, help="Print the run's page, as one HTML file to share.")
@options.store_option
@options.json_option
@in_loop
async def show(
    run: str,
    events: bool,
    turn: int | None,
    raw: bool,
    context: bool,
    full: bool,
    html: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """Show a run's transcript and its sub-agents. RUN is an id, or a file that `treadle export` wrote."""
    if events + context + (turn is not None) > 1:
        raise click.UsageError("Give only one of --events, --turn and --context.")
    if html and (events or context or as_json or turn is not None):
        raise click.UsageError("--html goes without --events, --turn, --context and --json.")
    if raw and turn is None:
        raise click.UsageError("--raw needs --turn N.")
    journals = await journals_of(run, store)
    journal = next(iter(journals.values()))
    if html:
        from treadle.server.console.page import standalone

        output.write(standalone(journals))
    elif turn is not None and raw:
        output.write(request_of(journal, turn).decode() + "\n" * output.is_terminal(output.stdout()))
    elif turn is not None and as_json:
        output.write_json(journal[_span(journal, turn)])
    elif turn is not None:
        output.write_lines(transcript(journal, full, _span(journal, turn)))
    elif events:
        output.write_json(*journal)
    elif context and as_json:
        output.write_json([_entry_json(entry) for entry in usage_by_turn(journal)])
    elif context:
        output.write_lines(_context(usage_by_turn(journal)))
    elif as_json:
        summary, *below = summaries_of(journals)
        output.write_json(report(summary) | {"descendants": [report(each) for each in below]})
    else:
        summaries = summaries_of(journals)
        summary, idle, agent = summaries[0], None, summaries[0].agent
        if not os.path.isfile(run):
            opened = open_store(store)
            idle, agent = await why_idle(summary, opened), (await opened.summary(summary.root)).agent
            if idle == "paused" and isinstance(outcome := summary.outcome, Waiting):  # some may be decided
                requests = tuple(await opened.still_open(outcome.requests))
                summary = replace(summary, outcome=replace(outcome, requests=requests))
        output.write_lines([*_page(journal, summaries, full, idle), *ending(summary, idle, agent)])


def _page(journal: Sequence[e.Event], summaries: Sequence[Summary], full: bool, idle: Idle) -> Iterator[Line]:
    summary = summaries[0]
    models = last_setup(journal).models
    parent = f"sub-agent of {summary.parent}" if summary.parent else ""
    facts = words.dotted(
        summary.agent, ", ".join(models), words.moment(summary.created), parent, "dry run" * summary.dry_run
    )
    yield [Span(f"run {summary.run}", "bold"), dim(f" · {facts}")]
    yield from transcript(journal, full)
    if len(summaries) > 1:
        yield []
        heads = ["AGENT", "RUN", "OUTCOME", ">TURNS", ">TOKENS", ">COST", ">TIME"]
        yield from table(heads, _tree(summaries, idle))
    yield []


def _tree(summaries: Sequence[Summary], idle: Idle) -> Iterator[Line]:
    children = by_parent(summaries)

    def rows(node: Summary, branch: str, trunk: str) -> Iterator[Line]:
        spent = f"{node.turns:,}", f"{node.usage.tokens:,}", words.money(node.usage.cost) or "-"
        yield [
            f"{branch}{node.agent}",
            node.run,
            words.status(node.outcome, idle),
            *spent,
            words.span_of(node.elapsed),
        ]
        for child in children[node.run]:
            last = child is children[node.run][-1]
            yield from rows(child, trunk + ("└─ " if last else "├─ "), trunk + ("   " if last else "│  "))

    return rows(summaries[0], "", "")


def _span(journal: Sequence[e.Event], turn: int) -> slice:
    """From this turn's reply up to the next."""
    starts = [each.seq - 1 for each in project(journal) if isinstance(each, Turn) and each.reply]
    if turn > len(starts):
        raise no_turn(turn, len(starts))
    return slice(starts[turn - 1], starts[turn] if turn < len(starts) else None)


def _entry_json(entry: TurnUsage) -> dict[str, Any]:
    return msgspec.structs.asdict(entry) | {
        "usage": msgspec.structs.asdict(entry.usage),
        "total": entry.total,
    }


def _context(entries: Sequence[TurnUsage]) -> list[Line]:
    def row(entry: TurnUsage) -> Line:
        shares = [f"{getattr(entry, share):,}" for share in SHARES]
        cached = f"{entry.usage.cache_read_tokens:,}"
        used = f"{entry.total / entry.window:.0%}" if entry.window else "-"
        note = Span("compacted" if entry.compacted else "", "yellow")
        return [str(entry.turn), *shares, Span(f"{entry.total:,}", "bold"), cached, used, note]

    heads = [f">{name.upper()}" for name in ("turn", *SHARES, "total", "cached", "window")]
    legend = "Tokens in each turn's request. The shares of the total are estimates."
    return [*table([*heads, ""], map(row, entries)), [], [dim(legend)]]
