"""Accuracy with few labels, and label error detection, on photo projects after `dvc repro`."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import (
    print_table,
)
from benchmarks.photo_project import PhotoProject
from steadfit.core.params import DataParams
from steadfit.evaluation.audit import find_label_issues
from steadfit.formats.dataset import select_rows
from steadfit.formats.features import FeatureSet

MAX_CLASS_COUNT = 10  # a small sample cannot cover more classes
LABEL_NOISE_RATE = 0.05
NO_HOLDOUT = DataParams(val_fraction=0, test_fraction=0)
TEN_PERCENT_HOLDOUTS = DataParams(val_fraction=0.1, test_fraction=0.1)


class FewLabelsTrial(NamedTuple):
    """Three heads' accuracies on unseen photos, and the estimate that the default reports."""

    default_accuracy: float
    no_holdout_accuracy: float
    holdout_accuracy: float
    estimated_accuracy: float
    is_in_interval: bool


def measure_few_labels(projects: list[Path], runs: int = 10) -> None:
    """Compare the default on 40 and 100 photos with heads fitted with and without holdouts."""
    photo_projects = [PhotoProject(root) for root in projects]
    for count in (40, 100):
        trials_by_name = {
            project.name: [_run_few_labels_trial(project, count) for _ in range(runs)]
            for project in photo_projects
        }
        trials_by_name["mean"] = [trial for trials in trials_by_name.values() for trial in trials]
        rows = [
            [name, *(f"{mean:.1%}" for mean in np.mean(trials, 0))]
            for name, trials in trials_by_name.items()
        ]
        header = ["default", "no holdout", "val and test held out", "estimate", "interval coverage"]
        print_table([f"{count} photos", *header], rows)


def _run_few_labels_trial(project: PhotoProject, count: int) -> FewLabelsTrial:
    classes = project.rng.permutation(len(project.dataset.classes))[:MAX_CLASS_COUNT]
    candidates = select_rows(project.all_features, np.isin(project.all_features.labels, classes))
    labeled, unseen = project.sample_images(count, candidates)
    unseen = select_rows(unseen, np.isin(unseen.labels, labeled.labels))

    scores = project.fit_probe(labeled).results.primary_result.scores
    default_accuracy = project.compute_accuracy(unseen)
    project.fit_probe(labeled, NO_HOLDOUT)
    no_holdout_accuracy = project.compute_accuracy(unseen)
    project.fit_probe(labeled, TEN_PERCENT_HOLDOUTS, hold_out_val=True)
    holdout_accuracy = project.compute_accuracy(unseen)
    low, high = scores.confidence_interval
    return FewLabelsTrial(
        default_accuracy,
        no_holdout_accuracy,
        holdout_accuracy,
        scores.accuracy,
        is_in_interval=low <= default_accuracy <= high,
    )


def measure_label_error_detection(project: Path, runs: int = 10) -> None:
    """Change 5% of the labels, and measure the audit's precision at k and its recall."""
    photo_project = PhotoProject(project)
    rows = []
    for count, run_count in ((300, runs), (2500, max(1, runs // 3))):
        trials = [_run_label_noise_trial(photo_project, count) for _ in range(run_count)]
        *rates, issue_count = np.mean(trials, 0)
        rows.append([count, run_count, *(f"{rate:.1%}" for rate in rates), f"{issue_count:.0f}"])
    header = ["audit's precision at k", "by label probability alone", "recall", "issues"]
    print_table(["photos", "runs", *header], rows)


def _run_label_noise_trial(project: PhotoProject, count: int) -> list[float]:
    """Return two precisions at k, the recall and the issue count, on `count` random photos."""
    images, _ = project.sample_images(count)
    noisy_count = round(LABEL_NOISE_RATE * count)
    results, rows_by_split = project.fit_probe(_add_label_noise(project, images, noisy_count))

    issues, _ = find_label_issues(results)
    issue_rows = np.array([rows_by_split[issue.image.split][issue.image.row] for issue in issues])
    label_probabilities = np.empty(count)
    for name, result in (results.split_results | results.out_of_fold).items():
        label_probabilities[rows_by_split[name]] = result.prediction_arrays.label_probability
    rankings = [issue_rows[:noisy_count], label_probabilities.argsort()[:noisy_count], issue_rows]
    return [*((rows < noisy_count).sum() / noisy_count for rows in rankings), len(issue_rows)]


def _add_label_noise(project: PhotoProject, images: FeatureSet, noisy_count: int) -> FeatureSet:
    """Give each of the first `noisy_count` images a different random label."""
    class_count = len(project.dataset.classes)
    labels = images.labels.copy()
    labels[:noisy_count] += project.rng.integers(1, class_count, noisy_count)
    return replace(images, labels=labels % class_count, strata=labels % class_count)
