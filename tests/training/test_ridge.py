"""The ridge and blended linear probes."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from steadfit.models.head import denormalize_outputs
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import (
    Architecture,
    BackboneMember,
    FeatureTap,
    ModelMetadata,
    Normalization,
)
from steadfit.training.linear_probe import ridge_solver
from steadfit.training.linear_probe.blend import fit_blended_probe
from steadfit.training.linear_probe.ridge import (
    RIDGE_PENALTY_GRID,
    compute_mean_score,
    fit_ridge_probe,
)
from tests.support.builders import make_feature_set


def make_metadata(feature_count, task="class", output_count=3):
    taps = (
        FeatureTap("a", "mean", feature_count // 4, weight=1),
        FeatureTap("b", "mean", feature_count * 3 // 4, weight=1),
    )
    architecture = Architecture("auto/low", members=(BackboneMember("timm/any", 0, taps),))
    classes = tuple(map(str, range(output_count)))
    normalization = Normalization((0,), (1,))
    return ModelMetadata(architecture, classes, Preprocessing(1, 1, 1), normalization, task)


def make_imbalanced_feature_set(image_count, feature_count):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, image_count, p=[0.6, 0.3, 0.1])
    noise = rng.normal(size=(image_count, feature_count))
    features = noise + 2 * np.eye(feature_count)[labels] + 30
    return make_feature_set(features * rng.uniform(0.1, 5, feature_count), labels)


@pytest.mark.parametrize("feature_count", [20, 400], ids=["primal", "dual"])
def test_final_and_fold_heads_match_scikit_learn(feature_count, monkeypatch):
    monkeypatch.setattr(ridge_solver, "_BLOCK_SIZE", 64)
    train = make_imbalanced_feature_set(200, feature_count)
    fit = fit_ridge_probe(make_metadata(feature_count), train, 0, 0.3)

    variance = train.features.var(0, dtype=float)
    inputs = (train.features - train.features.mean(0)) / np.sqrt(variance + variance.mean() / 100)
    tap_widths = [feature_count // 4, feature_count * 3 // 4]
    inputs *= np.repeat([2 / feature_count, 2 / 3 / feature_count], tap_widths) ** 0.5
    inputs = np.column_stack([inputs, np.full(200, 0.1**0.5)])
    sample_weights = np.bincount(train.labels)[train.labels] ** -0.625
    sample_weights /= sample_weights.mean()
    targets = 8 * (np.eye(3)[train.labels] - 1 / 3)

    def fit_reference(rows):
        reference = Ridge(0.3, fit_intercept=False)
        return reference.fit(inputs[rows], targets[rows], sample_weights[rows])

    expected = fit_reference(slice(None)).predict(inputs)
    np.testing.assert_allclose(fit.head.compute_outputs(train.features), expected, atol=0.01)
    assert len(fit.get_fold_heads()) == 10
    for mask, head in fit.get_fold_heads():
        expected = fit_reference(~mask).predict(inputs[mask])
        np.testing.assert_allclose(fit.crossval_logits[mask], expected, atol=0.01)
        np.testing.assert_allclose(head.compute_outputs(train.features[mask]), expected, atol=0.01)


@pytest.mark.parametrize("noise_std", [0, 1, 30])
def test_search_finds_best_penalty_on_grid(noise_std):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(150, 60))
    targets = features[:, :20].sum(1) + noise_std * rng.normal(size=150)
    train = replace(make_feature_set(features), labels=targets, strata=np.zeros(150, int))
    metadata = replace(make_metadata(60, "number", 1), target_scale=(targets.mean(), targets.std()))
    loss_by_penalty = {
        penalty: fit_ridge_probe(metadata, train, 0, penalty).penalty_scores[0].loss
        for penalty in RIDGE_PENALTY_GRID
    }
    fit = fit_ridge_probe(metadata, train, 0, None)
    assert fit.penalty == min(loss_by_penalty, key=loss_by_penalty.get)
    assert fit.penalty_scores[0].score > 0
    assert abs(fit.crossval_logits.mean() - targets.mean()) < 1


def test_positive_logit_predicts_tag():
    train = make_imbalanced_feature_set(300, 20)
    tags = np.stack([train.labels == 0, train.labels != 1], 1)
    fit = fit_ridge_probe(make_metadata(20, "tags", 2), replace(train, labels=tags), 0, None)
    assert ((fit.crossval_logits > 0) == tags).mean() > 0.85


@pytest.mark.parametrize("features", [np.eye(2, 4), np.ones((2, 4))])
def test_one_image_per_class_gives_finite_head(features):
    train = make_feature_set(features, [0, 1])
    fit = fit_ridge_probe(make_metadata(4, output_count=2), train, 0, None)
    assert fit.crossval_logits is None and np.isfinite(fit.head.weight).all()


@pytest.mark.parametrize("task", ["class", "number"])
def test_blend_upweights_informative_feature_group(task):
    """Only the activation tap is informative, and it has a fiftieth of the other tap's weight."""
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    features = rng.normal(size=(900, 416)).astype(np.float32)
    if task == "number":
        features[:, :16] += 0.4 * labels[:, None]
    else:
        features[:, :16] += 1.2 * np.eye(3)[labels].repeat(6, 1)[:, :16]
    taps = FeatureTap("a.act", "max", 16, weight=0.02), FeatureTap("a", "mean", 400, weight=1)
    architecture = Architecture("auto/high", members=(BackboneMember("timm/any", 0, taps),))
    output_count = 1 if task == "number" else 3
    metadata = replace(make_metadata(416, task, output_count), architecture=architecture)
    train = make_feature_set(features[:150], labels[:150])
    if task == "number":
        metadata = replace(metadata, target_scale=(1, 0.8))
        train = replace(train, labels=labels[:150].astype(float))

    def compute_logits(head, inputs):
        return denormalize_outputs(head.compute_outputs(inputs), metadata.target_scale)

    def compute_test_error(fit):
        score = compute_mean_score(metadata, compute_logits(fit.head, features[150:]), labels[150:])
        return score if task == "number" else 1 - score

    blended_fit = fit_blended_probe(metadata, train, 0, 0.3)
    ridge_fit = fit_ridge_probe(metadata, train, 0, 0.3)
    assert compute_test_error(blended_fit) < 0.85 * compute_test_error(ridge_fit)
    for mask, head in blended_fit.get_fold_heads():
        logits = compute_logits(head, train.features[mask])
        np.testing.assert_allclose(blended_fit.crossval_logits[mask], logits, atol=1e-3)
