"""Resolve the per-channel mean and standard deviation that normalize a model's input."""

import math

import numpy as np

from steadfit.core.params import Params
from steadfit.models.registry import get_pretrained_config
from steadfit.models.selection import BackboneSpec
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import Normalization

_CHUNK_PIXELS = 2**20


def resolve_normalization_method(params: Params, backbone: BackboneSpec) -> str:
    """Resolve `normalize.method: auto`. A pretrained backbone expects its training statistics."""
    default = "pretrained" if backbone.pretrained else "dataset"
    return default if params.normalize.method == "auto" else params.normalize.method


def resolve_normalization(
    params: Params, backbone: BackboneSpec, images: np.ndarray
) -> Normalization:
    """Return the statistics for `normalize.method`. `images` is train, as uint8 N×H×W×C."""
    method = resolve_normalization_method(params, backbone)
    channels = images.shape[-1]
    if method == "fixed":
        return Normalization(
            _broadcast_to_channels(params.normalize.mean, channels),
            _broadcast_to_channels(params.normalize.std, channels),
        )
    unused_keys = ("normalize.mean", "normalize.std")
    params.validate_unused_params(dict.fromkeys(unused_keys, "normalize.method is not fixed"))
    if method == "none":
        return Normalization((0.0,) * channels, (1.0,) * channels)
    if method == "pretrained":
        pretrained_config = get_pretrained_config(backbone.name)
        return Normalization(pretrained_config.mean, pretrained_config.std)
    return compute_channel_statistics(images)


def compute_channel_statistics(images: np.ndarray) -> Normalization:
    """Return each channel's mean and standard deviation, on a scale of 0 to 1.

    Integer histograms avoid accumulated rounding error, and use constant memory.
    """
    channels = images.shape[-1]
    pixels = images.reshape(-1, channels)
    histograms = np.zeros((channels, 256), np.int64)
    for start in range(0, len(pixels), _CHUNK_PIXELS):
        for channel, values in enumerate(pixels[start : start + _CHUNK_PIXELS].T):
            histograms[channel] += np.bincount(values, minlength=256)
    pixel_count = len(pixels)
    means, stds = [], []
    for histogram in histograms.tolist():
        total = sum(value * count for value, count in enumerate(histogram))
        sum_of_squares = sum(value * value * count for value, count in enumerate(histogram))
        means.append(total / (255 * pixel_count))
        std = math.sqrt(pixel_count * sum_of_squares - total * total) / (255 * pixel_count)
        stds.append(std or 1.0)  # a constant channel is not scaled
    return Normalization(tuple(means), tuple(stds))


def _broadcast_to_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) == 1:
        return values * channels
    if len(values) != channels:
        raise SteadfitError(
            "normalize.mean and normalize.std each take one value, or one per channel. "
            f"Got {list(values)}, but the images' channel count is {channels}."
        )
    return values
