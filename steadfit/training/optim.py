"""Parameter groups, learning rate schedules and optimizers.

Weight decay never applies to biases, or to the scales of normalization layers.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from steadfit.models.classifier import Classifier
from steadfit.training.config.schema import OptimizationConfig, TrainerConfig
from steadfit.training.muon import Muon

# Multiplies lr for the biases and norm scales that AdamW trains under optimizer=muon. Tuned on val.
_VECTOR_LR_FACTOR = 2.0
# A pretrained tensor's learning rate is lr × its root mean square × one of these. The first suits
# ResNet-18 on val, but destroys DINOv2's features within an epoch.
_LR_FACTOR_WITH_BATCH_NORM = 0.5
_LR_FACTOR_WITHOUT_BATCH_NORM = 0.02

# Each takes the parameter groups, the momentum, and whether a CUDA graph may capture the step.
TORCH_OPTIMIZERS: dict[str, Callable[[Any, float, bool], optim.Optimizer]] = {
    "adamw": lambda groups, momentum, capturable: optim.AdamW(
        groups, betas=(momentum, 0.999), fused=True, capturable=capturable
    ),
    "adam": lambda groups, momentum, capturable: optim.Adam(
        groups, betas=(momentum, 0.999), fused=True, capturable=capturable
    ),
    "adamax": lambda groups, momentum, capturable: optim.Adamax(
        groups, betas=(momentum, 0.999), capturable=capturable
    ),
    "sgd": lambda groups, momentum, capturable: optim.SGD(
        groups, momentum=momentum, fused=capturable or None
    ),
    "rmsprop": lambda groups, momentum, capturable: optim.RMSprop(
        groups, momentum=momentum, capturable=capturable
    ),
    "adadelta": lambda groups, momentum, capturable: optim.Adadelta(groups, capturable=capturable),
    "adagrad": lambda groups, momentum, capturable: optim.Adagrad(groups),
}


class ParameterGroup(NamedTuple):
    """Parameters with common optimizer settings. The schedule multiplies `lr`."""

    parameters: list[nn.Parameter]
    lr: float
    weight_decay: float = 0.0
    uses_muon: bool = False


def build_parameter_groups(config: TrainerConfig, model: Classifier) -> list[ParameterGroup]:
    """Return the groups of all trainable parameters of `model`."""
    if config.pretrained:
        # These never use Muon: on wide layers, it costs a CPU more time than the network does.
        backbone_groups = _build_pretrained_backbone_groups(config, model.body)
        return backbone_groups + build_head_parameter_groups(config, model.head)
    uses_muon = config.optimizer == "muon"
    vector_lr = config.lr * _VECTOR_LR_FACTOR if uses_muon else config.lr
    return [
        ParameterGroup(_get_matrices(model.body), config.lr, config.weight_decay, uses_muon),
        ParameterGroup(_get_vectors(model.body), vector_lr),
        ParameterGroup(_get_matrices(model.head), config.head_lr, config.weight_decay),
        ParameterGroup(_get_vectors(model.head), vector_lr),
    ]


def build_head_parameter_groups(
    config: OptimizationConfig, head: nn.Module
) -> list[ParameterGroup]:
    """Return the groups of the `head` of a model with a pretrained backbone."""
    return [
        ParameterGroup(_get_matrices(head), config.head_lr, config.weight_decay),
        ParameterGroup(_get_vectors(head), config.head_lr),
    ]


def _build_pretrained_backbone_groups(
    config: TrainerConfig, backbone: nn.Module
) -> list[ParameterGroup]:
    """Return one group per tensor, with a learning rate proportional to its root mean square.

    The weights' magnitude differs tenfold between two published ResNets.
    """
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())
    lr_factor = _LR_FACTOR_WITH_BATCH_NORM if has_batch_norm else _LR_FACTOR_WITHOUT_BATCH_NORM
    groups = []
    for parameter in backbone.parameters():
        if parameter.requires_grad:
            rms = parameter.detach().square().mean().sqrt().clamp(1e-3, 1).item()
            lr = config.backbone_lr or config.lr * lr_factor * rms
            weight_decay = config.weight_decay if parameter.ndim > 1 else 0.0
            groups.append(ParameterGroup([parameter], lr, weight_decay))
    return groups


def _get_matrices(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.requires_grad and p.ndim > 1]


def _get_vectors(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.requires_grad and p.ndim <= 1]


def compute_lr_factor(config: OptimizationConfig, step: int) -> float:
    """Return the fraction of the base learning rate that the schedule gives `step` (0-based)."""
    if config.scheduler == "constant":
        return 1.0
    if config.scheduler == "step":
        return config.gamma ** (step // len(config.batch_sizes) // config.step_size)
    progress = (step + 0.5) / config.total_steps
    if progress < config.warmup:
        return progress / config.warmup
    remaining = (1 - progress) / (1 - config.warmup)
    return remaining if config.scheduler == "linear" else (1 - math.cos(math.pi * remaining)) / 2


class Optimizer:
    """Wraps Muon or a torch optimizer, and allocates all of its state before the first step."""

    def __init__(
        self,
        config: OptimizationConfig,
        groups: list[ParameterGroup],
        device: torch.device,
        use_bfloat16: bool = False,
        pool: Executor | None = None,
    ) -> None:
        name = config.optimizer
        groups = [group for group in groups if group.parameters]
        self._parameters = [parameter for group in groups for parameter in group.parameters]
        self._base_lrs = [group.lr for group in groups]
        if name == "adadelta":
            # Adadelta adapts its step size. torch's `lr` only scales that, and is meant to be 1.
            self._base_lrs = [min(1.0, 100 * lr) for lr in self._base_lrs]
        # A CUDA graph freezes a float lr at capture, but reads a tensor lr on each replay.
        self._is_capturable = device.type == "cuda" and name != "adagrad"
        param_groups = [
            {
                "params": group.parameters,
                "lr": torch.zeros((), device=device) if self._is_capturable else 0.0,
                "weight_decay": group.weight_decay,
                "muon": group.uses_muon,
            }
            for group in groups
        ]
        self._optimizer: optim.Optimizer | Muon
        if name == "muon":
            dtype = torch.bfloat16 if use_bfloat16 else torch.float32
            self._optimizer = Muon(param_groups, config.momentum, dtype, pool)
        else:
            create_optimizer = TORCH_OPTIMIZERS[name]
            self._optimizer = create_optimizer(param_groups, config.momentum, self._is_capturable)
            self._allocate_state()

    def _allocate_state(self) -> None:
        """Take a step with lr=0, since torch allocates state lazily, then zero that state."""
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        self.step()
        for tensor in self.get_state().values():
            tensor.zero_()

    def get_state(self) -> dict[str, Tensor]:
        """Return the state tensors, not copies, keyed by `<parameter index>.<name>`."""
        return {
            f"{index}.{name}": tensor
            for index, parameter in enumerate(self._parameters)
            for name, tensor in self._optimizer.state[parameter].items()
        }

    def set_lr_factor(self, factor: float) -> None:
        """Set each group's learning rate to `factor` times its base learning rate."""
        for group, base_lr in zip(self._optimizer.param_groups, self._base_lrs, strict=True):
            if self._is_capturable:
                group["lr"].fill_(base_lr * factor)
            else:
                group["lr"] = base_lr * factor

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        self._optimizer.step()
