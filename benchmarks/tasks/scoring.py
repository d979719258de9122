"""From results to tables, with the uncertainty that so few tasks leave."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

from task import Task

from treadle.testing.evals.statistics import p_value, wilson

Row = dict[str, Any]
RESAMPLES = 10_000


def false_success(row: Row) -> bool:
    """The harness handed its caller an answer as if all were well, and the check failed."""
    return row["ending"] == "answered" and not row["passed"]


def bootstrap(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for a mean, by drawing tasks again."""
    draw = Random(0).choices
    means = sorted(sum(draw(values, k=len(values))) / len(values) for _ in range(RESAMPLES))
    return means[RESAMPLES // 40], means[-1 - RESAMPLES // 40]


def report(rows: Iterable[Row], tasks: Sequence[Task], harnesses: Sequence[str]) -> str:
    """Only tasks that every harness has attempted count, so that each comparison is paired."""
    found = {(row["harness"], row["task"]): row for row in rows}
    shared = [task for task in tasks if all((name, task.id) in found for name in harnesses)]
    heading = f"{len(shared)} of {len(tasks)} tasks were attempted by every harness. Intervals are 95%."
    if not shared:
        return heading
    results = {name: [found[name, task.id] for task in shared] for name in harnesses}
    parts = [heading, _totals(results), _kinds(results, shared)]
    if "treadle" in results and len(results) > 1:
        parts.append(_pairs(results))
    return "\n\n".join(parts)


def _totals(results: dict[str, list[Row]]) -> str:
    lines = [["harness", "passed", "false successes", "tokens a task", "of them written"]]
    for name, rows in results.items():
        shares = [_share([row["passed"] for row in rows]), _share([false_success(row) for row in rows])]
        written = sum(row["output_tokens"] for row in rows) / len(rows)
        lines.append([name, *shares, _mean([_tokens(row) for row in rows], ",.0f"), f"{written:.0f}"])
    return _table(lines)


def _kinds(results: dict[str, list[Row]], tasks: Sequence[Task]) -> str:
    lines = [["kind", "tasks", *results]]
    for kind in dict.fromkeys(task.kind for task in tasks):
        places = [place for place, task in enumerate(tasks) if task.kind == kind]
        passed = [sum(rows[place]["passed"] for place in places) for rows in results.values()]
        lines.append([kind, str(len(places)), *map(str, passed)])
    return _table(lines)


def _pairs(results: dict[str, list[Row]]) -> str:
    lines = [["treadle against", "failures", "only treadle passed", "only it passed", "p", "tokens a task"]]
    ours = results["treadle"]
    for name, theirs in results.items():
        if name != "treadle":
            pairs = list(zip(ours, theirs, strict=True))
            gains = [a["passed"] - b["passed"] for a, b in pairs]
            wins, losses = gains.count(1), gains.count(-1)
            failures = " to ".join(str(sum(not row["passed"] for row in rows)) for rows in (ours, theirs))
            extra = _mean([_tokens(a) - _tokens(b) for a, b in pairs], "+,.0f")
            p = p_value(((a["passed"], 1), (b["passed"], 1)) for a, b in pairs)
            chance = "under 0.01" if p < 0.005 else f"{p:.2f}"
            lines.append([name, failures, str(wins), str(losses), chance, extra])
    return _table(lines)


def _tokens(row: Row) -> int:
    return row["input_tokens"] + row["output_tokens"]


def _share(marks: Sequence[bool]) -> str:
    low, high = wilson(sum(marks), len(marks))
    return f"{sum(marks)} of {len(marks)} ({low:.0%} to {high:.0%})"


def _mean(values: Sequence[float], style: str) -> str:
    low, high = bootstrap(values)
    return f"{sum(values) / len(values):{style}} ({low:{style}} to {high:{style}})"


def _table(lines: list[list[str]]) -> str:
    head, *body = lines
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *body])
