"""Webhooks to finished runs, a second: `treadle serve` beside Agno's server, AgentOS, both on SQLite.

    python benchmarks/throughput.py [rounds]

Agno has no signed webhook, so it is given background runs: it too stores each one and answers 202.
Its durable queue needs PostgreSQL or Redis, so here it would not go on with a run after a crash.
It is installed as in speed.py. CPU is read from Linux's /proc.
"""

import asyncio
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import speed
from rounds import Figures, against
from support.service import SECRET, Process, cpu_of, standard, wait_for

RUNS, WARM_UP, SENDERS = 300, 20, 16
PROMPT = "turns=2"  # two calls, and then the answer
PATIENCE = 120  # seconds for the runs of one server in one round
PEERS = Path(__file__).resolve().parent / "peers"
AGENT = f"---\ntools: [./tools.py]\ntriggers: [{{webhook: in, secret: '{SECRET}'}}]\n---\n"
# The tool is the very function that Agno is given.
TOOLS = (PEERS / "_harness.py").read_text() + "from treadle import tool\nonly = tool(add_numbers)\n"


class Server(NamedTuple):
    pid: int
    request: Callable[[int], dict]  # the arguments of the POST with this number
    finished: str  # SQL that counts the runs for which nothing is left to do
    answers: str  # SQL for the answer of each run


@contextmanager
def treadle(model, database):
    def request(number):
        body = json.dumps({"task": PROMPT}).encode()
        return {"url": f"{service.url}/hooks/in", "data": body, "headers": standard(body, f"m{number}")}

    (database.parent / "a.md").write_text(AGENT)
    (database.parent / "tools.py").write_text(TOOLS)
    env = {"TREADLE_MODEL": "openai-chat:bench", "OPENAI_BASE_URL": model, "TREADLE_STORE": str(database)}
    with Process("serve", "a.md", cwd=database.parent, env=env) as service:
        wait_for(lambda: service.logged("worker.ready"), "the engine")
        yield Server(
            service.pid,
            request,
            "SELECT count(*) FROM runs WHERE outcome = 'done' AND id NOT IN (SELECT run FROM endings)",
            "SELECT json_extract(CAST(summary AS TEXT), '$.outcome.output') FROM runs",
        )


@contextmanager
def agno(checkpoint, model, database):
    def request(number):
        form = {"message": PROMPT, "background": "true", "stream": "false"}
        return {"url": f"http://127.0.0.1:{port}/agents/a/runs", "data": form}

    command = [speed.python_of("agno-os"), PEERS / "agno_server.py", model, database, checkpoint]
    printed = database.with_name("printed")  # it logs each run there, which would fill a pipe
    with printed.open("w") as out:
        server = subprocess.Popen(command, stdout=out, cwd=database.parent)
    try:
        port = int(wait_for(printed.read_text, "Agno's port").split()[0])
        yield Server(
            server.pid,
            request,
            "SELECT count(*) FROM agno_runs WHERE status = 'COMPLETED'",
            "SELECT json_extract(run_data, '$.content') FROM agno_runs",
        )
    finally:
        server.kill()
        server.wait()


SERVERS = {
    "Treadle": treadle,
    "Agno that saves each turn": partial(agno, "tool-batch"),
    "Agno that saves only the end": partial(agno, "runs"),  # its default
}


async def finish(server, database, numbers):
    """Send these, and wait until the store shows that they and all before them have finished."""
    unsent = iter(numbers)

    async def send(session):
        for number in unsent:
            async with session.post(**server.request(number)) as response:
                said = await response.text()
                assert response.status == 202, said

    async with asyncio.timeout(PATIENCE), aiohttp.ClientSession() as session:
        await asyncio.gather(*(send(session) for _ in range(SENDERS)))
        with closing(sqlite3.connect(database)) as store:
            while store.execute(server.finished).fetchall() != [(numbers.stop,)]:
                await asyncio.sleep(0.05)
            # The scripted model says this only once it has seen both results.
            assert store.execute(server.answers).fetchall() == [("done",)] * numbers.stop


async def measure(serve, model):
    """Runs a second, and the server's CPU for each in ms."""
    with tempfile.TemporaryDirectory() as folder, serve(model, database := Path(folder, "db")) as server:
        await finish(server, database, range(WARM_UP))
        began, used = time.monotonic(), cpu_of(server.pid)
        await finish(server, database, range(WARM_UP, WARM_UP + RUNS))
        return RUNS / (time.monotonic() - began), (cpu_of(server.pid) - used) / RUNS * 1000


async def main(model, rounds):
    speed.ROOT.mkdir(parents=True, exist_ok=True)
    print(speed.versions(["agno-os"]), flush=True)  # which installs it
    figures = Figures()
    for _ in range(rounds):
        found = {name: await measure(serve, model) for name, serve in SERVERS.items()}
        our_rate, our_cpu = found["Treadle"]
        for name, (rate, used) in found.items():
            figures.add({f"{name}: runs a second": rate, f"{name}: CPU ms a run": used})
            if name != "Treadle":
                figures.add({f"{name}: Treadle's lead in runs a second": our_rate / rate})
                figures.add({f"{name}: Treadle's lead in CPU": used / our_cpu})
    figures.print()


if __name__ == "__main__":
    against([Path(__file__).with_name("server.py")], main)
