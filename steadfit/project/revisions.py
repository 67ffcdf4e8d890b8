"""Resolving revision and experiment names to their runs' recorded predictions."""

import json
import logging
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from steadfit.formats.outcomes import CACHED_OUTCOMES_PATH, GIT_OUTCOMES_PATH, RunPredictions
from steadfit.project.repository import (
    list_experiments,
    read_file_at_commit,
    resolve_commit,
    run_dvc,
)
from steadfit.runtime.errors import SteadfitError, format_list

_STAGES_THROUGH_EVALUATE = ("extract", "normalize", "embed", "train", "evaluate")


def load_revision_predictions(root: Path, names: str) -> list[RunPredictions]:
    """Load the predictions of every run that the comma-separated `names` select.

    Each name is `workspace`, a git revision, an experiment name, or a glob of experiment names.
    """
    runs = []
    for name in names.split(","):
        if name == "workspace":
            _check_workspace_is_current(root)
            runs.append(load_commit_predictions(root, name, commit=None))
        else:
            commits = _resolve_commits(root, name)
            runs += [load_commit_predictions(root, name, commit) for commit in commits]
    return runs


def load_commit_predictions(root: Path, name: str, commit: str | None) -> RunPredictions:
    """Load the per-image predictions of `commit`, or of the workspace if that is None.

    They come from git if they are stored there, and else from DVC. `name` is for error messages.
    """
    content = read_file_at_commit(root, commit, GIT_OUTCOMES_PATH)
    if content is None:
        raise SteadfitError(
            f"{name} has no {GIT_OUTCOMES_PATH}. Run `dvc repro`, and commit the results as a "
            "baseline."
        )
    predictions = RunPredictions.from_json(content, f"{name}:{GIT_OUTCOMES_PATH}")
    if predictions.splits is not None:
        return predictions
    cached_content = _read_cached_predictions(root, name, commit)
    return RunPredictions.from_json(cached_content, f"{name}:{CACHED_OUTCOMES_PATH}")


def _read_cached_predictions(root: Path, name: str, commit: str | None) -> bytes:
    """Read the file from DVC's cache, or else from the project's remote."""
    import dvc.api  # a slow import

    logging.getLogger("dvc").setLevel(logging.CRITICAL)  # the error below states the cause
    try:
        file_system = dvc.api.DVCFileSystem(str(root), rev=commit)
        return bytes(file_system.read_bytes(CACHED_OUTCOMES_PATH))
    except Exception as error:  # each type of remote raises different exceptions
        raise SteadfitError(
            f"The per-image predictions of {name} are in {CACHED_OUTCOMES_PATH}, which is not in "
            "git, DVC's cache or a remote. Run `dvc push --all-commits` where it was trained, and "
            "`dvc pull` here; for an experiment, `dvc exp push` and `dvc exp pull`."
        ) from error


def _check_workspace_is_current(root: Path) -> None:
    """Raise if a dependency changed after the last completed run, whose predictions remain."""
    status = json.loads(run_dvc(root, "status", "--json", *_STAGES_THROUGH_EVALUATE))
    changed_deps = [
        name
        for reasons in status.values()
        for reason in reasons
        if isinstance(reason, dict)
        for name in _list_changed_deps(reason.get("changed deps", {}))
    ]
    if changed_deps:
        raise SteadfitError(
            "The workspace's results are from an earlier run. These have changed since:"
            f"{format_list(list(dict.fromkeys(changed_deps)), 5)}\n"
            "Run `dvc repro`, or name two revisions or experiments."
        )


def _list_changed_deps(state_by_dep: dict[str, Any]) -> list[str]:
    """List new and modified deps. A missing one, as in a fresh clone, makes no result stale."""
    names = []
    for name, state in state_by_dep.items():
        if isinstance(state, dict):  # params.yaml has a state for each key
            names += list(state)
        elif state in ("modified", "new"):
            names.append(name)
    return names


def _resolve_commits(root: Path, name: str) -> list[str]:
    """Return the commit of the revision `name`, or else those of the experiments it matches."""
    if commit := resolve_commit(root, name):
        return [commit]
    matches = [
        experiment for experiment in list_experiments(root) if fnmatchcase(experiment.name, name)
    ]
    if not matches:
        raise SteadfitError(
            f"'{name}' is not a git revision, and matches no experiment. `dvc exp list -A` lists "
            "them."
        )
    # An experiment name is unique only per baseline commit. Prefer the one that is based on HEAD.
    head = resolve_commit(root, "HEAD")
    head_names = {match.name for match in matches if match.baseline_commit == head}
    matches = [
        match for match in matches if match.baseline_commit == head or match.name not in head_names
    ]
    if len({match.name for match in matches}) < len(matches):
        choices = ", ".join(f"{match.commit[:7]} ({match.name})" for match in matches)
        raise SteadfitError(f"Several commits have an experiment '{name}'. Name one of {choices}.")
    return [match.commit for match in matches]
