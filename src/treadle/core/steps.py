"""What `decide` can ask the driver to do."""

from typing import Any

from msgspec import Struct

from treadle.core.events import CallFinished, Event
from treadle.core.messages import Call, ToolChoice
from treadle.core.outcomes import Outcome, Waiting


class Append(Struct, frozen=True):
    """Record an event that follows from the journal alone."""

    event: Event


class AskModel(Struct, frozen=True):
    """Take a turn."""

    tool_choice: ToolChoice = "auto"


class Gate(Struct, frozen=True):
    """Validate these calls and hold them against the rules."""

    calls: list[Call]


class GateEdit(Struct, frozen=True):
    """The same, for a call as the person who approved it has changed it."""

    call: Call


class Execute(Struct, frozen=True):
    """Start these calls, side by side."""

    calls: list[Call]


class Abandon(Struct, frozen=True):
    """Close calls that a new message or a veto has overtaken, and any sub-agents that they left behind."""

    results: list[CallFinished]


class Join(Struct, frozen=True):
    """Wait for a running call to end."""


class Compact(Struct, frozen=True):
    """Have the first `upto` messages summarised."""

    upto: int


class SumUp(Struct, frozen=True):
    """Give the model a last word, with no tools."""


class Check(Struct, frozen=True):
    """Hold this answer against the output type, `done_when` and the review condition."""

    text: str
    is_edit: bool = False  # a reviewer wrote it


class Wait(Struct, frozen=True):
    """Nothing can move yet. Unless someone at hand ends the wait, the run parks with this outcome."""

    outcome: Waiting


class Stop(Struct, frozen=True):
    outcome: Outcome[Any]


Work = Append | AskModel | Gate | GateEdit | Execute | Join | Compact | SumUp | Check | Wait
Step = Work | Abandon | Stop  # the last two need no model or tools, so any driver can take them
