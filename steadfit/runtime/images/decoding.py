"""Image file decoding that applies orientation, cropping and transparency, as viewers do."""

import io
import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.Image import Transpose
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2, TiffImageFile

from ..errors import summarize_error
from .avif import read_avif_crop_box
from .bit_depth import HighBitDepthImage

MAX_PIXELS = 250_000_000
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".ppm"),
    *(".pgm", ".pbm"),
}
# Pillow opens most camera raw files as TIFF, and would decode only their embedded preview.
CAMERA_RAW_SUFFIXES = (
    *(".dng", ".nef", ".nrw", ".cr2", ".cr3", ".crw", ".arw", ".srf", ".sr2", ".orf", ".raf"),
    *(".rw2", ".pef", ".srw", ".3fr", ".erf", ".kdc", ".mef", ".mos", ".iiq", ".rwl", ".x3f"),
)
CAMERA_RAW_MESSAGE = "a camera's raw file. Export it as a JPEG"
# The exceptions that Pillow and its plugins raise for a corrupt file.
DECODE_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, IndexError),
    *(struct.error, Image.DecompressionBombError),
)
# Pillow supports more formats, but some of them launch external programs.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM")
# Pillow's exif_transpose is not used: it also rewrites the tags, and fails on a mistyped one.
_TRANSPOSE_BY_EXIF_ORIENTATION = {
    "2": Transpose.FLIP_LEFT_RIGHT,
    "3": Transpose.ROTATE_180,
    "4": Transpose.FLIP_TOP_BOTTOM,
    "5": Transpose.TRANSPOSE,
    "6": Transpose.ROTATE_270,
    "7": Transpose.TRANSVERSE,
    "8": Transpose.ROTATE_90,
}
_BIGTIFF_VERSION = 43  # a BigTIFF header has 16 bytes, not 8

DecodedImage = Image.Image | HighBitDepthImage  # a PIL image is 8-bit grayscale or RGB

pillow_heif.register_heif_opener()


@dataclass(frozen=True)
class UnreadableImage:
    """The result for an image that could not be decoded."""

    reason: str


def map_readable_images[Source, Result](
    function: Callable[[Source], Result], images: Iterable[Source | UnreadableImage]
) -> list[Result | UnreadableImage]:
    """Apply `function` to each readable image, converting decode errors to `UnreadableImage`."""
    results: list[Result | UnreadableImage] = []
    for image in images:
        try:
            results.append(image if isinstance(image, UnreadableImage) else function(image))
        except DECODE_ERRORS as error:
            results.append(UnreadableImage(_describe_decode_error(error)))
    return results


def _describe_decode_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        # Pillow raises at twice MAX_IMAGE_PIXELS, which the host program may have changed.
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        return f"larger than the limit of {limit:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "empty, or not an image"
    return getattr(error, "strerror", None) or summarize_error(error)


def is_camera_raw(filename: str) -> bool:
    return filename.lower().endswith(CAMERA_RAW_SUFFIXES)


def open_image(source: str | bytes) -> ImageFile:
    """Open `source`, a path or a file's content, without decoding its pixels."""
    try:
        image = Image.open(
            source if isinstance(source, str) else io.BytesIO(source), formats=_ALLOWED_FORMATS
        )
    except UnidentifiedImageError:
        _raise_if_unsupported_tiff(source)
        raise
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _raise_if_unsupported_tiff(source: str | bytes) -> None:
    """Raise a specific error for a TIFF layout that Pillow reports as not being an image."""
    with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
        header = file.read(8)
        if header[:4] not in PREFIXES:
            return
        if _BIGTIFF_VERSION in header[2:4]:
            header += file.read(8)
        tags = ImageFileDirectory_v2(header)
        file.seek(tags.next)
        tags.load(file)
        band_count = tags.get(ExifTags.Base.SamplesPerPixel, 1)
        bits_per_sample = tags.get(ExifTags.Base.BitsPerSample)
    if bits_per_sample:
        raise ValueError(
            f"a TIFF with {band_count} bands of {bits_per_sample[0]} bits, which is not supported. "
            "Save one band of up to 32 bits, or three of up to 16"
        )


def read_file_object(file: Any) -> bytes:
    """Return the whole content of the open `file`. As Pillow does, rewind it if it is seekable."""
    with suppress(AttributeError, OSError):
        file.seek(0)
    with suppress(UnicodeDecodeError):
        if not isinstance(content := file.read(), str):
            return bytes(content)
    raise ValueError("it is open in text mode. Open it with the mode 'rb'")


def read_source_bytes(image: Image.Image) -> bytes | None:
    """Return the content of the file that Pillow opened as `image`, or None if unavailable."""
    if not isinstance(image, ImageFile):
        return None
    # Pillow clears `fp` after decoding, but retains `_fp` for multi-frame formats.
    file = image.fp or getattr(image, "_fp", None)
    with suppress(OSError, ValueError):
        if image.filename:
            return Path(os.fsdecode(image.filename)).read_bytes()
        if file:
            file.seek(0)
            return file.read()
    return None


def needs_custom_decoding(image: ImageFile) -> bool:
    """Return whether Pillow's decoding may lose the bit depth, crop box or transparent color."""
    return _is_16_bit_color(image) or image.format == "AVIF" or "transparency" in image.info


def enable_jpeg_draft(image: Image.Image, min_size: int) -> None:
    """Let a JPEG decode faster, at down to 1/8 scale, with edges of at least `min_size` pixels.

    Other formats are left unchanged: a HEIC's draft is its thumbnail, which can be another image.
    """
    if isinstance(image, JpegImageFile):
        image.draft(None, (min_size, min_size))


def decode_oriented_image(image: Image.Image) -> DecodedImage:
    """Decode `image`, apply its crop box and EXIF orientation, and flatten its transparency."""
    needs_source_bytes = _is_16_bit_color(image) or image.format == "AVIF"
    content = read_source_bytes(image) if needs_source_bytes else None
    if content and _is_16_bit_color(image):
        return _decode_16_bit_color(image, content)
    _rescale_transparent_color(image)
    image.load()  # for a TIFF, this applies the orientation and removes its tag
    transpose = _get_exif_transpose(image)
    is_white_zero = _get_tiff_tag(image, "PhotometricInterpretation") == 0
    if content:
        image = image.crop(read_avif_crop_box(content, *image.size))
    if transpose is not None:
        image = image.transpose(transpose)
    if image.mode[0] in "IF":  # grayscale of more than 8 bits, which `convert` would clip
        values = np.atleast_3d(np.asarray(image))
        if is_white_zero:  # Pillow inverts such TIFFs only up to 8 bits
            values = (1 if image.mode == "F" else 65535) - values
        return HighBitDepthImage.from_array(values, image.info.get("transparency"))
    if image.has_transparency_data:
        return _flatten_alpha(image.convert("RGBA"))
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite the RGBA `image` on white, or on black if its foreground is white."""

    def composite_on(color: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, color), image).convert("RGB")

    alpha = np.asarray(image.getchannel("A"))
    white_composite = composite_on("white")
    if np.ptp(alpha) and np.asarray(white_composite).min() >= 240:
        return composite_on("black")
    return white_composite


def _get_exif_transpose(image: Image.Image) -> Transpose | None:
    try:
        orientation = str(image.getexif().get(ExifTags.Base.Orientation))
    except DECODE_ERRORS:  # viewers ignore corrupt EXIF data too
        return None
    return _TRANSPOSE_BY_EXIF_ORIENTATION.get(orientation)


def _get_tiff_tag(image: Image.Image, name: str) -> object:
    return image.tag_v2.get(ExifTags.Base[name]) if isinstance(image, TiffImageFile) else None


def _get_png_raw_mode(image: Image.Image) -> str:
    """Return a PNG's raw mode, such as `RGB;16B`. It is empty once Pillow has decoded `image`."""
    tiles = getattr(image, "tile", None) if image.format == "PNG" else None
    return str(tiles[0].args) if tiles else ""


def _is_16_bit_color(image: Image.Image) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    tiff_bit_depths = _get_tiff_tag(image, "BitsPerSample")
    return ";16" in _get_png_raw_mode(image) or tiff_bit_depths in ((16, 16, 16), (16, 16, 16, 16))


def _decode_16_bit_color(image: Image.Image, content: bytes) -> HighBitDepthImage:
    """Decode with imagecodecs. Pillow keeps the upper 8 bits, so 12-bit data is nearly black."""
    try:
        import imagecodecs  # slow to import, and so large that most packed models omit it
    except ImportError as error:
        raise ValueError("it has 16-bit color, which requires `pip install imagecodecs`") from error

    if image.format == "PNG":
        values = imagecodecs.png_decode(content)
    else:
        values = imagecodecs.tiff_decode(content)
        if _get_tiff_tag(image, "PlanarConfiguration") == 2:
            values = np.moveaxis(values, 0, 2)
        values = values[..., : len(image.mode)]  # drop a fourth band that is not alpha
    if (transpose := _get_exif_transpose(image)) is not None:
        bands = map(Image.fromarray, np.moveaxis(values, 2, 0))
        values = np.dstack([np.asarray(band.transpose(transpose)) for band in bands])
    return HighBitDepthImage.from_array(values)


def _rescale_transparent_color(image: Image.Image) -> None:
    """Scale a 2-bit or 4-bit PNG's transparent color to 8 bits. Pillow scales only its pixels."""
    color = image.info.get("transparency")
    if color is not None and (max_value := {"L;2": 3, "L;4": 15}.get(_get_png_raw_mode(image))):
        image.info["transparency"] = (color & max_value) * 255 // max_value
