"""Aligning runs on the images that all of them held out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steadfit.formats.outcomes import PredictionColumns, RunPredictions
from steadfit.runtime.errors import SteadfitError
from steadfit.tasks import Task, get_task_type
from steadfit.tasks.metric import COST, Metric


class PairedClassScores(NamedTuple):
    """A class's or tag's rows, and for each the fraction of A's and B's runs that are correct."""

    rows: np.ndarray
    correct_fraction_a: np.ndarray
    correct_fraction_b: np.ndarray


@dataclass(frozen=True)
class PairedScores:
    """Per-image scores of two groups of runs, on the same images in the same order."""

    metric: Metric
    scores_a: np.ndarray  # runs × images
    scores_b: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray
    agreement_mask: np.ndarray  # true where all runs make the same prediction
    per_class: dict[str, PairedClassScores]

    @property
    def differences(self) -> np.ndarray:
        """B's mean score minus A's, for each image."""
        return np.asarray(self.scores_b.mean(0) - self.scores_a.mean(0))


class _RunSplit(NamedTuple):
    task: Task
    columns: PredictionColumns

    @property
    def group_ids(self) -> np.ndarray:
        return self.columns.get("group", self.columns["key"])  # exact duplicates have one key

    @property
    def labels_and_predictions(self) -> tuple[np.ndarray, np.ndarray]:
        return self.columns["label"], self.columns["predicted"]


def pair_runs(
    a: Sequence[RunPredictions],
    b: Sequence[RunPredictions],
    split: str,
    miss_cost: dict[str, float],
) -> PairedScores:
    """Score the runs `a` and `b` on their common images in `split`, by `miss_cost` if it is set."""
    task_names = sorted({run.task for run in (*a, *b)})
    if len(task_names) > 1:
        raise SteadfitError(f"The runs have different tasks ({', '.join(task_names)}).")
    runs = [
        _RunSplit(get_task_type(run.task)(run.classes), run.get_columns(split)) for run in (*a, *b)
    ]
    runs = _select_common_images(runs, split)
    runs_a, runs_b = runs[: len(a)], runs[len(a) :]
    predictions = [
        list(map(run.task.postprocessor.format_target, run.columns["predicted"])) for run in runs
    ]
    return PairedScores(
        metric=COST if miss_cost else runs[0].task.metric,
        scores_a=np.array([_score_images(run, miss_cost) for run in runs_a], np.float64),
        scores_b=np.array([_score_images(run, miss_cost) for run in runs_b], np.float64),
        labels=runs[0].columns["label"],
        group_ids=min((run.group_ids for run in runs), key=lambda ids: len(np.unique(ids))),
        agreement_mask=np.array([len(set(row)) == 1 for row in zip(*predictions, strict=True)]),
        per_class=_pair_classes(runs_a, runs_b),
    )


def _select_common_images(runs: list[_RunSplit], split: str) -> list[_RunSplit]:
    row_maps = [_index_images(run) for run in runs]
    common_images = [image for image in row_maps[0] if all(image in rows for rows in row_maps)]
    if not common_images:
        raise SteadfitError(f"The runs share no {split} image, so they cannot be compared.")
    aligned_runs = []
    for run, row_by_image in zip(runs, row_maps, strict=True):
        rows = [row_by_image[image] for image in common_images]
        columns = {name: column[rows] for name, column in run.columns.items()}
        aligned_runs.append(_RunSplit(run.task, columns))
    return aligned_runs


def _index_images(run: _RunSplit) -> dict[tuple[int, str, int], int]:
    """Map (content key, label, occurrence) to a row, so that exact duplicates pair one to one."""
    labels = map(run.task.postprocessor.format_target, run.columns["label"])
    occurrences: Counter[tuple[int, str]] = Counter()
    row_by_image = {}
    for row, (key, label) in enumerate(zip(run.columns["key"].tolist(), labels, strict=True)):
        occurrences[key, label] += 1
        row_by_image[key, label, occurrences[key, label]] = row
    return row_by_image


def _score_images(run: _RunSplit, miss_cost: dict[str, float]) -> np.ndarray:
    if not miss_cost:
        return run.task.compute_per_image_metric(*run.labels_and_predictions)
    class_costs = {name: miss_cost.get(name, 1) for name in run.task.classes}
    return run.task.apply_costs(class_costs).compute_per_image_cost(*run.labels_and_predictions)


def _pair_classes(a: list[_RunSplit], b: list[_RunSplit]) -> dict[str, PairedClassScores]:
    """Pair the per-class scores of the classes or tags that every run has."""

    def index_by_class(run: _RunSplit) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        correctness = run.task.iter_per_class_correctness(*run.labels_and_predictions)
        return {name: (rows, is_correct) for name, rows, is_correct in correctness}

    indexed_a, indexed_b = list(map(index_by_class, a)), list(map(index_by_class, b))
    per_class = {}
    for name, (rows, _) in indexed_a[0].items():
        if len(rows) and all(name in run for run in indexed_a + indexed_b):
            correct_fraction_a = np.mean([run[name][1] for run in indexed_a], 0)
            correct_fraction_b = np.mean([run[name][1] for run in indexed_b], 0)
            per_class[name] = PairedClassScores(rows, correct_fraction_a, correct_fraction_b)
    return per_class
