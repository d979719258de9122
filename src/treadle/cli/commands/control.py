"""`treadle resume`, `send` and `cancel`, and going on after a decision."""

import asyncio
from contextlib import suppress
from pathlib import Path

import click

from treadle.cli import options
from treadle.cli.load_run import Recorded, recorded
from treadle.cli.runner import display_for, drive
from treadle.cli.signals import in_loop
from treadle.cli.terminal import keyboard, output, words
from treadle.cli.terminal.outcome import conclude, ending, exit_code
from treadle.core.apply import fold
from treadle.core.errors import ConfigError, RunBusy, TreadleError
from treadle.core.events import Event, Said
from treadle.core.messages import Content
from treadle.core.outcomes import Cancelled, Done, Waiting
from treadle.core.setup import AgentSource
from treadle.core.state import last_setup
from treadle.core.summary import Summary, report
from treadle.runtime import launch
from treadle.runtime.context import TreeContext
from treadle.runtime.prompts import content_of
from treadle.runtime.runs import Runs
from treadle.service.idle import is_paused, why_idle
from treadle.stores import open_store
from treadle.stores.store import SqlStore
from treadle.transcript.delays import pause_of


@click.command()
@click.argument("run", required=False)
@click.option("--failed", is_flag=True, help="Every run that failed. A service takes those of its agents.")
@click.option(
    "--since",
    type=options.when,
    metavar="WHEN",
    help="With --failed: failed at or after this. 2026-03-14, or 2h for two hours ago.",
)
@options.agent_options
@options.driving_options
@in_loop
async def resume(
    run: str | None,
    failed: bool,
    since: float | None,
    given: AgentSource,
    store: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Go on with a run after a crash, a decision or a cancel, or with a higher limit.

    The options override those that the run was started with.
    """
    if failed == (run is not None) or (since is not None and not failed):
        raise click.UsageError("Name one run, or give --failed. Only that takes --since.")
    if run is None:
        return await _resume_failed(since, given, store, as_json, quiet)
    found = await recorded(run, store, given)
    summary = await open_store(store).summary(found.start.run)
    if found.origin is None and isinstance(summary.outcome, Done):
        return conclude(summary, as_json, quiet)
    needs_its_program = (found.origin is None or summary.deps is not None) and given == AgentSource()
    has_ended = not isinstance(summary.outcome, Waiting | Done | None)
    if needs_its_program and has_ended and await open_store(store).is_served(summary.agent):
        from treadle.service import steering

        await steering.reopen(launch.new_tree({"store": store}), summary.run)
        return await continue_run(found, "The resume", store, as_json, quiet)
    return await _resume(found, store, as_json, quiet)


async def _resume_failed(
    since: float | None, given: AgentSource, store: str | None, as_json: bool, quiet: bool
) -> int:
    """One that cannot go on holds up no other. Exits 1 unless each is done, waiting or handed on."""
    from treadle.service import steering

    opened, tree, task = open_store(store), launch.new_tree({"store": store}), asyncio.current_task()
    failed = await steering.failed_since(opened, since, options.load(given).name if given.file else None)
    after, code = [], 0
    for each in failed:
        try:
            if await opened.is_served(each.agent) or await is_paused(each, opened):
                await steering.reopen(tree, each.run)
                summary = await opened.summary(each.run)
                output.tell_lines(ending(summary, await why_idle(summary, opened)))
            else:
                summary = await _driven(await recorded(each.run, store, given), store, quiet)
                output.tell_lines(ending(summary))
                code |= not isinstance(summary.outcome, Done | Waiting)
            after.append(report(summary))
        except TreadleError as error:
            output.error(f"Run {each.run} was not resumed. {error}")
            code = 1
        if task is not None and task.cancelling():
            return Cancelled.exit_code
    if as_json:
        output.write_json(after)
    output.tell(f"Resumed {len(after):,} of {words.count(len(failed), 'failed run')}.")
    return code


@click.command()
@click.argument("run")
@click.argument("text")
@options.agent_options
@options.attach_option
@options.driving_options
@in_loop
async def send(
    run: str,
    text: str,
    given: AgentSource,
    attach: tuple[str, ...],
    store: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Send a message to a run. One that has ended goes on, and a live one hears it at its next turn.

    TEXT "-" reads standard input.
    """
    content = content_of([await keyboard.text_of(text), *map(Path, attach)])
    found = await recorded(run, store, given)
    tree, root = launch.new_tree({"store": store}), found.start.run
    if (
        found.origin is None
        or await open_store(store).is_served(found.start.agent)
        or await tree.store.driven(root)
    ):
        await tree.store.post({root: tree.scrub(await _for_another_driver(tree, found, content))})
    else:
        await launch.post(tree, found.agent.spec, root, content)
    code = await continue_run(found, "The message", store, as_json, quiet)
    if code == Waiting.exit_code and (state := fold(await tree.store.events(root))).conversation.pending:
        when_heard = (
            "once these requests are settled"
            if getattr(state.outcome, "requests", ())
            else "when the wait is over"
        )
        output.tell(f"The message is recorded. The model will hear it {when_heard}.")
    return code


async def _for_another_driver(tree: TreeContext, found: Recorded, content: tuple[Content, ...]) -> Event:
    """This process needs the agent only for its secrets and its middleware."""
    run, screened = found.start.run, last_setup(await tree.store.events(found.start.run)).screened
    summary, agent = await tree.store.summary(run), None
    with suppress(*[] if screened else [ConfigError]):
        if found.origin is not None and not (screened and summary.deps):
            agent = options.load(found.origin, lenient=True)
    if agent is not None:
        launch.check_message(agent.spec, summary)
        return await launch.message(tree, agent.spec, found.start, content)
    if screened:
        raise ConfigError(
            f"Run {run} has middleware that must see each message, and only its program has that. "
            f"Send it from there: await agent.send({run!r}, ...)."
        )
    return Said(content)


@click.command()
@click.argument("run")
@options.store_option
@options.json_option
@in_loop
async def cancel(run: str, store: str | None, as_json: bool) -> int:
    """Stop a run and its sub-agents, whether it is live or waiting. It can be resumed later."""
    runs = Runs(store)
    before = await runs.get((await runs.get(run)).root)
    after = await runs.cancel(run, by=keyboard.user())
    if as_json:
        output.write_json(report(after))
    if after.outcome is None or isinstance(after.outcome, Waiting):
        output.tell(f"The cancel is recorded, but the driver of run {after.run} has not stopped yet.")
        return 1
    if after.outcome == before.outcome or not isinstance(after.outcome, Cancelled):
        output.tell(f"Run {after.run} had already ended: {after.outcome.name}.")
    else:
        output.tell_lines(ending(after))
    return 0


async def continue_run(found: Recorded, what: str, store: str | None, as_json: bool, quiet: bool) -> int:
    """The run has mail. Drive it, unless that is for someone else to do."""
    opened, run = open_store(store), found.start.run

    async def left(news: str) -> Summary:
        summary = await opened.summary(run)
        output.tell(f"{what} is recorded. {news}")
        if as_json:
            output.write_json(report(summary))
        return summary

    if await is_paused(found.start, opened) and not await opened.driven(run):
        await left(str(pause_of(found.start.agent)))
        return 0
    if await opened.is_served(found.start.agent):
        await left(f"The service that runs {found.start.agent} will go on with run {run}.")
        return 0
    if not await opened.driven(run):
        if found.origin is None:
            return exit_code(await left(found.only_in_python()))
        try:
            return await _resume(found, store, as_json, quiet)
        except RunBusy:
            pass
        except ConfigError as error:
            then = output.command_line("resume", run)
            raise ConfigError(f"{error}\n{what} is recorded. Put that right, then: {then}") from None
    await left(f"Run {run} is live, and its driver will take it from here.")
    return 0


async def _resume(found: Recorded, store: str | None, as_json: bool, quiet: bool) -> int:
    summary = await _driven(found, store, quiet)
    code = conclude(summary, as_json, quiet)
    if isinstance(summary.outcome, Done) and await _awaits_a_service(found, open_store(store)):
        output.tell(f"No service is running {summary.agent}. One will deliver this when it starts.", "yellow")
    return code


async def _awaits_a_service(found: Recorded, store: SqlStore) -> bool:
    start = found.start
    delivers = found.agent.spec.service.deliver and "trigger" in start.labels and not start.dry_run
    return bool(delivers) and not await store.is_served(start.agent)


async def _driven(found: Recorded, store: str | None, quiet: bool) -> Summary:
    agent, run, shown = found.agent, found.start.run, display_for(quiet)
    shown.load_history(found.journals)
    return await drive(lambda how: agent.resume(run, **how), store, shown, run)
