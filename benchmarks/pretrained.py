"""Pretrained backbones: the default against peers, incremental runs, and `model: auto`."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from benchmarks import in_process
from benchmarks.harness import (
    Project,
    TimedRun,
    create_temp_directory,
    print_table,
    time_command,
)
from steadfit.formats.dataset import Split

FINETUNE_PARAMS = {"model": "timm/resnet18.a1_in1k", "finetune": "full"}
WITH_TEST_SPLIT = {"test_fraction": 0.1}  # auto generates no test split for a small source
HEADER = ["", "seconds", "GB", "test", "balanced"]
ADDED_PHOTO_STRIDE = 21  # adding every 21st photo grows the rest by 5%
RELABELED_COUNT = 10


def compare_photo_peers(source: Path, peers: list[str], changes: bool = False) -> None:
    """Compare the default with PEERS, on the class directories in SOURCE.

    The peers are probe, fastai, and tuned (steadfit's fine-tuned ResNet-18). --changes also times
    `dvc repro` after photos are added or relabeled.
    """
    with create_temp_directory() as directory:
        photo_directory = shutil.copytree(source, directory / "photos")
        project = Project.create(directory / "first", photo_directory, data=WITH_TEST_SPLIT)
        first_run = project.run_pipeline()
        predictions = read_test_predictions(project)
        rows = [_format_row("steadfit", first_run, predictions)]
        print_table(HEADER, rows)
        manifest = write_peer_manifest(project, directory / "manifest.csv")
        if changes:
            _measure_incremental_runs(project, photo_directory, first_run)
        for peer in peers:
            if peer == "tuned":
                run, peer_predictions = _run_finetuning(directory / peer, source)
            else:
                run, labels_by_id = run_photo_peer(peer, source, manifest)
                peer_predictions = predictions.assign(predicted=predictions.id.map(labels_by_id))
            rows.append(_format_row(peer, run, peer_predictions))
            print_table(HEADER, rows)


def read_test_predictions(project: Project) -> pd.DataFrame:
    predictions = _read_csv(project.root / "reports/predictions.csv")
    return predictions[predictions.split == "test"]


def write_peer_manifest(project: Project, path: Path) -> Path:
    """Write the manifest to `path`, with `is_training` true for the images that steadfit fitted."""
    images = _read_csv(project.root / "data/prepared/manifest.csv")
    held_out = _read_csv(project.root / "reports/predictions.csv")
    images.assign(is_training=~images.id.isin(held_out.id)).to_csv(path, index=False)
    return path


def run_photo_peer(peer: str, source: Path, manifest: Path) -> tuple[TimedRun, dict[str, Any]]:
    """Run `peer` in a subprocess. Return the run, and its test predictions by image id."""
    command = sys.executable, "-m", "benchmarks.photo_peers", peer, source.resolve(), manifest
    run = time_command(*command)
    return run, json.loads(run.output.splitlines()[-1])


def _read_csv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def _run_finetuning(root: Path, source: Path) -> tuple[TimedRun, pd.DataFrame]:
    project = Project.create(root, source, data=WITH_TEST_SPLIT, **FINETUNE_PARAMS)
    run = project.run_pipeline()
    for line in run.output.splitlines():
        if "val loss" in line:
            print(line)
    return run, read_test_predictions(project)


def _format_row(name: str, run: TimedRun, predictions: pd.DataFrame) -> list[str]:
    accuracy = accuracy_score(predictions.label, predictions.predicted)
    balanced = balanced_accuracy_score(predictions.label, predictions.predicted)
    return [name, f"{run.seconds:.0f}", f"{run.peak_gb:.2f}", f"{accuracy:.1%}", f"{balanced:.1%}"]


def _measure_incremental_runs(project: Project, photo_directory: Path, first_run: TimedRun) -> None:
    runs = {
        "5% more photos": _run_with_added_photos(project, photo_directory),
        "ten photos relabeled": _run_with_relabeled_photos(project, photo_directory),
    }
    rows = []
    for name, run in runs.items():
        fraction = run.seconds / first_run.seconds
        rows.append([name, f"{run.seconds:.0f}", f"{fraction:.0%}", "stages.embed" in run.output])
    print_table(["", "seconds", "of the first run", "embed ran"], rows)


def _run_with_added_photos(project: Project, photo_directory: Path) -> TimedRun:
    """Grow a second project to the same photos, and check that its dvc.lock matches `project`'s."""
    paths = sorted(photo_directory.glob("*/*"))
    withheld_files = {path: path.read_bytes() for path in paths[::ADDED_PHOTO_STRIDE]}
    for path in withheld_files:
        path.unlink()
    second_root = photo_directory.with_name("second")
    second_project = Project.create(second_root, photo_directory, data=WITH_TEST_SPLIT)
    second_project.run_pipeline()
    for path, content in withheld_files.items():
        path.write_bytes(content)
    run = second_project.run_pipeline()
    is_identical = (second_root / "dvc.lock").read_bytes() == (
        project.root / "dvc.lock"
    ).read_bytes()
    print(f"dvc.lock is identical: {is_identical}")
    return run


def _run_with_relabeled_photos(project: Project, photo_directory: Path) -> TimedRun:
    paths = sorted(photo_directory.glob("*/*"))
    last_class = paths[-1].parent
    for path in paths[:RELABELED_COUNT]:
        path.rename(last_class / f"moved-{path.name}")
    return project.run_pipeline()


def compare_models_on_subsets(source: Path, counts: list[int], test_count: int = 500) -> None:
    """Train auto and convnet on the first COUNTS images of train, and score on images from val."""
    rows = []
    with create_temp_directory() as directory:
        prepared = in_process.prepare_dataset(directory / "whole", source)
        train, val = Split.load(prepared, "train"), Split.load(prepared, "val")
        runs_directory = directory / "runs"  # shared, so that no image is embedded twice
        runs_directory.mkdir()
        for count in counts:
            subset_path = directory / f"{count}.npz"
            np.savez(
                subset_path,
                x_train=train.images[:count],
                y_train=train.labels[:count],
                x_test=val.images[:test_count],
                y_test=val.labels[:test_count],
            )
            row = [str(count)]
            for model in ("auto", "convnet"):
                params = {"model": model, "data": {"val_fraction": 0}, "export": []}
                project = Project.create(directory / f"{model}-{count}", subset_path, **params)
                (project.root / "runs").symlink_to(runs_directory)
                time_command("dvc", "repro", "evaluate", cwd=project.root)
                row.append(f"{project.read_accuracy():.1%}")
            rows.append(row)
            print_table(["training images", "auto", "convnet"], rows)
