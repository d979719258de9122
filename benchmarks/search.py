"""Searching from the index, against reading every journal: python benchmarks/search.py [RUNS [ROUNDS [URL]]]

There are two stores. A short run is a prompt and an answer. A longer one also has two calls, each with a
result of 200 words: nine in ten are drawn by Zipf's law from 50,000 made-up words, and the rest are numbers
that seldom repeat. With the URL of an empty PostgreSQL database, the stores are made there, one at a time.

Each round times a scan of every journal once, and the index once.
"""

import asyncio
import itertools
import random
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Awaitable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rounds import spread

from treadle import Done
from treadle.core import events as e
from treadle.core.messages import Call, Reply, Text, Usage
from treadle.core.ports.store import Query
from treadle.core.summary import Summary
from treadle.stores import codec, open_store
from treadle.stores.database import Connection, placeholders
from treadle.stores.search_text import words_in
from treadle.stores.store import SqlStore

TARGET = 0.1
ABSENT = "xylophone"
OTHERS = {"a common word and a rare one": "triage 4242.", "a common word": "report", "one letter": "e"}
EMPTY = "TRUNCATE runs, entries, segments, segment_trees"

rng = random.Random(0)
WORDS = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 10))) for _ in range(50_000)]
WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


class Cost(NamedTuple):
    wall: float
    cpu: float  # of this process, so without a PostgreSQL server's


def result() -> str:
    words = rng.choices(WORDS, cum_weights=WEIGHTS, k=180)
    return " ".join(words) + "\n" + "\n".join(map(str, rng.choices(range(10**6), k=20)))


def appends(run: str, number: int, calls: int) -> list[list[e.Event]]:
    answer, usage = f"Report {number} is a duplicate.", Usage(900, 40, cost=0.003)
    entries: list[list[e.Event]] = [[e.Started(run, "triage"), e.Said((Text(f"Triage report {number}."),))]]
    for turn in range(calls):
        entries.append(
            [e.Replied(Reply((Call(f"c{turn}", "look_up", f'{{"page": {turn}}}'),), "tools", usage))]
        )
        entries.append([e.CallFinished(f"c{turn}", (Text(result()),))])
    return [*entries, [e.Replied(Reply((Text(answer),), "end", usage)), e.Stopped(Done(answer))]]


def insert(connection: Connection, numbers: range, calls: int) -> None:
    runs, entries = [], []
    for number in numbers:
        run, seq = rng.randbytes(8).hex(), 0
        for events in appends(run, number, calls):
            seq += len(events)
            entries.append((run, seq, e.FORMAT, codec.encode(events)))
        summary = Summary(run, "triage", created=number, updated=number, outcome=Done("A duplicate."))
        runs.append((run, number, number, seq, codec.encode(summary)))
    connection.run_many("INSERT INTO runs VALUES (?, NULL, 'triage', ?, ?, 'done', ?, NULL, 0, '', ?)", runs)
    connection.run_many("INSERT INTO entries VALUES (?, ?, ?, ?)", entries)
    connection.run_many("INSERT INTO unindexed VALUES (?, 0, '')", [run[:1] for run in runs])


def scan(connection: Connection) -> list[str]:
    found, last = [], (float("inf"), "")
    while page := connection.run(
        "SELECT created, id, summary FROM runs WHERE root IS NULL AND (created, id) < (?, ?)"
        " ORDER BY created DESC, id DESC LIMIT 200",
        *last,
    ):
        runs, last = [run for _, run, _ in page], page[-1][:2]
        runs += [
            run for (run,) in connection.run(f"SELECT id FROM runs WHERE root IN {placeholders(runs)}", *runs)
        ]
        rows = connection.run(
            f"SELECT run, body FROM entries WHERE run IN {placeholders(runs)}", *sorted(runs)
        )
        found += [run for run, body in rows if words_in(codec.unpack(connection, body), [ABSENT])]
    return found


def sizes(connection: Connection, on_postgres: bool) -> list[int]:
    """Bytes of pages: the journals', and the index's."""
    if on_postgres:
        sql = "SELECT pg_total_relation_size(CAST(? AS text))"
    else:
        sql = "SELECT sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) WHERE tbl_name = ?"
    groups = ("entries", "runs"), ("segments", "segment_trees", "unindexed")
    return [sum(connection.run(sql, table)[0][0] for table in tables) for tables in groups]


async def timed(work: Awaitable[object], matches: bool = False) -> Cost:
    began = Cost(time.perf_counter(), time.process_time())
    assert bool(await work) == matches
    return Cost(time.perf_counter() - began.wall, time.process_time() - began.cpu)


async def measure(store: SqlStore, count: int, calls: int, rounds: int) -> float:
    database = store.database
    for start in range(0, count, 2000):
        await database.write(partial(insert, numbers=range(start, min(start + 2000, count)), calls=calls))
    if not store.files:
        await database.write(lambda connection: connection.run("ANALYZE"))
    building = await timed(store.update_index())
    await database.shrink()
    scans, searches = [], []
    for _ in range(rounds):
        scans.append(await timed(database.read(scan)))
        searches.append(await timed(store.runs(Query(search=ABSENT))))
    others = {
        name: [await timed(store.runs(Query(search=words)), matches=True) for _ in range(rounds)]
        for name, words in OTHERS.items()
    }
    journals, index = await database.read(partial(sizes, on_postgres=not store.files))
    print(f"{count:,} runs with {calls} calls each, {rounds} rounds")
    print(f"  size: {index / 1e6:.1f} MB, {index / journals:.2f} of the journals' {journals / 1e6:.0f} MB")
    medians = []
    for clock, name in enumerate(Cost._fields):
        slow, fast = [each[clock] for each in scans], [each[clock] for each in searches]
        ratios = [searched / scanned for searched, scanned in zip(fast, slow, strict=True)]
        medians.append(statistics.median(ratios))
        print(f"  {name}: scan {spread(slow, '.2f')} s, index {spread(fast, '.3f')} s")
        print(f"    ratio {spread(ratios, '.4f')}, target under {TARGET}")
        print(f"    building: {building[clock]:.1f} s, {building[clock] / statistics.median(slow):.1f} scans")
        for what, costs in others.items():
            print(f"    {what}: {spread([each[clock] for each in costs], '.3f')} s")
    return max(medians)


async def main(count: str = "100000", rounds: str = "5", url: str | None = None) -> int:
    ratios = []
    for calls in (0, 2):
        with tempfile.TemporaryDirectory() as folder:
            store = open_store(url or Path(folder) / "store.db")
            if await store.runs(Query(limit=1)):
                sys.exit("That database has runs in it. Name an empty one.")
            ratios.append(await measure(store, int(count), calls, int(rounds)))
            if url:
                await store.database.write(lambda connection: connection.run(EMPTY))
            store.close()
    return int(max(ratios) >= TARGET)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
