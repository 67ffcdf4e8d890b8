"""Decoding, pipeline and prediction speed on many or large images."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import torchvision
from PIL import Image
from torchvision import transforms

from benchmarks import in_process
from benchmarks.harness import (
    FASHION_MNIST,
    STAGES,
    Project,
    create_temp_directory,
    format_median,
    print_table,
    time_command,
)
from steadfit.formats.dataset import Split


def measure_photo_decoding(count: int = 200, runs: int = 3) -> None:
    """Time extract on 12-megapixel JPEGs, against one pass of ImageFolder with the same resize."""
    with create_temp_directory() as directory:
        source = directory / "photos"
        file_mb = _write_photos(source, count)
        project = Project.create(directory / "project", source)
        resize = transforms.Compose([transforms.Resize((168, 224)), transforms.PILToTensor()])
        seconds, peer_seconds = [], []
        for _ in range(runs):
            seconds.append(project.run_stage("extract").seconds)
            start_time = in_process.read_clock()
            decoded_count = sum(1 for _ in torchvision.datasets.ImageFolder(source, resize))
            peer_seconds.append(in_process.read_clock() - start_time)
            assert decoded_count == count
    ratio = f"{np.median(peer_seconds) / np.median(seconds):.1f}"
    rows = [
        ["extract", format_median(seconds), "1"],
        ["ImageFolder", format_median(peer_seconds), ratio],
    ]
    print_table([f"{count} JPEGs of {file_mb:.1f} MB", "seconds", "× extract"], rows)


def _write_photos(directory: Path, count: int) -> float:
    """Write `count` synthetic photos in four classes. Return the size of one, in MB."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 12, (3000, 4000, 3), np.uint8)  # gives a realistic file size
    for index in range(count):
        scene = Image.fromarray(rng.integers(0, 240, (30, 40, 3), np.uint8))
        path = directory / f"{index % 4}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(scene.resize((4000, 3000))) + noise).save(path, quality=90)
    return path.stat().st_size / 1e6


def measure_stage_scaling(count: int = 60_000, model: str = "linear") -> None:
    """Time every stage on --count PNG files, and on ten times as many, for one epoch."""
    with create_temp_directory() as directory:
        prepared = in_process.prepare_dataset(directory / "fashion", FASHION_MNIST, val_fraction=0)
        train, source = Split.load(prepared, "train"), directory / "images"
        runs_by_size = []
        written_count = 0
        for size in (count, 10 * count):
            _write_thumbnails(source, train, range(written_count, size))
            written_count = size
            _evict_from_page_cache(source)
            project = Project.create(directory / str(size), source, model=model, epochs=1)
            runs_by_size.append([project.run_stage(stage) for stage in STAGES])
    rows = []
    for stage, small_run, large_run in zip(STAGES, *runs_by_size, strict=True):
        values = small_run.seconds, large_run.seconds, large_run.seconds / small_run.seconds
        cells = [f"{value:.1f}" for value in values]
        rows.append([stage, *cells, f"{large_run.peak_unshared_gb:.2f}"])
    print_table(["", f"seconds at {count:,}", f"at {10 * count:,}", "ratio", "GB, unmapped"], rows)


def _write_thumbnails(directory: Path, train: Split, indices: range) -> None:
    """Write PNG files, cycling through `train` with a different pixel shift on each cycle."""
    for index in indices:
        cycle, row = divmod(index, len(train))
        pixels = np.roll(train.images[row, ..., 0], shift=divmod(cycle, 3), axis=(0, 1))
        path = directory / f"{train.labels[row]}/{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, compress_level=1)


def _evict_from_page_cache(directory: Path) -> None:
    """Evict the PNG files, so that the small dataset is read from disk like the large one."""
    os.sync()
    for path in directory.rglob("*.png"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_predict_command(project: Path = Path(), runs: int = 5) -> None:
    """Measure predict's startup time, throughput and agreement with evaluate, after `dvc repro`."""
    import pandas as pd

    test = Split.load(project / "data/prepared", "test")
    if not len(test):
        sys.exit(f"{project} has no test split. Set data.test_fraction=0.1, and run `dvc repro`.")
    with create_temp_directory() as directory:
        shutil.copy(project / "models/model.onnx", directory)
        (directory / "images").mkdir()
        for row, image in enumerate(test.images):
            Image.fromarray(image.squeeze()).save(directory / f"images/{row:06}.png")
        commands = {
            "--help": ["--help"],
            "one image": ["predict", "images/000000.png", "--model=model.onnx"],
            f"{len(test):,} images": ["predict", "images", "--model=model.onnx", "--csv=out.csv"],
        }
        times = {
            name: [time_command("steadfit", *command, cwd=directory).seconds for _ in range(runs)]
            for name, command in commands.items()
        }
        actual = pd.read_csv(directory / "out.csv").predicted.to_numpy()
    expected = pd.read_csv(project / "reports/predictions.csv").query("split == 'test'").predicted
    rows = [[name, format_median(seconds, ".2f")] for name, seconds in times.items()]
    print_table(["steadfit", "seconds, whole process"], rows)
    throughput = len(test) / np.median(times[f"{len(test):,} images"])
    agreement = (actual == expected.to_numpy()).mean()
    print(f"{throughput:,.0f} images per second; {agreement:.2%} agreement with evaluate")
