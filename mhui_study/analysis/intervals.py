"""Confidence intervals that include test-image sampling variance and seed variance.

A measurement is a table with a row per seed and a column per block of test images; a row's mean
is that seed's value. All jobs on a data set share their blocks, so differences are paired.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

CONFIDENCE = 0.95
# With fewer seeds, the seed variance is assumed instead of estimated.
MIN_SEED_COUNT = 3
# The assumed standard deviation of a value v is this factor times √(v(100 − v)).
AUROC_DEVIATION_FACTOR, ACCURACY_DEVIATION_FACTOR = 0.075, 0.025


def compute_confidence_level(comparison_count: int) -> float:
    """Return the Bonferroni level at which `comparison_count` intervals cover jointly."""
    return 1 - (1 - CONFIDENCE) / comparison_count


@dataclass(frozen=True)
class Estimate:
    """A mean and its standard error, both in percentage points."""

    value: float
    standard_error: float
    degrees_of_freedom: float

    def compute_interval(self, comparison_count: int = 1) -> tuple[float, float]:
        """Return the t interval, Bonferroni-widened for `comparison_count` comparisons."""
        probability = (1 + compute_confidence_level(comparison_count)) / 2
        half_width = stdtrit(self.degrees_of_freedom, probability) * self.standard_error
        return self.value - half_width, self.value + half_width


def estimate_difference(
    first: pd.DataFrame, second: pd.DataFrame | None, deviation_factor: float
) -> Estimate:
    """Estimate the mean of `first` minus that of `second`, or of `first` alone if that is None.

    Both are (seeds, blocks). `deviation_factor` applies below `MIN_SEED_COUNT` seeds.
    """
    samples = [first] if second is None else [first, second]
    blocks = first.mean() if second is None else first.mean() - second.mean()
    if second is not None and len(first) >= MIN_SEED_COUNT and first.index.equals(second.index):
        samples = [first - second]  # Paired by seed.
    components: list[tuple[float, float]] = [(blocks.var() / len(blocks), len(blocks) - 1)]
    components += [_estimate_seed_variance(s.mean(axis=1), deviation_factor) for s in samples]
    variance = sum(component for component, _ in components)
    # The Welch–Satterthwaite degrees of freedom of a sum of variances.
    weight = sum(component**2 / freedom for component, freedom in components)
    return Estimate(blocks.mean(), variance**0.5, variance**2 / weight if weight else np.inf)


def _estimate_seed_variance(values: pd.Series, deviation_factor: float) -> tuple[float, float]:
    """Return the variance of the mean of `values`, and its degrees of freedom."""
    if len(values) >= MIN_SEED_COUNT:
        return values.var() / len(values), len(values) - 1
    assumed_variance = deviation_factor**2 * max(0, values.mean() * (100 - values.mean()))
    return np.nanmax([assumed_variance, values.var()]) / len(values), np.inf
