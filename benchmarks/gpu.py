"""GPU speed against the plain loop and airbench, and GPU reproducibility checks."""

import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import in_process
from benchmarks.gpu_cifar import compare_on_cifar
from benchmarks.harness import (
    FASHION_MNIST,
    Project,
    create_temp_directory,
    format_median,
    print_table,
    time_command,
)
from benchmarks.speed import run_peer
from steadfit.core.processes import count_physical_cores
from steadfit.project.recipes import edit_params


def run_gpu_benchmarks(
    photos: Path | None = None,
    cifar: Path | None = None,
    airbench: Path | None = None,
    fashion: bool = True,
    runs: int = 3,
) -> None:
    """Run all GPU checks. --photos and --cifar are sources; --airbench is airbench94_muon.py."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    gpu_name, core_count = torch.cuda.get_device_name(), count_physical_cores()
    print(f"{gpu_name} with torch {torch.__version__} and {core_count} cores")
    with create_temp_directory() as directory:
        rows = []
        if fashion:
            rows.append(["Fashion-MNIST", *_measure_pipeline(directory / "fashion", None, "cuda")])
        for device in ("cuda", "cpu") if photos else ():
            cells = _measure_pipeline(directory / device, photos, device)
            rows.append([f"photos on {device}", *cells])
        if rows:
            print_table(["", "seconds", "test", "ONNX MB", "embed seconds", "verify"], rows)
        if fashion:
            prepared = _check_reproducibility(directory / "reproducibility")
            _measure_fashion_mnist(directory, prepared, runs)
        if cifar:
            script = airbench.resolve() if airbench else None
            compare_on_cifar(directory, cifar.resolve(), script, runs)


def _measure_pipeline(root: Path, source: Path | None, device: str) -> list[str]:
    """Run with default params, and then `steadfit verify`, which fails if any byte differs."""
    project = Project.create(root, source and source.resolve(), device=device)
    run = project.run_pipeline()
    verification = time_command("steadfit", "verify", cwd=root).output.splitlines()[-1]
    embed_seconds = ""
    if source:  # time the whole process, now that the weights are downloaded
        shutil.rmtree(root / "runs/features")
        embed_seconds = f"{project.run_stage('embed').seconds:.0f}"
    has_test = "test" in project.read_metrics("evaluate")  # a small source has no test split
    accuracy = f"{project.read_accuracy():.2%}" if has_test else ""
    onnx_mb = (root / "models/model.onnx").stat().st_size / 1e6
    return [f"{run.seconds:.0f}", accuracy, f"{onnx_mb:.0f}", embed_seconds, verification]


def _check_reproducibility(root: Path) -> Path:
    """Check resuming after SIGKILL, and CPU evaluation. Return the prepared data's directory."""
    params = {"epochs": 12, "dropout": 0.2, "checkpoint_seconds": 0.2, "augment": {"erase": 0.3}}
    project = Project.create(root, **params)
    project.run_stages_before_train()

    def train_and_read_weights() -> bytes:
        project.run_stage("train")
        return (root / "models/model.safetensors").read_bytes()

    expected_weights = train_and_read_weights()
    command = [sys.executable, "-u", "-m", "stages.train"]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("epoch 6/"))
        process.send_signal(signal.SIGKILL)
    has_checkpoint = any(root.glob("runs/resume/*/state"))
    is_identical = has_checkpoint and train_and_read_weights() == expected_weights
    rows = [["a second run, killed and resumed, is bit-identical", is_identical]]
    for device in ("cuda", "cpu"):
        edit_params(root / "params.yaml", {"device": device})
        project.run_stage("evaluate")
        rows.append([f"test accuracy on {device}", f"{project.read_accuracy():.2%}"])
    print_table(["check", "result"], rows)
    return root / "data/prepared"


def _measure_fashion_mnist(directory: Path, prepared: Path, run_count: int) -> None:
    without_val = in_process.prepare_dataset(directory / "whole", FASHION_MNIST, val_fraction=0)
    peer_epochs, epochs = 2, 10
    peer_seconds = run_peer("plain", directory, peer_epochs, "cuda")["seconds"] / peer_epochs
    in_process.train_model(without_val, "tutorial-cnn", epochs=1)  # initializes CUDA
    seconds = [
        in_process.train_model(without_val, "tutorial-cnn", epochs=epochs).seconds / epochs
        for _ in range(run_count)
    ]
    ratio = f"{peer_seconds / statistics.median(seconds):.0f}"
    print_table(
        ["cnn", "seconds per epoch", "× steadfit"],
        [["steadfit", format_median(seconds, ".3f"), 1], ["plain", f"{peer_seconds:.2f}", ratio]],
    )
    runs = [in_process.train_model(prepared, "gpu-fashion", seed=seed) for seed in range(run_count)]
    accuracy = statistics.mean(run.compute_accuracy("test") for run in runs)
    row = ["gpu-fashion", format_median([run.seconds for run in runs], ".2f"), f"{accuracy:.2%}"]
    print_table(["", "training seconds", "mean test accuracy"], [row])
