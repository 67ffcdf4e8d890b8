"""The common entry point of the stage scripts."""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path

from steadfit.core.determinism import check_portable_requirements
from steadfit.core.params import Params, load_params
from steadfit.runtime.errors import SteadfitError, handle_cli_errors

_RESTORE_HINT = (
    "DVC removes a stage's outputs before it runs. To restore the previous model and results: "
    "`git restore dvc.lock metrics plots && dvc checkout`."
)


def run_stage(main: Callable[[Params], None], script_path: str) -> None:
    """Call `main` with the validated params, from the root of the project of `script_path`."""
    project_root = Path(script_path).resolve().parents[1]
    library_root = Path(__file__).resolve().parents[2]
    with handle_cli_errors(_RESTORE_HINT if "DVC_STAGE" in os.environ else ""):
        if library_root != project_root:
            raise SteadfitError(
                f"This would run the library in {library_root}, not the project's copy. "
                f"From {project_root}, run `python -m stages.{Path(script_path).stem}`."
            )
        os.chdir(project_root)
        sys.path.insert(0, str(project_root))  # makes custom/ importable
        params = load_params(Path("params.yaml"))
        check_portable_requirements(params)
        main(params)
    # Skipping the final garbage collection makes the exit faster. triton, which torch's CUDA builds
    # import, would then report its uncollected objects as leaks on stderr.
    if "triton" not in sys.modules:
        gc.freeze()
