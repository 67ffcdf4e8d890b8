"""dvc.yaml against the code: nothing stale, and nothing that re-runs for no reason."""

import ast
from functools import cache
from importlib.util import resolve_name

import pytest
import yaml

from steadfit.core.params import Params, RunParams, TrainParams
from tests.support.builders import REPOSITORY_ROOT

PIPELINE = yaml.safe_load((REPOSITORY_ROOT / "dvc.yaml").read_text())["stages"]
STAGES = {name: stage.get("do", stage) for name, stage in PIPELINE.items()}
# train logs its progress and checks that the model can be exported. Neither changes its outputs.
EXEMPT_IMPORTS = {"train": ("steadfit/training/callbacks/", "steadfit/models/torch_export.py")}


@cache
def list_imported_files(path):
    """Return the library files that `path` imports anywhere, with their packages' __init__.py."""
    package = ".".join(path.split("/")[:-1])
    candidates = set()
    for node in ast.walk(ast.parse((REPOSITORY_ROOT / path).read_bytes())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        for components in (name.split(".") for name in names):
            for length in range(2, len(components) + 1):
                stem = "/".join(components[:length])
                candidates |= {f"{stem}.py", f"{stem}/__init__.py"}
    return {name for name in candidates if (REPOSITORY_ROOT / name).is_file()}


def compute_import_closure(stage):
    closure, pending = set(), [f"stages/{stage}.py", "stages/__init__.py"]
    while pending:
        for path in list_imported_files(pending.pop()) - closure:
            if not path.startswith(EXEMPT_IMPORTS.get(stage, ())):
                closure.add(path)
                pending.append(path)
    return closure


def compute_code_deps(paths):
    """Map `paths` to modules or subpackages, one level below their package. Skip empty ones."""

    def has_code(path):
        module = ast.parse((REPOSITORY_ROOT / path).read_bytes())
        return len(module.body) > bool(ast.get_docstring(module))

    return {"/".join(path.split("/")[:3]) for path in paths if has_code(path)}


def compute_expected_deps(stage):
    """A package of which the stage imports everything is listed as one dep."""
    deps = compute_code_deps(compute_import_closure(stage))
    for package in {dep.rpartition("/")[0] for dep in deps}:
        files = (REPOSITORY_ROOT / package).rglob("*.py")
        contents = compute_code_deps(file.relative_to(REPOSITORY_ROOT).as_posix() for file in files)
        if contents <= deps:
            deps = deps - contents | {package}
    return deps


@pytest.mark.parametrize("stage", STAGES)
def test_code_deps_equal_the_import_closure(stage):
    deps, expected = set(STAGES[stage]["deps"]), compute_expected_deps(stage)
    assert {dep for dep in deps if dep.startswith("steadfit")} == expected
    assert {f"stages/{stage}.py", "stages/__init__.py", "requirements.txt"} <= deps
    assert ("custom" in deps) == (stage in ("train", "evaluate", "export"))


@pytest.mark.parametrize(
    ("path", "expected_stages"),
    [
        ("steadfit/runtime/serving/app.py", set()),
        ("steadfit/runtime/predictor.py", set()),
        ("steadfit/evaluation/compare/comparison.py", set()),
        ("steadfit/evaluation/report/report.css", {"report"}),
        ("steadfit/models/export.py", {"export"}),
        ("steadfit/data/sources/idx.py", {"extract"}),
    ],
)
def test_an_edit_invalidates_only_the_stages_that_use_the_file(path, expected_stages):
    assert (REPOSITORY_ROOT / path).is_file()
    invalidated = {
        name
        for name, stage in STAGES.items()
        if any(f"{path}/".startswith(f"{dep}/") for dep in stage["deps"])
    }
    assert invalidated == expected_stages


def test_stages_list_exactly_the_params_that_affect_results():
    assert set(STAGES["train"]["params"]) == set(TrainParams.model_fields)
    listed = {key for stage in STAGES.values() for key in stage.get("params", [])}
    assert set(Params.model_fields) - listed == {*RunParams.model_fields, "export"}
