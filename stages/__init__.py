"""One script per stage of dvc.yaml: read params, call the library, write outputs."""

import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path

_REQUIRED_PACKAGES = ("numpy", "pydantic", "safetensors", "torch")

# Importing torch creates only long-lived objects. Scanning them for garbage costs a second.
gc.set_threshold(50_000)
# torch's OpenMP threads spin-wait for one another, which starves them beside a busy process.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
# NumPy and SciPy each bundle a BLAS, whose idle threads would spin while the other's work.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
# By default the Hugging Face client reports each download, and the installed packages.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if missing_packages := [name for name in _REQUIRED_PACKAGES if not find_spec(name)]:
    sys.exit(
        f"error: {sys.executable} lacks {', '.join(missing_packages)}. Activate the project's "
        "environment (`source .venv/bin/activate`; `make` builds it) and run the command again. "
        "`git restore dvc.lock metrics plots && dvc checkout` restores the previous results."
    )

# This import needs the packages that were checked above.
from steadfit.core.determinism import configure_cpu_dispatch  # noqa: E402

configure_cpu_dispatch(Path(__file__).parents[1] / "params.yaml")
