"""Warnings about how far the scores can be trusted. evaluate and the report both show them."""

from collections.abc import Callable

import numpy as np

from steadfit.evaluation.results import EvaluationResults
from steadfit.runtime.errors import format_sample
from steadfit.tasks.classification import MIN_GROUPS_PER_CLASS

# If this fraction of the images have a near duplicate, more are likely to be undetected.
NEAR_DUPLICATE_WARNING_FRACTION = 0.25


def collect_warnings(results: EvaluationResults) -> list[str]:
    """Return the message of each check that `results` fails."""
    return [message for check in _CHECKS if (message := check(results))]


def _check_held_out_splits(results: EvaluationResults) -> str | None:
    if not results.held_out:
        return (
            "The model was trained on every image, so its score says nothing about new ones. Add "
            "images, or raise data.val_fraction."
        )
    if not results.selection_split:
        return "There is no val split, so the predictions are not calibrated."
    return None


def _check_against_baseline(results: EvaluationResults) -> str | None:
    if not results.held_out or results.primary_result.scores.is_better_than_baseline:
        return None
    image_count = len(results.primary_result.index)
    return (
        f"On {image_count:,} {results.primary_split} images, the model is not significantly better "
        "than chance. Check that the labels match their images (plots/samples.png), or add images."
    )


def _check_label_changes(results: EvaluationResults) -> str | None:
    original = results.score_original_labels(results.primary_split) if results.held_out else None
    if original is None:
        return None
    metric = results.task.metric
    counts_dropped = original.dropped_count and metric.is_ratio
    qualifier = ", with the dropped images as errors" if counts_dropped else ""
    return (
        f"Of the {results.primary_split} images, you relabeled {original.relabeled_count:,} and "
        f"dropped {original.dropped_count:,}. Fixing only the labels that a model disputes "
        f"inflates its score. On the original labels{qualifier}, the {metric.title} is "
        f"{metric.format_value(original.score)}."
    )


def _check_train_only_images(results: EvaluationResults) -> str | None:
    image_count = len(results.review_metadata.train_only_rows)
    if not image_count:
        return None
    return (
        f"{image_count:,} labeled images were not sampled at random. They are used for training, "
        "and do not count in the held-out scores."
    )


def _check_near_duplicates(results: EvaluationResults) -> str | None:
    if results.dataset.grouped:
        return None
    splits = [split for name, split in results.split_data.items() if name != "test"]
    keys = np.concatenate([split.keys for split in splits])
    group_ids = np.concatenate([split.group_ids for split in splits])
    _, distinct_rows = np.unique(keys, return_index=True)  # exact duplicates do not count
    _, group_sizes = np.unique(group_ids[distinct_rows], return_counts=True)
    fraction = group_sizes[group_sizes > 1].sum() / len(distinct_rows)
    if fraction < NEAR_DUPLICATE_WARNING_FRACTION:
        return None
    return (
        f"The images seem to come in groups: {fraction:.0%} have a near duplicate, such as another "
        "shot of the same object. Those count once. Undetected ones inflate the scores, so define "
        "the groups: put a column such as `part` or `patient` in a label table, and run "
        "`dvc exp run -S data.group=part`. A pattern on the path works too (docs/data.md)."
    )


def _check_tag_significance(results: EvaluationResults) -> str | None:
    tags = results.task.insignificant_tags
    if not tags:
        return None
    message = f"The model does not detect these tags better than chance: {', '.join(tags)}."
    if "miss_cost" in results.task.calibration:
        return message
    return f"{message} Each is predicted only about as often as it occurs."


def _check_rare_classes(results: EvaluationResults) -> str | None:
    rare_classes = results.primary_result.scores.rare_classes
    if not rare_classes:
        return None
    return (
        f"Too rare to score, with under {MIN_GROUPS_PER_CLASS} distinct images in "
        f"{results.primary_split}: {len(rare_classes)} of {len(results.task.classes)} "
        f"{results.task.plural_noun} ({format_sample(rare_classes)})."
    )


def _check_distribution_shift(results: EvaluationResults) -> str | None:
    if not results.is_worse_than_crossval("test"):
        return None
    return "test is clearly worse than crossval: its images may come from another distribution."


_CHECKS: tuple[Callable[[EvaluationResults], str | None], ...] = (
    _check_held_out_splits,
    _check_against_baseline,
    _check_label_changes,
    _check_train_only_images,
    _check_near_duplicates,
    _check_tag_significance,
    _check_rare_classes,
    _check_distribution_shift,
)
