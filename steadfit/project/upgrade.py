"""`steadfit upgrade`: update a project's copy of the code and its params, keeping user edits."""

import os
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml.comments import CommentedMap

from steadfit.core.io import write_bytes
from steadfit.core.params import Params, load_params
from steadfit.core.schema import read_yaml, validate_record
from steadfit.project import template
from steadfit.project.recipes import PARAMS_SECTIONS, YamlDocument, to_params_yaml_values
from steadfit.project.repository import (
    list_git_files,
    run_git,
    stage_git_files,
    unignore_tracked_file_types,
)
from steadfit.project.template import (
    RELEASE_LOCK_FILENAME,
    ReleaseManifest,
    compute_file_fingerprint,
)
from steadfit.runtime.errors import SteadfitError, format_list, pluralize

_NEVER_REPLACED_PREFIXES = ("custom/", "params.yaml")
# Replaced only if unedited. No stage needs these to be up to date.
_USER_EDITABLE_PREFIXES = ("recipes/", "data/", ".github/", ".dvc/config", "LICENSE")
# Lines that the user appended to these are preserved.
_APPENDABLE_FILES = (".gitignore", ".dvcignore", ".gitattributes", "requirements.txt")
_COMMENT_COLUMN = 28
# These wrote `test_fraction: 0.1`, which extract rejects if the source has a test split.
_VERSIONS_WITH_FIXED_TEST_FRACTION = ("0.1.0", "0.2.0")


@dataclass
class _UpgradePlan:
    content_by_path: dict[str, bytes | None] = field(default_factory=dict)  # None deletes the file
    # The keys of `content_by_path` whose user edits would be lost.
    edited_paths: list[str] = field(default_factory=list)


class ParamsUpdate(NamedTuple):
    """The new content of params.yaml, and the changes in it."""

    content: bytes
    added_keys: list[str]  # dotted
    resets_test_fraction: bool


def upgrade_project(root: Path, overwrite: bool) -> str:
    """Update the project to the installed release, stage the changes, and return a summary.

    `overwrite` allows replacing files that the user has edited.
    """
    _check_library_is_external(root)
    _check_working_tree_is_clean(root)
    template_files = template.list_template_files()
    new_release, old_releases = ReleaseManifest.from_files(template_files), _load_releases(root)
    old_version, new_version = old_releases[0].version, new_release.version
    if _parse_version(old_version) > _parse_version(new_version):
        raise SteadfitError(
            f"This project has steadfit {old_version}, and the installed one is {new_version}. "
            "Install a newer one."
        )
    plan = _build_plan(root, template_files, new_release, old_releases)
    params_update = upgrade_params(root / "params.yaml", template_files["params.yaml"], old_version)
    if params_update.added_keys or params_update.resets_test_fraction:
        plan.content_by_path["params.yaml"] = params_update.content
    if not plan.content_by_path:
        return f"This project already has steadfit {new_version}."
    _check_edits_may_be_replaced(root, plan.edited_paths, overwrite)

    _apply_plan(root, plan, new_release)
    return _format_summary(plan, params_update, old_version, new_version)


def _check_library_is_external(root: Path) -> None:
    if (root / "steadfit").resolve() == template.LIBRARY_DIRECTORY:
        raise SteadfitError(
            "This `steadfit` is the project's copy, so it cannot upgrade the project. Run the new "
            "release: `uvx --python 3.14 --from PATH steadfit upgrade`, where PATH is its clone, "
            "wheel or git+ URL. `pip install uv` provides uvx."
        )


def _check_working_tree_is_clean(root: Path) -> None:
    status = run_git(root, "status", "--porcelain", "--untracked-files=normal", "--", ".")
    if status:
        raise SteadfitError(
            "Commit these changes first, so that the upgrade is a separate diff:"
            f"{format_list(os.fsdecode(status).splitlines())}"
        )


def _load_releases(root: Path) -> list[ReleaseManifest]:
    """Return the project's release, then the others from which the user may have copied files."""

    def count_matching_files(release: ReleaseManifest) -> int:
        return sum(
            compute_file_fingerprint(content) == fingerprint
            for path, fingerprint in release.files.items()
            if (content := _read_if_exists(root / path))
        )

    legacy_releases = sorted(
        template.load_legacy_releases(), key=count_matching_files, reverse=True
    )
    lock_path = root / RELEASE_LOCK_FILENAME
    if lock_path.exists():
        return [ReleaseManifest.load(lock_path), *legacy_releases]
    return legacy_releases


def _parse_version(version: str) -> list[int]:
    return [int(component) for component in version.split(".")]


def _read_if_exists(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _build_plan(
    root: Path,
    template_files: dict[str, Path],
    new_release: ReleaseManifest,
    old_releases: list[ReleaseManifest],
) -> _UpgradePlan:
    """Decide each file's new content. `old_releases[0]` is the project's release."""
    plan, project_release = _UpgradePlan(), old_releases[0]
    for path in sorted(
        {path for release in (new_release, *old_releases) for path in release.files}
    ):
        content = _read_if_exists(root / path)
        new_content = template_files[path].read_bytes() if path in template_files else None
        if content == new_content or path.startswith(_NEVER_REPLACED_PREFIXES):
            continue
        is_user_editable = path.startswith(_USER_EDITABLE_PREFIXES)
        if content is None:
            if path not in project_release.files or not is_user_editable:
                plan.content_by_path[path] = new_content
            continue

        released_fingerprints = {release.files.get(path) for release in old_releases}
        has_changed_upstream = new_release.files.get(path) != project_release.files.get(path)
        if compute_file_fingerprint(content) in released_fingerprints:
            plan.content_by_path[path] = new_content
        elif is_user_editable or not has_changed_upstream:
            continue
        elif (
            path in _APPENDABLE_FILES
            and new_content
            and (appended_lines := _find_appended_lines(content, released_fingerprints))
        ):
            plan.content_by_path[path] = new_content + appended_lines
        else:
            plan.content_by_path[path] = new_content
            plan.edited_paths.append(path)
    return plan


def _find_appended_lines(content: bytes, released_fingerprints: set[str | None]) -> bytes:
    """Return what follows a released version in `content`, or b"" if it starts with none."""
    for offset in accumulate(map(len, content.splitlines(keepends=True))):
        if compute_file_fingerprint(content[:offset]) in released_fingerprints:
            return content[offset:]
    return b""


def _check_edits_may_be_replaced(root: Path, edited_paths: list[str], overwrite: bool) -> None:
    untracked_paths = sorted(set(edited_paths) - set(list_git_files(root)))
    if untracked_paths:
        raise SteadfitError(
            "The upgrade would replace these files, and git has no copy of them. Move them first:"
            f"{format_list(untracked_paths, None)}"
        )
    if edited_paths and not overwrite:
        raise SteadfitError(
            "You have edited these files, and the upgrade would replace them:"
            f"{format_list(edited_paths, None)}\n"
            "Nothing was changed. `steadfit upgrade --overwrite` replaces them; `git diff HEAD` "
            "then shows the edits to reapply."
        )


def _apply_plan(root: Path, plan: _UpgradePlan, new_release: ReleaseManifest) -> None:
    for path, content in plan.content_by_path.items():
        if content is None:
            (root / path).unlink()
    for path, content in plan.content_by_path.items():
        if content is not None:
            write_bytes(root / path, content)
    new_release.save(root / RELEASE_LOCK_FILENAME)
    unignore_tracked_file_types(root, Path(load_params(root / "params.yaml").data.source))
    stage_git_files(root, [*plan.content_by_path, RELEASE_LOCK_FILENAME, ".gitignore"])


def _format_summary(
    plan: _UpgradePlan, params_update: ParamsUpdate, old_version: str, new_version: str
) -> str:
    file_count = len(plan.content_by_path)
    lines = [f"Upgraded {pluralize(file_count, 'file')} from {old_version} to {new_version}."]
    if params_update.added_keys:
        lines.append(f"New in params.yaml: {', '.join(params_update.added_keys)}.")
    if params_update.resets_test_fraction:
        lines.append(
            "data.test_fraction was the old default, 0.1. It is now auto, which generates no test "
            "split for a small dataset. If your source has none, 0.1 keeps the old splits."
        )
    if plan.edited_paths:
        edited_list = format_list(plan.edited_paths, None)
        lines.append(f"Your edits to these files are now only in git's history:{edited_list}")
    commands = [
        "git diff HEAD    # shows what changed; `git reset --hard` would undo it",
        "make             # installs the pinned packages, and runs `dvc repro`",
        "steadfit compare",
        f'git add --all && git commit -m "Upgrade to steadfit {new_version}"',
    ]
    lines.append(
        f"steadfit's CHANGELOG.md says which results may change. Next:{format_list(commands)}"
    )
    return "\n".join(lines)


def upgrade_params(path: Path, template_path: Path, old_version: str) -> ParamsUpdate:
    """Return the params file at `path`, from `old_version`, with every key of `template_path`.

    A new key gets the template's comment but the schema's default, as the template may be edited.
    """
    validate_record(Params, read_yaml(path), path)
    document = YamlDocument(path)
    added_keys = _insert_missing_keys(
        document.values,
        YamlDocument(template_path).values,
        to_params_yaml_values(Params().model_dump(mode="json")),
        template_path.read_text(encoding="utf-8-sig").splitlines(),
    )
    data_section = document.values["data"]
    resets_test_fraction = (
        old_version in _VERSIONS_WITH_FIXED_TEST_FRACTION and data_section["test_fraction"] == 0.1
    )
    if resets_test_fraction:
        data_section["test_fraction"] = "auto"
    return ParamsUpdate(document.to_bytes(), added_keys, resets_test_fraction)


def _insert_missing_keys(
    section: Any, template_section: Any, defaults: dict[str, Any], template_lines: list[str]
) -> list[str]:
    """Insert each missing key after its predecessor in the template. Return the dotted keys."""
    added_keys, index = [], 0
    for key in template_section:
        if key not in section:
            value = {} if key in PARAMS_SECTIONS else defaults[key]
            section.insert(index, key, CommentedMap(value) if isinstance(value, dict) else value)
            _, _, comment = template_lines[template_section.lc.key(key)[0]].partition(" # ")
            if comment:
                section.yaml_add_eol_comment(comment, key, _COMMENT_COLUMN)
            if key not in PARAMS_SECTIONS:
                added_keys.append(key)
        if key in PARAMS_SECTIONS:
            nested_keys = _insert_missing_keys(
                section[key], template_section[key], defaults[key], template_lines
            )
            added_keys += [f"{key}.{nested_key}" for nested_key in nested_keys]
        index = list(section).index(key) + 1
    return added_keys
