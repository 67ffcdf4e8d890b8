"""Built-in backbones: classic tutorial networks, `convnet` for CPUs and `widenet` for GPUs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import Architecture

InputShape = tuple[int, int, int]  # channels, height, width
Downsampling = Literal["pool", "stride", "unpadded"] | None

# convnet's stem halves the image with cheap strided convolutions until it is at most this large.
MAX_STEM_OUTPUT_SIZE = 48
_STEM_CHANNELS = 16
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


def build_mlp(architecture: Architecture, shape: InputShape) -> nn.Module:
    """Build a multilayer perceptron. With no widths, it is the `linear` model."""
    return nn.Sequential(*_build_dense_layers(architecture, math.prod(shape), architecture.widths))


def build_lenet(architecture: Architecture, shape: InputShape) -> nn.Module:
    """Build two 5×5 convolutions followed by dense layers. `cnn` differs only in its widths."""
    _check_min_size(architecture.name, shape, 16)
    channels, height, width = shape
    activation = ACTIVATIONS[architecture.activation]
    layers: list[nn.Module] = []
    for out_channels in architecture.widths[:2]:
        # Max pooling commutes with ReLU, and pooling first leaves it a quarter of the values.
        layers += [nn.Conv2d(channels, out_channels, 5), nn.MaxPool2d(2), activation()]
        channels = out_channels
        height, width = (height - 4) // 2, (width - 4) // 2
    layers += _build_dense_layers(architecture, channels * height * width, architecture.widths[2:])
    return nn.Sequential(*layers)


def build_clsnet(architecture: Architecture, shape: InputShape) -> nn.Module:
    """Build three 3×3 convolutions, each with 4×4 average pooling, followed by dense layers."""
    _check_min_size(architecture.name, shape, 106)
    channels, height, width = shape
    activation = ACTIVATIONS[architecture.activation]
    layers: list[nn.Module] = []
    for out_channels in architecture.widths[:3]:
        layers += [nn.Conv2d(channels, out_channels, 3), activation(), nn.AvgPool2d(4)]
        channels = out_channels
        height, width = (height - 2) // 4, (width - 2) // 4
    layers += _build_dense_layers(architecture, channels * height * width, architecture.widths[3:])
    return nn.Sequential(*layers)


def build_convnet(architecture: Architecture, shape: InputShape) -> nn.Module:
    """Build a strided stem, then one 3×3 convolution per width, three of which downsample."""
    _check_min_size(architecture.name, shape, 8)
    channels, height, width = shape
    layers: list[nn.Module] = []
    while max(height, width) > MAX_STEM_OUTPUT_SIZE and min(height, width) >= 32:
        layers.append(_build_conv_block(architecture, channels, _STEM_CHANNELS, "stride"))
        channels = _STEM_CHANNELS
        height, width = (height + 1) // 2, (width + 1) // 2
    schedule = _get_downsampling_schedule(architecture, shape[0], height, width)
    for index, out_channels in enumerate(architecture.widths):
        layers.append(_build_conv_block(architecture, channels, out_channels, schedule.get(index)))
        channels = out_channels
    flatten = nn.Flatten() if architecture.layout_version == 1 else ChannelsLastFlatten()
    return nn.Sequential(*layers, flatten)


def build_widenet(architecture: Architecture, shape: InputShape) -> nn.Module:
    """Build a whitening layer, two convolutions per width, and global max pooling.

    The layout, the whitening and the identity initialization are ideas from David Page, Tysam
    Balsam and Keller Jordan's CIFAR-10 speed runs.
    """
    _check_min_size(architecture.name, shape, 2 ** len(architecture.widths) + 1)
    whitening = Whitening(shape[0])
    layers: list[nn.Module] = [whitening, ACTIVATIONS[architecture.activation]()]
    channels = whitening.out_channels
    for out_channels in architecture.widths:
        layers += [
            _build_conv_block(architecture, channels, out_channels, "pool"),
            _build_conv_block(architecture, out_channels, out_channels),
        ]
        channels = out_channels
    return nn.Sequential(*layers, GlobalMaxPool())


def _check_min_size(model_name: str, shape: InputShape, min_size: int) -> None:
    if min(shape[1:]) < min_size:
        raise SteadfitError(
            f"{model_name} needs images of at least {min_size}×{min_size}, but they are "
            f"{shape[1]}×{shape[2]}. Set data.image_size={min_size} or more, or use model=mlp, "
            "which accepts any size."
        )


def _build_dense_layers(
    architecture: Architecture, in_features: int, widths: tuple[int, ...]
) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for width in widths:
        layers += [nn.Linear(in_features, width), ACTIVATIONS[architecture.activation]()]
        in_features = width
    return layers


def _build_conv_block(
    architecture: Architecture,
    in_channels: int,
    out_channels: int,
    downsampling: Downsampling = None,
) -> nn.Sequential:
    stride = 2 if downsampling == "stride" else 1
    padding = 0 if downsampling == "unpadded" else 1
    conv_class = GrayscaleConv2d if in_channels == 1 else nn.Conv2d
    convolution = conv_class(
        in_channels, out_channels, kernel_size=3, stride=stride, padding=padding, bias=False
    )
    if 3 < in_channels <= out_channels:
        # Identity initialization propagates the signal from the first step.
        nn.init.dirac_(convolution.weight[:in_channels])
    layers: list[nn.Module] = [convolution]
    if downsampling == "pool":  # before BatchNorm and the activation, which are memory-bound
        layers.append(nn.MaxPool2d(2))
    activation = ACTIVATIONS[architecture.activation]
    return nn.Sequential(*layers, nn.BatchNorm2d(out_channels), activation())


def _get_downsampling_schedule(
    architecture: Architecture, channels: int, height: int, width: int
) -> dict[int, Downsampling]:
    """Return convnet's downsampling by layer index.

    Tuned on val: color photos benefit from depth, and grayscale thumbnails from resolution.
    """
    layer_count = len(architecture.widths)
    if architecture.layout_version == 1:
        return dict.fromkeys((0, layer_count // 2, layer_count - 1), "pool")
    if channels > 1:
        return dict.fromkeys((0, layer_count // 3, 2 * layer_count // 3), "pool")
    # Without padding, a small image has no pixels left, and a large one has too many features.
    is_medium_size = min(height, width) >= 12 and height * width <= 32 * 32
    last: Downsampling = "unpadded" if is_medium_size else "pool"
    return {layer_count - 1: last, layer_count // 2: "stride", 0: "pool"}


class GrayscaleConv2d(nn.Conv2d):
    """A one-channel convolution that trains with a second, zero-weight input channel.

    oneDNN's backward pass takes four times as long with a single channel.
    """

    def forward(self, pixels: Tensor) -> Tensor:
        if not self.training:
            return super().forward(pixels)
        duplicated = torch.stack([pixels[:, 0]] * 2, 3).permute(0, 3, 1, 2)
        weight = F.pad(self.weight, (0, 0, 0, 0, 0, 1))
        return F.conv2d(duplicated, weight, self.bias, self.stride, self.padding)


class ChannelsLastFlatten(nn.Module):
    """Flattens in channels-last memory order, which avoids a copy and a slow, strided gradient."""

    def forward(self, features: Tensor) -> Tensor:
        return features.permute(0, 2, 3, 1).flatten(1)


class GlobalMaxPool(nn.Module):
    """Global max pooling that, unlike AdaptiveMaxPool2d, has a deterministic CUDA backward pass."""

    def forward(self, features: Tensor) -> Tensor:
        return features.amax((2, 3))


class Whitening(nn.Conv2d):
    """Fixed PCA-whitening filters for 2×2 patches, in both signs so activations lose nothing."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 8 * channels, kernel_size=2, bias=False)
        self.weight.requires_grad = False

    @torch.no_grad()
    def fit(self, inputs: Tensor) -> None:
        """Set the filters from the patches of `inputs`, normalized images of shape N×C×H×W."""
        # On the CPU, since mps has no float64.
        patches = F.unfold(inputs.cpu(), 2).transpose(1, 2).flatten(0, 1).double()
        eigenvalues, eigenvectors = torch.linalg.eigh((patches.T @ patches) / len(patches))
        filters = (eigenvectors / (eigenvalues + 5e-4).sqrt()).T
        self.weight.copy_(torch.cat([filters, -filters]).view(self.weight.shape))
