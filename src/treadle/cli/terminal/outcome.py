"""How a command that drove a run ends: the answer or the JSON, why it stopped, and how to go on."""

import json
from typing import Any

import click

from treadle.cli.terminal import output, requests, words
from treadle.cli.terminal.output import command_line
from treadle.cli.terminal.styled import Line, Span, block, dim
from treadle.core.outcomes import Cancelled, Done, Failed, Incomplete, Limited, Outcome, Waiting
from treadle.core.summary import Summary, report
from treadle.core.truncation import shorten
from treadle.service.idle import Idle
from treadle.transcript.delays import delay_of

_MOST_PLANNED = 50
_RAISE = {
    "turns": "--max-turns N",
    "tokens": "--max-tokens N",
    "cost": "--max-cost N",
    "time": "--max-time T",
}


def conclude(summary: Summary, as_json: bool, quiet: bool = False) -> int:
    """Returns the exit code."""
    outcome = summary.outcome
    if as_json:
        output.write_json(report(summary))
    elif isinstance(outcome, Done):
        output.write(_answer(outcome))
    if summary.dry_run or not (quiet and isinstance(outcome, Done)):
        output.tell_lines(ending(summary))
    if click.get_current_context().params.get("store") == ":memory:" and not isinstance(outcome, Done):
        output.tell(
            "The store is :memory:, so this run ends with the process. Use a file to go on later.", "yellow"
        )
    return exit_code(summary)


def exit_code(summary: Summary) -> int:
    return (summary.outcome or Waiting).exit_code


def _answer(done: Done[Any]) -> str:
    text = done.output if isinstance(done.output, str) else output.to_json(done.output)
    return text if text.endswith("\n") else f"{text}\n"


def ending(summary: Summary, idle: Idle = None, root_agent: str = "") -> list[Line]:
    outcome, facts = summary.outcome, f" · {words.totals(summary)} · run {summary.run}"
    lines: list[Line] = [*_plan(summary), [words.status(outcome, idle, summary.dry_run), dim(facts)]]
    delay = delay_of(summary, idle, root_agent or summary.agent, words.exact_moment)
    if delay and idle != "no driver":  # the command to go on with says it all
        lines += block(str(delay))
    if isinstance(outcome, Waiting):
        for request in outcome.requests:
            lines += [[], *requests.with_commands(request)]
    elif isinstance(outcome, Done):
        lines += requests.attached(summary.run, outcome.attachments)
    elif outcome is not None:
        lines += block(outcome.detail)
    if command := _next_command(outcome, idle, summary.root):
        lines.append([dim("To go on: "), Span(command, "bold")])
    return lines


def _plan(summary: Summary) -> list[Line]:
    outcome = summary.outcome
    if outcome is None or not (summary.dry_run or outcome.withheld):
        return []
    lines: list[Line] = [[Span(f"Dry run: {words.count(len(outcome.withheld), 'call')} withheld.", "bold")]]
    for call in outcome.withheld[:_MOST_PLANNED]:
        where = f" in {call.agent}" if call.agent != summary.agent else ""
        asks = f" · needs approval, by {call.asked_by}" if call.needs_approval else ""
        arguments = shorten(json.dumps(call.arguments, ensure_ascii=False), 200)
        lines.append([Span(f"  {call.tool}", "cyan"), f" {arguments}", dim(where), Span(asks, "yellow")])
        lines += [[dim("    ┆ "), *line] for line in requests.diff(call.preview) if call.preview]
    if rest := outcome.withheld[_MOST_PLANNED:]:
        lines.append([dim(f"  … and {len(rest):,} more, which --json lists")])
    return lines


def _next_command(outcome: Outcome[Any] | None, idle: Idle, run: str) -> str | None:
    match outcome:
        case None if idle in ("no driver", "stranded"):
            return command_line("resume", run)
        case Limited(reason) if reason in _RAISE:
            return command_line("resume", run, _RAISE[reason])
        case Failed() | Cancelled() | Limited():
            return command_line("resume", run)
        case Incomplete():
            return command_line("send", run, "TEXT")
    return None
