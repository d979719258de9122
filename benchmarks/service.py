"""`treadle serve` under load, on SQLite, against a scripted model. Memory is read from Linux's /proc.

python benchmarks/service.py [concurrent] [parked] [webhooks]
"""

import asyncio
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rounds import ROUNDS, Figures
from support.service import SECRET, Process, standard, wait_for
from support.wire import Wire, call

from treadle import Agent, Runs
from treadle.core.apply import fold
from treadle.core.state import summarise
from treadle.stores import codec, journal, open_store

AGENT = f"---\ntools: [./tools.py]\ntriggers: [{{webhook: in, secret: '{SECRET}'}}]\n---\n"
TOOLS = """
import asyncio, os

async def add_numbers(a: int, b: int) -> str:
    '''Add two numbers.'''
    while os.path.exists("hold"):
        await asyncio.sleep(2)
    return "TOOLRESULT " + "x" * 1000
"""


@contextmanager
def serving(folder):
    (folder / "a.md").write_text(AGENT)
    (folder / "tools.py").write_text(TOOLS)
    command = [sys.executable, Path(__file__).with_name("server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as model:
        url = f"http://127.0.0.1:{model.stdout.readline().strip()}/v1"
        env = {
            "TREADLE_MODEL": "openai-chat:bench",
            "OPENAI_BASE_URL": url,
            "TREADLE_STORE": str(folder / "db"),
        }
        try:
            with Process("serve", "a.md", cwd=folder, env=env) as service:
                service.until(service.start("a", "turns=1"), "done")  # so that everything is loaded
                yield service
        finally:
            model.kill()


def metric(service, name):
    time.sleep(0.25)
    return sum(map(float, re.findall(rf"^treadle_{name}\S* (\S+)$", service.http.get("/metrics").text, re.M)))


def concurrent(folder, count=1000):
    with serving(folder) as service:
        idle = service.megabytes()
        (folder / "hold").touch()  # each run stays in its first call until all have come that far
        for _ in range(count):
            service.start("a", "turns=3 delay_ms=3000")
        wait_for(lambda: metric(service, "driving") == count, "all to be running", 600)
        (folder / "hold").unlink()
        wait_for(lambda: metric(service, 'outcomes_total{agent="a",outcome="done"') > count, "the end", 600)
        return {f"{count:,} runs at once: peak MB": service.megabytes("VmHWM"), "  idle MB": idle}


def park(folder, count):
    """One real parked run, copied under other ids."""
    store = open_store(folder / "db")
    with Wire([call("ask_human", question="Which?")]) as wire, chdir(folder):
        model = Agent("openai-chat:test", base_url=wire.url, name="a", tools=["ask_human"])
        parked = model.run_sync("Ask me.", store=store)
    events = asyncio.run(Runs(store).events(parked.run))
    template = codec.encode(events)

    def add(connection, numbers):
        for number in numbers:
            body = template.replace(parked.run.encode(), b"%016x" % number)
            copy = codec.load_events(
                connection, journal.FORMAT, [body.replace(parked.requests[0].id.encode(), b"%012x" % number)]
            )
            journal.create(connection, journal.encode_entry(copy, summarise(fold(copy))), None)

    for first in range(1, count, 5000):
        numbers = range(first, min(first + 5000, count))
        store.database.write_blocking(lambda connection, numbers=numbers: add(connection, numbers))
    asyncio.run(store.update_index())  # as a service would have, while they came
    store.close()


def parked(folder, count=100_000):
    def measure(name):
        with serving(folder) as service:
            figures = {}
            for path in ("inbox", "runs"):
                tries = [service.http.get(f"/api/{path}").raise_for_status().elapsed for _ in range(21)]
                figures[f"{name}: /api/{path}, in ms"] = statistics.median(tries).total_seconds() * 1000
            return figures | {f"{name}: MB": service.megabytes()}

    without = measure("no parked runs")
    park(folder, count)
    return without | measure(f"{count:,} parked runs")


def webhooks(folder, rate=200, seconds=10):
    async def burst(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=500)) as session:
            began = time.monotonic()

            async def send(number):
                await asyncio.sleep(number / rate)
                body = json.dumps({"task": "turns=0", "filler": "x" * 1000}).encode()
                async with session.post(url, data=body, headers=standard(body, f"m{number}")) as response:
                    await response.read()
                    return response.status, time.monotonic() - began - number / rate  # from when it was due

            return await asyncio.gather(*map(send, range(rate * seconds)))

    with serving(folder) as service:
        replies = asyncio.run(burst(f"{service.url}/hooks/in"))
        accepted = sum(status == 202 for status, _ in replies)
        waits = statistics.quantiles([wait * 1000 for _, wait in replies], n=100)
        wait_for(
            lambda: metric(service, 'outcomes_total{agent="a",outcome="done"') > accepted, "the end", 900
        )
    return {
        f"accepted of {len(replies):,} webhooks at {rate} a second": accepted,
        "  median wait, in ms": waits[49],
        "  99th percentile, in ms": waits[98],
    }


if __name__ == "__main__":
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 10_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    measures, figures = {"concurrent": concurrent, "parked": parked, "webhooks": webhooks}, Figures()
    for name in (sys.argv[1:] or [*measures]) * ROUNDS:
        with tempfile.TemporaryDirectory() as folder:
            figures.add(measures[name](Path(folder)))
    figures.print()
