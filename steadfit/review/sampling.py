"""Active learning: selects the next images to label, by diversity, by uncertainty and at random."""

import warnings
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple

import numpy as np

from steadfit.formats.features import compute_standardization
from steadfit.review.features import ReviewFeatures
from steadfit.review.image_set import HOLDOUT_FRACTION, ImageSet
from steadfit.review.probe import ProbeSnapshot
from steadfit.training.linear_probe.ridge import compute_feature_weights

# With fewer labels, the probe's margins are uninformative.
MIN_LABELS_FOR_UNCERTAINTY_SAMPLING = 20
_PROJECTION_DIMENSION = 384  # preserves cosine similarity to within about 0.05
_SUBSAMPLE_SIZE = 3_000  # images, for standardization and for clustering
_PROJECTION_BATCH_SIZE = 2_048
_KMEANS_ITERATIONS = 12


class QueueItem(NamedTuple):
    """An image to label, and the sampling strategy that selected it."""

    row: int
    reason: Literal["random", "representative", "uncertain"]


class SimilarityIndex:
    """Cosine similarity on a random projection of the features that were ready at construction."""

    def __init__(self, features: ReviewFeatures) -> None:
        self.ready_mask = features.ready_mask.copy()
        rows, values = np.flatnonzero(self.ready_mask), features.values
        self.vectors = np.zeros((len(values), _PROJECTION_DIMENSION), np.float32)
        if not len(rows):
            return
        subsample_rows = rows[:: len(rows) // _SUBSAMPLE_SIZE + 1]
        mean, std = compute_standardization(values[subsample_rows], variance_floor=0.01)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(mean), _PROJECTION_DIMENSION))
        feature_scales = compute_feature_weights(features.metadata, len(mean)) / std
        projection = (signs * feature_scales[:, None]).astype(np.float32)
        for batch_rows in np.array_split(rows, len(rows) // _PROJECTION_BATCH_SIZE + 1):
            vectors = (values[batch_rows] - mean) @ projection
            norms = np.linalg.norm(vectors, axis=1)[:, None].clip(1e-12)
            self.vectors[batch_rows] = vectors / norms

    def sort_by_similarity(self, query_row: int, rows: list[int]) -> list[int]:
        """Return `rows` in descending order of cosine similarity to `query_row`."""
        similarities = (self.vectors @ self.vectors[query_row])[rows]
        return [rows[index] for index in (-similarities).argsort(kind="stable")]

    def select_representatives(
        self, count: int, candidate_rows: list[int], labeled_rows: list[int]
    ) -> list[int]:
        """Return up to `count` of `candidate_rows`, each the closest to a k-means centroid.

        Clusters with the fewest `labeled_rows` come first, and among those the largest.
        """
        from scipy.cluster.vq import kmeans2  # a slow import

        candidate_rows = [row for row in candidate_rows if self.ready_mask[row]]
        candidate_rows = candidate_rows[: max(_SUBSAMPLE_SIZE, 2 * count)]
        labeled_rows = [row for row in labeled_rows if self.ready_mask[row]]
        labeled_rows = labeled_rows[-_SUBSAMPLE_SIZE // 10 :]
        candidate_count = len(candidate_rows)
        if candidate_count <= count:
            return candidate_rows

        points = self.vectors[candidate_rows + labeled_rows]
        cluster_count = count + len(labeled_rows)
        with warnings.catch_warnings(action="ignore"):  # empty clusters are harmless here
            centroids, cluster_ids = kmeans2(
                points, cluster_count, _KMEANS_ITERATIONS, minit="points", rng=0
            )
        distances = np.linalg.norm(points - centroids[cluster_ids], axis=1)[:candidate_count]
        candidate_clusters = cluster_ids[:candidate_count]
        candidate_counts = np.bincount(candidate_clusters, minlength=cluster_count)
        labeled_counts = np.bincount(cluster_ids[candidate_count:], minlength=cluster_count)
        cluster_order = np.lexsort((-candidate_counts, labeled_counts))
        top_clusters = [cluster for cluster in cluster_order if candidate_counts[cluster]][:count]
        representative_rows = [
            candidate_rows[np.where(candidate_clusters == cluster, distances, np.inf).argmin()]
            for cluster in top_clusters
        ]
        return list(dict.fromkeys([*representative_rows, *candidate_rows[:count]]))[:count]


def sample_queue_items(
    count: int,
    image_set: ImageSet,
    group_ids: Sequence[int],
    probe: ProbeSnapshot | None,
    similarity_index: SimilarityIndex | None,
    skipped_rows: Container[int] = (),
) -> list[QueueItem]:
    """Return up to `count` unlabeled images, of which `HOLDOUT_FRACTION` are random holdout images.

    Until there is a `similarity_index`, all of them are.
    """
    label_states = image_set.label_states
    unlabeled_rows = [row for row in image_set.list_unlabeled_rows() if row not in skipped_rows]
    holdout_rows = [row for row in unlabeled_rows if image_set.is_holdout(row)]
    candidate_rows = [row for row in unlabeled_rows if not image_set.is_holdout(row)]
    labeled_rows = [row for row in image_set.shuffled_unique_rows if label_states[row].is_labeled]
    random_items = [QueueItem(row, "random") for row in holdout_rows[:count]]
    active_items = []
    if similarity_index:
        active_items = _select_active_items(
            count, candidate_rows, labeled_rows, group_ids, probe, similarity_index
        )

    annotated_rows = [row for row in labeled_rows if not image_set.entries[row].source_labels]
    random_count = sum(not label_states[row].is_train_only for row in annotated_rows)
    items: list[QueueItem] = []
    while len(items) < count and (random_items or active_items):
        is_random_due = random_count + 1 <= HOLDOUT_FRACTION * (
            len(annotated_rows) + len(items) + 1
        )
        if random_items and (is_random_due or not active_items):
            items.append(random_items.pop(0))
            random_count += 1
        else:
            items.append(active_items.pop(0))
    return items


def _select_active_items(
    count: int,
    candidate_rows: list[int],
    labeled_rows: list[int],
    group_ids: Sequence[int],
    probe: ProbeSnapshot | None,
    similarity_index: SimilarityIndex,
) -> list[QueueItem]:
    """Select by margin sampling, or by clustering while there are no usable margins."""
    if (
        probe is None
        or probe.margins is None
        or len(labeled_rows) < MIN_LABELS_FOR_UNCERTAINTY_SAMPLING
    ):
        rows = similarity_index.select_representatives(count, candidate_rows, labeled_rows)
        return [QueueItem(row, "representative") for row in rows]

    margins = probe.margins.tolist()
    ready_rows = filter(probe.ready_mask.__getitem__, candidate_rows)
    rows_by_margin = sorted(ready_rows, key=margins.__getitem__)
    # Near duplicates and other images of one group are redundant, so take one per group first.
    first_row_by_group: dict[int, int] = {}
    for row in rows_by_margin:
        first_row_by_group.setdefault(group_ids[row], row)
    rows = list(dict.fromkeys([*first_row_by_group.values(), *rows_by_margin[:count]]))
    return [QueueItem(row, "uncertain") for row in rows[:count]]
