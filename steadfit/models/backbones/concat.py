"""Tapped and concatenated networks as torch modules, and a wrapper for an ONNX backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadfit.runtime.metadata import ONNX_INPUT_NAME, BackboneMember, FeatureTap
from steadfit.runtime.onnx_session import create_onnx_session

_LAYER_NORM_EPSILON = 1e-6


class ConcatBackbone(nn.ModuleList):
    """Runs several networks on the same input, and concatenates their features."""

    def __init__(
        self, members: Sequence[BackboneMember], build_network: Callable[[str], nn.Module]
    ) -> None:
        super().__init__(
            TappedNetwork(member.taps, build_network(member.name)) for member in members
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([member(inputs) for member in self], 1)

    def extract_feature_maps(self, inputs: Tensor) -> list[Tensor]:
        """Return the feature maps of all members. See `TappedNetwork.extract_feature_maps`."""
        return [
            feature_map
            for member in self
            if isinstance(member, TappedNetwork)
            for feature_map in member.extract_feature_maps(inputs)
        ]


class TappedNetwork(nn.Module):
    """Pools the outputs of the layers that `taps` name, and concatenates the results."""

    def __init__(self, taps: Sequence[FeatureTap], network: Any) -> None:
        from timm.models import create_feature_extractor

        super().__init__()
        self.taps = taps
        self.network = create_feature_extractor(network, [*{tap.layer: 0 for tap in taps}])
        if any(tap.final_norm for tap in taps):  # restore the pruned layers after the blocks
            for name, layer in network.named_children():
                if not hasattr(self.network, name):
                    self.network.add_module(name, layer)
        if hasattr(network, "patch_embed"):  # a transformer
            self.prefix_token_count = network.num_prefix_tokens
            self.compute_grid_size = network.patch_embed.dynamic_feat_size

    def extract_feature_maps(self, inputs: Tensor) -> list[Tensor]:
        """Return each tap's feature map before pooling, as images × rows × columns × channels."""
        return [grid for _, grid in self._extract_tokens(inputs)]

    def _extract_tokens(self, inputs: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the first token and the patch grid of each tap."""
        outputs = self.network(inputs)
        tokens = []
        for tap in self.taps:
            values = outputs[tap.layer]
            if values.ndim == 4 and not tap.layer.endswith(".act"):  # N×C×H×W
                values = values.permute(0, 2, 3, 1)
            if tap.final_norm:
                values = self.network.norm(values)
            if tap.normalized:
                values = F.layer_norm(values, (tap.width,), eps=_LAYER_NORM_EPSILON)
            if values.ndim == 4:
                tokens.append((values[:, 0, 0], values))
            else:
                rows, columns = self.compute_grid_size([int(size) for size in inputs.shape[2:]])
                patches = values[:, self.prefix_token_count :]
                tokens.append((values[:, 0], patches.reshape(-1, rows, columns, tap.width)))
        return tokens

    def forward(self, inputs: Tensor) -> Tensor:
        pairs = zip(self.taps, self._extract_tokens(inputs), strict=True)
        return torch.cat([_pool_tokens(tap.pooling, *tokens) for tap, tokens in pairs], 1)


def _pool_tokens(pooling: str, first_token: Tensor, grid: Tensor) -> Tensor:
    if pooling == "class":
        return first_token
    if pooling == "max":
        return grid.amax((1, 2))
    if pooling == "mean":
        return grid.mean((1, 2))
    # The standard deviation. Clamping the variance keeps the gradient of sqrt finite.
    return (grid - grid.mean((1, 2), keepdim=True)).square().mean((1, 2)).clamp(min=1e-12).sqrt()


class OnnxBackbone(nn.Module):
    """Maps uint8 N×H×W×C images to features with onnxruntime on the CPU. It has no gradient.

    Each layer quantizes its input, and one different rounding changes thousands in the next layer.
    So the same network in torch would change the predictions for a few percent of the images.
    """

    def __init__(self, backbone_onnx: bytes) -> None:
        super().__init__()
        self._session = create_onnx_session(backbone_onnx)

    def forward(self, images: Tensor) -> Tensor:
        [features] = self._session.run(
            ["features"], {ONNX_INPUT_NAME: images.cpu().contiguous().numpy()}
        )
        return torch.from_numpy(features).to(images.device)
