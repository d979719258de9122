"""The templates, and how values are written in them. No value is ever markup."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import jinja2
from markupsafe import Markup

from treadle.core import events as e
from treadle.core.origins import explain
from treadle.core.truncation import shorten
from treadle.core.untrusted import unmarked
from treadle.server.console.edit_form import fields_of
from treadle.server.console.labels import kind, label, status, verb
from treadle.server.console.places import around, marked
from treadle.server.console.revisions import revision
from treadle.service.delivery.formatting import BUTTONS
from treadle.transcript.notices import describe_decision
from treadle.transcript.projection import CallEntry, Turn, text_in
from treadle.util import words
from treadle.util.characters import exact, has_hidden
from treadle.util.markdown import markdown

_INNER_CALLS = 10

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,\d+)? \+(\d{1,9})")


class DiffLine(NamedTuple):
    kind: str
    number: int | None
    text: str


def render(template: str, values: Mapping[str, Any]) -> str:
    return _environment().get_template(template).render(values)


@cache
def asset(name: str) -> str:
    return (files(__package__) / "static" / name).read_text("utf-8")


def prose(text: str) -> Markup:
    """One of Treadle's own messages, which put commands between backticks."""
    pieces = enumerate(re.split(r"`([^`\n]+)`", words.safe_lines(text)))
    return Markup("").join(Markup("<code>{}</code>").format(each) if n % 2 else each for n, each in pieces)


def diff(text: str) -> Iterator[DiffLine]:
    """Split at newlines alone, so that a carriage return is seen."""
    old = new = None
    for line in text.removesuffix("\n").split("\n"):
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            yield DiffLine("hunk", None, line)
        elif old is None or new is None or line[:1] not in ("+", "-", " "):
            if line[:1] != "\\":  # another file's lines may follow
                old = new = None
            yield DiffLine("file" if line.startswith("diff --git ") else "head", None, line)
        else:
            change = {"+": "added", "-": "removed", " ": "same"}[line[0]]
            yield DiffLine(change, old if change == "removed" else new, line)
            old, new = old + (change != "added"), new + (change != "removed")


def argument(value: object) -> str:
    """A string is shown bare, unless that would hide its ends or pass it off as another type."""
    if isinstance(value, str) and ("\n" in value or (value and value == value.strip())):
        return f'"{value}"' if re.fullmatch(r"true|false|null|-?\d+(\.\d+)?", value) else value
    return json.dumps(value, ensure_ascii=False, indent=2 if len(repr(value)) > 80 else None)


def arguments(entry: CallEntry, proposed: bool = False) -> dict[str, Any]:
    """With `proposed`, as the model wrote them, before a person's edit."""
    entry = CallEntry(entry.proposed) if proposed and entry.proposed else entry
    given = entry.arguments
    return {"not valid": entry.call.arguments} if given is None else given


def gist(call: CallEntry) -> str:
    values = (each if isinstance(each, str) else json.dumps(each) for each in arguments(call).values())
    return shorten(" · ".join(shorten(value, 160) for value in values), 160)


def excerpt_of(calls: Sequence[CallEntry], wanted: str) -> list[CallEntry]:
    """Of a script's calls: the first few, those that need a look, and the one whose result is `wanted`."""
    notable = [each for each in calls if each.status != "ok" or each.decisions]
    kept = {*calls[:_INNER_CALLS], *notable[: 5 * _INNER_CALLS]}
    return [each for each in calls if each in kept or str(each.result_seq) == wanted]


def compact(number: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def cap(cost: float) -> str:
    return f"${cost:,.2f}" if cost == round(cost, 2) else words.money(cost)


def period(seconds: float) -> str:
    """A span that a person chose, and so is round."""
    return re.sub(r"(\.0(?=s)|(?<=[dhm])00[hms])", "", words.span_of(seconds))


def when(at: float, relative: bool = True) -> Markup:
    """The script keeps a relative time fresh, and gives the exact one in the reader's zone."""
    try:
        moment = datetime.fromtimestamp(at, UTC)
    except (OverflowError, OSError, ValueError):
        return Markup("")
    whole = moment.strftime("%Y-%m-%d %H:%M UTC")
    return Markup('<time datetime="{}" title="{}"{}>{}</time>').format(
        moment.isoformat(timespec="seconds"),
        whole,
        Markup(" data-relative") if relative else "",
        _ago(time.time() - at) if relative else whole,
    )


def in_zone(at: float, zone: str) -> str:
    return f"{datetime.fromtimestamp(at, ZoneInfo(zone)):%H:%M} in {zone}"


def _ago(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if abs(seconds) >= length:
            amount = f"{abs(seconds) // length:.0f}{unit}"
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "just now" if seconds > -1 else "in under a minute"


def _finalize(value: object) -> object:
    """Whatever would reorder or hide text is spelt out, wherever it is written."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return words.safe_lines(value)
    return round(value, 3) if isinstance(value, float) else "" if value is None else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("treadle.server.console"),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = (
        argument, arguments, around, cap, compact, describe_decision, diff, exact, excerpt_of, explain,
        fields_of, gist, has_hidden, in_zone, kind, label, markdown, marked, period, prose, revision, shorten,
        status, text_in, unmarked, verb, when, words.money, words.pretty, words.span_of,
    )  # fmt: skip
    environment.filters.update({each.__name__: each for each in filters}, counted=words.count)
    environment.tests["turn"] = lambda entry: isinstance(entry, Turn)
    environment.tests["model_failure"] = lambda event: isinstance(event, e.ModelFailed)
    environment.tests["fork"] = lambda event: isinstance(event, e.Forked)
    environment.globals.update(BUTTONS=BUTTONS, STOPS=words.STOPS)
    return environment
