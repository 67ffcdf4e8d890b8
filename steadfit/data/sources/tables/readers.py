"""Listing a source's table files, and opening each with the parser for its format."""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from steadfit.data.archives import check_uncompressed_size
from steadfit.data.sources.context import SourceContext
from steadfit.data.sources.tables.delimited import read_delimited_table, transcode_to_utf8
from steadfit.data.sources.tables.exports import parse_json_table
from steadfit.data.sources.tables.table import (
    Table,
    build_table_from_columns,
    convert_records_to_rows,
    wrap_table_errors,
)
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.discovery import get_suffix

LIST_FILE_SUFFIXES = (".txt", ".lst", ".list", ".dat", ".data")  # these may also contain prose
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
TEXT_TABLE_SUFFIXES = (".csv", ".tsv", *LIST_FILE_SUFFIXES, *_JSON_SUFFIXES)
TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, *_WORKBOOK_SUFFIXES, ".parquet")


def list_table_files(context: SourceContext) -> list[str]:
    """Return the files that data.table selects. For auto, return all with a table suffix."""
    requested_names, files = context.params.table, context.files.other_files
    if requested_names == ("auto",):
        return [file for file in files if get_suffix(file) in TABLE_SUFFIXES]
    table_files = []
    for name in requested_names:
        # Remove the sheet from FILE:SHEET.
        path = name if get_suffix(name) in TABLE_SUFFIXES else name.rpartition(":")[0] or name
        matches = [path] if path in files else [file for file in files if file.endswith(f"/{path}")]
        if not matches:
            raise SteadfitError(f"data.table names {name}, which is not inside data.source.")
        table_files += matches
    return list(dict.fromkeys(table_files))


def open_tables(context: SourceContext, file: str, score_cell: Callable[[str], int]) -> list[Table]:
    """Return the table in `file`, or one table per sheet of a workbook.

    `score_cell` rates a cell as an image reference, for detecting the separator of a text file.
    """
    path, suffix, encoding = context.get_path(file), get_suffix(file), context.params.encoding
    with wrap_table_errors(file):
        if suffix == ".parquet":
            return [_read_parquet(path, file)]
        if suffix in _WORKBOOK_SUFFIXES:
            sheets = context.memo.get_or_compute(file, partial(_read_workbook, path, file))
            return [sheet for sheet in sheets if sheet.name in context.params.table] or sheets
        transcode_file = partial(transcode_to_utf8, path, encoding, context.temp_directory)
        text_file = context.memo.get_or_compute((file, encoding), transcode_file)
        is_json = suffix in _JSON_SUFFIXES
        if is_json and text_file.path.stat().st_size and not text_file.undecodable_line:
            table = parse_json_table(file, _load_json(text_file.path))
            return [table] if table else []
        return [read_delimited_table(file, text_file, score_cell)]


def _load_json(path: Path) -> Any:
    """Parse `path` as JSON, or else as a list of JSON Lines, regardless of its suffix."""
    # The standard library preserves long integer ids, which pandas would round to floats.
    with path.open(encoding="utf-8") as file:
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        file.seek(0)
        return [
            _parse_json_line(line_number, line)
            for line_number, line in enumerate(file, 1)
            if line.strip()
        ]


def _parse_json_line(line_number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {line_number} is not JSON ({error.msg})") from error


def _read_parquet(path: Path, file: str) -> Table:
    """Read a Parquet table. Its pandas index becomes a column, unless it is a default index."""
    import pandas as pd  # a slow import, and most sources have no table

    frame = pd.read_parquet(path, dtype_backend="pyarrow")
    has_default_index = frame.index.names == [None] and pd.api.types.is_integer_dtype(frame.index)
    if not has_default_index and not frame.columns.isin(frame.index.names).any():
        frame = frame.rename_axis([name or "key" for name in frame.index.names]).reset_index()
    return build_table_from_columns(
        file, {str(name): values.tolist() for name, values in frame.items()}
    )


def _read_workbook(path: Path, file: str) -> list[Table]:
    """Return one table per nonempty sheet."""
    import pandas as pd

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zip_file:
            check_uncompressed_size(path, sum(member.file_size for member in zip_file.infolist()))
    frames = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    nonempty_frames = {str(name): frame for name, frame in frames.items() if frame.size}
    return [
        Table(
            file,
            partial(convert_records_to_rows, frame.to_numpy()),
            sheet_name=name if len(nonempty_frames) > 1 else "",
        )
        for name, frame in nonempty_frames.items()
    ]
