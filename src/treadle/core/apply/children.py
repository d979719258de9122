"""What a run remembers of its sub-agents and of effects, so that no work is done twice (rules 9, 13)."""

from treadle.core import effects
from treadle.core import events as e
from treadle.core.messages import NO_USAGE, Status
from treadle.core.state import CallState, Child, Doubt, State


def dispatched(state: State, event: e.Dispatched) -> None:
    if (child := state.subagents.children.get(event.child)) is None:
        child = state.subagents.children[event.child] = Child(event.child, event.agent, state.seq)
        state.subagents.by_work.setdefault(event.work, []).append(child)
    if event.key not in state.subagents.by_key:
        state.budget.children += event.key not in state.charged  # format 1 counted it as it was charged
    state.charged.setdefault(child.run, NO_USAGE)
    state.subagents.by_key[event.key] = child
    if event.call in state.batch:  # or it is a child from format 1, which recorded none of this
        state.batch[event.call].children[child.run] = child
    child.call, child.outcome, child.owed = event.call, None, False


def returned(state: State, event: e.Returned) -> None:
    child = state.subagents.children[event.child]
    child.outcome, child.task = event.outcome, state.subagents.asked
    child.untrusted, child.clean = event.untrusted, event.clean
    child.withheld += len(event.withheld)
    state.actions.withheld += event.withheld
    child.effects |= {effect.key: effect for effect in event.effects}
    for effect in child.effects.values() if event.outcome == "done" else event.effects:
        remember(state, effect)
    if event.outcome not in ("done", "waiting"):
        child.owed = True
        _doubt(state, child)


def remember(state: State, effect: e.Effect) -> None:
    if state.start.ancestors:
        state.actions.effects[effect.key] = effect
    if effect.status == "unknown":
        state.actions.doubts[effect.key] = Doubt(effect, state.seq)
    elif effect.status == "ok":
        state.actions.doubts.pop(effect.key, None)


def call_ended(state: State, slot: CallState, status: Status) -> None:
    unheard = effects.unheard(slot, status)
    for child in unheard:
        _doubt(state, child)
    for child in slot.children.values() if unheard else ():  # the model may make the whole call again
        child.owed = True


def _doubt(state: State, child: Child) -> None:
    for effect in child.effects.values():
        if effect.status == "ok":
            state.actions.doubts.setdefault(effect.key, Doubt(effect, state.seq))
