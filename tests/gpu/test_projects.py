"""End-to-end projects that train on a real GPU, and whose models then run on a CPU."""

import shutil

import numpy as np
import pandas as pd
import pytest

import steadfit
from tests.support.builders import write_class_directories
from tests.support.projects import run_stage_on_nodes

DATA_PARAMS = {"source": "data/color", "image_size": [24, 32]}


@pytest.fixture
def image_directory(project):
    project.use_tiny_backbones()
    project.set_params(device="cuda", input_size=56, data=DATA_PARAMS)
    return write_class_directories(
        project.root / "data/color", ("a", "b", "c"), images_per_class=40, channels=3, size=48
    )


def load_train_features(project):
    return np.load(project.root / "models/features/train.npy")


@pytest.mark.parametrize(
    "overrides",
    [
        {"effort": "low"},
        {"effort": "normal"},
        {"effort": "high"},
        {"finetune": "full", "max_steps": 4},
        {"model": "convnet", "input_size": "auto", "epochs": 8},
    ],
    ids=str,
)
def test_run_is_reproducible_and_predictor_matches_evaluate(project, image_directory, overrides):
    project.set_params(**overrides)
    project.run_command("dvc", "repro")
    assert "cuda" in project.read_bytes("reports/report.html").decode()
    assert all(project.read_json("reports/heat.json"))
    project.run_command("steadfit", "verify")

    expected = pd.read_csv(project.root / "reports/predictions.csv")
    predictor = steadfit.Predictor(project.root / "models/model.onnx")
    paths = (image_directory / image_id for image_id in expected.id)
    predictions = list(predictor.predict_many(paths))
    assert [prediction.label for prediction in predictions] == expected.predicted.tolist()
    confidences = [prediction.confidence for prediction in predictions]
    np.testing.assert_allclose(confidences, expected.confidence, atol=1e-3)
    project.run_command("steadfit", "predict", image_directory / "a/0-1.png", "--explain=heatmaps")
    assert (project.root / "heatmaps/0-1.png.heat.png").exists()


@pytest.mark.parametrize("overrides", [{}, {"model": "convnet", "input_size": "auto"}], ids=str)
@pytest.mark.parametrize("task", ["number", "tags"])
def test_regression_and_multilabel_tasks_train(project, image_directory, task, overrides):
    labels = {"number": {"a": 1e6, "b": 1e6 + 1, "c": 1e6 + 2}, "tags": {"c": "a;b"}}[task]
    rows = [
        (path.name, labels.get(path.parent.name, path.parent.name))
        for path in sorted(image_directory.glob("*/*"))
    ]
    table = pd.DataFrame(rows, columns=["file", "label"])
    table.to_csv(image_directory / "labels.csv", index=False)
    project.set_params(**overrides, data={"task": task})
    project.run_command("dvc", "repro")
    metric_name = "r2" if task == "number" else "macro_f1"
    assert project.read_json("metrics/evaluate.json")["val"][metric_name] > 0.5


def test_features_are_batch_invariant_and_close_to_cpu_features(project, image_directory):
    project.run_command("dvc", "repro", "embed")
    gpu_features = load_train_features(project)

    # Embed a subset first and the rest later, so that images change batch and index in the batch.
    shutil.rmtree(project.root / "runs/features")
    project.set_params(data={"exclude": ["*1.png", "*4.png"]})
    project.run_command("dvc", "repro", "embed")
    project.set_params(data={"exclude": []})
    project.run_command("dvc", "repro", "normalize")
    assert "24 of 120 images are new" in project.run_stage("embed")
    assert load_train_features(project).tobytes() == gpu_features.tobytes()

    project.set_params(device="cpu", precision="float32")
    project.run_command("dvc", "repro", "embed")
    np.testing.assert_allclose(gpu_features, load_train_features(project), atol=1e-3)


def test_features_from_two_nodes_match_one_node(project, image_directory, tmp_path):
    project.run_command("dvc", "repro", "normalize")
    nodes = [project.copy_to(tmp_path / name) for name in ("first", "second")]
    assert "2 processes share" in run_stage_on_nodes(nodes, "embed")[0]
    project.run_stage("embed")
    assert len({load_train_features(node).tobytes() for node in (project, *nodes)}) == 1
