"""The page of one run: for the console, and as a single file to share."""

import time
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256

from markupsafe import Markup

from treadle.core import events as e
from treadle.core.setup import Setup
from treadle.core.state import last_setup
from treadle.core.summary import Summary
from treadle.replay.redact import Redactor
from treadle.server.console import charts
from treadle.server.console.places import Place, errors_in
from treadle.server.console.render import asset, render
from treadle.server.console.timeline import Timeline, timeline
from treadle.transcript.context_usage import usage_by_turn
from treadle.transcript.projection import Entry, Turn, project
from treadle.transcript.summaries import by_parent, summaries_of

PAGE = 50  # turns

Journals = Mapping[str, Sequence[e.Event]]  # a run's own first, then its descendants'


@dataclass(frozen=True)
class RunPage:
    summary: Summary
    setup: Setup
    tree: list[Summary]  # this run, and each descendant after its parent
    children: dict[str | None, list[Summary]]  # by the call that started them
    entries: list[Entry]
    turns: int  # a flow's steps count, as they do for a fork
    events: int
    page: int
    pages: int
    timeline: Timeline
    context: charts.Chart | None
    cost: charts.Chart | None
    errors: list[Place]  # its own, and then its descendants'
    origin: e.Forked | None

    @property
    def shown(self) -> range:
        """The turns of this page."""
        return range((self.page - 1) * PAGE + 1, min(self.page * PAGE, self.turns) + 1)

    def error_after(self, seq: int) -> Place | None:
        return next((each for each in self.errors if each.run == self.summary.run and each.seq > seq), None)


def run_page(journals: Journals, summaries: Sequence[Summary], now: float, turn: int | None) -> RunPage:
    """The page of the transcript that holds `turn`, or the last if it is beyond. None is every page."""
    summary, journal = summaries[0], journals[summaries[0].run]
    entries, spent = project(journal), usage_by_turn(journal)
    turns = next((each.turn for each in reversed(entries) if isinstance(each, Turn)), 0)
    page, pages = (1, 1) if turn is None else (_page_of(min(turn, turns)), _page_of(turns))
    below = by_parent(summaries)
    children: defaultdict[str | None, list[Summary]] = defaultdict(list)
    for each in below[summary.run]:  # format 1 names the call only in the child's journal
        if isinstance(start := journals[each.run][0], e.Started):
            children[start.call].append(each)
    tree = list(_walk(summary, below))
    return RunPage(
        summary,
        last_setup(journal),
        tree,
        dict(children),
        [each for each in entries if turn is None or _page_of(each.turn) == page],
        turns,
        len(journal),
        page,
        pages,
        timeline({each.run: journals[each.run] for each in tree}, now),
        charts.context(spent),
        charts.cost(spent),
        [
            error
            for each in tree
            for error in errors_in(each.run, entries if each is summary else project(journals[each.run]))
        ],
        next((each for each in reversed(journal) if isinstance(each, e.Forked)), None),
    )


def standalone(journals: Journals) -> str:
    """A run and its sub-agents as one HTML file with no script, which loads nothing."""
    clean = Redactor()
    journals = {run: [clean(event) for event in journal] for run, journal in journals.items()}
    summaries = summaries_of(journals)
    now = max(each.updated for each in summaries)
    pages = [
        run_page(journals, [top, *(each for each in summaries if top.run in each.ancestors)], now, None)
        for top in summaries
    ]
    return to_share("standalone.html", {"pages": pages})


def to_share(template: str, values: dict[str, object]) -> str:
    """A page with its style inside it, and a policy under which it runs and loads nothing."""
    style = asset("console.css")
    digest = b64encode(sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return render(
        template, values | {"style": Markup(style), "policy": policy, "written": time.time(), "ctx": None}
    )


def _page_of(turn: int) -> int:
    return max(turn - 1, 0) // PAGE + 1


def _walk(top: Summary, below: Mapping[str | None, list[Summary]]) -> Iterator[Summary]:
    yield top
    for child in below[top.run]:
        yield from _walk(child, below)
