"""Paired 95% confidence intervals and significance tests. docs/results.md gives the methods."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special  # scipy.stats takes several times as long to import

from steadfit.tasks.intervals import compute_t_critical_value, sum_by_group

PERMUTATION_COUNT = 10_000
_PERMUTATION_BATCH_SIZE = 100


@dataclass(frozen=True)
class IntervalEstimate:
    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        return self.low > 0 or self.high < 0


def estimate_paired_difference(
    differences: np.ndarray,
    group_ids: np.ndarray,
    strata: np.ndarray | None = None,
    max_difference: float = 1,
) -> IntervalEstimate:
    """Estimate the mean of the per-image `differences`, with a cluster-robust interval.

    No difference exceeds `max_difference` in magnitude. With `strata`, each has equal weight.
    """
    strata = np.zeros(len(differences)) if strata is None else strata
    _, stratum_ids, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    means = np.bincount(stratum_ids, differences) / sizes
    influences = (differences - means[stratum_ids]) / (sizes[stratum_ids] * len(sizes))
    residuals = sum_by_group(influences, group_ids)
    value = float(means.mean())
    group_count = len(residuals)
    if group_count < 2:
        return IntervalEstimate(value, -max_difference, max_difference)
    # Half a pseudo-count in each direction (Agresti and Min) prevents an interval of zero width
    # when the models agree on all of a few groups.
    effective_sizes = sizes * group_count / len(differences)
    pseudo_variance = float((1 / (len(sizes) * (effective_sizes + 2)) ** 2).sum())
    sample_variance = float(residuals @ residuals) * group_count / (group_count - 1)
    variance = sample_variance + pseudo_variance * max_difference**2
    half_width = compute_t_critical_value(group_count - 1) * math.sqrt(variance)
    return IntervalEstimate(
        value, max(-max_difference, value - half_width), min(max_difference, value + half_width)
    )


def compute_mcnemar_p_value(differences: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the exact two-sided p-value for `differences` of -1, 0 or 1, permuting by group."""
    totals = sum_by_group(differences, group_ids).astype(np.int64)
    magnitudes = np.abs(totals[totals != 0])
    statistic = int(min(totals[totals > 0].sum(), -totals[totals < 0].sum()))
    if not len(magnitudes):
        return 1.0
    if (magnitudes == 1).all():
        return min(1.0, 2 * float(special.bdtr(statistic, len(magnitudes), 0.5)))
    # The null distribution of the sum of the groups that favor one model, up to the statistic.
    probabilities = np.zeros(statistic + 1)
    probabilities[0] = 1
    for magnitude in magnitudes:
        probabilities[magnitude:] += probabilities[:-magnitude].copy()
        probabilities /= 2
    return min(1.0, 2 * float(probabilities.sum()))


def compute_permutation_p_value(differences: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the two-sided p-value of a sign-flip test by group, for any per-image metric."""
    if np.isin(differences, (-1, 0, 1)).all():
        return compute_mcnemar_p_value(differences, group_ids)
    totals = sum_by_group(differences, group_ids)
    totals = totals[totals != 0]
    observed = abs(totals.sum()) * (1 - 1e-9)  # so that rounding cannot hide a tie
    generator = np.random.default_rng(0)
    extreme_count = 0
    for _ in range(PERMUTATION_COUNT // _PERMUTATION_BATCH_SIZE):
        signs = generator.integers(0, 2, (_PERMUTATION_BATCH_SIZE, len(totals)), np.int8) * 2 - 1
        extreme_count += int((np.abs((signs * totals).sum(1)) >= observed).sum())
    return (1 + extreme_count) / (PERMUTATION_COUNT + 1)


def estimate_welch_difference(a: np.ndarray, b: np.ndarray) -> IntervalEstimate:
    """Estimate mean(b) - mean(a) with Welch's interval. Each sample needs two values or more."""
    value = float(b.mean() - a.mean())
    variance_a, variance_b = a.var(ddof=1) / len(a), b.var(ddof=1) / len(b)
    variance = variance_a + variance_b
    if variance == 0:
        return IntervalEstimate(value, value, value)
    degrees_of_freedom = variance**2 / (variance_a**2 / (len(a) - 1) + variance_b**2 / (len(b) - 1))
    half_width = compute_t_critical_value(degrees_of_freedom) * math.sqrt(variance)
    return IntervalEstimate(value, value - half_width, value + half_width)
