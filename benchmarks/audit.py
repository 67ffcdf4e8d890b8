"""Detection of injected leaks and label errors in Fashion-MNIST, against two peers."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import in_process
from benchmarks.harness import (
    FASHION_MNIST,
    Project,
    create_temp_directory,
    print_table,
)
from steadfit.core.io import read_record
from steadfit.evaluation.audit import AuditFindings, find_duplicate_pairs
from steadfit.evaluation.results import EvaluationResults
from steadfit.formats.dataset import Split

DUPLICATE_COUNT = 100  # near duplicates of training images, added to test
LABEL_NOISE_RATE = 0.05  # the fraction of training labels that are changed
CLASS_COUNT = 10


@dataclass(frozen=True)
class NoisyDataset:
    """A dataset with injected leaks and label errors, and their ground truth."""

    arrays: dict[str, np.ndarray]  # in the layout of an .npz source
    duplicate_ids: set[str]
    mislabeled_ids: set[str]


def compare_audit_tools() -> None:
    """Compare the audit with cleanlab and cleanvision (see benchmarks/requirements.txt)."""
    import cleanlab  # noqa: F401 - fail early if a package is missing
    import cleanvision  # noqa: F401

    with create_temp_directory() as directory:
        prepared = in_process.prepare_dataset(directory / "clean", FASHION_MNIST, val_fraction=0)
        train, test = Split.load(prepared, "train"), Split.load(prepared, "test")
        pairs = find_duplicate_pairs([train, test], transformed_duplicates=[])
        original_leaks = {pair.image for pair in pairs if pair.is_cross_split}

        dataset = _inject_errors(train, test)
        np.savez(directory / "noisy.npz", **dataset.arrays)
        project = Project.create(directory / "project", directory / "noisy.npz")
        for stage in ("extract", "normalize", "embed", "train", "evaluate"):
            project.run_stage(stage)
        audit_seconds = project.run_stage("audit").seconds
        report_seconds = project.run_stage("report").seconds
        results = _load_results(project)
        duplicate_ids, ranked_ids = _read_findings(project, results)

        peer_ranked_ids = _rank_with_cleanlab(results)
        peer_leaks, peer_seconds = _find_leaks_with_cleanvision(directory / "png", dataset)

    injected_ids, mislabeled_ids = dataset.duplicate_ids, dataset.mislabeled_ids
    seconds = f"{audit_seconds:.1f} (report {report_seconds:.1f})"
    peer_counts = len(peer_leaks & injected_ids), len(peer_leaks - injected_ids)
    print_table(
        ["", f"of {DUPLICATE_COUNT} injected", "original test images flagged", "seconds"],
        [
            ["steadfit", len(duplicate_ids & injected_ids), len(original_leaks), seconds],
            ["cleanvision", *peer_counts, f"{peer_seconds:.1f}"],
        ],
    )
    print_table(
        ["", f"precision in the top {len(mislabeled_ids):,}"],
        [
            ["steadfit", _format_precision(ranked_ids, mislabeled_ids)],
            ["cleanlab, same probabilities", _format_precision(peer_ranked_ids, mislabeled_ids)],
        ],
    )


def _inject_errors(train: Split, test: Split) -> NoisyDataset:
    rng = np.random.default_rng(0)
    labels = train.labels.copy()
    noisy_rows = rng.choice(len(train), round(LABEL_NOISE_RATE * len(train)), replace=False)
    offsets = rng.integers(1, CLASS_COUNT, len(noisy_rows))
    labels[noisy_rows] = (labels[noisy_rows] + offsets) % CLASS_COUNT
    original_rows = rng.choice(len(train), DUPLICATE_COUNT, replace=False)
    duplicates = [
        _compress_as_jpeg(image) if index % 2 else _brighten_image(image)
        for index, image in enumerate(train.images[original_rows])
    ]
    arrays = {
        "x_train": train.images,
        "y_train": labels,
        "x_test": np.concatenate([test.images, duplicates]),
        "y_test": np.concatenate([test.labels, train.labels[original_rows]]),
    }
    duplicate_ids = {f"test/{len(test) + index}" for index in range(DUPLICATE_COUNT)}
    return NoisyDataset(arrays, duplicate_ids, {f"train/{row}" for row in noisy_rows})


def _brighten_image(image: np.ndarray) -> np.ndarray:
    return (image * 1.05).round().clip(0, 255).astype(np.uint8)


def _compress_as_jpeg(image: np.ndarray) -> np.ndarray:
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0]).save(buffer, "JPEG", quality=75)
    return np.asarray(Image.open(buffer))[..., None]


def _load_results(project: Project) -> EvaluationResults:
    root = project.root
    return EvaluationResults.load(
        root / "data/prepared", root / "models/features", root / "reports/logits.npz"
    )


def _read_findings(project: Project, results: EvaluationResults) -> tuple[set[str], list[str]]:
    """Return the ids of duplicates, and of label issues outside test, most likely first."""
    findings = read_record(AuditFindings, project.root / "reports/findings.json")
    duplicate_ids = {
        results.ids[pair.image.split][pair.image.row] for pair in findings.duplicate_pairs
    }
    issue_images = [issue.image for issue in findings.label_issues]
    return duplicate_ids, [
        results.ids[split][row] for split, row in issue_images if split != "test"
    ]


def _rank_with_cleanlab(results: EvaluationResults) -> list[str]:
    """Return the ids of the source's training images, lowest label quality first."""
    from cleanlab.rank import get_label_quality_scores

    image_ids, quality_scores = [], []
    for split_name in ("train", "val"):
        result = results.split_results[split_name]
        probabilities = np.concatenate(list(result.task.apply_activation(result.logits)))
        image_ids += result.ids
        quality_scores.append(get_label_quality_scores(result.index.labels, probabilities))
    return [image_ids[row] for row in np.concatenate(quality_scores).argsort()]


def _find_leaks_with_cleanvision(directory: Path, dataset: NoisyDataset) -> tuple[set[str], float]:
    """Return the test ids that cleanvision matches to a training image, and its run time."""
    from cleanvision import Imagelab

    directory.mkdir()
    for split_name in ("train", "test"):
        for row, image in enumerate(dataset.arrays[f"x_{split_name}"]):
            Image.fromarray(image[..., 0]).save(directory / f"{split_name}-{row}.png")
    start_time = in_process.read_clock()
    lab = Imagelab(data_path=str(directory))
    lab.find_issues({"near_duplicates": {}, "exact_duplicates": {}}, verbose=False)
    seconds = in_process.read_clock() - start_time

    leaked_ids = set()
    for paths in lab.info["near_duplicates"]["sets"] + lab.info["exact_duplicates"]["sets"]:
        image_ids = {Path(path).stem.replace("-", "/") for path in paths}
        if any(image_id.startswith("train") for image_id in image_ids):
            leaked_ids |= {image_id for image_id in image_ids if image_id.startswith("test")}
    return leaked_ids, seconds


def _format_precision(ranked_ids: Sequence[str], mislabeled_ids: set[str]) -> str:
    """Format precision at k, where k is the number of `mislabeled_ids`."""
    top_ids = ranked_ids[: len(mislabeled_ids)]
    return f"{len(mislabeled_ids.intersection(top_ids)) / len(mislabeled_ids):.1%}"
