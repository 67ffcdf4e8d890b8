"""File I/O: atomic and platform-independent writes, hashing, and temporary paths."""

import errno
import functools
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

from steadfit.runtime import spreadsheets
from steadfit.runtime.errors import SteadfitError, wrap_read_errors

REPLACE_TIMEOUT_SECONDS = 3.0  # how long to wait for another program to close a file
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Temporary names include the host, because on a shared disk a PID alone is ambiguous.
_HOST_ID = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_TEMP_NAME_PATTERN = re.compile(rf"\.{_HOST_ID}-(?P<pid>\d+)-\w+\.partial")
# The script's stdin reaches EOF when this process exits, even after SIGKILL.
_CLEANUP_SCRIPT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"

# Holding these keeps their stdin open, so they delete their directories when this process exits.
_pending_cleanup_processes: list[subprocess.Popen] = []


class FileInUseError(SteadfitError):
    """A file cannot be replaced, as on Windows while another program has it open."""


def write_bytes(
    path: Path, content: bytes, timeout_seconds: float = REPLACE_TIMEOUT_SECONDS
) -> None:
    """Write `content` to `path` with `open_atomic`."""
    with open_atomic(path, timeout_seconds) as file:
        file.write(content)


def write_json(path: Path, value: Any, timeout_seconds: float = REPLACE_TIMEOUT_SECONDS) -> None:
    """Write `value` atomically as indented UTF-8 JSON. NaN and infinity raise ValueError."""
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode(), timeout_seconds)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file atomically, with spreadsheet formulas escaped."""
    with open_atomic(path) as file:
        spreadsheets.write_escaped_csv(file, header, rows)


def read_json(path: Path) -> Any:
    """Parse a stage's JSON output. Raise SteadfitError if it is missing or corrupt."""
    with wrap_read_errors(path):
        return json.loads(path.read_bytes())


def read_record[T](record_type: type[T], path: Path) -> T:
    """Parse the JSON file at `path`, and validate it as the dataclass `record_type`."""
    with wrap_read_errors(path):
        return TypeAdapter(record_type).validate_python(read_json(path))


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to an error that names `path`, which a disk-full error does not."""
    try:
        yield
    except OSError as error:
        raise SteadfitError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the disk's free space and permissions, then run the same command again."
        ) from error


@contextmanager
def open_atomic(
    path: Path, timeout_seconds: float = REPLACE_TIMEOUT_SECONDS
) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` if the block succeeds.

    While another program has `path` locked, retry for up to `timeout_seconds`.
    """
    temp_path = make_temp_path(path.parent)
    try:
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_stale_temp_paths_once(path.parent.absolute())
            with temp_path.open("wb") as file:
                yield file
            _replace_with_retries(temp_path, path, timeout_seconds)
    finally:
        with suppress(OSError):
            temp_path.unlink()


def _replace_with_retries(temp_path: Path, path: Path, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            temp_path.replace(path)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                raise FileInUseError(
                    f"Cannot replace {path}: another program has it open, or it is protected. "
                    "Close it there, then run the same command again."
                ) from error
            time.sleep(0.02)


def make_temp_path(directory: Path) -> Path:
    """Return a path in `directory` that is unique across processes, and that git and DVC ignore."""
    return directory / f".{_HOST_ID}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial"


def remove_stale_temp_paths(directory: Path) -> None:
    """Remove the paths from `make_temp_path` in `directory` whose processes have exited."""
    for path in directory.glob(".*.partial"):
        match = _TEMP_NAME_PATTERN.fullmatch(path.name)
        if not match or _is_process_running(int(match["pid"])):
            continue
        with suppress(OSError):  # another process may be removing it too
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


@functools.cache
def _remove_stale_temp_paths_once(directory: Path) -> None:
    remove_stale_temp_paths(directory)


def _is_process_running(pid: int) -> bool:
    import psutil  # imported lazily, because most runs find no temporary paths

    return bool(psutil.pid_exists(pid))


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    """Create an empty directory under TMPDIR, and remove it after the block.

    It may hold the user's images, so it is removed even if this process is killed.
    """
    directory = Path(tempfile.mkdtemp(prefix="steadfit-"))
    try:
        with remove_directory_on_exit(directory):
            yield directory
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        raise SteadfitError(
            f"Cannot write to {directory.parent}: {error.strerror}. Free some space there, or "
            "set TMPDIR to a directory on a larger disk."
        ) from error


@contextmanager
def remove_directory_on_exit(directory: Path) -> Iterator[None]:
    """Remove `directory` after the block.

    A child process does so if this one cannot: after SIGKILL, or if Windows has its files mapped.
    """
    cleanup_process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that it survives a signal sent to this process group
    )
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        if directory.exists():
            _pending_cleanup_processes.append(cleanup_process)
        else:
            with cleanup_process:
                cleanup_process.kill()


def compute_file_digest(path: Path, algorithm: str) -> str:
    """Return the hex digest of the file at `path`. `algorithm` is a hashlib name."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def compute_sha256(path: Path) -> str:
    return compute_file_digest(path, "sha256")


def compute_tree_sha256(paths: Iterable[Path]) -> str:
    """Hash the base name and content of every file in `paths`, recursing into directories."""
    lines = []
    for path in paths:
        path.stat()  # a missing path must raise, or it would be silently omitted from the hash
        for file_path in (path, *path.rglob("*")):
            if file_path.is_file() and "__pycache__" not in file_path.parts:
                lines.append(f"{file_path.name} {compute_sha256(file_path)}")
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def get_workspace_root() -> Path:
    """Return a stage's project root. For a queued experiment, it is the original, not the copy."""
    return Path(os.environ.get("DVC_ROOT", "."))


def find_project_root() -> Path | None:
    """Return the working directory or its nearest ancestor that contains dvc.yaml, if any."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        if (directory / "dvc.yaml").exists():
            return directory
    return None
