"""What a tree of runs is doing, on standard error. This is the plain form, for logs and pipes."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from treadle.cli.terminal import output, words
from treadle.cli.terminal.event_lines import GUTTER, EventFormatter
from treadle.cli.terminal.styled import Line, Span, block, dim, render
from treadle.core import events as e
from treadle.runtime.context import Update
from treadle.transcript.projection import Turn
from treadle.util.words import safe

_REPEAT = 5.0  # seconds


class Quiet:
    """Shows warnings alone. Every display is a `Watch`."""

    def __call__(self, update: Update) -> None:
        if isinstance(event := update.event, e.Noted) and event.topic == "warning":
            output.warn(event.text)

    def load_history(self, journals: Mapping[str, Sequence[e.Event]]) -> None:
        """Learn what happened before, without showing it."""

    @contextmanager
    def showing(self) -> Iterator[None]:
        yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the screen to a question."""
        yield


class Plain(Quiet):
    def __init__(self, columns: int = 200) -> None:
        self.formatters: defaultdict[str, EventFormatter] = defaultdict(lambda: EventFormatter(columns))
        self._introduced: set[str] = set()
        self._asked: dict[str, int] = {}  # each run's latest turn. A limit's summary is not one.
        self._held: list[Line] | None = None
        self._streamed = self._mid_line = False
        self._told: dict[tuple[str, str | None], tuple[str, float]] = {}

    def __call__(self, update: Update) -> None:
        match event := update.event:
            case e.Asking(turn):
                self._asked[update.run] = turn
                self.asking(update)
            case e.Delta():
                self.delta(update, event)
            case e.Progress():
                self.progress(update, event)
            case e.Retrying(message, delay):
                self.discard_deltas(update)
                again = f" Retrying in {words.span_of(delay)}." if delay else ""
                self.say(update, block(f"{message}{again}", "yellow", [Span("  ! ", "yellow")]))
            case _:
                entry, lines = self.formatters[update.run].add(event)
                if isinstance(entry, Turn) and entry.reply is not None:
                    self.replied(update, entry, lines)
                    return
                if isinstance(event, e.Vetoed) and event.subject == "reply":
                    self.discard_deltas(update)
                self.say(update, [*self.run_heading(update), *lines])

    def load_history(self, journals: Mapping[str, Sequence[e.Event]]) -> None:
        for run, events in journals.items():
            for event in events:
                self.formatters[run].add(event)

    @contextmanager
    def showing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._end_line()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._end_line()
        held = self._held = []
        try:
            yield
        finally:
            self._held = None
            self.draw(held)

    def say(self, update: Update, lines: Sequence[Line]) -> None:
        if update.depth:
            label = Span(f"{'  ' * update.depth}[{update.agent} {update.run[:4]}] ", "dim")
            lines = [[label, *line] for line in lines]
        if self._held is not None:
            self._held += lines
        elif lines:
            self.draw(lines)

    def draw(self, lines: Iterable[Line]) -> None:
        self._end_line()
        output.tell_lines(lines)

    def asking(self, update: Update) -> None:
        self.discard_deltas(update)

    def discard_deltas(self, update: Update) -> None:
        """What has streamed so far is not part of the next reply."""
        if not update.depth:
            self._streamed = False

    def delta(self, update: Update, delta: e.Delta) -> None:
        """Only the root's text streams, since sub-agents would talk over each other."""
        if update.depth or delta.thought or not (self._streamed or delta.text.strip()):
            return
        if not self._streamed:
            turn = self.formatters[update.run].projection.turns + 1
            self.say(update, [[f"turn {turn}" if self._asked.get(update.run) == turn else "summary"]])
            self._streamed = True
        for position, piece in enumerate(delta.text.replace("\r\n", "\n").split("\n")):
            if position:
                output.tell_raw("\n" if self._mid_line else f"{render(GUTTER, False)}\n")
                self._mid_line = False
            if piece:
                output.tell_raw(f"{'' if self._mid_line else render(GUTTER, False)}{safe(piece)}")
                self._mid_line = True

    def replied(self, update: Update, turn: Turn, head: list[Line]) -> None:
        formatter = self.formatters[update.run]
        if self._streamed and not update.depth:
            self.say(update, [[" ", *head[0][1:]], *formatter.actions(turn)])
        else:
            self.say(update, [*head, *formatter.text(turn), *formatter.actions(turn)])
        self.discard_deltas(update)

    def progress(self, update: Update, progress: e.Progress) -> None:
        """The same message is repeated only now and then, so that a download does not flood a log."""
        message, at = self._told.get(key := (update.run, progress.call), ("", 0.0))
        if progress.message != message or time.monotonic() - at > _REPEAT:
            self._told[key] = progress.message, time.monotonic()
            percent = "" if (share := fraction(progress)) is None else f" {share:.0%}"
            self.say(update, [[dim(f"  · {progress.message}{percent}")]])

    def run_heading(self, update: Update) -> list[Line]:
        match update.event:
            case e.Configured(setup) if update.run not in self._introduced:
                self._introduced.add(update.run)
                agent = "" if update.depth else update.agent  # a child's lines are labelled with it
                return [[dim(words.dotted(f"run {update.run}", agent, *setup.models))]]
            case e.Resumed() if not update.depth and update.run not in self._introduced:
                self._introduced.add(update.run)
                return [[dim(words.dotted(f"run {update.run}", update.agent, "resumed"))]]
            case e.Stopped(outcome) if update.depth:
                spent = words.dotted(words.turns(outcome.turns), words.tokens(outcome.usage))
                return [[words.status(outcome), dim(f" · {spent}")]]
        return []

    def _end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            output.tell_raw("\n")


def fraction(progress: e.Progress) -> float | None:
    if progress.done is None or not progress.total:
        return None
    return min(1.0, max(0.0, progress.done / progress.total))
