"""Conversion of model outputs to predictions, per task. The evaluate stage uses the same code."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from .errors import format_sample, pluralize
from .task_lookup import get_task_entry

Calibration = dict[str, Any]  # the content of models/calibration.json: numbers and lists of numbers


def format_number(value: float, digit_count: int = 4) -> str:
    """Format `value` with at least `digit_count` significant digits: 28871, not 2.887e+04."""
    text = f"{value:.{digit_count}g}"
    return f"{value:.0f}" if "e+" in text and abs(value) < 1e15 else text


@dataclass(frozen=True)
class Prediction:
    """The prediction for one image. Fields that do not apply to the task are None."""

    label: str  # the class, the tags joined by `;`, or the value as text
    confidence: float | None = None  # calibrated
    probabilities: np.ndarray | None = None  # in the order of Predictor.classes
    unfamiliar: bool | None = None  # out of distribution; None if the model has no OOD detector
    tags: tuple[str, ...] | None = None
    value: float | None = None
    low: float | None = None  # `low` and `high` bound the 90% prediction interval
    high: float | None = None

    @property
    def outputs(self) -> np.ndarray:
        """The probabilities or the value, shaped like one row of the ONNX graph's output."""
        if self.probabilities is None:
            return np.array([self.value])
        return self.probabilities


@dataclass(frozen=True)
class Postprocessor(ABC):
    """Converts one task's model outputs to predictions, and formats them."""

    classes: tuple[str, ...]  # the name of each model output
    calibration: Calibration = field(default_factory=dict)

    columns: ClassVar[tuple[str, ...]] = ("predicted", "confidence")  # the header of `build_cells`
    prediction_description: ClassVar[str]  # completes "For an image, this model predicts"
    # What the served page calls `Prediction.confidence`. None shows the predicted label instead.
    confidence_title: ClassVar[str | None] = None

    @abstractmethod
    def describe_outputs(self) -> str:
        """Describe what the model predicts, as in `3 classes (cat, dog, fox)`."""

    @abstractmethod
    def format_target(self, target: Any) -> str:
        """Format `target`, which is a class index, a multi-hot row or a value, as a label."""

    @abstractmethod
    def predict(self, outputs: np.ndarray) -> Prediction:
        """Convert one image's row of `outputs` to a prediction."""

    def build_cells(self, prediction: Prediction) -> list[Any]:
        """Return the table cells for `prediction`, one for each of `columns`."""
        return [prediction.label, round(prediction.confidence or 0, 6)]

    def format_caption(self, prediction: Prediction) -> str:
        """Format `prediction` as a short image caption."""
        return f"{prediction.confidence:.1%} {prediction.label or '(none)'}"

    def rank_alternatives(self, prediction: Prediction) -> Iterator[tuple[str, float]]:
        """Yield each class or tag that was not predicted, with its probability, highest first."""
        predicted_names = prediction.tags or (prediction.label,)
        for index in (-prediction.outputs).argsort(kind="stable"):
            if self.classes[index] not in predicted_names:
                yield self.classes[index], round(float(prediction.outputs[index]), 6)


class ClassificationPostprocessor(Postprocessor):
    """Predicts exactly one class per image."""

    prediction_description = "one of these classes"

    def describe_outputs(self) -> str:
        return f"{len(self.classes):,} classes ({format_sample(self.classes)})"

    def format_target(self, target: int) -> str:
        return self.classes[target]

    def select_class(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the class index of minimum expected cost, for `probabilities` of shape C or N×C.

        That is the class with the highest product of probability and miss cost.
        """
        miss_costs = np.asarray(self.calibration.get("miss_cost", 1), np.float32)
        return np.asarray((probabilities * miss_costs).argmax(-1))

    def predict(self, outputs: np.ndarray) -> Prediction:
        class_index = int(self.select_class(outputs))
        return Prediction(self.classes[class_index], float(outputs[class_index]), outputs)


class MultilabelPostprocessor(Postprocessor):
    """Predicts every tag whose probability reaches its threshold."""

    prediction_description = "any of these tags"
    confidence_title = "Confidence"

    def describe_outputs(self) -> str:
        return f"{pluralize(len(self.classes), 'tag')} ({format_sample(self.classes)})"

    def format_target(self, target: np.ndarray) -> str:
        return ";".join(compress(self.classes, target))

    def select_tags(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of predicted tags, and each row's lowest per-tag confidence."""
        tag_mask = probabilities >= np.asarray(self.calibration.get("threshold", 0.5))
        return tag_mask, np.where(tag_mask, probabilities, 1 - probabilities).min(-1)

    def predict(self, outputs: np.ndarray) -> Prediction:
        tag_mask, confidence = self.select_tags(outputs)
        tags = tuple(compress(self.classes, tag_mask))
        return Prediction(";".join(tags), float(confidence), outputs, tags=tags)


class RegressionPostprocessor(Postprocessor):
    """Predicts a value, with a prediction interval if the calibration has a margin."""

    columns = ("predicted", "low", "high")
    prediction_description = "a number, with a 90% prediction interval"

    def describe_outputs(self) -> str:
        return "numbers"

    def format_target(self, target: float | np.floating) -> str:
        """Format `target` with the fewest digits that round-trip in its float type."""
        return str(target + 0).removesuffix(".0")  # adding 0 turns -0.0 into 0.0

    def predict(self, outputs: np.ndarray) -> Prediction:
        label = self.format_target(outputs[0])
        value = float(label)
        margin = self.calibration.get("margin")
        if margin is None:
            return Prediction(label, value=value)
        # Round the bounds to the precision of the model's output.
        low, high = np.array([value - margin, value + margin], outputs.dtype)
        return Prediction(label, value=value, low=float(str(low)), high=float(str(high)))

    def build_cells(self, prediction: Prediction) -> list[Any]:
        return [prediction.value, prediction.low, prediction.high]

    def format_caption(self, prediction: Prediction) -> str:
        return f"predicted {self.format_rounded(float(prediction.label))}"

    def format_rounded(self, value: float) -> str:
        """Format `value` with four significant digits, or more if needed to resolve the margin."""
        margin = self.calibration.get("margin")
        if not margin or abs(value) < 100 * margin:
            return format_number(value)
        digit_count = min(17, 3 + int(np.log10(abs(value) / margin)))
        return format_number(value, digit_count)


POSTPROCESSORS: dict[str, type[Postprocessor]] = {
    "class": ClassificationPostprocessor,
    "tags": MultilabelPostprocessor,
    "number": RegressionPostprocessor,
}


def get_postprocessor_type(task_name: str) -> type[Postprocessor]:
    return get_task_entry(POSTPROCESSORS, task_name)
