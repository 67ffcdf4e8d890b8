"""The calibration and scoring interface that every task implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from steadfit.runtime.errors import SteadfitError, format_list, format_sample
from steadfit.runtime.postprocess import Calibration, Postprocessor, format_number
from steadfit.tasks.intervals import compute_log_scale_interval
from steadfit.tasks.metric import Metric

MIN_LABEL_ERROR_SCORE = 0.9  # for the audit to report a class or tag label
# An error that occurs on a larger fraction of a class is attributed to the model, not the label.
MAX_CONFUSION_RATE = 0.2

# The gap between a linear probe's negative and positive targets, at which the calibrated
# temperature is near 1.
PROBE_LOGIT_RANGE = 8

# The mean and standard deviation of the targets. A head outputs standardized values.
TargetScale = tuple[float, float]
IDENTITY_SCALE: TargetScale = 0, 1
# `GraphBuilder.add_node`: (operator, *inputs, name=..., **attributes) -> the output's name.
AddOnnxNode = Callable[..., str]


@dataclass(frozen=True)
class PredictionArrays:
    """A model's predictions for scoring and the audit, with one row per image."""

    labels: np.ndarray
    predicted: np.ndarray
    most_probable: np.ndarray  # the prediction without miss_cost
    is_correct: np.ndarray  # for regression: the label is inside the prediction interval
    confidence: np.ndarray  # the probability that the prediction is correct
    label_probability: np.ndarray  # the probability of the labeled class, or of each tag
    label_error_score: np.ndarray  # how strongly the model disagrees with the label
    error_confidence: np.ndarray  # the sort key of the model's errors
    heatmap_output_index: np.ndarray  # the output that a heatmap should explain


class CostMetrics(NamedTuple):
    """The mean cost per image under miss_cost, with its 95% interval and a baseline."""

    cost: float
    cost_low: float
    cost_high: float
    constant_cost: float  # of the best constant prediction


class LabelIssueMask(NamedTuple):
    """The result of `Task.detect_label_issues`."""

    is_issue: np.ndarray  # per image: a person should review the label
    unchecked_classes: list[str]  # classes or tags on which the model is too inaccurate to check


@dataclass(frozen=True, kw_only=True)
class Scores(ABC):
    """A task's metrics on a set of images. The field names are the stored metric keys."""

    images: int
    units: int  # the number of groups
    per_class: dict[str, Any]  # a dataclass for each class, tag or bin of values
    rare_classes: tuple[str, ...] = ()
    costs: CostMetrics | None = None

    # A field whose interval is in the fields with the suffixes `_low` and `_high`.
    primary_metric_name: ClassVar[str]
    # The fields that metrics/evaluate.json contains for a held-out split.
    tracked_metric_names: ClassVar[tuple[str, ...]]
    # The fields that it adds for test, such as the baseline's score.
    test_metric_names: ClassVar[tuple[str, ...]]

    def get_metrics(self, names: Iterable[str]) -> dict[str, float]:
        """Return the metrics `names`, omitting those that are undefined on these images."""
        metrics = {name: getattr(self, name) for name in names}
        return {name: value for name, value in metrics.items() if value is not None}

    @property
    def cost_metrics(self) -> dict[str, float]:
        return self.costs._asdict() if self.costs else {}

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The 95% interval of the primary metric."""
        name = self.primary_metric_name
        return getattr(self, f"{name}_low"), getattr(self, f"{name}_high")

    def widen_interval(self, factor: float, upper_bound: float) -> Self:
        """Return a copy with the primary interval `factor` times as wide, in [0, `upper_bound`]."""
        value = getattr(self, self.primary_metric_name)
        low, high = (value + factor * (bound - value) for bound in self.confidence_interval)
        bounds: dict[str, Any] = {
            f"{self.primary_metric_name}_low": max(low, 0),
            f"{self.primary_metric_name}_high": min(high, upper_bound),
        }
        return replace(self, **bounds)

    @property
    def sample_size_text(self) -> str:
        if self.units == self.images:
            return f"on {self.images:,} images"
        return f"on {self.images:,} images ({self.units:,} if duplicates and groups count once)"

    def format_summary_with_costs(self) -> str:
        if not self.costs:
            return self.format_summary()
        cost, low, high, constant_cost = (format_number(value, 3) for value in self.costs)
        return (
            f"{self.format_summary()}; cost {cost} per image ({low} to {high}), "
            f"against {constant_cost} for the best constant prediction"
        )

    @abstractmethod
    def format_summary(self) -> str:
        """Return one line with the main metrics and a baseline."""

    @abstractmethod
    def build_per_class_table(self) -> list[list[str]]:
        """Return `per_class` as rows of text, starting with a header."""

    @property
    @abstractmethod
    def is_better_than_baseline(self) -> bool:
        """Whether the model is significantly better than chance."""

    @property
    @abstractmethod
    def can_detect_label_issues(self) -> bool:
        """Whether the model is significantly above the baseline, and halfway from it to perfect."""


@dataclass(frozen=True)
class Task(ABC):
    """Calibrates a model's logits and scores its predictions, for one kind of label."""

    classes: tuple[str, ...]  # the name of each of the model's outputs
    calibration: Calibration = field(default_factory=dict)

    name: ClassVar[str]
    singular_noun: ClassVar[str]  # what messages call an output
    plural_noun: ClassVar[str]
    primary_metric_title: ClassVar[str]  # of `Scores.primary_metric_name`
    metric: ClassVar[Metric]  # what `compute_per_image_metric` returns
    # The mean of one class's values from `iter_per_class_correctness`.
    per_class_metric_name: ClassVar[str | None] = None
    # The macro average of that metric, if the task reports one.
    balanced_metric_name: ClassVar[str | None] = None

    loss_names: ClassVar[tuple[str, ...]]  # the built-in values of `loss`, with the default first
    unused_params: ClassVar[Mapping[str, str]] = {}  # each param that has no effect, and why
    has_closed_form_linear: ClassVar[bool] = False  # `model: linear` returns the exact solution
    # The range of `encode_probe_targets`, in units of which a linear probe reports its error.
    probe_target_range: ClassVar[float] = PROBE_LOGIT_RANGE

    @staticmethod
    def compute_target_scale(train_targets: np.ndarray) -> TargetScale:
        """Return the scale by which training standardizes `train_targets`."""
        return IDENTITY_SCALE

    @staticmethod
    def compute_heatmap_target(per_output: Any, output_index: int) -> Any:
        """Return the linear combination of outputs that the heatmap for `output_index` explains.

        `per_output` is an array or tensor with one row per output: logits, or a head's weights.
        """
        return per_output[output_index]

    @property
    @abstractmethod
    def postprocessor(self) -> Postprocessor:
        """The runtime's postprocessor, so that scored and deployed predictions are identical."""

    @abstractmethod
    def fit_calibration(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        group_ids: np.ndarray,
        train_targets: np.ndarray,
    ) -> Calibration:
        """Fit a calibration on held-out `logits`, `targets` and `group_ids`, which may be empty."""

    @abstractmethod
    def apply_activation(self, logits: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the calibrated outputs, as the exported model computes them, in chunks of rows."""

    @abstractmethod
    def add_onnx_activation(self, add_node: AddOnnxNode, logits_name: str) -> str:
        """Append the equivalent of `apply_activation` to a graph, and return its output's name."""

    @abstractmethod
    def build_prediction_arrays(
        self, outputs: Iterable[np.ndarray], targets: np.ndarray
    ) -> PredictionArrays:
        """Derive the predictions from `outputs`, the chunks that `apply_activation` yields."""

    @abstractmethod
    def compute_per_image_metric(self, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return `metric` for each image."""

    @abstractmethod
    def compute_mean_loss(
        self, logits: np.ndarray, targets: np.ndarray, target_scale: TargetScale
    ) -> float:
        """Return the default training loss of uncalibrated `logits`, without label smoothing."""

    @abstractmethod
    def encode_probe_targets(self, targets: np.ndarray, target_scale: TargetScale) -> np.ndarray:
        """Return the centered float32 values, images × outputs, that a linear probe regresses."""

    def compute_blend_losses(
        self, outputs: np.ndarray, targets: np.ndarray, target_scale: TargetScale
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the per-image loss that blended probes minimize, and its gradient in `outputs`."""
        probe_targets = self.encode_probe_targets(targets, target_scale)
        errors = outputs - probe_targets
        gradients = errors / probe_targets.var()
        return (gradients * errors).sum(1) / 2, gradients

    def iter_per_class_correctness(
        self, targets: np.ndarray, predicted: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield each class's or tag's name, its row indices, and whether each row is correct."""
        return iter(())

    def compute_scores(self, predictions: PredictionArrays, group_ids: np.ndarray) -> Scores:
        """Return the metrics, with intervals clustered by `group_ids`, and costs if configured."""
        scores = self._compute_task_scores(predictions, group_ids)
        if "miss_cost" not in self.calibration:
            return scores
        costs = self.compute_per_image_cost(predictions.labels, predictions.predicted)
        cost, low, high = compute_log_scale_interval(costs, group_ids)
        constant_cost = self.compute_baseline_cost(predictions.labels)
        return replace(scores, costs=CostMetrics(cost, low, high, constant_cost))

    @abstractmethod
    def _compute_task_scores(
        self, predictions: PredictionArrays, group_ids: np.ndarray
    ) -> Scores: ...

    @abstractmethod
    def detect_label_issues(self, predictions: PredictionArrays) -> LabelIssueMask:
        """Flag likely label errors, from the `predictions` for all images.

        Call this only if the held-out scores have `can_detect_label_issues`.
        """

    def compute_margins(self, logits: np.ndarray) -> np.ndarray | None:
        """Return each row's distance to the nearest decision boundary, or None if there is none."""
        return None

    @property
    def insignificant_tags(self) -> list[str]:
        """The tags that the model does not predict significantly better than chance."""
        return []

    def apply_costs(self, miss_cost: Mapping[str, float]) -> Self:
        """Return a task whose predictions minimize the expected cost under `miss_cost`."""
        if not miss_cost:
            return self
        if unknown_names := [name for name in miss_cost if name not in self.classes]:
            raise SteadfitError(
                f"miss_cost names {format_sample(unknown_names)}, but the {self.plural_noun} are:"
                f"{format_list(self.classes)}"
            )
        costs = [miss_cost.get(name, 1.0) for name in self.classes]
        return replace(self, calibration=self.calibration | {"miss_cost": costs})

    def remove_costs(self) -> Self:
        """Return a task without the costs, and without the thresholds derived from them."""
        if "miss_cost" not in self.calibration:
            return self
        remaining_keys = self.calibration.keys() - {"miss_cost", "threshold"}
        return replace(self, calibration={key: self.calibration[key] for key in remaining_keys})

    def compute_per_image_cost(self, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def compute_baseline_cost(self, targets: np.ndarray) -> float:
        """Return the mean cost of the best constant prediction."""
        raise NotImplementedError
