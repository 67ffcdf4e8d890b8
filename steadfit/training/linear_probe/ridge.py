"""Ridge regression on the task's probe targets, with its penalty selected by cross-validation.

On average it makes no more errors than logistic regression (see docs/benchmarks.md).
It also has a closed form, and takes no longer for a hundred classes than for two.
"""

from functools import partial

import numpy as np

from steadfit.formats.features import FeatureSet
from steadfit.models.head import LinearHead, denormalize_outputs
from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks import Task, get_task_type
from steadfit.tasks.metric import round_metric
from steadfit.training.linear_probe.folds import compute_sample_weights, make_fold_masks
from steadfit.training.linear_probe.ridge_solver import create_ridge_solver
from steadfit.training.results import PenaltyScore, ProbeFit

RIDGE_PENALTY_GRID = (30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01)
DEFAULT_PENALTY = 0.3


def fit_ridge_probe(
    metadata: ModelMetadata, train: FeatureSet, seed: int, penalty: float | None
) -> ProbeFit:
    """Fit and cross-validate a head by ridge regression.

    If `penalty` is None, search the grid by hill climbing from DEFAULT_PENALTY.
    """
    task = create_task(metadata)
    targets = task.encode_probe_targets(train.labels, metadata.target_scale)
    sample_weights = compute_sample_weights(train)
    feature_weights = compute_feature_weights(metadata, train.features.shape[1])
    create_solver = partial(
        create_ridge_solver, train.features, feature_weights, targets, sample_weights
    )
    solver = create_solver()
    fold_masks, scorable_mask = make_fold_masks(train, seed)
    empty_mask = np.zeros(len(train), bool)
    best_penalty = penalty or DEFAULT_PENALTY
    if not scorable_mask.any():
        return ProbeFit(solver.fit_head(empty_mask, best_penalty), best_penalty, [], None, list)

    scores: dict[float, PenaltyScore] = {}
    candidates = [best_penalty]
    while candidates:
        candidate, outputs = candidates[0], np.empty_like(targets)
        for fold_mask in fold_masks:
            outputs[fold_mask] = solver.predict_held_out(fold_mask, candidate)
        logits = denormalize_outputs(outputs, metadata.target_scale)
        errors = (outputs - targets)[scorable_mask] / task.probe_target_range
        loss = float(np.average(np.square(errors).sum(1), weights=sample_weights[scorable_mask]))
        score = compute_mean_score(metadata, logits, train.labels)
        scores[candidate] = PenaltyScore(candidate, round_metric(loss), score)
        best_penalty = min(scores, key=lambda value: scores[value].loss)
        if best_penalty == candidate:
            best_logits = logits
        neighbors = () if penalty else _get_grid_neighbors(best_penalty)
        candidates = [neighbor for neighbor in neighbors if neighbor not in scores]

    def fit_fold_heads() -> list[tuple[np.ndarray, LinearHead]]:
        # Capturing `solver` would keep its Gram matrix in memory for as long as the result.
        fold_solver = create_solver()
        return [(mask, fold_solver.fit_head(mask, best_penalty)) for mask in fold_masks]

    return ProbeFit(
        head=solver.fit_head(empty_mask, best_penalty),
        penalty=best_penalty,
        penalty_scores=[scores[value] for value in sorted(scores, reverse=True)],
        crossval_logits=best_logits,
        get_fold_heads=fit_fold_heads,
    )


def _get_grid_neighbors(penalty: float) -> tuple[float, ...]:
    """Return `penalty` and the grid values next to it, in ascending order."""
    index = RIDGE_PENALTY_GRID.index(penalty)
    return RIDGE_PENALTY_GRID[max(0, index - 1) : index + 2][::-1]


def compute_feature_weights(metadata: ModelMetadata, feature_count: int) -> np.ndarray:
    """Return a multiplier per standardized feature, so that an image's vector has a norm near 1.

    Each tap contributes to the squared norm in proportion to its `weight`. Without taps, all
    `feature_count` features contribute equally.
    """
    taps = metadata.architecture.taps
    if not taps:
        return np.full(feature_count, feature_count**-0.5)
    total_weight = sum(tap.weight for tap in taps)
    variances = [tap.weight / total_weight / tap.width for tap in taps]
    return np.repeat(np.sqrt(variances), [tap.width for tap in taps])


def create_task(metadata: ModelMetadata) -> Task:
    """Return the uncalibrated task of the model that `metadata` describes."""
    return get_task_type(metadata.task)(metadata.classes)


def compute_mean_score(metadata: ModelMetadata, logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the task's metric, such as accuracy, for uncalibrated `logits`."""
    task = create_task(metadata)
    predictions = task.build_prediction_arrays(task.apply_activation(logits), labels).predicted
    return round_metric(float(task.compute_per_image_metric(labels, predictions).mean()))
