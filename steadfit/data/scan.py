"""Scan each image for its content hash, size and thumbnail, and choose preprocessing from those."""

import hashlib
import json
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Image
from PIL.JpegImagePlugin import JpegImageFile

from steadfit.core.params import DataParams, resolve_auto
from steadfit.data.decoding import DecodeJob, ImageDecoder
from steadfit.data.duplicates.similarity import (
    THUMBNAIL_SIZE,
    compute_thumbnail,
    compute_thumbnails,
)
from steadfit.data.manifest import Sample
from steadfit.runtime.images.bit_depth import (
    HighBitDepthImage,
    IntensityStats,
    fit_intensity_window,
    to_pil_image,
)
from steadfit.runtime.images.decoding import (
    DecodedImage,
    UnreadableImage,
    decode_oriented_image,
    enable_jpeg_draft,
    open_image,
)
from steadfit.runtime.images.preprocessing import Preprocessing, convert_array_to_image

# `image_size: auto` downscales image files to the input size of pretrained backbones, or to a
# smaller size in a large dataset.
DEFAULT_IMAGE_SIZE = 224
LARGE_DATASET_IMAGE_COUNT = 50_000
LARGE_DATASET_IMAGE_SIZE = 128
MIN_EDGE_LENGTH = 16  # pixels; no edge is downscaled below this
MAX_RETAINED_PIXELS = 64 * 64  # the scan retains the pixels of images up to this area
_VALUES_PER_CHUNK = 2**22  # array elements scanned at a time
_LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")


class ImageInfo(NamedTuple):
    """The result of scanning one image."""

    content_hash: int  # independent of the file's name and metadata
    height: int
    width: int
    is_color: bool
    thumbnail: bytes  # grayscale, for near-duplicate detection
    intensity_stats: IntensityStats | None  # only for an image with more than 8 bits per channel
    pixels: np.ndarray | None = None  # retained for a small file, to avoid decoding it twice

    def get_decode_input(self, preprocessing: Preprocessing, sample: Sample) -> str | np.ndarray:
        """Return the retained pixels if they need no resizing, or else `sample.image`.

        Resizing must start from the file, because JPEG draft mode downscales while decoding.
        """
        if self.pixels is None or self.pixels.shape[:2] != preprocessing.shape[:2]:
            return sample.image
        return self.pixels


def compute_hash64(*values: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `values`, joined by NUL bytes."""
    return int.from_bytes(hashlib.sha256(b"\0".join(values)).digest()[:8])


def scan_images(
    samples: list[Sample], decoder: ImageDecoder
) -> tuple[list[tuple[Sample, ImageInfo]], dict[str, str]]:
    """Return each readable sample with its `ImageInfo`, and each unreadable one's error by id."""
    images = [sample.image for sample in samples]
    if _are_uniform_arrays(images):
        arrays = list(map(np.asarray, images))
        return list(zip(samples, _scan_uniform_arrays(arrays), strict=True)), {}

    scanned_samples: list[tuple[Sample, ImageInfo]] = []
    skip_reasons: dict[str, str] = {}
    offsets: dict[int, int] = {}  # by row of `scanned_samples`, its pixels' offset in `pixel_file`
    job = DecodeJob("scan", scan_image, _serialize_image_info, _deserialize_image_info)
    # Retained pixels go to disk, so that memory use does not grow with the total pixel count.
    with tempfile.TemporaryFile() as pixel_file:
        for sample, info in zip(samples, decoder.map(job, images, "scan"), strict=True):
            if isinstance(info, UnreadableImage):
                skip_reasons[sample.id] = info.reason
                continue
            if info.pixels is not None:
                offsets[len(scanned_samples)] = pixel_file.tell()
                pixel_file.write(info.pixels.tobytes())
            scanned_samples.append((sample, info._replace(pixels=None)))
        pixel_file.flush()
        pixel_buffer = np.memmap(pixel_file, np.uint8, "r") if offsets else None
    for row, offset in offsets.items():
        sample, info = scanned_samples[row]
        shape = info.height, info.width, 3 if info.is_color else 1
        pixels = np.ndarray(shape, np.uint8, buffer=pixel_buffer, offset=offset)
        scanned_samples[row] = sample, info._replace(pixels=pixels)
    return scanned_samples, skip_reasons


def scan_image(path_or_pixels: str | np.ndarray) -> ImageInfo:
    """Scan one image file or array. Raise one of `DECODE_ERRORS` if it is unreadable."""
    if isinstance(path_or_pixels, np.ndarray):
        return _scan_decoded_image(convert_array_to_image(path_or_pixels))._replace(pixels=None)
    with open_image(path_or_pixels) as image:
        if image.format not in _LOSSY_FORMATS:
            return _scan_decoded_image(decode_oriented_image(image))
        content_hash = _hash_compressed_data(image, Path(path_or_pixels))
        width, height = image.size
        enable_jpeg_draft(image, 8 * THUMBNAIL_SIZE)
        draft_size = image.size
        info = _scan_decoded_image(decode_oriented_image(image), content_hash)
    if draft_size == (width, height):
        return info
    if draft_size != (info.width, info.height):  # the EXIF orientation swapped the axes
        height, width = width, height
    return info._replace(height=height, width=width, pixels=None)


def _scan_decoded_image(image: DecodedImage, content_hash: int | None = None) -> ImageInfo:
    """Return the `ImageInfo` of `image`. `content_hash` defaults to the hash of its pixels."""
    stats = None
    if isinstance(image, HighBitDepthImage):
        pixels = np.nan_to_num(image.values.astype(np.float32), posinf=0, neginf=0)
        stats = image.intensity_stats
        if stats.inner_minimum < stats.inner_maximum:  # the inner range excludes a no-data value
            image = image.to_uint8_image(black=stats.inner_minimum, white=stats.inner_maximum)
        else:
            image = image.to_uint8_image(black=0, white=65535)
    else:
        pixels = np.atleast_3d(np.asarray(image))
    height, width, channels = pixels.shape
    if channels == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    if content_hash is None:
        content_hash = _hash_pixels(pixels)
    thumbnail = compute_thumbnail(image if image.mode == "L" else image.convert("L"))
    retained_pixels = pixels if height * width <= MAX_RETAINED_PIXELS and not stats else None
    is_color = pixels.shape[2] == 3
    return ImageInfo(content_hash, height, width, is_color, thumbnail, stats, retained_pixels)


def _are_uniform_arrays(images: list[str | np.ndarray]) -> bool:
    """Return whether all `images` are uint8 arrays of one shape, with 1 or 3 channels."""
    arrays = [image for image in images if isinstance(image, np.ndarray) and image.dtype == "u1"]
    shapes = {array.shape for array in arrays}
    if len(arrays) < len(images) or len(shapes) != 1:
        return False
    return arrays[0].shape[2] in (1, 3)


def _scan_uniform_arrays(images: list[np.ndarray]) -> Iterator[ImageInfo]:
    """Yield the same results as `scan_image`, vectorized over uint8 arrays of one shape."""
    height, width, channels = images[0].shape
    chunk_size = _VALUES_PER_CHUNK // images[0].size + 1
    for start in range(0, len(images), chunk_size):
        chunk = np.stack(images[start : start + chunk_size])
        grayscale = to_pil_image(chunk.reshape(-1, width, channels)).convert("L")
        thumbnails = compute_thumbnails(np.asarray(grayscale).reshape(-1, height, width, 1))
        color_flags = (chunk != chunk[..., :1]).any((1, 2, 3)).tolist()
        for pixels, is_color, thumbnail in zip(chunk, color_flags, thumbnails, strict=True):
            content_hash = _hash_pixels(pixels if is_color else pixels[..., :1])
            yield ImageInfo(content_hash, height, width, is_color, thumbnail, intensity_stats=None)


def _hash_pixels(pixels: np.ndarray) -> int:
    return compute_hash64(b"%dx%d" % pixels.shape[:2], pixels.tobytes())


def _hash_compressed_data(image: Image, path: Path) -> int:
    """Hash a lossy file's compressed bytes, because its pixels vary between decoder versions."""
    # After opening a JPEG, Pillow's file position is at the end of the metadata.
    offset = image.fp.tell() if isinstance(image, JpegImageFile) and image.fp else 0
    # A uniform image's scan data is a few bytes, whose meaning depends on the quantization tables.
    quantization_tables = repr(getattr(image, "quantization", "")).encode()
    return compute_hash64(quantization_tables, path.read_bytes()[offset:])


def _serialize_image_info(info: ImageInfo) -> bytes | None:
    if info.pixels is not None:
        return None
    fields = [
        info.content_hash,
        info.height,
        info.width,
        info.is_color,
        info.thumbnail.hex(),
        info.intensity_stats,
    ]
    return json.dumps(fields).encode()


def _deserialize_image_info(content: bytes) -> ImageInfo:
    content_hash, height, width, is_color, thumbnail_hex, stats_fields = json.loads(content)
    stats = stats_fields and IntensityStats(*stats_fields)
    return ImageInfo(content_hash, height, width, is_color, bytes.fromhex(thumbnail_hex), stats)


def make_preprocessing_job(preprocessing: Preprocessing) -> DecodeJob[np.ndarray]:
    """Return the decode job that loads each image as uint8 pixels of `preprocessing.shape`."""

    def deserialize_pixels(content: bytes) -> np.ndarray:
        return np.frombuffer(content, np.uint8).reshape(preprocessing.shape)

    return DecodeJob(
        repr(preprocessing), preprocessing.load, np.ndarray.tobytes, deserialize_pixels
    )


def choose_preprocessing(
    train_infos: list[ImageInfo], params: DataParams, has_image_files: bool
) -> Preprocessing:
    """Resolve the image size, channel count and intensity window from the training images.

    `image_size: auto` downscales only if `has_image_files`, and not for a source of arrays.
    """
    if params.image_size == "auto":
        height, width = _compute_typical_size(train_infos)
        if has_image_files:
            is_large_dataset = len(train_infos) > LARGE_DATASET_IMAGE_COUNT
            target_size = LARGE_DATASET_IMAGE_SIZE if is_large_dataset else DEFAULT_IMAGE_SIZE
            height, width = _compute_downscaled_size(height, width, target_size)
    elif isinstance(params.image_size, tuple):
        height, width = params.image_size
    else:
        height = width = params.image_size
    has_color = any(info.is_color for info in train_infos)
    channels = resolve_auto(params.channels, 3 if has_color else 1)
    intensity_window = fit_intensity_window(
        [info.intensity_stats for info in train_infos if info.intensity_stats], len(train_infos)
    )
    return Preprocessing(height, width, channels, params.resize, intensity_window)


def _compute_typical_size(infos: list[ImageInfo]) -> tuple[int, int]:
    """Return the images' common (height, width), or else a square with their median area."""
    sizes = [(info.height, info.width) for info in infos]
    if len(set(sizes)) == 1:
        return sizes[0]
    edge_length = round(math.sqrt(statistics.median(height * width for height, width in sizes)))
    return edge_length, edge_length


def _compute_downscaled_size(height: int, width: int, target_size: int) -> tuple[int, int]:
    """Scale the long edge down to `target_size`, or less far for an extreme aspect ratio."""
    short_edge, long_edge = sorted((height, width))
    short_edge_scale = target_size / 4 / short_edge
    equal_area_scale = target_size / math.sqrt(height * width)
    scale = max(
        target_size / long_edge,
        min(short_edge_scale, equal_area_scale),
        MIN_EDGE_LENGTH / short_edge,
    )
    if scale >= 1:
        return height, width
    return round(height * scale), round(width * scale)
