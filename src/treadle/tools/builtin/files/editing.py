"""A change to a text file: worked out first, so that it can be shown, then made in one step."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from treadle.core.errors import ToolError
from treadle.tools.builtin.files.reading import as_tool_error, check_encoding, open_regular
from treadle.tools.results import clean
from treadle.util.encoding import BOM, Encoding, detect_file, named
from treadle.util.files import held_folder, save

_MAX_BYTES = 10_000_000
_MAX_COMPARED = 3000  # lines; comparing them can take quadratic time
_MAX_PAIRS = 36_000_000  # old lines times new lines
_CONTEXT = 3
_UTF8 = Encoding("utf-8")

_Edit = tuple[int, int, int, int]  # a range of old lines, and the range of new lines that replaces it


@dataclass(frozen=True)
class Change:
    path: Path
    name: str
    before: str | None  # None for a new file
    after: str = ""
    mark: str = ""  # the byte order mark, which is in neither text
    encoding: Encoding = _UTF8

    def data(self) -> bytes:
        try:
            return (self.mark + self.after).encode(self.encoding.name, _errors(self.encoding))
        except UnicodeEncodeError as error:
            raise ToolError(
                f"{self.name} is not UTF-8, and {self.encoding.label} has no {error.object[error.start]!r}. "
                "Leave it out, correct `encoding`, or convert the file: write_file with encoding utf-8."
            ) from None

    def save(self) -> None:
        data = self.data()
        with as_tool_error(self.name):
            if self.path.exists() and not os.access(self.path, os.W_OK):
                raise ToolError(f"{self.name} is read-only.")
            with held_folder(self.path.parent, make=True) as folder:
                save(folder / self.path.name, data)

    def diff(self) -> str:
        """An open approval is void when its diff changes, so this format must stay as it is."""
        self.data()  # nobody should be asked to approve text that the file cannot hold
        old, new = _split(self.before or ""), _split(self.after)
        header = f"--- {'/dev/null' if self.before is None else f'a/{self.name}'}\n+++ b/{self.name}\n"
        lines = (
            line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n"
            for line in _hunks(old, new)
        )
        return clean(header + "".join(lines))


def overwritten(path: Path, name: str, content: str, stated: str) -> Change:
    """An existing text file keeps its line ends, and its encoding unless another is `stated`."""
    check_encoding(stated)
    change = Change(path, name, None)
    if os.path.lexists(path):
        with open_regular(path, name) as file:
            size = os.fstat(file.fileno()).st_size
            is_text = size <= _MAX_BYTES and detect_file(file)
        if is_text:
            change = _load(path, name, "", lossless=not stated)
        else:
            change = replace(change, before=f"({size:,} bytes that cannot be shown)\n")
    if stated:
        encoding = named(stated, change.mark.encode(change.encoding.name))
        # Some names ask for a mark, such as utf-16 and utf-8-sig.
        marked = "".encode(stated) or (change.mark and encoding.name == change.encoding.name)
        change = replace(change, encoding=encoding, mark=BOM if marked else "")
    if change.mark:
        content = content.removeprefix(BOM)
    return replace(
        change, after=content if "\r" in content else content.replace("\n", _newline(change.after))
    )


def edited(path: Path, name: str, old: str, new: str, everywhere: bool, stated: str) -> Change:
    """Line ends need not match. Every byte outside the replaced text stays as it was."""
    check_encoding(stated)
    change = _load(path, name, stated)
    text, newline = change.after, _newline(change.after)
    plain, old, new = _with_plain_newlines(text), _with_plain_newlines(old), _with_plain_newlines(new)
    if not old or old == new:
        raise ToolError("'old' must not be empty, and must differ from 'new'.")
    pieces = plain.split(old)
    if len(pieces) == 1:
        spacing = " ".join(old.split()) in " ".join(plain.split())
        hint = "It is there with other spacing or indentation." if spacing else "The file may have changed."
        raise ToolError(f"'old' is not in {name}. {hint} Read it, and copy the text exactly.")
    if not everywhere and plain.find(old, len(pieces[0]) + 1) >= 0:
        times = max(len(pieces) - 1, 2)
        raise ToolError(f"'old' occurs {times} times in {name}. Add surrounding lines, or set replace_all.")
    if len(text) + (len(pieces) - 1) * (len(new) - len(old)) > 2 * _MAX_BYTES:
        raise ToolError(f"This edit would make {name} larger than {2 * _MAX_BYTES:,} bytes.")
    pairs = [match.start() - n for n, match in enumerate(re.finditer("\r\n", text))]  # as places in `plain`
    kept, start = [], 0
    for piece in pieces:
        end = start + len(piece)
        kept.append(text[start + bisect_left(pairs, start) : end + bisect_left(pairs, end)])
        start = end + len(old)
    return replace(change, after=new.replace("\n", newline).join(kept))


def _load(path: Path, name: str, stated: str, lossless: bool = True) -> Change:
    """With `lossless`, the text is sure to encode to the same bytes, so a wrong guess destroys nothing."""
    with open_regular(path, name) as file:
        data = file.read(_MAX_BYTES + 1)
        encoding = detect_file(file, stated) if len(data) <= _MAX_BYTES else None
    if not encoding:
        raise ToolError(f"{name} cannot be edited: it is binary, or larger than {_MAX_BYTES:,} bytes.")
    with suppress(UnicodeError):
        text = data.decode(encoding.name, _errors(encoding))
        if not lossless or text.encode(encoding.name, _errors(encoding)) == data:
            mark, text = BOM if text.startswith(BOM) else "", text.removeprefix(BOM)
            return Change(path, name, text, text, mark, encoding)
    raise ToolError(f"{name} cannot be saved as {encoding.label} without other changes. Set `encoding`.")


def _errors(encoding: Encoding) -> str:
    """Bytes that are not valid pass through unchanged."""
    return "surrogatepass" if encoding.name.startswith(("utf-16", "utf-32")) else "surrogateescape"


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _newline(text: str) -> str:
    pairs = text.count("\r\n")
    counts = {"\n": text.count("\n") - pairs, "\r\n": pairs, "\r": text.count("\r") - pairs}
    return max(counts, key=counts.__getitem__)


def _split(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    groups: list[list[_Edit]] = []
    for edit in _edits(old, new):
        if groups and edit[0] - groups[-1][-1][1] <= 2 * _CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    for group in groups:
        (first, _, new_first, _), (_, last, _, new_last) = group[0], group[-1]
        lead, trail = min(_CONTEXT, first), min(_CONTEXT, len(old) - last)
        at = first - lead
        yield f"@@ -{_span(at, last + trail)} +{_span(new_first - lead, new_last + trail)} @@\n"
        for start, end, new_start, new_end in group:
            for sign, lines in ((" ", old[at:start]), ("-", old[start:end]), ("+", new[new_start:new_end])):
                yield from (sign + line for line in lines)
            at = end
        yield from (f" {line}" for line in old[at : at + trail])


def _edits(old: list[str], new: list[str]) -> list[_Edit]:
    """Only what lies between the shared ends is compared, so a small edit of a large file is quick.

    `difflib.unified_diff` compares all of it, in quadratic time where lines repeat.
    """
    from difflib import SequenceMatcher

    head = _common_prefix(old, new)
    tail = _common_prefix(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if min(len(old), len(new)) > _MAX_COMPARED or len(old) * len(new) > _MAX_PAIRS:
        return [(head, head + len(old), head, head + len(new))]
    found = SequenceMatcher(None, old, new).get_opcodes()
    return [(head + a, head + b, head + c, head + d) for kind, a, b, c, d in found if kind != "equal"]


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _common_prefix(a: list[str], b: list[str]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
