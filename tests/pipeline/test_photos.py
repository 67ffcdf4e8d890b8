"""`data.source` alone on a small set, with tiny networks as the preset backbones."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import steadfit
from steadfit.formats.model import read_model_metadata
from tests.support.builders import make_band_image, save_image, write_class_directories
from tests.support.projects import linux_only


def parse_executed_stages(output):
    return re.findall(r"Running stage '(\w+)", output)


def test_embed_without_network_fails_and_lists_remedies(project):
    project.set_params(model="auto")
    normalize_output = project.run_stage("normalize")
    assert "timm/vit_small_patch14_dinov2" in normalize_output and "Apache-2.0" in normalize_output
    output = project.run_stage("embed", expect_failure=True)
    assert all(
        remedy in output for remedy in ("connect to the network", "weights_folder", "model=convnet")
    )


def test_embed_does_not_import_torch_for_a_model_trained_from_scratch(project):
    imported = project.run_command("python", "-X", "importtime", "-m", "stages.embed")
    assert "no features to compute" in imported and "torch" not in imported


@linux_only
def test_label_and_param_changes_do_not_rerun_the_backbone(project):
    project.use_tiny_backbones()
    photos = write_class_directories(
        project.root / "data/custom", ("a", "b", "c"), images_per_class=40, channels=3
    )
    project.set_params(data={"source": "data/custom", "image_size": [24, 32]})
    assert "120 of 120 images are new" in project.run_command("dvc", "repro")
    project.commit_all()
    assert project.read_json("metrics/train.json")["steps"] == 0
    assert project.read_json("metrics/evaluate.json")["val"]["accuracy"] > 0.8
    assert np.load(project.root / "data/prepared/val.npy").shape[1:] == (24, 32, 3)

    # evaluate saw only features; the ONNX file has the backbone too.
    expected = pd.read_csv(project.root / "reports/predictions.csv")
    predictor = steadfit.Predictor(project.root / "models/model.onnx")
    actual = list(predictor.predict_many(photos / image_id for image_id in expected.id))
    assert [result.label for result in actual] == expected.predicted.tolist()
    np.testing.assert_allclose(
        [result.confidence for result in actual], expected.confidence, atol=1e-3
    )

    assert "cross-validated accuracy" in project.read_bytes("reports/report.html").decode()
    white = save_image(project.root / "runs/white.png", np.full((9, 9, 3), 255, np.uint8))
    project.run_command(
        "steadfit", "predict", white, photos / "a/0-1.png", "--csv=out.csv", "--explain=why"
    )
    assert [row.split(",")[-1] for row in project.read_bytes("out.csv").decode().split()] == [
        "unfamiliar",
        "true",
        "false",
    ]
    assert sorted(path.name for path in project.root.glob("why/*")) == [
        "0-1.png.heat.png",
        "white.png.heat.png",
    ]

    (photos / "a/0-0.png").rename(photos / "b/0-0.png")
    (photos / "c").rename(photos / "renamed")
    output = project.run_command("dvc", "exp", "run", "-S", "lr=0.001", "-S", "export=[]")
    assert parse_executed_stages(output) == [
        "extract",
        "normalize",
        "train",
        "evaluate",
        "audit",
        "report",
    ]
    assert "epoch 1/1" in output
    assert "metrics/train.json" in json.loads(
        project.run_command("dvc", "metrics", "diff", "--json")
    )
    project.run_command("dvc", "plots", "diff")
    assert project.read_json("metrics/evaluate.json")["crossval"]["accuracy"] > 0.8
    assert project.read_bytes("reports/audit.csv").splitlines()[1].startswith(b"b/0-0.png,")


def test_small_dataset_has_no_test_split_and_supports_every_command(project):
    """A third of the cracks look like the other class, and have a high miss cost."""
    project.use_tiny_backbones()
    photos = write_class_directories(
        project.root / "data/custom", ("fine", "crack"), images_per_class=16, channels=3
    )
    for seed in range(8):
        save_image(photos / f"crack/faint-{seed}.png", make_band_image(0, 100 + seed, channels=3))
    project.set_params(data={"source": "data/custom", "test_fraction": "auto"})
    output = project.run_command("dvc", "repro")
    assert "On crossval: accuracy" in output and "on 40 images" in output
    assert "test" not in project.read_json("metrics/evaluate.json")
    assert "ROC curve" in project.read_bytes("reports/report.html").decode()
    project.commit_all()

    output = project.run_command(
        "dvc", "exp", "run", "--name=careful", "-S", "+miss_cost.crack=1000"
    )
    assert parse_executed_stages(output) == ["evaluate", "audit", "report", "export"]
    crossval = project.read_json("metrics/evaluate.json")["crossval"]
    rows = pd.read_csv(project.root / "reports/crossval.csv")
    costs = (rows.label != rows.predicted) * np.where(rows.label == "crack", 1000, 1)
    assert (crossval["cost"], crossval["constant_cost"]) == pytest.approx((costs.mean(), 0.4))

    comparison = json.loads(project.run_command("steadfit", "compare", "--json"))
    assert comparison["split"] == "crossval" and comparison["cost"]["value"] < 0
    header, _, best, *_ = project.run_command("steadfit", "runs").splitlines()
    assert "crossval_cost" in header and best.startswith("careful")
    fine = photos / "fine/0-0.png"
    assert steadfit.Predictor(project.root / "models/model.onnx").predict(fine).label == "crack"
    assert json.loads(project.run_command("steadfit", "score", photos, "--json"))["cost"] == 0.4
    assert not json.loads(project.run_command("dvc", "plots", "show", "--json")).get("errors")


@pytest.fixture
def photos(project):
    project.use_tiny_backbones()
    project.set_params(data={"source": "data/custom", "image_size": [24, 32]})
    return write_class_directories(
        project.root / "data/custom", ("a", "b", "c"), images_per_class=20, channels=3, size=48
    )


def test_no_stage_imports_torch_and_another_effort_reuses_features(project, photos):
    project.set_params(device="auto")
    for name in ("extract", "normalize", "embed", "train", "evaluate", "audit", "report", "export"):
        imported = project.run_command("python", "-X", "importtime", "-m", f"stages.{name}")
        assert not re.search(r"\| +torch$", imported, re.MULTILINE), name
    assert (project.root / "models/model.safetensors").stat().st_size < 50_000

    project.set_params(effort="low")
    project.run_stage("normalize")
    assert re.findall(r"(\d+) of 60 images are new", project.run_stage("embed")) == ["0"]


def test_train_does_not_import_torch_for_a_frozen_float32_backbone(project, photos):
    project.set_params(precision="float32", input_size=42, effort="low", tensorboard=True)
    for name in ("extract", "normalize", "embed"):
        project.run_stage(name)
    imported = project.run_command("python", "-X", "importtime", "-m", "stages.train")
    assert not re.search(r"\| +torch$", imported, re.MULTILINE)
    assert "torch" in read_model_metadata(project.root / "models/model.safetensors").environment


@pytest.mark.parametrize(
    "changes", [{"finetune": "full", "max_steps": 2}, {"tta": "mirror"}], ids=str
)
def test_float32_backbones_train_export_and_explain(project, photos, changes):
    project.set_params(input_size=56, **changes)
    assert "WARNING" not in project.run_command("dvc", "repro")
    assert project.read_bytes("models/body.onnx").startswith(b"Placeholder")
    assert all(project.read_json("reports/heat.json"))
    expected = pd.read_csv(project.root / "reports/predictions.csv")
    actual = steadfit.Predictor(project.root / "models/model.onnx").predict(photos / expected.id[0])
    assert actual.confidence == pytest.approx(expected.confidence[0], abs=1e-3)
    assert actual.unfamiliar is not None
