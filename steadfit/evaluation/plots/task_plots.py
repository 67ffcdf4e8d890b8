"""Each task's plots, report template and report figures. All tasks write the same file names."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steadfit.core.plotting import (
    BLUE,
    GRAY,
    ORANGE,
    open_figure,
    set_percent_ticks,
    truncate_axis_labels,
    write_chart_csv,
)
from steadfit.evaluation.plots.confusion import (
    ConfusionRow,
    iter_confusion_rows,
    plot_confusion_matrix,
)
from steadfit.evaluation.plots.report_figures import (
    render_classification_figures,
    render_regression_figures,
)
from steadfit.evaluation.results import EvaluationResults, SplitResult
from steadfit.evaluation.tables import iter_per_class_rows
from steadfit.runtime.task_lookup import get_task_entry
from steadfit.tasks.calibration import ReliabilityBins, compute_reliability_bins
from steadfit.tasks.intervals import compute_wilson_interval
from steadfit.tasks.regression import TARGET_COVERAGE, ValueBins

MAX_PLOTTED_TAGS = 30


@dataclass(frozen=True)
class TaskPresentation:
    """How one task's results are shown, in plots/ and in the report."""

    # Both take an output path, a split's result and its name. The first returns the chart's rows.
    plot_confusion: Callable[[Path, SplitResult, str], Iterable[ConfusionRow]]
    plot_reliability: Callable[[Path, SplitResult, str], None]
    report_template_name: str  # a file in evaluation/report/
    # Takes the results and the leak-free primary result, and returns PNGs by their template key.
    render_report_figures: Callable[[EvaluationResults, SplitResult], dict[str, bytes]] = (
        lambda results, result: {}
    )


def get_task_presentation(task_name: str) -> TaskPresentation:
    return get_task_entry(TASK_PRESENTATIONS, task_name)


def plot_results(output_directory: Path, results: EvaluationResults) -> None:
    """Write the per-class, confusion and reliability files.

    git tracks all of them, so none may show a single image's value.
    """
    rows = iter_per_class_rows(results)
    write_chart_csv(output_directory / "per_class.csv", next(rows), rows)
    presentation = get_task_presentation(results.task.name)
    by_split = results.split_results | results.held_out
    splits_by_stem = {
        "confusion": "test" if "test" in by_split else results.primary_split,
        "confusion_val": "val",
        "confusion_train": "train",
    }
    for stem, split in splits_by_stem.items():
        path = output_directory / f"{stem}.png"
        if split in by_split:
            cells = presentation.plot_confusion(path, by_split[split], split)
        else:
            cells = [("none", "none", 0)]  # DVC cannot chart an empty table
            with open_figure(path, 4, 1) as figure:
                figure.text(0.5, 0.5, f"There is no {split} split.", ha="center")
        write_chart_csv(path.with_suffix(".csv"), ("actual", "predicted", "count"), cells)
    presentation.plot_reliability(
        output_directory / "reliability.png", results.primary_result, results.primary_split
    )


def _plot_class_confusion(path: Path, result: SplitResult, split: str) -> Iterable[ConfusionRow]:
    scores: Any = result.scores
    plot_confusion_matrix(path, scores.confusion, result.task.classes, split)
    return iter_confusion_rows(scores.confusion, result.task.classes)


def _plot_class_reliability(path: Path, result: SplitResult, split: str) -> None:
    raw, calibrated = (
        compute_reliability_bins(arrays.confidence, arrays.is_correct)
        for arrays in (result.uncalibrated.prediction_arrays, result.prediction_arrays)
    )
    _plot_reliability_diagram(path, raw, calibrated, ("confidence", "accuracy"), split)


def _plot_tag_counts(path: Path, result: SplitResult, split: str) -> Iterable[ConfusionRow]:
    """Plot each tag's true positives, false negatives and false positives."""
    colors = {"found": BLUE, "missed": ORANGE, "false_alarms": GRAY}  # by released column name
    per_tag = result.scores.per_class
    by_errors = sorted(per_tag, key=lambda tag: -per_tag[tag].missed - per_tag[tag].false_alarms)
    worst_tags = set(by_errors[:MAX_PLOTTED_TAGS])
    tags = [tag for tag in per_tag if tag in worst_tags]
    legend_labels = "true positives", "false negatives", "false positives"
    with open_figure(path, 8, 1.2 + 0.42 * len(tags)) as figure:
        axes = figure.subplots()
        for offset, (column, label) in enumerate(zip(colors, legend_labels, strict=True), -1):
            counts = [getattr(per_tag[tag], column) for tag in tags]
            positions = np.arange(len(tags)) + offset * 0.28
            bars = axes.barh(positions, counts, 0.28, color=colors[column], label=label)
            axes.bar_label(bars, padding=2, size=7)
        axes.set_yticks(range(len(tags)), truncate_axis_labels(tags))
        scope = f", the {len(tags)} with most errors" if len(tags) < len(per_tag) else ""
        axes.set(title=f"{split}: images of each tag{scope}", ylim=(len(tags) - 0.5, -0.5))
        figure.legend(loc="outside lower center", ncols=3)
    return [
        (tag, column.replace("_", " "), getattr(tag_score, column))
        for tag, tag_score in per_tag.items()
        for column in colors
    ]


def _plot_tag_reliability(path: Path, result: SplitResult, split: str) -> None:
    raw, calibrated = (
        compute_reliability_bins(arrays.label_probability.ravel(), arrays.labels.ravel())
        for arrays in (result.uncalibrated.prediction_arrays, result.prediction_arrays)
    )
    axis_labels = "predicted probability", "observed frequency"
    _plot_reliability_diagram(path, raw, calibrated, axis_labels, split)


def _plot_binned_confusion(path: Path, result: SplitResult, split: str) -> Iterable[ConfusionRow]:
    bins = ValueBins.from_values(result.prediction_arrays.labels)
    actual = bins.assign_bins(result.prediction_arrays.labels).tolist()
    predicted = bins.assign_bins(result.prediction_arrays.predicted).tolist()
    counts = Counter(sorted(zip(actual, predicted, strict=True)))
    plot_confusion_matrix(path, counts, tuple(bins.names), split)
    return iter_confusion_rows(counts, tuple(bins.names))


def _plot_interval_coverage(path: Path, result: SplitResult, split: str) -> None:
    """Plot the prediction intervals' coverage by quintile. Only its mean is calibrated."""
    arrays, group_ids = result.prediction_arrays, result.index.group_ids
    quintiles = np.array_split(arrays.predicted.argsort(kind="stable"), min(5, len(group_ids)))
    with open_figure(path, 5, 4.6) as figure:
        axes = figure.subplots()
        axes.axhline(TARGET_COVERAGE, linestyle="--", color=GRAY, linewidth=1)
        for rows in quintiles:
            median, is_covered = np.median(arrays.predicted[rows]), arrays.is_correct[rows]
            interval = compute_wilson_interval(is_covered, group_ids[rows])
            axes.plot([median] * 2, interval, color=BLUE, alpha=0.4)
            axes.scatter(median, is_covered.mean(), 30, BLUE, clip_on=False)
        axes.set(ylim=(0, 1.02), xlabel="predicted, by quintile", ylabel="coverage")
        axes.set_title(f"90% prediction intervals on {split}")
        set_percent_ticks(axes.yaxis)
        axes.grid()


def _plot_reliability_diagram(
    path: Path,
    raw: ReliabilityBins,
    calibrated: ReliabilityBins,
    axis_labels: tuple[str, str],
    split: str,
) -> None:
    with open_figure(path, 5, 4.6) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], "--", color=GRAY, linewidth=1)
        for bins, color, name in ((raw, ORANGE, "raw"), (calibrated, BLUE, "calibrated")):
            label = f"{name}: calibration error {bins.expected_calibration_error:.1%}"
            axes.plot(bins.confidence, bins.accuracy, color=color, linewidth=1, label=label)
            areas = 6 + 250 * bins.image_counts / bins.image_counts.sum()
            axes.scatter(bins.confidence, bins.accuracy, s=areas, c=color, clip_on=False)
        axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel=axis_labels[0], ylabel=axis_labels[1])
        axes.set_title(f"Reliability on {split} (larger dots hold more images)")
        set_percent_ticks(axes.xaxis, axes.yaxis)
        axes.grid()
        figure.legend(loc="outside lower center")


TASK_PRESENTATIONS = {
    "class": TaskPresentation(
        _plot_class_confusion, _plot_class_reliability, "class.html", render_classification_figures
    ),
    "tags": TaskPresentation(_plot_tag_counts, _plot_tag_reliability, "tags.html"),
    "number": TaskPresentation(
        _plot_binned_confusion, _plot_interval_coverage, "number.html", render_regression_figures
    ),
}
