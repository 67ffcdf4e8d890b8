"""`steadfit init`: create a project that contains a copy of all the code."""

import os
import shlex
import shutil
from pathlib import Path

from steadfit.project import template
from steadfit.project.recipes import edit_params, read_recipe
from steadfit.project.repository import (
    BASELINE_COMMIT_COMMANDS,
    format_next_steps,
    run_git,
    stage_git_files,
    try_run_git,
    unignore_tracked_file_types,
)
from steadfit.runtime.errors import SteadfitError, format_list

_README_TEMPLATE = """\
# {name}

An image classifier, trained by steadfit. All the code that determines its results is here.

Train, and commit the results as your baseline. Do the same after each change to the images.

```sh
make                        # builds .venv, then runs `dvc repro`
source .venv/bin/activate
{commit_commands}
```

Then try a change, and measure it against that baseline:

```sh
dvc exp run -S lr=0.001     # params.yaml lists every key
dvc metrics diff
steadfit compare
```

`reports/report.html` shows the results, and `docs/` is the manual: start with the
[walkthrough](docs/walkthrough.md). On Windows, or without make, see [Installing](docs/install.md).
"""
_INITIAL_COMMIT_MESSAGE = "Start a steadfit project"


def create_project(directory: Path, data_path: Path | None) -> str:
    """Create a project in `directory`, and return a summary to print.

    Its data.source is `data_path`, or Fashion-MNIST if that is None.
    """
    root, template_files = directory.resolve(), template.list_template_files()
    _validate_data_path(directory, data_path)
    _check_no_conflicts(directory, [*template_files, template.RELEASE_LOCK_FILENAME])
    is_existing_repository = (root / ".git").exists()

    written_paths = _write_project_files(root, template_files)
    source = _resolve_source(root, data_path)
    params = read_recipe(root / "recipes", "default") | {"data": {"source": source.as_posix()}}
    edit_params(root / "params.yaml", params)
    if is_existing_repository:
        unignore_tracked_file_types(root, source)
    run_git(root, "init", "--quiet")
    stage_git_files(root, written_paths)

    commands = [f"cd {shlex.quote(str(directory))}"]
    # The user commits to an existing repository. Our commit fails if git has no identity.
    if is_existing_repository or try_run_git(root, "commit", "-m", _INITIAL_COMMIT_MESSAGE) is None:
        commands.append(f'git commit -m "{_INITIAL_COMMIT_MESSAGE}"')
    commands += ["make venv", "source .venv/bin/activate"]
    if _is_untracked_relative_source(source):
        commands.append(f"steadfit add {shlex.quote(source.as_posix())}")
    return (
        f"Created {directory}. On Windows, or without make, docs/install.md there shows how to "
        f"create .venv.\n{format_next_steps(*commands)}"
    )


def _validate_data_path(directory: Path, data_path: Path | None) -> None:
    if data_path is None:
        return
    if not data_path.exists():
        raise SteadfitError(f"--data is {data_path}, which does not exist.")
    if directory.resolve().is_relative_to(data_path.resolve()):
        raise SteadfitError(
            f"{directory} is inside --data, {data_path}. Create the project outside it."
        )


def _check_no_conflicts(directory: Path, relative_paths: list[str]) -> None:
    existing_paths = [path for path in relative_paths if os.path.lexists(directory / path)]
    if existing_paths:
        raise SteadfitError(
            f"{directory} already has these files, and init overwrites nothing. Choose another "
            f"directory, or move them:{format_list(existing_paths)}"
        )


def _write_project_files(root: Path, template_files: dict[str, Path]) -> list[str]:
    """Write the template, its manifest and any missing README. Return their relative paths."""
    for relative_path, template_path in template_files.items():
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(template_path, root / relative_path)
    template.ReleaseManifest.from_files(template_files).save(root / template.RELEASE_LOCK_FILENAME)
    written_paths = [*template_files, template.RELEASE_LOCK_FILENAME]
    readme_path = root / "README.md"
    if readme_path.exists():
        return written_paths
    commit_commands = "\n".join(BASELINE_COMMIT_COMMANDS)
    readme = _README_TEMPLATE.format(name=root.name, commit_commands=commit_commands)
    readme_path.write_text(readme, encoding="utf-8")
    return [*written_paths, readme_path.name]


def _resolve_source(root: Path, data_path: Path | None) -> Path:
    """Return the value of data.source: relative if it is inside `root`, and else absolute."""
    if data_path is None:
        return Path("data/fashion-mnist.yaml")
    real_path = data_path.resolve()
    return real_path.relative_to(root) if real_path.is_relative_to(root) else real_path


def _is_untracked_relative_source(source: Path) -> bool:
    """Return whether `source` needs `steadfit add`, or queued experiments would not find it."""
    is_descriptor = source.suffix in (".yaml", ".yml")
    return not (source.is_absolute() or source.is_relative_to("data") or is_descriptor)
