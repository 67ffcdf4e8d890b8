"""Atomic writes, with files that another program has locked or a killed process left behind."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from steadfit.core.io import write_bytes, write_csv
from steadfit.training.callbacks.run_record import (
    RunRecord,
    prepare_run_directory,
    read_run_records,
)
from tests.support.builders import REPOSITORY_ROOT
from tests.support.projects import linux_only

SCRIPT_PRELUDE = (
    "import pathlib, sys; from steadfit.core import io; path = pathlib.Path(sys.argv[1])\n"
)
WRITE_SCRIPT = f"{SCRIPT_PRELUDE}io.write_bytes(path, b'')"
BLOCKING_WRITE_SCRIPT = (
    f"{SCRIPT_PRELUDE}with io.open_atomic(path): print(flush=True); sys.stdin.read()"
)


@pytest.fixture
def fail_next_renames(monkeypatch):
    """Return a function that makes the next `count` renames fail, like a file lock on Windows."""
    pending_errors = []

    def add_failures(rename):
        def rename_or_fail(path, target):
            if pending_errors:
                raise pending_errors.pop()
            return rename(path, target)

        return rename_or_fail

    for method_name in ("replace", "rename"):
        monkeypatch.setattr(Path, method_name, add_failures(getattr(Path, method_name)))

    def set_failure_count(count):
        pending_errors[:] = [PermissionError(13, "Access is denied")] * count

    return set_failure_count


def test_atomic_write_retries_while_file_is_locked(tmp_path, fail_next_renames):
    fail_next_renames(3)
    write_bytes(tmp_path / "model", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_locked_run_record_neither_fails_nor_blocks_training(tmp_path, fail_next_renames):
    run_directory = tmp_path / "run"
    record = RunRecord("run", "key", {})
    record.save(run_directory)
    fail_next_renames(10_000)
    start_time = time.monotonic()
    record.save(run_directory)
    assert time.monotonic() - start_time < 1
    resumed_record = RunRecord("again", "key", {})
    assert prepare_run_directory(tmp_path, resumed_record, is_resumed=True) == run_directory

    fail_next_renames(3)
    record.status = "finished"
    record.save(run_directory)
    assert read_run_records(tmp_path)[run_directory].status == "finished"
    assert [path.name for path in run_directory.glob("*")] == ["run.json"]


@linux_only
def test_write_removes_temp_files_of_killed_processes_only(tmp_path):
    def start_writer(script, filename):
        command = [sys.executable, "-c", script, tmp_path / filename]
        return subprocess.Popen(
            command, cwd=REPOSITORY_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    killed_writer = start_writer(BLOCKING_WRITE_SCRIPT, "killed")
    live_writer = start_writer(BLOCKING_WRITE_SCRIPT, "live")
    killed_writer.stdout.readline()
    live_writer.stdout.readline()
    killed_writer.kill()
    killed_writer.communicate()
    start_writer(WRITE_SCRIPT, "next").communicate()
    live_writer.communicate()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["live", "next"]


def test_csv_does_not_escape_scientific_notation(tmp_path):
    write_csv(tmp_path / "table.csv", ["x"], [["-2e-05"], ["-2e-05+A1"]])
    assert (tmp_path / "table.csv").read_text().split() == ["x", "-2e-05", "'-2e-05+A1"]
