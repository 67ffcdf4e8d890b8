"""Learning curves, and the penalty search that replaces them for a linear probe."""

import csv
from pathlib import Path

from matplotlib.ticker import MaxNLocator, PercentFormatter

from steadfit.core.plotting import BLUE, ORANGE, open_figure
from steadfit.runtime.errors import wrap_read_errors
from steadfit.tasks.metric import Metric

_MAX_MARKERS = 40  # a curve with this many points is drawn without markers


def plot_learning_curves(
    path: Path, curves_path: Path, penalty_scores: list[dict[str, float]], metric: Metric
) -> None:
    """Plot the CSV file at `curves_path`, or `penalty_scores` if there were no gradient steps."""
    with wrap_read_errors(curves_path), curves_path.open(encoding="utf-8") as file:
        rows = [
            {column: float(cell) for column, cell in row.items() if cell}
            for row in csv.DictReader(file)
        ]
    if penalty_scores and len(rows) == 1:
        _plot_penalty_search(path, penalty_scores, metric)
    else:
        _plot_epochs(path, rows, metric)


def _plot_epochs(path: Path, rows: list[dict[str, float]], metric: Metric) -> None:
    epochs = [row["epoch"] for row in rows]
    style = ".-" if len(rows) < _MAX_MARKERS else "-"
    with open_figure(path, 9, 3.2) as figure:
        for axes, name in zip(figure.subplots(1, 2), ("loss", metric.name), strict=True):
            for split, color in (("train", BLUE), ("val", ORANGE)):
                column = f"{split}_{name}"
                if column in rows[0]:
                    values = [row[column] for row in rows]
                    axes.plot(epochs, values, style, color=color, label=split)
            axes.set(title=name if name == "loss" else metric.title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid()
            axes.legend()
        if metric.is_ratio:
            axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_penalty_search(path: Path, rows: list[dict[str, float]], metric: Metric) -> None:
    penalties = [row["penalty"] for row in rows]
    best_row = min(rows, key=lambda row: row["loss"])
    with open_figure(path, 9, 3.2) as figure:
        for axes, column in zip(figure.subplots(1, 2), ("loss", "score"), strict=True):
            axes.plot(penalties, [row[column] for row in rows], ".-", color=BLUE)
            axes.axvline(best_row["penalty"], linestyle="--", color=ORANGE, label="selected")
            title = column if column == "loss" else metric.title
            axes.set(title=f"{title}, cross-validated", xlabel="penalty", xscale="log")
            axes.set_xticks(penalties, [f"{penalty:g}" for penalty in penalties])
            axes.minorticks_off()
            axes.grid()
            axes.legend()
        if metric.is_ratio:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
