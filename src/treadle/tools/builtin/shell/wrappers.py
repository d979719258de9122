"""Commands that run other commands, such as `sudo`, `xargs` and `bash -c`.

Their options are not parsed. Any later word may be where the inner command starts, which can make a
`deny` rule match too much, but never too little.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

_WRAPPERS = re.compile(
    "sudo|doas|env|xargs|parallel|command|builtin|exec|coproc|time|timeout|nice|ionice|nohup|setsid|stdbuf"
    "|chroot|chrt|taskset|flock|unshare|nsenter|strace|busybox|caffeinate|watch|su|runuser|script"
)
_SHELLS = re.compile("sh|bash|dash|zsh|ksh|ash|fish|csh|tcsh")
_EVALUATORS = re.compile("eval|trap|alias|watch|parallel")  # their arguments are scripts
_SCRIPT_OPTION = re.compile(r"-[A-Za-z]*[cS]|--command|--split-string")
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}
_MAX_STARTS = 32
_MAX_OPTIONS = 12


class Word(NamedTuple):
    text: str  # without its quotes
    fixed: bool  # no expansion can change it


@dataclass
class Inner:
    commands: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    unclear: bool = False


def unwrapped(words: Sequence[Word]) -> Inner:
    """Each way to read a simple command, with its program's bare name first."""
    inner = Inner()
    if not words:
        return inner
    starts = _starts(words)
    inner.unclear = len(starts) > _MAX_STARTS or _hides_its_program(words)
    for start in starts[:_MAX_STARTS]:
        name, rest = _program(words[start]), words[start + 1 :]
        arguments = [word.text for word in rest]
        inner.commands += [" ".join([spelling, *arguments]) for spelling in (name, words[start].text)]
        inner.commands += [" ".join([name, *arguments[n:]]) for n in _subcommands(arguments)]
        scripts = _scripts(name, rest)
        inner.scripts += [script.text for script in scripts]
        inner.unclear |= not all(script.fixed for script in scripts) or _reads_a_script(name, rest)
    return inner


def _program(word: Word) -> str:
    return word.text.rpartition("/")[2].lower()  # macOS finds `RM`


def _starts(words: Sequence[Word]) -> list[int]:
    first = len(words)
    if _WRAPPERS.fullmatch(name := _program(words[0])):
        first = 1
    elif name == "find":
        first = next((n + 1 for n, word in enumerate(words) if word.text in _FIND_ACTIONS), first)
    return [0, *(n for n in range(first, len(words)) if not re.match(r"-|\w+=", words[n].text))]


def _subcommands(arguments: Sequence[str]) -> Iterator[int]:
    """Where `push` may be in `git -C app --no-pager push`. Any option may or may not take a value."""
    for n, (before, word) in enumerate(pairwise(["", *arguments[:_MAX_OPTIONS]])):
        if word[:1] != "-":
            if n:
                yield n
            if before[:1] != "-":
                return


def _hides_its_program(words: Sequence[Word]) -> bool:
    """Whether an expansion comes before the first word that is surely the program."""
    if _program(words[0]) == "find":
        actions = [n for n, word in enumerate(words[:-1]) if word.text in _FIND_ACTIONS]
        return any(not words[n + 1].fixed for n in actions)
    previous = ""
    for word in words:
        if not word.fixed:
            return True
        if not (
            _WRAPPERS.fullmatch(_program(word)) or previous[:1] == "-" or re.match(r"[-\d]|\w+=", word.text)
        ):
            return False
        previous = word.text
    return False


def _scripts(name: str, rest: Sequence[Word]) -> Sequence[Word]:
    if _EVALUATORS.fullmatch(name):
        texts = [
            word.text.partition("=")[2] if name == "alias" else word.text
            for word in rest
            if word.text[:1] != "-"
        ]
        return [Word(" ".join(texts), all(word.fixed for word in rest))]
    if _SHELLS.fullmatch(name) or name in ("env", "su", "runuser", "flock", "script"):
        for n, word in enumerate(rest):
            if option := _SCRIPT_OPTION.match(word.text):
                joined = Word(word.text[option.end() :].removeprefix("="), word.fixed)
                return [joined, *rest[n + 1 :]]
    return ()


def _reads_a_script(name: str, rest: Sequence[Word]) -> bool:
    """Whether a shell takes its script from a pipe, as in `curl ... | sh`."""
    if not (_SHELLS.fullmatch(name) or name == "source" or (name == "." and rest)):
        return False
    operand = next((word for word in rest if word.text[:1] != "-"), None)
    from_input = any(re.fullmatch(r"-[a-z]*s[a-z]*", word.text) for word in rest[:2])
    return from_input or not operand or not operand.fixed or operand.text.startswith(("/dev/", "/proc/"))
