"""All that a driver does to the world, as one protocol. `live_effects.py` has the real ones."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from treadle.core.events import CallFinished, Checked, Gated
from treadle.core.messages import Call, Reply, Usage, View
from treadle.core.outcomes import Failed
from treadle.core.ports.model import Emit
from treadle.core.ports.tool import Context, Output
from treadle.core.setup import Setup
from treadle.core.state import State
from treadle.core.steps import Step
from treadle.middleware.chain import Chain
from treadle.runtime.active_run import ActiveRun


class Effects(Protocol):
    """Replay brings recorded ones, and changes nothing else."""

    def setup(self) -> Setup:
        """The same object until something in it changes."""

    def needs_instructions(self) -> bool:
        """Whether the agent's function is to write them now, as it is for each task."""

    async def write_instructions(self) -> Failed | None:
        """They become part of the setup."""

    def before_turn(self, state: State) -> Step | None:
        """Make room in the view, or add a hint to it."""

    async def reply(self, view: View, emit: Emit) -> Reply:
        """Through the middleware. Raises `ModelError` or `Veto`."""

    def priced(self, usage: Usage) -> Usage:
        """With the most that it could cost, if that is known before the reply."""

    async def gate(self, call: Call) -> Gated | CallFinished:
        """A verdict, or the result of a call that is not valid."""

    def timeout(self, call: Call) -> float | None: ...

    def middleware(self, call: Call) -> Chain | None:
        """What goes around `execute`."""

    async def execute(self, call: Call, context: Context) -> Output: ...

    async def source_of(self, call: Call) -> str:
        """After a call: the source of the untrusted text that its result may hold, if its tool is not one."""

    async def check(self, text: str) -> Checked: ...


OpenEffects = Callable[[ActiveRun], AbstractAsyncContextManager[Effects]]
