"""Search files for a regular expression. This runs as a program, and imports nothing of Treadle.

A pattern can take for ever, and `re` holds the interpreter's lock, so only a process can be stopped.
"""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_MAX_MATCHES = 200
_WIDTH = 300
_WORD = re.compile(r"""[^\s"',;]{1,200}(?![^\s"',;])""")
_MAX_LINE = 10_000_000


def encoding_of(head: bytes) -> tuple[bytes, str] | None:
    """The byte order mark and the encoding of a file that starts so. None if it is not text."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return mark, encoding
    return None if b"\0" in head else (b"", "utf-8")


def _matches(name: str, pattern: re.Pattern[str]) -> Iterator[str]:
    with open(name, "rb") as file:
        if not (found := encoding_of(file.read(8192))):
            return
        file.seek(len(found[0]))
        text, number = io.TextIOWrapper(file, found[1], "replace"), 1
        while line := text.readline(_MAX_LINE):
            if match := pattern.search(line):
                start = max(0, match.start() - _WIDTH // 3) if len(line) > _WIDTH else 0
                yield f"{name}:{number}: {_whole_words(line, start, start + _WIDTH).rstrip()}"
            number += line.endswith("\n")


def _whole_words(line: str, start: int, end: int) -> str:
    """A word that an end cuts is shown whole, since half of a secret would not be scrubbed."""
    before, after = _WORD.match(line[max(0, start - _WIDTH) : start][::-1]), _WORD.match(line, end)
    return line[start - (before.end() if before else 0) : after.end() if after else end]


def _search(source: str, ignore_case: bool, names: list[str]) -> Iterator[str]:
    try:
        pattern = re.compile(source, re.IGNORECASE if ignore_case else 0)
    except (re.error, RecursionError, OverflowError) as error:
        sys.exit(f"This is not a valid regular expression: {error}. Escape special characters with \\.")
    for name in names:
        try:
            yield from _matches(name, pattern)
        except OSError as error:
            yield f"[{name} was not searched: {error.strerror}.]"


if __name__ == "__main__":
    for count, result in enumerate(_search(*json.load(sys.stdin))):
        if count == _MAX_MATCHES:
            print(f"[Stopped at {_MAX_MATCHES} matches. Narrow the search.]")
            break
        sys.stdout.buffer.write(result.encode("utf-8", "replace") + b"\n")
        sys.stdout.flush()
