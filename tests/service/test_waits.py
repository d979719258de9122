"""A service wakes the runs that wait for a time or an event, and gets them through an outage."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from runtime.kit import by_agent, dispatch, member, results
from service.kit import reaches, start, until, working
from support.wire import Wire, call, error

from treadle import Agent, Output, Runs, Tool, ToolSourceError, messages
from treadle.core.events import Deferred
from treadle.service.outages import OutageBreaker
from treadle.stores.service import outages
from treadle.testing import replay

pytestmark = pytest.mark.usefixtures("store")
AWAY = error(503, headers={"retry-after": "0"})


@pytest.fixture(autouse=True)
def no_retries(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_RETRIES", "0")
    monkeypatch.chdir(tmp_path)


def team(*tools, **options):
    return member("boss", agents=[member("w", tools=list(tools))], **options)


async def fire(http, name, data, **headers):
    assert (await http.post("/api/events", json={"name": name, "data": data}, headers=headers)).is_success


async def deferred(http, runs):
    async def all_are():
        found = [(await http.get(f"/api/runs/{run}")).json() for run in runs]
        return all(each["retry_at"] and each["outcome"] is None for each in found)

    await until(all_are)


def notices(tmp_path):
    return [file.read_text() for file in tmp_path.glob("notice-*")]


async def test_a_sub_agent_sleeps_and_then_waits_for_an_event_that_times_out(use_wire):
    waits = [call("sleep", duration="1s"), call("wait_for_event", name="never", timeout="0.5s")]
    use_wire(Wire(by_agent(boss=[dispatch("w"), results], w=[*waits, results])))
    async with working(boss := team("wait")) as http:
        run = await start(http, "boss")
        await reaches(http, run, "done", output="The sleep is over. | The event never did not come in time.")
    assert (await replay(run, boss)).matches


async def test_each_event_since_the_run_began_ends_one_wait_that_it_matches(use_wire):
    ci = call("wait_for_event", name="ci", match={"build.id": 7})
    use_wire(
        Wire(by_agent(boss=[dispatch("w"), results], w=[call("ask_human", question="?"), ci, ci, results]))
    )
    async with working(boss := team("wait", "ask_human")) as http:
        await fire(http, "ci", {"build": {"id": 7}, "note": "too early"})
        run = await start(http, "boss")
        [request] = (await reaches(http, run, "waiting"))["requests"]
        await fire(http, "ci", {"build": {"id": 8}, "note": "another"})
        for _ in range(2):
            await fire(http, "ci", {"build": {"id": 7}, "note": "first"}, **{"Idempotency-Key": "a"})
        await Runs().answer(request["id"], "Go.")
        await until(lambda: _turns(run, 3))
        assert (await reaches(http, run, "waiting", reason="event"))["until"] is None
        await fire(http, "ci", {"build": {"id": 7}, "note": "second"})
        _, first, second = (await reaches(http, run, "done"))["output"].split(" | ")
    assert ('"first"' in first, '"second"' in second, "untrusted data" in first) == (True, True, True)
    assert (await replay(run, boss)).matches


async def test_a_script_is_woken_with_an_events_data_and_does_not_miss_a_timeout(use_wire, pay, paid):
    code = """
await pay(to="ann")
await sleep(duration="0.1s")
await pay(to=(await wait_for_event(name="ci"))["by"])
await wait_for_event(name="never", timeout="0.1s")
await pay(to="cy")
"""
    use_wire(Wire([call("run_code", code=code), results]))
    async with working(agent := Agent(tools=[pay, "wait", "code"])) as http:
        await reaches(http, run := await start(http), "waiting", reason="event")
        await fire(http, "ci", {"by": "bob"})
        assert "line 5" in (await reaches(http, run, "done"))["output"]
    assert paid == ["ann", "bob"]
    assert (await replay(run, agent)).matches


async def _turns(run, count):
    return any(each.turns >= count for each in await Runs().store.descendants(run))


async def test_runs_wait_out_an_outage_behind_one_probe_with_one_notice(use_wire, tmp_path, pay, paid):
    up, answer = [], by_agent(boss=[dispatch("w"), results], w=[call("pay", to="ann"), "Paid."])
    wire = use_wire(Wire(lambda seen: answer(seen) if up or not paid else AWAY))
    async with working(boss := team(pay, notify=[{"file": str(tmp_path / "notice-{id}")}])) as http:
        await deferred(http, runs := [await start(http, "boss")])
        runs += [await start(http, "boss") for _ in range(15)]
        await deferred(http, runs)
        assert (await http.get("/healthz")).status_code == 503
        assert (await http.get("/livez", headers={"authorization": ""})).status_code == 200
        up.append(True)
        for run in runs:
            await reaches(http, run, "done", output="Paid.")
        assert (await http.get("/healthz")).status_code == 200
    [notice] = notices(tmp_path)
    assert (len(paid), "deferred" in notice, len(wire.seen) < 16 * 5) == (16, True, True)
    assert (await replay(runs[0], boss)).matches


async def test_a_run_fails_at_its_limit_and_with_a_limit_of_zero_at_once(use_wire):
    use_wire(Wire(lambda seen: AWAY))
    async with working(Agent(limits={"outage": "1.5s"}), Agent(name="hasty", limits={"outage": 0})) as http:
        await reaches(http, await start(http, "hasty"), "failed", reason="model_error")
        await reaches(http, await start(http), "failed", reason="model_error", retry_at=None)


async def test_a_bad_key_fails_one_run_and_holds_the_rest_until_it_works(use_wire, tmp_path):
    fixed = []
    use_wire(Wire(lambda seen: "Hi." if fixed else error(401, "Invalid key")))
    async with working(Agent(notify=[{"file": str(tmp_path / "notice-{id}")}])) as http:
        await reaches(http, await start(http), "failed", reason="auth")
        await deferred(http, runs := [await start(http) for _ in range(4)])
        assert "refuses its key" in (await http.get("/healthz")).json()["status"]
        await asyncio.sleep(1.5)  # a probe meets the same error, and fails nothing
        fixed.append(True)
        for run in runs:
            await reaches(http, run, "done")
    assert len(notices(tmp_path)) == 1


async def test_runs_that_always_fail_hold_up_no_other(use_wire, monkeypatch):
    monkeypatch.setattr("treadle.service.outages.pause", lambda failures: 0.05 if failures < 3 else 30)
    wire = use_wire(Wire(lambda seen: error(500) if seen.prompt == "poison" else "Hi."))
    async with working(Agent()) as http:
        poisoned = [await start(http, prompt="poison") for _ in range(2)]
        await until(lambda: len(wire.seen) == 8)
        await deferred(http, poisoned)
        for run in [await start(http) for _ in range(3)]:
            await reaches(http, run, "done")
            assert not any(isinstance(each, Deferred) for each in await Runs().events(run))
        await deferred(http, poisoned)


async def test_an_outage_that_has_ended_is_not_written_again(use_wire, monkeypatch):
    use_wire(Wire([AWAY, "Hi."]))
    async with working(Agent()) as http:
        await reaches(http, await start(http), "done")
    database = Runs().store.database
    assert [bool(each.ended) for each in await database.read(outages.every)] == [True]
    monkeypatch.setattr(database, "write", lambda *_, **__: pytest.fail("It wrote."))
    await OutageBreaker(database, print).poll(["agent"])


async def test_tools_that_are_away_are_waited_for_and_an_approved_call_is_made_once(use_wire):
    faults, made = ["open", "call"], []

    class Server:
        instructions = ""
        tools = (Tool(messages.ToolSpec("send", "Send.", {"type": "object"}), lambda *_: Server.send()),)

        @asynccontextmanager
        async def open(self, site):
            if faults[:1] == ["open"]:
                raise ToolSourceError(faults.pop(0))
            yield self

        @staticmethod
        async def send():
            if faults:
                return Output((messages.Text(faults.pop()),), "error", away=True)
            made.append(True)
            return Output.of("Sent.")

    use_wire(Wire([call("send"), results]))
    async with working(agent := Agent(tools=[Server()])) as http:
        [request] = (await reaches(http, run := await start(http), "waiting"))["requests"]
        await Runs().approve(request["id"])
        await reaches(http, run, "done", output="Sent.")
    assert (made, (await replay(run, agent)).difference) == ([True], None)


async def test_a_probe_is_one_request_whatever_the_retries(use_wire, monkeypatch):
    monkeypatch.setenv("TREADLE_RETRIES", "2")
    wire = use_wire(Wire(lambda seen: AWAY))
    async with working(Agent()) as http:
        run = await start(http)

        async def deferrals():
            return sum(isinstance(event, Deferred) and event.tried for event in await Runs().events(run))

        async def probed():
            return await deferrals() >= 2

        await until(probed)
    assert len(wire.seen) - 2 <= await deferrals() + 1  # the first try has retries; the last may be cut short


async def test_a_filter_that_no_event_can_pass_holds_up_no_run(use_wire):
    wait = call("wait_for_event", name="ci", match={"9" * 5000: 1}, timeout="1s")
    use_wire(Wire([call("sleep", duration="1s"), wait, results]))
    async with working(Agent(tools=["wait"])) as http:
        run = await start(http)
        await fire(http, "ci", [1])
        assert "did not come" in (await reaches(http, run, "done"))["output"]
