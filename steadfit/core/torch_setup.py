"""Per-process torch configuration: determinism, the device, and CPU threading.

torch's intra-op threads split each reduction by the thread count, and spin-wait for one another.
`open_thread_pool` runs fixed chunks of work on single-threaded workers instead. The core count then
affects no result, and a busy core simply processes fewer chunks.
"""

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from steadfit.core.determinism import is_cpu_dispatch_configured
from steadfit.core.device import Hardware

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_core_count = 1


def configure_torch(hardware: Hardware) -> torch.device:
    """Configure torch for deterministic execution on `hardware`. Return this process's device."""
    _set_core_count(hardware.thread_count, hardware.portable)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Equivalent to use_deterministic_algorithms(True), which takes seconds to import the compiler.
    torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False  # so that float32 has the same precision as on a CPU
    _increase_malloc_thresholds()
    if is_cpu_dispatch_configured():
        _register_exact_sqrt()
    if hardware.device != "cuda":
        return torch.device(hardware.device)
    gpu_index = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(gpu_index)
    return torch.device("cuda", gpu_index)


def get_core_count() -> int:
    """Return the thread count that `configure_torch` set, or 1 before it is called."""
    return _core_count


@contextmanager
def open_thread_pool(worker_count: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Open a pool of workers, by default one per core, that each run torch single-threaded.

    Workers do not inherit the caller's grad mode or autocast state.
    """
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(
            max_workers=worker_count or _core_count,
            thread_name_prefix="part",
            initializer=torch.set_num_threads,
            initargs=(1,),
        ) as pool:
            yield pool
    finally:
        torch.set_num_threads(previous_thread_count)


def _set_core_count(core_count: int, portable: bool) -> None:
    """Set the thread count. If `portable`, only `open_thread_pool` uses more than one core."""
    global _core_count
    _core_count = core_count
    torch.set_num_threads(1 if portable else core_count)


@functools.cache
def _register_exact_sqrt() -> torch.library.Library:
    """Replace torch's CPU sqrt with NumPy's, which is exact. MKL's result varies by CPU vendor.

    The kernels stay registered while the library object is alive, which the cache ensures.
    """

    def compute_sqrt(tensor: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        float_tensor = tensor.detach().to(torch.result_type(tensor, 1.0))
        with np.errstate(invalid="ignore"):
            result = torch.from_numpy(np.asarray(np.sqrt(float_tensor.numpy())))
        if out is None:
            return result
        return out.resize_(result.shape).copy_(result)

    def compute_sqrt_in_place(tensor: torch.Tensor) -> torch.Tensor:
        return compute_sqrt(tensor, out=tensor)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is overridden
        library.impl("sqrt", compute_sqrt, "CPU")
        library.impl("sqrt.out", compute_sqrt, "CPU")
        library.impl("sqrt_", compute_sqrt_in_place, "CPU")
    return library


def _increase_malloc_thresholds() -> None:
    """Stop glibc from returning freed tensors to the kernel, which costs page faults every step."""
    if sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
