"""Save and load torch models as safetensors with JSON metadata. The file contains no pickle."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from steadfit.formats.model import (
    map_tensor_names,
    read_model_metadata,
    read_verified_model_bytes,
    write_model_file,
)
from steadfit.models.backbones.concat import OnnxBackbone
from steadfit.models.backbones.library import load_weights
from steadfit.models.classifier import Classifier, ModelFactory
from steadfit.models.int8 import load_backbone_graph
from steadfit.models.registry import PINNED_CHECKPOINTS
from steadfit.models.weights import WeightsSource
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import ModelMetadata


def to_serializable_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy `tensors` as safetensors requires: on the CPU, contiguous, and sharing no memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def build_pretrained_model(metadata: ModelMetadata, weights: WeightsSource) -> Classifier:
    """Build a model with pretrained backbone weights, and record their hash in its metadata."""
    if metadata.architecture.members:
        return Classifier(attach_pinned_weights_hash(metadata), pretrained=weights)
    model = Classifier(metadata, pretrained=weights)
    content = safetensors.torch.save(to_serializable_tensors(model.body.state_dict()))
    model.card = replace(metadata, pretrained_sha256=hashlib.sha256(content).hexdigest())
    return model


def attach_pinned_weights_hash(metadata: ModelMetadata) -> ModelMetadata:
    """Return `metadata` with `pretrained_sha256` derived from its members' pinned checksums."""
    members = metadata.architecture.members
    checksums = " ".join(PINNED_CHECKPOINTS[member.name].sha256 for member in members)
    return replace(metadata, pretrained_sha256=hashlib.sha256(checksums.encode()).hexdigest())


def save_model(path: Path, model: Classifier) -> None:
    """Write `model`'s weights and metadata to `path`, with the weights' hash."""
    tensors = to_serializable_tensors(model.state_dict())
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(name.encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    metadata = replace(model.card, weights_sha256=digest.hexdigest())
    write_model_file(path, metadata, partial(safetensors.torch.save, tensors))


def load_model(
    path: str | PathLike[str],
    device: str | torch.device = "cpu",
    factory: ModelFactory | None = None,
) -> Classifier:
    """Load a trained model in eval mode. For a custom model, pass its function as `factory`."""
    path = Path(path)
    metadata = read_model_metadata(path)
    tensors = safetensors.torch.load(read_verified_model_bytes(path))
    backbone_graph = load_backbone_graph(metadata, path)
    backbone = OnnxBackbone(backbone_graph) if backbone_graph else None
    # Weight initialization must not advance the caller's random number generator.
    with torch.random.fork_rng(devices=[]):
        model = Classifier(metadata, factory, backbone=backbone)
    current_names = map_tensor_names(metadata, tensors)
    try:
        load_weights(model, {current_names[name]: tensor for name, tensor in tensors.items()})
    except RuntimeError as error:
        raise SteadfitError(
            f"The weights in {path} do not match the current definition of "
            f"{metadata.architecture.name}. Run `dvc repro` to retrain it."
        ) from error
    return model.to(device).eval()
