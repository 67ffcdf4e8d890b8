"""Regression and multilabel classification."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error, r2_score

from benchmarks import in_process
from benchmarks.harness import (
    FASHION_MNIST,
    Project,
    create_temp_directory,
    print_table,
)
from benchmarks.pretrained import (
    WITH_TEST_SPLIT,
    read_test_predictions,
    run_photo_peer,
    write_peer_manifest,
)
from steadfit.formats.dataset import Split

TEST_MOSAIC_COUNT = 2_500


def measure_regression(source: Path, column: str) -> None:
    """Predict COLUMN with default params, against ridge regression on the peer probe's features."""
    with create_temp_directory() as directory:
        data = WITH_TEST_SPLIT | {"label_column": column, "task": "number"}
        project = Project.create(directory / "project", source, data=data)
        print(project.run_pipeline().output)
        predictions = read_test_predictions(project)
        manifest = write_peer_manifest(project, directory / "manifest.csv")
        _, ridge_predictions = run_photo_peer("ridge", source, manifest)
    labels, values = predictions.label.astype(float), predictions.predicted.astype(float)
    coverage = labels.between(predictions.low.astype(float), predictions.high.astype(float)).mean()
    rows = [
        ["steadfit", *_format_scores(labels, values), f"{coverage:.1%}"],
        ["ridge", *_format_scores(labels, predictions.id.map(ridge_predictions)), ""],
    ]
    print_table(["on test", "R²", "MAE", "interval coverage"], rows)


def _format_scores(labels: pd.Series, values: pd.Series) -> list[str]:
    return [f"{r2_score(labels, values):.3f}", f"{mean_absolute_error(labels, values):.3f}"]


def measure_multilabel(count: int = 15_000) -> None:
    """Train `convnet` from scratch to tag the classes in 2×2 mosaics of Fashion-MNIST images."""
    rng = np.random.default_rng(0)
    arrays = {}
    with create_temp_directory() as directory:
        prepared = in_process.prepare_dataset(directory / "fashion", FASHION_MNIST, val_fraction=0)
        for name, size in (("train", count), ("test", TEST_MOSAIC_COUNT)):
            split = Split.load(prepared, name)
            tile_rows = np.resize(rng.permutation(len(split)), (size, 4))
            tiles = split.images[tile_rows].reshape(size, 2, 2, 28, 28)
            arrays[f"x_{name}"] = tiles.swapaxes(2, 3).reshape(size, 56, 56)
            arrays[f"y_{name}"] = np.eye(10, dtype=int)[split.labels[tile_rows]].max(1)
        source = directory / "mosaics.npz"
        np.savez(source, **arrays)
        params = {"model": "convnet", "data": {"task": "tags"}}
        project = Project.create(directory / "project", source, **params)
        seconds = project.run_pipeline().seconds
        metrics = project.read_metrics("evaluate")
    keys = ("macro_f1", "macro_f1_low", "macro_f1_high", "mean_ap")
    rows = [[name, *(f"{metrics[name][key]:.3f}" for key in keys)] for name in ("val", "test")]
    print_table([f"{seconds:.0f} s", *keys], rows)
