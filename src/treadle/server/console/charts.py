"""Context and cost by turn, as columns for a template to draw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.transcript.context_usage import SHARES, TurnUsage
from treadle.util import words

_MOST_COLUMNS = 48  # beyond this, a column stands for several turns
_FEWEST_SLOTS = 6  # so that one turn is not a wall


class Band(NamedTuple):
    """Places and sizes are percentages of the plot, from its top left."""

    name: str
    y: float
    height: float


class Column(NamedTuple):
    x: float
    width: float
    label: str
    bands: list[Band]
    turn: int  # the first
    compacted: bool


class Chart(NamedTuple):
    columns: list[Column]
    top: float  # the value at the top of the plot
    peak: float


def context(entries: Sequence[TurnUsage]) -> Chart | None:
    """A column of several turns shows the largest."""
    largest = [max(group, key=lambda entry: entry.total) for group in _groups(entries)]
    stacks: list[dict[str, float]] = [{name: getattr(entry, name) for name in SHARES} for entry in largest]
    return _chart(entries, stacks, [words.count(entry.total, "token") for entry in largest])


def cost(entries: Sequence[TurnUsage]) -> Chart | None:
    """A column of several turns shows their mean, so that a short last one is not a dip."""
    means = [sum(entry.usage.cost or 0.0 for entry in group) / len(group) for group in _groups(entries)]
    return _chart(entries, [{"cost": mean} for mean in means], [words.money(mean) or "$0" for mean in means])


def _groups(entries: Sequence[TurnUsage]) -> list[Sequence[TurnUsage]]:
    size = math.ceil(len(entries) / _MOST_COLUMNS) or 1
    return [entries[at : at + size] for at in range(0, len(entries), size)]


def _chart(entries: Sequence[TurnUsage], stacks: list[dict[str, float]], amounts: list[str]) -> Chart | None:
    peak = max((sum(stack.values()) for stack in stacks), default=0.0)
    if not 0 < peak < math.inf:
        return None
    top, slot = _round_up(peak), 100 / max(len(stacks), _FEWEST_SLOTS)
    columns = []
    for n, (group, stack, amount) in enumerate(zip(_groups(entries), stacks, amounts, strict=True)):
        bands, y = [], 100.0
        for name, value in stack.items():
            y -= 100 * value / top
            bands.append(Band(name, y, 100 * value / top))
        turns = f"Turn {group[0].turn}" if len(group) == 1 else f"Turns {group[0].turn} to {group[-1].turn}"
        compacted = any(entry.compacted for entry in group)
        columns.append(
            Column((n + 0.15) * slot, 0.7 * slot, f"{turns}: {amount}", bands, group[0].turn, compacted)
        )
    return Chart(columns, top, peak)


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10, 20) if step * unit >= value)
