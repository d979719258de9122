"""What rules see of a command line. Only the last test runs any, and only harmless ones."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.core.rules import matches
from treadle.tools.builtin.shell.bash import subjects_of


def allowed(command, *patterns):
    subjects = subjects_of(command)
    return not subjects.unclear and all(any(matches(p, part) for p in patterns) for part in subjects.parts)


def denied(command, pattern):
    subjects = subjects_of(command)
    return any(matches(pattern, name) for name in subjects.parts + subjects.aliases)


@pytest.mark.parametrize(
    "command",
    [
        "echo a && echo b",
        "echo a; echo b | echo c\necho d &",
        "  echo   a  # touch x",
        "(echo a) || { echo b; }",
        "echo $(echo a) `echo b`",
        'echo "a && touch x" \'$(touch x)\' a\\;b "\\$(x)" "" "a\nb" é',
        'echo $HOME "${USER}" ${A:-b} $? $((1 + 2)) *.py ~ {a,b} "$a $(echo b) $"',
        "echo a 2>&1 >/dev/null",
        "echo a \\\n  b",
        "echo a < in; echo b <<< word",
        "echo a <<'E'\n$(touch x) `y`\nE",
        "echo a <<E\nplain $HOME\nE\n",
        "echo \"$(echo a <<'EOF'\nIt's a message.\nEOF\n)\"",
        "for n in a b; do echo $n; done",
        "if echo a; then echo b; fi",
    ],
)
def test_a_line_of_allowed_commands_is_allowed(command):
    assert allowed(command, "echo *")


@pytest.mark.parametrize(
    "command",
    [
        "echo a && touch x", "echo a\ntouch x", "echo a | touch x", "echo a & touch x", "echo a\rtouch x",
        "echo $(touch x)", "echo `touch x`", 'echo "$(touch x)"', "echo <(touch x)", "echo ${a:-$(touch x)}",
        "echo ${a:-`touch x`}", "echo `echo \\`touch x\\``", "echo `echo a` `touch x`",
        "echo a > x", "echo a >> x", "echo a &> x", "echo a >| x", "echo a >& x", "> x echo a", "echo a <> x",
        "echo a 2> x", "{ echo a; } > x", "echo a; > x", "echo a > $F", "echo a < /dev/tcp/host/1",
        "echo a <<E\n$(touch x)\nE", "echo a <<E\n`touch x`\nE", "echo a <<-E\n\t$(touch x)\n\tE",
        "echo a <<E > x\nb\nE", "echo a <<'E' && touch x\nb\nE", "echo a <<E\n E\necho '\nE\ntouch x\n'",
        "LD_PRELOAD=x echo a", "PATH=.; echo a", "export PATH=.; echo a", "for PATH in .; do echo a; done",
        "echo a\n\\\ntouch x", "echo a\\\n#; touch x", "echo \\ #; touch x", "echo a\n\\touch x",
        "echo 'a[$(touch x)]'; echo $((_))", "echo ${_@P}", "echo ${!_}", "echo a; ((_))",
        "echo() { touch x; }; echo a", "./echo a", "echo 'open", "echo a &&", "echo a )", "",
    ],
)  # fmt: skip
def test_allowing_echo_allows_nothing_else(command):
    assert not allowed(command, "echo *")


@pytest.mark.parametrize(
    "command",
    [
        "ls; rm x",
        "echo $(rm x)",
        "/bin/rm x",
        "'rm' x",
        'r""m x',
        "\\rm x",
        "r\\m x",
        "rm\tx",
        "RM x",
        "A=1 rm x",
        "rm >/dev/null x",
        "> out rm x",
        "env -i A=1 rm x",
        "sudo -u me rm x",
        "ls | xargs -0 rm",
        "command rm x",
        "nice -n 5 timeout 3 /bin/rm x",
        "time rm x",
        "! rm x",
        "find . -exec rm {} +",
        "bash -c 'ls; rm x'",
        'sh -ec "rm x"',
        "sudo bash -c \"sh -c 'rm x'\"",
        "eval 'rm x'",
        "eval rm x",
        "trap 'rm x' EXIT",
        "env -S 'rm x'",
        "f() { rm x; }",
        "cat <<E\n$(rm x)\nE",
        "case a in a) rm x;; esac",
    ],
)
def test_denying_rm_covers_its_other_spellings(command):
    assert denied(command, "rm *")


@pytest.mark.parametrize(
    "command",
    [
        "$R x",
        "$(echo rm) x",
        "/bin/r? x",
        "{rm,x}",
        "$'\\x72m' x",
        "r\\\nm x",
        "sudo $R x",
        'bash -c "$S"',
        "eval $S",
        "echo rm x | sh",
        "bash <<< 'rm x'",
        "source <(echo rm x)",
        "find . -exec $R {} +",
        "a " * 200_000,
    ],
    ids=lambda command: command[:30],
)
def test_a_program_that_only_running_would_reveal_is_unclear(command):
    assert subjects_of(command).unclear


@pytest.mark.parametrize(
    "command",
    [
        "echo rm x",
        "git rm x",
        "grep 'rm x' a",
        "rmdir x",
        "bash run.sh rm",
        "timeout 5 pytest tests/*.py -k 'a or b'",
        "find . -name '*.py' -exec grep -l a {} \\;",
        "[ -f a ] && [[ $a == b* ]]",
        "A=1 python -m x --b=c 2>&1 | tail -n 5",
        "git log --format='%h %s' HEAD~3..HEAD^",
        "python - <<'EOF'\nprint(f\"{1}\")\nEOF",
        'cd a && export B="c d"',
    ],
)
def test_ordinary_commands_are_clear_and_not_denied(command):
    assert not denied(command, "rm *")
    assert not subjects_of(command).unclear


def test_a_redirection_can_be_allowed_by_its_real_target():
    assert allowed("echo a >> 'out/b'", "echo *", "> out/*")
    assert not allowed("echo a > out/../b", "echo *", "> out/*")


def test_deep_nesting_is_refused_without_recursion():
    assert subjects_of("echo " + "$(echo " * 5000 + ")" * 5000).unclear


PIECES = [
    "echo ",
    " ",
    "a",
    "mark ",
    "\n",
    ";",
    "&&",
    "|",
    "'",
    '"',
    "`",
    "\\",
    "$(",
    ")",
    "(",
    "#",
    "${a:-",
    "}",
    "$",
    "<<E\n",
    "<<'E'\n",
    "\nE\n",
    "\\\n",
    "\t",
    ">",
    "=",
    "{ ",
    "$(mark)",
    "`mark`",
    "; mark ",
    "\nmark\n",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map(lambda pieces: "echo " + "".join(pieces)))
def test_bash_agrees_that_an_allowed_line_runs_and_writes_nothing_else(tmp_path, command):
    if allowed(command, "echo *"):
        env = {"PATH": os.devnull, "BASH_FUNC_mark%%": "() { : > marked; }"}
        subprocess.run(
            [shutil.which("bash"), "-c", command], cwd=tmp_path, env=env, capture_output=True, input=b""
        )
        assert not os.listdir(tmp_path)
