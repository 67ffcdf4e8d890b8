"""Probability calibration by temperature scaling and Platt scaling, and its diagnostics."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

RELIABILITY_BIN_COUNT = 15
_COVERAGE_THRESHOLDS = (0, 0.6, 0.8, 0.9, 0.95, 0.99)
_MAX_CHUNK_ELEMENTS = 2**22
_MAX_POOLED_LOGITS = 2**20  # enough to fit the Platt prior of all tags
_BISECTION_STEPS = 24
_MAX_NEWTON_STEPS = 30
_MAX_LINE_SEARCH_STEPS = 12
_MIN_SLOPE = 0.01
_MIN_LOSS_DECREASE = 1e-6


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def split_into_chunks(logits: np.ndarray) -> list[np.ndarray]:
    """Split `logits` by rows, since temporaries take several times the memory of their input."""
    return np.array_split(logits, logits.size // _MAX_CHUNK_ELEMENTS + 1)


def fit_temperature(logits: np.ndarray, labels: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the temperature in [0.01, 100] that minimizes cross-entropy, or 1 without images."""
    if not len(labels):
        return 1.0
    label_logits = logits[np.arange(len(labels)), labels].astype(np.float64)
    mean_other_logits = (logits.sum(1, np.float64) - label_logits) / (logits.shape[1] - 1)
    # Platt's label smoothing, so that a small set without errors does not give a confidence of 1.
    smoothing = 1 / (len(np.unique(group_ids)) + 2)
    target_logit = ((1 - smoothing) * label_logits + smoothing * mean_other_logits).mean()
    # The loss is convex in 1/T, and minimal where the expected logit equals target_logit.
    low, high = 0.01, 100.0
    for _ in range(_BISECTION_STEPS):
        temperature = (low * high) ** 0.5
        chunks = (chunk.astype(np.float64) for chunk in split_into_chunks(logits))
        total = sum((softmax(chunk / temperature) * chunk).sum() for chunk in chunks)
        if total / len(labels) > target_logit:
            low = temperature
        else:
            high = temperature
    return float(f"{temperature:.5g}")


def fit_platt_scaling(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each tag's slope and bias, from `logits` and boolean `labels` of images × tags.

    Each fit is regularized toward the pooled fit of all tags, which stabilizes rare tags.
    """
    stride = logits.size // _MAX_POOLED_LOGITS + 1
    prior = _fit_sigmoid(logits[::stride].ravel(), labels[::stride].ravel(), np.array([1.0, 0.0]))
    fits = [_fit_sigmoid(*columns, prior) for columns in zip(logits.T, labels.T, strict=True)]
    slopes, biases = np.array(fits).T
    return slopes, biases


def _fit_sigmoid(logits: np.ndarray, labels: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Fit (slope, bias), with an L2 penalty toward `prior`, by Newton's method with backtracking.

    The slope stays positive.
    """
    positive_count = int(labels.sum())
    negative_count = len(labels) - positive_count
    targets = np.where(
        labels, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2)
    )
    inputs = np.stack([logits.astype(np.float64), np.ones(len(logits))])

    def compute_loss(coefficients: np.ndarray) -> float:
        scaled = coefficients[0] * inputs[0] + coefficients[1]
        penalty = np.square(coefficients - prior).sum() / 2
        return float((np.logaddexp(0, scaled) - targets * scaled).sum() + penalty)

    def run_line_search(coefficients: np.ndarray, step: np.ndarray) -> np.ndarray | None:
        max_loss = compute_loss(coefficients) - _MIN_LOSS_DECREASE
        for halving_count in range(_MAX_LINE_SEARCH_STEPS):
            candidate: np.ndarray = coefficients - step / 2**halving_count
            if candidate[0] > _MIN_SLOPE and compute_loss(candidate) < max_loss:
                return candidate
        return None

    coefficients = prior
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = sigmoid(coefficients[0] * inputs[0] + coefficients[1])
        variances = probabilities * (1 - probabilities)
        hessian = (inputs[:, None] * inputs * variances).sum(2) + np.eye(2)
        gradient = (inputs * (probabilities - targets)).sum(1) + coefficients - prior
        updated = run_line_search(coefficients, np.linalg.solve(hessian, gradient))
        if updated is None:
            break
        coefficients = updated
    return coefficients


@dataclass(frozen=True)
class ReliabilityBins:
    """A reliability diagram, with one entry for each non-empty confidence bin."""

    image_counts: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def expected_calibration_error(self) -> float:
        return float(np.average(np.abs(self.accuracy - self.confidence), weights=self.image_counts))


def compute_reliability_bins(confidence: np.ndarray, is_correct: np.ndarray) -> ReliabilityBins:
    """Average `confidence` and `is_correct` within equal-width confidence bins."""
    bin_indices = np.searchsorted(np.linspace(0, 1, RELIABILITY_BIN_COUNT + 1)[1:-1], confidence)
    image_counts = np.bincount(bin_indices)
    is_occupied = image_counts > 0
    return ReliabilityBins(
        image_counts[is_occupied],
        np.bincount(bin_indices, confidence)[is_occupied] / image_counts[is_occupied],
        np.bincount(bin_indices, is_correct)[is_occupied] / image_counts[is_occupied],
    )


class CoveragePoint(NamedTuple):
    """The result of abstaining below a confidence threshold."""

    threshold: float
    coverage: float  # the fraction of images at or above the threshold
    accuracy: float  # on those images


def compute_coverage_curve(confidence: np.ndarray, is_correct: np.ndarray) -> list[CoveragePoint]:
    """Return the coverage and accuracy at each fixed threshold that some image reaches."""
    points = []
    for threshold in _COVERAGE_THRESHOLDS:
        is_covered = confidence >= threshold
        if is_covered.any():
            accuracy = is_correct[is_covered].mean()
            points.append(CoveragePoint(threshold, is_covered.mean(), accuracy))
    return points
