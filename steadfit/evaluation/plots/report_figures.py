"""The figures that only the report has. They show single images' values, so git must not."""

import io

import numpy as np

from steadfit.core.plotting import (
    BLUE,
    GRAY,
    ORANGE,
    open_figure,
    set_percent_ticks,
    truncate_axis_labels,
)
from steadfit.evaluation.results import EvaluationResults, SplitResult

MAX_SCATTER_POINTS = 5_000


def render_classification_figures(
    results: EvaluationResults, result: SplitResult
) -> dict[str, bytes]:
    """Return the ROC curve if there are two classes, and `result` has images of both."""
    if len(results.task.classes) != 2 or not np.ptp(result.index.labels):
        return {}
    return {
        "roc": _render_roc_curve(result, _select_positive_class(results), results.primary_split)
    }


def render_regression_figures(results: EvaluationResults, result: SplitResult) -> dict[str, bytes]:
    """Return a scatter plot, which replaces the binned confusion matrix."""
    return {"confusion": _render_regression_scatter(result, results.primary_split)}


def _render_regression_scatter(result: SplitResult, split: str) -> bytes:
    """Return a PNG of actual against predicted values, with the prediction interval."""
    stride = len(result.index) // MAX_SCATTER_POINTS + 1
    actual = result.prediction_arrays.labels[::stride]
    predicted = result.prediction_arrays.predicted[::stride]
    limits = np.array([min(actual.min(), predicted.min()), max(actual.max(), predicted.max())])
    margin = result.task.calibration.get("margin")
    png = io.BytesIO()
    with open_figure(png, 5.4, 5.2) as figure:
        axes = figure.subplots()
        if margin is not None:
            band = limits, limits - margin, limits + margin
            label = "90% prediction interval"
            axes.fill_between(*band, color=GRAY, alpha=0.25, linewidth=0, label=label)
        axes.plot(limits, limits, "--", color=GRAY, linewidth=1, label="exact")
        alpha = float(np.clip(12 / len(actual) ** 0.5, 0.15, 0.9))
        axes.scatter(predicted, actual, 12, BLUE, alpha=alpha, linewidths=0)
        axes.set(title=f"{split}: actual against predicted", xlabel="predicted", ylabel="actual")
        axes.grid()
        figure.legend(loc="outside lower center", ncols=2)
    return png.getvalue()


def _select_positive_class(results: EvaluationResults) -> int:
    """Return the one of two classes that has the higher miss cost, or else the rarer one."""
    costs = results.task.calibration.get("miss_cost", [1, 1])
    counts = np.bincount(results.split_data["train"].labels, minlength=2)
    return min((1, 0), key=lambda label: (-costs[label], counts[label]))


def _render_roc_curve(result: SplitResult, positive_class: int, split: str) -> bytes:
    """Return a PNG of a binary classifier's ROC curve, with its operating point."""
    outputs = np.concatenate(list(result.task.apply_activation(result.logits)))
    is_positive = result.prediction_arrays.labels == positive_class
    is_flagged = result.prediction_arrays.predicted == positive_class
    ranks = np.unique(-outputs[:, positive_class], return_inverse=True)[1]
    recalls = np.bincount(ranks, is_positive).cumsum() / is_positive.sum()
    false_positive_rates = np.bincount(ranks, ~is_positive).cumsum() / (~is_positive).sum()
    classes = result.task.classes
    positive, negative = truncate_axis_labels(
        [classes[positive_class], classes[1 - positive_class]]
    )
    png = io.BytesIO()
    with open_figure(png, 5, 4.6) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1, label="chance")
        curve = [0, *false_positive_rates], [0, *recalls]
        axes.plot(*curve, color=BLUE, clip_on=False, label="other thresholds")
        rate, recall = is_flagged[~is_positive].mean(), is_flagged[is_positive].mean()
        label = f"this model: recall {recall:.1%}, false positive rate {rate:.1%}"
        axes.scatter(rate, recall, 50, ORANGE, zorder=3, clip_on=False, label=label)
        axes.set(xlim=(0, 1), ylim=(0, 1), title=f"ROC curve on {split}")
        axes.set(xlabel=f"{negative} predicted as {positive}", ylabel=f"recall of {positive}")
        set_percent_ticks(axes.xaxis, axes.yaxis)
        axes.grid()
        figure.legend(loc="outside lower center")
    return png.getvalue()
