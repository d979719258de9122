"""The files that define the agents of a tree, which none of them may change without a person."""

import inspect
import os
import re
import shlex
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.errors import ConfigError
from treadle.core.options import listed
from treadle.core.ports.tool import Arguments, Tool
from treadle.runtime.duties import ToCommand
from treadle.tools.protected import Pattern, ProtectedFiles
from treadle.tools.python import imports
from treadle.tools.python.modules import PACKAGE, is_installed
from treadle.tools.python.signature import unwrap

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent
    from treadle.tools.mcp.config import Server

_SCRIPTS = (".py", ".sh", ".bash", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php", ".jar")
_WORD = re.compile(r"""[^\s'"`;|&<>()=,:\0]+""")


class Served(NamedTuple):
    """The agents of one service, and the folders in which a new file would be one more."""

    agents: Sequence["Agent[Any]"]
    folders: Sequence[Pattern]


def with_teams(agents: Iterable["Agent[Any]"]) -> list["Agent[Any]"]:
    found = list(dict.fromkeys(agents))
    for agent in found:
        found += [member for member in agent.parts.team if member not in found]
    return found


def definition_of(lineage: Sequence["Agent[Any]"], workspace: Path) -> ProtectedFiles:
    """As the disk is now. `lineage` is a run's agent, then its ancestors."""
    served = lineage[-1].served or Served((), ())
    agents = with_teams([*lineage, *served.agents])
    programs = [file for agent in agents for file in programs_of(agent, workspace)]
    files = {*programs, *source_of(sys.modules.get("__main__"))}
    for agent in agents:
        files |= {*agent.parts.files, *_code(agent), *_skills(agent)}
    search = imports.search_path()
    python = {each for file in files if file.suffix.lower() == ".py" for each in (file, file.resolve())}
    environment = map(Path, (sys.prefix, PACKAGE, site.getusersitepackages()))

    def beside(paths: Iterable[Path]) -> list[Path]:
        """A folder that holds the whole workspace would leave the agent nothing to work on."""
        return [path for path in paths if not workspace.resolve().is_relative_to(os.path.realpath(path))]

    return ProtectedFiles(
        beside(files),
        imports.imported(python, search),
        [*search, *(file.parent for file in programs if file.suffix == ".py")],
        served.folders,
        beside(environment),
    )


def changed_by(
    lineage: Sequence["Agent[Any]"], workspace: Path, tool: Tool, arguments: Arguments
) -> str | None:
    """The name of a defining file that this call writes, or plainly names and may write."""
    if tool.writes is not None:
        paths = [tool.writes(arguments)]
    else:
        names = tool.mentions(arguments) if tool.mentions else _mentions(arguments)
        paths = [workspace / os.path.expanduser(name) for name in dict.fromkeys(names) if _may_be_path(name)]
    if not paths:
        return None
    files = definition_of(lineage, workspace)
    # Commands name a virtual environment all the time, and seldom to change it.
    found = next((path for path in paths if files.covers(path, environment=tool.writes is not None)), None)
    return None if found is None else os.path.relpath(os.path.realpath(found), workspace.resolve())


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
    """The user's own file that defines a function, class or module, if there is one."""
    with suppress(TypeError, OSError):
        file = os.path.abspath(inspect.getfile(value))  # type: ignore[arg-type]
        return [Path(file)] if os.path.isfile(file) and not is_installed(file) else []
    return []


def _code(agent: "Agent[Any]") -> Iterator[Path]:
    given = (
        *listed(agent.tools),
        *listed(agent.model),
        agent.mcp,
        agent.policy,
        agent.done_when,
        agent.review,
    )
    for value in (*given, agent.output, *getattr(agent.output, "__args__", ())):
        value = value.call if isinstance(value, Tool) else value
        for each in (value, type(value), unwrap(value)[0] if callable(value) else None):
            yield from source_of(each)


def _skills(agent: "Agent[Any]") -> Iterator[Path]:
    from treadle.tools.skills import Skills
    from treadle.tools.skills.skillfile import find_skills

    for paths in (listed(each.paths) for each in agent.parts.toolsets if isinstance(each, Skills)):
        yield from (Path(path).expanduser().absolute() for path in paths)
        with suppress(ConfigError):
            for skill in find_skills(paths, lambda warning: None).values():
                yield from (skill.file, skill.file.parent)


def servers_of(agent: "Agent[Any]") -> list["Server"]:
    return [server for toolset in agent.parts.toolsets for server in getattr(toolset, "_servers", ())]


def programs_of(agent: "Agent[Any]", workspace: Path) -> Iterator[Path]:
    """What its MCP servers and deliveries are started from. These run outside any sandbox."""
    for written in servers_of(agent):
        from treadle.tools.mcp.variables import expand

        if config := written.where.rpartition(":")[0]:
            yield Path(config)
        with suppress(ConfigError):  # such a server does not start
            server = expand(written, workspace, lambda warning: None)
            if server.env_file:
                folder = server.folder or workspace
                yield folder / os.path.expanduser(server.env_file.replace("${workspaceFolder}", str(folder)))
            if server.transport == "stdio":
                yield from _scripts([server.command, *server.args], Path(server.cwd))
    folder = Path(agent.origin.file).parent if agent.origin and agent.origin.file else Path.cwd()
    for target in (*agent.duties.deliver, *agent.duties.notify):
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
