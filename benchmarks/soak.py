"""Mixed load on `treadle serve`, with MCP servers that die and a second worker that is killed. Linux only.

python benchmarks/soak.py [MINUTES]

The load comes in rounds. After each has drained, the service's memory, descriptors, threads and child
processes are read from /proc. The first quarter is warm-up; the second is compared with the last.
"""

import itertools
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.service import SECRET, Process, receiver, standard, wait_for
from support.wire import Wire, call, calls, error, say

RUNS_A_ROUND = 20
ROUND = 10  # seconds, at least
SLACK = {"MB": 4, "descriptors": 4, "threads": 8, "children": 0}

FILES = {
    "tools.py": """
from treadle import Context

def pay(context: Context) -> str:
    with open("ledger", "a") as ledger:
        ledger.write(context.idempotency_key + "\\n")
    return "Paid."

def report(kilobytes: int) -> str:
    return "x" * 1000 * kilobytes
""",
    "server.py": """
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("flaky")

@server.tool()
def echo(text: str) -> str:
    return text

@server.tool()
def die() -> str:
    os._exit(1)

server.run()
""",
    "_child.md": "---\nname: child\ntools: [./tools.py]\n---\n",
    "mixed.md": f"""---
tools: [./tools.py, shell]
mcp: {{flaky: {{command: {json.dumps(sys.executable)}, args: [server.py]}}}}
agents: [./_child.md]
permissions: {{allow: ["flaky__*", "shell(echo *)"], ask: [pay]}}
triggers: [{{webhook: in, secret: "{SECRET}"}}, {{cron: "*/20 * * * * *", prompt: kind=plain}}]
deliver: [{{webhook: "${{RECEIVER}}", secret: "{SECRET}"}}]
---
""",
}
SCRIPTS = {
    "plain": [],
    "large": [call("report", kilobytes=300), call("recall", query="y")],
    "mcp": [calls(call("flaky__echo", text="a"), call("flaky__echo", text="b"))],
    "shell": [call("shell", command="echo hello")],
    "approval": [call("pay")],
    "team": [calls(*[call("dispatch_agent", agent="child", task="kind=approval")] * 2)],
    "truncated": [say("The total is", stop="truncated")] * 3,
    "rejected": [error(400)],
    "cancelled": [say("Slow.", delay=2)],
    "mcpdies": [call("flaky__die"), call("flaky__echo", text="again")],
}


def answer(seen):
    script = SCRIPTS[re.search(r"kind=([a-z]+)", seen.prompt)[1]]
    return script[seen.turn - 1] if seen.turn <= len(script) else say("Done.", delay=0.1)


def descendants(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += listing.read_text().split()
    return found + [each for child in found for each in descendants(child)]


def readings(pid):
    status = dict(re.findall(r"(\w+):\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))
    return {
        "MB": int(status["VmRSS"]) // 1024,
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
        "threads": int(status["Threads"]),
        "children": len(descendants(pid)),
    }


def one_round(service, rng, kill, outcomes):
    runs = []
    for kind in [
        "mcpdies",
        *rng.choices([kind for kind in SCRIPTS if kind != "mcpdies"], k=RUNS_A_ROUND - 1),
    ]:
        body = json.dumps({"text": f"kind={kind}"}).encode()
        hook = service.http.post("/hooks/in", content=body, headers=standard(body, f"{rng.random()}"))
        runs.append(hook.raise_for_status().json()["run"])
        if kind == "cancelled":
            service.http.post(f"/api/runs/{runs[-1]}/cancel")
    time.sleep(rng.uniform(0, 1.5))
    kill()

    def drained():
        time.sleep(0.5)
        for request in service.http.get("/api/inbox").json():
            verb = "deny" if request["kind"] == "uncertain" else "approve"
            service.http.post(f"/api/inbox/{request['id']}", json={"decision": verb})
        found = [service.http.get(f"/api/runs/{run}").json()["outcome"] for run in runs]
        return not {None, "waiting"} & set(found) and found

    outcomes.update(wait_for(drained, "the round's runs to end", 300))
    service.http.get(f"/api/runs/{runs[0]}/events").raise_for_status()
    service.http.get("/metrics").raise_for_status()


def soak(folder, minutes):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    rng, outcomes, samples, kills = random.Random(0), Counter(), [], 0
    with Wire(answer) as wire, receiver() as hooks:
        options = {
            "cwd": folder,
            "env": wire.env | {"TREADLE_STORE": str(folder / "db"), "RECEIVER": hooks.url},
        }
        with Process("serve", "mixed.md", **options) as service:
            end = time.monotonic() + 60 * minutes
            for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
                began = time.monotonic()
                if number % 4 == 3:
                    with Process("worker", "mixed.md", **options) as worker:
                        wait_for(lambda: worker.http.get("/healthz").status_code == 200)
                        one_round(service, rng, worker.kill, outcomes)
                    kills += 1
                else:
                    one_round(service, rng, lambda: None, outcomes)
                time.sleep(max(2, began + ROUND - time.monotonic()))
                wire.seen.clear()
                samples.append(readings(service.pid))
                print(number, samples[-1], file=sys.stderr, flush=True)
    repeated = sum(times > 1 for times in Counter((folder / "ledger").read_text().split()).values())
    print(f"{outcomes.total():,} runs {dict(outcomes)}; {len(hooks.posts):,} deliveries")
    print(f"{len(samples)} MCP server deaths, {kills} workers killed, {repeated} effects repeated")
    quarter, flat = max(1, len(samples) // 4), True
    for name, slack in SLACK.items():
        early, late = (
            statistics.median(s[name] for s in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        flat &= late <= early + slack
        print(f"{name}: {early:g} in the second quarter, {late:g} in the last")
    return flat and not repeated


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not soak(Path(folder), float(sys.argv[1]) if sys.argv[1:] else 30))
