"""The metadata embedded in a safetensors or ONNX model file, and its migrations."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import TypeAdapter, with_config

from .checksum import CHECKSUM_PLACEHOLDER
from .images.preprocessing import Preprocessing
from .migrations import (
    StoredRecord,
    add_format_version,
    apply_migrations,
    migrate_intensity_window,
    stored_as,
    to_stored_record,
)

# All metadata is JSON under one key, because safetensors writes several keys in a random order.
METADATA_KEY = "steadfit"
ONNX_INPUT_NAME = "image"


@with_config(extra="forbid")
@dataclass(frozen=True)
class FeatureTap:
    """A slice of the feature vector: one layer's output, pooled over the image's patches."""

    layer: str  # timm's module name
    # `class` selects the class token, and `spread` is the standard deviation over patches.
    pooling: Annotated[Literal["class", "mean", "spread", "max"], stored_as("how")]
    width: int  # the number of features
    weight: float  # the relative weight of these features in the head
    # Whether each patch is standardized to mean 0 and variance 1 before pooling.
    normalized: Annotated[bool, stored_as("normalised")] = False
    # Whether the features describe the whole image's content, as opposed to its textures.
    is_global: Annotated[bool, stored_as("gist")] = False
    final_norm: bool = False  # whether the transformer's last LayerNorm is applied before pooling


def make_quarter_taps(arguments: dict[str, Any], depth: int, width: int) -> tuple[FeatureTap, ...]:
    """Tap a transformer's class token and mean patch token after each quarter of its blocks.

    timm's `depth` and `embed_dim` in `arguments` override the defaults `depth` and `width`.
    """
    depth, width = arguments.get("depth", depth), arguments.get("embed_dim", width)
    block_counts = sorted({math.ceil(depth * quarter / 4) for quarter in (1, 2, 3, 4)})
    return tuple(
        FeatureTap(
            f"blocks.{block_count - 1}",
            pooling,
            width,
            weight=0.2 if block_count == depth else 0.1,
            is_global=block_count in block_counts[-2:],
            final_norm=True,
        )
        for block_count in block_counts
        for pooling in ("class", "mean")
    )


@with_config(extra="forbid")
@dataclass(frozen=True)
class BackboneMember:
    """One of the pretrained networks whose features are concatenated for `model: auto`."""

    name: str
    parameter_count: Annotated[int, stored_as("parameters")]
    taps: Annotated[tuple[FeatureTap, ...], stored_as("pools")]

    @property
    def width(self) -> int:
        """The number of features, summed over all taps."""
        return sum(tap.width for tap in self.taps)


@with_config(extra="forbid")
@dataclass(frozen=True)
class Architecture:
    """The settings from which a model's backbone and head are rebuilt."""

    name: str
    widths: tuple[int, ...] = ()
    activation: str = "relu"
    dropout: float = 0
    arguments: dict[str, Any] = field(default_factory=dict)
    input_size: tuple[int, int] | None = None  # set if the model resizes the preprocessed image
    tta: str = "none"
    headless: bool = False  # the backbone outputs the logits itself
    network_taps: tuple[FeatureTap, ...] = ()  # on the network `name`, if there are no members
    # Whether the head has separate weights for images that augmentation flipped.
    flip_aware_head: Annotated[bool, stored_as("two_sided")] = False
    # Determines where convnet downsamples, and in which order it flattens.
    layout_version: Annotated[int, stored_as("layout")] = 2
    members: Annotated[tuple[BackboneMember, ...], stored_as("parts")] = ()
    int8: bool = False  # the members are an ONNX graph, stored next to the model file

    @property
    def taps(self) -> list[FeatureTap]:
        """All taps, in feature order. Without any, the features are the network's output."""
        return [*self.network_taps, *(tap for member in self.members for tap in member.taps)]


@with_config(extra="forbid")
@dataclass(frozen=True)
class Normalization:
    """The per-channel mean and standard deviation of pixel values scaled to [0, 1]."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@with_config(extra="forbid")
@dataclass(frozen=True)
class ModelMetadata:
    """A model's architecture, input format, outputs and training provenance."""

    architecture: Architecture
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    normalization: Normalization
    task: str = "class"
    target_scale: tuple[float, float] = (0, 1)  # the offset and scale of a regression target
    data_sha256: dict[str, str] = field(default_factory=dict)  # of the train and val splits
    pretrained_sha256: str | None = None
    # Whether the backbone still has its pretrained weights, so embed's features are valid for it.
    frozen_backbone: Annotated[bool, stored_as("frozen_body")] = False
    # Whether gradient training worsened the val score, so the initial weights were restored.
    training_reverted: Annotated[bool, stored_as("undone")] = False
    weights_sha256: str | None = None  # set when the model is saved; absent in format version 1
    params: dict[str, Any] = field(default_factory=dict)  # with every `auto` resolved
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def input_area(self) -> int:
        """The pixel count of the preprocessed image or of the backbone's input, if larger."""
        preprocessed_area = self.preprocessing.height * self.preprocessing.width
        return max(preprocessed_area, math.prod(self.architecture.input_size or (0,)))

    @property
    def backbone_key(self) -> str:
        """A hash that is equal for models whose initial backbones compute the same features."""
        architecture = self.architecture
        member_taps = [tap for member in architecture.members for tap in member.taps]
        # Stored features contain this hash, so the fields must keep their order and types.
        key_fields = [
            architecture.name,
            architecture.arguments,
            architecture.input_size,
            bool(architecture.network_taps),  # the name and the arguments determine them
            self.pretrained_sha256,
            asdict(self.normalization),
            *([tap.layer, tap.pooling, tap.normalized] for tap in member_taps),
        ]
        return hashlib.sha256(json.dumps(key_fields, sort_keys=True).encode()).hexdigest()

    @property
    def used_params(self) -> dict[str, Any]:
        """The entries of `params` that apply to this model."""
        return {key: value for key, value in self.params.items() if value not in (None, [])}

    def collect_run_params(self, data_params: dict[str, Any]) -> dict[str, Any]:
        """Merge `params`, `data_params` and the normalization, which together identify a run."""
        normalize_params = {
            "normalize.mean": [round(value, 4) for value in self.normalization.mean],
            "normalize.std": [round(value, 4) for value in self.normalization.std],
        }
        return self.params | data_params | normalize_params

    def to_json(self) -> str:
        """Serialize to JSON, with a placeholder that `embed_checksum` later fills in."""
        record = to_stored_record(self) | {"checksum": CHECKSUM_PLACEHOLDER}
        return json.dumps(add_format_version(record, _MIGRATIONS), sort_keys=True)

    @classmethod
    def from_json(cls, text: str, source_path: Path) -> "ModelMetadata":
        """Parse `text` in any released format version. Errors name `source_path`."""
        record = apply_migrations(json.loads(text), _MIGRATIONS, source_path)
        del record["checksum"]
        return TypeAdapter(cls).validate_python(record)


def _migrate_from_version_1(record: StoredRecord) -> None:
    migrate_intensity_window(record["preprocessing"])
    architecture = record["architecture"]
    # In version 1, networks from timm, torchvision and custom/ included their final layer.
    architecture["headless"] = architecture["name"].startswith(("timm/", "torchvision/", "custom."))
    architecture["layout"] = 1
    record |= {"task": "class", "checksum": None}


def _migrate_from_version_2(record: StoredRecord) -> None:
    record["preprocessing"]["jpeg_draft"] = True
    if record.get("undone"):
        record["frozen_body"] = True


def _migrate_from_version_3(record: StoredRecord) -> None:
    architecture = record["architecture"]
    if architecture.pop("quarters", False):  # the releases set it only for DINOv2-small
        taps = make_quarter_taps(architecture["arguments"], depth=12, width=384)
        architecture["network_taps"] = list(map(to_stored_record, taps))


_MIGRATIONS = (_migrate_from_version_1, _migrate_from_version_2, _migrate_from_version_3)
