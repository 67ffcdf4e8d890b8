"""`steadfit pack`: the wheel's contents, version, name and predictions."""

import contextlib
import json
import os
import shutil
import subprocess
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.specifiers import SpecifierSet

from steadfit import Predictor
from steadfit.core.io import compute_file_digest, write_json
from steadfit.project.pack.package import pack_model
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import REPOSITORY_ROOT, write_class_directories
from tests.support.projects import Project, linux_only
from tests.support.serving import (
    encode_multipart_form,
    resolve_distributions,
    start_prediction_server,
    symlink_dependencies,
)

FIXTURE_BY_PACKAGE = {"pets": "frozen", "my-tags": "tags", "Weight": "number"}
IMPORT_ALL_SCRIPT = """
import json, sys
import Weight, my_tags, pets

predictions = [package.Predictor().predict(sys.argv[1]) for package in (pets, my_tags, Weight)]
print(json.dumps([prediction.outputs.tolist() for prediction in predictions]))
"""


def get_fixture_path(fixture_name):
    return REPOSITORY_ROOT / f"tests/formats/version-2/{fixture_name}.onnx"


def pack_fixture(root, name, fixture_name):
    """Pack an ONNX fixture, from a project with only the files that `pack` reads."""
    (root / "models").mkdir(parents=True)
    shutil.copy(get_fixture_path(fixture_name), root / "models/model.onnx")
    write_json(root / "metrics/evaluate.json", {"val": {"loss": 0.25}})
    write_json(root / "metrics/audit.json", {})
    names = "models/model.onnx", "metrics/evaluate.json", "metrics/audit.json"
    outs = [{"path": name, "md5": compute_file_digest(root / name, "md5")} for name in names]
    write_json(root / "dvc.lock", {"stages": {"all": {"outs": outs}}})
    (root / "dvc.yaml").touch()
    with contextlib.chdir(root):
        pack_model(root, name, root.parent, None)


@linux_only
def test_packed_models_in_an_empty_venv_match_the_project_predictions(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name, fixture_name in FIXTURE_BY_PACKAGE.items():
        pack_fixture(tmp_path / fixture_name, name, fixture_name)
    user, venv_bin = Project(tmp_path), tmp_path / "venv/bin"
    user.run_command("python", "-m", "venv", "--without-pip", "venv")
    wheels = sorted(tmp_path.glob("*.whl"))
    assert symlink_dependencies(wheels[0], tmp_path / "venv") < 250e6
    user.run_command(
        "python", "-m", "pip", "--python", venv_bin / "python", "install", "--no-index", *wheels
    )
    import_result = subprocess.run([venv_bin / "python", "-c", "import steadfit"], cwd=tmp_path)
    assert import_result.returncode

    photos = write_class_directories(tmp_path / "photos", images_per_class=3, size=8)
    (photos / "bad.png").write_text("words")
    for name, fixture_name in FIXTURE_BY_PACKAGE.items():
        project_command = "steadfit", "predict", "--model", get_fixture_path(fixture_name), "photos"
        packed_command = venv_bin / name, "predict", "photos"
        assert user.run_command(*packed_command, expect_failure=True) == user.run_command(
            *project_command, expect_failure=True
        )
        user.run_command(*project_command, "--json=project.json", expect_failure=True)
        user.run_command(*packed_command, "--json=packed.json", expect_failure=True)
        expected = user.read_json("project.json")
        assert len(expected) == 6 and user.read_json("packed.json") == expected
        with start_prediction_server(user, venv_bin / name, "serve") as server:
            uploads = [(row["path"], user.read_bytes(row["path"])) for row in expected]
            assert server.send_request(*encode_multipart_form(*uploads)) == (200, expected)
            assert server.send_request(uploads[0][1]) == (200, expected[0] | {"path": None})

    photo = photos / "cat/0-0.png"
    imported = json.loads(user.run_command(venv_bin / "python", "-c", IMPORT_ALL_SCRIPT, photo))
    assert imported == [
        Predictor(get_fixture_path(fixture_name)).predict(photo).outputs.tolist()
        for fixture_name in FIXTURE_BY_PACKAGE.values()
    ]


def test_wheel_is_reproducible_and_has_scores_but_no_user_data(trained_project, project, tmp_path):
    os.utime(project.root / "models/model.onnx", (1e9, 1e9))
    trained_project.run_command("steadfit", "pack", "--name=pets", "--out", tmp_path / "one")
    project.run_command("steadfit", "pack", "--name=pets")
    [first_wheel], [second_wheel] = tmp_path.glob("one/*"), project.root.glob("dist/*")
    content = first_wheel.read_bytes()
    assert (first_wheel.name, content) == (second_wheel.name, second_wheel.read_bytes())
    assert project.run_command("git", "status", "--porcelain") == ""

    image = np.load(trained_project.root / "data/prepared/train.npy")[0].tobytes()
    for private_bytes in (image, b"0-17.png", b"data/photos", bytes(tmp_path.parent)):
        assert private_bytes not in content
    model_card = zipfile.ZipFile(first_wheel).read("pets/MODEL_CARD.md").decode()
    assert f"{trained_project.read_json('metrics/evaluate.json')['test']['loss']:.4g}" in model_card
    assert r"- \<\/script\>\<b\>" in model_card and "<b>" not in model_card


def test_another_model_gets_another_version_and_the_earlier_wheel_is_archived(tmp_path):
    pack_fixture(tmp_path / "one", "pets", "frozen")
    [first] = tmp_path.glob("pets-*.whl")
    first_content = first.read_bytes()
    unrelated = [tmp_path / f"{stem}-py3-none-any.whl" for stem in ("pets-1.2", "pets_2-0+sha1")]
    for path in unrelated:
        path.touch()
    pack_fixture(tmp_path / "other", "pets", "tags")
    [second] = tmp_path.glob("pets-0*.whl")
    assert second != first and all(path.exists() for path in unrelated)
    assert (tmp_path / "previous" / first.name).read_bytes() == first_content


def test_requires_python_admits_no_version_that_a_dependency_excludes(tmp_path):
    pack_fixture(tmp_path / "project", "pets", "frozen")
    [packed] = metadata.distributions(path=[str(path) for path in tmp_path.glob("*.whl")])
    specifier = SpecifierSet(packed.metadata["Requires-Python"])
    versions = list(specifier.filter(f"3.{minor}" for minor in range(30)))
    assert versions[-1] == (REPOSITORY_ROOT / ".python-version").read_text().strip()
    for dependency in resolve_distributions(packed.requires):
        supported = SpecifierSet(dependency.metadata.get("Requires-Python", ""))
        assert list(supported.filter(versions)) == versions, dependency.name


@pytest.mark.parametrize("name", ["python", "Python3", "pip3", "activate", "test", "cd", "time"])
def test_a_name_that_conflicts_with_a_command_is_rejected(name, tmp_path):
    with pytest.raises(SteadfitError, match=f"--name {name}-model"):
        pack_model(Path(), name, tmp_path, None)


@pytest.mark.parametrize(
    "name", ["", "1st", "a b", "../up", "é", "a_", "json", "class", "PIL", "pillow"]
)
def test_a_name_that_cannot_be_imported_is_rejected(name, tmp_path):
    with pytest.raises(SteadfitError, match="--name"):
        pack_model(Path(), name, tmp_path, None)


@pytest.mark.parametrize("changed_path", ["metrics/evaluate.json", "models/calibration.json"])
def test_outputs_of_another_run_are_rejected(project, changed_path):
    write_json(project.root / changed_path, {"temperature": 7})
    assert "dvc repro" in project.run_command(
        "steadfit", "pack", "--name=pets", expect_failure=True
    )
    assert not (project.root / "dist").exists()
