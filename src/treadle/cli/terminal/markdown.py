"""A chat on a terminal: replies as Markdown, drawn as they arrive."""

import time
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.markdown import Heading, Markdown
from rich.segment import Segment, SegmentLines

from treadle.cli.terminal.live import Row, Terminal
from treadle.cli.terminal.styled import Line
from treadle.core import events as e
from treadle.runtime.context import Update
from treadle.transcript.projection import Turn
from treadle.util.words import safe, safe_lines

# With HTML on, a reply that mentions List<T> would lose it.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


class _Heading(Heading):
    LEVEL_ALIGN: ClassVar = dict.fromkeys(Heading.LEVEL_ALIGN, "left")


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {"heading_open": _Heading}


class ChatTerminal(Terminal):
    """Each block of a reply is printed for good once the next has begun, so a long one scrolls."""

    def __init__(self) -> None:
        super().__init__()
        self._printed = 0  # characters of this reply
        self._looked = 0.0

    def run_heading(self, update: Update) -> list[Line]:
        return super().run_heading(update) if update.depth else []

    def discard_deltas(self, update: Update) -> None:
        super().discard_deltas(update)
        if not update.depth:
            self._printed = 0

    def delta(self, update: Update, delta: e.Delta) -> None:
        super().delta(update, delta)
        if not update.depth and "\n" in self.text and time.monotonic() - self._looked > 0.1:
            settled = self.text[: _last_block(self.text)]
            self.text, self._printed = self.text[len(settled) :], self._printed + len(settled)
            self.print(settled)
            self._looked = time.monotonic()

    def replied(self, update: Update, turn: Turn, head: list[Line]) -> None:
        if update.depth:
            super().replied(update, turn, head)
            return
        rest = self.text if self._printed else turn.text
        self.discard_deltas(update)
        self.doing = "working"
        self.print(rest)
        self.say(update, self.formatters[update.run].actions(turn))

    def stopped(self, update: Update, outcome: str) -> None:
        cut_short = self.text
        self.discard_deltas(update)
        self.print(cut_short)

    def streaming(self, room: int) -> list[Row]:
        return [[], *self._rows(self.text), []][-room:] if self.text.strip() else [[]]

    def print(self, text: str) -> None:
        if text.strip():
            self.console.print(SegmentLines([[], *self._rows(text)], new_lines=True))

    def _rows(self, text: str) -> list[Row]:
        """Links show their address. Entities may spell anything, so the result is made safe again."""
        markdown = _Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _PARSER.parse(safe_lines(text))
        rendered = self.console.render_lines(markdown, pad=False)
        rows = [[Segment(safe(part.text), part.style) for part in row] for row in rendered]
        filled = [number for number, row in enumerate(rows) if any(part.text.strip() for part in row)]
        return rows[filled[0] : filled[-1] + 1] if filled else []


def _last_block(text: str) -> int:
    """Where the last top-level block begins. Only whole lines can tell."""
    lines = text.split("\n")[:-1]
    tokens = _PARSER.parse("\n".join(map(safe, lines)))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    return sum(len(line) + 1 for line in lines[: starts[-1]]) if starts else 0
