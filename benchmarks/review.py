"""`steadfit review` on projects after `dvc repro`, with the true labels as the oracle."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from benchmarks.harness import (
    Project,
    create_temp_directory,
    format_median,
    print_table,
)
from benchmarks.labels import LABEL_NOISE_RATE, NO_HOLDOUT
from benchmarks.photo_project import PhotoProject
from steadfit.core.params import load_params
from steadfit.formats.dataset import SPLITS, select_rows
from steadfit.formats.features import FeatureSet
from steadfit.review import tables
from steadfit.review.image_set import LabelEdit
from steadfit.review.session import ReviewSession, open_review_session

POOL_SIZE = 500
BATCH_SIZE = 20
ACTIVE_LABEL_COUNT = 160
RANDOM_LABEL_COUNTS = (ACTIVE_LABEL_COUNT, 240)
DECISION_COUNT = 10

# Presses a key. Returns the milliseconds until the next image is rendered, until the server has
# saved the decision, and until the probe is refitted.
_TIME_DECISION_SCRIPT = """async () => {
  const startTime = performance.now();
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "1", bubbles: true }));
  await document.querySelector(".frame img").decode();
  await new Promise(requestAnimationFrame);
  const renderMs = performance.now() - startTime;
  const client = await import("./client.js");
  await client.enqueueRequest(() => {});
  const saveMs = performance.now() - startTime;
  while (client.state.is_fitting) await new Promise((resolve) => setTimeout(resolve, 10));
  await client.enqueueRequest(() => {});
  return [renderMs, saveMs, performance.now() - startTime];
}"""


def measure_active_learning(projects: list[Path], runs: int = 5) -> None:
    """Label 160 of 500 unlabeled photos with --next and --apply, against random sampling."""
    trials_by_name = {}
    for root in projects:
        project = PhotoProject(root)
        trials_by_name[project.name] = [_run_active_learning_trial(project) for _ in range(runs)]
    trials_by_name["mean"] = [trial for trials in trials_by_name.values() for trial in trials]
    rows = [
        [name, *(f"{mean:.1%}" for mean in np.mean(trials, 0))]
        for name, trials in trials_by_name.items()
    ]
    baselines = [f"{count} at random" for count in RANDOM_LABEL_COUNTS]
    header = ["", f"{ACTIVE_LABEL_COUNT} by --next", *baselines, "estimate", "interval coverage"]
    print_table(header, rows)


def _run_active_learning_trial(project: PhotoProject) -> list[float]:
    pool_size = min(POOL_SIZE, len(project.all_features) * 3 // 4)
    pool_rows, unseen = _sample_rows(project, pool_size)
    is_in_interval = []
    with _open_session(project, pool_rows, ["unsorted"] * len(pool_rows)) as session:
        image_set, table_path = session.image_set, session.root / "table.csv"
        for _ in range(ACTIVE_LABEL_COUNT // BATCH_SIZE):
            rows = [row for row, _ in session.sample_next_images(BATCH_SIZE)]
            columns = {
                "id": [image_set.entries[row].sample.id for row in rows],
                "label": [_get_true_label(project, session, row) for row in rows],
            }
            pd.DataFrame(columns).to_csv(table_path, index=False)
            edits = tables.read_label_edits(table_path, image_set, session.params.data)
            image_set.record_decisions(edits)
            session.refit_probe()
            estimate, accuracy = session.probe.estimate, _compute_accuracy(project, session, unseen)
            if estimate:
                is_in_interval.append(estimate.low <= accuracy <= estimate.high)

    baseline_accuracies = []
    for count in RANDOM_LABEL_COUNTS:
        project.fit_probe(select_rows(project.all_features, pool_rows[:count]), NO_HOLDOUT)
        baseline_accuracies.append(project.compute_accuracy(unseen))
    return [accuracy, *baseline_accuracies, estimate.value, float(np.mean(is_in_interval))]


def measure_label_correction(project: Path, runs: int = 8) -> None:
    """Change 5% of the labels, and correct the images in the Check list until it is empty."""
    photo_project = PhotoProject(project)
    rows = []
    for count in (POOL_SIZE, len(photo_project.all_features) * 2 // 3):
        trials = [_run_correction_trial(photo_project, count) for _ in range(runs)]
        clean, noisy, corrected, reviewed_count = np.mean(trials, 0)
        recovered_fraction = (corrected - noisy) / (clean - noisy)
        accuracies = (f"{accuracy:.2%}" for accuracy in (clean, noisy, corrected))
        rows.append([count, *accuracies, f"{recovered_fraction:.0%}", f"{reviewed_count:.0f}"])
    header = ["photos", "true labels", "5% changed", "after Check", "recovered", "reviewed"]
    print_table(header, rows)


def _run_correction_trial(project: PhotoProject, count: int) -> list[float]:
    """Return the accuracies with clean, noisy and corrected labels, and the reviewed count."""
    sampled_rows, unseen = _sample_rows(project, count)
    classes, noisy_count = project.dataset.classes, round(LABEL_NOISE_RATE * count)
    labels = project.all_features.labels[sampled_rows]
    labels[:noisy_count] += project.rng.integers(1, len(classes), noisy_count)
    reviewed_rows: set[int] = set()
    with _open_session(project, sampled_rows, np.take(classes, labels % len(classes))) as session:

        def apply_true_labels(rows: set[int]) -> float:
            session.image_set.record_decisions(
                [LabelEdit(row, [_get_true_label(project, session, row)]) for row in sorted(rows)]
            )
            session.refit_probe()
            return _compute_accuracy(project, session, unseen)

        def list_unreviewed_rows() -> set[int]:
            return {row for issue in session.list_issues() for row in issue.rows} - reviewed_rows

        noisy_accuracy = corrected_accuracy = _compute_accuracy(project, session, unseen)
        while issue_rows := list_unreviewed_rows():
            corrected_accuracy = apply_true_labels(issue_rows)
            reviewed_rows |= issue_rows
        clean_accuracy = apply_true_labels(set(range(count)))
    return [clean_accuracy, noisy_accuracy, corrected_accuracy, len(reviewed_rows)]


def _sample_rows(project: PhotoProject, count: int) -> tuple[np.ndarray, FeatureSet]:
    """Return `count` random rows, and all images outside their groups."""
    images = project.all_features
    rows = project.rng.choice(len(images), count, replace=False)
    return rows, select_rows(images, ~np.isin(images.group_ids, images.group_ids[rows]))


@contextmanager
def _open_session(
    project: PhotoProject, rows: np.ndarray, directory_names: Sequence[str]
) -> Iterator[ReviewSession]:
    """Open a session on copies of the photos at `rows`, each stored as DIRECTORY_NAME/ROW.EXT."""
    files = [file for split_name in SPLITS for file in project.list_files(split_name)]
    with create_temp_directory() as directory:
        source = directory / "source"
        for row, name in zip(rows, directory_names, strict=True):
            (source / name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files[row], source / name / f"{row}{files[row].suffix}")
        root = directory / "project"
        _create_review_project(root, project, source)
        with chdir(root), open_review_session(root) as session:
            for _ in session.extract_features():
                pass
            session.refit_probe()
            yield session


def _create_review_project(root: Path, photo_project: PhotoProject, source: Path) -> None:
    """Create a project on `source` that shares the feature cache of `photo_project`."""
    preprocessing = photo_project.dataset.preprocessing
    image_size = [preprocessing.height, preprocessing.width]
    data = {"image_size": image_size, "channels": preprocessing.channels, "task": "class"}
    Project.create(root, source, data=data)
    (root / "runs").symlink_to(photo_project.root.resolve() / "runs")
    for key, value in ("user.name", "benchmark"), ("user.email", "benchmark@localhost"):
        subprocess.run(["git", "config", key, value], cwd=root, check=True)


def _get_true_label(project: PhotoProject, session: ReviewSession, row: int) -> str:
    project_row = int(Path(session.image_set.entries[row].sample.id).stem)
    return project.dataset.classes[project.all_features.labels[project_row]]


def _compute_accuracy(project: PhotoProject, session: ReviewSession, images: FeatureSet) -> float:
    assert session.probe is not None
    logits = session.probe.head.compute_outputs(images.features)
    predictions = np.take(session.probe.metadata.classes, logits.argmax(1))
    return float((predictions == np.take(project.dataset.classes, images.labels)).mean())


def measure_review_latency(project: Path, runs: int = 3) -> None:
    """Time the page in Chromium, on a project with label issues, after one untimed start."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(30 * 60_000)
        _time_page(page, project, decision_count=0)  # extracts any missing features
        first_image_seconds, ready_seconds, peaks_gb, timings = zip(
            *(_time_page(page, project) for _ in range(runs)), strict=True
        )
    render_ms, save_ms, refit_ms = np.concatenate(timings).T.tolist()
    rows = [
        ["From the command to the first image, s", format_median(first_image_seconds)],
        ["To the model's first suggestions, s", format_median(ready_seconds)],
        ["From a key press to the next image, ms", format_median(render_ms, ".0f")],
        ["To the decision being saved, ms", format_median(save_ms, ".0f")],
        ["To new suggestions, ms", format_median(refit_ms, ".0f")],
        ["Peak memory, GB", f"{max(peaks_gb):.2f}"],
    ]
    source_name = load_params(project / "params.yaml").data.source.name
    print_table([f"{source_name}, {runs} starts", ""], rows)


@contextmanager
def _start_review_server(project: Path) -> Iterator[psutil.Popen]:
    command = sys.executable, "-m", "steadfit", "review", "--no-open"
    with psutil.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.send_signal(signal.SIGINT)


def _time_page(
    page: Any, project: Path, decision_count: int = DECISION_COUNT
) -> tuple[float, float, float, list]:
    """Time startup and `decision_count` decisions. Undo them, so the project keeps its labels."""
    start_time = time.perf_counter()
    with _start_review_server(project) as server:
        page.goto(f"{server.stdout.readline().split()[-1]}#browse")
        page.locator(".grid img").first.evaluate("image => image.decode()")
        first_image_seconds = time.perf_counter() - start_time
        page.wait_for_selector("#estimate .metric")
        page.wait_for_selector(".busy", state="detached")
        ready_seconds = time.perf_counter() - start_time

        page.evaluate("location.hash = '#check'")
        timings = []
        for _ in range(decision_count):
            page.wait_for_selector(".frame img")
            timings.append(page.evaluate(_TIME_DECISION_SCRIPT))
        for _ in range(decision_count):
            page.evaluate("async () => (await import('./client.js')).undoLastEvent()")
        status = Path(f"/proc/{server.pid}/status").read_text()
        peak_gb = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return first_image_seconds, ready_seconds, peak_gb, timings
