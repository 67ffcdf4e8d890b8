"""Find mirrored, cropped and shifted duplicates.

Backbone features propose candidate pairs, and image alignment verifies them. Features alone are not
enough, because they are nearly equal for two different photos of the same object.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from steadfit.data.duplicates.similarity import MIN_COMPARABLE_IMAGE_SIZE, find_similar_pairs
from steadfit.formats.features import NearDuplicate, compute_standardization
from steadfit.runtime.images.bit_depth import to_pil_image

PROJECTION_DIMENSION = 256
MIN_FEATURE_SIMILARITY = 0.55
MAX_CANDIDATES_PER_IMAGE = 3  # aligning one pair takes about a millisecond
ALIGNMENT_IMAGE_SIZE = 96
MIN_DETAIL_CORRELATION = 0.965  # between two duplicates, after alignment and a high-pass filter

# A box is (left, top, right, bottom), as fractions of the image size.
# The template region. Every crop that this module detects contains it.
_CENTER_BOX = np.array([0.15, 0.15, 0.85, 0.85])
_MIN_EDGE_SHIFT = 0.005  # from `_CENTER_BOX`, to count as a crop
_MAX_EDGE_SHIFT = 0.2  # from `_CENTER_BOX`, before alignment is abandoned
_PYRAMID_LEVELS = ((16, 0.85), (40, 0.9))  # (patch size, minimum correlation to continue)
_ITERATIONS_PER_LEVEL = 4

# The initial box comes from a grid search over 1-D brightness profiles.
_PROFILE_BOXES = ([0, 0.15, 1, 0.85], [0.15, 0, 0.85, 1])  # horizontal and vertical center strips
_PROFILE_LENGTH = 24
_MARGINS = np.arange(2, 13) / 50
_CANDIDATE_SPANS = np.array([(start, 1 - end) for start in _MARGINS for end in _MARGINS])
_PROFILE_POSITIONS = (
    _CANDIDATE_SPANS[:, :1]
    + np.diff(_CANDIDATE_SPANS) * (np.arange(_PROFILE_LENGTH) + 0.5) / _PROFILE_LENGTH
)


def find_transformed_duplicates(
    images: Sequence[np.ndarray], features: Sequence[np.ndarray]
) -> list[list[NearDuplicate]]:
    """Return, for each split, the duplicate pairs whose higher index is in that split.

    `images` (N×H×W×C) and `features` (N×D) hold one array per split, and indices run through all
    splits. A split never affects the result for an earlier one.
    """
    all_images = [image for split_images in images for image in split_images]

    @lru_cache(4096)
    def get_downscaled_image(index: int) -> Image.Image:
        return downscale_for_alignment(to_pil_image(all_images[index]))

    def compute_correlation(higher_index: int, lower_index: int) -> float:
        return compute_aligned_correlation(
            get_downscaled_image(higher_index), get_downscaled_image(lower_index)
        )

    return find_correlated_pairs(features, images[0].shape[1:3], compute_correlation)


def find_correlated_pairs(
    features: Sequence[np.ndarray],
    image_size: Sequence[int],
    compute_correlation: Callable[[int, int], float],
) -> list[list[NearDuplicate]]:
    """Implement `find_transformed_duplicates`, for a caller that caches the alignments.

    `compute_correlation` returns `compute_aligned_correlation` for a higher and a lower index.
    """
    if min(image_size) < 2 * MIN_COMPARABLE_IMAGE_SIZE:
        return [[] for _ in features]
    mean, std = compute_standardization(features[0], variance_floor=0.1)
    projections: list[bytes] = []
    duplicates_per_split = []
    for split_features in features:
        split_start = len(projections)
        projections += _project_features(split_features, mean, std)
        pairs = _find_candidate_pairs(projections, split_start) if len(split_features) else []
        duplicates = []
        for higher_index, lower_index in pairs:
            correlation = compute_correlation(higher_index, lower_index)
            if correlation >= MIN_DETAIL_CORRELATION:
                duplicates.append(NearDuplicate(higher_index, lower_index, round(correlation, 4)))
        duplicates_per_split.append(duplicates)
    return duplicates_per_split


def _project_features(features: np.ndarray, mean: np.ndarray, std: np.ndarray) -> list[bytes]:
    """Encode each row as uint8 for `find_similar_pairs`. A random projection preserves angles."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(mean), PROJECTION_DIMENSION))
    projections: list[bytes] = []
    # Computed in float64, so that the thread count cannot change a rounded value.
    for chunk in np.array_split(features, features.size // 2**21 + 1):
        projected = (chunk - mean) / std @ signs
        projected /= np.abs(projected).max(1, keepdims=True).clip(1e-12)
        projections += map(bytes, np.rint(128 + 127 * projected).astype(np.uint8))
    return projections


def _find_candidate_pairs(projections: list[bytes], split_start: int) -> list[tuple[int, int]]:
    """Pair each image from `split_start` on with its nearest neighbors, and its nearest before."""
    # Deduplicate first, or exact duplicates would use up MAX_CANDIDATES_PER_IMAGE.
    first_indices = {value: index for index, value in reversed(list(enumerate(projections)))}
    unique_indices = np.array(sorted(first_indices.values()))
    split_mask = unique_indices >= split_start
    unique_projections = [projections[index] for index in unique_indices]
    pairs = find_similar_pairs(unique_projections, MIN_FEATURE_SIMILARITY, split_mask.astype(int))
    pairs = pairs.select_rows(split_mask[pairs.higher_index])

    pairs_by_image = defaultdict(list)
    best_cross_split_pairs: dict[int, tuple[int, int]] = {}
    for row in (-pairs.similarity).argsort(kind="stable"):
        higher_index, lower_index = pair = (
            int(unique_indices[pairs.higher_index[row]]),
            int(unique_indices[pairs.lower_index[row]]),
        )
        pairs_by_image[higher_index].append(pair)
        if lower_index >= split_start:
            pairs_by_image[lower_index].append(pair)
        else:
            best_cross_split_pairs.setdefault(higher_index, pair)
    best_pairs = {
        pair
        for image_pairs in pairs_by_image.values()
        for pair in image_pairs[:MAX_CANDIDATES_PER_IMAGE]
    }
    return sorted(best_pairs.union(best_cross_split_pairs.values()))


def downscale_for_alignment(image: Image.Image) -> Image.Image:
    """Return `image` in grayscale, with each edge at most `ALIGNMENT_IMAGE_SIZE` pixels."""
    size = min(image.width, ALIGNMENT_IMAGE_SIZE), min(image.height, ALIGNMENT_IMAGE_SIZE)
    return image.convert("L").resize(size, Image.Resampling.BILINEAR)


def compute_aligned_correlation(reference: Image.Image, candidate: Image.Image) -> float:
    """Align two downscaled images, and return the correlation of their details in the overlap.

    Return 0 if they align best untransformed: near.py decides on such pairs.
    """
    reference, candidate = reference.convert("F"), candidate.convert("F")
    alignments = [(0.0, False)]
    for view in (candidate, ImageOps.mirror(candidate)):
        box = _align_center_box(reference, view)
        if box is not None:
            is_mirrored = view is not candidate
            is_transformed = is_mirrored or np.abs(box - _CENTER_BOX).max() > _MIN_EDGE_SHIFT
            alignments.append((_compute_detail_correlation(reference, view, box), is_transformed))
    best_correlation, is_transformed = max(alignments)
    return best_correlation if is_transformed else 0.0


def _align_center_box(reference: Image.Image, candidate: Image.Image) -> np.ndarray | None:
    """Find the box of `candidate` that shows `reference`'s center, by pyramidal Lucas-Kanade."""
    box = _estimate_initial_box(reference, candidate)
    for patch_size, min_correlation in _PYRAMID_LEVELS:
        template = _extract_patch(reference, _CENTER_BOX, patch_size)
        update_matrix = _compute_update_matrix(template)
        for _ in range(_ITERATIONS_PER_LEVEL):
            residual = template - _extract_patch(candidate, box, patch_size)
            edge_shifts = update_matrix @ residual.ravel()
            box_size: np.ndarray = box[2:] - box[:2]
            edge_shifts = edge_shifts * np.tile(box_size, 2)
            box = (box + edge_shifts).clip(0, 1)
            if np.abs(box - _CENTER_BOX).max() > _MAX_EDGE_SHIFT:
                return None
        if np.vdot(template, _extract_patch(candidate, box, patch_size)) < min_correlation:
            return None
    return box


def _estimate_initial_box(reference: Image.Image, candidate: Image.Image) -> np.ndarray:
    """Choose, per axis, the span whose brightness profile correlates best with the template's."""
    template = _extract_patch(reference, _CENTER_BOX, _PROFILE_LENGTH)
    spans = []
    for axis, strip_box in enumerate(_PROFILE_BOXES):
        strip = _extract_patch(candidate, np.array(strip_box), 3 * _PROFILE_LENGTH // 2)
        profile = strip.mean(axis)
        pixel_centers = (np.arange(len(profile)) + 0.5) / len(profile)
        span_profiles = np.interp(_PROFILE_POSITIONS, pixel_centers, profile)
        span_profiles -= span_profiles.mean(1, keepdims=True)
        norms = np.linalg.norm(span_profiles, axis=1) + 1e-9
        costs = -(span_profiles @ template.mean(axis)) / norms
        spans.append(_CANDIDATE_SPANS[costs.argmin()])
    return np.stack(spans, 1).ravel()


def _compute_update_matrix(template: np.ndarray) -> np.ndarray:
    """Return the damped Gauss-Newton matrix that maps a residual to shifts of the four edges."""
    patch_size = len(template)
    gradient_y, gradient_x = np.gradient(template, 1 / patch_size)
    positions = (np.arange(patch_size) + 0.5) / patch_size
    edge_derivatives = [
        gradient_x * (1 - positions),
        gradient_y * (1 - positions[:, None]),
        gradient_x * positions,
        gradient_y * positions[:, None],
    ]
    jacobian = np.reshape(edge_derivatives, (4, -1))
    hessian = jacobian @ jacobian.T
    damping = (hessian.trace() / 300 + 1e-9) * np.eye(4)
    return np.linalg.solve(hessian + damping, jacobian)


def _compute_detail_correlation(
    reference: Image.Image, candidate: Image.Image, box: np.ndarray
) -> float:
    """Correlate the high-pass filtered overlap. `box` is the result of `_align_center_box`."""
    scale = np.tile((box[2:] - box[:2]) / (_CENTER_BOX[2:] - _CENTER_BOX[:2]), 2)
    offset = box - _CENTER_BOX * scale
    candidate_box = (np.array([0, 0, 1, 1]) * scale + offset).clip(0, 1)
    reference_box = ((candidate_box - offset) / scale).clip(0, 1)
    patch_size = max(reference.size) * 2 // 3
    patches = (
        _extract_patch(reference, reference_box, patch_size),
        _extract_patch(candidate, candidate_box, patch_size),
    )
    details = (_normalize_patch(patch - gaussian_filter(patch, 1.5)) for patch in patches)
    return float(np.vdot(*details))


def _extract_patch(image: Image.Image, box: np.ndarray, size: int) -> np.ndarray:
    """Resample `box` of `image` to `size`×`size`, normalized for brightness and contrast."""
    left, top, right, bottom = box * (image.size * 2)
    patch = image.resize((size, size), Image.Resampling.BILINEAR, box=(left, top, right, bottom))
    return _normalize_patch(np.asarray(patch))


def _normalize_patch(patch: np.ndarray) -> np.ndarray:
    centered = patch - patch.mean()
    return np.asarray(centered / (np.linalg.norm(centered) + 1e-3))
