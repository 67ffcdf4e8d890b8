"""Images of more than 8 bits per channel, and the intensity window that maps them to uint8."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from PIL import Image
from pydantic import with_config

from ..migrations import stored_as

_NO_DATA_MAGNITUDE = 1e30  # values of at least this magnitude mark missing data, as NaN does


class IntensityStats(NamedTuple):
    """Statistics of an image's pixel values.

    The inner extremes and the percentiles exclude pixels equal to `minimum` or `maximum`.
    """

    minimum: float
    inner_minimum: float
    percentile_10: float
    percentile_90: float
    inner_maximum: float
    maximum: float
    is_integral: bool  # every value is an integer, whatever the dtype
    is_float: bool


@dataclass(frozen=True)
class HighBitDepthImage:
    """A decoded image whose dtype is not uint8."""

    values: np.ndarray  # H×W×1 or H×W×3
    opacity: np.ndarray | None = None  # H×W×1, from 0 to 1

    @classmethod
    def from_array(
        cls, values: np.ndarray, transparent_value: float | None = None
    ) -> "HighBitDepthImage":
        """Wrap H×W×C `values`. If C is 2 or 4, the last channel is alpha."""
        if values.shape[2] in (1, 3):
            return cls(values, None if transparent_value is None else values != transparent_value)
        alpha = values[..., -1:].astype(np.float32)
        opaque_alpha = next((level for level in (1, 255, 4095) if alpha.max() <= level), 65535)
        return cls(values[..., :-1], alpha / opaque_alpha)

    @cached_property
    def intensity_stats(self) -> IntensityStats:
        """The statistics of all pixels that are not missing data."""
        values = self.values[np.abs(self.values.astype(np.float32)) < _NO_DATA_MAGNITUDE]
        if not values.size:
            raise ValueError("it contains no finite value")
        minimum, maximum = values.min(), values.max()
        inner_values = values[(values > minimum) & (values < maximum)]
        quantiles = np.quantile(
            inner_values if inner_values.size else values, (0, 0.1, 0.9, 1), method="nearest"
        )
        inner_minimum, percentile_10, percentile_90, inner_maximum = map(float, quantiles)
        is_float = values.dtype.kind == "f"
        return IntensityStats(
            minimum=float(minimum),
            inner_minimum=inner_minimum,
            percentile_10=percentile_10,
            percentile_90=percentile_90,
            inner_maximum=inner_maximum,
            maximum=float(maximum),
            is_integral=not is_float or bool((values == values.round()).all()),
            is_float=is_float,
        )

    def to_uint8_image(self, black: float, white: float) -> Image.Image:
        """Map the levels `black` to 0 and `white` to 255, clip, and composite on white."""
        values = self.values.astype(np.float32)
        values[~(np.abs(values) < _NO_DATA_MAGNITUDE)] = black
        pixels = ((values - black) * (255 / (white - black))).clip(0, 255)
        if self.opacity is not None:
            pixels = pixels * self.opacity + 255 * (1 - self.opacity.astype(np.float32))
        return to_pil_image(pixels.round().astype(np.uint8))


@with_config(extra="forbid")
@dataclass(frozen=True)
class IntensityWindow:
    """The range of pixel values that maps to 0 to 255. The defaults suit 8-bit training images."""

    black_level: Annotated[float, stored_as("black")] = 0
    white_level: Annotated[float, stored_as("white")] = 65535
    # An image whose maximum is below this is on a smaller scale, such as 12 bits.
    min_peak: Annotated[float, stored_as("dimmest")] = 2**14
    # Whether most training images had more than 8 bits per channel.
    is_high_bit_depth: Annotated[bool, stored_as("deep")] = False

    def resolve_levels(self, stats: IntensityStats) -> tuple[float, float]:
        """Return the black and white levels for an image with `stats`.

        Raise ValueError if the image is on a different scale from the training images.
        """
        detected_white_level = _detect_8_bit_white_level(stats)
        if detected_white_level and not self.is_high_bit_depth:
            return 0, detected_white_level
        window_width = self.white_level - self.black_level
        is_too_dark = stats.minimum < stats.maximum < self.min_peak
        is_out_of_range = (
            stats.percentile_10 < self.black_level - window_width / 4
            or stats.percentile_90 > self.white_level + window_width
        )
        is_no_data = self.is_high_bit_depth and stats.minimum == stats.maximum
        if (is_too_dark or is_out_of_range) and not is_no_data:
            training_range = (
                f"{self.black_level:g} to {self.white_level:g}"
                if self.is_high_bit_depth
                else "0 to 255, or 0 to 1"
            )
            raise ValueError(
                f"its values range from {stats.minimum:g} to {stats.maximum:g}, which is another "
                f"scale than the training images' {training_range}. Rescale it"
            )
        return self.black_level, self.white_level


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 H×W×C `pixels` to a PIL image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def fit_intensity_window(
    image_stats: Sequence[IntensityStats], image_count: int
) -> IntensityWindow:
    """Fit a window to `image_stats`, which has one entry per high-bit-depth training image.

    `image_count` is the number of all training images, including the 8-bit ones.
    """
    if not image_stats:
        return IntensityWindow()
    extremes = {
        value
        for stats in image_stats
        for value in (stats.minimum, stats.inner_minimum, stats.inner_maximum, stats.maximum)
    }
    low, high = _compute_range_without_sentinels(sorted(extremes))
    black_level, white_level = _round_levels(low, high)
    window_width = white_level - black_level
    # Half the darkest training image's peak, clamped between one uint8 level and four unused bits.
    peak_offset = (min(stats.maximum for stats in image_stats) - black_level) / 2
    min_peak = black_level + min(max(peak_offset, window_width / 255), window_width / 16)
    is_high_bit_depth = 2 * len(image_stats) > image_count
    return IntensityWindow(black_level, white_level, min_peak, is_high_bit_depth)


def _detect_8_bit_white_level(stats: IntensityStats) -> int | None:
    """Return 1 or 255 if `stats` describe 8-bit data in another dtype, and otherwise None.

    The bounds for floats are loose, because resizing a float image overshoots its range.
    """
    if not stats.is_float:
        return 255 if 0 <= stats.minimum <= stats.maximum <= 255 else None
    if -0.25 <= stats.minimum <= stats.maximum <= 1.25:
        return 1
    # Small non-integers are more likely standardized values than a nearly black image.
    is_plausible = stats.maximum >= 16 or (stats.is_integral and stats.minimum >= 0)
    margin = stats.maximum / 4
    return 255 if is_plausible and stats.minimum >= -margin and stats.maximum <= 320 else None


def _compute_range_without_sentinels(values: list[float]) -> tuple[float, float]:
    """Return the range of the sorted `values`, ignoring no-data outliers such as -9999."""

    def is_outlier(index: int, neighbor_index: int) -> bool:
        if len(values) <= 3:
            return False
        return abs(values[index] - values[neighbor_index]) > 2 * (values[-2] - values[1])

    is_maximum_outlier = is_outlier(-1, -2)
    while is_outlier(0, 1):
        values = values[1:]
    if is_maximum_outlier or is_outlier(-1, -2):
        values = values[:-1]
    return values[0], values[-1]


def _round_levels(low: float, high: float) -> tuple[float, float]:
    """Widen a range using powers of two, so that one new bright image rarely rescales the rest."""
    step = 2.0 ** math.ceil(math.log2(high - low or 1))
    if high > low > 4 * step or low < high <= 0:  # a narrow range, as in thermal images
        return math.floor(low / step) * step, math.ceil(high / step) * step
    if 0 < high < 1:
        return min(0, low), 2.0 ** math.ceil(math.log2(high))
    bit_count = max(1, math.ceil(high)).bit_length()
    return min(0, low), 2**bit_count - 1
