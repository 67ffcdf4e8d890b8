"""The linear head and the scaling of regression targets, in NumPy."""

from dataclasses import dataclass

import numpy as np

from steadfit.tasks.base import TargetScale


@dataclass(frozen=True)
class LinearHead:
    """A model's last layer."""

    weight: np.ndarray  # outputs × features, float32
    bias: np.ndarray

    def compute_outputs(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(features @ self.weight.T + self.bias)


def needs_float64(scale: TargetScale) -> bool:
    """Return whether the mean, as of timestamps, would use most of float32's seven digits."""
    mean, std = scale
    return abs(mean) > 1000 * std


def get_output_dtype(scale: TargetScale) -> type:
    return np.float64 if needs_float64(scale) else np.float32


def denormalize_outputs(outputs: np.ndarray, scale: TargetScale) -> np.ndarray:
    """Convert the head's `outputs` to logits, or to the regression target's units."""
    mean, std = scale
    values: np.ndarray = outputs.astype(get_output_dtype(scale))
    return np.asarray(values * std + mean)
