"""Converting evaluation results to the metrics, CSV rows and records that evaluate writes."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from steadfit.evaluation.results import EvaluationResults, SplitResult
from steadfit.formats.outcomes import PredictionColumns, RunPredictions
from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks.metric import round_metric

CsvRow = tuple[Any, ...]


def collect_metrics(results: EvaluationResults) -> dict[str, dict[str, float]]:
    """Return the content of metrics/evaluate.json: each split's rounded metrics."""
    train_scores = results.split_results["train"].scores
    metrics = {"train": train_scores.get_metrics([train_scores.primary_metric_name])}
    for split, result in results.held_out.items():
        scores = result.scores
        metrics[split] = scores.get_metrics(scores.tracked_metric_names) | scores.cost_metrics
        if split in ("test", results.primary_split):
            metrics[split] |= scores.get_metrics(scores.test_metric_names)
        if original := results.score_original_labels(split):
            metrics[split][f"{results.task.metric.name}_as_first_labelled"] = original.score
    return {
        split: {name: round_metric(value) for name, value in values.items()}
        for split, values in metrics.items()
    }


def iter_prediction_rows(results: EvaluationResults) -> Iterator[CsvRow]:
    """Yield a header, then the final model's prediction for each image it was not trained on."""
    unseen_results = {
        split: result
        for split, result in results.split_results.items()
        if split != "train" and split not in results.out_of_fold
    }
    return _iter_rows(results, unseen_results)


def iter_crossval_rows(results: EvaluationResults) -> Iterator[CsvRow]:
    """Yield a header, then each out-of-fold prediction."""
    if not results.out_of_fold:
        return _iter_rows(results, {})
    name = "crossval" if "crossval" in results.held_out else "head_crossval"
    return _iter_rows(results, {name: SplitResult.concatenate(list(results.out_of_fold.values()))})


def _iter_rows(
    results: EvaluationResults, results_by_split: Mapping[str, SplitResult]
) -> Iterator[CsvRow]:
    postprocessor = results.task.postprocessor
    yield "id", "split", "label", *postprocessor.columns
    for split, result in results_by_split.items():
        columns = result.ids, result.index.labels, result.iter_predictions()
        for image_id, target, prediction in zip(*columns, strict=True):
            label = postprocessor.format_target(target)
            yield image_id, split, label, *postprocessor.build_cells(prediction)


def iter_per_class_rows(results: EvaluationResults) -> Iterator[CsvRow]:
    """Yield a header, then each class's scores on each split.

    The `headline` column marks the primary split's rows, which DVC's chart shows.
    """
    first_scores = next(iter(results.primary_result.scores.per_class.values()))
    yield "split", "class", *asdict(first_scores), "headline"
    results_by_split = results.held_out | {results.primary_split: results.primary_result}
    for split, result in results_by_split.items():
        is_primary = int(split == results.primary_split)
        for class_name, scores in result.scores.per_class.items():
            yield split, class_name, *map(round_metric, asdict(scores).values()), is_primary


def build_run_predictions(
    results: EvaluationResults,
    metadata: ModelMetadata,
    data_params: dict[str, Any],
    miss_cost: dict[str, float],
) -> RunPredictions:
    """Build the record that `steadfit compare` reads. `data_params` has dotted `data.` keys."""
    cost_params = {f"miss_cost.{name}": cost for name, cost in miss_cost.items()}
    return RunPredictions(
        task=results.task.name,
        classes=results.task.classes,
        params=metadata.collect_run_params(data_params) | cost_params,
        environment=metadata.environment,
        miss_cost=miss_cost,
        selection_split=results.selection_split,
        selection_metrics=_collect_selection_metrics(results),
        splits={split: _build_columns(result) for split, result in results.held_out.items()},
    )


def _collect_selection_metrics(results: EvaluationResults) -> dict[str, float]:
    if results.selection_split is None:
        return {}
    result = results.held_out[results.selection_split]
    metrics = {results.task.metric.name: result.mean_score}
    if result.scores.costs:
        metrics["cost"] = round_metric(result.scores.costs.cost)
    return metrics


def _build_columns(result: SplitResult) -> PredictionColumns:
    index = result.index
    predicted = result.prediction_arrays.predicted
    columns = {"key": index.keys, "label": index.labels, "predicted": predicted}
    if index.group_count < len(np.unique(index.keys)):
        # Store each group's rank, since the hash of a patient id could be reversed.
        columns["group"] = np.unique(index.group_ids, return_inverse=True)[1]
    return columns
