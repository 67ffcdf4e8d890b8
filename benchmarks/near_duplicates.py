"""Whether generated splits keep near duplicates together, and stay stable as data grows."""

import io
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from benchmarks.harness import (
    print_table,
)
from steadfit.core.params import DataParams
from steadfit.core.processes import count_physical_cores
from steadfit.data.decoding import ImageDecoder
from steadfit.data.groups import compute_group_ids
from steadfit.data.labels.classification import ClassificationLabelReader
from steadfit.data.manifest import Sample
from steadfit.data.scan import ImageInfo, scan_image, scan_images
from steadfit.data.sources import open_source
from steadfit.data.splits import generate_splits

DUPLICATES_PER_TRANSFORM = 50
ScannedSamples = list[tuple[Sample, ImageInfo]]


def _compress_as_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return Image.open(buffer)


TRANSFORMS = {
    "JPEG 75": _compress_as_jpeg,
    "70% size": lambda image: image.resize([length * 7 // 10 for length in image.size]),
    "10% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.1),
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "gamma 0.7": lambda image: image.point(lambda value: 255 * (value / 255) ** 0.7),
}


def measure_duplicate_grouping(sources: list[Path]) -> None:
    """Inject 50 near duplicates per transform into each source, ignoring its own splits."""
    header = ["", "images", "largest group", *TRANSFORMS, "moved by adding the last 10%"]
    rows = [[source.name, *_measure_source(DataParams(source=source))] for source in sources]
    print_table(header, rows)


def _measure_source(params: DataParams) -> list[str | int]:
    rng = np.random.default_rng(0)
    with open_source(params) as manifest:
        scanned, _ = scan_images(manifest.labeled_samples, ImageDecoder(count_physical_cores()))
        shuffled = [scanned[row] for row in rng.permutation(len(scanned))]
        duplicates = _create_near_duplicates(shuffled)
    label_reader = ClassificationLabelReader.from_labels(
        {sample.label: sample.id for sample, _ in shuffled}
    )

    def split_samples(samples: ScannedSamples) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's group id and split name."""
        strata = label_reader.encode_labels(sample.label for sample, _ in samples).tolist()
        group_ids = compute_group_ids(samples, strata)
        source_splits = [None] * len(samples)
        splits = generate_splits(source_splits, group_ids, [[item] for item in strata], params)
        return np.array(group_ids, np.uint64), np.array(splits)

    group_ids, splits = split_samples(shuffled)
    max_group_size = max(Counter(group_ids.tolist()).values())

    subset_size = len(shuffled) * 9 // 10
    _, subset_splits = split_samples(shuffled[:subset_size])
    moved_fraction = (subset_splits != splits[:subset_size]).mean()

    combined_ids, _ = split_samples(shuffled + duplicates)
    is_grouped = combined_ids[: len(duplicates)] == combined_ids[len(shuffled) :]
    grouped_counts = is_grouped.reshape(len(TRANSFORMS), DUPLICATES_PER_TRANSFORM).sum(1)
    return [f"{len(shuffled):,}", max_group_size, *grouped_counts, f"{moved_fraction:.2%}"]


def _create_near_duplicates(samples: ScannedSamples) -> ScannedSamples:
    """Transform the first `samples`, in order: `DUPLICATES_PER_TRANSFORM` with each transform."""
    transforms = [item for item in TRANSFORMS.values() for _ in range(DUPLICATES_PER_TRANSFORM)]
    if len(samples) < len(transforms):
        sys.exit(f"A source has {len(samples)} images, but needs at least {len(transforms)}.")
    duplicates = []
    for (sample, _), transform in zip(samples, transforms, strict=False):
        data = sample.image
        image = Image.open(data) if isinstance(data, str) else Image.fromarray(data.squeeze())
        duplicates.append((sample, scan_image(np.asarray(transform(image)))))
    return duplicates
