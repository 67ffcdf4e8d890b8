"""The real networks of the presets, with random weights. Other tests use tiny substitutes."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import timm
import torch

from steadfit.models.backbones.library import build_library_backbone
from steadfit.models.classifier import count_parameters
from steadfit.models.int8 import quantize_member
from steadfit.models.onnx.backbone import compute_reference_features, make_quantization_test_image
from steadfit.models.registry import DINOV2_SMALL, PRESETS, make_network_taps
from steadfit.models.serialization import build_pretrained_model
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization

MEMBERS = list(dict.fromkeys(member for members in PRESETS.values() for member in members))


def build_without_weights(architecture):
    """Build the backbone for 224×224 images on the meta device, and return its maps' widths too."""
    with torch.device("meta"):
        backbone = build_library_backbone(architecture, (224, 224), 0, None).eval()
        feature_maps = backbone.extract_feature_maps(torch.empty(1, 3, 224, 224))
    return backbone, [feature_map.shape[-1] for feature_map in feature_maps]


def generate_weights(model_name):
    """Return random weights under which every block has an effect, unlike timm's initial ones."""
    with torch.device("meta"):
        state_dict = timm.create_model(model_name.removeprefix("timm/"), num_classes=0).state_dict()
    rng, tensors = np.random.default_rng(0), {}
    for name, tensor in state_dict.items():
        values = rng.random(tensor.shape, np.float32) - 0.5
        if name.endswith("weight"):  # a matrix or a kernel, else a LayerNorm's scale
            fan_in = math.prod(tensor.shape[1:])
            values = values * math.sqrt(12 / fan_in) if tensor.ndim > 1 else values + 1
        tensors[name] = values
    return tensors


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
def test_member_has_its_declared_taps_and_parameter_count(member):
    backbone, widths = build_without_weights(Architecture("auto/any", members=(member,)))
    assert widths == [tap.width for tap in member.taps]
    assert count_parameters(backbone) == member.parameter_count


def test_named_dinov2_is_tapped_after_each_quarter_of_its_blocks():
    taps = make_network_taps(DINOV2_SMALL, {})
    backbone, widths = build_without_weights(Architecture(DINOV2_SMALL, network_taps=taps))
    assert [tap.layer for tap in taps[::2]] == ["blocks.2", "blocks.5", "blocks.8", "blocks.11"]
    assert widths == [tap.width for tap in taps]
    with torch.device("meta"):
        network = timm.create_model(DINOV2_SMALL.removeprefix("timm/"))
    # Released model files contain every tensor of the network.
    assert backbone.network.state_dict().keys() == network.state_dict().keys()


@pytest.mark.parametrize("member", PRESETS["normal"], ids=lambda member: member.name)
def test_default_graph_matches_timm_in_float32_and_approximates_it_in_int8(member, tmp_path):
    tensors = generate_weights(member.name)
    safetensors.numpy.save_file(tensors, weights_path := tmp_path / "weights.safetensors")
    weights = SimpleNamespace(fetch_file=lambda _: weights_path)
    architecture = Architecture("auto/normal", input_size=(70, 84), members=(member,))
    normalization = Normalization((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
    metadata = ModelMetadata(architecture, (), Preprocessing(48, 48, 3), normalization)
    image = make_quantization_test_image(metadata)
    with torch.no_grad():
        model = build_pretrained_model(metadata, weights).eval()
        [expected] = model(torch.tensor(image[None])).numpy()

    float_features = compute_reference_features(metadata, member, tensors)
    np.testing.assert_allclose(float_features, expected, atol=1e-3)
    int8_features = quantize_member(metadata, member, weights).extract_features(image)
    weights_path.unlink()  # 100 MB, which pytest would keep
    boundaries = np.cumsum([tap.width for tap in member.taps])[:-1]
    for error, reference in zip(
        np.split(int8_features - expected, boundaries), np.split(expected, boundaries), strict=True
    ):
        assert 0 < np.linalg.norm(error) < 0.05 * np.linalg.norm(reference)
