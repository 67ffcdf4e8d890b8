"""Confusion matrices, as figures and as rows for DVC's charts."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from steadfit.core.plotting import open_figure, truncate_axis_labels
from steadfit.tasks.classification import ConfusionCounts, find_most_confused_pairs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ANNOTATED_CLASSES = 20  # with more, the cells are too small for their numbers
MAX_CONFUSED_CLASSES = 12
MAX_OVERVIEW_BINS = 250  # per axis; with more classes, neighbors are binned together
_MAX_SEARCHED_PAIRS = 200  # for the most confused classes
_WHITE_TEXT_THRESHOLD = 0.36  # a cell with a larger fraction is dark

ConfusionRow = tuple[str, str, int]  # actual, predicted, count


def iter_confusion_rows(
    confusion: ConfusionCounts, classes: tuple[str, ...]
) -> Iterator[ConfusionRow]:
    """Yield the diagonal, which sets the chart's class order, and then the non-zero errors."""
    for label, name in enumerate(classes):
        yield name, name, confusion[label, label]
    for (actual, predicted), count in confusion.items():
        if actual != predicted:
            yield classes[actual], classes[predicted], count


def plot_confusion_matrix(
    path: Path, confusion: ConfusionCounts, classes: tuple[str, ...], split: str
) -> None:
    """Plot counts beside row percentages. Of many `classes`, annotate only the most confused."""
    is_large = len(classes) > MAX_ANNOTATED_CLASSES
    labels = _select_confused(confusion, len(classes)) if is_large else list(range(len(classes)))
    names = truncate_axis_labels([classes[label] for label in labels])
    actual, _, cell_counts = _to_coordinates(confusion)
    counts = np.array([[confusion[row, column] for column in labels] for row in labels])
    row_totals = np.bincount(actual, weights=cell_counts, minlength=len(classes))
    fractions = counts / row_totals[labels, None].clip(1)
    panel_inches = 2.6 + 0.27 * len(labels) + 0.03 * max(map(len, names))
    with open_figure(path, 2 * panel_inches, (2 if is_large else 1) * panel_inches) as figure:
        if is_large:
            panels = figure.subplot_mosaic([["counts", "percents"], ["overview", "overview"]])
        else:
            panels = figure.subplot_mosaic([["counts", "percents"]])
        scope = f", the {len(labels)} most confused classes" if is_large else ""
        _draw_matrix(panels["counts"], fractions, counts, names, f"{split}: counts{scope}")
        percents = np.rint(100 * fractions).astype(int)
        _draw_matrix(panels["percents"], fractions, percents, names, f"{split}: % of each row")
        if is_large:
            _draw_overview(panels["overview"], confusion, len(classes), split)


def _select_confused(confusion: ConfusionCounts, class_count: int) -> list[int]:
    """Return the most confused classes, padded with the first classes if there are too few."""
    pairs = find_most_confused_pairs(confusion, _MAX_SEARCHED_PAIRS)
    confused_labels = [label for pair in pairs for label in pair]
    ranked_labels = list(dict.fromkeys([*confused_labels, *range(class_count)]))
    return sorted(ranked_labels[:MAX_CONFUSED_CLASSES])


def _to_coordinates(confusion: ConfusionCounts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the actual class, predicted class and count of each non-zero cell."""
    actual, predicted = np.array(list(confusion)).T
    return actual, predicted, np.array(list(confusion.values()))


def _draw_overview(axes: "Axes", confusion: ConfusionCounts, class_count: int, split: str) -> None:
    actual, predicted, counts = _to_coordinates(confusion)
    edges = np.linspace(0, class_count, min(class_count, MAX_OVERVIEW_BINS) + 1)
    cells, _, _ = np.histogram2d(actual, predicted, bins=edges, weights=counts)
    percents = 100 * cells / cells.sum(1, keepdims=True).clip(1)
    extent = 0, class_count, class_count, 0
    image = axes.imshow(percents, cmap="Blues", norm="symlog", vmin=0, vmax=100, extent=extent)
    colorbar_axes = axes.inset_axes((1.03, 0.2, 0.03, 0.6))
    axes.figure.colorbar(image, cax=colorbar_axes, label="% of the row", format="%g")
    axes.set(
        title=f"{split}: all {class_count} classes",
        xlabel="predicted, by class index",
        ylabel="actual, by class index",
    )


def _draw_matrix(
    axes: "Axes", fractions: np.ndarray, annotations: np.ndarray, names: list[str], title: str
) -> None:
    # The square root makes small off-diagonal fractions visible.
    axes.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.set(title=title, xlabel="predicted", ylabel="actual")
    size = 8 if len(names) <= 12 else 7
    for row, column in np.argwhere(fractions).tolist():
        color = "white" if fractions[row, column] > _WHITE_TEXT_THRESHOLD else "black"
        text = str(annotations[row, column] or "<1")
        axes.text(
            column, row, text, ha="center", va="center", color=color, size=size, in_layout=False
        )
