"""Features of all source images, labeled or not, through the same cache as the embed stage."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched, chain
from pathlib import Path

import numpy as np
from PIL import Image

from steadfit.core.cache import DiskCache, open_cache
from steadfit.core.device import select_cpu_hardware
from steadfit.core.params import Params
from steadfit.data.decisions import SourceImage
from steadfit.data.decoding import ImageDecoder
from steadfit.data.duplicates.transformed import (
    ALIGNMENT_IMAGE_SIZE,
    compute_aligned_correlation,
    downscale_for_alignment,
    find_correlated_pairs,
)
from steadfit.data.labels import resolve_task_name
from steadfit.data.planning import DatasetPlan
from steadfit.data.scan import choose_preprocessing, make_preprocessing_job
from steadfit.formats.dataset import DatasetInfo
from steadfit.formats.features import NearDuplicate
from steadfit.models.features.extractor import (
    MAX_FEATURE_CACHE_FILES,
    FeatureExtractor,
    cache_feature_batches,
)
from steadfit.models.registry import get_pretrained_config
from steadfit.models.selection import MAX_IMAGES_AT_FULL_SIZE, select_review_architecture
from steadfit.models.weights import WeightsSource
from steadfit.runtime.images.bit_depth import to_pil_image
from steadfit.runtime.images.decoding import UnreadableImage
from steadfit.runtime.metadata import ModelMetadata, Normalization

_MIN_BATCH_SIZE_PER_THREAD = 16
_MIN_PIXELS_PER_BATCH = 2**20


class ReviewFeatures:
    """The feature matrix `values`, of shape (images, features).

    One thread writes it. Other threads may read the rows where `ready_mask` is true.
    """

    def __init__(
        self,
        root: Path,
        params: Params,
        entries: Sequence[SourceImage],
        plan: DatasetPlan | None,
        unlabeled_count: int,
    ) -> None:
        """Select the preprocessing and the backbone as the stages would for `plan`."""
        self.root, self.params, self.entries = root, params, entries
        self.metadata = _select_backbone_metadata(params, entries, plan, unlabeled_count)
        self.hardware = select_cpu_hardware(Params(threads=params.threads))
        feature_count = sum(tap.width for tap in self.metadata.architecture.taps)
        self.values = np.zeros((len(entries), feature_count), np.float32)
        self.ready_mask = np.zeros(len(entries), bool)
        self.is_complete = False
        self.backbone_onnx = b""  # empty until the backbone is loaded
        self._row_by_id = {entry.sample.id: row for row, entry in enumerate(entries)}
        self._image_size = self.metadata.preprocessing.shape[:2]
        # On disk, so that memory use does not grow with the total pixel count.
        alignment_shape = (
            len(entries),
            *(min(edge, ALIGNMENT_IMAGE_SIZE) for edge in self._image_size),
        )
        with tempfile.TemporaryFile() as file:
            self._alignment_images = np.memmap(file, np.uint8, "w+", shape=alignment_shape)
        self._correlations: dict[tuple[int, int], float] = {}  # by pair of rows
        # The argument and the result of the last duplicate search.
        self._searched_rows: list[list[int]] = []
        self._duplicates: list[NearDuplicate] = []

    @property
    def ready_count(self) -> int:
        return int(self.ready_mask.sum())

    def find_rows(self, sample_ids: Sequence[str]) -> np.ndarray:
        """Return the row of each of `sample_ids`."""
        return np.array([self._row_by_id[sample_id] for sample_id in sample_ids], np.int64)

    def find_transformed_duplicates(self, split_rows: Sequence[np.ndarray]) -> list[NearDuplicate]:
        """Return the pairs that embed would find among the rows of train, val and test.

        The candidates depend on the splits, so they are selected again if `split_rows` changes.
        Each pair is aligned only once.
        """
        row_lists = [rows.tolist() for rows in split_rows]
        if row_lists == self._searched_rows:
            return self._duplicates
        all_rows = list(chain.from_iterable(row_lists))

        def get_correlation(higher_index: int, lower_index: int) -> float:
            pair = all_rows[higher_index], all_rows[lower_index]
            if pair not in self._correlations:
                images = (Image.fromarray(self._alignment_images[row]) for row in pair)
                self._correlations[pair] = compute_aligned_correlation(*images)
            return self._correlations[pair]

        split_features = [self.values[rows] for rows in split_rows]
        split_pairs = find_correlated_pairs(split_features, self._image_size, get_correlation)
        self._searched_rows, self._duplicates = row_lists, list(chain.from_iterable(split_pairs))
        return self._duplicates

    def extract_rows(self, rows: Sequence[int]) -> Iterator[None]:
        """Load or compute the features of `rows`, in that order. Yield after each batch."""
        # Decode in this process: a fork would copy locks that the server's threads hold.
        images = self._decode_images(ImageDecoder(1, self.root / "runs/decoded"), rows)
        batch_size = max(
            _MIN_BATCH_SIZE_PER_THREAD * self.hardware.thread_count,
            _MIN_PIXELS_PER_BATCH // self.metadata.input_area,
        )
        batches = batched(images, batch_size)

        from steadfit.models.features.loading import load_backbone  # a slow import

        backbone = load_backbone(
            self.metadata, self.hardware, WeightsSource(self.params.weights_folder)
        )
        self.backbone_onnx = backbone.artifact.onnx_graph
        with ExitStack() as stack:
            cache_directory = self.root / "runs/features"
            caches = [
                stack.enter_context(
                    open_cache(cache_directory, extractor.cache_key, MAX_FEATURE_CACHE_FILES)
                )
                for extractor in backbone.extractors
            ]
            for batch in batches:
                keys = [hashlib.sha256(pixels.data).digest() for _, pixels in batch]
                pixels_by_key = dict(zip(keys, (pixels for _, pixels in batch), strict=True))
                features_per_extractor = [
                    _load_or_compute_features(extractor, cache, pixels_by_key)
                    for extractor, cache in zip(backbone.extractors, caches, strict=True)
                ]
                for (row, pixels), key in zip(batch, keys, strict=True):
                    buffer = b"".join(features[key] for features in features_per_extractor)
                    self.values[row] = np.frombuffer(buffer, "<f4")
                    alignment_image = downscale_for_alignment(to_pil_image(pixels))
                    self._alignment_images[row] = np.asarray(alignment_image)
                    self.ready_mask[row] = True
                yield
        self.is_complete = True

    def _decode_images(
        self, decoder: ImageDecoder, rows: Sequence[int]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the row and the preprocessed pixels of each readable image in `rows`."""
        preprocessing = self.metadata.preprocessing
        entries = [self.entries[row] for row in rows]
        inputs = [
            entry.image_info.get_decode_input(preprocessing, entry.sample) for entry in entries
        ]
        images = decoder.map(make_preprocessing_job(preprocessing), inputs)
        for row, pixels in zip(rows, images, strict=True):
            if not isinstance(pixels, UnreadableImage):
                yield row, np.ascontiguousarray(pixels)


def _load_or_compute_features(
    extractor: FeatureExtractor, cache: DiskCache, pixels_by_key: dict[bytes, np.ndarray]
) -> dict[bytes, bytes]:
    """Return the serialized features by key. Compute and cache those that `cache` lacks."""
    cached_features = {key: cache.get(key) for key in pixels_by_key}
    uncached_images = {
        key: pixels_by_key[key] for key, features in cached_features.items() if features is None
    }
    if uncached_images:
        sum(cache_feature_batches(extractor, uncached_images, cache))  # exhausts the generator
    return {key: features or cache[key] for key, features in cached_features.items()}


def _select_backbone_metadata(
    params: Params, entries: Sequence[SourceImage], plan: DatasetPlan | None, unlabeled_count: int
) -> ModelMetadata:
    """Describe review's backbone. Without a `plan`, all `entries` determine the preprocessing."""
    if plan:
        preprocessing, train_count = plan.load_preprocessing, len(plan.splits["train"].samples)
    else:
        has_files = any(isinstance(entry.sample.image, str) for entry in entries)
        image_infos = [entry.image_info for entry in entries]
        preprocessing, train_count = choose_preprocessing(image_infos, params.data, has_files), 0
    # Review also embeds the unlabeled images. So many need the backbone of a large dataset.
    if unlabeled_count > MAX_IMAGES_AT_FULL_SIZE:
        train_count += unlabeled_count
    dataset = DatasetInfo(resolve_task_name(params.data), (), preprocessing)
    architecture = select_review_architecture(params, dataset, train_count)
    pretrained_config = get_pretrained_config(architecture.name)
    normalization = Normalization(pretrained_config.mean, pretrained_config.std)
    return ModelMetadata(architecture, (), preprocessing, normalization, dataset.task)
