"""Replays the whole training step as a CUDA graph, so that a step costs Python one launch."""

import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from steadfit.runtime.errors import summarize_error
from steadfit.training.dataloader import Batch
from steadfit.training.step import TrainStep


def capture_cuda_graph(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `function` as a CUDA graph, and return a function that replays the graph."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Warm up: CUDA libraries initialize on first use, which cannot be captured.
        function()
        function()
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                output = function()
        except RuntimeError:
            # A failed capture leaves the random generator in capture mode until a capture ends.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
                torch.zeros(1, device="cuda")
            raise
    torch.cuda.synchronize()

    def replay_graph() -> Tensor:
        graph.replay()
        return output

    return replay_graph


class CudaGraphStep:
    """Wraps a `TrainStep` in one CUDA graph per batch size. Runs eagerly if a capture fails."""

    def __init__(self, train_step: TrainStep) -> None:
        self.train_step = train_step
        # By batch size: the graph's static inputs, and the function that replays it.
        self._graphs: dict[int, tuple[Batch, Callable[[], Tensor]]] = {}
        self._has_capture_failed = False

    def __call__(self, batch: Batch) -> Tensor:
        if len(batch.labels) not in self._graphs and not self._has_capture_failed:
            self._capture_step(batch)
        if self._has_capture_failed:
            return self.train_step(batch)
        static_inputs, replay_graph = self._graphs[len(batch.labels)]
        static_inputs.images.copy_(batch.images)
        static_inputs.labels.copy_(batch.labels)
        static_inputs.random_values.copy_(batch.random_values)
        return replay_graph()

    def _capture_step(self, batch: Batch) -> None:
        """Capture a graph for `batch`'s size, then undo the warmup's effect on state and seeds."""
        static_inputs = Batch(
            batch.images.clone(),
            batch.labels.clone(),
            batch.random_values.clone(),
            batch.global_fraction,
        )
        state = self.train_step.get_state()
        saved_state = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        try:
            run_step = partial(self.train_step, static_inputs)
            self._graphs[len(batch.labels)] = static_inputs, capture_cuda_graph(run_step)
        except RuntimeError as error:
            self._has_capture_failed = True
            print(f"CUDA graph capture failed ({summarize_error(error)}); running in eager mode.")
        if self._has_capture_failed:
            # A graph's memory pool lives as long as the graph, or any tensor in it. Eager steps
            # need that memory, as the capture may have failed by running out of it.
            self._graphs.clear()
            self.train_step.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
        for name, tensor in state.items():
            tensor.copy_(saved_state[name])
        self.train_step.reseed_generators()
