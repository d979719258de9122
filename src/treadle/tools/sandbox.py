"""Run a command for a run: in its workspace, and in bubblewrap where the site has a sandbox."""

import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from treadle.core.errors import ConfigError
from treadle.core.ports.tool import Site
from treadle.tools.process import NOT_STARTED, run_command
from treadle.tools.protected import with_hard_links
from treadle.tools.python.modules import PACKAGE
from treadle.tools.threads import in_thread

_MISSING = (
    "The shell's sandbox needs bubblewrap, and `bwrap` is not on PATH, outside the workspace. "
    "Install it (Linux only: `apt install bubblewrap`), or turn `sandbox` off."
)
_PRIVATE = ("/tmp", "/run")  # where other programs keep their sockets
_GIT_SETTINGS = ("hooks", "config", "config.worktree", "commondir")
_HOOKS_PATH = re.compile(r'^\s*hookspath\s*=\s*"?([^"\n\0]*[^"\s\0])', re.IGNORECASE | re.MULTILINE)

_Entries = dict[Path, str | None]  # each with its target, if it is a symbolic link


async def run(
    site: Site,
    argv: Sequence[str],
    timeout: float | None,
    *,
    readable: Sequence[Path] = (),
    stdin: bytes | None = None,
    env: Mapping[str, str] | None = None,
    limit: int = 1_000_000,
) -> tuple[int, str]:
    """As `run_command`. `readable` folders stay visible in the sandbox even if they are under /tmp."""
    if not site.sandboxed:
        return await run_command(argv, site.workspace, timeout, stdin=stdin, env=env, limit=limit)
    if (program := _program(site)) is None:
        return NOT_STARTED, _MISSING
    guard = await in_thread(_Guard, site)
    argv = [program, *_options(site, readable, guard.before), *argv]
    try:
        code, output = await run_command(argv, site.workspace, timeout, stdin=stdin, env=env, limit=limit)
    finally:
        undone = guard.restore()  # not in a thread, so that a cancel cannot skip it
        for text in undone:
            site.warn(text)
    return code, output + "".join(f"\n[{text}]" for text in undone)


async def check(site: Site) -> None:
    """Raises `ConfigError` unless the sandbox works here."""
    if (program := _program(site)) is None:
        raise ConfigError(_MISSING)
    code, output = await run_command([program, *_options(site, (), {}), "true"], site.workspace, 30)
    if code:
        raise ConfigError(
            f"The shell's sandbox cannot start here ({output.strip()}). "
            "Let bubblewrap create user namespaces, or turn `sandbox` off."
        )


def _program(site: Site) -> str | None:
    """Never one from the workspace, where a command could have put it."""
    workspace = os.path.realpath(site.workspace)
    outside = [
        folder
        for folder in os.get_exec_path()
        if os.path.isabs(folder)
        and not any(Path(each).is_relative_to(workspace) for each in (folder, os.path.realpath(folder)))
    ]
    return shutil.which("bwrap", path=os.pathsep.join(outside))


def _options(site: Site, readable: Sequence[Path], protected: _Entries) -> list[str]:
    """Later mounts cover earlier ones."""
    workspace = Path(os.path.realpath(site.workspace))
    hidden = [Path(os.path.realpath(path)) for path in site.hidden if os.path.exists(path)]
    python = [Path(each) for each in (sys.prefix, sys.base_prefix, PACKAGE) if each.startswith("/tmp/")]
    parents = {each for path in (*protected, *hidden) for each in path.parents if workspace in each.parents}
    argv = ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    argv += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
    for private in filter(os.path.isdir, _PRIVATE):
        argv += ["--tmpfs", private]
    argv += _mounts("--ro-bind", [*python, *readable])
    # A mount point cannot be renamed, even once it is covered. Covering these with the workspace again
    # lets files still be renamed into and out of them.
    argv += _mounts("--bind", [workspace, *sorted(parents), workspace])
    argv += _mounts("--ro-bind-try", sorted(path for path, link in protected.items() if link is None))
    for path in hidden:
        argv += ["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", os.devnull, str(path)]
    return [*argv, "--setenv", "TMPDIR", "/tmp", "--chdir", str(workspace), "--"]


def _mounts(option: str, paths: Iterable[Path]) -> list[str]:
    return [word for path in paths for word in (option, str(path), str(path))]


class _Guard:
    """A mount cannot protect a link, or a file that does not exist yet, so those are put back afterwards."""

    def __init__(self, site: Site) -> None:
        self._workspace = Path(os.path.realpath(site.workspace))
        self._protected = site.protected() if site.protected else None
        self._git = list(_git_settings(self._workspace))
        self.before = self._entries()

    def restore(self) -> list[str]:
        """Links go first, so that nothing is reached through one that the command made."""
        undone = [self._undo(path, link) for path, link in self.before.items() if link != _target(path)]
        for links in (True, False):
            new = [
                path
                for path, link in self._entries().items()
                if path not in self.before and bool(link) == links
            ]
            undone += [self._undo(path, None) for path in new if os.path.lexists(path)]
        return list(filter(None, undone))

    def _entries(self) -> _Entries:
        paths = [*self._git, *(self._protected.present() if self._protected else ())]
        ways = (step for path in with_hard_links(paths, self._workspace) for step in _way_to(path))
        return {step: _target(step) for step in ways if self._workspace in step.parents}

    def _undo(self, path: Path, link: str | None) -> str | None:
        name, aside = path.relative_to(self._workspace), f"{path.name}.{os.urandom(3).hex()}.blocked"
        try:
            if not os.access(path.parent, os.W_OK):
                path.parent.chmod(path.parent.stat().st_mode | stat.S_IWUSR)
            if path.parent.name == "__pycache__" and link is None and path.is_file():
                path.unlink()  # any import writes one, so it is worth no warning
                return None
            if moved := os.path.lexists(path):
                path.rename(path.with_name(aside))
            if link is not None:
                path.symlink_to(link)
        except OSError as error:
            return f"A sandboxed command changed {name}, and that could not be undone: {error.strerror}."
        kept = f" What it wrote is now {name.with_name(aside)}." if moved else ""
        return f"A sandboxed command may not change {name}, which is used outside the sandbox.{kept}"


def _target(path: Path) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def _way_to(path: Path, depth: int = 0) -> Iterator[Path]:
    """Each symbolic link that is followed on the way to `path`, and what it leads to if that exists."""
    real = Path(os.path.realpath(path))
    for step in filter(os.path.islink, (path, *path.parents) if depth < 40 else ()):
        link = Path(os.path.realpath(step.parent), step.name)
        yield link
        yield from filter(os.path.islink, _way_to(link.parent / os.readlink(link), depth + 1))
        yield from filter(os.path.islink, _way_to(step.parent, depth + 1))
        break
    if os.path.exists(real):
        yield real


def _git_settings(workspace: Path) -> Iterator[Path]:
    """What tells git to run a command, in the workspace's repository and its submodules."""
    git = workspace / ".git"
    if os.path.isfile(git):
        yield git
    for folder, below, files in os.walk(git):
        if folder == str(git) or "config" in files or "commondir" in files:
            yield from (Path(folder, name) for name in _GIT_SETTINGS)
            below[:] = [name for name in below if name in ("modules", "worktrees")]
    if os.path.isfile(git / "config") and os.access(git / "config", os.R_OK):
        for hooks in _HOOKS_PATH.findall((git / "config").read_text(errors="replace")):
            yield workspace / os.path.expanduser(hooks)
