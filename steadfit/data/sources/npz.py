"""Reader for `.npz` files with the keys of Keras (`x_train`) or MedMNIST (`train_images`)."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from steadfit.data.archives import unpack_archive
from steadfit.data.manifest import (
    Label,
    LabelProvenance,
    Manifest,
    Sample,
    SplitProvenance,
    build_array_samples,
)
from steadfit.data.sources.context import MAX_PREVIEW_IMAGES, SourceContext
from steadfit.data.split_names import parse_split_name
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.discovery import get_suffix

_ROLES_BY_WORD = {"x": "images", "images": "images", "y": "labels", "labels": "labels"}
_ArrayPaths = dict[tuple[str | None, str], Path]  # keyed by (split, role)


def read_npz(context: SourceContext) -> Manifest | None:
    """Read the source's `.npz` file. Return None if it has none, or consists of image files."""
    npz_files = [file for file in context.files.other_files if get_suffix(file) == ".npz"]
    if not npz_files or len(context.files.images) > MAX_PREVIEW_IMAGES:
        return None
    if len(npz_files) > 1:
        raise SteadfitError(
            f"There are several .npz files. Set data.source to one of {', '.join(npz_files)}."
        )
    [file] = npz_files
    # Unpack the file, so that its arrays can be memory-mapped instead of loaded.
    unpack_file = partial(unpack_archive, context.get_path(file), context.temp_directory / "npz")
    members = sorted(context.memo.get_or_compute("npz", unpack_file).glob("*.npy"))
    array_paths = _index_arrays(members)
    splits = list(dict.fromkeys(split for split, _ in array_paths))
    if not splits or len(array_paths) != 2 * len(splits):
        raise SteadfitError(
            f"{file} contains {', '.join(member.stem for member in members)}. It needs pairs "
            "such as x_train and y_train, or train_images and train_labels."
        )
    unused_arrays = tuple(member.stem for member in members if member not in array_paths.values())
    return Manifest(
        tuple(sample for split in splits for sample in _read_samples(file, array_paths, split)),
        context.files,
        LabelProvenance((file,)),
        (SplitProvenance(file=file),),
        replace(context.get_skipped_files(npz_files), unused_arrays=unused_arrays),
    )


def _index_arrays(members: list[Path]) -> _ArrayPaths:
    array_paths = {}
    for member in members:
        for word in _ROLES_BY_WORD.keys() & re.split(r"[\W_]", member.stem.lower()):
            array_paths[parse_split_name(member.stem), _ROLES_BY_WORD[word]] = member
    return array_paths


def _read_samples(file: str, array_paths: _ArrayPaths, split: str | None) -> list[Sample]:
    try:
        images = _convert_images(np.load(array_paths[split, "images"], mmap_mode="r"))
        labels = _convert_labels(np.load(array_paths[split, "labels"]))
        if len(images) != len(labels):
            raise ValueError(f"it has {len(images):,} images but {len(labels):,} labels")
    except (ValueError, EOFError) as error:
        raise SteadfitError(f"Cannot use {split or 'the data'} in {file}: {error}") from error
    return build_array_samples(images, labels, split, file)


def _convert_images(array: np.ndarray) -> np.ndarray:
    """Convert N×H×W, N×H×W×C or N×C×H×W pixels to N×H×W×C, as uint8 unless they are uint16."""
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in (1, 3, 4) or array.dtype.kind not in "buif":
        raise ValueError(
            "images must be numeric, with shape N×H×W, or N×H×W×C with 1, 3 or 4 channels; "
            f"got {array.dtype} with shape {array.shape}"
        )
    if array.dtype in (np.uint8, np.uint16) or not array.size:
        return array
    min_value, max_value = array.min(), array.max()
    if not 0 <= min_value <= max_value <= 255:
        raise ValueError(
            f"pixel values range from {min_value} to {max_value}; scale them to 0-255, or to 0-1"
        )
    scale = 255 if max_value <= 1 and array.dtype.kind in "bf" else 1
    images = np.empty(array.shape, np.uint8)
    for index, image in enumerate(array):
        images[index] = np.rint(image * scale)
    return images


def _convert_labels(array: np.ndarray) -> list[Label]:
    """Convert N or N×1 values, or an N×K multi-hot matrix, to labels."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2 and np.isin(array, (0, 1)).all():
        return [tuple(map(str, np.flatnonzero(row))) for row in array]
    if array.ndim != 1:
        raise ValueError(
            f"each image needs one label, or a row of 0 and 1; the labels have shape {array.shape}"
        )
    is_integral = array.dtype.kind == "f" and np.isfinite(array).all() and not (array % 1).any()
    values = array.astype(int) if is_integral else array
    return [(value,) for value in values.astype(str).tolist()]
