"""Commands on a whole store: `treadle runs`, `delete`, `prune` and `copy`."""

import shutil
import time
from typing import get_args

import click

from treadle.cli import options
from treadle.cli.signals import in_loop
from treadle.cli.terminal import output, words
from treadle.cli.terminal.styled import Line, Span, dim, render, table, width
from treadle.core.errors import NotFound
from treadle.core.outcomes import Waiting
from treadle.core.ports.store import OutcomeName, Query
from treadle.core.summary import Summary, report
from treadle.core.truncation import shorten
from treadle.service.idle import why_idle
from treadle.stores import copy_store, open_store
from treadle.stores.maintenance import Reason
from treadle.stores.store import SqlStore

_KEPT: dict[Reason, str] = {
    "waiting": "waiting for a person, a time or an event",
    "unfinished": "with work still to do",
    "recent": "with a sub-agent that changed lately",
    "undelivered": "with an answer or a notification still to deliver",
}
_NAMED = 10  # runs, for each reason


@click.command()
@click.option("--search", metavar="TEXT", help="Runs that hold all of these words, sub-agents included.")
@click.option("--agent", metavar="NAME", help="Runs of this agent.")
@click.option(
    "--outcome",
    type=click.Choice(get_args(OutcomeName), case_sensitive=False),
    help="Runs with this outcome.",
)
@click.option(
    "--since",
    type=options.when,
    metavar="WHEN",
    help="Started at or after this: 2026-03-14, or 2d for two days ago.",
)
@click.option("--until", type=options.when, metavar="WHEN", help="Started before this.")
@options.label_option("Runs with this label.")
@options.page_options
@options.store_option
@options.json_option
@in_loop
async def runs(
    search: str | None,
    agent: str | None,
    outcome: str | None,
    since: float | None,
    until: float | None,
    labels: dict[str, str],
    limit: int | None,
    offset: int,
    store: str | None,
    as_json: bool,
) -> None:
    """List runs, newest first."""
    opened, most = open_store(store), options.page_size(limit, as_json)
    found = await opened.runs(Query(agent, outcome, search, since, until, most + 1, offset, labels))
    if as_json:
        output.write_json([report(summary) for summary in found[:most]])
    elif found:
        output.write_lines(await _listing(found[:most], opened))
    elif any((search, agent, outcome, since, until, labels, offset)):
        output.tell("No run matches.")
    else:
        output.tell("There are no runs yet. Start one: treadle run PROMPT")
    options.tell_if_more(found, most, offset)


async def _listing(found: list[Summary], store: SqlStore) -> list[Line]:
    rows: list[Line] = []
    for each in found:
        status = words.status(each.outcome, idle := await why_idle(each, store), each.dry_run)
        wakes = each.outcome.until if isinstance(each.outcome, Waiting) else each.retry_at
        if wakes is not None and idle != "paused":
            status = Span(f"{status.text}, until {words.moment(wakes)}", "yellow")
        spent = f"{each.turns:,}", f"{each.usage.tokens:,}", words.money(each.usage.cost)
        rows.append([each.run, dim(words.moment(each.created)), each.agent, status, *spent])
    heads = ["RUN", "STARTED", "AGENT", "OUTCOME", ">TURNS", ">TOKENS", ">COST"]
    shown = len(heads) if any(each.usage.cost for each in found) else -1
    lines = table(heads[:shown], [row[:shown] for row in rows])
    columns = shutil.get_terminal_size().columns if output.is_terminal(output.stdout()) else 1000
    if (room := columns - width(render(lines[0], False)) - 2) < 10:
        return lines
    titles = [shorten(each.title, room) for each in found]
    return table(
        [*heads[:shown], "PROMPT"], [[*row[:shown], title] for row, title in zip(rows, titles, strict=True)]
    )


@click.command()
@click.argument("ids", metavar="[RUN]...", nargs=-1)
@options.label_option("Every run with this label.")
@options.store_option
@options.json_option
@in_loop
async def delete(ids: tuple[str, ...], labels: dict[str, str], store: str | None, as_json: bool) -> None:
    """Delete runs with their sub-agents, requests, deliveries and workspaces. This cannot be undone.

    A live run is cancelled first. The notes of the memory tool stay.
    """
    from treadle.runtime.runs import Runs

    if bool(ids) == bool(labels):
        raise click.UsageError("Name the runs to delete, or give --label, but not both.")
    opened = Runs(store)
    try:
        deleted = await opened.delete(*[(await opened.get(each)).run for each in ids], labels=labels or None)
    except NotFound:
        await opened.store.wipe()  # trying again finishes a delete that was cut short, though its run is gone
        raise
    if as_json:
        output.write_json({"deleted": deleted})
    output.tell(f"Deleted {words.count(len(deleted), 'run')}.")


@click.command()
@click.option(
    "--older-than", "age", type=options.duration, default="30d", show_default=True, metavar="DURATION",
    help="Delete runs that last changed longer ago than this.",
)  # fmt: skip
@click.option("--dry-run", is_flag=True, help="List them, and delete nothing.")
@click.option("--dismiss", multiple=True, metavar="RUN", help="First give up this run's unsent deliveries.")
@options.store_option
@options.json_option
@in_loop
async def prune(
    age: float, dry_run: bool, dismiss: tuple[str, ...], store: str | None, as_json: bool
) -> None:
    """Delete old runs with their sub-agents, and free the space.

    A run stays if it is unfinished or waiting, or its answer is not delivered.
    """
    if dismiss and dry_run:
        raise click.UsageError("--dismiss changes the store, so it cannot go with --dry-run.")
    opened, before = open_store(store), time.time() - age
    for run in [(await opened.summary(each)).root for each in dismiss]:
        given_up = await opened.dismiss(run)
        output.tell(f"Dismissed {words.count(given_up, 'message')} of run {run}.")
    pruned, kept = await opened.prune(before, dry_run=dry_run), await opened.kept(before)
    if not dry_run:
        from treadle.runtime import workspaces
        from treadle.runtime.context import TreeContext

        await workspaces.remove_expired(TreeContext(opened))
    if as_json:
        output.write_json({"pruned": pruned, "kept": kept, "dry_run": dry_run})
    elif dry_run:
        output.write_lines([run] for run in pruned)
    output.tell(f"{'Would delete' if dry_run else 'Deleted'} {words.count(len(pruned), 'run')}.")
    for reason, why in _KEPT.items():
        if those := [run for run in kept if kept[run] == reason]:
            named = ", ".join(those[:_NAMED]) + (" and more (see --json)" if those[_NAMED:] else "")
            output.tell(f"Kept {words.count(len(those), 'run')} {why}: {named}.")
    if "undelivered" in kept.values():
        output.tell(
            "A service delivers them; retry the failed ones in its console. To give one up: "
            + output.command_line("prune", "--dismiss", "RUN")
        )


@click.command()
@click.argument("target", metavar="PATH|URL")
@options.store_option
@options.json_option
@in_loop
async def copy(target: str, store: str | None, as_json: bool) -> None:
    """Copy the store into another, such as a SQLite file into PostgreSQL. It can be repeated."""
    if not target.strip():
        raise click.UsageError("Name the store to copy into.")
    copied = await copy_store(store, target)
    if as_json:
        output.write_json({"copied": copied})
    output.tell(f"Copied {words.count(copied, 'run')}.")
