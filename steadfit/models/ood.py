"""Out-of-distribution (OOD) detection: the PCA residual of features, with a conformal threshold.

The detector stores the training features' mean, scale and a few principal components, each an
aggregate over many images. It stores no single image's features.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from threadpoolctl import threadpool_limits

from steadfit.core.io import write_bytes
from steadfit.formats.features import FeatureSet, compute_standardization
from steadfit.runtime.errors import wrap_read_errors
from steadfit.runtime.metadata import Architecture, ModelMetadata

# The rate is lower with out-of-fold scores, since each fold's detector is fitted on fewer images.
MAX_FALSE_POSITIVE_RATE = 0.04
MIN_FIT_IMAGES = 16
MAX_FIT_IMAGES = 10_000
MAX_COMPONENTS = 64
IMAGES_PER_COMPONENT = 6
SQUARED_NORM_EXPONENT = 1 / 3
OOD_EPSILON = 1e-12
_POWER_ITERATIONS = 2
# The stored name of each OodDetector field.
_TENSOR_NAMES = ("columns", "tokens", "centre", "scale", "directions", "threshold")


class OodDetector(NamedTuple):
    """A fitted detector. It uses D of the feature columns, which make up T pooled tokens."""

    feature_indices: np.ndarray  # D
    token_membership: np.ndarray  # D × T, with a 1 where a column belongs to a token
    mean: np.ndarray
    scale: np.ndarray
    components: np.ndarray  # D × principal components
    threshold: np.ndarray

    def compute_ood_scores(self, features: np.ndarray) -> np.ndarray:
        """Return each row's PCA residual fraction, times its squared norm ** SQUARED_NORM_EXPONENT.

        On diverse photos the norm is far less informative than the fraction, hence the exponent.
        models/export.py has the same computation in ONNX.
        """
        return self._score_normalized(
            _normalize_tokens(features, self.feature_indices, self.token_membership)
        )

    def _score_normalized(self, normalized: np.ndarray) -> np.ndarray:
        standardized = (normalized - self.mean) / self.scale
        squared_norm = np.square(standardized).sum(1).clip(OOD_EPSILON)
        explained = np.square(standardized @ self.components).sum(1)
        return np.asarray((1 - explained / squared_norm) * squared_norm**SQUARED_NORM_EXPONENT)

    def is_ood(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self.compute_ood_scores(features) > self.threshold)


def _normalize_tokens(
    features: np.ndarray, feature_indices: np.ndarray, token_membership: np.ndarray
) -> np.ndarray:
    """Select the columns `feature_indices`, and scale each token to an L2 norm of 1."""
    selected = np.take(features, feature_indices, 1)
    token_norms = np.sqrt(np.square(selected) @ token_membership).clip(OOD_EPSILON)
    return np.asarray(selected / (token_norms @ token_membership.T))


def fit_ood_detector(
    metadata: ModelMetadata, train: FeatureSet, val: FeatureSet
) -> OodDetector | None:
    """Fit a detector on the backbone's semantic features, or return None if train is too small."""
    spans = _select_token_spans(metadata.architecture, train.features.shape[1])
    with threadpool_limits(1, "blas"):  # evaluate runs other work on a second core
        return fit_ood_detector_on_spans(
            train, val, spans, is_finetuned=not metadata.frozen_backbone
        )


def _select_token_spans(architecture: Architecture, feature_count: int) -> list[range]:
    """Return the column range of each token from the later layers.

    Earlier layers respond to blur and noise, which also vary among in-distribution images.
    """
    if architecture.taps:
        ends = np.cumsum([tap.width for tap in architecture.taps]).tolist()
        pairs = zip(architecture.taps, ends, strict=True)
        return [range(end - tap.width, end) for tap, end in pairs if tap.is_global]
    return [range(feature_count)]


def fit_ood_detector_on_spans(
    train: FeatureSet, val: FeatureSet, spans: list[range], is_finetuned: bool
) -> OodDetector | None:
    """Fit a detector on the column ranges `spans`, and set its threshold from held-out scores.

    A fine-tuned backbone has overfitted train, so out-of-fold scores do not represent new images.
    With `is_finetuned`, they are used only if val is too small.
    """
    if train.group_count < MIN_FIT_IMAGES:
        return None
    indices = np.concatenate(spans)
    membership = np.stack([np.isin(indices, span) for span in spans], 1).astype(np.float32)
    stride = len(train) // MAX_FIT_IMAGES + 1
    normalized = _normalize_tokens(train.features[::stride], indices, membership)
    max_components = max(1, min(MAX_COMPONENTS, len(normalized) // IMAGES_PER_COMPONENT))

    def fit_without_threshold(rows: np.ndarray) -> OodDetector:
        return OodDetector(indices, membership, *_fit_pca(rows, max_components), np.array(np.inf))

    detector = fit_without_threshold(normalized)
    held_out_scores = [detector.compute_ood_scores(val.features)]
    if not is_finetuned or len(val) < 1 / MAX_FALSE_POSITIVE_RATE:
        fold_ids = train.assign_folds(0)[::stride]
        for fold_id in np.unique(fold_ids):
            fold_mask = fold_ids == fold_id
            fold_detector = fit_without_threshold(normalized[~fold_mask])
            held_out_scores.append(fold_detector._score_normalized(normalized[fold_mask]))
    scores = np.sort(np.concatenate(held_out_scores))
    # The conformal quantile: a new image's rank among these scores is uniformly distributed.
    rank = min(math.ceil((len(scores) + 1) * (1 - MAX_FALSE_POSITIVE_RATE)), len(scores))
    return detector._replace(threshold=np.array(scores[rank - 1], np.float32))


def _fit_pca(
    features: np.ndarray, max_components: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, the scale, and the principal components of the L2-normalized z-scores."""
    mean, scale = compute_standardization(features, variance_floor=0.01)
    standardized = (features - mean) / scale
    standardized /= np.linalg.norm(standardized, axis=1, keepdims=True).clip(OOD_EPSILON)
    image_count, feature_count = features.shape
    component_count = max(1, min(max_components, image_count // 2, feature_count // 2))
    oversampled_count = min(2 * component_count, image_count, feature_count)
    components = _compute_principal_components(standardized, oversampled_count)
    return mean, scale, np.ascontiguousarray(components[:, :component_count])


def _compute_principal_components(features: np.ndarray, component_count: int) -> np.ndarray:
    """Return the top right singular vectors as columns, by randomized SVD (Halko et al. 2011)."""
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((features.shape[1], component_count), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = features.T @ (features @ basis)
        # Orthonormalize with the eigenvectors of the small Gram matrix, which is faster than QR.
        basis_float64 = basis.astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh(basis_float64.T @ basis_float64)
        norms = np.sqrt(eigenvalues.clip(eigenvalues[-1] * OOD_EPSILON + OOD_EPSILON))
        basis = (basis_float64 @ (eigenvectors / norms)).astype(np.float32)
    projected = features @ basis
    _, eigenvectors = np.linalg.eigh(projected.T @ projected)
    return np.asarray(basis @ eigenvectors[:, ::-1])


def save_ood_detector(path: Path, detector: OodDetector | None) -> None:
    """Write `detector` as safetensors. None is stored as a file without tensors."""
    arrays = dict(zip(_TENSOR_NAMES, detector, strict=True)) if detector else {}
    write_bytes(path, safetensors.numpy.save(arrays))


def load_ood_detector(path: Path) -> OodDetector | None:
    with wrap_read_errors(path):
        arrays = safetensors.numpy.load(path.read_bytes())
        return OodDetector(*(arrays[name] for name in _TENSOR_NAMES)) if arrays else None
