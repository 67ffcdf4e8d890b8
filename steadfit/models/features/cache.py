"""Populate the per-image feature cache, with the uncached images sharded across processes.

The processes of one machine use one cache, and each machine has a separate one. The public
functions are collectives: every process must call them with the same images in the same order.
"""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import batched, compress
from pathlib import Path

import numpy as np

from steadfit.core.cache import DiskCache, open_cache
from steadfit.core.distributed import ProcessGroup
from steadfit.core.progress import tqdm
from steadfit.models.features.extractor import (
    MAX_FEATURE_CACHE_FILES,
    FeatureExtractor,
    cache_feature_batches,
)
from steadfit.runtime.errors import SteadfitError

_SYNC_CHUNK_SIZE = 512  # images per all-reduce, which bounds the memory use


def check_ranks_agree(
    process_group: ProcessGroup, cache_key: str, split_keys: Iterable[Sequence[bytes]]
) -> None:
    """Raise unless all ranks have the same `cache_key` and `split_keys`, each split's hashes."""
    digests = b"".join(hashlib.sha256(b"".join(keys)).digest() for keys in split_keys)
    if not process_group.is_equal_across_ranks(digests):
        raise SteadfitError(
            "The machines have different images. Use the same commit, params and data on each, "
            "and run `dvc repro normalize` on each."
        )
    if not process_group.is_equal_across_ranks(cache_key.encode()):
        raise SteadfitError(
            "The processes would compute different features for the same image. Use the same "
            "processor, GPU, package versions and params for each, or run "
            "`dvc repro embed` with nproc=1 on one machine."
        )


@contextmanager
def open_populated_cache(
    extractor: FeatureExtractor,
    images: dict[bytes, np.ndarray],
    cache_directory: Path,
    process_group: ProcessGroup,
) -> Iterator[DiskCache]:
    """Open `extractor`'s cache, and add the features it lacks. `images` is keyed by hash."""
    with ExitStack() as stack:
        with process_group.run_local_main_first():  # the first process replaces a corrupt cache
            cache = stack.enter_context(
                open_cache(cache_directory, extractor.cache_key, MAX_FEATURE_CACHE_FILES)
            )
        uncached_keys = _find_uncached_keys(process_group, cache, list(images))
        if process_group.is_main_process:
            print(f"{len(uncached_keys):,} of {len(images):,} images are new to {extractor.name}.")
            if uncached_keys and process_group.world_size > 1:
                print(f"{process_group.world_size} processes share them.")
        shard_keys = uncached_keys[process_group.get_shard(0, len(uncached_keys))]
        _extract_shard(extractor, {key: images[key] for key in shard_keys}, cache, process_group)
        _synchronize_caches(process_group, cache, list(images), extractor.feature_count)
        yield cache


def _find_uncached_keys(
    process_group: ProcessGroup, cache: DiskCache, keys: Sequence[bytes]
) -> list[bytes]:
    """Return the keys that are in no machine's cache."""
    is_cached = process_group.all_gather(np.array([key in cache for key in keys])).any(0)
    return list(compress(keys, np.logical_not(is_cached).tolist()))


def _extract_shard(
    extractor: FeatureExtractor,
    shard: dict[bytes, np.ndarray],
    cache: DiskCache,
    process_group: ProcessGroup,
) -> None:
    """Cache the features of this process's `shard`. Only the main process shows progress."""
    start_time = time.monotonic()
    progress_bar = tqdm(
        total=len(shard),
        unit=" images",
        disable=None if process_group.is_main_process else True,
        leave=False,
    )
    world_size = process_group.world_size
    with closing(cache_feature_batches(extractor, shard, cache)) as batch_sizes, progress_bar:
        for batch_index, batch_size in enumerate(batch_sizes):
            progress_bar.update(batch_size)
            if process_group.is_main_process and batch_index == 0 and batch_size < len(shard):
                images_per_second = batch_size / (time.monotonic() - start_time)
                progress_bar.write(
                    _format_time_estimate(len(shard) * world_size, images_per_second * world_size)
                )


def _format_time_estimate(image_count: int, images_per_second: float) -> str:
    seconds = image_count / images_per_second
    duration = f"{seconds:.0f} seconds" if seconds < 90 else f"{seconds / 60:.0f} minutes"
    return (
        f"At {images_per_second:.1f} images per second, this should take about {duration}. "
        "An interrupted run resumes."
    )


def _synchronize_caches(
    process_group: ProcessGroup, cache: DiskCache, keys: Sequence[bytes], feature_count: int
) -> None:
    """Copy to each machine's cache the features that only other machines have."""
    if process_group.world_size == 1:
        return
    import torch

    process_group.barrier()  # until every process has cached its shard
    for chunk in batched(keys, _SYNC_CHUNK_SIZE):
        # ranks × images
        is_cached = process_group.all_gather(np.array([key in cache for key in chunk]))
        indices_to_send = np.flatnonzero(is_cached.any(0) & ~is_cached.all(0))
        if len(indices_to_send) == 0:
            continue
        # The lowest rank that has an image fills in its row, and the others leave zeros.
        features = np.zeros((len(indices_to_send), feature_count), np.float32)
        for row, index in enumerate(indices_to_send):
            if is_cached[:, index].argmax() == process_group.rank:
                features[row] = np.frombuffer(cache[chunk[index]], "<f4")
        # Sum as integers to preserve the bits: in floating point, -0 + 0 is 0.
        process_group.all_reduce_sum(torch.from_numpy(features).view(torch.int32))
        if process_group.is_local_main_process:
            cache.add(
                (chunk[index], content)
                for index, content in zip(indices_to_send, map(bytes, features), strict=True)
                if not is_cached[process_group.rank, index]
            )
    process_group.barrier()
