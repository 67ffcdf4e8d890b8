"""Groups and costs on the magnetic tiles, which have several exposures and small defects."""

import re
import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.harness import (
    Project,
    create_temp_directory,
    print_table,
)
from steadfit.project.recipes import edit_params

DEFECT_FREE_CLASS = "MT_Free"
MISS_COST = 20
_MAX_SERIAL_GAP = 300  # between consecutive photos of one tile


def measure_groups_and_costs(source: Path, features: Path | None = None) -> None:
    """Measure cross-validation and the audit, with and without data.group and miss_cost.

    SOURCE has the MT_ directories. --features is the runs/features of a project on these images.
    """
    with create_temp_directory() as directory:
        table = _copy_with_label_table(source, directory / "tiles")
        defect_classes = sorted(set(table.kind) - {DEFECT_FREE_CLASS})
        project = Project.create(directory / "project", directory / "tiles", export=[])
        if features:
            shutil.copytree(features, project.root / "runs/features")

        rows = []
        for name, label_column, group, costly_classes in (
            ("no groups", "kind", "none", []),
            ("by tile", "kind", "piece", []),
            ("by tile, with costs", "kind", "piece", defect_classes),
            ("two classes, by tile", "verdict", "piece", []),
            ("two classes, by tile, with costs", "verdict", "piece", ["defect"]),
        ):
            data = {"label_column": label_column, "group": group}
            costs = dict.fromkeys(costly_classes, MISS_COST)
            edit_params(project.root / "params.yaml", {"data": data, "miss_cost": costs})
            rows.append([name, *_measure_project(project)])
    header = ["crossval", "balanced", "cost", "best constant", "defects flagged as defect-free"]
    print_table(["", *header, "suggests data.group"], rows)


def _copy_with_label_table(source: Path, output_directory: Path) -> pd.DataFrame:
    """Copy the photos and write labels.csv, with a tile id in the column `piece`.

    The photos of one tile have close serial numbers and increasing exposures.
    """
    rows = []
    output_directory.mkdir()
    for path in source.glob("MT_*/Imgs/*.jpg"):
        exposure, serial = map(int, re.findall(r"\d+", path.name))
        class_name = path.parents[1].name
        shutil.copyfile(path, output_directory / f"{class_name}-{path.name}")
        rows.append((f"{class_name}-{path.name}", class_name, serial, exposure))
    table = pd.DataFrame(rows, columns=["file", "kind", "serial", "exposure"])
    table = table.sort_values(["kind", "serial"])
    is_new_tile = (
        (table.kind != table.kind.shift())
        | (table.exposure.diff() <= 0)
        | (table.serial.diff() > _MAX_SERIAL_GAP)
    )
    table["piece"] = is_new_tile.cumsum()
    table["verdict"] = table.kind.where(table.kind == DEFECT_FREE_CLASS, "defect")
    table[["file", "kind", "verdict", "piece"]].to_csv(output_directory / "labels.csv", index=False)
    return table


def _measure_project(project: Project) -> list[Any]:
    output = project.run_pipeline().output
    crossval = project.read_metrics("evaluate")["crossval"]
    audit = pd.read_csv(project.root / "reports/audit.csv")
    return [
        f"{crossval['accuracy']:.1%}",
        f"{crossval['balanced_accuracy']:.1%}",
        *(f"{crossval[key]:.3f}" if key in crossval else "" for key in ("cost", "constant_cost")),
        ((audit.issue == "label") & (audit.other == DEFECT_FREE_CLASS)).sum(),
        "data.group" in output,
    ]
