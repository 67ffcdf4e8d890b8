"""Loads batches from a split's image array. A batch is a function of the seed and the step."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadfit.core.distributed import ProcessGroup
from steadfit.formats.dataset import Split
from steadfit.models.classifier import Classifier
from steadfit.runtime.concurrency import map_in_order
from steadfit.training.augment import FLIP_COLUMN, IDENTITY_RANDOM_VALUES, RANDOM_VALUES_PER_IMAGE
from steadfit.training.config.schema import OptimizationConfig, TrainerConfig
from steadfit.training.losses import create_task_loss


class Batch(NamedTuple):
    """This rank's shard of a global batch."""

    images: Tensor
    labels: Tensor
    random_values: Tensor  # for `augment_batch`
    global_fraction: float  # the shard's size divided by the global batch's


def iterate_batches(
    config: TrainerConfig,
    train: Split,
    first_step: int,
    model: Classifier,
    process_group: ProcessGroup,
) -> Iterator[Batch]:
    """Yield this rank's shard of each batch from `first_step` (0-based), on `model`'s device."""
    device, task_loss = model.device, create_task_loss(model.card)
    resident_images = torch.tensor(train.images, device=device) if config.in_memory else None
    offsets = [0, *accumulate(config.batch_sizes)]
    steps_per_epoch = len(config.batch_sizes)

    def iterate_epoch(epoch: int) -> Iterator[Batch]:
        order, random_values = sample_epoch(config, train.strata, epoch)
        # One transfer to the device per epoch. A step then only takes views.
        device_order = torch.from_numpy(order).to(device)
        device_random_values = torch.from_numpy(random_values).to(device)
        labels = task_loss.to_targets(train.labels[order]).to(device)

        def load_batch(batch_index: int) -> Batch:
            shard = process_group.get_shard(offsets[batch_index], offsets[batch_index + 1])
            if resident_images is None:
                images = torch.from_numpy(train.images[order[shard]]).to(device)
            else:
                images = resident_images.index_select(0, device_order[shard])
            global_fraction = len(images) / config.batch_sizes[batch_index]
            return Batch(images, labels[shard], device_random_values[shard], global_fraction)

        epoch_start_step = epoch * steps_per_epoch
        batch_indices = range(
            max(first_step - epoch_start_step, 0),
            min(steps_per_epoch, config.total_steps - epoch_start_step),
        )
        if config.in_memory or not config.prefetch_threads:
            yield from map(load_batch, batch_indices)
        else:
            max_pending = 2 * config.prefetch_threads
            with ThreadPoolExecutor(config.prefetch_threads) as pool:
                yield from map_in_order(pool, load_batch, batch_indices, max_pending=max_pending)

    for epoch in range(first_step // steps_per_epoch, config.epochs):
        yield from iterate_epoch(epoch)


def iterate_batch_indices(config: OptimizationConfig, strata: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the row indices of each global batch, from the first step to the last."""
    offsets = [0, *accumulate(config.batch_sizes)]
    orders = (
        _sample_order(config, strata, _create_epoch_rng(config, epoch))
        for epoch in range(config.epochs)
    )
    batches = (order[start:stop] for order in orders for start, stop in pairwise(offsets))
    return islice(batches, config.total_steps)


def sample_epoch(
    config: TrainerConfig, strata: np.ndarray, epoch: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of `epoch` in order, and the random values that augment each."""
    image_count = len(strata)
    rng = _create_epoch_rng(config, epoch)
    order = _sample_order(config, strata, rng)
    random_values = rng.random((image_count, RANDOM_VALUES_PER_IMAGE), np.float32)
    if config.sampling == "uniform":
        # Alternating flip: each image is flipped in every other epoch, which beats random flips.
        initial_flips = np.random.default_rng([config.seed, 0]).integers(2, size=image_count)
        random_values[:, FLIP_COLUMN] = (initial_flips[order] + epoch) % 2
    if epoch >= config.epochs - config.augment.plain_epochs:
        random_values[:, FLIP_COLUMN + 1 :] = IDENTITY_RANDOM_VALUES
    return order, random_values


def _create_epoch_rng(config: OptimizationConfig, epoch: int) -> np.random.Generator:
    return np.random.default_rng([config.seed, 1, epoch])


def _sample_order(
    config: OptimizationConfig, strata: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    image_count = len(strata)
    if config.sampling == "balanced":
        weights = 1 / np.bincount(strata)[strata]
        return rng.choice(image_count, image_count, p=weights / weights.sum())
    return rng.permutation(image_count) if config.shuffle else np.arange(image_count)
