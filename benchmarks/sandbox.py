"""What the sandbox adds to a command, and its proxy to a download. Both ends are on loopback.

python benchmarks/sandbox.py [ROUNDS]
"""

import asyncio
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rounds import asked_rounds, spread
from support.hosts import TOKEN, Host, authority

from treadle import Agent, Runs
from treadle import events as e
from treadle.testing import ScriptedModel, call

COMMANDS, MEGABYTES = 20, 50


async def cpu(sandbox, commands):
    """Seconds of one run, with its commands and the server."""
    model = ScriptedModel(*(call("shell", command=each) for each in commands), "Done.")
    agent = Agent(model, tools=[{"shell": {"sandbox": sandbox}}], permissions={"allow": ["shell"]})
    before = sum(os.times()[:4])
    outcome = await agent.run("Go")
    spent = sum(os.times()[:4]) - before
    results = [each for each in await Runs().events(outcome.run) if isinstance(each, e.CallFinished)]
    assert [each.status for each in results] == ["ok"] * len(commands), results
    return spent


async def main(host, rounds):
    listed = {"network": [host.name]}
    guarded = listed | {"credentials": {"BOT": host.name}}
    sandboxes = {"plain": False, "sandbox: true": True, "a listed host": listed, "and a credential": guarded}
    jobs = {
        f"{COMMANDS} commands": [f"echo {n}" for n in range(COMMANDS)],
        f"{MEGABYTES} MB each way": [f"curl -sf --data-binary @sent {host.url}/mirror -o /dev/null"],
    }
    for job, commands in jobs.items():
        spent = {name: [] for name, each in sandboxes.items() if each is not True or len(commands) > 1}
        for _ in range(rounds + 1):  # the first imports
            for name, times in spent.items():
                times.append(await cpu(sandboxes[name], commands))
        for name, times in spent.items():
            ratios = [ours / plain for ours, plain in zip(times[1:], spent["plain"][1:], strict=True)]
            print(f"{job}, {name}: {statistics.median(times[1:]):.2f} s, {spread(ratios, '.1f')} times plain")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Host(tls=True) as host:
        os.chdir(folder)
        Path("sent").write_bytes(os.urandom(MEGABYTES * 1_000_000))
        authority().cert_pem.write_to_path("ca.pem")
        os.environ |= {"BOT": TOKEN, "CURL_CA_BUNDLE": f"{folder}/ca.pem", "no_proxy": "127.0.0.1"}
        os.environ["TREADLE_STORE"] = f"{folder}/journal.db"
        asyncio.run(main(host, asked_rounds()))
