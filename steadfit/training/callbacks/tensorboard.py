"""The callback that logs a run to TensorBoard. It imports torch only to log a torch model."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from steadfit.core.io import wrap_write_errors
from steadfit.tasks.metric import Metric
from steadfit.training.config.schema import OptimizationConfig
from steadfit.training.results import Callback, EpochMetrics

if TYPE_CHECKING:
    from steadfit.models.classifier import Classifier

_MAX_HISTOGRAMS = 50  # per tensor and run


@contextmanager
def open_event_writer(run_directory: Path) -> Iterator[EventFileWriter]:
    """Open TensorBoard's writer on a new event file. torch's SummaryWriter would import torch."""
    previous_hook = threading.excepthook

    def ignore_writer_errors(arguments: threading.ExceptHookArgs) -> None:
        # The writer's next call raises its thread's exception again, so skip that traceback.
        if type(arguments.thread).__module__ != EventFileWriter.__module__:
            previous_hook(arguments)

    threading.excepthook = ignore_writer_errors
    try:
        with wrap_write_errors(run_directory):
            writer = EventFileWriter(str(run_directory), max_queue_size=0)  # 0 is unbounded
        with closing(writer):
            yield writer
    finally:
        threading.excepthook = previous_hook


class TensorBoardLogger(Callback):
    """Logs scalars and hyperparameters, and a trained model's inputs, graph and histograms."""

    def __init__(
        self,
        writer: EventFileWriter,
        optimization: OptimizationConfig | None,
        metric: Metric,
        hyperparameters: dict[str, Any],
        start_step: int,
    ) -> None:
        self.writer = writer
        self.metric = metric
        self.hyperparameters = hyperparameters
        self.start_step = start_step
        steps = optimization.validation_steps if optimization else [0]
        self._last_step = steps[-1]
        self._histogram_steps = set(steps[:: len(steps) // _MAX_HISTOGRAMS + 1])
        self._model: Classifier | None = None
        if start_step:  # makes TensorBoard purge what a killed run logged after its checkpoint
            self._add_event(start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def on_train_start(self, model: "Classifier", images: np.ndarray) -> None:
        from steadfit.training.callbacks.tensorboard_model import summarize_images, trace_graph

        self._model = model
        if not self.start_step:
            self._add_event(0, summary=summarize_images(images))
            if graph_def := trace_graph(model, images[:1]):
                self._add_event(0, graph_def=graph_def)

    def on_losses(self, first_step: int, losses: list[float]) -> None:
        for step, loss in enumerate(losses, first_step):
            self._add_scalars(step, {"loss/step": loss})

    def on_validation_end(self, metrics: EpochMetrics) -> None:
        scalars = {
            "loss/train": metrics.train_loss,
            "loss/val": metrics.val_loss,
            f"{self.metric.name}/train": metrics.train_score,
            f"{self.metric.name}/val": metrics.val_score,
            "lr": metrics.lr,
            "epoch": metrics.epoch,
        }
        self._add_scalars(metrics.step, scalars)
        if self._model is not None and metrics.step in self._histogram_steps:
            from steadfit.training.callbacks.tensorboard_model import summarize_parameters

            self._add_event(metrics.step, summary=summarize_parameters(self._model))
        if metrics.step == self._last_step:
            scalar_hyperparameters = {
                name: value if np.isscalar(value) else str(value)
                for name, value in self.hyperparameters.items()
            }
            self._add_event(metrics.step, summary=hparams_pb(scalar_hyperparameters))
            with wrap_write_errors(Path(self.writer.get_logdir())):
                self.writer.flush()  # so that a full disk fails the run before it saves a model

    def _add_scalars(self, step: int, scalars: dict[str, float | None]) -> None:
        values = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in scalars.items()
            if value is not None
        ]
        self._add_event(step, summary=Summary(value=values))

    def _add_event(self, step: int, **fields: Any) -> None:
        with wrap_write_errors(Path(self.writer.get_logdir())):
            self.writer.add_event(Event(wall_time=time.time(), step=step, **fields))
