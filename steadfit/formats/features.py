"""The embed stage's output for each split: backbone features, and near duplicates among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import TypeAdapter, with_config

from steadfit.core.disjoint_set import DisjointSet
from steadfit.core.io import compute_sha256, read_json, write_json
from steadfit.formats.arrays import load_rows, save_rows
from steadfit.formats.dataset import SPLITS, SampleIndex, Split
from steadfit.runtime.errors import SteadfitError, wrap_read_errors
from steadfit.runtime.migrations import (
    StoredRecord,
    add_format_version,
    apply_migrations,
    stored_as,
    to_stored_record,
)


@dataclass(frozen=True)
class FeatureSet(SampleIndex):
    """A sample index with one feature vector per image."""

    features: np.ndarray  # float32 N×D

    @classmethod
    def from_index(cls, index: SampleIndex, features: np.ndarray) -> "FeatureSet":
        return cls(index.labels, index.strata, index.keys, index.group_ids, features)


class NearDuplicate(NamedTuple):
    """A pair of near duplicates. The indices refer to train, val and test concatenated."""

    image_index: int
    earlier_index: int  # less than `image_index`
    similarity: float


@with_config(extra="forbid")
@dataclass(frozen=True)
class _FeatureMetadata:
    """The content of `<split>.json`."""

    sha256: str  # of the features' .npy file
    images_sha256: str | None
    # ModelMetadata.backbone_key, or None if the model is not pretrained.
    backbone_key: Annotated[str | None, stored_as("body")]
    # The pairs whose `image_index` is in this split.
    near_duplicates: Annotated[list[NearDuplicate], stored_as("near_copies")]


def _migrate_from_version_1(record: StoredRecord) -> None:
    record["near_copies"] = []


_MIGRATIONS = (_migrate_from_version_1,)


def save_features(
    directory: Path, split_name: str, rows: Iterable[np.ndarray], row_count: int, width: int
) -> np.ndarray:
    """Stream `rows` to a float32 `row_count` × `width` file, and return it memory-mapped."""
    path = directory / f"{split_name}.npy"
    save_rows(path, rows, "<f4", (row_count, width))
    return load_rows(path)


def save_feature_metadata(
    directory: Path,
    images_path: Path,
    backbone_key: str | None,
    near_duplicates: list[NearDuplicate],
) -> None:
    """Write a split's metadata, after `save_features`. `images_path` is its prepared .npy file."""
    metadata = _FeatureMetadata(
        sha256=compute_sha256(directory / images_path.name),
        images_sha256=compute_sha256(images_path) if backbone_key else None,
        backbone_key=backbone_key,
        near_duplicates=near_duplicates,
    )
    record = add_format_version(to_stored_record(metadata), _MIGRATIONS)
    write_json(directory / f"{images_path.stem}.json", record)


def load_features(directory: Path, split: Split, backbone_key: str) -> FeatureSet:
    """Load the features of `split`. Raise unless the backbone `backbone_key` computed them."""
    metadata = _load_feature_metadata(directory, split)
    if metadata.backbone_key != backbone_key:
        raise _make_stale_features_error(directory)
    return FeatureSet.from_index(split, load_rows(directory / f"{split.name}.npy", metadata.sha256))


def load_near_duplicates(directory: Path, splits: Sequence[Split]) -> list[NearDuplicate]:
    """Load the near duplicates in `splits`, which must be a prefix of train, val and test."""
    return [
        pair
        for split in splits
        for pair in _load_feature_metadata(directory, split).near_duplicates
    ]


def _load_feature_metadata(directory: Path, split: Split) -> _FeatureMetadata:
    path = directory / f"{split.name}.json"
    with wrap_read_errors(path):
        record = apply_migrations(read_json(path), _MIGRATIONS, path)
        metadata = TypeAdapter(_FeatureMetadata).validate_python(record)
    if metadata.backbone_key and metadata.images_sha256 != split.sha256:
        raise _make_stale_features_error(directory)
    return metadata


def _make_stale_features_error(directory: Path) -> SteadfitError:
    return SteadfitError(
        f"The features in {directory} were computed from other images, or other weights. "
        "Run `dvc repro --force`."
    )


def compute_standardization(
    features: np.ndarray, variance_floor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each column of the N×D `features`.

    `variance_floor` is a fraction of the mean variance, added to each variance. It prevents
    amplifying the noise in a nearly constant feature.
    """
    mean = features.mean(0, dtype=np.float64)
    chunks = np.array_split(features, features.size // 2**17 + 1)  # each fits in the CPU cache
    variance = sum(np.square(chunk - mean).sum(0) for chunk in chunks) / len(features)
    std = np.sqrt(variance + variance_floor * np.mean(variance)).clip(1e-12)
    return mean.astype(np.float32), std.astype(np.float32)


def load_splits(
    prepared_directory: Path,
    features_directory: Path,
    split_names: Sequence[str] = SPLITS,
    verify_images: bool = True,
) -> list[Split]:
    """Load train, val and optionally test, with the groups of near duplicates merged."""
    splits = [Split.load(prepared_directory, name, verify_images) for name in split_names]
    return merge_near_duplicate_groups(splits, load_near_duplicates(features_directory, splits))


def merge_near_duplicate_groups(splits: list[Split], pairs: list[NearDuplicate]) -> list[Split]:
    """Return `splits` with equal `group_ids` for the two images of each of `pairs`.

    Pairs between test and another split are ignored, so that test cannot affect train or val.
    """
    if not pairs:
        return splits
    group_ids = np.concatenate([split.group_ids for split in splits])
    test_start = len(splits[0]) + len(splits[1])
    train_val_pairs = [pair for pair in pairs if pair.image_index < test_start]
    test_pairs = [pair for pair in pairs if pair.earlier_index >= test_start]
    train_val_ids = _merge_groups(group_ids[:test_start], train_val_pairs)
    test_ids = _merge_groups(group_ids, test_pairs)[test_start:]
    split_offsets = np.cumsum([len(split) for split in splits])[:-1]
    ids_by_split = np.split(np.concatenate([train_val_ids, test_ids]), split_offsets)
    return [
        replace(split, group_ids=split_ids)
        for split, split_ids in zip(splits, ids_by_split, strict=True)
    ]


def _merge_groups(group_ids: np.ndarray, pairs: list[NearDuplicate]) -> np.ndarray:
    """Merge the groups of `pairs`, most similar first, up to a size of one fold (20% of rows)."""
    groups = DisjointSet(len(group_ids))
    first_row_by_group: dict[int, int] = {}
    for row, group_id in enumerate(group_ids.tolist()):
        groups.merge(row, first_row_by_group.setdefault(group_id, row))
    max_group_size = len(group_ids) / 5
    for row, earlier_row, _ in sorted(pairs, key=lambda pair: -pair.similarity):
        if groups.get_subset_size(row) + groups.get_subset_size(earlier_row) <= max_group_size:
            groups.merge(row, earlier_row)
    merged_ids = group_ids.copy()
    for rows in groups.list_subsets():
        if len(rows) > 1:
            merged_ids[rows] = group_ids[rows].min()
    return merged_ids
