"""The files that define the agents of a tree, which none of them may change without a person."""

import inspect
import os
import shlex
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from treadle.config import includes
from treadle.config.fields import Review
from treadle.config.service import ToCommand
from treadle.config.spec import AgentSpec
from treadle.core.errors import ConfigError
from treadle.core.guard import lists
from treadle.core.ports.tool import Arguments, Tool
from treadle.core.regex import regex
from treadle.core.state import INCLUDE
from treadle.tools.mcp import launch_of, servers_in
from treadle.tools.protected import DEFINES, Pattern, ProtectedFiles, git_settings
from treadle.tools.python import imports
from treadle.tools.python.modules import is_installed, is_loaded
from treadle.tools.python.signature import unwrap
from treadle.util.paths import PACKAGE
from treadle.util.text import listed

_SCRIPTS = (".py", ".sh", ".bash", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php", ".jar")
_WORD = regex(r"""[^\s'"`;|&<>()=,:\0]+""")


class Served(NamedTuple):
    """The agents of one service, and the folders in which a new file would be one more."""

    agents: Sequence[AgentSpec] = ()
    folders: Sequence[Pattern] = ()


def definition_of(lineage: Sequence[AgentSpec], served: Served, workspace: Path) -> ProtectedFiles:
    """As the disk is now. `lineage` is a run's agent, then its ancestors."""
    agents = list(dict.fromkeys(each for agent in (*lineage, *served.agents) for each in agent.with_team()))
    # An agent that names no workspace has its parent's, or the folder where the run was started.
    workspaces = {workspace, *(Path(os.path.abspath(agent.workspace or "")) for agent in agents)}
    reviews = [file for agent in agents for each in workspaces for file in review_scripts(agent, each)]
    programs = [*reviews, *(file for agent in agents for file in programs_of(agent, workspace))]
    files = {*_own_file(getattr(sys.modules.get("__main__"), "__file__", None))}
    code = {*programs}
    for agent in agents:
        files |= {*agent.files, *_skills(agent)}
        code |= {*filter(is_loaded, agent.files), *_code(agent)}
    # What the calling program imports is not followed, since that may be the code that the agent works on.
    search, real = imports.search_path(), workspace.resolve()
    name = cache(partial(os.path.relpath, start=real))
    modules = {
        module: f"{name(importer)} imports it"
        for module, importer in imports.imported(_python(code), search).items()
    }
    modules |= {file.with_suffix(""): DEFINES for file in _python(files | code)}
    environment = map(Path, (sys.prefix, PACKAGE, site.getusersitepackages()))

    def beside(paths: Iterable[Path]) -> list[Path]:
        """A folder that holds the whole workspace would leave the agent nothing to work on."""
        return [path for path in paths if not real.is_relative_to(os.path.realpath(path))]

    reasons = dict.fromkeys(sorted(files | code), DEFINES) | git_settings(real)
    reasons |= dict.fromkeys(reviews, "it decides whether the answer is reviewed")
    if any(agent.guard and lists(agent.guard.trusted, INCLUDE) for agent in agents):
        included = (includes.files_of(agent.include, each) for agent in agents for each in workspaces)
        reasons |= {file: "the guard trusts it as instructions" for each in included for file in each}
    return ProtectedFiles(
        {path: reasons[path] for path in beside(reasons)},
        modules,
        [*search, *(file.parent for file in programs if file.suffix == ".py")],
        served.folders,
        beside(environment),
    )


def made_from(agent: AgentSpec) -> list[Path]:
    """Its own files, those of its functions, its skills and what it includes. Some may not exist."""
    included = includes.files_of(agent.include, Path(os.path.abspath(agent.workspace or "")))
    return sorted({*agent.files, *_code(agent), *_skills(agent), *included})


def _python(files: Iterable[Path]) -> set[Path]:
    python = [file for file in files if file.suffix.lower() == ".py"]
    return {*python, *(Path(os.path.realpath(file)) for file in python)}


def changed_by(
    lineage: Sequence[AgentSpec], served: Served, workspace: Path, tool: Tool, arguments: Arguments
) -> str | None:
    """A defining file that this call plainly changes, and why it counts if that is not plain."""
    if tool.writes is not None:
        paths = [tool.writes(arguments)]
    else:
        names = tool.mentions(arguments) if tool.mentions else _mentions(arguments)
        paths = [workspace / os.path.expanduser(name) for name in dict.fromkeys(names) if _may_be_path(name)]
    if not paths:
        return None
    files = definition_of(lineage, served, workspace)
    for path in paths:
        # Commands change a virtual environment all the time, as when they install a package.
        if reason := files.reason(path, environment=tool.writes is not None):
            name = os.path.relpath(os.path.realpath(path), workspace.resolve())
            return name if reason == DEFINES else f"{name} because {reason}"
    return None


def may_change_files(tool: Tool) -> bool:
    """An MCP tool is trusted when its server says that it only reads."""
    return bool(tool.writes or tool.mentions) or (
        tool.spec.source.startswith("mcp:") and not tool.spec.trusted
    )


def _mentions(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mentions(item)
    elif isinstance(value, str) and _may_be_path(value):
        yield value.removeprefix("file://")
        yield from _WORD.findall(value)


def _may_be_path(text: str) -> bool:
    return 0 < len(text) < 1024 and text.isprintable()


def source_of(value: object) -> list[Path]:
    """The user's own file that defines a function or class, if there is one."""
    with suppress(TypeError, OSError):
        return _own_file(inspect.getfile(value))  # type: ignore[arg-type]
    return []


def _own_file(name: str | None) -> list[Path]:
    file = os.path.abspath(name or "")
    return [Path(file)] if os.path.isfile(file) and not is_installed(file) else []


def review_scripts(agent: AgentSpec, workspace: Path) -> list[Path]:
    return scripts_of(agent.review.unless if isinstance(agent.review, Review) else None, workspace)


def scripts_of(check: object, workspace: Path) -> list[Path]:
    """What a check that is a command runs as its program. The files that it examines are not among them."""
    if not isinstance(check, str):
        return []
    from treadle.tools.builtin.shell.mentions import scripts

    return [workspace / name for name in scripts(check) if _may_be_path(name)]


def _code(agent: AgentSpec) -> Iterator[Path]:
    for value in agent.code:
        value = value.call if isinstance(value, Tool) else value
        for each in (value, type(value), unwrap(value)[0] if callable(value) else None):
            yield from source_of(each)


def _skills(agent: AgentSpec) -> Iterator[Path]:
    from treadle.tools.skills import Skills
    from treadle.tools.skills.skillfile import find_skills

    for paths in (listed(each.paths) for each in agent.toolsets if isinstance(each, Skills)):
        yield from (Path(path).expanduser().absolute() for path in paths)
        with suppress(ConfigError):
            for skill in find_skills(paths, lambda warning: None).values():
                yield from (skill.file, skill.file.parent)


def programs_of(agent: AgentSpec, workspace: Path) -> Iterator[Path]:
    """What its MCP servers, setup and deliveries are started from. These run outside any sandbox."""
    for server in servers_in(agent.toolsets):
        launch = launch_of(server, workspace)
        yield from (*launch.files, *_scripts(launch.argv, launch.cwd))
    folder = Path(agent.origin.file).parent if agent.origin and agent.origin.file else Path.cwd()
    setup = scripts_of(agent.run_workspace and agent.run_workspace.setup, workspace)
    # One inside the workspace is fetched anew for each run, so a change to it reaches no setup.
    yield from (file for file in setup if not Path(os.path.abspath(file)).is_relative_to(workspace))
    for target in (*agent.service.deliver, *agent.service.notify):
        if isinstance(target, ToCommand):
            yield from _scripts([target.command], folder)


def _scripts(argv: Sequence[str], folder: Path) -> Iterator[Path]:
    """Other arguments may be data that the agent is meant to change, such as a database or a folder."""
    words = [word for each in argv for word in _words(each)]
    for before, word in [*zip(["", *words], words, strict=False), *((" ", each) for each in argv[1:])]:
        path = folder / os.path.expanduser(word)
        if before == "-m":
            module = folder.joinpath(*word.split("."))
            yield from (Path(f"{module}.py"), module / "__main__.py")
        elif not before and os.sep not in word:
            yield from (folder / entry / word for entry in os.get_exec_path() if folder / entry != folder)
        elif not before or path.suffix in _SCRIPTS or (os.path.isfile(path) and os.access(path, os.X_OK)):
            yield path


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(filter(_may_be_path, lexer))
    except ValueError:
        return []
