"""The torch module that combines preprocessing, a backbone and a head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadfit.models.backbones import builtin, library
from steadfit.models.backbones.concat import OnnxBackbone
from steadfit.models.custom_code import wrap_user_errors
from steadfit.models.head import LinearHead, needs_float64
from steadfit.models.registry import BUILTIN_MODELS, get_pretrained_config, is_library_model
from steadfit.models.weights import WeightsSource
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks.base import IDENTITY_SCALE, TargetScale

# A custom model's function: (channels, height, width, classes, **model_args) -> nn.Module.
ModelFactory = Callable[..., Any]
_MAX_SUBLAYERS_IN_SUMMARY = 4


def to_pixels(images: Tensor) -> Tensor:
    """Convert uint8 N×H×W×C to float N×C×H×W in [0, 1], in channels-last memory format."""
    # Cast first, since TensorRT accepts uint8 only as the input of a cast.
    return images.float().permute(0, 3, 1, 2) / 255


def get_logits_dtype(target_scale: TargetScale) -> torch.dtype:
    return torch.float64 if needs_float64(target_scale) else torch.float32


def denormalize_tensor(outputs: Tensor, target_scale: TargetScale) -> Tensor:
    """Convert a head's `outputs` to logits or the target's units, like `denormalize_outputs`."""
    if target_scale == IDENTITY_SCALE:
        return outputs
    target_mean, target_std = target_scale
    return outputs.to(get_logits_dtype(target_scale)) * target_std + target_mean


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Enter eval mode without gradients, and restore each submodule's mode on exit."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, is_training in modes:
            module.training = is_training


class Classifier(nn.Module):
    """Maps uint8 N×H×W×C images to logits or regression values, or to features without classes.

    `card` (the metadata), `body` (the backbone) and `head` are documented attributes. The last two
    are also the prefixes of the stored tensor names.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        metadata: ModelMetadata,
        factory: ModelFactory | None = None,
        pretrained: WeightsSource | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        """Build the model. Without `backbone`, build that too, as `metadata` describes it."""
        super().__init__()
        architecture, normalization = metadata.architecture, metadata.normalization
        output_count = len(metadata.classes)
        self.card = metadata
        self.logits_dtype = get_logits_dtype(metadata.target_scale)
        # Broadcasting against three means expands grayscale to a library model's three channels.
        channels = 3 if is_library_model(architecture.name) else metadata.preprocessing.channels
        for name, values in (("mean", normalization.mean), ("std", normalization.std)):
            buffer = torch.tensor(values).expand(channels).reshape(1, -1, 1, 1).clone()
            self.register_buffer(name, buffer, persistent=False)
        # Custom code may call .view, which fails on channels-last tensors.
        self.memory_format = torch.contiguous_format if factory else torch.channels_last
        self.body = backbone or _build_backbone(metadata, channels, factory, pretrained)
        self.to(memory_format=self.memory_format)
        self.feature_count = self._infer_feature_count()
        self.dropout = nn.Dropout(0 if architecture.headless else architecture.dropout)
        has_head = output_count > 0 and not architecture.headless
        self.head = nn.Linear(self.feature_count, output_count) if has_head else nn.Identity()

    def _infer_feature_count(self) -> int:
        """Run the backbone on blank images, validate its output shape, and return its width."""
        name, is_headless = self.card.architecture.name, self.card.architecture.headless
        output_count = len(self.card.classes)
        blank_images = torch.zeros(2, *self.card.preprocessing.shape, dtype=torch.uint8)
        size = get_pretrained_config(name).input_size if is_library_model(name) else None
        advice = f"\nIts native input is {size}×{size}: set input_size={size}." if size else ""
        with use_eval_mode(self), wrap_user_errors(name, advice):
            output = self.extract_features(to_pixels(blank_images))
        actual = getattr(output, "shape", type(output).__name__)
        if len(actual) != 2 or (is_headless and actual != (2, output_count)):
            expected = f"logits of 2×{output_count}" if is_headless else "2 feature vectors"
            raise SteadfitError(f"For 2 images, {name} must return {expected}, not {actual}.")
        return output.shape[1]

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def load_head(self, head: LinearHead) -> None:
        self.head.load_state_dict({name: torch.tensor(array) for name, array in vars(head).items()})

    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        """Resize and normalize `pixels`, from `to_pixels`, into the backbone's input."""
        if isinstance(self.body, OnnxBackbone):  # the graph resizes and normalizes
            return (pixels * 255).round().to(torch.uint8).permute(0, 2, 3, 1)
        if size := self.card.architecture.input_size:
            pixels = F.interpolate(pixels, size, mode="bilinear")
        return ((pixels - self.mean) / self.std).contiguous(memory_format=self.memory_format)

    def extract_features(self, pixels: Tensor, flip_mask: Tensor | float = 0) -> Tensor:
        """Return the backbone's features. `flip_mask`, a scalar or N×1, is 1 for flipped images.

        With a flip-aware head, rows are twice as long, and flipped images use the second half. The
        backbone then trains on both orientations, and the head can still distinguish a b from a d.
        This is label augmentation (Lee, Hwang and Shin 2020).
        """
        features: Tensor = self.body(self.preprocess_pixels(pixels))
        if self.card.architecture.flip_aware_head:
            return torch.cat([features * (1 - flip_mask), features * flip_mask], 1)
        return features

    def compute_logits(self, pixels: Tensor, flip_mask: Tensor | float = 0) -> Tensor:
        """Return the logits without test-time augmentation. See `extract_features`."""
        return self.forward_head(self.extract_features(pixels, flip_mask))

    def forward_head(self, features: Tensor) -> Tensor:
        return denormalize_tensor(self.head(self.dropout(features)), self.card.target_scale)

    def extract_tta_features(self, pixels: Tensor) -> Tensor:
        """Average features over the test-time views, which for a linear head averages logits."""
        tta = self.card.architecture.tta
        if tta == "none":
            return self.extract_features(pixels)

        def average_flips(view: Tensor) -> Tensor:
            return (self.extract_features(view) + self.extract_features(view.flip(3), 1)) / 2

        if tta == "mirror":
            return average_flips(pixels)
        padded = F.pad(pixels, (1, 1, 1, 1), mode="reflect")
        shifted = (average_flips(padded[:, :, :-2, :-2]) + average_flips(padded[:, :, 2:, 2:])) / 2
        return (average_flips(pixels) + shifted) / 2

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, with test-time augmentation in eval mode."""
        extract = self.extract_features if self.training else self.extract_tta_features
        return self.forward_head(extract(to_pixels(images)))


def _build_backbone(
    metadata: ModelMetadata,
    channels: int,
    factory: ModelFactory | None,
    pretrained: WeightsSource | None,
) -> nn.Module:
    architecture, name = metadata.architecture, metadata.architecture.name
    output_count = len(metadata.classes)
    input_size = architecture.input_size or metadata.preprocessing.shape[:2]
    if name in BUILTIN_MODELS:
        build: Callable[..., nn.Module] = getattr(builtin, BUILTIN_MODELS[name].builder_name)
        return build(architecture, (channels, *input_size))
    if is_library_model(name):
        class_count = output_count if architecture.headless else 0
        # Looked up on the module, so that tests can patch it to skip the download.
        return library.build_library_backbone(architecture, input_size, class_count, pretrained)
    if factory is None:
        raise SteadfitError(
            f"This model was built by {name}, and loading a model file never runs code that it "
            "names. Pass that function as `factory`, or set `model` to it in params.yaml."
        )
    with wrap_user_errors(name):
        backbone = factory(channels, *input_size, output_count, **architecture.arguments)
    if not isinstance(backbone, nn.Module):
        raise SteadfitError(f"{name} must return an nn.Module, not {type(backbone).__name__}.")
    return backbone


def summarize_model(model: Classifier) -> str:
    """Return a table of the top-level layers, with their output shapes and parameter counts."""
    rows = [f"{model.card.architecture.name}: {count_parameters(model):,} parameters"]

    def append_row(layer: nn.Module, _inputs: Any, output: Any) -> None:
        shape = "×".join(map(str, output.shape[1:])) if isinstance(output, Tensor) else ""
        rows.append(f"  {_format_layer_type(layer):<44}{shape:>14}{count_parameters(layer):>12,}")

    layers = (*model.body.children(), model.head)
    hooks = [layer.register_forward_hook(append_row) for layer in layers]
    height, width, channels = model.card.preprocessing.shape
    with use_eval_mode(model):
        model.compute_logits(torch.zeros(2, channels, height, width, device=model.device))
    for hook in hooks:
        hook.remove()
    return "\n".join(rows)


def _format_layer_type(layer: nn.Module) -> str:
    sublayers = list(layer.children())
    if isinstance(layer, nn.Sequential) and len(sublayers) <= _MAX_SUBLAYERS_IN_SUMMARY:
        return " ".join(type(sublayer).__name__ for sublayer in sublayers)
    return type(layer).__name__


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
