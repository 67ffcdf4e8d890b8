"""Whether `portable: true` gives the same dvc.lock on emulated CPUs, and its overhead."""

import itertools
import os
import random
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import in_process
from benchmarks.harness import (
    FASHION_MNIST,
    Project,
    create_temp_directory,
    format_median,
    print_table,
    time_command,
)
from steadfit.core.io import compute_sha256
from steadfit.formats.dataset import Split
from steadfit.project.recipes import edit_params
from steadfit.runtime.images.bit_depth import to_pil_image

CPUS = ["native", "Haswell", "Skylake-Client", "EPYC-Rome"]
CLASS_COUNT = 3
IMAGE_COUNTS = {"convnet": 90, "pretrained": 27}
MODEL_PARAMS = {
    "convnet": {"model": "convnet", "batch_size": 64, "max_steps": 3},
    "pretrained": {"input_size": 42},
}


def compare_emulated_cpus(
    cpus: list[str] | None = None, models: list[str] | None = None, cores: list[int] | None = None
) -> None:
    """Run a small `dvc repro` with every stage under qemu-x86_64. Exit 1 if dvc.lock differs."""
    cpus = cpus or CPUS
    models = models or list(MODEL_PARAMS)
    cores = cores or [1, 2]
    lock_hashes: dict[str, set[str]] = {model: set() for model in models}
    with create_temp_directory() as directory:
        prepared = in_process.prepare_dataset(directory / "fashion", FASHION_MNIST)
        train = Split.load(prepared, "train")
        for model in models:
            _write_photos(directory / model, train, IMAGE_COUNTS[model])
        for model, cpu, core_count in itertools.product(models, cpus, cores):
            root = directory / f"{model}-{cpu}-{core_count}"
            start_time = time.perf_counter()
            data = {"source": f"../{model}"}
            Project.create(root, portable=True, tensorboard=False, data=data, **MODEL_PARAMS[model])
            if cpu != "native":  # qemu 7.2 fails on a thread that starts after a fork
                edit_params(root / "params.yaml", {"num_workers": 1})
            _run_emulated_pipeline(root, cpu, core_count)
            lock_hash = compute_sha256(root / "dvc.lock")[:16]
            lock_hashes[model].add(lock_hash)
            seconds = time.perf_counter() - start_time
            print(f"{lock_hash} {model} {cpu}, {core_count} cores, {seconds:.0f} s", flush=True)
    if any(len(hashes) > 1 for hashes in lock_hashes.values()):
        sys.exit(1)


def _write_photos(directory: Path, train: Split, count: int) -> None:
    for row in np.flatnonzero(train.labels < CLASS_COUNT)[:count]:
        path = directory / f"{train.labels[row]}/{row}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(train.images[row]).save(path)


def _run_emulated_pipeline(root: Path, cpu: str, core_count: int) -> None:
    """Run DVC natively, with a `python` wrapper first on PATH that starts each stage in qemu."""
    wrapper = root.with_name(f"{root.name}-bin") / "python"
    wrapper.parent.mkdir()
    emulator = [] if cpu == "native" else ["qemu-x86_64", "-cpu", cpu]
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*emulator, sys.executable])} "$@"\n')
    wrapper.chmod(0o755)
    core_ids = random.sample(sorted(os.sched_getaffinity(0)), core_count)
    cpu_list = ",".join(map(str, core_ids))
    command = ["taskset", "--cpu-list", cpu_list, sys.executable, "-m", "dvc", "repro"]
    environment = os.environ | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


def measure_portable_overhead(runs: int = 1) -> None:
    """Time the default run with `portable`, alternating with a float32 run limited to AVX2."""
    avx2_prefix = ("env", "ATEN_CPU_CAPABILITY=avx2", "ONEDNN_MAX_CPU_ISA=AVX2")
    variants = {"float32": {"precision": "float32"}, "portable": {"portable": True}}
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    results = {}
    with create_temp_directory() as directory:
        for run_index in range(runs):
            for variant, params in variants.items():
                root = directory / f"{variant}{run_index}"
                project = Project.create(root, device="cpu", **params)
                times[variant].append(time_command(*avx2_prefix, "dvc", "repro", cwd=root).seconds)
                digest = compute_sha256(root / "models/model.safetensors")
                results[variant] = f"{project.read_accuracy():.2%}", digest
    rows = []
    for variant, seconds in times.items():
        ratio = statistics.median(seconds) / statistics.median(times["float32"])
        rows.append([variant, format_median(seconds), f"{ratio:.2f}", *results[variant]])
    print_table(["", "seconds", "× float32", "test", "SHA-256 of the model"], rows)
