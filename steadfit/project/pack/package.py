"""The contents of a packed model: the ONNX file, a copy of the runtime, and a model card."""

import hashlib
import importlib.metadata
import keyword
import re
import shlex
import sys
from pathlib import Path

from steadfit import runtime
from steadfit.core.io import compute_file_digest, open_atomic, read_json
from steadfit.core.schema import read_yaml
from steadfit.project.pack.model_card import render_model_card
from steadfit.project.pack.wheel import WHEEL_GENERATOR_HEADER, Wheel
from steadfit.project.predict import load_predictor
from steadfit.project.template import list_template_files
from steadfit.runtime.errors import SteadfitError, format_list
from steadfit.runtime.metadata import ModelMetadata
from steadfit.runtime.packed_cli import MODEL_FILENAME

# Other versions of these may resize or round differently, and so change predictions.
_PINNED_DEPENDENCIES = ("onnxruntime", "pillow")
_LOWER_BOUNDED_DEPENDENCIES = (
    "click",
    "fastapi",
    "numpy",
    "pillow-heif",
    "pydantic",
    "python-multipart",
    "starlette",
    "uvicorn",
)
# The runtime's syntax and NumPy need 3.12. The pinned onnxruntime has no wheel for 3.15.
_REQUIRES_PYTHON = ">=3.12,<3.15"
_HASH_VERSION_PREFIX = "0+sha"
# The wheel's command would overwrite one of these in a venv.
_VENV_COMMAND = re.compile(r"(python|pythonw|pip)[0-9]*|activate|activate_this|deactivate|pydoc")
# The builtins and reserved words of bash and zsh that are valid names. They shadow any command.
_SHELL_BUILTINS = """
    alias autoload bg bind bindkey builtin bye caller case cd chdir command compgen complete compopt
    coproc declare dirs disable disown do done echo emulate enable end esac eval exec exit export
    false fc fg fi float foreach function functions getopts hash help history integer jobs kill let
    limit local log logout mapfile noglob popd print printf pushd pwd r read readarray readonly
    rehash repeat sched select set setopt shift shopt source suspend test then time times trap true
    type typeset ulimit umask unalias unset until wait whence where which
"""
_RUNTIME_DIRECTORY = Path(runtime.__file__).parent
_EVALUATE_METRICS_PATH = "metrics/evaluate.json"
_AUDIT_METRICS_PATH = "metrics/audit.json"
_INIT_SOURCE = '''\
"""An image model, trained with steadfit. MODEL_CARD.md, in this directory, describes it."""

from .runtime.errors import SteadfitError
from .runtime.packed_cli import Predictor
from .runtime.postprocess import Prediction

__all__ = ["Prediction", "Predictor", "SteadfitError"]
'''
_MAIN_SOURCE = "from .runtime.packed_cli import main\n\nmain()\n"


def pack_model(root: Path, name: str, output_directory: Path, version: str | None) -> str:
    """Write the project's model as a wheel, and return a summary to print.

    `version` defaults to a hash of the content.
    """
    package = name.replace("-", "_")
    _validate_name(name, package)
    if version is not None and not re.fullmatch(r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*))*", version):
        raise SteadfitError(
            f"--version is '{version}', but must be dot-separated integers, such as 1.2."
        )
    _check_outputs_match_lock(root)
    predictor = load_predictor(None)

    metrics_by_split = read_json(root / _EVALUATE_METRICS_PATH)
    audit_metrics = read_json(root / _AUDIT_METRICS_PATH)
    model_card = render_model_card(name, package, predictor, metrics_by_split, audit_metrics)
    content_by_path = {
        "__init__.py": _INIT_SOURCE.encode(),
        "__main__.py": _MAIN_SOURCE.encode(),
        "py.typed": b"",
        "MODEL_CARD.md": model_card.encode(),
        "runtime/LICENSE": list_template_files()["LICENSE"].read_bytes(),
        MODEL_FILENAME: predictor.path.read_bytes(),
    }
    for file in (*_RUNTIME_DIRECTORY.rglob("*.py"), *_RUNTIME_DIRECTORY.rglob("*.html")):
        content_by_path[file.relative_to(_RUNTIME_DIRECTORY.parent).as_posix()] = file.read_bytes()

    wheel = Wheel(
        name=name,
        version=version or _compute_hash_version(content_by_path),
        summary="An image model, trained with steadfit",
        description=model_card,
        requires_python=_REQUIRES_PYTHON,
        requirements=_list_requirements(predictor.card),
        entry_point=f"{package}.runtime.packed_cli:main",
        files={f"{package}/{path}": content for path, content in content_by_path.items()},
    )
    wheel_path = output_directory / wheel.file_name
    with open_atomic(wheel_path) as wheel_file:
        wheel.write(wheel_file)
    return _format_summary(name, wheel_path, _archive_earlier_wheels(wheel_path))


def _validate_name(name: str, package: str) -> None:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name):
        raise SteadfitError(
            f"--name is '{name}', but may contain only ASCII letters, digits, - and _. It must "
            "start with a letter, and end with a letter or digit."
        )
    is_reserved = keyword.iskeyword(package) or package in sys.stdlib_module_names
    if is_reserved or _is_installed_package(name, package):
        raise SteadfitError(
            f"Python or one of its packages already uses the name {name}. Try --name {name}-model."
        )
    if _VENV_COMMAND.fullmatch(name.lower()) or name in _SHELL_BUILTINS.split():
        raise SteadfitError(
            f"The wheel installs a command named {name}, which conflicts with a shell builtin or a "
            f"command of every virtual environment. Try --name {name}-model."
        )


def _is_installed_package(name: str, package: str) -> bool:
    """Return whether an installed distribution, other than a packed model, has either name.

    This covers the wheel's dependencies, since all of them are installed here.
    """
    distribution_names = [name, *importlib.metadata.packages_distributions().get(package, [])]
    return any(
        WHEEL_GENERATOR_HEADER not in (distribution.read_text("WHEEL") or "")
        for distribution_name in distribution_names
        for distribution in importlib.metadata.distributions(name=distribution_name)
    )


def _check_outputs_match_lock(root: Path) -> None:
    """Raise unless the model and metrics are from one run: `git switch` changes only metrics."""
    lock_path = root / "dvc.lock"
    stages = read_yaml(lock_path)["stages"].values() if lock_path.exists() else []
    locked_md5s = {out["path"]: out["md5"] for stage in stages for out in stage.get("outs", [])}
    for path in ("models/model.onnx", _EVALUATE_METRICS_PATH, _AUDIT_METRICS_PATH):
        file = root / path
        if not file.exists() or compute_file_digest(file, "md5") != locked_md5s.get(path):
            raise SteadfitError(
                f"{path} is missing, or does not match dvc.lock. Run `dvc repro` first, with "
                "`export: [onnx]` in params.yaml."
            )


def _compute_hash_version(content_by_path: dict[str, bytes]) -> str:
    """Derive a version from the content, since pip does not reinstall an equal version."""
    digest = hashlib.sha256()
    for path in sorted(content_by_path):
        digest.update(content_by_path[path])
    return f"{_HASH_VERSION_PREFIX}{digest.hexdigest()[:10]}"


def _list_requirements(metadata: ModelMetadata) -> list[str]:
    lower_bounded_names = list(_LOWER_BOUNDED_DEPENDENCIES)
    if metadata.preprocessing.intensity_window.is_high_bit_depth:
        lower_bounded_names.append("imagecodecs")
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in _PINNED_DEPENDENCIES]
    lower_bounds = [f"{name}>={importlib.metadata.version(name)}" for name in lower_bounded_names]
    return sorted(pins + lower_bounds)


def _archive_earlier_wheels(wheel_path: Path) -> list[Path]:
    """Move this package's other hash-versioned wheels to previous/, and return their new paths.

    Hash versions have no order, and `pip install dist/NAME-*.whl` fails on more than one match.
    """
    distribution = wheel_path.name.partition("-")[0]
    archive_directory = wheel_path.parent / "previous"
    archived_paths = []
    for path in sorted(wheel_path.parent.glob(f"{distribution}-{_HASH_VERSION_PREFIX}*.whl")):
        if path != wheel_path:
            archive_directory.mkdir(exist_ok=True)
            archived_paths.append(path.replace(archive_directory / path.name))
    return archived_paths


def _format_summary(name: str, wheel_path: Path, archived_paths: list[Path]) -> str:
    commands = [
        f"pip install {shlex.quote(str(wheel_path))}",
        f"{name} predict photo.jpg",
        f"{name} serve",
    ]
    size_mb = wheel_path.stat().st_size / 1e6
    lines = [f"Moved {path.name} to {path.parent}." for path in archived_paths]
    lines.append(f"Wrote {wheel_path} ({size_mb:.1f} MB). To use it:{format_list(commands)}")
    return "\n".join(lines)
