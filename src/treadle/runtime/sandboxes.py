"""Whose commands get a sandbox in a tree, where one agent's check can run what another's shell wrote."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.core.apply import begin
from treadle.core.state import last_setup
from treadle.runtime import tree
from treadle.runtime.guards import SANDBOX

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent
    from treadle.runtime.driver import Driver


def binds(driver: "Driver") -> bool:
    """An ancestor's sandbox binds a sub-agent as its rules do, or delegating would be a way out."""
    return any(agent.parts.sandboxed for agent in tree.agents(driver))


def shared(driver: "Driver") -> bool:
    """Whether a sandboxed shell of any agent that the tree names can write in this run's workspace."""
    return any(
        _overlap(workspace, driver.state.start.workspace)
        for each in tree.lineage(driver)
        if each.agent is not None
        for workspace in _sandboxed(each.agent, each.state.start.workspace)
    )


async def shared_so_far(driver: "Driver") -> bool:
    """The same for agents that tools dispatched below this run or its flow. Only journals know of them."""
    top, store = driver, driver.host.store
    while top.parent is not None and top.parent.state.setup.flow is not None:
        top = top.parent
    for each in await store.descendants(top.state.run) if top.state.charged else ():
        events = await store.events(each.run)
        sandboxed = any(SANDBOX in guards.restrictions for guards in last_setup(events).guards)
        if sandboxed and _overlap(begin(events[0]).start.workspace, driver.state.start.workspace):
            return True
    return False


def _sandboxed(agent: "Agent[Any]", workspace: str) -> Iterator[str]:
    if agent.parts.sandboxed:
        yield workspace
    for member in agent.parts.team:
        yield from _sandboxed(member, os.path.abspath(member.workspace or workspace))


def _overlap(first: str, second: str) -> bool:
    one, other = Path(first).resolve(), Path(second).resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)
