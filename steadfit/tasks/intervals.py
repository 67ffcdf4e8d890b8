"""95% confidence intervals, clustered by group. docs/results.md gives the methods."""

import math
from statistics import NormalDist

import numpy as np

_Z_CRITICAL = NormalDist().inv_cdf(0.975)
_MAX_LOG_HALF_WIDTH = 10  # keeps an interval on the log scale finite


def compute_t_critical_value(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t distribution."""
    from scipy import special  # a lazy import, so that predict starts without SciPy

    return float(special.stdtrit(degrees_of_freedom, 0.975))


def sum_by_group(values: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the sum of `values` for each distinct group ID, in ascending order of ID."""
    _, group_indices = np.unique(group_ids, return_inverse=True)
    return np.bincount(group_indices, weights=values)


def compute_wilson_interval(is_correct: np.ndarray, group_ids: np.ndarray) -> tuple[float, float]:
    """Return the Wilson score interval of the mean of `is_correct`.

    Errors within a group are correlated, so n is the effective sample size.
    """
    n: float = len(is_correct)
    if not n:
        return 0.0, 1.0
    p = float(is_correct.mean())
    z = _Z_CRITICAL
    residuals = sum_by_group(is_correct - p, group_ids)
    group_count = len(residuals)
    if group_count < n:
        if group_count == 1:
            return 0.0, 1.0
        if 0 < p < 1:
            variance = float(residuals @ residuals) / n**2 * group_count / (group_count - 1)
            n = min(n, p * (1 - p) / max(variance, 1e-300))
        else:  # the correlation cannot be estimated, so each group counts as one image
            n = group_count
        z = compute_t_critical_value(group_count - 1)
    center = (p + z * z / (2 * n)) / (1 + z * z / n)
    half_width = z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n)) / (1 + z * z / n)
    return max(0.0, min(p, center - half_width)), min(1.0, max(p, center + half_width))


def compute_bounded_interval(
    value: float, influence: np.ndarray, group_ids: np.ndarray, extra_variance: float
) -> tuple[float, float]:
    """Return the interval of a smooth metric in [0, 1], shifted toward 0.5 as Wilson's is.

    `influence` is the derivative of `value` with respect to each image's weight.
    """
    half_width = min(_compute_half_width(influence, group_ids, extra_variance), 1)
    shrinkage = min(1, half_width**2 / max(value * (1 - value), 1e-12))
    center = value + (0.5 - value) * shrinkage * min(1, 2 * half_width)
    return max(0, min(value, center - half_width)), min(1, max(value, center + half_width))


def compute_log_scale_interval(
    values: np.ndarray, group_ids: np.ndarray, denominators: np.ndarray | None = None
) -> tuple[float, float, float]:
    """Return (estimate, low, high), with an interval that is symmetric on the log scale.

    The estimate is the mean of the non-negative `values`, divided by that of any `denominators`.
    """
    denominators = np.ones_like(values) if denominators is None else denominators
    if not values.any():
        return 0.0, 0.0, 0.0
    estimate = float(values.sum() / denominators.sum())
    influence = values / values.sum() - denominators / denominators.sum()
    factor = math.exp(min(_compute_half_width(influence, group_ids), _MAX_LOG_HALF_WIDTH))
    return estimate, estimate / factor, estimate * factor


def _compute_half_width(
    influence: np.ndarray, group_ids: np.ndarray, extra_variance: float = 0
) -> float:
    """Return the half-width by the delta method, from each image's `influence` on the estimate."""
    group_influence = sum_by_group(influence, group_ids)
    group_count = len(group_influence)
    if group_count < 2:
        return math.inf
    # Satterthwaite's degrees of freedom: a variance that a few groups dominate is itself uncertain.
    squares = group_influence**2
    variance_of_variance = float(np.square(squares - squares.mean()).sum())
    variance = float(squares.sum())
    degrees_of_freedom: float = group_count - 1
    if variance_of_variance:
        degrees_of_freedom = min(degrees_of_freedom, 2 * variance**2 / variance_of_variance)
    standard_error = math.sqrt(variance * group_count / (group_count - 1) + extra_variance)
    return compute_t_critical_value(degrees_of_freedom) * standard_error
