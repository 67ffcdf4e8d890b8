"""Select the backbone for `model: auto`, with its input size, precision and flip mode.

normalize stores the selection, and embed and train read it. docs/pretrained.md has the rules.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from steadfit.core.params import FlipMode, TrainParams, resolve_auto
from steadfit.formats.dataset import DatasetInfo
from steadfit.models.registry import (
    BUILTIN_MODELS,
    DINOV2_PATCH_SIZE,
    DINOV2_SMALL,
    MIN_PATCHES_PER_EDGE,
    MOBILENET_V4_SMALL,
    PINNED_CHECKPOINTS,
    PRESET_PREFIX,
    get_default_hyperparameters,
    get_preset_members,
    get_preset_name,
    get_pretrained_config,
    get_transformer_shape,
    is_custom,
    is_library_model,
    make_network_taps,
)
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import Architecture

ImageSize = tuple[int, int]  # height, width
FinetuneMode = Literal["full", "head"] | None  # None without pretrained weights

MIN_IMAGES_TO_FINETUNE = 1_000
MAX_THUMBNAIL_SIZE = 48  # the longer edge, in pixels
MAX_THUMBNAILS_AT_FULL_SIZE = 3_000
MAX_THUMBNAILS_FOR_PRETRAINED = 10_000
MAX_IMAGES_FOR_ALL_TAPS = 10_000  # with more, fitting the head on all taps would take several GB
# On two cores, the `normal` preset embeds this many images in ten minutes.
MAX_IMAGES_AT_FULL_SIZE = 25_000
MAX_IMAGES_AT_FULL_SIZE_FLOAT32 = 10_000  # the same, for DINOv2 in float32
MAX_IMAGES_AT_HALF_SIZE = 50_000


@dataclass(frozen=True)
class BackboneSpec:
    """The selected backbone, as stored in models/body.json."""

    architecture: Architecture
    pretrained: bool

    @property
    def name(self) -> str:
        return self.architecture.name


def select_backbone(
    params: TrainParams,
    dataset: DatasetInfo,
    train_image_count: int,
    is_on_gpu: Callable[[], bool] = bool,
) -> BackboneSpec:
    """Resolve the backbone's `auto` params. `is_on_gpu` is slow, and is called only if needed."""
    name = resolve_auto(params.model, _select_auto_model(params, dataset, train_image_count)[0])
    members = get_preset_members(name, global_taps_only=train_image_count > MAX_IMAGES_FOR_ALL_TAPS)
    if not members:
        params.validate_unused_params({"effort": f"the model is {name}, which is not a preset"})
    pretrained = params.pretrained and is_library_model(name)
    image_size = dataset.preprocessing.shape[:2]
    input_size = _resolve_input_size(params, name, image_size, train_image_count)
    finetune_mode = resolve_finetune_mode(params, name, train_image_count)
    flip_mode = resolve_flip_mode(params, dataset, name, finetune_mode)

    widths: tuple[int, ...] = ()
    activation = "relu"
    if name in BUILTIN_MODELS:
        activation = resolve_auto(params.activation, BUILTIN_MODELS[name].activation)
        defaults = get_default_hyperparameters(name, dataset.preprocessing.channels)
        widths = resolve_auto(params.widths, defaults.widths)

    architecture = Architecture(
        name=name,
        widths=widths,
        activation=activation,
        arguments=params.model_args,
        input_size=None if input_size == image_size else input_size,
        tta=resolve_auto(params.tta, "mirror" if flip_mode else "none"),
        headless=is_custom(name),
        network_taps=make_network_taps(name, params.model_args),
        flip_aware_head=flip_mode == "marked" and name in BUILTIN_MODELS,
        members=members,
        int8=_should_use_int8(params, bool(members), finetune_mode, is_on_gpu),
    )
    return BackboneSpec(architecture, pretrained)


def select_review_architecture(
    params: TrainParams, dataset: DatasetInfo, image_count: int
) -> Architecture:
    """Select an int8 preset for review: the pipeline's if possible, to reuse cached features."""
    review_params = TrainParams(effort=params.effort, precision="int8")
    if params.model == "auto":
        review_params = review_params.model_copy(update={"input_size": params.input_size})
    name, _ = _select_auto_model(review_params, dataset, image_count)
    if name.startswith(PRESET_PREFIX):
        return select_backbone(review_params, dataset, image_count).architecture
    name = get_preset_name("low")
    input_size = _compute_patch_aligned_size(
        dataset.preprocessing.shape[:2],
        get_pretrained_config(name).input_size,
        use_half_size=True,
        patch_size=DINOV2_PATCH_SIZE,
        min_patches=MIN_PATCHES_PER_EDGE,
    )
    members = get_preset_members(name, global_taps_only=True)
    return Architecture(name, input_size=input_size, members=members, int8=True)


def check_backbone_is_current(
    backbone: BackboneSpec, params: TrainParams, dataset: DatasetInfo, train_image_count: int
) -> None:
    """Raise if the stored `backbone` is stale, as it can be when a stage runs outside DVC."""
    expected = select_backbone(
        params, dataset, train_image_count, lambda: not backbone.architecture.int8
    )
    if backbone != expected:
        raise SteadfitError(
            "models/body.json was written for other params or data. Run `dvc repro`, or run "
            "normalize and embed first."
        )


def describe_backbone(
    params: TrainParams, dataset: DatasetInfo, train_image_count: int, backbone: BackboneSpec
) -> list[str]:
    """Return console lines that give the reason for `backbone`, its input size and licenses."""
    lines = []
    if params.model == "auto":
        _, reason = _select_auto_model(params, dataset, train_image_count)
        lines.append(f"model: auto chose {backbone.name}, as {reason}.")
    if backbone.pretrained:
        height, width = backbone.architecture.input_size or dataset.preprocessing.shape[:2]
        precision = ", in int8" if backbone.architecture.int8 else ""
        lines.append(f"The pretrained backbone runs on {height}×{width} pixels{precision}.")
        for name in [member.name for member in backbone.architecture.members] or [backbone.name]:
            if name in PINNED_CHECKPOINTS:
                lines.append(f"  {name}. License: {PINNED_CHECKPOINTS[name].license}.")
    return lines


def resolve_finetune_mode(
    params: TrainParams, model_name: str, train_image_count: int
) -> FinetuneMode:
    """Resolve `finetune: auto`.

    The backbone stays frozen if there are too few images to improve it, or if `model: auto` can
    select it, since those backbones are meant to run only once per image.
    """
    if not (params.pretrained and is_library_model(model_name)):
        return None
    if params.finetune != "auto":
        return params.finetune
    if params.backbone_lr != "auto":
        return "full"
    is_preset = model_name.startswith(PRESET_PREFIX)
    is_frozen_by_default = model_name in (DINOV2_SMALL, MOBILENET_V4_SMALL) or is_preset
    return "head" if train_image_count < MIN_IMAGES_TO_FINETUNE or is_frozen_by_default else "full"


def resolve_flip_mode(
    params: TrainParams, dataset: DatasetInfo, model_name: str, finetune_mode: FinetuneMode
) -> FlipMode:
    """Resolve `augment.flip: auto`.

    A flip can change a label, so unmarked flips are enabled only if the dataset's descriptor
    declares them safe.
    """
    if params.augment.flip != "auto":
        return params.augment.flip
    if finetune_mode == "head":  # each flipped image would need another backbone pass
        return False
    if "flip" in dataset.safe_augmentations:
        return True
    return get_default_hyperparameters(model_name, dataset.preprocessing.channels).flip


def _select_auto_model(
    params: TrainParams, dataset: DatasetInfo, image_count: int
) -> tuple[str, str]:
    """Return the model name for `model: auto`, and the reason for it."""
    image_size = dataset.preprocessing.shape[:2]
    if min(image_size) < 8:
        return "mlp", "the images are under 8 pixels high or wide"
    if not params.pretrained:
        return "convnet", "pretrained is false"
    if dataset.pixel_table:
        return "convnet", "the source is a table of pixels"
    if max(image_size) < 16:
        return "convnet", "images under 16 pixels are too small for a pretrained backbone"
    if max(image_size) <= MAX_THUMBNAIL_SIZE and image_count > MAX_THUMBNAILS_FOR_PRETRAINED:
        return "convnet", f"{image_count:,} thumbnails are enough to train from scratch"
    if image_count > MAX_IMAGES_AT_HALF_SIZE:
        return MOBILENET_V4_SMALL, f"a larger backbone is too slow for {image_count:,} images"
    return (
        get_preset_name(params.effort),
        f"a frozen backbone suits {image_count:,} training images",
    )


def _should_use_int8(
    params: TrainParams, is_preset: bool, finetune_mode: FinetuneMode, is_on_gpu: Callable[[], bool]
) -> bool:
    """Return whether to use int8, which is for a preset that runs once per image on a CPU."""
    if not is_preset:
        reason = "only the presets of `model: auto` support int8"
    elif finetune_mode == "full":
        reason = "int8 needs a frozen backbone"
    elif params.tta not in ("auto", "none") or params.augment.is_requested:
        reason = "with tta or augment, the backbone runs in torch"
    elif params.precision == "auto":
        return not (params.portable or is_on_gpu())
    else:
        if params.precision == "int8" and params.device not in ("auto", "cpu"):
            params.validate_unused_params({"device": "an int8 backbone runs on the CPU"})
        return params.precision == "int8"
    if params.precision == "int8":
        params.validate_unused_params({"precision": reason})
    return False


def _resolve_input_size(
    params: TrainParams, model_name: str, image_size: ImageSize, image_count: int
) -> ImageSize:
    """Return the size to which the model resizes prepared images of `image_size`.

    Pretrained backbones expect large inputs, and some accept only the size they were built for.
    """
    is_preset = model_name.startswith(PRESET_PREFIX)
    if is_preset:
        params.validate_unused_params({"model_args": "a preset backbone takes no arguments"})
    size_argument = params.model_args.get("img_size") or params.model_args.get("image_size")
    if is_library_model(model_name) and size_argument:
        is_pair = isinstance(size_argument, list)
        input_size = (*size_argument,) if is_pair else (size_argument, size_argument)
        if input_size != (params.input_size,) * 2:
            params.validate_unused_params({"input_size": "model_args sets the size"})
        return input_size
    if params.input_size != "auto":
        if is_preset:
            _check_preset_input_size(params.input_size)
        return params.input_size, params.input_size
    if not is_library_model(model_name):
        return image_size
    pretrained_config = get_pretrained_config(model_name)
    native_size = pretrained_config.input_size
    is_thumbnail = max(image_size) <= MAX_THUMBNAIL_SIZE
    if is_preset:
        limit = MAX_THUMBNAILS_AT_FULL_SIZE if is_thumbnail else MAX_IMAGES_AT_FULL_SIZE
        return _compute_patch_aligned_size(
            image_size, native_size, image_count > limit, DINOV2_PATCH_SIZE, MIN_PATCHES_PER_EDGE
        )
    if transformer := get_transformer_shape(model_name):
        limit = MAX_THUMBNAILS_AT_FULL_SIZE if is_thumbnail else MAX_IMAGES_AT_FULL_SIZE_FLOAT32
        return _compute_patch_aligned_size(
            image_size, native_size, image_count > limit, transformer.patch_size, min_patches=1
        )
    if pretrained_config.fixed_input_size:
        return native_size, native_size
    # A small dataset leaves time for larger inputs. Upscaling by more than 4 only blurs.
    max_upscale = 4 if image_count < MIN_IMAGES_TO_FINETUNE else 2
    target_size = min(native_size, max_upscale * max(image_size))
    if max(image_size) >= target_size:
        return image_size
    scale = max(target_size, 64) / math.sqrt(math.prod(image_size))
    return round(image_size[0] * scale), round(image_size[1] * scale)


def _check_preset_input_size(input_size: int) -> None:
    min_size = MIN_PATCHES_PER_EDGE * DINOV2_PATCH_SIZE
    if input_size < min_size:
        raise SteadfitError(
            f"input_size must be {min_size} or more for a preset backbone, but is {input_size}."
        )


def _compute_patch_aligned_size(
    image_size: ImageSize, native_size: int, use_half_size: bool, patch_size: int, min_patches: int
) -> ImageSize:
    """Scale the longer edge to `native_size`, or half of it, and round both to whole patches."""
    if max(image_size) > native_size:  # an elongated image, or the user requested a larger size
        scale = 1.0
    elif use_half_size:
        scale = native_size // 2 / max(image_size)
    else:
        scale = native_size / max(image_size)
    height, width = (
        max(min_patches, round(edge * scale / patch_size)) * patch_size for edge in image_size
    )
    return height, width
