"""Whatever leaves a call's result unknown, its repeat goes to a person."""

import asyncio
import socket
import struct
import subprocess
import threading
import urllib.request
from contextlib import closing

import aiohttp
import httpx2
import pytest
import requests
from runtime.kit import by_agent, dispatch, member, results
from support.wire import call, calls, raw_call

from treadle import Agent, Context, Runs, ToolError, events, export, tool
from treadle.testing import replay

PAY = call("pay", to="ann")


def paying(paid, fault, **options):
    """A tool whose first payment is made and then meets this fault."""

    @tool(**options)
    def pay(to: str, context: Context, amount: int = 1) -> str:
        paid.append(context.idempotency_key)
        if len(paid) == 1:
            fault()
        return "Paid."

    return pay


def raising(error, cause=None):
    def fault():
        raise error from cause

    return fault


def kinds(outcome):
    return [request.kind for request in getattr(outcome, "requests", ())]


@pytest.mark.parametrize(
    "again",
    [
        {"command": "./pay.sh", "timeout": 0.5},
        {"command": "./pay.sh", "timeout": 600},
        {"command": " ./pay.sh"},
        {"command": "cd . && sh pay.sh 2>&1 | tail -5"},
        {"command": "timeout 900 ./pay.sh; echo $?"},
    ],
)
async def test_a_command_that_timed_out_is_not_run_again_however_it_is_spelt(model, tmp_path, again):
    (tmp_path / "ledger").touch()
    (tmp_path / "pay.sh").write_text("#!/bin/sh\necho paid >> ledger\nsleep 60\n")
    (tmp_path / "pay.sh").chmod(0o755)
    look = call("shell", command="cd . && wc -l ledger")
    wire = model(call("shell", command="./pay.sh", timeout=0.5), look, call("shell", **again))
    outcome = await Agent(tools=["shell"], workspace=tmp_path, permissions={"allow": ["shell"]}).run("Go")
    assert kinds(outcome) == ["uncertain"]
    assert "ledger" in wire.seen[2].results[-1]
    assert (tmp_path / "ledger").read_text() in ("paid\n", "")  # a loaded machine may not have got so far


@pytest.mark.parametrize(
    "fault",
    [
        raising(TimeoutError()),
        raising(ConnectionError("Lost.")),
        raising(ConnectionResetError()),
        raising(subprocess.TimeoutExpired("pay", 5)),
        raising(ToolError("The bank did not answer."), TimeoutError()),
        raising(RuntimeError("504 Gateway Timeout")),
        raising(subprocess.CalledProcessError(-9, "pay")),
        raising(ExceptionGroup("", [ValueError(), TimeoutError()])),
        raising(ConnectionRefusedError(), TimeoutError()),
        raising(asyncio.CancelledError()),
    ],
)
async def test_a_tools_own_timeout_or_lost_connection_is_unknown(model, paid, fault):
    model(PAY, PAY)
    outcome = await Agent(tools=[paying(paid, fault)]).run("Go")
    assert (kinds(outcome), len(paid)) == (["uncertain"], 1)


@pytest.mark.parametrize(
    "error", [ValueError("No such account."), ConnectionRefusedError(), ToolError("No.")]
)
async def test_a_call_that_plainly_failed_may_be_tried_again(model, paid, error):
    model(PAY, PAY, results)
    assert (await Agent(tools=[paying(paid, raising(error))]).run("Go")).output.endswith("Paid.")


async def with_aiohttp(url):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(1)) as session:
        await session.post(url)


CLIENTS = {
    "urllib": lambda url: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"", 1),
    "requests": lambda url: requests.post(url, timeout=1, proxies={"http": ""}),
    "httpx": lambda url: httpx2.post(url, timeout=1, trust_env=False),
    "aiohttp": lambda url: asyncio.run(with_aiohttp(url)),
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("bank", ["hangs", "hangs up", "resets", "is not there"])
async def test_real_clients_faults_are_told_apart(model, paid, client, bank):
    def serve():
        with closing(server.accept()[0]) as connection:
            connection.recv(65536)
            if bank == "resets":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        if bank != "is not there":
            server.listen()
        if bank in ("hangs up", "resets"):
            threading.Thread(target=serve, daemon=True).start()
        model(PAY, PAY, "Done.")
        outcome = await Agent(tools=[paying(paid, lambda: CLIENTS[client](url))]).run("Go")
    assert (kinds(outcome), len(paid)) == (([], 2) if bank == "is not there" else (["uncertain"], 1))


@pytest.mark.parametrize(
    ("arguments", "asks"),
    [
        ('{"amount": 1, "to": "ann"}', True),
        ('{"to": "ann ", "amount": 1.0}', True),
        ('{"to": "bob"}', False),
        ('{"to": "ann", "amount": 2}', False),
    ],
)
async def test_a_repeat_is_known_by_what_it_means(model, paid, arguments, asks):
    model(PAY, raw_call("pay", arguments), "Done.")
    outcome = await Agent(tools=[paying(paid, raising(TimeoutError()))]).run("Go")
    assert (kinds(outcome), len(paid)) == ((["uncertain"], 1) if asks else ([], 2))


async def test_a_repeat_has_the_first_attempts_key_and_a_later_call_has_its_own(model, paid):
    model(PAY, PAY, PAY, "Done.")
    assert (
        await Agent(tools=[paying(paid, raising(TimeoutError()), idempotent=True)]).run("Go")
    ).name == "done"
    assert paid[0] == paid[1] != paid[2]


async def test_an_approved_repeat_that_finishes_ends_the_doubt_and_a_denied_one_does_not(model, paid):
    model(PAY, PAY, PAY, PAY, "Done.")
    agent = Agent(tools=[paying(paid, raising(TimeoutError()))])
    [first] = (await agent.run("Go")).requests
    [second] = (await agent.resume(await Runs().deny(first.id))).requests
    assert len(paid) == 1
    assert (await agent.resume(await Runs().approve(second.id))).name == "done"
    assert paid[0] == paid[1] != paid[2]


async def test_a_message_is_no_decision_on_an_unknown_result(model, paid):
    model(PAY, "It may not have worked.", PAY)
    agent = Agent(tools=[paying(paid, raising(TimeoutError()))])
    outcome = await agent.send((await agent.run("Go")).run, "Hello?")
    assert (kinds(outcome), len(paid)) == (["uncertain"], 1)


async def test_always_does_not_cover_a_repeat(model, paid):
    model(PAY, PAY)
    agent = Agent(tools=[paying(paid, raising(TimeoutError()))], permissions={"ask": ["pay"]})
    [request] = (await agent.run("Go")).requests
    outcome = await agent.resume(await Runs().approve(request.id, always=True))
    assert (kinds(outcome), len(paid)) == (["uncertain"], 1)


@pytest.mark.parametrize(
    "boss",
    [
        [dispatch("w"), PAY],
        [PAY, dispatch("w")],
        [dispatch("w"), dispatch("w", "Once more.")],
        [dispatch("m"), dispatch("w")],
        [dispatch("w"), dispatch("m")],
        [dispatch("m"), calls(call("ask_human", question="Again?")), dispatch("m", "Once more.")],
    ],
    ids=["child, parent", "parent, child", "sibling", "nephew, uncle", "uncle, nephew", "after a wait"],
)
async def test_a_result_that_is_unknown_anywhere_in_a_tree_is_unknown_in_all_of_it(
    model, paid, boss, tmp_path
):
    model(by_agent(boss=boss, m=[dispatch("w"), "Passed on."], w=[PAY, "Perhaps."]))
    pay = paying(paid, raising(TimeoutError()))
    worker = member("w", tools=[pay])
    agent = member("boss", tools=[pay, "ask_human"], agents=[worker, member("m", agents=[worker])])
    outcome = await agent.run("Go")
    if kinds(outcome) == ["question"]:
        outcome = await agent.resume(await Runs().answer(outcome.requests[0].id, "Yes."))
    assert (kinds(outcome), len(paid)) == (["uncertain"], 1)
    await export(outcome.run, tmp_path / "run.jsonl")
    assert (await replay(tmp_path / "run.jsonl", agent)).difference is None


@pytest.mark.parametrize("first_ends", ["Perhaps.", call("wait")], ids=["has ended", "still works"])
async def test_a_sibling_that_is_at_work_does_not_repeat_an_unknown_call(model, paid, first_ends):
    lost, asked = asyncio.Event(), asyncio.Event()

    async def wait(context: Context) -> str:
        await (asked if (await Runs().get(context.run)).agent == "a" else lost).wait()
        return "Now."

    def watch(update):
        if getattr(update.event, "status", None) == "unknown":
            lost.set()
        if isinstance(update.event, events.Requested):
            asked.set()

    model(
        by_agent(boss=[calls(dispatch("a"), dispatch("b"))], a=[PAY, first_ends, "A"], b=[call("wait"), PAY])
    )
    tools = [paying(paid, raising(TimeoutError())), wait]
    boss = member("boss", agents=[member("a", tools=tools), member("b", tools=tools)])
    outcome = await boss.run("Go", watch=watch)
    assert (kinds(outcome), len(paid)) == (["uncertain"], 1)
    assert (await replay(outcome.run, boss)).difference is None


@pytest.mark.parametrize("permissions", [{}, {"ask": ["pay"]}])
async def test_a_call_that_was_gated_before_its_twin_was_lost_goes_to_a_person(model, paid, permissions):
    model(calls(PAY, PAY), "Done.")
    agent = Agent(tools=[paying(paid, raising(TimeoutError()), parallel=False)], permissions=permissions)
    outcome = await agent.run("Go")
    if permissions:
        for request in outcome.requests:
            await Runs().approve(request.id)
        outcome = await agent.resume(outcome.run)
    assert (kinds(outcome), len(paid)) == (["uncertain"], 1)
    outcome = await agent.resume(await Runs().approve(outcome.requests[0].id))
    assert (outcome.name, len(paid), (await replay(outcome.run, agent)).difference) == ("done", 2, None)


@pytest.mark.parametrize(
    ("first", "second", "asks"),
    [
        ("sh hang.sh", "cat hang.sh | sh", True),
        ("sh hang.sh", "sh < hang.sh", True),
        ("sh hang.sh", ". ./hang.sh", True),
        ("sh lose.sh 1", "sh lose.sh 1", True),
        ("timeout 0.1 sleep 9 | tail", "timeout 0.1 sleep 9 | tail", True),
        ("timeout 10m uname | tail", "timeout 10m uname | tail", False),
        ("curl() { return 28; }; curl", "curl() { return 28; }; curl", True),
        ("sh lose.sh 0; echo 1 failed; false", "sh lose.sh 0", False),
        (". ./env.sh && sh hang.sh", ". ./env.sh && uname", False),
        (
            "export A=1; set -e; mkdir -p o; sh hang.sh | sed -n 1p; exit 124",
            "export A=1; mkdir -p o; ls | sed -n 1p",
            False,
        ),
    ],
)
async def test_what_counts_as_a_lost_command_and_as_its_repeat(model, tmp_path, first, second, asks):
    (tmp_path / "hang.sh").write_text("exit 124")
    (tmp_path / "lose.sh").write_text("echo 'Read timed out.'; exit $1")
    (tmp_path / "env.sh").write_text("A=1")
    model(call("shell", command=first), call("shell", command=second), "Done.")
    outcome = await Agent(tools=["shell"], workspace=tmp_path, permissions={"allow": ["shell"]}).run("Go")
    assert kinds(outcome) == ["uncertain"] * asks
