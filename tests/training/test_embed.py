"""Feature extraction and the feature cache, in one process."""

import itertools
import os
import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch

from steadfit.core import io
from steadfit.core.cache import DiskCache, open_cache
from steadfit.core.device import select_hardware
from steadfit.core.params import Params
from steadfit.formats.features import load_features
from steadfit.models.backbones.concat import TappedNetwork
from steadfit.models.features import torch_extractor
from steadfit.models.features.extractor import make_probe_image
from steadfit.models.features.loading import load_backbone
from steadfit.models.registry import PINNED_CHECKPOINTS
from steadfit.models.serialization import build_pretrained_model
from steadfit.models.weights import WeightsSource
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization, make_quarter_taps
from steadfit.training.embed import embed_splits
from tests.support.builders import TINY_VIT_NAME, make_labeled_arrays, write_tiny_vit_weights

TAPS = make_quarter_taps({}, depth=6, width=64)
ARCHITECTURE = Architecture(TINY_VIT_NAME, input_size=(32, 48), network_taps=TAPS)
NORMALIZATION = Normalization((0.5,), (0.5,))
IMAGES = make_labeled_arrays(50)[0]


@pytest.fixture(autouse=True)
def weights_directory(tmp_path, monkeypatch):
    checkpoint = write_tiny_vit_weights(tmp_path / "weights/nested")
    monkeypatch.setitem(PINNED_CHECKPOINTS, TINY_VIT_NAME, checkpoint)
    return tmp_path / "weights"


@pytest.fixture
def extracted_images(monkeypatch):
    """A list of the backbone's inputs. Beyond its `limit`, extraction raises KeyboardInterrupt."""

    class ImageLog(list):
        limit = np.inf

    def create_recording_function(model, portable):
        extract_features = create_original_function(model, portable)

        def record_and_extract(image):
            if np.array_equal(image, make_probe_image(model.card)):
                return extract_features(image)
            if len(image_log) >= image_log.limit:
                raise KeyboardInterrupt
            image_log.append(image)
            return extract_features(image)

        return record_and_extract

    image_log, create_original_function = ImageLog(), torch_extractor.create_cpu_extract_function
    monkeypatch.setattr(torch_extractor, "create_cpu_extract_function", create_recording_function)
    return image_log


@pytest.fixture
def gpu_batch_shapes(monkeypatch):
    """Run the GPU's batched extraction on the CPU, 8 images at a time, and list the shapes."""

    def create_gpu_function(model, _):
        model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
        return create_original_function(model, SimpleNamespace(device="cuda"))

    shapes, create_original_function = [], torch_extractor._create_extract_batches_function
    monkeypatch.setattr(torch_extractor, "MAX_BATCH_PIXELS", 8 * 32 * 48)
    monkeypatch.setattr(torch_extractor, "_create_extract_batches_function", create_gpu_function)
    return shapes


@pytest.fixture
def embed_images(tmp_path, weights_directory):
    """A function that runs `embed_splits` on an array of images, and returns the features."""
    call_indices = itertools.count()

    def embed_images(
        images,
        cache_name="cache",
        architecture=ARCHITECTURE,
        normalization=NORMALIZATION,
        threads=1,
    ):
        (directory := tmp_path / str(next(call_indices))).mkdir()
        np.save(split_path := directory / "train.npy", images)
        params = Params(device="cpu", threads=threads, weights_folder=weights_directory)
        metadata = ModelMetadata(architecture, (), Preprocessing(*images.shape[1:]), normalization)
        weights_source = WeightsSource(weights_directory)
        backbone = load_backbone(metadata, select_hardware(params), weights_source)
        embed_splits(backbone, [split_path], directory / "out", tmp_path / cache_name)
        return np.load(directory / "out/train.npy")

    return embed_images


def build_model(weights_directory):
    metadata = ModelMetadata(ARCHITECTURE, (), Preprocessing(16, 16, 1), NORMALIZATION)
    return build_pretrained_model(metadata, WeightsSource(weights_directory)).eval()


def test_features_are_class_token_and_patch_mean_of_four_blocks(embed_images, weights_directory):
    model, outputs = build_model(weights_directory), []
    untapped = replace(model.card, architecture=replace(ARCHITECTURE, network_taps=()))
    network = build_pretrained_model(untapped, WeightsSource(weights_directory)).body.eval()
    for block in network.blocks:
        block.register_forward_hook(lambda _, __, tokens: outputs.append(network.norm(tokens)))
    pixels = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255
    network.forward_features(model.preprocess_pixels(pixels))
    assert len(outputs) == 6
    expected = []
    for block_index in (1, 2, 4, 5):
        expected += [outputs[block_index][:, 0], outputs[block_index][:, 1:].mean(1)]
    np.testing.assert_allclose(embed_images(IMAGES), torch.cat(expected, 1).detach(), atol=1e-4)


def test_only_uncached_images_are_extracted_with_identical_bytes(embed_images, extracted_images):
    embed_images(IMAGES[:43], threads=2)
    extracted_images.clear()
    shuffled_images = IMAGES[[*np.random.default_rng(0).permutation(50), 49]]
    features = embed_images(shuffled_images, threads=2)
    assert len(extracted_images) == 7
    assert features.tobytes() == embed_images(shuffled_images, cache_name="empty").tobytes()


def test_interrupted_run_resumes_and_corrupt_entry_is_recomputed(
    embed_images, extracted_images, tmp_path
):
    extracted_images.limit = 40
    with pytest.raises(KeyboardInterrupt):
        embed_images(IMAGES)
    [path] = (tmp_path / "cache").iterdir()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE kept SET content = zeroblob(length(content)) WHERE rowid = 1")
    extracted_images.limit = np.inf
    extracted_images.clear()
    features = embed_images(IMAGES)
    assert len(extracted_images) == 50 - 32 + 1
    assert features.tobytes() == embed_images(IMAGES, cache_name="empty").tobytes()


@pytest.mark.parametrize("offset", [0, 100, 32_768, 65_536, 60_000])
def test_corrupt_cache_file_is_rebuilt(embed_images, tmp_path, offset):
    expected = embed_images(IMAGES)
    [path] = (tmp_path / "cache").iterdir()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 3000)
    assert embed_images(IMAGES).tobytes() == expected.tobytes()


def test_code_change_invalidates_cache_only_if_features_change(
    embed_images, extracted_images, monkeypatch
):
    embed_images(IMAGES[:2])
    monkeypatch.setattr(io, "compute_tree_sha256", lambda _: "as after an edit to a comment")
    embed_images(IMAGES[:2])
    assert len(extracted_images) == 2
    original_forward = TappedNetwork.forward
    monkeypatch.setattr(
        TappedNetwork, "forward", lambda self, inputs: 2 * original_forward(self, inputs)
    )
    embed_images(IMAGES[:2])
    assert len(extracted_images) == 4


def test_least_recently_used_cache_file_is_evicted(tmp_path):
    for timestamp, cache_key in enumerate("abacdefag"):
        with open_cache(tmp_path / "cache", cache_key, max_files=6):
            pass
        os.utime(tmp_path / f"cache/{cache_key}.sqlite", (timestamp, timestamp))
    assert {path.stem for path in (tmp_path / "cache").iterdir()} == set("acdefg")


def test_cache_key_includes_normalization_tta_and_image_shape(embed_images, extracted_images):
    embed_images(IMAGES[:2])
    embed_images(IMAGES[:2], normalization=Normalization((0.4,), (0.5,)))
    embed_images(IMAGES[:2], architecture=replace(ARCHITECTURE, tta="mirror"))
    embed_images(IMAGES[:2].reshape(2, 8, 32, 1))
    assert len(extracted_images) == 8


@pytest.mark.parametrize(
    ("transform", "expected_reason"),
    [
        (lambda rows: rows.cummax(1).values, "the ONNX export failed: .*cummax"),
        (lambda rows: rows + torch.jit.is_tracing(), "the ONNX export failed"),
        (lambda rows: rows.double().erf().float(), "the ONNX export failed: .*Erf"),
        (
            lambda rows: rows + float(torch.jit.is_tracing()),
            "its features in onnxruntime differ by 1",
        ),
    ],
    ids=["unsupported_operator", "jit_pass", "onnxruntime", "mismatch"],
)
def test_fallback_to_torch_prints_its_reason(weights_directory, capsys, transform, expected_reason):
    model = build_model(weights_directory)
    model.body.register_forward_hook(lambda _, __, rows: transform(rows))
    extract_features = torch_extractor.create_cpu_extract_function(model)
    assert re.match(f"torch runs {TINY_VIT_NAME}, .*{expected_reason}", capsys.readouterr().out)
    expected = model(torch.tensor(IMAGES[:1]))[0].detach()
    np.testing.assert_allclose(extract_features(IMAGES[0]), expected, atol=1e-5)


def test_error_outside_the_exporter_and_onnxruntime_is_raised(weights_directory, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("a bug")

    monkeypatch.setattr(torch_extractor, "create_onnx_session", raise_error)
    with pytest.raises(RuntimeError, match="a bug"):
        torch_extractor.create_cpu_extract_function(build_model(weights_directory))


def test_gpu_batches_have_fixed_shape_and_features_are_batch_invariant(
    embed_images, weights_directory, gpu_batch_shapes
):
    features = embed_images(IMAGES)
    with torch.no_grad():
        expected = build_model(weights_directory)(torch.tensor(IMAGES))
    np.testing.assert_allclose(features, expected, atol=1e-4)
    for rows in ([49], np.random.default_rng(0).permutation(50)[:19]):
        subset_features = embed_images(IMAGES[rows], cache_name=f"subset of {len(rows)}")
        assert subset_features.tobytes() == features[rows].tobytes()
    assert set(gpu_batch_shapes) == {(8, 16, 16, 1)}


@pytest.mark.usefixtures("gpu_batch_shapes")
def test_interrupted_batched_run_resumes(embed_images, monkeypatch, capsys):
    def interrupt_fourth_add(cache, features):
        if next(call_indices) == 3:
            raise KeyboardInterrupt
        original_add(cache, features)

    call_indices, original_add = itertools.count(), DiskCache.add
    monkeypatch.setattr(DiskCache, "add", interrupt_fourth_add)
    with pytest.raises(KeyboardInterrupt):
        embed_images(IMAGES)
    features = embed_images(IMAGES)
    assert "26 of 50 images are new" in capsys.readouterr().out
    assert features.tobytes() == embed_images(IMAGES, cache_name="empty").tobytes()


def test_next_batch_is_launched_before_current_batch_is_yielded(weights_directory):
    model, forward_calls = build_model(weights_directory), []
    model.register_forward_pre_hook(lambda *_: forward_calls.append(True))
    counts_at_yield = [
        (len(features), len(forward_calls))
        for features in torch_extractor.extract_padded_batches(model, 20, IMAGES)
    ]
    assert counts_at_yield == [(20, 2), (20, 3), (10, 3)]


def test_batch_size_is_one_if_output_depends_on_index_in_batch(weights_directory):
    model = build_model(weights_directory)
    model.register_forward_hook(lambda _, __, rows: rows + 1e-6 * torch.arange(len(rows))[:, None])
    assert torch_extractor.choose_gpu_batch_size(model, IMAGES[0]) == 1


def test_features_of_other_images_or_weights_are_rejected(
    prepared_dataset, tmp_path, weights_directory
):
    params = Params(device="cpu", threads=1, weights_folder=weights_directory)
    val, metadata = prepared_dataset.splits["val"], build_model(weights_directory).card
    backbone = load_backbone(metadata, select_hardware(params), WeightsSource(weights_directory))
    embed_splits(backbone, [prepared_dataset.directory / "val.npy"], tmp_path, tmp_path)
    assert len(load_features(tmp_path, val, metadata.backbone_key).features) == len(val)
    for split, backbone_key in (
        (replace(val, sha256="0"), metadata.backbone_key),
        (val, replace(metadata, pretrained_sha256="0").backbone_key),
    ):
        with pytest.raises(SteadfitError, match="other images, or other weights"):
            load_features(tmp_path, split, backbone_key)


def test_only_pinned_weights_are_accepted_from_directory_or_hub(weights_directory, monkeypatch):
    [path], requested_revisions = weights_directory.rglob("*.safetensors"), []

    def download_fake_file(*_, revision):
        requested_revisions.append(revision)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_fake_file)
    hub_source, directory_source = WeightsSource(), WeightsSource(weights_directory)
    for source in (hub_source, directory_source, WeightsSource(path)):
        assert source.fetch_file(TINY_VIT_NAME) == path
    assert requested_revisions == [PINNED_CHECKPOINTS[TINY_VIT_NAME].revision]

    path.write_bytes(path.read_bytes()[:-1] + b"x")
    for location in (None, weights_directory, weights_directory / "missing"):
        with pytest.raises(SteadfitError, match="SHA-256"):
            WeightsSource(location).fetch_file(TINY_VIT_NAME)
    with pytest.raises(SteadfitError, match="weights_folder supports only"):
        directory_source.fetch_file("timm/resnet18")
