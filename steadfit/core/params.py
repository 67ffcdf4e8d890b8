"""The schema of params.yaml: each key's type, range and default. docs/params.md describes them."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from steadfit.core.schema import Record, read_yaml, to_yaml_value, validate_record

# The keys that affect only gradient-based training. A linear probe uses none of them.
OPTIMIZATION_KEYS = (
    "lr",
    "batch_size",
    "epochs",
    "max_steps",
    "optimizer",
    "momentum",
    "weight_decay",
    "scheduler",
    "warmup",
    "step_size",
    "gamma",
    "loss",
    "loss_args",
    "label_smoothing",
    "shuffle",
    "drop_last",
    "sampling",
    "val_every",
    "dropout",
)
_BUILTIN_MODELS = ("convnet", "widenet", "cnn", "lenet", "mlp", "linear", "clsnet")
_CUSTOM_FUNCTION = "custom.MODULE:function"
_MODEL_CHOICES = (*_BUILTIN_MODELS, "timm/NAME", "torchvision/NAME", _CUSTOM_FUNCTION)
_LOSS_CHOICES = ("cross_entropy", "mse", "mae", _CUSTOM_FUNCTION)


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _parse_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("none", "") else value


def _wrap_in_list(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    return [] if _parse_none(value) is None else [value]


def _make_choice_validator(*choices: str) -> AfterValidator:
    """Build a validator for `choices`, in which NAME, MODULE and function are placeholders."""
    pattern = "|".join(map(re.escape, choices)).replace("NAME", r"[\w.-]+")
    pattern = pattern.replace("MODULE", r"\w+(\.\w+)*").replace("function", r"\w+")

    def validate_choice(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be one of {', '.join(choices)}")
        return value

    return AfterValidator(validate_choice)


def _validate_regex(pattern: str | None) -> str | None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from error
    return pattern


def _normalize_encoding(name: str) -> str:
    try:
        b"a".decode(name, "replace")
    except LookupError as error:
        raise ValueError("should be a text encoding, such as cp1252") from error
    return codecs.lookup(name).name


_NOT_BOOLEAN = BeforeValidator(_reject_boolean)
_OPTIONAL = BeforeValidator(_parse_none)
_MAPPING = BeforeValidator(lambda value: _parse_none(value) or {})
_LIST = BeforeValidator(_wrap_in_list)

Auto = Literal["auto"]
PositiveInt = Annotated[int, Field(ge=1), _NOT_BOOLEAN]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63), _NOT_BOOLEAN]
PositiveFloat = Annotated[float, Field(gt=0), _NOT_BOOLEAN]
NonNegativeFloat = Annotated[float, Field(ge=0), _NOT_BOOLEAN]
Fraction = Annotated[float, Field(ge=0, lt=1), _NOT_BOOLEAN]
EdgeLength = Annotated[int, Field(ge=1, le=4096), _NOT_BOOLEAN]
OptionalString = Annotated[str | None, _OPTIONAL]
NameList = Annotated[tuple[str, ...], _LIST]  # a single name, a list of names, or none
Arguments = Annotated[dict[str, Any], _MAPPING]
TtaMode = Literal["none", "mirror", "mirror_shift"]
FlipMode = bool | Literal["marked"]
_CustomFunction = Annotated[str, _make_choice_validator("none", _CUSTOM_FUNCTION)]


class DataParams(Record):
    """The `data` section: how the source is read, labeled, resized and split."""

    source: Path = Path("data/fashion-mnist.yaml")
    image_size: Auto | EdgeLength | tuple[EdgeLength, EdgeLength] = "auto"
    channels: Literal["auto", 1, 3] = "auto"
    resize: Literal["stretch", "crop", "pad"] = "stretch"
    val_fraction: Annotated[Fraction, Field(lt=0.5)] = 0.1
    test_fraction: Auto | Annotated[NonNegativeFloat, Field(le=0.5)] = "auto"
    split_seed: NonNegativeInt = 0
    group: OptionalString = None
    task: Literal["auto", "class", "tags", "number"] = "auto"
    table: NameList = ("auto",)
    file_column: str = "auto"
    label_column: NameList = ("auto",)
    class_names: dict[str, str] | NameList = ()  # by label code; a list names codes 0, 1, ...
    split_column: OptionalString = "auto"
    label_pattern: Annotated[OptionalString, AfterValidator(_validate_regex)] = None
    encoding: Annotated[str, AfterValidator(_normalize_encoding)] = "utf-8"
    exclude: NameList = ()
    skip_unreadable: bool = False

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the values by dotted key, with `source` reduced to its base name."""
        values = dict(self) | {"source": self.source.name}  # the path may be absolute
        return {f"data.{key}": to_yaml_value(value) for key, value in values.items()}


class NormalizeParams(Record):
    """The `normalize` section: the mean and standard deviation that standardize pixels."""

    method: Literal["auto", "dataset", "fixed", "none"] = "auto"
    mean: Annotated[tuple[Annotated[NonNegativeFloat, Field(le=1)], ...], _LIST] = (0.5,)
    std: Annotated[tuple[Annotated[PositiveFloat, Field(le=1)], ...], _LIST] = (0.5,)


class AugmentSettings(Record):
    """The augmentation keys that cannot be `auto`."""

    rotation: Annotated[NonNegativeFloat, Field(le=180)] = 0
    shear: Annotated[NonNegativeFloat, Field(le=60)] = 0
    crop: Fraction = 0
    jitter: Fraction = 0
    erase: Fraction = 0
    custom: Annotated[_CustomFunction | None, _OPTIONAL] = None
    custom_args: Arguments = {}


class AugmentParams(AugmentSettings):
    """The `augment` section."""

    flip: Auto | FlipMode = "auto"
    shift: Auto | NonNegativeInt = "auto"
    plain_epochs: Auto | NonNegativeInt = "auto"

    @property
    def is_requested(self) -> bool:
        """Whether any augmentation is enabled explicitly. A frozen backbone has none otherwise."""
        settings = self.rotation, self.shear, self.crop, self.jitter, self.erase, self.custom
        return any((resolve_auto(self.flip, False), resolve_auto(self.shift, 0), *settings))


class OptimizationSettings(Record):
    """The gradient-training keys that cannot be `auto`, which a trainer uses unchanged."""

    dropout: Fraction = 0
    lr: PositiveFloat = 0.01
    max_steps: Annotated[PositiveInt | None, _OPTIONAL] = None
    optimizer: Literal[
        "muon", "adamw", "adam", "sgd", "rmsprop", "adagrad", "adadelta", "adamax"
    ] = "muon"
    scheduler: Literal["linear", "cosine", "step", "constant"] = "linear"
    warmup: Fraction = 0.05
    step_size: PositiveInt = 2
    gamma: PositiveFloat = 0.1
    loss_args: Arguments = {}
    label_smoothing: Fraction = 0.1
    shuffle: bool = True
    drop_last: bool = False
    sampling: Literal["uniform", "balanced"] = "uniform"
    val_every: Annotated[PositiveInt | None, _OPTIONAL] = None
    seed: NonNegativeInt = 0


class TrainParams(OptimizationSettings):
    """The keys that can change the trained model. training/config/ resolves each `auto`."""

    model: Annotated[str, _make_choice_validator("auto", *_MODEL_CHOICES)] = "auto"
    effort: Literal["low", "normal", "high"] = "normal"
    model_args: Arguments = {}
    pretrained: bool = True
    init: Literal["default", "xavier"] = "default"
    widths: Auto | Annotated[tuple[PositiveInt, ...], _LIST, Field(min_length=1)] = "auto"
    activation: Literal["auto", "relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid"] = "auto"
    finetune: Literal["auto", "full", "head"] = "auto"
    input_size: Auto | EdgeLength = "auto"
    penalty: Auto | PositiveFloat = "auto"
    backbone_lr: Auto | PositiveFloat = "auto"
    batch_size: Auto | PositiveInt = "auto"
    epochs: Auto | PositiveInt = "auto"
    loss: Annotated[str, _make_choice_validator("auto", *_LOSS_CHOICES)] = "auto"
    momentum: Auto | Fraction = "auto"
    weight_decay: Auto | NonNegativeFloat = "auto"
    tta: Annotated[Auto | TtaMode, BeforeValidator(lambda value: value or "none")] = "auto"
    augment: AugmentParams = AugmentParams()
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    threads: Auto | Annotated[PositiveInt, Field(le=1024)] = "auto"
    nproc: Auto | Annotated[PositiveInt, Field(le=256)] = 1
    compile: bool = False
    cuda_graph: Auto | bool = "auto"
    portable: bool = False


class RunParams(Record):
    """The keys that affect no result. No stage depends on them, and no output records them."""

    weights_folder: Annotated[Path | None, _OPTIONAL] = None  # its files are verified by hash
    num_workers: Auto | Annotated[NonNegativeInt, Field(le=256)] = "auto"
    in_memory: Auto | bool = "auto"
    tensorboard: bool = True
    checkpoint_seconds: NonNegativeFloat = 8


class Params(TrainParams, RunParams):
    """The whole of params.yaml."""

    data: DataParams = DataParams()
    normalize: NormalizeParams = NormalizeParams()
    miss_cost: Annotated[dict[str, PositiveFloat], _MAPPING] = {}
    export: tuple[Literal["onnx"], ...] = ("onnx",)


def resolve_auto[T](value: Any, default: T) -> T:
    """Return `default` if the param `value` is `auto`, and otherwise `value`."""
    return default if value == "auto" else value


def load_params(path: Path) -> Params:
    """Read and validate the params file at `path`."""
    return validate_record(Params, read_yaml(path), path)
