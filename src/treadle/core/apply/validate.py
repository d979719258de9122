"""Which event may follow which. This is what makes a damaged or forged journal fail loudly."""

from collections.abc import Sequence

from treadle.core import events as e
from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.messages import Call, Results
from treadle.core.outcomes import VERBS, Cancelled, Done, Failed, Refused
from treadle.core.scripts import unfinished_calls
from treadle.core.state import CallState, State

_OF_A_CALL = (e.Gated, e.CallStarted, e.CallFinished, e.CallParked)
_BETWEEN_BATCHES = (e.Replied, e.Noticed, e.SummedUp, e.Checked, e.Delegated, e.Included)


def why_invalid(state: State, event: e.Event) -> str | None:
    """Why `event` cannot come next, if it cannot."""
    if state.outcome is not None and not isinstance(event, (e.Resumed, e.Noted, e.Compacted)):
        return "the run has stopped"
    if isinstance(event, _OF_A_CALL):
        slot = state.batch.get(event.call)
        if slot is None or slot.phase == "finished":
            return f"call {event.call} is not open"
        if type(event) is e.Gated and event.edit is not None and slot.edit is None:
            return "nobody edited this call"
        return _cannot_start(state, slot) if type(event) is e.CallStarted else None
    if state.batch and isinstance(event, _BETWEEN_BATCHES):
        return "calls are still open"
    match event:
        case e.Replied():
            return _reuses_an_id(state, event.reply.calls)
        case e.Checked(edit=str()) if state.review.edit is None:
            return "nobody edited the answer"
        case e.Checked(edit=str()) if not (state.task.thread or state.turns):
            return "there is no answer to edit"
        case e.Delegated():
            return _cannot_delegate(state, event)
        case e.Cleared() | e.Compacted():
            if state.batch or not 0 <= event.upto <= len(state.conversation.messages):
                return "those messages cannot be compacted"
            rest = state.conversation.messages[event.upto : event.upto + 1]
            return "it would part a call from its result" if rest and isinstance(rest[0], Results) else None
        case e.ScriptAdvanced():
            return _cannot_advance(state, event)
        case e.WaitStarted(awaited):
            return None if awaited.call in state.batch else "its call is not open"
        case e.EventReceived(call):
            waits = call in state.batch and state.batch[call].awaited and not state.batch[call].received
            return None if waits else f"call {call} waits for no event"
        case e.Checked(attachments=files) if any(each.sha256 not in state.files.contents for each in files):
            return "a file of the answer was never attached"
        case e.Returned(child):
            return None if child in state.subagents.children else f"run {child} was not dispatched"
        case e.Requested(request):
            return None if request.call is None or request.call in state.batch else "its call is not open"
        case e.Decided(request, decision):
            kind = next((each.kind for each in state.requests if each.id == request), None)
            if kind is None:
                return f"request {request} is not open"
            return None if decision is None or decision.verb in VERBS[kind] else f"not a reply to a {kind}"
        case e.Stopped(outcome) if not isinstance(outcome, (Cancelled, Failed)):
            if isinstance(outcome, (Done, Refused)) and state.setup.flow is None and state.batch:
                return "calls are still open"
            return "calls are running" if state.working else None
        case e.Forked() if any(slot.phase != "new" for slot in unfinished_calls(state)):
            return "a call that another run started would be repeated without its gate"
        case e.Imported() if state.conversation.messages:
            return "the conversation has begun"
        case e.Configured(setup) if setup.flow is not None and not setup.flow.agents:
            return "its flow has no agents"
        case e.Started():
            return "the run has already started"
    return None


def _reuses_an_id(state: State, calls: Sequence[Call]) -> str | None:
    ids = {call.id for call in calls}
    fresh = len(ids) == len(calls) and state.conversation.call_ids.isdisjoint(ids)
    return None if fresh else "a call id is used twice"


def _cannot_advance(state: State, event: e.ScriptAdvanced) -> str | None:
    script = state.script
    if script is None or script.slot.call.id != event.call or script.slot.phase != "running":
        return f"call {event.call} is not a running script"
    if not (script.steps[-1].heard if script.steps else 0) <= event.heard <= len(script.results):
        return "it cannot have had those results"
    return _reuses_an_id(state, event.calls)


def _cannot_start(state: State, slot: CallState) -> str | None:
    decision = slot.decided.decision if slot.decided else None
    approved = decision is not None and decision.verb == "approve"
    if slot.edit is not None:
        return "its edit has not been gated"
    if slot.ruling is not None and slot.ruling.withheld:
        return "a dry run withholds it"
    if slot.phase == "lost":
        return (
            None if approved or slot.repeatable else "it may have had effects, and nobody approved a repeat"
        )
    if slot.phase != "new":
        return "it has already started"
    if slot.gating == "postponed":
        return "it has not been gated since the run was resumed"
    for other in state.batch.values():
        if other.verdict is None and other.phase == "new":
            return "its batch has not been gated"
    if slot.verdict == "deny" or not (approved or (slot.verdict == "allow" and not slot.doubtful)):
        return "it was not allowed"
    return None


def _cannot_delegate(state: State, event: e.Delegated) -> str | None:
    try:
        agent = arguments_of(event.call).get("agent")
    except ToolError:
        agent = None
    flow = state.setup.flow
    return None if flow is not None and agent in flow.agents else "it names no agent of the flow"
