"""The training loop, and its use on images. step.py implements a single step on images."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from steadfit.core.distributed import ProcessGroup
from steadfit.core.torch_setup import open_thread_pool
from steadfit.formats.dataset import Split
from steadfit.models.classifier import Classifier
from steadfit.models.custom_code import wrap_user_errors
from steadfit.models.serialization import to_serializable_tensors
from steadfit.models.torch_inference import predict_logits
from steadfit.tasks import get_task_type
from steadfit.tasks.metric import round_metric
from steadfit.training.config.schema import OptimizationConfig, TrainerConfig
from steadfit.training.cuda_graph import CudaGraphStep
from steadfit.training.dataloader import iterate_batches
from steadfit.training.initialization import fit_whitening
from steadfit.training.losses import create_task_loss
from steadfit.training.optim import compute_lr_factor
from steadfit.training.results import Callback, EpochMetrics, TrainerState, TrainingResult
from steadfit.training.step import TrainStep

# Reading the losses synchronizes with the device, so they are reported only this often.
_LOSS_REPORT_INTERVAL_SECONDS = 1.0


class Trainable(Protocol):
    """A model with its optimizer and data, as `run_training_loop` needs them."""

    config: OptimizationConfig
    device: torch.device
    process_group: ProcessGroup
    has_val: bool

    def get_state(self) -> dict[str, Tensor]:
        """Return the live model and optimizer tensors. Copying into them restores a run."""

    def iterate_steps(self, start_step: int) -> Iterator[Tensor]:
        """Take each step from `start_step` (0-based), and yield its [loss, score]."""

    def run_validation(self) -> Tensor:
        """Return the mean [loss, score] on val."""


class ImageTrainable:
    """A `Trainable` that runs `train_step` on batches of the images of `train`."""

    def __init__(self, train_step: TrainStep, train: Split, val: Split) -> None:
        self.train_step = train_step
        self.train, self.val = train, val
        self.config: OptimizationConfig = train_step.config
        self.device = train_step.model.device
        self.process_group = train_step.process_group
        self.has_val = len(val) > 0

    def get_state(self) -> dict[str, Tensor]:
        return self.train_step.get_state()

    def iterate_steps(self, start_step: int) -> Iterator[Tensor]:
        train_step = self.train_step
        config, model = train_step.config, train_step.model
        run_step = CudaGraphStep(train_step) if config.cuda_graph else train_step
        batches = iterate_batches(config, self.train, start_step, model, self.process_group)
        for step, batch in enumerate(batches, start_step):
            train_step.prepare_step(step)
            yield run_step(batch)

    def run_validation(self) -> Tensor:
        return self.train_step.run_validation(self.val)


class MetricsHistory:
    """The [loss, score] of every step and validation, on `device` so that writes need no sync."""

    def __init__(self, config: OptimizationConfig, has_val: bool, device: torch.device) -> None:
        self.config = config
        self.has_val = has_val
        self.validation_steps = config.validation_steps
        self.train_metrics = torch.zeros(config.total_steps, 2, device=device)
        self.val_metrics = torch.zeros(len(self.validation_steps), 2, device=device)

    def compute_curves(self) -> list[EpochMetrics]:
        return [self.compute_epoch_metrics(index) for index in range(len(self.validation_steps))]

    def compute_epoch_metrics(self, validation_index: int) -> EpochMetrics:
        """Return one validation's row, with the train means since the previous validation."""
        start = self.validation_steps[validation_index - 1] if validation_index else 0
        stop = self.validation_steps[validation_index]
        batch_sizes = self.config.batch_sizes
        weights = [batch_sizes[step % len(batch_sizes)] for step in range(start, stop)]
        means = np.average(self.train_metrics[start:stop].cpu().numpy(), axis=0, weights=weights)
        train_loss, train_score = map(round_metric, means.tolist())
        val_loss, val_score = map(round_metric, self.val_metrics[validation_index].tolist())
        epoch = round(stop / len(batch_sizes), 4)
        return EpochMetrics(
            epoch=int(epoch) if epoch.is_integer() else epoch,
            step=stop,
            lr=float(f"{self.config.lr * compute_lr_factor(self.config, stop - 1):.6g}"),
            train_loss=train_loss,
            train_score=train_score,
            val_loss=val_loss if self.has_val else None,
            val_score=val_score if self.has_val else None,
        )


@wrap_user_errors("Training")
def train_on_images(
    config: TrainerConfig,
    model: Classifier,
    train: Split,
    val: Split,
    callbacks: Sequence[Callback] = (),
    resume_state: TrainerState | None = None,
    probe_result: TrainingResult | None = None,
) -> TrainingResult:
    """Train `model` in place.

    `probe_result` is from the linear probe that initialized the head, if any. The weights are
    then reverted if training makes the val score worse than the probe's.
    """

    def run_steps() -> list[EpochMetrics]:
        process_group = ProcessGroup.get_current()
        with open_thread_pool() if config.micro_batch_size else nullcontext() as pool:
            trainable = ImageTrainable(TrainStep(config, model, process_group, pool), train, val)
            if process_group.is_main_process and not resume_state:
                fit_whitening(model, train)
            return run_training_loop(trainable, callbacks, resume_state)

    if probe_result is None:
        curves = run_steps()
        return TrainingResult(curves, selected_metrics=curves[-1])

    initial_weights = to_serializable_tensors(
        {name: p for name, p in model.named_parameters() if p.requires_grad}
    )
    curves = probe_result.curves + run_steps()
    if _is_val_score_worse(model, val, probe_result.selected_metrics):
        model.load_state_dict(initial_weights, strict=False)
        model.card = replace(model.card, training_reverted=True)
        return replace(probe_result, curves=curves)
    model.card = replace(model.card, frozen_backbone=config.finetune == "head")
    return TrainingResult(
        curves,
        curves[-1],
        probe_result.penalty_scores,
        head_crossval_logits=probe_result.crossval_logits,
    )


def _is_val_score_worse(model: Classifier, val: Split, baseline: EpochMetrics) -> bool:
    if baseline.val_score is None:
        return False
    # Score val again as the evaluate stage will, since the curves may be computed in bfloat16.
    task_loss = create_task_loss(model.card)
    labels = task_loss.to_targets(val.labels).to(model.device)
    score = task_loss.compute_per_image_scores(predict_logits(model, val.images), labels).mean()
    metric = get_task_type(model.card.task).metric
    return (round_metric(float(score)) - baseline.val_score) * metric.sign < 0


def run_training_loop(
    trainable: Trainable,
    callbacks: Sequence[Callback] = (),
    resume_state: TrainerState | None = None,
) -> list[EpochMetrics]:
    """Run the steps that remain after `resume_state`, and return the curves of the whole run."""
    history = MetricsHistory(trainable.config, trainable.has_val, trainable.device)
    completed_steps = torch.tensor(0)
    state = trainable.get_state() | {
        "train": history.train_metrics,
        "val": history.val_metrics,
        "done": completed_steps,
    }
    if resume_state:
        for name, tensor in state.items():
            tensor.copy_(resume_state[name])
    trainable.process_group.broadcast(*state.values())

    validation_index_by_step = {step: index for index, step in enumerate(history.validation_steps)}
    start_step = int(completed_steps)
    reported_steps, last_report_time = start_step, time.monotonic()
    for step, loss_and_score in enumerate(trainable.iterate_steps(start_step), start_step):
        history.train_metrics[step] = loss_and_score
        completed_steps += 1

        validation_index = validation_index_by_step.get(step + 1)
        is_report_due = time.monotonic() - last_report_time >= _LOSS_REPORT_INTERVAL_SECONDS
        if validation_index is not None or is_report_due:
            losses = history.train_metrics[reported_steps : step + 1, 0].tolist()
            for callback in callbacks:
                callback.on_losses(reported_steps + 1, losses)
            reported_steps, last_report_time = step + 1, time.monotonic()
        if validation_index is not None:
            history.val_metrics[validation_index] = trainable.run_validation()
            for callback in callbacks:
                callback.on_validation_end(history.compute_epoch_metrics(validation_index))
        for callback in callbacks:
            callback.on_step_end(state)
    return history.compute_curves()
