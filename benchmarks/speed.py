"""CPU training speed, against the tutorial's plain loop and Lightning."""

import gzip
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.ticker import LogLocator, PercentFormatter
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import in_process
from benchmarks.harness import (
    FASHION_MNIST,
    Project,
    create_temp_directory,
    format_median,
    print_table,
    time_command,
)
from steadfit.core.device import select_hardware
from steadfit.core.params import Params
from steadfit.core.plotting import BLUE, GRAY, open_figure
from steadfit.core.schema import read_yaml
from steadfit.data.sources.descriptor import DatasetDescriptor, fetch_descriptor_files
from steadfit.project.recipes import edit_params

PLAIN_LOOP = "plain loop"
FIRST_SEED = 201


class Trial(NamedTuple):
    seconds: float
    time_ratio: float  # relative to the plain loop that ran just before
    accuracy: float
    peak_gb: float


def run_cpu_benchmarks(runs: int = 5, plot: Path | None = None) -> None:
    """Run `pipelines` with every CPU recipe for Fashion-MNIST, then `epochs`."""
    compare_pipelines(runs, ["tutorial-cnn", "long"], plot)
    compare_epoch_times(runs)


def run_peer(peer: str, directory: Path, epochs: int, device: str = "cpu") -> dict[str, float]:
    """Run `peer` in a subprocess. Return its training time, test accuracy and process time."""
    raw_directory = directory / "FashionMNIST/raw"
    if not raw_directory.exists():
        raw_directory.mkdir(parents=True)
        for file in fetch_descriptor_files(DatasetDescriptor(**read_yaml(FASHION_MNIST))):
            (raw_directory / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    run = time_command("python", "-m", "benchmarks.peers", peer, directory, str(epochs), device)
    line = next(line for line in run.output.splitlines() if line.startswith('{"seconds"'))
    return json.loads(line) | {"process_seconds": run.seconds}


def compare_pipelines(
    runs: int = 5, recipes: list[str] | None = None, plot: Path | None = None
) -> None:
    """Time `dvc repro` in new projects, alternating with the plain loop.

    Seeds start at 201, which `tune` never uses. Recipes other than the default run once.
    """
    trials_by_name: dict[str, list[Trial]] = defaultdict(list)
    run_counts = {"default": runs} | dict.fromkeys(recipes or [], 1)
    print(f"CPU supports bfloat16: {_has_bfloat16()}")
    with create_temp_directory() as directory:
        for recipe, run_count in run_counts.items():
            for seed in range(FIRST_SEED, FIRST_SEED + run_count):
                peer_result = run_peer("plain", directory, epochs=10)
                peer_seconds = peer_result["process_seconds"]
                project = Project.create(directory / f"{recipe}-{seed}", recipe=recipe, seed=seed)
                run = project.run_pipeline()
                time_ratio = run.seconds / peer_seconds
                trial = Trial(run.seconds, time_ratio, project.read_accuracy(), run.peak_gb)
                peer_trial = Trial(peer_seconds, 1, peer_result["accuracy"], peak_gb=0)
                trials_by_name[PLAIN_LOOP].append(peer_trial)
                trials_by_name[recipe].append(trial)
                print(recipe, trial, "val", project.read_accuracy("val"), flush=True)
    rows = []
    points = {}
    for name, trials in trials_by_name.items():
        seconds, ratios, accuracies, peaks_gb = zip(*trials, strict=True)
        mean_accuracy = statistics.mean(accuracies)
        per_run = ", ".join(f"{accuracy:.2%}" for accuracy in accuracies)
        peak_gb = f"{max(peaks_gb):.2f}" if max(peaks_gb) else ""
        times = format_median(seconds), format_median(ratios, ".2f")
        rows.append([name, *times, f"{mean_accuracy:.2%}", per_run, peak_gb])
        points[name] = statistics.median(ratios), mean_accuracy
    print_table(["", "seconds", "× plain", "test", "each run", "peak GB"], rows)
    if plot:
        _plot_accuracy_against_time(plot, points)


def _plot_accuracy_against_time(path: Path, points: dict[str, tuple[float, float]]) -> None:
    with open_figure(path, 6.4, 3.4) as figure:
        axes = figure.subplots()
        for name, point in points.items():
            ratio, accuracy = point
            color = GRAY if name == PLAIN_LOOP else BLUE
            axes.scatter(ratio, accuracy, s=60, color=color, zorder=3)
            label = f"{name}\n{accuracy:.1%}"
            # Offset each label away from the plain loop's point.
            offset, alignment = ((-9, -2), "right") if ratio < 1 else ((9, -2), "left")
            axes.annotate(
                label, point, offset, textcoords="offset points", ha=alignment, va="center"
            )
        axes.set(xscale="log", title="Fashion-MNIST test accuracy")
        axes.set_xlabel("process time, relative to the plain loop")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_formatter("")
        ratios = [ratio for ratio, _ in points.values()]
        axes.set_xlim(min(ratios) / 2, max(ratios) * 2)
        axes.margins(y=0.15)
        axes.grid()


def compare_epoch_times(runs: int = 3) -> None:
    """Time one epoch with the same cnn, batch size and optimizer, and measure FLOP utilization."""
    times: dict[str, list[float]] = {"steadfit": [], "plain": [], "lightning": []}
    with create_temp_directory() as directory:
        prepared = in_process.prepare_dataset(directory / "prepared", FASHION_MNIST, val_fraction=0)
        in_process.train_model(prepared, "tutorial-cnn", max_steps=1, device="cpu")  # warmup
        for _ in range(runs):
            run = in_process.train_model(prepared, "tutorial-cnn", epochs=1, device="cpu")
            times["steadfit"].append(run.seconds)
            for peer in ("plain", "lightning"):
                times[peer].append(run_peer(peer, directory, epochs=1)["seconds"])
        header = ["cnn, 60,000 images", "seconds per epoch", "× steadfit"]
        print_table(header, _format_time_rows(times, baseline="steadfit"))
        _measure_flop_utilization(prepared)


def _format_time_rows(
    times: dict[Any, list[float]], baseline: Any, format_spec: str = ".2f"
) -> list[list[Any]]:
    """Return one row per key: its times, and their median relative to that of `baseline`."""
    rows = []
    for key, values in times.items():
        ratio = statistics.median(values) / statistics.median(times[baseline])
        rows.append([key, format_median(values, format_spec), f"{ratio:.2f}"])
    return rows


def _measure_flop_utilization(prepared: Path) -> None:
    with FlopCounterMode(display=False) as counter:
        in_process.train_model(prepared, max_steps=1, device="cpu")
    flops_per_step = counter.get_total_flops()
    precisions = ["float32", "bfloat16"] if _has_bfloat16() else ["float32"]
    rows = []
    for precision in precisions:
        run = in_process.train_model(prepared, epochs=1, device="cpu", precision=precision)
        rate = flops_per_step * run.step_count / run.seconds
        peak_rate = _measure_peak_flop_rate(precision)
        gigaflops = [f"{rate / 1e9:.0f}", f"{peak_rate / 1e9:.0f}"]
        rows.append([precision, f"{run.seconds:.1f}", *gigaflops, f"{rate / peak_rate:.0%}"])
    print_table(["convnet", "seconds per epoch", "GFLOP/s", "matmul peak", "utilization"], rows)


def measure_tensorboard_overhead(runs: int = 3) -> None:
    """Time the default run's steps and validations on tiny batches, with and without logging."""
    with create_temp_directory() as directory:
        params = {"batch_size": 2, "max_steps": 1266, "val_every": 211, "tta": "none"}
        project = Project.create(directory / "project", **params)
        project.run_stages_before_train()
        times: dict[bool, list[float]] = {True: [], False: []}
        for is_enabled in (True, False) * runs:
            edit_params(project.root / "params.yaml", {"tensorboard": is_enabled})
            times[is_enabled].append(project.run_stage("train").seconds)
    rows = [[is_enabled, format_median(seconds)] for is_enabled, seconds in times.items()]
    print_table(["tensorboard", "seconds"], rows)


def measure_cpu_contention(runs: int = 3, steps: int = 150) -> None:
    """Time the default run's steps with and without another process that keeps one core busy."""
    times: dict[bool, list[float]] = {False: [], True: []}
    with create_temp_directory() as directory:
        params = {"max_steps": steps, "tensorboard": False, "data": {"val_fraction": 0}}
        project = Project.create(directory / "project", **params)
        project.run_stages_before_train()
        for is_busy in (False, True) * runs:
            with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as busy_loop:
                try:
                    output = project.run_stage("train").output
                finally:
                    busy_loop.kill()
            seconds = float(re.findall(r"([\d.]+) s\n", output)[-1])  # the last validation's line
            times[is_busy].append(1000 * seconds / steps)
    rows = _format_time_rows(times, baseline=False, format_spec=".1f")
    print_table(["busy", "ms per step", "ratio"], rows)


def _has_bfloat16() -> bool:
    return select_hardware(Params(device="cpu")).has_bfloat16


def _measure_peak_flop_rate(precision: str, size: int = 2048) -> float:
    """Return the best FLOP/s of ten `size` × `size` matrix multiplications."""
    matrix = torch.randn(size, size).to(getattr(torch, precision))
    peak_rate = 0.0
    for _ in range(10):
        start_time = time.perf_counter()
        torch.mm(matrix, matrix)
        peak_rate = max(peak_rate, 2 * size**3 / (time.perf_counter() - start_time))
    return peak_rate
