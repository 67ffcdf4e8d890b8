"""Assign each labeled image to train, val or test.

A group's split depends on a hash of its id, so adding images reassigns almost no existing ones.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import numpy as np

from steadfit.core.params import DataParams
from steadfit.data.decisions import LabelState
from steadfit.data.groups import compute_group_ids
from steadfit.data.labels import LabelReader
from steadfit.data.manifest import Sample
from steadfit.data.scan import ImageInfo, compute_hash64
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.formats.dataset import SPLITS, LabelChanges, ReviewMetadata

DEFAULT_TEST_FRACTION = 0.1
# With `test_fraction: auto`, a dataset with fewer groups gets no test split...
MIN_GROUPS_FOR_TEST = 1_000
# ...and a class with fewer groups contributes none to it.
MIN_CLASS_GROUPS_FOR_TEST = 20

ScannedSamples = Sequence[tuple[Sample, ImageInfo]]


class AssignedSample(NamedTuple):
    """A sample with its group and final split."""

    sample: Sample
    image_info: ImageInfo
    group_id: int
    split: str
    label_state: LabelState


def assign_group_ids(
    scanned_samples: ScannedSamples, compute_strata: Callable[[list[Sample]], list[int]]
) -> list[int]:
    """Return each sample's group id.

    The source's test split is grouped separately, so that it cannot affect train or val.
    """
    test_mask = np.array([sample.split == "test" for sample, _ in scanned_samples], bool)
    group_ids = np.zeros(len(scanned_samples), np.uint64)
    for rows in np.flatnonzero(~test_mask), np.flatnonzero(test_mask):
        subset = [scanned_samples[row] for row in rows.tolist()]
        strata = compute_strata([sample for sample, _ in subset])
        group_ids[rows] = compute_group_ids(subset, strata)
    return list(group_ids.tolist())


def assign_splits(
    scanned_samples: ScannedSamples,
    group_ids: Sequence[int],
    label_states: Sequence[LabelState],
    reader: LabelReader,
    params: DataParams,
) -> list[AssignedSample]:
    """Assign every sample a split, even a dropped one, so that dropping it reassigns no other."""
    samples, infos = zip(*scanned_samples, strict=True)
    targets = reader.encode_labels(sample.label_values for sample in samples)
    memberships = reader.compute_stratum_memberships(targets)
    train_only_groups = {
        group_id
        for group_id, state in zip(group_ids, label_states, strict=True)
        if state.is_train_only
    }
    source_splits = [sample.split for sample in samples]
    splits = generate_splits(source_splits, group_ids, memberships, params, train_only_groups)
    return list(map(AssignedSample, samples, infos, group_ids, splits, label_states))


def build_review_metadata(images: Sequence[AssignedSample], reader: LabelReader) -> ReviewMetadata:
    """Collect the train-only rows and label changes. Row indices skip dropped images."""
    train_only_rows: list[int] = []
    changes = {}
    for split in SPLITS:
        states = [image.label_state for image in images if image.split == split]
        active_states = [state for state in states if not state.is_dropped]
        if split == "train":
            train_only_rows = [
                row for row, state in enumerate(active_states) if state.is_train_only
            ]
        original_labels = {
            row: state.original_label
            for row, state in enumerate(active_states)
            if state.original_label is not None and state.original_label != state.label
            if not state.is_train_only and reader.can_score(state.original_label)
        }
        dropped_count = sum(state.is_dropped and not state.is_train_only for state in states)
        if original_labels or dropped_count:
            changes[split] = LabelChanges(
                np.array([*original_labels], int),
                reader.encode_labels(original_labels.values()),
                dropped_count,
            )
    return ReviewMetadata(tuple(train_only_rows), changes)


def generate_splits(
    source_splits: Sequence[str | None],
    group_ids: Sequence[int],
    stratum_memberships: Sequence[Sequence[int]],
    params: DataParams,
    train_only_groups: Set[int] = frozenset(),
) -> list[str]:
    """Return each image's split. Images that `source_splits` puts in val or test stay there.

    `stratum_memberships` lists each image's strata; where possible, every split gets each stratum.
    The groups in `train_only_groups` are never held out.
    """
    group_strata: dict[int, list[int]] = defaultdict(list)
    group_sizes: Counter[int] = Counter()
    for split, group_id, strata in zip(source_splits, group_ids, stratum_memberships, strict=True):
        if split not in HELD_OUT_SPLITS:
            group_strata[group_id] += strata
            group_sizes[group_id] += 1
    eligible_count = len(group_strata.keys() - train_only_groups)
    fractions = {
        "test": 0 if "test" in source_splits else _resolve_test_fraction(params, eligible_count),
        "val": 0 if "val" in source_splits else params.val_fraction,
    }

    # A duplicate of an image in the source's val must not enter test. The source's test split
    # imposes no such constraint.
    assignments = list(zip(source_splits, group_ids, strict=True))
    source_val_groups = {group_id for split, group_id in assignments if split == "val"}
    ineligible_groups = source_val_groups.union(train_only_groups)
    excluded_groups = {
        split: ineligible_groups | _find_oversized_groups(group_sizes, fraction)
        for split, fraction in fractions.items()
        if fraction
    }
    if "test" in excluded_groups and params.test_fraction == "auto":
        excluded_groups["test"] |= _find_groups_in_rare_strata(group_strata)

    group_splits = _split_groups(group_strata, fractions, excluded_groups, params.split_seed)
    return [
        split if split in HELD_OUT_SPLITS else group_splits[group_id]
        for split, group_id in assignments
    ]


def _resolve_test_fraction(params: DataParams, group_count: int) -> float:
    """Resolve `auto`. A test split under 100 images is too noisy to justify its scarce labels."""
    if params.test_fraction != "auto":
        return params.test_fraction
    return DEFAULT_TEST_FRACTION if group_count >= MIN_GROUPS_FOR_TEST else 0


def _find_oversized_groups(group_sizes: Counter[int], fraction: float) -> set[int]:
    """Return the groups over both 5× the median size and a quarter of a split of `fraction`."""
    median_size = statistics.median(group_sizes.values() or [0])
    image_count = group_sizes.total()
    oversized_groups = set()
    for group_id, size in group_sizes.most_common():
        if size <= max(5 * median_size, fraction * image_count / 4):
            break
        oversized_groups.add(group_id)
        image_count -= size
    return oversized_groups


def _find_groups_in_rare_strata(group_strata: dict[int, list[int]]) -> set[int]:
    return {
        group_id
        for group_ids in _index_groups_by_stratum(group_strata).values()
        if len(group_ids) < MIN_CLASS_GROUPS_FOR_TEST
        for group_id in group_ids
    }


def _index_groups_by_stratum(group_strata: dict[int, list[int]]) -> dict[int, list[int]]:
    stratum_groups = defaultdict(list)
    for group_id, strata in group_strata.items():
        for stratum in set(strata):
            stratum_groups[stratum].append(group_id)
    return stratum_groups


def _split_groups(
    group_strata: dict[int, list[int]],
    fractions: dict[str, float],
    excluded_groups: dict[str, set[int]],
    seed: int,
) -> dict[int, str]:
    """Return each group's split. `excluded_groups` lists the groups that a split cannot take."""
    random_values = {
        group_id: compute_hash64(str(seed).encode(), group_id.to_bytes(8)) / 2**64
        for group_id in group_strata
    }
    group_splits = {}
    for group_id, random_value in random_values.items():
        split = _select_split(random_value, fractions)
        group_splits[group_id] = "train" if group_id in excluded_groups.get(split, ()) else split
    _fill_missing_strata(
        group_splits, group_strata, random_values, {"train": set(), **excluded_groups}
    )
    return group_splits


def _select_split(random_value: float, fractions: dict[str, float]) -> str:
    """Map [0, 1) to a split. val and test are at opposite ends, so each resizes independently."""
    if random_value < fractions["val"]:
        return "val"
    return "test" if random_value >= 1 - fractions["test"] else "train"


def _fill_missing_strata(
    group_splits: dict[int, str],
    group_strata: dict[int, list[int]],
    random_values: dict[int, float],
    excluded_groups: dict[str, set[int]],
) -> None:
    """If a split lacks a stratum, reassign to it the group whose random value is nearest."""
    stratum_groups = _index_groups_by_stratum(group_strata)
    group_counts = Counter(
        (stratum, group_splits[group_id])
        for stratum, group_ids in stratum_groups.items()
        for group_id in group_ids
    )

    def can_move(group_id: int, split: str) -> bool:
        if group_id in excluded_groups[split]:
            return False
        # train has priority: a class that is missing from train is useless in the other splits.
        return split == "train" or all(
            group_counts[stratum, group_splits[group_id]] > 1 for stratum in group_strata[group_id]
        )

    for split in excluded_groups:
        target_value = {"val": 0, "train": 0.5, "test": 1}[split]
        for stratum in sorted(stratum_groups):
            if group_counts[stratum, split]:
                continue
            candidates = [
                group_id for group_id in stratum_groups[stratum] if can_move(group_id, split)
            ]
            if not candidates:
                continue
            moved_id = min(
                candidates, key=lambda group_id: abs(random_values[group_id] - target_value)
            )
            for moved_stratum in set(group_strata[moved_id]):
                group_counts[moved_stratum, group_splits[moved_id]] -= 1
                group_counts[moved_stratum, split] += 1
            group_splits[moved_id] = split
