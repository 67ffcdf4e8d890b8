"""Computes a batch's gradient as the sum over micro-batches, which run on parallel threads."""

import copy
from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor, nn

from steadfit.training.dataloader import Batch


class MicroBatchRunner:
    """Data parallelism across threads, for an `objective` that returns a batch's loss and score.

    Each micro-batch runs on a replica of `objective` that shares its parameters. BatchNorm
    normalizes each micro-batch separately.
    """

    def __init__(self, objective: nn.Module, micro_batch_size: int, pool: Executor) -> None:
        self._replicas = [objective]
        self._micro_batch_size = micro_batch_size
        self._pool = pool
        self._is_sequential = True  # until a step has run without using the random generator
        self._parameters = [p for p in objective.parameters() if p.requires_grad]
        self._running_stats = [_get_running_stats(objective)]  # one list per replica

    def backward(self, batch: Batch) -> Tensor:
        """Set each parameter's gradient for `batch`, and return the tensor [loss, score]."""
        replica_count = max(1, len(batch.labels) // self._micro_batch_size)
        self._create_replicas(replica_count)
        self._broadcast_running_stats(replica_count)
        results = self._run_micro_batches(batch, replica_count)
        self._average_running_stats(replica_count)

        # The fused optimizers require a gradient to have its parameter's memory layout.
        gradients = [torch.zeros_like(parameter) for parameter in self._parameters]
        loss_and_score = torch.zeros(2)
        for result in results:  # in a fixed order, whichever thread finished first
            torch._foreach_add_([*gradients, loss_and_score], result)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss_and_score

    def _create_replicas(self, replica_count: int) -> None:
        while len(self._replicas) < replica_count:
            # deepcopy reuses the objects in its memo, so the parameters are shared.
            memo = {id(parameter): parameter for parameter in self._replicas[0].parameters()}
            self._replicas.append(copy.deepcopy(self._replicas[0], memo=memo))
            self._running_stats.append(_get_running_stats(self._replicas[-1]))

    def _broadcast_running_stats(self, replica_count: int) -> None:
        main_stats, *replica_stats = self._running_stats[:replica_count]
        if not main_stats:
            return
        for stats in replica_stats:
            torch._foreach_copy_(stats, main_stats)

    def _average_running_stats(self, replica_count: int) -> None:
        main_stats, *replica_stats = self._running_stats[:replica_count]
        if not main_stats:
            return
        for stats in replica_stats:
            torch._foreach_add_(main_stats, stats)
        torch._foreach_div_(main_stats, replica_count)

    def _run_micro_batches(self, batch: Batch, replica_count: int) -> list[list[Tensor]]:
        tensors = batch.images, batch.labels, batch.random_values
        chunks = [tensor.tensor_split(replica_count) for tensor in tensors]
        compute_gradients = partial(self._compute_gradients, len(batch.labels))
        if not self._is_sequential:
            return list(self._pool.map(compute_gradients, self._replicas, *chunks))
        rng_state = torch.get_rng_state()
        results = list(map(compute_gradients, self._replicas, *chunks))
        self._is_sequential = not torch.equal(rng_state, torch.get_rng_state())
        return results

    def _compute_gradients(
        self, batch_size: int, replica: nn.Module, *tensors: Tensor
    ) -> list[Tensor]:
        """Return the gradients and then [loss, score], weighted by the micro-batch's size."""
        loss, score = replica(*tensors)
        fraction = len(tensors[0]) / batch_size
        gradients = torch.autograd.grad(loss * fraction, self._parameters, materialize_grads=True)
        return [*gradients, torch.stack([loss.detach(), score]) * fraction]


def _get_running_stats(module: nn.Module) -> list[Tensor]:
    """Return the running means and variances of the layers that are in training mode."""
    layers = (layer for layer in module.modules() if layer.training)
    buffers = (pair for layer in layers for pair in layer.named_buffers(recurse=False))
    return [buffer for name, buffer in buffers if name.startswith("running_")]
