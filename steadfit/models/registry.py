"""Static descriptions of the models: built-in networks, pinned checkpoints and presets.

A preset is the backbone that `model: auto` uses for photos at one `effort`. docs/pretrained.md
gives the reasons for each.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from steadfit.core.params import FlipMode
from steadfit.runtime.errors import SteadfitError, summarize_error
from steadfit.runtime.metadata import BackboneMember, FeatureTap, make_quarter_taps

DINOV2_SMALL = "timm/vit_small_patch14_dinov2.lvd142m"
DINOV2_BASE = "timm/vit_base_patch14_dinov2.lvd142m"
CONVNEXT_TINY = "timm/convnext_tiny.fb_in22k"
MOBILENET_V4_SMALL = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
PRESET_PREFIX = "auto/"  # a preset's model name is this, followed by a key of PRESETS
DINOV2_PATCH_SIZE = 14  # in pixels
MIN_PATCHES_PER_EDGE = 3  # since ConvNeXt downsamples each edge by 32
_IMAGENET_LICENSE = "Apache-2.0; it was trained on ImageNet, which has separate terms"


# Built-in models.


class DefaultHyperparameters(NamedTuple):
    """A model's values for `auto`, tuned on val. A pretrained model's run length is separate."""

    widths: tuple[int, ...]
    epochs: int
    epochs_to_overfit: int = 10  # shift augmentation helps only in a run at least this long
    unaugmented_epochs: int = 0  # at the end of such a run
    flip: FlipMode = False  # for data where a flip may change a label
    weight_decay: float = 0.1
    max_batch_size: int = 128
    min_steps: int = 1_500  # a small dataset gets more epochs, to reach this


_GrayscaleAndColorDefaults = tuple[DefaultHyperparameters, DefaultHyperparameters]


class BuiltinModelSpec(NamedTuple):
    """How to build and train a built-in model."""

    builder_name: str  # a function in models/backbones/builtin.py
    default_hyperparameters: _GrayscaleAndColorDefaults
    activation: str = "relu"
    accepts_widths: bool = False
    is_tuned: bool = False  # large enough to benefit from bfloat16; its head starts near uniform


def _make_defaults(*widths: int) -> _GrayscaleAndColorDefaults:
    # Color images take more epochs to converge.
    return DefaultHyperparameters(widths, epochs=5), DefaultHyperparameters(widths, epochs=10)


_make_convnet_defaults = partial(
    DefaultHyperparameters, epochs_to_overfit=5, flip="marked", max_batch_size=256, min_steps=1_200
)
_CONVNET_DEFAULTS = (
    # Grayscale thumbnails tend to be centered, so final epochs without shifts improve accuracy.
    _make_convnet_defaults((16, 32, 64, 128), epochs=6, unaugmented_epochs=3),
    _make_convnet_defaults((32, 48, 64, 128, 128), epochs=7, weight_decay=0.25),
)
BUILTIN_MODELS = {
    "convnet": BuiltinModelSpec(
        "build_convnet", _CONVNET_DEFAULTS, accepts_widths=True, is_tuned=True
    ),
    "widenet": BuiltinModelSpec(
        "build_widenet",
        _make_defaults(64, 256, 256),
        activation="gelu",
        accepts_widths=True,
        is_tuned=True,
    ),
    "cnn": BuiltinModelSpec("build_lenet", _make_defaults(6, 12, 120, 60)),
    "lenet": BuiltinModelSpec("build_lenet", _make_defaults(6, 16, 120, 84)),
    "clsnet": BuiltinModelSpec(
        "build_clsnet", _make_defaults(6, 16, 120, 84), activation="leaky_relu"
    ),
    "mlp": BuiltinModelSpec("build_mlp", _make_defaults(512, 512), accepts_widths=True),
    "linear": BuiltinModelSpec("build_mlp", _make_defaults()),
}


def get_default_hyperparameters(model_name: str, channels: int) -> DefaultHyperparameters:
    if model_name in BUILTIN_MODELS:
        grayscale, color = BUILTIN_MODELS[model_name].default_hyperparameters
    else:
        grayscale, color = _make_defaults()
    return color if channels > 1 else grayscale


def is_custom(name: str | None) -> bool:
    """Return whether `name` references a function under custom/."""
    return bool(name and name.startswith("custom."))


# Pretrained models.


class PretrainedConfig(NamedTuple):
    """The input that a backbone's pretrained weights expect, like timm's `pretrained_cfg`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    input_size: int
    fixed_input_size: bool


class TransformerShape(NamedTuple):
    """The dimensions of a vision transformer."""

    patch_size: int  # in pixels
    depth: int  # the number of blocks
    width: int  # the number of features per token


class PinnedCheckpoint(NamedTuple):
    """A backbone's model.safetensors on the model hub, pinned by revision and SHA-256."""

    revision: str
    sha256: str
    license: str
    pretrained_config: PretrainedConfig | None = None  # if set, some stages need not import timm
    transformer: TransformerShape | None = None  # if set, the model is tapped when used by name


_IMAGENET_CONFIG = PretrainedConfig(
    mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), input_size=224, fixed_input_size=False
)
PINNED_CHECKPOINTS = {
    DINOV2_SMALL: PinnedCheckpoint(
        revision="4610ca143709d58a633b6397a74412c2c3842454",
        sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
        license="Apache-2.0",
        # It was trained at 224 pixels, and only briefly at 518.
        pretrained_config=_IMAGENET_CONFIG._replace(fixed_input_size=True),
        transformer=TransformerShape(DINOV2_PATCH_SIZE, depth=12, width=384),
    ),
    DINOV2_BASE: PinnedCheckpoint(
        revision="4685c99dabffe5affac90bd99dbffd25801ae58d",
        sha256="55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
        license="Apache-2.0",
    ),
    CONVNEXT_TINY: PinnedCheckpoint(
        revision="342f2588bb2ea79d793d0712c9be16ec6ae0149a",
        sha256="2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
        license=_IMAGENET_LICENSE,
    ),
    MOBILENET_V4_SMALL: PinnedCheckpoint(
        revision="331fb803779522b685cf942e15f914fb6741c1eb",
        sha256="7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
        license=_IMAGENET_LICENSE,
        pretrained_config=_IMAGENET_CONFIG,
    ),
}


def is_library_model(model_name: str) -> bool:
    """Return whether `model_name` is a timm model, a torchvision model or a preset."""
    return model_name.startswith(("timm/", "torchvision/", PRESET_PREFIX))


def get_transformer_shape(model_name: str) -> TransformerShape | None:
    return PINNED_CHECKPOINTS[model_name].transformer if model_name in PINNED_CHECKPOINTS else None


def make_network_taps(model_name: str, arguments: dict[str, Any]) -> tuple[FeatureTap, ...]:
    """Return taps for a pinned transformer, whose last block discards texture that others keep."""
    shape = get_transformer_shape(model_name)
    return make_quarter_taps(arguments, shape.depth, shape.width) if shape else ()


def get_pretrained_config(model_name: str) -> PretrainedConfig:
    """Look up a library model's config without network access, and raise if the name is unknown.

    timm and torchvision take seconds to import, so they are imported only if needed.
    """
    if model_name.startswith(PRESET_PREFIX):
        return _IMAGENET_CONFIG
    checkpoint = PINNED_CHECKPOINTS.get(model_name)
    if checkpoint and checkpoint.pretrained_config:
        return checkpoint.pretrained_config
    library, name = model_name.split("/")
    try:
        return _get_timm_config(name) if library == "timm" else _get_torchvision_config(name)
    except (ValueError, RuntimeError) as error:
        raise SteadfitError(f"model: there is no {model_name}. {summarize_error(error)}") from error


def _get_timm_config(name: str) -> PretrainedConfig:
    import timm

    config = timm.models.get_pretrained_cfg(name)
    if not config:
        raise ValueError("timm.list_models() lists the valid names.")
    return PretrainedConfig(
        mean=config.mean,
        std=config.std,
        input_size=config.input_size[-1],
        fixed_input_size=config.fixed_input_size,
    )


def _get_torchvision_config(name: str) -> PretrainedConfig:
    import torchvision

    if name not in torchvision.models.list_models(torchvision.models):
        raise ValueError(
            "torchvision.models.list_models(torchvision.models) lists the valid names."
        )
    transforms = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    return PretrainedConfig(
        mean=tuple(transforms.mean),
        std=tuple(transforms.std),
        input_size=transforms.crop_size[0],
        fixed_input_size=name.startswith(("vit", "maxvit", "inception")),
    )


# Presets.


def make_dinov2_taps(
    width: int, block_indices: tuple[int, int, int] = (5, 8, 11)
) -> tuple[FeatureTap, ...]:
    """Return taps on three blocks. The earlier two keep the texture that the last discards."""
    tap_early, tap_middle, tap_last = (
        partial(FeatureTap, f"blocks.{index}", width=width, normalized=True)
        for index in block_indices
    )
    return (
        tap_early("mean", weight=0.1),
        tap_early("spread", weight=0.1),
        tap_middle("spread", weight=0.1),
        tap_last("spread", weight=0.1),
        tap_middle("class", weight=0.1, is_global=True),
        tap_middle("mean", weight=0.1, is_global=True),
        tap_last("class", weight=0.2, is_global=True),
        tap_last("mean", weight=0.2, is_global=True),
    )


# An MLP neuron responds to one pattern, so max pooling detects a small defect that a mean dilutes.
_CONVNEXT_MEMBER = BackboneMember(
    CONVNEXT_TINY,
    parameter_count=27_818_592,
    taps=(
        FeatureTap("stages.2.blocks.2.mlp.act", "mean", 1536, weight=0.1875),
        FeatureTap("stages.2.blocks.5.mlp.act", "max", 1536, weight=0.1875),
        FeatureTap("stages.3", "mean", 768, weight=0.625, is_global=True),
    ),
)
_DINOV2_BASE_MLP_TAP = FeatureTap("blocks.8.mlp.act", "max", 3072, weight=0.35)
# A member has the same taps in every preset, so that all presets can reuse its cached features.
PRESETS: dict[str, tuple[BackboneMember, ...]] = {
    "low": (_CONVNEXT_MEMBER,),
    "normal": (_CONVNEXT_MEMBER, BackboneMember(DINOV2_SMALL, 21_628_032, make_dinov2_taps(384))),
    "high": (
        _CONVNEXT_MEMBER,
        BackboneMember(DINOV2_BASE, 85_723_392, (_DINOV2_BASE_MLP_TAP, *make_dinov2_taps(768))),
    ),
}


def get_preset_name(effort: str) -> str:
    return f"{PRESET_PREFIX}{effort}"


def get_preset_members(model_name: str, global_taps_only: bool) -> tuple[BackboneMember, ...]:
    """Return the members of the preset `model_name`, or () if it is not a preset."""
    is_preset = model_name.startswith(PRESET_PREFIX)
    members = PRESETS[model_name.removeprefix(PRESET_PREFIX)] if is_preset else ()
    if not global_taps_only:
        return members
    return tuple(
        replace(member, taps=tuple(tap for tap in member.taps if tap.is_global))
        for member in members
    )
