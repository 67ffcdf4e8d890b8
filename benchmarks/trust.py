"""Duplicate detection, OOD detection and heatmaps, on photo projects after `dvc repro`."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness import (
    print_table,
)
from benchmarks.photo_project import PhotoProject
from steadfit import load_model
from steadfit.data.duplicates.transformed import find_transformed_duplicates
from steadfit.formats.dataset import select_rows
from steadfit.formats.features import FeatureSet
from steadfit.models.ood import OodDetector, fit_ood_detector
from steadfit.models.torch_inference import predict_features, predict_logits
from steadfit.runtime.images.bit_depth import to_pil_image


def measure_transformed_duplicates(project: Path, count: int = 100) -> None:
    """Detect training photos that were mirrored, cropped by up to 10% per edge, or both."""
    photo_project = PhotoProject(project)
    train, files = photo_project.splits[0], photo_project.list_files("train")
    original_rows = photo_project.rng.choice(len(train), count, replace=False)
    duplicates = np.stack(
        [
            _transform_image(photo_project, files[row], crop=index % 3 != 0, mirror=index % 3 != 1)
            for index, row in enumerate(original_rows)
        ]
    )
    features = [
        photo_project.split_features[0].features,
        predict_features(load_model(photo_project.model.path), duplicates),
    ]
    train_pairs, duplicate_pairs = find_transformed_duplicates([train.images, duplicates], features)

    expected_group_ids = train.group_ids[original_rows]
    detected_indices = {
        pair.image_index
        for pair in duplicate_pairs
        if pair.earlier_index < len(train)
        and train.group_ids[pair.earlier_index] == expected_group_ids[pair.image_index - len(train)]
    }
    flagged_originals = {pair.image_index for pair in train_pairs}
    header = [f"of {count} injected", f"of {len(train):,} originals"]
    print_table(header, [[len(detected_indices), len(flagged_originals)]])


def _transform_image(project: PhotoProject, file: Path, crop: bool, mirror: bool) -> np.ndarray:
    image: Image.Image = Image.open(file)
    if crop:
        borders = project.rng.uniform(0, 0.1, 4) * (image.size * 2)
        image = ImageOps.crop(image, tuple(borders.round().astype(int).tolist()))
    if mirror:
        image = ImageOps.mirror(image)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return project.model.metadata.preprocessing.load(buffer.getvalue())


def measure_ood_detection(projects: list[Path], images: int = 220, runs: int = 10) -> None:
    """Fit the out-of-distribution detector on each project, and test it on all the others."""
    photo_projects = [PhotoProject(root) for root in projects]
    rows = []
    for project in photo_projects:
        other_projects = [other for other in photo_projects if other is not project]
        trials = []
        for _ in range(runs):
            train, unseen = project.sample_images(images)
            detector = _fit_detector(project, train)
            rates = [_compute_ood_rate(detector, other.all_features) for other in other_projects]
            trials.append((_compute_ood_rate(detector, unseen), np.mean(rates)))
        rows.append([project.name, *(f"{rate:.1%}" for rate in np.mean(trials, 0))])
    print_table(["", "false positive rate", "mean detection rate on the other datasets"], rows)


def measure_new_class_detection(project: Path) -> None:
    """Leave out each class in turn, and measure the fraction flagged as out-of-distribution."""
    photo_project = PhotoProject(project)
    images = photo_project.all_features
    rows = []
    for label, name in enumerate(photo_project.dataset.classes):
        class_mask = images.labels == label
        detector = _fit_detector(photo_project, select_rows(images, ~class_mask))
        ood_rate = _compute_ood_rate(detector, select_rows(images, class_mask))
        rows.append([name, class_mask.sum(), f"{ood_rate:.1%}"])
    print_table(["left out", "images", "unfamiliar"], rows)


def _fit_detector(project: PhotoProject, train: FeatureSet) -> OodDetector:
    detector = fit_ood_detector(project.model.metadata, train, select_rows(train, slice(0)))
    assert detector is not None
    return detector


def _compute_ood_rate(detector: OodDetector, images: FeatureSet) -> float:
    return float(detector.is_ood(images.features).mean())


def measure_heatmap_localization(project: Path, images: int = 60, scale: float = 0.45) -> None:
    """Check that the heatmap peaks on test photos shrunk by --scale onto a plain background."""
    photo_project = PhotoProject(project)
    model, explain = load_model(photo_project.model.path), photo_project.model.compute_heatmap

    def compute_heatmap(pixels: np.ndarray) -> np.ndarray:
        return explain(pixels, int(predict_logits(model, pixels[None]).argmax()))

    hits = [
        _is_peak_on_photo(photo_project.rng, compute_heatmap, pixels, scale)
        for pixels in photo_project.splits[2].images[:images]
    ]
    header = ["images", "peak on the photo", "by chance"]
    print_table(header, [[len(hits), f"{np.mean(hits):.0%}", f"{scale**2:.0%}"]])


def _is_peak_on_photo(
    rng: np.random.Generator, compute_heatmap: Callable, pixels: np.ndarray, scale: float
) -> bool:
    """Paste the shrunk photo at a random position on its edges' median color, and test the peak."""
    image = to_pil_image(np.array(pixels))
    shrunk = image.resize((round(image.width * scale), round(image.height * scale)))
    left, top = rng.integers(np.subtract(image.size, shrunk.size)).tolist()
    color = np.median(np.concatenate([pixels[0], pixels[-1]]), 0).astype(np.uint8)
    background = to_pil_image(np.tile(color, (*pixels.shape[:2], 1)))
    background.paste(shrunk, (left, top))

    heatmap = compute_heatmap(np.atleast_3d(background))
    peak_cell = np.unravel_index(heatmap.argmax(), heatmap.shape)
    peak_y, peak_x = np.add(peak_cell, 0.5) / heatmap.shape * pixels.shape[:2]
    return bool(0 <= peak_x - left <= shrunk.width and 0 <= peak_y - top <= shrunk.height)
