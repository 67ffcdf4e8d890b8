"""Reader for Parquet files with embedded images, as on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.data.manifest import Manifest, Sample
from steadfit.data.source_files import SourceFiles, get_directory
from steadfit.data.sources.context import SourceContext
from steadfit.data.sources.tables.annotations import TableAnnotations, read_table_annotations
from steadfit.data.sources.tables.columns import (
    FILE_COLUMN_NAMES,
    make_missing_column_error,
    normalize_column_name,
)
from steadfit.data.sources.tables.joins import JoinedTable
from steadfit.data.sources.tables.label_columns import select_label_columns
from steadfit.data.sources.tables.table import build_table_from_columns, wrap_table_errors
from steadfit.data.split_names import parse_split_name
from steadfit.runtime.errors import SteadfitError, format_sample
from steadfit.runtime.images.discovery import MAX_FILES, get_suffix

_BATCH_SIZE = 64  # images in memory at a time


class _ParquetShard(NamedTuple):
    table: JoinedTable
    class_names_by_column: dict[str, list[str]]  # from the ClassLabel features in its metadata


def read_parquet_shards(context: SourceContext) -> Manifest | None:
    """Read the Parquet files that embed images, or return None if the source has none.

    Each image is written to a temporary file, and the other columns are read as a label table.
    """
    params = context.params
    files = [file for file in context.files.other_files if get_suffix(file) == ".parquet"]
    image_columns_by_file = {
        file: columns for file in files if (columns := _find_image_columns(context, file))
    }
    shard_files = list(image_columns_by_file)
    if not shard_files:
        return None
    _check_single_variant(context.files, shard_files)
    shards = []
    for file, image_columns in image_columns_by_file.items():
        column = _select_image_column(file, image_columns, params.file_column)
        unpack_shard = partial(_unpack_shard, context, file, column, image_columns)
        shards.append(context.memo.get_or_compute((file, column), unpack_shard))

    tables = [shard.table for shard in shards]
    images = [image for table in tables for image in table.image_paths]
    label_specs = select_label_columns(tables, params)
    if not label_specs:
        raise SteadfitError(f"No column of {format_sample(shard_files)} contains labels.")
    annotations = read_table_annotations(tables, label_specs, context.files, params, len(images))
    unpacked_files = SourceFiles(context.temp_directory / "shards", images, [])
    return Manifest(
        tuple(_iter_samples(unpacked_files, tables, annotations)),
        context.files,
        annotations.label_provenance,
        tuple(sorted(annotations.get_split_provenances())),
        context.get_skipped_files(shard_files),
        annotations.unused_columns,
        used_params=frozenset(("file_column", "label_column", "split_column")),
        class_order=_get_class_order(shards, annotations.label_provenance.columns),
    )


def _iter_samples(
    files: SourceFiles, tables: list[JoinedTable], annotations: TableAnnotations
) -> Iterator[Sample]:
    for table in tables:
        for image in table.image_paths:
            image_id, path = image.removeprefix(files.common_prefix), f"{files.root}/{image}"
            sample = Sample(image_id, None, path, file=table.file_path)
            yield annotations.annotate_sample(sample, image)


def _get_class_order(
    shards: list[_ParquetShard], label_columns: tuple[str, ...]
) -> tuple[str, ...]:
    name_lists = (
        shard.class_names_by_column.get(column, []) for shard in shards for column in label_columns
    )
    return tuple(dict.fromkeys(name for names in name_lists for name in names))


def _find_image_columns(context: SourceContext, file: str) -> list[str]:
    from pyarrow import parquet  # a slow import

    with wrap_table_errors(file):
        schema = parquet.read_schema(context.get_path(file))
    return [field.name for field in schema if _is_image_type(field.type)]


def _is_image_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is binary, or a struct with a binary `bytes` field."""
    from pyarrow import types

    if types.is_struct(arrow_type):
        has_bytes_field = arrow_type.get_field_index("bytes") >= 0
        return has_bytes_field and _is_image_type(arrow_type.field("bytes").type)
    return bool(types.is_binary(arrow_type) or types.is_large_binary(arrow_type))


def _has_binary_data(arrow_type: Any) -> bool:
    """Return whether `arrow_type` contains binary data at any depth, such as a list of masks."""
    child_types = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return _is_image_type(arrow_type) or any(map(_has_binary_data, child_types))


def _check_single_variant(files: SourceFiles, shard_files: list[str]) -> None:
    """Raise if the shards are from several variants. The Hub uses one directory per variant."""
    variants_by_file = {file: _get_variant_directory(file) for file in shard_files}
    variants = sorted(set(variants_by_file.values()))
    if len(variants) > 1:
        fixes = [
            files.suggest_exclusion(
                f"use the files in {variant}",
                (file for file in shard_files if variants_by_file[file] != variant),
            )
            for variant in variants[:10]
        ]
        raise AmbiguousSourceError(
            f"There are Parquet files in {format_sample(variants)}. Which variant should be used?",
            fixes,
        )


def _get_variant_directory(shard_file: str) -> str:
    """Return the directory of `shard_file` without the components that name a split."""
    directory_names = get_directory(shard_file).split("/")[:-1]
    return "".join(f"{name}/" for name in directory_names if not parse_split_name(name)) or "./"


def _select_image_column(file: str, image_columns: list[str], requested_column: str) -> str:
    if requested_column != "auto":
        if requested_column not in image_columns:
            raise make_missing_column_error(file, image_columns, "file_column", requested_column)
        return requested_column
    candidates = [
        column for column in image_columns if normalize_column_name(column) in FILE_COLUMN_NAMES
    ] or image_columns
    if len(candidates) > 1:
        raise AmbiguousSourceError(
            f"Which column of {file} contains the images: {', '.join(candidates)}? "
            "Set data.file_column.",
            [SuggestedFix(f"use column {name}", {"file_column": name}) for name in candidates],
        )
    return candidates[0]


def _unpack_shard(
    context: SourceContext, file: str, image_column: str, image_columns: list[str]
) -> _ParquetShard:
    """Write the images in `image_column` to temporary files, and read the non-binary columns."""
    from pyarrow import parquet

    with wrap_table_errors(file):
        shard = parquet.ParquetFile(context.get_path(file), buffer_size=2**20, pre_buffer=False)
        if shard.metadata.num_rows > MAX_FILES:
            raise SteadfitError(f"{file} contains more than {MAX_FILES:,} images, the limit.")
        column_names = [
            field.name
            for field in shard.schema_arrow
            if not _has_binary_data(field.type) and not field.name.startswith("__index_level_")
        ]
        raw_columns = shard.read(column_names).to_pydict()
        features = _parse_features(shard.schema_arrow.metadata or {})
        columns = {
            name: [_decode_class_labels(cell, features.get(name)) for cell in cells]
            for name, cells in raw_columns.items()
        }

    column_index = image_columns.index(image_column)
    suffix = f"-{column_index}" if column_index else ""
    images = [f"{file}/{row_index}{suffix}" for row_index in range(shard.metadata.num_rows)]
    output_directory = context.temp_directory / "shards"
    (output_directory / file).mkdir(parents=True, exist_ok=True)
    for image, content in zip(images, _iter_image_bytes(shard, file, image_column), strict=True):
        (output_directory / image).write_bytes(content)
    header, *rows = build_table_from_columns(file, {image_column: images, **columns}).iter_rows()
    class_names = dict(
        pair for name, feature in features.items() for pair in _iter_class_names(name, feature)
    )
    return _ParquetShard(JoinedTable(file, file, header.cells, rows, 0, images), class_names)


def _iter_image_bytes(shard: Any, file: str, column: str) -> Iterator[bytes]:
    with wrap_table_errors(file):
        for batch in shard.iter_batches(_BATCH_SIZE, columns=[column], use_threads=False):
            for cell in batch[column].to_pylist():
                # An image with only an external path has no bytes, and is later reported as empty.
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _parse_features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """Return the feature of each column, which the `datasets` library stores in the schema."""
    info = json.loads(metadata.get(b"huggingface", "{}")).get("info", {})
    return dict(info.get("features") or {})


def _get_element_feature(feature: Any) -> dict[str, Any]:
    """Return the feature of the innermost elements of a list feature, or else `feature` itself."""
    if isinstance(feature, list):
        return _get_element_feature(feature[0] if feature else None)
    if not isinstance(feature, dict):
        return {}
    is_list = feature.get("_type") in ("Sequence", "List", "LargeList")
    return _get_element_feature(feature.get("feature")) if is_list else feature


def _iter_class_names(column_name: str, feature: Any) -> Iterator[tuple[str, list[str]]]:
    """Yield the dotted column name and the class names of each ClassLabel in `feature`."""
    element = _get_element_feature(feature)
    if element.get("_type") == "ClassLabel":
        yield column_name, list(map(str, element.get("names") or []))
    elif "_type" not in element:
        for key, nested_feature in element.items():
            yield from _iter_class_names(f"{column_name}.{key}", nested_feature)


def _decode_class_labels(cell: Any, feature: Any) -> Any:
    """Replace each ClassLabel index in `cell` with its name. The Hub writes -1 for no label."""
    element = _get_element_feature(feature)
    if isinstance(cell, list):
        return [_decode_class_labels(item, element) for item in cell]
    if isinstance(cell, dict):
        return {key: _decode_class_labels(value, element.get(key)) for key, value in cell.items()}
    has_class_names = element.get("_type") == "ClassLabel" and element.get("names")
    if not has_class_names or not isinstance(cell, int):
        return cell
    return element["names"][cell] if cell >= 0 else None
