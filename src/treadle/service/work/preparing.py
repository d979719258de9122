"""`Service(prepare=…)`: the agent and the `deps` of one run, made anew each time that a driver takes it."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from msgspec.structs import replace

from treadle.config.spec import AgentSpec
from treadle.core import labels
from treadle.core.calls import derive_id
from treadle.core.credentials import passwords_in, secrets_in
from treadle.core.errors import describe_error
from treadle.core.events import Started
from treadle.core.outcomes import Failed
from treadle.core.secrets import Scrubber
from treadle.runtime.agent import Agent
from treadle.runtime.context import Prepared, TreeContext
from treadle.runtime.conversations import OWNER
from treadle.service import draft_filter
from treadle.service.context import Prepare
from treadle.tools.mcp import servers_in, without_variables
from treadle.util.tasks import call_within

_DEADLINE = 60.0  # seconds, or the agent's `tool_time` if that is less
_DEPTH, _WIDTH = 2, 100  # levels of `deps`, and fields of each, that are searched for credentials


async def prepare(
    function: Prepare, shared: TreeContext, served: Agent[Any], start: Started
) -> tuple[AgentSpec, TreeContext] | Failed:
    """The tree has a scrubber of its own, so that no run learns of another's secrets."""
    seconds = min(served.limits.tool_time or _DEADLINE, _DEADLINE)
    try:
        given = await call_within(seconds, function, served, dict(start.labels))
    except Exception as error:
        return _failed(Scrubber(passwords_in(str(error)))(f"raised {describe_error(error)}"), start)
    if not (isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], Agent)):
        return _failed(f"must return (agent, deps), and returned {type(given).__name__}", start)
    agent, deps = given[0].spec, given[1]
    if agent.name != served.name:  # the run is the served agent's, whatever the new one is called
        agent = replace(agent, name=served.name)
    if why := _too_late_for(served.spec, agent):
        return _failed(why, start)
    scrub = Scrubber([*shared.scrub.given, *agent.secrets, *_credentials_in(deps, _DEPTH)])
    tenant = derive_id(start.labels.get("by", ""), sorted(labels.given(start.labels).items()), length=32)
    own_model, own_tools = _models(agent) != _models(served.spec), agent is not served.spec
    prepared = Prepared(shared, tenant, own_model, own_tools, _names_a_tenant(start))
    tree = dataclasses.replace(shared, deps=deps, scrub=scrub, prepared=prepared)
    return _without_variables(agent, served.spec), tree


def _names_a_tenant(start: Started) -> bool:
    has_own_token = start.labels.get("trigger") == "api" and start.labels.get("by") != OWNER
    return has_own_token or bool(labels.given(start.labels))


def _without_variables(agent: AgentSpec, served: AgentSpec) -> AgentSpec:
    """A tenant may have typed an MCP server's values, and a `${VAR}` there must not read our environment."""
    if agent is served or agent.origin is not None:  # all of it is the application's own
        return agent
    trusted = servers_in(each for member in served.with_team() for each in member.toolsets)
    return replace(
        agent,
        toolsets=tuple(without_variables(each, trusted) for each in agent.toolsets),
        team=tuple(_without_variables(each, served) for each in agent.team),
    )


def _failed(why: str, start: Started) -> Failed:
    return Failed("prepare", f"The service's prepare {why.rstrip('.')}. Then: treadle resume {start.run}")


def _too_late_for(served: AgentSpec, agent: AgentSpec) -> str | None:
    """What was settled when the message was admitted, and would otherwise be passed over in silence."""
    if draft_filter.has_review(agent) and not draft_filter.has_review(served):
        return "added a review, whose drafts the API would not know to withhold. Put it on the served agent"
    if agent.dry_run and not served.dry_run:
        return "set dry_run, which is chosen when a run is recorded. Set it on the served agent"
    if agent.workspace != served.workspace:
        return "changed the workspace, which is chosen when a run is recorded. Set it on the served agent"
    had = {type(each) for each in served.middleware}
    for each in agent.middleware:
        if hasattr(each, "on_message") and type(each) not in had:
            return (
                f"added the middleware {type(each).__name__}, whose on_message would miss messages: they are "
                "recorded before prepare is called. Put it on the served agent, and use context.labels"
            )
    return None


def _models(agent: AgentSpec) -> list[object]:
    return [(each.models, each.base_url, each.settings.headers) for each in agent.with_team()]


def _credentials_in(deps: object, depth: int) -> Iterator[str]:
    """Text that would count as a secret if it were a variable of that name."""
    if isinstance(deps, Mapping):
        fields = deps
    elif isinstance(deps, str | bytes | int | float | type | None):
        return
    else:
        slots = getattr(deps, "_fields", None) or getattr(type(deps), "__slots__", ())
        fields = getattr(deps, "__dict__", None) or {name: getattr(deps, name, None) for name in slots}
    items = list(islice(fields.items(), _WIDTH))
    yield from secrets_in({str(name): value for name, value in items if isinstance(value, str)})
    for _, value in items if depth > 1 else ():
        yield from _credentials_in(value, depth - 1)
