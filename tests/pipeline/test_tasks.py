"""Regression and multilabel tasks, through the commands that users type."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import steadfit
from tests.support.builders import save_image


def write_bar_images(directory, format_label):
    """Write 200 images with a random subset of three bright bars, and their label table."""
    generator, rows = np.random.default_rng(0), []
    for index in range(200):
        present = generator.random(3) < 0.5
        pixels = (
            generator.integers(0, 120, (16, 16, 1))
            + 120 * np.r_[present, 0].repeat(4)[:, None, None]
        )
        save_image(directory / f"{index}.png", pixels.astype(np.uint8))
        rows.append((f"{index}.png", format_label(present)))
    pd.DataFrame(rows, columns=["file", "label"]).to_csv(directory / "labels.csv", index=False)


@pytest.mark.parametrize("task", ["number", "tags"])
def test_task_works_with_every_command(project, task):
    names, photos = np.array(["<b>", "=1+1", "low bar"]), project.root / "data/bars"
    write_bar_images(
        photos,
        lambda present: (
            ";".join(names[present]) if task == "tags" else 1000 + present @ [0.5, 20, 40]
        ),
    )
    project.set_params(epochs=6, data={"source": "data/bars"})
    suggested_flags = (
        project.run_stage("extract", expect_failure=True).split("dvc exp run ")[1].splitlines()[0]
    )
    project.run_command("dvc", "exp", "run", *suggested_flags.split())
    project.commit_all()

    test_metrics = project.read_json("metrics/evaluate.json")["test"]
    rows = pd.read_csv(project.root / "reports/predictions.csv", keep_default_na=False)
    rows = rows[rows.split == "test"]
    predictor = steadfit.Predictor(project.root / "models/model.onnx")
    predictions = list(predictor.predict_many(photos / image_id for image_id in rows.id))
    if task == "number":
        assert (
            0.9
            < test_metrics["r2"]
            == pytest.approx(metrics.r2_score(rows.label, rows.predicted), 1e-4)
        )
        intervals = [
            (prediction.value, prediction.low, prediction.high) for prediction in predictions
        ]
        np.testing.assert_allclose(intervals, rows[["predicted", "low", "high"]], rtol=1e-5)
    else:
        assert test_metrics["macro_f1"] > 0.9
        assert [prediction.label for prediction in predictions] == [
            cell.lstrip("'") for cell in rows.predicted
        ]
    assert b"<b><b>" not in project.read_bytes("reports/report.html")

    metric_name = "mae" if task == "number" else "f1"
    header = project.run_command("steadfit", "predict", photos / "0.png", "--explain=why").split()
    assert header[:3] == ["path", "predicted", "low" if task == "number" else "confidence"]
    assert json.loads(project.run_command("steadfit", "score", photos, "--json"))["images"] == 200
    assert (
        json.loads(project.run_command("steadfit", "compare", "--json"))[metric_name]["value"] == 0
    )
    assert f"val_{metric_name}" in project.run_command("steadfit", "runs")
    charts = json.loads(project.run_command("dvc", "plots", "show", "--json"))
    assert (
        not charts.get("errors")
        and f"val_{metric_name}" in charts["data"]["Score"][0]["content"]["data"]["values"][0]
    )
