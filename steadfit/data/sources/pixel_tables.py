"""Reader for tables with a label column and one column per pixel."""

import filecmp
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice
from tempfile import NamedTemporaryFile

import numpy as np
from natsort import natsorted

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.data.manifest import Manifest, Sample
from steadfit.data.source_files import get_basename
from steadfit.data.sources.context import MAX_PREVIEW_IMAGES, SourceContext
from steadfit.data.sources.tables.annotations import read_table_annotations
from steadfit.data.sources.tables.columns import (
    ROW_INDEX_COLUMN_NAMES,
    SPLIT_COLUMN_NAMES,
    find_column_by_name,
    find_column_by_name_or_number,
    find_header,
    find_label_columns_by_name,
    get_known_column_names,
    make_missing_column_error,
    normalize_column_name,
)
from steadfit.data.sources.tables.delimited import check_table_encoding
from steadfit.data.sources.tables.discovery import is_sample_submission
from steadfit.data.sources.tables.image_index import has_image_suffix
from steadfit.data.sources.tables.joins import JoinedTable
from steadfit.data.sources.tables.labels import LabelColumnSpec
from steadfit.data.sources.tables.readers import LIST_FILE_SUFFIXES, list_table_files, open_tables
from steadfit.data.sources.tables.table import Row, Table
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.discovery import get_suffix

_LAYOUT_DETECTION_ROW_COUNT = 50


@dataclass(frozen=True)
class _PixelTableLayout:
    """A pixel table with its detected header and column count."""

    table: Table
    header: list[str]
    column_count: int  # the most common number of cells per row
    first_data_row_index: int

    def iter_rows(self) -> Iterator[Row]:
        """Yield the data rows, skipping any repetition of the header."""
        rows = islice(self.table.iter_rows(), self.first_data_row_index, None)
        return (row for row in rows if row.cells != self.header)

    def get_column_name(self, column: int) -> str:
        """Return the header name of `column`, or its 1-based number if it has none."""
        return self.header[column] if column < len(self.header) else str(column + 1)


def read_pixel_tables(context: SourceContext) -> Manifest | None:
    """Read the source's pixel tables, or return None if it has none.

    The pixels are written to a temporary file, and the other columns are read as a label table.
    """
    tables = _open_pixel_tables(context)
    if not tables:
        return None
    params = context.params
    layouts = [_detect_layout(table, params) for table in tables]
    labeled_layouts = _find_label_columns(layouts, params)
    _check_no_duplicate_files(context, [layout.table for layout, _ in labeled_layouts])

    joined_tables, images = [], dict[str, np.ndarray]()
    column_order: list[str] = []  # names of the pixel columns, filled in by the first table
    for layout, label_column in labeled_layouts:
        table, pixels = _extract_pixels(context, layout, label_column, column_order)
        joined_tables.append(table)
        images |= zip(table.image_paths, pixels, strict=True)
    _check_equal_pixel_counts(joined_tables, images)

    # Removing the pixel columns has invalidated column numbers in params, so use names instead.
    if params.split_column not in ("auto", None):
        params = params.model_copy(update={"split_column": joined_tables[0].header[2]})
    params = params.model_copy(update={"label_column": ("auto",)})
    label_specs = [LabelColumnSpec(table, (1,)) for table in joined_tables]
    annotations = read_table_annotations(
        joined_tables, label_specs, context.files, params, len(images)
    )
    samples = (
        annotations.annotate_sample(
            Sample(image_id, None, images[image_id], file=table.file_path), image_id
        )
        for table in joined_tables
        for image_id in table.image_paths
    )
    return Manifest(
        tuple(samples),
        context.files,
        annotations.label_provenance,
        tuple(sorted(annotations.get_split_provenances())),
        context.get_skipped_files([table.file_path for table in joined_tables]),
        annotations.unused_columns,
        used_params=frozenset(("table", "label_column", "split_column", "encoding")),
        is_pixel_table=True,
    )


def _open_pixel_tables(context: SourceContext) -> list[Table]:
    if len(context.files.images) > MAX_PREVIEW_IMAGES:
        return []
    tables = []
    for file in _list_candidate_files(context):
        file_tables = open_tables(context, file, lambda _: 0)
        tables += [table for table in file_tables if not is_sample_submission(table, context)]
    if tables and context.files.images and not _has_pixel_columns(tables[0]):
        return []
    return tables


def _list_candidate_files(context: SourceContext) -> list[str]:
    """List the table files, except .json metadata, and .txt READMEs next to other tables."""
    files = list_table_files(context)
    if context.params.table == ("auto",):
        files = [file for file in files if get_suffix(file) != ".json"]
    if len(files) > 1:
        files = [file for file in files if get_suffix(file) not in LIST_FILE_SUFFIXES]
    return files


def _has_pixel_columns(table: Table) -> bool:
    """Return whether a row is wide and almost entirely numeric, unlike a label table's."""
    for row in islice(table.iter_rows(), 1, 10):
        number_count = sum(map(_is_number, row.cells))
        if number_count > 4 and len(row.cells) - number_count < 3:
            return True
    return False


def _detect_layout(table: Table, params: DataParams) -> _PixelTableLayout:
    check_table_encoding(table, params.encoding)
    rows = list(islice(table.iter_rows(), _LAYOUT_DETECTION_ROW_COUNT))
    if len(rows) < 2:
        return _PixelTableLayout(table, [], 0, len(rows))
    [(column_count, _)] = Counter(len(row.cells) for row in rows).most_common(1)
    first_index, *later_indices = (
        index for index, row in enumerate(rows) if len(row.cells) == column_count
    )
    has_header = not later_indices or _is_header(rows[first_index], rows[later_indices[0]], params)
    data_row_index = min(first_index + 1, len(rows) - 1) if has_header else first_index

    def is_data_row(row: Row) -> bool:
        return not has_header and _is_number(row.get_cell(1))

    header, start_index = find_header(table, rows, data_row_index, is_data_row, params)
    if len(header) != column_count and not table.has_header:  # a title that contains a comma
        header = []
    return _PixelTableLayout(table, header, column_count, start_index)


def _is_header(row: Row, next_row: Row, params: DataParams) -> bool:
    """Look for a known column name, or text above a number. Pixel columns may be numbered."""
    distinct_names = map(normalize_column_name, set(row.cells) - set(next_row.cells))
    if not get_known_column_names(params).isdisjoint(distinct_names):
        return True
    cell_pairs = zip(row.cells, next_row.cells, strict=True)
    return any(_is_number(next_cell) and not _is_number(cell) for cell, next_cell in cell_pairs)


def _find_label_columns(
    layouts: list[_PixelTableLayout], params: DataParams
) -> list[tuple[_PixelTableLayout, int]]:
    """Pair each table with its label column. Skip unlabeled ones, like a competition's test.csv."""
    requested_column = ", ".join(params.label_column) or "none"
    labeled_layouts = []
    for layout in layouts:
        if requested_column == "auto":
            candidates = find_label_columns_by_name(_get_label_candidates(layout))
            column = candidates[0] if len(candidates) == 1 else None
        else:
            column = find_column_by_name_or_number(
                layout.header, layout.column_count, requested_column
            )
        if column is not None and any(layout.iter_rows()):
            labeled_layouts.append((layout, column))
    if labeled_layouts:
        return labeled_layouts
    layout = layouts[0]
    if requested_column != "auto":
        raise make_missing_column_error(
            layout.table.name, layout.header, "label_column", requested_column
        )
    _check_has_pixel_values(layout, list(range(layout.column_count)))
    raise AmbiguousSourceError(
        f"{layout.table.name} has no rows, or no column named 'label'. Set data.label_column to "
        "the name or the 1-based number of its label column.",
        [
            SuggestedFix("use the first column", {"label_column": "1"}),
            SuggestedFix("use the last column", {"label_column": str(max(layout.column_count, 1))}),
        ],
        is_first_fix_likely=False,
    )


def _get_label_candidates(layout: _PixelTableLayout) -> dict[int, str]:
    """Return the column names by index, except `x`: here x and y are input and target."""
    return {
        column: name
        for column, name in enumerate(layout.header)
        if normalize_column_name(name) != "x"
    }


def _check_no_duplicate_files(context: SourceContext, tables: list[Table]) -> None:
    """Raise if two table files have the same basename and the same content."""
    files = sorted({table.file_path for table in tables}, key=len)
    originals_by_duplicate = {
        duplicate: original
        for original, duplicate in combinations(files, 2)
        if get_basename(original) == get_basename(duplicate)
        and filecmp.cmp(context.get_path(original), context.get_path(duplicate), shallow=False)
    }
    if originals_by_duplicate:
        details = ", ".join(
            f"{duplicate} is a copy of {original}"
            for duplicate, original in originals_by_duplicate.items()
        )
        raise AmbiguousSourceError(
            f"Every image would be read twice, because {details}.",
            [context.files.suggest_exclusion("exclude the duplicates", originals_by_duplicate)],
        )


def _extract_pixels(
    context: SourceContext, layout: _PixelTableLayout, label_column: int, column_order: list[str]
) -> tuple[JoinedTable, np.ndarray]:
    """Return a table of the id, label, split and group columns, and the N×H×W×1 uint8 images."""
    table = layout.table
    annotation_columns = _find_annotation_columns(layout, label_column, context.params)
    pixel_columns = _find_pixel_columns(layout, annotation_columns, column_order)
    rows = []
    with NamedTemporaryFile(dir=context.temp_directory, delete=False) as pixel_file:
        for row in layout.iter_rows():
            location = f"{table.name}, line {row.line_number}"
            lacks_only_label = label_column == len(row.cells) == layout.column_count - 1
            if len(row.cells) != layout.column_count and not lacks_only_label:
                raise SteadfitError(
                    f"{location} has {len(row.cells)} cells, expected {layout.column_count}."
                )
            cells = [row.cells[column] for column in pixel_columns]
            pixel_file.write(_parse_pixels(location, cells))
            rows.append(Row(row.line_number, ["", *map(row.get_cell, annotation_columns)]))
    pixel_count = len(pixel_columns)
    size = math.isqrt(pixel_count)
    shape = (size, size, 1) if size * size == pixel_count else (1, pixel_count, 1)
    images = np.asarray(np.memmap(pixel_file.name, np.uint8, "r")).reshape(-1, *shape)

    relative_name = table.name.removeprefix(context.files.common_prefix)
    stem = relative_name.rpartition(".")[0].lower()
    id_prefix = stem if stem in ("train", "val", "test") else relative_name
    image_ids = [f"{id_prefix}/{index}" for index in range(len(rows))]
    header = ["", *map(layout.get_column_name, annotation_columns)]
    return JoinedTable(table.name, table.file_path, header, rows, 0, image_ids), images


def _find_annotation_columns(
    layout: _PixelTableLayout, label_column: int, params: DataParams
) -> list[int]:
    """Return the label column, then data.split_column, then other split and group columns."""
    columns: list[int | None] = [label_column]
    if params.split_column and params.split_column != "auto":
        split_column = find_column_by_name_or_number(
            layout.header, layout.column_count, params.split_column
        )
        if split_column is None:
            raise make_missing_column_error(
                layout.table.name, layout.header, "split_column", params.split_column
            )
        columns.append(split_column)
    columns += [
        column
        for column, name in enumerate(layout.header)
        if normalize_column_name(name) in SPLIT_COLUMN_NAMES
    ]
    columns.append(find_column_by_name(layout.header, params.group))
    return [column for column in dict.fromkeys(columns) if column is not None]


def _find_pixel_columns(
    layout: _PixelTableLayout, annotation_columns: list[int], column_order: list[str]
) -> list[int]:
    """Return the pixel columns in natural order if they are numbered, else in `column_order`.

    An empty `column_order` is filled in place with this table's column names.
    """
    id_column_names = (*ROW_INDEX_COLUMN_NAMES, "id")
    names = {
        column: layout.get_column_name(column)
        for column in range(layout.column_count)
        if column not in annotation_columns
        and normalize_column_name(layout.get_column_name(column)) not in id_column_names
    }
    _check_has_pixel_values(layout, list(names))
    if len({re.sub(r"\d+", "0", name) for name in names.values()}) == 1:
        return natsorted(names, key=names.__getitem__)
    if not column_order:
        column_order += names.values()
    if sorted(names.values()) != sorted(column_order):
        raise SteadfitError(
            f"{layout.table.name} has different pixel columns than the previous table. "
            "Use the same column names in all tables."
        )
    indices_by_name = {name: index for index, name in enumerate(column_order)}
    return sorted(names, key=lambda column: indices_by_name[names[column]])


def _check_has_pixel_values(layout: _PixelTableLayout, pixel_columns: list[int]) -> None:
    """Raise if the table is a label table: it contains image file names, or no numbers."""
    rows = list(islice(layout.iter_rows(), _LAYOUT_DETECTION_ROW_COUNT))
    has_numbers = any(_is_number(row.get_cell(column)) for row in rows for column in pixel_columns)
    has_file_names = any(has_image_suffix(cell) for row in rows for cell in row.cells)
    if rows and (has_file_names or not has_numbers):
        raise SteadfitError(
            f"{layout.table.name} contains no pixel values, and data.source contains no images "
            "for it to label. DVC does not track images outside data.source: set it to one "
            "directory that contains both the table and the images."
        )


def _check_equal_pixel_counts(tables: list[JoinedTable], images: dict[str, np.ndarray]) -> None:
    pixel_counts = sorted({images[table.image_paths[0]].size for table in tables})
    if len(pixel_counts) > 1:
        raise SteadfitError(
            f"{', '.join(table.name for table in tables)} have different numbers of pixel "
            f"columns: {' and '.join(map(str, pixel_counts))}."
        )


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False


def _parse_pixels(location: str, cells: list[str]) -> bytes:
    """Parse `cells` as integers from 0 to 255. `location` prefixes the error message."""
    try:
        return bytes(map(int, cells))
    except ValueError:
        pass  # the slow path also accepts 7.0, and identifies the invalid cell
    for cell in cells:
        if not _is_number(cell) or float(cell) not in range(256):
            raise SteadfitError(
                f"{location}: '{cell}' is not a pixel value. Every column except the label must "
                "contain integers from 0 to 255."
            )
    return bytes(int(float(cell)) for cell in cells)
