"""The file paths of a source: data.exclude patterns, the directory tree and split directories.

Paths are relative to the source's root and use forward slashes. A directory path ends with a
slash, and the root is the empty string.
"""

import fnmatch
import glob
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from steadfit.data.ambiguity import SuggestedFix
from steadfit.data.split_names import detect_sibling_splits, parse_split_name
from steadfit.runtime.errors import SteadfitError, format_sample

_MAX_EXCLUDE_PATTERNS = 20  # keeps a suggested command short enough to paste


@dataclass(frozen=True)
class SourceFiles:
    """The files of a source, as paths relative to `root`."""

    root: Path
    images: Sequence[str]
    other_files: Sequence[str]
    excluded_files: Sequence[str] = ()  # removed by data.exclude; a table may still reference them

    @cached_property
    def common_prefix(self) -> str:
        """The wrapper directories around the data, common in archives. Image ids omit them."""
        tables = [path for path in self.other_files if path.endswith((".csv", ".tsv"))]
        paths = [*self.images, *tables]
        common_path = posixpath.commonpath(list(set(map(get_directory, paths))) or [""])
        prefix = f"{common_path}/" if common_path else ""
        child_names = {path.removeprefix(prefix).partition("/")[0] for path in paths}
        is_class = not tables and all(get_directory(path) == prefix for path in paths)
        is_train = parse_split_name(get_basename(prefix)) == "train" and not any(
            map(parse_split_name, child_names)
        )
        return get_parent_directory(prefix) if is_class or is_train else prefix

    def apply_exclude_patterns(self, patterns: Sequence[str]) -> "SourceFiles":
        """Exclude the files that match `patterns`, relative to `root` or else `common_prefix`."""
        paths = [*self.images, *self.other_files]
        files, prefix, pending_patterns = self, "", list(patterns)
        while pending_patterns:
            matches = {
                pattern: _find_matching_paths(paths, prefix, pattern)
                for pattern in pending_patterns
            }
            files = files._exclude_paths({path for pattern in matches for path in matches[pattern]})
            pending_patterns = [pattern for pattern in pending_patterns if not matches[pattern]]
            if pending_patterns and files.common_prefix == prefix:
                raise SteadfitError(
                    f"data.exclude: '{pending_patterns[0]}' matches no file. Write it like an "
                    f"image id, or like these paths: {format_sample(paths)}."
                )
            prefix = files.common_prefix
        return files

    def list_images_in(self, *directories: str) -> list[str]:
        """Return the images in any of `directories`, at any depth."""
        return [image for image in self.images if image.startswith(directories)]

    def suggest_exclusion(self, description: str, paths: Iterable[str]) -> SuggestedFix:
        """Return a fix with the broadest data.exclude patterns that match exactly `paths`."""
        excluded_paths = dict.fromkeys(paths)
        if len(excluded_paths) == 1:
            return SuggestedFix(description, {"exclude": tuple(map(glob.escape, excluded_paths))})
        remaining_paths = (
            path for path in (*self.images, *self.other_files) if path not in excluded_paths
        )
        # These would also match a file that must remain.
        unsafe_patterns = {
            pattern for path in remaining_paths for pattern in _iter_glob_patterns(path)
        }
        patterns = (
            next(pattern for pattern in _iter_glob_patterns(path) if pattern not in unsafe_patterns)
            for path in excluded_paths
        )
        return SuggestedFix(description, {"exclude": tuple(dict.fromkeys(patterns))})

    def suggest_image_exclusions(self, images: list[str]) -> list[SuggestedFix]:
        """Return a fix that excludes `images`, or no fix if that takes too many patterns."""
        if not set(self.images).issuperset(images):  # they are stored in a table or an array
            return []
        fix = self.suggest_exclusion("exclude those images", images)
        return [fix] if len(fix.overrides["exclude"]) <= _MAX_EXCLUDE_PATTERNS else []

    def _exclude_paths(self, paths: set[str]) -> "SourceFiles":
        return SourceFiles(
            self.root,
            images=[path for path in self.images if path not in paths],
            other_files=[path for path in self.other_files if path not in paths],
            excluded_files=sorted({*self.excluded_files, *paths}),
        )


class DirectoryTree:
    """The directories that contain images, and the split of each split directory."""

    def __init__(self, images: Iterable[str]) -> None:
        self.image_counts: Counter[str] = Counter()  # per directory, including subdirectories
        self.children: dict[str, list[str]] = defaultdict(list)
        for directory, image_count in Counter(map(get_directory, images)).items():
            self.image_counts[""] += image_count
            for path in list_path_prefixes(directory):
                if path not in self.image_counts:
                    self.children[get_parent_directory(path)].append(path)
                self.image_counts[path] += image_count

        self.splits: dict[str, str] = {}
        for siblings in self.children.values():
            for path, split in detect_split_directories(siblings).items():
                # A val or test directory that contains every image is only a wrapper.
                if split == "train" or self.image_counts[path] < self.image_counts[""]:
                    self.splits[path] = split
        self.find_split_directory = cache(self._find_split_directory)

    def _find_split_directory(self, directory: str, class_directory: str = "") -> str:
        """Return the prefix of `directory` that determines its split, or "" if there is none.

        `class_directory` is skipped, since a class can also be named `train`.
        """
        split_directory = ""
        for path in list_path_prefixes(directory):
            if path in self.splits and path != class_directory:
                split_directory = path
                if self.splits[path] != "train":  # only train can contain another split
                    break
        return split_directory


def detect_split_directories(siblings: list[str]) -> dict[str, str]:
    """Map each split directory in `siblings` to its split.

    trainval counts as train, except next to train: there it duplicates images, and is no split.
    """
    paths_by_name = {get_basename(path): path for path in siblings}
    splits = {
        paths_by_name[name]: split for name, split in detect_sibling_splits(paths_by_name).items()
    }
    if "train" in splits.values():
        return {path: split for path, split in splits.items() if split != "trainval"}
    return {path: "train" if split == "trainval" else split for path, split in splits.items()}


def get_directory(file: str) -> str:
    """Return the directory of `file` with its trailing slash, or "" for a file in the root."""
    return file[: file.rfind("/") + 1]


def get_parent_directory(directory: str) -> str:
    return get_directory(directory[:-1])


def get_basename(path: str) -> str:
    """Return the last component of a file or directory path."""
    return path.removesuffix("/").rpartition("/")[2]


def get_stem(file: str) -> str:
    return os.path.splitext(get_basename(file))[0]


def list_path_prefixes(directory: str) -> list[str]:
    """Return the ancestors of `directory` and itself: `a/` and `a/b/` for `a/b/`."""
    return [directory[: index + 1] for index, character in enumerate(directory) if character == "/"]


def normalize_unicode(name: str) -> str:
    """Convert `name` to NFC (macOS stores NFD), and escape bytes that are not valid UTF-8."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def normalize_path(text: str) -> str:
    """Convert a user-written path to NFC with forward slashes and no leading `./`."""
    return unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./")


def _find_matching_paths(paths: list[str], prefix: str, pattern: str) -> list[str]:
    """Return the `paths` that match `pattern` after `prefix`, or are in a directory that does."""
    normalized_pattern = normalize_path(pattern).rstrip("/")
    variants = {normalized_pattern, normalized_pattern.removeprefix("**/")}
    variants |= {f"{variant}/*" for variant in variants}
    regex = re.compile("|".join(map(fnmatch.translate, variants)))
    matches = []
    for path in paths:
        relative_path = normalize_unicode(path[len(prefix) :])
        if path.startswith(prefix) and (
            relative_path == normalized_pattern or regex.match(relative_path)
        ):
            matches.append(path)
    return matches


def _iter_glob_patterns(path: str) -> Iterator[str]:
    """Yield glob patterns that match `path`, from the broadest to the narrowest."""
    *directory_names, file_name = glob.escape(path).split("/")
    ancestors = ["/".join(directory_names[: depth + 1]) for depth in range(len(directory_names))]
    yield from (f"{ancestor}/*" for ancestor in ancestors[:1])
    yield from (f"*/{name}/*" for name in directory_names[1:])
    yield from (f"{ancestor}/*" for ancestor in ancestors[1:])
    extension = os.path.splitext(file_name)[1]
    last_word = re.findall(r"[_-][^_-]*$", file_name)  # such as _mask.png
    for suffix in filter(None, [extension, *last_word]):
        yield f"*{suffix}"
        yield from (f"*/{name}/*{suffix}" for name in directory_names[1:])
        yield from (f"{ancestor}/*{suffix}" for ancestor in ancestors)
    yield glob.escape(path)
