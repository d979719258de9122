"""Where the time went: a lane for each run of a tree, on one clock."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from treadle.core import events as e
from treadle.core.outcomes import Waiting
from treadle.transcript.projection import Projection

Kind = Literal["model", "tool", "agents", "waiting"]

_LONGEST_PAUSE = 0.2  # as drawn, against all the work; an hour's wait would leave no room for a minute's work
MOST_BARS = 160  # in a lane; more are merged


class Interval(NamedTuple):
    kind: Kind
    start: float
    end: float
    label: str


class Bar(NamedTuple):
    """`x` and `width` are percentages."""

    kind: Kind
    x: float
    width: float
    label: str
    seconds: float


class Timeline(NamedTuple):
    lanes: dict[str, list[Bar]]
    totals: dict[Kind, float]  # seconds; work is summed over the tree, and waiting is the top run's
    seconds: float
    shortened: bool


def timeline(journals: Mapping[str, Sequence[e.Event]], now: float) -> Timeline:
    starts = [journal[0] for journal in journals.values() if isinstance(journal[0], e.Started)]
    delegating = {(start.ancestors[-1], start.call) for start in starts if start.ancestors}
    spans = {run: list(_spans(run, journal, delegating, now)) for run, journal in journals.items()}
    every = [span for lane in spans.values() for span in lane]
    if not every:
        return Timeline({}, {}, 0.0, False)
    totals: dict[Kind, float] = {
        "model": _seconds(every, "model"),
        "tool": _seconds(every, "tool"),
        "waiting": _seconds(next(iter(spans.values())), "waiting"),
    }
    first, last = min(span.start for span in every), max(span.end for span in every)
    place, shortened = _scale([span for span in every if span.kind in ("model", "tool")], first, last)
    lanes = {run: _bars(lane, place) for run, lane in spans.items()}
    return Timeline(lanes, totals, last - first, shortened)


def _seconds(spans: Sequence[Interval], kind: Kind) -> float:
    return sum(span.end - span.start for span in spans if span.kind == kind)


def _spans(
    run: str, journal: Sequence[e.Event], delegating: Container[tuple[str, str | None]], now: float
) -> Iterator[Interval]:
    """What the run was doing between each event and the next."""
    projection, since = Projection(), journal[0].at
    stopped: e.Stopped | None = None
    last = journal[0]
    for event in [*journal[1:], None]:
        until = now if event is None else event.at
        if until > since:
            if stopped is not None and not isinstance(stopped.outcome, Waiting):
                pass
            elif waited_for := _waited_for(stopped or last, event):
                yield Interval("waiting", since, until, f"Waiting for {waited_for}")
            elif projection.running and not isinstance(event, e.Resumed):
                own = [
                    each.call.tool for id, each in projection.running.items() if (run, id) not in delegating
                ]
                yield Interval("tool" if own else "agents", since, until, ", ".join(own[:5]) or "Sub-agents")
            elif isinstance(event, e.Replied | e.ModelFailed | e.Compacted | e.SummedUp) or (
                isinstance(event, e.Vetoed) and event.subject == "reply"
            ):
                yield Interval("model", since, until, f"Turn {projection.turns + 1}")
            elif isinstance(event, e.Checked):
                yield Interval("tool", since, until, "Checking the answer")
            since = until
        if event is not None:
            projection.add(last := event)
        if isinstance(event, e.Stopped | e.Resumed):
            stopped = event if isinstance(event, e.Stopped) else None


def _waited_for(before: e.Event, after: e.Event | None) -> str | None:
    match before:
        case e.Stopped(Waiting(reason=reason)):
            return {"timer": "a time", "event": "an event"}.get(reason or "", "a person")
        case e.WaitStarted(awaited) if isinstance(after, e.Woken | e.EventReceived | None):
            return "an event" if awaited.event else "a time"
        case e.Deferred(source) if isinstance(after, e.Woken | e.Resumed | None):
            return f"the {source}"
        case e.Noted(e.PAUSED):
            return "the end of a pause"
    return "a person" if isinstance(after, e.Decided) else None


def _scale(work: list[Interval], first: float, last: float) -> tuple[Callable[[float], float], bool]:
    """From a time to a percentage, and whether that shortens any pause in which nothing worked."""
    pauses, reached = [], first
    for span in sorted(work, key=lambda span: span.start):
        if span.start > reached:
            pauses.append((reached, span.start))
        reached = max(reached, span.end)
    pauses.append((reached, last))
    longest = (
        _LONGEST_PAUSE * (last - first - sum(end - start for start, end in pauses)) if work else last - first
    )
    times, places = [first], [0.0]
    for start, end in pauses:
        if end - start > longest:
            places += [places[-1] + start - times[-1], places[-1] + start - times[-1] + longest]
            times += [start, end]
    places.append(places[-1] + last - times[-1])
    times.append(last)

    def place(at: float) -> float:
        n = min(bisect_right(times, at), len(times) - 1)
        share = (at - times[n - 1]) / (times[n] - times[n - 1] or 1)
        return 100 * (places[n - 1] + share * (places[n] - places[n - 1])) / (places[-1] or 1)

    return place, len(times) > 2


def _bars(spans: list[Interval], place: Callable[[float], float]) -> list[Bar]:
    """Intervals that are too thin to draw are gathered, and share their stretch of the lane by kind."""
    thinnest = 200 / MOST_BARS if len(spans) > MOST_BARS else 0.0
    bars: list[Bar] = []
    group: list[Bar] = []
    for span in spans:
        x = place(span.start)
        bar = Bar(span.kind, x, place(span.end) - x, span.label, span.end - span.start)
        same = group and (bar.kind, bar.label) == (group[-1].kind, group[-1].label)
        if group and not same and bar.x + bar.width - group[0].x > thinnest:
            bars += _gathered(group)
            group = []
        group.append(bar)
    return bars + list(_gathered(group))


def _gathered(group: list[Bar]) -> Iterator[Bar]:
    by_kind: defaultdict[Kind, list[Bar]] = defaultdict(list)
    for bar in group:
        by_kind[bar.kind].append(bar)
    x = group[0].x if group else 0.0
    for kind, bars in by_kind.items():
        width, ends = sum(bar.width for bar in bars), dict.fromkeys([bars[0].label, bars[-1].label])
        yield Bar(kind, x, width, " … ".join(ends), sum(bar.seconds for bar in bars))
        x += width
