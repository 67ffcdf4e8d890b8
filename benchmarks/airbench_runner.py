"""Run Keller Jordan's airbench94_muon.py as a peer, in a process of its own.

Usage: python airbench_runner.py SCRIPT RUN_COUNT, in a directory that has cifar10/train.pt and
cifar10/test.pt. The first run compiles, and RUN_COUNT more follow it.
"""

import importlib
import sys
import time
from pathlib import Path

import torch


def main(script_path: Path, run_count: int) -> None:
    sys.path.insert(0, str(script_path.parent))
    airbench = importlib.import_module(script_path.stem)
    model = airbench.CifarNet().cuda().to(memory_format=torch.channels_last)
    model.compile(mode="max-autotune")
    airbench.main(0, model)
    print(f"first run ended at {time.time()}")
    for run_index in range(1, run_count + 1):
        airbench.main(run_index, model)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
