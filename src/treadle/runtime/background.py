"""What a run's commands share: its background jobs, and its sandbox's network.

They end when the run stops. A chat or an editor's session instead lends one `Background` to each of its
turns, so that a server which one turn started is there for the next.
"""

from typing import Protocol

from treadle.core.events import Noted, Progress
from treadle.core.outcomes import Cancelled, Outcome, Waiting
from treadle.core.ports.tool import Closeable
from treadle.core.state import State


class _Listener(Protocol):
    state: State

    def note(self, event: Noted) -> None: ...

    def report(self, tool: str, progress: Progress) -> None: ...


class Background:
    def __init__(self, listener: _Listener | None = None) -> None:
        """With no listener, it is one to lend. Whoever lends it closes it."""
        self.shared: dict[object, Closeable] = {}
        self.kept: dict[int, str] = {}  # the commands of the jobs that outlasted the last turn, by id
        self._listener, self._is_lent = listener, listener is None
        self._unheard: list[Noted] = []

    def note(self, event: Noted) -> None:
        if self._listener is not None:
            self._listener.note(event)
        elif event not in self._unheard:
            self._unheard.append(event)

    def report(self, tool: str, progress: Progress) -> None:
        if self._listener is not None:
            self._listener.report(tool, progress)

    async def begin(self, listener: _Listener) -> list[Noted]:
        """Returns what was noted between turns."""
        if self.kept != _running(listener.state):  # another driver has told the model that they are gone
            await self.aclose()
        self._listener, unheard, self._unheard = listener, self._unheard, []
        return unheard

    async def end(self, state: State, outcome: Outcome[object] | None) -> None:
        """No job outlasts a park (rule 11), a cancel or an error."""
        if self._is_lent and not isinstance(outcome, Waiting | Cancelled | None) and _running(state):
            self.kept = _running(state)
        else:
            await self.aclose()
        if self._is_lent:
            self._listener = None

    async def aclose(self) -> None:
        self.kept = {}
        while self.shared:
            await self.shared.popitem()[1].aclose()
        self._unheard = []


def _running(state: State) -> dict[int, str]:
    return {job.id: job.command for job in state.jobs.running()}
