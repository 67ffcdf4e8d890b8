"""Detect images that are not samples: documentation figures and segmentation masks."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from steadfit.data.source_files import SourceFiles, get_basename, get_directory, get_stem
from steadfit.data.split_names import is_generic_name
from steadfit.runtime.images.decoding import DECODE_ERRORS, open_image
from steadfit.runtime.images.discovery import get_suffix

_FIGURE_KEYWORD_PATTERN = re.compile(
    r"(fig(ure)?|doc|documentation|readme|asset|media|static|screenshot|plot|chart|graph|diagram"
    r"|result|output|example|sample|demo|icon|logo|thumbnail|preview|image|img|picture|pic)s?"
)
_MASK_KEYWORDS = r"mask|seg|gt(?![a-z])|ground.?truth|label|annot|trimap|matte|target"
_MASK_KEYWORD_PATTERN = re.compile(_MASK_KEYWORDS, re.IGNORECASE)
_MASK_SUFFIX_PATTERN = re.compile(rf"[ _.-]*({_MASK_KEYWORDS})[a-z]*([ _-]\d+)?$", re.IGNORECASE)
_MAX_DECODED_PAIRS = 3  # per directory and file type


class MaskPair(NamedTuple):
    """The paths of a segmentation mask and of its image."""

    mask: str
    image: str


def find_figure_files(files_per_class: list[list[str]]) -> list[str]:
    """Return the files of the classes that seem to be a paper's or README's figures.

    A rare class is also small, but its files are named like those of the other classes.
    """
    median_size = _compute_median_class_size(files_per_class)
    max_small_size = max(median_size / 10, min(median_size / 2, 10))
    small_classes = [files for files in files_per_class if len(files) <= max_small_size]
    if not small_classes:
        return []
    regular_files = [
        file for files in files_per_class if len(files) > max_small_size for file in files
    ]
    regular_directories = set(map(get_directory, regular_files))
    regular_templates = set(map(_get_name_template, regular_files))
    regular_names = set("/".join(regular_directories).split("/"))
    figure_files = []
    for files in small_classes:
        is_separate = regular_directories.isdisjoint(map(get_directory, files))
        is_tiny = len(files) <= min(median_size / 4, 5)
        is_atypical = is_tiny and regular_templates.isdisjoint(map(_get_name_template, files))
        if is_separate and (is_atypical or _has_figure_keyword(files[0], regular_names)):
            figure_files += files
    return figure_files


def _compute_median_class_size(files_per_class: list[list[str]]) -> int:
    """Return the median class size, weighted by image so that tiny classes do not lower it."""
    sizes = sorted(len(files) for files in files_per_class for _ in files)
    return sizes[len(sizes) // 2] if sizes else 0


def _get_name_template(file: str) -> str:
    """Reduce runs of letters to `a` and of digits to `0`: IMG_0042.jpg becomes a0.jpg."""
    stem = re.sub(r"\d+", "0", re.sub(r"[\W_]", "", get_stem(file)))
    return re.sub(r"[^0]+", "a", stem) + get_suffix(file)


def _has_figure_keyword(file: str, ignored_names: set[str]) -> bool:
    """Search the directory names in the path `file`, except `ignored_names`, for a keyword."""
    names = set(get_directory(file).split("/")) - ignored_names
    words = re.findall("[a-z]+", " ".join(names).lower())
    return any(map(_FIGURE_KEYWORD_PATTERN.fullmatch, words))


def find_mask_pairs(files: SourceFiles, labeled_files: Collection[str]) -> list[MaskPair]:
    """Return those of `labeled_files` that seem to be segmentation masks, each with its image.

    A mask has its image's stem, is in the same directory or has a keyword such as `masks` in its
    path, and has fewer distinct pixel values.
    """
    paths_by_stem = defaultdict(list)
    for image in files.images:
        paths_by_stem[_MASK_SUFFIX_PATTERN.sub("", get_stem(image))].append(image)
    pair_sets = defaultdict(list)
    for paths in paths_by_stem.values():
        for pair in _generate_candidate_pairs(paths):
            if pair.mask in labeled_files:
                extension = os.path.splitext(pair.mask)[1]
                key = get_directory(pair.mask), extension, _count_mask_keywords(pair.mask)
                pair_sets[key].append(pair)
    return [pair for pairs in pair_sets.values() if _are_masks(files, pairs) for pair in pairs]


def _count_mask_keywords(path: str) -> int:
    return len(_MASK_KEYWORD_PATTERN.findall(path))


def _generate_candidate_pairs(paths: list[str]) -> Iterator[MaskPair]:
    """Yield the possible (mask, image) pairs among `paths`, which have the same stem."""
    if len(paths) < 2:
        return
    likeliest_image = min(paths, key=_count_mask_keywords)
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[get_directory(path)].append(path)
    for path in paths:
        siblings = [other for other in paths_by_directory[get_directory(path)] if other != path]
        if siblings:
            yield MaskPair(path, min(siblings, key=_count_mask_keywords))
        elif _count_mask_keywords(path) > _count_mask_keywords(likeliest_image):
            yield MaskPair(path, likeliest_image)


def _are_masks(files: SourceFiles, pairs: list[MaskPair]) -> bool:
    mask_directory, image_directory = (get_basename(get_directory(path)) for path in pairs[0])
    if (  # such as masks/ next to images/
        _MASK_KEYWORD_PATTERN.match(mask_directory)
        and mask_directory != image_directory
        and is_generic_name(image_directory)
    ):
        return True
    votes = [
        _compute_mask_score(f"{files.root}/{mask}") > _compute_mask_score(f"{files.root}/{image}")
        for mask, image in pairs[:_MAX_DECODED_PAIRS]
    ]
    return 2 * sum(votes) > len(votes)


def _compute_mask_score(path: str) -> int:
    """Return 2 for few distinct values, 1 for a binary image with JPEG artifacts, or else 0."""
    try:
        with open_image(path) as image:
            values = np.asarray(image if image.mode[0] in "IFP" else image.convert("L"))
    except DECODE_ERRORS:  # extract reports unreadable files later
        return 0
    values = values[:: len(values) // 256 + 1]
    if len(np.unique(values)) <= 24:
        return 2
    return int(((values < 32) | (values > 223)).mean() > 0.97)
