"""Compute groups: sets of images that stay in one split and count once in confidence intervals."""

from collections.abc import Sequence

from steadfit.core.disjoint_set import DisjointSet
from steadfit.data.duplicates.near import (
    MIN_NEAR_DUPLICATE_SIMILARITY,
    PEAK_DIFFERENCE_THRESHOLDS,
    find_near_duplicate_clusters,
)
from steadfit.data.duplicates.similarity import find_similar_pairs
from steadfit.data.manifest import Sample
from steadfit.data.scan import ImageInfo, compute_hash64


def compute_group_ids(
    scanned_samples: Sequence[tuple[Sample, ImageInfo]], strata: Sequence[int]
) -> list[int]:
    """Return a group id for each sample.

    A group is a connected component of exact duplicates, near duplicates, and samples with the same
    data.group value. `strata` holds each sample's stratum, such as its class index.
    """
    if not scanned_samples:
        return []
    content_hashes = [info.content_hash for _, info in scanned_samples]
    group_keys = [_compute_group_key(sample, info) for sample, info in scanned_samples]
    components = DisjointSet(len(scanned_samples))
    first_rows: dict[int, int] = {}  # by content hash and by group key
    for row, (content_hash, group_key) in enumerate(zip(content_hashes, group_keys, strict=True)):
        components.merge(row, first_rows.setdefault(content_hash, row))
        components.merge(row, first_rows.setdefault(group_key, row))
    unique_rows = [first_rows[content_hash] for content_hash in sorted(set(content_hashes))]
    _merge_near_duplicates(components, scanned_samples, strata, unique_rows)

    # A group's id is its minimum key, so adding an image to a group rarely changes its split.
    group_ids = [0] * len(scanned_samples)
    for rows in components.list_subsets():
        group_id = min(group_keys[row] for row in rows)
        for row in rows:
            group_ids[row] = group_id
    return group_ids


def _compute_group_key(sample: Sample, info: ImageInfo) -> int:
    """Return the hash of the sample's data.group value, or else its content hash."""
    if sample.group is None:
        return info.content_hash
    return compute_hash64(b"group", sample.group.encode())


def _merge_near_duplicates(
    components: DisjointSet,
    scanned_samples: Sequence[tuple[Sample, ImageInfo]],
    strata: Sequence[int],
    unique_rows: list[int],
) -> None:
    """Merge the `components` of near duplicates. `unique_rows` has one row per content hash."""
    thumbnails = [info.thumbnail for _, info in scanned_samples]
    unique_thumbnails = [thumbnails[row] for row in unique_rows]
    pairs = find_similar_pairs(unique_thumbnails, MIN_NEAR_DUPLICATE_SIMILARITY)
    # With data.group set, only duplicates that pass the strictest threshold merge groups, and only
    # while enough groups remain for three splits.
    first_sample, _ = scanned_samples[0]
    has_user_groups = first_sample.group is not None
    thresholds = PEAK_DIFFERENCE_THRESHOLDS[-1:] if has_user_groups else PEAK_DIFFERENCE_THRESHOLDS
    max_merged_size = len(scanned_samples) / 3
    unique_strata = [strata[row] for row in unique_rows]
    for cluster in find_near_duplicate_clusters(pairs, unique_strata, thresholds):
        roots = {components.find_root(unique_rows[index]) for index in cluster}
        if not has_user_groups or sum(map(components.get_subset_size, roots)) <= max_merged_size:
            for root in roots:
                components.merge(root, min(roots))
