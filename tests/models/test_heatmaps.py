"""HiResCAM heatmaps for built-in, timm and torchvision backbones."""

import numpy as np
import pytest
import torch

from steadfit.models.classifier import Classifier
from steadfit.models.hirescam import compute_heatmap
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization
from tests.support.builders import TrainingHarness


def test_heatmap_peak_localizes_the_object(tmp_path, prepare):
    """The object is a randomly positioned square of horizontal or vertical stripes, on noise."""
    rng = np.random.default_rng(0)
    images, labels = rng.integers(90, 130, (500, 32, 48), np.uint8), np.arange(500) % 2
    corners, stripes = rng.integers((0, 0), (22, 38), (500, 2)), np.tile([0, 255], (10, 5))
    for image, label, (top, left) in zip(images, labels, corners, strict=True):
        image[top : top + 10, left : left + 10] = stripes.T if label else stripes
    np.savez(tmp_path / "d.npz", x=images[50:], y=labels[50:])
    model = TrainingHarness(prepare(tmp_path / "d.npz"), widths=[8, 16, 16]).fit().model.eval()

    localized_count = 0
    for image, label, corner in zip(images[:50], labels, corners, strict=False):
        heatmap = compute_heatmap(model, image[..., None], label)
        peak_cell = np.unravel_index(heatmap.argmax(), heatmap.shape)
        peak = np.add(peak_cell, 0.5) / heatmap.shape * (32, 48)
        localized_count += (np.abs(peak - corner - 5) <= 8).all()
    assert localized_count >= 45


@pytest.mark.parametrize(
    ("name", "size", "arguments", "expected_shape"),
    [
        ("timm/test_vit", (64, 96), {}, (4, 6)),
        ("timm/deit_tiny_distilled_patch16_224", (64, 96), {"depth": 1}, (4, 6)),
        (
            "timm/swin_tiny_patch4_window7_224",
            (56, 56),
            {"depths": (1, 1), "num_heads": (3, 3)},
            (7, 7),
        ),
        ("timm/test_convnext", (128, 192), {}, (4, 6)),
        ("timm/test_resnet", (64, 96), {}, (4, 6)),
        ("torchvision/squeezenet1_1", (96, 128), {}, (5, 7)),
        ("linear", (8, 8), {}, None),
    ],
)
def test_heatmap_has_the_shape_of_the_backbone_grid(name, size, arguments, expected_shape):
    architecture = Architecture(name, arguments=arguments)
    torch.manual_seed(0)
    metadata = ModelMetadata(
        architecture, ("a", "b"), Preprocessing(*size, 3), Normalization((0.5,), (0.5,))
    )
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    heatmap = compute_heatmap(Classifier(metadata).eval(), image, 1)
    if expected_shape is None:
        assert heatmap is None
    else:
        assert (heatmap.shape, heatmap.max()) == (expected_shape, 1)
