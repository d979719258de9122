"""Where a run's tools and checks work, and whose commands get a sandbox there."""

import os
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from treadle.config.definition import definition_of
from treadle.config.loosening import HOME_HIDDEN, SANDBOX
from treadle.config.spec import AgentSpec
from treadle.core import rules
from treadle.core.apply import begin
from treadle.core.errors import ConfigError
from treadle.core.events import JOB, Job, Noted
from treadle.core.messages import ToolSpec
from treadle.core.ports.tool import Arguments, Site, Subjects
from treadle.core.sandbox import Sandbox, strictest
from treadle.core.state import last_setup
from treadle.runtime.active_run import ActiveRun
from treadle.util.paths import data_dir
from treadle.util.text import listed

if TYPE_CHECKING:  # a run with no file tools does not load them
    from treadle.tools.builtin.files.folder import Folder


def site_of(run: ActiveRun) -> Site:
    def warn(text: str) -> None:
        run.background.note(Noted("warning", text))

    def note_job(job: Job) -> None:
        text = f"{job.id} {'started' if job.running else 'ended'}: {job.command}"
        run.background.note(Noted(JOB, text, job=job))

    def restricts(spec: ToolSpec, arguments: Arguments, subjects: Subjects) -> bool:
        rulings = (rules.judge(agent.rules, spec, arguments, subjects) for agent in run.agents)
        return any(ruling is not None and ruling[0] != "allow" for ruling in rulings)

    workspace = Path(run.state.start.workspace)
    if not workspace.is_dir():
        raise ConfigError(f"The workspace of run {run.state.run}, {workspace}, is not a folder. Restore it.")
    # An ancestor's sandbox binds a sub-agent as its rules do, or delegating would be a way out.
    binding, nearby = strictest(agent.sandbox for agent in run.agents), strictest(_nearby(run))
    return Site(
        workspace,
        warn,
        _own_files(run),
        restricts,
        sandboxed=binding is not None,
        shares_sandbox=nearby is not None,
        protected=partial(definition_of, run.agents, run.tree.served, workspace),
        sandbox=binding or nearby or Sandbox(),
        shared=run.background.shared,
        jobs=run.state.jobs.known,
        note_job=note_job,
        tenant=run.tree.prepared.tenant if run.tree.prepared else "",
    )


def files_of(run: ActiveRun) -> "Folder":
    """The workspace, without what is hidden from the agent's file tools."""
    from treadle.tools.builtin.files.folder import Folder
    from treadle.tools.builtin.files.toolset import Files

    hide = [glob for each in run.agents[0].toolsets if isinstance(each, Files) for glob in listed(each.hide)]
    return Folder(Path(run.state.start.workspace), _own_files(run), hide)


def _own_files(run: ActiveRun) -> tuple[Path, ...]:
    return *run.tree.store.files, data_dir()


async def site_for_checks(run: ActiveRun) -> Site:
    """One agent's check can run what another's sandboxed shell wrote."""
    site = site_of(run)
    if site.sandboxed or site.shares_sandbox:
        return replace(site, sandboxed=True)
    sandbox = strictest([each async for each in _dispatched(run)])
    return site if sandbox is None else replace(site, sandboxed=True, sandbox=sandbox)


def _nearby(run: ActiveRun) -> Iterator[Sandbox]:
    """Those of the shells, of any agent that the tree names, that can write in this run's workspace."""
    for each in run.lineage():
        for workspace, sandbox in _sandboxes(each.agent, each.state.start.workspace) if each.agent else ():
            if _overlap(workspace, run.state.start.workspace):
                yield sandbox


async def _dispatched(run: ActiveRun) -> AsyncIterator[Sandbox]:
    """The same for agents that tools dispatched below this run or its flow.

    Only journals know of them, and nothing is granted on a journal's word.
    """
    top, store = run, run.tree.store
    while top.parent is not None and top.parent.state.setup.flow is not None:
        top = top.parent
    for each in await store.descendants(top.state.run) if top.state.charged else ():
        events = await store.events(each.run)
        bounds = {bound for agent in last_setup(events).bounds for bound in agent.restrictions}
        if SANDBOX in bounds and _overlap(begin(events[0]).start.workspace, run.state.start.workspace):
            yield Sandbox(read=frozenset() if HOME_HIDDEN in bounds else None)


def _sandboxes(agent: AgentSpec, workspace: str) -> Iterator[tuple[str, Sandbox]]:
    """With the workspace of each. An agent's sandbox is no wider than its ancestors'."""
    if agent.sandbox is not None:
        yield workspace, agent.sandbox
    for member in agent.team:
        for folder, sandbox in _sandboxes(member, os.path.abspath(member.workspace or workspace)):
            yield folder, sandbox.within(agent.sandbox or sandbox)


def _overlap(first: str, second: str) -> bool:
    one, other = Path(first).resolve(), Path(second).resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)
