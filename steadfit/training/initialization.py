"""Seeds the global random generators, and initializes a model with random or pretrained weights."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

from steadfit.formats.dataset import Split
from steadfit.models.backbones.builtin import Whitening
from steadfit.models.backbones.concat import ConcatBackbone
from steadfit.models.classifier import Classifier, to_pixels
from steadfit.models.custom_code import import_custom_function
from steadfit.models.registry import BUILTIN_MODELS
from steadfit.models.serialization import build_pretrained_model
from steadfit.models.torch_inference import iterate_image_batches
from steadfit.models.weights import WeightsSource
from steadfit.runtime.metadata import ModelMetadata
from steadfit.training.config.schema import BaseTrainingConfig, LinearProbeConfig, TrainerConfig


def derive_seed(seed: int) -> int:
    """Hash `seed` to 32 bits, so that the per-step seeds of adjacent seeds do not overlap."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed the global generators of Python, NumPy and torch, which dropout and custom code use."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - for custom code that calls np.random
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def initialize_model(
    config: LinearProbeConfig | TrainerConfig,
    metadata: ModelMetadata,
    device: torch.device,
    weights_directory: Path | None = None,
) -> Classifier:
    """Build the model on `device` in training mode, and freeze the layers that must not train."""
    factory = import_custom_function(config.model)
    seed_everything(derive_seed(config.seed) ^ 2**31, device)  # a seed that no step uses
    if config.pretrained:
        model = build_pretrained_model(metadata, WeightsSource(weights_directory)).train()
        _freeze_pretrained_layers(config, model.body)
    else:
        model = Classifier(metadata, factory).train()
    if config.model in BUILTIN_MODELS and BUILTIN_MODELS[config.model].is_tuned:
        for parameter in model.head.parameters():
            parameter.detach().mul_(0.3)  # so that the initial logits are near 0
    if isinstance(config, TrainerConfig) and config.init == "xavier":
        _apply_xavier_init(model)
    return model.to(device)


def _freeze_pretrained_layers(config: BaseTrainingConfig, backbone: nn.Module) -> None:
    if config.finetune == "head":
        backbone.requires_grad_(False)
    elif isinstance(config, TrainerConfig) and not config.backbone_lr:
        # The early layers detect edges and textures, which transfer to any dataset. Freezing them
        # halves the time per step, and improved the val score.
        for network in backbone if isinstance(backbone, ConcatBackbone) else [backbone]:
            parameters = list(network.parameters())
            for parameter in parameters[: len(parameters) // 2]:
                parameter.requires_grad = False
    # The head is fitted under the pretrained running statistics. Small batches would shift them.
    for layer in backbone.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()


def _apply_xavier_init(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def fit_whitening(model: Classifier, train: Split) -> None:
    """Fit each `Whitening` layer of `model` on a sample of the training images."""
    for layer in model.modules():
        if isinstance(layer, Whitening):
            sample = next(iterate_image_batches(model, train.images[:: len(train) // 500 + 1]))
            layer.fit(model.preprocess_pixels(to_pixels(sample)))
