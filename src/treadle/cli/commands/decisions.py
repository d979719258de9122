"""`treadle inbox`, `approve`, `deny`, `answer` and `review`."""

from contextlib import suppress
from typing import Literal

import click

from treadle.cli import options
from treadle.cli.commands.control import continue_run
from treadle.cli.load_run import recorded
from treadle.cli.signals import in_loop
from treadle.cli.terminal import keyboard, output, requests
from treadle.core import edits
from treadle.core.errors import ConfigError, NotFound
from treadle.core.outcomes import VERBS, Decision, Request
from treadle.core.setup import AgentSource
from treadle.core.summary import report_request
from treadle.runtime.runs import Runs
from treadle.stores import open_store


@click.command()
@options.page_options
@options.store_option
@options.json_option
@in_loop
async def inbox(limit: int | None, offset: int, store: str | None, as_json: bool) -> None:
    """List the open requests of all runs, oldest first."""
    opened, most = open_store(store), options.page_size(limit, as_json)
    found = await opened.inbox(most + 1, offset)
    if as_json:
        output.write_json([report_request(request) for request in found[:most]])
    elif not found:
        output.tell(f"Nothing is waiting for you. The store is {opened.database.name}.")
    else:
        lines = [line for request in found[:most] for line in ([], *requests.with_commands(request))]
        output.write_lines(lines[1:])
    options.tell_if_more(found, most, offset)


@click.command()
@click.argument("request")
@click.option("--always", is_flag=True, help="Allow this tool for the rest of the run.")
@click.option(
    "--set", "changes", multiple=True, callback=options.pairs, metavar="NAME=JSON",
    help="Edit the call: replace an argument. Text needs no quotes.",
)  # fmt: skip
@click.option("--unset", multiple=True, metavar="NAME", help="Edit the call: leave an argument out.")
@options.decision_options
@in_loop
async def approve(
    request: str,
    always: bool,
    changes: dict[str, str],
    unset: tuple[str, ...],
    file: str | None,
    store: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Let a call run, or an uncertain one run again, and go on with its run.

    REQUEST is an id that `treadle inbox` shows, or its first four characters.
    """
    found = await _find(request, store)
    arguments = {name: edits.value_of(found, name, typed) for name, typed in changes.items()}
    decision = Decision("approve", by=keyboard.user(), always=always, arguments=arguments, unset=unset)
    return await _decide(found.id, decision, file, store, as_json, quiet)


@click.command()
@click.argument("request")
@click.option("--reason", default="", metavar="TEXT", help="Why not. The model is told.")
@options.decision_options
@in_loop
async def deny(
    request: str, reason: str, file: str | None, store: str | None, as_json: bool, quiet: bool
) -> int:
    """Refuse a call or a question, and go on with its run."""
    return await _decide(request, Decision("deny", reason, keyboard.user()), file, store, as_json, quiet)


@click.command()
@click.argument("request")
@click.argument("text")
@options.decision_options
@in_loop
async def answer(
    request: str, text: str, file: str | None, store: str | None, as_json: bool, quiet: bool
) -> int:
    """Answer an agent's question, and go on with its run. TEXT "-" reads standard input."""
    if not (text := (await keyboard.text_of(text)).strip()):
        raise ConfigError(f"The answer is empty. To give none: {output.command_line('deny', request)}")
    return await _decide(request, Decision("answer", text, keyboard.user()), file, store, as_json, quiet)


@click.command()
@click.argument("request")
@click.argument("verb", type=click.Choice(VERBS["review"], case_sensitive=False))
@click.option("--note", default="", metavar="TEXT", help="Why. With retry, it is the model's feedback.")
@click.option("--to", metavar="NAME", help="The reviewer to escalate to.")
@click.option("--answer", metavar="TEXT", help='With approve, a corrected answer. "-" reads standard input.')
@options.decision_options
@in_loop
async def review(
    request: str,
    verb: Literal["approve", "reject", "retry", "escalate"],
    note: str,
    to: str | None,
    answer: str | None,
    file: str | None,
    store: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Decide the review of an answer, and go on with its run.

    retry sends the answer back to the model with your note, and escalate hands it to another reviewer.
    """
    if to is not None and verb != "escalate":
        raise click.UsageError("--to goes with escalate.")
    if (found := await _find(request, store)).kind != "review":
        takes = " or ".join(f"`treadle {each}`" for each in VERBS[found.kind])
        raise ConfigError(f"Request {found.id} is of kind '{found.kind}', not a review. Use {takes}.")
    decision = Decision(verb, note, keyboard.user(), to=to, answer=answer and await keyboard.text_of(answer))
    return await _decide(found.id, decision, file, store, as_json, quiet)


async def _find(request: str, store: str | None) -> Request:
    """The inbox shows a run's id beside each request's, so one is easily taken for the other."""
    opened = open_store(store)
    try:
        return await opened.request(request)
    except NotFound as error:
        message = f"{error} The store is {opened.database.name}."
    with suppress(NotFound):
        if ids := [each.id for each in (await opened.summary(request)).requests]:
            message = f"{request} is a run. Give the id of its request: {', '.join(ids[:5])}."
    raise NotFound(message)


async def _decide(
    request: str, decision: Decision, file: str | None, store: str | None, as_json: bool, quiet: bool
) -> int:
    runs = Runs(store)
    settled = await _find(request, store)
    root = await runs.decide(settled.id, decision)
    if not keyboard.is_reviewer(settled):  # whoever can open the store could change it anyway
        instead = f"Your decision is recorded in their place, as {decision.by or 'a person'}'s."
        output.tell(f"This review was escalated to {settled.reviewer}. {instead}", "yellow")
    code = await continue_run(
        await recorded(root, store, AgentSource(file)), "The decision", store, as_json, quiet
    )
    if settled.kind == "approval" and any(
        (each.kind, each.call) == (settled.kind, settled.call) and each.id != settled.id
        for each in (await runs.get(settled.run)).requests
    ):
        output.tell("This call is asked about again: its tool, or what it would change, is not as it was.")
    return code
