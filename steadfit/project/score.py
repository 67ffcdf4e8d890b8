"""`steadfit score`: evaluate an exported model on new labeled images."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from tabulate import tabulate

from steadfit.core.params import DataParams
from steadfit.core.processes import count_physical_cores
from steadfit.core.progress import tqdm
from steadfit.data.decoding import ImageDecoder
from steadfit.data.groups import compute_group_ids
from steadfit.data.labels import LabelReader, get_label_reader_type
from steadfit.data.labels.cleaning import merge_duplicate_labels
from steadfit.data.manifest import Label, Manifest, Sample
from steadfit.data.scan import ImageInfo, scan_images
from steadfit.data.sources import open_source
from steadfit.data.validation.checks import check_has_labels
from steadfit.data.validation.trainability import validate_labels
from steadfit.runtime.errors import SteadfitError, format_list, format_sample, pluralize
from steadfit.runtime.images.decoding import UnreadableImage
from steadfit.runtime.postprocess import format_number
from steadfit.runtime.predictor import Predictor
from steadfit.tasks import get_task_type
from steadfit.tasks.base import Scores


@dataclass(frozen=True)
class ScoreResult:
    """A model's scores on a source, and the images that they exclude."""

    scores: Scores
    read_errors: list[str]
    unknown_label_image_count: int  # images with a class or tag that the model does not have
    warnings: list[str]

    def to_metrics(self) -> dict[str, float]:
        """Return the values that `--json` prints."""
        scores = self.scores
        metrics = scores.get_metrics(
            ("images", "units", *scores.tracked_metric_names, *scores.test_metric_names)
        )
        excluded_counts = {
            "unreadable": len(self.read_errors),
            "new_labels": self.unknown_label_image_count,
        }
        return metrics | scores.cost_metrics | excluded_counts

    def __str__(self) -> str:
        scores = self.scores
        header, *rows = scores.build_per_class_table()
        table = tabulate(rows, header, disable_numparse=True)
        names = [
            name for name in scores.tracked_metric_names if not name.endswith(("_low", "_high"))
        ]
        secondary_metrics = "; ".join(
            f"{name} {format_number(value)}"
            for name, value in scores.get_metrics(names[1:]).items()
        )
        summary = scores.format_summary_with_costs()
        return "\n".join([table, "", summary, secondary_metrics, *self.warnings])

    def check_metric_bounds(
        self, metric_name: str | None, minimum: float | None, maximum: float | None
    ) -> None:
        """Raise if the metric is outside the bounds. `metric_name` defaults to the primary one."""
        metrics = self.to_metrics()
        metric_name = metric_name or self.scores.primary_metric_name
        if metric_name not in metrics:
            raise SteadfitError(
                f"Unknown --metric '{metric_name}'. Choose from: {', '.join(metrics)}."
            )
        value = metrics[metric_name]
        if minimum is not None and value < minimum:
            raise SteadfitError(f"{metric_name} is {value:.4f}, below the minimum of {minimum:g}.")
        if maximum is not None and value > maximum:
            raise SteadfitError(f"{metric_name} is {value:.4f}, above the maximum of {maximum:g}.")


def score_source(predictor: Predictor, params: DataParams, command: str = "") -> ScoreResult:
    """Score `predictor` on `params.source`, or on its held-out split if it has one.

    `command` is the user's command line, which error messages repeat with suggested overrides.
    """
    label_reader = get_label_reader_type(predictor.card.task)(predictor.classes)
    task = get_task_type(predictor.card.task)(
        predictor.classes, predictor.postprocessor.calibration
    )

    if params.task == "auto":  # the model determines the task
        params = params.model_copy(update={"task": label_reader.name})

    def validate_manifest(manifest: Manifest, _: DataParams) -> str:
        check_has_labels(manifest)
        samples = _select_held_out_samples(manifest.labeled_samples)
        labels = validate_labels(type(label_reader), samples)
        label_reader.validate_new_labels(labels)
        _check_has_known_labels(label_reader, labels)
        return f"{len(samples):,} images to score"

    with open_source(params, validate_manifest, command) as manifest:
        samples = _select_held_out_samples(manifest.labeled_samples)
        warnings = manifest.describe_omissions()
        if len(samples) < len(manifest.labeled_samples):
            warnings.append(f"The source has splits; only {samples[0].split} is scored.")
        unknown_image_count, unknown_classes = _find_unknown_labels(label_reader, samples)
        if unknown_image_count:
            warnings.append(
                f"{pluralize(unknown_image_count, 'image')} had {task.plural_noun} that the model "
                f"does not have ({format_sample(unknown_classes)}). Those {task.plural_noun} are "
                "not scored."
            )
        samples = [sample for sample in samples if label_reader.can_score(sample.label_values)]
        images, scan_errors = scan_images(samples, ImageDecoder(count_physical_cores()))
        images = merge_duplicate_labels(images, manifest, label_reader.name)
        images, outputs, predict_errors = _predict_images(predictor, images)
    read_errors = [f"{name}: {reason}" for name, reason in (scan_errors | predict_errors).items()]
    if not images:
        raise SteadfitError(f"{params.source} has no readable image.{format_list(read_errors)}")
    targets = label_reader.encode_labels(sample.label_values for sample, _ in images)
    strata = label_reader.compute_strata(targets).tolist()
    group_ids = np.array(compute_group_ids(images, strata), np.uint64)
    scores = task.compute_scores(task.build_prediction_arrays(outputs, targets), group_ids)
    return ScoreResult(scores, read_errors, unknown_image_count, warnings)


def _select_held_out_samples(samples: list[Sample]) -> list[Sample]:
    """Return the test split, or else the val split, or else all `samples`."""
    test_samples = [sample for sample in samples if sample.split == "test"]
    val_samples = [sample for sample in samples if sample.split == "val"]
    return test_samples or val_samples or samples


def _find_unknown_labels(label_reader: LabelReader, samples: list[Sample]) -> tuple[int, list[str]]:
    """Return the number of images with a class or tag that the model lacks, and those names."""
    unknown_by_label = {
        label: label_reader.find_unknown_classes(label)
        for label in {sample.label_values for sample in samples}
    }
    unknown_classes = {name for names in unknown_by_label.values() for name in names}
    image_count = sum(bool(unknown_by_label[sample.label_values]) for sample in samples)
    return image_count, sorted(unknown_classes)


def _check_has_known_labels(label_reader: LabelReader, labels: Collection[Label]) -> None:
    """Raise if the model has none of `labels`: the source is misparsed, or for another model."""
    unknown_classes = sorted(
        {name for label in labels for name in label_reader.find_unknown_classes(label)}
    )
    targets = label_reader.encode_labels(filter(label_reader.can_score, labels))
    classes = label_reader.classes
    if unknown_classes and len(label_reader.find_missing_classes(targets)) == len(classes):
        raise SteadfitError(
            f"The model has none of the source's labels ({format_sample(unknown_classes)}). It has:"
            f"{format_list(classes)}"
        )


def _predict_images(
    predictor: Predictor, images: list[tuple[Sample, ImageInfo]]
) -> tuple[list[tuple[Sample, ImageInfo]], list[np.ndarray], dict[str, str]]:
    """Return the readable `images`, their model outputs, and the others' errors by sample id."""
    preprocessing = predictor.card.preprocessing
    results = predictor.predict_many(
        image_info.get_decode_input(preprocessing, sample) for sample, image_info in images
    )
    progress = tqdm(images, disable=None, leave=False)
    readable_images, outputs, errors = [], [], {}
    for (sample, image_info), result in zip(progress, results, strict=True):
        if isinstance(result, UnreadableImage):
            errors[sample.id] = result.reason
        else:
            readable_images.append((sample, image_info))
            outputs.append(result.outputs[None])
    return readable_images, outputs, errors
