"""How long the console's pages take to open: python benchmarks/console.py

The store holds 100,000 runs and one of 2,000 turns, each with a call and a 1 KB result. `treadle serve` is a
process of its own. It needs Chromium, where "open" is from the start of navigation to the load event.
"""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from playwright.sync_api import Page, sync_playwright
from rounds import ROUNDS, Figures

from treadle import Agent, Done, Limits
from treadle.core import events as e
from treadle.core.apply import fold
from treadle.core.messages import Reply, Text, Usage
from treadle.core.state import summarise
from treadle.stores import journal, open_store
from treadle.testing import ScriptedModel, call

RUNS, TURNS = 100_000, 2000
TARGET = 1.0  # seconds
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


def look_up(page: int) -> str:
    """Read one page."""
    return f"{page:x<1024}"


def short_run(number: int, at: float) -> journal.JournalEntry:
    answer = f"Report {number} is a duplicate."
    events: list[e.Event] = [
        e.Started(f"{number:016x}", f"agent-{number % 7}", at=at),
        e.Said((Text(f"Triage report {number}."),), at=at),
        e.Replied(Reply((Text(answer),), "end", Usage(900, 40, cost=0.003)), at=at + 2),
        e.Stopped(Done(answer), at=at + 2),
    ]
    return journal.encode_entry(events, summarise(fold(events)))


async def fill(path: Path) -> str:
    """Returns the long run."""
    database, first = open_store(path).database, time.time() - 10 * RUNS
    for start in range(0, RUNS, 5000):
        entries = [short_run(number, first + 10 * number) for number in range(start, start + 5000)]
        await database.write(lambda link, some=entries: [journal.create(link, each, None) for each in some])
    model = ScriptedModel(*(call("look_up", page=page) for page in range(TURNS - 1)), "Read them all.")
    agent = Agent(model, tools=[look_up], limits=Limits(turns=None), context_window=10**7)
    outcome = await agent.run("Read every page.", store=path)
    assert isinstance(outcome, Done) and outcome.turns == TURNS, outcome
    return outcome.run


@contextmanager
def serving(path: Path) -> Iterator[str]:
    """Gives the link that signs in."""
    command = [sys.executable, "-m", "treadle", "serve", "--port", "0", "--store", str(path)]
    environment = os.environ | {"TREADLE_TOKEN": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield re.findall(r"http\S+", process.stdout.readline())[0]
        finally:
            process.kill()


@contextmanager
def tab(link: str) -> Iterator[Page]:
    if (program := shutil.which("chromium") or shutil.which("chromium-headless-shell")) is None:
        sys.exit("This benchmark needs `chromium` on PATH.")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=QUIET).new_page()
        page.goto(link)
        yield page


def served(client: httpx2.Client, url: str, expected: str) -> float:
    began = time.perf_counter()
    response = client.get(url)
    assert response.status_code == 200 and expected in response.text, url
    return time.perf_counter() - began


def opened(page: Page, url: str) -> float:
    page.goto("about:blank")
    page.goto(url)
    return page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart") / 1000


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        run = asyncio.run(fill(path := Path(folder, "journal.db")))
        pages = {
            "inbox": ("", "Nothing needs you"),
            f"{RUNS:,} runs": ("runs", f"Triage report {RUNS - 1}."),
            "the runs of one agent": ("runs?agent=agent-3&outcome=done", "Triage report"),
            "the last page of runs": (f"runs?page={RUNS // 50 + 1}", "Triage report 0."),
            f"{TURNS:,} turns": (f"runs/{run}", f"Turn {TURNS}"),
            "the first of the turns": (f"runs/{run}?turn=1", "Turn 50"),
        }
        with serving(path) as link, tab(link) as page, httpx2.Client(trust_env=False, timeout=300) as client:
            client.get(link)
            base, figures = link.partition("?")[0], Figures()
            for _ in range(ROUNDS):
                for name, (address, expected) in pages.items():
                    figures.add({f"{name}: served, in ms": 1000 * served(client, base + address, expected)})
                    figures.add({f"{name}: open, in s": opened(page, base + address)})
            figures.print()
            seconds = served(client, base + "runs?search=absent", "No run matches")
            print(f"One search that matches nothing, while the index is being built: {seconds:.1f} s")
    return int(max(figures.median(f"{name}: open, in s") for name in pages) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
