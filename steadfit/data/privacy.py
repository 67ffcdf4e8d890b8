"""Keep users' images, file names and labels out of git.

`dvc exp run` commits every dep that git does not ignore, even those of a skipped stage. So
.gitignore is an allowlist of the project's files, and these checks reject the few paths at which a
user's file would match that allowlist.
"""

import os
import shutil
import subprocess
from pathlib import Path

from steadfit.runtime.errors import SteadfitError, format_list

_NOT_IGNORED_EXIT_CODE = 1  # of `git check-ignore`


def check_source_is_gitignored(source: Path, root: Path = Path()) -> None:
    """Raise if the git repository at `root` would commit files of `source`."""
    is_descriptor = source.suffix in (".yaml", ".yml") and source.is_file()
    if is_descriptor:
        return
    untracked_files = _list_untracked_files(source.resolve(), root)
    exposed_files = [name for name in untracked_files if not name.endswith(".dvc")]
    if exposed_files:
        raise SteadfitError(
            f".gitignore does not ignore {source}, so these files would be committed:"
            f"{format_list(exposed_files, limit=5)}\n"
            "Move your data out of the project, then run `steadfit add` on it."
        )


def check_output_is_gitignored(path: Path, option: str) -> None:
    """Raise if a project would commit `path`, an output that names or shows users' images.

    `path` need not exist yet. `option` is the command-line option that set it.
    """
    resolved_path = path.parent.resolve() / path.name
    project_roots = [parent for parent in resolved_path.parents if _is_project_root(parent)]
    if not project_roots or not shutil.which("git"):
        return
    command = ["git", "check-ignore", "--quiet", "--", str(resolved_path)]
    result = subprocess.run(command, cwd=project_roots[0], capture_output=True)
    if result.returncode == _NOT_IGNORED_EXIT_CODE:
        raise SteadfitError(
            f"{option} would write {path}, which .gitignore does not ignore, so your images' file "
            "names would be committed. Write it under reports/ instead."
        )


def _list_untracked_files(source: Path, root: Path) -> list[str]:
    """Return the files of `source` that `git add --all` would add: none outside the repository."""
    # Negate the ignore rules that `dvc add` wrote, because `dvc remove` deletes them again.
    dvc_paths = [path for path in (source, *source.parents) if Path(f"{path}.dvc").is_file()]
    negated_rules = [f"--exclude=!{path.name}/" for path in dvc_paths]
    command = ["git", "--literal-pathspecs", "ls-files", "-z", "--others", "--exclude-standard"]
    command += [*negated_rules, "--", str(source)]
    output = subprocess.run(command, cwd=root, capture_output=True).stdout
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def _is_project_root(directory: Path) -> bool:
    return (directory / "dvc.yaml").is_file() and (directory / "steadfit").is_dir()
