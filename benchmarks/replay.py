"""Turns that replay does in a second of CPU time: python benchmarks/replay.py [TURNS]

Each turn makes one gated call with a 1 KB result. Reading and checking the file is included.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from treadle import Agent, Done, Limits, export
from treadle.testing import ScriptedModel, call, replay

TARGET = 2000
REPEATS = 15  # the quickest counts, as a busy machine inflates even CPU time


def look_up(page: int) -> str:
    """Read one page."""
    return f"{page:<1024}"


async def measure(turns: int, file: Path) -> float:
    model = ScriptedModel(*(call("look_up", page=page) for page in range(turns - 1)), "Read them all.")
    agent = Agent(model, tools=[look_up], permissions={"deny": ["look_up(-*)"]}, limits=Limits(turns=turns))
    outcome = await agent.run("Read every page.", store=":memory:")
    assert isinstance(outcome, Done), outcome
    await export(outcome.run, file, store=":memory:")
    seconds = []
    for _ in range(REPEATS):
        before = time.process_time()
        report = await replay(file, agent)
        seconds.append(time.process_time() - before)
        assert (report.difference, report.turns) == (None, turns), report
    return turns / min(seconds)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        lengths = [int(each) for each in sys.argv[1:]] or [20, 200, 2000]
        rates = {turns: asyncio.run(measure(turns, Path(folder, "run.jsonl"))) for turns in lengths}
    for turns, rate in rates.items():
        print(f"{turns:>6} turns a run: {rate:>6,.0f} turns a second")
    return int(min(rates.values()) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
