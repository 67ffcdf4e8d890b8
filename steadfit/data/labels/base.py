"""The interface of label readers, and the ordering and validation of their class names."""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from steadfit.data.manifest import Label
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.postprocess import Postprocessor, get_postprocessor_type
from steadfit.tasks import get_task_type

MAX_CLASS_COUNT = 10_000
MULTILINE_LABEL_MESSAGE = "has a label that spans several lines; is a quote left open?"


@dataclass(frozen=True)
class LabelReader(ABC):
    """Converts one task's text labels to target arrays.

    In every method, `locations` maps each distinct label to its first location in the source.
    """

    classes: tuple[str, ...]  # the name of each model output

    name: ClassVar[str]  # the value of data.task
    has_class_names: ClassVar[bool] = True  # labels name classes or tags, and are not quantities
    allows_empty_label: ClassVar[bool] = False  # otherwise, an image without a value is unlabeled
    allows_multiple_values: ClassVar[bool] = False  # in one image's label

    @property
    def postprocessor(self) -> Postprocessor:
        """The task's postprocessor, which formats targets as text."""
        return get_postprocessor_type(self.name)(self.classes)

    @staticmethod
    def detect_labels(label_counts: Mapping[Label, int]) -> bool:
        """Return whether labels with these image counts suit this task better than the default."""
        return False

    @staticmethod
    def suggest_other_tasks(labels: Collection[Label]) -> list[str]:
        """Return the tasks to offer if some of `labels` are invalid for this one."""
        return []

    @staticmethod
    def split_vector_cell(cell: str) -> list[str]:
        """Split `cell` into its elements, if this task may read it as a multi-hot vector."""
        return [cell]

    @staticmethod
    def extend_class_order(class_order: Sequence[str], labels: Iterable[Label]) -> tuple[str, ...]:
        """Return a class order under which `from_labels` leaves canonical `labels` unchanged."""
        return tuple(class_order)

    @staticmethod
    @abstractmethod
    def get_validation_error(label: Label) -> str | None:
        """Return why `label` is invalid in any dataset, as a phrase to follow the sample id."""

    @classmethod
    @abstractmethod
    def from_labels(cls, locations: Mapping[Label, str], class_order: Sequence[str] = ()) -> Self:
        """Create a reader for these labels. The classes in `class_order` come first."""

    @classmethod
    def canonicalize_labels(
        cls, locations: Mapping[Label, str], class_order: Sequence[str] = ()
    ) -> dict[Label, Label]:
        """Map each label to the spelling that decisions use. The set need not be trainable."""
        return {label: label for label in locations}

    def validate_new_labels(self, locations: Mapping[Label, str]) -> None:
        """Raise if any of these labels is ambiguous."""
        return

    def find_unknown_classes(self, label: Label) -> list[str]:
        """Return the classes or tags of `label` that are not in `classes`."""
        return []

    def can_score(self, label: Label) -> bool:
        """Return whether `label` can be encoded as a target."""
        return True

    @abstractmethod
    def encode_labels(self, labels: Iterable[Label]) -> np.ndarray:
        """Return the targets, with one row per label."""

    @abstractmethod
    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return one stratum index per image, for stratified folds and sampling."""

    def compute_stratum_memberships(self, targets: np.ndarray) -> list[list[int]]:
        """Return each image's strata for splitting. Every split should contain every stratum."""
        return [[stratum] for stratum in self.compute_strata(targets).tolist()]

    @abstractmethod
    def group_rows_by_category(
        self, targets: np.ndarray, train_targets: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Map each category to its rows of `targets`. `train_targets` defines the categories."""

    def find_missing_classes(self, targets: np.ndarray) -> list[str]:
        """Return the classes or tags that do not occur in `targets`."""
        category_rows = self.group_rows_by_category(targets, targets)
        return [name for name in self.classes if not len(category_rows[name])]

    def validate_train_targets(self, train_targets: np.ndarray) -> None:
        """Raise if a model cannot be trained on `train_targets`."""
        missing_classes = self.find_missing_classes(train_targets)
        if missing_classes:
            raise SteadfitError(
                f"val or test has {get_task_type(self.name).plural_noun} that train lacks: "
                f"{', '.join(missing_classes[:20])}. Add training images for them, fix their "
                "spelling, or set data.exclude."
            )


def are_single_valued(label_counts: Mapping[Label, int]) -> bool:
    """Return whether images have one value each, given the image count of each label."""
    multi_valued_count = sum(count for label, count in label_counts.items() if len(label) > 1)
    # Up to 5% of images with several values are treated as errors, which validation lists by row.
    return () not in label_counts and multi_valued_count <= sum(label_counts.values()) / 20


def resolve_class_names(
    locations: Mapping[str, str], class_order: Sequence[str], plural_noun: str
) -> tuple[str, ...]:
    """Sort the names in `locations`. Raise if there are too many, or two normalize to one.

    `plural_noun` is "classes" or "tags", for error messages.
    """
    if len(locations) > MAX_CLASS_COUNT:
        raise SteadfitError(
            f"The data has {len(locations):,} {plural_noun}, past the limit of "
            f"{MAX_CLASS_COUNT:,}. If the labels are ids or measurements, set data.label_column or "
            "data.task."
        )
    names = sort_class_names(locations, class_order)
    first_spellings: dict[str, str] = {}
    for name in names:
        first_spelling = first_spellings.setdefault(normalize_name(name), name)
        if first_spelling != name:
            raise SteadfitError(
                f"The {plural_noun} {first_spelling!r} ({locations[first_spelling]}) and {name!r} "
                f"({locations[name]}) differ only in case or formatting. Rename one."
            )
    return tuple(names)


def sort_class_names(names: Iterable[str], class_order: Sequence[str] = ()) -> list[str]:
    """Sort `names`: first those in `class_order`, then the others in natural order."""
    from natsort import natsort_keygen  # slow to import, and needed only to read a source

    natural_key = natsort_keygen(key=str.casefold)
    indices = {name: index for index, name in enumerate(dict.fromkeys(class_order))}
    return sorted(names, key=lambda name: (indices.get(name, math.inf), natural_key(name), name))


def normalize_name(name: str) -> str:
    """Return a key that is equal for two spellings of one name: `Cat` and `cat`, `1.0` and `1`."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    printable_text = "".join(filter(str.isprintable, " ".join(words)))
    return re.sub(r"(?<=\d)\.0+$|\.$", "", printable_text)
