"""The `shell` toolset, and its sandbox."""

import os
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from treadle.core.errors import ConfigError
from treadle.core.options import listed
from treadle.core.ports.tool import Arguments, Output, Site, Subjects, Toolbox
from treadle.tools.box import Box, built_in
from treadle.tools.process import TIMED_OUT, run_command, secrets_of, shell_argv

Seconds = Annotated[float, Meta(ge=0.1, le=86_400)]

_KILLED = (TIMED_OUT, 128 + 9, 128 + 15)  # a shell adds 128 to the number of SIGKILL or SIGTERM
_CUT_SHORT = " The command was stopped before it finished. It may have had effects: check what it did."


@dataclass(frozen=True)
class Shell:
    """`env` names variables to pass on although they look like secrets.

    `sandbox` limits writes to the workspace and turns the network off.
    """

    starts_nothing = True  # so replay may open it

    sandbox: bool = False
    env: Sequence[str] | str = ()

    @property
    def secrets(self) -> list[str]:
        """A command can print what it was given. A path, as to a file of credentials, is no secret."""
        found = (secret for name, value in self._passed().items() for secret in secrets_of(name, value))
        return [secret for secret in found if not (os.path.isabs(secret) and os.path.exists(secret))]

    def _passed(self) -> dict[str, str]:
        return {name: os.environ[name] for name in listed(self.env) if name in os.environ}

    @asynccontextmanager
    async def open(self, site: Site) -> AsyncIterator[Toolbox]:
        await self.check(site)

        async def shell(command: str, timeout: Seconds = 120) -> Output:
            """Run a bash command in the workspace, for at most `timeout` seconds. Each call starts a new
            shell with no input, and background jobs end with it."""
            return await self.run(shell_argv(command), site, timeout)

        note = "The shell has no network, and can write only in the workspace." if self.sandbox else ""
        yield Box([built_in(shell, subjects=_subjects, parallel=False)], note)

    async def check(self, site: Site) -> None:
        if not self.sandbox:
            return
        if not shutil.which("bwrap"):
            raise ConfigError(
                "The shell's sandbox needs bubblewrap, and `bwrap` is not on PATH. "
                "Install it (Linux only: `apt install bubblewrap`), or turn `sandbox` off."
            )
        code, output = await run_command([*_bubblewrap(site, ()), "true"], site.workspace, 30)
        if code:
            raise ConfigError(
                f"The shell's sandbox cannot start here ({output.strip()}). "
                "Let bubblewrap create user namespaces, or turn `sandbox` off."
            )

    async def run(
        self, argv: Sequence[str], site: Site, timeout: float, readable: Sequence[Path] = ()
    ) -> Output:
        """`readable` folders stay visible in the sandbox even if they are under /tmp."""
        prefix = _bubblewrap(site, readable) if self.sandbox else []
        code, output = await run_command([*prefix, *argv], site.workspace, timeout, env=self._passed())
        if code == 0:
            return Output.of(output or "(no output)")
        killed = code in _KILLED
        text = f"{output.rstrip()}\n[Exit code {code}.{_CUT_SHORT if killed else ''}]".lstrip("\n")
        return Output.of(text, "unknown" if killed else "error")


def _subjects(arguments: Arguments) -> Subjects:
    from treadle.tools.builtin.shell.bash import subjects_of

    return subjects_of(arguments["command"])


def _bubblewrap(site: Site, readable: Sequence[Path]) -> list[str]:
    """Later mounts cover earlier ones."""
    workspace = os.path.realpath(site.workspace)
    argv = ["bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    argv += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
    for private in filter(os.path.isdir, ("/tmp", "/run")):  # where other programs keep their sockets
        argv += ["--tmpfs", private]
    for folder in readable:
        argv += ["--ro-bind", str(folder), str(folder)]
    argv += ["--bind", workspace, workspace]
    for path in filter(os.path.exists, map(os.path.realpath, site.hidden)):
        argv += ["--tmpfs", path] if os.path.isdir(path) else ["--ro-bind", os.devnull, path]
    return [*argv, "--setenv", "TMPDIR", "/tmp", "--chdir", workspace, "--"]
