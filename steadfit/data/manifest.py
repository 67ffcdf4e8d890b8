"""The manifest: one row per image. Source readers return it, and later code reads only it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from steadfit.data.source_files import SourceFiles
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.runtime.errors import format_sample, pluralize

# One image's label as text: a class name, a regression value, or zero or more tags.
Label = tuple[str, ...]


class Sample(NamedTuple):
    """One row of a manifest."""

    id: str
    label: Label | None  # None if the image is unlabeled
    image: str | np.ndarray  # a file path, or H×W×C pixels
    split: str | None = None  # None unless the source assigns one
    group: str | None = None  # the data.group value
    source_location: str = ""  # the label's location in a table, such as "labels.csv, line 3"
    file: str = ""  # the source file that contains the image

    @property
    def label_values(self) -> Label:
        """The label, or `()` if it is None, for code that handles only labeled samples."""
        return self.label or ()

    @property
    def display_location(self) -> str:
        """The label's location and the sample id, for error messages."""
        return f"{self.source_location}: {self.id}" if self.source_location else self.id


@dataclass(frozen=True)
class LabelProvenance:
    """Where a manifest's labels come from."""

    files: tuple[str, ...] = ()  # tables or array files
    columns: tuple[str, ...] = ()  # of those tables, in the syntax of data.label_column
    has_indicator_columns: bool = False  # each column is named for a class or tag, and holds 0 or 1
    is_row_count: bool = False  # the label is the number of table rows for the image
    is_fallback_column: bool = False  # the column was chosen because no other remained
    directories: tuple[str, ...] = ()  # the class directories, such as "train/oak/"
    uses_label_pattern: bool = False  # data.label_pattern
    uses_decisions: bool = False  # from `steadfit review`

    @property
    def column_description(self) -> str:
        """The label columns as a phrase, for messages."""
        if self.is_row_count:
            return "the row count of each image"
        noun = "column" if len(self.columns) == 1 else "columns"
        return f"{noun} {format_sample(self.columns)}"

    def __str__(self) -> str:
        descriptions = []
        if self.columns or self.is_row_count:
            descriptions.append(f"{format_sample(self.files)}, {self.column_description}")
        elif self.files:
            descriptions.append(format_sample(self.files))
        if self.directories:
            descriptions.append("the directory names")
        if self.uses_label_pattern:
            descriptions.append("data.label_pattern")
        if self.uses_decisions:
            descriptions.append("your decisions")
        return " and ".join(descriptions)


class SplitProvenance(NamedTuple):
    """Where a source's split comes from: a directory, a file name, or a column of a table."""

    directory: str = ""
    file: str = ""
    column: str = ""

    def __str__(self) -> str:
        return f"{self.file}, column {self.column}" if self.column else self.directory or self.file


@dataclass(frozen=True)
class Omissions:
    """The contents of a source that have no row in its manifest."""

    unread_files: tuple[str, ...] = ()  # non-image files that no reader used
    excluded_files: tuple[str, ...] = ()  # by data.exclude
    unlisted_images: tuple[str, ...] = ()  # images that are in no split list
    skipped_rows: tuple[str, ...] = ()  # list rows that match no image, each with its location
    unused_arrays: tuple[str, ...] = ()  # of a .npz file


@dataclass(frozen=True)
class Manifest:
    """A source's samples, and metadata about how they were read."""

    samples: tuple[Sample, ...]
    files: SourceFiles
    label_provenance: LabelProvenance
    split_provenance: tuple[SplitProvenance, ...]  # of val and test, if the source defines them
    omissions: Omissions
    unused_columns: tuple[str, ...] = ()  # the tables' other columns, such as `patient`
    used_params: frozenset[str] = frozenset()  # the data.* params that affected the reader
    class_order: tuple[str, ...] = ()  # if the source defines one; the default is natural order
    has_categorical_labels: bool = False  # even if they look numeric, as with directory names
    safe_augmentations: tuple[str, ...] = ()
    is_pixel_table: bool = False
    is_public: bool = False

    @cached_property
    def labeled_samples(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.label is not None]

    @cached_property
    def unlabeled_samples(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.label is None]

    @property
    def source_splits(self) -> list[str]:
        """The held-out splits (val, test) for which the source has labeled samples."""
        labeled_splits = {sample.split for sample in self.labeled_samples}
        return [split for split in HELD_OUT_SPLITS if split in labeled_splits]

    def describe_omissions(self) -> list[str]:
        """Return one note per category of source content that is neither trained on nor scored."""
        omissions = self.omissions
        unlabeled_ids = [sample.id for sample in self.unlabeled_samples]
        unlabeled_hint = " `steadfit predict` and `steadfit review` accept them."
        categories = [
            (unlabeled_ids, "image", " with no label", unlabeled_hint),
            (omissions.unlisted_images, "image", " in no split list", ""),
            (omissions.unread_files, "other file", "", ""),
            (omissions.excluded_files, "file", " matching data.exclude", ""),
            (omissions.unused_arrays, "array", "", ""),
        ]
        notes = [
            f"Skipped {pluralize(len(names), noun)}{reason} ({format_sample(names)}).{hint}"
            for names, noun, reason, hint in categories
            if names
        ]
        if omissions.skipped_rows:
            rows_text = pluralize(len(omissions.skipped_rows), "row")
            notes.append(f"Skipped {rows_text}, such as {omissions.skipped_rows[0]}.")
        return notes


def build_array_samples(
    images: np.ndarray, labels: Sequence[Label], split: str | None, file: str
) -> list[Sample]:
    """Return one sample per row of `images` (N×H×W×C), with the id `<split or all>/<row>`."""
    rows = enumerate(zip(np.asarray(images), labels, strict=True))
    return [
        Sample(f"{split or 'all'}/{row}", label, image, split, file=file)
        for row, (image, label) in rows
    ]
