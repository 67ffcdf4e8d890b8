"""The TensorBoard and run record callbacks."""

import errno
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from steadfit.runtime.errors import SteadfitError
from steadfit.tasks.metric import ACCURACY
from steadfit.training.callbacks import progress
from steadfit.training.callbacks.run_record import RunRecord, read_run_records
from steadfit.training.callbacks.tensorboard import TensorBoardLogger, open_event_writer
from tests.support.builders import TrainingHarness


@pytest.mark.parametrize(
    "overrides", [{}, {"model": "cnn"}, {"model": "custom.example:small_net"}], ids=str
)
def test_model_graph_is_logged_to_tensorboard(prepared_dataset, tmp_path, overrides):
    run = TrainingHarness(prepared_dataset, max_steps=1, **overrides)
    with open_event_writer(tmp_path) as writer:
        run.fit(TensorBoardLogger(writer, run.config, ACCURACY, {}, 0))
    assert EventAccumulator(str(tmp_path)).Reload().Graph().node


def test_resumed_run_hides_events_after_its_checkpoint(tmp_path):
    for start_step, losses in ((0, [1, 1, 1, 1]), (2, [2])):
        with open_event_writer(tmp_path) as writer:
            logger = TensorBoardLogger(writer, None, ACCURACY, {}, start_step)
            logger.on_losses(start_step + 1, losses)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss/step")
    assert [(event.step, event.value) for event in events] == [(1, 1), (2, 1), (3, 2)]


def test_full_disk_in_writer_thread_raises_without_traceback(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    thread_exceptions = []
    monkeypatch.setattr(threading, "excepthook", thread_exceptions.append)
    with pytest.raises(SteadfitError, match="No space left"), open_event_writer(tmp_path) as writer:
        monkeypatch.setattr(RecordWriter, "write", raise_disk_full)
        TensorBoardLogger(writer, None, ACCURACY, {}, 0).on_losses(1, [0.5] * 100_000)
    assert not thread_exceptions


def test_long_run_record_is_throttled_and_ends_with_all_rows(
    prepared_dataset, tmp_path, monkeypatch
):
    save_calls, original_save = [], RunRecord.save
    monkeypatch.setattr(RunRecord, "save", lambda *args: save_calls.append(original_save(*args)))
    monkeypatch.setattr(progress, "_MAX_ROWS_FOR_IMMEDIATE_SAVE", 5)
    monkeypatch.setattr(progress.time, "monotonic", lambda: 0.0)
    run = TrainingHarness(prepared_dataset, model="linear", max_steps=40, val_every=1)
    record = RunRecord("a", "b", {})
    with progress.open_logging_callbacks(
        run.config, ACCURACY, record, tmp_path / "a", 0
    ) as callbacks:
        run.fit(*callbacks)
    assert len(save_calls) == 1 + 5 + 1  # at the start, for the first 5 rows, and at the end
    assert len(read_run_records(tmp_path)[tmp_path / "a"].rows) == 40
