"""Usage, times and outcomes as the terminal writes them."""

import time
from typing import Any

from treadle.cli.terminal.styled import Span, Style
from treadle.core.messages import Usage
from treadle.core.outcomes import Outcome, Waiting
from treadle.core.summary import Summary
from treadle.service.idle import Idle
from treadle.util.words import content as content
from treadle.util.words import count as count
from treadle.util.words import money as money
from treadle.util.words import span_of as span_of

_STYLES: dict[str, Style] = {"done": "green", "waiting": "yellow", "cancelled": "yellow"}


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def exact_moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def dotted(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return dotted(f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out", money(usage.cost))


def turns(number: int) -> str:
    """Nothing for a pipeline or peers, whose agents take the turns."""
    return count(number, "turn") if number else ""


def totals(summary: Summary) -> str:
    usage = summary.usage
    spent = count(usage.tokens, "token"), money(usage.cost)
    return dotted(turns(summary.turns), *spent, span_of(summary.elapsed))


def status(outcome: Outcome[Any] | None, idle: Idle = None, dry_run: bool = False) -> Span:
    if dry_run:
        plain = status(outcome, idle)
        return Span(f"{plain.text} (dry run)", plain.style)
    if outcome is None or (idle == "paused" and isinstance(outcome, Waiting)):
        return Span(idle, "yellow") if idle else Span("running", "cyan")
    name, reason = outcome.name, getattr(outcome, "reason", None)
    return Span(f"{name}: {reason}" if reason else name, _STYLES.get(name, "red"))
