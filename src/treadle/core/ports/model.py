"""A model judges, and connects to nothing."""

from collections.abc import Callable
from typing import Protocol

from treadle.core.events import Live
from treadle.core.messages import Reply, View

Emit = Callable[[Live], None]


class Model(Protocol):
    @property
    def name(self) -> str:
        """How the journal spells this model, such as `anthropic:claude-sonnet-5-5`."""

    async def reply(self, view: View, emit: Emit) -> Reply:
        """Make one attempt, or raise `ModelError`. Call `emit`, on the event loop, as text arrives."""
