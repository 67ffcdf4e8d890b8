"""CSV output that prevents formula injection, by prefixing formulas with an apostrophe."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-]\d+(\.\d+)?([eE][+-]?\d+)?")


def write_escaped_csv(
    file: IO[bytes], header: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Write `header` and `rows` to `file` as UTF-8 CSV, escaping formulas in `rows`."""
    # The csv module quotes only the characters of its line terminator, so include both CR and LF.
    writer = csv.writer(_LineEncoder(file), lineterminator="\r\n")
    writer.writerow(header)
    writer.writerows(map(escape_formula, row) for row in rows)


def escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(cell, str) or _SIGNED_NUMBER_PATTERN.fullmatch(cell):
        return cell
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added to `cell`, if any."""
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell


class _LineEncoder(NamedTuple):
    """Writes each CRLF-terminated line to `file` as UTF-8, terminated by LF."""

    file: IO[bytes]

    def write(self, line: str) -> None:
        self.file.write(f"{line[:-2]}\n".encode(errors="replace"))
