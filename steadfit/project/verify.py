"""`steadfit verify`: rerun the pipeline in a temporary copy, and compare it with dvc.lock."""

import filecmp
import hashlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from steadfit.core.io import create_temp_directory
from steadfit.core.params import load_params
from steadfit.core.schema import read_yaml
from steadfit.evaluation.compare.comparison import compare_run_groups
from steadfit.formats.decisions import DECISIONS_PATH
from steadfit.formats.outcomes import CACHED_OUTCOMES_PATH, GIT_OUTCOMES_PATH, RunPredictions
from steadfit.project.recipes import edit_params
from steadfit.project.repository import list_git_files, read_file_at_commit, run_dvc, run_git
from steadfit.project.revisions import load_commit_predictions
from steadfit.runtime.errors import SteadfitError, format_list

# Exit codes for outputs that differ because dvc.lock is from another environment.
EXIT_NO_SIGNIFICANT_DIFFERENCE = 3
EXIT_SIGNIFICANT_DIFFERENCE = 4


class VerificationResult(NamedTuple):
    message: str
    exit_code: int = 0


def verify_project(root: Path) -> VerificationResult:
    """Rebuild every output, and raise if dvc.lock should reproduce here but does not."""
    if not (root / "dvc.lock").exists():
        raise SteadfitError("There is no dvc.lock to verify. Run `dvc repro` first.")
    locked_stages = read_yaml(root / "dvc.lock")["stages"]
    with create_temp_directory() as temp_directory:
        copy_root = _copy_project(root, temp_directory)
        print("Rebuilding every stage in a temporary copy.", flush=True)
        run_dvc(copy_root, "repro", "--no-run-cache", "--no-commit", stream_output=True)
        rebuilt_stages = read_yaml(copy_root / "dvc.lock")["stages"]  # in execution order
        outputs = [path for entry in rebuilt_stages.values() for path in _get_md5s(entry, "outs")]
        mismatches: dict[str, list[str]] = {}  # the outputs that differ, by stage
        for stage, rebuilt_entry in rebuilt_stages.items():
            locked_entry = locked_stages.get(stage, {})
            ignored_deps = outputs if any(mismatches.values()) else []
            _check_stage_is_current(stage, locked_entry, rebuilt_entry, ignored_deps)
            mismatches[stage] = _find_differing_keys(
                _get_md5s(locked_entry, "outs"), _get_md5s(rebuilt_entry, "outs")
            )
        if any(mismatches.values()):
            rebuilt_run = RunPredictions.from_json(
                (copy_root / CACHED_OUTCOMES_PATH).read_bytes(), CACHED_OUTCOMES_PATH
            )
            locked_environment = _read_locked_environment(root, locked_stages)
            _check_mismatch_is_expected(mismatches, locked_environment, rebuilt_run.environment)
            locked_run = load_commit_predictions(root, "the lock", commit=None)
            return _compare_predictions(mismatches, locked_run, rebuilt_run)
        existing_outputs = [path for path in outputs if (root / path).is_file()]
        _, edited_outputs, _ = filecmp.cmpfiles(root, copy_root, existing_outputs, shallow=False)
        if edited_outputs:
            raise SteadfitError(
                "dvc.lock reproduces, but these workspace files differ from it:"
                f"{format_list(edited_outputs)}\nRun `dvc repro` to rebuild them."
            )
    return VerificationResult(
        f"Verified: all {len(outputs)} outputs of {len(rebuilt_stages)} stages are byte-identical."
    )


def _copy_project(root: Path, temp_directory: Path) -> Path:
    """Copy the project without its outputs, caches, lock and checkpoints. Return the new root."""
    params = load_params(root / "params.yaml")
    source = Path(os.path.normpath(params.data.source))
    # Nest the copy so that a source such as ../photos is still inside `temp_directory`.
    copy_root = temp_directory.joinpath(*["up"] * source.parts.count(".."), "project")
    for path in map(Path, list_git_files(root, "--cached", "--others")):
        # With a .dvc file, DVC would track, and might rewrite, the source that is linked below.
        is_generated = path.parts[0] in ("metrics", "plots", "dvc.lock") or path.suffix == ".dvc"
        if not is_generated and not path.is_relative_to(source) and (root / path).is_file():
            (copy_root / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / path, copy_root / path)
    decisions_directory = DECISIONS_PATH.parent
    shutil.copytree(root / decisions_directory, copy_root / decisions_directory, dirs_exist_ok=True)
    if not source.is_absolute():
        link = Path(os.path.normpath(copy_root / source))
        link.parent.mkdir(parents=True, exist_ok=True)
        if os.name == "nt":  # symlinks need privileges on Windows
            (shutil.copytree if (root / source).is_dir() else shutil.copyfile)(root / source, link)
        else:
            link.symlink_to(root / source)
    if params.weights_folder:  # no stage lists this param, so dvc.lock is unaffected
        weights_directory = root / params.weights_folder.expanduser()
        edit_params(copy_root / "params.yaml", {"weights_folder": str(weights_directory)})
    run_git(copy_root, "init", "--quiet")
    (copy_root / ".git/info").mkdir(exist_ok=True)
    (copy_root / ".git/info/exclude").write_text(f"/{source.as_posix()}\n", encoding="utf-8")
    (copy_root / ".dvc/config.local").write_text("[cache]\ndir = cache\n", encoding="utf-8")
    return copy_root


def _get_md5s(lock_entry: dict[str, Any], section: str) -> dict[str, str]:
    """Return the MD5 by path in a stage's `section`, which is "deps" or "outs"."""
    return {item["path"]: item["md5"] for item in lock_entry.get(section, [])}


def _find_differing_keys(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    return sorted(key for key in a.keys() | b.keys() if a.get(key) != b.get(key))


def _check_stage_is_current(
    stage: str, locked_entry: dict[str, Any], rebuilt_entry: dict[str, Any], ignored_deps: list[str]
) -> None:
    """Raise if an input differs from dvc.lock. `ignored_deps` are outputs that may differ."""

    def get_inputs(entry: dict[str, Any]) -> dict[str, Any]:
        params = entry.get("params", {}).get("params.yaml", {})
        return {"the command": entry.get("cmd"), **_get_md5s(entry, "deps"), **params}

    changed_inputs = [
        name
        for name in _find_differing_keys(get_inputs(locked_entry), get_inputs(rebuilt_entry))
        if not any(map(Path(name).is_relative_to, ignored_deps))
    ]
    if changed_inputs:
        raise SteadfitError(
            f"dvc.lock is out of date for the stage {stage}. These inputs have changed:"
            f"{format_list(changed_inputs)}\nRun `dvc repro`, then verify again."
        )


def _read_locked_environment(root: Path, locked_stages: dict[str, Any]) -> dict[str, Any]:
    content = read_file_at_commit(root, None, GIT_OUTCOMES_PATH)
    expected_md5 = _get_md5s(locked_stages["evaluate"], "outs")[GIT_OUTCOMES_PATH]
    if content is None or hashlib.md5(content).hexdigest() != expected_md5:
        raise SteadfitError(
            f"The rebuild differs from dvc.lock, and {GIT_OUTCOMES_PATH}, which records the locked "
            "environment, is missing or modified. Restore it with git, then verify again."
        )
    return RunPredictions.from_json(content, GIT_OUTCOMES_PATH).environment


def _describe_environment_changes(locked: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{key}: {locked.get(key)} in the lock, {current.get(key)} here"
        for key in _find_differing_keys(locked, current)
    ]


def _check_mismatch_is_expected(
    mismatches: dict[str, list[str]],
    locked_environment: dict[str, Any],
    current_environment: dict[str, Any],
) -> None:
    """Raise unless the lock is from another environment, and is not portable."""
    changes = _describe_environment_changes(locked_environment, current_environment)
    if not changes:
        cause = (
            "This environment matches the recorded one, so the stage is not deterministic. Look "
            "for unseeded randomness or timestamps in its code."
        )
    elif locked_environment.get("portable"):
        cause = f"A portable lock needs the versions in requirements.txt:{format_list(changes)}"
    else:
        return
    stage = next(stage for stage, outputs in mismatches.items() if outputs)
    raise SteadfitError(
        f"The first stage that differs is {stage}:{format_list(mismatches[stage])}\n{cause}"
    )


def _compare_predictions(
    mismatches: dict[str, list[str]], locked_run: RunPredictions, rebuilt_run: RunPredictions
) -> VerificationResult:
    """Test whether the two runs' scores differ significantly."""
    split = "test" if rebuilt_run.has_split("test") else "auto"
    comparison = compare_run_groups(("the lock", "the rebuild"), [locked_run], [rebuilt_run], split)
    identical_stages = [stage for stage, outputs in mismatches.items() if not outputs]
    differing_stages = [stage for stage, outputs in mismatches.items() if outputs]
    changes = _describe_environment_changes(locked_run.environment, rebuilt_run.environment)
    metric, is_significant = comparison.metric, comparison.different
    lines = [
        f"Outputs differ, as the lock is from other hardware or versions:{format_list(changes)}",
        f"Identical stages: {', '.join(identical_stages) or 'none'}.",
        f"Differing stages: {', '.join(differing_stages)}.",
        f"On {comparison.split}, {comparison.equal:.2%} of {comparison.images:,} predictions are "
        f"equal. {metric.title}: {metric.format_value(comparison.a.score)} in the lock, "
        f"{metric.format_value(comparison.b.score)} here.",
        f"The difference is {'' if is_significant else 'not '}statistically significant.",
        "`portable: true` gives a lock that other machines reproduce exactly.",
    ]
    exit_code = EXIT_SIGNIFICANT_DIFFERENCE if is_significant else EXIT_NO_SIGNIFICANT_DIFFERENCE
    return VerificationResult("\n".join(lines), exit_code)
