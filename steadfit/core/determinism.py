"""CPU dispatch for `portable: true`: bit-identical results on every x86-64 CPU with AVX2.

Each numeric library selects its kernels by CPU when it is imported, so dispatch must be configured
before any of them is. core/torch_setup.py makes results independent of the core count.
"""

import os
import platform
import sys
from pathlib import Path

from steadfit.core.params import Params, load_params
from steadfit.runtime.errors import SteadfitError

_DISPATCH_VARIABLES = {
    "ATEN_CPU_CAPABILITY": "avx2",  # torch's native kernels
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # torch's convolutions
    "MKL_CBWR": "COMPATIBLE",  # torch's matmul and math functions, which also dispatch by vendor
    "NPY_ENABLE_CPU_FEATURES": "X86_V3",
    "OPENBLAS_CORETYPE": "Haswell",  # NumPy's and SciPy's matmul
    "OPENBLAS_NUM_THREADS": "1",
}
_CONFLICTING_VARIABLES = (
    "NPY_DISABLE_CPU_FEATURES",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
)

_is_configured = False


def configure_cpu_dispatch(params_path: Path) -> None:
    """Set the dispatch environment variables if `portable` is true in `params_path`.

    Invalid params are ignored here, because the stage reports them.
    """
    global _is_configured
    if "numpy" in sys.modules:
        return  # NumPy has already selected its kernels
    try:
        should_configure = load_params(params_path).portable and _has_avx2()
    except (SteadfitError, OSError):
        return
    if should_configure:
        os.environ.update(_DISPATCH_VARIABLES)
        for name in _CONFLICTING_VARIABLES:
            os.environ.pop(name, None)
        _is_configured = True


def is_cpu_dispatch_configured() -> bool:
    return _is_configured


def check_portable_requirements(params: Params) -> None:
    """Raise if `params.portable` is true and results cannot be bit-identical across machines."""
    if not params.portable:
        return
    requirement = _find_unmet_requirement(params)
    if requirement:
        raise SteadfitError(f"portable needs {requirement}. Change that, or set portable=false.")


def _find_unmet_requirement(params: Params) -> str | None:
    if not _has_avx2():
        return "x86-64 Linux with AVX2"
    if params.device not in ("auto", "cpu"):
        return f"the CPU: device is {params.device}"
    if params.precision not in ("auto", "float32"):
        return f"float32: precision is {params.precision}"
    if params.compile:
        return "compile=false, because compiled code is machine-specific"
    if params.nproc not in (1, "auto"):
        return f"nproc=1, which already uses every core: nproc is {params.nproc}"
    if not _is_configured:
        return "to run as `python -m stages.NAME`, before NumPy is imported"
    return None


def _has_avx2() -> bool:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return False
    cpu_flags = Path("/proc/cpuinfo").read_text().split()
    return "avx2" in cpu_flags and "fma" in cpu_flags
