"""Turn a manifest into the prepared dataset: scan, split, decode and save the images."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tabulate import tabulate

from steadfit.core.io import write_csv
from steadfit.core.params import DataParams
from steadfit.data.decisions import AnnotatedManifest, apply_decisions
from steadfit.data.decoding import ImageDecoder
from steadfit.data.labels import LabelReader
from steadfit.data.manifest import Manifest
from steadfit.data.planning import (
    DatasetPlan,
    ScannedSamples,
    SplitData,
    plan_dataset,
    sort_and_merge_samples,
)
from steadfit.data.scan import make_preprocessing_job, scan_images
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.data.splits import (
    AssignedSample,
)
from steadfit.data.validation.checks import check_no_cross_class_duplicates
from steadfit.data.validation.group_column import suggest_group_columns
from steadfit.formats.dataset import SPLITS, DatasetInfo, save_split
from steadfit.formats.decisions import Decisions
from steadfit.runtime.errors import SteadfitError, format_list, format_sample
from steadfit.runtime.images.decoding import UnreadableImage
from steadfit.runtime.images.preprocessing import Preprocessing


@dataclass(frozen=True)
class ExtractionResult:
    """The counts and notes that the extract stage reports."""

    dataset: DatasetInfo
    label_reader: LabelReader
    category_names: list[str]  # classes, tags, or value bins
    category_counts: dict[str, list[int]]  # by split, the image count of each category
    split_sizes: dict[str, int]
    unlabeled_count: int
    skip_reasons: dict[str, str]  # by sample id
    notes: tuple[str, ...]

    def format_summary(self) -> str:
        """Return the console output: a table of counts, the image format, and the notes."""
        rows = list(zip(self.category_names, *self.category_counts.values(), strict=True))
        rows.append(("total", *self.split_sizes.values()))
        lines = [
            tabulate(rows, ["", *self.category_counts], "plain", intfmt=",", disable_numparse=[0])
        ]
        height, width, channels = self.dataset.preprocessing.shape
        color_mode = "grayscale" if channels == 1 else "color"
        lines.append(f"Images are {height}×{width} (height×width), {color_mode}.")
        window = self.dataset.preprocessing.intensity_window
        if window.is_high_bit_depth:
            lines.append(f"Black is {window.black_level:g} and white is {window.white_level:g}.")
        if self.skip_reasons:
            lines.append(f"Skipped as unreadable:{_format_skip_reasons(self.skip_reasons, 20)}")
        return "\n".join([*lines, *self.notes])


def extract_dataset(
    manifest: Manifest,
    params: DataParams,
    output_directory: Path,
    decoder: ImageDecoder,
    decisions: Decisions | None = None,
) -> ExtractionResult:
    """Apply `decisions` to `manifest`, and write the prepared dataset to `output_directory`."""
    annotated = apply_decisions(manifest, decisions or Decisions(), params, decoder)
    manifest = annotated.manifest
    _validate_split_params(manifest, params)
    scanned_samples, decode_errors = _scan_labeled_samples(manifest, params, decoder)
    plan = plan_dataset(annotated, scanned_samples, params)
    skip_reasons = decode_errors | plan.intensity_errors
    _check_skipping_is_allowed(skip_reasons, params)
    _validate_splits(plan, params)

    for split in SPLITS:
        _decode_and_save_split(output_directory, split, plan, decoder)
    _write_csv_files(output_directory, plan.splits, skip_reasons, plan.label_reader)
    plan.review_metadata.save(output_directory)
    plan.dataset.save(output_directory)
    return _build_result(annotated, plan, skip_reasons)


def _validate_split_params(manifest: Manifest, params: DataParams) -> None:
    """Raise if a split fraction or data.split_seed is set but has no effect."""
    source_splits = manifest.source_splits
    unused_params = {
        f"{split}_fraction": f"the source defines the {split} split" for split in source_splits
    }
    generates_no_val = "val" in source_splits or params.val_fraction == 0
    generates_no_test = "test" in source_splits or params.test_fraction == 0
    if generates_no_val and generates_no_test:
        unused_params["split_seed"] = "no split is generated"
    params.validate_unused_params(unused_params, "data.")


def _scan_labeled_samples(
    manifest: Manifest, params: DataParams, decoder: ImageDecoder
) -> tuple[ScannedSamples, dict[str, str]]:
    """Return the readable labeled samples, and each unreadable one's error by id."""
    scanned_samples, decode_errors = scan_images(manifest.labeled_samples, decoder)
    if not scanned_samples:
        raise SteadfitError(
            f"{params.source} contains no readable image.{_format_skip_reasons(decode_errors, 20)}"
        )
    scanned_samples = sort_and_merge_samples(scanned_samples, manifest, params)
    if params.task == "auto" and not manifest.label_provenance.files:
        check_no_cross_class_duplicates(scanned_samples)
    return scanned_samples, decode_errors


def _check_skipping_is_allowed(skip_reasons: dict[str, str], params: DataParams) -> None:
    if skip_reasons and not params.skip_unreadable:
        raise SteadfitError(
            f"{len(skip_reasons):,} files in {params.source} cannot be read. Fix or remove them, "
            f"or set data.skip_unreadable=true:{_format_skip_reasons(skip_reasons, None)}"
        )


def _format_skip_reasons(skip_reasons: dict[str, str], max_lines: int | None) -> str:
    lines = [f"{sample_id}: {reason}" for sample_id, reason in sorted(skip_reasons.items())]
    return format_list(lines, max_lines)


def _validate_splits(plan: DatasetPlan, params: DataParams) -> None:
    """Raise if a model cannot be trained on train, or a requested test split is empty."""
    plan.label_reader.validate_train_targets(plan.splits["train"].targets)
    if params.test_fraction not in ("auto", 0) and not plan.splits["test"].samples:
        raise SteadfitError(
            f"data.test_fraction is {params.test_fraction}, but there are too few images or groups "
            "for a test split. A class needs three images that are not duplicates of each other, "
            "and groups with an image in common are merged. Set data.test_fraction=auto."
        )


def _decode_and_save_split(
    output_directory: Path, split: str, plan: DatasetPlan, decoder: ImageDecoder
) -> None:
    images = plan.splits[split].samples
    save_split(
        output_directory,
        split,
        _decode_images(images, plan.load_preprocessing, decoder, split),
        plan.load_preprocessing.shape,
        ids=[image.sample.id for image in images],
        index=plan.build_index(split),
    )


def _decode_images(
    images: list[AssignedSample],
    preprocessing: Preprocessing,
    decoder: ImageDecoder,
    progress_label: str,
) -> Iterator[np.ndarray]:
    inputs = [image.image_info.get_decode_input(preprocessing, image.sample) for image in images]
    results = decoder.map(make_preprocessing_job(preprocessing), inputs, progress_label)
    for image, result in zip(images, results, strict=True):
        if isinstance(result, UnreadableImage):
            raise SteadfitError(
                f"{image.sample.id} was readable during the scan, but now fails: {result.reason}"
            )
        yield result


def _write_csv_files(
    output_directory: Path,
    splits: dict[str, SplitData],
    skip_reasons: dict[str, str],
    reader: LabelReader,
) -> None:
    """Write manifest.csv and skipped.csv."""
    postprocessor = reader.postprocessor
    manifest_rows = (
        (image.sample.id, split, postprocessor.format_target(target))
        for split, split_data in splits.items()
        for image, target in zip(split_data.samples, split_data.targets, strict=True)
    )
    write_csv(output_directory / "manifest.csv", ("id", "split", "label"), manifest_rows)
    write_csv(output_directory / "skipped.csv", ("id", "reason"), sorted(skip_reasons.items()))


def _build_result(
    annotated: AnnotatedManifest, plan: DatasetPlan, skip_reasons: dict[str, str]
) -> ExtractionResult:
    reader, splits = plan.label_reader, plan.splits
    manifest, train_targets = annotated.manifest, splits["train"].targets
    category_rows = {
        split: reader.group_rows_by_category(split_data.targets, train_targets)
        for split, split_data in splits.items()
    }
    return ExtractionResult(
        plan.dataset,
        reader,
        category_names=list(category_rows["train"]),
        category_counts={
            split: list(map(len, rows_by_category.values()))
            for split, rows_by_category in category_rows.items()
        },
        split_sizes={split: len(split_data.samples) for split, split_data in splits.items()},
        unlabeled_count=len(manifest.unlabeled_samples),
        skip_reasons=skip_reasons,
        notes=(
            *_describe_provenance(manifest, plan),
            *annotated.notes,
            *manifest.describe_omissions(),
            *_describe_missing_classes(reader, splits),
            *_describe_groups(splits),
            *suggest_group_columns(manifest),
        ),
    )


def _describe_provenance(manifest: Manifest, plan: DatasetPlan) -> Iterator[str]:
    yield f"Labels come from {manifest.label_provenance}."
    source_splits = manifest.source_splits
    if source_splits:
        verb = "comes" if len(source_splits) == 1 else "come"
        provenance = format_sample(list(map(str, manifest.split_provenance)))
        yield f"{' and '.join(source_splits)} {verb} from {provenance}."
    generated_splits = plan.dataset.generated_splits
    if generated_splits:
        verb = "is" if len(generated_splits) == 1 else "are"
        yield f"{' and '.join(generated_splits)} {verb} split off from train by content hash."
    if not plan.splits["test"].samples:
        yield "There is no test split, so the estimate comes from cross-validation or val."


def _describe_missing_classes(reader: LabelReader, splits: dict[str, SplitData]) -> Iterator[str]:
    for split in HELD_OUT_SPLITS:
        images, targets = splits[split]
        missing_classes = reader.find_missing_classes(targets) if images else []
        if missing_classes:
            yield f"{split} has no image of {format_sample(missing_classes)}."


def _describe_groups(splits: dict[str, SplitData]) -> Iterator[str]:
    images = [image for split_data in splits.values() for image in split_data.samples]
    image_counts = Counter((image.group_id, image.split) for image in images)
    group_sizes = [count for count in image_counts.values() if count > 1]
    if group_sizes:
        yield (
            f"{sum(group_sizes):,} images form {len(group_sizes):,} groups of duplicates, near "
            f"duplicates or related images; the largest has {max(group_sizes):,}. Each group stays "
            "in one split, and counts once in confidence intervals."
        )
    group_splits = {(image.sample.group, image.split) for image in images if image.sample.group}
    split_counts = Counter(user_group for user_group, _ in group_splits)
    leaked_group_count = sum(count > 1 for count in split_counts.values())
    if leaked_group_count:
        yield (
            f"{leaked_group_count:,} data.group values occur in several of the source's splits. "
            "This leakage inflates the scores."
        )
