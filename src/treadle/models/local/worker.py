"""The model's own process. It answers one view at a time, and ends when Treadle's end of the pipe closes."""

import os
import signal
import sys
from queue import SimpleQueue
from threading import Event, Thread

import msgspec

from treadle.core.errors import ConfigError, ModelError
from treadle.core.events import Delta, Live, Progress
from treadle.core.messages import View
from treadle.models.local.engine import Engine
from treadle.models.local.prepare import prepare
from treadle.models.local.source import Source
from treadle.models.local.wire import CANCEL, Answered, Faulted, Report, line


class _Cancelled(Exception):
    pass


class Worker:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._engine: Engine | None = None
        self._views: SimpleQueue[bytes] = SimpleQueue()
        self._cancelled = Event()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints stays out of the pipe

    def serve(self) -> None:
        Thread(target=self._listen, daemon=True).start()
        while True:
            self._tell(self._answer(msgspec.json.decode(self._views.get(), type=View)))

    def _listen(self) -> None:
        with open(os.dup(0), "rb") as pipe:  # not sys.stdin, whose lock is needed to exit after an error
            for request in pipe:
                if request != CANCEL:
                    self._cancelled.clear()
                    self._views.put(request)
                elif self._engine is None:
                    break  # nothing else interrupts a download, and preparing is safe to kill
                else:
                    self._cancelled.set()
        os._exit(0)

    def _answer(self, view: View) -> Report:
        try:
            self._engine = self._engine or self._load()
            return Answered(self._engine.reply(view, self._emit, self._check))
        except _Cancelled:
            return Faulted("The reply was cancelled.")
        except ModelError as error:
            return Faulted(str(error), error.fault, error.window)
        except ConfigError as error:
            return Faulted(str(error))
        except OSError as error:
            return Faulted(f"The local model could not be prepared: {error}. Put that right and try again.")

    def _load(self) -> Engine:
        folder = prepare(self._source, self._tell)
        self._tell(Progress("Loading the local model", 0, 1))
        try:
            engine = Engine(folder)
        except RuntimeError as error:
            advice = "If its files are damaged, delete the folder and convert the model again."
            raise ConfigError(f"The model in {folder} could not be loaded: {error}\n{advice}") from None
        self._tell(Progress("Loading the local model", 1, 1))
        return engine

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise _Cancelled

    def _emit(self, event: Live) -> None:
        assert isinstance(event, Delta | Progress)
        self._tell(event)

    def _tell(self, report: Report) -> None:
        self._pipe.write(line(report))
        self._pipe.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C cancels a run, and the model stays loaded
    Worker(msgspec.json.decode(sys.argv[1], type=Source)).serve()
