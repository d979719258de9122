"""The files that a command line plainly changes, and those that it plainly runs. Neither list is complete."""

import os
import re
import shlex
from collections.abc import Iterator
from itertools import islice, pairwise, product

from treadle.tools.builtin.shell import programs
from treadle.tools.builtin.shell.bash import parts_of
from treadle.tools.results import clean

_MAX_DEPTH = 4
_MAX_GUESSES = 20_000  # paths, where every word of a line is taken for a file in each of its folders
_LONGEST_FOLDER = 1000  # characters
_LONGEST_COMMAND = 50_000  # characters; `shlex` takes quadratic time over one long word

_WORD = re.compile(r"""[^\s'"`;|&<>()=,:]+""")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_NOT_A_PROGRAM = re.compile(r"-|\w+=|(\d[\d.]*[smhd]?|\{\})$")
_WRAPPERS = re.compile(f"{programs.WRAPPERS.pattern}|{programs.LAUNCHERS.pattern}")
_UNKNOWN_FILE = re.compile(r"\$\{?\w+\}?|\{\}|\$\(.*")

# Each is matched against a command's words, with a space after each.
_CHANGES_ALL = re.compile(
    r"(rm|mv|unlink|shred|tee|touch|truncate|chmod|chown|patch|sponge|ed|ex|vim?|nano|dos2unix) "
    r"|git (checkout|restore|rm|mv) |(sed|perl|ruby|yq|g?awk) (.* )?-([a-zA-Z]{0,2}i|-in-?place)"
    r"|(black|isort|ruff format) (?!(.* )?--(check|diff))|.* --(fix|write|in-place) |find .* -delete "
)
_CHANGES_LAST = re.compile("cp|ln|install|rsync")
_OUTPUT_OPTION = re.compile(r"(?:(?:curl|wget|sort) (?:.* )?-[a-zA-Z]*[oO] |.* --output[= ]|dd .*of=)(\S+)")
_CODE_WRITES = re.compile(r"""['"][wax]b?\+?\\?['"]|\b(write_(text|bytes)|writeFile\w*|unlink\w*|rename)\(""")


def mentions(line: str) -> list[str]:
    """The paths that `line` plainly changes."""
    found, in_doubt, code_writes = [], [], bool(_CODE_WRITES.search(line))
    for folder, words in _commands(line):
        names = _changed(words)
        # Any word of the line may reach it through a pipe, a variable or its code.
        if any(map(_UNKNOWN_FILE.fullmatch, names)) or (code_writes and _runs_inline_code(words)):
            in_doubt.append(folder)
        else:
            found += [_below(folder, name) for name in names]
    guesses = islice(product(dict.fromkeys(in_doubt), dict.fromkeys(_words(line))), _MAX_GUESSES)
    return found + [_below(folder, name) for folder, name in guesses]


def scripts(line: str) -> list[str]:
    """The paths that `line` runs as programs, and not those that it only gives to a program."""
    found = []
    for folder, (program, *rest) in _commands(line):
        if program in ("<", ">"):
            continue
        on_path = [os.path.join(entry, program) for entry in os.get_exec_path() if entry not in ("", ".")]
        names = [program] if os.sep in program else on_path
        name = os.path.basename(program)
        if (
            name in ("source", ".")
            or programs.SHELLS.fullmatch(name)
            or programs.INTERPRETERS.fullmatch(name)
        ):
            names += _script(name, rest)
        found += [_below(folder, name) for name in names]
    return found


def _changed(words: list[str]) -> list[str]:
    name = os.path.basename(words[0])
    text = " ".join([name, *words[1:], ""])[:2000]
    operands = [word for word in words[1:] if not word.startswith("-")]
    if name == ">" or _CHANGES_ALL.match(text):
        return operands + (_copies(operands) if name == "mv" else [])
    if _CHANGES_LAST.fullmatch(name):
        return operands[-1:] + _copies(operands)
    return [output[1]] if (output := _OUTPUT_OPTION.match(text)) else []


def _runs_inline_code(words: list[str]) -> bool:
    name = os.path.basename(words[0])
    return bool(programs.INTERPRETERS.fullmatch(name)) and not _script(name, words[1:])


def _copies(operands: list[str]) -> list[str]:
    """Where the others go if the last one is a folder."""
    return [os.path.join(operands[-1], os.path.basename(each)) for each in operands[:-1]]


def _script(interpreter: str, arguments: list[str]) -> list[str]:
    is_python, is_shell = interpreter.startswith("py"), programs.SHELLS.fullmatch(interpreter)
    for before, word in pairwise(["", *arguments]):
        if before == "-m" and is_python:
            return [word.replace(".", os.sep) + end for end in (".py", f"{os.sep}__main__.py")]
        if word in ("-", "-c") or (word in ("-e", "--eval") and not is_shell):
            break
        if not word.startswith("-") and not re.fullmatch(r"-[a-z]*[oWX]", before):
            return [word]
    return []


def _commands(line: str, folder: str = "", depth: int = 0) -> Iterator[tuple[str, list[str]]]:
    """Each simple command without its wrappers, and the folder that it runs in."""
    start, in_subshell = folder, bool(re.search(r"\(\s*cd ", line))
    parts, is_whole = parts_of(line) if depth < _MAX_DEPTH else ([], False)
    if not is_whole:  # what was not read may write to any file that the line names
        parts.append("> {}")
    for part in parts:
        words = [">", part[2:]] if part.startswith("> ") else _unwrapped(_split(part))
        if not words:
            continue
        inline = [word for before, word in pairwise(words) if re.fullmatch(r"-[a-z]*c", before)]
        if words[0] == "cd":
            folder = start if words[-1] in ("cd", "-") else _below(folder, words[-1])[:_LONGEST_FOLDER]
        elif inline and programs.SHELLS.fullmatch(os.path.basename(words[0])):
            yield from _commands(inline[0], folder, depth + 1)
        else:
            # The parts do not show where a subshell ends.
            yield from ((each, words) for each in dict.fromkeys([folder, start if in_subshell else folder]))


def _unwrapped(words: list[str]) -> list[str]:
    n = 0
    while n < len(words):
        name = words[n].removeprefix("/usr/bin/")  # `./script` is no wrapper
        if programs.RUNNERS.fullmatch(" ".join([name, *words[n + 1 : n + 2]])):
            n += 2
        elif _NOT_A_PROGRAM.match(words[n]) or _WRAPPERS.fullmatch(name):
            n += 1
        else:
            break
    return words[n:] + (["{}"] if "xargs" in words[:n] and words[n:] else [])


def _below(folder: str, name: str) -> str:
    return os.path.join(folder, os.path.expanduser(re.sub(r"^\$\{?PWD\}?/", "", clean(name))))


def _split(part: str) -> list[str]:
    try:
        return shlex.split(part[:_LONGEST_COMMAND])
    except ValueError:
        return _WORD.findall(part)


def _words(text: str) -> list[str]:
    quoted = [single or double for single, double in _QUOTED.findall(text)]
    return _WORD.findall(text) + [each for each in quoted if " " in each]
