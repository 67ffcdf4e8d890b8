"""The format-independent representation of a table: rows of text, with uninterpreted columns."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.runtime.errors import SteadfitError, summarize_error

# The keys of Label Studio result objects, which are parsed as labels and so are not flattened.
_LABEL_STUDIO_RESULT_KEYS = (["choices"], ["taxonomy"], ["number"], ["rating"])


class Row(NamedTuple):
    """The cells of one row, and its line number in the file."""

    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        """Return the cell at index `column`, or "" if the row is shorter."""
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """A table file, or one sheet of a workbook, whose rows are read lazily."""

    file_path: str
    # Yields the nonblank rows, with stripped cells and without trailing empty cells.
    iter_rows: Callable[[], Iterator[Row]]
    sheet_name: str = ""  # set only if the workbook has several sheets
    has_header: bool = False  # the format guarantees that the first row is the header
    is_ragged: bool = False  # rows are unpadded, so an extra cell implies an unquoted separator
    undecodable_line: bytes = b""  # the first line that is invalid in data.encoding
    declared_label_columns: tuple[str, ...] = ()  # the label columns that the format specifies

    @property
    def name(self) -> str:
        return f"{self.file_path}:{self.sheet_name}" if self.sheet_name else self.file_path


class UnreadableTableError(AmbiguousSourceError):
    """A table file cannot be parsed."""


@contextmanager
def wrap_table_errors(file: str) -> Iterator[None]:
    """Convert any parser exception to an `UnreadableTableError` that names `file`."""
    try:
        yield
    except SteadfitError:
        raise
    except Exception as error:  # each format's parser raises different exception types
        is_key_error = isinstance(error, KeyError)
        cause = f"it lacks the key {error}" if is_key_error else summarize_error(error)
        hint = " Check for an unclosed quote." if "EOF inside string" in cause else ""
        raise UnreadableTableError(
            f"{file} cannot be read as a table: {cause.rstrip('.')}.{hint}",
            [SuggestedFix(f"exclude {file}", {"exclude": (file,)})],
            is_first_fix_likely=False,
        ) from error


def make_trimmed_row(line_number: int, cells: list[str]) -> Row:
    """Remove the trailing empty `cells` in place, and return them as a row."""
    while cells and not cells[-1]:
        cells.pop()
    return Row(line_number, cells)


def convert_records_to_rows(records: Iterable[Sequence[Any]]) -> Iterator[Row]:
    """Yield a row of text for each nonblank record, with line numbers from 1."""
    for line_number, record in enumerate(records, 1):
        row = make_trimmed_row(line_number, list(map(to_cell_text, record)))
        if row.cells:
            yield row


def to_cell_text(value: Any) -> str:
    """Convert `value` to text: a container becomes JSON, and a missing value becomes ""."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    text = str(value)
    return "" if text in ("nan", "None", "<NA>", "NaT") else text


def build_table_from_records(file: str, records: Sequence[Mapping[str, Any]]) -> Table:
    """Build a table with one row per record, and one column per key of any record."""
    keys = dict.fromkeys(key for record in records for key in record)
    return build_table_from_columns(
        file, {key: [record.get(key) for record in records] for key in keys}
    )


def build_table_from_columns(file: str, columns: Mapping[str, list[Any]]) -> Table:
    """Build a table from `columns`. A nested field becomes a column such as `annotation.name`."""
    flat_columns = dict(
        pair for name, values in columns.items() for pair in _flatten_column(name, values)
    )

    def iter_rows() -> Iterator[Row]:
        yield Row(0, list(flat_columns))
        yield from convert_records_to_rows(zip(*flat_columns.values(), strict=True))

    return Table(file, iter_rows, has_header=True)


def get_json_field(value: Any, key: str) -> Any:
    """Return field `key` of an object. For a list, return a flat list of its items' fields."""
    if isinstance(value, dict):
        return value.get(key)
    if not isinstance(value, list):
        return None
    fields = []
    for item in value:
        field = get_json_field(item, key)
        fields += field if isinstance(field, list) else [field]
    return fields


def _flatten_column(name: str, values: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the dotted name and the values of each leaf field in a column."""
    containers = [value for value in values if isinstance(value, dict | list)]
    keys = dict.fromkeys(key for container in containers for key in _list_keys(container))
    # Label Studio writes a single choice as text, and several as an object. Keep that one column.
    is_mixed = bool(keys) and any(isinstance(value, str) and value for value in values)
    if not keys or is_mixed or list(keys) in _LABEL_STUDIO_RESULT_KEYS:
        yield name, values
        return
    for key in keys:
        fields = [get_json_field(value, key) for value in values]
        yield from _flatten_column(f"{name}.{key}", fields)


def _list_keys(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [key for item in items if isinstance(item, dict) for key in item]
