"""The files that a command line plainly names and may change. This catches slips, and is no boundary."""

import os
import re

from treadle.tools.builtin.shell.bash import subjects_of

_WORD = re.compile(r"""[^\s'"`;|&<>()=,:]+""")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_READS = re.compile(
    r"(cat|cd|cmp|diff|echo|file|grep|head|ls|nl|printf|pwd|rg|stat|tail|test|wc|sed -n \S+p'?"
    r"|git (add|blame|commit|diff|grep|log|show|status))( |$)"
)
_RUNS = re.compile(r"(?:(?:\S*/)?(?:python[\d.]*|bash|sh|node|ruby|perl|uv run(?: python)?) +(?!-))?(\S+)")


def mentions(command: str) -> list[str]:
    """Reading a file, or running it as a script, does not count."""
    parts = subjects_of(command).parts
    others = [part for part in parts if not _READS.match(part) and not part.startswith("> ")]
    # With other programs in the line, any word may reach one through a pipe or a variable.
    names = _words(command) if others else []
    for part in others:
        if (run := _RUNS.match(part)) and run[1] in names:
            names.remove(run[1])
    names += [part.removeprefix("> ") for part in parts if part.startswith("> ")]
    folders = [word for part in parts if part.startswith("cd ") for word in _words(part)[1:]]
    names = [re.sub(r"^\$\{?PWD\}?/", "", name) for name in names if name not in folders]
    return [os.path.join(folder, name) for folder in ("", *folders[:8]) for name in names]


def _words(text: str) -> list[str]:
    quoted = [single or double for single, double in _QUOTED.findall(text)]
    return _WORD.findall(text) + [each for each in quoted if " " in each]
