"""Single-label classification. Memory use is O(images + classes), never their product."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadfit.runtime.postprocess import Calibration, ClassificationPostprocessor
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
    fit_temperature,
    softmax,
    split_into_chunks,
)
from steadfit.tasks.intervals import compute_wilson_interval
from steadfit.tasks.metric import ACCURACY

# With fewer groups, even the interval of a perfect recall extends below 85%.
MIN_GROUPS_PER_CLASS = 20
_MIN_RECALL_TO_CHECK_LABELS = 0.25

ConfusionCounts = Counter[tuple[int, int]]  # image counts by (actual class, predicted class)


@dataclass(frozen=True)
class ClassScore:
    """The metrics of one class. The field names are stored as CSV columns."""

    images: int
    precision: float
    recall: float
    recall_low: float
    recall_high: float
    f1: float

    @classmethod
    def from_predictions(
        cls, is_recalled: np.ndarray, group_ids: np.ndarray, predicted_count: int
    ) -> "ClassScore":
        """Score one class. `is_recalled` and `group_ids` have a row for each image of that class.

        `predicted_count` is the number of images, of any class, that were predicted as it.
        """
        true_positives, image_count = int(is_recalled.sum()), len(is_recalled)
        precision = true_positives / max(predicted_count, 1)
        recall = true_positives / max(image_count, 1)
        f1 = 2 * true_positives / max(image_count + predicted_count, 1)
        recall_low, recall_high = compute_wilson_interval(is_recalled, group_ids)
        return cls(image_count, precision, recall, recall_low, recall_high, f1)


@dataclass(frozen=True, kw_only=True)
class ClassificationScores(Scores):
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    balanced_accuracy: float
    largest_class: float  # the accuracy of always predicting the majority class
    macro_f1: float
    loss: float
    ece: float
    confusion: ConfusionCounts
    is_above_chance: bool  # the most probable class depends significantly on the label

    primary_metric_name = "accuracy"
    test_metric_names = "largest_class", "ece"
    tracked_metric_names = (
        "accuracy",
        "accuracy_low",
        "accuracy_high",
        "balanced_accuracy",
        "loss",
        "macro_f1",
    )

    def format_summary(self) -> str:
        return (
            f"accuracy {self.accuracy:.2%} (95% interval {self.accuracy_low:.2%} to "
            f"{self.accuracy_high:.2%}) {self.sample_size_text}; balanced "
            f"{self.balanced_accuracy:.2%}; majority-class baseline {self.largest_class:.2%}"
        )

    def build_per_class_table(self) -> list[list[str]]:
        return build_class_table("class", self.per_class)

    @property
    def is_better_than_baseline(self) -> bool:
        return self.is_above_chance

    @property
    def can_detect_label_issues(self) -> bool:
        chance_accuracy = 1 / sum(score.images > 0 for score in self.per_class.values())
        return self.balanced_accuracy >= (1 + chance_accuracy) / 2 and self.is_above_chance

    def get_most_confused_pairs(self, limit: int) -> list[tuple[int, int]]:
        return find_most_confused_pairs(self.confusion, limit)


class ClassificationTask(Task):
    """One class per image, calibrated by temperature scaling."""

    name = "class"
    singular_noun = "class"
    plural_noun = "classes"
    primary_metric_title = "accuracy"
    metric = ACCURACY
    per_class_metric_name = "recall"
    balanced_metric_name = "balanced_accuracy"
    loss_names = ("cross_entropy", "mse")

    @staticmethod
    def compute_heatmap_target(per_output: Any, output_index: int) -> Any:
        """Subtract the mean output, since softmax depends only on the differences."""
        return per_output[output_index] - per_output.mean(0)

    @property
    def postprocessor(self) -> ClassificationPostprocessor:
        return ClassificationPostprocessor(self.classes, self.calibration)

    def fit_calibration(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        group_ids: np.ndarray,
        train_targets: np.ndarray,
    ) -> Calibration:
        return {"temperature": fit_temperature(logits, targets, group_ids)}

    def apply_activation(self, logits: np.ndarray) -> Iterator[np.ndarray]:
        temperature = self.calibration.get("temperature", 1)
        return (softmax(chunk / temperature) for chunk in split_into_chunks(logits))

    def add_onnx_activation(self, add_node: AddOnnxNode, logits_name: str) -> str:
        scaled = add_node("Div", logits_name, np.float32(self.calibration["temperature"]))
        return add_node("Softmax", scaled, axis=1, name="probabilities")

    def build_prediction_arrays(
        self, outputs: Iterable[np.ndarray], targets: np.ndarray
    ) -> PredictionArrays:
        chunks, offset = [], 0
        for probabilities in outputs:
            rows = np.arange(len(probabilities))
            predicted = self.postprocessor.select_class(probabilities)
            confidence = probabilities[rows, predicted]
            label_probability = probabilities[rows, targets[offset + rows]]
            chunks.append((predicted, probabilities.argmax(1), confidence, label_probability))
            offset += len(rows)
        predicted, most_probable, confidence, label_probability = map(
            np.concatenate, zip(*chunks, strict=True)
        )
        return PredictionArrays(
            labels=targets,
            predicted=predicted,
            most_probable=most_probable,
            is_correct=targets == predicted,
            confidence=confidence,
            label_probability=label_probability,
            label_error_score=1 - label_probability.astype(np.float64),
            error_confidence=confidence,
            heatmap_output_index=predicted,
        )

    def compute_per_image_metric(self, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.asarray(targets == predicted)

    def compute_mean_loss(
        self, logits: np.ndarray, targets: np.ndarray, target_scale: TargetScale
    ) -> float:
        label_probabilities = softmax(logits)[np.arange(len(targets)), targets]
        return float(-np.log(label_probabilities.clip(1e-30)).mean())

    def encode_probe_targets(self, targets: np.ndarray, target_scale: TargetScale) -> np.ndarray:
        class_count = len(self.classes)
        values = np.full((len(targets), class_count), -PROBE_LOGIT_RANGE / class_count, np.float32)
        values[np.arange(len(targets)), targets] += PROBE_LOGIT_RANGE
        return values

    def compute_blend_losses(
        self, outputs: np.ndarray, targets: np.ndarray, target_scale: TargetScale
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, gradients = np.arange(len(targets)), softmax(outputs)
        losses = -np.log(gradients[rows, targets].clip(1e-300))
        gradients[rows, targets] -= 1
        return losses, gradients

    def iter_per_class_correctness(
        self, targets: np.ndarray, predicted: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for name, rows in group_rows_by_class(targets, self.classes).items():
            yield name, rows, targets[rows] == predicted[rows]

    def _compute_task_scores(
        self, predictions: PredictionArrays, group_ids: np.ndarray
    ) -> ClassificationScores:
        return _compute_classification_scores(predictions, group_ids, self.classes)

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        partitioned_logits = np.partition(logits, -2, axis=1)
        margins: np.ndarray = partitioned_logits[:, -1] - partitioned_logits[:, -2]
        return margins

    def detect_label_issues(self, predictions: PredictionArrays) -> LabelIssueMask:
        """Flag confident disagreements, except between classes that the model often confuses.

        The rates leave out the image itself, so that a small class can be checked too.
        """
        labels, most_probable = predictions.labels, predictions.most_probable
        other_image_counts = (np.bincount(labels)[labels] - 1).clip(1)
        cells = labels * len(self.classes) + most_probable  # of the confusion matrix
        _, cell_indices, cell_counts = np.unique(cells, return_inverse=True, return_counts=True)
        confusion_rate = (cell_counts[cell_indices] - 1) / other_image_counts
        recall = np.bincount(labels, labels == most_probable)[labels] / other_image_counts
        can_check = (confusion_rate <= MAX_CONFUSION_RATE) & (recall >= _MIN_RECALL_TO_CHECK_LABELS)

        is_confident = predictions.label_error_score >= MIN_LABEL_ERROR_SCORE
        disagrees = (labels != most_probable) & is_confident
        unchecked = [self.classes[label] for label in np.unique(labels[disagrees & ~can_check])]
        return LabelIssueMask(disagrees & can_check, unchecked)

    def compute_per_image_cost(self, targets: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        costs = np.asarray(self.calibration["miss_cost"], np.float64)
        image_costs: np.ndarray = costs[targets]
        image_costs[targets == predicted] = 0
        return image_costs

    def compute_baseline_cost(self, targets: np.ndarray) -> float:
        class_costs = np.bincount(targets, np.asarray(self.calibration["miss_cost"])[targets])
        return float((class_costs.sum() - class_costs.max()) / len(targets))


def _compute_classification_scores(
    predictions: PredictionArrays, group_ids: np.ndarray, classes: tuple[str, ...]
) -> ClassificationScores:
    labels, predicted = predictions.labels, predictions.predicted
    is_correct = predictions.is_correct
    rows_by_class = group_rows_by_class(labels, classes)
    predicted_counts = np.bincount(predicted, minlength=len(classes)).tolist()
    per_class = {
        name: ClassScore.from_predictions(is_correct[rows], group_ids[rows], predicted_count)
        for (name, rows), predicted_count in zip(
            rows_by_class.items(), predicted_counts, strict=True
        )
    }
    # As in scikit-learn, each mean is over the classes for which its metric is defined.
    recalls = [score.recall for score in per_class.values() if score.images]
    f1_scores = [
        score.f1
        for score, predicted_count in zip(per_class.values(), predicted_counts, strict=True)
        if score.images or predicted_count
    ]
    accuracy_low, accuracy_high = compute_wilson_interval(is_correct, group_ids)
    return ClassificationScores(
        images=len(labels),
        units=len(np.unique(group_ids)),
        per_class=per_class,
        rare_classes=tuple(
            name
            for name, rows in rows_by_class.items()
            if len(np.unique(group_ids[rows])) < MIN_GROUPS_PER_CLASS
        ),
        accuracy=float(is_correct.mean()),
        accuracy_low=accuracy_low,
        accuracy_high=accuracy_high,
        balanced_accuracy=float(np.mean(recalls)),
        largest_class=max(map(len, rows_by_class.values())) / len(labels),
        macro_f1=float(np.mean(f1_scores)),
        loss=float(-np.log(predictions.label_probability.astype(np.float64).clip(1e-30)).mean()),
        ece=compute_reliability_bins(predictions.confidence, is_correct).expected_calibration_error,
        confusion=Counter(sorted(zip(labels.tolist(), predicted.tolist(), strict=True))),
        is_above_chance=_is_above_chance(labels, predictions.most_probable, group_ids),
    )


def _is_above_chance(labels: np.ndarray, predicted: np.ndarray, group_ids: np.ndarray) -> bool:
    """Return whether the accuracy's lower bound exceeds the accuracy of shuffled predictions."""
    class_count = max(labels.max(), predicted.max()) + 1
    label_frequencies = np.bincount(labels, minlength=class_count) / len(labels)
    predicted_frequencies = np.bincount(predicted, minlength=class_count) / len(predicted)
    accuracy_low, _ = compute_wilson_interval(labels == predicted, group_ids)
    return bool(accuracy_low > label_frequencies @ predicted_frequencies)


def group_rows_by_class(labels: np.ndarray, classes: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Return the row indices of each class, by class name."""
    boundaries = np.bincount(labels, minlength=len(classes)).cumsum()[:-1]
    return dict(zip(classes, np.split(labels.argsort(kind="stable"), boundaries), strict=True))


def find_most_confused_pairs(confusion: ConfusionCounts, limit: int) -> list[tuple[int, int]]:
    """Return the `limit` most frequent off-diagonal (actual, predicted) pairs."""
    return [cell for cell, _ in confusion.most_common() if cell[0] != cell[1]][:limit]


def build_class_table(name_header: str, per_class: dict[str, ClassScore]) -> list[list[str]]:
    """Return a header, and a row of text for each class that has images."""
    return [[name_header, "images", "precision", "recall", "95% interval", "F1"]] + [
        [
            name,
            str(score.images),
            f"{score.precision:.1%}",
            f"{score.recall:.1%}",
            f"{score.recall_low:.1%} to {score.recall_high:.1%}",
            f"{score.f1:.1%}",
        ]
        for name, score in per_class.items()
        if score.images
    ]
