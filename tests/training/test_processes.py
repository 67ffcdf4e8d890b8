"""The train stage in real processes: signals, resuming, and distributed training."""

import signal
import socket
import time

import numpy as np
import psutil
import pytest
from safetensors.numpy import load

from steadfit.training.callbacks.run_record import read_run_records
from tests.support.projects import linux_only

pytestmark = linux_only

MODEL_PATH = "models/model.safetensors"
TRAIN_COMMAND = ("python", "-m", "stages.train")


@pytest.fixture
def stochastic_project(project):
    """A project with dropout and augmentation, which saves a checkpoint after every step."""
    project.set_params(
        epochs=12,
        batch_size=16,
        widths=[8, 8, 8],
        dropout=0.3,
        checkpoint_seconds=0,  # so that most signals arrive during a save
        tensorboard=False,
        augment={"flip": True, "shift": 1, "erase": 0.3, "custom": "custom.example:noise"},
    )
    project.run_stage("normalize")
    return project


def train_until_epoch(project, epoch):
    """Start the train stage, and return its running process once `epoch` has ended."""
    # A shell's background job inherits an ignored SIGINT, and pytest may be running as one.
    process = project.start_process(
        *TRAIN_COMMAND, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    for line in process.stdout:
        if line.startswith("epoch") and int(line.split()[1].split("/")[0]) >= epoch:
            time.sleep(0.02)  # into the next epoch
            return process
    pytest.fail(f"training ended before epoch {epoch}")


def interrupt_training(project, epoch, signal_number=signal.SIGKILL):
    """Send `signal_number` to the train stage after `epoch`, and return the exit code."""
    process = train_until_epoch(project, epoch)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[0]
    return process.returncode


def read_outputs(project):
    paths = MODEL_PATH, "plots/curves.csv", "metrics/train.json"
    return [project.read_bytes(path) for path in paths]


def load_curves(project):
    return np.loadtxt(project.read_bytes("plots/curves.csv").splitlines()[1:], delimiter=",")


def test_repeatedly_interrupted_run_is_bit_identical(stochastic_project):
    project = stochastic_project
    project.run_stage("train")
    expected = read_outputs(project)
    (project.root / MODEL_PATH).unlink()
    project.set_params(tensorboard=True)  # which must not change the outputs either
    signals = {1: signal.SIGKILL, 3: signal.SIGINT, 5: signal.SIGTERM, 7: signal.SIGKILL}
    exit_codes = [interrupt_training(project, epoch, signals[epoch]) for epoch in signals]
    assert exit_codes == [-9, 130, 143, -9]
    assert not (project.root / MODEL_PATH).exists()
    assert "Resuming after step" in project.run_stage("train")
    assert read_outputs(project) == expected
    assert list((project.root / "runs/resume").iterdir()) == []
    *_, record = read_run_records(project.root / "runs").values()
    assert [row["epoch"] for row in record.rows] == list(range(1, 13))


def test_checkpoint_is_ignored_if_inputs_changed_or_corrupt(stochastic_project):
    project = stochastic_project
    project.set_params(epochs=6)
    interrupt_training(project, 2)
    [checkpoint_path] = project.root.glob("runs/resume/*/state")
    project.set_params(lr=0.02)
    assert "Resuming" not in project.run_stage("train")
    project.set_params(lr=0.01)
    requirements = project.read_bytes("requirements.txt")
    (project.root / "requirements.txt").write_bytes(requirements + b"# edited\n")
    assert "Resuming" not in project.run_stage("train")
    expected = read_outputs(project)

    (project.root / "requirements.txt").write_bytes(requirements)
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-4] + b"rot!")
    assert "is corrupt, so training restarts" in project.run_stage("train")
    assert read_outputs(project) == expected


@pytest.mark.parametrize("tensorboard", [False, True])
def test_full_disk_reports_error_and_writes_no_model(stochastic_project, tensorboard):
    project = stochastic_project
    (project.root / MODEL_PATH).unlink()
    project.set_params(tensorboard=tensorboard)
    output = project.run_command("prlimit", "--fsize=9000", *TRAIN_COMMAND, expect_failure=True)
    assert "Cannot write runs/" in output and "free space" in output
    assert not (project.root / MODEL_PATH).exists()


def test_killing_rank_or_launcher_stops_all_and_resume_is_bit_identical(stochastic_project):
    project = stochastic_project
    project.set_params(nproc=2)
    project.run_stage("train")
    expected = read_outputs(project)
    launcher = train_until_epoch(project, 3)
    ranks = psutil.Process(launcher.pid).children()
    ranks[1].kill()
    assert "so all were stopped" in launcher.communicate(timeout=60)[0]
    assert launcher.returncode == 1 and not any(rank.is_running() for rank in ranks)
    launcher = train_until_epoch(project, 4)
    launcher.kill()  # its ranks must exit too
    assert "epoch 12/12" not in launcher.communicate(timeout=60)[0]
    assert "Resuming after step" in project.run_stage("train")
    assert read_outputs(project) == expected


def test_two_nodes_match_one_process_within_rounding(project):
    # An odd batch size, so that the ranks' shards differ in size.
    project.set_params(
        model="cnn", optimizer="sgd", batch_size=21, augment={"shift": 1, "flip": True}
    )
    assert "written for other params" in project.run_stage("train", expect_failure=True)
    project.run_stage("normalize")
    project.run_stage("train")
    expected_weights, expected_curves = load(project.read_bytes(MODEL_PATH)), load_curves(project)

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ("torchrun", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    nodes = [
        project.start_process(*torchrun, f"--node-rank={rank}", "-m", "stages.train")
        for rank in (0, 1)
    ]
    outputs = [node.communicate(timeout=120)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "epoch 2/2" in outputs[0] and "epoch" not in outputs[1]
    assert b'nproc\\": 2' in project.read_bytes(MODEL_PATH)
    for name, weight in load(project.read_bytes(MODEL_PATH)).items():
        np.testing.assert_allclose(weight, expected_weights[name], atol=1e-5)
    np.testing.assert_allclose(load_curves(project), expected_curves, atol=1e-5)
