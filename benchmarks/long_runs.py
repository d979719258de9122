"""What a long run and a wide tree cost, with the journal on disk and a streaming scripted server.

python benchmarks/long_runs.py [ROUNDS]
"""

import asyncio
import itertools
import re
import sys
import time

import server
from rounds import Figures, against

from treadle import Agent, Limits, events

PADDING = "lorem ipsum " * 84
LATENCY = 0.2


def script(body):
    """Counts by the last result, not by all of them, since compaction takes the others away."""
    if b'"tools"' not in body:
        return server.completion(body, 0, text="Some pages were read."), 0, False
    if children := re.search(rb"children=(\d+) size=(\d+)", body):
        if b'"role":"tool"' in body:
            return server.completion(body, 1, text=f"{len(body)}"), LATENCY, False
        task = f'{{"agent": "reader", "task": "pages=1 delay size={int(children[2])}"}}'
        return (
            server.completion(body, 0, call=("dispatch_agent", task), times=int(children[1])),
            LATENCY,
            False,
        )
    page = int(re.match(rb"PAGE (\d+)", body[body.rindex(b"PAGE ") :])[1]) + 1 if b"PAGE " in body else 0
    size, delay = re.search(rb"size=(\d+)", body)[1].decode(), LATENCY * (b" delay " in body)
    if page >= int(re.search(rb"pages=(\d+)", body)[1]):
        return server.completion(body, page, text="done"), delay, False
    return server.completion(body, page, call=("read", f'{{"page": {page}, "size": {size}}}')), delay, False


async def serve():
    listening = await server.listen(script)
    print(listening.sockets[0].getsockname()[1], flush=True)
    await listening.serve_forever()


def read(page: int, size: int) -> str:
    """Read a page."""
    return f"PAGE {page} " + PADDING * size


async def seconds(clock, work):
    began = clock()
    outcome = await work
    assert outcome.name == "done", outcome
    return clock() - began, outcome


async def turns(reader):
    costs, runs = {}, {}
    for count in (200, 2000, 20_000):
        cpu, outcome = await seconds(time.process_time, reader.run(f"pages={count} size=1"))
        assert outcome.turns == count + 1
        costs[count], runs[count] = cpu / count, outcome.run
    return {
        "CPU a turn over 200 turns, in ms": 1000 * costs[200],
        "  over 2,000, against 200": costs[2000] / costs[200],
        "  over 20,000, against 200": costs[20_000] / costs[200],
        "resuming after 2,000 turns, in ms": 1000 * await resuming(reader, runs[2000]),
    }


async def resuming(reader, run):
    """From the call to the moment when the model is asked again."""
    began, asked = time.perf_counter(), []

    def watch(update):
        if isinstance(update.event, events.Asking):
            asked.append(time.perf_counter())

    await reader.send(run, "Go on.", watch=watch)
    return asked[0] - began


async def huge_result(reader):
    ticks = []

    async def tick():
        while True:
            ticks.append(time.perf_counter())
            await asyncio.sleep(0.001)

    ticker = asyncio.create_task(tick())
    assert (await reader.run("pages=1 size=50000")).output == "done"
    ticker.cancel()
    pause = max(later - earlier for earlier, later in itertools.pairwise(ticks))
    return {"a 50 MB result, in s": ticks[-1] - ticks[0], "  the event loop's longest pause, in s": pause}


async def children(lead):
    one, _ = await seconds(time.perf_counter, lead.run("children=1 size=1"))
    hundred, _ = await seconds(time.perf_counter, lead.run("children=100 size=1"))
    figures = {"100 children, against one, by the clock": hundred / one}
    for size in (1, 1000):
        outcome = await lead.run(f"children=10 size={size}")
        figures[f"the parent's last request after 10 children read {size:,} KB, in bytes"] = int(
            outcome.output
        )
    return figures


async def main(url, rounds):
    options = {"tools": [read], "context_window": 8000, "limits": Limits(turns=None)}
    reader = Agent("openai-chat:bench", base_url=url, name="reader", **options)
    lead, figures = Agent("openai-chat:bench", base_url=url, agents=[reader]), Figures()
    await lead.run("children=1 size=1")
    for _ in range(rounds):
        figures.add(await children(lead) | await huge_result(reader) | await turns(reader))
    figures.print()


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    asyncio.run(serve())
elif __name__ == "__main__":
    against([__file__, "serve"], main)
