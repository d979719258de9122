"""Finding and continuing a conversation among many: python benchmarks/conversations.py [MANY [ROUNDS]]

Two SQLite stores hold 1,000 and MANY conversations, copied from a real one, each with a label of its own.
Each round continues 30 that are drawn at random from each store, first from a program and then through a
running service. The model is scripted and answers at once, so all of the time is Treadle's.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from rounds import spread

from treadle import Agent, Runs, Service
from treadle.core.apply import fold
from treadle.core.events import Event, Stopped
from treadle.core.state import summarise
from treadle.runtime.conversations import run_of
from treadle.stores import journal, open_store
from treadle.stores.database import Connection
from treadle.testing import ScriptedModel

FEW, EACH_ROUND, TARGET = 1000, 30, 2.0
DEPS = "a database"


def counting_agent(answers: int) -> Agent[str]:
    return Agent(ScriptedModel(*[lambda view: f"I have read {len(view.messages)} messages."] * answers))


def insert(connection: Connection, original: Sequence[Event], users: range) -> None:
    for user in map(str, users):
        run, labels = run_of("agent", user), {"user": user, "conversation": user}
        start, *middle, stop = original
        events = [
            replace(start, run=run, labels=labels),
            *middle,
            replace(stop, outcome=replace(stop.outcome, run=run)),
        ]
        journal.create(connection, journal.encode_entry(events, summarise(fold(events))), None)


async def fill(path: Path, count: int) -> None:
    first = await counting_agent(1).run(
        "Where is my order?", conversation="0", labels={"user": "0"}, deps=DEPS, store=path
    )
    store = open_store(path)
    original = await store.events(first.run)
    for start in range(1, count, 2000):
        users = range(start, min(start + 2000, count))
        await store.database.write(partial(insert, original=original, users=users))
    await store.update_index()


async def timed(act: Callable[[str], Awaitable[None]], users: list[int]) -> dict[str, float]:
    """Milliseconds for each, after one that is not counted."""
    await act(str(users[0]))
    wall, cpu = time.perf_counter(), time.process_time()
    for user in users[1:]:
        await act(str(user))
    spent = {"CPU": time.process_time() - cpu, "wall": time.perf_counter() - wall}
    return {clock: 1000 * seconds / len(users[1:]) for clock, seconds in spent.items()}


async def one_round(path: Path, count: int, rng: random.Random) -> dict[str, dict[str, float]]:
    agent, runs = counting_agent(2 * EACH_ROUND + 2), Runs(path)
    draw = partial(rng.sample, range(count), EACH_ROUND + 1)

    async def by_label(user: str) -> None:
        assert len(await runs.list(labels={"user": user})) == 1

    async def from_a_program(user: str) -> None:
        assert (await agent.run("And now?", conversation=user, deps=DEPS, store=path)).turns > 1

    async def through_a_service(user: str) -> None:
        *_, last = [each async for each in await service.start_stream("agent", "And now?", conversation=user)]
        assert isinstance(last.event, Stopped) and last.event.outcome.turns > 1

    found = {
        "finding by label": await timed(by_label, draw()),
        "agent.run": await timed(from_a_program, draw()),
    }
    async with Service([agent], store=path, prepare=lambda agent, labels: (agent, DEPS)) as service:
        return found | {"service.start_stream": await timed(through_a_service, draw())}


async def main(many: str = "100000", rounds: str = "5") -> int:
    rng, counts = random.Random(0), (FEW, int(many))
    times: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        for count in counts:
            await fill(Path(folder) / f"{count}.db", count)
        for number in range(int(rounds)):
            for count in counts[:: -1 if number % 2 else 1]:
                for name, clocks in (await one_round(Path(folder) / f"{count}.db", count, rng)).items():
                    for clock, spent in clocks.items():
                        times[name, clock][count].append(spent)
    medians = []
    for (name, clock), by_count in times.items():
        small, large = (by_count[count] for count in counts)
        ratios = [slow / fast for slow, fast in zip(large, small, strict=True)]
        medians.append(statistics.median(ratios))
        print(f"{name}, {clock}")
        for count, spent in by_count.items():
            print(f"  among {count:,}: {spread(spent, '.1f')} ms")
        print(f"  ratio {spread(ratios, '.2f')}, target at most {TARGET:g}")
    return int(max(medians) > TARGET)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
