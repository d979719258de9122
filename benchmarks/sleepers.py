"""What sleeping runs cost `treadle serve` on SQLite: its memory and idle CPU, with them and without.

python benchmarks/sleepers.py [RUNS] [SECONDS A ROUND]

Two services idle side by side, so that both meet the same machine. One real run sleeps for a week, and copies
of its journal under other ids fill one of the stores. Each service first wakes a short sleeper of its own.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rounds import ROUNDS, Figures
from support.service import Process
from support.wire import Wire, call

from treadle import Runs
from treadle.core.apply import fold
from treadle.core.state import summarise
from treadle.stores import codec, journal, open_store


def model(seen):
    return "Awake." if seen.results else call("sleep", duration=seen.prompt)


def serve(wire, store):
    return Process("serve", "a.md", cwd=store.parent, env=wire.env | {"TREADLE_STORE": str(store)})


def fill(wire, path, count):
    """Returns how many runs the store has indexed as asleep."""
    with serve(wire, path) as service:
        service.until(run := service.start("a", "7d"), "waiting")
    store = open_store(path)
    template = codec.encode(asyncio.run(Runs(store).events(run)))

    def add(connection, numbers):
        for number in numbers:
            copy = codec.load_events(
                connection, journal.FORMAT, [template.replace(run.encode(), b"%016x" % number)]
            )
            journal.create(connection, journal.encode_entry(copy, summarise(fold(copy))), None)

    for first in range(1, count, 5000):
        numbers = range(first, min(first + 5000, count))
        store.database.write_blocking(lambda connection, numbers=numbers: add(connection, numbers))
    asyncio.run(store.update_index())  # as a service would have, while they came
    sql = "SELECT count(*) FROM waits WHERE wake > ?"
    [(asleep,)] = store.database.read_blocking(lambda connection: connection.run(sql, time.time()))
    store.close()
    return asleep


def idle_cpu(services, seconds):
    """Each one's share of a core."""
    before = [service.cpu() for service in services]
    time.sleep(seconds)
    return [(service.cpu() - used) / seconds for service, used in zip(services, before, strict=True)]


def main(folder, runs=100_000, seconds=20):
    (folder / "a.md").write_text("---\ntools: [wait]\n---\n")
    figures = Figures()
    with Wire(model) as wire, ExitStack() as stack:
        asleep = fill(wire, folder / "full", runs)
        services = [stack.enter_context(serve(wire, folder / name)) for name in ("empty", "full")]
        for service in services:
            service.until(service.start("a", "1s"), "done")
        for _ in range(ROUNDS):
            cpu = idle_cpu(services, seconds)
            memory = [service.megabytes() for service in services]
            figures.add({"memory": memory[1] / memory[0], "idle CPU": cpu[1] / cpu[0]})
            figures.add({"MB with none": memory[0], "% of a core with none": 100 * cpu[0]})
    print(f"{asleep:,} sleeping runs against none")
    figures.print()
    return asleep == runs and figures.median("memory") < 1.1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(Path(folder), *map(int, sys.argv[1:])))
