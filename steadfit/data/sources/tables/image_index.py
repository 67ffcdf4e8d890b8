"""Matching table cells, such as names, paths and URLs, to image files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from urllib.parse import unquote

from steadfit.data.source_files import get_basename, normalize_path
from steadfit.data.split_names import parse_split_name
from steadfit.runtime.images.decoding import IMAGE_SUFFIXES
from steadfit.runtime.images.discovery import get_suffix

# The URLs under which Label Studio serves files. It adds a random prefix to an upload's name.
_LOCAL_FILE_URL_PATTERN = re.compile(r"/data/local-files/?\?d=([^&]+)")
_UPLOAD_URL_PATTERN = re.compile(r"(?:^|/)upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))$")


class ImageIndex:
    """Looks up images by their trailing path components, with or without the extension."""

    def __init__(self, images: list[str]) -> None:
        self._images = images
        self._by_path_suffix: dict[str, list[str]] = defaultdict(list)
        self._by_number: dict[str, list[str]] = defaultdict(list)  # spreadsheets turn 007 into 7
        self._directory_names: set[str] = set()
        for image in images:
            components = normalize_path(image).casefold().split("/")
            self._directory_names.update(components[:-1])
            stem = os.path.splitext(components[-1])[0]
            if stem.isdecimal():
                self._by_number[stem.lstrip("0")].append(image)
            for start in range(len(components)):
                path_suffix = "/".join(components[start:])
                for key in {path_suffix, os.path.splitext(path_suffix)[0]}:
                    self._by_path_suffix[key].append(image)

    def __contains__(self, cell: str) -> bool:
        return bool(self._find_candidates(cell))

    def score_match(self, cell: str) -> int:
        """Return 2 for an exact name or an absolute path, 1 for a partial match, 0 for none."""
        if cell not in self:
            return 0
        is_exact = normalize_cell_path(cell).casefold() in self._by_path_suffix
        return 2 if is_exact or is_absolute_path(cell) else 1

    def find_images(
        self, cell: str, row_cells: Sequence[str], table_directory: str, table_split: str | None
    ) -> list[str]:
        """Return the best matches for `cell`: one image, unless it is missing or ambiguous.

        The other arguments break ties. `table_split` is the split in the table's name.
        """
        matches, path = self._find_candidates(cell), normalize_cell_path(cell)
        if len(matches) < 2:
            return matches
        for other_cell in row_cells:  # another column may contain the directory
            joined_path = normalize_cell_path(f"{other_cell}/{cell}").casefold()
            matches = self._by_path_suffix.get(joined_path, matches)
        row_splits = (parse_split_name(value) for value in row_cells if value.isalpha())
        split = next(filter(None, row_splits), table_split)
        candidates = matches
        matches = filter_preferred(lambda image: _is_in_split(image, split), matches)
        matches = filter_preferred(
            lambda image: _is_in_parallel_directory(image, table_directory, candidates), matches
        )
        matches = filter_preferred(
            lambda image: normalize_path(image) == table_directory + path, matches
        )
        return filter_preferred(lambda image: _has_same_case(normalize_path(image), path), matches)

    def _find_candidates(self, cell: str) -> list[str]:
        path = normalize_cell_path(cell)
        upload_match = _UPLOAD_URL_PATTERN.search(unquote(path))
        if upload_match:
            prefixed_name = upload_match[1].casefold()
            upload_name = _sanitize_upload_name(upload_match[2])
            matches = self._by_path_suffix.get(prefixed_name)
            return matches or self._by_upload_name.get(upload_name, [])
        matches = self._match_longest_suffix(path.casefold())
        if not matches and "%" in path:
            return self._match_longest_suffix(normalize_path(unquote(path)).casefold())
        return matches

    def _match_longest_suffix(self, path: str) -> list[str]:
        """Drop leading directories of `path` until it matches: it may be from another machine."""
        if path in self._by_path_suffix:
            return self._by_path_suffix[path]
        number_match = re.fullmatch(r"(\d+)(\.0)?", path)
        if number_match:
            return self._by_number.get(number_match[1].lstrip("0"), [])
        path_suffix, dropped_name = path, ""
        while path_suffix and path_suffix not in self._by_path_suffix:
            dropped_name, _, path_suffix = path_suffix.partition("/")
        if "/" not in path_suffix and not has_image_suffix(path_suffix):
            return []  # a last component without an extension can match by chance
        matches = self._by_path_suffix[path_suffix]
        if dropped_name in self._directory_names:  # a missing dog/1.jpg must not match cat/1.jpg
            return [
                image
                for image in matches
                if dropped_name in normalize_path(image).casefold().split("/")
            ]
        return matches

    @cached_property
    def _by_upload_name(self) -> dict[str, list[str]]:
        images_by_name = defaultdict(list)
        for image in self._images:
            images_by_name[_sanitize_upload_name(get_basename(image))].append(image)
        return images_by_name


def normalize_cell_path(cell: str) -> str:
    """Return the normalized path in `cell`, which may be a URL."""
    local_file_match = _LOCAL_FILE_URL_PATTERN.search(cell)
    if local_file_match:
        cell = "/" + unquote(local_file_match[1])
    elif cell.startswith(("http://", "https://")):
        cell = "/" + unquote(cell.partition("?")[0].partition("//")[2])
    return normalize_path(cell)


def is_absolute_path(cell: str) -> bool:
    """Return whether `cell` is an absolute POSIX or Windows path, or a URL."""
    return bool(re.match(r"[/\\]|\w+:[/\\]", cell))


def has_image_suffix(cell: str) -> bool:
    return get_suffix(cell) in IMAGE_SUFFIXES


def filter_preferred[T](is_preferred: Callable[[T], bool], candidates: list[T]) -> list[T]:
    """Return the `candidates` that satisfy `is_preferred`, or all of them if none does."""
    if len(candidates) < 2:
        return candidates
    return list(filter(is_preferred, candidates)) or candidates


def _sanitize_upload_name(name: str) -> str:
    """Replace spaces with underscores and remove punctuation, as Label Studio does on upload."""
    return re.sub(r"[^-\w.]", "", normalize_path(name).casefold().replace(" ", "_"))


def _is_in_split(image: str, split: str | None) -> bool:
    return bool(split) and split in map(parse_split_name, image.split("/")[:-1])


def _is_in_parallel_directory(image: str, table_directory: str, candidates: list[str]) -> bool:
    """Return whether all `candidates` end with the path of `image` within `table_directory`.

    That is true if each batch directory has a table, and false for masks next to their table.
    """
    if not image.startswith(table_directory):
        return False
    relative_path = image.removeprefix(table_directory)
    return all(candidate.endswith(f"/{relative_path}") for candidate in candidates)


def _has_same_case(image: str, cell_path: str) -> bool:
    return cell_path in image or image in cell_path
