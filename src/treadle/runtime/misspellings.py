"""A misspelt name in a `deny` or `ask` rule, or in the guard, protects nothing. So it is pointed out."""

from collections.abc import Iterable, Iterator

from treadle.config.spec import AgentSpec
from treadle.core import guard, origins, rules
from treadle.core.messages import ToolSpec
from treadle.core.ports.tool import starts_nothing
from treadle.core.tool_names import BUILT_IN
from treadle.util.text import is_near, suggest


def warnings(agent: AgentSpec, own: Iterable[ToolSpec]) -> Iterator[str]:
    """A name may be meant for a sub-agent, whose toolsets have not been opened."""
    binding = (*agent.rules.deny, *agent.rules.ask)
    if not binding and agent.guard is None:
        return
    below = list(agent.with_team())[1:]
    specs = [*own, *(tool.spec for member in below for tool in member.functions)]
    by_name = [ToolSpec(name, "", {}, source="builtin") for name in BUILT_IN if below]
    are_known = all(starts_nothing(toolset) for member in below for toolset in member.toolsets)

    def unmatched(subject: str, rule: str, among: list[ToolSpec]) -> Iterator[str]:
        name, names = rules.parse(rule)[0], [spec.name for spec in among]
        if name.endswith("__sampling") or any(rules.names(rule, spec) for spec in among):
            return
        if are_known or ("__" not in name and is_near(name, names)):
            yield f"{subject} '{rule}' matches none of the tools.{suggest(name, names)}"

    for rule in binding:
        yield from unmatched("The rule", rule, [*specs, *by_name])
    if agent.guard is not None:
        sources = [ToolSpec(name, "", {}) for name in origins.NAMED_SOURCES]
        for name in agent.guard.named:
            yield from unmatched("The guard's", name, [*specs, *by_name, *sources])
        for name, paths in agent.guard.destinations.items():
            if are_known or "*" not in name:
                yield from _unknown_parameters(name, paths, specs)


def _unknown_parameters(name: str, paths: Iterable[str], specs: Iterable[ToolSpec]) -> Iterator[str]:
    named = [spec for spec in specs if rules.names(name, spec)]
    for path in paths if named else ():
        if not any(guard.has_parameter(spec, path) for spec in named):
            hint = suggest(path, named[0].parameters.get("properties", {}))
            yield f"The guard's destination '{path}' is not a parameter of {name}.{hint}"
