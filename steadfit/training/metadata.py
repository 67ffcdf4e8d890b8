"""Builds a model's metadata before training, and the key that identifies the run."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadfit.core.io import compute_tree_sha256
from steadfit.formats.dataset import DatasetInfo, Split
from steadfit.models.selection import BackboneSpec
from steadfit.runtime.metadata import ModelMetadata, Normalization
from steadfit.tasks import get_task_type
from steadfit.training.config.schema import BaseTrainingConfig

_RUN_KEY_LENGTH = 20


def create_model_metadata(
    config: BaseTrainingConfig,
    backbone: BackboneSpec,
    dataset: DatasetInfo,
    normalization: Normalization,
    train: Split,
    val: Split,
    environment: dict[str, Any],
) -> ModelMetadata:
    """Return the metadata of the untrained model, with the params and the data hashes.

    `environment` is whatever else determines a result's bytes, apart from the deps that DVC tracks.
    """
    settings = config.model_dump(include={"precision", "threads", "nproc"}, exclude_none=True)
    params = config.get_recorded_params()
    return ModelMetadata(
        architecture=replace(backbone.architecture, dropout=params.get("dropout", 0)),
        classes=dataset.classes,
        preprocessing=dataset.preprocessing,
        normalization=normalization,
        task=dataset.task,
        target_scale=get_task_type(dataset.task).compute_target_scale(train.labels),
        data_sha256={split.name: _compute_split_sha256(split) for split in (train, val)},
        frozen_backbone=backbone.pretrained,
        params=params,
        environment=environment | settings,
    )


def _compute_split_sha256(split: Split) -> str:
    return hashlib.sha256(split.sha256.encode() + split.labels.tobytes()).hexdigest()


def compute_run_key(metadata: ModelMetadata, dependency_paths: Iterable[str]) -> str:
    """Hash a run's inputs. Runs with equal keys give the same bytes, so can reuse a checkpoint."""
    # Skip the images, features and backbone: they are large, and `metadata` or another
    # dependency already contains their hashes.
    small_paths = (
        Path(path)
        for path in dependency_paths
        if not path.endswith((".npy", ".onnx", ".safetensors"))
    )
    inputs = metadata.to_json() + compute_tree_sha256(small_paths)
    return hashlib.sha256(inputs.encode()).hexdigest()[:_RUN_KEY_LENGTH]
