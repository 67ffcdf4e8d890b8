"""Temporary projects, process timing and result tables, shared by all benchmarks."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from tabulate import tabulate

from steadfit.project.init import create_project
from steadfit.project.recipes import edit_params, read_recipe

ROOT = Path(__file__).resolve().parents[1]
FASHION_MNIST = ROOT / "data/fashion-mnist.yaml"
STAGES = ("extract", "normalize", "embed", "train", "evaluate", "audit", "report", "export")
_EXIT_POLL_SECONDS = 0.01
_MEMORY_SAMPLE_SECONDS = 0.2


@dataclass(frozen=True)
class TimedRun:
    """A finished process. Memory is sampled five times a second."""

    seconds: float
    peak_gb: float  # the peak resident set size of the largest process in the tree
    peak_unshared_gb: float  # the same, without memory-mapped files
    output: str


def time_command(*command: str | Path, cwd: Path = ROOT) -> TimedRun:
    """Run `command` to completion and measure it. Raise `SubprocessError` if it fails."""
    environment = dict(os.environ)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    peak_bytes = peak_unshared_bytes = 0
    with tempfile.TemporaryFile("w+") as log:
        start_time = last_sample_time = time.perf_counter()
        process = psutil.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            time.sleep(_EXIT_POLL_SECONDS)
            if time.perf_counter() - last_sample_time > _MEMORY_SAMPLE_SECONDS:
                last_sample_time = time.perf_counter()
                for memory in _sample_memory(process):
                    peak_bytes = max(peak_bytes, memory.rss)
                    peak_unshared_bytes = max(peak_unshared_bytes, memory.rss - memory.shared)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise subprocess.SubprocessError(f"{command} exited with {process.returncode}:\n{output}")
    return TimedRun(seconds, peak_bytes / 1e9, peak_unshared_bytes / 1e9, output)


def _sample_memory(process: psutil.Process) -> Iterator[Any]:
    """Yield the memory info of `process` and its descendants, any of which may exit meanwhile."""
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            yield member.memory_info()


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="steadfit-benchmark-") as directory:
        yield Path(directory)


@dataclass(frozen=True)
class Project:
    """A steadfit project, driven through subprocesses."""

    root: Path

    @classmethod
    def create(
        cls, root: Path, source: Path | None = None, recipe: str = "default", **params: Any
    ) -> "Project":
        """Create a project at `root`, and apply `recipe` and then `params`."""
        create_project(root, source)
        edit_params(root / "params.yaml", read_recipe(root / "recipes", recipe))
        edit_params(root / "params.yaml", params)
        return cls(root)

    def run_pipeline(self) -> TimedRun:
        return time_command("dvc", "repro", cwd=self.root)

    def run_stage(self, name: str) -> TimedRun:
        """Run one stage directly, without DVC."""
        return time_command("python", "-m", f"stages.{name}", cwd=self.root)

    def run_stages_before_train(self) -> None:
        for name in STAGES[: STAGES.index("train")]:
            self.run_stage(name)

    def read_metrics(self, stage: str) -> Any:
        return json.loads((self.root / f"metrics/{stage}.json").read_text())

    def read_accuracy(self, split: str = "test") -> float:
        return self.read_metrics("evaluate")[split]["accuracy"]


def format_median(values: Sequence[float], format_spec: str = ".1f") -> str:
    """Format the median of `values`, followed by their range if there are several."""
    median = format(statistics.median(values), format_spec)
    if len(values) == 1:
        return median
    return f"{median} ({min(values):{format_spec}} to {max(values):{format_spec}})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    table = tabulate(rows, headers=header, tablefmt="github", disable_numparse=True)
    print(f"\n{table}", flush=True)
