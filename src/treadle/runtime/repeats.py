"""Whether a call repeats one that may have had its effect already, anywhere in the tree (rule 9)."""

import math
import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile
from typing import Any

from msgspec.structs import replace

from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.events import Effect
from treadle.core.messages import Call, ToolSpec
from treadle.runtime.active_run import ActiveRun

# Commands that two lines may share without the one repeating the other.
_HARMLESS = frozenset({
    "[", "<", ">", "awk", "cat", "cd", "cut", "date", "diff", "echo", "exit", "export", "false", "grep",
    "head", "jq", "ls", "mkdir", "printf", "pwd", "rg", "sed", "set", "sleep", "sort", "stat", "tail", "tee",
    "test", "tr", "true", "uniq", "unset", "wc", "which",
})  # fmt: skip
_SHELLS = frozenset({"bash", "sh", "dash", "zsh"})


def repeated(run: ActiveRun, call: Call) -> Effect | None:
    """The earlier attempt, if there is one."""
    alone = run.parent is None and not run.children
    if (alone and not run.state.actions.doubts) or (spec := run.state.specs.get(call.tool)) is None:
        return None
    for effect in (*_unknown(run), *_broken_off(run)):
        versions = [effect, *([replace(effect, call=effect.proposed)] if effect.proposed else [])]
        if any(_same(call, each, spec) for each in versions) and not _settled(run, effect):
            return effect
    return None


def _unknown(run: ActiveRun) -> Iterator[Effect]:
    """A child that has stopped has told its parent of these, and one that is at work has not yet."""
    for each in run.root.at_work():
        yield from (
            doubt.effect for doubt in each.state.actions.doubts.values() if doubt.effect.status == "unknown"
        )


def _broken_off(run: ActiveRun) -> Iterator[Effect]:
    """A sibling that was given its task before the other one broke off has work of its own."""
    began = math.inf
    for each in run.lineage():
        doubts = each.state.actions.doubts.values()
        yield from (doubt.effect for doubt in doubts if doubt.effect.status == "ok" and doubt.seq < began)
        child = each.parent and each.parent.state.subagents.children.get(each.state.run)
        began = child.seq if child else math.inf


def _settled(run: ActiveRun, effect: Effect) -> bool:
    """Whether a repeat has succeeded in this run or one above it, which its parent hears only later."""
    for state in (each.state for each in run.lineage()):
        if effect.key in state.actions.doubts:
            return False
        if effect.key in state.actions.effects:
            return state.actions.effects[effect.key].status == "ok"
    return False


def _same(call: Call, earlier: Effect, spec: ToolSpec) -> bool:
    if call.tool != earlier.call.tool:
        return False
    try:
        identical = _meaning(call, spec) == _meaning(earlier.call, spec)
    except ToolError:  # a mask can spoil the arguments
        return call.arguments == earlier.call.arguments
    if (spec.name, spec.source) != ("shell", "builtin"):
        return bool(identical)
    new, old = (_commands(str(arguments_of(each).get("command"))) for each in (call, earlier.call))
    if earlier.status == "unknown":
        return bool(identical or new & old)
    only_looks = not new and not re.search(r">|\btee\b| -i", call.arguments)
    return bool(identical) and not only_looks


def _meaning(call: Call, spec: ToolSpec) -> Any:
    """The arguments, however they are ordered or spaced, and with their defaults."""
    properties = spec.parameters.get("properties", {})
    arguments = {name: each.get("default") for name, each in properties.items() if isinstance(each, dict)}
    arguments |= arguments_of(call)
    if spec.source == "builtin":
        arguments.pop("timeout", None)  # the first thing that a model changes
    return _plain(arguments)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(str(value).split())


@lru_cache(maxsize=64)
def _commands(line: str) -> frozenset[str]:
    """What a command line runs, without wrappers and paths: `sh ./pay.sh | tail` runs `pay.sh`."""
    from treadle.tools.builtin.shell.bash import subjects_of

    subjects, run, sourced = subjects_of(line), set[str](), set[str]()
    # A shell that reads its input, or a line that is unclear, may run any file that the line names.
    files = re.findall(r"[\w./-]+\.\w+", line) if subjects.unclear or re.search(r"sh\s*<", line) else []
    aliases = [alias for alias in subjects.aliases if alias != line.strip()]
    for words in map(str.split, (*subjects.parts, *aliases, *files)):
        sources = words[:1] in (["source"], ["."])
        words = list(dropwhile(_leads_up, words[sources:]))
        if words and (program := posixpath.basename(words[0])) not in _HARMLESS:
            (sourced if sources else run).add(" ".join([program, *words[1:]]))
    return frozenset(run or sourced)  # before other commands, a sourced file only prepares for them


def _leads_up(word: str) -> bool:
    return posixpath.basename(word) in _SHELLS or word.startswith("-") or "=" in word
