"""NumPy files: .npz archives of named arrays, and large .npy arrays written row by row."""

import hashlib
import io
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from steadfit.core.io import compute_sha256, open_atomic
from steadfit.runtime.errors import wrap_read_errors


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` atomically as an .npz file, without pickling."""
    with open_atomic(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read all arrays of an .npz file into memory."""
    with wrap_read_errors(path), np.load(path) as archive:
        return dict(archive)


def save_rows(path: Path, rows: Iterable[np.ndarray], dtype: str, shape: tuple[int, ...]) -> str:
    """Stream `rows` to an .npy file of the total `shape`, and return the file's SHA-256."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    digest = hashlib.sha256()
    with open_atomic(path) as file:
        for chunk in chain([header.getvalue()], (row.tobytes() for row in rows)):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def load_rows(path: Path, expected_sha256: str | None = None) -> np.ndarray:
    """Memory-map an .npy file read-only, after verifying `expected_sha256` if it is set."""
    with wrap_read_errors(path):
        if expected_sha256 and compute_sha256(path) != expected_sha256:
            raise ValueError("its SHA-256 differs from the one that its stage recorded")
        rows: np.ndarray = np.load(path, mmap_mode="r")
        return rows
