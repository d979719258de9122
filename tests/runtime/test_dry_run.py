import json
from dataclasses import replace
from pathlib import Path

import pytest
from runtime.kit import by_agent, dispatch, member
from support.command import treadle
from support.wire import call, calls, say

from treadle import Agent, ConfigError, Context, Done, Runs, Waiting, fork, tool
from treadle.testing import Trace, replay


@tool(read_only=True)
def balance() -> int:
    return 70


def plan(outcome):
    return [(each.agent, each.tool, each.arguments, each.needs_approval) for each in outcome.withheld]


def pays_then_answers(seen):
    return say("Paid.") if seen.last.role == "tool" else call("pay", to="ann")


async def test_reads_run_and_effects_are_gated_and_then_withheld(wire, pay, paid):
    attempts = [call("pay", to=name) for name in ("ann", "bob", "eve")]
    wire.add(calls(call("balance"), *attempts, call("pay", amount="x")), say("Paid."))
    rules = {"ask": ["pay(to=bob)"], "deny": ["pay(to=eve)"]}
    agent = Agent(tools=[balance, pay], permissions=rules)
    outcome = await agent.run("Pay.", dry_run=True)
    assert isinstance(outcome, Done) and outcome.dry_run and paid == []
    assert plan(outcome) == [("agent", "pay", {"to": "ann"}, False), ("agent", "pay", {"to": "bob"}, True)]
    read, first, second, denied, invalid = wire.seen[-1].results
    assert read == "70" and first == second and "dry run" in first
    assert "Denied" in denied and "dry run" not in invalid
    assert (await replay(outcome.run, agent)).matches
    assert (await replay(outcome.run, agent, live_tools=True)).matches and paid == []


async def test_it_holds_through_sub_agents_and_scripts(wire, pay, paid):
    code = "for name in ('ann', 'bob'):\n    await pay(to=name)\nawait balance()"
    script = by_agent(
        boss=[dispatch("clerk"), say("Done.")], clerk=[call("run_code", code=code), say("Paid.")]
    )
    wire.add(*[script] * 4)
    boss = member(
        "boss", agents=[member("clerk", tools=["code", pay, balance])], permissions={"ask": ["pay"]}
    )
    outcome = await boss.run("Pay.", dry_run=True)
    assert plan(outcome) == [("clerk", "pay", {"to": name}, True) for name in ("ann", "bob")]
    assert paid == [] and "70" in wire.seen[2].results[0] and "dry run" in wire.seen[2].results[0]
    assert (await replay(outcome.run, boss)).matches


async def test_no_file_note_job_check_or_setup_has_an_effect(wire, tmp_path):
    @tool(read_only=True)
    async def peek(context: Context) -> None:
        await context.memory.save("bob", "Ann likes tea, says Bob.")

    wire.add(
        calls(
            call("peek"),
            call("write_file", path="a.txt", content="new\n"),
            call("save_memory", key="ann", text="Ann likes tea."),
            call("shell", command=f"touch {tmp_path}/job", background=True),
        ),
        call("search_memory", query="tea"),
        say("Done."),
    )
    agent = Agent(
        tools=["files", "memory", "shell", peek],
        permissions={"allow": ["*"]},
        workspace={"path": f"{tmp_path}/work/{{run}}", "setup": f"touch {tmp_path}/setup"},
        done_when=f"touch {tmp_path}/check",
        review={"matches": "Done", "unless": f"touch {tmp_path}/review"},
    )
    outcome = await agent.run("Go.", dry_run=True)
    assert isinstance(outcome, Done) and [each for each in tmp_path.rglob("*") if each.is_file()] == []
    assert [each.tool for each in outcome.withheld] == ["write_file", "save_memory", "shell"]
    assert "+new" in outcome.withheld[0].preview and "Ann likes" not in wire.seen[-1].results[-1]
    shown = str(await Runs().events(outcome.run))
    assert all(words in shown for words in ("setup did not run", "was not checked", "to review"))
    assert (await replay(outcome.run, agent)).matches


async def test_a_setup_that_is_declared_harmless_runs(wire, tmp_path):
    wire.add(call("read_file", path="a.txt"), say("Done."))
    workspace = {"path": f"{tmp_path}/{{run}}", "setup": "echo cloned > a.txt", "setup_in_dry_run": True}
    await Agent(tools=["files"], workspace=workspace).run("Go.", dry_run=True)
    assert "cloned" in wire.seen[-1].results[0]


async def test_it_stays_dry_when_it_is_resumed_continued_or_forked(wire, pay, paid):
    wire.add(call("balance"), call("pay", to="ann"), say("Paid."), *[pays_then_answers] * 4)
    agent = Agent(tools=[balance, pay], permissions={"ask": ["balance"]})
    waiting = await agent.run("Pay.", dry_run=True)
    assert isinstance(waiting, Waiting) and waiting.requests[0].dry_run
    await Runs().approve(waiting.requests[0].id)
    assert len((await agent.resume(waiting.run)).withheld) == 1
    assert len((await agent.send(waiting.run, "Do it for real.")).withheld) == 2
    assert len((await fork(waiting.run, 1, agent=agent)).withheld) == 1
    assert paid == []


async def test_asking_a_real_run_to_be_dry_is_refused_and_its_fork_can_be(wire, pay, paid):
    wire.add("Hello.", *[pays_then_answers] * 2)
    real = await (agent := Agent(tools=[pay])).run("Hello.")
    for going_on in (agent.send(real.run, "Pay.", dry_run=True), agent.resume(real.run, dry_run=True)):
        with pytest.raises(ConfigError, match="dry or real from its start"):
            await going_on
    assert len((await fork(real.run, 1, "Pay.", agent=agent, dry_run=True)).withheld) == 1 and paid == []


async def test_dry_and_real_runs_never_stand_in_for_each_other(wire, pay, paid):
    wire.add(*[pays_then_answers] * 14)
    agent = Agent(tools=[pay])
    for dry_run in (True, False, True):
        assert (await agent.run("Pay.", conversation="k", dry_run=dry_run)).dry_run == dry_run
        assert (await agent.map(["Pay."], batch="b", dry_run=dry_run))[0].dry_run == dry_run
    assert len(paid) == 2
    for dry_run in (True, False):
        await agent.run("Pay.", run_id=f"job-{dry_run}", dry_run=dry_run)
        with pytest.raises(ConfigError, match="dry run"):
            await agent.run("Pay.", run_id=f"job-{dry_run}", dry_run=not dry_run)
    with pytest.raises(ConfigError, match="is a real one"):
        await replace(agent, dry_run=True).send("job-False", "Again.")
    assert len(paid) == 3


def test_the_command_line_shows_the_plan_and_marks_the_run(wire):
    wire.add(*[call("write_file", path="a.txt", content="<b>new\n"), say("Written.")] * 2)
    told = treadle("run", "--dry-run", "--tools", "files", "-q", "Write.")
    assert told.stdout == "Written.\n" and "+<b>new" in told.stderr and "needs approval" in told.stderr
    found = json.loads(treadle("run", "--dry-run", "--tools", "files", "--json", "Write.").stdout)
    assert found["dry_run"] and found["withheld"][0]["arguments"]["path"] == "a.txt"
    assert "done (dry run)" in treadle("runs").stdout
    assert "write_file withheld" in treadle("show", found["run"]).stdout
    page = treadle("show", found["run"], "--html").stdout
    assert "Dry run: 1 call withheld" in page and "<b>new" not in page
    Trace.of(found["run"]).assert_not_called("write_file")
    assert not Path("a.txt").exists()


async def test_a_read_that_needs_approval_waits_and_says_that_it_would_really_run(wire):
    wire.add(call("read_file", path="a.txt"))
    agent = Agent("openai:gpt", tools=["files"], permissions={"ask": ["read_file"]})
    [request] = (await agent.run("Go.", dry_run=True)).requests
    assert request.text.endswith("the call only reads, so it really runs if you approve.")
