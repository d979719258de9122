"""A journal that is already written. The driver works as ever, and what it records is held against it.

The state only ever takes recorded events, so no clock or id can drift. A recorded event is one of three:

- the driver's *own*, which it has to come up with again;
- *mail*, in a wide sense: what reached it between steps, from a person, the clock or another run.
  Making room and pointing out a skill are mail too, since they hang on words that may be redacted;
- *background*, which happened while it was waiting: a note, a charge, the end of a running call.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NoReturn

from msgspec.structs import replace

from treadle.core import events as e
from treadle.core.apply import apply, fold
from treadle.core.decide import decide
from treadle.core.errors import Suspended
from treadle.core.ports.store import Mail
from treadle.core.steps import Join
from treadle.replay import compare
from treadle.replay.playback import Playback
from treadle.replay.report import Difference, Diverged
from treadle.runtime.context import TreeContext
from treadle.runtime.journal import Journal

_Ending = e.CallFinished | e.CallParked

_MAIL = (
    e.Configured,
    e.Said,
    e.Imported,
    e.Decided,
    e.CancelRequested,
    e.Woken,
    e.Capped,
    e.Vetoed,
    e.Withdrawn,
    e.EventReceived,
    e.ModelFailed,
    e.Included,
    e.Cleared,
    e.Compacted,
)
_RULINGS = (e.Gated, e.CallFinished)
_ASIDES = (
    e.Noted,
    e.Charged,
    e.Dispatched,
    e.Returned,
    e.DepsGiven,
    e.Deferred,
    e.ScriptAdvanced,
    e.Attached,
)
_CONSULTED = (e.Replied, e.SummedUp, e.Checked)
# The reasons of outcomes that are mail: tools did not start, no room was left, or the service stepped in.
_FROM_OUTSIDE = (
    "tool_source",
    "context_full",
    "admission",
    "config",
    "internal",
    "crash_loop",
    "prepare",
    "instructions",
    "workspace",
)

_NOT_THE_AGENT = (
    "Your agent is not the cause: Treadle's loop takes another step here. Either another version of Treadle "
    "made this recording, or it was edited or redacted. Record it again."
)
OWN_WORDS = (
    "Some of these words may be Treadle's own. If only they differ, and you have upgraded Treadle since "
    "the recording, record it again."
)


class _Role(Enum):
    OWN = auto()
    MAIL = auto()
    BACKGROUND = auto()


class Cursor(Journal):
    def __init__(self, tree: TreeContext, events: Sequence[e.Event], playback: Playback) -> None:
        # What a fork inherited was another run's doing.
        self.first = 1 + max((at for at, each in enumerate(events) if isinstance(each, e.Forked)), default=0)
        super().__init__(tree, fold(events[: self.first]), None, [])
        self.events, self._playback = events, playback
        self.on_setup: Callable[[], None] = lambda: None
        roles, self._endings = _roles(events)
        self._next_own, self._past_background = _next(roles, _Role.OWN), _next(roles, _Role.OWN, _Role.MAIL)
        self._handovers = {len(events), *(at for at, each in enumerate(events) if type(each) is e.Resumed)}
        self._awaited: dict[str, _Ending | None] = {}  # calls that the driver started and has not ended
        self._setup: object = None
        self._held = True
        self._play(self.first)

    @property
    def held(self) -> bool:
        return self._held

    def next_driver(self) -> bool:
        """Make ready for the next recorded driver. False if there is none."""
        while self.state.outcome is not None and isinstance(self._at(self.state.seq), e.Noted | e.Compacted):
            self._play(self.state.seq + 1)
        upcoming = self._at(self.state.seq)
        self._held, self.stored, self._awaited = True, isinstance(upcoming, e.Resumed), {}
        self.mail = [Mail(-1, e.Said(()))]  # whatever its outcome, the recording says that the run went on
        return upcoming is not None

    def upcoming(self) -> e.Event | None:
        """What the recorded driver did next."""
        return self._at(self._past_background[self.state.seq])

    def ending(self, call: str) -> _Ending | None:
        """How this attempt at a call ended. None if it was lost."""
        return self._awaited.get(call)

    async def take_mail(self, screen: object) -> None:
        self.mail, state = [], self.state
        if (end := self._next_own[state.seq]) > state.seq:
            self._deliver(end)
        if state.setup.tools and state.setup is not self._setup:  # one with no tools never got going
            self._setup = state.setup
            self.on_setup()
        self._stop_if_over()

    def _deliver(self, end: int) -> None:
        """All at once or not yet, so that the driver decides on what the recorded one saw."""
        start = self.state.seq
        if isinstance(self._at(end), _CONSULTED):  # the driver had decided before these notes came
            while end > start and isinstance(self.events[end - 1], e.Noted):
                end -= 1
        if not any(
            isinstance(each, _Ending) and each.call in self._awaited for each in self.events[start:end]
        ):
            self._play(end)

    def record(self, event: e.Event) -> None:
        if isinstance(event, _ASIDES):
            return
        if isinstance(event, _Ending) and event.call in self._awaited:
            recorded = self._awaited.pop(event.call)
            if isinstance(recorded, e.CallFinished) and not self._playback.same(
                _result(recorded), _result(event)
            ):
                spec = self.state.batch[event.call].spec
                if spec is not None and spec.source == "builtin":
                    self._playback.note(OWN_WORDS)
                self._playback.find(compare.of_events(recorded, event, self.state), self.state)
            return
        state, ruling = self.state, isinstance(event, _RULINGS)
        if (due := (self._next_own if ruling else self._past_background)[state.seq]) > state.seq:
            self._play(due)
        if ruling and state.cancelling:  # it cut the gating short
            return
        if not isinstance(event, e.Resumed):
            self._stop_if_over()
        position = state.seq
        if not self._agree(own := self.events[position], event):
            # The state is the recorded one, so today's agent has a say only in rulings and checks.
            judged = any(isinstance(own, kind) and isinstance(event, kind) for kind in (_RULINGS, e.Checked))
            if not judged and not isinstance(event, e.ModelFailed):
                self._playback.note(_NOT_THE_AGENT)
            self.diverge(compare.of_events(own, event, state))
        if isinstance(event, e.CallStarted):
            self._awaited[event.call] = self._endings.get(position)
        self._play(position + 1)

    async def commit(self, *, sync: bool = False, release: bool = False, fetch: bool = False) -> None:
        self._held = not release
        if self.state.batch and not self._awaited and isinstance(decide(self.state), Join):
            self.diverge(
                compare.of_events(self.events[self.state.seq], "a wait that nothing ends", self.state)
            )

    def diverge(self, difference: Difference) -> NoReturn:
        self._playback.find(difference, self.state)
        raise Diverged

    def _agree(self, recorded: e.Event, today: e.Event) -> bool:
        if type(recorded) is not type(today):
            return False
        alike = replace(today, at=recorded.at) == recorded
        return alike or self._playback.same(compare.key(recorded), compare.key(today))

    def _stop_if_over(self) -> None:
        """Where the recorded driver died, or was stopped from outside, this one leaves."""
        if self._playback.difference is not None:
            raise Diverged
        if self.state.seq in self._handovers or self.state.outcome is not None:
            raise Suspended(self.state.run)

    def _at(self, position: int) -> e.Event | None:
        return self.events[position] if position < len(self.events) else None

    def _play(self, end: int) -> None:
        while self.state.seq < end:
            apply(self.state, self.events[self.state.seq])


def _result(event: _Ending) -> _Ending:
    """Without what the journal adds to it."""
    if isinstance(event, e.CallParked):
        return event
    return e.CallFinished(event.call, event.content, event.status, event.loads, event.signal)


def _roles(events: Sequence[e.Event]) -> tuple[list[_Role], dict[int, _Ending]]:
    """Each event's role, and by the position of its start, how each attempt at a call ended."""
    roles, endings, running, gated = [], {}, dict[str, int](), dict[str, e.Gated]()
    for position, event in enumerate(events):
        role = _Role.MAIL if _is_mail(event) else _Role.OWN
        if isinstance(event, e.Gated):
            # The same ruling again, but as a repeat: another call was lost meanwhile, perhaps by another run.
            before, gated[event.call] = gated.get(event.call), event
            role = _Role.MAIL if before and event.repeats and not before.repeats else role
        elif isinstance(event, e.CallStarted):
            running[event.call] = position
        elif isinstance(event, e.Resumed):
            running.clear()
            gated.clear()
        elif isinstance(event, _Ending) and event.call in running:
            role, endings[running.pop(event.call)] = _Role.BACKGROUND, event
        elif isinstance(event, _ASIDES):
            role = _Role.BACKGROUND
        roles.append(role)
    return roles, endings


def _next(roles: Sequence[_Role], *wanted: _Role) -> list[int]:
    """For each position, the first one from there on with such a role, or else the end."""
    found = [len(roles)] * (len(roles) + 1)
    for position in reversed(range(len(roles))):
        found[position] = position if roles[position] in wanted else found[position + 1]
    return found


def _is_mail(event: e.Event) -> bool:
    if isinstance(event, e.Stopped):
        return getattr(event.outcome, "reason", None) in _FROM_OUTSIDE
    return (
        event.topic in ("shared", "earlier", "skill")
        if isinstance(event, e.Noticed)
        else isinstance(event, _MAIL)
    )
