"""Files stored by the second release still load, with the same results.

Commit 0d63d29 wrote version-2/ from 36 images of 8×8. The backbone of `frozen` is a tiny ResNet
with random weights, and prepared/ and features/ belong to that model. answers.json holds that
commit's predictions for images.npy and large.jpg, and its val metrics.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import steadfit
from steadfit.evaluation.compare.comparison import compare_run_groups
from steadfit.formats.features import load_splits
from steadfit.formats.outcomes import RunPredictions
from steadfit.models.loading import FrozenModel
from steadfit.models.torch_inference import predict_logits

FIXTURES = Path(__file__).with_name("version-2")
EXPECTED = json.loads((FIXTURES / "answers.json").read_text())
IMAGES = np.load(FIXTURES / "images.npy")


@pytest.mark.parametrize("name", EXPECTED)
def test_safetensors_and_onnx_models_give_the_recorded_predictions(name):
    model = steadfit.load_model(FIXTURES / f"{name}.safetensors")
    logits = model(torch.tensor(IMAGES)).detach()
    np.testing.assert_allclose(logits, EXPECTED[name]["logits"], atol=1e-3)

    predictor = steadfit.Predictor(FIXTURES / f"{name}.onnx")
    predictions = predictor.predict_many([*IMAGES, FIXTURES / "large.jpg"])
    for actual, expected in zip(predictions, EXPECTED[name]["answers"], strict=True):
        np.testing.assert_allclose(actual.outputs, expected["outputs"], atol=1e-4)
        assert actual.unfamiliar == expected["unfamiliar"]
        assert actual.low == pytest.approx(expected["low"], abs=1e-4)
        assert actual.value is not None or actual.label == expected["label"]


def test_prepared_data_and_features_match_their_model():
    model = steadfit.load_model(FIXTURES / "frozen.safetensors")
    _, val, _ = load_splits(FIXTURES / "prepared", FIXTURES / "features")
    frozen_model = FrozenModel(FIXTURES / "frozen.safetensors")
    logits = frozen_model.predict_split(val, FIXTURES / "features").logits
    np.testing.assert_allclose(logits, predict_logits(model, val.images), atol=1e-2)
    accuracy = (logits.argmax(1) == val.labels).mean()
    assert accuracy == pytest.approx(EXPECTED["frozen"]["val"]["accuracy"], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected_split"), [("frozen", "crossval"), ("tags", "val"), ("number", "val")]
)
def test_outcomes_keep_their_selection_split(name, expected_split):
    outcomes = RunPredictions.from_json((FIXTURES / f"{name}.outcomes.json").read_bytes(), name)
    assert compare_run_groups(("a", "b"), [outcomes], [outcomes], "auto").split == expected_split
    assert ("lr" in outcomes.params) == (name != "frozen")
    comparison = compare_run_groups(("a", "b"), [outcomes], [outcomes], "val")
    if name != "tags":  # the recorded multilabel metrics have no per-image F1
        expected_score = EXPECTED[name]["val"][comparison.metric.name]
        assert comparison.a.score == pytest.approx(expected_score, 1e-5)
