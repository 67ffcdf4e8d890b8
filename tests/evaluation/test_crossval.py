"""Selection of the primary split, and the role of out-of-fold predictions."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score

from steadfit.evaluation import results as results_module
from steadfit.evaluation import tables
from steadfit.evaluation.audit import run_audit
from steadfit.evaluation.compare.comparison import compare_run_groups
from steadfit.evaluation.warnings import collect_warnings
from steadfit.tasks.calibration import compute_coverage_curve
from steadfit.tasks.intervals import compute_wilson_interval
from tests.support.results import make_results, make_run_predictions


def test_crossval_is_primary_when_a_generated_test_split_is_small(prepared_dataset):
    results = make_results(prepared_dataset, error_rates={"crossval": 0.1, "test": 0.1})
    metrics = tables.collect_metrics(results)
    _, *rows = tables.iter_crossval_rows(results)
    assert len(rows) == len(prepared_dataset.splits["train"])
    expected = accuracy_score([row[2] for row in rows], [row[3] for row in rows])
    assert metrics["crossval"]["accuracy"] == pytest.approx(expected, abs=1e-6) and expected < 1
    assert {row[0] for row in list(tables.iter_per_class_rows(results))[1:]} == {
        "crossval",
        "val",
        "test",
    }
    assert results.primary_split == results.selection_split == "crossval"


@pytest.mark.parametrize(
    (
        "out_of_fold_key",
        "empty_splits",
        "has_source_test",
        "is_large",
        "expected_primary",
        "expected_selection",
    ),
    [
        ("crossval", (), True, False, "test", "val"),
        ("crossval", ("val",), True, False, "test", "crossval"),
        ("crossval", (), False, True, "test", "val"),
        ("crossval", ("test",), False, False, "crossval", "crossval"),
        ("head_crossval", (), False, False, "test", "val"),
        (None, (), False, False, "test", "val"),
        (None, ("test",), False, False, "val", "val"),
        (None, ("val", "test"), False, False, "train", None),
    ],
)
def test_primary_and_selection_splits(
    prepared_dataset,
    monkeypatch,
    out_of_fold_key,
    empty_splits,
    has_source_test,
    is_large,
    expected_primary,
    expected_selection,
):
    monkeypatch.setattr(results_module, "SMALL_SPLIT_GROUP_COUNT", 10 if is_large else 500)
    results = make_results(prepared_dataset, out_of_fold_key, empty_splits=empty_splits)
    if has_source_test:
        results = replace(results, dataset=replace(results.dataset, generated_splits=()))
    assert (results.primary_split, results.selection_split) == (
        expected_primary,
        expected_selection,
    )
    assert (
        "largest_class" in tables.collect_metrics(results)[expected_primary]
        or expected_primary == "train"
    )
    assert ("says nothing about new" in " ".join(collect_warnings(results))) == (
        expected_primary == "train"
    )


def test_val_used_for_fitting_is_scored_only_out_of_fold(prepared_dataset):
    """The final model is perfect on val, and the out-of-fold heads miss the last 10% of rows."""
    train, val = prepared_dataset.splits["train"], prepared_dataset.splits["val"]
    results = make_results(prepared_dataset, error_rates={"crossval": -0.1}, include_val=True)
    metrics = tables.collect_metrics(results)
    assert results.held_out["crossval"].scores.images == len(train) + len(val)
    assert metrics["val"]["accuracy"] < 0.3
    assert {row[1] for row in list(tables.iter_prediction_rows(results))[1:]} == {"test"}


def test_harder_test_split_triggers_a_warning(prepared_dataset):
    assert "another distribution" in " ".join(
        collect_warnings(make_results(prepared_dataset, error_rates={"test": 0.5}))
    )
    assert "another distribution" not in " ".join(collect_warnings(make_results(prepared_dataset)))


def test_large_val_is_the_only_calibration_set(prepared_dataset, monkeypatch):
    monkeypatch.setattr(results_module, "SMALL_SPLIT_GROUP_COUNT", 10)
    results = make_results(prepared_dataset, error_rates={"crossval": 0.2})
    assert results.task.calibration == make_results(prepared_dataset, None).task.calibration


@pytest.mark.parametrize("empty_splits", [(), ("val",)])
def test_crossval_calibrates_where_val_is_small_or_missing(prepared_dataset, empty_splits):
    results = make_results(
        prepared_dataset, error_rates={"crossval": 0.2}, empty_splits=empty_splits
    )
    assert results.split_results["test"].prediction_arrays.confidence == pytest.approx(
        0.81, abs=0.03
    )
    assert "not calibrated" not in " ".join(collect_warnings(results))


def test_head_crossval_finds_label_issues_but_is_not_reported(prepared_dataset):
    results = make_results(prepared_dataset, "head_crossval", {"head_crossval": 0.01})
    assert "crossval" not in str(
        [tables.collect_metrics(results), make_run_predictions(results).splits]
    )
    assert results.task.calibration == make_results(prepared_dataset, None).task.calibration
    assert {issue.image for issue in run_audit(results, []).label_issues} == {
        ("train", row) for row in range(4)
    }


def test_compare_uses_crossval_only_if_both_runs_have_it(prepared_dataset):
    good, bad, tuned = (
        [
            make_run_predictions(
                make_results(prepared_dataset, out_of_fold_key, {"crossval": error_rate})
            )
        ]
        for out_of_fold_key, error_rate in (("crossval", 0), ("crossval", 0.05), (None, 0))
    )
    result = compare_run_groups(("A", "B"), bad, good, "auto")
    assert (result.split, result.different) == ("crossval", True)
    assert compare_run_groups(("A", "B"), bad, tuned, "auto").split == "val"


def test_coverage_includes_confidences_equal_to_the_threshold():
    rows = compute_coverage_curve(
        np.array([0.5, 0.8, 0.8, 0.96]), np.array([False, False, True, True])
    )
    assert [tuple(row) for row in rows if row.threshold in (0, 0.8, 0.95, 0.99)] == [
        (0, 1, 0.5),
        (0.8, 0.75, 2 / 3),
        (0.95, 0.25, 1),
    ]


def test_shifted_val_is_the_only_calibration_set(prepared_dataset):
    harder = {"val": 0.4}
    with_crossval, without_crossval = (
        make_results(prepared_dataset, key, harder) for key in ("crossval", None)
    )
    assert with_crossval.task.calibration == without_crossval.task.calibration


def test_crossval_interval_is_widened_by_a_quarter(prepared_dataset):
    result = make_results(prepared_dataset, error_rates={"crossval": 0.2}).held_out["crossval"]
    unwidened = compute_wilson_interval(result.prediction_arrays.is_correct, result.index.group_ids)
    assert np.ptp(result.scores.confidence_interval) == pytest.approx(1.25 * np.ptp(unwidened))
    assert make_results(prepared_dataset).held_out["crossval"].scores.accuracy_high == 1
