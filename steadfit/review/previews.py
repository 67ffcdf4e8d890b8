"""Renders source images of any format, and their heatmaps, as PNG or JPEG for the browser."""

import io
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from steadfit.models.cam import compute_cam
from steadfit.review.session import ReviewSession
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.bit_depth import HighBitDepthImage
from steadfit.runtime.images.decoding import (
    UnreadableImage,
    decode_oriented_image,
    enable_jpeg_draft,
    map_readable_images,
    open_image,
)
from steadfit.runtime.images.preprocessing import convert_array_to_image
from steadfit.runtime.metadata import ONNX_INPUT_NAME

# In pixels. Browsers do not decode images much larger than "full".
_MAX_EDGE_LENGTHS = {"small": 320, "large": 1600, "full": 16_000}
_MAX_LOSSLESS_AREA = 256 * 256
_HEATMAP_COLOR = 255, 60, 0
_MAX_HEATMAP_ALPHA = 190  # of 255


class PreviewRenderer:
    """Renders the images of a session. Each method returns encoded bytes and their media type."""

    def __init__(self, session: ReviewSession) -> None:
        self.session = session

    def render_preview(self, row: int, size: str) -> tuple[bytes, str]:
        """Render the image at `row`, downscaled to `size`: "small", "large" or "full"."""
        sample = self.session.image_set.entries[row].sample
        [image] = map_readable_images(
            lambda source: self._load_thumbnail(source, _MAX_EDGE_LENGTHS[size]), [sample.image]
        )
        if isinstance(image, UnreadableImage):
            raise SteadfitError(f"{sample.id}: {image.reason}")
        is_small = image.width * image.height <= _MAX_LOSSLESS_AREA
        return _encode_image(image, "PNG" if is_small else "JPEG")

    def render_heatmap(self, row: int) -> tuple[bytes, str]:
        """Render the class activation map of the top output, as an overlay for the whole image."""
        probe, sample = self.session.probe, self.session.image_set.entries[row].sample
        if probe is None or not probe.ready_mask[row]:
            raise SteadfitError(f"{sample.id} has no prediction yet, so it has no heatmap.")
        uncropped_preprocessing = replace(probe.metadata.preprocessing, resize="stretch")
        [pixels] = map_readable_images(uncropped_preprocessing.load, [sample.image])
        if isinstance(pixels, UnreadableImage):
            raise SteadfitError(f"{sample.id}: {pixels.reason}")
        _, *batch_maps = self._onnx_session.run(None, {ONNX_INPUT_NAME: np.array(pixels[None])})
        feature_maps = [batch_map[0] for batch_map in batch_maps]
        output_index = int(probe.logits[row].argmax())
        heatmap = compute_cam(probe.metadata, feature_maps, probe.head.weight, output_index)
        alpha = Image.fromarray((heatmap * _MAX_HEATMAP_ALPHA).astype(np.uint8))
        alpha = alpha.resize((alpha.width * 16, alpha.height * 16), Image.Resampling.BICUBIC)
        overlay = Image.new("RGB", alpha.size, _HEATMAP_COLOR)
        overlay.putalpha(alpha)
        return _encode_image(overlay, "PNG")

    def _load_thumbnail(self, source: str | np.ndarray, max_edge_length: int) -> Image.Image:
        if isinstance(source, np.ndarray):
            image = convert_array_to_image(source)
        else:
            with open_image(source) as image_file:
                enable_jpeg_draft(image_file, max_edge_length)
                image = decode_oriented_image(image_file)
        if isinstance(image, HighBitDepthImage):
            preprocessing = self.session.features.metadata.preprocessing
            window = replace(preprocessing.intensity_window, min_peak=-np.inf)
            image = image.to_uint8_image(*window.resolve_levels(image.intensity_stats))
        image.thumbnail((max_edge_length, max_edge_length))
        return image

    @cached_property
    def _onnx_session(self) -> Any:
        from steadfit.runtime.onnx_session import create_onnx_session

        return create_onnx_session(self.session.features.backbone_onnx)


def _encode_image(image: Image.Image, image_format: str) -> tuple[bytes, str]:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=92, compress_level=1)
    return buffer.getvalue(), Image.MIME[image_format]
