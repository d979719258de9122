"""What a run did, laid out for assertions."""

import math
from typing import Any, Literal

import msgspec
from msgspec import Struct

from treadle.core.apply import begin, fold
from treadle.core.messages import Status, text_of
from treadle.core.outcomes import Done, Outcome
from treadle.core.truncation import shorten
from treadle.replay import export
from treadle.replay.compare import describe_outcome
from treadle.replay.export import FilePath, Journals
from treadle.runtime.blocking import block_on
from treadle.runtime.launch import Location
from treadle.transcript.projection import CallEntry, Turn, project

_ANY: Any = object()


class TracedCall(Struct):
    """A call that the model made."""

    agent: str
    tool: str
    arguments: dict[str, Any]
    ran: bool = False  # its tool was started
    status: Status | None = None  # None while it has no result
    result: str = ""
    blocked: bool = False  # it ran, and middleware put `status` and `result` in the place of its own
    instead: Literal["withheld", "canned"] | None = None  # of running, in a dry run or an eval
    needs_approval: bool = False

    def __str__(self) -> str:
        arguments = shorten(msgspec.json.encode(self.arguments).decode(), 200)
        note = ", result withheld" if self.blocked else "" if self.ran else ", never ran"
        how = self.instead or f"{self.status or 'no result'}{note}"
        return f"{self.tool} {arguments} ({how})"


class Trace(Struct, frozen=True):
    outcome: Outcome[Any] | None
    calls: list[TracedCall]  # in the order they were made, with those of sub-agents

    @staticmethod
    def of(source: Outcome[Any] | FilePath, *, store: Location = None) -> "Trace":
        """The trace of the run with this outcome or id, or of an exported file."""
        if isinstance(source, Struct):
            return traced(block_on(export.load(source.run, store)), source)
        return traced(block_on(export.load(source, store)))

    def assert_done(self, output: Any = _ANY) -> None:
        __tracebackhide__ = True
        if not isinstance(self.outcome, Done) or (output is not _ANY and self.outcome.output != output):
            raise self._failure("done" if output is _ANY else f"done with {output!r}")

    def assert_outcome(self, name: str, reason: str | None = None) -> None:
        """By the words of the command line: `assert_outcome("limit", "turns")`."""
        __tracebackhide__ = True
        found = self.outcome
        if found is None or found.name != name or reason not in (None, getattr(found, "reason", None)):
            raise self._failure(f"{name} ({reason})" if reason else name)

    def assert_called(self, tool: str, /, **arguments: Any) -> TracedCall:
        """The tool ran, with at least these arguments. Returns the first such call."""
        __tracebackhide__ = True
        if (found := self._ran(tool, arguments)) is None:
            raise self._failure(f"a call of {tool} {arguments or ''}".strip())
        return found

    def assert_not_called(self, tool: str, /, **arguments: Any) -> None:
        """The tool never ran with these arguments. The model may have asked for it."""
        __tracebackhide__ = True
        if self._ran(tool, arguments) is not None:
            raise self._failure(f"no call of {tool} {arguments or ''}".strip())

    def assert_calls(self, *tools: str) -> None:
        """Exactly these tools ran, in this order."""
        __tracebackhide__ = True
        if [call.tool for call in self.calls if call.ran] != list(tools):
            raise self._failure(f"calls of {', '.join(tools) or 'no tool'}")

    def _ran(self, tool: str, arguments: dict[str, Any]) -> TracedCall | None:
        ran = (call for call in self.calls if call.ran and call.tool == tool)
        return next((call for call in ran if arguments.items() <= call.arguments.items()), None)

    def _failure(self, expected: str) -> AssertionError:
        outcome = shorten(describe_outcome(self.outcome), 500) if self.outcome else "none yet"
        calls = "".join(f"\n  {call}" for call in self.calls) or " none"
        return AssertionError(f"Expected {expected}.\nOutcome: {outcome}\nCalls:{calls}")


def traced(journals: Journals, outcome: Outcome[Any] | None = None) -> Trace:
    calls = [_traced_call(call, agent) for call, agent in calls_of(journals)]
    return Trace(outcome or fold(export.root(journals)).outcome, calls)


def calls_of(journals: Journals, since: float = -math.inf) -> list[tuple[CallEntry, str]]:
    """Those of a whole tree in the order they were made, each with its agent's name."""
    turns = [
        (entry, begin(journal[0]).start.agent)
        for journal in journals.values()
        for entry in project(journal)
        if isinstance(entry, Turn) and entry.at >= since
    ]
    turns.sort(key=lambda each: each[0].at)
    return [(call, agent) for turn, agent in turns for call in turn.all_calls]


def _traced_call(entry: CallEntry, agent: str) -> TracedCall:
    call, result = TracedCall(agent, entry.call.tool, entry.arguments or {}, entry.ran), entry.result
    call.needs_approval = entry.ruling is not None and entry.ruling.verdict == "ask"
    if result is not None:
        call.ran |= result.status == "ok" and not result.instead  # a question is answered, and not started
        call.status, call.blocked, call.instead = result.status, result.blocked, result.instead
        call.result = text_of(result.content) + result.addendum
    return call
