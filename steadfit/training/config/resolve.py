"""Selects a linear probe or gradient descent, and resolves each training param that is `auto`.

models/selection.py resolves the params that select the backbone.
"""

import math
from dataclasses import replace

from steadfit.core.device import Hardware, to_single_process
from steadfit.core.params import (
    OPTIMIZATION_KEYS,
    AugmentSettings,
    OptimizationSettings,
    Params,
    resolve_auto,
)
from steadfit.formats.dataset import DatasetInfo
from steadfit.models.registry import BUILTIN_MODELS, is_custom
from steadfit.models.selection import (
    BackboneSpec,
    FinetuneMode,
    resolve_finetune_mode,
    resolve_flip_mode,
)
from steadfit.runtime.errors import SteadfitError
from steadfit.tasks import Task
from steadfit.training.config.schema import (
    AugmentConfig,
    BaseTrainingConfig,
    LinearProbeConfig,
    OptimizationConfig,
    ResolutionContext,
    TrainerConfig,
)
from steadfit.training.config.unused_params import validate_unused_params

_MIN_PENALTY = 1e-5  # just enough to make an underdetermined regression unique
_MAX_LEAST_SQUARES_VALUES = 2**27  # least squares holds all pixel values in memory
# For small images: large enough for BatchNorm, and to amortize Python's overhead.
_MIN_MICRO_BATCH_SIZE = 32
_MAX_STEPS = 50_000_000


def is_frozen_run(
    params: Params, dataset: DatasetInfo, backbone: BackboneSpec, train_image_count: int
) -> bool:
    """Return whether only the head trains, on unaugmented images, so embed's features suffice."""
    finetune = resolve_finetune_mode(params, backbone.name, train_image_count)
    if finetune != "head":
        return False
    augment = AugmentConfig(
        **params.augment.model_dump(include=set(AugmentSettings.model_fields)),
        flip=resolve_flip_mode(params, dataset, backbone.name, finetune),
        shift=resolve_auto(params.augment.shift, 0),
        plain_epochs=0,
    )
    return not augment.changes_pixels


def resolve_training_config(
    params: Params, context: ResolutionContext
) -> LinearProbeConfig | TrainerConfig:
    """Return the config of this run, or raise if a changed param has no effect on it.

    The run is a linear probe if `is_frozen_run`, or if the model is a linear regression.
    """
    finetune = resolve_finetune_mode(params, context.backbone.name, context.train_image_count)
    # A linear probe always runs in one process.
    probe_context = replace(context, hardware=to_single_process(context.hardware, params))
    optimization = _resolve_optimization_config(params, probe_context, finetune)
    augment = _resolve_augment_config(params, probe_context, finetune, optimization)
    probe_config = _resolve_probe_config(params, probe_context, finetune)
    val_update = {"trains_on_val": context.generated_val_count > 0}

    config: LinearProbeConfig | TrainerConfig
    if is_frozen_run(params, context.dataset, context.backbone, context.train_image_count):
        image_count = context.train_image_count + context.generated_val_count
        merged_context = replace(probe_context, train_image_count=image_count)
        optimization = _resolve_optimization_config(params, merged_context, finetune)
        has_overrides = _has_optimization_overrides(params, context.task_type)
        head_update = {"head_optimization": optimization if has_overrides else None}
        config = probe_config.model_copy(update=val_update | head_update)
    elif _should_use_least_squares(params, context):
        penalty = probe_config.penalty or _MIN_PENALTY
        config = probe_config.model_copy(update=val_update | {"penalty": penalty})
    else:
        # Resolve these again, now for the real world size.
        optimization = _resolve_optimization_config(params, context, finetune)
        augment = _resolve_augment_config(params, context, finetune, optimization)
        base_config = _resolve_base_config(params, context, finetune)
        precision = _resolve_precision(params, context)
        config = TrainerConfig(
            **dict(base_config.model_copy(update={"precision": precision})),
            **dict(optimization),
            init=params.init,
            backbone_lr=resolve_auto(params.backbone_lr, None),
            augment=augment,
            compile=params.compile,
            cuda_graph=_should_use_cuda_graph(params, context.hardware),
            probe_config=probe_config if finetune else None,
            micro_batch_size=_select_micro_batch_size(params, context, optimization.batch_size),
            in_memory=resolve_auto(params.in_memory, _can_keep_images_on_device(context)),
            prefetch_threads=resolve_auto(params.num_workers, 2),
        )
    validate_unused_params(params, config, optimization, augment, context)
    return config


def _resolve_probe_config(
    params: Params, context: ResolutionContext, finetune: FinetuneMode
) -> LinearProbeConfig:
    base_config = _resolve_base_config(params, context, finetune)
    return LinearProbeConfig(
        **dict(base_config), penalty=resolve_auto(params.penalty, None), seed=params.seed
    )


def _resolve_base_config(
    params: Params, context: ResolutionContext, finetune: FinetuneMode
) -> BaseTrainingConfig:
    architecture = context.backbone.architecture
    return BaseTrainingConfig(
        model=architecture.name,
        effort=params.effort if architecture.members else None,
        model_args=architecture.arguments,
        pretrained=context.backbone.pretrained,
        widths=architecture.widths,
        activation=architecture.activation if architecture.name in BUILTIN_MODELS else None,
        input_size=architecture.input_size,
        tta=architecture.tta,
        finetune=finetune,
        portable=params.portable,
        device=context.hardware.device,
        precision="int8" if architecture.int8 else "float32",
        threads=None if params.portable else context.hardware.thread_count,
        nproc=context.hardware.world_size,
    )


def _should_use_least_squares(params: Params, context: ResolutionContext) -> bool:
    """Return whether to solve `model: linear` exactly, as users of a linear regression expect.

    Gradient descent only approximates the solution.
    """
    if not (context.task_type.has_closed_form_linear and context.backbone.name == "linear"):
        return False
    is_augmented = params.augment != Params().augment
    has_overrides = _has_optimization_overrides(params, context.task_type)
    if params.init != "default" or is_augmented or has_overrides:
        return False
    channel_count = context.dataset.preprocessing.channels
    value_count = context.train_image_count * context.max_image_area * channel_count
    return value_count <= _MAX_LEAST_SQUARES_VALUES


def _has_optimization_overrides(params: Params, task_type: type[Task]) -> bool:
    """Return whether any param of gradient descent differs from its default."""
    defaults = Params()
    changed_keys = {
        key for key in OPTIMIZATION_KEYS if getattr(params, key) != getattr(defaults, key)
    }
    if params.loss == task_type.loss_names[0]:  # the loss that auto resolves to
        changed_keys.discard("loss")
    return bool(changed_keys)


def _resolve_augment_config(
    params: Params,
    context: ResolutionContext,
    finetune: FinetuneMode,
    optimization: OptimizationConfig,
) -> AugmentConfig:
    defaults = context.default_hyperparameters
    # Shifts help only a model that trains long enough to overfit. A pretrained one does at once.
    if finetune:
        can_overfit = finetune == "full"
    else:
        epoch_count = optimization.total_steps / len(optimization.batch_sizes)
        can_overfit = epoch_count >= defaults.epochs_to_overfit
    edge_length = min(context.dataset.preprocessing.shape[:2])
    shift = resolve_auto(params.augment.shift, edge_length // 16 if can_overfit else 0)
    if shift >= edge_length:
        raise SteadfitError(
            f"augment.shift is {shift} pixels, and must be less than the images' shorter edge of "
            f"{edge_length} pixels."
        )
    is_auto_shift = shift and params.augment.shift == "auto"
    unaugmented_epochs = defaults.unaugmented_epochs if is_auto_shift else 0
    return AugmentConfig(
        **params.augment.model_dump(include=set(AugmentSettings.model_fields)),
        flip=resolve_flip_mode(params, context.dataset, context.backbone.name, finetune),
        shift=shift,
        plain_epochs=resolve_auto(params.augment.plain_epochs, unaugmented_epochs),
    )


def _resolve_precision(params: Params, context: ResolutionContext) -> str:
    """Resolve `auto` to the faster precision. On a CPU, tiny networks gain nothing by bfloat16."""
    if params.precision != "auto":
        return params.precision
    model_name = context.backbone.name
    is_tiny = model_name in BUILTIN_MODELS and not BUILTIN_MODELS[model_name].is_tuned
    if is_tiny and context.hardware.device == "cpu":
        return "float32"
    return "bfloat16" if context.hardware.has_bfloat16 else "float32"


def _has_custom_code(params: Params) -> bool:
    return any(map(is_custom, (params.model, params.loss, params.augment.custom)))


def _select_micro_batch_size(
    params: Params, context: ResolutionContext, batch_size: int
) -> int | None:
    """Return the micro-batch size, or None to run whole batches on torch's intra-op threads."""
    if _has_custom_code(params):  # which may need to see the whole batch
        return None
    if params.portable:
        return _MIN_MICRO_BATCH_SIZE if context.max_image_area <= 64 * 64 else 8
    # convnet's layers are so fast that intra-op threads would mostly wait for one another.
    # With dropout, micro-batches would have to run sequentially.
    if context.backbone.name != "convnet" or params.dropout or params.compile:
        return None
    hardware = context.hardware
    if hardware.device != "cpu" or hardware.world_size > 1 or hardware.thread_count == 1:
        return None
    images_per_thread = batch_size // hardware.thread_count
    return images_per_thread if images_per_thread >= _MIN_MICRO_BATCH_SIZE else None


def _should_use_cuda_graph(params: Params, hardware: Hardware) -> bool:
    is_supported = (
        hardware.device == "cuda" and hardware.world_size == 1 and params.optimizer != "adagrad"
    )
    # A graph would freeze the per-batch Python control flow of custom code, so there it is opt-in.
    return is_supported and resolve_auto(params.cuda_graph, not _has_custom_code(params))


def _can_keep_images_on_device(context: ResolutionContext) -> bool:
    byte_count = context.train_image_count * math.prod(context.dataset.preprocessing.shape)
    return byte_count <= context.hardware.max_resident_bytes


def _resolve_optimization_config(
    params: Params, context: ResolutionContext, finetune: FinetuneMode
) -> OptimizationConfig:
    image_count = context.train_image_count
    batch_size = min(resolve_auto(params.batch_size, _select_batch_size(context)), image_count)
    batch_sizes = _compute_epoch_batch_sizes(
        image_count, batch_size, params.drop_last, context.hardware.world_size
    )
    steps_per_epoch = len(batch_sizes)
    epochs = resolve_auto(params.epochs, _select_epoch_count(context, finetune, steps_per_epoch))
    total_steps = params.max_steps or epochs * steps_per_epoch
    if total_steps > _MAX_STEPS:
        raise SteadfitError(
            f"The run has {total_steps:,} steps, which exceeds the limit of {_MAX_STEPS:,}. "
            "Lower epochs or max_steps."
        )
    return OptimizationConfig(
        **params.model_dump(include=set(OptimizationSettings.model_fields)),
        batch_size=batch_size,
        batch_sizes=batch_sizes,
        epochs=math.ceil(total_steps / steps_per_epoch),
        total_steps=total_steps,
        loss=_resolve_loss(params, context.task_type),
        head_lr=_select_head_lr(params, context.backbone),
        momentum=resolve_auto(params.momentum, _select_momentum(params, context.backbone)),
        weight_decay=resolve_auto(params.weight_decay, _select_weight_decay(params, context)),
    )


def _select_batch_size(context: ResolutionContext) -> int:
    """Aim for about 100 steps per epoch, within limits that suit a CPU, BatchNorm and memory."""
    backbone = context.backbone
    dataset_limit: int = 2 ** int(math.log2(max(context.train_image_count / 64, 16)))
    model_limit = 32 if backbone.pretrained else context.default_hyperparameters.max_batch_size
    # Activation memory is proportional to the pixel count, and several times more in wide networks.
    is_narrow = backbone.name in BUILTIN_MODELS and backbone.name != "widenet"
    max_batch_pixels = 2**23 if is_narrow else 2**21
    memory_limit = max(2 * context.hardware.world_size, max_batch_pixels // context.max_image_area)
    return min(dataset_limit, model_limit, memory_limit)


def _compute_epoch_batch_sizes(
    image_count: int, batch_size: int, drop_last: bool, world_size: int
) -> tuple[int, ...]:
    """Return the size of each global batch in an epoch.

    BatchNorm fails on a single image, so a remainder of under 2 per rank joins the previous batch.
    """
    if batch_size < world_size:
        raise SteadfitError(
            f"A batch of {batch_size} cannot be sharded across {world_size} processes. "
            "Raise batch_size, or lower nproc."
        )
    full_batch_count, remainder = divmod(image_count, batch_size)
    if drop_last:
        return (batch_size,) * full_batch_count
    if remainder >= 2 * world_size:
        return (batch_size,) * full_batch_count + (remainder,)
    return (batch_size,) * (full_batch_count - 1) + (batch_size + remainder,)


def _select_epoch_count(
    context: ResolutionContext, finetune: FinetuneMode, steps_per_epoch: int
) -> int:
    if finetune == "head":  # the linear probe fits the head before the first step
        return 1
    if finetune == "full":
        return 4
    defaults = context.default_hyperparameters
    min_epochs = math.ceil(defaults.min_steps / steps_per_epoch)
    return min(100, max(defaults.epochs, min_epochs))


def _resolve_loss(params: Params, task_type: type[Task]) -> str:
    loss = resolve_auto(params.loss, task_type.loss_names[0])
    if loss not in task_type.loss_names and not is_custom(loss):
        raise SteadfitError(
            f"loss is {loss}, which this task does not support. "
            f"Set it to {' or '.join(task_type.loss_names)}."
        )
    return loss


def _select_head_lr(params: Params, backbone: BackboneSpec) -> float:
    """Return the head's learning rate. The factors were tuned on val."""
    if backbone.pretrained:  # the linear probe has already fitted the head
        return params.lr / 100
    # With optimizer=muon, AdamW trains the head.
    return params.lr * 0.15 if params.optimizer == "muon" else params.lr


def _select_momentum(params: Params, backbone: BackboneSpec) -> float:
    """Return the optimizer's default momentum. If Muon trains no layer, this is AdamW's beta1."""
    if params.optimizer == "muon" and not backbone.pretrained and backbone.name != "linear":
        return 0.8
    return 0.0 if params.optimizer == "rmsprop" else 0.9


def _select_weight_decay(params: Params, context: ResolutionContext) -> float:
    """Return 0 unless decay is decoupled: added to the gradient, the default would dominate it."""
    is_decoupled = params.optimizer in ("muon", "adamw")
    return context.default_hyperparameters.weight_decay if is_decoupled else 0
