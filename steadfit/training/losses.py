"""Each task's losses and per-image metric, in torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from steadfit.models.classifier import denormalize_tensor, get_logits_dtype
from steadfit.runtime.metadata import ModelMetadata
from steadfit.runtime.task_lookup import get_task_entry


@dataclass(frozen=True)
class TaskLoss(ABC):
    """A task's training operations.

    `outputs` are the head's raw outputs, and `logits` are the model's. They differ for regression,
    where logits = outputs * target_std + target_mean.
    """

    target_mean: float = 0
    target_std: float = 1

    @property
    def dtype(self) -> torch.dtype:
        return get_logits_dtype((self.target_mean, self.target_std))

    def to_targets(self, labels: np.ndarray) -> Tensor:
        return torch.tensor(labels, dtype=self.dtype)

    def to_logits(self, outputs: Tensor) -> Tensor:
        return denormalize_tensor(outputs, (self.target_mean, self.target_std))

    @abstractmethod
    def compute_loss(
        self, loss_name: str, logits: Tensor, labels: Tensor, label_smoothing: float
    ) -> Tensor:
        """Return the batch's mean loss. `loss_name` is one of `Task.loss_names`."""

    @abstractmethod
    def compute_per_image_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return `Task.metric` for each image."""


class ClassificationLoss(TaskLoss):
    def to_targets(self, labels: np.ndarray) -> Tensor:
        return torch.tensor(labels)

    def compute_loss(
        self, loss_name: str, logits: Tensor, labels: Tensor, label_smoothing: float
    ) -> Tensor:
        if loss_name == "cross_entropy":
            return F.cross_entropy(logits, labels, label_smoothing=label_smoothing)
        class_count = logits.shape[1]
        one_hot = (labels[:, None] == torch.arange(class_count, device=labels.device)).float()
        return F.mse_loss(logits, one_hot * (1 - label_smoothing) + label_smoothing / class_count)

    def compute_per_image_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.argmax(1) == labels).float()


class MultilabelLoss(TaskLoss):
    def compute_loss(
        self, loss_name: str, logits: Tensor, labels: Tensor, label_smoothing: float
    ) -> Tensor:
        # Smoothing toward each image's mean label, instead of 0.5, does not inflate rare tags.
        smoothed = torch.lerp(labels, labels.mean(1, keepdim=True), label_smoothing)
        return F.binary_cross_entropy_with_logits(logits, smoothed)

    def compute_per_image_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        predicted = (logits > 0).float()
        tag_counts = (predicted + labels).sum(1)
        f1 = 2 * (predicted * labels).sum(1) / tag_counts.clamp(min=1)
        return torch.where(tag_counts > 0, f1, 1)


class RegressionLoss(TaskLoss):
    def compute_loss(
        self, loss_name: str, logits: Tensor, labels: Tensor, label_smoothing: float
    ) -> Tensor:
        errors = (logits[:, 0] - labels) / self.target_std
        return (errors.square() if loss_name == "mse" else errors.abs()).mean().float()

    def compute_per_image_scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits[:, 0].detach() - labels).abs().float()


TASK_LOSSES: dict[str, type[TaskLoss]] = {
    "class": ClassificationLoss,
    "tags": MultilabelLoss,
    "number": RegressionLoss,
}


def create_task_loss(metadata: ModelMetadata) -> TaskLoss:
    """Return the losses for the task and target scale in `metadata`."""
    return get_task_entry(TASK_LOSSES, metadata.task)(*metadata.target_scale)
