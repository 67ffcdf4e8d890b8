"""Inference on images with an ONNX file written by the export stage."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image

from .checksum import verify_checksum
from .concurrency import count_usable_cores, map_in_order
from .errors import SteadfitError, wrap_read_errors
from .images.decoding import UnreadableImage, map_readable_images, read_file_object
from .images.preprocessing import ImageLike
from .metadata import METADATA_KEY, ONNX_INPUT_NAME, ModelMetadata
from .onnx_session import create_onnx_session
from .postprocess import Prediction, get_postprocessor_type

WORKER_COUNT = min(count_usable_cores(), 16)
_PIXELS_PER_BATCH = 2**15


class Predictor:
    """Preprocesses images, runs the ONNX model at `path`, and returns calibrated predictions."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._absolute_path = self.path.absolute()
        self._session, onnx_metadata = _open_model(self.path)
        self._metadata_json = onnx_metadata[METADATA_KEY]
        with wrap_read_errors(self.path):
            self.card = ModelMetadata.from_json(self._metadata_json, self.path)
        self.classes = self.card.classes
        self.tells_unfamiliar = len(self._session.get_outputs()) > 1
        calibration = json.loads(onnx_metadata.get("calibration", "{}"))
        self.postprocessor = get_postprocessor_type(self.card.task)(self.classes, calibration)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the session, which cannot be pickled. The copy reopens the file on first use."""
        return {name: value for name, value in vars(self).items() if name != "_session"}

    @cached_property
    def _session(self) -> InferenceSession:
        return _reopen_model(self._absolute_path, self._metadata_json)

    def predict(self, image: ImageLike) -> Prediction:
        """Predict one `image`: a path, a file's bytes, an open file, a PIL image or an RGB array.

        Raise SteadfitError if it is unreadable.
        """
        [result] = self.predict_batch([image])
        if isinstance(result, UnreadableImage):
            name = os.fspath(image) if isinstance(image, str | os.PathLike) else "The image"
            raise SteadfitError(f"{name}: {result.reason}")
        return result

    def predict_many(
        self, images: Iterable[ImageLike | UnreadableImage]
    ) -> Iterator[Prediction | UnreadableImage]:
        """Yield one result per image, in order, computing batches on a thread pool.

        An iterator may refill one buffer or file object for every image.
        """
        _check_is_not_one_image(images, self.card.preprocessing.channels)
        if not isinstance(images, Collection):
            images = (map_readable_images(self._snapshot_image, [image])[0] for image in images)
        return self._predict_stream(images)

    def _snapshot_image(self, image: ImageLike) -> ImageLike:
        """Return an equivalent of `image` that the caller's later writes cannot change."""
        if isinstance(image, str | bytes | os.PathLike):
            return image
        if isinstance(image, bytearray | memoryview):
            return bytes(image)
        if isinstance(image, Image.Image):  # a copy would lose its file, which `load` may need
            return self.card.preprocessing.load(image)
        if hasattr(image, "read"):
            return read_file_object(image)
        return np.asarray(image).copy()

    def _predict_stream(
        self, images: Iterable[ImageLike | UnreadableImage]
    ) -> Iterator[Prediction | UnreadableImage]:
        batch_size = max(1, min(32, _PIXELS_PER_BATCH // self.card.input_area))
        batches = batched(images, batch_size)
        with ThreadPoolExecutor(WORKER_COUNT) as pool:
            for results in map_in_order(
                pool, self.predict_batch, batches, max_pending=2 * WORKER_COUNT
            ):
                yield from results

    def predict_batch(
        self, images: Sequence[ImageLike | UnreadableImage]
    ) -> list[Prediction | UnreadableImage]:
        """Return one result per image, computed as a single batch on the calling thread."""
        loaded_images = map_readable_images(self.card.preprocessing.load, images)
        arrays = [image for image in loaded_images if not isinstance(image, UnreadableImage)]
        predictions = iter(self._run_session(arrays) if arrays else [])
        return [
            image if isinstance(image, UnreadableImage) else next(predictions)
            for image in loaded_images
        ]

    def _run_session(self, images: list[np.ndarray]) -> list[Prediction]:
        outputs = self._session.run(None, {ONNX_INPUT_NAME: np.stack(images)})
        # Version 1 files have no checksum, so non-finite outputs are the only sign of corruption.
        with wrap_read_errors(self.path):
            if not np.isfinite(outputs[0]).all():
                raise ValueError("its outputs are not finite")
        predictions = [self.postprocessor.predict(row) for row in outputs[0]]
        if not self.tells_unfamiliar:
            return predictions
        return [
            replace(prediction, unfamiliar=is_ood)
            for prediction, is_ood in zip(predictions, outputs[1].tolist(), strict=True)
        ]


def _open_model(path: Path) -> tuple[InferenceSession, dict[str, str]]:
    """Return a session for the ONNX file at `path`, and its metadata. Verify its checksum."""
    if not path.is_file():
        raise SteadfitError(f"There is no model at {path}. Run `dvc repro`, or pass --model.")
    try:
        session = create_onnx_session(path)
        onnx_metadata = session.get_modelmeta().custom_metadata_map
        metadata_json = onnx_metadata[METADATA_KEY]
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise SteadfitError(f"{path} is not an ONNX file from steadfit, or is corrupt.") from error
    with wrap_read_errors(path):
        verify_checksum(path.read_bytes(), metadata_json)
    return session, onnx_metadata


@lru_cache(maxsize=4)  # a process pool unpickles its function again for every task
def _reopen_model(path: Path, expected_metadata_json: str) -> InferenceSession:
    session, onnx_metadata = _open_model(path)
    if onnx_metadata[METADATA_KEY] != expected_metadata_json:  # which contains the checksum
        raise SteadfitError(f"{path} has changed since this Predictor loaded it. Create a new one.")
    return session


def _check_is_not_one_image(images: object, channel_count: int) -> None:
    """Raise if iterating over `images` would yield one image's characters, rows or channels."""
    advice = "Call predict for one image, or pass a list of images."
    is_file = isinstance(images, str | bytes | bytearray | os.PathLike) or hasattr(images, "read")
    if is_file or isinstance(images, Image.Image):
        raise SteadfitError(f"predict_many got one image ({type(images).__name__}). {advice}")
    shape = tuple(getattr(images, "shape", ()))
    has_channels_last = len(shape) == 3 and shape[2] <= 4
    # For a grayscale model, 3×H×W is more likely to be three images.
    has_channels_first = len(shape) == 3 and shape[0] in (3, 4) and channel_count > 1
    if len(shape) == 2 or has_channels_last or has_channels_first:
        raise SteadfitError(f"predict_many got an array of one image's shape, {shape}. {advice}")
