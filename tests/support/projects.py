"""Real projects in temporary directories, driven through the commands that users type."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from steadfit.project.init import create_project
from steadfit.project.recipes import edit_params
from tests.support.builders import (
    REPOSITORY_ROOT,
    TINY_PRESETS,
    write_class_directories,
    write_tiny_preset_weights,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process tools")
SPECIAL_CHARACTER_CLASSES = ("</script><b>", "=1+1", '猫 $x$ "q"')
FAST_PARAMS = {
    "model": "convnet",
    "epochs": 2,
    "batch_size": 8,
    "threads": 1,
    "device": "cpu",
    "num_workers": 1,
}
# Runs in a small process, since a child inherits its parent's peak RSS.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", f"stages.{sys.argv[1]}"], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def extract_shell_blocks(document):
    return re.findall(r"```sh\n(.*?)```", document.read_text(), re.DOTALL)


def find_shell_block(text, document):
    return next(block for block in extract_shell_blocks(document) if text in block)


def run_stage_on_nodes(machines, stage):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = ("torchrun", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    nodes = [
        machine.start_process(*torchrun, f"--node-rank={rank}", "-m", f"stages.{stage}")
        for rank, machine in enumerate(machines)
    ]
    return [node.communicate(timeout=300)[0] for node in nodes]


class Project:
    def __init__(self, root):
        self.root = root
        # Bytecode caching is on, as it is for users.
        self.environment = {
            name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"
        }
        self.environment |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "DVC_SITE_CACHE_DIR": str(root.parent / "dvc-site"),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(root.parent / "hub"),
        }

    @classmethod
    def create(cls, root):
        """Create an untrained project whose three class names have special characters."""
        create_project(root, None)
        project = cls(root)
        photos = write_class_directories(
            root.with_name("originals") / "photos", ("a", "b", "c"), images_per_class=70
        )
        names = dict(zip("abc", SPECIAL_CHARACTER_CLASSES, strict=True))
        rows = [
            (path.name, names[path.parent.name].replace('"', '""'))
            for path in sorted(photos.glob("*/*"))
        ]
        table = "file,label\n" + "".join(f'{name},"{label}"\n' for name, label in rows)
        (photos / "labels.csv").write_text(table, encoding="utf-8")
        project.set_params(**FAST_PARAMS, data={"val_fraction": 0.2, "test_fraction": 0.1})
        project.run_command("git", "config", "user.name", "test")
        project.run_command("git", "config", "user.email", "test@localhost")
        project.run_command("steadfit", "add", photos)
        return project

    def copy_to(self, root):
        return Project(shutil.copytree(self.root, root, symlinks=True))

    def start_process(self, *command, **options):
        return subprocess.Popen(
            command,
            cwd=self.root,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run_command(self, *command, expect_failure=False, **options):
        """Run `command` in the project, check its exit status, and return stdout with stderr."""
        process = self.start_process(*command, **options)
        output = process.communicate(timeout=600)[0]
        assert bool(process.returncode) == expect_failure, output
        assert "Traceback" not in output, output
        return output

    def measure_peak_memory_gb(self, stage):
        """Run `stage`, and return its peak RSS."""
        return (
            int(self.run_command("python", "-c", _PEAK_MEMORY_SCRIPT, stage).split()[-1])
            * 1024
            / 1e9
        )

    def run_stage(self, name, **options):
        return self.run_command("python", "-m", f"stages.{name}", **options)

    def set_params(self, **values):
        edit_params(self.root / "params.yaml", values)

    def use_tiny_backbones(self):
        """Replace the preset backbones in the project's library with tiny random ones."""
        pins = write_tiny_preset_weights(self.root / "models/weights")
        timm_registrations = (REPOSITORY_ROOT / "tests/support/tiny_backbones.py").read_text()
        additions = {
            "models/registry.py": f"PINNED_CHECKPOINTS |= {pins!r}\nPRESETS = {TINY_PRESETS!r}",
            "models/backbones/library.py": timm_registrations,
        }
        for name, code in additions.items():
            with (self.root / "steadfit" / name).open("a") as file:
                file.write(f"{code}\n")
        self.environment["PYTHONPATH"] = "."  # so that `steadfit` is this copy, as after `make`
        self.set_params(
            model="auto", epochs="auto", batch_size="auto", weights_folder="models/weights"
        )

    def commit_all(self):
        self.run_command("git", "add", "--all")
        self.run_command("git", "commit", "--allow-empty", "-m", "results")

    def read_bytes(self, path):
        return (self.root / path).read_bytes()

    def read_json(self, path):
        return json.loads(self.read_bytes(path))

    def get_stale_stages(self):
        return set(json.loads(self.run_command("dvc", "status", "--json")))
