"""Heatmaps for torch models by HiResCAM: a layer's activations times their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadfit.models.backbones.concat import ConcatBackbone, TappedNetwork
from steadfit.models.cam import compute_cam
from steadfit.models.classifier import Classifier, to_pixels
from steadfit.tasks import get_task_type

MIN_GRID_CELLS = 16  # a coarser grid localizes too little
_MAX_PREFIX_TOKENS = 8  # class, distillation and register tokens, which have no position
_PRE_ATTENTION_SUFFIXES = (".norm1", ".ln_1")  # that layer's name in timm and in torchvision


def compute_heatmap(model: Classifier, image: np.ndarray, output_index: int) -> np.ndarray | None:
    """Return a heatmap in [0, 1] for one output, or None if no layer has a spatial grid.

    `image` is uint8 H×W×C. A backbone with taps uses CAM instead of HiResCAM.
    """
    if isinstance(model.body, ConcatBackbone | TappedNetwork):
        with torch.no_grad():
            inputs = model.preprocess_pixels(
                to_pixels(torch.tensor(image[None], device=model.device))
            )
            feature_maps = [
                batch[0].cpu().numpy() for batch in model.body.extract_feature_maps(inputs)
            ]
        head_weight = model.head.get_parameter("weight").detach().cpu().numpy()
        return compute_cam(model.card, feature_maps, head_weight, output_index)

    target, activations = _record_activations(model, image, output_index)
    height, width = model.card.architecture.input_size or image.shape[:2]
    grid_shapes = [activation.shape[2:] for activation in activations if activation.ndim == 4]
    # After the last attention layer, every token depends on the whole image.
    pre_attention = [
        activation
        for activation, layer_name in activations.items()
        if activation.ndim == 3 and layer_name.endswith(_PRE_ATTENTION_SUFFIXES)
    ]
    for activation in reversed([*activations, *pre_attention]):  # find the last spatial layer
        grid = _reshape_to_grid(activation.detach(), grid_shapes, height / width)
        if grid is None:
            continue
        [gradient] = torch.autograd.grad(
            target, activation, retain_graph=True, materialize_grads=True
        )
        gradient_grid = _reshape_to_grid(gradient, grid_shapes, height / width)
        if gradient_grid is not None and gradient_grid.any():
            heatmap = ((grid - grid.mean((0, 1))) * gradient_grid).sum(2).relu()
            return (heatmap / heatmap.max().clamp(min=1e-30)).cpu().numpy()
    return None


def _record_activations(
    model: Classifier, image: np.ndarray, output_index: int
) -> tuple[Tensor, dict[Tensor, str]]:
    """Return the scalar to explain, and each activation with its layer's name, in run order."""
    activations: dict[Tensor, str] = {}

    def record_activation(layer_name: str, _layer: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and output.ndim in (3, 4):
            activations[output] = layer_name

    pixels = to_pixels(torch.tensor(image[None], device=model.device)).requires_grad_()
    hooks = [
        layer.register_forward_hook(partial(record_activation, layer_name))
        for layer_name, layer in model.body.named_modules()
        if not isinstance(layer, torch.jit.ScriptModule)
    ]
    try:
        with torch.enable_grad():
            logits = model.compute_logits(pixels)[0]
            target = get_task_type(model.card.task).compute_heatmap_target(logits, output_index)
    finally:
        for hook in hooks:
            hook.remove()
    return target, activations


def _reshape_to_grid(
    activation: Tensor, grid_shapes: Sequence[torch.Size], aspect_ratio: float
) -> Tensor | None:
    """Reshape a 1×C×H×W, 1×H×W×C (Swin) or 1×tokens×C `activation` to rows × columns × channels.

    Tokens take one of `grid_shapes`. Return None if no usable grid has `aspect_ratio`.
    """
    if len(activation) != 1:
        return None
    if activation.ndim == 3:
        prefix_counts = {shape: activation.shape[1] - shape.numel() for shape in grid_shapes}
        candidates = [
            activation[0, prefix_count:].unflatten(0, shape)
            for shape, prefix_count in prefix_counts.items()
            if 0 <= prefix_count <= _MAX_PREFIX_TOKENS
        ]
    else:
        candidates = [activation[0].permute(1, 2, 0), activation[0]]
    for grid in candidates:
        rows, columns, channels = grid.shape
        if abs(rows - columns * aspect_ratio) <= 1 + aspect_ratio:
            # A transformer's earlier layers have no finer grid, so accept tokens at any size.
            is_fine_enough = rows * columns >= MIN_GRID_CELLS or activation.ndim == 3
            return grid if is_fine_enough and channels > 1 else None
    return None
