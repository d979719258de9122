"""Numbers, calls and outcomes as people read them."""

import json
import time
from collections.abc import Iterable

from treadle.cli.ink import Span, Style
from treadle.core.calls import arguments_of
from treadle.core.errors import ToolError
from treadle.core.messages import Call, Content, Text, Usage
from treadle.core.summary import Summary

STYLES: dict[str, Style] = {"done": "green", "waiting": "yellow", "cancelled": "yellow", "running": "cyan"}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def money(cost: float | None) -> str:
    if not cost:
        return ""
    return "<$0.0001" if cost < 0.0001 else f"${cost:,.{2 if cost >= 1 else 4}f}"


def span_of(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.1f}s"
    for unit, length, part, lesser in (("d", 86400, "h", 3600), ("h", 3600, "m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}{seconds % length // lesser:02.0f}{part}"
    return f"{seconds // 60:.0f}m{int(seconds % 60):02}s"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def dotted(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return dotted(f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out", money(usage.cost))


def totals(summary: Summary) -> str:
    usage = summary.usage
    spent = count(usage.tokens, "token"), money(usage.cost)
    return dotted(count(summary.turns, "turn"), *spent, span_of(summary.elapsed))


def standing(name: str, reason: str | None = None) -> Span:
    return Span(f"{name}: {reason}" if reason else name, STYLES.get(name, "red"))


def standing_of(summary: Summary) -> Span:
    outcome = summary.outcome
    return standing(outcome.name, getattr(outcome, "reason", None)) if outcome else standing("running")


def arguments(call: Call) -> str:
    try:
        given = arguments_of(call)
    except ToolError:
        return call.arguments
    return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in given.items())


def content(parts: Iterable[Content]) -> str:
    return "\n".join(
        part.text if isinstance(part, Text) else f"[{part.name or part.media_type}, {len(part.data):,} bytes]"
        for part in parts
    )
