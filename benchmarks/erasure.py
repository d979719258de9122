"""Finding a run by its label, deleting it, and how long a write waits meanwhile, in a SQLite store.

python benchmarks/erasure.py
"""

import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec
from rounds import ROUNDS, Figures

from treadle import Agent, Runs
from treadle.core.apply import fold
from treadle.core.events import Event
from treadle.core.state import summarise
from treadle.stores import journal
from treadle.stores.database import Connection
from treadle.testing import ScriptedModel


def fill(connection: Connection, sample: bytes, users: range) -> None:
    for user in users:
        events = msgspec.json.decode(sample.replace(b"NUMBER", b"%d" % user), type=list[Event])
        journal.create(connection, journal.encode_entry(events, summarise(fold(events))), None)


async def longest_write(runs: Runs, during: asyncio.Task[object]) -> float:
    longest = 0.0
    while not during.done():
        began = time.monotonic()
        await runs.store.memory("benchmark").save("key", "A note.")
        longest = max(longest, time.monotonic() - began)
        await asyncio.sleep(0.05)
    await during
    return longest


async def main(path: Path) -> None:
    agent, runs, stored = Agent(ScriptedModel("It was sent on Monday. " * 10)), Runs(path), 0
    await agent.run("Where is my order?", run_id="run-NUMBER", labels={"user": "NUMBER"}, store=":memory:")
    sample = msgspec.json.encode(await Runs(":memory:").events("run-NUMBER"))
    for size in (1_000, 100_000):
        await runs.store.database.write(partial(fill, sample=sample, users=range(stored, size)))
        await runs.store.database.shrink()  # so that the log is empty, and the file has its whole size
        figures = Figures()
        print(f"{size:,} runs, {path.stat().st_size / 1e6:.0f} MB")
        for user in range(stored, stored + ROUNDS):
            began = time.process_time()
            for _ in range(100):
                [found] = await runs.list(labels={"user": str(user)})
            figures.add({"  finding, in ms of CPU": 1000 * (time.process_time() - began) / 100})
            began, cpu = time.monotonic(), time.process_time()
            deleting = asyncio.create_task(runs.delete(found.run))
            figures.add({"  the longest write meanwhile, in s": await longest_write(runs, deleting)})
            figures.add({"  deleting, in s of CPU": time.process_time() - cpu})
            figures.add({"  deleting, in s by the clock": time.monotonic() - began})
        figures.print()
        stored = size


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "runs.db")))
