"""Accuracy on datasets other than the default, with only the params that a user would set."""

from pathlib import Path

import numpy as np

from benchmarks.harness import (
    Project,
    create_temp_directory,
    print_table,
)


def measure_cifar_accuracy(source: Path) -> None:
    """Run the default and tutorial-lenet on CIFAR-10, laid out as train/CLASS and test/CLASS."""
    rows = []
    with create_temp_directory() as directory:
        for recipe in ("default", "tutorial-lenet"):
            project = Project.create(directory / recipe, source, recipe)
            seconds = project.run_pipeline().seconds
            rows.append([recipe, f"{seconds:.0f}", f"{project.read_accuracy():.2%}"])
    print_table(["", "seconds", "test"], rows)


def measure_tabular_accuracy() -> None:
    """Train a tiny mlp on rows of five integers from 0 to 5, labeled by their sum."""
    values = np.random.default_rng(0).integers(0, 6, (6000, 5))
    table = np.column_stack([np.digitize(values.sum(1), (12, 15)), values])
    with create_temp_directory() as directory:
        (directory / "data").mkdir()
        for name, rows in (("train", table[:5000]), ("test", table[5000:])):
            path = directory / f"data/{name}.csv"
            np.savetxt(path, rows, fmt="%d", delimiter=",", header="label,a,b,c,d,e", comments="")
        params = {"model": "mlp", "widths": [10, 5], "activation": "leaky_relu"}
        project = Project.create(directory / "project", directory / "data", **params)
        seconds = project.run_pipeline().seconds
        print_table(["seconds", "test"], [[f"{seconds:.0f}", f"{project.read_accuracy():.1%}"]])
