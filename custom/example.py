"""Examples of a custom model, loss and augmentation. To run each:

dvc exp run -S model=custom.example:small_net -S +model_args.filters=32
dvc exp run -S loss=custom.example:focal_loss -S +loss_args.focus=1
dvc exp run -S augment.custom=custom.example:noise -S +augment.custom_args.std=0.1
"""

import torch
from torch import Tensor, nn


def small_net(channels: int, height: int, width: int, classes: int, filters: int = 16) -> nn.Module:
    """Build a module that maps normalized N×C×H×W floats to N×`classes` logits."""
    return nn.Sequential(
        nn.Conv2d(channels, filters, 3, padding=1),
        nn.BatchNorm2d(filters),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(filters * (height // 2) * (width // 2), classes),
    )


def focal_loss(logits: Tensor, labels: Tensor, focus: float = 2.0) -> Tensor:
    """Return the batch's mean focal loss (Lin et al. 2017). `focus` is the paper's gamma."""
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** focus * losses).mean()


def noise(pixels: Tensor, std: float = 0.05) -> Tensor:
    """Add Gaussian noise to `pixels`, which are N×C×H×W in [0, 1]."""
    # Every step seeds torch, NumPy and `random`, so any of them is reproducible here.
    return (pixels + std * torch.randn_like(pixels)).clamp(0, 1)
