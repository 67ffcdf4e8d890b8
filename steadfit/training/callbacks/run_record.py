"""The record of one run under runs/: its params, curves, durations and status."""

import json
import os
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from steadfit.core.io import REPLACE_TIMEOUT_SECONDS, FileInUseError, write_json

_RECORD_FILENAME = "run.json"
# The subdirectories of runs/ that hold checkpoints and caches.
_RESERVED_DIRECTORY_NAMES = ("resume", "features", "decoded")


@dataclass
class RunRecord:
    """The content of run.json. The field names are its keys."""

    name: str
    key: str
    params: dict[str, Any]
    started: float = field(default_factory=time.time)
    pid: int = field(default_factory=os.getpid)
    status: str = "running"  # then finished, failed or interrupted
    seconds: float = 0
    rows: list[dict[str, Any]] = field(default_factory=list)  # the curves, with epoch_seconds
    results: dict[str, float] = field(default_factory=dict)  # such as crossval_accuracy

    def save(self, run_directory: Path) -> None:
        """Write run.json into `run_directory`, unless a reader has the file locked."""
        # A reader must neither stop training nor slow it, so only the final save waits for one.
        timeout_seconds = 0 if self.status == "running" else REPLACE_TIMEOUT_SECONDS
        with suppress(FileInUseError):
            write_json(run_directory / _RECORD_FILENAME, asdict(self), timeout_seconds)


def read_run_records(runs_directory: Path) -> dict[Path, RunRecord]:
    """Return the records by run directory, oldest first. Skip corrupt ones: logs are disposable."""
    records = {}
    for path in runs_directory.glob(f"*/{_RECORD_FILENAME}"):
        try:
            records[path.parent] = RunRecord(**json.loads(path.read_bytes()))
        except (ValueError, TypeError, OSError):
            continue
    oldest_first = sorted(records, key=lambda directory: records[directory].started)
    return {directory: records[directory] for directory in oldest_first}


def prepare_run_directory(runs_directory: Path, record: RunRecord, is_resumed: bool) -> Path:
    """Return the directory for `record`'s logs, after deleting any stale content.

    If `is_resumed`, reuse the logs of the unfinished run with the same key, and copy that run's
    rows and duration into `record`.
    """
    records = read_run_records(runs_directory)
    directory = runs_directory / record.name
    # DVC allows the same experiment name on different commits.
    is_name_in_use = directory in records and records[directory].key != record.key
    if is_name_in_use or record.name in _RESERVED_DIRECTORY_NAMES:
        directory = runs_directory / f"{record.name}-{record.key[:6]}"

    previous_directory = _find_last_unfinished_run(records, record.key) if is_resumed else None
    if previous_directory != directory:
        shutil.rmtree(directory, ignore_errors=True)
    if previous_directory is None:
        return directory

    previous_record = records[previous_directory]
    record.seconds, record.rows = previous_record.seconds, previous_record.rows
    try:
        previous_directory.rename(directory)
    except OSError:  # Windows cannot rename a directory while TensorBoard reads a file in it
        return previous_directory
    return directory


def _find_last_unfinished_run(records: dict[Path, RunRecord], run_key: str) -> Path | None:
    for directory, record in reversed(records.items()):
        if record.key == run_key and record.status != "finished":
            return directory
    return None
