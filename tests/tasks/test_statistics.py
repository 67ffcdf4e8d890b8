"""Classification metrics, intervals, tests and calibration, against SciPy and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from steadfit.evaluation import tables
from steadfit.evaluation.compare.statistics import (
    compute_mcnemar_p_value,
    estimate_paired_difference,
    estimate_welch_difference,
)
from steadfit.evaluation.results import EvaluationResults
from steadfit.tasks.calibration import compute_reliability_bins, fit_temperature
from steadfit.tasks.classification import ClassificationTask
from steadfit.tasks.intervals import compute_wilson_interval
from tests.support.builders import make_labeled_arrays


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 999), st.integers(1, 60), st.integers(2, 7))
def test_metrics_match_scikit_learn(seed, image_count, class_count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=image_count)
    probabilities = rng.dirichlet([1] * class_count, image_count)
    predicted, classes = probabilities.argmax(1), list(range(class_count))
    task = ClassificationTask(tuple(map(str, classes)))
    predictions = task.build_prediction_arrays(np.array_split(probabilities, 3), labels)
    scores = task.compute_scores(predictions, np.arange(image_count))
    assert scores.accuracy == pytest.approx(reference.accuracy_score(labels, predicted))
    assert scores.balanced_accuracy == pytest.approx(
        reference.balanced_accuracy_score(labels, predicted)
    )
    assert scores.macro_f1 == pytest.approx(reference.f1_score(labels, predicted, average="macro"))
    assert scores.loss == pytest.approx(reference.log_loss(labels, probabilities, labels=classes))
    assert np.array_equal(
        [[scores.confusion[row, column] for column in classes] for row in classes],
        reference.confusion_matrix(labels, predicted, labels=classes),
    )
    np.testing.assert_allclose(
        [
            (score.precision, score.recall, score.f1, score.images)
            for score in scores.per_class.values()
        ],
        np.transpose(reference.precision_recall_fscore_support(labels, predicted, labels=classes)),
    )


@given(st.integers(0, 300), st.integers(1, 300))
def test_wilson_interval_matches_scipy(correct_count, error_count):
    image_count = correct_count + error_count
    expected = stats.binomtest(correct_count, image_count).proportion_ci(method="wilson")
    is_correct = np.arange(image_count) < correct_count
    actual = compute_wilson_interval(is_correct, np.arange(image_count))
    assert actual == pytest.approx(tuple(expected), abs=1e-9)


def test_only_the_clustered_interval_has_nominal_coverage_on_correlated_groups():
    rng, group_ids = np.random.default_rng(0), np.arange(30).repeat(20)
    covered_counts = np.zeros(2)
    for _ in range(400):
        is_correct = rng.random(600) < rng.beta(1.6, 0.4, 30)[group_ids]
        bounds = [compute_wilson_interval(is_correct, ids) for ids in (group_ids, np.arange(600))]
        covered_counts += [low <= 0.8 <= high for low, high in bounds]
    clustered_coverage, unclustered_coverage = covered_counts / 400
    assert clustered_coverage > 0.93 and unclustered_coverage < 0.7


@given(st.integers(0, 200), st.integers(1, 200))
def test_mcnemar_matches_the_exact_binomial_test(loss_count, win_count):
    differences = np.array([-1] * loss_count + [1] * win_count + [0] * 5)
    expected = stats.binomtest(win_count, win_count + loss_count).pvalue
    actual = compute_mcnemar_p_value(differences, np.arange(len(differences)))
    assert actual == pytest.approx(expected)


@given(st.integers(0, 999))
def test_grouped_mcnemar_matches_the_exact_permutation_test(seed):
    differences = np.random.default_rng(seed).integers(-1, 2, (8, 5))
    expected = stats.permutation_test((differences.sum(1),), np.sum, permutation_type="samples")
    actual = compute_mcnemar_p_value(differences.ravel(), np.arange(8).repeat(5))
    assert actual == pytest.approx(expected.pvalue)


def test_paired_and_welch_intervals_match_scipy():
    rng = np.random.default_rng(0)
    a, b = (rng.random((2, 5000)) < [[0.9], [0.92]]).astype(float)
    paired = estimate_paired_difference(b - a, np.arange(5000))
    expected = stats.ttest_rel(b, a).confidence_interval()
    assert (paired.low, paired.high) == pytest.approx(tuple(expected), abs=2e-5)
    a, b = rng.normal(size=3), rng.normal(size=5)
    welch = estimate_welch_difference(a, b)
    expected = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert (welch.low, welch.high) == pytest.approx(tuple(expected))


def test_temperature_scaling_corrects_overconfidence():
    rng = np.random.default_rng(0)
    true_logits = 2 * rng.normal(size=(20_000, 4))
    labels = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(1)
    logits = 3 * true_logits
    optimum = optimize.minimize_scalar(
        lambda t: reference.log_loss(labels, special.softmax(logits / t, 1)), bounds=(1, 9)
    )
    temperature = fit_temperature(logits, labels, np.arange(len(labels)))
    assert temperature == pytest.approx(optimum.x, rel=0.002)

    uncalibrated = special.softmax(logits, 1)
    bins = compute_reliability_bins(uncalibrated.max(1), uncalibrated.argmax(1) == labels)
    assert bins.expected_calibration_error > 0.15

    calibrated = special.softmax(logits / temperature, 1)
    confidence, is_correct = calibrated.max(1), calibrated.argmax(1) == labels
    bins = compute_reliability_bins(confidence, is_correct)
    assert bins.expected_calibration_error < 0.015
    expected = calibration_curve(is_correct, confidence, n_bins=15)
    np.testing.assert_allclose((bins.accuracy, bins.confidence), expected)


def test_temperature_limits_confidence_on_a_small_set_without_errors():
    logits = 5 * np.eye(2)[labels := np.arange(8) % 2]
    temperature = fit_temperature(logits, labels, np.arange(len(labels)))
    assert special.softmax(logits / temperature, 1).max() == pytest.approx(0.9, abs=1e-3)


def test_duplicates_do_not_narrow_the_interval(tmp_path, prepare):
    def compute_test_interval(repeat_count):
        train_images, train_labels = make_labeled_arrays(30)
        test_images, test_labels = make_labeled_arrays(100, first_seed=100)
        np.savez(
            tmp_path / "d.npz",
            x_train=train_images,
            y_train=train_labels,
            x_test=test_images.repeat(repeat_count, 0),
            y_test=test_labels.repeat(repeat_count),
        )
        dataset = prepare(tmp_path / "d.npz")
        logits = {
            name: np.eye(3)[(split.labels + (split.keys % 5 == 0)) % 3]
            for name, split in dataset.splits.items()
        }
        splits = list(dataset.splits.values())
        results = EvaluationResults.from_logits(dataset.directory, splits, logits)
        metrics = tables.collect_metrics(results)["test"]
        return metrics["accuracy_low"], metrics["accuracy_high"]

    assert compute_test_interval(4) == pytest.approx(compute_test_interval(1), abs=0.005)
