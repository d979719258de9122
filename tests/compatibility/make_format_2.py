"""Writes 2.store, 2.postgres.sql, 2.jsonl and 2.exports/. Delete this file once format 2 is released.

.venv/bin/python tests/compatibility/make_format_2.py
"""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from compatibility import format_2  # noqa: E402
from service.kit import until  # noqa: E402
from support.postgres import programs, running_cluster  # noqa: E402
from support.slack import Refused, Slack  # noqa: E402
from support.wire import Wire, error  # noqa: E402

from treadle import Agent, Blocked, Limits, Runs, Service, events, export, fork  # noqa: E402
from treadle.testing import ScriptedModel, call  # noqa: E402


class CuttingSlack(Slack):
    def _postmessage(self, channel, **given):
        if any("A long answer" in str(each) for each in self.messages):
            raise Refused("is_archived")
        return super()._postmessage(channel, **given)


class Blocking:
    def on_answer(self, text, context):
        raise Blocked("It says too much.")


async def approve(runs, outcome, **options):
    return await runs.approve(outcome.requests[0].id, by="ann", **options)


async def in_a_program(agents, runs, folder):
    (folder / "AGENTS.md").write_text("Show your work.")
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    options = {"labels": {"team": "sums"}, "history": history, "deps": {"user": 12}, "scope": "user-12"}
    assert (await agents["desk"].run("What is 17 + 38?", run_id="finished", **options)).output == "55"

    for name in ("sleeper", "guarded", "builder", "boss", "writer", "broken"):
        await agents[name].run("Go.", run_id=name)
    await agents["dry"].run("Go.", run_id="dry", dry_run=True)
    await agents["chat"].run("My card is 4242 4242 4242 4242.", conversation="user-12", labels={"user": "12"})
    await agents["rows"].map(["Look.", "A refund."], limits=Limits(cost=5))

    outcome = await agents["edited"].run("Go.", run_id="edited")
    outcome = await agents["edited"].resume(await approve(runs, outcome, arguments={"dollars": 30}))
    await approve(runs, outcome, arguments={"dollars": 40})  # it stays in the mail
    outcome = await agents["scripted"].run("Go.", run_id="scripted")
    await agents["scripted"].resume(await approve(runs, outcome))
    outcome = await agents["boss"].run("Go.", run_id="woken")
    await agents["boss"].resume(await approve(runs, outcome))
    await fork("woken", 2, agent=agents["boss"])
    await agents["edited"].run("Go.", run_id="cancelled")
    await runs.cancel("cancelled", by="ann")

    rude = Agent(ScriptedModel("No.", "Still no."), middleware=[Blocking()])
    await rude.run("Go.", run_id="vetoed")
    await runs.store.post({"vetoed": events.Withdrawn()})  # as an editor's session does after a refusal
    await rude.send("vetoed", "Again.")

    def page(n: int) -> str:
        """Read a page."""
        return f"Row {n}. " * 300

    def read_on(view):
        if not view.tools or view.tool_choice == "none":
            return "A summary."
        return ["Next. " * 150, call("page", n=len(model.views))]

    await Agent(ScriptedModel(call("page", n=1), "Read."), tools=[page]).map(
        ["Read."], limits=Limits(tokens=1)
    )
    model = ScriptedModel(*[read_on] * 30)
    await Agent(model, tools=[page], context_window=4000, limits=Limits(turns=12)).run("Read.", run_id="long")


async def in_a_service(agents, runs, store):
    def count(sql):
        with closing(sqlite3.connect(store)) as connection:
            return connection.execute(f"SELECT count(*) FROM {sql}").fetchone()[0]

    async def reaches(run, outcome):
        async def reached():
            return getattr((await runs.get(run)).outcome, "name", None) == outcome

        await until(reached)
        return run

    async with Service(
        [agents[name] for name in format_2.SERVED], url="https://agents.example.com"
    ) as service:

        def start(agent, label=None):
            return service.start(agent, "Go.", labels={"case": label or agent})

        await service.pause("paused")
        for text in ("One.", "Two."):  # the second is queued
            await service.start("paused", text, conversation="ann", labels={"case": "paused"})
        heard = await reaches(await start("listener", "heard"), "waiting")
        await service.fire("build", {"id": 7, "state": "red"})
        await reaches(heard, "done")
        await reaches(await start("listener"), "waiting")
        await reaches(await start("approver"), "waiting")
        unseen = await reaches(await start("approver", "unseen"), "waiting")
        await until(lambda: count("outbox WHERE state = 'sent'") == 4)
        await start("verbose")
        await until(lambda: count("sent_parts") and count("outbox WHERE state = 'failed'"))
        await service.fire("report")
        await start("stalled")
        await until(
            lambda: count("failing_targets WHERE agent = 'reporter'") and count("waits WHERE call = ''")
        )
    await runs.store.update_index()
    await agents["approver"].resume(await approve(runs, await runs.get(unseen)))  # no service sees it end


async def write_exports(store):
    """The finished run, and as few others as hold every other kind of event."""
    runs = Runs(store)
    trees = {each.run: await runs.store.journals(each.run) for each in await runs.list(limit=100)}
    kinds = {run: {type(event) for each in tree.values() for event in each} for run, tree in trees.items()}
    await export("finished", HERE / "2.jsonl", store=store)
    shutil.rmtree(HERE / "2.exports", ignore_errors=True)
    (HERE / "2.exports").mkdir()
    missing = set().union(*kinds.values()) - kinds["finished"]
    while missing:
        run = max(kinds, key=lambda run: len(kinds[run] & missing))
        name = min(kind.__struct_config__.tag for kind in kinds[run] & missing)
        await export(run, HERE / "2.exports" / f"{name}.jsonl", store=store)
        missing -= kinds[run]
    runs.store.close()


async def write_schema():
    with running_cluster() as cluster:
        runs = Runs(url := cluster.new_database())
        await runs.store.check()
        runs.store.close()
        dump = subprocess.check_output(
            [programs() / "pg_dump", "--schema-only", "--no-owner", url], text=True
        )
    code = " ".join(line.strip() for line in dump.splitlines() if not line.startswith(("--", "\\")))
    statements = [each.strip().replace("( ", "(").replace(" )", ")") for each in code.split(";")]
    lines = [
        "-- The schema that the release of format 2 created, from pg_dump --schema-only, and its one row.",
        *(f"{each};" for each in statements if each.startswith(("CREATE", "ALTER"))),
        "INSERT INTO treadle.format VALUES (2);",
    ]
    (HERE / "2.postgres.sql").write_text("\n".join(lines) + "\n")


async def main(folder):
    store = folder.parent / "journal.db"

    def model(seen):
        return error(503) if seen.system.startswith("stalled") else format_2.MODEL(seen)

    with Wire(model) as wire, CuttingSlack() as slack:
        os.environ |= wire.env | {"SLACK_API_URL": f"{slack.url}/api/", "REPORT": "/", "TREADLE_RETRIES": "0"}
        os.environ |= {"TREADLE_STORE": str(store), "XDG_DATA_HOME": str(folder.parent)}
        agents, runs = format_2.agents([], folder), Runs(store)
        await in_a_program(agents, runs, folder)
        await in_a_service(agents, runs, store)
        assert not wire.rejected, wire.rejected
    runs.store.close()
    format_2.relocate(store, str(folder), format_2.ROOT)
    (HERE / "2.store").unlink(missing_ok=True)
    with closing(sqlite3.connect(store)) as connection:
        connection.execute("VACUUM INTO ?", [str(HERE / "2.store")])
    assert str(folder.parent).encode() not in (HERE / "2.store").read_bytes()
    await write_exports(shutil.copy(HERE / "2.store", folder))
    await write_schema()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        (work := Path(temporary).resolve() / "work").mkdir()
        os.chdir(work)
        asyncio.run(main(work))
