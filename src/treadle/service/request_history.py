"""What someone who decides a request should know of its run's past, even if they may not read its journal."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from treadle.core import events as e
from treadle.core.outcomes import Decision, Done, Request


class Round(Struct, frozen=True):
    """An earlier review in the same task."""

    draft: str
    decision: Decision
    at: float


class History(Struct, frozen=True):
    batch: tuple[str, ...] = ()  # the calls made together with its own that have needed a person, in order
    sent_back: Round | None = None  # the latest
    escalated: Round | None = None  # the latest
    edit: Decision | None = None  # the latest that was tried on this request
    attempted: float | None = None  # when the call that an uncertain one would repeat was started
    succeeded: bool = False  # that call is known to have worked


def history_of(request: Request, journals: Mapping[str, Sequence[e.Event]]) -> History:
    """`journals` has the request's run and, for an uncertain call, the rest of its tree."""
    drafts: dict[str, str] = {}
    rounds: dict[str, Round] = {}
    batch: dict[str, None] = {}
    asked, edit, repeats = False, None, None
    for event in journals[request.run]:
        match event:
            case e.Replied() | e.Delegated() | e.ScriptAdvanced() if asked:
                break
            case e.Replied() | e.Delegated() | e.ScriptAdvanced():
                batch = {}
            case e.Said() | e.Stopped(Done()) if not asked:
                rounds = {}
            case e.Gated() if event.call == request.call and not asked:
                repeats = event.repeats
            case e.CallStarted(request.call) if not asked:
                repeats = None
            case e.Requested(each):
                asked |= each.id == request.id
                if each.call is None:
                    drafts[each.id] = each.text
                else:
                    batch[each.call] = None
            case e.Decided(request.id, Decision(is_edit=True) as decision):
                edit = decision
            case e.Decided(id, Decision() as decision) if id in drafts and not asked:
                rounds[decision.verb] = Round(drafts[id], decision, event.made or event.at)
    attempted = None
    if request.kind == "uncertain":
        call = repeats.call.id if repeats else request.call
        attempted = _last_start(
            call, request.created, journals.values() if repeats else [journals[request.run]]
        )
    escalated = rounds.get("escalate") if request.reviewer else None
    succeeded = repeats is not None and repeats.status == "ok"
    return History(tuple(batch), rounds.get("retry"), escalated, edit, attempted, succeeded)


def _last_start(call: str | None, before: float, journals: Iterable[Sequence[e.Event]]) -> float | None:
    starts = (each for journal in journals for each in journal if isinstance(each, e.CallStarted))
    return max((each.at for each in starts if each.call == call and each.at <= before), default=None)
