"""Confine paths to a folder, hide some of them, and walk the rest."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.core.errors import ToolError
from treadle.core.lookalikes import folded, items, spellings
from treadle.core.ports.tool import Subjects
from treadle.core.truncation import shorten
from treadle.util.files import held_folder

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_Ignores = tuple[tuple[str, "GitIgnoreSpec"], ...]  # each with its folder's prefix, innermost first

_SKIPPED_FOLDERS = {".git", ".hg", ".svn", "node_modules", "__pycache__"}
_SKIPPED_IF_PRESENT = ("pyvenv.cfg", "CACHEDIR.TAG")
_MAX_ENTRIES = 200_000
_MAX_GLOB = 1000  # characters
_MAX_ALTERNATIVES = 100


class Folder:
    def __init__(
        self, root: Path, hidden: Iterable[Path] = (), hide: Iterable[str] = (), name: str = "the workspace"
    ) -> None:
        self.root = Path(os.path.realpath(root))
        self._name = name
        self._prefix = os.path.join(self.root, "")
        # Case is folded because a file system may ignore it.
        self._hidden = [os.path.join(os.path.realpath(path), "").casefold() for path in hidden]
        self._prefixes = (self._prefix, os.path.join(os.path.abspath(root), ""))
        self._readings = cache(self._deny_readings)  # a search asks once for each file
        globs = dict.fromkeys(each for glob in hide for each in _hide_spellings(glob))
        self._hide = [
            Glob(f"{self._from_root(glob)}/**" if "/" in glob.rstrip("/") else f"**/{glob}/**", fold=True)
            for glob in globs
        ]
        self._hide_absolute = [
            Glob(f"{path}/**", fold=True) for glob in globs for path in self._resolved(glob)
        ]

    def resolve(self, path: str) -> Path:
        """Where `path` really leads, symbolic links included. Raises `ToolError` if that is off limits."""
        if "\0" in path or len(path) > 4096:
            raise ToolError(f"{shorten(path, 80)!r} is not a path.")
        real = Path(os.path.realpath(self.root / (os.path.expanduser(path) if path[:2] == "~/" else path)))
        # At a loop of links `realpath` gives up, and leaves the links after it unresolved.
        if not real.is_relative_to(self.root) or os.path.realpath(real) != str(real):
            raise ToolError(f"{path} is outside {self._name} ({self.root}). Use a path inside it.")
        if self.hides(str(real)):
            raise ToolError(f"{path} is hidden from tools.")
        return real

    def relative(self, path: str | Path) -> str:
        return (
            "." if str(path) == str(self.root) else str(path).removeprefix(self._prefix).replace(os.sep, "/")
        )

    def subjects(self, path: str) -> Subjects:
        real = self.resolve(path)
        name = self.relative(real)
        written = self.relative(os.path.normpath(self.root / path))
        # A rule on `secrets/*` covers listing `secrets`.
        return self.spellings(name, written, f"{name}/") if real.is_dir() else self.spellings(name, written)

    def spellings(self, name: str, *others: str) -> Subjects:
        """For a relative name that is already resolved."""
        aliases = (self._prefix + name, *others)
        return Subjects((name,), aliases, False, self._readings, self._synonyms, _in_its_folder)

    def _deny_readings(self, pattern: str) -> list[str]:
        """As in .gitignore, a folder stands for all that is in it, and `**/` may be no folder at all."""
        pattern = pattern.replace("\\", "/")
        return [
            each + below
            for path in (self._from_root(pattern), *self._resolved(pattern))
            for each in (path, path.replace("**/", ""))
            for below in ("", "/*")
        ]

    def _synonyms(self, pattern: str) -> list[str]:
        """Here `/a` is not `a`, since these hold for `allow` rules, which must not be widened."""
        path = self._without_root(pattern).removeprefix("./")
        path += "*" if path.endswith("/") else ""
        return [path, path.replace("**/", "")]

    def _from_root(self, pattern: str) -> str:
        """`~/work/a`, `/home/me/work/a`, `/a` and `./a/` are all `a`."""
        return posixpath.normpath(self._without_root(pattern)).lstrip("/")

    def _without_root(self, pattern: str) -> str:
        full = _with_home(pattern)
        return full.removeprefix(next((prefix for prefix in self._prefixes if full.startswith(prefix)), ""))

    def _resolved(self, pattern: str) -> list[str]:
        """The real path, for a pattern that goes through a link or starts above the root: `~/*/keys`."""
        try:
            real = os.path.realpath(self.root / _with_home(pattern))
        except ValueError:  # no file can have this name
            return []
        # `/app` may be the folder `app`, and so does not stand for a workspace that is under /app.
        too_wide = self.root.is_relative_to(real) and not re.match(r"[~$]|/[^/]+/[^/]", pattern)
        return [] if too_wide or real == self._prefix + self._from_root(pattern) else [real]

    def hides(self, path: str) -> bool:
        lowered = (path + os.sep).casefold()
        return (
            any(lowered.startswith(hidden) for hidden in self._hidden)
            or any(glob.matches(self.relative(path)) for glob in self._hide)
            or any(glob.matches(path.lstrip("/")) for glob in self._hide_absolute)
        )

    def entries(self, folder: str | Path) -> list[os.DirEntry[str]]:
        with held_folder(Path(folder)) as held:
            names = set(os.listdir(held))  # by the next line, the folder may be a link to another
        with os.scandir(folder) as found:
            shown = (entry for entry in found if entry.name in names and not self.hides(entry.path))
            return sorted(shown, key=lambda entry: entry.name)

    def walk(self, start: Path) -> Iterator[str]:
        """Regular files below `start`, but for ignored ones and caches. Links are not followed."""
        ignores: _Ignores = ()
        for parent in reversed(start.parents):
            if parent.is_relative_to(self.root):
                ignores = _with_ignore_file(str(parent), ignores)
        if _ignored(f"{start}/", ignores):
            ignores = ()  # asked for by name
        pending, seen = [(str(start), ignores)], 0
        while pending:
            folder, ignores = pending.pop()
            ignores, below = _with_ignore_file(folder, ignores), []
            with suppress(OSError):
                for entry in self.entries(folder):
                    if (seen := seen + 1) > _MAX_ENTRIES:
                        raise ToolError(f"There are over {_MAX_ENTRIES:,} files here. Give a narrower path.")
                    if entry.is_file(follow_symlinks=False) and not _ignored(entry.path, ignores):
                        yield entry.path
                    elif entry.is_dir(follow_symlinks=False) and not _is_skipped(entry, ignores):
                        below.append((entry.path, ignores))
            pending += reversed(below)


def _in_its_folder(name: str) -> str | None:
    folder = posixpath.dirname(name)
    return f"{folder}/*" if folder and "*" not in folder else None


def _with_home(pattern: str) -> str:
    pattern = re.sub("^//", "/", pattern)  # how Claude Code's rules start an absolute path
    return os.path.expanduser(re.sub(r"^\$(HOME|\{HOME\})(?=/|$)", "~", pattern))


def _hide_spellings(glob: str) -> list[str]:
    found = [each.replace("\\", "/").replace("[^", "[!") for each in spellings(glob) if each]
    return [glob, *found, *(item for each in found for item in items(each))]


def _is_skipped(entry: os.DirEntry[str], ignores: _Ignores) -> bool:
    return (
        entry.name in _SKIPPED_FOLDERS
        or _ignored(f"{entry.path}/", ignores)
        or any(os.path.exists(os.path.join(entry.path, mark)) for mark in _SKIPPED_IF_PRESENT)
    )


def _with_ignore_file(folder: str, outer: _Ignores) -> _Ignores:
    file = Path(folder, ".gitignore")
    with suppress(OSError):
        if file.is_file() and not file.is_symlink() and file.stat().st_size < 1_000_000:
            from pathspec import GitIgnoreSpec

            lines = file.read_text("utf-8-sig", "replace").splitlines()
            return ((os.path.join(folder, ""), GitIgnoreSpec.from_lines(filter(_is_usable, lines))), *outer)
    return outer


def _is_usable(pattern: str) -> bool:
    """As in git, a line that is not valid spoils no other."""
    from pathspec import GitIgnoreSpec

    # Each star multiplies the time that a pattern can take, and pathspec knows no class like `[[:digit:]]`.
    if pattern.count("*") - pattern.split("/").count("**") > 4 or "[[" in pattern:
        return False
    try:
        GitIgnoreSpec.from_lines([pattern])
    except (ValueError, re.error):
        return False
    return True


def _ignored(path: str, ignores: _Ignores) -> bool:
    for prefix, spec in ignores:
        if (verdict := spec.check_file(path.removeprefix(prefix)).include) is not None:
            return verdict
    return False


class Glob:
    """`*`, `?`, `[a-z]`, `{a,b}` and `**`. With no slash, a pattern matches names at any depth."""

    def __init__(self, pattern: str, *, fold: bool = False) -> None:
        from wcmatch import glob
        from wcmatch._wcparse import PatternLimitException

        self._fold = fold
        steps = [self._step(step) for step in pattern.split("/") if step not in ("", ".")] or ["**"]
        readings = product(*map(_literal_readings, steps))
        patterns = ["/".join(each) for each in islice(readings, _MAX_ALTERNATIVES + 1)]
        flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX
        if not (pattern.startswith(("/", "./")) or pattern.endswith("/")):
            flags |= glob.MATCHBASE
        with suppress(PatternLimitException):
            if len(pattern) <= _MAX_GLOB:
                self._matcher = glob.compile(patterns, flags=flags, limit=_MAX_ALTERNATIVES)
                return
        raise ToolError(f"This glob is too long, or has over {_MAX_ALTERNATIVES} alternatives.")

    def matches(self, path: str) -> bool:
        # With the slash, `keys/**` matches `keys` itself.
        return self._matcher.match("/".join(map(self._step, path.split("/"))) + "/")

    def _step(self, name: str) -> str:
        name = folded(name) if self._fold else name
        # No wildcard matches these, so a folder called `.. ` would otherwise expose what is hidden in it.
        return f"{name}\0" if name in ("", ".", "..") else name


def _literal_readings(step: str) -> list[str]:
    """A backslash means itself. Brackets may too, as in the route `app/[id]/page.tsx`."""
    step = step.replace("\\", "\\\\")
    return [step, step.replace("[", "\\[")] if "[" in step else [step]
