"""Class activation maps (CAM) for backbones with taps, and heatmap overlays."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks import get_task_type

_OVERLAY_COLOR = 255, 60, 0
_MAX_OPACITY = 190  # of 255, so that the image stays visible


def compute_cam(
    metadata: ModelMetadata,
    feature_maps: Sequence[np.ndarray],
    head_weight: np.ndarray,
    output_index: int,
) -> np.ndarray:
    """Apply the head's weights to each patch. Return a heatmap in [0, 1] on the finest grid.

    `feature_maps` has one rows × columns × channels array for each tap.
    """
    weights = get_task_type(metadata.task).compute_heatmap_target(head_weight, output_index)
    taps = metadata.architecture.taps
    weights_by_tap = np.split(weights, np.cumsum([tap.width for tap in taps])[:-1])
    rows, columns = max(feature_map.shape[:2] for feature_map in feature_maps)
    heatmap = np.zeros((rows, columns), np.float32)
    for tap, feature_map, tap_weights in zip(taps, feature_maps, weights_by_tap, strict=True):
        contributions = _compute_patch_contributions(tap.pooling, feature_map, tap_weights)
        tap_heatmap = Image.fromarray(contributions.astype(np.float32))
        heatmap += np.asarray(tap_heatmap.resize((columns, rows), Image.Resampling.BILINEAR))
    heatmap = heatmap.clip(0)
    return heatmap / max(float(heatmap.max()), 1e-30)


def _compute_patch_contributions(
    pooling: str, feature_map: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the first-order change in the logit if each patch filled the whole image."""
    deviations = feature_map - feature_map.mean((0, 1))
    if pooling == "spread":  # the standard deviation
        squares = np.square(deviations)
        variances = squares.mean((0, 1))
        deviations = (squares - variances) / (2 * np.sqrt(variances) + 1e-6)
    return np.asarray(deviations @ weights)


def overlay_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Draw `heatmap` over `image` in grayscale, so that the heatmap is the only color."""
    opacity = Image.fromarray((heatmap * _MAX_OPACITY).astype(np.uint8))
    mask = opacity.resize(image.size, Image.Resampling.BICUBIC)
    grayscale = image.convert("L").convert("RGB")
    return Image.composite(Image.new("RGB", image.size, _OVERLAY_COLOR), grayscale, mask)
