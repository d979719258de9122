"""A set of files that may not change without a person, with those that would be loaded in their place."""

import os
import re
import site
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.machinery import PathFinder
from os.path import realpath
from pathlib import Path

Pattern = tuple[Path, Callable[[Path], bool]]  # a folder, and which of its entries are meant

DEFINES = "it defines the agent"

_GIT_SETTINGS = ("hooks", "config", "config.worktree", "commondir")
_HOOKS_PATH = re.compile(r'^\s*hookspath\s*=\s*"?([^"\n\0]*[^"\s\0])', re.IGNORECASE | re.MULTILINE)


class ProtectedFiles:
    """Meets `Protected`. None of these paths need exist, and case is ignored, as a file system may.

    `paths` are files and folders, and `modules` have no suffix. Both map to the reason why they count. In
    `search`, a module can take the place of a library. `environment` holds the folders of the Python that
    runs Treadle.
    """

    def __init__(
        self,
        paths: Mapping[Path, str],
        modules: Mapping[Path, str] = {},
        search: Iterable[Path] = (),
        patterns: Iterable[Pattern] = (),
        environment: Iterable[Path] = (),
    ) -> None:
        self._paths, self._environment = paths, set(environment)
        self._search, self._patterns = set(search), list(patterns)
        self._real_search = {_key(realpath(folder)) for folder in self._search}
        self._is_library = cache(_is_library)
        split = {os.path.split(module): reason for module, reason in modules.items()}
        real = {folder: _key(realpath(folder)) for folder in {folder for folder, _ in split}}
        self._modules = {(real[folder], name.casefold()): reason for (folder, name), reason in split.items()}
        self._folders = {*real, *map(str, self._search)}

    def reason(self, path: Path, *, environment: bool = True) -> str | None:
        """Why this path is protected, if it is."""
        real = realpath(path)
        if environment and any(_within(real, realpath(folder)) for folder in self._environment):
            return "it is in the Python environment that runs Treadle"
        key, linked = _key(real), _has_links(real)
        for target, reason in self._targets.items():
            if key.startswith(_key(target)) or (linked and _same_file(real, target)):
                return reason
        folder = _key(os.path.dirname(real))
        if any(folder == _key(realpath(served)) and fits(Path(real)) for served, fits in self._patterns):
            return DEFINES
        return self._module_reason(real)

    def present(self) -> list[Path]:
        found = [*filter(os.path.lexists, [*self._named(), *self._environment])]
        return found + [Path(file) for file, _ in self._module_files()]

    def _named(self) -> dict[Path, str]:
        served = [Path(e.path) for folder, fits in self._patterns for e in _entries(folder) if fits(Path(e))]
        return {**self._paths, **{path: DEFINES for path in served if path not in self._paths}}

    @cached_property
    def _targets(self) -> dict[str, str]:
        """A module that has only one name is known by that name, and need not be listed."""
        real = cache(realpath)
        linked = [
            (file, reason)
            for file, reason in self._module_files()
            if os.path.islink(file)
            or _has_links(file)
            or real(os.path.dirname(file)) != os.path.dirname(file)
        ]
        targets: dict[str, str] = {}
        for path, reason in [(str(path), reason) for path, reason in self._named().items()] + linked:
            targets.setdefault(realpath(path), reason)
        return targets

    def _module_files(self) -> Iterator[tuple[str, str]]:
        for folder in sorted(self._folders):
            real, entries = realpath(folder), _entries(folder)
            packages = [each.name for each in entries if self._meant(real, each.name)]
            for below in ("", *packages):
                for part in (below, os.path.join(below, "__pycache__")):
                    for entry in _entries(os.path.join(folder, part)) if part else entries:
                        if reason := self._module_reason(os.path.join(real, part, entry.name)):
                            yield entry.path, reason

    def _module_reason(self, file: str) -> str | None:
        """Python loads a module from its source, a package, a compiled file, or the cache of one of these."""
        folder, base = os.path.split(file)
        name, _, suffix = base.partition(".")
        if suffix.casefold() != "py" and suffix.casefold().rpartition(".")[2] not in ("pyc", "so", "pyd"):
            return None
        if os.path.basename(folder).casefold() == "__pycache__":
            folder = os.path.dirname(folder)
        return self._meant(*os.path.split(folder) if name.casefold() == "__init__" else (folder, name))

    def _meant(self, folder: str, name: str) -> str | None:
        if reason := self._modules.get((_key(folder), name.casefold())):
            return reason
        if _key(folder) in self._real_search and self._is_library(name):
            return f"it would be imported in place of the library {name}"
        return None


def git_settings(workspace: Path) -> dict[Path, str]:
    """What in the workspace tells git to run a command, for its repository and the submodules."""
    top = next(
        (each for each in (workspace, *workspace.parents) if os.path.lexists(each / ".git")), workspace
    )
    git = top / ".git"
    found = [git] if os.path.isfile(git) else []
    for folder, below, files in os.walk(git):
        if folder == str(git) or "config" in files or "commondir" in files:
            found += [Path(folder, name) for name in _GIT_SETTINGS]
            below[:] = [name for name in below if name in ("modules", "worktrees")]
    if os.path.isfile(git / "config") and os.access(git / "config", os.R_OK):
        for written in _HOOKS_PATH.findall((git / "config").read_text(errors="replace")):
            hooks = Path(os.path.normpath(top / os.path.expanduser(written)))
            found.append(hooks.parent if hooks.name == "_" else hooks)  # husky's run the scripts above them
    inside = [each for each in found if workspace in (*each.parents, *Path(realpath(each)).parents)]
    return dict.fromkeys(inside, "it tells git what to run")


def with_hard_links(paths: list[Path], workspace: Path) -> list[Path]:
    """And the other names that these files have in the workspace."""
    linked = list(filter(_has_links, paths))
    files = (
        (Path(folder, name) for folder, _, names in os.walk(workspace) for name in names) if linked else ()
    )
    return paths + [file for file in files if _has_links(file) and any(_same_file(file, x) for x in linked)]


def _is_library(name: str) -> bool:
    if name in sys.stdlib_module_names or name in ("treadle", "sitecustomize", "usercustomize"):
        return True
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return name.isidentifier() and getattr(PathFinder.find_spec(name, folders), "origin", None) is not None


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with suppress(OSError):
        return list(os.scandir(folder))
    return []


def _key(path: str) -> str:
    return path.rstrip(os.sep).casefold() + os.sep


def _within(path: str, other: str) -> bool:
    return _key(path).startswith(_key(other))


def _has_links(path: str | Path) -> bool:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return stat.S_ISREG(status.st_mode) and status.st_nlink > 1
    return False


def _same_file(path: str | Path, other: str | Path) -> bool:
    return os.path.exists(other) and os.path.samefile(path, other)
