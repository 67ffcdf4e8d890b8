"""Reading CSV and other delimited text, in any encoding, with delimiter detection."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import webencodings

from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.data.sources.tables.table import Row, Table, make_trimmed_row, wrap_table_errors
from steadfit.runtime.images.decoding import IMAGE_SUFFIXES
from steadfit.runtime.spreadsheets import unescape_formula

_CANDIDATE_ENCODINGS = ("cp1252", "mac_roman", "cp1250", "cp1251", "cp932", "gbk", "cp949")
_WHITESPACE_AFTER_IMAGE_SUFFIX = "(?i:{})\\s+".format(
    "|".join(f"(?<=\\{suffix})" for suffix in sorted(IMAGE_SUFFIXES))
)
# In pandas' syntax. If several have the same score, the first is selected.
_SEPARATORS = ("\t", ";", ",", "|", r"\s{2,}", r"\s+", _WHITESPACE_AFTER_IMAGE_SUFFIX)
# The separators that support quoting, each with the equivalent delimiter of the csv module.
_CSV_DELIMITERS = {"\t": "\t", ";": ";", ",": ",", "|": "|", r"\s+": " "}


class TranscodedFile(NamedTuple):
    """A UTF-8 copy of a text file."""

    path: Path
    undecodable_line: bytes  # the first line of the original that failed to decode, if any


def transcode_to_utf8(path: Path, encoding: str, temp_directory: Path) -> TranscodedFile:
    """Write a UTF-8 copy of `path` in `temp_directory`. A byte order mark overrides `encoding`."""
    fallback_encoding = webencodings.Encoding(encoding, codecs.lookup(encoding))
    with (
        path.open("rb") as input_file,
        NamedTemporaryFile("wb", dir=temp_directory, delete=False) as output_file,
    ):
        blocks = iter(partial(input_file.read, 2**20), b"")
        chunks, _ = webencodings.iter_decode(blocks, fallback_encoding)
        output_file.writelines(chunk.encode() for chunk in chunks)
    with (
        open(output_file.name, encoding="utf-8", newline="\n") as lines,
        path.open("rb") as raw_lines,
    ):
        line_pairs = zip(lines, raw_lines, strict=False)
        undecodable_line = next(
            (raw_line for line, raw_line in line_pairs if "\ufffd" in line or "\0" in line), b""
        )
    return TranscodedFile(Path(output_file.name), undecodable_line)


def check_table_encoding(table: Table, encoding: str) -> None:
    """Raise if `table` is not valid in `encoding`. If that is UTF-8, suggest other encodings."""
    if not table.undecodable_line:
        return
    fixes = []
    if encoding == "utf-8":
        candidates = ("utf-16-le",) if b"\0" in table.undecodable_line else _CANDIDATE_ENCODINGS
        for candidate in candidates:
            line = table.undecodable_line.decode(candidate, "replace").strip()
            description = f"decode as {candidate} (example: {line[:70]!r})"
            fixes.append(SuggestedFix(description, {"encoding": candidate}))
    raise AmbiguousSourceError(
        f"{table.file_path} is not {encoding.upper()} text. Save it as 'CSV UTF-8', or set "
        "data.encoding.",
        fixes,
    )


def read_delimited_table(
    file: str, text_file: TranscodedFile, score_cell: Callable[[str], int]
) -> Table:
    """Detect the separator and open the table. `score_cell` rates a cell as an image reference."""
    with text_file.path.open(encoding="utf-8") as lines:
        first_lines = list(islice((line.rstrip("\n") for line in lines if line.strip()), 50))
    separator = max(_SEPARATORS, key=partial(_score_separator, first_lines, score_cell))
    # Spreadsheets pad short rows with trailing separators.
    is_padded = any(line.endswith(separator) for line in first_lines)
    return Table(
        file,
        partial(_iter_rows, text_file.path, separator, file),
        is_ragged=not is_padded,
        undecodable_line=text_file.undecodable_line,
    )


def _score_separator(
    lines: list[str], score_cell: Callable[[str], int], separator: str
) -> tuple[int, bool, int]:
    """Rank `separator` by how well it isolates image references, then by equal column counts."""
    rows = [_split_line(line, separator) for line in lines]
    image_score = sum(max((score_cell(cell.strip()) for cell in row), default=0) for row in rows)
    row_counts_by_width = Counter(len(row) for row in rows if len(row) > 1)
    consistent_row_count = max(row_counts_by_width.values(), default=0)
    is_standard = len(separator) == 1 and 2 * consistent_row_count >= len(lines)
    return image_score, is_standard, consistent_row_count


def _split_line(line: str, separator: str) -> list[str]:
    if separator not in _CSV_DELIMITERS:
        return re.split(separator, line.strip())
    lines = [line[: csv.field_size_limit()]]
    return next(csv.reader(lines, delimiter=_CSV_DELIMITERS[separator], skipinitialspace=True))


def _iter_rows(path: Path, separator: str, file: str) -> Iterator[Row]:
    line_number = 1
    with wrap_table_errors(file):
        for record in _iter_records(path, separator):
            row = make_trimmed_row(line_number, [unescape_formula(cell.strip()) for cell in record])
            if row.cells:
                yield row
            line_number += 1 + "".join(record).count("\n")


def _iter_records(path: Path, separator: str) -> Iterator[list[str]]:
    """Yield the cells of each record. Parse in chunks, since a pixel table can be large."""
    import pandas as pd  # a slow import, and most sources have no table

    separator_regex = re.compile(re.escape(separator) if len(separator) == 1 else separator)
    # pandas would infer the column count from the first line, which can be a shorter title.
    with path.open(encoding="utf-8") as lines:
        column_count = max((1 + len(separator_regex.findall(line)) for line in lines), default=0)
    if not column_count:
        return
    supports_quoting = separator in _CSV_DELIMITERS
    with pd.read_csv(
        path,
        sep=separator,
        engine="c" if supports_quoting else "python",
        names=range(column_count),
        index_col=False,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        chunksize=2**19 // column_count + 1,
    ) as chunks:
        for chunk in chunks:
            # The python engine pads short rows with missing values.
            frame = chunk if supports_quoting else chunk.fillna("")
            yield from frame.to_numpy().tolist()
