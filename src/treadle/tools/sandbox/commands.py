"""Wrap a command in the sandbox, and afterwards say what the sandbox kept it from."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.core.errors import ConfigError, ToolError
from treadle.core.ports.tool import Site
from treadle.tools.sandbox.mounts import mount_options
from treadle.tools.sandbox.snapshot import Snapshot
from treadle.util.process import MOST_OUTPUT, NOT_STARTED, Capture, run_command
from treadle.util.threads import in_thread, preload

if TYPE_CHECKING:
    from treadle.tools.sandbox.network import Network

_ISOLATED = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
_PACKAGES = {"bwrap": "bubblewrap", "nsenter": "util-linux"}


class Command:
    """Ready to start: with `run`, or by its `argv` within `as_job`."""

    def __init__(self, site: Site, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.argv, self.env = list(argv), dict(env)
        self.snapshot: Snapshot | None = None
        self.network: Network | None = None
        self.refused = False  # the proxy refused a connection
        self._site, self._written = site, argv
        self._undone: list[str] = []

    async def run(
        self,
        timeout: float | None,
        stdin: bytes | None = None,
        limit: int = MOST_OUTPUT,
        copy: Capture | None = None,
    ) -> tuple[int, str]:
        try:
            return await run_command(
                self.argv, self._site.workspace, timeout, stdin=stdin, env=self.env, limit=limit, copy=copy
            )
        finally:
            self.restore()

    @contextmanager
    def as_job(self) -> Iterator[None]:
        """While it runs beside later commands."""
        with ExitStack() as stack:
            if self.network and self.snapshot:
                self.network.jobs.append(self.snapshot)
                stack.callback(self.network.jobs.remove, self.snapshot)
            stack.callback(self.restore)
            yield

    def restore(self) -> None:
        """Not in a thread, so that a cancel cannot skip it."""
        for text in self.snapshot.restore() if self.snapshot else ():
            self._site.warn(text)
            self._undone = [*self._undone[-19:], text]

    async def notes(self, output: str) -> str:
        """Lines to add to this output, on what the sandbox has stopped since the last were taken."""
        notes, self._undone = self._undone, []
        if self.snapshot and (text := await in_thread(self.snapshot.explain_refusal, self._written, output)):
            self._site.warn(text)
            notes.append(text)
        if self.network and (refusals := self.network.take_refusals()):
            self.refused = True
            notes += refusals
        return "".join(f"\n[{text}]" for text in notes)


async def prepare(
    site: Site,
    argv: Sequence[str],
    *,
    readable: Sequence[Path] = (),
    env: Mapping[str, str] | None = None,
    serves: bool = False,
) -> Command:
    """`readable` folders stay visible in the sandbox. Later commands can connect to one that `serves`.

    Raises `ToolError` if the sandbox cannot be had.
    """
    command = Command(site, argv, env or {})
    if not site.sandboxed:
        return command
    try:
        prefix = [_program(site, "bwrap"), *_ISOLATED]
        files: dict[Path, Path] = {}
        if serves or site.sandbox.network or site.sandbox in site.shared:
            network = command.network = await _network(site)
            prefix = [_program(site, "nsenter"), *network.enter, *prefix, "--share-net"]
            command.env = network.environment(command.env)
            files, readable = network.files, [*readable, *network.readable]
    except ConfigError as error:
        raise ToolError(str(error)) from None
    # A job cannot move what it has mounted. Anything newer it could swap for a link as that is mounted here.
    jobs = command.network.jobs if command.network else []
    snapshot = command.snapshot = jobs[0] if jobs else await in_thread(Snapshot, site)
    options = await in_thread(mount_options, site, readable, snapshot.mounts, files, command.env)
    command.argv = [*prefix, *options, "--", *argv]
    return command


async def run(
    site: Site,
    argv: Sequence[str],
    timeout: float | None,
    *,
    readable: Sequence[Path] = (),
    stdin: bytes | None = None,
    env: Mapping[str, str] | None = None,
    limit: int = MOST_OUTPUT,
) -> tuple[int, str]:
    """As `run_command`, with the sandbox's notes after the output."""
    try:
        command = await prepare(site, argv, readable=readable, env=env)
    except ToolError as error:
        return NOT_STARTED, str(error)
    code, output = await command.run(timeout, stdin, limit)
    return code, output + await command.notes(output)


async def check(site: Site) -> None:
    """Raises `ConfigError` unless the sandbox works here."""
    argv = [_program(site, "bwrap"), *_ISOLATED, *await in_thread(mount_options, site), "--", "true"]
    code, output = await run_command(argv, site.workspace, 30)
    if code:
        raise ConfigError(
            f"The shell's sandbox cannot start here ({output.strip()}). "
            "Let bubblewrap create user namespaces, or turn `sandbox` off."
        )
    if site.sandbox.network:
        from treadle.tools.sandbox.credentials import Credentials

        _program(site, "nsenter")
        Credentials(site.sandbox)


async def _network(site: Site) -> "Network":
    """The run's own. It is made when a command first needs it."""
    await preload("treadle.tools.sandbox.network")
    from treadle.tools.sandbox.network import Network

    if site.sandbox not in site.shared:
        site.shared[site.sandbox] = Network(site.sandbox, site.warn)
    network = site.shared[site.sandbox]
    assert isinstance(network, Network)
    await network.start(_program(site, "bwrap"))
    return network


def _program(site: Site, name: str) -> str:
    """Never one from the workspace, where a command could have put it."""
    workspace = os.path.realpath(site.workspace)
    outside = [
        folder
        for folder in os.get_exec_path()
        if os.path.isabs(folder)
        and not any(Path(each).is_relative_to(workspace) for each in (folder, os.path.realpath(folder)))
    ]
    if (program := shutil.which(name, path=os.pathsep.join(outside))) is None:
        raise ConfigError(
            f"The shell's sandbox needs {_PACKAGES[name]}, and `{name}` is not on PATH, outside the "
            f"workspace. Install it (Linux only: `apt install {_PACKAGES[name]}`), or turn `sandbox` off."
        )
    return program
