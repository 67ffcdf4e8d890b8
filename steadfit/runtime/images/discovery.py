"""Directory traversal that skips hidden and system files, and detection of image files."""

import heapq
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..errors import SteadfitError, format_sample, pluralize
from .decoding import DECODE_ERRORS, IMAGE_SUFFIXES, open_image

MAX_FILES = 5_000_000
_SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


@dataclass(frozen=True)
class WalkResult:
    """The paths under a directory, relative to it and with forward slashes."""

    files: list[str] = field(default_factory=list)
    hidden_paths: list[str] = field(default_factory=list)  # excluding system files
    # Links to a directory that was already visited, or to an ancestor of the root.
    duplicate_links: list[str] = field(default_factory=list)

    def format_warnings(self) -> list[str]:
        """Return one message for each kind of path that the walk skipped."""
        warnings = []
        if self.hidden_paths:
            warnings.append(
                f"Skipped {pluralize(len(self.hidden_paths), 'hidden path')} "
                f"({format_sample(self.hidden_paths)})."
            )
        if self.duplicate_links:
            warnings.append(
                f"Skipped {pluralize(len(self.duplicate_links), 'link')} to directories already "
                f"covered ({format_sample(self.duplicate_links)})."
            )
        return warnings


class _DirectoryVisit(NamedTuple):
    """One path to a directory. Of several paths to the same one, the first in sort order wins."""

    link_count: int  # the number of symlinks on the path
    depth: int  # of `real_path`, so that a directory is visited before its subdirectories
    is_link: bool
    prefix: str  # the relative path, with a trailing slash
    real_path: Path

    def enter_subdirectory(self, entry: os.DirEntry[str]) -> "_DirectoryVisit":
        real_path = Path(entry.path).resolve()
        is_link = real_path != self.real_path / entry.name  # also detects Windows junctions
        link_count = self.link_count + 1 if is_link else self.link_count
        prefix = f"{self.prefix}{entry.name}/"
        return _DirectoryVisit(link_count, len(real_path.parts), is_link, prefix, real_path)


def walk_files(directory: Path) -> Iterator[str]:
    """Yield each file's POSIX path relative to `directory`, in a platform-independent order.

    Skip hidden and system files. Raise SteadfitError on a symlink to a directory.
    """
    pending_prefixes, file_count = [""], 0
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        subdirectories = []
        for entry in _list_sorted_entries(directory / prefix):
            if is_hidden_or_system_file(entry.name):
                continue
            if not entry.is_dir():
                file_count += 1
                _check_file_count(directory, file_count)
                yield prefix + entry.name
            elif entry.is_symlink():
                raise SteadfitError(
                    f"{entry.path} is a symlink to a directory. DVC does not follow it, so changes "
                    "there would not be detected. Copy the directory, or link each of its files."
                )
            else:
                subdirectories.append(f"{prefix}{entry.name}/")
        pending_prefixes += reversed(subdirectories)


def walk_following_symlinks(directory: Path) -> WalkResult:
    """List files in the order of `walk_files`, but also follow symlinks to directories.

    Each directory is visited once, preferably through a path without symlinks.
    """
    result, root = WalkResult(), directory.resolve()
    visited_paths: set[Path] = set()
    pending_visits = [
        _DirectoryVisit(
            link_count=0, depth=len(root.parts), is_link=False, prefix="", real_path=root
        )
    ]
    while pending_visits:
        visit = heapq.heappop(pending_visits)
        if visit.real_path in visited_paths or visit.real_path in root.parents:
            result.duplicate_links.append(visit.prefix.rstrip("/"))
            continue
        visited_paths.add(visit.real_path)
        for entry in _list_sorted_entries(directory / visit.prefix):
            if _is_system_file(entry.name):
                continue
            if entry.name.startswith("."):
                result.hidden_paths.append(visit.prefix + entry.name)
            elif _is_directory(entry):
                heapq.heappush(pending_visits, visit.enter_subdirectory(entry))
            else:
                result.files.append(visit.prefix + entry.name)
                _check_file_count(directory, len(result.files))
    result.files.sort(key=lambda path: (path.split("/")[:-1], path))
    return result


def partition_image_files(
    directory: Path, relative_paths: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Split `relative_paths` under `directory` into images and other files."""
    image_paths, other_paths = [], []
    for relative_path in relative_paths:
        if is_image_file(f"{directory}/{relative_path}"):
            image_paths.append(relative_path)
        else:
            other_paths.append(relative_path)
    return image_paths, other_paths


def is_image_file(path: str) -> bool:
    """Return whether `path` has an image suffix or, failing that, an image header."""
    if get_suffix(path) in IMAGE_SUFFIXES:
        return True
    if not os.path.isfile(path):
        return False
    try:
        with open_image(path):
            return True
    except DECODE_ERRORS:
        return False


def get_suffix(path: str) -> str:
    """Return the extension of `path` in lowercase, including the dot."""
    return os.path.splitext(path)[1].lower()


def is_hidden_or_system_file(filename: str) -> bool:
    return filename.startswith(".") or _is_system_file(filename)


def _is_system_file(filename: str) -> bool:
    return filename.startswith(("._", "~$", ".DS_Store")) or filename.lower() in _SYSTEM_NAMES


def _list_sorted_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return sorted(entries, key=lambda entry: entry.name)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symlink loop
        return False


def _check_file_count(directory: Path, file_count: int) -> None:
    if file_count > MAX_FILES:
        raise SteadfitError(f"{directory} contains more than the limit of {MAX_FILES:,} files.")
