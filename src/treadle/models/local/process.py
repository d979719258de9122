"""Keeps a model in a process of its own.

Native code there cannot stall the event loop, hold up exit, or take Treadle down when memory runs out.
A thread tends the process, so it outlives any one event loop and serves several.
"""

import asyncio
import atexit
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Lock, Thread
from typing import assert_never

import msgspec

from treadle.core.errors import ModelError
from treadle.core.events import Delta, Progress
from treadle.core.messages import Reply, View
from treadle.core.ports.model import Emit
from treadle.models.local.source import Source
from treadle.models.local.wire import CANCEL, Announced, Answered, Faulted, Report, line

_log = logging.getLogger("treadle")
_QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@dataclass
class _Job:
    view: bytes
    loop: asyncio.AbstractEventLoop
    reports: asyncio.Queue[Report] = field(default_factory=asyncio.Queue)
    abandoned: bool = False

    def tell(self, report: Report) -> None:
        with suppress(RuntimeError):  # its loop has closed
            self.loop.call_soon_threadsafe(self.reports.put_nowait, report)


class Keeper:
    """Serves replies in the order asked, and starts the process whenever there is none."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._lock = Lock()
        self._current: tuple[_Job, _Process] | None = None
        Thread(target=self._serve, name="treadle-local-model", daemon=True).start()

    async def reply(self, view: View, emit: Emit) -> Reply:
        job = _Job(line(msgspec.structs.replace(view, memo={})), asyncio.get_running_loop())
        self._jobs.put(job)
        try:
            while True:
                match report := await job.reports.get():
                    case Delta() | Progress():
                        emit(report)
                    case Announced(text):
                        _log.warning("%s", text)
                    case Answered(reply):
                        return reply
                    case Faulted(message, fault, window):
                        raise ModelError(message, fault, window=window)
                    case _:
                        assert_never(report)
        finally:
            with self._lock:
                job.abandoned = True
                if self._current and self._current[0] is job:
                    self._current[1].send(CANCEL)

    def _serve(self) -> None:
        process = None
        while job := self._jobs.get():
            if job.abandoned:
                continue
            try:
                process = process if process and process.alive() else _Process(self._source)
                job.tell(self._run(job, process))
            except OSError as error:
                job.tell(Faulted(f"The local model's process could not start: {error}"))

    def _run(self, job: _Job, process: "_Process") -> Report:
        process.send(job.view)  # this may wait for the process, so not under the lock
        with self._lock:
            self._current = job, process
            if job.abandoned:
                process.send(CANCEL)
        try:
            for report in process.reports():
                if isinstance(report, Answered | Faulted):
                    return report
                job.tell(report)
        finally:
            with self._lock:
                self._current = None
        return process.obituary()


class _Process:
    def __init__(self, source: Source) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            # -P: a file in the workspace must not be imported in place of a library.
            [sys.executable, "-P", "-m", "treadle.models.local.worker", msgspec.json.encode(source).decode()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | _QUIET,
        )
        atexit.register(self._child.kill)

    def alive(self) -> bool:
        return self._child.poll() is None

    def send(self, data: bytes) -> None:
        assert self._child.stdin
        with suppress(OSError):  # it has died, which the reader of its reports will see
            self._child.stdin.write(data)
            self._child.stdin.flush()

    def reports(self) -> Iterator[Report]:
        assert self._child.stdout
        for data in self._child.stdout:
            if data.endswith(b"\n"):
                yield msgspec.json.decode(data, type=Report)

    def obituary(self) -> Faulted:
        status = self._child.wait()
        self._errors.seek(0)
        last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        if status > 0:
            return Faulted(f"The local model's process failed with status {status}: {last}")
        message = "The local model's process was stopped, perhaps for lack of memory; it needs about 4 GB."
        return Faulted(f"{message} {last}".strip(), "unavailable")
