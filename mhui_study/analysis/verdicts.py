"""The rule that maps confidence intervals to a verdict. It was fixed before any run it applies to.

A claim consists of groups of comparisons. It needs more than half of its groups, and a group needs
all of its comparisons.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mhui_study.analysis.intervals import Estimate

HOLDS, FAILS = "holds", "does not hold"
INCONCLUSIVE, UNTESTED = "inconclusive", "not tested at this scale"

MIN_TEST_IMAGES = 2000
# A method below this accuracy, in percent, has not converged and is no valid baseline.
MIN_ACCURACY = 85


@dataclass(frozen=True)
class Comparison:
    """The requirement that `estimate` exceeds `margin`."""

    name: str
    estimate: Estimate
    margin: float = 0


ComparisonGroups = Sequence[Sequence[Comparison]]


def decide_verdict(groups: ComparisonGroups) -> str:
    """Return `HOLDS`, `FAILS` or `INCONCLUSIVE` for the claim that consists of `groups`.

    Any one comparison can reject its group, so rejection uses Bonferroni-widened intervals.
    """
    count = sum(map(len, groups))
    accepted = sum(all(c.estimate.compute_interval()[0] > c.margin for c in g) for g in groups)
    rejected = sum(any(c.estimate.compute_interval(count)[1] < c.margin for c in g) for g in groups)
    if 2 * accepted > len(groups):
        return HOLDS
    return FAILS if 2 * rejected >= len(groups) else INCONCLUSIVE


def find_deciding_comparison(groups: ComparisonGroups) -> tuple[Comparison, int]:
    """Return the comparison whose interval decides the verdict, and the count it is widened for.

    The widened interval decides wherever the 95% intervals alone would reject the claim.
    """

    def select_median(get_bound: Callable[[Estimate], float]) -> Comparison:
        def get_excess(comparison: Comparison) -> float:
            return get_bound(comparison.estimate) - comparison.margin

        weakest = sorted((min(group, key=get_excess) for group in groups), key=get_excess)
        return weakest[(len(groups) - 1) // 2]

    rejecting = select_median(lambda estimate: estimate.compute_interval()[1])
    if rejecting.estimate.compute_interval()[1] >= rejecting.margin:
        return select_median(lambda estimate: estimate.compute_interval()[0]), 1
    count = sum(map(len, groups))
    return select_median(lambda estimate: estimate.compute_interval(count)[1]), count
