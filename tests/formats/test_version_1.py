"""Files stored by the first release still load, with the same results.

Commit 149f6bc wrote version-1/ from class directories of 8×8 images, with one class duplicated.
answers.json holds that commit's logits for the first three val images.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import special

import steadfit
from custom.example import small_net
from steadfit.core.params import Params
from steadfit.formats.dataset import DatasetInfo, Split
from steadfit.formats.model import read_model_metadata
from steadfit.models.export import export_onnx
from steadfit.models.serialization import save_model
from steadfit.models.torch_inference import TorchModel
from steadfit.project.recipes import read_recipe
from steadfit.runtime.metadata import METADATA_KEY, ModelMetadata
from tests.support.builders import REPOSITORY_ROOT, TrainingHarness

FIXTURES = Path(__file__).with_name("version-1")
EXPECTED = json.loads((FIXTURES / "answers.json").read_text())
IMAGES = np.load(FIXTURES / "prepared/val.npy")[:3]


@pytest.mark.parametrize("name", EXPECTED)
def test_safetensors_model_gives_the_recorded_logits_and_can_be_saved_and_exported(tmp_path, name):
    factory = small_net if name == "custom" else None
    original_path, saved_path = FIXTURES / f"{name}.safetensors", tmp_path / "saved"
    save_model(saved_path, steadfit.load_model(original_path, factory=factory))
    for path in (original_path, saved_path):
        model = steadfit.load_model(path, factory=factory)
        logits = model(torch.tensor(IMAGES)).detach()
        np.testing.assert_allclose(logits, EXPECTED[name]["logits"], atol=1e-4)
    assert export_onnx(TorchModel(model), {"temperature": 1.0}, IMAGES)[1] < 1e-4


@pytest.mark.parametrize("name", ["convnet", "timm"])
def test_onnx_model_gives_the_recorded_probabilities(name):
    predictor = steadfit.Predictor(FIXTURES / f"{name}.onnx")
    scaled_logits = np.divide(EXPECTED[name]["logits"], EXPECTED[name]["temperature"])
    for images in (IMAGES, IMAGES / 255, IMAGES.astype("u2") * 257):
        probabilities = [prediction.probabilities for prediction in predictor.predict_many(images)]
        np.testing.assert_allclose(probabilities, special.softmax(scaled_logits, 1), atol=1e-4)
    assert predictor.card == read_model_metadata(FIXTURES / f"{name}.safetensors")
    with pytest.raises(steadfit.SteadfitError, match="another scale"):
        predictor.predict(IMAGES[0].astype("u2") * 16)


def test_corrupt_onnx_model_without_checksum_raises_instead_of_returning_nan(tmp_path):
    weights = safetensors.torch.load_file(FIXTURES / "convnet.safetensors")
    bias_bytes = weights["5.bias"].numpy().tobytes()
    content = (FIXTURES / "convnet.onnx").read_bytes()
    (tmp_path / "model.onnx").write_bytes(content.replace(bias_bytes, b"\xff" * len(bias_bytes)))
    with pytest.raises(steadfit.SteadfitError, match="corrupt"):
        steadfit.Predictor(tmp_path / "model.onnx").predict(IMAGES[0])


def test_12_bit_model_keeps_its_intensity_window():
    with safetensors.safe_open(FIXTURES / "mlp.safetensors", "numpy") as file:
        metadata_json = file.metadata()[METADATA_KEY].replace("65535", "4095")
    preprocessing = ModelMetadata.from_json(metadata_json, FIXTURES).preprocessing
    assert preprocessing.load(np.full((8, 8), 819, np.uint16)).max() == 51


def test_prepared_data_and_outcomes_work_with_train_evaluate_and_compare(project):
    dataset = DatasetInfo.load(FIXTURES / "prepared")
    assert replace(dataset, preprocessing=None) == DatasetInfo("class", tuple("abc"), None)
    assert set(Split.load(FIXTURES / "prepared", "train").strata) == {0, 1, 2}
    shutil.rmtree(project.root / "data/prepared")
    shutil.copytree(FIXTURES / "prepared", project.root / "data/prepared")
    shutil.copyfile(FIXTURES / "mlp.safetensors", project.root / "models/model.safetensors")
    project.run_stage("evaluate")
    metrics = project.read_json("metrics/evaluate.json")
    assert metrics["val"]["accuracy"] == EXPECTED["mlp"]["val_accuracy"]
    assert "epoch 2/2" in project.run_stage("train")

    # Compare version 1 outcomes in git history with current outcomes on the same data.
    current_outcomes = project.read_bytes("reports/outcomes.json")
    shutil.copyfile(FIXTURES / "timm.outcomes.json", project.root / "metrics/outcomes.json")
    project.commit_all()
    (project.root / "metrics/outcomes.json").write_bytes(current_outcomes)
    project.commit_all()
    comparison = json.loads(project.run_command("steadfit", "compare", "HEAD~", "HEAD", "--json"))
    expected = [EXPECTED[name]["val_accuracy"] for name in ("timm", "mlp")]
    assert [comparison[key]["accuracy"] for key in "ab"] == expected
    assert "count once" in " ".join(comparison["notes"])


def test_recipe_with_every_key_trains_the_same_weights_as_the_current_recipe(prepared_dataset):
    old_recipe = read_recipe(FIXTURES, "tutorial-cnn")
    current_recipe = read_recipe(REPOSITORY_ROOT / "recipes", "tutorial-cnn")
    assert Params(**old_recipe) != Params(**current_recipe)
    old_weights, current_weights = (
        TrainingHarness(prepared_dataset, **recipe | {"epochs": 1}).fit().get_weight_bytes()
        for recipe in (old_recipe, current_recipe)
    )
    assert old_weights == current_weights


def test_error_for_intact_non_onnx_file_does_not_suggest_deleting_it():
    with pytest.raises(steadfit.SteadfitError, match="not an ONNX file") as error:
        steadfit.Predictor(FIXTURES / "convnet.safetensors")
    assert "Delete" not in str(error.value)
