"""`include`: files of the workspace, such as AGENTS.md, whose text follows the agent's instructions."""

import os
from pathlib import Path

from treadle.config.includes import LARGEST, imports_in
from treadle.core.errors import ToolError
from treadle.core.events import Included
from treadle.core.messages import ToolSpec
from treadle.core.ports.tool import Site
from treadle.core.steps import Append
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.site import files_of, site_of
from treadle.tools.builtin.files.folder import Folder
from treadle.tools.builtin.files.reading import open_regular
from treadle.util.encoding import detect

MOST_IMPORTS = 10

_READ_FILE = ToolSpec("read_file", "", {"properties": {"path": {}}}, source="builtin")


def check(run: ActiveRun, warned: set[str]) -> Append | None:
    """Only before a task's first turn, so that nothing the model writes changes that task's instructions."""
    state = run.state
    if state.turns > state.budget.turns:
        return None
    files, warnings = read(run)
    for warning in warnings:
        if warning not in warned:
            warned.add(warning)
            run.journal.warn(warning)
    event = run.tree.scrub(Included(files))
    return None if event.files == state.conversation.included else Append(event)


def read(run: ActiveRun) -> tuple[dict[str, str], list[str]]:
    """The text of each file that is there, and warnings. CLAUDE.md is often a link to AGENTS.md."""
    agent, site = run.agents[0], site_of(run)
    folder, files, warnings = files_of(run), dict[str, str](), []
    names = [each for each in agent.include if os.path.lexists(site.workspace / each)]
    most = len(names) + MOST_IMPORTS
    for number, name in enumerate(names):
        if number == most:
            warnings.append(f"include: only {MOST_IMPORTS} files may be imported. From {name} on, none is.")
            break
        is_import = name not in agent.include
        try:
            text, is_cut = _text(_allowed(folder, site, name, is_import), name)
        except ToolError as error:
            warnings.append(f"include: {error} It was left out.".replace(" Use a path inside it.", ""))
            continue
        if is_cut:
            warnings.append(f"include: only the first {LARGEST:,} bytes of {name} were used. Shorten it.")
            text += "\n[The rest of this file is left out.]"
        if text and text not in files.values():
            files[name] = text
        imports = imports_in(name, text, is_import)
        names += [each for each in imports if each not in names and os.path.isfile(site.workspace / each)]
    return files, warnings


def _allowed(folder: Folder, site: Site, name: str, is_import: bool) -> Path:
    """A link or an import in a repository must not bring in what the agent may not read."""
    path = folder.resolve(name)
    target = folder.relative(path)
    restricted = site.restricts and site.restricts(_READ_FILE, {"path": target}, folder.spellings(target))
    if is_import and not target.lower().endswith(".md"):  # `@.env` must not reach a model with no file tools
        raise ToolError(f"{name} is imported, but is not Markdown.")
    if (is_import or target != os.path.normpath(name)) and (
        restricted or ".git" in target.casefold().split("/")
    ):
        raise ToolError(f"{name} leads to {target}, which is not to be read unasked.")
    return path


def _text(path: Path, name: str) -> tuple[str, bool]:
    with open_regular(path, name) as file:
        data, is_cut = file.read(LARGEST), bool(file.read(1))
    if (encoding := detect(data, partial=is_cut)) is None:
        raise ToolError(f"{name} is not text.")
    return encoding.decode(data).replace("\0", "\ufffd").strip(), is_cut
