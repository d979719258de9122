import asyncio
import shutil
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
from support.journals import until

from treadle import Agent, Context, Decision, Done, Limited, Limits, Review, Runs, Waiting, tool
from treadle import events as e
from treadle.testing import ScriptedModel, call, replay

SERVER = Path(__file__).parents[1] / "mcp_client" / "servers" / "current.py"


async def approve(request):
    return Decision("approve")


async def events_of(run, kind):
    journals = await Runs().store.journals(run)
    return [event for events in journals.values() for event in events if isinstance(event, kind)]


async def test_results_and_replies_are_used_in_their_order_and_nothing_runs(record):
    made = []

    def new_id() -> str:
        made.append(uuid.uuid4().hex)
        return made[-1]

    agent, file = await record(call("new_id"), call("new_id"), "Two ids.", tools=[new_id])
    before = await Runs().store.journals(file.stem)
    for source in (file, file.stem[:6]):
        report = await replay(source, agent)
        assert (report.matches, report.turns, report.notes) == (True, 3, ())
    assert (len(made), len(agent.model.views)) == (2, 3)
    assert (await Runs().store.journals(file.stem), len(await Runs().list())) == (before, 1)


async def test_only_the_first_difference_is_shown_and_briefly(record, pay):
    text = "\n".join(f"Rule {n}: {'be kind ' * 100}." for n in range(500))
    agent, file = await record(call("pay", to="Ann"), "Paid.", tools=[pay], instructions=text)
    changed = text.replace("kind .\nRule 251", "rude .\nRule 251").replace("Rule 400", "Law 400")
    found = (
        await replay(file, replace(agent, instructions=changed, permissions={"deny": ["pay"]}))
    ).difference
    signed = [line for line in found.diff.splitlines()[2:] if line[0] in "+-"]
    assert (found.kind, [line[-9:] for line in signed]) == ("instructions", ["be kind .", "be rude ."])
    assert len(found.diff) < 1500


async def test_a_changed_signature_is_a_difference_of_the_tool_schema(record, pay):
    agent, file = await record("Hello.", tools=[pay])

    def pay(to: str, amount: float = 1) -> str:
        """Pay someone."""

    found = (await replay(file, replace(agent, tools=[pay]))).difference
    assert (found.kind, found.subject) == ("tool schema", "pay")
    assert '"number"' in found.diff


async def test_a_gate_decision_names_its_call_turn_and_rules(record, pay):
    agent, file = await record(call("pay", to="Ann"), call("pay", to="Eve"), "Paid.", tools=[pay])
    found = (await replay(file, replace(agent, permissions={"ask": ["pay(Eve)"]}))).difference
    assert (found.kind, found.turn, found.subject) == ("gate decision", 2, 'pay {"to":"Eve"}')
    assert (found.recorded, found.today) == ("allow, by default", "ask, by the rule ask: pay(Eve)")
    assert (await replay(file, replace(agent, permissions={"allow": ["pay"]}))).matches


async def test_a_recording_that_runs_out_of_replies_differs_and_asks_no_model(record, pay):
    agent, file = await record(call("pay", to="Ann"), "Paid.", tools=[pay])
    header, *lines = file.read_text().splitlines()
    kept = [line for line in lines if '"Paid."' not in line or '"stopped"' in line]
    kept = [line for line in kept if '"checked"' not in line]
    file.write_text("\n".join([header.replace(f": {len(lines)}}}", f": {len(kept)}}}"), *kept]))
    found = (await replay(file, agent)).difference
    assert (found.kind, found.recorded, found.today) == ("outcome", "done: Paid.", "the model is asked")
    assert len(agent.model.views) == 2


async def test_checks_that_look_at_the_world_do_not_run(record, folder):
    fields = {
        "done_when": "echo x >> checks; test $(wc -l < checks) = 2",
        "review": Review(unless="touch seen; false"),
    }
    agent, file = await record("First.", "Second.", ask=approve, **fields)
    (folder / "checks").unlink()
    (folder / "seen").unlink()
    assert (await replay(file, agent)).matches
    assert list(folder.iterdir()) == []
    assert (await replay(file, replace(agent, review=False))).difference.kind == "outcome"


async def test_the_output_type_is_todays(record):
    from pydantic import BaseModel, field_validator

    def shape(least):
        class Total(BaseModel):
            n: int

            @field_validator("n")
            def enough(cls, n):
                assert n >= least
                return n

        return Total

    agent, file = await record("five", '{"n": 5}', output=shape(0))
    assert (await replay(file, replace(agent, output=shape(1)))).matches
    found = (await replay(file, replace(agent, output=shape(9)))).difference
    assert (found.kind, found.turn, found.recorded) == ("outcome", 2, "the answer is accepted")


async def test_a_workspace_that_is_gone_makes_no_difference(record, tmp_path):
    (old := tmp_path / "old" / "keys").mkdir(parents=True)
    (old.parent / "a.txt").write_text("one\n")
    (old.parent / "out").symlink_to(tmp_path)
    script = [
        call("edit_file", path=str(old.parent / "a.txt"), old="one", new="two"),
        [call("list_files", path="keys"), call("list_files", path="out"), call("read_file", path="x.pem")],
        "Done.",
    ]
    fields = {"tools": [{"files": {"hide": ["*.pem"]}}], "permissions": {"deny": ["list_files(keys/*)"]}}
    agent, file = await record(*script, ask=approve, workspace=old.parent, **fields)
    assert [each.status for each in await events_of(file.stem, e.CallFinished)] == [
        "ok",
        "error",
        "error",
        "denied",
    ]
    shutil.rmtree(old.parent)
    agent = replace(agent, workspace=None)
    assert (await replay(file, agent)).difference is None
    assert (await replay(file, replace(agent, permissions={}))).difference.kind == "gate decision"
    assert (await replay(file, replace(agent, tools=["files"]))).difference.kind == "gate decision"


async def test_an_mcp_server_is_not_started_and_its_rules_are_todays(record):
    def servers(command, name="calc"):
        return {"mcpServers": {name: {"command": command, "args": [str(SERVER)]}}}

    script = [call("calc__add", a="x"), call("calc__add", a=1, b=2), "3"]
    agent, file = await record(*script, mcp=servers(sys.executable), instructions="One.\n\nTwo.")
    assert "Add before you subtract" in file.read_text()
    assert (await replay(file, agent, live_tools=True)).difference is None
    agent = replace(agent, mcp=servers("${NOT_SET}"))
    assert (await replay(file, agent)).difference is None
    for change, kind in [
        ({"permissions": {"ask": ["calc__*"]}}, "gate decision"),
        ({"instructions": "One."}, "instructions"),
        ({"mcp": None}, "tool schema"),
        ({"mcp": servers("x", "other")}, "tool schema"),
    ]:
        assert (await replay(file, replace(agent, **change))).difference.kind == kind


async def test_skills_are_todays_and_their_sandbox_is_not_tried(record, folder, monkeypatch):
    (skill := folder / "skills" / "greet" / "SKILL.md").parent.mkdir(parents=True)
    skill.write_text("---\nname: greet\ndescription: Greets.\n---\nSay hello.")
    with monkeypatch.context() as sandbox:
        sandbox.setattr("treadle.tools.builtin.shell.Shell.check", lambda *_: asyncio.sleep(0))
        fields = {"skills": ["skills"], "tools": [{"shell": {"sandbox": True}}]}
        agent, file = await record(call("load_skill", name="greet"), "Hello.", **fields)
    monkeypatch.setenv("PATH", "")
    assert (await replay(file, agent)).difference is None
    skill.write_text(skill.read_text().replace("Greets", "Waves"))
    assert (await replay(file, agent)).difference.kind == "instructions"


async def test_a_raised_limit_replays_under_the_old_limit_or_the_new(pay):
    agent = Agent(
        ScriptedModel(call("pay", to="Ann"), "So far.", "Paid."), tools=[pay], limits=Limits(turns=1)
    )
    stopped, raised = await agent.run("Go."), replace(agent, limits=Limits(turns=5))
    assert isinstance(stopped, Limited)
    assert isinstance(await raised.resume(stopped.run), Done)
    assert [(await replay(stopped.run, each)).matches for each in (agent, raised)] == [True, True]
    assert (await replay(stopped.run, replace(agent, limits=Limits(turns=9)))).difference.subject == "limits"


async def test_a_run_whose_agent_was_edited_on_the_way_replays_with_the_new_one(pay):
    agent = Agent(ScriptedModel(call("pay", to="Ann"), "Paid.", "Hello."), tools=[pay])
    run, edited = (await agent.run("Go.")).run, replace(agent, tools=[], instructions="Chat.")
    await edited.send(run, "Hi.")
    report = await replay(run, edited)
    assert (report.matches, "edited during the run" in str(report)) == (True, True)


@pytest.mark.parametrize("slow", ["model", "tool", "child"])
async def test_a_time_limit_strikes_where_it_did(slow):
    class Stuck(ScriptedModel):
        async def reply(self, view, emit):
            return await (super().reply(view, emit) if self.unused else asyncio.Future())

    async def hang() -> str:
        return await asyncio.Future()

    script = {"model": [], "tool": [call("hang")], "child": [call("dispatch_agent", agent="kid", task="Go")]}
    agent = Agent(Stuck(*script[slow]), tools=[hang], agents=[Agent(name="kid")], limits=Limits(time=0.3))
    outcome = await agent.run("Go.")
    assert (outcome.name, outcome.reason) == ("limit", "time")
    assert (await replay(outcome.run, agent)).difference is None


async def test_an_expired_request_expires_again(pay):
    fields = {"tools": [pay], "permissions": {"ask": ["pay"]}, "limits": Limits(wait_time=0.05)}
    agent = Agent(ScriptedModel(call("pay", to="Ann"), "Nobody came."), **fields)
    run = (await agent.run("Go.")).run

    async def done():
        return isinstance(await agent.resume(run), Done)

    await until(done)
    assert [each.decision for each in await events_of(run, e.Decided)] == [None]
    assert (await replay(run, agent)).difference is None


async def test_children_are_capped_by_a_shared_budget_as_they_were(pay):
    busy = Agent(ScriptedModel(*(call("pay", to=str(n) * 200) for n in range(200))), name="busy", tools=[pay])
    both = [call("dispatch_agent", agent="busy", task=task) for task in "AB"]
    agent = Agent(ScriptedModel(both), agents=[busy], limits=Limits(tokens=4000))
    outcome = await agent.run("Go.")
    assert await events_of(outcome.run, e.Capped)
    report = await replay(outcome.run, agent)
    assert (report.difference, report.runs) == (None, 3)


async def test_a_grant_for_the_rest_of_the_run_holds_in_replay(record, pay):
    async def always(request):
        return Decision("approve", always=True)

    script = [[call("pay", to="Ann"), call("pay", to="Bob")], call("pay", to="Cy"), "Paid."]
    agent, file = await record(*script, tools=[pay], permissions={"ask": ["pay"]}, ask=always)
    assert len(await events_of(file.stem, e.Decided)) == 1
    assert (await replay(file, agent)).difference is None


async def test_a_run_whose_tools_never_started_replays(record):
    agent, file = await record(mcp={"mcpServers": {"gone": {"command": "/no/such/program"}}})
    assert (await Runs().get(file.stem)).outcome.reason == "tool_source"
    assert (await replay(file, agent)).matches


@pytest.mark.parametrize("live_tools", [False, True])
async def test_a_child_that_a_tool_dispatched_is_held_against_todays(pay, paid, live_tools):
    def team(**child):
        model = ScriptedModel(call("pay", to="Ann"), "Paid.", "Nothing to do.")
        clerk = Agent(model, name="clerk", tools=[pay], **child)

        @tool(idempotent=True)
        async def fan_out(context: Context) -> list[str]:
            return [(await context.dispatch(clerk, task)).output for task in ("Pay.", "Rest.")]

        return Agent(ScriptedModel(call("fan_out"), "Done."), tools=[fan_out], permissions={"ask": ["pay"]})

    agent = team()
    waiting = await agent.run("Go.")
    assert isinstance(waiting, Waiting)
    assert (await replay(waiting.run, team(), live_tools=live_tools)).difference is None
    assert isinstance(await agent.resume(await Runs().approve(waiting.requests[0].id)), Done)
    report = await replay(waiting.run, team(), live_tools=live_tools)
    assert (report.difference, report.runs, report.notes, len(paid)) == (None, 3, (), 1 + live_tools)
    found = (await replay(waiting.run, team(instructions="Hurry."), live_tools=live_tools)).difference
    assert (found.agent, found.kind, len(paid)) == ("clerk", "instructions", 1 + live_tools)
