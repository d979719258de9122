"""A run's events as lines: briefly while it runs, and at length in a transcript."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from treadle.cli.terminal import words
from treadle.cli.terminal.styled import Line, Span, Style, block, dim
from treadle.core import edits
from treadle.core import events as e
from treadle.core.outcomes import Decision
from treadle.core.state import RUN_CODE
from treadle.core.truncation import shorten
from treadle.transcript.notices import heading_of
from treadle.transcript.projection import (
    CallEntry,
    Ending,
    Entry,
    InnerCalls,
    Message,
    Notice,
    Projection,
    Turn,
    text_in,
)
from treadle.util.words import STOPS

GUTTER = (dim("  │ "),)
_EXCERPT = 2000  # characters of a result in a transcript

_TONES: dict[str, Style] = {"quiet": "dim", "waiting": "yellow", "failed": "red"}


class EventFormatter:
    """One for each run. It must be given every event, for its projection."""

    def __init__(self, columns: int | None, *, full: bool = False) -> None:
        """A call or a result gets one line of `columns`. None is for a transcript, which says more."""
        self.projection = Projection()
        self._columns, self._full = columns, full
        self._whole = columns is None
        self._mid_task = False  # a message from now on was not typed by whoever watches
        self._begun = False  # until then, a service that takes the run from its queue resumes nothing

    def add(self, event: e.Event) -> tuple[Entry | CallEntry | InnerCalls | None, list[Line]]:
        """The event's entry, and its lines. A turn gets only its heading: see `text` and `actions`."""
        entry = self.projection.add(event)
        if isinstance(event, e.Replied | e.Resumed | e.Stopped):
            self._mid_task = isinstance(event, e.Replied)
        lines = self._lines(entry, event)
        self._begun |= isinstance(
            event, e.Resumed | e.Replied | e.Delegated | e.Deferred | e.Stopped | e.Forked
        )
        return entry, lines

    def text(self, turn: Turn) -> list[Line]:
        return [*block(turn.thought if self._whole else "", "dim", GUTTER), *block(turn.text, lead=GUTTER)]

    def actions(self, turn: Turn) -> list[Line]:
        if (reply := turn.reply) and reply.stop in STOPS:
            word = f" ({reply.raw_stop})" if reply.stop == "unknown" and reply.raw_stop else ""
            return _note(f"{STOPS[reply.stop]}{word}", "yellow")
        return [line for call in turn.calls for line in self._call_or_script(call)]

    def _lines(self, entry: Entry | CallEntry | InnerCalls | None, event: e.Event) -> list[Line]:
        match entry, event:
            case Turn(turn=number, seconds=seconds), e.Replied(reply):
                took = words.dotted(words.tokens(reply.usage), words.span_of(seconds))
                return [[Span(f"turn {number}", "bold"), dim(f" · {took}")]]
            case InnerCalls(calls), _:
                return [self._call(call) for call in calls]
            case CallEntry() as call, e.CallFinished() as result:
                told = result.addendum.strip()
                return [*self._result(call, result), *(self._under("Told the model", told) if told else ())]
            case CallEntry() as call, e.Gated(_, verdict, by, edit=None) if (
                self._whole and verdict != "allow"
            ):
                return _note(f"{name_of(call)}: {verdict}, by {by}")
            case Message(), _ if self._whole or self._mid_task:
                return block(self._fit(text_in(event), 2), "bold", [Span("> ", "cyan")])
            case Notice(), _ if self._whole or _is_news(event):
                return self._notice(event)
            case CallEntry(), e.Requested() | e.Decided() if self._whole or _is_news(event):
                return self._notice(event)
        return []

    def _call_or_script(self, entry: CallEntry) -> list[Line]:
        code = (entry.arguments or {}).get("code") if self._whole and entry.call.tool == RUN_CODE else None
        if not isinstance(code, str):
            return [self._call(entry)]
        return [[Span(f"  → {RUN_CODE}", "cyan")], *block(code.strip("\n"), lead=[dim("    │ ")])]

    def _call(self, entry: CallEntry) -> Line:
        head, given = f"{_indent(entry)}→ {shorten(entry.call.tool, 64)}", entry.arguments
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in (given or {}).items())
        arguments = entry.call.arguments if given is None else ", ".join(pairs)
        return [Span(head, "cyan"), f"({self._fit(arguments, len(head) + 2)})"]

    def _result(self, call: CallEntry, event: e.CallFinished) -> list[Line]:
        style: Style = "green" if event.status == "ok" else "red" if event.status == "error" else "yellow"
        status = "" if event.status == "ok" else f" {event.status}"
        status = " ran, result withheld" if event.blocked else status
        if event.instead:
            style, status = "yellow", f"{status} {event.instead}"
        head = Span(f"{_indent(call)}← {shorten(name_of(call), 64)}{status}: ", style)
        text = words.content(event.content).strip("\n")
        took = words.span_of(call.last_seconds) if call.last_seconds >= 0.1 else ""
        if self._whole and ("\n" in text or len(text) > 100):
            shown = text if self._full else text[:_EXCERPT]
            rest = f"… {words.count(len(text) - len(shown), 'more character')}; --full shows them"
            lead = [dim("    │ ")]
            return [[head, dim(took)], *block(shown, lead=lead), *block(rest * (shown != text), "dim", lead)]
        size = words.count(len(text), "character") if len(text) > 200 else ""
        notes = words.dotted(size, took)
        tail = f" · {notes}" if notes else ""
        return [[head, self._fit(text, len(head.text) + len(tail)), dim(tail)]]

    def _notice(self, event: e.Event) -> list[Line]:
        if (heading := heading_of(event, words.exact_moment)) is None:  # the run was resumed
            return [[dim(f"resumed {words.moment(event.at)}")]] if self._begun else []
        match event:
            case e.Noted(topic, text):
                return _note(f"{topic}: {text}", _TONES[heading.tone])
            case e.Requested(request) if not request.edit_error:
                return _note(f"{request.kind} {request.id}: {shorten(request.text, 200)}", "yellow")
            case e.Decided(request, decision):
                return self._under(f"request {request}", heading.text) + self._edit(decision)
            case e.Forked(run, turn):
                return _note(f"Forked from run {run} at turn {turn}.")
            case e.Imported() | e.Included() | e.Vetoed():  # a veto's text is in the outcome that follows
                shown = text_in(event) if self._full else ""
                return _note(f"{heading.text}.", _TONES[heading.tone]) + block(shown, "dim", GUTTER)
        return self._under(heading.text, text_in(event), _TONES[heading.tone])

    def _under(self, heading: str, text: str, style: Style = "dim") -> list[Line]:
        return _note(f"{heading}: {self._fit(text, len(heading) + 6)}" if text else f"{heading}.", style)

    def _edit(self, decision: Decision | None) -> list[Line]:
        if decision is None or not decision.is_edit:
            return []
        return self._under("edited", decision.answer or edits.described(decision))

    def _fit(self, text: str, used: int) -> str:
        return text if self._columns is None else shorten(text, max(20, self._columns - used))


def transcript(journal: Sequence[e.Event], full: bool = False, part: slice = slice(None)) -> Iterator[Line]:
    formatter, shown = EventFormatter(None, full=full), range(len(journal))[part]
    repeated = set() if full else _repeated_tries(journal)
    for position, event in enumerate(journal):
        entry, lines = formatter.add(event)
        if isinstance(entry, Turn) and entry.reply is not None:
            lines += [*formatter.text(entry), *formatter.actions(entry)]
        elif isinstance(entry, Message):
            lines = [[], *lines, []]
        elif isinstance(entry, Ending) and position < len(journal) - 1:
            lines = [[words.status(entry.outcome)]]
        if position in repeated:
            lines = [] if position - 1 in repeated else [[dim("  … more such tries; --full shows them")]]
        if position in shown:
            yield from lines


def _repeated_tries(journal: Sequence[e.Event]) -> set[int]:
    """The positions between the first and the last of tries that met one fault. A night has hundreds."""
    steps = [(at, each) for at, each in enumerate(journal) if not isinstance(each, e.Resumed | e.Woken)]
    repeated: set[int] = set()
    for fault, group in groupby(steps, lambda step: isinstance(step[1], e.Deferred) and step[1].detail):
        if fault and len(tries := [at for at, _ in group]) > 2:
            repeated.update(range(tries[0] + 1, tries[-2] + 1))
    return repeated


def name_of(entry: CallEntry) -> str:
    """A step of a pipeline or of peers goes by its agent's name."""
    agent = (entry.arguments or {}).get("agent") if entry.is_step else None
    return agent or entry.call.tool or entry.call.id


def _indent(entry: CallEntry) -> str:
    return "    " if entry.made_seq else "  "


def _is_news(event: e.Event) -> bool:
    """False for what someone who watches the run knows already, or reads in its outcome."""
    match event:
        case e.Noted(topic):
            return topic == "warning"
        case e.ModelFailed(fault):
            return fault == "overflow"
        case e.Requested(request):
            return bool(request.edit_error)
    return not isinstance(event, e.Imported | e.SummedUp | e.CancelRequested | e.Resumed)


def _note(text: str, style: Style = "dim") -> list[Line]:
    return block(text, style, [Span("  ! " if style != "dim" else "  · ", style)])
