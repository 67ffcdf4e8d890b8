"""The feature extractor of one network. A preset backbone has one for each member."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from itertools import batched, islice
from typing import Any

import numpy as np

from steadfit.core.cache import DiskCache
from steadfit.models.frozen import BackboneArtifact
from steadfit.runtime.concurrency import map_in_order
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import BackboneMember, ModelMetadata

MAX_FEATURE_CACHE_FILES = 9  # one per network and input size; the least recently used is evicted
_BATCH_SIZE_PER_THREAD = 16  # images between cache writes, which bounds what a killed run loses

# Maps an H×W×C image to its features. It must be thread-safe.
ExtractImageFunction = Callable[[np.ndarray], np.ndarray]
# Maps images to batches of features, in order. Each batch is written to the cache at once.
ExtractBatchesFunction = Callable[
    [Iterable[np.ndarray]], Generator[Sequence[np.ndarray] | np.ndarray, None, None]
]


@dataclass(frozen=True)
class FeatureExtractor:
    """Computes one network's features, and identifies their cache."""

    name: str
    extract_batches: ExtractBatchesFunction
    feature_count: int
    cache_key: str  # a hash of everything that the features depend on, apart from the pixels

    @classmethod
    def from_metadata(
        cls,
        name: str,
        metadata: ModelMetadata,
        extract_batches: ExtractBatchesFunction,
        environment: dict[str, Any],
    ) -> "FeatureExtractor":
        """Create an extractor whose cache key includes the features of a fixed probe image.

        So a code change invalidates the cache only if it changes those features.
        """
        [[features]] = extract_batches([make_probe_image(metadata)])
        key_fields = [
            metadata.backbone_key,
            metadata.architecture.tta,
            metadata.preprocessing.shape,
            environment,
            features.tobytes().hex(),
        ]
        cache_key = hashlib.sha256(json.dumps(key_fields).encode()).hexdigest()[:20]
        return cls(name, extract_batches, len(features), cache_key)


@dataclass(frozen=True)
class LoadedBackbone:
    """A pretrained backbone that is ready to extract features."""

    metadata: ModelMetadata  # with `pretrained_sha256` set
    extractors: list[FeatureExtractor]
    artifact: BackboneArtifact


def cache_feature_batches(
    extractor: FeatureExtractor, images: dict[bytes, np.ndarray], cache: DiskCache
) -> Generator[int, None, None]:
    """Write the features of `images` to `cache` under their keys, and yield each batch's size."""
    keys = iter(images)
    with closing(extractor.extract_batches(images.values())) as batches:
        for features in batches:
            if not np.isfinite(np.asarray(features)).all():
                raise SteadfitError(
                    f"{extractor.name} returned features that are not finite. Check the "
                    "normalize params."
                )
            contents = [row.astype("<f4").tobytes() for row in features]
            cache.add(zip(islice(keys, len(contents)), contents, strict=True))
            yield len(contents)


def to_member_metadata(metadata: ModelMetadata, member: BackboneMember) -> ModelMetadata:
    """Return the metadata of `member` alone, under a name that is the same in every preset."""
    name = f"{metadata.architecture.name.partition('/')[0]}/{member.name}"
    architecture = replace(metadata.architecture, name=name, members=(member,))
    return replace(metadata, architecture=architecture)


def make_probe_image(metadata: ModelMetadata) -> np.ndarray:
    """Return a fixed noise image in the shape of the model's input."""
    return np.random.default_rng(0).integers(0, 256, metadata.preprocessing.shape, np.uint8)


def extract_per_image(
    extract_image: ExtractImageFunction,
    thread_count: int,
    open_pool: Callable[[int], AbstractContextManager[Executor]],
    images: Iterable[np.ndarray],
) -> Generator[list[np.ndarray], None, None]:
    """Yield batches of features, running each image alone on one CPU thread.

    The features then depend only on the pixels. It is also fastest, as threads never synchronize.
    """
    with open_pool(thread_count) as pool:
        features = map_in_order(pool, extract_image, images, 2 * thread_count)
        yield from batched(features, _BATCH_SIZE_PER_THREAD * thread_count)
