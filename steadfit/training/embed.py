"""Computes and saves the features of every split, with the near duplicates that they reveal."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import numpy as np

from steadfit.core.distributed import (
    ProcessGroup,
    is_torchrun_worker,
    join_process_group,
    launch_torchrun,
)
from steadfit.core.io import get_workspace_root, read_record
from steadfit.core.params import Params
from steadfit.formats.arrays import load_rows
from steadfit.formats.dataset import SPLITS
from steadfit.formats.features import save_feature_metadata, save_features
from steadfit.models.features.cache import check_ranks_agree, open_populated_cache
from steadfit.models.features.extractor import LoadedBackbone
from steadfit.models.frozen import BackboneArtifact, save_backbone_artifact
from steadfit.models.selection import BackboneSpec
from steadfit.models.weights import WeightsSource
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import ModelMetadata, Normalization
from steadfit.training.config.unused_params import validate_nproc

# A rank waits in a collective operation until the slowest rank has embedded its shard.
COLLECTIVE_TIMEOUT = timedelta(days=1)


def embed_dataset(params: Params, project_root: Path) -> None:
    """Write the backbone and the features of the prepared data under `project_root`.

    With `params.nproc` above 1, rerun the embed stage under torchrun.
    """
    models_directory = project_root / "models"
    features_directory = models_directory / "features"
    split_paths = [project_root / f"data/prepared/{split}.npy" for split in SPLITS]
    backbone_spec = read_record(BackboneSpec, models_directory / "body.json")
    if not backbone_spec.pretrained:
        # DVC requires every output of embed, and every dependency of train, to exist.
        for path in split_paths:
            save_features(features_directory, path.stem, [], 0, 0)
            save_feature_metadata(features_directory, path, backbone_key=None, near_duplicates=[])
        save_backbone_artifact(models_directory, BackboneArtifact())
        print("The model is not pretrained, so there are no features to compute.")
        return

    # A slow import.
    from steadfit.models.features.loading import load_backbone, select_backbone_hardware

    hardware = select_backbone_hardware(params, backbone_spec.architecture)
    validate_nproc(params, hardware)
    if hardware.world_size > 1 and not is_torchrun_worker():
        launch_torchrun("stages.embed", hardware.world_size)
        return

    normalization = read_record(Normalization, project_root / "metrics/normalize.json")
    preprocessing = Preprocessing(*load_rows(split_paths[0]).shape[1:])
    metadata = ModelMetadata(backbone_spec.architecture, (), preprocessing, normalization)
    with join_process_group(hardware.world_size, "cpu", COLLECTIVE_TIMEOUT) as process_group:
        backbone = load_backbone(metadata, hardware, WeightsSource(params.weights_folder))
        cache_directory = project_root / get_workspace_root() / "runs/features"
        embed_splits(backbone, split_paths, features_directory, cache_directory)
        if process_group.is_local_main_process:
            save_backbone_artifact(models_directory, backbone.artifact)


def embed_splits(
    backbone: LoadedBackbone,
    split_paths: Sequence[Path],
    output_directory: Path,
    cache_directory: Path,
) -> None:
    """Write the features of each image array in `split_paths`, computing only the uncached ones.

    Every rank must call this. The main process of each machine writes the files.
    """
    from steadfit.data.duplicates.transformed import find_transformed_duplicates  # a slow import

    process_group = ProcessGroup.get_current()
    extractors = backbone.extractors
    splits = [load_rows(path) for path in split_paths]
    split_hashes = [[hashlib.sha256(image).digest() for image in images] for images in splits]
    cache_keys = " ".join(extractor.cache_key for extractor in extractors)
    check_ranks_agree(process_group, cache_keys, split_hashes)
    image_by_hash: dict[bytes, np.ndarray] = {}
    for hashes, images in zip(split_hashes, splits, strict=True):
        image_by_hash.update(zip(hashes, images, strict=True))

    feature_count = sum(extractor.feature_count for extractor in extractors)
    with ExitStack() as stack:
        caches = [
            stack.enter_context(
                open_populated_cache(extractor, image_by_hash, cache_directory, process_group)
            )
            for extractor in extractors
        ]
        if not process_group.is_local_main_process:
            return
        split_features = []
        for path, hashes in zip(split_paths, split_hashes, strict=True):
            rows = (
                np.frombuffer(b"".join(cache[image_hash] for cache in caches), "<f4")
                for image_hash in hashes
            )
            features = save_features(output_directory, path.stem, rows, len(hashes), feature_count)
            split_features.append(features)

    split_duplicates = find_transformed_duplicates(splits, split_features)
    for path, duplicates in zip(split_paths, split_duplicates, strict=True):
        save_feature_metadata(output_directory, path, backbone.metadata.backbone_key, duplicates)
