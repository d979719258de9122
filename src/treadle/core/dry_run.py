"""A call that the gate has ruled on, and that gets a result without running: a dry run's, or an eval's."""

from treadle.core.calls import arguments_or_text
from treadle.core.events import CallFinished
from treadle.core.messages import Text
from treadle.core.outcomes import Withheld
from treadle.core.state import CallState, State

TOLD = (
    "This is a dry run, so the call was withheld and did not run. "
    "Go on as if it had worked, and do not repeat it."
)


def result(slot: CallState) -> CallFinished | None:
    """Its status is "ok", so that the model, or a script, goes on to the rest of its plan."""
    ruling, call = slot.ruling, slot.call.id
    if ruling is None or slot.gating == "due" or slot.phase != "new":
        return None
    if (canned := ruling.canned) is not None:
        return CallFinished(call, canned.content, canned.status, is_json=canned.is_json, instead="canned")
    return CallFinished(call, (Text(TOLD),), instead="withheld") if ruling.withheld else None


def add_to_plan(state: State, slot: CallState) -> None:
    if (ruling := slot.ruling) is not None and ruling.withheld:
        call, asks = slot.call, ruling.verdict == "ask"
        why = ruling.by if asks else ""
        state.actions.withheld.append(
            Withheld(call.tool, arguments_or_text(call), state.start.agent, ruling.preview, asks, why)
        )
