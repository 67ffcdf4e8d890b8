"""Inspect the files that no reader used for unsupported images, archives and sidecar labels."""

import random
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from steadfit.data.labels.parsing import parse_number
from steadfit.data.source_files import SourceFiles, get_basename, get_directory, get_stem
from steadfit.runtime.images.decoding import CAMERA_RAW_SUFFIXES, IMAGE_SUFFIXES
from steadfit.runtime.images.discovery import get_suffix

_UNSUPPORTED_FORMATS = {
    **dict.fromkeys(CAMERA_RAW_SUFFIXES, "camera raw"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "DICOM"),
    **dict.fromkeys((".nii", ".nii.gz"), "NIfTI"),
    **dict.fromkeys((".jp2", ".j2k"), "JPEG 2000"),
    **dict.fromkeys((".fits", ".fit"), "FITS"),
    **{".jxl": "JPEG XL", ".exr": "OpenEXR", ".tga": "TGA", ".nrrd": "NRRD", ".mha": "MetaImage"},
}
# Sidecar files that phones and photo editors write. They never contain labels.
_PHOTO_SIDECAR_SUFFIXES = {
    *CAMERA_RAW_SUFFIXES,
    *(".mov", ".mp4", ".aae", ".xmp", ".thm", ".pp3", ".dop", ".md5", ".sha256"),
}
# Code, documents, tables and checkpoints. A directory of these is not a class.
_PROJECT_FILE_SUFFIXES = {
    *(".py", ".pyc", ".ipynb", ".r", ".m", ".sh", ".bat", ".js", ".css", ".c", ".cpp", ".h"),
    *(".md", ".rst", ".txt", ".html", ".tex", ".bib", ".log", ".docx", ".pptx", ".dvc"),
    *(".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".cfg", ".ini"),
    *(".pt", ".pth", ".onnx", ".ckpt", ".safetensors", ".keras"),
}
_MAX_SAMPLED_FILES = 300  # per directory and suffix
_HEADER_BYTES = 4096  # read from each file


def find_unsupported_images(files: SourceFiles, paths: Iterable[str]) -> dict[str, str]:
    """Map each unsupported image in `paths` to its format, unless it has a converted version."""
    formats = {
        path: format_name
        for path in paths
        if (format_name := detect_unsupported_format(files.root, path))
    }
    if not formats:
        return {}
    # Include the directory name in the key, because file numbering may restart in each directory.
    image_keys = {(get_basename(get_directory(image)), get_stem(image)) for image in files.images}
    return {
        path: format_name
        for path, format_name in formats.items()
        if image_keys.isdisjoint(_list_converted_image_keys(path))
    }


def _list_converted_image_keys(path: str) -> list[tuple[str, str]]:
    """Return (directory name, stem) for each ancestor, so that oak/RAW/1.nef matches oak/1.jpg."""
    directory_names = get_directory(path).split("/")[:-1] or [""]
    return [(name, get_stem(path)) for name in directory_names]


def detect_unsupported_format(root: Path, path: str) -> str | None:
    """Return the format name if `root / path` is an image in an unsupported format."""
    suffix = ".nii.gz" if path.lower().endswith(".nii.gz") else get_suffix(path)
    if suffix in _UNSUPPORTED_FORMATS:
        return _UNSUPPORTED_FORMATS[suffix]
    if suffix[1:].isalpha():
        return None
    # Scanners write DICOM files with no extension, or with a name of digits and dots.
    return "DICOM" if _read_header(root / path)[128:132] == b"DICM" else None


def find_candidate_data_files(paths: Sequence[str]) -> list[str]:
    """Return the `paths` with the most common suffix, unless they are few or project files."""
    suffix, file_count = Counter(map(get_suffix, paths)).most_common(1)[0]
    if suffix in _PROJECT_FILE_SUFFIXES or file_count < 3:
        return []
    return [path for path in paths if get_suffix(path) == suffix]


def find_unextracted_zips(files: SourceFiles, paths: Iterable[str]) -> list[str]:
    """Return the zips in `paths` that contain images, none of which is in `files`."""
    zip_paths = [path for path in paths if get_suffix(path) == ".zip"]
    if not zip_paths:
        return []
    source_names = {get_basename(image) for image in (*files.images, *files.excluded_files)}
    unextracted_zips = []
    for path in zip_paths:
        try:
            with zipfile.ZipFile(files.root / path) as archive:
                image_names = {
                    get_basename(member)
                    for member in archive.namelist()
                    if get_suffix(member) in IMAGE_SUFFIXES
                }
        except (zipfile.BadZipFile, OSError, UnicodeError):
            continue
        if image_names and image_names.isdisjoint(source_names):
            unextracted_zips.append(path)
    return unextracted_zips


def find_sidecar_label_files(files: SourceFiles, paths: Iterable[str]) -> list[str]:
    """Return the `paths` of one suffix that are named after images and seem to contain labels."""
    paths = [path for path in paths if get_suffix(path) not in _PHOTO_SIDECAR_SUFFIXES]
    if not paths:
        return []
    directories_by_name = _index_directories_by_name(files.images)
    sidecars_by_suffix = defaultdict(list)
    for path in paths:
        if get_stem(path) in directories_by_name:
            sidecars_by_suffix[get_suffix(path)].append(path)
    for sidecars in sidecars_by_suffix.values():
        # Group by the image's directory, which may differ from the sidecar's.
        sidecars_by_directory = defaultdict(list)
        for path in sidecars:
            image_directories = directories_by_name[get_stem(path)]
            directory = image_directories[0] if len(image_directories) == 1 else get_directory(path)
            sidecars_by_directory[directory].append(path)
        largest_subsets = sorted(sidecars_by_directory.values(), key=len, reverse=True)[:10]
        if any(_are_label_files(files.root, subset) for subset in largest_subsets):
            return sidecars
    return []


def _index_directories_by_name(images: Iterable[str]) -> dict[str, list[str]]:
    """Map each image's stem and basename to the directories that contain such an image."""
    directories_by_name = defaultdict(list)
    for image in images:
        directories_by_name[get_stem(image)].append(get_directory(image))
        directories_by_name[get_basename(image)].append(get_directory(image))
    return directories_by_name


def _are_label_files(root: Path, paths: list[str]) -> bool:
    """Return whether the contents repeat like labels. Captions and timestamps are unique."""
    if len(paths) < 4:
        return False
    sampled_paths = random.Random(0).sample(paths, min(len(paths), _MAX_SAMPLED_FILES))
    texts = [_read_header(root / path).decode(errors="replace").strip() for path in sampled_paths]
    if any("\0" in text for text in texts):
        return _has_low_cardinality(texts)
    if all(parse_number(text) is not None for text in texts):
        return len(set(texts)) > 1
    return _has_label_tokens([re.findall(r"[^\W_]+", text) for text in texts])


def _has_label_tokens(token_lists: list[list[str]]) -> bool:
    """Compare the files' tokens, ignoring those unique to one file, such as its image's name."""
    file_counts = Counter(token for tokens in token_lists for token in set(tokens))
    recurring_tokens = [
        tuple(token for token in tokens if file_counts[token] > 1) for tokens in token_lists
    ]
    recurring_words = [frozenset(filter(str.isalpha, tokens)) for tokens in recurring_tokens]
    if any(recurring_words):
        return _has_low_cardinality(recurring_tokens) or _has_low_cardinality(recurring_words)
    # Only numbers, as in the YOLO format: a class index, then a bounding box.
    return _has_low_cardinality([tuple(tokens[:1]) for tokens in token_lists])


def _has_low_cardinality(values: Sequence[Hashable]) -> bool:
    return 1 < len(set(values)) <= 0.75 * len(values)


def _read_header(path: Path) -> bytes:
    if not path.is_file():  # a FIFO, or a broken symlink
        return b""
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)
