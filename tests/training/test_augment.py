"""The batched augmentations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steadfit.training.augment import (
    IDENTITY_RANDOM_VALUES,
    apply_affine_transform,
    apply_color_jitter,
    apply_random_erasing,
    apply_shift,
    augment_batch,
)
from steadfit.training.config.schema import AugmentConfig

PIXELS = torch.rand(5, 3, 8, 12, generator=torch.manual_seed(0))


def make_random_values(seed, column_count):
    return torch.rand(5, column_count, generator=torch.manual_seed(seed))


@given(st.integers(0, 999), st.integers(1, 7))
def test_shift_equals_crop_of_reflection_padded_image(seed, max_shift):
    padding = (max_shift, max_shift)
    padded = np.pad(PIXELS, ((0, 0), (0, 0), padding, padding), "reflect")
    shifted = apply_shift(PIXELS, make_random_values(seed, 2), max_shift)
    offsets = (make_random_values(seed, 2) * (2 * max_shift + 1)).int().tolist()
    for index, (top, left) in enumerate(offsets):
        assert np.array_equal(shifted[index], padded[index, :, top : top + 8, left : left + 12])


def test_rotation_by_90_degrees_does_not_stretch_wide_image():
    rotated = apply_affine_transform(PIXELS, torch.ones(5, 6), rotation=90, shear=0, crop=0)
    expected = PIXELS[..., 2:10].rot90(1, (2, 3))
    torch.testing.assert_close(rotated[..., 2:10], expected, atol=1e-5, rtol=0)


@given(st.integers(0, 999))
def test_zero_strength_is_identity(seed):
    transformed = apply_affine_transform(PIXELS, make_random_values(seed, 6), 0, 0, 0)
    torch.testing.assert_close(transformed, PIXELS)
    torch.testing.assert_close(apply_color_jitter(PIXELS, make_random_values(seed, 3), 0), PIXELS)
    assert torch.equal(apply_random_erasing(PIXELS, make_random_values(seed, 4), 0), PIXELS)


@given(st.integers(0, 999))
def test_crop_stays_inside_image(seed):
    ramp = torch.linspace(0, 1, 64).expand(5, 1, 64, 64)
    top_rows = apply_affine_transform(ramp, make_random_values(seed, 6), 0, 0, 0.5)[:, 0, 0]
    assert (top_rows.diff() > 0).all() and (top_rows[:, -1] - top_rows[:, 0] > 0.55).all()


def test_identity_random_values_disable_all_but_flip():
    strengths = {"shift": 3, "rotation": 30, "shear": 20, "crop": 0.5, "jitter": 0.5, "erase": 0.99}
    config = AugmentConfig(flip=True, plain_epochs=1, **strengths)
    random_values = torch.tensor([[flip, *IDENTITY_RANDOM_VALUES] for flip in (0, 0, 1, 1, 1)])
    expected = torch.cat([PIXELS[:2].flip(3), PIXELS[2:]])
    torch.testing.assert_close(augment_batch(PIXELS, random_values, config), expected)


def test_erasing_has_expected_probability_and_area():
    pixels = torch.rand(2000, 1, 20, 20, generator=torch.manual_seed(0))
    erased = apply_random_erasing(pixels, torch.rand(2000, 4), 0.25)
    areas = (erased != pixels).flatten(1).sum(1)
    assert (areas > 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert areas[areas > 0].min() >= 16 and areas.max() <= 100
