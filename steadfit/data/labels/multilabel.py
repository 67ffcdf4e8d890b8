"""The label reader for multilabel classification: zero or more tags per image."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Self

import numpy as np

from steadfit.data.labels.base import (
    MULTILINE_LABEL_MESSAGE,
    LabelReader,
    are_single_valued,
    resolve_class_names,
    sort_class_names,
)
from steadfit.data.labels.tag_separators import TAG_SEPARATORS, detect_tag_separator, split_cell
from steadfit.data.manifest import Label
from steadfit.runtime.errors import SteadfitError, format_sample

NO_TAG_CATEGORY = "(no tag)"
VECTOR_SEPARATOR_PATTERN = re.compile(r"[;|,\s]+")


class MultilabelLabelReader(LabelReader):
    """Encodes each label as a boolean multi-hot row."""

    name = "tags"
    allows_empty_label = True
    allows_multiple_values = True

    @staticmethod
    def detect_labels(label_counts: Mapping[Label, int]) -> bool:
        cells = {cell for label in label_counts for cell in label}
        if not are_single_valued(label_counts):
            return len(cells) <= max(sum(label_counts.values()) / 2, 10)
        return bool(detect_tag_separator(cells, expects_tags=False)) or _are_bit_strings(cells)

    @staticmethod
    def split_vector_cell(cell: str) -> list[str]:
        """Split a cell such as `0110` or `0 1 1 0` into its elements."""
        return list(cell) if cell.isdecimal() else VECTOR_SEPARATOR_PATTERN.split(cell)

    @staticmethod
    def extend_class_order(class_order: Sequence[str], labels: Iterable[Label]) -> tuple[str, ...]:
        """Append every tag, since the tags in a class order are not split at separators."""
        return *class_order, *sort_class_names({tag for label in labels for tag in label})

    @staticmethod
    def get_validation_error(label: Label) -> str | None:
        return MULTILINE_LABEL_MESSAGE if any("\n" in cell for cell in label) else None

    @classmethod
    def from_labels(cls, locations: Mapping[Label, str], class_order: Sequence[str] = ()) -> Self:
        separator = _choose_separator(locations, class_order)
        tag_locations: dict[str, str] = {}
        for label, location in locations.items():
            for tag in (tag for cell in label for tag in split_cell(cell, separator)):
                tag_locations.setdefault(tag, location)
        if not tag_locations:
            raise SteadfitError("No image has a tag. Check data.label_column and data.task.")
        return cls(resolve_class_names(tag_locations, class_order, "tags"))

    @classmethod
    def canonicalize_labels(
        cls, locations: Mapping[Label, str], class_order: Sequence[str] = ()
    ) -> dict[Label, Label]:
        separator = _choose_separator(locations, class_order)
        return {
            label: tuple(sorted({tag for cell in label for tag in split_cell(cell, separator)}))
            for label in locations
        }

    def find_unknown_classes(self, label: Label) -> list[str]:
        known_tags = set(self.classes)
        tags = (tag for cell in label for tag in _parse_tags(cell, known_tags))
        return [tag for tag in tags if tag not in known_tags]

    def encode_labels(self, labels: Iterable[Label]) -> np.ndarray:
        known_tags = set(self.classes)
        tag_indices = {tag: index for index, tag in enumerate(self.classes)}

        @cache
        def get_tag_indices(label: Label) -> list[int]:
            tags = (tag for cell in label for tag in _parse_tags(cell, known_tags))
            return [tag_indices[tag] for tag in tags if tag in known_tags]

        labels = list(labels)
        targets = np.zeros((len(labels), len(self.classes)), bool)
        for row, label in zip(targets, labels, strict=True):
            row[get_tag_indices(label)] = True
        return targets

    def validate_train_targets(self, train_targets: np.ndarray) -> None:
        super().validate_train_targets(train_targets)
        if train_targets.all():
            raise SteadfitError(
                f"Every training image has the same tags ({format_sample(self.classes)}), so there "
                "is nothing to learn. Check data.label_column."
            )

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return the index of each image's rarest tag, or the tag count if it has none."""
        tags_by_frequency = targets.sum(0).argsort(kind="stable")
        rarest_tags = tags_by_frequency[targets[:, tags_by_frequency].argmax(1)]
        return np.asarray(np.where(targets.any(1), rarest_tags, len(self.classes)))

    def compute_stratum_memberships(self, targets: np.ndarray) -> list[list[int]]:
        return [np.flatnonzero(row).tolist() or [len(self.classes)] for row in targets]

    def group_rows_by_category(
        self, targets: np.ndarray, train_targets: np.ndarray
    ) -> dict[str, np.ndarray]:
        category_rows = dict(zip(self.classes, map(np.flatnonzero, targets.T), strict=True))
        if train_targets.any(1).all():
            return category_rows
        return category_rows | {NO_TAG_CATEGORY: np.flatnonzero(~targets.any(1))}


def _are_bit_strings(cells: set[str]) -> bool:
    """Return whether all `cells` are equally long strings such as `0110`, with a digit per tag."""
    has_one_length = len(set(map(len, cells))) == 1
    return has_one_length and all(re.fullmatch("[01]{3,}", cell) for cell in cells)


def _choose_separator(labels: Collection[Label], known_tags: Sequence[str]) -> str | None:
    """Return the separator between the tags in one cell, or None if each cell is one tag."""
    cells = {cell for label in labels for cell in label}
    if cells <= set(known_tags):
        return None
    separator = detect_tag_separator(cells, expects_tags=True)
    # Tags that are already separate, as from columns or lists, may contain commas and spaces.
    if separator in (",", " ") and any(len(label) > 1 for label in labels):
        uses_commas = detect_tag_separator(cells, expects_tags=False) == ","
        return "," if uses_commas else None
    return separator


def _parse_tags(cell: str, known_tags: set[str]) -> list[str]:
    """Split `cell` at the separator that gives the lowest fraction of unknown tags."""
    candidates = (split_cell(cell, separator) for separator in (None, *TAG_SEPARATORS))
    return min(candidates, key=lambda tags: len(set(tags) - known_tags) / max(len(tags), 1))
