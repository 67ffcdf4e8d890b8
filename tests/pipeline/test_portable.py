"""`portable: true` gives the recorded bytes on whichever machine runs these tests.

After a change that is meant to alter the outputs: STEADFIT_RECORD=1 pytest -k recorded_hashes
"""

import hashlib
import json
import os
from pathlib import Path

import pytest
import yaml

from steadfit.core.determinism import _has_avx2, check_portable_requirements, platform
from steadfit.core.params import Params
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import TrainingHarness

HASHES_PATH = Path(__file__).with_name("portable.json")
pytestmark = pytest.mark.skipif(not _has_avx2(), reason="needs x86-64 Linux with AVX2")


@pytest.mark.parametrize("kind", ["convnet", "pretrained"])
def test_outputs_have_the_recorded_hashes(project, kind):
    if kind == "convnet":
        project.set_params(batch_size=64, augment={"shift": 1, "rotation": 10})
    else:
        project.use_tiny_backbones()
    # Neither the environment's settings nor the core count may affect the outputs.
    project.environment |= {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "3"}
    project.set_params(portable=True, threads="auto")
    stages = yaml.safe_load(project.read_bytes("dvc.lock"))["stages"]
    actual = {}
    for name, stage in stages.items():
        project.run_stage(name.partition("@")[0])
        paths = (project.root / out["path"] for out in stage["outs"])
        files = sorted(file for path in paths for file in (path, *path.glob("*")) if file.is_file())
        actual[name] = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    if os.environ.get("STEADFIT_RECORD"):
        recorded = json.loads(HASHES_PATH.read_text()) | {kind: actual}
        HASHES_PATH.write_text(json.dumps(recorded, indent=2) + "\n")
    assert actual == json.loads(HASHES_PATH.read_text())[kind]


@pytest.mark.parametrize("changes", [{}, {"dropout": 0.3}, {"model": "timm/test_resnet"}])
def test_weights_do_not_depend_on_the_core_count(prepared_dataset, changes):
    settings = {"portable": True, "pretrained": False, "batch_size": 128, "max_steps": 4} | changes
    one, three = (
        TrainingHarness(prepared_dataset, threads=count, **settings).fit().get_weight_bytes()
        for count in (1, 3)
    )
    assert one == three


def test_micro_batches_match_the_full_batch(prepared_dataset):
    settings = {"model": "lenet", "optimizer": "sgd", "batch_size": 100, "max_steps": 4, "lr": 0.1}
    full_batch, micro_batched = (
        TrainingHarness(prepared_dataset, portable=portable, **settings).fit()
        for portable in (False, True)
    )
    for a, b in zip(full_batch.model.parameters(), micro_batched.model.parameters(), strict=True):
        assert (a - b).abs().max() < 1e-5
    assert full_batch.curves[-1].train_loss == pytest.approx(
        micro_batched.curves[-1].train_loss, abs=1e-5
    )


@pytest.mark.parametrize(
    ("changes", "requirement"),
    [
        ({"device": "cuda"}, "the CPU"),
        ({"compile": True}, "compile=false"),
        ({"precision": "bfloat16"}, "float32"),
        ({"nproc": 2}, "nproc=1"),
        ({}, "python -m stages"),
    ],
)
def test_unmet_requirement_is_an_error(changes, requirement, monkeypatch):
    with pytest.raises(SteadfitError, match=requirement):
        check_portable_requirements(Params(portable=True, **changes))
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(SteadfitError, match="x86-64"):
        check_portable_requirements(Params(portable=True))
