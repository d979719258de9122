"""Work that a service took on for an agent that no live process serves, as after a file was renamed."""

from pathlib import Path

from msgspec import Struct

from treadle.service.registry import Registry
from treadle.stores.database import Connection, Leases
from treadle.stores.service import served, workers


class Stranded(Struct, frozen=True):
    agent: str
    runs: int  # that are unfinished, or have something to deliver
    ours: bool  # its file was among this service's. If not, it may be another's that is down for a moment
    detail: str  # what happened, and what to do


def find(connection: Connection, leases: Leases, registry: Registry) -> list[Stranded]:
    gone = {name: file for name, file in served.files(connection).items() if name not in registry.specs}
    live = {each.agent for each in workers.live(connection, leases)} if gone else set()
    found = []
    for name, file in gone.items():
        if name not in live and (runs := served.runs_left(connection, name)):
            ours = bool(file) and registry.has_lost(Path(file))
            found.append(Stranded(name, runs, ours, _detail(name, runs, file)))
    return found


def lost_with_runs(connection: Connection, registry: Registry) -> list[str]:
    """The agents that have unfinished runs, and that this service had a file for and does not serve now."""
    return [
        name
        for name, file in served.files(connection).items()
        if file
        and name not in registry.specs
        and served.has_unfinished(connection, name)
        and registry.has_lost(Path(file))
    ]


def _detail(name: str, runs: int, file: str) -> str:
    return (
        f"Agent {name} has {runs:,} unfinished run{'s' * (runs > 1)}, and no service serves it."
        + f" It was served from {file}." * bool(file)
        + f" If it was renamed, put `name: {name}` in its file and reload. Or start the service that has it."
        " To give a run up, use `treadle cancel RUN`, and for its deliveries `treadle prune --dismiss RUN`."
    )
