"""Detect sentinel values, such as -1 or 9999 for "unknown", in a label column."""

import math
import re
from collections import Counter

import numpy as np

from steadfit.data.labels.parsing import parse_number

# `#.+` matches spreadsheet errors such as #DIV/0!.
_MISSING_VALUE_PATTERN = re.compile(r"nan|n/a|\?|#.+", re.IGNORECASE)
_COMMON_SENTINEL_PATTERN = re.compile(r"-?99+(\.9+)?|-1|-32768|32767|65535|255")
_MIN_OUTLIER_GAP_RATIO = 50  # relative to the range of the values below the gap


def find_sentinel_values(cell_counts: Counter[str]) -> set[str]:
    """Return the likely sentinels in `cell_counts`, which holds the image count of each label."""
    missing_cells = set(filter(_MISSING_VALUE_PATTERN.fullmatch, cell_counts))
    cell_values = {cell: parse_number(cell) for cell in cell_counts.keys() - missing_cells}
    numeric_cells = {cell for cell, value in cell_values.items() if value is not None}
    if numeric_cells == {"-1"} and len(cell_values) > 2:  # -1 among class names
        return numeric_cells
    value_counts: Counter[float] = Counter()
    for cell, value in cell_values.items():
        if value is None or math.isinf(value):
            return set()
        value_counts[value] += cell_counts[cell]
    if len(value_counts) < 2:
        return set()
    outliers = _find_outliers(value_counts)
    return missing_cells | {cell for cell, value in cell_values.items() if value in outliers}


def _find_outliers(value_counts: Counter[float]) -> set[float]:
    """Return the common sentinels that are out of range, and rare values beyond a large gap."""
    candidates = {
        value for value in value_counts if _COMMON_SENTINEL_PATTERN.fullmatch(f"{value:.10g}")
    }
    regular_values = sorted(value_counts.keys() - candidates)
    outliers = {value for value in candidates if _is_out_of_range(value, regular_values)}

    values = np.array(sorted(value_counts.keys() - outliers))
    extreme_values = {
        *_find_upper_outliers(values),
        *(-value for value in _find_upper_outliers(-values[::-1])),
    }
    # Values that cover over 20% of the images are a second mode, not outliers.
    if 5 * sum(value_counts[value] for value in extreme_values) <= value_counts.total():
        outliers |= extreme_values
    return outliers


def _is_out_of_range(value: float, sorted_values: list[float]) -> bool:
    if len(sorted_values) < 2:
        return False
    low, high = sorted_values[0], sorted_values[-1]
    if value < 0 <= low:
        return True
    return max(value - high, low - value) > 2 * (high - low) and abs(value) > max(-low, high)


def _find_upper_outliers(sorted_values: np.ndarray) -> list[float]:
    """Return the values after the first gap above the median that exceeds the gap ratio."""
    if len(sorted_values) < 3:
        return []
    median_index = max((len(sorted_values) - 1) // 2, 1)
    ranges = sorted_values[median_index:-1] - sorted_values[(len(sorted_values) - 1) // 4]
    gaps = np.diff(sorted_values[median_index:])
    gap_indices = np.flatnonzero(gaps > _MIN_OUTLIER_GAP_RATIO * ranges)
    if not len(gap_indices):
        return []
    return list(sorted_values[median_index + gap_indices[0] + 1 :].tolist())
