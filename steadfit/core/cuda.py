"""Detection of whether torch can use the NVIDIA GPU, with a diagnosis if it cannot."""

import os
import re
import subprocess
import warnings

import torch

_MIN_DRIVER_BY_CUDA_MAJOR = {"12": 525, "13": 580}
_DOCS_HINT = "see docs/hardware.md"


def is_cuda_usable() -> bool:
    """Return whether CUDA initializes and this torch build has kernels for the GPU."""
    return _is_cuda_available() and _has_compatible_kernels()


def diagnose_cuda_failure() -> str | None:
    """Return the cause and the fix for an unusable GPU, or None if no GPU is visible."""
    build = f"torch {torch.__version__}"
    if _is_cuda_available():
        gpu_name = torch.cuda.get_device_name()
        return f"{build} has no kernels for {gpu_name}. Install a build that does: {_DOCS_HINT}."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None  # the user has hidden all GPUs

    smi_output = _query_nvidia_smi()
    if "version mismatch" in smi_output:
        return "The NVIDIA driver was updated while it was in use. Restart the machine."
    match = re.match(r"(?P<gpu_name>.+), (?P<driver_version>\d+)\.", smi_output)
    if not match:
        return None
    gpu_name, driver_version = match["gpu_name"], int(match["driver_version"])
    cuda_version = torch.version.cuda
    if cuda_version is None:
        return (
            f"{build} is built without CUDA, so {gpu_name} is unused. "
            f"Install a CUDA build: {_DOCS_HINT}."
        )
    min_driver_version = _MIN_DRIVER_BY_CUDA_MAJOR.get(cuda_version.partition(".")[0], 0)
    if driver_version < min_driver_version:
        return (
            f"{build} is built for CUDA {cuda_version}, which needs NVIDIA's driver "
            f"{min_driver_version} or later, and {gpu_name} has {driver_version}. "
            f"Update the driver, or install a build for an older CUDA: {_DOCS_HINT}."
        )
    return (
        f"{build} cannot initialize CUDA on {gpu_name}. Check CUDA_VISIBLE_DEVICES, or restart the "
        'machine. `python -c "import torch; torch.cuda.init()"` prints the cause.'
    )


def _is_cuda_available() -> bool:
    # `diagnose_cuda_failure` reports the same causes as torch's warnings, and adds the fix.
    with warnings.catch_warnings(action="ignore"):
        return bool(torch.cuda.is_available())


def _has_compatible_kernels() -> bool:
    """Return whether any architecture that torch was compiled for runs on the GPU.

    A cubin (sm_86) runs on later GPUs of the same major version; PTX (compute_90) on all later.
    """
    capability = torch.cuda.get_device_capability()
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # a ROCm build lists none in this format
        return True
    for code_type, major, minor in architectures:
        meets_capability = (int(major), int(minor)) <= capability
        if meets_capability and (code_type == "compute" or int(major) == capability[0]):
            return True
    return False


def _query_nvidia_smi() -> str:
    """Return one line per GPU, such as `NVIDIA GeForce RTX 3060, 535.183.01`."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout
