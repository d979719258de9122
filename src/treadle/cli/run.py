"""`treadle run`."""

from pathlib import Path

import click

from treadle.cli import keyboard, options
from treadle.cli.driving import drive
from treadle.cli.outcome import conclude
from treadle.cli.progress import display
from treadle.cli.signals import in_loop
from treadle.core.setup import Origin


@click.command()
@click.argument("prompt")
@options.agent_options
@options.attach_option
@options.store_option
@options.json_option
@options.quiet_option
@in_loop
async def run(
    prompt: str, given: Origin, attach: tuple[str, ...], store: str | None, as_json: bool, quiet: bool
) -> int:
    """Give an agent a task, and print its answer. PROMPT "-" reads standard input."""
    agent = options.load(given)
    pieces = [await keyboard.text_of(prompt), *map(Path, attach)]
    summary = await drive(lambda how: agent.run(pieces, **how), store, display(quiet))
    return conclude(summary, as_json, quiet)
