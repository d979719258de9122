"""Keep large results out of the view. The journal has them whole, and `recall` reads them (rule 8)."""

from collections.abc import Sequence

from treadle.core import tokens
from treadle.core.events import CallFinished, Piece
from treadle.core.excerpt import joined, lines_about
from treadle.core.messages import Content, Media, Text
from treadle.core.state import RECALL, State

MOST_CHARACTERS = 20_000
FEWEST_CHARACTERS = 400
SHARE_OF_WINDOW = 0.2  # for all the results of a batch
ASSUMED_WINDOW = 200_000
MOST_EXCERPTED = 1_500  # bytes, which are taken from the start's share

_EXCERPT_OPENS, _EXCERPT_CLOSES = "[Among them are these lines:]\n", "[…]\n"


def share_of_window(state: State, share: float) -> float:
    """In bytes of text."""
    return (state.window or ASSUMED_WINDOW) * share * tokens.BYTES_PER_TOKEN / state.conversation.scale


def allowance(state: State) -> int:
    """How many bytes of text each result of the open batch may show."""
    whole = share_of_window(state, SHARE_OF_WINDOW)
    return min(MOST_CHARACTERS, max(FEWEST_CHARACTERS, int(whole / (len(state.batch) or 1))))


def plan(state: State, event: CallFinished) -> tuple[Piece, ...]:
    """Results of format 1 are cut by this as they are read, so a change has to keep the old way for them."""
    if state.batch[event.call].inner:
        return ()
    spec, task = state.batch[event.call].spec, state.task.prompt
    limit = allowance(state) * (2 if spec is not None and spec.pinned else 1)
    return pieces_of(
        whole_text(event.content), limit, event.call, whole_text(task[-1].content) if task else ""
    )


def pieces_of(text: str, limit: int, call: str, task: str) -> tuple[Piece, ...]:
    """Nothing if the text fits, and otherwise its start, its size, lines about the task, and its end."""
    if (len(text) <= limit and text.isascii()) or len(text) <= (limit := fitting(text, limit)):
        return ()
    head, tail = limit * 2 // 3, limit // 4
    room = min(limit // 3, MOST_EXCERPTED)
    frame = len(f"{_EXCERPT_OPENS}{{}}\n{_EXCERPT_CLOSES}".encode())
    lines = lines_about(task, text, head - room, len(text) - tail, room - frame)
    excerpt = [_EXCERPT_OPENS, *(piece for line in lines for piece in (*line, "\n")), _EXCERPT_CLOSES]
    head -= room if lines else 0
    gap = (
        f"\n[… {len(text) - head - tail} of {len(text)} characters are not shown. To read on, call {RECALL} "
        f'with id="{call}" and offset={head}, or with a query to search it. …]\n'
    )
    return ((0, head), gap, *(excerpt if lines else ()), (-tail, None))


def clipped(content: tuple[Content, ...], pieces: Sequence[Piece]) -> tuple[Content, ...]:
    if not pieces:
        return content
    media = [part for part in content if isinstance(part, Media)]
    return (Text(joined(whole_text(content), pieces)), *media)


def fitting(text: str, limit: int) -> int:
    """How many characters of this text make about `limit` bytes."""
    sample = text[:limit]
    return (
        limit
        if sample.isascii()
        else int(limit * len(sample) / tokens.of_text(sample) / tokens.BYTES_PER_TOKEN)
    )


def whole_text(content: Sequence[Content]) -> str:
    if len(content) == 1 and isinstance(content[0], Text):
        return content[0].text
    return "\n".join([part.text for part in content if isinstance(part, Text)])


def middle_cut(text: str, limit: int) -> str:
    limit = fitting(text, limit)
    if len(text) <= limit:
        return text
    head = limit // 3
    return f"{text[:head]}\n[… {len(text) - limit} characters left out …]\n{text[len(text) - limit + head :]}"


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"
