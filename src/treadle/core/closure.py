"""How, when and by whom a request was closed, in the words that every interface uses."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from treadle.core import events as e
from treadle.core.apply import apply, begin
from treadle.core.outcomes import Cancelled, Decision, Done, Request, Verb
from treadle.core.state import State

How = Literal[
    "decided",
    "expired",  # nobody decided in time
    "covered",  # someone allowed its tool for the rest of the run
    "withdrawn",  # the run no longer needs a decision
    "lapsed",  # what was asked about has changed, or an approval was never used
]

PAST: dict[Verb, str] = {
    "approve": "Approved",
    "deny": "Denied",
    "answer": "Answered",
    "reject": "Rejected",
    "retry": "Sent back",
    "escalate": "Escalated",
}
_NOUNS: dict[Verb, str] = {
    "approve": "approval",
    "deny": "denial",
    "answer": "answer",
    "reject": "rejection",
    "retry": "note",
    "escalate": "escalation",
}


class Closure(Struct, frozen=True):
    how: How
    at: float
    by: str = ""  # who decided, allowed the tool or cancelled the run
    decision: Decision | None = None  # if it was decided, or an approval lapsed
    why: str = ""  # a sentence, for all but "decided"
    successor: str | None = None  # the request that took its place

    @property
    def headline(self) -> str:
        if self.decision is not None:
            return past(self.decision) + ", but the approval lapsed" * (self.how == "lapsed")
        if self.how == "covered":
            return f"Covered by {self.by or 'a person'}'s “always allow”"
        return self.how.capitalize()


def past(decision: Decision) -> str:
    """As in "Approved by ann", without what they wrote."""
    how = " for the rest of the run" * decision.always + f" to {decision.to}" * bool(decision.to)
    how += f", with {' and '.join(decision.rules)} for the rest of the run," * bool(decision.rules)
    return f"{PAST[decision.verb]}{' with changes' * decision.is_edit}{how} by {decision.by or 'a person'}"


def not_recorded(verb: Verb) -> str:
    """For someone who came too late."""
    return f"Your {_NOUNS[verb]} was not recorded."


def closure_of(
    request: Request, journal: Sequence[e.Event], mail: Sequence[e.Event], root: Sequence[e.Event], now: float
) -> Closure | None:
    """None while it is open. `mail` is what its run has been sent and no driver has yet taken.

    `root` is a sub-agent's root's journal, which alone says who cancelled the tree.
    """
    state, events = begin(journal[0]), iter(journal[1:])
    asked, decided, canceller = False, None, ""
    for event in events:
        apply(state, event)
        if isinstance(event, e.CancelRequested):
            cancels = (each for each in reversed(root) if isinstance(each, e.CancelRequested))
            canceller = next((each for each in cancels if request.created <= each.at <= event.at), event).by
        elif isinstance(event, e.Requested) and event.request.id == request.id:
            asked, decided = True, None
        elif isinstance(event, e.Decided) and event.request == request.id:
            decided = event
        elif asked and not _is_pending(state, request):
            closure = _ended(request, decided, event, state, canceller)
            return replace(closure, successor=_successor(request, event, events))
    posted = (each for each in mail if isinstance(each, e.Decided) and each.request == request.id)
    if (decided := decided or next(posted, None)) is not None:
        return _decided(request, decided)
    return _expired(request.expires) if request.expires is not None and request.expires <= now else None


def _is_pending(state: State, request: Request) -> bool:
    """Whether the run still waits for this request, or has yet to act on its decision."""
    holder = state.review if request.call is None else state.batch.get(request.call)
    held = holder is not None and holder.request is not None and holder.request.id == request.id
    return held and not isinstance(state.outcome, Done)


def _decided(request: Request, event: e.Decided) -> Closure:
    if event.decision is None:
        return _expired(request.expires or event.at)
    return Closure("decided", event.made or event.at, event.decision.by, event.decision)


def _expired(at: float) -> Closure:
    return Closure("expired", at, why="Nobody decided in time.")


def _ended(
    request: Request, decided: e.Decided | None, end: e.Event, state: State, canceller: str
) -> Closure:
    cause = _cause(end, state, request, canceller)
    if decided is not None:
        closure = _decided(request, decided)
        if cause is None or closure.decision is None or closure.decision.verb != "approve":
            return closure
        return replace(closure, how="lapsed", at=end.at, why=f"{cause.why} The approval was not used.")
    if request.expires is not None and request.expires <= end.at:
        return _expired(request.expires)
    return cause or Closure("withdrawn", end.at, why="The run went on without it.")


def _cause(end: e.Event, state: State, request: Request, canceller: str) -> Closure | None:
    """Why this event took the request away. None if the run acted on it."""
    how: How = "withdrawn"
    by = ""
    match end:
        case e.Gated(verdict="allow", cause="person") if (
            request.tool not in state.grants.tools and state.grants.rules
        ):
            given = [each.by for each in state.grants.rules if each.spec.name == request.tool]
            how, by, why = "covered", given[-1] if given else "", f"The call is allowed by {end.by}."
        case e.Gated(verdict="allow", cause="person"):
            how, by = "covered", state.grants.tools.get(request.tool or "", ("",))[0]
            why = f"{request.tool} is allowed for the rest of the run, so this call needed no decision."
        case e.Gated(verdict="allow"):
            why = f"The call is now allowed by {end.by}."
        case e.Gated(verdict="deny"):
            why = f"The call is now denied by {end.by}."
        case e.Gated(repeats=e.Effect()):
            how, why = "lapsed", "The same call may have been made since."
        case e.Gated():
            how, why = "lapsed", "What the call would change is no longer what was shown."
        case e.Configured():
            how, why = "lapsed", "The tool's definition changed."
        case e.Stopped(Cancelled()):
            by, why = canceller, f"The run was cancelled{f' by {canceller}' * bool(canceller)}."
        case e.Said():
            why = "A new message took its place."
        case e.Forked():
            why = "No request carries over into a fork."
        case e.Vetoed() | e.CallFinished(status="skipped"):
            why = "The run was stopped first."
        case e.CallFinished(status="denied"):
            why = "The rules now deny the call."
        case e.CallFinished(status="error"):
            why = "The call is no longer valid."
        case _:
            return None
    return Closure(how, end.at, by, why=why)


def _successor(request: Request, end: e.Event, later: Iterator[e.Event]) -> str | None:
    """The next request about the same call, or about the same task's answer."""
    for event in (end, *later):
        if isinstance(event, e.Requested) and event.request.call == request.call:
            return event.request.id
        if isinstance(event, e.Said) or (isinstance(event, e.Stopped) and isinstance(event.outcome, Done)):
            break
    return None
