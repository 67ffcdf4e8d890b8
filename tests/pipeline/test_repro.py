"""`dvc repro`, end to end, on a small generated dataset."""

import hashlib
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from steadfit.formats.outcomes import RunPredictions
from tests.support.builders import REPOSITORY_ROOT, make_band_image, save_image
from tests.support.projects import SPECIAL_CHARACTER_CLASSES, Project


def test_second_repro_is_a_no_op(project):
    assert "up to date" in project.run_command("dvc", "repro")
    assert project.run_command("git", "status", "--porcelain") == ""


def test_outputs_agree_with_numpy_and_scikit_learn(trained_project):
    train = np.load(trained_project.root / "data/prepared/train.npy") / 255
    normalization = trained_project.read_json("metrics/normalize.json")
    assert normalization["mean"] + normalization["std"] == pytest.approx(
        [train.mean(), train.std()], abs=1e-12
    )
    manifest = pd.read_csv(trained_project.root / "data/prepared/manifest.csv")
    predictions = pd.read_csv(trained_project.root / "reports/predictions.csv")
    for split, rows in predictions.groupby("split"):
        actual = trained_project.read_json("metrics/evaluate.json")[split]
        assert rows.id.tolist() == manifest[manifest.split == split].id.tolist()
        assert actual["accuracy"] == pytest.approx(
            metrics.accuracy_score(rows.label, rows.predicted), abs=1e-6
        )
        f1 = metrics.f1_score(rows.label, rows.predicted, average="macro")
        assert actual["macro_f1"] == pytest.approx(f1, abs=1e-6)
        assert actual["accuracy"] > 0.8
    confusion = pd.read_csv(trained_project.root / "plots/confusion.csv")
    assert confusion["count"].sum() == (predictions.split == "test").sum()


def test_clone_pulls_the_data_and_rebuilds_the_same_lock(project, tmp_path):
    project.run_command("dvc", "remote", "add", "--default", "store", tmp_path / "remote")
    project.run_command("dvc", "push", "data/photos.dvc")
    project.commit_all()
    project.run_command("git", "clone", ".", tmp_path / "far/away")
    clone = Project(tmp_path / "far/away")
    assert "dvc push" in clone.run_command("steadfit", "compare", expect_failure=True)
    project.run_command("dvc", "push", "reports/outcomes.json")
    assert "No difference" in clone.run_command("steadfit", "compare")
    clone.run_command("dvc", "pull", "data/photos.dvc")
    assert "epoch 2/2" in clone.run_command("dvc", "repro")
    assert clone.run_command("git", "status", "--porcelain") == ""


def test_git_tracks_per_image_predictions_only_for_a_public_dataset(trained_project):
    [in_git], [in_cache] = (
        trained_project.read_json(f"{directory}/outcomes.json")["outcomes"]
        for directory in ("metrics", "reports")
    )
    assert in_cache["splits"].keys() == {"val", "test"} and in_git == in_cache | {"splits": None}
    demo = RunPredictions.from_json(
        (REPOSITORY_ROOT / "metrics/outcomes.json").read_bytes(), "the demo"
    )
    assert len(demo.get_columns("test")["key"]) == 10_000


@pytest.mark.parametrize("stopped_after", [None, "train"])
def test_compare_rejects_stale_results(project, stopped_after):
    project.set_params(lr=0.0001)
    if stopped_after:
        project.run_command("dvc", "repro", stopped_after)
    output = project.run_command("steadfit", "compare", expect_failure=True)
    assert "from an earlier run" in output
    assert ("model.safetensors" if stopped_after else "lr") in output


def test_suggested_repair_fixes_a_corrupt_dvc_cache(project):
    original = project.read_bytes("data/prepared/train.npy")
    name = hashlib.md5(original).hexdigest()
    entry = project.root / ".dvc/cache/files/md5" / name[:2] / name[2:]
    entry.chmod(0o644)
    entry.write_bytes(original[:500] + bytes(400) + original[900:])
    entry.chmod(0o444)
    (project.root / "data/prepared/train.npy").unlink()
    project.run_command("dvc", "checkout")
    project.set_params(lr=0.02, export=[], tensorboard=False)
    output = project.run_command("dvc", "repro", expect_failure=True)
    advice = re.search(r"(\S+) is corrupt.*Delete it.*?`(.*?)`", output)
    (project.root / advice[1]).unlink()
    project.run_command("sh", "-c", advice[2])
    assert project.read_bytes("data/prepared/train.npy") == entry.read_bytes() == original


def test_edit_invalidates_only_dependent_stages(project):
    def append_comment(path):
        (project.root / path).write_bytes(project.read_bytes(path) + b"# edited\n")

    project.set_params(num_workers=2, tensorboard=False, in_memory=False, checkpoint_seconds=1)
    append_comment("steadfit/models/export.py")
    append_comment("steadfit/training/callbacks/tensorboard.py")
    append_comment("steadfit/runtime/serving/app.py")
    append_comment("steadfit/evaluation/compare/formatting.py")
    append_comment("steadfit/cli.py")
    assert project.get_stale_stages() == {"export@onnx"}
    project.set_params(cuda_graph=False)
    assert project.get_stale_stages() == {"train", "export@onnx"}
    append_comment("custom/example.py")
    (project.root / "data/photos/a/0-0.png").rename(project.root / "data/photos/b/0-0.png")
    assert {"extract", "train"} <= project.get_stale_stages()


def test_test_split_does_not_affect_training_and_val_is_optional(project):
    for split, count in (("train", 40), ("test", 6)):
        for index in range(count):
            save_image(
                project.root / f"data/custom/{split}/{index % 2}/{index}.png",
                make_band_image(index % 2, count + index),
            )
    project.set_params(data={"source": "data/custom", "val_fraction": 0, "test_fraction": "auto"})
    assert "not calibrated" in project.run_command("dvc", "repro")
    assert "val" not in project.read_json("metrics/evaluate.json")
    project.set_params(export=[])
    shutil.copy(
        project.root / "data/custom/train/0/0.png", project.root / "data/custom/test/0/0.png"
    )
    executed_stages = re.findall(r"Running stage '(\w+)", project.run_command("dvc", "repro"))
    assert executed_stages == ["extract", "embed", "evaluate", "audit", "report"]
    assert project.read_json("metrics/audit.json")["leaked_test_images"] == 1
    assert b"test/0/0.png,test,duplicate,train/0/0.png" in project.read_bytes("reports/audit.csv")


def test_failed_stage_prints_a_command_that_restores_the_model(project):
    model = project.read_bytes("models/model.safetensors")
    project.set_params(lr=-1)
    output = project.run_command("dvc", "repro", expect_failure=True)
    assert "lr = -1" in output
    assert not (project.root / "models/model.safetensors").exists()
    project.run_command("sh", "-c", re.search(r"`(git restore.*?)`", output)[1])
    assert project.read_bytes("models/model.safetensors") == model


def test_unexportable_model_fails_before_training(project):
    (project.root / "custom/odd.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, *_): super().__init__(256, 3)\n"
        "    def forward(self, x): return super().forward(torch.special.bessel_j0(x).flatten(1))\n"
    )
    project.set_params(model="custom.odd:Net", tensorboard=False)
    project.run_stage("normalize")
    output = project.run_stage("train", expect_failure=True)
    assert "cannot be exported" in output and "epoch 1/" not in output
    project.set_params(export=[])
    assert "epoch 2/2" in project.run_stage("train")


def test_stage_rejects_another_copy_of_the_library(project):
    project.environment["PYTHONPATH"] = str(REPOSITORY_ROOT)
    assert "not the project's copy" in project.run_command(
        "python", "stages/normalize.py", expect_failure=True
    )
    project.environment["PYTHONPATH"] = str(project.root)
    assert "mean" in project.run_command("python", "stages/normalize.py")
    assert "Activate" in project.run_command(
        "python", "-S", "-m", "stages.train", expect_failure=True
    )


def test_class_names_are_escaped_in_the_report_and_dvc_plots(project):
    class ReportParser(HTMLParser):
        tags, text, links = set(), set(), set()

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            self.links.update(value[:5] for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            self.text.add(data.strip())

    ReportParser().feed(project.read_bytes("reports/report.html").decode())
    assert ReportParser.text >= set(SPECIAL_CHARACTER_CLASSES)
    assert "script" not in ReportParser.tags and ReportParser.links == {"data:"}
    project.run_command("dvc", "plots", "show")
    page = project.read_bytes("dvc_plots/index.html").decode()
    assert page.count("</script") == page.count("<script") and "Confusion on val" in page
