"""`treadle pause`, `unpause`, `trigger` and `reload`. They reach the services through their store."""

import os
import shlex

import click

from treadle.cli import options
from treadle.cli.signals import in_loop
from treadle.cli.terminal import output
from treadle.core.errors import NotFound
from treadle.core.setup import AgentSource
from treadle.stores import open_store
from treadle.transcript.delays import pause_of
from treadle.util.text import suggest

_which = options.together(
    click.argument("agent", required=False),
    click.option("--all", "every", is_flag=True, help="Every agent, also those that are first served later."),
    options.store_option,
    options.json_option,
)


@click.command()
@_which
@in_loop
async def pause(agent: str | None, every: bool, store: str | None, as_json: bool) -> None:
    """Stop every service on the store from working on an agent's runs, until `unpause`.

    Triggers still queue new runs, live runs wait at their next step, and answers are still delivered.
    """
    name = await _chosen(agent, every, store, pausing=True)
    await open_store(store).pause(name)
    if as_json:
        output.write_json({"agent": name, "paused": True})
    undo = output.command_line("unpause", shlex.quote(name) if name else "--all")
    output.tell(f"Paused {name or 'all agents'}. To go on: {undo}")


@click.command()
@_which
@in_loop
async def unpause(agent: str | None, every: bool, store: str | None, as_json: bool) -> None:
    """Let a paused agent's runs go on. Its trigger's `missed` says if scheduled jobs are made up."""
    name = await _chosen(agent, every, store, pausing=False)
    await open_store(store).unpause(name)
    if as_json:
        output.write_json({"agent": name, "paused": False})
    output.tell(f"Unpaused {name}." if name else "Unpaused every agent.")


async def _chosen(agent: str | None, every: bool, store: str | None, *, pausing: bool) -> str | None:
    """None for all. A name that the store does not know is a slip, unless it knows none yet."""
    if bool(agent) == every:
        raise click.UsageError("Name one agent, or give --all.")
    if not agent:
        return None
    opened, name = open_store(store), _name(agent)
    known = await opened.ever_served()
    if not known:
        output.tell("No service has used this store yet. Check that it is the right one.", "yellow")
    elif name == agent and name not in known and (pausing or not await opened.is_paused(name)):
        hint = suggest(name, known) or " To pause one that is new, name its file."
        raise NotFound(f"No service on the store {opened.database.name} has had an agent {name!r}.{hint}")
    return name


def _name(agent: str) -> str:
    is_file = agent.lower().endswith((".md", ".json")) and os.path.isfile(agent)
    return options.load(AgentSource(options.absolute(agent)), lenient=True).name if is_file else agent


@click.command()
@click.argument("agent")
@options.store_option
@options.json_option
@in_loop
async def trigger(agent: str, store: str | None, as_json: bool) -> None:
    """Have a service start an agent's scheduled job now, with its own prompt. Prints the run's id."""
    from treadle.service import steering

    opened, name = open_store(store), _name(agent)
    if not (workers := await steering.workers_of(opened.database, [name])):
        known = await opened.ever_served()
        hint = "" if name in known else suggest(name, known)
        hint = hint or " Start one with `treadle serve`, or name its store with --store."
        raise NotFound(f"No service on the store {opened.database.name} is serving an agent {name!r}.{hint}")
    [reply] = await steering.ask(opened.database, [min(workers)], name)
    if as_json:
        output.write_json({"run": reply.run})
    else:
        output.write_lines([[reply.run]])
    if await opened.is_paused(name):
        output.tell(str(pause_of(name)), "yellow")


@click.command()
@options.store_option
@options.json_option
@in_loop
async def reload(store: str | None, as_json: bool) -> int:
    """Have every service and worker on the store read its agent files again. Exits 1 if one is broken."""
    from treadle.service import steering

    database = open_store(store).database
    if not (workers := await steering.workers_of(database)):
        raise NotFound(f"No service is running on the store {database.name}. Name its store with --store.")
    reloaded = steering.merged(await steering.reload_workers(database, workers))
    if as_json:
        output.write_json(reloaded)
    lists = {"Serving": reloaded.agents, "Added": reloaded.added, "Removed": reloaded.removed}
    output.tell(" ".join(f"{word} {', '.join(names)}." for word, names in lists.items() if names))
    for each in reloaded.broken:
        output.error(each.error)
    return 1 if reloaded.broken else 0
