"""Multilabel metrics, intervals and calibration."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics

from steadfit.tasks.multilabel import MultilabelTask
from steadfit.training.losses import MultilabelLoss

TASK = MultilabelTask(tuple("abcd"))
MEAN_LOGITS = np.array([1, -1, -2, -3])


def sample_targets_and_logits(rng, group_count, group_size=1):
    """Return targets, and the calibrated logits that they were sampled from."""
    logits = (MEAN_LOGITS + rng.normal(0, 2.5, (group_count, 4))).repeat(group_size, 0)
    targets = rng.random((group_count, 4)).repeat(group_size, 0) < expit(logits)
    return targets, logits.astype(np.float32)


def compute_scores(targets, logits, group_ids, task=TASK):
    predictions = task.build_prediction_arrays(task.apply_activation(logits), targets)
    return task.compute_scores(predictions, group_ids)


@given(st.integers(0, 999), st.integers(8, 60))
def test_metrics_match_scikit_learn(seed, image_count):
    targets, logits = sample_targets_and_logits(np.random.default_rng(seed), image_count)
    logits = logits.round()  # creates ties
    predicted, probabilities = logits >= 0, expit(logits)
    scores = compute_scores(targets, logits, np.arange(image_count))

    macro_f1 = metrics.f1_score(targets, predicted, average="macro", zero_division=np.nan)
    average_precisions = [
        metrics.average_precision_score(targets[:, column], probabilities[:, column])
        for column in np.flatnonzero(targets.any(0))
    ]
    mean_ap = np.mean(average_precisions)
    assert (scores.macro_f1, scores.mean_ap) == pytest.approx((macro_f1, mean_ap))
    assert scores.exact_match == metrics.accuracy_score(targets, predicted)
    loss = metrics.log_loss(targets.ravel(), probabilities.ravel())
    assert scores.loss == pytest.approx(loss, 1e-3)

    tag_scores = scores.per_class.values()
    expected = metrics.precision_recall_fscore_support(targets, predicted, zero_division=0)
    actual = [(score.precision, score.recall, score.f1, score.images) for score in tag_scores]
    np.testing.assert_allclose(actual, np.transpose(expected))
    expected = metrics.multilabel_confusion_matrix(targets, predicted).reshape(4, 4)[:, 1:]
    actual = [[score.false_alarms, score.missed, score.found] for score in tag_scores]
    assert actual == expected.tolist()

    expected = metrics.f1_score(targets, predicted, average="samples", zero_division=1)
    numpy_f1 = TASK.compute_per_image_metric(targets, predicted)
    torch_f1 = MultilabelLoss().compute_per_image_scores(
        torch.tensor(logits + 0.5), torch.tensor(targets).float()
    )
    assert [numpy_f1.mean(), torch_f1.mean()] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(("group_count", "group_size"), [(60, 1), (400, 1), (80, 4)])
def test_confidence_intervals_have_nominal_coverage(group_count, group_size):
    rng = np.random.default_rng(0)
    population = vars(compute_scores(*sample_targets_and_logits(rng, 100_000), np.arange(100_000)))
    group_ids = np.arange(group_count).repeat(group_size)
    samples = [
        vars(compute_scores(*sample_targets_and_logits(rng, group_count, group_size), group_ids))
        for _ in range(400)
    ]
    for name in ("macro_f1", "mean_ap"):
        is_covered = [
            sample[f"{name}_low"] <= population[name] <= sample[f"{name}_high"]
            for sample in samples
        ]
        assert 0.925 <= np.mean(is_covered) <= 0.995, name


def test_calibration_recovers_probabilities_and_its_thresholds_improve_f1():
    rng, group_ids = np.random.default_rng(0), np.arange(4000)
    val_targets, true_val_logits = sample_targets_and_logits(rng, 4000)
    test_targets, true_test_logits = sample_targets_and_logits(rng, 4000)
    val_logits, test_logits = (
        logits * 3 - np.float32([4, 0, -2, 5]) for logits in (true_val_logits, true_test_logits)
    )
    calibration = TASK.fit_calibration(val_logits, val_targets, group_ids, val_targets)
    task = replace(TASK, calibration=calibration)
    [probabilities] = task.apply_activation(test_logits)
    assert np.abs(probabilities - expit(true_test_logits)).mean() < 0.015
    default_threshold_f1 = compute_scores(test_targets, true_test_logits, group_ids).macro_f1
    fitted_threshold_f1 = compute_scores(test_targets, test_logits, group_ids, task).macro_f1
    assert fitted_threshold_f1 > default_threshold_f1 + 0.005


def test_calibration_without_held_out_images_is_the_identity():
    empty = np.empty((0, 4))
    calibration = TASK.fit_calibration(empty, empty.astype(bool), np.empty(0), empty)
    assert calibration == {"temperature": [1] * 4, "bias": [0] * 4, "threshold": [0.5] * 4}


@pytest.mark.parametrize(("image_count", "prevalence"), [(81, 1 / 81), (400, 0.05), (400, 0.3)])
def test_insignificant_tag_is_predicted_at_its_prevalence(image_count, prevalence):
    rng, positive_rates, is_reported = np.random.default_rng(0), [], []
    for _ in range(30):
        targets, logits = sample_targets_and_logits(rng, image_count)
        targets[:, 3] = rng.permutation(image_count) < prevalence * image_count
        calibration = TASK.fit_calibration(logits, targets, np.arange(image_count), targets)
        task = replace(TASK, calibration=calibration)
        test_targets, test_logits = sample_targets_and_logits(rng, 1000)
        predictions = task.build_prediction_arrays(task.apply_activation(test_logits), test_targets)
        positive_rates.append(predictions.predicted[:, 3].mean())
        is_reported.append(task.insignificant_tags == ["d"])
    assert np.mean(is_reported) > 0.9
    assert np.median(positive_rates) == pytest.approx(prevalence, abs=0.02)
