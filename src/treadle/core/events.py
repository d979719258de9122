"""The events of a journal, and the live ones that are passed on and never stored."""

from collections.abc import Sequence
from typing import Any, Literal

from treadle.core.errors import ModelFault
from treadle.core.messages import NO_USAGE, Call, Content, Message, Reply, Status, ToolChoice, Usage
from treadle.core.outcomes import (
    Attachment,
    Awaited,
    Decision,
    Done,
    Failed,
    NotDone,
    Origin,
    Refused,
    Request,
    Withheld,
)
from treadle.core.record import Record
from treadle.core.setup import Setup

FORMAT = 2
PAUSED = "paused"  # the topic of the note with which a driver leaves a run whose agent is paused
JOB = "job"  # the topic of a note on a background job, and of the notice that jobs are gone
ANSWER = "answer"  # the topic of a note on what a person replied inside a call
WAITED = "waited"  # the topic of a note that a wait in place is over
TRACE = "trace"  # the topic of a note whose text is a W3C traceparent

Verdict = Literal["allow", "ask", "deny"]
GateCause = Literal[
    "default",
    "rule",
    "policy",
    "definition",  # the call would change a file that defines the agent
    "guard",
    "workspace",  # the guard, because of what another run left there
    "person",
    "runtime",
    "invalid",
]
# Our own words, or the slice [start:end] of a result's text.
Piece = str | tuple[int, int | None]


class _Event(Record, frozen=True, kw_only=True):
    at: float = 0.0  # seconds since the epoch, stamped by the driver


class OwnWorkspace(Record, frozen=True):
    """A run's workspace is a folder for that run alone."""

    depth: int = 0  # of the workspace below the folder that is named for the run
    keep: float | None = None  # seconds after the run ends; None is until the run is deleted
    variables: dict[str, str] = {}  # noqa: RUF012 - the trigger's fields, for the setup command


class Started(_Event, frozen=True, tag="started"):
    """The first event of every journal."""

    run: str
    agent: str
    workspace: str = ""
    ancestors: tuple[str, ...] = ()  # for a sub-agent: the root first, the parent last
    call: str | None = None  # the parent's call that started it
    scope: str | None = None  # whose memory it uses; None is the agent's own
    labels: dict[str, str] = {}  # noqa: RUF012
    named: bool = False  # its caller chose the id
    own_workspace: OwnWorkspace | None = None
    untrusted: str = ""  # a model wrote its messages, and format 1 did not record what that one had read
    dry_run: bool = False  # for good: through every message, resume and fork


class Configured(_Event, frozen=True, tag="configured"):
    """The agent's setup: at the start, and whenever it differs from the last one."""

    setup: Setup
    briefing: str | None = None  # what the model is told of its budget, with the first one


class Resumed(_Event, frozen=True, tag="resumed"):
    """A new driver took the run. Calls that were running are now lost."""

    jobs: tuple[int, ...] = ()  # the background jobs that a chat kept since the last turn. The rest are lost
    approvals_remain: bool = False  # it brings decisions, but not on all of the batch's approvals


class DepsGiven(_Event, frozen=True, tag="deps_given"):
    """A driver has other `deps` than the one before it. This tells them apart, and does not hold them."""

    kind: str  # the name of their type
    digest: str  # of the plain data in them
    objects: str = ""  # of which objects they hold besides; it means something in one process only


class Forked(_Event, frozen=True, tag="forked"):
    """All before this was copied from another run, up to its turn `turn`. No approval outlives it."""

    run: str
    turn: int


class Said(_Event, frozen=True, tag="said"):
    """A person's message. The model sees it at its next turn."""

    content: tuple[Content, ...]
    key: str = ""  # of the dispatch, where a parent has its sub-agent go on
    usage: Usage = NO_USAGE  # of what middleware asked a model about it, before any driver had it


class Imported(_Event, frozen=True, tag="imported"):
    """Messages from before the run began. Only a `User` is a person's words, and none of the calls runs."""

    messages: tuple[Message, ...]
    usage: Usage = NO_USAGE  # as for `Said`


class Withdrawn(_Event, frozen=True, tag="withdrawn"):
    """After a refusal, the latest message and all that came of it leave the model's view."""


class Noticed(_Event, frozen=True, tag="noticed"):
    """The runtime tells the model something."""

    topic: str
    text: str


class Included(_Event, frozen=True, tag="included"):
    """The text of the agent's `include` files, by name, as a task begins. It follows the instructions."""

    files: dict[str, str]


class Replied(_Event, frozen=True, tag="replied"):
    """One turn."""

    reply: Reply
    tool_choice: ToolChoice | None = "auto"  # of the request; None where format 1 did not record it


class ModelFailed(_Event, frozen=True, tag="model_failed"):
    """No reply came, after every retry and fallback; or the run's time ran out first."""

    fault: ModelFault | Literal["time"]
    message: str
    window: int | None = None
    usage: Usage | None = None  # of a reply that had to be thrown away


class Effect(Record, frozen=True):
    """A call that ran, and that may have changed something."""

    call: Call
    key: str  # its idempotency key, which a repeat shares
    status: Status
    result: str = ""  # the start of it
    proposed: Call | None = None  # as the model wrote it, and may again, if `call` is a person's version


class Canned(Record, frozen=True):
    """A result that an eval gives a call in place of its tool's."""

    content: tuple[Content, ...]
    status: Status = "ok"
    is_json: bool = False


class Gated(_Event, frozen=True, tag="gated"):
    call: str
    verdict: Verdict
    by: str  # what is behind it, in words for people
    preview: str = ""
    repeats: Effect | None = None  # an earlier attempt, anywhere in the tree, that may have been enough
    cause: GateCause = "default"
    diff: str = ""  # for the request
    edit: Call | None = None  # the ruling is on a person's version of the call, which runs unless denied
    rules: tuple[str, ...] = ()  # that the request offers
    reasons: tuple[str, ...] = ()  # all that asks, and so all that a grant of those rules answers
    origins: tuple[Origin, ...] = ()  # for the request
    withheld: bool = False  # by a dry run
    canned: Canned | None = None


class Requested(_Event, frozen=True, tag="requested"):
    request: Request


class Decided(_Event, frozen=True, tag="decided"):
    request: str
    decision: Decision | None = None  # None: it expired
    made: float = 0.0  # when, which may be long before a driver takes it


class CallStarted(_Event, frozen=True, tag="call_started"):
    """On disk before the tool runs."""

    call: str


class CallFinished(_Event, frozen=True, tag="call_finished"):
    call: str
    content: tuple[Content, ...]  # whole, however little of it the model is shown
    status: Status = "ok"
    loads: tuple[str, ...] = ()  # deferred tools to show from now on
    signal: Literal["give_up", "accept"] | None = None
    masked: bool = False  # a secret was taken out of it
    blocked: bool = False  # the tool may have acted, but middleware kept its result back
    shown: tuple[Piece, ...] | None = ()  # in place of a long text; None where format 1 did not record it
    addendum: str = ""  # what the model is told with it
    is_json: bool = False  # a script is given the data that its text spells
    untrusted: str = ""  # the source of what it read, where its tool is not always one
    instead: Literal["withheld", "canned"] | None = None  # its tool did not run, as its ruling said


class CallParked(_Event, frozen=True, tag="call_parked"):
    """A call waits, or its sub-agent stopped short. It starts again when the run is resumed or woken."""

    call: str
    outcome: NotDone
    unsent: bool = False  # its server was away, so it had no effects


class ScriptAdvanced(_Event, frozen=True, tag="script_advanced"):
    """A script has had the first `heard` of its results, has made these inner calls, and waits."""

    call: str
    heard: int = 0
    calls: tuple[Call, ...] = ()


class WaitStarted(_Event, frozen=True, tag="wait_started"):
    """A call of `sleep` or `wait_for_event` begins to wait."""

    awaited: Awaited


class EventReceived(_Event, frozen=True, tag="event_received"):
    """The named event that a call waits for has come. `text` is its data, marked as untrusted."""

    call: str
    id: str  # blank if no event came, but the wait has had its time, which a wrong clock had hidden
    text: str


class Deferred(_Event, frozen=True, tag="deferred"):
    """A model or a source of tools is away, for this run or one below it. The tree tries again later."""

    source: str
    until: float
    detail: str
    tried: bool = True  # or the outage was known already, and nothing was sent
    shared: bool = False  # other runs wait for the same source, and its return wakes them all


class Delegated(_Event, frozen=True, tag="delegated"):
    """A flow hands the next piece of work to one of its agents."""

    call: Call


class Dispatched(_Event, frozen=True, tag="dispatched"):
    """A call takes on a sub-agent: a new one, or one that goes on. On disk before that one moves."""

    call: str
    child: str
    agent: str
    key: str  # the same for every attempt at this dispatch; a new child has it as its id
    work: str  # the same for every dispatch that asks for the same thing


class Returned(_Event, frozen=True, tag="returned"):
    """A sub-agent stopped. `effects` are those of its tree that were not reported before."""

    child: str
    outcome: str
    effects: tuple[Effect, ...] = ()
    untrusted: str = ""  # the first source that it read
    clean: bool = False  # its answer holds no free text even so
    withheld: tuple[Withheld, ...] = ()  # likewise, the new part of its plan


class Charged(_Event, frozen=True, tag="charged"):
    """All that a sub-agent, or a request outside a turn, has used. A total, so repeating it is harmless."""

    source: str  # a run, or for a request its cause and then a colon, as in "sampling:NAME:12"
    usage: Usage = NO_USAGE


class Capped(_Event, frozen=True, tag="capped"):
    """A budget that this run shares, with an ancestor or with its agent's other runs, is spent."""

    reason: str


class Woken(_Event, frozen=True, tag="woken"):
    """A descendant has mail, or a wait in place is over."""


class CancelRequested(_Event, frozen=True, tag="cancel_requested"):
    by: str = ""


class Vetoed(_Event, frozen=True, tag="vetoed"):
    """Middleware blocked a message or a reply, or broke. What it was looking at is not recorded."""

    outcome: Refused | Failed
    subject: Literal["message", "reply"]
    usage: Usage = NO_USAGE  # as for `Said`


class Cleared(_Event, frozen=True, tag="cleared"):
    """Tool results in the first `upto` messages left the view."""

    upto: int
    longest: int | None = None  # if given, so did attachments, and any text was cut to this many bytes


class Compacted(_Event, frozen=True, tag="compacted"):
    """A summary replaced the first `upto` messages, except the user's own."""

    upto: int
    summary: str
    usage: Usage


class SummedUp(_Event, frozen=True, tag="summed_up"):
    """The model's account of unfinished work, as the budget ran out."""

    text: str
    usage: Usage


class Attached(_Event, frozen=True, tag="attached"):
    """A file's bytes, as they were when it was attached."""

    sha256: str
    data: bytes = b""  # left out if an earlier event has them
    path: str | None = None  # None if `attach` matched it, which counts for one answer only


class Checked(_Event, frozen=True, tag="checked"):
    """An answer was held against the output type and `done_when`."""

    failure: str | None = None
    output: Any = None  # the parsed answer, where there is an output type
    review: bool = False  # a person must see it first
    cause: Literal["output", "done_when", "attach"] | None = None  # of the failure
    edit: str | None = None  # the check is of a reviewer's version, which is the answer unless it failed
    untrusted: bool = False  # the failure may quote a file that holds untrusted text
    attachments: tuple[Attachment, ...] = ()


class Adaptation(Record, frozen=True):
    """Requests to a model differ from what the agent asks for, from here on."""

    model: str
    about: str  # a run is warned once about each thing
    changes: dict[str, Any] = {}  # noqa: RUF012 - to the model's profile; none if that foresaw it


class WorkspaceState(Record, frozen=True):
    """How far Treadle is with a run's own folder. Each phase is on disk before the folder is touched."""

    phase: Literal["making", "ready", "removing", "removed"]
    commits: dict[str, str] = {}  # noqa: RUF012 - that setup left checked out, by each repository's folder


class Job(Record, frozen=True):
    """A command in the background, as the model last heard of it."""

    id: int  # from 1, and never used again in its run
    command: str  # the start of it
    running: bool = True


class Noted(_Event, frozen=True, tag="noted"):
    """For the record: a warning, or what happened inside a call. The model does not see it."""

    topic: str
    text: str
    call: str | None = None
    adaptation: Adaptation | None = None  # what a warning is about
    workspace: WorkspaceState | None = None
    job: Job | None = None


class Stopped(_Event, frozen=True, tag="stopped"):
    outcome: Done[Any] | NotDone


Event = (
    Started | Configured | Resumed | Said | Noticed | Replied | ModelFailed | Gated | Requested | Decided
    | CallStarted | CallFinished | CallParked | Delegated | Charged | Capped | Woken | CancelRequested
    | Cleared | Compacted | SummedUp | Checked | Noted | Stopped | Forked | Dispatched | Returned | DepsGiven
    | Vetoed | WaitStarted | EventReceived | Deferred | Withdrawn | Included | ScriptAdvanced | Imported
    | Attached
)  # fmt: skip


class Asking(Record, frozen=True, tag="asking"):
    """The model is being asked for turn `turn`."""

    turn: int


class Delta(Record, frozen=True, tag="delta"):
    """A piece of a reply, as it arrives."""

    text: str
    thought: bool = False


class Retrying(Record, frozen=True, tag="retrying"):
    """An attempt failed. Its deltas are void."""

    message: str
    delay: float = 0.0


class Progress(Record, frozen=True, tag="progress"):
    """Slow work reports in: a download, a model that is loading, or a call."""

    message: str
    done: float | None = None
    total: float | None = None
    call: str | None = None


Live = Asking | Delta | Retrying | Progress


def calls_in(event: Event | Live) -> Sequence[Call]:
    """Those that this event makes: a model's, a flow's or a script's."""
    if isinstance(event, Replied):
        return event.reply.calls
    if isinstance(event, Delegated):
        return (event.call,)
    return event.calls if isinstance(event, ScriptAdvanced) else ()


def usage_in(event: Event | Live) -> Usage | None:
    """Of the request to a model that this event ends."""
    if isinstance(event, Replied):
        return event.reply.usage
    return event.usage if isinstance(event, Compacted | SummedUp | ModelFailed) else None
