"""The imports, pyproject.toml and the three lock files agree. `make lock` regenerates the last."""

import ast
import re
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.builders import REPOSITORY_ROOT

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
GROUPS = PYPROJECT["dependency-groups"]
DECLARED_BY_LOCK_FILE = {
    "requirements.txt": DEPENDENCIES + GROUPS["venv"],
    "tests/requirements.txt": GROUPS["test"],
    ".ci/requirements.txt": GROUPS["lint"],
}


def parse_names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def read_pins(lock_file, annotation=""):
    """Return the version by package, for the generated lines that contain `annotation`."""
    pattern = rf"^([\w.-]+)==(\S+) .*# via .*{re.escape(annotation)}"
    return dict(re.findall(pattern, (REPOSITORY_ROOT / lock_file).read_text(), re.MULTILINE))


def find_imported_modules(directory):
    for path in (REPOSITORY_ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(("lock_file", "declared"), DECLARED_BY_LOCK_FILE.items())
def test_lock_file_was_generated_from_the_current_pyproject(lock_file, declared):
    direct_pins = read_pins(lock_file, "(pyproject.toml")
    assert direct_pins.keys() == parse_names(declared)
    for requirement in map(Requirement, declared):
        assert direct_pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_every_transitive_dependency_is_pinned():
    pins = read_pins("requirements.txt")
    for distribution in metadata.distributions():
        if canonicalize_name(distribution.name) in pins.keys() - {"torch"}:  # builds of it differ
            for requirement in map(Requirement, distribution.requires or []):
                if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                    assert canonicalize_name(requirement.name) in pins, distribution.name


@pytest.mark.parametrize("lock_file", ["tests/requirements.txt", ".ci/requirements.txt"])
def test_installing_tools_changes_no_runtime_pin(lock_file):
    runtime_pins = read_pins("requirements.txt")
    assert runtime_pins.items() <= (runtime_pins | read_pins(lock_file)).items()
    assert not runtime_pins.keys() & {"pytest", "hypothesis", "playwright", *GROUPS["lint"]}


@pytest.mark.parametrize("directory", ["steadfit", "stages", "tests"])
def test_every_imported_package_is_declared(directory):
    declared = parse_names(DEPENDENCIES + (GROUPS["test"] if directory == "tests" else []))
    local_modules = {"steadfit", "stages", "custom", "tests", "benchmarks"}
    modules = set(find_imported_modules(directory)) - local_modules - sys.stdlib_module_names
    distributions = metadata.packages_distributions()
    undeclared = {name for name in modules if not parse_names(distributions[name]) & declared}
    assert not undeclared


def test_pyproject_requires_the_version_in_python_version():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert PYPROJECT["project"]["requires-python"] == f"=={version}.*"
