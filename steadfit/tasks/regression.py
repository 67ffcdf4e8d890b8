"""Regression of one value per image, with a 90% conformal prediction interval."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.postprocess import Calibration, RegressionPostprocessor, format_number
from steadfit.tasks.base import (
    AddOnnxNode,
    LabelIssueMask,
    PredictionArrays,
    Scores,
    TargetScale,
    Task,
)
from steadfit.tasks.intervals import compute_log_scale_interval
from steadfit.tasks.metric import MAE

BIN_COUNT = 8
TARGET_COVERAGE = 0.9


class ValueBins(NamedTuple):
    """Bins of target values, which replace classes in tables and figures.

    They have equal widths, or one value each if there are few. The outer two are unbounded.
    """

    names: list[str]
    edges: np.ndarray  # between adjacent bins

    @classmethod
    def from_values(cls, values: np.ndarray) -> "ValueBins":
        """Choose bins for `values`. Names are committed to git, so none reveals a unique value."""
        distinct, counts = np.unique(values.astype(np.float64), return_counts=True)
        if len(values) == 1:
            return cls(["all"], np.empty(0))
        if len(distinct) <= BIN_COUNT and counts.min(initial=2) > 1:
            return cls(_format_distinct_values(distinct), (distinct[1:] + distinct[:-1]) / 2)
        edges = _compute_round_edges(distinct[0], distinct[-1])
        names = [f"{low} to {high}" for low, high in pairwise(_format_distinct_values(edges))]
        return cls(names, edges[1:-1])

    def assign_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin index of each value."""
        return np.searchsorted(self.edges, values, side="right")

    def group_rows(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return the row indices in each bin, by bin name."""
        bin_indices = self.assign_bins(values)
        return {name: np.flatnonzero(bin_indices == index) for index, name in enumerate(self.names)}


def _format_distinct_values(values: np.ndarray) -> list[str]:
    """Format `values` with the fewest significant digits, at least 4, that keep them distinct."""
    for digits in range(4, 18):
        texts = [format_number(value, digits) for value in values]
        if len(set(texts)) == len(texts):
            break
    return texts


def _compute_round_edges(low: float, high: float) -> np.ndarray:
    """Return edges that span `low` to `high`, in steps of 1, 2 or 5 times a power of ten."""
    min_step = (high - low) / BIN_COUNT
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step


@dataclass(frozen=True)
class BinScore:
    """The metrics of one bin of target values. The field names are stored as CSV columns."""

    images: int
    mae: float
    bias: float  # predicted minus actual
    in_range: float


@dataclass(frozen=True, kw_only=True)
class RegressionScores(Scores):
    mae: float
    mae_low: float
    mae_high: float
    rmse: float
    rmse_low: float
    rmse_high: float
    in_range: float  # coverage: the fraction of labels inside their prediction interval
    median_mae: float  # of the baseline that always predicts train's median
    median_rmse: float
    margin: float | None  # the half-width of the prediction interval
    # R² is undefined if the labels have no variance.
    r2: float | None = None
    r2_low: float | None = None
    r2_high: float | None = None
    median_r2: float | None = None

    primary_metric_name = "mae"
    test_metric_names = "median_mae", "median_rmse", "median_r2"
    tracked_metric_names = (
        *("mae", "mae_low", "mae_high", "rmse", "rmse_low", "rmse_high"),
        *("r2", "r2_low", "r2_high", "in_range"),
    )

    def format_summary(self) -> str:
        clauses = [
            f"MAE {format_number(self.mae)} (95% interval {format_number(self.mae_low)} to "
            f"{format_number(self.mae_high)}) {self.sample_size_text}",
            f"RMSE {format_number(self.rmse)}",
            "no R², as all labels are equal"
            if self.r2 is None
            else f"R² {self.r2:.3f} ({self.r2_low:.3f} to {self.r2_high:.3f})",
            f"median baseline MAE {format_number(self.median_mae)}",
        ]
        if self.margin is not None:
            clauses.append(f"±{format_number(self.margin)} covers {self.in_range:.1%}")
        return "; ".join(clauses)

    def build_per_class_table(self) -> list[list[str]]:
        return [["actual", "images", "MAE", "bias", "in range"]] + [
            [
                name,
                str(score.images),
                format_number(score.mae),
                ("+" if score.bias >= 0 else "") + format_number(score.bias),
                f"{score.in_range:.1%}",
            ]
            for name, score in self.per_class.items()
        ]

    @property
    def is_better_than_baseline(self) -> bool:
        if self.r2_low is None:
            return self.mae_high < self.median_mae
        return self.r2_low > 0

    @property
    def can_detect_label_issues(self) -> bool:
        return self.r2 is not None and self.r2 >= 0.5 and self.is_better_than_baseline


class RegressionTask(Task):
    """One real value per image."""

    name = "number"
    singular_noun = "number"
    plural_noun = "numbers"
    primary_metric_title = "mean absolute error"
    metric = MAE
    loss_names = ("mse", "mae")
    unused_params = dict.fromkeys(("label_smoothing", "sampling"), "the target is a number")
    has_closed_form_linear = True
    probe_target_range = 1

    @staticmethod
    def compute_target_scale(train_targets: np.ndarray) -> TargetScale:
        return float(train_targets.mean()), float(train_targets.std()) or 1.0

    @property
    def postprocessor(self) -> RegressionPostprocessor:
        return RegressionPostprocessor(self.classes, self.calibration)

    def fit_calibration(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        group_ids: np.ndarray,
        train_targets: np.ndarray,
    ) -> Calibration:
        """Fit the margin by split conformal prediction. Groups, not images, are exchangeable."""
        calibration = {"median": float(np.median(train_targets))}
        if group_count := len(np.unique(group_ids)):
            residuals: np.ndarray = logits[:, 0] - targets
            errors = np.sort(np.abs(residuals))
            position = (group_count + 1) * TARGET_COVERAGE * len(errors) / group_count
            rank = math.ceil(round(position, 9))
            calibration["margin"] = float(errors[min(rank, len(errors)) - 1])
        return calibration

    def apply_activation(self, logits: np.ndarray) -> Iterator[np.ndarray]:
        yield logits

    def add_onnx_activation(self, add_node: AddOnnxNode, logits_name: str) -> str:
        return add_node("Identity", logits_name, name="value")

    def build_prediction_arrays(
        self, outputs: Iterable[np.ndarray], targets: np.ndarray
    ) -> PredictionArrays:
        predicted = np.concatenate(list(outputs))[:, 0]
        errors = self.compute_per_image_metric(targets, predicted)
        confidence = np.full(len(targets), TARGET_COVERAGE)
        return PredictionArrays(
            labels=targets,
            predicted=predicted,
            most_probable=predicted,
            is_correct=errors <= self.calibration.get("margin", 0),
            confidence=confidence,
            label_probability=confidence,
            label_error_score=errors,
            error_confidence=errors,
            heatmap_output_index=np.zeros(len(targets), np.int64),
        )

    def compute_per_image_metric(self, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(targets - predicted))

    def compute_mean_loss(
        self, logits: np.ndarray, targets: np.ndarray, target_scale: TargetScale
    ) -> float:
        _, target_std = target_scale
        return float(np.square((logits[:, 0] - targets) / target_std).mean())

    def encode_probe_targets(self, targets: np.ndarray, target_scale: TargetScale) -> np.ndarray:
        target_mean, target_std = target_scale
        return np.asarray((targets[:, None] - target_mean) / target_std, np.float32)

    def _compute_task_scores(
        self, predictions: PredictionArrays, group_ids: np.ndarray
    ) -> RegressionScores:
        median = self.calibration.get("median", np.median(predictions.labels))
        margin = self.calibration.get("margin")
        return _compute_regression_scores(predictions, group_ids, median, margin)

    def detect_label_issues(self, predictions: PredictionArrays) -> LabelIssueMask:
        """Flag errors above twice the margin, which is 3.3 standard deviations of normal noise."""
        margin = self.calibration.get("margin", math.inf)
        return LabelIssueMask(predictions.label_error_score > 2 * margin, [])

    def apply_costs(self, miss_cost: Mapping[str, float]) -> Self:
        if miss_cost:
            raise SteadfitError(
                "miss_cost does nothing, as the target is a number. Set it back to {}."
            )
        return self


def _compute_regression_scores(
    predictions: PredictionArrays, group_ids: np.ndarray, median: float, margin: float | None
) -> RegressionScores:
    labels = predictions.labels
    errors = predictions.predicted - labels
    per_bin = {
        name: BinScore(
            images=len(rows),
            mae=float(np.abs(errors[rows]).mean()),
            bias=float(errors[rows].mean()),
            in_range=float(predictions.is_correct[rows].mean()),
        )
        for name, rows in ValueBins.from_values(labels).group_rows(labels).items()
        if len(rows)
    }
    mae, mae_low, mae_high = compute_log_scale_interval(np.abs(errors), group_ids)
    rmse, rmse_low, rmse_high = map(math.sqrt, compute_log_scale_interval(errors**2, group_ids))
    baseline_errors = labels - median
    scores = RegressionScores(
        images=len(labels),
        units=len(np.unique(group_ids)),
        per_class=per_bin,
        mae=mae,
        mae_low=mae_low,
        mae_high=mae_high,
        rmse=rmse,
        rmse_low=rmse_low,
        rmse_high=rmse_high,
        in_range=float(predictions.is_correct.mean()),
        median_mae=float(np.abs(baseline_errors).mean()),
        median_rmse=math.sqrt((baseline_errors**2).mean()),
        margin=margin,
    )
    if labels.min() == labels.max():
        return scores
    squared_deviations = (labels - labels.mean()) ** 2
    unexplained, unexplained_low, unexplained_high = compute_log_scale_interval(
        errors**2, group_ids, denominators=squared_deviations
    )
    return replace(
        scores,
        r2=1 - unexplained,
        r2_low=1 - unexplained_high,
        r2_high=1 - unexplained_low,
        median_r2=float(1 - (baseline_errors**2).sum() / squared_deviations.sum()),
    )
