"""The label reader for classification: one class per image."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from steadfit.data.labels.base import MULTILINE_LABEL_MESSAGE, LabelReader, resolve_class_names
from steadfit.data.labels.multilabel import MultilabelLabelReader
from steadfit.data.manifest import Label
from steadfit.runtime.errors import SteadfitError, format_sample
from steadfit.tasks.classification import group_rows_by_class


class ClassificationLabelReader(LabelReader):
    """Encodes each label as an int64 class index."""

    name = "class"

    @staticmethod
    def suggest_other_tasks(labels: Collection[Label]) -> list[str]:
        return [MultilabelLabelReader.name] if any(len(label) > 1 for label in labels) else []

    @staticmethod
    def get_validation_error(label: Label) -> str | None:
        if len(label) > 1:
            return f"has several labels: {format_sample(list(map(repr, label)))}"
        if not label:
            return "has no class"
        return MULTILINE_LABEL_MESSAGE if "\n" in label[0] else None

    @classmethod
    def from_labels(cls, locations: Mapping[Label, str], class_order: Sequence[str] = ()) -> Self:
        class_locations = {name: location for (name,), location in locations.items()}
        classes = resolve_class_names(class_locations, class_order, "classes")
        if len(classes) < 2:
            raise SteadfitError(
                f"The data has a single class, '{''.join(classes)}'. Classification needs at least "
                "two."
            )
        return cls(classes)

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.classes)}

    def find_unknown_classes(self, label: Label) -> list[str]:
        return [name for name in label if name not in self._class_indices]

    def can_score(self, label: Label) -> bool:
        return not self.find_unknown_classes(label)

    def encode_labels(self, labels: Iterable[Label]) -> np.ndarray:
        return np.array([self._class_indices[name] for (name,) in labels], np.int64)

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def group_rows_by_category(
        self, targets: np.ndarray, train_targets: np.ndarray
    ) -> dict[str, np.ndarray]:
        return group_rows_by_class(targets, self.classes)
