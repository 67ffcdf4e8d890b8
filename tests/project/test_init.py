"""`steadfit init`, from a checkout and from a wheel."""

import subprocess
import sys
import sysconfig

import pytest

from steadfit.project.init import create_project
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import REPOSITORY_ROOT, write_class_directories
from tests.support.projects import FAST_PARAMS, Project, linux_only


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "params.yaml").write_text("user content")
    with pytest.raises(SteadfitError, match=r"params\.yaml"):
        create_project(tmp_path, None)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


@linux_only
def test_installed_wheel_creates_a_project_that_trains(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [*pip, "wheel", *offline_options, "--wheel-dir", tmp_path, REPOSITORY_ROOT], check=True
    )
    # A venv with the wheel, which sees this one's packages but not its editable install.
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install_arguments = [
        "--python",
        venv / "bin/python",
        "install",
        *offline_options,
        *tmp_path.glob("*.whl"),
    ]
    subprocess.run([*pip, *install_arguments], check=True)
    [site_packages] = venv.glob("lib/*/site-packages")
    (site_packages / "parent.pth").write_text(sysconfig.get_path("purelib"))

    parent, demo = Project(tmp_path), Project(tmp_path / "demo")
    write_class_directories(tmp_path / "my photos", images_per_class=30)
    output = parent.run_command(venv / "bin/steadfit", "init", "demo", "--data", "my photos")
    assert "\n  dvc repro\n" in output
    assert not (demo.root / "steadfit/template").exists()
    assert (demo.root / "steadfit/evaluation/report/report.css").exists()
    assert demo.read_bytes(".python-version") == (REPOSITORY_ROOT / ".python-version").read_bytes()
    assert (
        demo.read_bytes("steadfit/training/linear_probe/fit.py")
        == (REPOSITORY_ROOT / "steadfit/training/linear_probe/fit.py").read_bytes()
    )
    demo.environment["PATH"] = f"{venv / 'bin'}:{demo.environment['PATH']}"
    demo.set_params(**FAST_PARAMS)
    assert "WARNING" not in demo.run_command("dvc", "repro")
    assert demo.read_json("metrics/extract.json")["classes"] == 2
    assert (demo.root / "models/model.onnx").exists()
