"""A linear probe fitted on the current labels, with its predictions for every image.

Each step is a function that a stage calls, so the estimate equals that of `dvc repro`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from steadfit.core.params import Params
from steadfit.data.manifest import Label
from steadfit.data.planning import DatasetPlan
from steadfit.evaluation.audit import can_audit_labels, find_label_issues
from steadfit.evaluation.results import EvaluationResults
from steadfit.formats.dataset import Split
from steadfit.formats.features import FeatureSet, merge_near_duplicate_groups
from steadfit.models.head import LinearHead, denormalize_outputs
from steadfit.models.normalization import resolve_normalization_method
from steadfit.models.registry import PRESET_PREFIX
from steadfit.models.selection import BackboneSpec, select_backbone
from steadfit.review.features import ReviewFeatures
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import ModelMetadata
from steadfit.runtime.postprocess import Prediction
from steadfit.tasks import get_task_type
from steadfit.training.config.resolve import resolve_training_config
from steadfit.training.config.schema import LinearProbeConfig, ResolutionContext
from steadfit.training.linear_probe.fit import fit_linear_probe
from steadfit.training.metadata import create_model_metadata

MIN_IMAGES_FOR_ESTIMATE = 5
# With more labels, the refit after an edit reuses the last penalty, to keep its latency low.
MAX_LABELS_FOR_IMMEDIATE_PENALTY_SEARCH = 1_000


class MetricEstimate(NamedTuple):
    """The cross-validated primary metric, with its 95% confidence interval `low` to `high`."""

    labeled_count: int
    scored_count: int  # the number of images that the metric is computed on
    value: float
    low: float
    high: float
    value_on_original_labels: float | None


@dataclass(frozen=True)
class ProbeSnapshot:
    """A fitted probe and its evaluation. Rows index the `ImageSet`."""

    metadata: ModelMetadata
    head: LinearHead
    results: EvaluationResults
    rows_by_split: dict[str, np.ndarray]  # for each split of `results`
    split_by_row: dict[int, str]  # for each labeled image, as extract would assign it
    logits: np.ndarray  # (images, outputs); out-of-fold for the training images
    ready_mask: np.ndarray  # the images that had features at fit time
    is_pipeline_model: bool  # False if `dvc repro` would train another model
    is_provisional: bool  # the penalty is an earlier fit's, and has yet to be searched for

    def predict_row(self, row: int) -> Prediction | None:
        """Return the prediction for `row`, or None if it had no features at fit time."""
        if not self.ready_mask[row]:
            return None
        [outputs] = self.results.task.apply_activation(self.logits[row : row + 1])
        return self.results.task.postprocessor.predict(outputs[0])

    def suggest_label(self, row: int) -> Label | None:
        """Return the prediction for `row` as a label. Round a value to 4 significant digits."""
        prediction = self.predict_row(row)
        if prediction is None:
            return None
        if prediction.value is not None:
            rounded_value = float(f"{prediction.value:.4g}")
            return (self.results.task.postprocessor.format_target(rounded_value),)
        return (prediction.label,) if prediction.tags is None else prediction.tags

    @cached_property
    def margins(self) -> np.ndarray | None:
        """Each image's logit distance to the nearest decision boundary. None for regression."""
        return self.results.task.compute_margins(self.logits)

    @cached_property
    def estimate(self) -> MetricEstimate | None:
        """The cross-validation estimate, or None if too few images can be scored."""
        result = self.results.held_out.get("crossval")
        if result is None or len(result.index) < MIN_IMAGES_FOR_ESTIMATE:
            return None
        scores = result.scores
        original_result = self.results.score_original_labels("crossval")
        low, high = scores.confidence_interval
        return MetricEstimate(
            labeled_count=len(self.split_by_row),
            scored_count=scores.images,
            value=getattr(scores, scores.primary_metric_name),
            low=low,
            high=high,
            value_on_original_labels=original_result.score if original_result else None,
        )

    @cached_property
    def label_error_scores(self) -> dict[int, float]:
        """The score of each likely label error, by row."""
        if not can_audit_labels(self.results):
            return {}
        issues, _ = find_label_issues(self.results)
        return {
            int(self.rows_by_split[issue.image.split][issue.image.row]): issue.score
            for issue in issues
        }


def fit_review_probe(
    plan: DatasetPlan, features: ReviewFeatures, params: Params, last_penalty: float | None = None
) -> ProbeSnapshot:
    """Do the work of train and evaluate on `plan`, whose images must all have `features`.

    With many labels, `last_penalty` replaces the search, and the result is provisional.
    """
    ready_mask, dataset = features.ready_mask.copy(), plan.dataset
    ids = {name: [image.sample.id for image in data.samples] for name, data in plan.splits.items()}
    rows_by_split = {name: features.find_rows(split_ids) for name, split_ids in ids.items()}
    splits = merge_near_duplicate_groups(
        [
            Split(**vars(plan.build_index(name)), name=name, images=np.empty(0), sha256="")
            for name in plan.splits
        ],
        features.find_transformed_duplicates(list(rows_by_split.values())),
    )
    train, val, _ = splits

    backbone = BackboneSpec(features.metadata.architecture, pretrained=True)
    context = ResolutionContext.from_splits(dataset, backbone, train, val, features.hardware)
    config = _resolve_probe_config(params, context)
    is_provisional = (
        config.penalty is None
        and last_penalty is not None
        and len(train) > MAX_LABELS_FOR_IMMEDIATE_PENALTY_SEARCH
    )
    if is_provisional:
        config = config.model_copy(update={"penalty": last_penalty})
    normalization = features.metadata.normalization
    metadata = create_model_metadata(config, backbone, dataset, normalization, train, val, {})
    train_set, val_set = (
        FeatureSet.from_index(split, features.values[rows_by_split[split.name]])
        for split in (train, val)
    )
    probe = fit_linear_probe(config, metadata, train_set, val_set)

    head, crossval_logits = probe.probe_fit.head, probe.probe_fit.crossval_logits
    logits = denormalize_outputs(head.compute_outputs(features.values), metadata.target_scale)
    logits_by_split = {name: logits[rows] for name, rows in rows_by_split.items()}
    if crossval_logits is not None:
        train_val_rows = np.concatenate([rows_by_split["train"], rows_by_split["val"]])
        logits[train_val_rows[: len(crossval_logits)]] = crossval_logits
        logits_by_split["crossval"] = crossval_logits
    results = EvaluationResults(
        dataset=dataset,
        task=get_task_type(dataset.task)(dataset.classes),
        split_data={split.name: split for split in splits if len(split)},
        logits=logits_by_split,
        ids=ids,
        review_metadata=plan.review_metadata,
    )
    # miss_cost may name a class that has no label yet.
    miss_cost = {name: cost for name, cost in params.miss_cost.items() if name in dataset.classes}
    return ProbeSnapshot(
        metadata=replace(probe.metadata, preprocessing=features.metadata.preprocessing),
        head=head,
        results=results.fit_calibration().apply_costs(miss_cost),
        rows_by_split=rows_by_split,
        split_by_row={row: name for name, rows in rows_by_split.items() for row in rows.tolist()},
        logits=logits,
        ready_mask=ready_mask,
        is_pipeline_model=plan.load_preprocessing == features.metadata.preprocessing
        and _is_pipeline_model(params, context),
        is_provisional=is_provisional,
    )


def _resolve_probe_config(params: Params, context: ResolutionContext) -> LinearProbeConfig:
    """Resolve the config of review's preset, from only those `params` that affect a probe."""
    probe_params = Params.model_validate(
        {
            "effort": context.backbone.name.removeprefix(PRESET_PREFIX),
            "seed": params.seed,
            "penalty": params.penalty,
        }
    )
    config = resolve_training_config(probe_params, context)
    assert isinstance(config, LinearProbeConfig)
    return config


def _is_pipeline_model(params: Params, context: ResolutionContext) -> bool:
    """Return whether `params` select the backbone in `context`, and only a linear probe on it."""
    if params.model != "auto":
        return False
    try:
        backbone = select_backbone(
            params,
            context.dataset,
            context.train_image_count,
            lambda: params.device not in ("auto", "cpu"),
        )
        if backbone != context.backbone:
            return False
        config = resolve_training_config(params, context)
    except SteadfitError:  # the stages report invalid params
        return False
    return (
        isinstance(config, LinearProbeConfig)
        and not config.head_optimization
        and resolve_normalization_method(params, backbone) == "pretrained"
    )
