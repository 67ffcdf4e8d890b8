"""`steadfit add`: mirror a dataset to data/NAME, and version that copy with DVC.

`dvc checkout` deletes files that DVC tracks, so DVC never tracks the user's original.
"""

import os
import shlex
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from steadfit.core.io import (
    compute_file_digest,
    make_temp_path,
    remove_directory_on_exit,
    remove_stale_temp_paths,
    wrap_write_errors,
)
from steadfit.core.progress import tqdm
from steadfit.data.privacy import check_source_is_gitignored
from steadfit.project.dvc_files import DataVersion, DvcFile, check_git_identity
from steadfit.project.recipes import edit_params
from steadfit.project.repository import format_next_steps, run_dvc
from steadfit.runtime.errors import SteadfitError, format_list, format_sample, pluralize
from steadfit.runtime.images.discovery import (
    is_hidden_or_system_file,
    walk_files,
    walk_following_symlinks,
)

# DVC would parse a .dvc file as its metadata, and .dvcignore excludes the other two.
_UNVERSIONED_SUFFIXES = (".dvc", ".partial", ".pyc")


@dataclass(frozen=True)
class _FileSnapshot:
    """The MD5 of each file under `path`, by relative path. If `path` is a file, its key is ""."""

    path: Path
    md5_by_path: dict[str, str]
    warnings: tuple[str, ...] = ()  # about skipped paths

    def list_changed_paths(self, other: "_FileSnapshot") -> list[str]:
        """Return the relative paths whose file differs in `other`, or is missing there."""
        return [
            path for path, md5 in self.md5_by_path.items() if other.md5_by_path.get(path) != md5
        ]


def add_dataset(root: Path, path: Path, name: str | None, replace: bool = False) -> str:
    """Mirror `path` to data/`name`, commit its .dvc file, and return a summary to print.

    `replace` allows removing more than half of the current version's files.
    """
    name = name or Path(os.path.abspath(path)).name
    source = f"data/{name}"
    dvc_file = DvcFile(root, f"{source}.dvc")

    _validate_original(root, path)
    _validate_copy_name(path, name)
    _check_no_overlap(root, path, source)
    check_source_is_gitignored(path, root)
    check_git_identity(root)

    original = _scan_original(path)
    copy = _scan_copy(root / source)
    _check_deletions_are_recoverable(copy, original, dvc_file, source)
    if not replace:
        _check_most_files_remain(_get_current_version(copy, dvc_file), original, source)

    _sync_copy(copy, original)
    run_dvc(root, "add", "--", source)
    dvc_file.commit_to_git()
    edit_params(root / "params.yaml", {"data": {"source": source}})
    return _format_summary(copy, original, source)


def _validate_original(root: Path, path: Path) -> None:
    if not path.exists():
        raise SteadfitError(f"{path} does not exist.")
    if path.is_file() and path.suffix in (".yaml", ".yml"):
        raise SteadfitError(f"{path} is a descriptor. Put it in data/, and commit it.")
    if root.resolve().is_relative_to(path.resolve()):
        raise SteadfitError(f"{path} contains this project. Pass only the directory of images.")


def _validate_copy_name(path: Path, name: str) -> None:
    has_reserved_suffix = name.endswith((".dvc", ".partial", ".yaml", ".yml"))
    is_reserved = has_reserved_suffix or name in ("prepared", "decisions")
    has_interpolation = "${" in name  # dvc.yaml would expand it
    is_path = Path(name).name != name
    if is_reserved or has_interpolation or is_path or is_hidden_or_system_file(name):
        raise SteadfitError(f"The copy cannot be named '{name}'. Choose another name with --name.")
    if path.is_file() and Path(name).suffix.lower() != path.suffix.lower():
        raise SteadfitError(f"--name is '{name}', but must have the same suffix as {path.name}.")


def _check_no_overlap(root: Path, path: Path, source: str) -> None:
    copy_path = root / source
    real_original, real_copy = path.resolve(), copy_path.resolve()
    if real_original.is_relative_to(real_copy) or real_copy.is_relative_to(real_original):
        raise SteadfitError(
            f"{path} overlaps the destination, {source}, and DVC must not track your only copy. "
            f"Move it out of data/ first, as in: mv {shlex.quote(str(path))} .. && steadfit add "
            f"{shlex.quote(f'../{real_original.name}')}"
        )
    if copy_path.is_symlink() and copy_path.is_dir():
        raise SteadfitError(f"{source} is a symlink. Remove it, or choose another --name.")


def _scan_original(path: Path) -> _FileSnapshot:
    """Hash every file, so that an unreadable one is reported before anything changes."""
    relative_paths, warnings = [""], []
    if path.is_dir():
        walk = walk_following_symlinks(path)
        relative_paths = [name for name in walk.files if not name.endswith(_UNVERSIONED_SUFFIXES)]
        warnings = walk.format_warnings()
        skipped_paths = [name for name in walk.files if name.endswith(_UNVERSIONED_SUFFIXES)]
        if skipped_paths:
            warnings.append(
                f"Skipped {pluralize(len(skipped_paths), 'file')} that DVC cannot version "
                f"({format_sample(skipped_paths)})."
            )
    if not relative_paths:
        raise SteadfitError(f"{path} contains no files. If it is on another drive, mount that.")

    md5_by_path, errors = {}, []
    for relative_path in _show_progress(relative_paths, "read"):
        file = path / relative_path
        if not os.path.isfile(file):
            reason = "a broken symlink" if file.is_symlink() else "not a regular file"
            errors.append(f"{file}: {reason}")
            continue
        try:
            md5_by_path[relative_path] = compute_file_digest(file, "md5")
        except OSError as error:
            errors.append(f"{file}: {error.strerror}")
    if errors:
        raise SteadfitError(
            f"These files are unreadable, so nothing was changed:{format_list(errors)}\n"
            "Fix or remove them, then run this again."
        )
    return _FileSnapshot(path, md5_by_path, tuple(warnings))


def _scan_copy(path: Path) -> _FileSnapshot:
    relative_paths = [""]
    if path.is_dir():
        # `walk_files` rejects directory symlinks, through which a sync would write outside `path`.
        relative_paths = [
            name for name in walk_files(path) if not name.endswith(_UNVERSIONED_SUFFIXES)
        ]
    md5_by_path = {}
    for relative_path in _show_progress(relative_paths, "compare"):
        file = path / relative_path
        if file.is_file():
            md5_by_path[relative_path] = compute_file_digest(file, "md5")
        elif file.is_symlink():  # its target in DVC's cache was deleted
            md5_by_path[relative_path] = ""
    return _FileSnapshot(path, md5_by_path)


def _check_deletions_are_recoverable(
    copy: _FileSnapshot, original: _FileSnapshot, dvc_file: DvcFile, source: str
) -> None:
    original_md5s = set(original.md5_by_path.values())
    unrecoverable_paths = []
    for relative_path, md5 in copy.md5_by_path.items():
        file = copy.path / relative_path
        if md5 not in original_md5s and file.exists() and not dvc_file.can_restore(file, md5):
            unrecoverable_paths.append(Path(source, relative_path).as_posix())
    if unrecoverable_paths:
        raise SteadfitError(
            f"{source} contains files that are not in {original.path}, and git and DVC may have no "
            f"copy:{format_list(unrecoverable_paths)}\n"
            f"Move them into {original.path} or delete them, or choose another --name."
        )


def _get_current_version(copy: _FileSnapshot, dvc_file: DvcFile) -> DataVersion:
    """Prefer the .dvc file's version, since `copy` is incomplete in a clone before `dvc pull`."""
    tracked_version = dvc_file.read_current_version()
    if tracked_version.md5s or len(copy.md5_by_path) < tracked_version.file_count:
        return tracked_version
    return DataVersion(len(copy.md5_by_path), tuple(copy.md5_by_path.values()))


def _check_most_files_remain(current: DataVersion, original: _FileSnapshot, source: str) -> None:
    """Raise if `original` lacks over half of `current`. Files match by content, not by path."""
    if current.md5s:
        original_md5s = set(original.md5_by_path.values())
        removed_count = sum(1 for md5 in current.md5s if md5 not in original_md5s)
    else:
        removed_count = current.file_count - len(original.md5_by_path)
    if removed_count <= current.file_count / 2:
        return
    if original.path.is_file():
        cause = f"{original.path} differs from {source}, and would replace the whole dataset."
    else:
        cause = (
            f"{removed_count:,} of the {pluralize(current.file_count, 'file')} in {source} would "
            f"be removed, as they are not in {original.path}."
        )
    remedies = [
        "if the drive is not mounted, or the path is wrong, fix that",
        "if this is another dataset, give it another name with --name",
        "if this is intended, add --replace; earlier commits keep their version",
    ]
    raise SteadfitError(f"{cause} Nothing was changed.{format_list(remedies)}")


def _sync_copy(copy: _FileSnapshot, original: _FileSnapshot) -> None:
    """Make `copy` equal to `original`.

    New files go to a temporary directory first, so a full disk or a kill leaves `copy` unchanged.
    """
    new_paths = original.list_changed_paths(copy)
    remove_stale_temp_paths(copy.path.parent)
    temp_directory = make_temp_path(copy.path.parent)
    with wrap_write_errors(copy.path), remove_directory_on_exit(temp_directory):
        temp_directory.mkdir(parents=True)
        for index, relative_path in enumerate(_show_progress(new_paths, "copy")):
            shutil.copyfile(original.path / relative_path, temp_directory / str(index))

        for relative_path in copy.list_changed_paths(original):
            _delete_file(copy.path / relative_path)
        _remove_empty_directories(copy.path)
        for index, relative_path in enumerate(new_paths):
            destination = copy.path / relative_path
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(temp_directory / str(index), destination)


def _delete_file(file: Path) -> None:
    try:
        file.unlink()
    except PermissionError:  # links into DVC's cache are read-only, which Windows does not delete
        file.chmod(stat.S_IREAD | stat.S_IWRITE)
        file.unlink()


def _remove_empty_directories(directory: Path) -> None:
    for path, _, _ in os.walk(directory, topdown=False):
        if not os.listdir(path):
            os.rmdir(path)


def _show_progress(paths: list[str], description: str) -> tqdm:
    return tqdm(paths, desc=description, unit=" files", disable=None, leave=False)


def _format_summary(previous_copy: _FileSnapshot, original: _FileSnapshot, source: str) -> str:
    new_count = len(original.list_changed_paths(previous_copy))
    removed_paths = [path for path in previous_copy.md5_by_path if path not in original.md5_by_path]
    counts = (
        f"{pluralize(len(original.md5_by_path), 'file')}, {new_count:,} new or changed, "
        f"{len(removed_paths):,} removed"
    )
    if removed_paths:
        counts += f" ({format_sample(removed_paths)})"
    lines = [
        f"{source} is a copy of {original.path}: {counts}.",
        *original.warnings,
        f"{source}.dvc is committed, and data.source is set.",
        "Keep the original: change the images there, and run this again.",
        format_next_steps(),
    ]
    return "\n".join(lines)
