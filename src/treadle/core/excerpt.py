"""Of a text that is too long to show, the few lines that the task seems to be about."""

import re
from collections import defaultdict

SEARCHED = 1_000_000  # characters, since this is done again whenever a journal is read
MOST_WORDS = 32  # of the task
RARE = 5  # a word that occurs more often says little about a line
AROUND = 150  # characters on each side of a word, in a long line


def lines_about(task: str, whole: str, start: int, end: int, room: int) -> list[str]:
    """Of `whole[start:end]`, the lines with the rarest of the task's words, in order and in `room` bytes."""
    text = whole[start : min(end, start + SEARCHED)]
    folded = lower if len(lower := text.lower()) == len(text) else text  # places must stay the same
    scores: dict[tuple[int, int], float] = defaultdict(float)
    for word in list(dict.fromkeys(re.findall(r"\w{3,}", task[:2000].lower())))[:MOST_WORDS]:
        places = _places(word, folded)
        for place in places:
            span = next((span for span in scores if span[0] <= place < span[1]), None) or _line(text, place)
            scores[span] += 1 / len(places)
    kept = []
    for span in sorted(scores, key=lambda span: -scores[span]):
        if (cost := len(text[slice(*span)].encode(errors="replace")) + 1) <= room:
            kept.append(span)
            room -= cost
    return [text[slice(*span)] for span in sorted(kept)]


def _places(word: str, text: str) -> list[int]:
    """Where a rare word starts a word of the text."""
    if not 0 < text.count(word) <= RARE:
        return []
    places = [found.start() for found in re.finditer(re.escape(word), text)]
    return [place for place in places if not text[place - 1 : place].isalnum()]


def _line(text: str, place: int) -> tuple[int, int]:
    earliest, latest = max(0, place - AROUND), min(len(text), place + AROUND)
    end = text.find("\n", place, latest)
    return max(earliest, text.rfind("\n", earliest, place) + 1), latest if end < 0 else end
