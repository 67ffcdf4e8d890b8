"""Detecting a table's header, and finding its columns by conventional name or by param value."""

import re
from collections.abc import Callable, Sequence

from steadfit.core.params import DataParams
from steadfit.data.sources.tables.image_index import has_image_suffix
from steadfit.data.sources.tables.table import Row, Table
from steadfit.runtime.errors import SteadfitError

LABEL_COLUMN_NAMES = {
    *("label", "labels", "labelname", "class", "classes", "classname", "classlabel"),
    *("classid", "category", "categoryname", "target", "y", "species", "breed"),
    *("diagnosis", "dx", "tags"),
}
FILE_COLUMN_NAMES = {
    *("file", "filename", "filepath", "files", "filenames", "fname", "path"),
    *("imagepath", "image", "images", "img", "imagename", "imagefile", "imageid"),
    *("imgname", "imgpath", "imgid", "photo", "picture", "name", "id"),
}
SPLIT_COLUMN_NAMES = {"split", "set", "subset", "dataset", "usage", "partition"}
ROW_INDEX_COLUMN_NAMES = {"", "index", "idx", "row", "unnamed0"}
# Rows that differ in one of these columns are separate annotations, not several tags of one image.
ANNOTATION_ID_COLUMN_NAMES = (
    "annotationid",
    "annotator",
    "annotatorid",
    "labeler",
    "rater",
    "workerid",
)
# The columns that Label Studio exports in addition to the annotation results.
LABEL_STUDIO_METADATA_COLUMN_NAMES = {
    *("id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"),
    *("reviews", "state", "wascancelled"),
}
HEADER_DETECTION_ROW_COUNT = 2_000  # data rows that a candidate header is compared with


def normalize_column_name(name: str) -> str:
    """Casefold `name`, and remove its spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def get_known_column_names(params: DataParams) -> set[str]:
    """Return the normalized names of file and label columns: conventional, and from `params`."""
    param_names = map(normalize_column_name, (params.file_column, *params.label_column))
    custom_names = {name for name in param_names if not name.isdecimal()}
    return FILE_COLUMN_NAMES | LABEL_COLUMN_NAMES | custom_names


def find_label_columns_by_name(names_by_column: dict[int, str]) -> list[int]:
    """Return the columns named `label` or `labels`, or else those with another label name."""
    names = {column: normalize_column_name(name) for column, name in names_by_column.items()}
    # Next to a column x, y is a coordinate.
    label_names = LABEL_COLUMN_NAMES - {"y"} if "x" in names.values() else LABEL_COLUMN_NAMES
    exact_matches = [column for column, name in names.items() if name in ("label", "labels")]
    return exact_matches or [column for column, name in names.items() if name in label_names]


def find_column_by_name(header: Sequence[str], requested_name: str | None) -> int | None:
    """Return the index of the only exact match, or else of the only match after normalization."""
    if not requested_name:
        return None
    exact_matches = [column for column, name in enumerate(header) if name == requested_name]
    if len(exact_matches) == 1:
        return exact_matches[0]
    normalized_name = normalize_column_name(requested_name)
    matches = [
        column
        for column, name in enumerate(header)
        if normalize_column_name(name) == normalized_name
    ]
    return matches[0] if len(matches) == 1 and normalized_name else None


def find_column_by_name_or_number(
    header: Sequence[str], column_count: int, reference: str
) -> int | None:
    """Return the index of the column whose name, or else whose 1-based number, is `reference`."""
    column = find_column_by_name(header, reference)
    if column is None and reference.isdecimal() and 1 <= int(reference) <= column_count:
        return int(reference) - 1
    return column


def make_missing_column_error(
    table_name: str, header: Sequence[str], param_key: str, reference: str
) -> SteadfitError:
    """Return the error for a data.`param_key` whose value, `reference`, matches no column."""
    detail = f"Its columns are {', '.join(header[:20])}" if header else "It has no header"
    return SteadfitError(
        f"data.{param_key} is '{reference}', and {table_name} has no such column, or has it "
        f"twice. {detail}; a 1-based column number also works."
    )


def find_header(
    table: Table,
    rows: Sequence[Row],
    data_row_index: int,
    is_data_row: Callable[[Row], bool],
    params: DataParams,
) -> tuple[list[str], int]:
    """Return the header, which may be empty, and the index of the first data row.

    `rows[data_row_index]` is known to be data. `is_data_row` tests whether an earlier row is
    invalid data, such as a missing image, which must be reported and not mistaken for a header.
    """
    if table.has_header:
        return rows[0].cells, 1
    data_rows = rows[data_row_index : data_row_index + HEADER_DETECTION_ROW_COUNT]
    data_cells = collect_column_cells(data_rows)
    for index in reversed(range(data_row_index)):
        row = rows[index]
        if _has_known_names(row, data_cells, params) or (index == 0 and _is_range_header(row)):
            return row.cells, index + 1
    start = data_row_index
    while start > 0 and is_data_row(rows[start - 1]):
        start -= 1
    is_title = start > 0 and len(rows[start - 1].cells) < min(2, len(rows[start].cells))
    if start == 0 or is_title:
        return [], start
    return rows[start - 1].cells, start


def collect_column_cells(rows: Sequence[Row]) -> set[tuple[int, str]]:
    """Return the (column index, value) pairs of all nonempty cells in `rows`."""
    return {(column, cell) for row in rows for column, cell in enumerate(row.cells) if cell}


def _has_known_names(row: Row, data_cells: set[tuple[int, str]], params: DataParams) -> bool:
    """Return whether `row` has a known column name that is not also a value in `data_cells`."""
    if len(row.cells) < 2 or any(map(has_image_suffix, row.cells)):
        return False
    # A class can also be named `picture`, but then the value recurs in its column.
    names = (cell for column, cell in enumerate(row.cells) if (column, cell) not in data_cells)
    return not get_known_column_names(params).isdisjoint(map(normalize_column_name, names))


def _is_range_header(row: Row) -> bool:
    """Return whether `row` is 0, 1, ..., the header that pandas writes for unnamed columns."""
    cells = [cell for cell in row.cells if cell]
    return cells[:2] == ["0", "1"] and not any(map(has_image_suffix, cells))
