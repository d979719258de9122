"""The `files` toolset: read, find and change files inside the workspace."""

import json
import os
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from treadle.core.errors import ConfigError, ToolError
from treadle.core.messages import Media
from treadle.core.ports.tool import LOCAL, READ_ONLY, Arguments, Site, Subjects, Toolbox
from treadle.core.tool_names import FILE_TOOLS
from treadle.core.truncation import shorten
from treadle.tools.builtin.files.editing import Change, edited, overwritten
from treadle.tools.builtin.files.folder import Folder, Glob
from treadle.tools.builtin.files.reading import (
    Count,
    as_tool_error,
    check_encoding,
    quoted_for,
    read,
    read_whole,
)
from treadle.tools.toolbox import StaticToolbox, builtin_tool
from treadle.util.paths import PACKAGE
from treadle.util.process import TIMED_OUT, run_command
from treadle.util.text import listed
from treadle.util.threads import in_thread

SEARCH_SECONDS = 20.0
_MAX_NAMES = 1000
_MAX_LISTED = 100_000  # names that a script is given


@dataclass(frozen=True)
class Files:
    """`hide` holds globs of paths that no file tool may read, list, search or write.

    `only` names the tools to offer, where not all are wanted.
    """

    starts_nothing = True  # so replay may open it

    read_only: bool = False
    hide: Sequence[str] | str = ()
    only: Sequence[str] | str = FILE_TOOLS

    def __post_init__(self) -> None:
        for name in set(listed(self.only)).difference(FILE_TOOLS):
            raise ConfigError(f"'files' has no tool '{name}'. Its tools are {', '.join(FILE_TOOLS)}.")
        for glob in listed(self.hide):
            try:
                Glob(f"**/{glob}/**")
            except ToolError as error:
                raise ConfigError(f"'files' cannot hide '{shorten(glob, 60)}'. {error} Split it.") from None

    @asynccontextmanager
    async def open(self, site: Site) -> AsyncIterator[Toolbox]:
        files = _FileTools(Folder(site.workspace, site.hidden, listed(self.hide)), site)
        tools = [
            replace(
                builtin_tool(function, READ_ONLY, subjects=files.reads, trusted=True, idempotent=True),
                reads=files.place,
            )
            for function in (files.read_file, files.list_files, files.glob_files, files.search_files)
        ]
        whole = _ScriptTools(files)
        tools = [replace(tool, for_scripts=builtin_tool(getattr(whole, tool.spec.name))) for tool in tools]
        if not self.read_only:
            for function, diff in ((files.write_file, files.write_diff), (files.edit_file, files.edit_diff)):
                tool = builtin_tool(function, LOCAL, subjects=files.writes, preview=diff, parallel=False)
                quoted = files.place if function == files.edit_file else None  # by an edit that does not fit
                tools.append(replace(tool, writes=files.target, reads=quoted))
        yield StaticToolbox([tool for tool in tools if tool.spec.name in listed(self.only)])


@dataclass(frozen=True)
class _FileTools:
    """Each tool takes `path` first, since a rule's pattern is about the first parameter."""

    folder: Folder
    site: Site

    def read_file(self, path: str, offset: Count = 1, limit: Count = 2000, encoding: str = "") -> str | Media:
        """Read a text file, an image or a PDF. Paths are relative to the workspace.
        `offset` is the first line to read, and `limit` the number of lines. Set `encoding` only if
        the text comes out wrong."""
        return read(self.folder.resolve(path), path, offset, limit, encoding)

    def list_files(self, path: str = ".") -> str:
        """List one folder."""
        with as_tool_error(path):
            return _names(map(_label, self.folder.entries(self.folder.resolve(path)))) or "(empty folder)"

    def glob_files(self, *, path: str = ".", pattern: str) -> str:
        """Find files below `path`, as in `*.py` or `src/**/test_*.{js,ts}`. Skips what git ignores."""
        return _names(self.find(path, pattern)) or "No files match."

    async def search_files(
        self, *, path: str = ".", pattern: str, glob: str = "*", ignore_case: bool = False, encoding: str = ""
    ) -> str:
        """Find lines that match a regular expression, in a file or below a folder. Skips what git ignores."""
        found, withheld = await self.search(path, pattern, glob, ignore_case, encoding, whole=False)
        note = f"\n[Rules on read_file kept {withheld} of the files out of this search.]" if withheld else ""
        return found + note

    async def search(
        self, path: str, pattern: str, glob: str, ignore_case: bool, encoding: str, *, whole: bool
    ) -> tuple[str, int]:
        """The lines found, and how many files were kept out."""
        check_encoding(encoding)
        names, withheld = await in_thread(self._searchable, path, glob)
        job = json.dumps([pattern, ignore_case, names, encoding, whole])
        code, output = await run_command(_grep(), self.folder.root, SEARCH_SECONDS, stdin=job.encode())
        if code:
            raise ToolError(
                f"{output} Simplify the pattern or narrow the path." if code == TIMED_OUT else output
            )
        return output.rstrip("\n"), withheld

    def write_file(self, path: str, content: str, encoding: str = "") -> str:
        """Create a file, with its folders, or replace all of one. Set `encoding` only to change it."""
        change = overwritten(*self._writable(path), content, encoding)
        change.save()
        return f"{'Created' if change.before is None else 'Replaced'} {change.name}.{change.encoding.note}"

    def edit_file(self, path: str, old: str, new: str, replace_all: bool = False, encoding: str = "") -> str:
        """Replace the exact text `old` with `new`. It must occur once, unless `replace_all` is set."""
        change = self._edited(path, old, new, replace_all, encoding)
        change.save()
        return f"Edited {change.name}.{change.encoding.note}"

    def reads(self, arguments: Arguments) -> Subjects:
        path = arguments.get("path", ".")
        with as_tool_error(path):
            return self.folder.subjects(path)

    def writes(self, arguments: Arguments) -> Subjects:
        self._writable(arguments["path"])
        return self.reads(arguments)

    def place(self, arguments: Arguments) -> Path:
        return quoted_for(self.folder.resolve(arguments.get("path", ".")))

    def target(self, arguments: Arguments) -> Path:
        return self._writable(arguments["path"])[0]

    def write_diff(self, arguments: Arguments) -> str:
        path, name = self._writable(arguments["path"])
        return overwritten(path, name, arguments["content"], arguments.get("encoding", "")).diff()

    def edit_diff(self, arguments: Arguments) -> str:
        try:
            return self._edited(**arguments).diff()
        except ToolError:
            # An earlier call of the same batch may yet make the edit fit.
            path, name = self._writable(arguments["path"])
            proposed = Change(path, name, f"{arguments['old']}\n", f"{arguments['new']}\n")
            return f"This edit does not fit the file as it is now.\n{proposed.diff()}"

    def _edited(self, path: str, old: str, new: str, replace_all: bool = False, encoding: str = "") -> Change:
        return edited(*self._writable(path), old, new, replace_all, encoding)

    def _writable(self, path: str) -> tuple[Path, str]:
        real = self.folder.resolve(path)
        name = self.folder.relative(real)
        if path.endswith(("/", os.sep)):
            raise ToolError(f"{path} names a folder, not a file. Writing a file makes its folders.")
        if ".git" in name.casefold().split("/"):  # its hooks and settings name commands that git runs
            raise ToolError(f"{path} belongs to git, and file tools do not change it.")
        return real, name

    def _searchable(self, path: str, glob: str) -> tuple[list[str], int]:
        """A search shows what a file holds, so it is bound by the rules on reading."""
        found, restricts = list(self.find(path, glob)), self.site.restricts
        if restricts is None:
            return found, 0
        spec = builtin_tool(self.read_file).spec
        names = [name for name in found if not restricts(spec, {"path": name}, self.folder.spellings(name))]
        return names, len(found) - len(names)

    def find(self, path: str, pattern: str) -> Iterable[str]:
        start, glob = self.folder.resolve(path), Glob(self.folder.relative(pattern))
        with as_tool_error(path):
            if start.is_file():
                return [self.folder.relative(start)]
            self.folder.entries(start)  # says why it cannot be searched
        cut = len(os.path.join(start, ""))
        files = self.folder.walk(start)
        return (self.folder.relative(file) for file in files if glob.matches(file[cut:].replace(os.sep, "/")))


@dataclass(frozen=True)
class _ScriptTools:
    """The tools that read, as a script has them: each gives all of its result, as data, or fails."""

    files: _FileTools

    def read_file(self, path: str, offset: Count = 1, limit: Count | None = None, encoding: str = "") -> str:
        return read_whole(self.files.folder.resolve(path), path, offset, limit, encoding)

    def list_files(self, path: str = ".") -> list[str]:
        folder = self.files.folder
        with as_tool_error(path):
            return _all(
                each.name + "/" * each.is_dir(follow_symlinks=False)
                for each in folder.entries(folder.resolve(path))
            )

    def glob_files(self, *, path: str = ".", pattern: str) -> list[str]:
        return _all(self.files.find(path, pattern))

    async def search_files(
        self, *, path: str = ".", pattern: str, glob: str = "*", ignore_case: bool = False, encoding: str = ""
    ) -> list[str]:
        found, _ = await self.files.search(path, pattern, glob, ignore_case, encoding, whole=True)
        return found.split("\n") if found else []


def _all(names: Iterable[str]) -> list[str]:
    if len(found := list(islice(names, _MAX_LISTED + 1))) > _MAX_LISTED:
        raise ToolError(f"There are more than {_MAX_LISTED:,} names. Use a narrower pattern or path.")
    return found


def _grep() -> list[str]:
    """The command that runs grep.py, with the folders that it imports from."""
    chardet = find_spec("chardet")
    packages = [PACKAGE, *((chardet and chardet.submodule_search_locations) or ())]
    program = str(Path(__file__).with_name("grep.py"))
    return [sys.executable, "-I", "-S", "-W", "ignore", program, *map(os.path.dirname, packages)]


def _label(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return f"{entry.name} -> {os.readlink(entry.path)}"
    return f"{entry.name}/" if entry.is_dir() else entry.name


def _names(names: Iterable[str]) -> str:
    shown = list(islice(names, _MAX_NAMES + 1))
    if len(shown) > _MAX_NAMES:
        shown[-1] = f"[Stopped at {_MAX_NAMES} names. Use glob_files with a narrower pattern or path.]"
    return "\n".join(shown)
