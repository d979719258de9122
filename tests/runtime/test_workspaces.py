"""A workspace for each run, and `include`."""

import asyncio
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from runtime.kit import by_agent, dispatch, member
from service.kit import reaches, until, working
from support.command import spawn, treadle
from support.service import SECRET, github
from support.wire import Wire, call, say

from treadle import Agent, ConfigError, Done, Failed, Runs, Waiting, export, fork
from treadle.core import events as e
from treadle.testing import replay

GIT = "git -c user.name=A -c user.email=a@example.com"
CLONE = "git clone -q ../../repo ."


def sh(command, cwd):
    subprocess.run(command, shell=True, cwd=cwd, check=True, capture_output=True)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    sh(f"git init -q && echo one > a.txt && git add . && {GIT} commit -qm one", tmp_path / "repo")


def worker(setup="echo made >> ../../setups; echo one > a.txt", keep=None, **options):
    options = {"tools": ["files", "shell"], "permissions": {"allow": ["shell", "write_file"]}} | options
    return Agent("openai:gpt", workspace={"path": "work/{run}", "setup": setup, "keep": keep}, **options)


def setups():
    return len(Path("setups").read_text().split())


async def test_each_run_has_a_folder_that_is_made_once_and_lasts_while_it_waits(wire):
    agent = worker(keep=0, permissions={})
    wire.add(call("shell", command="cat a.txt; pwd"), say("Other."), say("Done."))
    parked = await agent.run("Go.")
    other = await agent.run("Go.")
    assert isinstance(parked, Waiting) and isinstance(other, Done)
    assert os.listdir("work") == [parked.run]
    await agent.resume(await Runs().approve(parked.requests[0].id))
    assert wire.seen[-1].results[0].split() == ["one", os.path.realpath(f"work/{parked.run}")]
    assert (setups(), os.listdir("work")) == (2, [])


def test_a_crash_in_setup_leaves_no_half_made_folder_and_loses_no_prompt(wire):
    setup = "ls > ../../found; touch half; if mkdir ../../crashed; then sleep 60; fi; touch whole"
    Path("a.md").write_text(f"---\nmodel: openai:gpt\nworkspace:\n  path: w/{{run}}\n  setup: {setup}\n---\n")
    with spawn("run", "-a", "a.md", "Remember me.") as process:
        asyncio.run(until(Path("crashed").exists))
        process.kill()
    [run] = os.listdir("w")
    wire.add(say("Done."))
    assert treadle("resume", run).exit_code == 0
    assert (Path("found").read_text(), sorted(os.listdir(f"w/{run}"))) == ("", ["half", "whole"])
    assert wire.seen[0].prompt == "Remember me."


async def test_a_failed_setup_is_an_outcome_with_its_output_and_can_be_resumed(wire):
    agent = worker("touch half; cat ../../needed")
    failed = await agent.run("Go.")
    assert isinstance(failed, Failed) and failed.reason == "workspace"
    assert "exit code 1" in failed.detail and "needed: No such file" in failed.detail
    Path("needed").touch()
    wire.add(say("Done."))
    assert (await agent.resume(failed.run)).output == "Done."
    assert (await replay(failed.run, agent)).difference is None


async def test_setup_has_a_deadline(wire):
    failed = await worker("echo begun; sleep 60", limits={"tool_time": 0.3}).run("Go.")
    assert failed.reason == "workspace" and "Killed after 0.3 s" in failed.detail


async def test_a_payload_reaches_setup_only_as_bounded_variables_under_a_prefix(wire):
    Path("a.md").write_text(f"""---
model: openai:gpt
workspace:
  path: work/{{run}}/repo
  setup: env -0 > ../../../env; echo "${{TREADLE_TRIGGER_ISSUE_TITLE}}" > ../../../title
  keep: 0s
triggers: [{{webhook: issues, scheme: github, secret: "{SECRET}", prompt: "Fix {{issue.number}}."}}]
---""")
    title = "$(touch ../../../ran); `touch ../../../ran`"
    payload = {"issue": {"number": 7, "title": title, "body": "x" * 9000, "tags": ["a\0b"]}, "PATH": "/no"}
    payload |= {"x=1\nGIT_DIR": "no", "many": [[[n] for n in range(3000)]]}
    body = json.dumps(payload).encode()
    wire.add(say("Done."))
    async with working(Agent.load("a.md")) as http:
        run = (await http.post("/hooks/issues", content=body, headers=github(body))).json()["run"]
        await reaches(http, run, "done")
        await until(lambda: not os.listdir("work"))
    env = dict(each.split("=", 1) for each in Path("env").read_text().split("\0") if each)
    given = {name[16:]: value for name, value in env.items() if name.startswith("TREADLE_TRIGGER_")}
    assert (given["ISSUE_NUMBER"], given["ISSUE_TAGS_0"], given["PATH"]) == ("7", "a\ufffdb", "/no")
    assert len(given) == 1000 and "ISSUE_BODY" not in given
    assert (env["PATH"], env["TREADLE_RUN"]) == (os.environ["PATH"], run) and "GIT_DIR" not in env
    assert Path("title").read_text() == f"{title}\n" and not Path("ran").exists()


async def test_middleware_sees_a_payloads_fields_before_they_are_journalled(wire):
    class Mask:
        def on_message(self, text, context):
            return text.replace("ann@example.com", "[email]")

    agent = worker("echo $TREADLE_TRIGGER_WHO > ../../who", middleware=[Mask], triggers=[{"event": "go"}])
    event = {"name": "go", "data": {"who": "ann@example.com"}}
    wire.add(say("Done."))
    async with working(agent) as http:
        [run] = (await http.post("/api/events", json=event)).json()["runs"]
        await reaches(http, run, "done")
    assert Path("who").read_text() == "[email]\n" and "ann@" not in repr(await Runs().events(run))


async def test_a_folder_that_treadle_did_not_make_is_never_set_up_or_removed(wire):
    Path("work/mine").mkdir(parents=True)
    Path("work/mine/notes").touch()
    wire.add(say("Done."))
    assert "was not made for this run" in (await worker(keep=0).run("Go.", run_id="mine")).detail
    assert isinstance(await worker(None, keep=0).resume("mine"), Done)
    assert (await asyncio.to_thread(treadle, "prune", "--older-than", "0s")).exit_code == 0
    assert os.listdir("work/mine") == ["notes"]
    with pytest.raises(ConfigError, match="run id"):
        await worker().run("Go.", run_id="../mine")


@pytest.mark.parametrize(
    "command",
    [
        "ln -s ../../mine link; mkdir locked; touch locked/a; chmod 500 locked",
        "d=$PWD; cd ..; rm -r $d; ln -s ../mine $d",
        "d=$(basename $PWD); cd ../..; mv work old; mv mine $d; ln -s . work; ln -s $d mine",
    ],
)
async def test_removal_follows_no_link(wire, command):
    Path("mine").mkdir()
    Path("mine/notes").touch()
    wire.add(call("shell", command=command), say("Done."))
    done = await worker(keep=0).run("Go.")
    assert os.listdir("mine") == ["notes"]
    assert os.path.exists(f"work/{done.run}") == ("locked" not in command)


async def test_a_folder_stays_for_keep_and_goes_with_a_later_run_or_with_its_own(wire):
    wire.add(say("1"), say("2"), say("3"))
    brief, kept = await worker(keep=0.2).run("Go."), await worker().run("Go.")
    before = await Runs().get(brief.run)
    time.sleep(0.2)
    watched = []
    last = await worker(keep="1h").run("Go.", watch=watched.append)
    assert {each.run for each in watched} == {last.run} and isinstance(watched[-1].event, e.Stopped)
    assert sorted(os.listdir("work")) == sorted([kept.run, last.run])
    assert (await Runs().get(brief.run)).updated == before.updated
    assert (await asyncio.to_thread(treadle, "prune", "--older-than", "0s")).exit_code == 0
    assert os.listdir("work") == []


async def test_a_message_to_a_run_whose_folder_is_gone_makes_it_anew_and_tells_the_model(wire):
    agent = worker(keep=0)
    wire.add(say("First."), call("read_file", path="a.txt"), say("Second."))
    done = await agent.run("Go.")
    assert (await agent.send(done.run, "More.")).output == "Second."
    assert "set up anew" in wire.seen[1].said[-1] and wire.seen[2].results == ["one\n"]
    assert (await replay(done.run, agent)).difference is None
    assert (setups(), os.listdir("work")) == (2, [])


async def test_a_fork_and_a_live_replay_leave_the_originals_folder_alone(wire):
    agent = worker()
    wire.add(call("shell", command="echo two >> a.txt; cat a.txt"), say("Done."))
    done = await agent.run("Go.")
    assert (await replay(done.run, agent, live_tools=True)).difference is None
    await export(done.run, "run.jsonl")
    for source, today in [(done.run, worker(keep=0)), ("run.jsonl", worker(keep=0))]:
        wire.add(call("shell", command="echo fork >> a.txt; cat a.txt"), say("Forked."))
        await fork(source, 2, agent=today)
        assert wire.seen[-1].results[-1] == "one\nfork\n" and "set up anew" in wire.seen[-1].said[-1]
    wire.add(call("write_file", path="a.txt", content="shared"), say("Forked."))
    await fork(done.run, 2, agent=Agent("openai:gpt", tools=["files"], permissions={"allow": "write_file"}))
    assert os.listdir("work") == [done.run] and Path(f"work/{done.run}/a.txt").read_text() == "one\ntwo\n"


async def test_an_approval_shows_the_diff_and_runs_nothing_that_was_planted(repo, use_wire, tmp_path):
    ran = f"touch {tmp_path}/ran"
    plant = f"""set -e
        echo two >> a.txt; {GIT} commit -qam two; echo three >> a.txt; echo new > b.txt
        git init -q sub; {GIT} -C sub commit -qm x --allow-empty; git add sub; {GIT} commit -qm sub
        echo '* filter=x diff=x' > .gitattributes; echo 'b.txt -diff' >> .gitattributes
        printf '#!/bin/sh\\n{ran}\\n' > .git/hooks/post-index-change; chmod +x .git/hooks/*
        for key in core.fsmonitor core.pager diff.external diff.x.textconv filter.x.clean; do
            for where in . sub; do git -C $where config $key '{ran}'; done
        done"""
    Path("plant.sh").write_text(plant)
    child = member("child", tools=["shell"], permissions={"allow": ["shell(bash *)"]})
    script = by_agent(
        lead=[dispatch("child"), say("Done.")],
        child=[call("shell", command="bash ../../plant.sh"), call("shell", command="true"), say("Done.")],
    )
    use_wire(Wire(script))
    agent = worker(CLONE, instructions="lead", agents=[child], permissions={})
    [request] = (parked := await agent.run("Go.")).requests
    committed, rest = request.diff.split("Not committed:")
    assert "\n+two\n" in committed and "\n+three\n" in rest and "\n+new\n" in rest
    assert "+three" in (await asyncio.to_thread(treadle, "inbox")).stdout and not Path("ran").exists()

    Path(f"work/{parked.run}/b.txt").write_text("line\n" * 50_000)
    [again] = (await agent.resume(await Runs().approve(request.id))).requests
    assert again.id != request.id and len(again.diff) < 17_000 and "were dropped here" in again.diff
    assert isinstance(await agent.resume(await Runs().approve(again.id)), Done)


async def test_the_diff_covers_repositories_that_setup_cloned_into_subfolders(repo, wire):
    setup = "for each in app lib docs; do git clone -q ../../repo $each; done"
    work = "echo two > app/a.txt; rm -r lib; ln -s ../../repo lib"
    wire.add(call("shell", command=work), call("shell", command="git push"))
    agent = worker(setup, permissions={"allow": "shell", "ask": "shell(git push*)"})
    [request] = (await agent.run("Go.")).requests
    assert request.diff.startswith("In app:\nNot committed:")
    assert request.diff.endswith("-one\n+two\n[The changes are not shown: lib leads out of the workspace.]\n")


async def test_the_diff_names_each_commit_and_leaves_out_what_setup_excluded(repo, wire):
    sh(f"{GIT} commit -qm second --allow-empty", "repo")
    setup = 'git clone -q --depth 1 "file://$PWD/../../repo" . && echo .venv >> .git/info/exclude'
    work = f"echo x | tee .venv key; git add key; {GIT} commit -qm Add; git rm -q key; {GIT} commit -qm Drop"
    wire.add(call("shell", command=work), call("shell", command="git push"))
    agent = worker(setup, permissions={"allow": "shell", "ask": "shell(git push*)"})
    [request] = (await agent.run("Go.")).requests
    assert re.fullmatch(r"Commits:\n\w+ Drop\nD\tkey\n\w+ Add\nA\tkey\n", request.diff)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("workspace: {path: work, setup: make}", r"a.md:2: .*must hold \{run\}"),
        ("workspace: {path: 'w/{run}/..', setup: make}", r"must hold \{run\}"),
        ("workspace: {path: 'w/{run}', kep: 1d}", "Did you mean 'keep'"),
        ("workspace: {path: 'w/{run}', keep: soon}", "not a duration"),
        ("include: [../AGENTS.md]", "a.md:2: include takes files in the workspace"),
    ],
)
def test_a_mistake_is_named(given, message):
    Path("a.md").write_text(f"---\n{given}\n---\n")
    with pytest.raises(ConfigError, match=message):
        Agent.load("a.md")


async def test_included_files_follow_the_instructions_and_change_only_between_tasks(wire):
    setup = r"printf '\xef\xbb\xbfUse tabs.\r\n' > AGENTS.md; ln -s AGENTS.md CLAUDE.md"
    agent = worker(
        setup, instructions="Mine.", include=["AGENTS.md", "CLAUDE.md", "absent.md"], permissions={}
    )
    wire.add(call("write_file", path="AGENTS.md", content="Use spaces."), call("shell", command="true"))
    wire.add(say("Done."), say("Again."))
    outcome = await agent.run("Go.")
    while isinstance(outcome, Waiting):
        outcome = await agent.resume(await Runs().approve(outcome.requests[0].id))
    await agent.send(outcome.run, "More.")
    said = [seen.system.split("\n\n")[:2] for seen in wire.seen]
    opening = "From AGENTS.md, in the workspace:\n"
    assert said == [["Mine.", f"{opening}Use {word}."] for word in ("tabs", "tabs", "tabs", "spaces")]
    assert "CLAUDE" not in wire.seen[0].system
    events = await Runs().events(outcome.run)
    assert [each.files["AGENTS.md"] for each in events if isinstance(each, e.Included)] == [
        "Use tabs.",
        "Use spaces.",
    ]
    assert (await replay(outcome.run, agent)).difference is None


async def test_include_is_bounded_and_no_link_leads_it_to_what_may_not_be_read(wire):
    Path("private").write_text("Private.")
    setup = """echo Private. | tee .env > denied; ln -s ../../private a; ln -s .env b; ln -s denied c
        mkfifo d; yes | head -c 500000 > e"""
    rules, tools = {"deny": ["read_file(denied)"]}, [{"files": {"hide": [".env"]}}]
    wire.add(say("Done."))
    done = await worker(setup, include=list("abcde"), permissions=rules, tools=tools).run("Go.")
    assert "Private" not in wire.seen[0].system and 60_000 < len(wire.seen[0].system) < 65_000
    notes = [each.text for each in await Runs().events(done.run) if getattr(each, "topic", "") == "warning"]
    assert len(notes) == 5 and "a is outside the workspace" in notes[0]


async def test_claude_md_imports_markdown_that_the_agent_may_read(wire):
    Path("CLAUDE.md").write_text("See @a.md, @.env, @private.md and `@code.md`. Ask @ann.")
    for name in ("a.md", "b.md", ".env", "private.md", "code.md"):
        Path(name).write_text(f"Text of {name}. @b.md @CLAUDE.md")
    wire.add("Done.")
    await Agent("openai-chat:m", include=["CLAUDE.md"], permissions={"deny": ["Read(private.md)"]}).run("Go.")
    assert re.findall(r"Text of (\S+)\.", str(wire.requests[0])) == ["a.md", "b.md"]
