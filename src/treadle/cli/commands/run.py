"""`treadle run`."""

import os
from contextlib import AsyncExitStack
from pathlib import Path

import click

from treadle.cli import mcp_prompts, options
from treadle.cli.runner import display_for, drive
from treadle.cli.signals import in_loop
from treadle.cli.terminal import keyboard, output
from treadle.cli.terminal.outcome import conclude
from treadle.core.labels import refuse_own
from treadle.core.setup import AgentSource
from treadle.runtime.batches import BatchOptions
from treadle.runtime.holding import held
from treadle.runtime.prompts import Piece


@click.command()
@click.argument("prompt")
@options.agent_options
@options.dry_run_option
@options.attach_option
@options.label_option("A label to find the run by.")
@click.option("--each", metavar="ROWS", help="One run for each row of this CSV or JSON Lines file.")
@click.option(
    "--concurrency", type=options.COUNT, metavar="N", help="With --each: rows at once. 8 by default."
)
@click.option("--batch", metavar="NAME", help="With --each: the batch to go on with, or a new name.")
@options.driving_options
@in_loop
async def run(
    prompt: str,
    given: AgentSource,
    dry_run: bool,
    attach: tuple[str, ...],
    labels: dict[str, str],
    each: str | None,
    concurrency: int | None,
    batch: str | None,
    store: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Give an agent a task, and print its answer.

    PROMPT "-" reads standard input, and "/SERVER__PROMPT name=value" is an MCP server's prompt.

    With --each, PROMPT has columns in braces, as in "Greet {name}", and each row prints a JSON object.
    --max-cost, --max-tokens and --max-time then hold for all the rows together.
    """
    refuse_own(labels)
    if each is not None:
        from treadle.cli.commands.each import run_each

        if each == prompt == "-":
            raise click.UsageError("Standard input can hold the rows or the prompt, but not both.")
        text = await keyboard.text_of(prompt)
        how: BatchOptions = {"store": store, "labels": labels, "dry_run": dry_run}
        return await run_each(each, text, attach, given, concurrency or 8, batch, how, quiet)
    if concurrency or batch:
        raise click.UsageError("--concurrency and --batch go with --each.")
    if given.file is None and prompt.lower().endswith(".md") and os.path.isfile(prompt):
        output.warn(f"The prompt is only the name {prompt}. To run that agent, put -a before it.")
    agent = options.load(given)
    options.enter(agent.spec.workspace)
    async with AsyncExitStack() as stack:
        pieces: list[Piece] = []
        if agent.mcp is not None and mcp_prompts.names_a_prompt(prompt):
            pieces += await mcp_prompts.filled(await stack.enter_async_context(held(agent.spec)), prompt)
        else:
            pieces.append(await keyboard.text_of(prompt))
        pieces += map(Path, attach)
        summary = await drive(
            lambda more: agent.run(pieces, labels=labels, dry_run=dry_run, **more), store, display_for(quiet)
        )
    return conclude(summary, as_json, quiet)
