"""Record what bounds an agent, and say what is looser when its run goes on under another definition."""

import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import asdict, replace

from treadle.config.definition import programs_of, review_scripts, scripts_of, source_of
from treadle.config.spec import AgentSpec
from treadle.core.calls import derive_id
from treadle.core.headers import secret_values
from treadle.core.outcomes import Limited
from treadle.core.rules import matches
from treadle.core.secrets import Scrubber
from treadle.core.setup import Bounds, Setup
from treadle.core.state import State
from treadle.core.tool_names import EDIT, WRITE
from treadle.tools.mcp import servers_in
from treadle.tools.python.modules import is_loaded
from treadle.util.text import listed

SANDBOX = "sandbox: true"
HOME_HIDDEN = "sandbox: the home folder is hidden"
_ALWAYS = "review: always"
_GUARD = "guard: true"
_SECRETS = "secrets: "

# An agent never changes, and the code that it loaded is described as it was when it first ran.
_known: WeakKeyDictionary[AgentSpec, Bounds] = WeakKeyDictionary()


def bounds_of(agent: AgentSpec, workspace: Path) -> tuple[Bounds, ...]:
    """Its own, then those of the agents below it."""
    found, team = [], [(agent, workspace)]
    for each, folder in team:
        met = [member for member, _ in team]
        team += [(m, Path(os.path.abspath(m.workspace or folder))) for m in each.team if m not in met]
        if each not in _known:
            digests = _digests(each, workspace)
            _known[each] = Bounds(each.name, tuple(_restrictions(each)), tuple(_grants(each)), digests)
        digests = _known[each].digests | _script_digests(each, folder)
        if each is not agent:  # a run keeps its workspace, but a sub-agent may have yet to start
            digests["its workspace"] = derive_id(os.path.relpath(folder, workspace))
        found.append(replace(_known[each], digests=digests))
    return tuple(found)


def loosened(state: State, today: Setup) -> Iterator[str]:
    """A warning for each agent that may do more than the journal says. An older journal says nothing."""
    recorded = list(state.setup.bounds)
    for new in today.bounds:
        if old := next((each for each in recorded if each.agent == new.agent), None):
            recorded.remove(old)
            changes = [*_changes(old, new), *(_raised(state, today) if new is today.bounds[0] else ())]
            if changes:
                yield (
                    f"Run {state.run} goes on, but agent {new.agent} may now do more than before: "
                    f"{'; '.join(changes)}. If nobody meant that, cancel the run and check the agent's files."
                )


def changed_scripts(agent: AgentSpec, lineage: Sequence[State]) -> Iterator[str]:
    """A warning for each script of `done_when` that differs from the journal's. The task may be to fix it."""
    recorded = (each for state in lineage for each in state.setup.bounds if each.agent == agent.name)
    before = next(recorded, Bounds(agent.name)).digests
    for name, digest in _script_digests(agent, Path(lineage[0].start.workspace)).items():
        if name.startswith("done_when") and before.get(name, digest) != digest:
            yield f"The check passed, but {name} was changed during the run. Read the change."


def _changes(old: Bounds, new: Bounds) -> Iterator[str]:
    kept = [*new.restrictions, *(each.replace("deny: ", "ask: ", 1) for each in new.restrictions)]
    gone = [each for each in old.restrictions if not _covered(each, kept)]
    yield from (f"'{each}' is gone" for each in gone if not each.startswith(_SECRETS))
    if _secrets(new) < _secrets(old):
        yield f"the number of its secrets fell from {_secrets(old)} to {_secrets(new)}"
    # What a guard is told to trust loosens nothing if there was no guard.
    granted = [each for each in new.grants if _GUARD in old.restrictions or not each.startswith("guard ")]
    yield from (f"'{each}' is new" for each in granted if not _covered(each, old.grants))
    for name, digest in old.digests.items():
        if new.digests.get(name) != digest and not (
            name.split("'")[0] == "review" and _ALWAYS in new.restrictions
        ):
            yield f"{name} has changed" if name in new.digests else f"{name} is gone"


def _secrets(bounds: Bounds) -> int:
    return sum(int(each.removeprefix(_SECRETS)) for each in bounds.restrictions if each.startswith(_SECRETS))


def _covered(entry: str, others: Iterable[str]) -> bool:
    """`shell` and `shell(git *)` both cover `shell(git status)`."""
    return any(matches(other, text) for other in others for text in (entry, entry.partition("(")[0]))


def _raised(state: State, today: Setup) -> Iterator[str]:
    """A limit that stopped the run, or that an option sets, was raised on purpose."""
    if isinstance(state.prior, Limited) or state.setup.origin != today.origin:
        return
    for name, old in asdict(state.setup.limits).items():
        if old is not None and ((new := getattr(today.limits, name)) is None or new > old):
            yield f"the limit on {name} is {'gone' if new is None else 'higher'}"


def _restrictions(agent: AgentSpec) -> Iterator[str]:
    yield from (f"deny: {rule}" for rule in agent.rules.deny)
    yield from (f"ask: {rule}" for rule in agent.rules.ask)
    if agent.sandbox is not None:
        yield from (SANDBOX,) if agent.sandbox.read is None else (SANDBOX, HOME_HIDDEN)
    if (guard := agent.guard) is not None:
        yield from [_GUARD, *["guard: strict"] * guard.strict, *["guard then: deny"] * (guard.then == "deny")]
        yield from (f"guard untrusted: {name}" for name in guard.untrusted)
        for tool, names in guard.destinations.items():
            yield from (f"guard destination: {tool}.{each}" for each in names)
    if agent.review in (True, "always"):
        yield _ALWAYS
    yield from (f"middleware: {type(each).__name__}" for each in agent.middleware)
    yield from (f"hide: {glob}" for glob in _options(agent, "Files", "hide"))
    others = {"", *agent.service.secrets, *(each for member in agent.team for each in member.secrets)}
    others.update(secret_values(agent.settings.headers))
    if count := len(set(agent.secrets) - others):  # a digest would let a reader test guesses
        yield f"{_SECRETS}{count}"


def _grants(agent: AgentSpec) -> Iterator[str]:
    yield from (f"allow: {rule}" for rule in agent.rules.allow)
    if (guard := agent.guard) is not None:
        for key in ("trusted", "read_only", "destinations", "exempt"):
            yield from (f"guard {key}: {name}" for name in getattr(guard, key))
    yield from (f"tool: {tool.spec.name}" for tool in agent.functions)
    yield from (f"tools: {type(toolset).__name__.lower()}" for toolset in agent.toolsets)
    yield from (f"mcp: {server.name}" for server in servers_in(agent.toolsets))
    yield from (f"agent: {member.name}" for member in agent.team)
    yield from (f"env: {name}" for name in _options(agent, "Shell", "env"))
    if (sandbox := agent.sandbox) is not None:
        yield from sorted(f"network: {host}" for host in sandbox.network)
        yield from sorted(f"read: {path}" for path in sandbox.read or ())
        yield from sorted(f"credentials: {name} for {host}" for name, host in sandbox.credentials)
    yield from (f"fetch: {host}" for host in _options(agent, "Fetch", "allow"))
    if False in _options(agent, "Files", "read_only") and {WRITE, EDIT} & {*_options(agent, "Files", "only")}:
        yield "tool: write_file"


def _options(agent: AgentSpec, kind: str, option: str) -> list[Any]:
    """By the name of the class, so that no toolset is imported that the agent does not have."""
    found = [each for each in agent.toolsets if type(each).__name__ == kind]
    return [value for toolset in found for value in listed(getattr(toolset, option, None))]


def _digests(agent: AgentSpec, workspace: Path) -> dict[str, str]:
    """Of code and commands, where nobody can tell whether a change is looser."""
    review = None if isinstance(agent.review, bool | str) else agent.review
    checks = {"policy": agent.policy, "done_when": agent.done_when, "review": review}
    texts = {name: _text(check) for name, check in checks.items() if check is not None}
    code = [*checks.values(), *map(type, agent.middleware)]
    texts |= {f"middleware {type(each).__name__}": _middleware_text(each) for each in agent.middleware}
    for server in servers_in(agent.toolsets):
        texts[f"MCP server {server.name}"] = str(_scrubber(agent)(server.identity))
    # The program that makes an agent also holds its instructions, so only its checks are compared.
    files = [file for each in code for file in source_of(each) if file not in agent.files]
    files += filter(is_loaded, agent.files)
    files += [file for file in programs_of(agent, workspace) if file.suffix == ".py"]
    return _digested(agent, texts | _sources(files))


def _script_digests(agent: AgentSpec, workspace: Path) -> dict[str, str]:
    """Of what its checks' commands run, which is read anew each time. An installed program is left out."""
    reviews, texts = review_scripts(agent, workspace), {}
    for check, files in (("done_when", scripts_of(agent.done_when, workspace)), ("review", reviews)):
        for file in filter(os.path.isfile, files):
            with suppress(OSError), file.open("rb") as opened:
                if b"\0" not in (start := opened.read(1024)) and not _on_path(file, workspace):
                    texts[f"{check}'s script {file.name}"] = (start + opened.read()).decode(errors="replace")
    modules = _sources([file for file in reviews if file.suffix == ".py"])
    return _digested(agent, texts | {f"review's script {name}": text for name, text in modules.items()})


def _on_path(file: Path, workspace: Path) -> bool:
    return str(file.parent) in os.get_exec_path() and not file.is_relative_to(workspace)


def _digested(agent: AgentSpec, texts: dict[str, str]) -> dict[str, str]:
    """Secrets are masked first, or a reader could test guesses against a digest."""
    scrub = _scrubber(agent)
    return {name: derive_id(scrub(text)) for name, text in texts.items()}


def _scrubber(agent: AgentSpec) -> Scrubber:
    return Scrubber(secret for each in (agent, *agent.toolsets) for secret in getattr(each, "secrets", ()))


def _middleware_text(middleware: object) -> str:
    """Of our own, what matters is how it is set up."""
    kind = type(middleware)
    return repr(middleware) if kind.__module__.startswith("treadle.middleware.") else _text(kind)


def _text(check: object) -> str:
    if not callable(check):
        return repr(check)
    with suppress(OSError, TypeError, SyntaxError):
        return inspect.getsource(check)
    return str(getattr(check, "__qualname__", type(check).__qualname__))


def _sources(files: list[Path]) -> dict[str, str]:
    """By their names alone, so that moving the project changes nothing."""
    if not files:
        return {}
    from treadle.tools.python.imports import imported, sources

    texts: dict[str, str] = {}
    for file in sorted(file for module in imported(files, ()) for file in sources(module)):
        with suppress(OSError):
            texts[file.name] = texts.get(file.name, "") + file.read_text("utf-8", "replace")
    return texts
