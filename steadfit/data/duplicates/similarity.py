"""Find similar image pairs by approximate nearest-neighbor search, in about O(N log N) time.

Each thumbnail is centered and scaled to a fixed norm, which removes brightness and contrast. Random
projection trees partition these vectors into small leaves, and only vectors in the same leaf are
compared. The vectors hold integers small enough for float32 to multiply and add exactly, so every
CPU finds the same pairs.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

THUMBNAIL_SIZE = 16
MIN_COMPARABLE_IMAGE_SIZE = 8  # smaller images, and rows of a table, are similar by chance
TREE_COUNT = 4
NEIGHBOR_COUNT = 6
_VECTOR_NORM = 2048
_MAX_BLANK_RANGE = 3  # a thumbnail is blank if max - min of its pixels is at most this
_VECTORS_PER_CHUNK = 4096
_VALUES_PER_CHUNK = 2**22  # array elements resized at a time
_THREAD_COUNT = min(4, os.cpu_count() or 1)  # each holds a leaf's distances, up to 130 MB
_RESAMPLING = Image.Resampling.BILINEAR


class SimilarPairs(NamedTuple):
    """Pairs of image indices and their scores, as parallel arrays."""

    higher_index: np.ndarray
    lower_index: np.ndarray
    similarity: np.ndarray  # cosine
    # The maximum per-pixel difference, as a fraction of the contrast. Two objects on one background
    # have a cosine near 1 but a large local difference; duplicates differ slightly everywhere.
    peak_difference: np.ndarray

    def select_rows(self, mask: np.ndarray) -> "SimilarPairs":
        return SimilarPairs(*(column[mask] for column in self))


def compute_thumbnail(image: Image.Image) -> bytes:
    """Return the thumbnail's pixels, or zeros if `image` is too small to compare."""
    if min(image.size) < MIN_COMPARABLE_IMAGE_SIZE:
        return bytes(THUMBNAIL_SIZE * THUMBNAIL_SIZE * len(image.mode))
    # Resize the width first, like `compute_thumbnails`. Pillow would pick the order by shape.
    return (
        image.resize((THUMBNAIL_SIZE, image.height), _RESAMPLING)
        .resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), _RESAMPLING)
        .tobytes()
    )


def compute_thumbnails(images: np.ndarray) -> Iterator[bytes]:
    """Yield a thumbnail for each of `images` (uint8 N×H×W×C), in C×H×W order."""
    if min(images.shape[1:3]) < MIN_COMPARABLE_IMAGE_SIZE or not len(images):
        yield from [bytes(THUMBNAIL_SIZE * THUMBNAIL_SIZE * images.shape[3])] * len(images)
        return
    chunk_count = min(len(images), images.size // _VALUES_PER_CHUNK + 1)
    for chunk in np.array_split(images, chunk_count):
        chunk = np.moveaxis(chunk, 3, 1)
        for _ in range(2):  # one axis at a time, so that one Pillow call resizes the whole chunk
            rows = Image.fromarray(chunk.reshape(-1, chunk.shape[3]))
            resized_rows = np.asarray(rows.resize((THUMBNAIL_SIZE, rows.height), _RESAMPLING))
            chunk = resized_rows.reshape(*chunk.shape[:3], THUMBNAIL_SIZE).swapaxes(2, 3)
        yield from (image.tobytes() for image in np.ascontiguousarray(chunk))


def find_similar_pairs(
    thumbnails: Sequence[bytes], min_similarity: float, ranks: np.ndarray | None = None
) -> SimilarPairs:
    """Pair each image with its nearest neighbors of at least `min_similarity`: O(N) pairs in all.

    With `ranks` (one per image), also pair it with its nearest neighbor of a lower rank, so that
    duplicates in the same split cannot hide a duplicate in train.
    """
    vectors = np.empty((len(thumbnails), len(thumbnails[0])), np.int16)

    def fill_vectors(chunk: slice) -> None:
        vectors[chunk] = _normalize_thumbnails(thumbnails[chunk])

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(fill_vectors, _make_chunk_slices(len(thumbnails))))
        higher_index, lower_index = _search_trees(vectors, min_similarity, ranks, pool)
        return _score_pairs(vectors, higher_index, lower_index, pool)


def _make_chunk_slices(row_count: int) -> list[slice]:
    starts = range(0, row_count, _VECTORS_PER_CHUNK)
    return [slice(start, start + _VECTORS_PER_CHUNK) for start in starts]


def _normalize_thumbnails(thumbnails: Sequence[bytes]) -> np.ndarray:
    """Return centered integer vectors of `_VECTOR_NORM`. Blank ones are zero, and match nothing."""
    pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(thumbnails), -1)
    centered = pixels.astype(np.int64) * pixels.shape[1] - pixels.sum(1, np.int64, keepdims=True)
    norms = np.sqrt(np.einsum("ij,ij->i", centered, centered).clip(1))
    scales = np.where(np.ptp(pixels, 1) > _MAX_BLANK_RANGE, _VECTOR_NORM / norms, 0)
    vectors: np.ndarray = np.rint(centered * scales[:, None])
    return vectors


def _search_trees(
    vectors: np.ndarray, min_similarity: float, ranks: np.ndarray | None, pool: Executor
) -> tuple[np.ndarray, np.ndarray]:
    """Return the higher and the lower row index of each pair that any tree finds."""
    row_count = len(vectors)
    nonblank_rows = np.flatnonzero(vectors.any(1))
    # A tree can miss a pair, so leaves are as large as run time allows. A small set is one leaf.
    leaf_size = min(max(2**25 // row_count, 512), 4096)
    tree_count = TREE_COUNT if len(nonblank_rows) > leaf_size else min(1, len(nonblank_rows))
    rng = np.random.default_rng(0)
    pair_codes = np.empty(0, np.int64)  # higher row × row_count + lower row

    def search_leaf(leaf: np.ndarray) -> np.ndarray:
        leaf_ranks = None if ranks is None else ranks[leaf]
        neighbors = _find_nearest_neighbors(vectors[leaf], min_similarity, leaf_ranks)
        pairs = leaf[np.hstack(list(neighbors))]
        return np.asarray(pairs.max(0) * row_count + pairs.min(0))

    for _ in range(tree_count):
        leaves = _partition_into_leaves(vectors, nonblank_rows, leaf_size, rng)
        sorted_codes = np.sort(np.concatenate([pair_codes, *pool.map(search_leaf, leaves)]))
        pair_codes = sorted_codes[np.diff(sorted_codes, prepend=-1) > 0]
    return np.divmod(pair_codes, row_count)


def _partition_into_leaves(
    vectors: np.ndarray, rows: np.ndarray, leaf_size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Split `rows` recursively at the median projection onto the line through two random rows."""
    stack = [rows]
    while stack:
        node_rows = stack.pop()
        if len(node_rows) <= leaf_size:
            yield node_rows
            continue
        first, second = vectors[rng.choice(node_rows, 2, replace=False)].astype(np.float32)
        chunks = np.array_split(node_rows, len(node_rows) // _VECTORS_PER_CHUNK + 1)
        projections = np.concatenate(
            [vectors[chunk].astype(np.float32) @ (first - second) for chunk in chunks]
        )
        stack += np.array_split(node_rows[np.argsort(projections, kind="stable")], 2)


def _find_nearest_neighbors(
    vectors: np.ndarray, min_similarity: float, ranks: np.ndarray | None
) -> Iterator[np.ndarray]:
    """Yield 2×N arrays of (row, neighbor row), by brute-force search."""
    distances = _compute_squared_distances(vectors.astype(np.float32))
    np.fill_diagonal(distances, np.inf)
    # For unit vectors, the squared distance is 2 - 2 × the cosine.
    max_distance = 2 * (1 - min_similarity) * _VECTOR_NORM**2
    rows = np.flatnonzero(distances.min(1) <= max_distance)
    remaining_distances = distances[rows]

    def pop_nearest_neighbors() -> np.ndarray:
        nearest_rows = remaining_distances.argmin(1)
        indices = np.arange(len(rows)), nearest_rows
        match_mask = remaining_distances[indices] <= max_distance
        remaining_distances[indices] = np.inf
        return np.stack([rows[match_mask], nearest_rows[match_mask]])

    for _ in range(NEIGHBOR_COUNT):
        yield pop_nearest_neighbors()
    if ranks is not None:
        remaining_distances[ranks[rows, None] <= ranks] = np.inf
        yield pop_nearest_neighbors()


def _compute_squared_distances(points: np.ndarray) -> np.ndarray:
    """Return the squared distances between all rows of `points`, with one matrix product."""
    squared_norms = np.einsum("ij,ij->i", points, points)
    ones = np.ones_like(squared_norms)
    left = np.column_stack([points, squared_norms, ones])
    right = np.column_stack([-2 * points, ones, squared_norms])
    return np.asarray(left @ right.T)


def _score_pairs(
    vectors: np.ndarray, higher_index: np.ndarray, lower_index: np.ndarray, pool: Executor
) -> SimilarPairs:
    similarity = np.empty(len(higher_index))
    peak_difference = np.empty(len(higher_index))

    def score_chunk(chunk: slice) -> None:
        a, b = vectors[higher_index[chunk]], vectors[lower_index[chunk]]
        similarity[chunk] = 1 - np.square(a - b, dtype=np.int32).sum(1) / (2 * _VECTOR_NORM**2)
        peak_difference[chunk] = np.abs(a - b).max(1) / np.maximum(np.ptp(a, 1), np.ptp(b, 1))

    list(pool.map(score_chunk, _make_chunk_slices(len(higher_index))))
    return SimilarPairs(higher_index, lower_index, similarity, peak_difference)
