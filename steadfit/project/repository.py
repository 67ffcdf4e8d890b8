"""The project's repository: running git and DVC in it, and reading its commits and experiments."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from steadfit.core.io import find_project_root
from steadfit.runtime.errors import SteadfitError, format_list
from steadfit.runtime.images.decoding import IMAGE_SUFFIXES
from steadfit.runtime.images.discovery import get_suffix

BASELINE_COMMIT_COMMANDS = ("git add --all", 'git commit -m "Train a baseline"')
# A file with any of these suffixes may hold images or their labels.
_DATA_SUFFIXES = {
    *IMAGE_SUFFIXES,
    *(".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".xls", ".xlsx", ".xlsm"),
    *(".npz", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ""),
}


@dataclass(frozen=True)
class Experiment:
    """A completed DVC experiment."""

    name: str
    commit: str
    baseline_commit: str


def require_project_root() -> Path:
    """Return the root of the project that contains the working directory, or raise."""
    root = find_project_root()
    if root is None:
        raise SteadfitError(
            f"{Path.cwd()} is not in a steadfit project. `steadfit init DIR` creates one."
        )
    return root


def run_git(root: Path, *arguments: str) -> bytes:
    """Run git in `root`, and return its stdout. Raise if it fails."""
    result = subprocess.run(["git", *arguments], cwd=root, capture_output=True)
    if result.returncode:
        raise SteadfitError(f"git failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def try_run_git(root: Path, *arguments: str) -> bytes | None:
    """Run git in `root`, and return its stdout, or None if it fails."""
    try:
        return run_git(root, *arguments)
    except SteadfitError:
        return None


def list_git_files(root: Path, *options: str) -> list[str]:
    """Return the paths that `git ls-files --exclude-standard` prints with `options`."""
    output = run_git(root, "ls-files", "-z", "--exclude-standard", *options)
    return os.fsdecode(output).split("\0")[:-1]


def stage_git_files(root: Path, paths: list[str]) -> None:
    """Stage the `paths` that are not ignored: custom/ or docs/ may contain a user's images."""
    allowed_paths = sorted(set(paths) & set(list_git_files(root, "--cached", "--others")))
    run_git(root, "--literal-pathspecs", "add", "--force", "--", *allowed_paths)


def unignore_tracked_file_types(root: Path, source: Path) -> None:
    """Extend .gitignore, an allowlist, with the non-data file types that git already tracks.

    For example, src/main.c adds the rule `!/src/**/*.c`. Files under `source` add no rule.
    """
    rules = set()
    for name in list_git_files(root, "--cached", "--ignored"):
        path = PurePosixPath(name)
        is_data = path.parts[0] in ("data", source.parts[0]) or get_suffix(name) in _DATA_SUFFIXES
        if len(path.parts) >= 2 and not is_data:
            rules.add(f"!/{_escape_glob(path.parts[0])}/**/*{_escape_glob(path.suffix)}\n")
    if rules:
        with (root / ".gitignore").open("ab") as file:
            file.write(b"\n# File types that this repository already tracked\n")
            file.write(os.fsencode("".join(sorted(rules))))


def _escape_glob(text: str) -> str:
    return re.sub(r"[\\*?\[]", r"\\\g<0>", text)


def resolve_commit(root: Path, revision: str) -> str | None:
    """Return the commit hash of `revision`, or None if git does not know it."""
    output = try_run_git(
        root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    )
    return output.decode().strip() if output else None


def read_file_at_commit(root: Path, commit: str | None, path: str) -> bytes | None:
    """Read `path` at `commit`, or in the workspace if that is None. Return None if missing."""
    if commit is None:
        return (root / path).read_bytes() if (root / path).is_file() else None
    return try_run_git(root, "cat-file", "blob", f"{commit}:./{path}")


def list_experiments(root: Path) -> list[Experiment]:
    """Return the experiments, oldest first, from DVC's refs/exps/BASELINE[:2]/BASELINE[2:]/NAME."""
    output = try_run_git(root, "for-each-ref", "--sort=committerdate", "refs/exps/??/*/*") or b""
    experiments = []
    for line in output.decode().splitlines():
        commit, _, ref = line.split()
        *_, baseline_prefix, baseline_suffix, name = ref.split("/")
        experiments.append(Experiment(name, commit, baseline_prefix + baseline_suffix))
    return experiments


def build_dvc_environment() -> dict[str, str]:
    """Return environment variables under which DVC's stages run with this process's Python."""
    environment = dict(os.environ)
    # An outer DVC run's variables would point logs and checkpoints at the outer project.
    environment.pop("DVC_ROOT", None)
    environment.pop("DVC_EXP_NAME", None)
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return environment


def run_dvc(root: Path, *arguments: str, stream_output: bool = False) -> str:
    """Run DVC in `root`, and return its stdout, or "" with `stream_output`. Raise if it fails."""
    command = [sys.executable, "-m", "dvc", *arguments]
    result = subprocess.run(
        command, cwd=root, env=build_dvc_environment(), capture_output=not stream_output, text=True
    )
    if result.returncode:
        raise SteadfitError(f"`dvc {arguments[0]}` failed. {(result.stderr or '').strip()}")
    return result.stdout or ""


def get_dvc_cache_directory(root: Path) -> Path:
    return root / run_dvc(root, "cache", "dir").strip()


def format_next_steps(*setup_commands: str) -> str:
    """Return instructions to run `setup_commands`, train, and commit a baseline.

    Until that commit, `dvc metrics diff` compares against the results of other data.
    """
    commands = [*setup_commands, "dvc repro", *BASELINE_COMMIT_COMMANDS]
    return (
        "Next, train, and commit the results. `dvc metrics diff` and `steadfit compare` measure "
        f"each change against that baseline.{format_list(commands)}"
    )
