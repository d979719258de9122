"""What changed from one draft to the next, word by word."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal

Piece = tuple[Literal["same", "removed", "added"], str]

_MOST = 600  # lines or words that are compared one by one, which is slow on more
_AROUND = 80  # characters that are kept on each side of a change

_WORD = re.compile(r"\s+|\S+")


def revision(old: str, new: str) -> Iterator[Piece]:
    for before, after in _compared(old.splitlines(keepends=True), new.splitlines(keepends=True)):
        words = (
            _compared(_WORD.findall(before), _WORD.findall(after)) if before != after else [(before, after)]
        )
        for gone, come in words:
            if gone == come:
                yield "same", gone if len(gone) < 3 * _AROUND else f"{gone[:_AROUND]} […] {gone[-_AROUND:]}"
            else:
                yield "removed", gone
                yield "added", come


def _compared(old: Sequence[str], new: Sequence[str]) -> list[tuple[str, str]]:
    """Both texts, in stretches that correspond."""
    if max(len(old), len(new)) > _MOST:
        return [("".join(old), "".join(new))]
    changes = SequenceMatcher(str.isspace, old, new).get_opcodes()
    return [("".join(old[a:b]), "".join(new[c:d])) for _, a, b, c, d in changes]
