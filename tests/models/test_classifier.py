"""Building, serializing and exporting a Classifier, and its input normalization."""

import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from hypothesis.extra.numpy import arrays as array_strategy
from torch import nn

from custom.example import small_net
from steadfit import load_model
from steadfit.core.params import Params
from steadfit.models.backbones.builtin import GrayscaleConv2d
from steadfit.models.classifier import Classifier, count_parameters, summarize_model
from steadfit.models.export import export_onnx
from steadfit.models.normalization import compute_channel_statistics, resolve_normalization
from steadfit.models.registry import BUILTIN_MODELS, is_library_model
from steadfit.models.selection import BackboneSpec
from steadfit.models.serialization import save_model
from steadfit.models.torch_inference import TorchModel
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization
from tests.support.builders import REPOSITORY_ROOT


def build_model(name, shape=(28, 28, 1), factory=None, **overrides):
    fields = {"headless": factory is not None}
    if spec := BUILTIN_MODELS.get(name):
        fields |= {"widths": spec.default_hyperparameters[0].widths, "activation": spec.activation}
    architecture = Architecture(name, **fields | overrides)
    metadata = ModelMetadata(
        architecture, tuple("0123456789"), Preprocessing(*shape), Normalization((0.5,), (0.25,))
    )
    torch.manual_seed(0)
    return Classifier(metadata, factory).eval()


def make_noise_images(shape, count=3):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


@pytest.mark.parametrize(
    ("name", "shape", "expected_count"),
    [
        ("cnn", (28, 28, 1), 32_998),
        ("lenet", (32, 32, 3), 62_006),
        ("mlp", (28, 28, 1), 669_706),
        ("linear", (28, 28, 1), 7_850),
        ("clsnet", (512, 512, 1), 60 + 880 + 17_400 + (120 * 7 * 7 + 1) * 84 + 850),
    ],
)
def test_classic_models_have_the_reference_parameter_counts(name, shape, expected_count):
    assert count_parameters(build_model(name, shape)) == expected_count


@pytest.mark.parametrize(
    ("name", "min_size"), [("cnn", 16), ("clsnet", 106), ("convnet", 8), ("widenet", 9)]
)
def test_model_accepts_its_minimum_size_and_rejects_smaller_images(name, min_size):
    assert name in summarize_model(build_model(name, (min_size, min_size + 3, 3)))
    with pytest.raises(SteadfitError, match=f"at least {min_size}×{min_size}"):
        build_model(name, (min_size - 1, min_size + 3, 3))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in BUILTIN_MODELS),
        ("convnet", {"tta": "mirror_shift", "dropout": 0.5}),
        ("convnet", {"tta": "mirror", "flip_aware_head": True}),
    ],
)
def test_builtin_model_round_trips_and_exports(tmp_path, name, overrides):
    shape = (108, 112, 1) if name == "clsnet" else (20, 24, 1)
    model, images = build_model(name, shape, **overrides), make_noise_images(shape)
    save_model(tmp_path / "m", model)
    loaded = load_model(tmp_path / "m")
    with torch.no_grad():
        logits = model(torch.tensor(images))
        assert torch.equal(loaded(torch.tensor(images)), logits)
    assert replace(loaded.card, weights_sha256=None) == model.card

    content, _ = export_onnx(TorchModel(loaded), {"temperature": 0.5}, images)
    session = onnxruntime.InferenceSession(content)
    [probabilities] = session.run(["probabilities"], {"image": images})
    np.testing.assert_allclose(probabilities, (2 * logits).softmax(1), atol=1e-4)
    assert str(REPOSITORY_ROOT).encode() not in content and sys.prefix.encode() not in content


def test_mirror_tta_is_flip_invariant():
    images = torch.tensor(make_noise_images((28, 28, 1)))
    model, tta_model = build_model("cnn"), build_model("cnn", tta="mirror")
    assert not torch.allclose(model(images), model(images.flip(2)))
    torch.testing.assert_close(tta_model(images.flip(2)), tta_model(images))


def test_mirror_shift_tta_is_a_weighted_mean_of_six_views():
    images, model = make_noise_images((28, 28, 1)), build_model("cnn")
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    views = ((images, 1 / 4), (padded[:, :-2, :-2], 1 / 8), (padded[:, 2:, 2:], 1 / 8))
    expected = sum(
        weight * model(torch.tensor(view[:, :, ::step].copy()))
        for view, weight in views
        for step in (1, -1)
    )
    actual = build_model("cnn", tta="mirror_shift")(torch.tensor(images))
    torch.testing.assert_close(actual, expected)


@given(st.integers(8, 70), st.integers(8, 70), st.sampled_from([1, 3]), st.integers(1, 7))
def test_convnet_accepts_any_size_and_depth(height, width, channels, depth):
    shape = height, width, channels
    images = make_noise_images(shape)
    model = build_model("convnet", shape, widths=(4,) * depth).train()
    assert model(torch.tensor(images)).shape == (len(images), 10)


def test_grayscale_conv_matches_conv2d_in_output_and_gradient():
    layer, pixels = GrayscaleConv2d(1, 4, 3, 2, 1), torch.rand(3, 1, 9, 7)
    actual, expected = layer(pixels), nn.Conv2d.forward(layer, pixels)
    torch.testing.assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(output.square().sum(), layer.weight) for output in (actual, expected)
    )
    torch.testing.assert_close(*gradients)


def test_load_model_never_runs_code_named_in_the_file(tmp_path):
    save_model(tmp_path / "m", build_model("custom.example:small_net", factory=small_net))
    with pytest.raises(SteadfitError, match="never runs code"):
        load_model(tmp_path / "m")
    assert isinstance(load_model(tmp_path / "m", factory=small_net), nn.Module)


def test_load_model_rejects_newer_and_corrupt_files(tmp_path):
    save_model(path := tmp_path / "m", build_model("linear"))
    content = path.read_bytes()
    path.write_bytes(content.replace(b'format\\": 4', b'format\\": 9'))
    with pytest.raises(SteadfitError, match="format version 9"):
        load_model(path)
    path.write_bytes(content[:-9])
    with pytest.raises(SteadfitError, match="corrupt"):
        load_model(path)


class FunctionModule(nn.Module):
    """Applies `function` to the first ten input values, to produce ten logits."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs.flatten(1)[:, :10])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.special.zeta(x.abs() + 2, 1), "cannot be exported"),
        (lambda x: x if len(x) == 2 else -x, "differs from PyTorch"),
    ],
)
def test_export_error_explains_how_to_disable_the_stage(function, message):
    model = build_model("custom.a:b", factory=lambda *_: FunctionModule(function))
    images = make_noise_images((28, 28, 1))
    with pytest.raises(SteadfitError, match=rf"(?s){message}.*export: \[\]"):
        export_onnx(TorchModel(model), {"temperature": 1.0}, images)


def test_custom_model_with_wrong_output_shape_is_rejected():
    with pytest.raises(SteadfitError, match="must return logits of 2×10"):
        build_model("custom.a:b", factory=lambda *_: nn.Flatten())


@pytest.mark.parametrize(
    "name", ["timm/no_such_net", "timm/resnet18.no_tag", "torchvision/nothing"]
)
def test_unknown_backbone_is_rejected(name):
    with pytest.raises(SteadfitError, match=f"there is no {name}"):
        build_model(name)


@given(array_strategy(np.uint8, array_shapes(min_dims=4, max_dims=4, max_side=5)))
def test_channel_statistics_match_numpy(images):
    statistics, scaled = compute_channel_statistics(images), images / 255
    np.testing.assert_allclose(statistics.mean, scaled.mean((0, 1, 2)), atol=1e-12)
    std = scaled.std((0, 1, 2))
    np.testing.assert_allclose(statistics.std, np.where(std < 1e-9, 1, std), atol=1e-12)


@pytest.mark.parametrize(
    ("params", "expected_mean"),
    [
        ({"normalize": {"method": "fixed", "mean": 0.4}}, (0.4, 0.4, 0.4)),
        ({"normalize": {"method": "none"}}, (0, 0, 0)),
        ({"model": "timm/resnet18.a1_in1k"}, (0.485, 0.456, 0.406)),
        ({"model": "torchvision/resnet18"}, (0.485, 0.456, 0.406)),
        ({"model": "timm/resnet18.a1_in1k", "pretrained": False}, (1, 1, 1)),
    ],
)
def test_normalization_method_determines_the_mean(params, expected_mean):
    name = params.get("model", "convnet")
    is_pretrained = is_library_model(name) and params.get("pretrained", True)
    backbone = BackboneSpec(Architecture(name), is_pretrained)
    white_images = np.full((2, 2, 2, 3), 255, np.uint8)
    assert resolve_normalization(Params(**params), backbone, white_images).mean == expected_mean


@pytest.mark.parametrize("key", ["mean", "std"])
def test_mean_or_std_without_the_fixed_method_is_rejected(key):
    backbone = BackboneSpec(Architecture("convnet"), pretrained=False)
    with pytest.raises(SteadfitError, match=f"normalize.{key} does nothing"):
        resolve_normalization(Params(normalize={key: 0.2}), backbone, make_noise_images((2, 2, 1)))
