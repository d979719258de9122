"""The tools as a model uses them, through `Agent` and a scripted server."""

import shutil
import subprocess
import sys

import pytest
from support.needs import need
from support.wire import Wire, call, calls

from treadle import Agent, Done, Waiting, tool


async def run(script, workspace, options=None, **fields):
    with Wire(script) as wire:
        agent = Agent("openai-chat:test", base_url=wire.url, workspace=workspace, **fields)
        outcome = await agent.run("Go.", **(options or {}))
    assert not wire.rejected
    return outcome, wire.seen


async def test_a_bug_in_a_git_repository_is_fixed(tmp_path):
    def git(*args):
        return subprocess.run(["git", *args], cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    (tmp_path / "stats.py").write_text("def mean(xs):\n    return sum(xs) / (len(xs) - 1)\n")
    (tmp_path / "check.py").write_text(
        "from stats import mean\nassert mean([1, 3]) == 2, 'wrong mean'\nprint('fine')\n"
    )
    git("init")
    git("add", ".")
    check = f"{sys.executable} -B check.py"
    script = [
        call("shell", command=check),
        calls(call("search_files", pattern="def mean"), call("read_file", path="stats.py")),
        calls(
            call("edit_file", path="stats.py", old="(len(xs) - 1)", new="len(xs)"),
            call("shell", command=f"{check} && git status -s"),
        ),
        "Fixed.",
    ]
    rules = {"allow": ["edit_file(*.py)", f"shell({check})", "shell(git status*)"]}
    outcome, seen = await run(script, tmp_path, tools=["files", "shell"], permissions=rules, done_when=check)
    assert isinstance(outcome, Done)
    failed, found, read, edited, passed = seen[-1].results
    assert "wrong mean" in failed and "Exit code 1" in failed
    assert (found, edited) == ("stats.py:1: def mean(xs):", "Edited stats.py.")
    assert "len(xs) - 1" in read
    assert passed.startswith("fine\n")
    assert git("diff", "--numstat") == "1\t1\tstats.py\n"


async def test_a_write_waits_for_approval_and_shows_its_diff(tmp_path):
    (tmp_path / "a").write_text("old\n")
    outcome, _ = await run([call("write_file", path="a", content="new\n")], tmp_path, tools=["files"])
    assert isinstance(outcome, Waiting)
    assert outcome.requests[0].preview.endswith("-old\n+new\n")
    assert (tmp_path / "a").read_text() == "old\n"


async def test_rules_hold_for_other_spellings_and_the_journal_is_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_STORE", str(tmp_path / "journal.db"))
    (tmp_path / "secret").write_text("swordfish")
    (tmp_path / "link").symlink_to("secret")
    script = [
        calls(
            call("read_file", path="link"),
            call("shell", command="env /bin/rm secret"),
            call("read_file", path="journal.db-wal"),
        ),
        call("shell", command="echo a && echo b"),
        call("shell", command="echo $(touch x)"),
    ]
    rules = {"allow": ["shell(echo *)", "shell(env *)"], "deny": ["read_file(secret)", "shell(rm *)"]}
    outcome, seen = await run(script, tmp_path, tools=["files", "shell"], permissions=rules)
    read, removed, journal, echoed = seen[-1].results
    assert "read_file(secret)" in read and "shell(rm *)" in removed and "hidden" in journal
    assert echoed == "a\nb\n"
    assert isinstance(outcome, Waiting)
    assert (tmp_path / "secret").exists() and not (tmp_path / "x").exists()


async def test_with_300_tools_the_first_request_is_small_and_a_search_loads_the_right_one(tmp_path):
    def lookup(n):
        def function(customer: str, since: str | None = None):
            return f"{customer} in region {n}"

        return tool(name=f"orders_{n}", description=f"List the orders of region {n}. " + "Details. " * 20)(
            function
        )

    script = [
        call("search_tools", query="orders of region 217", limit=1),
        call("orders_217", customer="Ada"),
        "Done.",
    ]
    outcome, seen = await run(
        script, tmp_path, tools=["files", "shell", "fetch", "memory", *map(lookup, range(300))]
    )
    assert isinstance(outcome, Done)
    assert len(seen[0].raw) < 20_000
    assert seen[1].tools == [*seen[0].tools, "orders_217"]
    assert seen[2].results[-1] == "Ada in region 217"


async def test_a_skill_is_loaded_mid_run_and_grants_no_permission(tmp_path):
    (skill := tmp_path / "skills/greet").mkdir(parents=True)
    (skill / "SKILL.md").write_text(
        "---\nname: greet\ndescription: Greets.\nallowed-tools: run_skill_script\n---\nBow first."
    )
    (skill / "bow.py").write_text("print('bowed')")
    script = [
        call("load_skill", name="greet"),
        call("run_skill_script", name="greet", path="bow.py"),
        "Done.",
    ]
    outcome, seen = await run(script, tmp_path, skills=[skill.parent])
    assert "greet: Greets." in seen[0].system and b"Bow first" not in seen[0].raw
    assert seen[1].results[0].startswith("Bow first.")
    assert isinstance(outcome, Waiting)
    _, seen = await run(
        script, tmp_path, skills=[skill.parent], permissions={"allow": ["run_skill_script(greet/*)"]}
    )
    assert seen[-1].results[-1] == "bowed\n"


async def test_notes_last_across_runs_and_stay_in_their_scope(tmp_path):
    async def use(answer, name="a", **options):
        _, seen = await run([answer, "Done."], tmp_path, options, tools=["memory"], name=name)
        return seen[-1].results[0]

    search = call("search_memory", query="tea")
    assert await use(call("save_memory", key="drink", text="Likes tea.")) == "Saved 'drink'."
    assert await use(search) == "[drink]\nLikes tea."
    assert await use(search, name="b") == await use(search, scope="a") == "No notes found."
    assert "no note 'drink'" in await use(call("forget_memory", key="drink"), name="b")
    assert await use(call("forget_memory", key="drink")) == "Forgot 'drink'."
    assert await use(search) == "No notes found."


async def test_a_tool_that_exits_or_gets_bad_arguments_does_not_end_the_run(tmp_path):
    def leave(code: int):
        sys.exit(code)

    outcome, seen = await run(
        [calls(call("leave", code=2), call("leave", cod=2)), "Done."], tmp_path, tools=[leave]
    )
    assert isinstance(outcome, Done)
    assert "SystemExit(2)" in seen[1].results[0] and "Did you mean 'code'" in seen[1].results[1]


async def test_a_search_does_not_show_what_rules_keep_from_reading(tmp_path):
    for name in (".env", "notes", "open"):
        (tmp_path / name).write_text("key")
    script = [
        calls(call("search_files", pattern="key"), call("search_files", pattern="key", path=".env")),
        "Done.",
    ]
    _, seen = await run(
        script,
        tmp_path,
        tools=["files"],
        permissions={"deny": ["read_file(.env)"], "ask": ["read_file(./notes)"]},
    )
    everywhere, direct = seen[1].results
    assert everywhere == "open:1: key\n[Rules on read_file kept 2 of the files out of this search.]"
    assert direct.startswith("No lines match.")


async def test_skill_scripts_run_in_the_shells_sandbox(tmp_path):
    need(shutil.which("bwrap"), "bubblewrap")
    (work := tmp_path / "work").mkdir()
    (work / "SKILL.md").write_text("---\ndescription: Writes.\n---\n")
    (work / "write.sh").write_text("echo > inside; echo > ../outside")
    script = [call("run_skill_script", name="work", path="write.sh"), "Done."]
    await run(script, work, tools=[{"shell": {"sandbox": True}}], skills=[work], permissions={"allow": ["*"]})
    assert (work / "inside").exists() and not (tmp_path / "outside").exists()


@pytest.mark.parametrize(
    "pattern",
    [
        "keys",
        "keys/",
        "./keys/",
        "/keys/*",
        "keys/**/*.pem",
        "**/keys/**",
        "{root}/keys",
        "~/work/keys",
        "*.pem",
    ],
)
async def test_a_folder_is_denied_or_hidden_however_its_pattern_is_spelt(pattern, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (root := tmp_path / "work").joinpath("keys").mkdir(parents=True)
    (root / "keys/a.pem").write_text("word: swordfish")
    (root / "keystone").write_text("word: open")
    pattern = pattern.format(root=root)
    script = [calls(call("read_file", path="keys/a.pem"), call("search_files", pattern="word")), "Done."]
    for fields in (
        {"tools": ["files"], "permissions": {"deny": [f"read_file({pattern})"]}},
        {"tools": [{"files": {"hide": [pattern]}}]},
    ):
        _, seen = await run(script, root, **fields)
        assert b"swordfish" not in seen[1].raw and b"word: open" in seen[1].raw


async def test_denying_dot_files_leaves_the_others_readable(tmp_path):
    for name in (".env", "notes"):
        (tmp_path / name).write_text("text")
    script = [calls(call("read_file", path="./.env"), call("read_file", path="./notes")), "Done."]
    _, seen = await run(script, tmp_path, tools=["files"], permissions={"deny": ["read_file(.*)"]})
    assert [result == "text" for result in seen[1].results] == [False, True]


@pytest.mark.parametrize("pattern", ["git push", "git push:*", "git push *"])
async def test_a_denied_command_is_denied_with_options_and_arguments(pattern, tmp_path):
    commands = ["git push", "git push a b", "git -C . --no-pager push a", "git -C . log --grep push"]
    script = [calls(*(call("shell", command=command) for command in commands)), "Done."]
    rules = {"allow": ["shell(git *)"], "deny": [f"shell({pattern})"]}
    _, seen = await run(script, tmp_path, tools=["shell"], permissions=rules)
    assert [f"shell({pattern})" in result for result in seen[1].results] == [True, True, True, False]


async def test_a_secret_that_is_passed_to_the_shell_is_scrubbed(tmp_path, monkeypatch):
    passed = {"DB_PASS": "hunter2hunter2", "DB_URL": "postgres://me:pa55word99@db/x", "REGION": "eu-central"}
    for name, value in passed.items():
        monkeypatch.setenv(name, value)
    script = [call("shell", command="echo $DB_PASS $DB_URL $REGION"), "Done."]
    _, seen = await run(script, tmp_path, tools=[{"shell": {"env": [*passed]}}], permissions={"allow": ["*"]})
    assert seen[1].results == ["[secret] postgres://me:[secret]@db/x eu-central\n"]
