"""Plot a labeled grid of preprocessed training images."""

import math
from pathlib import Path

import numpy as np

from steadfit.core.plotting import open_figure, truncate_axis_labels
from steadfit.formats.dataset import Split

MAX_PLOTTED_CLASSES = 60
_MAX_GRID_ROWS = 15
_IMAGES_PER_STRIP = {1: 12, 2: 6, 3: 3, 4: 3}  # by the grid's column count
_MAX_EDGE_LENGTH = 112  # pixels
_MAX_NAME_LENGTH = 20


def plot_sample_grid(path: Path, train: Split, category_rows: dict[str, np.ndarray]) -> None:
    """Plot one strip of images per category. `category_rows` maps its name to rows of `train`."""
    categories = list(category_rows)[:MAX_PLOTTED_CLASSES]
    axis_labels = truncate_axis_labels(categories, _MAX_NAME_LENGTH)
    column_count = math.ceil(len(categories) / _MAX_GRID_ROWS)
    row_count = math.ceil(len(categories) / column_count)
    with open_figure(path, 8 + column_count, 0.6 * row_count + 0.5) as figure:
        title = "Training images, with the count per category"
        if len(categories) < len(category_rows):
            title += f", first {len(categories)} of {len(category_rows)}"
        figure.suptitle(title)
        for index, axis_label in enumerate(axis_labels):
            image_rows = category_rows[categories[index]]
            strip = _build_strip(train.images, image_rows, _IMAGES_PER_STRIP[column_count])
            column, row = divmod(index, row_count)
            axes = figure.add_subplot(row_count, column_count, row * column_count + column + 1)
            axes.imshow(strip, interpolation="nearest")
            label_text = f"{axis_label}\n{len(image_rows):,}"
            axes.set_ylabel(label_text, rotation=0, ha="right", va="center")
            axes.set(xticks=[], yticks=[], frame_on=False)


def _build_strip(images: np.ndarray, rows: np.ndarray, image_count: int) -> np.ndarray:
    """Concatenate the first `image_count` of `rows` horizontally, as RGB padded with white."""
    height, width, channels = images.shape[1:]
    stride = math.ceil(max(height, width) / _MAX_EDGE_LENGTH)
    gap = math.ceil(min(width, _MAX_EDGE_LENGTH) / 16)
    thumbnails = images[rows[:image_count], ::stride, ::stride]
    padding = ((0, image_count - len(thumbnails)), (0, 0), (0, gap), (0, 0))
    strip = np.hstack(list(np.pad(thumbnails, padding, constant_values=255)))
    return np.repeat(strip, 3 // channels, axis=2)
