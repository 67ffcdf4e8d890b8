"""Multilabel classification: any number of tags per image, with one threshold per tag."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Self

import numpy as np

from steadfit.runtime.postprocess import Calibration, MultilabelPostprocessor
from steadfit.tasks.base import (
    MAX_CONFUSION_RATE,
    MIN_LABEL_ERROR_SCORE,
    PROBE_LOGIT_RANGE,
    AddOnnxNode,
    LabelIssueMask,
    PredictionArrays,
    Scores,
    TargetScale,
    Task,
)
from steadfit.tasks.calibration import (
    compute_reliability_bins,
    fit_platt_scaling,
    sigmoid,
    split_into_chunks,
)
from steadfit.tasks.classification import MIN_GROUPS_PER_CLASS, ClassScore, build_class_table
from steadfit.tasks.intervals import compute_bounded_interval
from steadfit.tasks.metric import F1


@dataclass(frozen=True)
class TagScore(ClassScore):
    """The metrics of one tag. The field names are stored as CSV columns."""

    average_precision: float
    found: int  # true positives
    missed: int  # false negatives
    false_alarms: int  # false positives


@dataclass(frozen=True, kw_only=True)
class MultilabelScores(Scores):
    macro_f1: float
    macro_f1_low: float
    macro_f1_high: float
    mean_ap: float
    mean_ap_low: float
    mean_ap_high: float
    exact_match: float  # the fraction of images whose tags are all correct
    every_tag_f1: float  # the macro F1 of the baseline that always predicts every tag
    loss: float
    ece: float
    baseline_mean_ap: float  # the expected mean average precision of a random ranking

    primary_metric_name = "macro_f1"
    test_metric_names = "every_tag_f1", "ece"
    tracked_metric_names = (
        *("macro_f1", "macro_f1_low", "macro_f1_high"),
        *("mean_ap", "mean_ap_low", "mean_ap_high", "exact_match", "loss"),
    )

    def format_summary(self) -> str:
        return (
            f"macro F1 {self.macro_f1:.3f} (95% interval {self.macro_f1_low:.3f} to "
            f"{self.macro_f1_high:.3f}) {self.sample_size_text}; mean average precision "
            f"{self.mean_ap:.3f} ({self.mean_ap_low:.3f} to {self.mean_ap_high:.3f}); "
            f"all-tags baseline macro F1 {self.every_tag_f1:.3f}"
        )

    def build_per_class_table(self) -> list[list[str]]:
        return build_class_table("tag", self.per_class)

    @property
    def is_better_than_baseline(self) -> bool:
        return self.mean_ap_low > self.baseline_mean_ap

    @property
    def can_detect_label_issues(self) -> bool:
        baseline_f1 = self.every_tag_f1
        return self.macro_f1 >= (1 + baseline_f1) / 2 and self.macro_f1_low > baseline_f1


class MultilabelTask(Task):
    """Any number of tags per image, each calibrated by Platt scaling."""

    name = "tags"
    singular_noun = "tag"
    plural_noun = "tags"
    primary_metric_title = "macro F1"
    metric = F1
    per_class_metric_name = "accuracy"
    loss_names = ("cross_entropy",)

    @property
    def postprocessor(self) -> MultilabelPostprocessor:
        return MultilabelPostprocessor(self.classes, self.calibration)

    def fit_calibration(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        group_ids: np.ndarray,
        train_targets: np.ndarray,
    ) -> Calibration:
        """Fit each tag's Platt scaling and threshold.

        A tag that is not predicted better than chance is thresholded to match its train prevalence.
        """
        slopes, biases = fit_platt_scaling(logits, targets)
        calibration = {"temperature": _round_values(1 / slopes), "bias": _round_values(biases)}
        if not len(targets):
            return calibration | {"threshold": [0.5] * len(self.classes)}
        calibrated_task = replace(self, calibration=calibration)
        outputs = np.concatenate(list(calibrated_task.apply_activation(logits)))

        thresholds, is_significant = [], []
        columns = zip(outputs.T, targets.T, train_targets.mean(0), strict=True)
        for probabilities, labels, prevalence in columns:
            is_significant.append(_is_auroc_significant(probabilities, labels, group_ids))
            if is_significant[-1]:
                # For calibrated probabilities, the optimal threshold is half of the maximum F1
                # (Lipton et al. 2014). That has less variance than the empirical optimum.
                thresholds.append(_compute_best_f1(probabilities, labels) / 2)
            else:
                thresholds.append(_compute_prevalence_threshold(prevalence, probabilities))
        return calibration | {"threshold": _round_values(thresholds), "proven": is_significant}

    @property
    def insignificant_tags(self) -> list[str]:
        flags = self.calibration.get("proven", [True] * len(self.classes))
        pairs = zip(self.classes, flags, strict=True)
        return [tag for tag, is_significant in pairs if not is_significant]

    def apply_activation(self, logits: np.ndarray) -> Iterator[np.ndarray]:
        temperature = np.asarray(self.calibration.get("temperature", 1), np.float32)
        bias = np.asarray(self.calibration.get("bias", 0), np.float32)
        return (sigmoid(chunk / temperature + bias) for chunk in split_into_chunks(logits))

    def add_onnx_activation(self, add_node: AddOnnxNode, logits_name: str) -> str:
        scaled = add_node("Div", logits_name, np.float32(self.calibration["temperature"]))
        shifted = add_node("Add", scaled, np.float32(self.calibration.get("bias", 0)))
        return add_node("Sigmoid", shifted, name="probabilities")

    def build_prediction_arrays(
        self, outputs: Iterable[np.ndarray], targets: np.ndarray
    ) -> PredictionArrays:
        probabilities = np.concatenate(list(outputs))
        predicted, confidence = self.postprocessor.select_tags(probabilities)
        residuals = np.abs(probabilities - targets)
        error_residuals = np.where(predicted == targets, 0, residuals)
        return PredictionArrays(
            labels=targets,
            predicted=predicted,
            most_probable=np.where(residuals >= MIN_LABEL_ERROR_SCORE, ~targets, targets),
            is_correct=(predicted == targets).all(1),
            confidence=confidence,
            label_probability=probabilities,
            label_error_score=residuals.max(1).astype(np.float64),
            error_confidence=error_residuals.max(1),
            heatmap_output_index=error_residuals.argmax(1),
        )

    def compute_per_image_metric(self, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return each image's F1, which is 1 if it has no true and no predicted tags."""
        tag_counts = targets.sum(1) + predicted.sum(1)
        f1 = 2 * (targets & predicted).sum(1) / tag_counts.clip(1)
        return np.asarray(np.where(tag_counts, f1, 1))

    def compute_mean_loss(
        self, logits: np.ndarray, targets: np.ndarray, target_scale: TargetScale
    ) -> float:
        return float((np.logaddexp(0, logits) - logits * targets).mean())

    def encode_probe_targets(self, targets: np.ndarray, target_scale: TargetScale) -> np.ndarray:
        return np.asarray(PROBE_LOGIT_RANGE * (targets - 0.5), np.float32)

    def iter_per_class_correctness(
        self, targets: np.ndarray, predicted: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for name, is_correct in zip(self.classes, (targets == predicted).T, strict=True):
            yield name, np.arange(len(targets)), is_correct

    def _compute_task_scores(
        self, predictions: PredictionArrays, group_ids: np.ndarray
    ) -> MultilabelScores:
        return _compute_multilabel_scores(predictions, group_ids, self.classes)

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(logits).min(1))

    def detect_label_issues(self, predictions: PredictionArrays) -> LabelIssueMask:
        """Flag confident disagreements, unless the model often makes that error on that tag."""
        labels = predictions.labels
        is_error = (predictions.label_probability >= 0.5) != labels
        # For each image and tag: the other images with the same label, and the errors among them.
        other_image_counts = np.where(labels, labels.sum(0), (~labels).sum(0)) - 1
        false_negatives, false_positives = (is_error & labels).sum(0), (is_error & ~labels).sum(0)
        other_error_counts = np.where(labels, false_negatives, false_positives) - 1
        is_significant = ~np.isin(self.classes, self.insignificant_tags)
        can_check = (other_error_counts <= MAX_CONFUSION_RATE * other_image_counts) & is_significant

        disagrees = predictions.most_probable != labels
        unchecked = compress(self.classes, (disagrees & ~can_check).any(0))
        return LabelIssueMask((disagrees & can_check).any(1), list(unchecked))

    def apply_costs(self, miss_cost: Mapping[str, float]) -> Self:
        """Set thresholds for a false positive cost of 1 and false negative costs of `miss_cost`."""
        if not miss_cost:
            return self
        calibration = super().apply_costs(miss_cost).calibration
        thresholds = _round_values([1 / (1 + cost) for cost in calibration["miss_cost"]])
        return replace(self, calibration=calibration | {"threshold": thresholds})

    def compute_per_image_cost(self, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        miss_costs = (targets & ~predicted) * np.asarray(self.calibration["miss_cost"], np.float64)
        return np.asarray(miss_costs.sum(1) + (predicted & ~targets).sum(1))

    def compute_baseline_cost(self, targets: np.ndarray) -> float:
        prevalence = targets.mean(0)
        return float(np.minimum(prevalence * self.calibration["miss_cost"], 1 - prevalence).sum())


def _round_values(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def _is_auroc_significant(scores: np.ndarray, labels: np.ndarray, group_ids: np.ndarray) -> bool:
    """Return whether positives outscore negatives, by a one-sided Mann-Whitney U test at 1%."""
    positive_groups = len(np.unique(group_ids[labels]))
    negative_groups = len(np.unique(group_ids[~labels]))
    if min(positive_groups, negative_groups) < 3:
        return False
    positives, negatives = scores[labels], np.sort(scores[~labels])
    below_counts = np.searchsorted(negatives, positives)
    below_or_tied_counts = np.searchsorted(negatives, positives, "right")
    auroc = (below_counts + below_or_tied_counts).mean() / (2 * len(negatives))
    standard_error = math.sqrt(
        (positive_groups + negative_groups + 1) / (12 * positive_groups * negative_groups)
    )
    return bool(auroc > 0.5 + 2.33 * standard_error)


def _compute_best_f1(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the maximum F1 over all thresholds, or 1 if there are no positives."""
    if not labels.any():
        return 1.0
    _, predicted_counts, true_positives = _compute_threshold_counts(scores, labels)
    return float((2 * true_positives / (predicted_counts + true_positives[-1])).max())


def _compute_prevalence_threshold(prevalence: float, probabilities: np.ndarray) -> float:
    """Return the threshold that a fraction `prevalence` of the held-out `probabilities` reach."""
    rank = int(prevalence * (len(probabilities) + 1))
    descending = np.sort(probabilities)[::-1]
    threshold = float(descending[min(rank, len(probabilities) - 1)]) * 1.0001  # just above any ties
    # A quantile from fewer than 3 images is unreliable, so also require a probability of 0.5.
    return threshold if rank >= 3 else max(threshold, 0.5)


def _compute_threshold_counts(
    scores: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each image's dense rank, and the predicted and true positive counts at each rank."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    return ranks, np.bincount(ranks).cumsum(), np.bincount(ranks, labels).cumsum()


def _compute_multilabel_scores(
    predictions: PredictionArrays, group_ids: np.ndarray, tags: tuple[str, ...]
) -> MultilabelScores:
    """Compute the metrics, with intervals from each image's influence on them."""
    labels, probabilities = predictions.labels, predictions.label_probability
    image_count = len(group_ids)
    per_class, group_counts = {}, {}
    # As in scikit-learn, each mean is over the tags for which its metric is defined.
    f1_per_tag, ap_per_tag = [], []
    f1_influence, ap_influence = np.zeros((2, image_count))
    columns = zip(tags, labels.T, predictions.predicted.T, probabilities.T, strict=True)
    for tag, actual, predicted, tag_probabilities in columns:
        score = ClassScore.from_predictions(
            predicted[actual], group_ids[actual], int(predicted.sum())
        )
        group_counts[tag] = len(np.unique(group_ids[actual]))
        denominators = actual.astype(int) + predicted  # each image's term of F1's denominator
        if denominators.any():
            f1_per_tag.append((score.f1, group_counts[tag]))
            numerators = 2 * (actual & predicted)
            f1_influence += (numerators - score.f1 * denominators) / denominators.sum()
        average_precision = 0.0
        if actual.any():
            average_precision, influence = _compute_average_precision(tag_probabilities, actual)
            ap_per_tag.append((average_precision, group_counts[tag]))
            ap_influence += influence
        per_class[tag] = TagScore(
            **asdict(score),
            average_precision=average_precision,
            found=int((actual & predicted).sum()),
            missed=int((actual & ~predicted).sum()),
            false_alarms=int((~actual & predicted).sum()),
        )

    f1, f1_low, f1_high = _compute_macro_average(f1_per_tag, f1_influence, group_ids)
    ap, ap_low, ap_high = _compute_macro_average(ap_per_tag, ap_influence, group_ids)
    prevalence = labels.mean(0)[labels.any(0)]
    present_tag_count = max(len(prevalence), 1)
    # A random ranking's average precision exceeds the prevalence, because of its top ranks.
    mean_reciprocal_rank = (1 / np.arange(1, image_count + 1)).mean()
    baseline_ap = prevalence + (1 - prevalence) * mean_reciprocal_rank
    likelihoods = np.where(labels, probabilities, 1 - probabilities).clip(1e-30)
    reliability_bins = compute_reliability_bins(probabilities.ravel(), labels.ravel())
    return MultilabelScores(
        images=image_count,
        units=len(np.unique(group_ids)),
        per_class=per_class,
        rare_classes=tuple(tag for tag in tags if group_counts[tag] < MIN_GROUPS_PER_CLASS),
        macro_f1=f1,
        macro_f1_low=f1_low,
        macro_f1_high=f1_high,
        mean_ap=ap,
        mean_ap_low=ap_low,
        mean_ap_high=ap_high,
        exact_match=float(predictions.is_correct.mean()),
        every_tag_f1=float((2 * prevalence / (1 + prevalence)).sum() / present_tag_count),
        baseline_mean_ap=float(baseline_ap.sum() / present_tag_count),
        loss=float(-np.log(likelihoods).mean(dtype=np.float64)),
        ece=reliability_bins.expected_calibration_error,
    )


def _compute_average_precision(scores: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the average precision, and its derivative with respect to each image's weight."""
    ranks, predicted_counts, true_positives = _compute_threshold_counts(scores, labels)
    positive_count = true_positives[-1]
    precision = true_positives / predicted_counts
    new_positives = np.diff(true_positives, prepend=0)
    value = float((new_positives * precision).sum() / positive_count)
    # An image also enters the precision's numerator and denominator at every lower threshold.
    numerator_effect, denominator_effect = (
        (new_positives * term / predicted_counts)[::-1].cumsum()[::-1] for term in (1, precision)
    )
    positive_effect = labels * (precision[ranks] - value + numerator_effect[ranks])
    return value, (positive_effect - denominator_effect[ranks]) / positive_count


def _compute_macro_average(
    per_tag: list[tuple[float, int]], influence: np.ndarray, group_ids: np.ndarray
) -> tuple[float, float, float]:
    """Return (mean, low, high). `per_tag` has each tag's value and its count of positive groups."""
    if not per_tag:
        return 0.0, 0.0, 1.0
    values, group_counts = np.array(per_tag).T
    # One pseudo-error per tag keeps the variance of a rare tag without errors above 0.
    extra_variance = float((1 / (group_counts + 2) ** 2).sum()) / len(values) ** 2
    mean = float(values.mean())
    return mean, *compute_bounded_interval(mean, influence / len(values), group_ids, extra_variance)
