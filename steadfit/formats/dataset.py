"""The prepared dataset, which the extract stage writes and every later stage reads.

Each split has separate files, so that training depends on nothing in the test split.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import TypeAdapter, with_config

from steadfit.core.io import read_json, write_bytes, write_json
from steadfit.formats.arrays import load_arrays, load_rows, save_arrays, save_rows
from steadfit.runtime.errors import wrap_read_errors
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.migrations import (
    StoredRecord,
    add_format_version,
    apply_migrations,
    migrate_intensity_window,
    stored_as,
    to_stored_record,
)

SPLITS = ("train", "val", "test")
_INFO_FILENAME = "dataset.json"
_REVIEW_FILENAME = "reviewed.npz"
_LABEL_CHANGE_KEYS = ("rows", "first", "dropped")  # the stored key of each LabelChanges field


@with_config(extra="forbid")
@dataclass(frozen=True)
class DatasetInfo:
    """The properties that all splits have in common, stored in dataset.json."""

    task: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    safe_augmentations: tuple[str, ...] = ()
    pixel_table: bool = False
    public: bool = False  # per-image labels may be committed to git
    # The splits that extract took from train, because the source lacks them.
    generated_splits: Annotated[tuple[str, ...], stored_as("carved")] = ()
    grouped: bool = False  # the param data.group is set

    def save(self, directory: Path) -> None:
        record = add_format_version(to_stored_record(self), _MIGRATIONS)
        write_json(directory / _INFO_FILENAME, record)

    @classmethod
    def load(cls, directory: Path) -> "DatasetInfo":
        """Read dataset.json in `directory`, in any released format version."""
        path = directory / _INFO_FILENAME
        with wrap_read_errors(path):
            record = apply_migrations(read_json(path), _MIGRATIONS, path)
            return TypeAdapter(cls).validate_python(record)


def _migrate_from_version_1(record: StoredRecord) -> None:
    migrate_intensity_window(record["preprocessing"])
    record["task"] = "class"


def _migrate_from_version_2(record: StoredRecord) -> None:
    record["preprocessing"]["jpeg_draft"] = True


_MIGRATIONS = (_migrate_from_version_1, _migrate_from_version_2)


@dataclass(frozen=True)
class SampleIndex:
    """Per-image data other than pixels. Each array has one row per image."""

    labels: np.ndarray  # the targets, in the task's encoding
    strata: np.ndarray  # stratum indices from 0, for stratified sampling
    keys: np.ndarray  # content hashes, which identify the images
    group_ids: np.ndarray  # equal for duplicates, near duplicates and one value of data.group

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def group_count(self) -> int:
        """The number of distinct `group_ids`."""
        return len(np.unique(self.group_ids))

    def assign_folds(self, seed: int) -> np.ndarray:
        """Return each image's fold index, for stratified group k-fold cross-validation.

        A small dataset gets 10 folds instead of 5, because it is hurt more by holding out 20%.
        """
        fold_count = 10 if len(self) < 1_000 else 5
        _, first_rows, group_indices = np.unique(
            self.group_ids, return_index=True, return_inverse=True
        )
        # Shuffle the groups within each stratum, then assign them to folds round-robin.
        random_values = np.random.default_rng([seed, 2]).random(len(first_rows))
        group_ranks = np.lexsort((random_values, self.strata[first_rows])).argsort()
        return np.asarray(group_ranks[group_indices] % fold_count)


@dataclass(frozen=True)
class Split(SampleIndex):
    """One split's index and images."""

    name: str
    images: np.ndarray  # uint8 N×H×W×C, memory-mapped
    sha256: str  # of the images' .npy file

    @property
    def index(self) -> SampleIndex:
        return SampleIndex(self.labels, self.strata, self.keys, self.group_ids)

    @classmethod
    def load(cls, directory: Path, name: str, verify_images: bool = True) -> "Split":
        """Load the split `name`. `verify_images` checks their hash, which reads the whole file."""
        index_path = directory / f"{name}.index.npz"
        columns = load_arrays(index_path)
        with wrap_read_errors(index_path):
            columns.setdefault("strata", columns["labels"])  # format version 1 has no strata
            sha256 = str(columns.pop("sha256"))
            columns["group_ids"] = columns.pop("units")
        images = load_rows(directory / f"{name}.npy", sha256 if verify_images else None)
        return cls(**columns, name=name, images=images, sha256=sha256)


def save_split(
    directory: Path,
    split_name: str,
    images: Iterable[np.ndarray],
    image_shape: tuple[int, int, int],
    ids: Sequence[str],
    index: SampleIndex,
) -> None:
    """Write a split's uint8 `images`, their `index`, and `ids`, their names in the source."""
    sha256 = save_rows(directory / f"{split_name}.npy", images, "|u1", (len(ids), *image_shape))
    arrays = {
        "sha256": sha256,
        "labels": index.labels,
        "strata": index.strata,
        "keys": index.keys,
        "units": index.group_ids,
    }
    save_arrays(directory / f"{split_name}.index.npz", arrays)
    # The ids are stored separately, so that renaming a source file does not trigger training.
    write_bytes(directory / f"{split_name}.ids.json", json.dumps(list(ids)).encode())


def load_image_ids(directory: Path, split_name: str) -> list[str]:
    """Return the source name of each image in a split, in row order."""
    return list(read_json(directory / f"{split_name}.ids.json"))


def select_rows[Samples: SampleIndex](samples: Samples, rows: np.ndarray | slice) -> Samples:
    """Index every column of `samples`, a SampleIndex or FeatureSet, with `rows`."""
    return type(samples)(**{name: column[rows] for name, column in vars(samples).items()})


def concatenate_rows[Samples: SampleIndex](chunks: Sequence[Samples]) -> Samples:
    """Concatenate `chunks`, which all have the same type, column by column."""
    columns = {
        name: np.concatenate([vars(chunk)[name] for chunk in chunks]) for name in vars(chunks[0])
    }
    return type(chunks[0])(**columns)


def merge_val_into_train[Samples: SampleIndex](
    train: Samples, val: Samples
) -> tuple[Samples, Samples]:
    """Return `train` extended with `val`, and an empty val, for a head that is fitted on both."""
    return concatenate_rows([train, val]), select_rows(val, slice(0))


class LabelChanges(NamedTuple):
    """The changes that review made to one split's original labels."""

    rows: np.ndarray  # the indices of the relabeled images
    original_targets: np.ndarray  # the targets of `rows` before review
    dropped_count: int


@dataclass(frozen=True)
class ReviewMetadata:
    """The effects of review that matter for evaluation, stored in reviewed.npz."""

    # The rows of train that review did not sample at random, and that are therefore never scored.
    train_only_rows: tuple[int, ...] = ()
    # By split name. A split without changes has no entry.
    label_changes: dict[str, LabelChanges] = field(default_factory=dict)

    def save(self, directory: Path) -> None:
        arrays: dict[str, object] = {"only_train": np.array(self.train_only_rows, np.int64)}
        for split_name, changes in self.label_changes.items():
            for key, value in zip(_LABEL_CHANGE_KEYS, changes, strict=True):
                arrays[f"{split_name}.{key}"] = value
        save_arrays(directory / _REVIEW_FILENAME, arrays)

    @classmethod
    def load(cls, directory: Path) -> "ReviewMetadata":
        """Read reviewed.npz in `directory`. Before format version 3, the result is empty."""
        path = directory / _REVIEW_FILENAME
        if not path.exists():
            return cls()
        arrays = load_arrays(path)
        label_changes = {}
        for split_name in (key.removesuffix(".rows") for key in arrays if key.endswith(".rows")):
            rows, original_targets, dropped_count = (
                arrays[f"{split_name}.{key}"] for key in _LABEL_CHANGE_KEYS
            )
            label_changes[split_name] = LabelChanges(rows, original_targets, int(dropped_count))
        return cls(tuple(arrays["only_train"].tolist()), label_changes)
