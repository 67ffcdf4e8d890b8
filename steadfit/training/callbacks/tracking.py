"""Opens the logs of a run: its record under runs/, the progress bar and TensorBoard."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from steadfit.core.params import Params
from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks import get_task_type
from steadfit.training.callbacks.progress import open_logging_callbacks
from steadfit.training.callbacks.run_record import RunRecord, prepare_run_directory
from steadfit.training.config.schema import OptimizationConfig
from steadfit.training.results import Callback


@dataclass(frozen=True)
class TrackedRun:
    """A run whose logs are open."""

    callbacks: list[Callback]
    results: dict[str, float]  # entries go into the run record


@contextmanager
def track_run(
    params: Params,
    metadata: ModelMetadata,
    runs_directory: Path,
    run_key: str,
    optimization: OptimizationConfig | None,
    start_step: int,
) -> Iterator[TrackedRun]:
    """Log a run to the subdirectory of `runs_directory` that is named after the DVC experiment."""
    name = os.environ.get("DVC_EXP_NAME") or f"workspace-{run_key[:6]}"
    record = RunRecord(name, run_key, metadata.collect_run_params(params.data.to_flat_dict()))
    directory = prepare_run_directory(runs_directory, record, is_resumed=start_step > 0)
    metric = get_task_type(metadata.task).metric
    with ExitStack() as stack:
        callbacks = stack.enter_context(
            open_logging_callbacks(optimization, metric, record, directory, start_step)
        )
        if params.tensorboard:
            # A slow import.
            from steadfit.training.callbacks.tensorboard import TensorBoardLogger, open_event_writer

            writer = stack.enter_context(open_event_writer(directory))
            logger = TensorBoardLogger(writer, optimization, metric, record.params, start_step)
            callbacks = [logger, *callbacks]
        yield TrackedRun(callbacks, record.results)
