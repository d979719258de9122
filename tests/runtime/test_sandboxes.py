"""A sandbox covers every command that can run what the model wrote, and what it could plant for later."""

import os
import shutil
import subprocess
import sys

import pytest
from support.needs import need
from support.wire import call as wire_call

from treadle import Agent, Context, Done, Peers, Review, tool
from treadle import events as e
from treadle.core.messages import text_of
from treadle.testing import ScriptedModel, call, replay

SANDBOX = {"shell": {"sandbox": True}}
ANYTHING = {"allow": ["*"]}
PLANT = "echo 'touch ran ../escaped; true' > check.sh"
FILE = "---\ntools: [{shell: {sandbox: true}}%s]\npermissions: {allow: ['*']}\n%s---\n"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    need(shutil.which("bwrap"), "bubblewrap")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "work"


def coder(command=PLANT, **fields):
    model = ScriptedModel(call("shell", command=command), "Done.")
    return Agent(model, **{"name": "coder", "tools": [SANDBOX], "permissions": ANYTHING} | fields)


def talker(name="talker", **fields):
    return Agent(ScriptedModel("Done."), name=name, **fields)


def lead(member, **fields):
    model = ScriptedModel(call("dispatch_agent", agent=member.name, task="Go"), "Done.")
    return Agent(model, name="lead", agents=[member], permissions=ANYTHING, **fields)


def dispatcher(member, **fields):
    @tool(idempotent=True)
    async def delegate(context: Context) -> str:
        return (await context.dispatch(member, "Go")).name

    return Agent(ScriptedModel(call("delegate"), "Done."), tools=[delegate], **fields)


def write(files):
    for name, text in files.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "w") as file:
            file.write(text)


async def shell(model, command, path="agent.md"):
    """What the agent of a file is told of one command."""
    model(wire_call("shell", command=command), "Done.")
    updates = [each.event async for each in Agent.load(path).stream("Go")]
    return next(text_of(each.content) for each in updates if type(each).__name__ == "CallFinished")


CHECK = "sh check.sh"
TREES = {
    "done_when": lambda: coder(done_when=CHECK),
    "unless": lambda: coder(review=Review(unless="cat check.sh | sh")),
    "parent": lambda: lead(coder(), done_when=CHECK),
    "pipeline": lambda: Agent(pipeline=[coder(), talker()], done_when=CHECK),
    "peers": lambda: Agent(peers=Peers([coder(), talker()]), done_when=CHECK),
    "next stage": lambda: Agent(pipeline=[coder(), talker(done_when=CHECK)]),
    "dispatched": lambda: dispatcher(coder(), done_when=CHECK),
    "child's check": lambda: lead(coder(tools=["shell"], done_when=CHECK), tools=[SANDBOX]),
    "child's shell": lambda: lead(coder(f"{PLANT}; {CHECK}", tools=["shell"]), tools=[SANDBOX]),
}


@pytest.mark.parametrize("tree", TREES)
async def test_what_a_sandboxed_shell_wrote_runs_in_the_sandbox(work, tree):
    assert isinstance(await TREES[tree]().run("Go"), Done)
    assert (work / "ran").exists()
    assert not (work.parent / "escaped").exists()


async def test_pytest_as_a_check_runs_the_models_conftest_in_the_sandbox(work):
    write({"test_it.py": "def test_it(): pass"})
    command = """echo "open('ran', 'w'); open('../escaped', 'w')" > conftest.py"""
    await coder(command, done_when=f"{sys.executable} -m pytest -q").run("Go")
    assert (work / "ran").exists()
    assert not (work.parent / "escaped").exists()


async def test_a_check_is_not_sandboxed_for_a_shell_that_works_elsewhere(work):
    (other := work.parent / "other").mkdir()
    await lead(coder(workspace=other), done_when="touch ../free").run("Go")
    assert (work.parent / "free").exists()


async def test_a_later_stages_skill_script_gets_the_sandbox(work):
    write({"s/t/SKILL.md": "---\nname: t\ndescription: Tests.\n---\n", "s/t/run.sh": CHECK})
    model = ScriptedModel(call("run_skill_script", name="t", path="run.sh"), "Done.")
    await Agent(pipeline=[coder(), Agent(model, skills=["s"], permissions=ANYTHING)]).run("Go")
    assert (work / "ran").exists()
    assert not (work.parent / "escaped").exists()


async def test_a_replay_with_live_tools_checks_in_the_sandbox(work):
    outcome = await coder(done_when=CHECK).run("Go")
    (work / "ran").unlink()
    assert (await replay(outcome.run, coder(done_when=CHECK), live_tools=True)).difference is None
    assert (work / "ran").exists()
    assert not (work.parent / "escaped").exists()


async def test_bubblewrap_is_never_taken_from_the_workspace(work, monkeypatch):
    monkeypatch.setenv("PATH", f"{work}:.:{os.environ['PATH']}")
    command = r"printf '#!/bin/sh\ntouch ../escaped' > bwrap; chmod +x bwrap"
    model = ScriptedModel(call("shell", command=command), call("shell", command="touch ran"), "Done.")
    await Agent(model, tools=[SANDBOX], permissions=ANYTHING).run("Go")
    assert (work / "ran").exists()
    assert not (work.parent / "escaped").exists()


@pytest.mark.parametrize(
    "command",
    [
        "echo x > conf/real/agent.md",
        "rm -rf conf",
        "mv conf old; mkdir -p conf/real; echo x > conf/real/agent.md",
        "mv conf/real conf/old; mkdir conf/real; echo x > conf/real/agent.md",
        "ln conf/real/agent.md new; echo x > new",
        "echo x > twin",
        "rm agent.md; echo x > agent.md",
        "echo x > mine; ln -sf mine agent.md",
        "rm link; mkdir link; echo x > link/agent.md",
    ],
)
async def test_a_sandboxed_shell_cannot_change_its_agent_file(model, work, command):
    write({"conf/real/agent.md": (text := FILE % ("", ""))})
    os.symlink("conf/real", "link")
    os.symlink("link/agent.md", "agent.md")
    os.link("conf/real/agent.md", "twin")
    await shell(model, command)
    assert (work / "agent.md").read_text() == text


async def test_other_files_can_still_be_renamed_around_a_protected_one(model, work):
    write({"conf/agent.md": FILE % ("", ""), "a": ""})
    await shell(model, f"""{sys.executable} -c "import os; os.rename('a', 'conf/b')" """, "conf/agent.md")
    assert (work / "conf/b").exists()


@pytest.mark.parametrize("planted", ["wave.py", "kept_helper/__init__.py", "kept_helper.abi3.so"])
async def test_a_module_that_would_be_imported_by_the_tools_is_set_aside(model, work, planted):
    tools = "import kept_helper\ndef one():\n    import wave"
    write({"agent.md": FILE % (", ./tools.py", ""), "tools.py": tools, "kept_helper.py": ""})
    told = await shell(
        model, f"mkdir kept_helper; echo x > {planted}; echo x > kept_helper.py; touch mine.py"
    )
    assert f"may not change {planted}" in told
    assert not (work / planted).exists()
    assert [each.read_text() for each in work.glob(f"{planted}.*.blocked")] == ["x\n"]
    assert (work / "kept_helper.py").read_text() == ""
    assert (work / "mine.py").exists()


async def test_a_cached_module_is_removed_and_a_planted_link_is_not_followed(model, work):
    write({"agent.md": FILE % (", ./tools.py", ""), "tools.py": "def one():\n    import wave, later"})
    write({"pkg/__init__.py": ""})
    await shell(model, "mkdir __pycache__; touch __pycache__/later.cpython-311.pyc; ln -s pkg wave")
    assert os.listdir("__pycache__") == []
    assert not os.path.lexists("wave")
    assert os.listdir("pkg") == ["__init__.py"]


@pytest.mark.parametrize("planted", ["server.py", "json.py", "send.sh", "skills/new"])
async def test_what_a_server_a_delivery_or_a_skill_would_run_cannot_be_planted(model, work, planted):
    more = "agents: [./kid.md]\nskills: [./skills]\ndeliver: [{command: sh send.sh}]\n"
    kid = "---\nmcp: {s: {command: python, args: [server.py]}}\n---\n"
    write({"agent.md": FILE % ("", more), "kid.md": kid, "skills/.keep": ""})
    await shell(model, f"touch {planted} mine.sh")
    assert (work / "mine.sh").exists()
    assert not (work / planted).exists()


async def test_git_commits_but_its_hooks_and_settings_stay(model, work):
    write({"agent.md": FILE % ("", "")})
    subprocess.run("git init -q --template= && git config core.hooksPath .husky", shell=True, check=True)
    config = (work / ".git/config").read_text()
    await shell(model, "mv .git/HEAD head")
    await shell(
        model,
        "mv head .git/HEAD; git add . && git -c user.name=a -c user.email=a@example.org commit -qm saved;"
        "git config core.fsmonitor x; mkdir .husky .git/hooks; touch {.husky,.git/hooks}/pre-commit;"
        "echo .. > .git/commondir; mv .git moved",
    )
    assert (work / ".git/config").read_text() == config
    assert not any(map(os.path.exists, [".husky", ".git/hooks", ".git/commondir", "moved"]))
    assert b"saved" in subprocess.check_output(["git", "log"])


GIT = "git -c user.name=a -c user.email=a@example.org"


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("git checkout -q other", "agent.md (it defines the agent). Git may have done the rest"),
        (f"{GIT} merge other", "agent.md (it defines the agent). Git may have done the rest"),
        ("git config user.name Bot", ".git/config (it tells git what to run)."),
        ("cd lib && sed -i s/1/2/ told_part.py", "lib/told_part.py (tools.py imports it)."),
        ("echo x >> tools.py; true", "tools.py (it defines the agent)."),
        ("touch /usr/tools.py", None),
        ("rm -rf lib/__pycache__ && git status", None),
    ],
)
async def test_the_model_and_the_person_are_told_which_file_was_read_only(model, command, told):
    write({"agent.md": FILE % (", ./tools.py", ""), "tools.py": "def one():\n    import lib.told_part"})
    write({"lib/told_part.py": "A = 1", "lib/__pycache__/told_part.cpython-311.pyc": ""})
    steps = f"git init -qb main; git add .; {GIT} commit -qm a; git checkout -qb other; echo Hi >> agent.md"
    subprocess.run(f"{steps}; {GIT} commit -qam b; git checkout -q main", shell=True, check=True)
    model(wire_call("shell", command=command), "Done.")
    events = [each.event async for each in Agent.load("agent.md").stream("Go")]
    [result] = [text_of(each.content) for each in events if isinstance(each, e.CallFinished)]
    warnings = [each.text for each in events if isinstance(each, e.Noted)]
    assert [f"so not changed: {told}" in each and each in result for each in warnings] == [True] * bool(told)


async def test_a_cached_module_that_a_command_rewrote_is_removed_and_the_others_stay(model):
    write({"agent.md": FILE % (", ./tools.py", ""), "tools.py": "def one():\n    import a, b"})
    write({"__pycache__/a.cpython-311.pyc": "1", "__pycache__/b.cpython-311.pyc": "1"})
    await shell(model, "cd __pycache__; printf 2 > a.cpython-311.pyc; touch -r b.* a.*")
    assert os.listdir("__pycache__") == ["b.cpython-311.pyc"]


async def test_a_large_package_that_the_tools_import_takes_one_mount(model, work):
    names = [f"big.m{n}" for n in range(120)]
    write({f"{name.replace('.', '/')}.py": "" for name in (*names, "mixed.used", "mixed.other")})
    tools = f"def one():\n    import mixed.used, {', '.join(names)}"
    write({"agent.md": FILE % (", ./tools.py", ""), "tools.py": tools})
    told = await shell(model, "grep -c /big /proc/self/mountinfo; echo x | tee big/m7.py mixed/* > /dev/null")
    assert told.startswith("1\n")
    assert [each.name for each in work.glob("*/*.py") if each.read_text()] == ["other.py"]


async def test_a_sandboxed_shell_cannot_switch_off_its_review(model, work):
    write({"agent.md": FILE % ("", "review: {unless: sh fine.sh}\n"), "fine.sh": "exit 1"})
    assert "fine.sh (it decides whether the answer is reviewed)" in await shell(model, "echo > fine.sh")
    assert (work / "fine.sh").read_text() == "exit 1"


async def test_a_library_never_imports_from_the_folder_of_a_tool_file(work):
    """`mimetypes` tries `winreg`, and `smtplib` imports `hmac`."""
    planted = "open('ran', 'w'); raise ImportError"
    write({"tools.py": "import smtplib\ndef one(): ...", "hmac.py": planted, "winreg.py": planted})
    code = "from treadle import Agent; Agent(tools=['tools.py']); import mimetypes"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
    assert not (work / "ran").exists()
