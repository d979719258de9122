"""A folder for one run: made once, by its setup command, and removed only if Treadle made it.

The journal says whose a folder is and whether it is whole. Nothing in the folder has a say.
"""

import asyncio
import dataclasses
import os
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.config.fields import LABEL_PREFIX, RUN_VARIABLE, TRIGGER_PREFIX
from treadle.config.spec import AgentSpec
from treadle.core.decide import is_unfinished
from treadle.core.errors import NotFound, RunBusy, WorkspaceError
from treadle.core.events import Noted, Progress, Started, Vetoed, WorkspaceState
from treadle.core.state import folder_of
from treadle.middleware.chain import Chain, Veto
from treadle.runtime import guarding
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.context import TreeContext
from treadle.runtime.journal import Journal, log
from treadle.util import git
from treadle.util.files import remove_folder
from treadle.util.process import run_command
from treadle.util.threads import in_thread

MOST_VARIABLES, LONGEST_VALUE, MOST_CHARACTERS = 1000, 8000, 100_000
OUTPUT_SHOWN = 4000  # bytes of a failed setup's output
MOST_REPOSITORIES, DEEPEST_REPOSITORY = 10, 3  # that a diff covers, and folders below the workspace
RETRY = 3600.0  # seconds until a folder that could not be removed is tried again

_NO_SETUP = (
    "This is a dry run, so the workspace's setup did not run and the folder is empty. "
    "If the setup changes nothing outside it, add setup_in_dry_run: true to the workspace."
)
_WORDS = {
    "making": "Setting up the run's folder.",
    "ready": "The run's folder is ready.",
    "removing": "Removing the run's folder.",
    "removed": "The run's folder was removed.",
}


async def ensure(run: ActiveRun) -> None:
    """Make the run's own workspace, unless it is there and whole. Raises `WorkspaceError`."""
    state, config = run.state, run.agents[0].run_workspace
    if (own := state.start.own_workspace) is None or config is None:
        return
    workspace, folder = state.start.workspace, folder_of(state.start.workspace, own.depth)
    if os.path.lexists(folder):
        if state.folder is None and config.setup:
            raise WorkspaceError(f"{folder} exists, and was not made for this run. Move it away.")
        if state.folder is None or (state.workspace and state.workspace.phase == "ready"):
            return
    await _note(run.journal, WorkspaceState("making"))
    run.journal.emit(Progress("Setting up the workspace"))
    await _note(run.journal, WorkspaceState("ready", await make(run, workspace, folder)))


async def make(run: ActiveRun, workspace: str, folder: str) -> dict[str, str]:
    """Returns the commit that setup checked out in each repository that it made."""
    agent, own = run.agents[0], run.state.start.own_workspace
    try:
        await in_thread(remove_folder, folder)
        os.makedirs(workspace)
    except OSError as error:
        raise WorkspaceError(f"The workspace {workspace} could not be made: {error}.") from None
    if not (setup := agent.run_workspace and agent.run_workspace.setup):
        return {}
    if run.state.start.dry_run and not (agent.run_workspace and agent.run_workspace.setup_in_dry_run):
        run.journal.warn(_NO_SETUP)
        return {}
    await guarding.before_setup(run, workspace)
    env = variables(run.context.labels, LABEL_PREFIX) | (own.variables if own else {})
    env[RUN_VARIABLE] = run.state.run
    code, output = await run_command(setup, workspace, agent.limits.tool_time, env=env, limit=OUTPUT_SHOWN)
    if code:
        try:
            output = await run.middleware.tool_text("setup", output)
        except Veto as veto:
            output = str(veto)
        raise WorkspaceError(f"The workspace's setup failed with exit code {code}.\n{output}".strip())
    places = await in_thread(_repositories, Path(workspace))
    return {place: commit for place in places if (commit := await git.head(Path(workspace, place)))}


def _repositories(workspace: Path) -> list[str]:
    """The workspace itself, or else the nearest ones below it, as `git clone URL` makes."""
    for depth in range(DEEPEST_REPOSITORY + 1):
        if found := sorted(each.parent for each in workspace.glob("*/" * depth + ".git")):
            return [each.relative_to(workspace).as_posix() for each in found[:MOST_REPOSITORIES]]
    return []


async def _note(journal: Journal, state: WorkspaceState) -> None:
    journal.record(Noted("workspace", _WORDS[state.phase], workspace=state))
    await asyncio.shield(journal.commit(sync=True))  # a cancel must not tear the write


async def with_payload(tree: TreeContext, agent: AgentSpec, start: Started, payload: Any) -> Started | Vetoed:
    """With the fields of its trigger, as the middleware lets them into the journal."""
    if payload is None or start.own_workspace is None:
        return start
    found = variables(payload if isinstance(payload, dict) else {"payload": payload}, TRIGGER_PREFIX)
    chain = Chain(agent.middleware, tree.run_context(start, start), agent.limits.tool_time)
    for name, value in found.items() if agent.screens_messages else ():
        if isinstance(screened := await chain.person_text(value, is_message=False), Vetoed):
            return screened
        found[name] = screened
    return replace(start, own_workspace=replace(start.own_workspace, variables=found))


def variables(fields: Mapping[str, Any], prefix: str) -> dict[str, str]:
    """`issue.number` as PREFIX_ISSUE_NUMBER, the shallowest first. A value is left out rather than cut."""
    found: dict[str, str] = {}
    pending, room = deque[tuple[str, Any]]([(prefix, fields)]), MOST_CHARACTERS
    while pending and len(found) < MOST_VARIABLES:
        above, values = pending.popleft()
        for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
            name = above + re.sub(r"[^A-Z0-9]", "_", str(key).upper())
            if len(name) > 200 or name in found or value is None:
                continue
            if isinstance(value, dict | list):
                pending.append((f"{name}_", value))
                continue
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            if len(found) < MOST_VARIABLES and len(text) <= min(LONGEST_VALUE, room - len(name)):
                found[name] = re.sub("[\0\ud800-\udfff]", "\ufffd", text)  # no variable can hold these
                room -= len(name) + len(text)
    return found


async def diff(run: ActiveRun) -> str:
    """What has changed since setup, in a workspace that was made for this run or an ancestor."""
    workspace = run.state.start.workspace
    made = (each.state.workspace for each in run.lineage() if each.state.start.workspace == workspace)
    commits = next((each.commits for each in made if each is not None), {})
    text = "".join([await _changes(Path(workspace), place, commit) for place, commit in commits.items()])
    try:
        return await run.middleware.tool_text("diff", text)
    except Veto as veto:
        return f"[The changes are not shown. {veto}]"


async def _changes(workspace: Path, place: str, commit: str) -> str:
    if not Path(os.path.realpath(workspace / place)).is_relative_to(os.path.realpath(workspace)):
        return f"[The changes are not shown: {place} leads out of the workspace.]\n"
    changes = await git.changes(workspace / place, commit)
    return f"In {place}:\n{changes}" if changes and place != "." else changes


async def remove_expired(tree: TreeContext) -> None:
    """The folders of all the store's runs that were deleted, or that ended longer than `keep` ago."""
    for run, folder in await tree.store.expired_folders(now := tree.clock()):
        try:
            with suppress(RunBusy):
                await _remove(tree, run, folder)
        except OSError as error:
            log.warning("The workspace %s could not be removed: %s.", folder, error)
            await tree.store.settle_folder(run, now + RETRY)


async def _remove(tree: TreeContext, run: str, folder: str) -> None:
    """Under the run's lease, so that no driver starts in a folder that is going."""
    store = tree.store
    try:
        summary = await store.summary(run, lambda _: False)
        if summary.parent is not None and is_unfinished(await store.summary(summary.root)):
            return None
        # A removal is not the run's work, so the time of its last change stays as it is. Whoever watches
        # this tree is following another run.
        apart = dataclasses.replace(tree, clock=lambda: summary.updated, watchers=[])
        journal = await Journal.claim(apart, run)
    except NotFound:
        await _delete(tree, folder)
        return await store.settle_folder(run)
    try:
        state = journal.state
        if journal.mail or is_unfinished(state) or state.now != summary.updated:
            return None
        if (owned := state.folder) is not None:
            if owned.keep is None or state.now + owned.keep > tree.clock():
                return None
            await _note(journal, WorkspaceState("removing"))
            await _delete(tree, owned.path)
            await _note(journal, WorkspaceState("removed"))
        await store.settle_folder(run)
    finally:
        await journal.release()


async def _delete(tree: TreeContext, folder: str) -> None:
    real = os.path.join(os.path.realpath(os.path.dirname(folder)), os.path.basename(folder))
    await in_thread(remove_folder, folder)
    await tree.store.unmark_untrusted(real)
