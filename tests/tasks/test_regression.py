"""Regression metrics, intervals, training and export."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics

from steadfit import Predictor
from steadfit.models.export import export_onnx
from steadfit.models.torch_inference import TorchModel
from steadfit.runtime.errors import SteadfitError
from steadfit.tasks.regression import RegressionTask
from tests.support.builders import PreparedDataset, TrainingHarness

TASK = RegressionTask(("value",))


def compute_scores(labels, predicted, group_ids, task=TASK):
    predictions = task.build_prediction_arrays([predicted[:, None]], labels)
    return task.compute_scores(predictions, group_ids)


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.gamma(2, 30, 200)
    predicted = (labels + rng.normal(5, 20, 200)).astype(np.float32)
    task = replace(TASK, calibration={"median": 50})
    scores = compute_scores(labels, predicted, np.arange(200), task)
    references = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
    expected = [metric(labels, predicted) for metric in references]
    assert [scores.mae, scores.rmse, scores.r2] == pytest.approx(expected)
    expected = [metric(labels, np.full(200, 50)) for metric in references]
    assert [scores.median_mae, scores.median_rmse, scores.median_r2] == pytest.approx(expected)


@pytest.mark.parametrize("predicted", [[0.1, 0.1, 0.1], [1, 3, 2]])
def test_r2_is_omitted_for_constant_labels(predicted):
    scores = compute_scores(np.full(3, 0.1), np.array(predicted, "f"), np.arange(3))
    values = scores.get_metrics(scores.tracked_metric_names + scores.test_metric_names)
    assert np.isfinite(list(values.values())).all()
    assert not [name for name in values if "r2" in name]
    assert "no R²" in scores.format_summary()


@pytest.mark.parametrize(
    ("group_count", "group_size", "degrees_of_freedom"), [(60, 1, 99), (300, 1, 6), (40, 5, 99)]
)
def test_confidence_intervals_have_nominal_coverage(group_count, group_size, degrees_of_freedom):
    rng = np.random.default_rng(0)

    def sample_scores(count):
        labels = rng.normal(0, 2, count).repeat(group_size)
        group_errors = rng.standard_t(degrees_of_freedom, count).repeat(group_size)
        errors = group_errors + rng.normal(0, 0.3, count * group_size)
        return vars(compute_scores(labels, labels + errors, np.arange(count).repeat(group_size)))

    population = sample_scores(200_000 // group_size)
    samples = [sample_scores(group_count) for _ in range(500)]
    for name in ("mae", "rmse", "r2"):
        is_covered = [
            sample[f"{name}_low"] <= population[name] <= sample[f"{name}_high"]
            for sample in samples
        ]
        assert 0.92 <= np.mean(is_covered) <= 0.98, name


@pytest.mark.parametrize("image_count", [19, 200])
def test_prediction_interval_has_90_percent_coverage(image_count):
    rng, coverages = np.random.default_rng(0), []
    labels, group_ids = np.zeros(image_count), np.arange(image_count)
    for _ in range(600):
        errors = rng.exponential(1, (image_count, 1))
        calibration = TASK.fit_calibration(errors, labels, group_ids, np.zeros(1))
        margin = replace(TASK, calibration=calibration).postprocessor.predict(np.zeros(1)).high
        coverages.append(1 - np.exp(-margin))  # the exponential distribution's CDF
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.007)


@pytest.fixture(scope="module")
def linear_dataset(tmp_path_factory):
    """Return one-pixel images with the labels 2 * pixel + 3, plus noise."""
    directory = tmp_path_factory.mktemp("linear_dataset")
    x = np.arange(21).repeat(3)
    y = 2 * x + 3 + np.random.default_rng(0).normal(0, 1, len(x))
    np.savetxt(directory / "t.csv", np.c_[x, y], "%g", ",", header="x,y", comments="")
    return PreparedDataset(
        directory / "t.csv", directory / "prepared", task="number", test_fraction=0.1
    )


def test_linear_model_matches_least_squares(linear_dataset):
    run = TrainingHarness(linear_dataset, model="linear", epochs="auto").fit()
    at_zero, at_one = run.model.eval()(torch.arange(2, dtype=torch.uint8).view(2, 1, 1, 1)).ravel()
    pixels = linear_dataset.splits["train"].images.ravel()
    slope, intercept = np.polyfit(pixels, run.train.labels, 1)
    assert [(at_one - at_zero).item(), at_zero.item()] == pytest.approx([slope, intercept], 1e-3)


@pytest.mark.parametrize(
    "params", [{"model": "mlp"}, {"model": "linear", "lr": 0.3, "loss": "mae"}]
)
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e4, 1e7), (1, 1.7e9)])
def test_training_converges_for_any_target_scale_and_offset(linear_dataset, params, scale, offset):
    dataset = linear_dataset.map_labels(lambda y: y * scale + offset)
    run = TrainingHarness(dataset, epochs=30, **params).fit()
    assert 0 < run.curves[-1].train_score < 1.5 * scale


@pytest.mark.parametrize(
    "params", [{"label_smoothing": 0.2}, {"sampling": "balanced"}, {"loss": "cross_entropy"}]
)
def test_classification_params_are_rejected(linear_dataset, params):
    with pytest.raises(SteadfitError, match=next(iter(params))):
        TrainingHarness(linear_dataset, model="mlp", **params)


@pytest.mark.parametrize("params", [{"model": "linear", "epochs": "auto"}, {"model": "mlp"}])
def test_onnx_export_preserves_precision_with_a_large_offset(linear_dataset, tmp_path, params):
    def predict_relative_to_offset(offset):
        run = TrainingHarness(linear_dataset.map_labels(lambda y: y + offset), **params).fit()
        model = TorchModel(run.model.eval())
        content, _ = export_onnx(model, {"margin": 1.5}, run.train.images)
        (tmp_path / "m.onnx").write_bytes(content)
        predictions = Predictor(tmp_path / "m.onnx").predict_many(run.train.images)
        rows = [(prediction.value, prediction.low, prediction.high) for prediction in predictions]
        return np.array(rows) - offset

    actual, expected = predict_relative_to_offset(1.7e9), predict_relative_to_offset(0)
    np.testing.assert_allclose(actual, expected, atol=0.05)
