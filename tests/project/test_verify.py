"""`steadfit verify`, on locks from this environment and from others."""

import shutil
from dataclasses import replace
from hashlib import md5

import numpy as np
import pytest

from steadfit.formats.outcomes import CACHED_OUTCOMES_PATH, GIT_OUTCOMES_PATH, RunPredictions
from steadfit.project import verify
from steadfit.project.repository import run_dvc
from steadfit.runtime.errors import SteadfitError


def get_mtimes(project):
    files = (path for path in project.root.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.stat().st_mtime_ns for path in files if path.is_file()}


def test_verify_passes_on_a_clean_project_and_modifies_nothing(project):
    before = get_mtimes(project)
    output = project.run_command("steadfit", "verify")
    assert "Verified" in output and "epoch 2/2" in output
    assert get_mtimes(project) == before


def test_nondeterministic_stage_is_reported(project, monkeypatch):
    def rerun_only_audit(copy_root, *arguments, **options):
        """Copy the other stages' outputs, which the test above shows to be reproducible."""
        shutil.copy(project.root / "dvc.lock", copy_root)
        for name in ("data/prepared", "models", "reports", "metrics"):
            shutil.copytree(project.root / name, copy_root / name, dirs_exist_ok=True)
        run_dvc(copy_root, *arguments, "--force", "--single-item", "audit", **options)

    monkeypatch.setattr(verify, "run_dvc", rerun_only_audit)
    script = project.root / "stages/audit.py"
    nondeterministic_call = (
        'findings.compute_metrics(results) | {"x": __import__("time").time_ns()}'
    )
    script.write_text(
        script.read_text().replace("findings.compute_metrics(results)", nondeterministic_call)
    )
    project.run_command("dvc", "repro")
    with pytest.raises(SteadfitError, match=r"(?s)stage that differs is audit.*not deterministic"):
        verify.verify_project(project.root)


@pytest.fixture
def stub_rebuild(trained_project, monkeypatch):
    """Replace `dvc repro` with a copy of the results that it is known to produce."""

    def copy_results(copy_root, *_, **__):
        shutil.copy(trained_project.root / "dvc.lock", copy_root)
        shutil.copytree(trained_project.root / "reports", copy_root / "reports")

    monkeypatch.setattr(verify, "run_dvc", copy_results)


def simulate_foreign_lock(project, changed_count=0, **environment):
    """Record `environment` and `changed_count` other test predictions. Return the test size."""
    lock, path = project.root / "dvc.lock", project.root / GIT_OUTCOMES_PATH
    old_md5 = md5(path.read_bytes()).hexdigest()
    predictions = RunPredictions.from_json(project.read_bytes(CACHED_OUTCOMES_PATH), "")
    test = predictions.splits["test"]
    test["predicted"] = (test["predicted"] + (np.arange(len(test["key"])) < changed_count)) % 3
    replace(predictions, environment=predictions.environment | environment).save(path)
    model = "path: models/model.safetensors\n      hash: md5\n      md5: "
    text = lock.read_text().replace(old_md5, md5(path.read_bytes()).hexdigest())
    lock.write_text(text.replace(model, model + "f"))
    return len(test["key"])


@pytest.mark.usefixtures("stub_rebuild")
@pytest.mark.parametrize(
    ("changed_count", "expected_exit_code", "expected_text"),
    [(1, 3, "is not statistically significant"), (12, 4, "is statistically significant")],
)
def test_lock_from_other_hardware_is_compared_by_predictions(
    project, changed_count, expected_exit_code, expected_text
):
    image_count = simulate_foreign_lock(project, changed_count, processor="Z80")
    text, exit_code = verify.verify_project(project.root)
    assert exit_code == expected_exit_code and expected_text in text and "Z80" in text
    assert "Differing stages: train, evaluate." in text
    assert f"{1 - changed_count / image_count:.2%} of" in text

    lock = project.root / "dvc.lock"
    lock.write_text(lock.read_text().replace("lr: 0.01", "lr: 0.5"))
    with pytest.raises(SteadfitError, match=r"(?s)out of date for the stage train.*lr"):
        verify.verify_project(project.root)


@pytest.mark.usefixtures("stub_rebuild")
def test_a_portable_lock_must_match_exactly(project):
    simulate_foreign_lock(project, portable=True, torch="0.1")
    with pytest.raises(SteadfitError, match=r"(?s)differs is train.*torch: 0.1 in the lock"):
        verify.verify_project(project.root)
