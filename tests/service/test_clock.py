"""A clock that is wrong for a moment does nothing, and what one stored that was wrong for long recovers."""

import asyncio
import time
from functools import partial

import pytest
from service.kit import listed, reaches, start, until, working
from support.service import receiver
from support.wire import Wire, error

from treadle import Agent, Runs
from treadle.util import clock

YEAR = 365 * 86400


@pytest.fixture
def shift(monkeypatch):
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


@pytest.fixture
def believed(monkeypatch):
    """As if each jump had lasted."""
    monkeypatch.setattr(clock, "_DOUBT", 0)


@pytest.mark.parametrize("jump", [YEAR, -YEAR])
async def test_a_brief_jump_starts_no_job_ends_no_sleep_and_leaves_no_time_behind(wire, shift, jump):
    async with working(Agent(tools=["wait"], triggers=[{"cron": "0 3 1 6 *"}])) as http:
        before = await start(http, prompt='call sleep {"duration": "1h"}')
        await reaches(http, before, "waiting")
        shift(jump)
        during = await start(http, prompt='call sleep {"duration": "1h"}')
        await reaches(http, during, "waiting")
        await asyncio.sleep(1)
        shift(0)
        await asyncio.sleep(0.5)
        runs = await listed(http, "runs")
    assert [run["run"] for run in runs] == [during, before]
    assert all(0 < run["until"] - time.time() < 3600 for run in runs)


async def test_a_brief_jump_expires_no_request(wire, shift):
    async with working(Agent(tools=["ask_human"], limits={"wait_time": "1h"})) as http:
        run = await start(http, prompt='call ask_human {"question": "Which?"}')
        await reaches(http, run, "waiting")
        shift(YEAR)
        [request] = await Runs().inbox()
        await Runs().answer(request.id, "This.")
        await reaches(http, run, "done")


async def test_an_outage_that_was_met_while_the_clock_was_ahead_ends(
    use_wire, store, believed, shift, monkeypatch
):
    monkeypatch.setenv("TREADLE_RETRIES", "0")
    fixed = []
    use_wire(Wire(lambda seen: "Hi." if fixed else error(401, "Invalid key")))
    shift(3600)
    async with working(Agent()) as http:
        await reaches(http, await start(http), "failed")
        held = await start(http)
        await until(lambda: retry_at(held))
        fixed.append(True)
        shift(0)
        await reaches(http, held, "done")


async def retry_at(run):
    return (await Runs().get(run)).retry_at


async def test_a_sleep_that_began_while_the_clock_was_ahead_still_ends(wire, store, shift):
    shift(3600)
    async with working(Agent(tools=["wait"])) as http:
        await reaches(http, run := await start(http, prompt='call sleep {"duration": "2s"}'), "waiting")
        shift(0)
        await reaches(http, run, "done")


async def test_an_event_reaches_a_run_though_the_clock_went_back_between_them(wire, store, shift):
    async with working(Agent(tools=["wait"])) as http:
        await reaches(http, run := await start(http, prompt='call wait_for_event {"name": "ci"}'), "waiting")
        shift(-3600)
        await http.post("/api/events", json={"name": "ci"})
        await reaches(http, run, "done")


@pytest.mark.parametrize("jump", [YEAR, 3600, -YEAR])
async def test_a_schedule_recovers(wire, believed, shift, jump):
    async def fired_after(moment):
        return [
            run for run in await Runs().list(since=moment, until=moment + 600) if "missed" not in run.labels
        ]

    async with working(Agent(triggers=[{"cron": "* * * * * *", "missed": "skip"}])):
        for seconds in (0, jump, 0):
            shift(seconds)
            await until(partial(fired_after, time.time()))


async def test_a_clock_that_was_behind_starts_nothing_and_forgets_no_spend(wire, believed, shift, one_day):
    agent = Agent(triggers=[{"cron": "0 3 1 * *"}], next_run=True, price={"input": 1000, "output": 1000})
    async with working(agent) as http:
        run = await start(http, prompt='call schedule_next_run {"after": "1h", "prompt": "Again."}')
        cost = (await reaches(http, run, "done"))["usage"]["cost"]
        await asyncio.sleep(1)
        for seconds in (-YEAR, 0):
            shift(seconds)
            await asyncio.sleep(1)
        assert [each["run"] for each in await listed(http, "runs")] == [run]
        assert (await http.get("/api/agents")).json()["agents"][0]["spent_today"] == pytest.approx(cost)


async def test_rates_spend_next_runs_and_retries_recover_after_a_restart(wire, store, shift, one_day):
    with receiver(500) as target:
        agent = Agent(
            price={"input": 1000, "output": 1000},
            rate={"runs": 1, "per": "1s"},
            next_run={"min": "1s"},
            deliver=[{"webhook": target.url}],
        )
        shift(YEAR)
        async with working(agent) as http:
            run = await start(http, prompt='call schedule_next_run {"after": "3s", "prompt": "Again."}')
            cost = (await reaches(http, run, "done"))["usage"]["cost"]
            await until(lambda: target.posts)
        shift(0)
        async with working(agent) as http:
            await listed(http, "runs", 2, outcome="done")
            await listed(http, "deliveries", 2, state="sent")
            assert (await http.get("/api/agents")).json()["agents"][0]["spent_today"] > cost > 0
