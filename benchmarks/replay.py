"""Turns that replay does in a second of CPU time: python benchmarks/replay.py [ROUNDS]

Each turn makes one gated call with a 1 KB result. Reading and checking the file is included.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from rounds import Figures, asked_rounds

from treadle import Agent, Done, Limits, export
from treadle.testing import ScriptedModel, call, replay

TARGET = 2000
LENGTHS = 20, 200, 2000


def look_up(page: int) -> str:
    """Read one page."""
    return f"{page:<1024}"


async def record(turns: int, file: Path) -> Agent[str]:
    model = ScriptedModel(*(call("look_up", page=page) for page in range(turns - 1)), "Read them all.")
    agent = Agent(model, tools=[look_up], permissions={"deny": ["look_up(-*)"]}, limits=Limits(turns=turns))
    outcome = await agent.run("Read every page.", store=":memory:")
    assert isinstance(outcome, Done), outcome
    await export(outcome.run, file, store=":memory:")
    return agent


async def rate(agent: Agent[str], turns: int, file: Path) -> float:
    """Short runs are repeated, so that each figure is of as many turns."""
    before = time.process_time()
    for _ in range(max(LENGTHS) // turns):
        report = await replay(file, agent)
        assert (report.difference, report.turns) == (None, turns), report
    return max(LENGTHS) / (time.process_time() - before)


async def main(folder: Path) -> int:
    names, figures = {turns: f"turns a second, in runs of {turns:,}" for turns in LENGTHS}, Figures()
    agents = {turns: await record(turns, folder / f"{turns}.jsonl") for turns in LENGTHS}
    for _ in range(asked_rounds()):
        for turns, agent in agents.items():
            figures.add({names[turns]: await rate(agent, turns, folder / f"{turns}.jsonl")})
    figures.print()
    return int(min(map(figures.median, names.values())) < TARGET)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(asyncio.run(main(Path(folder))))
