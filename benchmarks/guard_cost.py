"""The guard's share of a turn's CPU, with the journal on disk and compaction on.

python benchmarks/guard_cost.py [ROUNDS]

Every turn is the guard's worst that asks nobody: an effect in a run that has read untrusted text, with a
destination and 1 KB of prose with a link in it to check.
"""

import asyncio
import itertools
import json
import statistics
import sys
import time

from rounds import Figures, against
from server import TURNS, completion, listen

from treadle import Agent, Limits, tool
from treadle.runtime import guarding

TO, LINK = "ann@corp.example", "https://corp.example/report"
BODY = "The figures rose by 3.5% in May, and (as we expected) fell again in June. " * 13 + f"See {LINK}."
in_the_guard = []  # the seconds of CPU for each call


@tool(untrusted=True, destinations=["to"])
def send(to: str, body: str, number: int) -> str:
    """Send a message, and get the reply."""
    return f"Reply {number}: {BODY}"


async def serve():
    numbers = itertools.count(1)

    def script(body):
        nonlocal numbers
        if b'"tools"' not in body:
            return completion(body, 0, text="Messages were sent."), 0, False
        if (n := next(numbers)) == int(TURNS.search(body)[1]):
            numbers = itertools.count(1)
            return completion(body, n, text="Done."), 0, False
        arguments = json.dumps({"to": TO, "body": BODY, "number": n})
        return completion(body, n, call=("send", arguments), finish="tool_calls"), 0, False

    server = await listen(script)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


def timed(judge):
    async def judged(*arguments):
        began = time.thread_time()
        verdict = await judge(*arguments)  # it waits for nothing unless it stops the call
        in_the_guard.append(time.thread_time() - began)
        return verdict

    return judged


async def cpu(agent, turns):
    """Of a turn, and of the guard in a turn."""
    in_the_guard.clear()
    began = time.process_time()
    outcome = await agent.run(f"Keep {TO} up to date on {LINK} for turns={turns}")
    assert (outcome.name, outcome.turns) == ("done", turns), outcome
    return (time.process_time() - began) / turns, statistics.fmean(in_the_guard)


async def main(url, rounds):
    guarding.judge = timed(guarding.judge)
    options = {"base_url": url, "tools": [send], "context_window": 32_000, "limits": Limits(turns=None)}
    plain, guarded = (Agent("openai-chat:bench", guard=each, **options) for each in (False, True))
    await cpu(guarded, 5)
    figures = Figures()
    for _, turns in itertools.product(range(rounds), (200, 2000)):
        (without, _), (turn, own) = await cpu(plain, turns), await cpu(guarded, turns)
        for name, value in {
            "a turn with no guard, in ms": 1000 * without,
            "the guard's check, in ms": 1000 * own,
            "the guard's check, in % of its turn": 100 * own / turn,
            "a guarded turn, against one with no guard": turn / without,
        }.items():
            figures.add({f"{turns} turns: {name}": value})
    figures.print()


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    asyncio.run(serve())
elif __name__ == "__main__":
    against([__file__, "serve"], main)
