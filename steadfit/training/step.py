"""One training step, from a raw batch to updated weights, and one validation pass."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor, nn

from steadfit.core.distributed import ProcessGroup
from steadfit.formats.dataset import Split
from steadfit.models.classifier import Classifier, to_pixels
from steadfit.models.custom_code import import_custom_function
from steadfit.models.torch_inference import predict_logits
from steadfit.runtime.metadata import ModelMetadata
from steadfit.training.augment import augment_batch, compute_flip_mask
from steadfit.training.config.schema import OptimizationConfig, TrainerConfig
from steadfit.training.dataloader import Batch
from steadfit.training.initialization import derive_seed, seed_everything
from steadfit.training.losses import create_task_loss
from steadfit.training.micro_batch import MicroBatchRunner
from steadfit.training.optim import Optimizer, build_parameter_groups, compute_lr_factor


def create_loss_function(
    config: OptimizationConfig, metadata: ModelMetadata
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the built-in or custom loss that `config` names, as a function of (logits, labels)."""
    if custom_loss := import_custom_function(config.loss):
        return partial(custom_loss, **config.loss_args)
    task_loss = create_task_loss(metadata)
    return partial(task_loss.compute_loss, config.loss, label_smoothing=config.label_smoothing)


class Objective(nn.Module):
    """Maps a raw batch to its loss and score. This is the module that compile and DDP wrap."""

    def __init__(self, config: TrainerConfig, model: Classifier) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.custom_augmentation = import_custom_function(config.augment.custom)
        self.task_loss = create_task_loss(model.card)
        self.loss_function = create_loss_function(config, model.card)

    def create_autocast_context(self) -> torch.autocast:
        is_enabled = self.config.precision == "bfloat16"
        # A CUDA graph cannot capture autocast's cache of converted weights.
        return torch.autocast(self.config.device, torch.bfloat16, is_enabled, cache_enabled=False)

    def forward(
        self, images: Tensor, labels: Tensor, random_values: Tensor
    ) -> tuple[Tensor, Tensor]:
        pixels = augment_batch(to_pixels(images), random_values, self.config.augment)
        if self.custom_augmentation:
            pixels = self.custom_augmentation(pixels, **self.config.augment.custom_args)
        with self.create_autocast_context():
            logits = self.model.compute_logits(pixels, compute_flip_mask(random_values).float())
        loss = self.loss_function(logits.to(self.model.logits_dtype), labels)
        return loss.float(), self.task_loss.compute_per_image_scores(logits, labels).mean()


class TrainStep:
    """The optimizer step of one rank. Call `prepare_step`, then call the instance with a batch."""

    def __init__(
        self,
        config: TrainerConfig,
        model: Classifier,
        process_group: ProcessGroup,
        pool: Executor | None = None,
    ) -> None:
        self.config = config
        self.model = model
        self.process_group = process_group
        use_bfloat16 = config.device == "cuda" and config.precision == "bfloat16"
        parameter_groups = build_parameter_groups(config, model)
        self.optimizer = Optimizer(config, parameter_groups, model.device, use_bfloat16, pool)
        self._objective = Objective(config, model)
        self._forward: Callable[..., tuple[Tensor, Tensor]]
        self._forward = process_group.wrap_ddp(self._objective)
        if config.compile:
            torch.use_deterministic_algorithms(True)  # also configures the compiler
            self._forward = torch.compile(self._forward, dynamic=False)
        self._micro_batch_runner = None
        if pool and config.micro_batch_size:
            self._micro_batch_runner = MicroBatchRunner(
                self._objective, config.micro_batch_size, pool
            )
        self._step_seed = self._base_seed = derive_seed(config.seed)

    def prepare_step(self, step: int) -> None:
        """Set the learning rate, and seed dropout and custom code, as a function of `step`."""
        self.optimizer.set_lr_factor(compute_lr_factor(self.config, step))
        seed_offset = step * self.process_group.world_size + self.process_group.rank
        self._step_seed = (self._base_seed + seed_offset) % 2**32
        self.reseed_generators()

    def reseed_generators(self) -> None:
        """Reset the global random generators to the start of the current step."""
        seed_everything(self._step_seed, self.model.device)

    def __call__(self, batch: Batch) -> Tensor:
        """Update the weights, and return the global batch's [loss, score] without a device sync."""
        self.optimizer.zero_grad()
        if self._micro_batch_runner:
            loss_and_score = self._micro_batch_runner.backward(batch)
        else:
            loss_and_score = self._backward(batch)
        self.optimizer.step()
        return self.process_group.all_reduce_sum(loss_and_score)

    def _backward(self, batch: Batch) -> Tensor:
        loss, score = self._forward(batch.images, batch.labels, batch.random_values)
        # DDP weights all ranks' gradients equally, but their shards can differ in size.
        (loss * (batch.global_fraction * self.process_group.world_size)).backward()
        return torch.stack([loss.detach(), score]) * batch.global_fraction

    def run_validation(self, val: Split) -> Tensor:
        """Return the mean [loss, score] on `val`. Each rank evaluates one shard of the images."""
        self.process_group.broadcast(*self.model.buffers())
        shard = self.process_group.get_shard(0, len(val))
        totals = torch.zeros(2, device=self.model.device)
        labels = self._objective.task_loss.to_targets(val.labels[shard]).to(self.model.device)
        if len(labels):
            with self._objective.create_autocast_context():
                logits = predict_logits(self.model, val.images[shard])
            totals[0] = self._objective.loss_function(logits, labels).detach() * len(labels)
            totals[1] = self._objective.task_loss.compute_per_image_scores(logits, labels).sum()
        return self.process_group.all_reduce_sum(totals) / max(len(val), 1)

    def get_state(self) -> dict[str, Tensor]:
        """Return the live model and optimizer tensors. Copying into them restores a run."""
        states = {"model": self.model.state_dict(), "optimizer": self.optimizer.get_state()}
        return {
            f"{prefix}.{name}": tensor
            for prefix, state in states.items()
            for name, tensor in state.items()
        }
