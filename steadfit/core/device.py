"""Selection of the device and thread count. torch is imported only when a run needs it."""

import os
import shutil
from dataclasses import dataclass, replace

from steadfit.core.params import TrainParams
from steadfit.core.processes import count_physical_cores
from steadfit.runtime.errors import SteadfitError

# One core embeds this many images in int8 in the time that the stages take to set up a backbone
# on a GPU.
GPU_BREAK_EVEN_IMAGES_PER_CORE = 500
# On a CPU, the memory-mapped file is nearly as fast as a copy in RAM.
_MAX_RESIDENT_BYTES_ON_CPU = 192 * 2**20
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL and ROCm


@dataclass(frozen=True)
class Hardware:
    """The device, threads and processes that a run uses."""

    device: str
    thread_count: int  # per process
    world_size: int  # processes on all machines
    local_world_size: int  # processes on this machine
    has_bfloat16: bool  # native support only: emulated bfloat16 is slower than float32
    max_resident_bytes: int  # the limit for keeping the train split in device memory
    portable: bool = False


def should_embed_on_gpu(params: TrainParams, train_image_count: int) -> bool:
    """Return whether a frozen `auto` backbone should run on a GPU, and not in int8 on the CPU."""
    if params.portable:
        return False
    if params.device == "auto":
        if not _has_gpu_driver():  # this avoids importing torch
            return False
        if train_image_count <= GPU_BREAK_EVEN_IMAGES_PER_CORE * count_physical_cores():
            print(
                f"For {train_image_count:,} images the CPU is faster. "
                "To use a GPU, set device=cuda."
            )
            return False
    return _select_device(params.device) != "cpu"


def select_hardware(params: TrainParams) -> Hardware:
    """Resolve the `device`, `threads` and `nproc` params."""
    cpu_hardware = select_cpu_hardware(params)
    if params.portable:
        return cpu_hardware
    return _add_device_capabilities(cpu_hardware, _select_device(params.device))


def select_cpu_hardware(params: TrainParams) -> Hardware:
    """Resolve the `threads` and `nproc` params for work on the CPU, without importing torch."""
    requested_process_count = 1 if params.nproc == "auto" else params.nproc
    # torchrun's environment variables take precedence over `nproc`.
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", requested_process_count))
    return Hardware(
        device="cpu",
        thread_count=_resolve_thread_count(params, local_world_size),
        world_size=int(os.environ.get("WORLD_SIZE", local_world_size)),
        local_world_size=local_world_size,
        has_bfloat16=False,
        max_resident_bytes=_MAX_RESIDENT_BYTES_ON_CPU,
        portable=params.portable,
    )


def to_single_process(hardware: Hardware, params: TrainParams) -> Hardware:
    """Return `hardware` as it would be with nproc=1, for work that a single process does."""
    if hardware.world_size == 1:
        return hardware
    thread_count = _resolve_thread_count(params, 1)
    return replace(hardware, thread_count=thread_count, world_size=1, local_world_size=1)


def _has_gpu_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, _GPU_DEVICE_FILES))


def _add_device_capabilities(hardware: Hardware, device: str) -> Hardware:
    import torch

    if device == "mps":
        return replace(hardware, device=device)
    if device == "cpu":
        return replace(hardware, has_bfloat16=bool(torch.cpu._is_avx512_bf16_supported()))
    gpu_count = torch.cuda.device_count()
    if hardware.local_world_size > gpu_count:
        raise SteadfitError(
            f"nproc is {hardware.local_world_size}, and each process needs a GPU; "
            f"there are {gpu_count}."
        )
    return replace(
        hardware,
        device=device,
        has_bfloat16=bool(torch.cuda.is_bf16_supported(including_emulation=False)),
        max_resident_bytes=torch.cuda.get_device_properties().total_memory // 4,
    )


def _resolve_thread_count(params: TrainParams, process_count: int) -> int:
    if params.threads != "auto":
        return params.threads
    return max(1, count_physical_cores() // process_count)


def _select_device(requested_device: str) -> str:
    """Resolve the `device` param. `auto` never selects mps, which may be nondeterministic."""
    if requested_device == "cpu":
        return "cpu"

    import torch

    from steadfit.core.cuda import diagnose_cuda_failure, is_cuda_usable

    if requested_device == "mps" and torch.mps.is_available():
        return "mps"
    if requested_device != "mps" and is_cuda_usable():
        return "cuda"

    diagnosis = None if requested_device == "mps" else diagnose_cuda_failure()
    if requested_device == "auto":
        if diagnosis:
            print(f"This runs on the CPU. {diagnosis}")
        return "cpu"
    if diagnosis:
        raise SteadfitError(f"device is {requested_device}. {diagnosis} Or set device=cpu.")
    raise SteadfitError(
        f"device is {requested_device}, and torch finds no such device. Set device=auto."
    )
