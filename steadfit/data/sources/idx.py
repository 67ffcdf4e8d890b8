"""Reader for the IDX format of MNIST and similar datasets: a big-endian header, then raw bytes."""

import gzip
import math
import re
import struct
import zlib
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from steadfit.data.archives import check_uncompressed_size
from steadfit.data.manifest import (
    LabelProvenance,
    Manifest,
    Sample,
    SplitProvenance,
    build_array_samples,
)
from steadfit.data.sources.context import SourceContext
from steadfit.data.split_names import HELD_OUT_SPLITS, parse_split_name
from steadfit.runtime.errors import SteadfitError

_IDX_FILE_PATTERN = re.compile(r"(?:.*/)?(.*)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(?:\.gz)?")


def read_idx(context: SourceContext) -> Manifest | None:
    """Read the source's IDX files, or return None if it has none."""
    # Use one file per (prefix, role): some distributions include each both gzipped and raw.
    matches = filter(None, map(_IDX_FILE_PATTERN.fullmatch, context.files.other_files))
    files = {(match[1], match[2]): match[0] for match in matches}
    if not files:
        return None
    prefixes = sorted({prefix for prefix, _ in files})
    if len(set(map(parse_split_name, prefixes))) < len(prefixes):
        raise SteadfitError(
            f"data.source contains several IDX datasets ({', '.join(prefixes)}). Keep only one."
        )
    samples = [sample for prefix in prefixes for sample in _read_samples(context, files, prefix)]
    held_out_prefixes = [
        prefix for prefix in prefixes if parse_split_name(prefix) in HELD_OUT_SPLITS
    ]
    return Manifest(
        tuple(samples),
        context.files,
        LabelProvenance(tuple(files[prefix, "labels"] for prefix in prefixes)),
        tuple(SplitProvenance(file=files[prefix, "images"]) for prefix in held_out_prefixes),
        context.get_skipped_files(files.values()),
        has_categorical_labels=True,
    )


def _read_samples(
    context: SourceContext, files: dict[tuple[str, str], str], prefix: str
) -> list[Sample]:
    for role in ("images", "labels"):
        if (prefix, role) not in files:
            raise SteadfitError(f"data.source is missing the IDX file for {prefix}-{role}.")
    images_file, labels_file = files[prefix, "images"], files[prefix, "labels"]
    images = _load_array(context.get_path(images_file), 3, context.temp_directory)
    class_indices = _load_array(context.get_path(labels_file), 1, context.temp_directory)
    if len(images) != len(class_indices):
        raise SteadfitError(
            f"{prefix} has {len(images):,} images but {len(class_indices):,} labels."
        )
    labels = [(str(index),) for index in class_indices.tolist()]
    return build_array_samples(images[..., None], labels, parse_split_name(prefix), images_file)


def _load_array(path: Path, ndim: int, temp_directory: Path) -> np.ndarray:
    """Decompress the payload of an IDX file into `temp_directory`, and memory-map it as uint8."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{ndim + 1}I", file.read(4 * ndim + 4))
            if magic != 0x800 + ndim:
                raise ValueError(f"its magic number is {magic:#x}, expected {0x800 + ndim:#x}")
            expected_size = math.prod(shape)
            check_uncompressed_size(path, expected_size)
            with NamedTemporaryFile(dir=temp_directory, delete=False) as payload_file:
                for block in iter(partial(file.read, 2**20), b""):
                    payload_file.write(block)
                    if payload_file.tell() > expected_size:  # `reshape` raises below
                        break
        return np.memmap(payload_file.name, np.uint8, "r").reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise SteadfitError(f"{path.name} is corrupt ({error}). Download it again.") from error
