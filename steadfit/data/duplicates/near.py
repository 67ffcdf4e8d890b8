"""Cluster near duplicates, and distinguish them from distinct images that are merely similar."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from steadfit.data.duplicates.similarity import SimilarPairs

MIN_NEAR_DUPLICATE_SIMILARITY = 0.95
# Increasingly strict limits on `SimilarPairs.peak_difference`. The loose ones allow clipped
# highlights and camera motion; the last allows only re-encoding, resizing and uniform brightening.
PEAK_DIFFERENCE_THRESHOLDS = (np.inf, 0.27, 0.18, 0.12, 0.08, 0.053, 0.035)
# A cluster up to this size is accepted at the first threshold, without a second one.
MAX_ISOLATED_CLUSTER_SIZE = 8
# A larger cluster is accepted only at the last threshold.
MAX_DUPLICATE_CLUSTER_SIZE = 24


def find_near_duplicate_clusters(
    pairs: SimilarPairs,
    labels: Sequence[Hashable],
    thresholds: Sequence[float] = PEAK_DIFFERENCE_THRESHOLDS,
) -> Iterator[tuple[int, ...]]:
    """Yield the image indices of each cluster of near duplicates, by single-linkage clustering.

    Distinct images on one background form a large component, which fragments as the `thresholds`
    on the peak difference tighten. A component of duplicates is stable from one to the next.
    """
    class_sizes = Counter(labels)
    previous_clusters: set[tuple[int, ...]] = set()
    for threshold in thresholds:
        pairs = pairs.select_rows(pairs.peak_difference <= threshold)
        clusters = find_connected_components(pairs, len(labels))
        accepted_indices: list[int] = []
        for cluster in clusters:
            label_counts = Counter(labels[index] for index in cluster)
            class_fraction = max(
                count / class_sizes[label] for label, count in label_counts.items()
            )
            is_small = len(cluster) <= MAX_DUPLICATE_CLUSTER_SIZE
            if threshold == thresholds[-1]:
                # A large cluster must have one label, and cover at most half of that class.
                is_accepted = is_small or (len(label_counts) == 1 and class_fraction <= 1 / 2)
            else:
                is_isolated = cluster in previous_clusters or (
                    threshold == thresholds[0] and len(cluster) <= MAX_ISOLATED_CLUSTER_SIZE
                )
                is_accepted = is_isolated and is_small and class_fraction <= 1 / 3
            if is_accepted:
                accepted_indices += cluster
                yield cluster
        pairs = pairs.select_rows(~np.isin(pairs.higher_index, accepted_indices))
        previous_clusters = set(clusters)


def find_connected_components(pairs: SimilarPairs, image_count: int) -> list[tuple[int, ...]]:
    """Return the connected components of two or more images, by hooking and pointer jumping."""
    roots = np.arange(image_count)
    while not np.array_equal(
        left_roots := roots[pairs.higher_index], right_roots := roots[pairs.lower_index]
    ):
        np.minimum.at(
            roots, np.maximum(left_roots, right_roots), np.minimum(left_roots, right_roots)
        )
        while not np.array_equal(roots, next_roots := roots[roots]):
            roots = next_roots
    linked_indices = np.flatnonzero(np.bincount(roots, minlength=image_count)[roots] > 1)
    components = defaultdict(list)
    for index, root in zip(linked_indices.tolist(), roots[linked_indices].tolist(), strict=True):
        components[root].append(index)
    return [tuple(indices) for indices in components.values()]
