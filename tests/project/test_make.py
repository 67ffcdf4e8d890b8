"""`make venv` with the real uv, on a project whose packages are generated local wheels."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from steadfit.project.pack.wheel import Wheel
from tests.support.builders import REPOSITORY_ROOT
from tests.support.projects import linux_only

pytestmark = linux_only

UV = shutil.which("uv") or max(REPOSITORY_ROOT.glob(".uv/*/bin/uv"), default=None)
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import shutil

def build_editable(wheel_directory, *arguments, **options):
    shutil.copy("../wheels/toy-1-py3-none-any.whl", wheel_directory)
    return "toy-1-py3-none-any.whl"
"""
PYTHON_VERSION = "{}.{}".format(*sys.version_info)


def write_wheel(directory, name, version="1", requirements=(), files=None):
    """Write a wheel with a command `name`, which prints its `sys.prefix`."""
    module = name.replace("-", "_")
    files = files or {f"{module}.py": b"import sys\ndef main(): print(sys.prefix)\n"}
    wheel = Wheel(name, version, "", "", ">=3", list(requirements), f"{module}:main", files)
    with (directory / wheel.file_name).open("wb") as file:
        wheel.write(file)


@pytest.fixture
def root(tmp_path, monkeypatch):
    if not UV:
        pytest.skip("Needs uv on PATH, or in .uv/, where `make venv` installs it.")
    root = tmp_path / "my project"
    for directory in (root, tmp_path / "wheels", tmp_path / "bin"):
        directory.mkdir()
    shutil.copyfile(REPOSITORY_ROOT / "Makefile", root / "Makefile")
    (root / ".python-version").write_text(f"{PYTHON_VERSION}\n")
    (root / "requirements.txt").write_text("pinned==1\n")
    (root / "pyproject.toml").write_text(PYPROJECT)
    (root / "backend.py").write_text(BACKEND)
    for name in ("toy", "pinned", "extra"):
        write_wheel(tmp_path / "wheels", name)

    (tmp_path / "bin/uv").symlink_to(UV)
    (tmp_path / "bin/python3").symlink_to(Path(sys.executable).resolve())
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    for name in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "PYTHON", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "uv.toml").write_text(
        'offline = true\nno-index = true\nfind-links = ["wheels"]\ncache-dir = "../uv-cache"\n'
    )
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    return root


def run_make(root, *variables, expect_failure=False):
    result = subprocess.run(["make", "venv", *variables], cwd=root, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert bool(result.returncode) == expect_failure, output
    return output


def run_uv_pip(root, *arguments):
    subprocess.run(["uv", "pip", *arguments], cwd=root, check=True)


def list_installed(root):
    return {path.stem for path in root.glob(".venv/lib/*/site-packages/*.dist-info")}


def test_make_restores_pins_and_keeps_packages_that_the_user_installed(root):
    assert "Creating .venv" in run_make(root)
    run_uv_pip(root, "install", "extra")
    run_uv_pip(root, "uninstall", "pinned")
    assert run_make(root) == ""
    assert list_installed(root) == {"toy-1", "pinned-1", "extra-1"}


def test_an_up_to_date_venv_needs_no_index_and_no_build(root, tmp_path):
    run_make(root)
    shutil.rmtree(tmp_path / "wheels")
    assert run_make(root) == ""


def test_an_appended_requirement_is_installed_with_its_dependencies(root, tmp_path):
    run_make(root)
    write_wheel(tmp_path / "wheels", "appended", requirements=["extra"])
    (root / "requirements.txt").write_text("pinned==1\nappended\n")
    run_make(root)
    assert {"appended-1", "extra-1"} <= list_installed(root)


def test_make_preserves_another_cuda_build_of_torch_and_its_libraries(root, tmp_path):
    for torch_version, cuda_version in (("2", "13"), ("2+cu126", "12")):
        write_wheel(tmp_path / "wheels", "cuda-toolkit", cuda_version)
        write_wheel(tmp_path / "wheels", "torch", torch_version, [f"cuda-toolkit=={cuda_version}"])
    (root / "requirements.txt").write_text("cuda-toolkit==13\ntorch==2\n")
    run_make(root)
    assert list_installed(root) == {"toy-1", "torch-2", "cuda_toolkit-13"}
    run_uv_pip(root, "install", "torch==2+cu126")
    run_make(root)
    assert list_installed(root) == {"toy-1", "torch-2+cu126", "cuda_toolkit-12"}


def test_make_recreates_the_venv_of_a_moved_project(root, tmp_path):
    run_make(root)
    moved = root.rename(tmp_path / "moved")
    run_make(moved)
    assert subprocess.check_output(moved / ".venv/bin/pinned", text=True) == f"{moved}/.venv\n"
    [direct_url_path] = moved.glob(".venv/lib/*/site-packages/toy-1.dist-info/direct_url.json")
    assert moved.as_uri() in direct_url_path.read_text()


def test_a_venv_of_another_python_version_is_replaced(root):
    (root / ".venv/bin").mkdir(parents=True)
    (root / ".venv/bin/python").write_text("#!/bin/sh\necho Python 3.11.7\n")
    (root / ".venv/bin/python").chmod(0o755)
    (root / ".venv/pyvenv.cfg").write_text("version = 3.11.7\n")
    (root / ".venv/installed").touch()  # written by releases up to 0.3.0
    run_make(root)
    assert f"version_info = {PYTHON_VERSION}" in (root / ".venv/pyvenv.cfg").read_text()
    assert list_installed(root) == {"toy-1", "pinned-1"}


@pytest.mark.parametrize(
    "contents",
    [{"bin/notes.txt": "text"}, {"pyvenv.cfg": "version = 3.9.2", "thesis.tex": "text"}],
)
def test_a_directory_with_other_files_is_not_deleted(root, contents):
    (root / ".venv/bin").mkdir(parents=True)
    for name, text in contents.items():
        (root / ".venv" / name).write_text(text)
    assert "Move or delete it" in run_make(root, expect_failure=True)
    assert {name: (root / ".venv" / name).read_text() for name in contents} == contents


def test_a_symlinked_venv_is_not_deleted(root, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/pyvenv.cfg").write_text("version = 3.9.2")
    (root / ".venv").symlink_to(tmp_path / "shared")
    assert "Move or delete it" in run_make(root, expect_failure=True)
    assert os.listdir(tmp_path / "shared") == ["pyvenv.cfg"]


def test_without_uv_and_ensurepip_pip_installs_the_pinned_uv_into_the_project(root, tmp_path):
    if shutil.which("uv", path=os.defpath):
        pytest.skip("uv is installed system-wide.")
    (tmp_path / "bin/uv").unlink()
    assert "install python3-venv" in run_make(root, "PYTHON=false", expect_failure=True)

    [version] = re.findall(r"UV_VERSION := (\S+)", (root / "Makefile").read_text())
    launcher = f"import os, sys\ndef main(): os.execv({str(UV)!r}, sys.argv)\n"
    write_wheel(tmp_path / "wheels", "uv", version, files={"uv.py": launcher.encode()})
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ntest "$2" != venv && exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    run_make(root, f"PYTHON={python}", f"PYTHONPATH={root}/.uv/{version}")
    assert list_installed(root) == {"toy-1", "pinned-1"}
