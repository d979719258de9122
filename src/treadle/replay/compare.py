"""What counts as a difference, between two events or two setups. Clocks, ids and our own wording do not."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from treadle.core import events as e
from treadle.core.calls import derive_id
from treadle.core.messages import Call, Content, Text, ToolSpec
from treadle.core.outcomes import Done, Outcome
from treadle.core.setup import Setup
from treadle.core.state import RECALL, State
from treadle.core.truncation import shorten
from treadle.replay.report import Difference, Kind
from treadle.util.words import pretty


def key(event: e.Event) -> object:
    """What an event does, without the words that the loop found for it."""
    match event:
        case e.Replied() | e.SummedUp() | e.Resumed():
            return None
        case e.Noticed(topic):
            return topic
        case e.Delegated(call):
            return call.id
        case e.WaitStarted(awaited):
            return awaited.call
        case e.CallFinished(call, _, status):
            return call, status
        case e.Gated(call, verdict):
            return call, verdict
        case e.Checked(_, _, review):
            return event.cause, review
        case e.Requested(request):
            return request.kind, request.call, request.tool, request.arguments, request.reviewer
        case e.Stopped(outcome):
            return outcome.name, outcome.output if isinstance(outcome, Done) else outcome.reason
    return replace(event, at=0.0)


def of_events(recorded: e.Event, today: e.Event | str, state: State) -> Difference:
    """`today` may be words, for a step that gave no event."""
    old, new = describe(recorded), today if isinstance(today, str) else describe(today)
    for event in (today, recorded):
        if isinstance(event, e.Gated | e.CallFinished | e.CallStarted) and event.call in state.batch:
            slot = state.batch[event.call]
            kind: Kind = "result" if slot.phase == "running" else "gate decision"
            call = event.edit if isinstance(event, e.Gated) and event.edit else slot.call
            return Difference(kind, old, new, shorten(spelt(call), 120))
    ends = any(isinstance(event, e.Stopped | e.Checked) for event in (recorded, today))
    return Difference("outcome" if ends else "request", old, new)


def describe(event: e.Event) -> str:
    match event:
        case e.Gated(_, verdict, by):
            return f"{verdict}, by {by}"
        case e.CallFinished(_, content, status):
            return f"{status}: {written(content)}"
        case e.CallStarted():
            return "the call starts"
        case e.Replied() | e.SummedUp():
            return "the model is asked"
        case e.ModelFailed(_, message):
            return f"the model fails: {message}"
        case e.Vetoed(outcome):
            return outcome.detail
        case e.Noticed(_, text):
            return f"the model is told: {text}"
        case e.Requested(request):
            call = f": {request.tool} {pretty(request.arguments)}" if request.tool else ""
            return f"a person is asked ({request.kind}){call}"
        case e.Delegated(call):
            return spelt(call)
        case e.Checked(failure, _, review):
            return failure or ("the answer goes to review" if review else "the answer is accepted")
        case e.Stopped(outcome):
            return describe_outcome(outcome)
    return type(event).__name__.lower()


def describe_outcome(outcome: Outcome[Any]) -> str:
    if isinstance(outcome, Done):
        return f"done: {pretty(outcome.output)}"
    return f"{outcome.name} ({outcome.reason}): {outcome.detail}" if outcome.reason else outcome.name


def spelt(call: Call) -> str:
    return f"{call.tool} {call.arguments}"


def written(content: Sequence[Content]) -> str:
    return "".join(map(_content, content))


def _content(part: Content) -> str:
    if isinstance(part, Text):
        return part.text
    return f"[{part.media_type} {part.name}, {len(part.data)} bytes, {derive_id(part.data)}]"


def _tools(setup: Setup) -> list[ToolSpec]:
    """`recall` is the loop's, and changes with Treadle and not with the agent."""
    return [spec for spec in setup.tools if (spec.name, spec.source) != (RECALL, "treadle")]


# Each aspect of a setup, in the order of reporting. The model is not one: its replies are recorded.
_ASPECTS: dict[str, tuple[Kind, Callable[[Setup], Any]]] = {
    "flow": ("request", lambda setup: setup.flow),
    "output": ("request", lambda setup: setup.output),
    "toolsets": ("tool schema", lambda setup: [offer.source for offer in setup.offers]),
    "instructions": ("instructions", lambda setup: setup.instructions),
    "tools": ("tool schema", _tools),
    "limits": ("request", lambda setup: asdict(setup.limits)),
    "settings": ("request", lambda setup: asdict(setup.settings)),
    "context_window": ("request", lambda setup: setup.window),
    "done_when": ("outcome", lambda setup: "set" if setup.checked else "not set"),
}


def changed(recorded: Setup, today: Setup) -> list[str]:
    return [name for name, (_, of) in _ASPECTS.items() if of(recorded) != of(today)]


def of_setups(aspect: str, recorded: Setup, today: Setup) -> Difference:
    kind, of = _ASPECTS[aspect]
    if aspect == "tools":
        return _of_tools(of(recorded), of(today))
    return Difference(kind, pretty(of(recorded)), pretty(of(today)), "" if aspect == kind else aspect)


def _of_tools(recorded: Sequence[ToolSpec], today: Sequence[ToolSpec]) -> Difference:
    old, new = ({spec.name: spec for spec in specs} for specs in (recorded, today))
    if old.keys() == new.keys() and (name := next((name for name in old if old[name] != new[name]), None)):
        return Difference("tool schema", pretty(asdict(old[name])), pretty(asdict(new[name])), name)
    return Difference("tool schema", "\n".join(old), "\n".join(new), "the list of tools")
