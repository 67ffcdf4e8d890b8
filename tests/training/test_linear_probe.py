"""The linear probe on a named backbone, its cross-validation, and gradient descent on the head."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale

from steadfit.core.device import Hardware
from steadfit.core.params import Params
from steadfit.formats.dataset import DatasetInfo, select_rows
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization
from steadfit.training.linear_probe.fit import fit_linear_probe
from steadfit.training.linear_probe.ridge import fit_ridge_probe
from tests.support.builders import (
    PRETRAINED_PARAMS,
    CheckpointAtStep,
    TrainingHarness,
    make_feature_set,
    resolve_test_config,
)

pytestmark = pytest.mark.usefixtures("random_library_weights")

PROBE_PARAMS = {"model": "timm/test_resnet", "input_size": 32, "epochs": "auto"}


def make_metadata(train):
    classes = tuple(map(str, np.unique(train.labels)))
    preprocessing, normalization = Preprocessing(1, 1, 1), Normalization((0,), (1,))
    return ModelMetadata(Architecture("timm/any"), classes, preprocessing, normalization)


def fit_probe(train, penalty=None):
    return fit_ridge_probe(make_metadata(train), train, 0, penalty)


def test_head_on_backbone_without_taps_matches_scikit_learn():
    rng, labels = np.random.default_rng(0), np.arange(150) % 2
    standardized = scale(rng.normal(size=(150, 40)) + 0.3 * labels[:, None])
    train = make_feature_set(5 * standardized + 30, labels)
    inputs = standardized / np.sqrt(40 * 1.01)  # with a variance floor of 1%
    expected = Ridge(3).fit(inputs, 8 * np.eye(2)[labels] - 4).predict(inputs)
    actual = fit_probe(train, 3).head.compute_outputs(train.features)
    np.testing.assert_allclose(actual, expected, atol=0.002)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1), st.integers(0, 9))
def test_folds_are_grouped_and_stratified(groups, seed):
    group_labels, group_sizes = map(np.array, zip(*groups, strict=True))
    group_indices = np.arange(len(groups)).repeat(group_sizes)
    train = make_feature_set([], group_labels[group_indices], group_indices * 7 % 1009)
    fold_ids = train.assign_folds(seed)
    group_fold_ids = fold_ids[group_sizes.cumsum() - 1]
    assert (fold_ids == group_fold_ids[group_indices]).all()
    for label in set(group_labels):
        assert np.ptp(np.bincount(group_fold_ids[group_labels == label], minlength=10)) <= 1


def test_grouped_duplicates_do_not_leak_across_folds():
    """The labels are noise, so a head can predict one only from a duplicate in another fold."""
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(60, 100)).repeat(4, 0), np.arange(240) // 4 % 2
    ungrouped_fit = fit_probe(make_feature_set(features, labels, np.arange(240)))
    grouped_fit = fit_probe(make_feature_set(features, labels, np.arange(240) // 4))
    assert (ungrouped_fit.crossval_logits.argmax(1) == labels).mean() > 0.95
    assert (grouped_fit.crossval_logits.argmax(1) == labels).mean() < 0.7
    assert grouped_fit.penalty > 100 * ungrouped_fit.penalty


def test_out_of_fold_logits_are_independent_of_held_out_labels():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    train = make_feature_set(rng.normal(size=(90, 20)) + np.eye(20)[labels], labels)
    fold_mask = train.assign_folds(0) == 4
    mislabeled_train = replace(train, labels=np.where(fold_mask, (labels + 1) % 3, labels))
    logits = fit_probe(train, 0.1).crossval_logits
    mislabeled_logits = fit_probe(mislabeled_train, 0.1).crossval_logits
    np.testing.assert_allclose(logits[fold_mask], mislabeled_logits[fold_mask], atol=0.03)
    assert np.abs(logits - mislabeled_logits)[~fold_mask].max() > 0.5


def test_sample_weights_raise_recall_of_rare_class():
    rng = np.random.default_rng(0)
    labels = np.array([0] * 500 + [1] * 15 + [1] * 300)
    features = rng.normal(size=(815, 6)) + labels[:, None] * 0.8
    head = fit_probe(make_feature_set(features[:515], labels[:515]), 0.1).head
    recall = head.compute_outputs(features[515:]).argmax(1).mean()
    unweighted_model = LogisticRegression().fit(features[:515], labels[:515])
    assert recall > 0.55 and recall > 2 * unweighted_model.predict(features[515:]).mean()


def test_fixed_penalty_is_used_and_auto_penalty_is_recorded(prepared_dataset):
    auto_run = TrainingHarness(prepared_dataset, penalty="auto", **PROBE_PARAMS).fit()
    fixed_run = TrainingHarness(prepared_dataset, penalty=50, **PROBE_PARAMS).fit()
    best_score = min(auto_run.training_result.penalty_scores, key=lambda score: score.loss)
    assert auto_run.model.card.params["penalty"] == best_score.penalty < 50
    assert fixed_run.model.card.params["penalty"] == 50
    assert fixed_run.model.head.weight.norm() < auto_run.model.head.weight.norm() / 2
    assert [metrics.step for metrics in auto_run.curves] == [0]


def test_lr_changes_head_and_cross_validation(prepared_dataset):
    default_run, low_lr_run, high_lr_run = (
        TrainingHarness(prepared_dataset, lr=lr, penalty=1, **PROBE_PARAMS).fit()
        for lr in (0.01, 0.001, 1e4)
    )
    changed_weights = low_lr_run.get_weight_bytes().items() - default_run.get_weight_bytes().items()
    assert {name for name, _ in changed_weights} == {"head.weight", "head.bias"}
    default_result, high_lr_result = default_run.training_result, high_lr_run.training_result
    difference = low_lr_run.training_result.crossval_logits - default_result.crossval_logits
    assert 0 < np.abs(difference).max() < 1
    # A harmful lr is not silently reverted: the cross-validation score shows it.
    assert high_lr_result.crossval_score < default_result.crossval_score - 0.1
    assert high_lr_result.selected_metrics == high_lr_run.curves[-1] != high_lr_run.curves[0]


def test_gradient_steps_exclude_held_out_fold(prepared_dataset):
    def compute_fold_logits(mislabel_fold):
        run = TrainingHarness(prepared_dataset, lr=1, penalty=1, **PRETRAINED_PARAMS)
        fold_mask = run.train.assign_folds(0) == 4
        labels = np.where(fold_mask & mislabel_fold, (run.train.labels + 1) % 3, run.train.labels)
        run.train = replace(run.train, labels=labels)
        return run.fit().training_result.crossval_logits[fold_mask]

    np.testing.assert_allclose(compute_fold_logits(False), compute_fold_logits(True), atol=0.1)


def test_resumed_gradient_steps_are_bit_identical(prepared_dataset, tmp_path):
    params = PRETRAINED_PARAMS | {"lr": 1, "dropout": 0.3}
    callback = CheckpointAtStep(2, tmp_path)
    full_run = TrainingHarness(prepared_dataset, **params).fit(callback)
    resume_state = callback.checkpoint.load()
    resumed_run = TrainingHarness(prepared_dataset, **params).fit(resume_state=resume_state)
    assert full_run.plan.is_frozen and resume_state["done"] == 2
    assert resumed_run.curves == full_run.curves
    assert resumed_run.get_weight_bytes() == full_run.get_weight_bytes()


def test_generated_val_is_merged_into_train():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 4
    all_rows = make_feature_set(rng.normal(size=(40, 16)) + 2 * np.eye(16)[labels], labels)

    def fit_head(train, val):
        dataset = DatasetInfo("class", tuple("abcd"), Preprocessing(32, 32, 3))
        params, hardware = Params(model="timm/test_resnet"), Hardware("cpu", 1, 1, 1, False, 0)
        config = resolve_test_config(params, dataset, 31, hardware, len(val))
        probe_fit = fit_linear_probe(config, make_metadata(all_rows), train, val).probe_fit
        return probe_fit.crossval_logits, probe_fit.head.weight

    train, val = select_rows(all_rows, slice(31)), select_rows(all_rows, slice(31, None))
    crossval_logits, weight = fit_head(train, val)
    _, expected_weight = fit_head(all_rows, select_rows(all_rows, slice(0)))
    assert len(crossval_logits) == 40 and np.array_equal(weight, expected_weight)
