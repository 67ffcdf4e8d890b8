"""The recipe gpu-cifar against airbench, on the same decoded pixels and the same GPU."""

import os
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import safetensors.torch
import torch

from benchmarks import in_process
from benchmarks.harness import (
    ROOT,
    Project,
    create_temp_directory,
    format_median,
    print_table,
    time_command,
)
from steadfit.formats.dataset import Split
from steadfit.models.torch_inference import predict_logits
from steadfit.project.recipes import edit_params

_RECIPE = "gpu-cifar"
_FIRST_SEED = 1000  # lower seeds are for tuning
_HEADER = ["", "seconds", "mean test accuracy", "std", "cold start seconds", "bit-identical"]
# The last row of a run in airbench's table: | run | eval | train | val | TTA accuracy | seconds |
_AIRBENCH_RESULT_PATTERN = re.compile(r" eval .*\| +([\d.]+) +\| +([\d.]+) +\|$", re.MULTILINE)


class RunResult(NamedTuple):
    """One warm run: its process has already initialized CUDA and compiled the model."""

    seconds: float  # of training, and of predicting six views of the test split
    accuracy: float


def compare_on_cifar(directory: Path, source: Path, airbench: Path | None, run_count: int) -> None:
    """Print the warm and cold-start times of the recipe, and of the script `airbench` if given."""
    project = Project.create(directory / "cifar", source, _RECIPE, data={"val_fraction": 0})
    project.run_stages_before_train()
    prepared = project.root / "data/prepared"
    rows = [
        _measure_recipe(project, prepared, run_count, is_compiled) for is_compiled in (True, False)
    ]
    if airbench:
        rows.append(_measure_airbench(airbench, directory, prepared, run_count))
    print_table(_HEADER, rows)


def _measure_recipe(
    project: Project, prepared: Path, run_count: int, is_compiled: bool
) -> list[str]:
    """Time the train stage as the cold start. The warmup run must reproduce its weights."""
    edit_params(project.root / "params.yaml", {"compile": is_compiled})
    with _use_empty_compiler_cache():
        cold_seconds = project.run_stage("train").seconds
    expected_weights = safetensors.torch.load_file(project.root / "models/model.safetensors")

    test = Split.load(prepared, "test")
    warmup_run = in_process.train_model(prepared, _RECIPE, compile=is_compiled)
    _score_run(warmup_run, test)
    is_identical = all(
        torch.equal(tensor.cpu(), expected_weights[name])
        for name, tensor in warmup_run.model.state_dict().items()
    )
    results = [
        _score_run(in_process.train_model(prepared, _RECIPE, compile=is_compiled, seed=seed), test)
        for seed in range(_FIRST_SEED, _FIRST_SEED + run_count)
    ]
    name = f"{_RECIPE}, compile={str(is_compiled).lower()}"
    return [*_format_row(name, results, cold_seconds), str(is_identical)]


def _score_run(run: in_process.TrainingRun, test: Split) -> RunResult:
    """Predict `test` in bfloat16, as validation does, and add that time to `run`'s."""
    start_time = in_process.read_clock()
    with torch.autocast(run.model.device.type, torch.bfloat16):
        predicted = predict_logits(run.model, test.images).argmax(1).cpu().numpy()
    seconds = run.seconds + in_process.read_clock() - start_time
    return RunResult(seconds, float((predicted == test.labels).mean()))


def _measure_airbench(script: Path, directory: Path, prepared: Path, run_count: int) -> list[str]:
    """Time the warm runs by airbench's own clock. The cold start ends with its first run."""
    (directory / "cifar10").mkdir()
    for name in ("train", "test"):
        split = Split.load(prepared, name)
        tensors = {"images": torch.tensor(split.images), "labels": torch.tensor(split.labels)}
        torch.save(tensors | {"classes": []}, directory / f"cifar10/{name}.pt")
    command = ("python", "-P", ROOT / "benchmarks/airbench_runner.py", script, str(run_count))
    with _use_empty_compiler_cache():
        start_time = time.time()
        output = time_command(*command, cwd=directory).output
    cold_seconds = float(re.findall(r"first run ended at (\S+)", output)[0]) - start_time
    _cold_result, *results = (
        RunResult(float(seconds), float(accuracy))
        for accuracy, seconds in _AIRBENCH_RESULT_PATTERN.findall(output)
    )
    return [*_format_row("airbench, Muon", results, cold_seconds), ""]


@contextmanager
def _use_empty_compiler_cache() -> Iterator[None]:
    """Make the subprocesses that start in this block compile from scratch."""
    with create_temp_directory() as directory:
        names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        with mock.patch.dict(os.environ, dict.fromkeys(names, str(directory))):
            yield


def _format_row(name: str, results: list[RunResult], cold_seconds: float) -> list[str]:
    seconds, accuracies = zip(*results, strict=True)
    mean, std = statistics.mean(accuracies), statistics.pstdev(accuracies)
    return [name, format_median(seconds, ".2f"), f"{mean:.2%}", f"{std:.2%}", f"{cold_seconds:.0f}"]
