"""Lines of styled text. All that is drawn passes through `safe`, so no text can steer a terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple
from unicodedata import combining, east_asian_width

from treadle.util.words import safe

Style = Literal["", "bold", "dim", "red", "green", "yellow", "cyan"]


class Span(NamedTuple):
    text: str
    style: Style = ""


Line = Sequence[Span | str]

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def spans(line: Line) -> list[Span]:
    return [Span(safe(each)) if isinstance(each, str) else Span(safe(each.text), each.style) for each in line]


def render(line: Line, colour: bool) -> str:
    return "".join(
        f"\x1b[{_CODES[style]}m{text}\x1b[0m" if colour and style and text else text
        for text, style in spans(line)
    )


def dim(text: str) -> Span:
    return Span(text, "dim")


def block(text: str, style: Style = "", lead: Line = ()) -> list[Line]:
    """Text of several lines. Each starts with `lead`, so that none can pass for a line of ours."""
    lines = text.replace("\r\n", "\n").strip("\n").split("\n") if text.strip() else []
    return [[*lead, Span(line, style)] for line in lines]


def folded(lines: Iterable[Line], columns: int) -> Iterator[Line]:
    """A long line behind a gutter goes on behind that gutter. Nothing is dropped, not even a space."""
    for line in lines:
        *lead, last = spans(line) or [Span("")]
        room = columns - sum(width(span.text) for span in lead)
        if room < 20 or len(last.text) <= room or not any("│" in span.text for span in lead):
            yield line
            continue
        under = [Span(re.sub("[^│]", " ", span.text), span.style) for span in lead]
        for position, piece in enumerate(
            re.findall(rf".{{1,{room}}}\Z|.{{1,{room - 1}}} |.{{{room}}}", last.text)
        ):
            yield [*(under if position else lead), Span(piece, last.style)]


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(each) else 2 if east_asian_width(each) in "WF" else 1 for each in text)


def table(heads: Sequence[str], rows: Iterable[Line]) -> list[Line]:
    """A column whose head starts with '>' is set to the right."""
    cells = [[dim(head.lstrip(">")) for head in heads], *map(spans, rows)]
    widths = [max(width(cell.text) for cell in column) for column in zip(*cells, strict=True)]
    lines: list[Line] = []
    for row in cells:
        line: list[Span | str] = []
        for head, most, cell in zip(heads, widths, row, strict=True):
            gap = " " * (most - width(cell.text))
            line += [gap, cell, "  "] if head.startswith(">") else [cell, gap, "  "]
        while line and not (line[-1].strip() if isinstance(line[-1], str) else line[-1].text):
            line.pop()
        lines.append(line)
    return lines
