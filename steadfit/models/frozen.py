"""Store a pretrained backbone, and combine it with a head into a model file, without torch.

embed writes the backbone to two files. body.safetensors holds its hash, its parameter count and
the tensors that a model file includes. body.onnx holds a backbone that is an ONNX graph, which
stays separate because it is identical for every run on a dataset.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from steadfit.core.io import write_bytes
from steadfit.formats.model import write_model_file
from steadfit.models.head import LinearHead
from steadfit.runtime.errors import wrap_read_errors
from steadfit.runtime.metadata import METADATA_KEY, ModelMetadata
from steadfit.runtime.migrations import add_format_version, apply_migrations

BACKBONE_TENSORS_FILE_NAME = "body.safetensors"
BACKBONE_GRAPH_FILE_NAME = "body.onnx"
# DVC requires every output to exist, and warns about an empty one.
_GRAPH_PLACEHOLDER = b"Placeholder: this model's backbone is not stored as an ONNX graph.\n"
_MIGRATIONS = ()


@dataclass(frozen=True)
class BackboneArtifact:
    """A pretrained backbone's weights, as tensors or as a graph. The defaults mean no backbone."""

    sha256: str | None = None  # the value of `ModelMetadata.pretrained_sha256`
    parameter_count: int = 0
    tensors: dict[str, np.ndarray] = field(default_factory=dict)  # by name in the model file
    onnx_graph: bytes = b""
    environment: dict[str, Any] = field(default_factory=dict)  # in which the features are computed


def save_backbone_artifact(models_directory: Path, artifact: BackboneArtifact) -> None:
    """Write `artifact` to body.safetensors and body.onnx in `models_directory`."""
    record = {
        "sha256": artifact.sha256,
        "parameter_count": artifact.parameter_count,
        "environment": artifact.environment,
    }
    header = {METADATA_KEY: json.dumps(add_format_version(record, _MIGRATIONS))}
    content = safetensors.numpy.save(artifact.tensors, header)
    write_bytes(models_directory / BACKBONE_TENSORS_FILE_NAME, content)
    graph_content = artifact.onnx_graph or _GRAPH_PLACEHOLDER
    write_bytes(models_directory / BACKBONE_GRAPH_FILE_NAME, graph_content)


def attach_backbone_hash(metadata: ModelMetadata, models_directory: Path) -> ModelMetadata:
    """Return `metadata` with the `pretrained_sha256` that embed stored in `models_directory`."""
    record = _read_backbone_record(models_directory / BACKBONE_TENSORS_FILE_NAME)
    return replace(metadata, pretrained_sha256=record["sha256"])


def read_embed_environment(models_directory: Path) -> dict[str, Any]:
    """Return the hardware and library versions with which embed ran the backbone."""
    return dict(_read_backbone_record(models_directory / BACKBONE_TENSORS_FILE_NAME)["environment"])


def save_frozen_model(path: Path, metadata: ModelMetadata, head: LinearHead) -> int:
    """Write `head`, `metadata` and the backbone that embed stored next to `path` as a model.

    Return the parameter count of the backbone and the head.
    """
    backbone_path = path.with_name(BACKBONE_TENSORS_FILE_NAME)
    backbone_parameter_count: int = _read_backbone_record(backbone_path)["parameter_count"]
    with wrap_read_errors(backbone_path):
        tensors = dict(sorted(safetensors.numpy.load_file(backbone_path).items()))
    # safetensors writes an array's memory as it is, whatever its strides.
    tensors["head.weight"] = np.ascontiguousarray(head.weight)
    tensors["head.bias"] = np.ascontiguousarray(head.bias)
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.tobytes())
    metadata = replace(metadata, weights_sha256=digest.hexdigest())
    write_model_file(path, metadata, partial(safetensors.numpy.save, tensors))
    return backbone_parameter_count + head.weight.size + head.bias.size


def _read_backbone_record(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path), safe_open(path, "numpy") as file:
        return apply_migrations(json.loads(file.metadata()[METADATA_KEY]), _MIGRATIONS, path)
