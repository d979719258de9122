"""Progress on a terminal: what is settled scrolls away, above a few lines that show what is under way."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.text import Text

from treadle.cli.terminal import keyboard, words
from treadle.cli.terminal.event_lines import GUTTER, name_of
from treadle.cli.terminal.progress import Plain, fraction
from treadle.cli.terminal.styled import Line, Span, block, dim, folded, spans
from treadle.core import events as e
from treadle.core.messages import NO_USAGE
from treadle.core.truncation import shorten
from treadle.runtime.context import Update
from treadle.transcript.projection import Turn

Row = list[Segment]

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_BAR = 20
_BUSY = 5  # calls and bars shown at once


class Terminal(Plain):
    """The moving part is drawn from another thread, so it only reads, and from copies."""

    def __init__(self) -> None:
        self.console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
        super().__init__(self.console.width)
        self.text = ""  # of the root's reply, so far
        self._answer: list[Line] = []  # kept back, since standard output may be about to show it
        self._bars: dict[tuple[str, str | None], e.Progress] = {}
        self.doing, self._usage, self._began = "starting", NO_USAGE, time.monotonic()
        self._shown = ExitStack()

    def __call__(self, update: Update) -> None:
        event = update.event
        if isinstance(event, e.Replied):
            self._usage += event.reply.usage
        if isinstance(event, e.CallFinished | e.CallParked):
            self._bars.pop((update.run, event.call), None)
        elif not isinstance(event, e.Progress):
            self._bars.pop((update.run, None), None)
        if isinstance(event, e.Stopped):
            self._bars = {key: bar for key, bar in self._bars.items() if key[0] != update.run}
        if isinstance(event, e.Stopped) and not update.depth:
            self.stopped(update, event.outcome.name)
        super().__call__(update)

    @contextmanager
    def showing(self) -> Iterator[None]:
        self.doing, self._usage, self._began = "starting", NO_USAGE, time.monotonic()
        self._start()
        try:
            yield
        finally:
            self._shown.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._answer = []  # a review shows it
        self._shown.close()
        since = time.monotonic()
        try:
            with super().paused():
                yield
        finally:
            self._began += time.monotonic() - since
            self._start()

    def draw(self, lines: Iterable[Line]) -> None:
        lines, self._answer = [*self._answer, *lines], []
        if lines:
            self.console.print(Text("\n").join(map(_text, folded(lines, self.console.width))), soft_wrap=True)

    def asking(self, update: Update) -> None:
        super().asking(update)
        if not update.depth:
            self.doing = "waiting for the model"

    def discard_deltas(self, update: Update) -> None:
        if not update.depth:
            self.text = ""

    def delta(self, update: Update, delta: e.Delta) -> None:
        if not update.depth:
            self.doing = "thinking" if delta.thought else "writing"
            self.text += "" if delta.thought else delta.text

    def replied(self, update: Update, turn: Turn, head: list[Line]) -> None:
        self.discard_deltas(update)
        if not update.depth:
            self.doing = "working"
        if update.depth or turn.calls or (turn.reply and turn.reply.stop != "end"):
            super().replied(update, turn, head)
        else:
            self.say(update, head)
            self._answer = self.formatters[update.run].text(turn)

    def stopped(self, update: Update, outcome: str) -> None:
        cut_short, self.text = block(self.text, lead=GUTTER), ""
        if outcome in ("done", "waiting"):
            self._answer = []
        self.draw(cut_short)

    def progress(self, update: Update, progress: e.Progress) -> None:
        self._bars[update.run, progress.call] = progress

    def streaming(self, room: int) -> list[Row]:
        """The end of the reply that is arriving, in at most `room` rows."""
        lines = block(self.text[-room * self.console.width :], lead=GUTTER)
        return [self._row(line) for line in list(folded(lines, self.console.width))[-room:]]

    def _start(self) -> None:
        self._shown.enter_context(keyboard.without_echo())
        live = Live(console=self.console, get_renderable=self._moving, transient=True, refresh_per_second=12)
        self._shown.enter_context(live)

    def _moving(self) -> RenderableType:
        busy = self._busy()
        if len(busy) > _BUSY:
            busy[_BUSY - 1 :] = [[dim(f"  … and {len(busy) - _BUSY + 1} more")]]
        elapsed = time.monotonic() - self._began
        spent = words.count(self._usage.tokens, "token") if self._usage.tokens else ""
        facts = words.dotted(self.doing, spent, words.money(self._usage.cost), words.span_of(elapsed))
        status = [Span(_SPINNER[int(elapsed * 12) % len(_SPINNER)], "cyan"), dim(f" {facts}")]
        rows = self.streaming(max(1, self.console.height - len(busy) - 3))
        return SegmentLines([*rows, *map(self._row, [*busy, status])], new_lines=True)

    def _busy(self) -> list[Line]:
        bars, now = dict(self._bars), time.time()
        calls: list[Line] = []
        for run, formatter in list(self.formatters.items()):
            for id, entry in list(formatter.projection.running.items()):
                if (since := entry.running_since) is not None:
                    news = _bar(bars.pop((run, id))) if (run, id) in bars else []
                    calls.append([dim(f"  … {name_of(entry)} · {words.span_of(now - since)} "), *news])
        # The rest is the run's own progress, and that of background jobs, whose calls have ended.
        return [*([dim("  "), *_bar(bar)] for bar in bars.values()), *calls]

    def _row(self, line: Line) -> Row:
        text = _text(line)
        text.expand_tabs()
        text.truncate(self.console.width, overflow="ellipsis")
        return list(text.render(self.console))


def _bar(progress: e.Progress) -> list[Span]:
    message = Span(shorten(progress.message, 200))
    if (share := fraction(progress)) is None:
        return [message]
    full = round(share * _BAR)
    return [Span("━" * full, "cyan"), dim("─" * (_BAR - full)), dim(f" {share:4.0%} "), message]


def _text(line: Line) -> Text:
    return Text.assemble(*spans(line))
