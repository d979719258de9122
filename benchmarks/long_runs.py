"""What a long run and a wide tree cost, with the journal on disk and a streaming scripted server.

python benchmarks/long_runs.py
"""

import asyncio
import itertools
import multiprocessing
import os
import re
import tempfile
import time
from contextlib import contextmanager

import server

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


def serve(pipe):
    async def forever():
        listening = await server.listen(script)
        pipe.send(listening.sockets[0].getsockname()[1])
        await listening.serve_forever()

    asyncio.run(forever())


def read(page: int, size: int) -> str:
    """Read a page."""
    return f"PAGE {page} " + PADDING * size


@contextmanager
def timed(results):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    results.append((time.perf_counter() - wall, time.process_time() - cpu))


async def turns(reader):
    costs = {}
    for count, repeats in ((200, 5), (2000, 1), (20_000, 1)):
        times = []
        for _ in range(repeats):
            with timed(times):
                assert (await reader.run(f"pages={count} size=1")).turns == count + 1
        costs[count] = sum(cpu for _, cpu in times) / repeats / count
        ratio = costs[count] / costs[200]
        print(f"CPU a turn, {count:,} turns: {costs[count] * 1000:.2f} ms ({ratio:.2f} times)")


async def resuming(reader):
    """From the call to the moment when the model is asked again."""
    run, times = (await reader.run("pages=2000 size=1")).run, []
    for _ in range(5):
        began = time.perf_counter()

        def watch(update, began=began):
            if isinstance(update.event, events.Asking):
                times.append(time.perf_counter() - began)

        await reader.send(run, "Go on.", watch=watch)
    print(f"Resuming a run of 2,000 turns: {sorted(times)[2] * 1000:.0f} ms (median of 5)")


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
    print(f"A 50 MB result: {ticks[-1] - ticks[0]:.2f} s, and the event loop's longest pause {pause:.2f} s")


async def children(reader):
    lead, walls = Agent("openai-chat:bench", agents=[reader]), {}
    for count in (1, 100):
        times = []
        for _ in range(3):
            with timed(times):
                await lead.run(f"children={count} size=1")
        walls[count] = sorted(times)[1][0]
    print(f"100 children: {walls[100]:.2f} s; one: {walls[1]:.2f} s ({walls[100] / walls[1]:.2f} times)")
    for size in (1, 1000):
        outcome = await lead.run(f"children=10 size={size}")
        print(f"The parent's last request, when 10 children read {size:,} KB each: {outcome.output} bytes")


async def main():
    reader = Agent(
        "openai-chat:bench", name="reader", tools=[read], context_window=8000, limits=Limits(turns=None)
    )
    await reader.run("pages=20 size=1")
    for measure in (children, resuming, huge_result, turns):
        await measure(reader)


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            OPENAI_BASE_URL=f"http://127.0.0.1:{ours.recv()}/v1", TREADLE_STORE=f"{folder}/journal.db"
        )
        asyncio.run(main())
