"""Rejects a param that was changed from its default but has no effect on the run.

A value that describes what happens anyway, such as `warmup: 0` with no warmup, is accepted.
"""

from collections.abc import Iterator

from steadfit.core.device import Hardware
from steadfit.core.params import Params
from steadfit.models.registry import BUILTIN_MODELS, is_custom
from steadfit.training.config.schema import (
    AugmentConfig,
    BaseTrainingConfig,
    LinearProbeConfig,
    OptimizationConfig,
    ResolutionContext,
    TrainerConfig,
)

_UnusedParams = Iterator[tuple[str, str]]  # a dotted key, and the reason that it has no effect


def validate_unused_params(
    params: Params,
    config: LinearProbeConfig | TrainerConfig,
    optimization: OptimizationConfig,
    augment: AugmentConfig,
    context: ResolutionContext,
) -> None:
    """Raise if `params` changes a key that has no effect under the resolved `config`."""
    unused_params = [
        *_find_unused_model_params(config),
        *_find_unused_pretraining_params(config),
        *_find_unused_optimizer_params(params),
        *_find_unused_schedule_params(params, optimization),
        *_find_unused_loss_params(params, optimization),
        *_find_unused_augment_params(config, optimization, augment),
        *_find_unused_hardware_params(params, config),
        *_find_unused_torchrun_params(params, context.hardware),
        *(
            (key, reason)
            for key, reason in context.task_type.unused_params.items()
            if getattr(params, key)
        ),
    ]
    params.validate_unused_params(dict(unused_params))


def validate_nproc(params: Params, hardware: Hardware) -> None:
    """Raise if torchrun overrides `params.nproc`. For embed, which has no training config."""
    params.validate_unused_params(dict(_find_unused_torchrun_params(params, hardware)))


def _find_unused_model_params(config: BaseTrainingConfig) -> _UnusedParams:
    model = config.model
    if model not in BUILTIN_MODELS or not BUILTIN_MODELS[model].accepts_widths:
        yield "widths", f"{model} takes no widths"
    if model not in BUILTIN_MODELS or model == "linear":
        yield "activation", f"{model} takes no activation"
    if model in BUILTIN_MODELS:
        yield "model_args", f"{model} takes no arguments"
    if is_custom(model):
        yield "dropout", f"{model} includes its head"


def _find_unused_pretraining_params(config: BaseTrainingConfig) -> _UnusedParams:
    if config.pretrained:
        yield "init", "the weights are pretrained"
    else:
        yield "finetune", "it needs a pretrained model, such as timm/resnet18"
        yield "backbone_lr", "the model is not pretrained"
    if isinstance(config, TrainerConfig) and config.probe_config is None:
        yield "penalty", "the model is not pretrained"
    if config.finetune == "head":
        yield "backbone_lr", "only the head trains"


def _find_unused_optimizer_params(params: Params) -> _UnusedParams:
    if params.optimizer == "adadelta" and params.lr > 0.01 and params.lr != 1:
        yield "lr", "adadelta caps 100 × lr at 1"
    if params.optimizer in ("adagrad", "adadelta") and params.momentum:
        yield "momentum", f"{params.optimizer} has no momentum"
    if params.sampling == "balanced":
        yield "shuffle", "balanced sampling is always random"


def _find_unused_schedule_params(params: Params, optimization: OptimizationConfig) -> _UnusedParams:
    if params.max_steps:
        yield "epochs", "max_steps is set"
    if params.scheduler in ("step", "constant") and params.warmup:
        yield "warmup", f"the {params.scheduler} scheduler has no warmup"
    if params.scheduler != "step":
        yield "step_size", "the scheduler is not step"
        yield "gamma", "the scheduler is not step"
    elif optimization.epochs <= params.step_size:
        yield "gamma", "training ends within step_size epochs"


def _find_unused_loss_params(params: Params, optimization: OptimizationConfig) -> _UnusedParams:
    if not is_custom(optimization.loss):
        yield "loss_args", f"{optimization.loss} takes no arguments"
    elif params.label_smoothing:
        yield "label_smoothing", f"{optimization.loss} is a custom loss"


def _find_unused_augment_params(
    config: BaseTrainingConfig, optimization: OptimizationConfig, augment: AugmentConfig
) -> _UnusedParams:
    if augment.flip == "marked" and config.model not in BUILTIN_MODELS:
        yield "augment.flip", f"{config.model} has no flip-aware head"
    if augment.plain_epochs and not augment.has_distortions:
        yield "augment.plain_epochs", "no image is distorted"
    elif augment.plain_epochs >= optimization.epochs:
        yield "augment.plain_epochs", "no epoch would be left to augment"
    if not augment.custom:
        yield "augment.custom_args", "augment.custom is none"


def _find_unused_hardware_params(
    params: Params, config: LinearProbeConfig | TrainerConfig
) -> _UnusedParams:
    if isinstance(config, LinearProbeConfig):
        reason = "the head is fitted on precomputed features"
        yield "compile", reason
        # With a pretrained backbone, embed uses the processes.
        if params.nproc != "auto" and not config.pretrained:
            yield "nproc", "one process fits this model, and there are no features to compute"
        if params.precision == "bfloat16":
            yield "precision", reason
        if params.cuda_graph is True:
            yield "cuda_graph", reason
        return
    if params.cuda_graph is True and not config.cuda_graph:
        yield "cuda_graph", "a graph needs one CUDA device, and an optimizer other than adagrad"


def _find_unused_torchrun_params(params: Params, hardware: Hardware) -> _UnusedParams:
    if params.nproc not in ("auto", hardware.local_world_size):
        yield "nproc", f"torchrun sets the process count to {hardware.local_world_size}"
