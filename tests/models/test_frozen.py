"""Frozen models, which are built from embed's output and a NumPy head, in either precision."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import steadfit
from steadfit.core.device import select_hardware
from steadfit.core.io import read_json, write_json
from steadfit.core.params import Params
from steadfit.evaluation import evaluate
from steadfit.evaluation.evaluate import evaluate_model
from steadfit.formats.arrays import load_arrays, save_arrays
from steadfit.models.classifier import count_parameters
from steadfit.models.export import export_model
from steadfit.models.features.loading import load_backbone
from steadfit.models.frozen import attach_backbone_hash, save_backbone_artifact, save_frozen_model
from steadfit.models.head import LinearHead
from steadfit.models.loading import load_trained_model
from steadfit.models.selection import BackboneSpec
from steadfit.models.weights import WeightsSource
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization
from steadfit.runtime.migrations import to_stored_record
from steadfit.training.embed import embed_dataset
from tests.support.builders import TINY_PRESETS, make_labeled_arrays, prepare_band_dataset

IMAGES = make_labeled_arrays(4)[0]
PARAMS = Params(device="cpu", threads=1)
PRESET = Architecture("auto/normal", input_size=(42, 42), members=TINY_PRESETS["normal"])
ARCHITECTURES = {
    "int8": replace(PRESET, int8=True),
    "float32": PRESET,
    "batch_norm_with_tta": Architecture("timm/test_resnet", input_size=(32, 32), tta="mirror"),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_saved_model_loads_in_torch_and_matches_head_on_embedded_features(
    name, tiny_weights, tmp_path, request
):
    architecture, weights = ARCHITECTURES[name], tiny_weights
    if not architecture.members:
        request.getfixturevalue("random_library_weights")
        weights = WeightsSource()
    metadata = ModelMetadata(
        architecture, (), Preprocessing(16, 16, 1), Normalization((0.5,), (0.5,))
    )
    backbone = load_backbone(metadata, select_hardware(PARAMS), weights)
    save_backbone_artifact(tmp_path, backbone.artifact)
    features = np.hstack(
        [np.array(next(extractor.extract_batches(IMAGES))) for extractor in backbone.extractors]
    )

    metadata = attach_backbone_hash(metadata, tmp_path)
    assert metadata.backbone_key == backbone.metadata.backbone_key
    metadata = replace(metadata, classes=("a", "b", "c"), frozen_backbone=True)
    # Transposed, since a solver may return a column-major array.
    weight = np.random.default_rng(0).normal(size=(features.shape[1], 3)).astype(np.float32).T
    head = LinearHead(weight, np.float32([1, 2, 3]))
    parameter_count = save_frozen_model(path := tmp_path / "model.safetensors", metadata, head)

    (tmp_path / "body.safetensors").unlink()
    model = steadfit.load_model(path)
    with torch.no_grad():
        logits = model(torch.tensor(IMAGES))
    np.testing.assert_allclose(logits, head.compute_outputs(features), atol=1e-3)
    graph_parameter_count = 2000 if architecture.int8 else 0
    assert parameter_count == count_parameters(model) + graph_parameter_count


@pytest.mark.parametrize("name", ["int8", "float32"])
def test_evaluate_loads_the_backbone_only_for_heatmaps_and_export_matches_it(
    name, tiny_weights, tmp_path, monkeypatch
):
    (tmp_path / "data").mkdir()
    dataset = prepare_band_dataset(tmp_path / "data", 60)
    architecture = replace(ARCHITECTURES[name], members=TINY_PRESETS["low"])
    normalization, models_directory = Normalization((0.5,), (0.5,)), tmp_path / "models"
    write_json(models_directory / "body.json", to_stored_record(BackboneSpec(architecture, True)))
    write_json(tmp_path / "metrics/normalize.json", to_stored_record(normalization))
    embed_dataset(PARAMS.model_copy(update={"weights_folder": tiny_weights.directory}), tmp_path)

    preprocessing = dataset.result.dataset.preprocessing
    metadata = ModelMetadata(
        architecture, dataset.classes, preprocessing, normalization, frozen_backbone=True
    )
    # A random head, which makes errors for the heatmaps.
    weight = np.random.default_rng(0).normal(0, 0.1, (3, 160)).astype(np.float32)
    head = LinearHead(weight, -weight @ np.load(models_directory / "features/train.npy").mean(0))
    model_path = models_directory / "model.safetensors"
    save_frozen_model(model_path, attach_backbone_hash(metadata, models_directory), head)
    save_arrays(models_directory / "crossval.npz", {})

    # A frozen model must not use the device, which this machine may not have.
    model = load_trained_model(model_path, Params(device="cuda"))
    model.predict_split(dataset.splits["val"], models_directory / "features")
    assert "_network" not in vars(model)
    monkeypatch.setattr(evaluate, "write_plots", lambda *_: None)  # slow, and needs train's curves
    evaluate_model(model, PARAMS, tmp_path)
    heatmaps = read_json(tmp_path / "reports/heat.json")
    assert heatmaps and all(heatmaps)

    export_model(model, tmp_path)
    predictor = steadfit.Predictor(models_directory / "model.onnx")
    predictions = predictor.predict_many(list(dataset.splits["val"].images))
    expected = load_arrays(tmp_path / "reports/logits.npz")["val"].argmax(1)
    assert [prediction.outputs.argmax() for prediction in predictions] == expected.tolist()
