"""The runtime package has no side effects on a host program, and works as a copy."""

import json
import os
import shutil
import subprocess
import sys

from tests.support.builders import REPOSITORY_ROOT

MODEL_PATH = REPOSITORY_ROOT / "tests/formats/version-1/convnet.onnx"
HOST_SCRIPT = """
import json, sys
import numpy, PIL.Image

limit = PIL.Image.MAX_IMAGE_PIXELS
from {package} import Predictor

label = Predictor(sys.argv[1]).predict(numpy.zeros((8, 8), "u1")).label
limits = limit, PIL.Image.MAX_IMAGE_PIXELS
print(json.dumps({{"label": label, "modules": sorted(sys.modules), "limits": limits}}))
"""


def run_host_script(package, python_path, home):
    """Run in a minimal environment: CI variables would also disable onnxruntime's telemetry."""
    home.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(python_path)}
    environment |= {name: os.environ[name] for name in os.environ.keys() & {"SYSTEMROOT"}}
    command = [sys.executable, "-c", HOST_SCRIPT.format(package=package), MODEL_PATH]
    return json.loads(subprocess.check_output(command, cwd=home, env=environment))


def test_runtime_imports_no_other_package_and_has_no_side_effects(tmp_path):
    report = run_host_script("steadfit", REPOSITORY_ROOT, tmp_path / "home")
    subpackages = {name.split(".")[1] for name in report["modules"] if name.startswith("steadfit.")}
    assert subpackages == {"runtime"}
    assert not {"torch", "dvc", "pandas", "scipy"} & set(report["modules"])
    assert len(set(report["limits"])) == 1
    assert list((tmp_path / "home").iterdir()) == []  # no device id and no telemetry events


def test_runtime_works_when_copied_under_another_package_name(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "steadfit/runtime", tmp_path / "pets")
    report = run_host_script("pets.predictor", tmp_path, tmp_path / "home")
    assert report["label"] in "abc" and "steadfit" not in report["modules"]
