"""The callbacks that print a run's progress and update its run record."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from steadfit.core.progress import tqdm
from steadfit.runtime.errors import SteadfitError
from steadfit.tasks.metric import Metric
from steadfit.training.callbacks.run_record import RunRecord
from steadfit.training.config.schema import OptimizationConfig
from steadfit.training.results import Callback, EpochMetrics

if TYPE_CHECKING:
    from steadfit.models.classifier import Classifier

# Each save rewrites every row, so a longer record is saved only once a second.
_MAX_ROWS_FOR_IMMEDIATE_SAVE = 200


class ProgressCallback(Callback):
    """Shows a progress bar, and prints one line of metrics per validation."""

    def __init__(
        self, optimization: OptimizationConfig | None, metric: Metric, start_step: int
    ) -> None:
        self.metric = metric
        self.epoch_count = optimization.epochs if optimization else 0
        self._epoch_start_time = time.monotonic()
        total_steps = optimization.total_steps if optimization else 0
        # The delay hides the bar until its first update, so the model summary prints above it.
        self.progress_bar = tqdm(
            total=total_steps,
            initial=start_step,
            unit=" steps",
            disable=None,
            leave=False,
            delay=0.1,
        )

    def on_train_start(self, model: "Classifier", images: np.ndarray) -> None:
        self.progress_bar.unpause()  # excludes building the model from the rate
        self._epoch_start_time = time.monotonic()

    def on_losses(self, first_step: int, losses: list[float]) -> None:
        self.progress_bar.set_postfix(loss=f"{sum(losses) / len(losses):.3f}", refresh=False)
        self.progress_bar.update(len(losses))

    def on_validation_end(self, metrics: EpochMetrics) -> None:
        line = f"epoch {metrics.epoch:g}/{self.epoch_count}" if metrics.step else "head"
        title, format_value = self.metric.title, self.metric.format_value
        line += f"  train loss {metrics.train_loss:.4f} {title} {format_value(metrics.train_score)}"
        if metrics.val_score is not None:
            line += f"  val loss {metrics.val_loss:.4f} {title} {format_value(metrics.val_score)}"
        self.progress_bar.write(f"{line}  {time.monotonic() - self._epoch_start_time:.1f} s")
        self._epoch_start_time = time.monotonic()


class RunLogger(Callback):
    """Updates and saves the run record that `steadfit runs` reads."""

    def __init__(
        self, record: RunRecord, metric: Metric, run_directory: Path, start_step: int
    ) -> None:
        self.record = record
        self.metric = metric
        self.run_directory = run_directory
        record.rows = [row for row in record.rows if row["step"] <= start_step]
        self._start_time = time.monotonic() - record.seconds
        self._epoch_start_time = self._start_time + sum(row["epoch_seconds"] for row in record.rows)
        self.save()

    def on_train_start(self, model: "Classifier", images: np.ndarray) -> None:
        # Exclude building the model from the duration of the first epoch.
        self._epoch_start_time += time.monotonic() - self._start_time - self.record.seconds

    def on_losses(self, first_step: int, losses: list[float]) -> None:
        if time.monotonic() - self._start_time >= self.record.seconds + 1:
            self.save()

    def on_validation_end(self, metrics: EpochMetrics) -> None:
        now = time.monotonic()
        epoch_seconds = round(now - self._epoch_start_time, 3)
        self._epoch_start_time = now
        self.record.rows.append(metrics.to_row(self.metric) | {"epoch_seconds": epoch_seconds})
        if len(self.record.rows) <= _MAX_ROWS_FOR_IMMEDIATE_SAVE:
            self.save()

    def save(self) -> None:
        self.record.seconds = round(time.monotonic() - self._start_time, 3)
        self.record.save(self.run_directory)


@contextmanager
def open_logging_callbacks(
    optimization: OptimizationConfig | None,
    metric: Metric,
    record: RunRecord,
    run_directory: Path,
    start_step: int,
) -> Iterator[list[Callback]]:
    """Yield the logging callbacks. On exit, save `record` as finished, failed or interrupted."""
    logger = RunLogger(record, metric, run_directory, start_step)
    progress = ProgressCallback(optimization, metric, start_step)
    status = "interrupted"
    try:
        yield [logger, progress]
        status = "finished"
    except Exception:
        status = "failed"
        raise
    finally:
        progress.progress_bar.close()
        record.status = status
        with suppress(SteadfitError):  # a full disk must not mask the original error
            logger.save()
