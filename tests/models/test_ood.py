"""The OOD detector, on synthetic features."""

import numpy as np
import pytest

from steadfit.models.ood import fit_ood_detector_on_spans
from tests.support.builders import make_feature_set

MIXING_MATRIX = np.random.default_rng(0).normal(size=(5, 200))


def make_features(count, seed, mixing_matrix=MIXING_MATRIX, noise_std=1):
    """Return features whose variance is mostly in a five-dimensional subspace."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(count, 5)) @ mixing_matrix
    return (signal + noise_std * rng.normal(size=(count, 200))).astype(np.float32)


def fit_detector(train_features, val_features=None, is_finetuned=False):
    val_features = make_features(0, 0) if val_features is None else val_features
    train, val = make_feature_set(train_features), make_feature_set(val_features)
    return fit_ood_detector_on_spans(train, val, [range(200)], is_finetuned)


@pytest.mark.parametrize(("train_count", "val_count"), [(40, 0), (70, 20), (120, 0)])
def test_false_positive_rate_is_at_most_4_percent(train_count, val_count):
    """The bound is on the expected rate, so each trial draws a new train, val and test split."""
    rates = []
    for trial in range(200):
        train_features = make_features(train_count, [trial, 0])
        detector = fit_detector(train_features, make_features(val_count, [trial, 1]))
        rates.append(detector.is_ood(make_features(300, [trial, 2])).mean())
    margin = 2 * np.std(rates, ddof=1) / np.sqrt(len(rates))  # of a 95% confidence interval
    assert 0.02 < np.mean(rates) <= 0.04 - margin


@pytest.mark.parametrize(("image_count", "expected"), [(26, 1), (49, 1), (100, 4)])
def test_finetuned_detector_flags_at_most_4_percent_of_held_out_images(image_count, expected):
    """Each image in turn is tested, with the others as val. That gives the exact expected rate."""
    train_features = make_features(30, 1, noise_std=0.8)  # as if overfitted
    features = make_features(image_count, 2)
    false_positive_count = 0
    for row in range(image_count):
        detector = fit_detector(train_features, np.delete(features, row, 0), is_finetuned=True)
        false_positive_count += int(detector.is_ood(features)[row])
    assert false_positive_count == expected <= 0.04 * image_count


def test_features_in_another_subspace_are_ood():
    detector = fit_detector(make_features(120, 1))
    # They have the same distance from the mean as the training features.
    assert detector.is_ood(make_features(500, 99, MIXING_MATRIX[:, ::-1])).mean() > 0.95


def test_detector_is_much_smaller_than_the_features_and_needs_16_images():
    detector = fit_detector(make_features(80, 1))
    assert sum(array.size for array in detector) < 80 * 200 / 4
    assert fit_detector(make_features(15, 1)) is None


def test_features_near_the_training_mean_can_be_ood():
    """Features with a small norm and no component in the training subspace are flagged."""
    mean = 5 * np.random.default_rng(1).normal(size=200).astype(np.float32)
    detector = fit_detector(make_features(300, 1) + mean)
    noise_only = make_features(500, 99, 0 * MIXING_MATRIX, noise_std=0.9) + mean
    assert detector.is_ood(noise_only).mean() > 0.8
