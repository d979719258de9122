"""`serve` and `worker`."""

import os
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from treadle.cli.options import COUNT, duration, store_option, together
from treadle.cli.terminal import output
from treadle.core.errors import ConfigError

if TYPE_CHECKING:
    import socket

    from treadle.service.service import Service

_PORT = click.IntRange(0, 65535)

_shared = together(
    click.argument("agents", nargs=-1, metavar="[AGENT.md|FOLDER]..."),
    click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Listen here, not on 127.0.0.1."),
    click.option("--url", envvar="TREADLE_URL", metavar="URL", help="The console's public address."),
    click.option("--tokens", type=Path, metavar="FILE", help="A YAML file of further tokens, with scopes."),
    click.option(
        "--concurrency", type=COUNT, default=1000, show_default=True, metavar="N",
        help="Runs of one agent that a process works on at once.",
    ),
    click.option(
        "--drain", type=duration, default="25s", show_default=True, metavar="DURATION",
        help="How long running calls get to finish after SIGTERM.",
    ),
    store_option,
)  # fmt: skip


@click.command()
@click.option("--port", type=_PORT, default=8321, show_default=True, metavar="N", help="0 picks a free one.")
@_shared
def serve(host: str, port: int, **options: Any) -> None:
    """Run agents unattended: triggers, the API, the console and a worker.

    With no agents, it serves the console for the store. Logs go to standard error.
    """
    from treadle.server import app
    from treadle.server.serve import listen, run

    with listen(host, port) as listener:
        options["url"] = options["url"] or _address(listener)
        service = _service(**options)
        # A token that came from the environment is a secret, and this line may end up in a log.
        query = "" if os.environ.get("TREADLE_TOKEN", "").strip() else f"?token={quote(service.token)}"
        line = f"Serving {_names(service)}. Console: {_address(listener)}/{query}\n"
        _run(run(service, app.create_app(service), listener, lambda: output.write(line), options["drain"]))


@click.command()
@click.option("--port", type=_PORT, metavar="N", help="Offer /healthz and /metrics on this port.")
@_shared
def worker(host: str, port: int | None, **options: Any) -> None:
    """Do a service's work, with no API: runs, scheduled jobs and deliveries.

    Start as many as you like on one store, each with the same agents.
    """
    if not options["agents"]:
        raise ConfigError("A worker needs agents. Name their files or folder: treadle worker agents/")
    from treadle.server import app
    from treadle.server.serve import listen, run

    listener = None if port is None else listen(host, port)
    service = _service(**options)
    line = f"Working on {_names(service)}.{f' Health: {_address(listener)}/healthz' if listener else ''}\n"
    _run(run(service, app.bare_app(service), listener, lambda: output.write(line), options["drain"]))


def _service(agents: tuple[str, ...], tokens: Path | None, **options: Any) -> "Service":
    from treadle.service import logs
    from treadle.service.access import read_tokens
    from treadle.service.service import Service, context_of
    from treadle.service.work import malloc

    malloc.share_one_arena()
    output.reserve()
    service = Service(agents, tokens=read_tokens(tokens) if tokens else None, **options)
    context = context_of(service)
    if agents and not context.registry.agents:
        errors = [broken.error for broken in context.broken]
        raise ConfigError("\n".join(errors) or f"There is no agent file (*.md) in {', '.join(agents)}.")
    logs.show(sys.stderr, context.tree.scrub)
    return service


def _run(service: Coroutine[Any, Any, None]) -> None:
    from treadle.util import loops, tasks

    loops.run_once(service)
    # Python waits for the engine's threads as it exits, and they wait for a lost database for ever.
    tasks.after(10, lambda: os._exit(0))


def _names(service: "Service") -> str:
    from treadle.service.service import context_of

    registry = context_of(service).registry
    broken = f" ({len(registry.broken)} broken)" if registry.broken else ""
    names = [name + " (dry run)" * spec.dry_run for name, spec in registry.specs.items()]
    failing = f" ({len(registry.warnings)} cannot run: see the log)" if registry.warnings else ""
    return (", ".join(names) or "no agents") + broken + failing


def _address(listener: "socket.socket") -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
