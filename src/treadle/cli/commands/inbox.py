"""`treadle inbox`."""

import click

from treadle.cli import options
from treadle.cli.signals import in_loop
from treadle.cli.terminal import output, requests
from treadle.core.summary import report_request
from treadle.stores import open_store


@click.command()
@options.page_options
@options.store_option
@options.json_option
@in_loop
async def inbox(limit: int | None, offset: int, store: str | None, as_json: bool) -> None:
    """List the open requests of all runs, oldest first."""
    most = options.page_size(limit, as_json)
    found = await open_store(store).inbox(most + 1, offset)
    if as_json:
        output.write_json([report_request(request) for request in found[:most]])
    elif not found:
        output.tell("Nothing is waiting for you.")
    else:
        lines = [line for request in found[:most] for line in ([], *requests.with_commands(request))]
        output.write_lines(lines[1:])
    if len(found) > most:
        output.tell(f"There are more: add --offset {offset + most}.", "dim")
