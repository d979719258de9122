"""Whether a call repeats one that may have had its effect already, anywhere in the tree (rule 9)."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.events import Effect
from treadle.core.messages import Call, ToolSpec
from treadle.core.state import Child, Doubt, State

# Commands that two lines may share without the one repeating the other.
_HARMLESS = frozenset({
    "[", "cat", "cd", "cut", "date", "echo", "exit", "export", "false", "grep", "head", "ls", "printf", "pwd",
    "set", "sleep", "sort", "tail", "tee", "test", "true", "uniq", "wc", "<", ">",
})  # fmt: skip
_SHELLS = frozenset({"bash", "sh", "source", "."})


def repeated(call: Call, lineage: Sequence[State]) -> Effect | None:
    """The earlier attempt, if there is one. `lineage` is the run's own state, then its ancestors'."""
    if (spec := lineage[0].specs.get(call.tool)) is None:
        return None
    return next((effect for effect in _in_doubt(lineage) if _same(call, effect, spec)), None)


def _in_doubt(lineage: Sequence[State]) -> Iterator[Effect]:
    for level, state in enumerate(lineage):
        below = lineage[:level]
        child = state.children.get(below[-1].run) if below else None
        for key, doubt in state.doubts.items():
            settled = any(key in each.effects and each.effects[key].status == "ok" for each in below)
            if not settled and (child is None or _may_be_a_retry(child, doubt)):
                yield doubt.effect


def _may_be_a_retry(child: Child, doubt: Doubt) -> bool:
    """A child that was given its task before the doubt arose has work of its own."""
    return doubt.seq < (child.latest if doubt.effect.status == "unknown" else child.first)


def _same(call: Call, earlier: Effect, spec: ToolSpec) -> bool:
    if call.tool != earlier.call.tool:
        return False
    try:
        new, old = _meaning(call, spec), _meaning(earlier.call, spec)
    except ToolError:  # a mask can spoil the arguments
        return call.arguments == earlier.call.arguments
    if new == old:
        return True
    if (spec.name, spec.source, earlier.status) != ("shell", "builtin", "unknown"):
        return False
    commands = (_commands(str(arguments_of(each).get("command"))) for each in (call, earlier.call))
    return bool(frozenset.intersection(*commands))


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

    subjects, found = subjects_of(line), set()
    for words in map(str.split, (*subjects.parts, *subjects.aliases)):
        while words and (posixpath.basename(words[0]) in _SHELLS or words[0].startswith("-")):
            del words[0]
        if words and (program := posixpath.basename(words[0])) not in _HARMLESS:
            found.add(" ".join([program, *words[1:]]))
    return frozenset(found)
