"""Hyperparameter search on validation data. The test split is never loaded."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ruamel.yaml import YAML

from benchmarks import in_process
from benchmarks.harness import (
    FASHION_MNIST,
    create_temp_directory,
    format_median,
    print_table,
)
from steadfit.core.device import select_hardware
from steadfit.core.params import Params
from steadfit.formats.dataset import Split
from steadfit.models.torch_inference import predict_logits
from steadfit.tasks.calibration import fit_temperature


class TrialResult(NamedTuple):
    val_loss: float  # after temperature scaling
    val_accuracy: float
    seconds: float


def tune_params(
    overrides: list[str], source: Path = FASHION_MNIST, recipe: str = "default", seeds: int = 1
) -> None:
    """Rank OVERRIDES, such as '{lr: 0.02, epochs: 3}', by their calibrated loss on val.

    Accuracy varies more between seeds than between good settings, but only accuracy can compare
    values of label_smoothing. Seeds start at 0. On a CPU, each core runs one trial at a time.
    """
    hardware = select_hardware(Params())
    worker_count = hardware.thread_count if hardware.device == "cpu" else 1
    trials = [(override, seed) for override in overrides for seed in range(seeds)]
    results: dict[str, list[TrialResult]] = {override: [] for override in overrides}
    spawn_context = multiprocessing.get_context("spawn")
    with (
        create_temp_directory() as directory,
        ProcessPoolExecutor(worker_count, mp_context=spawn_context) as pool,
    ):
        run_trial = partial(_run_trial, in_process.prepare_dataset(directory, source), recipe)
        for (override, seed), result in zip(trials, pool.map(run_trial, trials), strict=True):
            results[override].append(result)
            scores = f"loss {result.val_loss:.4f}, {result.val_accuracy:.2%}"
            print(f"{scores}, {result.seconds:.0f} s seed {seed} {override}", flush=True)
    rows = []
    for override, seed_results in results.items():
        losses, accuracies, seconds = zip(*seed_results, strict=True)
        loss, accuracy = statistics.mean(losses), statistics.mean(accuracies)
        rows.append([f"{loss:.4f}", f"{accuracy:.2%}", format_median(seconds, ".0f"), override])
    print_table(["loss", "accuracy", "seconds", "overrides"], sorted(rows))


def _run_trial(prepared: Path, recipe: str, trial: tuple[str, int]) -> TrialResult:
    override_yaml, seed = trial
    overrides: dict[str, Any] = YAML(typ="safe").load(override_yaml)
    run = in_process.train_model(prepared, recipe, **{"seed": seed, "threads": 1} | overrides)
    val = Split.load(prepared, "val")
    logits = predict_logits(run.model, val.images).cpu()
    temperature = fit_temperature(logits.numpy(), val.labels, val.group_ids)
    labels = torch.tensor(val.labels)
    loss = torch.nn.functional.cross_entropy(logits / temperature, labels).item()
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    return TrialResult(loss, accuracy, run.seconds)
