"""Run a command for a bounded time, keep a bounded part of its output, and leave nothing behind."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import IO, cast

from treadle.tools.results import clean

TIMED_OUT = 124  # as timeout(1) says it
NOT_STARTED = 127

_SECRET_NAME = re.compile(
    r"^(TREADLE|ANTHROPIC|OPENAI|AZURE_OPENAI|GEMINI|OPENROUTER)_"
    r"|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|(TOKEN|(^|_)(KEY|PASS|PAT))S?($|_)|^OTEL_.*HEADERS$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:[^/\s@]+@")


async def run_command(
    command: str | Sequence[str],
    cwd: str | os.PathLike[str],
    timeout: float | None,
    *,
    stdin: bytes | None = None,
    env: Mapping[str, str] | None = None,
    limit: int = 1_000_000,
) -> tuple[int, str]:
    """The exit code, and the first and last of `limit` bytes of standard output and error together.

    A string goes to the shell. The environment is ours without its secrets, plus `env`. Whatever the
    command started is killed when it exits, times out or is cancelled.
    """
    argv = shell_argv(command) if isinstance(command, str) else command
    with closing(_Group()) as group:
        try:
            transport, capture = await asyncio.get_running_loop().subprocess_exec(
                lambda: _Capture(limit),
                *group.prefix,
                *argv,
                cwd=cwd,
                env=_environment() | dict(env or {}),
                stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
                stderr=group.stderr,
                start_new_session=True,  # its own process group, with no terminal to prompt on
            )
        except (OSError, ValueError) as error:
            return NOT_STARTED, f"The command could not start: {error}"
        with closing(transport):
            try:
                if stdin is not None:
                    pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
                    pipe.write(stdin)
                    pipe.close()
                in_time, _ = await asyncio.wait([capture.exited], timeout=timeout)
            finally:
                group.kill(transport.get_pid())
                # A daemon that left the group may hold the pipe open for ever.
                await asyncio.wait([capture.exited, capture.drained], timeout=1)
    if not in_time:
        return TIMED_OUT, f"{capture.text().rstrip()}\n[Killed after {timeout:g} s.]".lstrip("\n")
    code = transport.get_returncode() or 0
    return code if code >= 0 else 128 - code, capture.text()


def shell_argv(command: str) -> list[str]:
    if bash := shutil.which("bash"):
        return [bash, "-c", "--", command]
    return ["/bin/sh", "-c", command] if os.name == "posix" else ["cmd", "/c", command]


def _environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("GIT_CONFIG_KEY_")  # names of settings, and git fails without them
        or not (_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))
    }


class _Group:
    """Ends a command's process group, even after our own `kill -9`.

    Before the command starts, its id goes down a pipe to a watcher. That pipe closes when we die.
    """

    def __init__(self) -> None:
        self.prefix: Sequence[str] = ()
        self.stderr: IO[bytes] | int | None = subprocess.STDOUT
        self._watcher = None
        if os.name == "posix":
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", 'read -r id && { read -r _; kill -s KILL -- "-$id"; }'],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
            self.prefix = ("/bin/sh", "-c", 'echo $$ >&2; exec "$@" 2>&1', "sh")
            self.stderr = self._watcher.stdin

    def kill(self, leader: int) -> None:
        if self._watcher is None:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader)], capture_output=True)
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
        self._watcher.kill()

    def close(self) -> None:
        """If a cancel came before we learnt the id, the watcher does the killing."""
        if self._watcher is not None:
            with self._watcher, suppress(subprocess.TimeoutExpired):
                try:
                    self._watcher.communicate(timeout=1)
                finally:
                    self._watcher.kill()


class _Capture(asyncio.SubprocessProtocol):
    def __init__(self, limit: int) -> None:
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = loop.create_future()
        self.drained: asyncio.Future[None] = loop.create_future()
        self._half = max(limit // 2, 1)
        self._head, self._tail = bytearray(), bytearray()
        self._size = 0

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._size += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._half]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.drained.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)

    def text(self) -> str:
        dropped = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes of output were dropped here.]\n".encode() if dropped else b""
        return clean((self._head + gap + self._tail).decode("utf-8", "replace"))
