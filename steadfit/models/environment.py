"""Describe the hardware and library versions that a model's numerical results depend on."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from steadfit.models.registry import is_library_model


def describe_onnx_environment() -> dict[str, Any]:
    """Return the environment of a backbone that is an ONNX graph, without importing torch."""
    versions = {name: version(name) for name in ("numpy", "pillow", "onnxruntime", "scipy")}
    return {"processor": _get_processor_name(), **_describe_platform("cpu"), **versions}


def describe_torch_environment(device: str, model_name: str, is_portable: bool) -> dict[str, Any]:
    """Return the environment of a torch model. If `is_portable`, it omits the hardware."""
    import torch

    libraries = ["numpy", "pillow"]
    if is_library_model(model_name):
        model_library = "torchvision" if model_name.startswith("torchvision/") else "timm"
        libraries += [model_library, "onnxruntime"]
    versions = {name: version(name) for name in libraries}
    if is_portable:  # torch's CUDA and CPU-only builds have the same CPU kernels
        return {"portable": True, "torch": torch.__version__.partition("+")[0], **versions}

    hardware = {
        "processor": _get_processor_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }
    if device == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name()
    return {**hardware, **_describe_platform(device), "torch": str(torch.__version__), **versions}


def _describe_platform(device: str) -> dict[str, Any]:
    return {"device": device, "system": platform.system(), "python": platform.python_version()}


def _get_processor_name() -> str:
    fields = {}
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        first_core = cpuinfo_path.read_text().partition("\n\n")[0]
        for line in first_core.splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines report one model name for several CPU generations.
    family, model = fields.get("cpu family"), fields.get("model")
    return f"{fields['model name']} (family {family}, model {model})"
