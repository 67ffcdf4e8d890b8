"""The label reader for regression: one number per image."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from steadfit.data.labels.base import LabelReader, are_single_valued
from steadfit.data.labels.parsing import parse_number
from steadfit.data.manifest import Label
from steadfit.runtime.errors import SteadfitError, format_sample
from steadfit.tasks.regression import ValueBins

MAX_TARGET_MAGNITUDE = 1e30  # well within the range of float32
MAX_CATEGORICAL_INTEGER_COUNT = 10  # up to this many distinct integers are always classes
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class RegressionLabelReader(LabelReader):
    """Encodes each label as a float64 value."""

    name = "number"
    has_class_names = False

    @staticmethod
    def detect_labels(label_counts: Mapping[Label, int]) -> bool:
        if not are_single_valued(label_counts):
            return False
        return _are_measurements(_count_numeric_values(label_counts))

    @staticmethod
    def get_validation_error(label: Label) -> str | None:
        if not label:
            return "has no value"
        invalid_cells = [cell for cell in label if parse_number(cell) is None]
        if invalid_cells:
            return f"has {invalid_cells[0]!r}, which is not a finite number"
        if len(set(map(parse_number, label))) > 1:
            return f"has several values: {format_sample(label)}"
        if abs(_parse_target(label)) > MAX_TARGET_MAGNITUDE:
            return f"has {label[0]!r}, whose magnitude exceeds {MAX_TARGET_MAGNITUDE:g}"
        return None

    @classmethod
    def from_labels(cls, locations: Mapping[Label, str], class_order: Sequence[str] = ()) -> Self:
        reader = cls(("value",))
        reader.validate_new_labels(locations)
        return reader

    @classmethod
    def canonicalize_labels(
        cls, locations: Mapping[Label, str], class_order: Sequence[str] = ()
    ) -> dict[Label, Label]:
        postprocessor = cls.from_labels(locations).postprocessor
        return {label: (postprocessor.format_target(_parse_target(label)),) for label in locations}

    def validate_new_labels(self, locations: Mapping[Label, str]) -> None:
        """Raise if a value may have a thousands separator: `1,250`, or `1.250` next to `0,5`."""
        cell_locations = {label[0]: location for label, location in locations.items()}
        ambiguous_cells = list(filter(_AMBIGUOUS_NUMBER_PATTERN.fullmatch, cell_locations))
        other_cells = cell_locations.keys() - set(ambiguous_cells)
        separators = {character for cell in other_cells for character in ".," if character in cell}
        for cell in ambiguous_cells:
            is_decimal = separators == {","} if "," in cell else "," not in separators
            if not is_decimal:
                raise SteadfitError(
                    f"{cell_locations[cell]}: {cell!r} may have a thousands separator or a decimal "
                    "separator. Write the column with decimal points and no thousands separators."
                )

    def encode_labels(self, labels: Iterable[Label]) -> np.ndarray:
        return np.array(list(map(_parse_target, labels)), np.float64)

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64)

    def group_rows_by_category(
        self, targets: np.ndarray, train_targets: np.ndarray
    ) -> dict[str, np.ndarray]:
        return ValueBins.from_values(train_targets).group_rows(targets)

    def find_missing_classes(self, targets: np.ndarray) -> list[str]:
        return []

    def validate_train_targets(self, train_targets: np.ndarray) -> None:
        if len(train_targets) and train_targets.min() == train_targets.max():
            raise SteadfitError(
                f"Every training image has the value {train_targets[0]:.10g}, so there is nothing "
                "to learn. Check data.label_column."
            )


def _count_numeric_values(label_counts: Mapping[Label, int]) -> Counter[float]:
    """Count the images per value. The result is empty unless over 80% of the labels are numeric."""
    values = {label: parse_number(label[0]) for label in label_counts}
    value_counts: Counter[float] = Counter()
    for label, value in values.items():
        if value is not None:
            value_counts[value] += label_counts[label]
    non_numeric_count = list(values.values()).count(None)
    return value_counts if non_numeric_count < len(values) / 5 else Counter()


def _are_measurements(value_counts: Counter[float]) -> bool:
    """Return whether the values are regression targets rather than class indices."""
    if any(value % 1 for value in value_counts):
        return True
    if len(value_counts) <= MAX_CATEGORICAL_INTEGER_COUNT:
        return False
    # Class indices are consecutive from 0 or 1, and each has an image for every split.
    minimum, maximum = min(value_counts), max(value_counts)
    are_consecutive = minimum in (0, 1) and maximum - minimum + 1 == len(value_counts)
    return not (are_consecutive and min(value_counts.values()) >= 3)


def _parse_target(label: Label) -> float:
    return parse_number(label[0]) or 0.0
