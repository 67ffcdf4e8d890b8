"""Reader for CIFAR-10 and CIFAR-100, in their pickle and binary versions."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from steadfit.data.manifest import (
    LabelProvenance,
    Manifest,
    Sample,
    SplitProvenance,
    build_array_samples,
)
from steadfit.data.source_files import get_basename, get_directory
from steadfit.data.sources.context import SourceContext
from steadfit.runtime.errors import SteadfitError

_BATCH_FILE_PATTERN = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_METADATA_FILE_NAMES = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_BYTES_PER_IMAGE = 3 * 32 * 32
_NUMPY_PICKLE_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


def read_cifar(context: SourceContext) -> Manifest | None:
    """Read the source's CIFAR batch files, or return None if it has none."""
    other_files = context.files.other_files
    batch_files = [
        file for file in other_files if _BATCH_FILE_PATTERN.fullmatch(get_basename(file))
    ]
    if not batch_files:
        return None
    directories = sorted(set(map(get_directory, batch_files)))
    if len(directories) > 1:
        raise SteadfitError(
            f"There are CIFAR files in {', '.join(directories)}. Keep only one directory."
        )
    candidates = (directories[0] + name for name in _METADATA_FILE_NAMES)
    metadata_file = next((file for file in candidates if file in other_files), "")
    with _wrap_parse_errors(metadata_file):
        class_names = _read_class_names(context.get_path(metadata_file)) if metadata_file else []

    test_files = [file for file in batch_files if get_basename(file).startswith("test")]
    train_files = [file for file in batch_files if file not in test_files]
    train_samples = _read_samples(context, train_files, class_names, "train")
    test_samples = _read_samples(context, test_files, class_names, "test")
    return Manifest(
        tuple(train_samples + test_samples),
        context.files,
        LabelProvenance(tuple(batch_files)),
        tuple(SplitProvenance(file=file) for file in test_files),
        context.get_skipped_files([*batch_files, metadata_file]),
        class_order=tuple(class_names),
        has_categorical_labels=True,
    )


def _read_samples(
    context: SourceContext, batch_files: list[str], class_names: list[str], split: str
) -> list[Sample]:
    if not batch_files:
        return []
    batches, labels = [], []
    for file in batch_files:
        with _wrap_parse_errors(file):
            pixels, class_indices = _read_batch(context.get_path(file))
            labels += [
                (class_names[index] if class_names else str(index),) for index in class_indices
            ]
        batches.append(pixels)
    images = np.concatenate(batches).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return build_array_samples(images, labels, split, batch_files[0])


@contextmanager
def _wrap_parse_errors(file: str) -> Iterator[None]:
    try:
        yield
    except (
        pickle.UnpicklingError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
    ) as error:
        raise SteadfitError(f"{file} is not a CIFAR file, or is corrupt ({error}).") from error


def _read_batch(path: Path) -> tuple[np.ndarray, list[int]]:
    """Return the N×3072 channel-first pixels and the N class indices of a batch file."""
    if path.suffix == ".bin":
        label_bytes = 1 if "batch" in path.name else 2  # CIFAR-100 has a coarse, then a fine label
        rows = np.fromfile(path, np.uint8).reshape(-1, label_bytes + _BYTES_PER_IMAGE)
        return rows[:, label_bytes:], rows[:, label_bytes - 1].tolist()
    batch = _load_pickle(path)
    labels = batch["labels"] if "labels" in batch else batch["fine_labels"]
    pixels = np.frombuffer(batch["data"].content, np.uint8)
    return pixels.reshape(len(labels), _BYTES_PER_IMAGE), labels


def _read_class_names(path: Path) -> list[str]:
    if path.suffix == ".txt":
        return path.read_text(encoding="utf-8").split()
    metadata = _load_pickle(path)
    return list(map(_decode_string, metadata.get("label_names") or metadata["fine_label_names"]))


def _decode_string(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _load_pickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _RestrictedUnpickler(file, encoding="bytes").load()
    return {_decode_string(key): value for key, value in content.items()}


class _NumpyStub:
    """Replaces NumPy's classes during unpickling, and stores only an array's raw bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.content = arguments[0]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.content = state[-1]


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that never imports or calls a global that the file references."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # protocol 2 serializes bytes this way
            return lambda text, _: text.encode("latin-1")
        if module.startswith("numpy") and name in _NUMPY_PICKLE_NAMES:
            return _NumpyStub
        raise pickle.UnpicklingError(f"it references {module}.{name}, which is never run")
