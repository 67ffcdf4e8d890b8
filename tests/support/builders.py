"""Builders of small synthetic datasets and weights, and harnesses for extract and train."""

import copy
import gzip
import io
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from steadfit.core.io import compute_sha256
from steadfit.core.params import DataParams, Params
from steadfit.data.decoding import ImageDecoder
from steadfit.data.extraction import extract_dataset
from steadfit.data.sources import open_source
from steadfit.formats.dataset import SPLITS, Split, load_image_ids
from steadfit.formats.features import FeatureSet
from steadfit.models.normalization import resolve_normalization
from steadfit.models.registry import (
    PinnedCheckpoint,
    PretrainedConfig,
    TransformerShape,
    make_dinov2_taps,
)
from steadfit.models.selection import select_backbone
from steadfit.models.torch_inference import predict_features
from steadfit.runtime.metadata import BackboneMember, FeatureTap
from steadfit.training.checkpoint import CheckpointCallback
from steadfit.training.config.resolve import resolve_training_config
from steadfit.training.config.schema import ResolutionContext
from steadfit.training.results import Callback
from steadfit.training.train import build_model, plan_training, train_model
from tests.support.tiny_backbones import tiny_convnext, tiny_dinov2

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TINY_VIT_NAME = "timm/test_vit"
_TINY_CONVNEXT = BackboneMember(
    f"timm/{tiny_convnext.__name__}",
    parameter_count=1000,
    taps=(
        FeatureTap("stages.2.blocks.0.mlp.act", "mean", 64, weight=0.2),
        FeatureTap("stages.2.blocks.1.mlp.act", "max", 64, weight=0.2),
        FeatureTap("stages.3", "mean", 32, weight=0.6, is_global=True),
    ),
)
_TINY_DINOV2 = BackboneMember(
    f"timm/{tiny_dinov2.__name__}",
    parameter_count=1000,
    taps=(
        FeatureTap("blocks.1.mlp.act", "max", 128, weight=0.35),
        *make_dinov2_taps(128, block_indices=(0, 1, 2)),
    ),
)
TINY_PRESETS = {
    "low": (_TINY_CONVNEXT,),
    "normal": (_TINY_CONVNEXT, _TINY_DINOV2),
    "high": (_TINY_DINOV2,),
}
PRETRAINED_PARAMS = {"model": "timm/test_resnet", "input_size": 32, "max_steps": 3}


def make_band_image(label, seed, size=16, channels=1):
    """Return noise with a brighter horizontal band, whose position encodes `label`."""
    pixels = np.random.default_rng([label, seed]).integers(0, 200, (size, size, channels))
    band_height = size // 4
    pixels[label % 4 * band_height : (label % 4 + 1) * band_height] += 55
    return pixels.astype(np.uint8)


def make_smooth_images(count, seed, size=28):
    """Return low-frequency random images, which are more similar to each other than noise is."""
    thumbnails = np.random.default_rng(seed).integers(0, 240, (count, 6, 6), np.uint8)
    images = [Image.fromarray(thumbnail).resize((size, size)) for thumbnail in thumbnails]
    return np.stack(images)[..., None]


def make_near_duplicate(pixels, variant):
    """Return `pixels` after JPEG compression (`variant` 0), brightening (1) or resampling (2)."""
    image = Image.fromarray(pixels[..., 0])
    if variant == 0:
        image.save(file := io.BytesIO(), "JPEG", quality=75)
        image = Image.open(file)
    elif variant == 1:
        image = image.point(lambda value: value * 1.05)
    else:
        image = image.resize((image.width * 3 // 2,) * 2).resize(image.size)
    return np.asarray(image)[..., None]


def make_shared_background_images(count, seed=0):
    """Return distinct images that each differ from a common background in one 8×8 patch."""
    rng = np.random.default_rng(seed)
    images = np.tile(np.linspace(40, 200, 64), (count, 64, 1))
    for image in images:
        top, left = rng.integers(4, 52, 2)
        patch = rng.integers(-40, 41, (2, 2)).repeat(4, 0).repeat(4, 1)
        image[top : top + 8, left : left + 8] += patch
    return images.astype(np.uint8)[..., None]


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path, **options)
    return path


def write_class_directories(
    root, classes=("cat", "dog"), images_per_class=10, first_seed=0, **image_options
):
    """Write band images as `root/<class>/<label>-<seed>.png`, and return `root`."""
    for label, name in enumerate(classes):
        for seed in range(first_seed, first_seed + images_per_class):
            pixels = make_band_image(label, seed, **image_options)
            save_image(root / name / f"{label}-{seed}.png", pixels)
    return root


def make_labeled_arrays(count, classes=3, first_seed=0, **image_options):
    """Return `count` band images and their labels, which cycle through `classes` values."""
    labels = np.arange(count) % classes
    images = [
        make_band_image(label, seed, **image_options)
        for seed, label in enumerate(labels, first_seed)
    ]
    return np.stack(images), labels


def encode_idx(array):
    """Return `array` as a gzipped IDX file, the format of MNIST."""
    header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
    return gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0)


class PreparedDataset:
    """Runs extract on `source`, and loads the output."""

    def __init__(self, source, output_directory, workers=1, **data_params):
        params = DataParams(source=source, **data_params)
        with open_source(params) as manifest:
            self.result = extract_dataset(manifest, params, output_directory, ImageDecoder(workers))
        self.directory, self.classes = output_directory, self.result.dataset.classes
        self.splits = {name: Split.load(output_directory, name) for name in SPLITS}
        self.split_by_id, self.label_by_id, self.image_by_id = {}, {}, {}
        postprocessor = self.result.label_reader.postprocessor
        for name, split in self.splits.items():
            for row, image_id in enumerate(load_image_ids(output_directory, name)):
                self.split_by_id[image_id] = name
                self.label_by_id[image_id] = postprocessor.format_target(split.labels[row])
                self.image_by_id[image_id] = split.images[row]

    def map_labels(self, transform):
        """Return a copy in which `transform` is applied to each split's array of labels."""
        dataset = copy.copy(self)
        dataset.splits = {
            name: replace(split, labels=transform(split.labels))
            for name, split in self.splits.items()
        }
        return dataset

    def get_fingerprint(self):
        """Return a value that is equal for the same dataset in any source format."""
        splits = self.splits.values()
        return self.classes, [(split.sha256, split.labels.tolist()) for split in splits]


def prepare_band_dataset(directory, count):
    """Prepare `count` 16×16 grayscale images in three classes, which any model can learn."""
    images, labels = make_labeled_arrays(count)
    np.savez(directory / "data.npz", x=images, y=labels)
    return PreparedDataset(directory / "data.npz", directory / "prepared", test_fraction=0.1)


def resolve_test_config(params, dataset, train_image_count, hardware, generated_val_count=0):
    """Resolve the training config as the normalize and train stages do."""
    backbone = select_backbone(params, dataset, train_image_count)
    context = ResolutionContext(dataset, backbone, train_image_count, hardware, generated_val_count)
    return resolve_training_config(params, context)


class TrainingHarness:
    """The train stage in process, with fast default params. It never trains on val.

    A test may replace `config`, `train` or `val` before `fit`. `model` is built even if it is
    frozen, because it substitutes for the embed stage.
    """

    def __init__(self, prepared_dataset, **overrides):
        defaults = {"model": "convnet", "threads": 1, "device": "cpu", "export": []}
        if "max_steps" not in overrides:
            defaults["epochs"] = 2
        params = Params(**defaults | overrides)
        dataset = replace(prepared_dataset.result.dataset, generated_splits=())
        self.train, self.val = prepared_dataset.splits["train"], prepared_dataset.splits["val"]
        backbone = select_backbone(params, dataset, len(self.train))
        normalization = resolve_normalization(params, backbone, self.train.images)
        self.plan = plan_training(
            params, dataset, backbone, normalization, self.train, self.val, {}
        )
        self.config, self.model = self.plan.config, build_model(self.plan)

    def fit(self, *callbacks, resume_state=None):
        """Train the model, set `training_result`, and return self."""
        plan = replace(
            self.plan, config=self.config, metadata=self.model.card, train=self.train, val=self.val
        )
        features = [
            FeatureSet.from_index(split, predict_features(self.model, split.images))
            for split in (self.train, self.val)
            if self.config.pretrained
        ]
        trained = train_model(plan, features, callbacks, resume_state, self.model)
        if plan.is_frozen:
            self.model.card = trained.metadata
            self.model.load_head(trained.weights)
        self.training_result = trained.result
        return self

    def fit_head(self):
        """Run only the linear probe that precedes fine-tuning, and return self."""
        self.config = self.config.probe_config
        return self.fit()

    @property
    def curves(self):
        return self.training_result.curves

    def get_weight_bytes(self):
        state_dict = self.model.state_dict()
        return {name: tensor.cpu().numpy().tobytes() for name, tensor in state_dict.items()}


class CheckpointAtStep(Callback):
    """Saves a checkpoint only after `step`, to simulate a run that was killed there."""

    def __init__(self, step, directory):
        self.step = step
        self.checkpoint = CheckpointCallback(directory, 0)

    def on_step_end(self, state):
        if state["done"] == self.step:
            self.checkpoint.on_step_end(state)


def make_feature_set(features, labels=None, group_ids=None):
    """Return a `FeatureSet`. By default the labels alternate, and each row is a separate group."""
    keys = np.arange(len(features) if labels is None else len(labels))
    labels = keys % 2 if labels is None else np.array(labels)
    group_ids = keys if group_ids is None else np.array(group_ids)
    return FeatureSet(labels, labels, keys, group_ids, np.asarray(features, np.float32))


def _write_random_weights(model_name, path, max_magnitude):
    path.parent.mkdir(parents=True, exist_ok=True)
    state_dict = timm.create_model(model_name.removeprefix("timm/")).state_dict()
    rng = np.random.default_rng(0)  # unlike torch's, its output is the same on any machine
    for name, tensor in state_dict.items():
        values = rng.integers(-64, 65, tensor.shape) / 64 * max_magnitude
        is_scale = tensor.ndim == 1 and not name.endswith("bias")
        tensor.copy_(torch.tensor(values + is_scale))
    safetensors.torch.save_file(state_dict, path)
    pretrained_config = PretrainedConfig((0.5,) * 3, (0.5,) * 3, 64, True)
    return PinnedCheckpoint("0" * 40, compute_sha256(path), "MIT", pretrained_config)


def write_tiny_vit_weights(directory):
    """Write random weights for a tiny substitute for a named DINOv2, and return its checkpoint."""
    checkpoint = _write_random_weights(TINY_VIT_NAME, directory / "any name.safetensors", 1 / 32)
    return checkpoint._replace(transformer=TransformerShape(patch_size=16, depth=6, width=64))


def write_tiny_preset_weights(directory):
    """Write random weights for the members of TINY_PRESETS, and return the checkpoints by name."""
    checkpoints = {
        member.name: _write_random_weights(member.name, directory / f"{index}.safetensors", 1 / 8)
        for index, member in enumerate(TINY_PRESETS["normal"])
    }
    convnext = checkpoints[_TINY_CONVNEXT.name]
    variable_size_config = convnext.pretrained_config._replace(fixed_input_size=False)
    checkpoints[_TINY_CONVNEXT.name] = convnext._replace(pretrained_config=variable_size_config)
    return checkpoints
