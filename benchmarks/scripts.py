"""What `run_code` saves and costs, with the journal on disk and scripted models.

python benchmarks/scripts.py [ROUNDS]
"""

import asyncio
import os
import resource
import time
from contextlib import suppress
from pathlib import Path

from rounds import Figures, against

from treadle import Agent, Limits, Runs, Waiting, tool
from treadle.testing import ScriptedModel, call

ROWS, EVERY = 500, 25  # so 20 invoices are overdue
JOB = f"""
rows = await asyncio.gather(*[invoice(number=n) for n in range({ROWS})])
late = [row for row in rows if row["status"] == "overdue"]
await asyncio.gather(*[pay(to=row["payee"], dollars=row["dollars"]) for row in late])
len(late)
"""
paid = []


@tool(idempotent=True)
async def invoice(number: int) -> dict:
    """Look up an invoice: its number, payee, dollars, due date and status, which is paid or overdue."""
    status = "paid" if number % EVERY else "overdue"
    return {
        "number": number,
        "payee": f"Supplier {number}",
        "dollars": 120,
        "due": "2026-03-01",
        "status": status,
    }


async def pay(to: str, dollars: float) -> str:
    """Pay a supplier."""
    paid.append(to)
    return "Paid."


async def add_numbers(a: int, b: int) -> str:
    """Add two numbers."""
    return f"TOOLRESULT {a + b}"


async def finish(agent, outcome):
    while isinstance(outcome, Waiting):
        for request in outcome.requests:
            await Runs().approve(request.id)
        outcome = await agent.resume(outcome.run)
    assert outcome.name == "done", outcome
    return outcome


async def input_tokens(tools, *replies):
    paid.clear()
    agent = Agent(ScriptedModel(*replies, "Paid 20."), tools=tools, permissions={"ask": ["pay"]})
    outcome = await finish(agent, await agent.run(f"Pay the overdue ones among invoices 0 to {ROWS - 1}."))
    assert sorted(paid) == sorted(f"Supplier {n}" for n in range(0, ROWS, EVERY))
    return outcome.usage.input_tokens


async def tokens():
    in_code = await input_tokens([invoice, pay, "code"], call("run_code", code=JOB))
    print(f"input tokens with a script: {in_code:,}")
    for size in (ROWS, 50):
        looks = [[call("invoice", number=n) for n in range(at, at + size)] for at in range(0, ROWS, size)]
        pays = [call("pay", to=f"Supplier {n}", dollars=120) for n in range(0, ROWS, EVERY)]
        batched = await input_tokens([invoice, pay], *looks, pays)
        print(f"  with {size} calls a reply: {batched:,}, {batched / in_code:.0f} times as many")


def cpu_so_far():
    """Of this process and its interpreters. One that has not been reaped yet is read from Linux's /proc."""
    reaped, ticks = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = file.read_text().split()
            if (fields[1], fields[3]) == ("(monty)", str(os.getpid())):
                ticks += int(fields[13]) + int(fields[14])
    return time.process_time() + reaped.ru_utime + reaped.ru_stime + ticks / os.sysconf("SC_CLK_TCK")


async def cpu(work):
    began = cpu_so_far()
    result = await work
    await asyncio.sleep(0.1)  # for an interpreter that is just being reaped
    return cpu_so_far() - began, result


def in_a_row(count):
    return f"for n in range({count}): await add_numbers(a=n, b=1)"


def gathered(count):
    return f"await asyncio.gather(*[add_numbers(a=n, b=1) for n in range({count})])"


async def script(code, count):
    """The CPU of each call, and of going on after them."""
    model = ScriptedModel(call("run_code", code=f"{code(count)}\nawait pay(to='a', dollars=1)"), "Done.")
    agent = Agent(model, tools=[add_numbers, pay, "code"], permissions={"ask": ["pay"]})
    calling, parked = await cpu(agent.run("Go."))
    resuming, _ = await cpu(finish(agent, parked))
    assert model.views[-1].messages[-1].results[0].content[0].text == "Paid."
    return calling / count, resuming


async def main(url, rounds):
    await tokens()
    plain = Agent("openai-chat:bench", base_url=url, tools=[add_numbers], limits=Limits(turns=None))
    await plain.run("turns=2")
    figures = Figures()
    for _ in range(rounds):
        seconds, outcome = await cpu(plain.run("turns=200"))
        turn = seconds / outcome.turns
        figures.add({"CPU of a turn, in ms": 1000 * turn})
        for code in (in_a_row, gathered):
            (few, short), (many, long) = await script(code, 500), await script(code, 5000)
            for name, value in {
                "an inner call of 5,000, in turns": many / turn,
                "the same, against one of 500": many / few,
                "resuming after 5,000, in seconds": long,
                "the same, against 500": long / short,
            }.items():
                figures.add({f"CPU of {code.__name__}: {name}": value})
    figures.print()


if __name__ == "__main__":
    against([Path(__file__).with_name("server.py")], main)
