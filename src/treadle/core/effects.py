"""The calls that may have changed something, as a run reports them and tells a model of them."""

from collections.abc import Container, Iterable, Mapping, Sequence

from treadle.core import edits
from treadle.core.calls import derive_id
from treadle.core.events import CallStarted, Effect, Event, calls_in
from treadle.core.messages import Content, Status, ToolSpec
from treadle.core.state import CallState, Child, State
from treadle.core.truncation import shorten, whole_text

MOST_LISTED = 30  # calls in one account
GO_ON = "Do not repeat them. To have an agent go on where it stopped, give it the very same task again."


def key_of(state: State, slot: CallState) -> str:
    """A repeat has the key of the attempt before it, so the other system can tell that they are one."""
    if slot.repeats:
        return slot.repeats.key
    edit = (slot.call.arguments,) if slot.proposed else ()  # a lost attempt may have had other arguments
    return derive_id(state.run, slot.call.id, *edit, length=32)


def of_call(state: State, slot: CallState, status: Status, content: Sequence[Content] = ()) -> Effect | None:
    """None for a call that started and that nobody needs to remember."""
    if _is_harmless(slot):
        return None
    if not (state.start.ancestors or slot.repeats or status == "unknown"):
        return None
    if slot.repeats and status != "ok" and status != "unknown":  # a failed repeat settles nothing
        return None
    return Effect(slot.call, key_of(state, slot), status, shorten(whole_text(content), 200), slot.proposed)


def has_acted(slot: CallState) -> bool:
    """Whether a call that has not finished may have changed something."""
    return slot.phase != "new" and not slot.unsent and bool(slot.children or not _is_harmless(slot))


def _is_harmless(slot: CallState) -> bool:
    return slot.spec is not None and _needs_no_rule(slot.spec) and slot.repeatable


def _needs_no_rule(spec: ToolSpec) -> bool:
    """Of the tools that are not the user's own, those that need no rule only read."""
    return spec.trusted and spec.source != "python"


def any_in(events: Sequence[Event], specs: Mapping[str, ToolSpec], read_only: Container[str]) -> bool:
    """Whether a journal has a call that may have changed something. Treadle's own tools do not."""
    tools = {call.id: call.tool for event in events for call in calls_in(event)}
    started = {tools[event.call] for event in events if isinstance(event, CallStarted)}
    used = (specs.get(name) for name in started if name not in read_only)
    return any(
        spec is None or not (spec.source == "treadle" or (_needs_no_rule(spec) and spec.idempotent))
        for spec in used
    )


def of_run(state: State) -> dict[str, Effect]:
    """A sub-agent's, with the calls that it left hanging when it stopped."""
    hanging = [slot for slot in state.batch.values() if slot.phase in ("running", "lost") and not slot.unsent]
    lost = filter(None, (of_call(state, slot, "unknown") for slot in hanging))
    return state.actions.effects | {effect.key: effect for effect in lost}


def account(children: Iterable[Child]) -> str:
    """What these sub-agents have done, for a model that has not seen them do it."""
    made = [(child.agent, effect) for child in children for effect in child.effects.values()]
    lines = [f"- {agent}: {line(effect)}" for agent, effect in made[-MOST_LISTED:]]
    if len(made) > MOST_LISTED:
        lines.insert(0, f"- {len(made) - MOST_LISTED} earlier calls, which are not listed")
    return "\n".join(["These calls have been made already:", *lines]) if lines else ""


def unheard(slot: CallState, status: Status) -> list[Child]:
    """The sub-agents of a call that has ended so, whose answers the model does not get."""
    return [child for child in slot.children.values() if status != "ok" or child.outcome != "done"]


def addendum(slot: CallState, status: Status) -> str:
    made = account(unheard(slot, status)) if slot.children else ""
    return edits.note(slot) + (made and f"\n\n[{made}\n{GO_ON}]")


def line(effect: Effect) -> str:
    how = "it may have had effects" if effect.status == "unknown" else f"{effect.status}: {effect.result}"
    return f"{effect.call.tool} {shorten(effect.call.arguments, 300)} ({how})"
