"""Determine the prepared dataset's classes, groups, splits and preprocessing, without any I/O.

extract validates the plan and writes it. `steadfit review` fits its probe on the same plan.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from steadfit.core.params import DataParams
from steadfit.data.decisions import AnnotatedManifest
from steadfit.data.labels import LabelReader
from steadfit.data.labels.cleaning import merge_duplicate_labels
from steadfit.data.manifest import Manifest, Sample
from steadfit.data.scan import ImageInfo, choose_preprocessing
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.data.splits import (
    AssignedSample,
    assign_group_ids,
    assign_splits,
    build_review_metadata,
)
from steadfit.data.validation.trainability import create_label_reader, make_no_train_split_error
from steadfit.formats.dataset import SPLITS, DatasetInfo, ReviewMetadata, SampleIndex
from steadfit.runtime.images.preprocessing import Preprocessing

ScannedSamples = list[tuple[Sample, ImageInfo]]


class SplitData(NamedTuple):
    """The samples of one split, and their encoded labels."""

    samples: list[AssignedSample]
    targets: np.ndarray


@dataclass(frozen=True)
class DatasetPlan:
    """The content of the prepared dataset, except for its pixels."""

    dataset: DatasetInfo
    label_reader: LabelReader
    splits: dict[str, SplitData]  # for each of SPLITS, even if it is empty
    review_metadata: ReviewMetadata
    load_preprocessing: Preprocessing  # decodes the dataset's images
    intensity_errors: dict[str, str]  # by sample id, for the images that no split contains

    def build_index(self, split: str) -> SampleIndex:
        """Return the targets, strata, content hashes and group ids of `split`."""
        images, targets = self.splits[split]
        return SampleIndex(
            labels=targets,
            strata=self.label_reader.compute_strata(targets),
            keys=np.array([image.image_info.content_hash for image in images], np.uint64),
            group_ids=np.array([image.group_id for image in images], np.uint64),
        )


def sort_and_merge_samples(
    scanned_samples: ScannedSamples, manifest: Manifest, params: DataParams
) -> ScannedSamples:
    """Return `scanned_samples` in row order, with duplicates in tag directories merged."""
    if _has_image_files(manifest):
        # Sort by content hash, which shuffles the classes and does not depend on file names.
        scanned_samples = sorted(
            scanned_samples,
            key=lambda pair: (pair[1].content_hash, pair[0].label_values, pair[0].id),
        )
    return merge_duplicate_labels(scanned_samples, manifest, params.task)


def plan_dataset(
    annotated: AnnotatedManifest, scanned_samples: ScannedSamples, params: DataParams
) -> DatasetPlan:
    """Plan the dataset of the labeled `scanned_samples`, as `sort_and_merge_samples` gives them."""
    manifest = annotated.manifest
    active_samples = [
        sample for sample, _ in scanned_samples if not annotated.get_label_state(sample).is_dropped
    ]
    reader = create_label_reader(manifest, active_samples, params.task)
    all_images = _assign_groups_and_splits(scanned_samples, annotated, reader, params)
    active_images = [image for image in all_images if not image.label_state.is_dropped]

    train_infos = [image.image_info for image in active_images if image.split == "train"]
    if not train_infos:
        raise make_no_train_split_error(params)
    preprocessing = choose_preprocessing(train_infos, params, _has_image_files(manifest))
    load_preprocessing = _disable_min_peak_check(preprocessing, train_infos)
    intensity_errors = _find_intensity_errors(active_images, load_preprocessing)
    splits = _partition_by_split(
        [image for image in active_images if image.sample.id not in intensity_errors], reader
    )
    review_metadata = build_review_metadata(
        [image for image in all_images if image.sample.id not in intensity_errors], reader
    )
    dataset = DatasetInfo(
        task=reader.name,
        classes=reader.classes,
        preprocessing=preprocessing,
        safe_augmentations=manifest.safe_augmentations,
        pixel_table=manifest.is_pixel_table,
        public=manifest.is_public,
        generated_splits=_list_generated_splits(manifest, splits),
        grouped=any(sample.group for sample in manifest.labeled_samples),
    )
    return DatasetPlan(
        dataset, reader, splits, review_metadata, load_preprocessing, intensity_errors
    )


def _has_image_files(manifest: Manifest) -> bool:
    return any(isinstance(sample.image, str) for sample in manifest.labeled_samples)


def _assign_groups_and_splits(
    scanned_samples: ScannedSamples,
    annotated: AnnotatedManifest,
    reader: LabelReader,
    params: DataParams,
) -> list[AssignedSample]:
    def compute_strata(samples: list[Sample]) -> list[int]:
        targets = reader.encode_labels(sample.label_values for sample in samples)
        return list(reader.compute_strata(targets).tolist())

    # `reader` does not have a class whose images were all dropped.
    scanned_samples = [
        (sample, info) for sample, info in scanned_samples if reader.can_score(sample.label_values)
    ]
    label_states = [annotated.get_label_state(sample) for sample, _ in scanned_samples]
    group_ids = assign_group_ids(scanned_samples, compute_strata)
    return assign_splits(scanned_samples, group_ids, label_states, reader, params)


def _disable_min_peak_check(
    preprocessing: Preprocessing, train_infos: list[ImageInfo]
) -> Preprocessing:
    """Accept dark images if train has high-bit-depth ones: they are hard cases, not mis-scaled."""
    if any(info.intensity_stats for info in train_infos):
        window = replace(preprocessing.intensity_window, min_peak=-np.inf)
        return replace(preprocessing, intensity_window=window)
    return preprocessing


def _find_intensity_errors(
    images: list[AssignedSample], preprocessing: Preprocessing
) -> dict[str, str]:
    """Return, by sample id, the error for each image that the intensity window rejects."""
    errors = {}
    for image in images:
        try:
            if image.image_info.intensity_stats:
                preprocessing.intensity_window.resolve_levels(image.image_info.intensity_stats)
        except ValueError as error:
            errors[image.sample.id] = str(error)
    return errors


def _partition_by_split(images: list[AssignedSample], reader: LabelReader) -> dict[str, SplitData]:
    splits = {}
    for split in SPLITS:
        split_images = [image for image in images if image.split == split]
        targets = reader.encode_labels(image.sample.label_values for image in split_images)
        splits[split] = SplitData(split_images, targets)
    return splits


def _list_generated_splits(manifest: Manifest, splits: dict[str, SplitData]) -> tuple[str, ...]:
    """Return the non-empty held-out splits that the source does not define."""
    candidates = [split for split in HELD_OUT_SPLITS if split not in manifest.source_splits]
    return tuple(split for split in candidates if splits[split].samples)
