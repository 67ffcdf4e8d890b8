"""A persistent cache of per-image results, keyed by content hash. It is always safe to delete."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from steadfit.core.io import wrap_write_errors
from steadfit.runtime.errors import SteadfitError

_BUSY_TIMEOUT_SECONDS = 600  # how long to wait for another experiment's write lock


class DiskCache:
    """A checksummed key-value store in SQLite. It survives SIGKILL, and experiments share it."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def __contains__(self, key: bytes) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: bytes) -> bytes:
        value = self.get(key)
        if value is None:
            raise sqlite3.DataError("an entry was corrupted during this run")
        return value

    def list_keys(self) -> set[bytes]:
        """Return all keys without reading their values, so some entries may be corrupt."""
        return {key for (key,) in self._connection.execute("SELECT CAST(image AS BLOB) FROM kept")}

    def get(self, key: bytes) -> bytes | None:
        """Return the value for `key`, or None if it is missing or corrupt."""
        query = "SELECT CAST(content AS BLOB), CAST(checksum AS INTEGER) FROM kept WHERE image = ?"
        for value, checksum in self._connection.execute(query, (key,)).fetchall():
            if value is not None and checksum == _compute_checksum(key, value):
                return bytes(value)
        return None

    def add(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        """Insert or replace the (key, value) pairs `items` in one transaction."""
        rows = [(key, _compute_checksum(key, value), value) for key, value in items]
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO kept VALUES (?, ?, ?)", rows)


@contextmanager
def open_cache(cache_directory: Path, cache_key: str, max_files: int) -> Iterator[DiskCache]:
    """Open `cache_directory/<cache_key>.sqlite`, and evict all but the `max_files` last used.

    `cache_key` must identify every setting that affects the cached values.
    """
    path = cache_directory / f"{cache_key}.sqlite"
    try:
        with wrap_write_errors(path):
            cache_directory.mkdir(parents=True, exist_ok=True)
            if path.exists() and _is_corrupt(path):
                print(f"{path} is corrupt, so its entries will be recomputed.")
                path.unlink()
            path.touch()
        _evict_old_files(cache_directory, max_files)
        with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
            connection.execute("PRAGMA page_size = 32768")
            # A power failure may corrupt the file, which `_is_corrupt` detects on the next run.
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS kept (image PRIMARY KEY, checksum, content)"
            )
            yield DiskCache(connection)
    except sqlite3.Error as error:
        raise SteadfitError(
            f"Cannot use {path}: {error}. Check the disk's free space and permissions, then run "
            "the same command again."
        ) from error


def _compute_checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _is_corrupt(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
            connection.execute("SELECT image, checksum, content FROM kept LIMIT 0")
            return bool(connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",))
    except UnicodeDecodeError:  # SQLite's error message quoted the corrupt bytes
        return True
    except sqlite3.DatabaseError as error:
        error_name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
        if error_name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
            return path.stat().st_size > 0  # an empty file is new, and has no table yet
        raise  # for example, a full disk or a lock timeout


def _evict_old_files(cache_directory: Path, max_files: int) -> None:
    with suppress(OSError):  # another experiment may be evicting too, or have a file open
        paths = sorted(cache_directory.glob("*.sqlite"), key=lambda path: -path.stat().st_mtime_ns)
        for path in paths[max_files:]:
            path.unlink()
