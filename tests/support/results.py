"""Evaluation results of synthetic models."""

from dataclasses import replace

import numpy as np

from steadfit.evaluation import tables
from steadfit.evaluation.results import EvaluationResults
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization


def make_results(
    dataset, out_of_fold_split="crossval", error_rates=None, empty_splits=(), include_val=False
):
    """Return the results of a model that is correct except at `error_rates`, by split.

    A positive rate makes the first rows wrong, and a negative one the last.
    """
    splits = {
        name: make_empty_split(split) if name in empty_splits else split
        for name, split in dataset.splits.items()
    }
    labels = {name: split.labels for name, split in splits.items()}
    if out_of_fold_split:
        val_labels = labels["val"][: None if include_val else 0]
        labels[out_of_fold_split] = np.concatenate([labels["train"], val_labels])
    logits = {}
    for name, targets in labels.items():
        error_rate = (error_rates or {}).get(name, 0)
        is_error = np.arange(len(targets)) < abs(error_rate) * len(targets)
        is_error = is_error[::-1] if error_rate < 0 else is_error
        logits[name] = 6 * np.eye(3, dtype=np.float32)[(targets + is_error) % 3]
    return EvaluationResults.from_logits(dataset.directory, list(splits.values()), logits)


def make_empty_split(split):
    columns = ("labels", "strata", "keys", "group_ids", "images")
    return replace(split, **{column: getattr(split, column)[:0] for column in columns})


def make_run_predictions(results, miss_cost=None):
    miss_cost = miss_cost or {}
    metadata = ModelMetadata(
        Architecture("linear"),
        results.task.classes,
        results.dataset.preprocessing,
        Normalization((0,), (1,)),
    )
    return tables.build_run_predictions(results.apply_costs(miss_cost), metadata, {}, miss_cost)
