"""Gradient descent on a linear probe's head, from stored features and without the backbone.

It runs only if the user changed an optimization param, such as `lr`.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from steadfit.core.distributed import ProcessGroup
from steadfit.formats.dataset import select_rows
from steadfit.formats.features import FeatureSet
from steadfit.models.custom_code import wrap_user_errors
from steadfit.models.head import LinearHead, denormalize_outputs
from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks.metric import round_metric
from steadfit.training.callbacks.divergence import DivergenceCallback
from steadfit.training.config.schema import OptimizationConfig
from steadfit.training.dataloader import iterate_batch_indices
from steadfit.training.initialization import derive_seed, seed_everything
from steadfit.training.linear_probe.fit import LinearProbeResult
from steadfit.training.losses import create_task_loss
from steadfit.training.optim import Optimizer, build_head_parameter_groups, compute_lr_factor
from steadfit.training.results import Callback, EpochMetrics, TrainerState, TrainingResult
from steadfit.training.step import create_loss_function
from steadfit.training.trainer import run_training_loop


class HeadTrainable:
    """A `Trainable` for a copy of `head`, on the CPU. Batches omit the rows in `held_out_mask`."""

    def __init__(
        self,
        config: OptimizationConfig,
        metadata: ModelMetadata,
        head: LinearHead,
        train: FeatureSet,
        val: FeatureSet,
        held_out_mask: np.ndarray,
    ) -> None:
        self.config = config
        self.metadata = metadata
        self.train, self.val, self.held_out_mask = train, val, held_out_mask
        self.has_val = len(val) > 0
        self.device = torch.device("cpu")
        self.process_group = ProcessGroup()
        self.linear = nn.Linear(*reversed(head.weight.shape))
        self.linear.load_state_dict({name: torch.tensor(x) for name, x in vars(head).items()})
        parameter_groups = build_head_parameter_groups(config, self.linear)
        self.optimizer = Optimizer(config, parameter_groups, self.device)

    def get_head(self) -> LinearHead:
        return LinearHead(self.linear.weight.detach().numpy(), self.linear.bias.detach().numpy())

    def get_state(self) -> dict[str, Tensor]:
        return self.linear.state_dict(prefix="head.") | self.optimizer.get_state()

    def iterate_steps(self, start_step: int) -> Iterator[Tensor]:
        config, train = self.config, self.train
        task_loss = create_task_loss(self.metadata)
        compute_loss = create_loss_function(config, self.metadata)
        dropout = nn.Dropout(self.metadata.architecture.dropout)
        batches = enumerate(iterate_batch_indices(config, train.strata))
        for step, batch_rows in islice(batches, start_step, None):
            rows = batch_rows[~self.held_out_mask[batch_rows]]
            if not len(rows):
                yield torch.zeros(2)
                continue
            seed_everything((derive_seed(config.seed) + step) % 2**32, self.device)
            labels = task_loss.to_targets(train.labels[rows])
            logits = task_loss.to_logits(self.linear(dropout(torch.tensor(train.features[rows]))))
            loss = compute_loss(logits, labels)
            self.optimizer.set_lr_factor(compute_lr_factor(config, step))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            score = task_loss.compute_per_image_scores(logits, labels).mean()
            yield torch.stack([loss.detach().float(), score])

    def run_validation(self) -> Tensor:
        if not self.has_val:
            return torch.zeros(2)
        return torch.tensor(_evaluate_head(self.config, self.metadata, self.get_head(), self.val))


@wrap_user_errors("Training")
def train_head(
    config: OptimizationConfig,
    probe: LinearProbeResult,
    callbacks: Sequence[Callback] = (),
    resume_state: TrainerState | None = None,
) -> tuple[LinearHead, TrainingResult]:
    """Train `probe`'s head, and each fold's head alike, so that cross-validation includes it."""
    metadata, train, val, probe_fit = probe.metadata, probe.train, probe.val, probe.probe_fit
    empty_mask = np.zeros(len(train), bool)
    trainable = HeadTrainable(config, metadata, probe_fit.head, train, val, empty_mask)
    callbacks = [DivergenceCallback(config, trainable.linear), *callbacks]
    curves = [report_initial_metrics(config, probe, [] if resume_state else callbacks)]
    curves += run_training_loop(trainable, callbacks, resume_state)

    crossval_logits = None
    if probe_fit.crossval_logits is not None:
        crossval_logits = np.empty_like(probe_fit.crossval_logits)
        empty_val = select_rows(val, slice(0))
        for fold_mask, head in probe_fit.get_fold_heads():
            fold_trainable = HeadTrainable(config, metadata, head, train, empty_val, fold_mask)
            run_training_loop(fold_trainable)
            outputs = fold_trainable.get_head().compute_outputs(train.features[fold_mask])
            crossval_logits[fold_mask] = denormalize_outputs(outputs, metadata.target_scale)
    return trainable.get_head(), probe.to_training_result(curves, crossval_logits)


@wrap_user_errors("Training")
def report_initial_metrics(
    config: OptimizationConfig, probe: LinearProbeResult, callbacks: Sequence[Callback]
) -> EpochMetrics:
    """Return the curves' row for step 0, with the loss of `config`, and pass it to `callbacks`."""
    metadata, head = probe.metadata, probe.probe_fit.head
    train_metrics = _evaluate_head(config, metadata, head, probe.train)
    val_metrics = _evaluate_head(config, metadata, head, probe.val) if probe.val else (None, None)
    metrics = EpochMetrics(0, 0, 0, *train_metrics, *val_metrics)
    for callback in callbacks:
        callback.on_validation_end(metrics)
    return metrics


def _evaluate_head(
    config: OptimizationConfig, metadata: ModelMetadata, head: LinearHead, feature_set: FeatureSet
) -> tuple[float, float]:
    """Return the loss and score of `head` on `feature_set`."""
    task_loss = create_task_loss(metadata)
    logits = task_loss.to_logits(torch.tensor(head.compute_outputs(feature_set.features)))
    labels = task_loss.to_targets(feature_set.labels)
    loss = create_loss_function(config, metadata)(logits, labels)
    score = task_loss.compute_per_image_scores(logits, labels).mean()
    return round_metric(float(loss)), round_metric(float(score))
