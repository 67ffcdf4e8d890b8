"""Batched image augmentation on tensors.

The random values are an input, one row per image. An image is therefore augmented identically on
any device, with any number of processes, and after any resume.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from steadfit.training.config.schema import AugmentConfig

# The columns of `random_values`, each uniform in [0, 1).
FLIP_COLUMN = 0
_SHIFT_COLUMNS = slice(1, 3)  # y, x
_AFFINE_COLUMNS = slice(3, 9)  # rotation, shear, cropped area, aspect ratio, x, y
_JITTER_COLUMNS = slice(9, 12)  # brightness, contrast, saturation
_ERASE_COLUMNS = slice(12, 16)  # whether to erase, size, y, x
RANDOM_VALUES_PER_IMAGE = 16

# The values of the columns after FLIP_COLUMN that leave an image unchanged.
_NO_SHIFT = (0.5, 0.5)
_NO_AFFINE = (0.5, 0.5, 0, 0.5, 0.5, 0.5)
_NO_JITTER = (0.5, 0.5, 0.5)
_NO_ERASE = (1, 0, 0, 0)
IDENTITY_RANDOM_VALUES = _NO_SHIFT + _NO_AFFINE + _NO_JITTER + _NO_ERASE


def augment_batch(pixels: Tensor, random_values: Tensor, config: AugmentConfig) -> Tensor:
    """Apply the built-in augmentations that `config` enables.

    `pixels` is N×C×H×W in [0, 1], and `random_values` is N×RANDOM_VALUES_PER_IMAGE.
    """
    if config.flip:
        flip_mask = compute_flip_mask(random_values)[..., None, None]
        pixels = torch.where(flip_mask, pixels.flip(3), pixels)
    if config.shift:
        pixels = apply_shift(pixels, random_values[:, _SHIFT_COLUMNS], config.shift)
    if config.rotation or config.shear or config.crop:
        pixels = apply_affine_transform(
            pixels, random_values[:, _AFFINE_COLUMNS], config.rotation, config.shear, config.crop
        )
    if config.jitter:
        pixels = apply_color_jitter(pixels, random_values[:, _JITTER_COLUMNS], config.jitter)
    if config.erase:
        pixels = apply_random_erasing(pixels, random_values[:, _ERASE_COLUMNS], config.erase)
    return pixels


def compute_flip_mask(random_values: Tensor) -> Tensor:
    """Return an N×1 mask of the images that are flipped horizontally when flips are enabled."""
    return random_values[:, FLIP_COLUMN, None] < 0.5


def apply_shift(pixels: Tensor, random_values: Tensor, max_shift: int) -> Tensor:
    """Translate by up to `max_shift` whole pixels on each axis, with reflection padding."""
    offsets = (random_values * (2 * max_shift + 1)).long() - max_shift

    def compute_source_indices(size: int, offset: Tensor) -> Tensor:
        indices = torch.arange(size, device=pixels.device) + offset[:, None]
        return size - 1 - (size - 1 - indices.abs()).abs()

    image_count, _, height, width = pixels.shape
    rows = compute_source_indices(height, offsets[:, 0])
    columns = compute_source_indices(width, offsets[:, 1])
    image_indices = torch.arange(image_count, device=pixels.device)[:, None, None]
    shifted = pixels.permute(0, 2, 3, 1)[image_indices, rows[:, :, None], columns[:, None]]
    return shifted.permute(0, 3, 1, 2)


def apply_affine_transform(
    pixels: Tensor, random_values: Tensor, rotation: float, shear: float, crop: float
) -> Tensor:
    """Rotate, shear and take a random resized crop, in one resampling.

    `rotation` and `shear` are maximum angles in degrees, and `crop` is the maximum fraction of
    the area to remove.
    """
    angle, shear_factor, _, aspect, x_offset, y_offset = (2 * random_values - 1).unbind(1)
    angle = angle * math.radians(rotation)
    shear_factor = torch.tan(shear_factor * math.radians(shear))
    scale = (1 - crop * random_values[:, 2]).sqrt()
    stretch = (aspect * (math.log(4 / 3) / 2 if crop else 0)).exp()
    x_scale, y_scale = (scale * stretch).clamp(max=1), (scale / stretch).clamp(max=1)
    cos, sin = angle.cos(), angle.sin()
    # The grid spans [-1, 1] on both axes, so angles must be corrected for the aspect ratio.
    ratio = pixels.shape[2] / pixels.shape[3]
    x_row = [cos * x_scale, (cos * shear_factor - sin) * y_scale * ratio, x_offset * (1 - x_scale)]
    y_row = [sin * x_scale / ratio, (sin * shear_factor + cos) * y_scale, y_offset * (1 - y_scale)]
    matrices = torch.stack(x_row + y_row, 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def apply_color_jitter(pixels: Tensor, random_values: Tensor, strength: float) -> Tensor:
    """Scale brightness, contrast and saturation, each by a factor within 1 ± `strength`."""
    factors = 1 + strength * (2 * random_values - 1)
    brightness, contrast, saturation = factors.T[..., None, None, None]
    pixels = pixels * brightness
    pixels = torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast)
    return torch.lerp(pixels.mean(1, keepdim=True), pixels, saturation).clamp(0, 1)


def apply_random_erasing(pixels: Tensor, random_values: Tensor, probability: float) -> Tensor:
    """Fill a box of 20% to 50% of each edge with the image's mean color, with `probability`."""
    erase_value, size_value, y_position, x_position = random_values.split(1, dim=1)
    extent = torch.where(erase_value < probability, 0.2 + 0.3 * size_value, 0)

    def compute_axis_mask(size: int, position: Tensor) -> Tensor:
        centers = (torch.arange(size, device=pixels.device) + 0.5) / size
        start = position * (1 - extent)
        return (centers >= start) & (centers < start + extent)

    row_mask = compute_axis_mask(pixels.shape[2], y_position)
    column_mask = compute_axis_mask(pixels.shape[3], x_position)
    box_mask = row_mask[:, None, :, None] & column_mask[:, None, None, :]
    return torch.where(box_mask, pixels.mean((2, 3), keepdim=True), pixels)
