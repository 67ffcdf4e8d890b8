"""Each `effort` against an earlier release, on held-out images."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from benchmarks.harness import (
    ROOT,
    Project,
    create_temp_directory,
    format_median,
    print_table,
    time_command,
)
from steadfit.core.params import load_params
from steadfit.formats.dataset import SPLITS, DatasetInfo, Split, load_image_ids
from steadfit.project.recipes import edit_params

EFFORTS = ("low", "normal", "high")
TRAIN_SIZES = (500, 2_500)
MAX_HELD_OUT_COUNT = 500
RELABELED_COUNT = 10


class Trial(NamedTuple):
    """One variant's result on one dataset at one size."""

    source: str
    size: int
    variant: str  # an effort, or the Git revision of the earlier release
    image_count: int
    seconds: float
    peak_gb: float
    predict_seconds: float
    onnx_mb: float
    error_mask: list[bool]  # one entry per held-out image


def compare_efforts(
    projects: list[Path], release: str = "0d63d29", output_directory: Path | None = None
) -> None:
    """Compare each effort with --release, on the images of PROJECTS after `dvc repro extract`.

    No group is divided between the training and held-out images. --output-directory keeps the
    projects of `normal`, and lets an interrupted benchmark resume.
    """
    print(f"CPU supports VNNI: {'vnni' in Path('/proc/cpuinfo').read_text()}")
    trials = []
    with create_temp_directory() as temp_directory:
        for size in TRAIN_SIZES:
            for project in projects:
                directory = (output_directory or temp_directory) / f"{project.name}-{size}"
                trials += _run_trials(project, directory, size, release)
    _print_summary(pd.DataFrame(trials), release)


def _run_trials(source_project: Path, directory: Path, size: int, release: str) -> Iterator[Trial]:
    train_images, held_out_images = _split_images(source_project)
    train_images = train_images[:size]
    source = _copy_to_class_directories(train_images, directory / "known")
    held_out_directory = _copy_to_class_directories(held_out_images, directory / "unseen")
    csv_path = directory / "predictions.csv"
    for variant in (release, *EFFORTS):
        result_path = directory / f"{variant}.json"
        if not result_path.exists():
            project = _create_variant_project(directory / variant, source, variant)
            run = project.run_pipeline()
            command = sys.executable, "-m", "steadfit", "predict", held_out_directory
            predict_run = time_command(*command, "--csv", csv_path, cwd=project.root)
            predictions = pd.read_csv(csv_path, dtype=str).sort_values("path")
            error_mask = [
                Path(row.path).parent.name != row.predicted for row in predictions.itertuples()
            ]
            onnx_mb = (project.root / "models/model.onnx").stat().st_size / 1e6
            key = source_project.name, size, variant, len(train_images)
            measurements = run.seconds, run.peak_gb, predict_run.seconds, onnx_mb
            result_path.write_text(json.dumps([*key, *measurements, error_mask]))
            if variant != "normal":
                shutil.rmtree(project.root)
        trial = Trial(*json.loads(result_path.read_text()))
        error_rate = np.mean(trial.error_mask)
        print(*trial[:4], f"{trial.seconds:.0f} s", f"error rate {error_rate:.1%}", flush=True)
        yield trial


def _split_images(project: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the shuffled training images, and the held-out images.

    Hold out the source's test split if it has one, or else whole groups, up to 25% of the images.
    """
    prepared = project / "data/prepared"
    dataset = DatasetInfo.load(prepared)
    source = project / load_params(project / "params.yaml").data.source
    frames = []
    for name in SPLITS:
        split = Split.load(prepared, name)
        files = [source / image_id for image_id in load_image_ids(prepared, name)]
        labels = [dataset.classes[label] for label in split.labels]
        columns = {"file": files, "label": labels, "group_id": split.group_ids, "split": name}
        frames.append(pd.DataFrame(columns))
    images = pd.concat(frames).sample(frac=1, random_state=2027)

    if "test" not in dataset.generated_splits and (images.split == "test").any():
        is_held_out = images.split == "test"
    else:
        group_indices = pd.factorize(images.group_id)[0]
        cumulative_counts = np.bincount(group_indices).cumsum()[group_indices]
        is_held_out = cumulative_counts <= min(MAX_HELD_OUT_COUNT, len(images) // 4)
    return images[~is_held_out], images[is_held_out][:MAX_HELD_OUT_COUNT]


def _copy_to_class_directories(images: pd.DataFrame, directory: Path) -> Path:
    if not directory.exists():
        for index, image in enumerate(images.itertuples()):
            (directory / image.label).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image.file, directory / image.label / f"{index}{image.file.suffix}")
    return directory


def _create_variant_project(root: Path, source: Path, variant: str) -> Project:
    """Create a project for an effort or a Git revision, byte-compiled as after a first run."""
    if variant in EFFORTS:
        Project.create(root, source, effort=variant, data={"task": "class"})
    else:
        command = ["git", "archive", variant]
        archive_bytes = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
            archive.extractall(root, filter="data")
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
        edit_params(root / "params.yaml", {"data": {"source": str(source), "task": "class"}})
    time_command(sys.executable, "-m", "compileall", "-q", "steadfit", "stages", cwd=root)
    return Project(root)


def _print_summary(trials: pd.DataFrame, release: str) -> None:
    trials["error_rate"] = trials.error_mask.map(np.mean)
    variants = [release, *EFFORTS]
    totals = trials.groupby("variant")[["error_rate", "seconds", "predict_seconds"]].sum()
    maxima = trials.groupby("variant")[["onnx_mb", "peak_gb"]].max()
    rows = [
        [
            variant,
            *(f"{ratio:.2f}" for ratio in totals.loc[variant] / totals.loc[release]),
            f"{totals.seconds[variant]:.0f}",
            f"{maxima.onnx_mb[variant]:.0f}",
            f"{maxima.peak_gb[variant]:.2f}",
        ]
        for variant in variants
    ]
    print_table(["", "errors", "time", "predict time", "seconds", "ONNX MB", "peak GB"], rows)

    rows = []
    for (source, _), source_trials in trials.groupby(["source", "size"], sort=False):
        by_variant = source_trials.set_index("variant")
        cells = [
            f"{1 - by_variant.error_rate[variant]:.1%}, {by_variant.seconds[variant]:.0f} s"
            for variant in variants
        ]
        old_errors = np.array(by_variant.error_mask[release])
        new_errors = np.array(by_variant.error_mask["normal"])
        regression_count = (new_errors & ~old_errors).sum()
        discordant_count = (new_errors != old_errors).sum()
        sign_test = binomtest(regression_count, max(discordant_count, 1), alternative="greater")
        counts = by_variant.image_count[release], len(new_errors)
        rows.append([source, *counts, *cells, f"{sign_test.pvalue:.2f}"])
    print_table(["", "images", "held out", *variants, "p (null: normal is no worse)"], rows)


def measure_relabel_time(source: Path, release: str = "0d63d29", runs: int = 3) -> None:
    """Time `dvc repro` after moving ten photos between the class directories of SOURCE."""
    with create_temp_directory() as directory:
        paths = sorted(source.glob("*/*"))
        images = pd.DataFrame({"file": paths, "label": [path.parent.name for path in paths]})
        photo_directory = _copy_to_class_directories(images, directory / "photos")
        projects = {
            variant: _create_variant_project(directory / variant, photo_directory, variant)
            for variant in (release, "normal")
        }
        first_seconds = {name: project.run_pipeline().seconds for name, project in projects.items()}
        seconds: dict[str, list[float]] = {name: [] for name in projects}
        added_mb = {}
        first_class, *_, last_class = sorted(photo_directory.iterdir())
        for _ in range(runs):
            for path in sorted(first_class.iterdir())[:RELABELED_COUNT]:
                path.rename(last_class / path.name)
            for name, project in projects.items():
                previous_mb = _measure_cache_mb(project)
                seconds[name].append(project.run_pipeline().seconds)
                added_mb[name] = _measure_cache_mb(project) - previous_mb
    ratios = np.divide(seconds["normal"], seconds[release]).tolist()
    rows = [
        [name, f"{first_seconds[name]:.0f}", format_median(seconds[name]), f"{added_mb[name]:.0f}"]
        for name in projects
    ]
    print_table(["", "first run", "seconds", "MB added to the cache"], rows)
    print(f"Ratio: {format_median(ratios, '.2f')}")


def _measure_cache_mb(project: Project) -> float:
    return sum(path.stat().st_size for path in project.root.glob(".dvc/cache/files/*/*/*")) / 1e6
