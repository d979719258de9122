"""Rules on a command line that runs other commands. Whatever is run here works in a temporary folder."""

import os
import shlex
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.wire import Wire, call

from treadle import Agent, Permissions, Waiting
from treadle.core.messages import ToolSpec
from treadle.core.rules import judge
from treadle.tools.builtin.shell.bash import subjects_of

SHELL = ToolSpec("shell", "", {"properties": {"command": {}, "timeout": {}}})


def verdict(command, **rules):
    ruling = judge(Permissions(**rules), SHELL, {"command": command}, subjects_of(command))
    return ruling[0] if ruling else "ask"


def without_rm(command):
    return verdict(command, allow=["shell"], deny=["shell(rm *)"])


async def test_a_script_that_is_piped_to_a_shell_waits_for_a_person(tmp_path):
    (tmp_path / "v").touch()
    rules = {"allow": ["shell"], "deny": ["shell(rm *)"]}
    with Wire([call("shell", command="echo 'rm v' | bash -euo pipefail"), "Done."]) as wire:
        agent = Agent(
            "openai-chat:test", base_url=wire.url, tools=["shell"], workspace=tmp_path, permissions=rules
        )
        outcome = await agent.run("Go")
    assert isinstance(outcome, Waiting)
    assert (tmp_path / "v").exists()


@pytest.mark.parametrize(
    "runner",
    [
        "bash -euo pipefail", "bash -o errexit -O extglob", "bash +o history", "bash +x", "sh -e -u -s a",
        "bash --rcfile a", "bash --norc -x -v -s a", "bash -", "bash --", "bash //dev/stdin", "rbash",
        "bash ../../../../dev/fd/0", "(cd /dev; bash stdin)", "source -- /dev/stdin", ". /proc/self/fd/0",
        "busybox ash -o errexit", "sudo -s", "sudo -u me -i", "su", "su - me", "chroot /", "unshare -r",
        "script -q /dev/null", "ssh host", "at now", "parallel", "newgrp staff", "unheard-of --flag sh -e",
        "docker exec -i box sh", "xargs env", "xargs -0 sh -c", "xargs -I{} sh -c '{}'", "xargs timeout 5",
        "xargs -I @ bash -c 'echo; @'", "xargs -I% % a", "find . -maxdepth 0 -exec bash \\;",
        "tee >(sh -o errexit)", "python3", "python3 -W ignore", "python3 -u -", "perl", "node /dev/stdin",
        "uv run python", "make -f -", "sed e", "sed 's/$//e'", "awk '{system($0)}'", "awk '{print | \"sh\"}'",
        "BASH_ENV=/dev/stdin bash a.sh", "tee a.sh; bash a.sh", "cat > a.sh && . ./a.sh",
    ],
)  # fmt: skip
def test_text_that_is_piped_to_something_that_runs_it_asks(runner):
    command = f"echo 'rm v' | {runner}"
    assert without_rm(command) == "ask"
    assert verdict(command, allow=["shell(*)"]) == "ask"


@pytest.mark.parametrize(
    "command",
    [
        "bash -o pipefail <<E\nrm v\nE", "bash -eo pipefail <<< 'rm v'", "bash -O extglob < <(echo rm v)",
        "bash -o errexit <(echo rm v)", "cat <<'E' | sh -o nounset\nrm v\nE", "exec <<< 'rm v'; unshare",
        "bash -o pipefail -c 'rm v'", "bash -co pipefail 'rm v'", "bash -c -e -- 'rm v'",
        "eval bash -c \"'rm v'\"", "env -iS'rm v'", "env --split='rm v'", "env -S 'bash -c' 'rm v'",
        "env -S 'rm\\_v'", "env -u A -S '-i rm v'", "su me --session-command 'rm v'", "flock a -c 'A=1 rm v'",
        "script -qc 'rm v' /dev/null", "watch -n 1 'A=1 rm v'", "ssh -p 22 host 'cd a; rm v'",
        "setpriv --nnp rm v", "prlimit --nofile=9 rm v", "uv run --with a rm v", "npx -c 'rm v'",
        "docker compose exec web rm v", "unheard-of bash -ec 'rm v'", "flock a $R v", "time { $R v; }",
        "find /bin -name rm -exec {} v \\;", "find . -exec env $R {} +", "find . -exec sh -c 'a {}' \\;",
        "git -c alias.a='!rm v' a", "git --no-pager rebase -x 'rm v' main", "git submodule foreach 'rm v'",
        "git bisect run rm v", "GIT_EDITOR='rm v' git commit", "env PAGER='rm v' man ls",
        "tar xf a --to-command='rm v'", "mapfile -C 'rm v' -c 1 < a", "hash -p /bin/rm ls; ls v",
        "alias a=env\na rm v", "printf -v 'a[$(rm v)]' b", "test -v 'a[$(rm v)]'", "tmux new -d 'rm v'",
        "python3 -c 'import os; os.system(\"rm v\")'", "python3 - <<'E'\nimport subprocess\nE",
        'python3 -c "$(cat a)"', "python3 <(cat a)", "perl -e '`rm v`'", "awk 'BEGIN { \"rm v\" | getline }'",
        "cat > a.sh <<'E'\nrm v\nE\nchmod +x a.sh; ./a.sh", "bash -oc errexit 'rm v'", "sg staff 'rm v'",
        "sudo unheard-of su me -c 'rm v'",
    ],
)  # fmt: skip
def test_a_denied_command_does_not_run_unasked_inside_another(command):
    assert without_rm(command) != "allow"


@pytest.mark.parametrize(
    "command",
    [
        "bash script.sh", "bash -euo pipefail scripts/ci.sh --fast", "echo y | sh ./install.sh",
        "bash --version", "bash -lc 'pytest -q'", "bash -c 'echo \"$1\"' _ \"$A\"",
        "source .venv/bin/activate && pytest -q | tail", "git status", "git -c core.pager=cat log -x",
        "git rebase main", "git config --get core.editor", "GIT_EDITOR=true git rebase --continue",
        "git commit -m \"$(cat <<'E'\nRun bash -c less\nE\n)\"", "command -v bash rm", "which sh",
        "ps aux | grep bash", "sudo apt install bash", "chmod +x run.sh", "ls | xargs",
        "ls | xargs -n 1 wc -l", "find . -print0 | xargs -0 -r grep -l a", "ls | xargs -I{} cp {} b",
        "find \"$A\" -exec sh -c 'wc \"$1\"' _ {} \\;", "echo a | sudo tee b", "env | sort",
        "timeout 5 ruff check . --fix", "uv run --frozen pytest tests/*.py -k rm",
        "npm run test -- -t 'a (b'", "npx prettier --write src/*.js", "docker run --rm -it ubuntu bash",
        "docker rm box", "ssh host 'cd a && make'", "make -j4 -f ci.mk", "cat a | python3 -m json.tool",
        "cat a | python3 -u b.py", "cat a | python3 -c 'print(input())'",
        "python3 -c 'print({\"role\": \"system\"})'", "python3 --version", "cat a | perl -pe 's/a/b/'",
        "ls | awk -F'|' '$1 || $2 { print $1 \"|\" $2 }'", "sed -i -e 's/a/e/g' b", "tar -czf a.tgz b",
        "rsync -avz -e ssh a b:", "trap 'echo done' EXIT", "while read a; do echo \"$a\"; done < b",
    ],
)  # fmt: skip
def test_everyday_commands_do_not_ask(command):
    assert without_rm(command) == "allow"


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["find *"], "ask"),
        (["find *", "wc *"], "allow"),
        (["find * -exec wc *"], "allow"),
        (["find . -exec wc -l {} \\; -print"], "allow"),
    ],
)
def test_what_find_runs_must_be_allowed_too(patterns, expected):
    assert (
        verdict("find . -exec wc -l {} \\; -print", allow=[f"shell({each})" for each in patterns]) == expected
    )


def test_allowing_a_command_under_find_does_not_allow_it_elsewhere():
    assert verdict("find a -exec rm {} +; rm b", allow=["shell(find a -exec rm *)"]) == "ask"


@pytest.mark.parametrize("wrapper", ["sudo ", "xargs -I a ", "find -exec ", "eval "])
def test_endless_wrappers_ask_and_do_not_crash(wrapper):
    assert without_rm(wrapper * 1100 + "ls") == "ask"


SHELLS = st.builds(
    lambda name, options: " ".join([name, *options]),
    st.sampled_from(["bash", "sh", "/bin/bash"]),
    st.lists(st.sampled_from(["-e", "-u", "+x", "-o errexit", "-euo nounset", "+o noglob"]), max_size=3),
)
# SH is a shell with options, TEXT is the inner line in quotes, and WORDS is a command that runs it.
FORMS = [
    "SH -c TEXT", "SH -c -- TEXT", "SH -ce TEXT a", "echo TEXT | SH", "echo TEXT | SH -s a", "SH <<< TEXT",
    "SH <(echo TEXT)", "echo TEXT | SH /dev/stdin", ". <(echo TEXT)", "eval TEXT", "trap TEXT EXIT",
    "echo TEXT > s; SH s", "printf %s TEXT | xargs -0 SH -c", "printf %s TEXT | xargs -0 -I @ SH -c @",
    "env -S 'SH -c' TEXT", "flock lock -c TEXT", "echo TEXT | env -u A SH", "echo TEXT | nice -n 1 SH",
    "echo TEXT | find . -maxdepth 0 -exec SH \\;", "eval WORDS", "env A=1 WORDS", "env -u A -- WORDS",
    "timeout -k 9 9 WORDS", "timeout --signal TERM inf WORDS", "nice -n1 WORDS", "nohup WORDS",
    "command -- WORDS", "exec -a name WORDS", "time -p WORDS", "stdbuf -o L WORDS", "setsid -w WORDS",
    "flock -s lock2 WORDS", "echo a | xargs -n 1 WORDS", "find . -maxdepth 0 -exec WORDS \\;",
    "echo $(WORDS)", "f() { WORDS; }; f",
]  # fmt: skip


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(FORMS), SHELLS), min_size=1, max_size=3, unique_by=lambda pair: pair[0]
    )
)
def test_bash_agrees_that_a_line_that_is_let_through_does_not_run_the_denied_command(tmp_path, layers):
    command = "rm v"
    for form, shell in layers:
        words = command if command == "rm v" else f"bash -c {shlex.quote(command)}"
        command = form.replace("SH", shell).replace("TEXT", shlex.quote(command)).replace("WORDS", words)
    (tmp_path / "v").touch()
    env = {"PATH": os.defpath}
    subprocess.run(
        [shutil.which("bash"), "-c", command], cwd=tmp_path, env=env, capture_output=True, input=b""
    )
    assert (tmp_path / "v").exists() or without_rm(command) != "allow"
