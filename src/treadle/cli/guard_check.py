"""What `treadle check` says of the guard: each tool's part in it, and when an agent lacks one."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from treadle.config.service import Hook, OnEvent, OnSlack
from treadle.config.spec import AgentSpec
from treadle.core import guard, rules
from treadle.core.messages import Marks, ToolSpec
from treadle.core.ports.tool import Tool
from treadle.core.state import WAIT_FOR_EVENT
from treadle.runtime.guarding import guards_of

_MOST_NAMED = 3  # sources, and effects, in a warning


class GuardReport(Struct, frozen=True):
    mode: str  # "off", "on" or "strict"
    marks: Mapping[str, Marks]  # by tool
    exempt: Sequence[str]
    sources: Sequence[str]  # tools and triggers
    unasked: Sequence[str]  # the effects that can run with no person and no guard

    def kinds(self, tool: str) -> list[str]:
        marks = self.marks.get(tool, Marks())
        return [*["source"] * marks.untrusted, "read-only" if marks.read_only else "effect"]

    def describe(self, tool: str) -> str:
        marks = self.marks.get(tool, Marks())
        reach = "local" if marks.local and not marks.read_only else ""
        reach = "exempt" if tool in self.exempt else ", ".join(marks.destinations) or reach
        return ", ".join(self.kinds(tool)) + (f" ({reach})" if reach else "")


def examine(agents: Sequence[AgentSpec], tools: Mapping[str, Tool]) -> GuardReport:
    """`agents` are an agent and its ancestors."""
    guards = guards_of(agents)
    marks = {name: guard.marks_of(tool, guards) for name, tool in tools.items()}
    triggers = [each.source for each in agents[0].service.triggers if isinstance(each, Hook | OnEvent)]
    if any(isinstance(each, OnSlack) and "*" in each.users for each in agents[0].service.triggers):
        triggers.append(OnSlack.source)
    events = [name for name in tools if name == WAIT_FOR_EVENT]
    outward = [
        name for name, each in marks.items() if each.destinations or not (each.read_only or each.local)
    ]
    return GuardReport(
        "strict" if any(each.strict for each in guards) else "on" if guards else "off",
        marks | {name: replace(marks[name], untrusted=True) for name in events},
        [name for name, tool in tools.items() if guards and guard.is_exempt(tool.spec, guards)],
        [*triggers, *events, *(name for name, each in marks.items() if each.untrusted)],
        [name for name in outward if not guards and _may_run_unasked(tools[name].spec, agents)],
    )


def _may_run_unasked(spec: ToolSpec, agents: Sequence[AgentSpec]) -> bool:
    """For some arguments. What a policy will say cannot be known, so it is taken to allow."""
    stopping = (rule for agent in agents for rule in (*agent.rules.deny, *agent.rules.ask))
    if any(rules.names(rule, spec) and rules.parse(rule)[1] in (None, "*") for rule in stopping):
        return False
    return spec.trusted or agents[0].policy is not None or guard.names(agents[0].rules.allow, spec)


def warnings(team: Sequence[tuple[str, GuardReport]]) -> Iterator[str]:
    """Text passes between the agents of a team, so what any of them reads can steer each."""
    sources = list(dict.fromkeys(source for _, report in team for source in report.sources))
    for agent, report in team if sources else ():
        if report.unasked:
            yield (
                f"Agent {agent} can read text that strangers wrote ({_some(sources)}) and then act unasked "
                f"({_some(report.unasked)}), so that text could choose where effects go. Add `guard: true`."
            )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
