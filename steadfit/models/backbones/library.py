"""Backbones from timm and torchvision, with their classifiers removed."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from steadfit.models.backbones.concat import ConcatBackbone, TappedNetwork
from steadfit.models.registry import get_pretrained_config
from steadfit.models.weights import WeightsSource, to_hub_error
from steadfit.runtime.errors import SteadfitError, summarize_error
from steadfit.runtime.metadata import Architecture

_IMAGENET_CLASS_COUNT = 1000
_WEIGHTS_ARGUMENTS = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}


def build_library_backbone(
    architecture: Architecture,
    input_size: tuple[int, int],
    class_count: int,
    pretrained: WeightsSource | None,
) -> nn.Module:
    """Build a timm, torchvision or preset network, with random weights if `pretrained` is None.

    If `class_count` is not 0, the network keeps a classifier with that many outputs.
    """
    if architecture.members:
        return ConcatBackbone(
            architecture.members,
            lambda name: build_library_backbone(Architecture(name), input_size, 0, pretrained),
        )
    library, name = architecture.name.split("/")
    # Raises for any name that is not in the library's model list.
    pretrained_config = get_pretrained_config(architecture.name)
    arguments = architecture.arguments
    if weights_keys := arguments.keys() & _WEIGHTS_ARGUMENTS:
        raise SteadfitError(
            f"model_args: {min(weights_keys)} loads weights that DVC would not track. Remove it."
        )
    weights_path = pretrained.fetch_file(architecture.name) if pretrained else None
    if weights_path:
        arguments = arguments | {"pretrained_cfg_overlay": {"file": str(weights_path)}}
    try:
        if library == "torchvision":
            return _build_torchvision_network(name, class_count, bool(pretrained), arguments)
        import timm

        if pretrained_config.fixed_input_size:
            height, width = input_size
            arguments = {"img_size": height if height == width else input_size} | arguments
        network = timm.create_model(
            name, pretrained=bool(pretrained), num_classes=class_count, **arguments
        )
        taps = architecture.network_taps
        return TappedNetwork(taps, network) if taps else network
    except (TypeError, AssertionError) as error:
        raise SteadfitError(
            f"{architecture.name} does not accept these model_args: {error}"
        ) from error
    except Exception as error:  # the hub clients share no exception class
        if not pretrained:
            raise
        if hub_error := to_hub_error(error):
            raise SteadfitError(
                f"Cannot download the weights of {architecture.name}: {hub_error}"
            ) from error
        raise SteadfitError(
            f"Cannot load the weights of {architecture.name}: {summarize_error(error)}\n"
            "Connect to the network once, remove model_args that change its layers, or set "
            "pretrained=false."
        ) from error


def _build_torchvision_network(
    name: str, class_count: int, pretrained: bool, arguments: dict[str, Any]
) -> nn.Module:
    from torchvision.models import get_model

    if name in ("googlenet", "inception_v3"):
        # A single output, and the input scaling that their pretrained weights expect.
        arguments = {"aux_logits": False, "transform_input": True, "init_weights": True} | arguments
    network: nn.Module = get_model(
        name, num_classes=class_count or _IMAGENET_CLASS_COUNT, **arguments
    )
    if pretrained:
        weights = get_model(name, weights="DEFAULT").state_dict()
        load_weights(network, {key: weights[key] for key in network.state_dict()})
    for layer_name, layer in list(network.named_modules()):
        # torchvision cannot build a network without a classifier. The classifier is the only layer
        # with one output per class, which a test checks for every network.
        if (
            not class_count
            and isinstance(layer, nn.Linear | nn.Conv2d)
            and len(layer.get_parameter("weight")) == _IMAGENET_CLASS_COUNT
        ):
            network.set_submodule(layer_name, nn.Identity())
        elif isinstance(layer, nn.AdaptiveAvgPool2d) and layer.output_size not in (1, (1, 1)):
            network.set_submodule(layer_name, ExportableAdaptiveAvgPool(layer.output_size))
    return network


def load_weights(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Load `tensors` with the version metadata of `module`'s state_dict, which MNASNet requires."""
    state = module.state_dict()
    state.clear()
    state.update(tensors)
    module.load_state_dict(state)


class ExportableAdaptiveAvgPool(nn.Module):
    """The AdaptiveAvgPool2d of VGG and AlexNet, in operators that export to ONNX at any size."""

    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, features: Tensor) -> Tensor:
        for axis, cell_count in zip((2, 3), self.output_size, strict=True):
            size = int(features.shape[axis])
            spans = [
                (cell * size // cell_count, math.ceil((cell + 1) * size / cell_count))
                for cell in range(cell_count)
            ]
            means = [features.narrow(axis, start, stop - start).mean(axis) for start, stop in spans]
            features = torch.stack(means, axis)
        return features
