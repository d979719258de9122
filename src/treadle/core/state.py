"""What a journal adds up to. Only `apply` changes it."""

from collections import Counter, deque
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from treadle.core.events import (
    Adaptation,
    CallFinished,
    Checked,
    Configured,
    Decided,
    Deferred,
    DepsGiven,
    Effect,
    Event,
    EventReceived,
    Gated,
    Job,
    ModelFailed,
    ScriptAdvanced,
    Started,
    Stopped,
    Verdict,
    Vetoed,
    WorkspaceState,
)
from treadle.core.messages import NO_USAGE, Call, Message, Reply, Result, ToolSpec, Usage, User
from treadle.core.outcomes import Awaited, Decision, Done, NotDone, Outcome, Request, Waiting, Withheld
from treadle.core.setup import Limits, Setup
from treadle.core.summary import OwnedFolder, Summary

# The loop's own tools, which the core has to know by name.
ASK_HUMAN, RECALL, DISPATCH, GIVE_UP = "ask_human", "recall", "dispatch_agent", "give_up"
SLEEP, WAIT_FOR_EVENT = "sleep", "wait_for_event"
SEARCH_TOOLS, LOAD_SKILL = "search_tools", "load_skill"
RUN_CODE = "run_code"
DONE_WHEN, INCLUDE, HISTORY = "done_when", "include", "history"  # sources of text that are no tools


def is_own(spec: ToolSpec | None, *names: str) -> bool:
    """Whether it is one of the loop's own tools, and not a user's of the same name."""
    return spec is not None and spec.name in names and spec.source == "treadle"


class Child(Struct, eq=False):
    """A sub-agent, as its parent knows it."""

    run: str
    agent: str
    seq: int  # where in the parent's journal it was given its task
    call: str = ""  # the latest that took it on
    outcome: str | None = None  # its name, once it has stopped
    task: int = 0  # the parent's `asked` when it stopped
    owed: bool = False  # the same task, given again, goes to it and not to a new child
    effects: dict[str, Effect] = field(default_factory=dict)  # by key
    untrusted: str = ""  # as in `Returned`
    clean: bool = False
    withheld: int = 0  # calls of its plan that it has reported


class Doubt(Struct, frozen=True):
    """An effect that the model could repeat by mistake: its result is unknown, or its child broke off."""

    effect: Effect
    seq: int


class Grant(Struct, frozen=True):
    """Rules that a person allowed with one approval."""

    rules: tuple[str, ...]
    spec: ToolSpec
    reasons: tuple[str, ...]
    by: str


class CallState(Struct):
    """One call of the open batch. `batch.py` decides on it."""

    call: Call
    spec: ToolSpec | None  # the definition that its gating and approval are bound to
    phase: Literal["new", "running", "lost", "parked", "finished"] = "new"
    ruling: Gated | None = None  # the latest, even if it has to be made again
    # A "postponed" call is gated again once no approval in its batch is open, since it cannot start before.
    gating: Literal["due", "postponed", "done"] = "due"
    request: Request | None = None  # open, or settled by `decided`
    decided: Decided | None = None
    awaited: Awaited | None = None
    received: EventReceived | None = None
    unsent: bool = False  # it started, but never reached its server
    repeated: bool = False  # started again after it was lost or parked
    abandoned: bool = False  # a new message took its place
    woken: bool = False  # its sub-agent got mail while it ran
    parked: NotDone | None = None
    children: dict[str, Child] = field(default_factory=dict)
    result: Result | None = None  # as the model is shown it
    fingerprint: int = 0
    inner: bool = False  # a script made it, and gets its result
    proposed: Call | None = None  # as the model wrote it, if `call` is a person's version
    ran_as: Call | None = None  # an attempt that was lost before a person changed the call
    edit_error: str | None = None  # why the gate refused `edit`

    @property
    def edit(self) -> Decision | None:
        return _edit_in(self.decided)

    @property
    def verdict(self) -> Verdict | None:
        return self.ruling.verdict if self.ruling and self.gating != "due" else None

    @property
    def repeats(self) -> Effect | None:
        return self.ruling.repeats if self.ruling else None

    @property
    def repeatable(self) -> bool:
        return self.unsent or (self.spec is not None and self.spec.idempotent)

    @property
    def doubtful(self) -> bool:
        return self.repeats is not None and not self.repeatable

    def start_over(self) -> None:
        """No ruling, request or decision so far counts."""
        self.gating, self.request, self.decided = "due", None, None


class InnerResult(Struct, frozen=True):
    call: Call
    event: CallFinished
    acted: bool  # it ran, and may have changed something


class Script(Struct):
    """A call of `run_code` that has started. With its code, this is all that it takes to run it again.

    An inner call is in the batch only from when there is room for it until its result, so a step costs the
    same however many a script makes.
    """

    slot: CallState
    specs: dict[str, ToolSpec]  # the tools that there were when it began
    began: float
    steps: list[ScriptAdvanced] = field(default_factory=list)
    queued: deque[Call] = field(default_factory=deque)  # made, and not yet in the batch
    open: dict[str, CallState] = field(default_factory=dict)  # in the batch
    results: list[InnerResult] = field(default_factory=list)  # in the order that they came

    @property
    def is_waiting(self) -> bool:
        """It has had every result so far, or any call that it made now would only join the queue."""
        return bool(self.queued or (self.open and self.steps[-1].heard == len(self.results)))


class PeerMessage(Struct, frozen=True):
    """An entry in a flow's thread. The runtime's own have no author."""

    author: str | None
    text: str
    untrusted: str = ""


class Conversation(Struct):
    """What the model is shown. `view.py` and `compaction.py` read it."""

    briefing: str | None = None  # on the budget, after the instructions
    included: dict[str, str] = field(default_factory=dict)  # by file; not the words of the agent's author
    new_workspace: bool = False  # it was made after turns that worked in another, and the model must be told
    loaded: list[str] = field(default_factory=list)  # deferred tools that a result has loaded
    shown: tuple[ToolSpec, ...] = ()
    messages: list[Message] = field(default_factory=list)
    pending: list[User] = field(default_factory=list)  # said while calls were open
    summary: str = ""  # the latest, of the turns that have left
    memo: dict[str, Any] = field(default_factory=dict)
    call_ids: set[str] = field(default_factory=set)
    masked: bool = False  # the model has been shown a mask in a secret's place
    skills: set[str] = field(default_factory=set)  # loaded, or denied
    may_remind: bool = False  # of a skill: the latest message has had neither a hint nor a reply

    reply: Reply | None = None  # the latest, until something is done about it
    flaw: Literal["empty", "call_as_text"] | None = None  # why it is no answer, though the model ended it

    sizes: list[float] = field(default_factory=list)  # estimated tokens of each message
    size: float = 0.0  # the same, of the whole view
    scale: float = 1.0  # how reported usage corrects that estimate
    offset: float = 0.0
    learnt_window: int | None = None
    overflow: bool = False

    adaptations: list[Adaptation] = field(default_factory=list)
    rejected: bool = False  # a rejection or a refusal has ended the run, and no reply has come since


class Budget(Struct):
    """What the current task has used, since limits are for each task. `budget.py` decides on it."""

    # Where the run's totals stood when the task began.
    turns: int = 0
    usage: Usage = NO_USAGE
    elapsed: float = 0.0

    told: Limits | None = None  # the limits as the model knows them
    capped: str | None = None  # a limit that it shares with other runs is spent
    last_usage: Usage = NO_USAGE  # of the latest turn, as a guess at the next
    last_latency: float = 0.0
    warned: int = 0  # how many thresholds the model has been told of
    closing: str | None = None  # the limit that the model was told to sum up for
    summed_up: bool = False
    children: int = 0  # sub-agents started


class AnswerReview(Struct):
    """How far the latest answer has come. `review.py` decides on it."""

    check: Checked | None = None
    request: Request | None = None
    decided: Decided | None = None
    reviewer: str | None = None  # it was escalated to them, and they have not yet approved an answer
    edit_error: str | None = None  # why their corrected answer failed its check

    @property
    def edit(self) -> Decision | None:
        return _edit_in(self.decided)


def _edit_in(decided: Decided | None) -> Decision | None:
    """An approval whose edit has not been taken yet."""
    return decided.decision if decided and decided.decision and decided.decision.is_edit else None


class AnswerFiles(Struct):
    """`runtime/attachments.py` reads it."""

    attached: dict[str, str] = field(default_factory=dict)  # digests by path, for the answer to come
    contents: dict[str, bytes] = field(default_factory=dict)  # by digest, of all that the journal holds


class Attempts(Struct):
    """How the task's calls have gone. `loop_detection.py` and `giving_up.py` decide on it."""

    recent: deque[int] = field(default_factory=lambda: deque(maxlen=32))  # fingerprints of batches
    errors: int = 0  # batches in a row in which nothing worked
    called: set[str] = field(default_factory=set)  # the tools that have given a result
    failed: set[tuple[str, str]] = field(default_factory=set)  # tool and arguments, while all are errors
    stopped_short: bool = False  # a call was denied, or its result is unknown
    nudged: bool = False


class Task(Struct):
    """The work that one message asks for. A message to a run that has ended starts the next."""

    prompt: list[User] = field(default_factory=list)
    answered: bool = False  # the model has replied, in this run and not only in one that it is a fork of
    text: str = ""  # the model's latest words
    continued: bool = False  # `text` is from paused replies, and the next reply adds to it
    strikes: Counter[str] = field(default_factory=Counter)  # replies that would not do, by reason
    attempts: Attempts = field(default_factory=Attempts)
    signal: CallFinished | None = None
    thread: list[PeerMessage] = field(default_factory=list)  # of a flow


class SubAgents(Struct):
    """What a run knows of its sub-agents, and as one, of its parent. `runtime/subagents.py` reads it."""

    children: dict[str, Child] = field(default_factory=dict)  # by run
    by_key: dict[str, Child] = field(default_factory=dict)
    by_work: dict[str, list[Child]] = field(default_factory=dict)
    heard: set[str] = field(default_factory=set)  # the keys of its parent's messages
    asked: int = 0  # how often a person has given it a new task after an answer


class Origins(Struct):
    """Whose text the run has read. `origins.py` and the guard read it."""

    source: str = ""  # of the first untrusted text
    turn: int = 0  # the turns that there had been when it came
    tools: set[str] = field(default_factory=set)  # whose results are untrusted, under any setup so far
    called: dict[str, int] = field(default_factory=dict)  # each tool's first turn with a result
    written: list[str] = field(default_factory=list)  # by its user


class Grants(Struct):
    """What people have allowed for the rest of the run. `grants.py` decides on it."""

    tools: dict[str, tuple[str, ToolSpec]] = field(default_factory=dict)  # by name, each with who allowed it
    rules: list[Grant] = field(default_factory=list)


class Actions(Struct):
    """What the run's calls have done, may have done, or would do. `runtime/repeats.py` decides on it."""

    doubts: dict[str, Doubt] = field(default_factory=dict)  # by key
    effects: dict[str, Effect] = field(default_factory=dict)  # a sub-agent's, with its descendants'
    withheld: list[Withheld] = field(default_factory=list)  # by a dry run


class Jobs(Struct):
    """Commands in the background. `runtime/background.py` ends them."""

    known: dict[int, Job] = field(default_factory=dict)
    lost: list[Job] = field(default_factory=list)  # ended with their driver, and the model has not heard

    def running(self) -> list[Job]:
        return [job for job in self.known.values() if job.running]


class Outage(Struct):
    """Since the run last got anywhere. `runtime/outages.py` decides on it."""

    latest: Deferred
    before: float  # seconds that it had lasted by the latest deferral
    failures: int = 0
    parked: bool = True  # it has not tried again yet

    def length(self, now: float) -> float:
        """Tries are minutes apart, so a longer gap is a jump of the clock, or a time when nothing tried."""
        return self.before + min(max(now - self.latest.at, 0.0), 1800.0)


class State(Struct):
    start: Started
    setup: Setup = Setup()
    specs: dict[str, ToolSpec] = field(default_factory=dict)  # the setup's tools, by name
    seq: int = 1  # events so far
    now: float = 0.0  # when the last one happened
    title: str = ""
    is_fork: bool = False
    deps: DepsGiven | None = None
    trace: str | None = None  # the span that the latest task's work belongs under

    workspace: WorkspaceState | None = None

    turns: int = 0
    elapsed: float = 0.0
    usage: Usage = NO_USAGE  # own and charged
    charged: dict[str, Usage] = field(default_factory=dict)

    task: Task = field(default_factory=Task)
    conversation: Conversation = field(default_factory=Conversation)
    budget: Budget = field(default_factory=Budget)
    batch: dict[str, CallState] = field(default_factory=dict)
    script: Script | None = None  # it runs alone in its batch, so there is at most one
    review: AnswerReview = field(default_factory=AnswerReview)
    files: AnswerFiles = field(default_factory=AnswerFiles)
    subagents: SubAgents = field(default_factory=SubAgents)
    origins: Origins = field(default_factory=Origins)
    grants: Grants = field(default_factory=Grants)
    actions: Actions = field(default_factory=Actions)
    jobs: Jobs = field(default_factory=Jobs)
    received: dict[str, list[str]] = field(default_factory=dict)  # the ids of events, by name

    outage: Outage | None = None
    failure: ModelFailed | None = None
    veto: Vetoed | None = None
    cancelling: bool = False
    outcome: Outcome[Any] | None = None
    prior: Outcome[Any] | None = None  # the last outcome, until the run moves again

    @property
    def run(self) -> str:
        return self.start.run

    @property
    def stopping(self) -> bool:
        """A cancel or a veto is being obeyed, so later mail is for after the stop."""
        return self.cancelling or (self.veto is not None and self.outcome is None)

    @property
    def folder(self) -> OwnedFolder | None:
        own = self.start.own_workspace
        if own is None or self.workspace is None or self.workspace.phase == "removed":
            return None
        return OwnedFolder(folder_of(self.start.workspace, own.depth), own.keep)

    @property
    def idle(self) -> CallState | None:
        """The call that is running, but only waits for its inner calls. It keeps no run from stopping."""
        script = self.script
        return script.slot if script and script.slot.phase == "running" and script.is_waiting else None

    @property
    def working(self) -> bool:
        """Whether a call is at work."""
        idle = self.idle
        return any(slot.phase == "running" and slot is not idle for slot in self.batch.values())

    @property
    def task_is_over(self) -> bool:
        """So that a message would begin the next."""
        return self.prior is not None and not isinstance(self.prior, Waiting)

    @property
    def window(self) -> int | None:
        stated, learnt = self.setup.window, self.conversation.learnt_window
        return min(stated, learnt) if stated and learnt else stated or learnt

    @property
    def requests(self) -> tuple[Request, ...]:
        """This run's own open requests."""
        if self.review.request and not self.review.decided:
            return (self.review.request,)
        return tuple([slot.request for slot in self.batch.values() if slot.request and not slot.decided])

    @property
    def waits(self) -> tuple[Awaited, ...]:
        """What a service has to wake this run for, besides its requests."""
        if self.outcome is not None and not isinstance(self.outcome, Waiting):
            return ()
        waits = [slot.awaited for slot in self.batch.values() if slot.awaited and not slot.received]
        if self.outage is not None and self.outage.parked:
            latest = self.outage.latest
            waits.append(Awaited(until=latest.until, source=latest.source if latest.shared else ""))
        return tuple(waits)


def folder_of(workspace: str, depth: int) -> str:
    """The folder that is named for the run: `work/12` of `work/12/repo`."""
    return str(PurePath(*PurePath(workspace).parts[: -depth or None]))


def last_setup(journal: Sequence[Event]) -> Setup:
    """`fold(journal).setup`, without the work."""
    return next((each.setup for each in reversed(journal) if isinstance(each, Configured)), Setup())


def stopped(state: State, outcome: Outcome[Any]) -> Stopped:
    """The event that ends a driver's work: its outcome, with the run's totals and the text so far."""
    if not isinstance(outcome, Done):
        outcome = replace(outcome, partial=outcome.partial or state.task.text or None)
    totals = {"run": state.run, "agent": state.start.agent, "turns": state.turns, "usage": state.usage}
    return Stopped(
        replace(outcome, **totals, dry_run=state.start.dry_run, withheld=tuple(state.actions.withheld))
    )


def summarise(state: State) -> Summary:
    start = state.start
    return Summary(
        run=start.run,
        agent=start.agent,
        title=state.title,
        ancestors=start.ancestors,
        labels=start.labels,
        created=start.at,
        updated=state.now,
        elapsed=state.elapsed,
        turns=state.turns,
        usage=state.usage,
        outcome=state.outcome,
        requests=state.requests,
        named=start.named,
        deps=state.deps.kind if state.deps else None,
        waits=state.waits,
        folder=state.folder,
        dry_run=start.dry_run,
    )
