"""The files that steadfit copies into a project, and the manifest of their fingerprints."""

import hashlib
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path

from steadfit import __version__
from steadfit.core.io import read_json, write_json
from steadfit.runtime.errors import wrap_read_errors
from steadfit.runtime.migrations import Migrations, add_format_version, apply_migrations

LIBRARY_DIRECTORY = Path(__file__).resolve().parents[1]
RELEASE_LOCK_FILENAME = "steadfit.lock"
_WHEEL_TEMPLATE_DIRECTORY = LIBRARY_DIRECTORY / "template"
_MIGRATIONS: Migrations = ()


def list_template_files() -> dict[str, Path]:
    """Map each relative path in a new project to the file that it is copied from."""
    # A wheel has the files under template/. In a checkout they are next to the library.
    is_wheel = _WHEEL_TEMPLATE_DIRECTORY.is_dir()
    template_root = _WHEEL_TEMPLATE_DIRECTORY if is_wheel else LIBRARY_DIRECTORY.parent
    pyproject = tomllib.loads((template_root / "pyproject.toml").read_text(encoding="utf-8"))
    included_paths = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]

    template_files = {}
    for file in _list_files(LIBRARY_DIRECTORY):
        if not file.is_relative_to(_WHEEL_TEMPLATE_DIRECTORY):
            template_files[f"steadfit/{file.relative_to(LIBRARY_DIRECTORY).as_posix()}"] = file
    for included_path in included_paths:
        for file in _list_files(template_root / included_path):
            template_files[file.relative_to(template_root).as_posix()] = file
    return template_files


def _list_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, and else the files under it, without bytecode."""
    candidates = [path, *sorted(path.rglob("*"))]
    return [file for file in candidates if file.is_file() and "__pycache__" not in file.parts]


def compute_file_fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@dataclass(frozen=True)
class ReleaseManifest:
    """The fingerprints of a release's files, by which `steadfit upgrade` detects user edits."""

    version: str
    files: dict[str, str]  # the fingerprint by relative path

    @classmethod
    def from_files(cls, template_files: dict[str, Path]) -> "ReleaseManifest":
        """Fingerprint `template_files` as the installed version."""
        fingerprints = {
            relative_path: compute_file_fingerprint(template_files[relative_path].read_bytes())
            for relative_path in sorted(template_files)
        }
        return cls(__version__, fingerprints)

    def save(self, path: Path) -> None:
        write_json(path, add_format_version(asdict(self), _MIGRATIONS))

    @classmethod
    def load(cls, path: Path) -> "ReleaseManifest":
        with wrap_read_errors(path):
            return cls(**apply_migrations(read_json(path), _MIGRATIONS, path))


def load_legacy_releases() -> list[ReleaseManifest]:
    """Load the manifests of the releases before 0.3.0, which wrote no steadfit.lock."""
    directory = Path(__file__).with_name("releases")
    return [ReleaseManifest.load(path) for path in sorted(directory.glob("*.json"))]
