"""What an eval found, and how it reads."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.core.errors import ConfigError
from treadle.core.messages import NO_USAGE, Usage
from treadle.testing.evals.statistics import p_value, wilson
from treadle.util.text import decode
from treadle.util.words import count, money

_CHANCE = 0.05  # a p-value from here up could be chance

Status = Literal["passed", "failed", "error", "unfinished"]


class Attempt(Struct, frozen=True):
    """One that is "unfinished", or an "error" such as a provider's failure, says nothing of the agent."""

    run: str | None  # None if it was never started
    status: Status
    reasons: tuple[str, ...] = ()  # why it did not pass
    outcome: str = ""
    output: Any = None
    usage: Usage = NO_USAGE
    judge: str = ""  # the judge's reply
    judge_run: str | None = None
    judge_usage: Usage = NO_USAGE


class CaseResult(Struct, frozen=True):
    name: str
    id: str  # changes whenever the case does
    place: str
    attempts: tuple[Attempt, ...]

    def count(self, *statuses: Status) -> int:
        return sum(each.status in statuses for each in self.attempts)

    @property
    def passed(self) -> int:
        return self.count("passed")

    @property
    def scored(self) -> int:
        return self.count("passed", "failed")

    @property
    def status(self) -> Status:
        """That of its worst attempt."""
        worst_first: tuple[Status, ...] = ("failed", "error", "unfinished")
        return next(filter(self.count, worst_first), "passed")

    @property
    def interval(self) -> tuple[float, float] | None:
        return wilson(self.passed, self.scored) if self.scored else None

    @property
    def usage(self) -> Usage:
        return sum((each.usage for each in self.attempts), NO_USAGE)

    @property
    def score(self) -> str:
        """As in "2/3"."""
        return f"{self.passed}/{self.scored}" if self.scored else "-"

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(reason for each in self.attempts for reason in each.reasons))


class Comparison(Struct, frozen=True):
    """Over the cases that were scored on both sides. Each pair is the agent's result, then the other's."""

    pairs: tuple[tuple[CaseResult, CaseResult], ...]
    left_out: int

    @property
    def won(self) -> list[tuple[CaseResult, CaseResult]]:
        return [(new, old) for new, old in self.pairs if new.passed * old.scored > old.passed * new.scored]

    @property
    def lost(self) -> list[tuple[CaseResult, CaseResult]]:
        return [(new, old) for new, old in self.pairs if new.passed * old.scored < old.passed * new.scored]

    @property
    def p(self) -> float:
        return p_value(((new.passed, new.scored), (old.passed, old.scored)) for new, old in self.pairs)

    @property
    def conclusion(self) -> str:
        if not self.pairs:
            return "No case was scored on both sides, so nothing can be compared."
        won, lost = len(self.won), len(self.lost)
        counts = f"Won {count(won, 'case')}, lost {lost:,}, tied {len(self.pairs) - won - lost:,}."
        if not (won or lost):
            return counts
        if (p := self.p) >= _CHANCE:
            return f"{counts} The difference could be chance (p = {p:.2f}): add cases, or repeat them."
        exactly = "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
        # A few cases that change a lot can outweigh more that change a little.
        lead = sum((a.passed * b.scored - b.passed * a.scored) / (a.scored + b.scored) for a, b in self.pairs)
        how = "better" if lead > 0 else "worse"
        return f"{counts} On these cases it does {how}, and that is unlikely to be chance ({exactly})."


class Evaluation(Struct, frozen=True):
    """`passed`, `failed`, `errors` and `unfinished` count attempts, and add up to `total`."""

    agent: str
    cases: tuple[CaseResult, ...]
    against: "Evaluation | None" = None
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> int:
        return self._count("passed")

    @property
    def failed(self) -> int:
        return self._count("failed")

    @property
    def errors(self) -> int:
        return self._count("error")

    @property
    def unfinished(self) -> int:
        return self._count("unfinished")

    @property
    def total(self) -> int:
        return sum(len(case.attempts) for case in self.cases)

    @property
    def rate(self) -> float | None:
        """Of the attempts that were scored."""
        return self.passed / scored if (scored := self.passed + self.failed) else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """For other cases like these. Repeats of one case are much alike, so they do not narrow it."""
        cases = sum(bool(case.scored) for case in self.cases)
        return None if self.rate is None else wilson(self.rate * cases, cases)

    @property
    def always(self) -> int:
        """The cases that passed every time."""
        return sum(case.status == "passed" for case in self.cases)

    @property
    def usage(self) -> Usage:
        """Without the judge's."""
        return sum((case.usage for case in self.cases), NO_USAGE)

    @property
    def judge_usage(self) -> Usage:
        return sum((each.judge_usage for case in self.cases for each in case.attempts), NO_USAGE)

    @property
    def comparison(self) -> Comparison | None:
        if self.against is None:
            return None
        pairs = [(new, old) for new, old in self.rows() if old and new.scored and old.scored]
        return Comparison(tuple(pairs), len(self.cases) - len(pairs))

    def rows(self) -> Iterator[tuple[CaseResult, CaseResult | None]]:
        """Each case, and the other side's result for the very same one."""
        others: defaultdict[str, list[CaseResult]] = defaultdict(list)
        for case in reversed(self.against.cases) if self.against else ():
            others[case.id].append(case)
        return ((case, others[case.id].pop() if others[case.id] else None) for case in self.cases)

    def meets(self, least: float) -> bool:
        """An attempt that was not scored counts against it, so that an outage cannot pass a build."""
        return self.passed / self.total >= least

    def summary(self) -> list[str]:
        lines = [self._totals()]
        if self.against and (comparison := self.comparison):
            lines.append(f"Against {self.against._totals()}")
            for word, pairs in (("Won", comparison.won), ("Lost", comparison.lost)):
                lines += [f"{word}: {new.name} ({old.score} to {new.score})" for new, old in pairs]
            lines.append(comparison.conclusion)
            if comparison.left_out:
                left_out = count(comparison.left_out, "case")
                lines.append(f"Not compared: {left_out}, new, changed or not scored on one side.")
        return [*lines, *self.notes]

    def report(self) -> dict[str, Any]:
        """The JSON object of `treadle eval --json`."""
        names = "agent passed failed errors unfinished total rate interval always usage judge_usage notes"
        found = {name: getattr(self, name) for name in names.split()}
        found["cases"] = [
            {"passed": case.passed, "total": len(case.attempts), "status": case.status}
            | {"interval": case.interval, "usage": case.usage, **msgspec.structs.asdict(case)}
            for case in self.cases
        ]
        if self.against and (comparison := self.comparison):
            found["against"] = self.against.report()
            found["won"] = [new.name for new, _ in comparison.won]
            found["lost"] = [new.name for new, _ in comparison.lost]
            found |= {"p": (p := comparison.p), "could_be_chance": p >= _CHANCE}
        return dict(_plain(found))

    def __str__(self) -> str:
        missed = [f"{case.place}: {case.name}: {why}" for case in self.cases for why in case.reasons]
        return "\n".join([*self.summary(), *missed])

    def _count(self, status: Status) -> int:
        return sum(case.count(status) for case in self.cases)

    def _totals(self) -> str:
        parts = [f"{self.agent}: {self.passed:,} of {self.total:,} passed"]
        if self.errors or self.unfinished:
            apart = [count(self.errors, "error")] * bool(self.errors)
            apart += [f"{self.unfinished:,} unfinished"] * bool(self.unfinished)
            parts[0] += f", {self.failed:,} failed, and not scored: {' and '.join(apart)}"
        if self.rate is not None and self.interval is not None:
            rate = 100 * self.passed // (self.passed + self.failed)  # 100% only if all passed
            parts.append(f"{rate}% (95% interval {percents(self.interval)})")
        if self.total > len(self.cases):
            parts.append(f"{self.always:,} of {count(len(self.cases), 'case')} passed every time")
        parts.append(_spent(self.usage))
        parts += [f"judge: {_spent(self.judge_usage)}"] if self.judge_usage.tokens else []
        return " · ".join(parts)


def saved(path: Path) -> Evaluation | None:
    """The results in a file that `treadle eval --json` wrote. None if it is not one."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    if '"attempts"' not in (text := decode(path.read_bytes(), path)):
        return None
    try:
        return replace(msgspec.json.decode(text, type=Evaluation), agent=path.name, against=None, notes=())
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ConfigError(f"{path} is not as `treadle eval --json` wrote it: {error}.") from None


def percents(interval: tuple[float, float] | None) -> str:
    """Rounded outwards, so that it never claims more than is known."""
    if interval is None:
        return ""
    low, high = (round(100 * each, 6) for each in interval)
    return f"{math.floor(low)}% to {math.ceil(high)}%"


def _spent(usage: Usage) -> str:
    return ", ".join(filter(None, [count(usage.tokens, "token"), money(usage.cost)]))


def _plain(value: Any) -> Any:
    """With every field, where msgspec would leave out a zero."""
    if isinstance(value, Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
