"""From a run's events to its messages, turns, calls, notices and outcomes.

A live view keeps one `Projection` for each run, gives it every event, and draws what `add` returns.
`project` is the same fold over a stored journal. Entries point at their events, and copy no text.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from treadle.core import compaction
from treadle.core import events as e
from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.messages import Call, Reply, Thought
from treadle.core.outcomes import Done, Outcome, Request, Waiting
from treadle.util import words


class CallEntry(Struct, eq=False):
    """A call, and all that has happened to it so far."""

    call: Call  # it names no tool if the reply that made it came before the first event given
    proposed: Call | None = None  # as the model wrote it, if `call` is the version of whoever approved it
    is_step: bool = False  # of a flow
    # "not started", "waiting", "running", "withheld", its result's status, or the outcome it is parked with.
    status: str = "not started"
    ruling: e.Gated | None = None
    request: Request | None = None  # until it is decided
    decisions: tuple[e.Decided, ...] = ()
    children: tuple[str, ...] = ()  # the runs of its sub-agents
    ran: bool = False
    running_since: float | None = None
    seconds: float = 0.0  # of all its attempts that have ended
    last_seconds: float = 0.0  # of the attempt that gave its result
    result: e.CallFinished | None = None
    result_seq: int = 0
    inner: list["CallEntry"] = []
    made_seq: int = 0  # of the event that made it, if a script did

    @property
    def arguments(self) -> dict[str, Any] | None:
        """None if the model did not write one JSON object."""
        try:
            return arguments_of(self.call)
        except ToolError:
            return None


class Turn(Struct, eq=False):
    """A model's reply or, with none, a step of a flow."""

    seq: int
    turn: int  # its number, from 1
    at: float
    reply: Reply | None
    seconds: float  # since the event before
    calls: list[CallEntry]
    is_answer: bool = False  # the run ended with exactly this text

    @property
    def all_calls(self) -> list[CallEntry]:
        """With each script's after it."""
        return [each for call in self.calls for each in (call, *call.inner)]

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""

    @property
    def thought(self) -> str:
        return "\n".join(_thoughts(self.reply)) if self.reply else ""


class Message(Struct, frozen=True):
    """From a person, a trigger or a parent."""

    seq: int
    turn: int  # the latest before it, or 0
    event: e.Said


class Notice(Struct, frozen=True):
    """Something worth telling a reader that is about no single call, such as a warning or a veto."""

    seq: int
    turn: int
    event: e.Event


class Ending(Struct, frozen=True):
    """An outcome. The run may go on after it."""

    seq: int
    turn: int
    event: e.Stopped
    repeats_turn: bool  # its answer is the text of the latest turn

    @property
    def outcome(self) -> Outcome[Any]:
        return self.event.outcome


class InnerCalls(Struct, frozen=True):
    """The calls that a script has just made. A stored journal has them in its call's `inner`."""

    calls: list[CallEntry]


Entry = Message | Turn | Notice | Ending


class Projection:
    """It keeps only the latest turn, so following a long run takes no more memory than a short one."""

    def __init__(self) -> None:
        self.turns = 0
        self.open: dict[str, CallEntry] = {}  # the calls without a result
        self.running: dict[str, CallEntry] = {}  # in the order that they started
        self._asking: dict[str, CallEntry] = {}  # by the id of its open request
        self._latest: Turn | None = None
        self._seq, self._now = 0, 0.0

    def add(self, event: e.Event | e.Live) -> Entry | CallEntry | InnerCalls | None:
        """The entry that this event begins, or the call that it is about. None if it is neither."""
        if isinstance(event, e.Live):
            return self.open.get(event.call or "") if isinstance(event, e.Progress) else None
        self._seq += 1
        before, self._now = self._now, event.at
        if (call := self._update_call(event)) is not None:
            return call
        match event:
            case e.Replied(reply):
                return self._begin_turn(reply, event.at - before, [CallEntry(each) for each in reply.calls])
            case e.Delegated(step):
                return self._begin_turn(None, 0.0, [CallEntry(step, is_step=True)])
            case e.ScriptAdvanced(script, _, calls):
                made = [CallEntry(each, made_seq=self._seq) for each in calls]
                self._call(script).inner += made
                self.open |= {each.call.id: each for each in made}
                return InnerCalls(made)
            case e.Said():
                return Message(self._seq, self.turns, event)
            case e.Stopped():
                return self._end(event)
            case e.WaitStarted(awaited):
                self._call(awaited.call).status = "waiting"
            case e.Resumed():
                self._lose_running_calls()
            case e.Forked(turn=turn):  # a live view of a fork is not given the turns that were copied
                self.turns = turn - 1
        return Notice(self._seq, self.turns, event) if _is_notice(event) else None

    def _begin_turn(self, reply: Reply | None, seconds: float, calls: list[CallEntry]) -> Turn:
        self.turns += 1
        self.open, self._asking = {each.call.id: each for each in calls}, {}
        self._latest = Turn(self._seq, self.turns, self._now, reply, seconds, calls)
        return self._latest

    def _update_call(self, event: e.Event) -> CallEntry | None:
        match event:
            case e.Gated(id, verdict, edit=edit):
                entry = self._call(id)
                if edit is None or verdict != "deny":
                    entry.ruling = event
                if edit is not None and verdict != "deny":
                    entry.proposed, entry.call = entry.proposed or entry.call, edit
            case e.CallStarted(id):
                entry = self.running[id] = self._call(id)
                entry.status, entry.ran, entry.running_since = "running", True, event.at
            case e.CallFinished(id):
                entry = self._call(id)
                entry.status = "withheld" if event.instead == "withheld" else event.status
                entry.result, entry.result_seq = event, self._seq
                entry.last_seconds = self._end_attempt(entry)
                del self.open[id]
            case e.CallParked(id, outcome):
                entry = self._call(id)
                entry.status = outcome.name
                self._end_attempt(entry)
            case e.Dispatched(id, child) if id in self.open:  # a format 1 child may be recorded late
                entry = self.open[id]
                if child not in entry.children:
                    entry.children += (child,)
            case e.Requested(request) if request.call is not None:
                entry = self._asking[request.id] = self._call(request.call)
                entry.status, entry.request = "waiting", request
            case e.Decided(id) if id in self._asking:
                entry = self._asking.pop(id)
                entry.status, entry.request = "not started", None
                entry.decisions += (event,)
            case _:
                return None
        return entry

    def _call(self, id: str) -> CallEntry:
        if id not in self.open:
            self.open[id] = CallEntry(Call(id, ""))
        return self.open[id]

    def _end_attempt(self, entry: CallEntry) -> float:
        seconds = 0.0 if entry.running_since is None else self._now - entry.running_since
        entry.seconds, entry.running_since = entry.seconds + seconds, None
        self.running.pop(entry.call.id, None)
        return seconds

    def _lose_running_calls(self) -> None:
        for entry in self.running.values():
            entry.status, entry.running_since = "waiting" if entry.inner else "unknown", None
        self.running = {}

    def _end(self, event: e.Stopped) -> Ending:
        self._lose_running_calls()
        outcome, turn = event.outcome, self._latest
        if not isinstance(outcome, Waiting):
            for entry in self.open.values():
                if entry.status == "waiting":
                    entry.status = "unknown" if entry.inner else "not started"
        if isinstance(outcome, Done) and turn and turn.reply and turn.reply.text == outcome.output:
            turn.is_answer = True
            return Ending(self._seq, self.turns, event, repeats_turn=True)
        return Ending(self._seq, self.turns, event, repeats_turn=False)


def project(journal: Iterable[e.Event]) -> list[Entry]:
    entries = map(Projection().add, journal)
    return [each for each in entries if isinstance(each, Entry)]


def _is_notice(event: e.Event) -> bool:
    match event:
        case e.Noted(topic):
            return topic != e.TRACE
        case e.Checked(failure, edit=edit):
            return failure is not None and edit is None  # the request that opens again tells of an edit's
        case e.SummedUp(text):
            return bool(text.strip())
    return isinstance(event, _NOTICES)


# A `Requested` or a `Decided` that is about no call is about the review of an answer.
_NOTICES = (
    e.Noticed, e.ModelFailed, e.Vetoed, e.Cleared, e.Compacted, e.Requested, e.Decided, e.CancelRequested,
    e.Forked, e.Resumed, e.WaitStarted, e.EventReceived, e.Deferred, e.Imported, e.Included,
)  # fmt: skip


def text_in(event: e.Event) -> str:
    """All the text of an event that a view may have to shorten."""
    match event:
        case e.Said(content):
            return words.content(content)
        case e.CallFinished(content=content, addendum=addendum):
            return words.content(content) + addendum
        case e.Replied(reply):
            calls = [f"{call.tool} {call.arguments}" for call in reply.calls]
            return "\n\n".join(filter(None, [*_thoughts(reply), reply.text, *calls]))
        case e.Imported(messages):
            return "\n".join(line for message in messages for line in compaction.entries_of(message))
        case e.Delegated(call):
            return call.arguments
        case e.ScriptAdvanced(calls=made):
            return "\n\n".join(f"{call.tool} {call.arguments}" for call in made)
        case e.Noticed(_, text) | e.Noted(_, text) | e.SummedUp(text) | e.Compacted(_, text):
            return text
        case e.ModelFailed(_, text) | e.Gated(preview=text) | e.Deferred(detail=text):
            return text
        case e.Included(files):
            return "\n\n".join(files.values())
        case e.Checked(failure):
            return failure or ""
        case e.Requested(request):
            return request.edit_error
        case e.Stopped(Done(output)):
            return words.pretty(output)
        case e.Stopped(outcome) | e.Vetoed(outcome):
            return getattr(outcome, "detail", "")
    return ""


def _thoughts(reply: Reply) -> list[str]:
    return [part.text for part in reply.parts if isinstance(part, Thought)]
