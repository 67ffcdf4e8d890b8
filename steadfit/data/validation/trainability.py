"""Validate that a manifest's labels are usable for training, and create their label reader."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.data.labels import (
    DEFAULT_TASK_NAME,
    LabelReader,
    detect_non_default_task,
    get_label_reader_type,
)
from steadfit.data.manifest import Label, Manifest, Sample
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.data.validation.checks import check_has_labels
from steadfit.runtime.errors import SteadfitError, format_list, format_sample
from steadfit.tasks import get_task_type


def validate_for_training(manifest: Manifest, params: DataParams) -> str:
    """Raise the label errors that would otherwise appear after decoding. Return a summary."""
    check_has_labels(manifest)
    samples = manifest.labeled_samples
    reader = create_label_reader(manifest, samples, params.task)
    split_sizes = Counter(sample.split or "train" for sample in samples)
    if not split_sizes["train"]:
        raise make_no_train_split_error(params)
    train_targets = reader.encode_labels(
        sample.label_values for sample in samples if sample.split not in HELD_OUT_SPLITS
    )
    reader.validate_train_targets(train_targets)
    if not split_sizes["test"] and np.bincount(reader.compute_strata(train_targets)).max() < 3:
        raise SteadfitError(
            "No three images have the same label, so a model cannot be evaluated. Check that the "
            "labels are not ids, or add more images."
        )
    held_out_text = "".join(
        f", {split_sizes[split]:,} in {split}" for split in HELD_OUT_SPLITS if split_sizes[split]
    )
    return f"{reader.postprocessor.describe_outputs()}, on {len(samples):,} images{held_out_text}"


def validate_for_review(manifest: Manifest, params: DataParams) -> str:
    """Like `validate_for_training`, but allow missing labels, which decisions may supply."""
    samples = manifest.labeled_samples
    if samples and params.task == "auto" and not manifest.has_categorical_labels:
        _check_labels_are_classes(manifest, samples)
    validate_labels(get_label_reader_type(params.task), samples)
    return f"{len(samples):,} labeled and {len(manifest.unlabeled_samples):,} unlabeled images"


def create_label_reader(manifest: Manifest, samples: Sequence[Sample], task: str) -> LabelReader:
    """Create the reader for `task` (data.task). `auto` means `class`, if the labels suit that."""
    if task == "auto" and not manifest.has_categorical_labels:
        _check_labels_are_classes(manifest, samples)
    reader_type = get_label_reader_type(task)
    return reader_type.from_labels(validate_labels(reader_type, samples), manifest.class_order)


def validate_labels(reader_type: type[LabelReader], samples: Sequence[Sample]) -> dict[Label, str]:
    """Raise if any label is invalid. Return each distinct label with its first location."""
    locations: dict[Label, str] = {}
    for sample in samples:
        locations.setdefault(sample.label_values, sample.source_location or sample.id)
    errors = {label: reader_type.get_validation_error(label) for label in locations}
    error_lines = [
        f"{sample.display_location} {errors[sample.label_values]}"
        for sample in samples
        if errors[sample.label_values]
    ]
    if error_lines:
        fixes = list(map(_suggest_task, reader_type.suggest_other_tasks(locations)))
        raise AmbiguousSourceError(f"Fix these labels:{format_list(error_lines, 100)}", fixes)
    return locations


def make_no_train_split_error(params: DataParams) -> SteadfitError:
    return SteadfitError(f"{params.source} has no train split: only val or test images.")


def _check_labels_are_classes(manifest: Manifest, samples: Sequence[Sample]) -> None:
    """Raise if the labels of `samples` look like tags or numbers."""
    label_counts = Counter(sample.label_values for sample in samples)
    detected_task = detect_non_default_task(label_counts)
    if detected_task:
        longest_labels = sorted(label_counts, key=lambda label: -len(str(label)))
        examples = format_sample([repr(";".join(label)) for label in longest_labels])
        raise AmbiguousSourceError(
            f"The labels from {manifest.label_provenance} look like "
            f"{get_task_type(detected_task).plural_noun} ({examples}). Set data.task.",
            [_suggest_task(detected_task), _suggest_task(DEFAULT_TASK_NAME)],
        )


def _suggest_task(task_name: str) -> SuggestedFix:
    return SuggestedFix(f"as {get_task_type(task_name).plural_noun}", {"task": task_name})
