"""The file of `treadle run --each`, CSV or JSON Lines, as a prompt for each row."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import BinaryIO, NamedTuple, TextIO

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.lookalikes import normalized
from treadle.util.encoding import BOM, detect_file
from treadle.util.text import suggest

_LONGEST_LINE = 10_000_000  # characters
_HEADER_WITHIN = 30  # rows, since a title or notes may stand above it
_SEPARATORS = ",;\t|"
# A name has no quotes, so that JSON in a prompt is no field. Doubled braces stand for single ones.
_FIELD = re.compile(r"""\{(\{)?([^\S\n]*+[^{}"\n]++)\}(?(1)\})""")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)

Values = Mapping[str, str]  # by the name of a field
Rows = Iterator[tuple[int, Values, Sequence[str]]]  # each one's line, the prompt's values, and all its cells


class Row(NamedTuple):
    prompt: str
    record: str  # all its cells, which an edit of the template leaves as they are


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = [*dict.fromkeys(found[2] for found in _FIELD.finditer(text) if not found[1])]
        if not self.fields:
            raise ConfigError("With --each, the prompt needs a column in braces, as in 'Greet {name}'.")

    def filled(self, values: Values) -> str:
        """In one pass, so that braces in a value stay text."""
        return _FIELD.sub(lambda found: found[0][1:-1] if found[1] else values[found[2]], self._text)


def read(file: BinaryIO, name: str, template: Template, warn: Callable[[str], None]) -> Iterator[Row]:
    """Raises `ConfigError`, which names the line."""
    if (encoding := detect_file(file)) is None:
        raise ConfigError(f"{name} is not text. Save it as CSV or JSON Lines.")
    if encoding.guessed:
        warn(f"{name} is not UTF-8, and was read as {encoding.label}.")
    source = _Source(encoding.reader(file), name)
    start = "".join(islice(filter(str.strip, source.lines()), 3)).lstrip()
    if re.match(r"\[\s*\{", start):
        raise ConfigError(f"{name} is a JSON array. Put one object on each line, as `jq -c '.[]'` does.")
    # An object on a later line counts too, so that a comment above it is named as the fault.
    is_json, gaps = re.search(r'\A\{|^\{ ?"[^"]', start, re.MULTILINE), 0
    for line, values, cells in (
        _objects(source, template.fields) if is_json else _table(source, template.fields, warn)
    ):
        if not (prompt := template.filled(values)).strip():
            raise source.error(line, "Its prompt is empty. Fill the row in, or remove it.")
        empty = [field for field, value in values.items() if not value]
        if empty and (gaps := gaps + 1) == 1:
            warn(f"{name}, line {line} has nothing for {empty[0]!r}.")
        yield Row(prompt, "\0".join(cells).rstrip("\0"))
    if gaps > 1:
        warn(f"{gaps:,} rows in all have an empty value.")


class _Source(NamedTuple):
    text: TextIO
    name: str

    def lines(self) -> Iterator[str]:
        """From the start."""
        self.text.seek(0)
        for number, line in enumerate(iter(lambda: self.text.readline(_LONGEST_LINE + 1), ""), 1):
            if len(line) > _LONGEST_LINE:
                raise self.error(number, f"It has over {_LONGEST_LINE:,} characters. Shorten it.")
            line = line.lstrip(BOM).rstrip("\x1a")
            if number == 1 and line.startswith("```"):
                raise self.error(1, "It begins a Markdown fence. Remove the two lines that begin with ```.")
            yield line

    def error(self, line: int, why: str) -> ConfigError:
        return ConfigError(f"{self.name}, line {line}: {why}")


def _objects(source: _Source, fields: Sequence[str]) -> Rows:
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            try:
                row = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
                cells = [_as_text(each) for each in row.values()]
            except (msgspec.DecodeError, RecursionError) as error:
                raise source.error(number, f"It is not one whole JSON object. {error}.") from None
            columns = _columns(source, number, [*row], fields)
            yield number, {field: cells[place] for field, place in columns.items()}, cells


def _as_text(value: msgspec.Raw) -> str:
    """A number stays as it was written, and null is an empty cell."""
    data = bytes(value)
    return msgspec.json.decode(data, type=str | None) or "" if data[:1] in b'"n' else data.decode()


def _table(source: _Source, fields: Sequence[str], warn: Callable[[str], None]) -> Rows:
    csv.field_size_limit(_LONGEST_LINE)
    if (header := _header(source, fields)) is None:
        return
    columns = _columns(source, header.line, header.cells, fields)
    width, line, cells = len(header.cells), header.line, header.cells
    for line, cells in _records(source, header.separator):
        if line < header.line:
            warn(f"{source.name}, line {line} is above the header, and was left out.")
        elif cells != header.cells:  # files that were joined have several
            if any(cells[width:]):
                why = f"Put quotes around a value that holds {header.separator!r}."
                raise source.error(line, f"It has {len(cells)} values, and the header has {width}. {why}")
            if missing := [field for field, place in columns.items() if place >= len(cells)]:
                raise source.error(
                    line, f"It ends before the column {missing[0]!r}. Complete it, or remove it."
                )
            yield line, {field: cells[place] for field, place in columns.items()}, cells
    if line > header.line and _TOTAL.fullmatch(next(filter(None, cells))):
        raise source.error(line, "The last row looks like a total. Remove it, or if it is data, move it up.")


def _records(source: _Source, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it begins on."""
    reader, line = csv.reader(source.lines(), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise source.error(
            line, f"Its quotes do not match ({error}). Double a quote inside a value."
        ) from None


class _Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]


def _header(source: _Source, fields: Sequence[str]) -> _Header | None:
    """The row, under any separator, that names the most fields; of those, the widest and then the first."""
    candidates: list[_Header] = []
    errors: list[ConfigError] = []
    for separator in _SEPARATORS:
        widest = 0
        try:
            for line, cells in islice(_records(source, separator), _HEADER_WITHIN):
                # A row that is no wider than one above it is data, whatever it holds.
                if (width := sum(map(bool, cells))) > widest and not cells[0].startswith("sep="):
                    candidates.append(_Header(separator, line, cells))
                    widest = width
        except ConfigError as error:
            errors.append(error)
    if errors and not candidates:
        raise errors[0]

    def rank(each: _Header) -> tuple[int, int, int]:
        return sum(map(bool, _places(each.cells, fields).values())), len(each.cells), -each.line

    return max(candidates, key=rank, default=None)


def _columns(source: _Source, line: int, names: Sequence[str], fields: Sequence[str]) -> dict[str, int]:
    found = _places(names, fields)
    for field, places in found.items():
        if len(places) > 1:
            raise source.error(line, f"{len(places)} columns are called {field!r}. Rename all but one.")
        if not places:
            known = ", ".join(repr(name[:40]) for name in names[:20])
            raise source.error(
                line,
                f"There is no column {field!r}, only {known}.{suggest(field, names)} "
                f"For braces that are text, write {{{{{field}}}}}.",
            )
    return {field: place for field, [place] in found.items()}


def _places(names: Sequence[str], fields: Sequence[str]) -> dict[str, list[int]]:
    """Of each field: by its exact name, or else without regard to case, spaces, hyphens and underscores."""
    exact, loose = defaultdict(list), defaultdict(list)
    for place, name in enumerate(names):
        exact[name].append(place)
        loose[_loose(name)].append(place)
    return {field: exact[field] or loose[_loose(field)] for field in fields}


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]", "", normalized("NFKC", name).casefold())
