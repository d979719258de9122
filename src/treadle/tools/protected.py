"""A set of files that may not change without a person, with those that would be loaded in their place."""

import os
import site
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path

Pattern = tuple[Path, Callable[[Path], bool]]  # a folder, and which of its entries are meant


class ProtectedFiles:
    """Meets `Protected`. None of these paths need exist, and case is ignored, as a file system may.

    `paths` are files and folders. `modules` have no suffix. In `search`, a module can take the place of a
    library. `environment` holds the folders of the Python that runs Treadle.
    """

    def __init__(
        self,
        paths: Iterable[Path],
        modules: Iterable[Path],
        search: Iterable[Path],
        patterns: Iterable[Pattern],
        environment: Iterable[Path],
    ) -> None:
        self._paths, self._environment = set(paths), set(environment)
        self._search, self._patterns = set(search), list(patterns)
        self._modules = set(modules)
        self._real_search = set(map(_key, map(_real, self._search)))
        parents = {folder: _real(folder) for folder in {each.parent for each in self._modules}}
        self._module_keys = {_key(parents[each.parent] / each.name) for each in self._modules}
        self._folders = set(parents)

    def covers(self, path: Path, *, environment: bool = True) -> bool:
        real = _real(path)
        if environment and any(_within(real, _real(folder)) for folder in self._environment):
            return True
        return (
            self._is_module(real)
            or any(_key(real.parent) == _key(_real(folder)) and fits(real) for folder, fits in self._patterns)
            or any(_within(real, each) for each in self._targets)
            or (_has_links(real) and any(_same_file(real, each) for each in self._targets))
        )

    def present(self) -> list[Path]:
        found = [*self._paths, *self._environment]
        for folder, fits in self._patterns:
            found += filter(fits, _entries(folder))
        for folder in self._folders | self._search:
            found += self._modules_in(folder)
        return [path for path in found if os.path.lexists(path)]

    @cached_property
    def _targets(self) -> set[Path]:
        return {_real(path) for path in {*self._paths, *self.present()} - self._environment}

    def _modules_in(self, folder: Path) -> Iterator[Path]:
        real = _real(folder)
        packages = [each for each in _entries(folder) if self._is_meant(real / each.name)]
        for parent in (folder, *packages):
            for file in (*_entries(parent), *_entries(parent / "__pycache__")):
                if self._is_module(real / file.relative_to(folder)):
                    yield file

    def _is_module(self, file: Path) -> bool:
        """Python loads a module from its source, a package, a compiled file, or the cache of one of these."""
        name, _, suffix = file.name.casefold().partition(".")
        if suffix != "py" and suffix.rpartition(".")[2] not in ("pyc", "so", "pyd"):
            return False
        folder = file.parent.parent if file.parent.name.casefold() == "__pycache__" else file.parent
        return self._is_meant(folder if name == "__init__" else folder / file.name.partition(".")[0])

    def _is_meant(self, module: Path) -> bool:
        return _key(module) in self._module_keys or (
            _key(module.parent) in self._real_search and _is_library(module.name)
        )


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


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _key(path: Path) -> str:
    return os.path.join(path, "").casefold()


def _within(path: Path, other: Path) -> bool:
    return _key(path).startswith(_key(other))


def _has_links(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_nlink > 1


def _same_file(path: Path, other: Path) -> bool:
    return os.path.exists(other) and os.path.samefile(path, other)
