"""The callback interface and the result types, common to the linear probe and the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from steadfit.models.head import LinearHead
from steadfit.tasks.metric import Metric

if TYPE_CHECKING:
    from torch import Tensor

    from steadfit.models.classifier import Classifier

# The tensors that `Callback.on_step_end` receives, and from which a run resumes.
type TrainerState = Mapping[str, Tensor]


@dataclass(frozen=True)
class EpochMetrics:
    """One row of the training curves. The train values are means since the previous row."""

    epoch: float
    step: int
    lr: float
    train_loss: float
    train_score: float
    val_loss: float | None
    val_score: float | None

    def to_row(self, metric: Metric) -> dict[str, Any]:
        """Return the fields as a dict, with `score` in each key replaced by `metric`'s name."""
        return {key.replace("score", metric.name): value for key, value in vars(self).items()}


class Callback:
    """Hooks that observe a run. A hook may stop the run by raising, but must not change it."""

    def on_train_start(self, model: "Classifier", images: np.ndarray) -> None:
        """Receive the model and its training images, only if the run trains on images."""

    def on_losses(self, first_step: int, losses: list[float]) -> None:
        """Receive the losses from `first_step` (1-based), each second and before a validation."""

    def on_validation_end(self, metrics: EpochMetrics) -> None:
        """Receive each row of the curves, even if val is empty. The last row ends the run."""

    def on_step_end(self, state: TrainerState) -> None:
        """Receive the trainer's live tensors after each step. A run can resume from a copy."""


@dataclass(frozen=True)
class PenaltyScore:
    """The cross-validated loss and score of one L2 penalty."""

    penalty: float
    loss: float
    score: float


@dataclass(frozen=True)
class ProbeFit:
    """The result of a ridge or blended linear probe."""

    head: LinearHead  # fitted on all training images
    penalty: float
    penalty_scores: list[PenaltyScore]
    # The out-of-fold logits of each image. None if the dataset is too small to cross-validate.
    crossval_logits: np.ndarray | None
    # Returns each fold's row mask, with the head that was fitted without those rows.
    get_fold_heads: Callable[[], list[tuple[np.ndarray, LinearHead]]]


@dataclass(frozen=True)
class TrainingResult:
    """The curves and cross-validation results of a finished run."""

    curves: list[EpochMetrics]
    selected_metrics: EpochMetrics  # the row of `curves` that describes the saved model
    penalty_scores: list[PenaltyScore] = field(default_factory=list)
    # Out-of-fold logits of the training images, which estimate the saved model's performance.
    crossval_logits: np.ndarray | None = None
    # Those of the linear probe before fine-tuning. Only the audit uses them.
    head_crossval_logits: np.ndarray | None = None
    crossval_score: float | None = None

    @property
    def out_of_fold_logits(self) -> dict[str, np.ndarray]:
        """The available out-of-fold logits, by their key in models/crossval.npz."""
        arrays = {"crossval": self.crossval_logits, "head_crossval": self.head_crossval_logits}
        return {name: logits for name, logits in arrays.items() if logits is not None}
