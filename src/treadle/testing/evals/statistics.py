"""How far a pass rate, or a difference between two, can be trusted."""

from collections import defaultdict
from collections.abc import Iterable
from math import comb, sqrt

Count = tuple[int, int]  # attempts that passed, of so many

_Z = 1.96
_NEGLIGIBLE = 1e-15  # most sums are less likely than this, and keeping them would take minutes


def wilson(hits: float, total: int) -> tuple[float, float]:
    """A 95% interval for a share."""
    middle, spread = hits + _Z**2 / 2, _Z * sqrt(hits * (total - hits) / total + _Z**2 / 4)
    return max(0.0, (middle - spread) / (total + _Z**2)), min(1.0, (middle + spread) / (total + _Z**2))


def p_value(pairs: Iterable[tuple[Count, Count]]) -> float:
    """The chance of a difference at least this large between two equal agents, on the same cases.

    Between equals, each case's passes would fall on any of its attempts alike. This is the exact two-sided
    test of that, and with one attempt on each side it is the sign test.
    """
    chances, seen = {0: 1.0}, 0  # of each number of passes on the first side
    for (passed, tried), (other_passed, other_tried) in pairs:
        passes, after = passed + other_passed, defaultdict[int, float](float)
        ways, seen = comb(tried + other_tried, passes), seen + passed
        for own in range(max(0, passes - other_tried), min(passes, tried) + 1):
            if (chance := comb(tried, own) * comb(other_tried, passes - own) / ways) > _NEGLIGIBLE:
                for before, its_chance in chances.items():
                    after[before + own] += its_chance * chance
        chances = {number: chance for number, chance in after.items() if chance > _NEGLIGIBLE}
    below = sum(chance for number, chance in chances.items() if number <= seen)
    above = sum(chance for number, chance in chances.items() if number >= seen)
    return min(1.0, 2 * min(below, above))
