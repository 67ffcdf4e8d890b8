"""Decode images in parallel and in order, and cache the results by each file's SHA-256."""

import hashlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import pillow_heif

from steadfit.core.cache import open_cache
from steadfit.core.io import compute_tree_sha256
from steadfit.core.processes import exit_with_parent
from steadfit.core.progress import tqdm
from steadfit.runtime.concurrency import map_in_order
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.decoding import UnreadableImage, map_readable_images

MIN_CACHED_FILE_BYTES = 4096  # a smaller file decodes as fast as a cache lookup
MAX_CACHE_FILES = 3  # the scan results, and the pixels at two image sizes
_CACHE_WRITE_BATCH_SIZE = 64
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The source code that decode jobs run. It is hashed into the cache key, so an edit invalidates it.
_JOB_CODE_PATHS = ("runtime/images", "data/scan.py", "data/duplicates/similarity.py")
# With forkserver, the default on Linux since Python 3.14, each worker of each pool reimports the
# library, which doubles extract's run time on a small dataset. fork is unsafe on macOS.
_PROCESS_CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

DecodeInput = str | np.ndarray  # a file path, or H×W×C pixels


class DecodeJob[Result](NamedTuple):
    """A function to apply to each image, and the cache encoding of its results."""

    name: str  # must include every parameter that affects the results, except the code and file
    function: Callable[[DecodeInput], Result]
    serialize: Callable[[Result], bytes | None]  # returns None for a result that is not cached
    deserialize: Callable[[bytes], Result]


@dataclass(frozen=True)
class ImageDecoder:
    """Runs decode jobs with a disk cache, so that a label change decodes no image again."""

    worker_count: int
    cache_directory: Path | None = None  # None disables the cache
    _digests: dict[str, bytes | None] = field(default_factory=dict)  # by file path

    def map[Result](
        self, job: DecodeJob[Result], images: Sequence[DecodeInput], progress_label: str = ""
    ) -> Iterator[Result | UnreadableImage]:
        """Yield the result of `job` for each of `images` in order, computing only cache misses."""
        worker_count = self.worker_count if any(isinstance(image, str) for image in images) else 1
        keys = [self._get_entry_key(image) for image in images]
        if self.cache_directory is None or not any(keys):
            yield from map_images(job.function, images, worker_count, progress_label)
            return

        cache_key = _compute_cache_key(job.name)
        with open_cache(self.cache_directory, cache_key, MAX_CACHE_FILES) as cache:
            cached_keys = cache.list_keys()
            misses = [
                image for image, key in zip(images, keys, strict=True) if key not in cached_keys
            ]
            new_results = map_images(job.function, misses, worker_count, progress_label)
            for batch in batched(zip(images, keys, strict=True), _CACHE_WRITE_BATCH_SIZE):
                new_entries = []
                for image, key in batch:
                    content = cache.get(key) if key and key in cached_keys else None
                    if content:
                        yield job.deserialize(content)
                        continue
                    if key in cached_keys:  # the entry is corrupt, and `misses` omits its image
                        [result] = map_readable_images(job.function, [image])
                    else:
                        result = next(new_results)
                    if (
                        key
                        and not isinstance(result, UnreadableImage)
                        and (content := job.serialize(result))
                    ):
                        new_entries.append((key, content))
                    yield result
                cache.add(new_entries)

    def _get_entry_key(self, image: DecodeInput) -> bytes | None:
        """Return the key of the cache entry for `image`, or None if it is not cacheable."""
        if self.cache_directory is None or not isinstance(image, str):
            return None
        if image not in self._digests:
            self._digests[image] = _compute_file_digest(image)
        return self._digests[image]


def map_images[Image, Result](
    function: Callable[[Image], Result],
    images: Sequence[Image],
    worker_count: int,
    progress_label: str = "",
) -> Iterator[Result | UnreadableImage]:
    """Yield `function(image)` in order. With a `progress_label`, show a progress bar on a TTY."""
    chunk_size = min(128, len(images) // (16 * max(worker_count, 1)) + 1)
    chunks = (images[start : start + chunk_size] for start in range(0, len(images), chunk_size))
    process_chunk = partial(map_readable_images, function)
    initializer = partial(_initialize_worker, os.getpid())
    disable = None if progress_label else True
    with (
        # Processes rather than threads: decoding a small image spends most of its time in Python.
        ProcessPoolExecutor(max(worker_count, 1), _PROCESS_CONTEXT, initializer) as pool,
        tqdm(
            total=len(images), desc=progress_label, unit=" images", disable=disable, leave=False
        ) as progress_bar,
    ):
        if worker_count > 1 and len(images) > 16:
            chunk_results = map_in_order(pool, process_chunk, chunks, 2 * worker_count)
        else:
            chunk_results = map(process_chunk, chunks)
        try:
            for results in chunk_results:
                yield from results
                progress_bar.update(len(results))
        except BrokenExecutor as error:
            raise SteadfitError(
                "An image decoding process was killed, possibly because it ran out of memory. Run "
                "the same command again. For extract, num_workers=1 uses less memory."
            ) from error


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process reports Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent(parent_pid)


def _compute_file_digest(path: str) -> bytes | None:
    """Return the file's SHA-256, or None if it is unreadable or too small to cache."""
    with suppress(OSError):  # decoding reports the error later
        if os.path.getsize(path) >= MIN_CACHED_FILE_BYTES:
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


def _compute_cache_key(job_name: str) -> str:
    """Hash `job_name`, the jobs' source code, and the versions of the decoding libraries."""
    code_sha256 = compute_tree_sha256(_PACKAGE_DIRECTORY / path for path in _JOB_CODE_PATHS)
    key_fields = job_name, code_sha256, PIL.__version__, pillow_heif.__version__, np.__version__
    return hashlib.sha256(repr(key_fields).encode()).hexdigest()[:20]
