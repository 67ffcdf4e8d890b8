"""Checkpoints for resuming a run.

Batch order, augmentation and dropout are functions of the step, so no generator state is saved.
torch is imported only to read or write a checkpoint, which a run without steps never does.
"""

import hashlib
import os
import shutil
import time
from pathlib import Path

from steadfit.core.io import open_atomic
from steadfit.training.results import Callback, TrainerState

_DIGEST_SIZE = hashlib.sha256().digest_size


class CheckpointCallback(Callback):
    """Saves the trainer's state periodically, as a SHA-256 digest followed by safetensors.

    `directory` must be specific to the run key.
    """

    def __init__(self, directory: Path, interval_seconds: float) -> None:
        self.path = directory / "state"
        self.interval_seconds = interval_seconds
        self._last_save_time = time.monotonic()

    def load(self) -> TrainerState | None:
        """Return the saved state, or None if the checkpoint is missing or corrupt."""
        if not self.path.exists():
            return None
        file_bytes = self.path.read_bytes()
        checksum, content = file_bytes[:_DIGEST_SIZE], file_bytes[_DIGEST_SIZE:]
        if hashlib.sha256(content).digest() != checksum:
            print(f"The checkpoint {self.path} is corrupt, so training restarts from step 0.")
            return None
        import safetensors.torch

        return safetensors.torch.load(content)

    def on_step_end(self, state: TrainerState) -> None:
        if time.monotonic() - self._last_save_time < self.interval_seconds:
            return
        import safetensors.torch

        from steadfit.models.serialization import to_serializable_tensors

        content = safetensors.torch.save(to_serializable_tensors(state))
        with open_atomic(self.path) as file:
            file.write(hashlib.sha256(content).digest())
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._last_save_time = time.monotonic()

    def delete_checkpoint(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)
