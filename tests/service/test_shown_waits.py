"""The console steers a service, and it and the protocols say truly what a run waits for."""

import json
import re
from pathlib import Path

from service.kit import reaches, start, until, working
from support.service import TOKEN
from support.wire import Wire, error

from treadle import Agent

SLEEP = 'call sleep {"duration": "2d"}'


async def signed_in(http):
    """Returns a function that submits one of the console's forms, and gives the page that follows."""
    http.base_url = "http://127.0.0.1"
    page = await http.get("/", params={"token": TOKEN}, follow_redirects=True)
    key = re.search(r'name="form_key" value="(\w+)"', page.text)[1]

    async def submit(path, **fields):
        return await http.post(path, data={"form_key": key, **fields}, follow_redirects=True)

    return submit


async def test_the_console_pauses_triggers_resumes_and_reloads(use_wire, tmp_path):
    use_wire(Wire([error(400), error(400), "Fine."]))
    (tmp_path / "job.md").write_text("---\ntriggers: [{cron: '0 3 1 1 *'}]\n---\n")
    async with working(tmp_path) as http:
        submit = await signed_in(http)
        assert ">Unpause<" in (await submit("/agents/job/pause")).text
        page = await submit("/agents/job/trigger")
        assert "Agent job is paused" in page.text
        assert ">Paused<" in (await http.get("/runs")).text
        await submit("/unpause")
        await reaches(http, run := page.url.path.split("/")[-1], "failed")
        assert ">Resume<" in (await http.get(f"/runs/{run}")).text
        await submit(f"/runs/{run}/resume")
        await reaches(http, run, "failed")
        assert "Resume all that failed" in (await http.get("/agents")).text
        await submit("/agents/job/resume")
        await reaches(http, run, "done")
        (tmp_path / "job.md").write_text("---\nmodle: x\n---\n")
        assert "served as it was" in (await submit("/reload")).text


async def test_the_console_says_what_a_run_waits_for(wire):
    Path("agents").mkdir()
    Path("agents/old.md").write_text("---\ntools: [wait, ask_human]\n---\n")
    async with working("agents") as http:
        submit = await signed_in(http)
        for prompt, said in [
            (SLEEP, "It is sleeping until"),
            ('call wait_for_event {"name": "built"}', "event built"),
        ]:
            await reaches(http, run := await start(http, "old", prompt), "waiting")
            for path in (f"/runs/{run}", "/runs", f"/runs/{run}/export?format=html"):
                text = (await http.get(path)).text
                assert said in text
                assert "a person" not in text
        asking = await reaches(
            http, await start(http, "old", 'call ask_human {"question": "Which?"}'), "waiting"
        )
        Path("agents/old.md").rename("agents/new.md")
        await submit("/reload")
        for path in ("/", "/agents", f"/runs/{run}"):
            text = (await http.get(path)).text
            assert "Nothing serves the agent old" in text and "<code>treadle cancel RUN</code>" in text
        assert "Nothing will wake it" in text and "A service wakes it" not in text
        refused = await submit(f"/inbox/{asking['requests'][0]['id']}", verb="answer", text="This.")
        assert (refused.status_code, "this request stays open" in refused.text) == (409, True)


async def test_the_console_shows_an_outage(use_wire, monkeypatch):
    monkeypatch.setenv("TREADLE_RETRIES", "0")
    use_wire(Wire(lambda seen: error(503)))
    async with working(Agent()) as http:
        await signed_in(http)
        run = await start(http)

        async def shown():
            text = (await http.get(f"/runs/{run}")).text
            return "It tries again by" in text and "to be back" in text and "Nothing is driving" not in text

        await until(shown)


async def test_ag_ui_ends_a_sleep_with_its_time_and_no_empty_interrupt(wire):
    body = {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": SLEEP}]}
    async with working(Agent(tools=["wait"])) as http:
        text = (await http.post("/ag-ui/agent", json=body | {"tools": [], "context": []})).text
    events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data:")]
    assert any(each.get("name") == "treadle.waiting" for each in events)
    assert events[-1]["code"] == "waiting.timer"
    assert "sleeping until" in events[-1]["message"]


async def test_an_mcp_client_is_told_of_a_sleep_and_of_nothing_to_decide(wire):
    request = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "agent", "arguments": {"prompt": SLEEP}},
    }
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    async with working(Agent(tools=["wait"])) as http:
        http.headers["accept"] = "application/json, text/event-stream"
        opened = await http.post("/mcp", json=request | {"method": "initialize", "params": hello})
        http.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        await http.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"})
        text = (await http.post("/mcp", json=request)).text
    assert "sleeping until" in text
    assert "Afterwards, call this tool" in text
    assert "Only they may decide" not in text
