"""`steadfit predict`, `steadfit score` and `Predictor`, with a trained project's model."""

import json
import re
import shutil

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from PIL import Image

import steadfit
from steadfit.core.io import write_bytes
from steadfit.models.classifier import Classifier
from steadfit.models.export import export_onnx
from steadfit.models.torch_inference import TorchModel
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization
from tests.support.builders import (
    REPOSITORY_ROOT,
    make_band_image,
    make_labeled_arrays,
    save_image,
    write_class_directories,
)
from tests.support.projects import Project


@pytest.fixture
def standalone(trained_project, tmp_path):
    """A directory outside any project that contains only the ONNX file."""
    (tmp_path / "onnx-only").mkdir()
    shutil.copy(trained_project.root / "models/model.onnx", tmp_path / "onnx-only/m.onnx")
    return Project(tmp_path / "onnx-only")


def test_predict_matches_the_evaluate_stage(trained_project, standalone):
    photos = trained_project.root / "data/photos"
    standalone.run_command("steadfit", "predict", photos, "--model=m.onnx", "--csv=out.csv")
    actual = pd.read_csv(standalone.root / "out.csv", index_col="path")
    expected = pd.read_csv(trained_project.root / "reports/predictions.csv")
    assert list(actual.columns) == ["predicted", "confidence"] and len(actual) == 210
    actual = actual.loc[[f"{photos}/{id_}" for id_ in expected.id]]
    assert actual.predicted.tolist() == expected.predicted.tolist()
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)
    assert "'=1+1" in set(actual.predicted)


def test_a_rotated_wide_photo_agrees_with_extract_and_pytorch(trained_project, tmp_path, prepare):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = make_band_image(1, 0, channels=3).repeat(20, 0).repeat(30, 1)
    photos = write_class_directories(tmp_path / "d")
    path = save_image(photos / "dog/wide.jpg", np.rot90(upright).copy(), exif=exif)
    pixels = prepare(photos, image_size=16, channels=1).image_by_id["dog/wide.jpg"]
    model = steadfit.load_model(trained_project.root / "models/model.safetensors")
    logits = (
        model(torch.tensor(pixels[None]))
        / trained_project.read_json("models/calibration.json")["temperature"]
    )
    prediction = steadfit.Predictor(trained_project.root / "models/model.onnx").predict(path)
    np.testing.assert_allclose(prediction.probabilities, logits.softmax(1)[0].detach(), atol=1e-4)
    assert prediction.label == "=1+1"


def test_unreadable_files_are_reported_and_the_rest_are_predicted(standalone):
    photos = write_class_directories(standalone.root / "new", images_per_class=2)
    (photos / "cat/bad.png").write_text("not an image")
    shutil.make_archive(standalone.root / "new", "zip", photos)
    options = ("--model=m.onnx", "--json=out.json", "--top-k=2", "--threshold=1")
    output = standalone.run_command(
        "steadfit", "predict", "new.zip", "gone.png", *options, expect_failure=True
    )
    assert "new.zip/cat/bad.png" in output and "gone.png" in output
    rows = standalone.read_json("out.json")
    assert len(rows) == 4
    assert all(row["predicted"] is None for row in rows)
    assert all(row["confidence"] >= row["confidence_2"] for row in rows)


def test_predict_does_not_import_torch(standalone):
    save_image(standalone.root / "a.png", make_band_image(1, 0))
    standalone.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    output = standalone.run_command("steadfit", "predict", "a.png", "--model=m.onnx")
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "onnxruntime" in imported and not imported & {"torch", "matplotlib", "scipy"}
    assert output.splitlines()[-1].split()[:2] == ["a.png", "=1+1"]


def test_score_enforces_a_minimum_and_reports_unknown_labels(standalone):
    predictor = steadfit.Predictor(standalone.root / "m.onnx")
    images = [make_band_image(seed % 2, 500 + seed) for seed in range(60)]
    correct = [image for image in images if predictor.predict(image).label == "=1+1"]
    incorrect = [image for image in images if predictor.predict(image).label != "=1+1"]
    for index, pixels in enumerate(correct[:8] + incorrect[:2]):
        save_image(standalone.root / f"new/=1+1/{index}.png", pixels)
    command = ("steadfit", "score", "new", "--model=m.onnx")
    assert json.loads(standalone.run_command(*command, "--json", "--min=0.8"))["accuracy"] == 0.8
    assert "below the minimum" in standalone.run_command(
        *command, "--min=0.81", expect_failure=True
    )
    save_image(standalone.root / "new/zebra/a.png", make_band_image(0, 0))
    scores = json.loads(standalone.run_command(*command, "--json"))
    assert (scores["accuracy"], scores["images"], scores["new_labels"]) == (0.8, 10, 1)
    assert "1 image had classes that the model does not have (zebra)" in standalone.run_command(
        *command
    )
    shutil.move(standalone.root / "new/=1+1", standalone.root / "new/horse")
    assert "none of the source's labels" in standalone.run_command(*command, expect_failure=True)


def test_onnx_file_is_stale_after_training_with_other_params(project):
    project.set_params(seed=5, tensorboard=False)
    project.run_stage("train")
    assert "earlier run" in project.run_command(
        "steadfit", "predict", "data/photos/a", expect_failure=True
    )


def test_onnx_file_is_stale_after_training_with_other_code(project):
    muon = project.root / "steadfit/training/muon.py"
    muon.write_text(muon.read_text().replace("STEPS = 3", "STEPS = 2"))
    project.run_stage("train")
    assert "earlier run" in project.run_command(
        "steadfit", "predict", "data/photos/a", expect_failure=True
    )


def test_score_interval_counts_duplicates_once(standalone):
    for index in range(40):
        save_image(standalone.root / f"new/=1+1/{index}.png", make_band_image(1, index % 10))
    scores = json.loads(
        standalone.run_command("steadfit", "score", "new", "--model=m.onnx", "--json")
    )
    assert scores["accuracy_low"] < 0.73  # the Wilson interval for 10 of 10


@pytest.fixture(scope="module")
def predictor(trained_project):
    return steadfit.Predictor(trained_project.root / "models/model.onnx")


GRAYSCALE_IMAGE = make_band_image(1, 0)[..., 0]


@pytest.mark.parametrize(
    "image",
    [
        *(GRAYSCALE_IMAGE.astype(dtype) for dtype in ("f2", "f4", "f8", "i2", "i4", "i8", "u2")),
        GRAYSCALE_IMAGE / 255,
        GRAYSCALE_IMAGE.astype("u2") * 257,
        np.dstack([GRAYSCALE_IMAGE / 255] * 3 + [np.ones((16, 16))]),
        np.stack([GRAYSCALE_IMAGE] * 3),
        torch.tensor(GRAYSCALE_IMAGE[None] / 255),
        Image.fromarray(GRAYSCALE_IMAGE),
        Image.fromarray(GRAYSCALE_IMAGE).convert("RGB"),
        Image.fromarray(GRAYSCALE_IMAGE / np.float32(255)),
    ],
)
def test_prediction_is_independent_of_input_type_and_layout(predictor, image):
    expected = predictor.predict(GRAYSCALE_IMAGE).probabilities
    assert np.array_equal(predictor.predict(image).probabilities, expected)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((0, 16), np.uint8), "empty"),
        (np.where(GRAYSCALE_IMAGE > 9, GRAYSCALE_IMAGE, np.nan), "NaN"),
        (GRAYSCALE_IMAGE / 127.5 - 1, "another scale"),
        ((GRAYSCALE_IMAGE - GRAYSCALE_IMAGE.mean()) / GRAYSCALE_IMAGE.std(), "another scale"),
        (GRAYSCALE_IMAGE / 80, "another scale"),
        (GRAYSCALE_IMAGE.astype("u2") * 16, "another scale"),
        (GRAYSCALE_IMAGE.astype("i4") * 10**5, "another scale"),
        (np.zeros((5, 16, 16, 3), np.uint8), "5×16×16×3"),
        (None, "no path"),
    ],
)
def test_invalid_input_is_rejected(predictor, image, message):
    with pytest.raises(steadfit.SteadfitError, match=message):
        predictor.predict(image)


def test_high_bit_depth_file_is_rescaled_or_rejected(predictor, tmp_path):
    prediction = predictor.predict(
        save_image(tmp_path / "a.tif", GRAYSCALE_IMAGE / np.float32(255))
    )
    assert np.array_equal(
        prediction.probabilities, predictor.predict(GRAYSCALE_IMAGE).probabilities
    )
    with pytest.raises(steadfit.SteadfitError, match=r"a\.png: .*another scale"):
        predictor.predict(save_image(tmp_path / "a.png", GRAYSCALE_IMAGE.astype("u2") * 16))


@pytest.mark.parametrize(
    "image",
    [GRAYSCALE_IMAGE / 255, GRAYSCALE_IMAGE.astype("i4"), GRAYSCALE_IMAGE.astype("u2") * 257],
)
def test_12_bit_model_rejects_other_intensity_scales(tmp_path, prepare, image):
    images, labels = make_labeled_arrays(30)
    np.savez(tmp_path / "d.npz", x=images.astype("u2") * 16, y=labels)
    preprocessing = prepare(tmp_path / "d.npz").result.dataset.preprocessing
    assert (
        np.abs(
            preprocessing.load(GRAYSCALE_IMAGE * 16.0)[..., 0] - GRAYSCALE_IMAGE.astype(int)
        ).max()
        <= 1
    )
    with pytest.raises(ValueError, match=r"another scale .* 0 to 4095"):
        preprocessing.load(image)


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors"])
@pytest.mark.parametrize(
    "corruption", [bytes(400), b"\xff" * 400, b"\1"], ids=["zeros", "NaN", "byte"]
)
def test_corrupt_model_file_is_rejected(trained_project, tmp_path, name, corruption):
    content = trained_project.read_bytes(f"models/{name}")
    middle = len(content) // 2
    (tmp_path / name).write_bytes(
        content[:middle] + corruption + content[middle + len(corruption) :]
    )
    with pytest.raises(steadfit.SteadfitError, match="is corrupt"):
        (steadfit.Predictor if name == "model.onnx" else steadfit.load_model)(tmp_path / name)


def test_graph_casts_its_input_first_for_tensorrt(trained_project):
    graph = onnx.load(trained_project.root / "models/model.onnx").graph
    assert {node.op_type for node in graph.node if "image" in node.input} == {"Cast"}


@pytest.mark.parametrize(("resize", "channels"), [("stretch", 3), ("crop", 1), ("pad", 3)])
def test_onnxruntime_example_in_the_manual_matches_predict(tmp_path, monkeypatch, resize, channels):
    preprocessing = Preprocessing(20, 28, channels, resize)
    metadata = ModelMetadata(
        Architecture("linear"), tuple("abc"), preprocessing, Normalization((0.5,), (0.1,))
    )
    content, _ = export_onnx(
        TorchModel(Classifier(metadata)),
        {"temperature": 1.0, "miss_cost": [1, 1e9, 1]},
        np.zeros((2, *preprocessing.shape), np.uint8),
    )
    monkeypatch.chdir(tmp_path)
    write_bytes(tmp_path / "models/model.onnx", content)
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "photo.jpg", make_band_image(1, 0, 300, 3)[:200], exif=exif)
    manual = (REPOSITORY_ROOT / "docs/using-the-model.md").read_text(encoding="utf-8")
    [code] = re.findall(r"```python\n(import json\n.*?)```", manual, re.DOTALL)
    exec(code, namespace := {})
    actual = steadfit.Predictor("models/model.onnx").predict("photo.jpg")
    assert namespace["probabilities"].tolist() == actual.probabilities.tolist()
    assert namespace["label"] == actual.label == "b"


def test_explain_requires_the_weights_and_overwrites_no_file(trained_project, standalone):
    photo = trained_project.root / "data/photos/a/0-0.png"
    command = ("steadfit", "predict", photo, "--model=m.onnx", "--explain=.")
    assert "needs m.safetensors" in standalone.run_command(*command, expect_failure=True)
    shutil.copy(
        trained_project.root / "models/model.safetensors", standalone.root / "m.safetensors"
    )
    (standalone.root / "0-0.png.heat.png").write_text("user content")
    standalone.run_command(*command)
    assert standalone.read_bytes("0-0.png.heat.png") == b"user content"
    assert Image.open(standalone.root / "0-0.png.heat-2.png").size == (448, 224)


def test_camera_raw_file_is_rejected_despite_its_preview(standalone):
    raw = save_image(standalone.root / "shot.NEF", make_band_image(0, 0), format="TIFF")
    with pytest.raises(steadfit.SteadfitError, match="NEF: a camera's raw file"):
        steadfit.Predictor(standalone.root / "m.onnx").predict(raw)
    output = standalone.run_command(
        "steadfit", "predict", raw, "--model=m.onnx", expect_failure=True
    )
    assert "NEF: a camera's raw file" in output
