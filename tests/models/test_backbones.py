"""Training, loading and export for each kind of library backbone, with random weights."""

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from torch import nn

from steadfit import load_model
from steadfit.models.backbones.library import ExportableAdaptiveAvgPool, build_library_backbone
from steadfit.models.export import export_onnx
from steadfit.models.serialization import save_model
from steadfit.models.torch_inference import TorchModel, predict_logits
from steadfit.models.weights import WeightsSource
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import Architecture
from tests.support.builders import TrainingHarness, prepare_band_dataset

SMALL_INPUT = {"input_size": 64}
BACKBONE_CASES = {
    "linear_classifier": ("timm/test_resnet", SMALL_INPUT),
    "conv_classifier": ("timm/dla46_c", SMALL_INPUT),
    "conv_classifier_before_pooling": ("torchvision/squeezenet1_1", SMALL_INPUT),
    "two_heads": (
        "timm/deit_tiny_distilled_patch16_224",
        SMALL_INPUT | {"model_args": {"depth": 1}},
    ),
    "two_heads_with_norms": (
        "timm/repvit_m0_9",
        SMALL_INPUT | {"model_args": {"depth": [1, 1, 1, 1]}},
    ),
    "fixed_input_size": ("timm/test_vit", {"model_args": {"img_size": 32}}),
    "versioned_state_dict": ("torchvision/mnasnet0_5", SMALL_INPUT),
    "adaptive_pooling": ("torchvision/alexnet", {"input_size": 100, "dropout": 0.1}),
}


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return prepare_band_dataset(tmp_path_factory.mktemp("small_dataset"), 45)


@pytest.mark.usefixtures("random_library_weights")
@pytest.mark.parametrize("case", BACKBONE_CASES)
def test_frozen_backbone_trains_loads_and_exports(small_dataset, tmp_path, case):
    name, params = BACKBONE_CASES[case]
    run = TrainingHarness(small_dataset, model=name, max_steps=1, penalty=0.01, **params)
    images, labels = np.array(run.train.images), run.train.labels
    # Estimate the BatchNorm statistics, which pretrained weights include, or activations vanish.
    for layer in run.model.body.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    modes = [(layer, layer.training) for layer in run.model.modules()]
    run.model.train()(torch.tensor(images))
    for layer, is_training in modes:
        layer.training = is_training

    logits = predict_logits(run.fit().model, images)
    assert (logits.argmax(1).numpy() == labels).mean() > 0.9
    trainable = [key for key, parameter in run.model.named_parameters() if parameter.requires_grad]
    assert trainable == ["head.weight", "head.bias"]

    save_model(tmp_path / "m", run.model)
    loaded = load_model(tmp_path / "m")
    assert torch.equal(predict_logits(loaded, images), logits)
    content, _ = export_onnx(TorchModel(loaded), {"temperature": 1.0}, images[:3])
    probabilities = onnxruntime.InferenceSession(content).run(None, {"image": images})[0]
    np.testing.assert_allclose(probabilities, logits.softmax(1), atol=1e-3)


@pytest.mark.parametrize("name", ["mnasnet0_5", "squeezenet1_1", "googlenet"])
def test_torchvision_backbone_loads_every_pretrained_weight(monkeypatch, name):
    arguments = {"init_weights": False} if name == "googlenet" else {}  # avoids a warning
    expected = torchvision.models.get_model(name, **arguments).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: expected)
    architecture = Architecture(f"torchvision/{name}")
    backbone = build_library_backbone(architecture, (64, 64), 0, WeightsSource())
    assert all(torch.equal(tensor, expected[key]) for key, tensor in backbone.state_dict().items())


def test_only_the_classifier_is_removed_from_every_torchvision_network(monkeypatch):
    def get_parameter_shapes(name, class_count):
        architecture = Architecture(f"torchvision/{name}")
        with torch.device("meta"):
            network = build_library_backbone(architecture, (9, 9), class_count, None)
        return {key: parameter.shape for key, parameter in network.named_parameters()}

    monkeypatch.setattr(nn.init, "trunc_normal_", lambda *_, **__: None)  # slow, even on meta
    all_names = torchvision.models.list_models(torchvision.models)
    # RegNet computes its widths with tensors, which have no values on the meta device.
    for name in [name for name in all_names if "regnet" not in name]:
        full_shapes = get_parameter_shapes(name, class_count=7)
        expected = {key: shape for key, shape in full_shapes.items() if shape[0] != 7}
        assert get_parameter_shapes(name, class_count=0) == expected, name


@pytest.mark.parametrize("size", [(1, 2), (5, 7), (7, 7), (20, 9)])
def test_exportable_pooling_matches_adaptive_avg_pool(size):
    features = torch.randn(2, 3, *size, generator=torch.manual_seed(0))
    expected = nn.AdaptiveAvgPool2d((7, 6))(features)
    torch.testing.assert_close(ExportableAdaptiveAvgPool((7, 6))(features), expected)


@pytest.mark.usefixtures("random_library_weights")
def test_input_size_that_conflicts_with_model_args_is_rejected(small_dataset):
    with pytest.raises(SteadfitError, match="input_size does nothing"):
        TrainingHarness(
            small_dataset, model="timm/test_vit", model_args={"img_size": 32}, input_size=64
        )
