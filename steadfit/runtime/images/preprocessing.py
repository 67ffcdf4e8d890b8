"""Conversion of a path, file, PIL image or array to a model's uint8 input."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from pydantic import with_config

from ..migrations import stored_as
from .bit_depth import HighBitDepthImage, IntensityWindow, to_pil_image
from .decoding import (
    CAMERA_RAW_MESSAGE,
    DECODE_ERRORS,
    DecodedImage,
    decode_oriented_image,
    enable_jpeg_draft,
    is_camera_raw,
    needs_custom_decoding,
    open_image,
    read_file_object,
    read_source_bytes,
)

_RESAMPLING_FILTER = Image.Resampling.BILINEAR
_MAX_JPEG_SIZE = 65_535  # the maximum edge length, so a draft of this size has full resolution
_DEFAULT_WINDOW = IntensityWindow()

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | ArrayLike


@with_config(extra="forbid")
@dataclass(frozen=True)
class Preprocessing:
    """The shape and conversion of model inputs, stored with the prepared data and in the model."""

    height: int
    width: int
    channels: int
    resize: Literal["stretch", "crop", "pad"] = "stretch"
    intensity_window: Annotated[IntensityWindow, stored_as("scale")] = _DEFAULT_WINDOW
    # Format versions 1 and 2 decoded large JPEGs at a reduced scale. That result cannot be
    # reproduced from an array of the decoded pixels.
    jpeg_draft: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def _draft_size(self) -> int:
        return max(self.height, self.width) if self.jpeg_draft else _MAX_JPEG_SIZE

    @property
    def _pillow_mode(self) -> str:
        return "L" if self.channels == 1 else "RGB"

    def to_input_spec(self) -> dict[str, Any]:
        """Return the Pillow settings with which another program can reproduce `load`."""
        return {
            "mode": self._pillow_mode,
            "height": self.height,
            "width": self.width,
            "resize": self.resize,
            "filter": _RESAMPLING_FILTER.name,
            "jpeg_draft": self._draft_size,
        }

    def load(self, source: ImageLike) -> np.ndarray:
        """Decode and resize `source` to uint8 H×W×C. On failure, raise one of DECODE_ERRORS."""
        if isinstance(source, np.ndarray) and source.shape == self.shape and source.dtype == "u1":
            return source
        image = self._decode_source(source)
        if isinstance(image, HighBitDepthImage):
            levels = self.intensity_window.resolve_levels(image.intensity_stats)
            image = image.to_uint8_image(*levels)
        if image.mode != self._pillow_mode:  # `convert` copies even if the mode is the same
            image = image.convert(self._pillow_mode)
        return np.asarray(self._resize_image(image)).reshape(self.shape)

    def _decode_source(self, source: ImageLike) -> DecodedImage:
        if isinstance(source, str | os.PathLike):
            return self._decode_file(os.fspath(source))
        if isinstance(source, bytes | bytearray | memoryview):
            return self._decode_file(bytes(source))
        if isinstance(source, Image.Image):
            return self._decode_pil_image(source)
        if hasattr(source, "read"):
            return self._decode_file(read_file_object(source))
        return convert_array_to_image(np.asarray(source))

    def _decode_file(self, source: str | bytes) -> DecodedImage:
        if isinstance(source, str) and is_camera_raw(source):
            raise ValueError(CAMERA_RAW_MESSAGE)
        with open_image(source) as image:
            if self.jpeg_draft:
                enable_jpeg_draft(image, self._draft_size)
            return decode_oriented_image(image)

    def _decode_pil_image(self, image: Image.Image) -> DecodedImage:
        """Decode `image`, from its source file if it is unmodified and the result would differ."""
        if not (image.width and image.height):
            raise ValueError("it is empty")
        content = read_source_bytes(image)
        if content:
            with suppress(*DECODE_ERRORS), open_image(content) as original:
                uses_draft = self.jpeg_draft and original.format in ("JPEG", "MPO")
                needs_file = uses_draft or needs_custom_decoding(original)
                if needs_file and _has_same_pixels(image, original):
                    return self._decode_file(content)
        decoded_image = decode_oriented_image(image)
        self._check_bit_depth_loss(decoded_image)
        return decoded_image

    def _check_bit_depth_loss(self, image: DecodedImage) -> None:
        """Raise if Pillow truncated 16-bit color to 8 bits, which leaves 4 bits of 12-bit data."""
        if (
            isinstance(image, HighBitDepthImage)
            or not self.intensity_window.is_high_bit_depth
            or not 255 < self.intensity_window.white_level < 2**15
        ):
            return
        if 0 < np.asarray(image).max() <= self.intensity_window.white_level // 256:
            raise ValueError(
                "it is nearly black, because Pillow keeps only the upper 8 bits of 16-bit color. "
                "Pass the file's path or its bytes"
            )

    def _resize_image(self, image: Image.Image) -> Image.Image:
        size = self.width, self.height
        if image.size == size:
            return image
        if self.resize == "crop":
            return ImageOps.fit(image, size, _RESAMPLING_FILTER)
        if self.resize == "pad":
            return ImageOps.pad(image, size, _RESAMPLING_FILTER, color="black")
        return image.resize(size, _RESAMPLING_FILTER)


def convert_array_to_image(array: np.ndarray) -> DecodedImage:
    """Convert a grayscale or RGB `array`, with optional alpha, to an image.

    Its shape is H×W, H×W×C, or C×H×W if the last axis is too long to be the channels.
    """
    if array.dtype.kind not in "buif":
        raise ValueError("it is no path, file, PIL image or numeric array")
    if not array.size:
        raise ValueError("it is empty")
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = np.moveaxis(array, 0, 2)
    if array.ndim != 3 or array.shape[2] > 4:
        shape = "×".join(map(str, array.shape))
        raise ValueError(f"its shape is {shape}; expected H×W, or H×W×C with up to 4 channels")
    if array.dtype == bool:
        array = array * np.uint8(255)
    if array.dtype == np.uint8:
        image = to_pil_image(array)
        return decode_oriented_image(image) if array.shape[2] in (2, 4) else image
    if not np.isfinite(array).all():
        raise ValueError("it contains NaN or infinite values")
    return HighBitDepthImage.from_array(array)


def _has_same_pixels(image: Image.Image, other: Image.Image) -> bool:
    if (image.mode, image.size) != (other.mode, other.size):
        return False
    return image.tobytes() == other.tobytes()
