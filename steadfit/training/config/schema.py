"""The resolved training configs, and the context from which they are resolved.

No field of a config is `auto`. A field that does not apply to the run is None.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from steadfit.core.device import Hardware
from steadfit.core.params import AugmentSettings, FlipMode, OptimizationSettings
from steadfit.core.schema import Record, flatten_dict
from steadfit.formats.dataset import DatasetInfo, Split
from steadfit.models.registry import (
    DefaultHyperparameters,
    get_default_hyperparameters,
)
from steadfit.models.selection import BackboneSpec
from steadfit.tasks import Task, get_task_type

# Marks a field that is derived from the other fields and the data, or that changes no result.
_UNRECORDED = Field(exclude=True)


class BaseTrainingConfig(Record):
    """The backbone and hardware settings, common to the linear probe and the trainer."""

    model: str
    effort: str | None
    model_args: dict[str, Any]
    pretrained: bool
    widths: tuple[int, ...]
    activation: str | None
    input_size: tuple[int, int] | None
    tta: str
    finetune: Literal["full", "head"] | None
    portable: bool
    device: str
    precision: str
    threads: int | None  # None if the thread count changes no result
    nproc: int

    def get_recorded_params(self) -> dict[str, Any]:
        """Return the resolved value of every param that affects the result, by dotted key."""
        return flatten_dict(self.model_dump(mode="json"))


class OptimizationConfig(OptimizationSettings):
    """The settings of gradient descent: batches, loss, optimizer and schedule."""

    batch_size: int
    epochs: int
    loss: str
    momentum: float
    weight_decay: float

    batch_sizes: Annotated[tuple[int, ...], _UNRECORDED]  # of each batch in one epoch
    total_steps: Annotated[int, _UNRECORDED]
    head_lr: Annotated[float, _UNRECORDED]

    @property
    def validation_steps(self) -> list[int]:
        """The step counts after which the model is validated. The last is `total_steps`."""
        interval = self.val_every or len(self.batch_sizes)
        return [*range(interval, self.total_steps, interval), self.total_steps]


class LinearProbeConfig(BaseTrainingConfig):
    """The settings for fitting a linear head on frozen features."""

    penalty: float | None  # None selects it by cross-validation
    seed: int
    # Whether val is merged into train, with cross-validation as the estimate instead.
    trains_on_val: Annotated[bool, _UNRECORDED] = False
    # Gradient descent on the features, starting from the fitted head.
    head_optimization: Annotated[OptimizationConfig | None, _UNRECORDED] = None

    def get_recorded_params(self) -> dict[str, Any]:
        params = super().get_recorded_params()
        if self.head_optimization is None:
            return params
        return params | flatten_dict(self.head_optimization.model_dump(mode="json"))


class AugmentConfig(AugmentSettings):
    """The resolved `augment` section of the params."""

    flip: FlipMode
    shift: int
    plain_epochs: int

    @property
    def has_distortions(self) -> bool:
        """Whether any augmentation that `plain_epochs` disables is enabled."""
        return any((self.shift, self.rotation, self.shear, self.crop, self.jitter, self.erase))

    @property
    def changes_pixels(self) -> bool:
        return any((self.flip, self.has_distortions, self.custom))


class TrainerConfig(BaseTrainingConfig, OptimizationConfig):
    """The settings for gradient descent on images."""

    init: str
    backbone_lr: float | None  # also None if each tensor gets a separate learning rate
    augment: AugmentConfig
    compile: bool
    cuda_graph: bool

    # The linear probe that initializes the head of a pretrained backbone.
    probe_config: Annotated[LinearProbeConfig | None, _UNRECORDED]
    # If set, each batch is split into micro-batches that run on separate threads.
    micro_batch_size: Annotated[int | None, _UNRECORDED]
    in_memory: Annotated[bool, _UNRECORDED]
    prefetch_threads: Annotated[int, _UNRECORDED]

    def get_recorded_params(self) -> dict[str, Any]:
        penalty = self.probe_config.penalty if self.probe_config else None
        return super().get_recorded_params() | {"penalty": penalty}


@dataclass(frozen=True)
class ResolutionContext:
    """The data, backbone and hardware that determine what each `auto` param resolves to."""

    dataset: DatasetInfo
    backbone: BackboneSpec
    train_image_count: int
    hardware: Hardware
    generated_val_count: int = 0  # the size of val if extract split it off train, otherwise 0

    @classmethod
    def from_splits(
        cls,
        dataset: DatasetInfo,
        backbone: BackboneSpec,
        train: Split,
        val: Split,
        hardware: Hardware,
    ) -> "ResolutionContext":
        generated_val_count = len(val) if "val" in dataset.generated_splits else 0
        return cls(dataset, backbone, len(train), hardware, generated_val_count)

    @property
    def task_type(self) -> type[Task]:
        return get_task_type(self.dataset.task)

    @property
    def max_image_area(self) -> int:
        """The pixel count of a prepared image or of the backbone's input, whichever is larger."""
        prepared_size = self.dataset.preprocessing.shape[:2]
        input_size = self.backbone.architecture.input_size or prepared_size
        return max(math.prod(prepared_size), math.prod(input_size))

    @property
    def default_hyperparameters(self) -> DefaultHyperparameters:
        return get_default_hyperparameters(self.backbone.name, self.dataset.preprocessing.channels)
