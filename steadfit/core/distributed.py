"""Multi-process training with torchrun and DistributedDataParallel.

A single process is a process group of size 1, whose operations do not import torch.
"""

import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from steadfit.core.io import create_temp_directory
from steadfit.core.processes import exit_with_parent
from steadfit.runtime.errors import SteadfitError, summarize_error

if TYPE_CHECKING:
    from torch import Tensor, nn

_LAUNCHER_PID_VARIABLE = "STEADFIT_LAUNCHER_PID"
# The path of the file in which a failing worker writes its error message for the launcher.
_ERROR_FILE_VARIABLE = "STEADFIT_ERROR_FILE"


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank, and collective operations that also work with a single process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # the rank among the processes on this machine

    @classmethod
    def get_current(cls) -> "ProcessGroup":
        """Return the initialized torch.distributed group, or else a single-process group."""
        if is_torchrun_worker() and (distributed := _import_distributed()).is_initialized():
            local_rank = int(os.environ["LOCAL_RANK"])
            return cls(distributed.get_rank(), distributed.get_world_size(), local_rank)
        return cls()

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that prints and writes outputs."""
        return self.rank == 0

    @property
    def is_local_main_process(self) -> bool:
        """Whether this is local rank 0, which writes the files that each machine needs."""
        return self.local_rank == 0

    def get_shard(self, start: int, stop: int) -> slice:
        """Return this rank's slice of `range(start, stop)`. Shards have no overlap or padding."""
        row_count = stop - start
        shard_start = start + row_count * self.rank // self.world_size
        shard_stop = start + row_count * (self.rank + 1) // self.world_size
        return slice(shard_start, shard_stop)

    def all_reduce_sum(self, tensor: "Tensor") -> "Tensor":
        """Sum `tensor` in place across all ranks, and return it."""
        if self.world_size > 1:
            with _wrap_collective_errors():
                _import_distributed().all_reduce(tensor)
        return tensor

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        """Return every rank's `array`, stacked along a new first axis."""
        if self.world_size == 1:
            return array[None]
        import torch

        tensors = [torch.tensor(array) for _ in range(self.world_size)]
        with _wrap_collective_errors():
            _import_distributed().all_gather(tensors, torch.tensor(array))
        return torch.stack(tensors).numpy()

    def is_equal_across_ranks(self, content: bytes) -> bool:
        """Return whether all ranks passed the same `content`, by comparing SHA-256 digests."""
        digests = self.all_gather(np.array(list(hashlib.sha256(content).digest())))
        return bool((digests == digests[0]).all())

    def barrier(self) -> None:
        """Block until every rank has reached this call."""
        if self.world_size > 1:
            with _wrap_collective_errors():
                _import_distributed().barrier()

    @contextmanager
    def run_local_main_first(self) -> Iterator[None]:
        """Run the block on each machine's local rank 0, and then on the other ranks."""
        if not self.is_local_main_process:
            self.barrier()
        yield
        if self.is_local_main_process:
            self.barrier()

    def broadcast(self, *tensors: "Tensor") -> None:
        """Overwrite `tensors` in place with their values on rank 0."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            buffer = tensor.detach().to(_get_backend_device()).contiguous()
            _import_distributed().broadcast(buffer, 0)
            tensor.detach().copy_(buffer)

    def wrap_ddp(self, module: "nn.Module") -> "nn.Module":
        """Wrap `module` in DistributedDataParallel if there are several processes."""
        if self.world_size == 1:
            return module
        from torch.nn.parallel import DistributedDataParallel

        # find_unused_parameters also stops DDP from rebuilding its gradient buckets after the first
        # step. That would change the summation order, so a resumed run would not be bit-identical.
        return DistributedDataParallel(module, find_unused_parameters=True)


def is_torchrun_worker() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ  # the same test as torch's is_torchelastic_launched


def is_nonzero_rank() -> bool:
    """Return whether torchrun started this process with a rank other than 0."""
    return is_torchrun_worker() and int(os.environ["RANK"]) > 0


@contextmanager
def join_process_group(
    world_size: int, device_type: str, timeout: timedelta | None = None
) -> Iterator[ProcessGroup]:
    """Initialize torch.distributed for the block, unless `world_size` is 1.

    `device_type` is that of the tensors to send. `timeout` limits each wait for other ranks.
    """
    if is_torchrun_worker():
        # In a venv on Windows, the direct parent is a redirector that outlives the launcher.
        exit_with_parent(int(os.environ.get(_LAUNCHER_PID_VARIABLE, os.getppid())))
    if world_size == 1:
        yield ProcessGroup()
        return
    distributed = _import_distributed()
    use_nccl = device_type == "cuda" and distributed.is_nccl_available()  # Windows has no NCCL
    with _forward_errors_to_launcher():
        with _wrap_collective_errors():
            distributed.init_process_group("nccl" if use_nccl else "gloo", timeout=timeout)
        process_group = ProcessGroup.get_current()
        yield process_group
        process_group.barrier()
    distributed.destroy_process_group()


def launch_torchrun(module_name: str, process_count: int) -> None:
    """Run `python -m module_name` in `process_count` processes. If one fails, all are stopped."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"  # the param `threads` overrides this
        # OpenBLAS rounding depends on the thread count, so use that of a single-process run.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(os.cpu_count()))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ[_LAUNCHER_PID_VARIABLE] = str(os.getpid())
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # A file rendezvous has no TCP store to share, so rank 0 creates the process group's store.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with create_temp_directory() as temp_directory:
        error_path = temp_directory / "error"
        os.environ[_ERROR_FILE_VARIABLE] = str(error_path)
        try:
            run.main(
                [
                    "--rdzv-backend=c10d",
                    "--rdzv-conf=store_type=file",
                    f"--rdzv-endpoint={temp_directory / 'rendezvous'}",
                    "--local-addr=127.0.0.1",
                    f"--nproc-per-node={process_count}",
                    "-m",
                    module_name,
                ]
            )
        except SignalException as error:
            sys.exit(128 + error.sigval)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            worker_message = error_path.read_text(encoding="utf-8") if error_path.exists() else ""
            raise SteadfitError(
                f"{worker_message}Process {rank} exited with code {failure.exitcode}, so all were "
                "stopped. Run the same command to resume from the saved state."
            ) from None


def _import_distributed() -> Any:
    import torch.distributed

    return torch.distributed


def _get_backend_device() -> str:
    """Return the device type of the tensors that the backend can send."""
    return "cuda" if _import_distributed().get_backend() == "nccl" else "cpu"


@contextmanager
def _wrap_collective_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SteadfitError(
            f"Another process stopped responding: {summarize_error(error)}"
        ) from error


@contextmanager
def _forward_errors_to_launcher() -> Iterator[None]:
    """Pass the earliest error of any rank to the launcher, so that it is printed once."""
    try:
        yield
    except SteadfitError as error:
        error_path = os.environ.get(_ERROR_FILE_VARIABLE)
        if error_path is None:
            raise
        with suppress(FileExistsError), open(error_path, "x", encoding="utf-8") as file:
            file.write(f"{error}\n")
        sys.exit(1)
