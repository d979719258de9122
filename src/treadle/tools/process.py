"""Run a command for a bounded time, keep a bounded part of its output, and leave nothing behind."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, cast

from treadle.core.secrets import URL_PASSWORD
from treadle.tools.results import clean
from treadle.tools.threads import in_thread

TIMED_OUT = 124  # as timeout(1) says it
NOT_STARTED = 127

# The watcher's pipe arrives as standard error. It has the group's id before the command starts.
_ANNOUNCE = ("/bin/sh", "-c", 'echo $$ >&2; exec "$@" 2>&1', "sh")

_SECRET_NAME = re.compile(
    r"^(TREADLE|ANTHROPIC|OPENAI|AZURE_OPENAI|GEMINI|OPENROUTER)_"
    r"|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|(TOKEN|(^|_)(KEY|PASS|PAT))S?($|_)|^OTEL_.*HEADERS$",
    re.IGNORECASE,
)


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
    capture = _Capture(limit)
    # Threads, because asyncio's own subprocesses can hang when a cancel lands while one is starting.
    with _watcher() as lifeline:
        try:
            process = subprocess.Popen(
                [*_ANNOUNCE, *argv] if lifeline else argv,
                bufsize=0,
                cwd=cwd,
                env=_environment() | dict(env or {}),
                stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=lifeline or subprocess.STDOUT,
                start_new_session=True,  # its own process group, with no terminal to prompt on
            )
        except (OSError, ValueError) as error:
            return NOT_STARTED, f"The command could not start: {error}"
        jobs = [
            asyncio.create_task(job)
            for job in (
                in_thread(process.wait),
                in_thread(capture.read, process),
                in_thread(_feed, process, stdin),
            )
        ]
        try:
            in_time, _ = await asyncio.wait(jobs[:1], timeout=timeout)
        finally:
            _kill_group(process.pid)
            await asyncio.wait(jobs, timeout=2)  # a daemon that left the group may hold a pipe for ever
            for job in jobs:
                job.cancel()
    if not in_time:
        return TIMED_OUT, f"{capture.text().rstrip()}\n[Killed after {timeout:g} s.]".lstrip("\n")
    code = process.returncode
    return code if code >= 0 else 128 - code, capture.text()


def shell_argv(command: str) -> list[str]:
    if bash := shutil.which("bash"):
        return [bash, "-c", "--", command]
    return ["/bin/sh", "-c", command] if os.name == "posix" else ["cmd", "/c", command]


def secrets_of(name: str, value: str) -> list[str]:
    """What is secret in one variable: all of it, the passwords of its URLs, or nothing."""
    if name.startswith("GIT_CONFIG_KEY_"):  # names of settings, and git fails without them
        return []
    return [value] if _SECRET_NAME.search(name) else URL_PASSWORD.findall(value)


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not secrets_of(name, value)}


@contextmanager
def _watcher() -> Iterator[IO[bytes] | None]:
    """A pipe to a process that reads a group's id, and kills that group if we die, even by `kill -9`."""
    if os.name != "posix":
        yield None
        return
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r id && { read -r _; kill -s KILL -- "-$id"; }'],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={},
        start_new_session=True,
    ) as watcher:
        try:
            yield watcher.stdin
        finally:
            watcher.kill()


def _kill_group(leader: int) -> None:
    if os.name == "posix":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
    else:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader)], capture_output=True)


def _feed(process: "subprocess.Popen[bytes]", data: bytes | None) -> None:
    if process.stdin and data is not None:
        with suppress(OSError), process.stdin as pipe:  # the command need not read it
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(pipe.fileno(), rest) :]


class _Capture:
    def __init__(self, limit: int) -> None:
        self._half = max(limit // 2, 1)
        self._head, self._tail = bytearray(), bytearray()
        self._size = 0

    def read(self, process: "subprocess.Popen[bytes]") -> None:
        with cast(IO[bytes], process.stdout) as pipe:
            while data := pipe.read(65536):
                self._size += len(data)
                room = self._half - len(self._head)
                self._head += data[:room]
                self._tail += data[room:]
                del self._tail[: -self._half]

    def text(self) -> str:
        dropped = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes of output were dropped here.]\n".encode() if dropped else b""
        return clean((self._head + gap + self._tail).decode("utf-8", "replace"))
