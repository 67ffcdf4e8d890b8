"""The directly built ONNX backbones, compared with timm's networks on the same weights."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import steadfit
from steadfit.formats.dataset import select_rows
from steadfit.models import int8
from steadfit.models.cam import compute_cam
from steadfit.models.export import export_onnx
from steadfit.models.frozen import attach_backbone_hash, save_backbone_artifact, save_frozen_model
from steadfit.models.head import LinearHead
from steadfit.models.hirescam import compute_heatmap
from steadfit.models.loading import FrozenModel
from steadfit.models.onnx import layers
from steadfit.models.onnx.backbone import build_member_graph
from steadfit.models.ood import fit_ood_detector
from steadfit.models.serialization import build_pretrained_model
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import (
    Architecture,
    BackboneMember,
    FeatureTap,
    ModelMetadata,
    Normalization,
)
from steadfit.runtime.onnx_session import create_onnx_session
from tests.support.builders import TINY_PRESETS, make_feature_set, make_labeled_arrays

MEMBERS = TINY_PRESETS["normal"]
IMAGES = make_labeled_arrays(40, size=48, channels=3)[0]


def make_metadata(members, shape=(48, 48, 3), input_size=(56, 70), **overrides):
    architecture = Architecture("auto/normal", input_size=input_size, members=members)
    normalization = Normalization((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
    metadata = ModelMetadata(architecture, (), Preprocessing(*shape), normalization)
    return replace(metadata, **overrides)


@pytest.fixture
def create_int8_model(tiny_weights, tmp_path):
    """Return a function that saves an int8 model, and returns it with the features of IMAGES."""

    def create_model(task="class", classes=("a", "b", "c"), target_scale=(0, 1)):
        metadata = make_metadata(
            MEMBERS, task=task, classes=classes, target_scale=target_scale, frozen_backbone=True
        )
        metadata = replace(metadata, architecture=replace(metadata.architecture, int8=True))
        members = [int8.quantize_member(metadata, member, tiny_weights) for member in MEMBERS]
        save_backbone_artifact(tmp_path, int8.build_int8_artifact(metadata, members))
        features = np.array(
            [
                np.concatenate([member.extract_features(image) for member in members])
                for image in IMAGES
            ]
        )
        rng = np.random.default_rng(0)
        weight = rng.normal(0, 0.1, (len(classes), features.shape[1])).astype(np.float32)
        head = LinearHead(weight, -weight @ features.mean(0))
        model_path = tmp_path / "model.safetensors"
        save_frozen_model(model_path, attach_backbone_hash(metadata, tmp_path), head)
        return FrozenModel(model_path), features

    return create_model


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
@pytest.mark.parametrize(
    ("shape", "input_size"), [((70, 70, 3), None), ((30, 50, 1), (42, 98)), ((90, 90, 3), (61, 61))]
)
def test_graph_matches_timm_in_float32_and_approximates_it_in_int8(
    tiny_weights, member, shape, input_size
):
    metadata = make_metadata((member,), shape, input_size)
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with torch.no_grad():
        model = build_pretrained_model(metadata, tiny_weights).eval()
        [expected] = model(torch.tensor(image[None])).numpy()

    tensors = safetensors.numpy.load_file(tiny_weights.fetch_file(member.name))
    graph = build_member_graph(metadata, member, tensors, int8=False)
    float_features = graph.evaluate_output({"pixels": image}, graph.nodes[-1].output[0])
    np.testing.assert_allclose(float_features, expected, atol=1e-4)
    int8_features = int8.quantize_member(metadata, member, tiny_weights).extract_features(image)
    assert 0 < np.linalg.norm(int8_features - expected) < 0.05 * np.linalg.norm(expected)


def test_quantization_that_distorts_features_is_rejected(tiny_weights, monkeypatch):
    monkeypatch.setattr(layers, "_MAX_QUANTIZED_WEIGHT", 0.55)
    with pytest.raises(SteadfitError, match="precision=float32"):
        int8.quantize_member(make_metadata(MEMBERS), MEMBERS[1], tiny_weights)


@pytest.mark.parametrize(
    ("task", "classes", "target_scale", "calibration", "activation"),
    [
        ("class", ("a", "b", "c"), (0, 1), {"temperature": 2}, lambda x: (x / 2).softmax(1)),
        (
            "tags",
            ("a", "b"),
            (0, 1),
            {"temperature": [2, 4], "bias": [1, -1]},
            lambda x: (x / torch.tensor([2, 4]) + torch.tensor([1, -1])).sigmoid(),
        ),
        ("number", ("value",), (5, 2), {}, lambda x: x),
        ("number", ("value",), (1.7e9, 2), {}, lambda x: x),
    ],
)
def test_embed_load_model_and_onnx_export_agree_for_any_batch(
    create_int8_model, task, classes, target_scale, calibration, activation
):
    model, features = create_int8_model(task, classes, target_scale)
    logits = torch.tensor(model.apply_head(features))
    with torch.no_grad():
        loaded = steadfit.load_model(model.path)
        assert loaded.body(torch.tensor(IMAGES)).numpy().tobytes() == features.tobytes()
        np.testing.assert_allclose(loaded(torch.tensor(IMAGES)), logits, atol=1e-3, rtol=0)

    noise = np.random.default_rng(0).normal(0, 0.01, (20, 1))
    train = make_feature_set(features[:30:3].repeat(2, 0) + noise)
    detector = fit_ood_detector(model.metadata, train, select_rows(train, slice(0)))
    median_score = np.median(detector.compute_ood_scores(features)).astype(np.float32)
    detector = detector._replace(threshold=np.array(median_score))
    content, _ = export_onnx(model, calibration, IMAGES, detector)
    session = create_onnx_session(content)
    for rows in (slice(None), slice(7, 8), slice(30, 3, -2)):
        outputs, is_ood = session.run(None, {"image": np.array(IMAGES[rows])})
        np.testing.assert_allclose(outputs, activation(logits).numpy()[rows], atol=1e-3, rtol=0)
        assert is_ood.tolist() == detector.is_ood(features)[rows].tolist()


def test_mismatched_backbone_file_is_rebuilt_from_pretrained_weights(
    create_int8_model, tiny_weights, monkeypatch
):
    model, features = create_int8_model()
    (model.path.parent / "body.onnx").write_bytes(b"another run's")
    monkeypatch.setattr(int8, "WeightsSource", lambda: tiny_weights)
    assert np.array_equal(steadfit.load_model(model.path).body(torch.tensor(IMAGES)), features)
    monkeypatch.setattr(layers, "_MAX_QUANTIZED_WEIGHT", 62)
    with pytest.raises(SteadfitError, match=r"needs the models/body\.onnx"):
        steadfit.load_model(model.path)


def test_int8_heatmap_matches_float32(create_int8_model, tiny_weights):
    model, _ = create_int8_model()
    float_metadata = make_metadata(MEMBERS, classes=model.metadata.classes)
    float_model = build_pretrained_model(float_metadata, tiny_weights).eval()
    float_model.load_head(model.head)
    for image in IMAGES[:3]:
        heatmap = model.compute_heatmap(image, 1)
        assert (heatmap.shape, heatmap.max()) == ((4, 5), 1)
        np.testing.assert_allclose(heatmap, compute_heatmap(float_model, image, 1), atol=0.15)


@pytest.mark.parametrize("pooling", ["class", "mean", "spread", "max"])
def test_cam_peaks_on_the_patch_that_supports_the_class(pooling):
    taps = FeatureTap("a", pooling, 2, weight=1), FeatureTap("b", "mean", 1, weight=1)
    metadata = make_metadata((BackboneMember("any", 0, taps),))
    feature_map = np.zeros((4, 6, 2), np.float32)
    feature_map[1, 4, 0] = feature_map[3, 0, 1] = 1
    weight = np.float32([[3, 2, 0], [1, 5, 0]])
    for output_index, expected_patch in enumerate([(1, 4), (3, 0)]):
        heatmap = compute_cam(metadata, [feature_map, np.ones((2, 3, 1))], weight, output_index)
        assert np.argwhere(heatmap > 0.5).tolist() == [list(expected_patch)]
