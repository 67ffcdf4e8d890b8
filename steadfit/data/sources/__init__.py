"""Opening any `data.source` as a manifest: list its files, read them, clean and validate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from steadfit.core.io import create_temp_directory
from steadfit.core.params import DataParams
from steadfit.core.schema import read_yaml, validate_record
from steadfit.data import archives
from steadfit.data.ambiguity import (
    AmbiguousSourceError,
    FixSuggester,
    ParseSummary,
    format_unverified_fixes,
)
from steadfit.data.labels.cleaning import clean_labels, resolve_groups_and_splits
from steadfit.data.manifest import Manifest
from steadfit.data.source_files import SourceFiles
from steadfit.data.sources import cifar, idx, npz, pixel_tables
from steadfit.data.sources.context import Memo, SourceContext
from steadfit.data.sources.descriptor import (
    DatasetDescriptor,
    apply_descriptor,
    fetch_and_unpack_dataset,
)
from steadfit.data.sources.image_files import read_image_files
from steadfit.data.sources.parquet_shards import read_parquet_shards
from steadfit.data.validation.checks import check_no_unsupported_images, validate_manifest
from steadfit.data.validation.trainability import validate_for_training
from steadfit.data.validation.unread_files import find_unsupported_images
from steadfit.runtime.errors import SteadfitError, format_sample
from steadfit.runtime.images.decoding import CAMERA_RAW_SUFFIXES
from steadfit.runtime.images.discovery import get_suffix, partition_image_files, walk_files

# Tried in order. A reader returns None if the source is not in its format.
SOURCE_READERS: tuple[Callable[[SourceContext], Manifest | None], ...] = (
    idx.read_idx,
    cifar.read_cifar,
    npz.read_npz,
    read_parquet_shards,
    pixel_tables.read_pixel_tables,
    read_image_files,
)
LABEL_TABLE_HINT = """\
A label table works for any layout. Save one like this with the images, and set data.table to its
name. The columns split and group are optional; group also needs data.group=group.
    file,label,split,group
    photos/0001.jpg,oak,train,tree7"""
_UNUSED_PARAM_REASONS = {
    "label_column": "no table provides the labels",
    "label_pattern": "the source has no image files",
    "file_column": "no table references image files",
    "split_column": "the source has no table",
    "table": "no table is read",
    "encoding": "no text table or zip is read",
}


@contextmanager
def open_source(
    params: DataParams,
    validate: Callable[[Manifest, DataParams], str] = validate_for_training,
    command: str = "dvc exp run",
) -> Iterator[Manifest]:
    """Yield the manifest of `params.source`. Its files and arrays are readable until exit.

    `validate` returns a description of a usable manifest, and raises for any other. `command` is
    the prefix of the commands that error messages suggest.
    """
    descriptor = _load_descriptor(params.source)
    with create_temp_directory() as temp_directory:
        files = _list_source_files(params, descriptor, temp_directory, command)
        memo = Memo()

        def read_manifest(params: DataParams) -> Manifest:
            included_files = files.apply_exclude_patterns(params.exclude)
            context = SourceContext(included_files, params, temp_directory, memo)
            return _build_manifest(context, descriptor)

        def parse_source(params: DataParams) -> ParseSummary:
            manifest = read_manifest(params)
            _check_no_unused_params(manifest, params)
            sample_keys = frozenset(
                (sample.id, sample.label, sample.split or "train")
                for sample in manifest.labeled_samples
            )
            return ParseSummary(validate(manifest, params), hash((sample_keys, params.task)))

        suggester = FixSuggester(params, parse_source, command)
        try:
            manifest = read_manifest(params)
            validate(manifest, params)
        except SteadfitError as error:
            raise _add_suggested_fixes(error, suggester) from None
        _check_no_unused_params(manifest, params)
        memo.clear()
        try:
            yield manifest
        except AmbiguousSourceError as error:  # from a check that needs the decoded images
            raise _add_suggested_fixes(error, suggester) from None


def _add_suggested_fixes(error: SteadfitError, suggester: FixSuggester) -> SteadfitError:
    if isinstance(error, AmbiguousSourceError):
        message = suggester.format_message(error)
    else:
        message = str(error)
    return SteadfitError(f"{message}\n\n{LABEL_TABLE_HINT}")


def _load_descriptor(path: Path) -> DatasetDescriptor | None:
    """Load `path` if it is a YAML descriptor, or return None. Raise if it does not exist."""
    if not path.exists():
        hint = "DVC does not expand ~; use an absolute path. " if str(path).startswith("~") else ""
        raise SteadfitError(
            f"{path} does not exist. {hint}Check data.source, or run `dvc pull` if the data is "
            "in a remote."
        )
    if path.suffix in (".yaml", ".yml"):
        return validate_record(DatasetDescriptor, read_yaml(path), path)
    return None


def _list_source_files(
    params: DataParams, descriptor: DatasetDescriptor | None, temp_directory: Path, command: str
) -> SourceFiles:
    """List the files of `params.source`, after downloading or unpacking it if necessary."""
    path = params.source
    try:
        if descriptor:
            path = fetch_and_unpack_dataset(descriptor, temp_directory, params.encoding)
        elif archives.is_archive(path):
            path = archives.unpack_archive(path, temp_directory / "unpacked", params.encoding)
    except AmbiguousSourceError as error:
        # The encoding of a zip's names is ambiguous. A dry run of each fix would unpack it again.
        raise SteadfitError(format_unverified_fixes(error, command)) from None
    root, names = (path, list(walk_files(path))) if path.is_dir() else (path.parent, [path.name])
    camera_raw_files = [name for name in names if get_suffix(name) in CAMERA_RAW_SUFFIXES]
    images, other_files = partition_image_files(
        root, (name for name in names if get_suffix(name) not in CAMERA_RAW_SUFFIXES)
    )
    return SourceFiles(root.absolute(), images, other_files + camera_raw_files)


def _build_manifest(context: SourceContext, descriptor: DatasetDescriptor | None) -> Manifest:
    params = context.params
    manifest = clean_labels(_run_readers(context), params)
    if descriptor:
        manifest = apply_descriptor(manifest, descriptor, params)
    manifest = resolve_groups_and_splits(manifest, params)
    validate_manifest(manifest, params)
    return manifest


def _run_readers(context: SourceContext) -> Manifest:
    """Return the manifest of the first reader that recognizes the source."""
    files = context.files
    if len(files.other_files) > len(files.images):
        unsupported_images = find_unsupported_images(files, files.other_files)
        if len(unsupported_images) > len(files.images):
            check_no_unsupported_images(files, unsupported_images)
    for reader in SOURCE_READERS:
        manifest = reader(context)
        if manifest:
            return manifest
    raise _make_no_images_error(files, context.params.source)


def _make_no_images_error(files: SourceFiles, source: Path) -> SteadfitError:
    archive_files = [
        name for name in files.other_files[:100] if archives.is_archive(files.root / name)
    ]
    if archive_files:
        return SteadfitError(
            f"{source} contains no images, only archives ({format_sample(archive_files)}). Unpack "
            "each into a directory of the same name, or set data.source to the archive that "
            "contains all the data."
        )
    detail = f", only files such as {format_sample(files.other_files)}" if files.other_files else ""
    return SteadfitError(
        f"{source} contains no images{detail}. docs/data.md lists the formats and layouts."
    )


def _check_no_unused_params(manifest: Manifest, params: DataParams) -> None:
    used_params = set(manifest.used_params)
    if not params.source.is_dir():
        used_params.add("encoding")
    if not params.table:
        used_params.add("table")
    reasons = {
        key: reason for key, reason in _UNUSED_PARAM_REASONS.items() if key not in used_params
    }
    params.validate_unused_params(reasons, "data.")
