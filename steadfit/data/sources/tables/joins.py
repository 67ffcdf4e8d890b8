"""Joining a table to the images: detect its header and file column, and match each row."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.data.labels.parsing import parse_boolean
from steadfit.data.source_files import SourceFiles, get_basename, get_directory, get_stem
from steadfit.data.sources.context import SourceContext
from steadfit.data.sources.tables.columns import (
    FILE_COLUMN_NAMES,
    HEADER_DETECTION_ROW_COUNT,
    LABEL_COLUMN_NAMES,
    ROW_INDEX_COLUMN_NAMES,
    collect_column_cells,
    find_column_by_name,
    find_column_by_name_or_number,
    find_header,
    make_missing_column_error,
    normalize_column_name,
)
from steadfit.data.sources.tables.image_index import (
    ImageIndex,
    filter_preferred,
    has_image_suffix,
    is_absolute_path,
    normalize_cell_path,
)
from steadfit.data.sources.tables.table import Row, Table
from steadfit.data.split_names import find_split_component, parse_split_name
from steadfit.data.validation.unread_files import detect_unsupported_format
from steadfit.runtime.errors import format_sample
from steadfit.runtime.images.discovery import get_suffix

_MAX_SAMPLED_ROWS = 2_000  # for detecting the file column
_ImageFinder = Callable[[Row, int], list[str]]  # maps a row and a column index to matching images


@dataclass(frozen=True)
class JoinedTable:
    """A table with a known header and file column, and one image per row."""

    name: str
    file_path: str
    header: list[str]
    rows: list[Row]  # the valid rows
    file_column: int  # the index of the column that references the images
    image_paths: list[str]  # parallel to `rows`
    row_errors: list[str] = field(default_factory=list)  # one message per invalid row
    missing_image_count: int = 0  # how many of `row_errors` are for a missing image
    declared_label_columns: tuple[str, ...] = ()  # copied from `Table`

    @cached_property
    def column_count(self) -> int:
        return max([len(self.header), *(len(row.cells) for row in self.rows)])

    @cached_property
    def distinct_values(self) -> list[set[str]]:
        """The distinct cell values of each column."""
        return [{row.get_cell(column) for row in self.rows} for column in range(self.column_count)]

    @cached_property
    def binary_columns(self) -> tuple[int, ...]:
        """The indices of the named, nonempty columns that contain only boolean values."""
        return tuple(
            column
            for column, name in enumerate(self.header)
            if column != self.file_column
            and name
            and self.get_nonempty_values(column)
            and self.is_binary_column(column)
        )

    def get_nonempty_values(self, column: int) -> set[str]:
        return self.distinct_values[column] - {""}

    def is_ascending_integer_column(self, column: int) -> bool:
        """Return whether `column` contains more than three sorted integers, like a row index."""
        cells = [row.get_cell(column) for row in self.rows]
        return len(cells) > 3 and all(map(str.isdecimal, cells)) and cells == sorted(cells, key=int)

    def is_binary_column(self, column: int) -> bool:
        return None not in map(parse_boolean, self.distinct_values[column])

    def is_one_hot(self, columns: Sequence[int]) -> bool:
        """Return whether there are several `columns`, and exactly one is true in each row."""
        true_counts = (
            sum(parse_boolean(row.get_cell(column)) or 0 for column in columns) for row in self.rows
        )
        return len(columns) > 1 and all(true_count == 1 for true_count in true_counts)

    def get_column_name(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def get_normalized_column_name(self, column: int) -> str:
        return normalize_column_name(self.get_column_name(column))

    def get_column_reference(self, column: int) -> str:
        """Return the param value that selects `column`: its name, or else its 1-based number."""
        name = self.get_column_name(column)
        is_unambiguous = self.find_column(name) == column and name.lower() not in ("auto", "none")
        return name if is_unambiguous else str(column + 1)

    def find_column(self, name: str | None) -> int | None:
        return find_column_by_name(self.header, name)

    def resolve_column_reference(self, reference: str) -> int | None:
        """Return the index of the column whose name or 1-based number is `reference`."""
        return find_column_by_name_or_number(self.header, self.column_count, reference)

    def format_location(self, *rows: Row) -> str:
        """Format the position of `rows` for a message, such as `labels.csv, line 3`."""
        noun = "row" if self.file_path.endswith(".json") else "line"
        plural_suffix = "s" if len(rows) > 1 else ""
        line_numbers = format_sample([str(row.line_number) for row in rows])
        return f"{self.name}, {noun}{plural_suffix} {line_numbers}"


class _ColumnSample(NamedTuple):
    """The distinct values of one column in a sample of the rows."""

    column_index: int
    cells: set[str]
    matching_cells: set[str]  # the cells that match an image

    @property
    def has_paths(self) -> bool:
        """Whether a match is a path. A number or a class name can match a file by chance."""
        return any(has_image_suffix(cell) or "/" in cell for cell in self.matching_cells)

    @property
    def has_only_numeric_matches(self) -> bool:
        return all(cell.removesuffix(".0").isdecimal() for cell in self.matching_cells)


def join_table_to_images(
    context: SourceContext, table: Table, image_index: ImageIndex
) -> JoinedTable | None:
    """Match each row of `table` to an image, or return None if it references no images."""
    if not has_image_reference(table, image_index):
        return None
    rows = list(table.iter_rows())
    samples = _sample_columns(rows, image_index)
    best_sample = max(samples, key=lambda sample: (sample.has_paths, len(sample.matching_cells)))
    likely_file_column = best_sample.column_index
    header, rows = _separate_header(table, rows, likely_file_column, image_index, context.params)
    unjoined_table = JoinedTable(
        table.name,
        table.file_path,
        header,
        rows,
        likely_file_column,
        image_paths=[],
        declared_label_columns=table.declared_label_columns,
    )

    table_split = parse_split_name(find_split_component(table.name))

    def find_images(row: Row, column: int) -> list[str]:
        return image_index.find_images(
            row.get_cell(column), row.cells, get_directory(table.file_path), table_split
        )

    file_column = _select_file_column(unjoined_table, samples, find_images, context.params)
    if file_column is None:
        return None
    matches_by_row = [find_images(row, file_column) for row in rows]
    unjoined_table = replace(unjoined_table, file_column=file_column)
    return _attach_images(context.files, unjoined_table, matches_by_row, table.is_ragged)


def has_image_reference(table: Table, image_index: ImageIndex) -> bool:
    """Return whether any cell in the first 50 columns of `table` matches an image."""
    return any(cell in image_index for row in table.iter_rows() for cell in row.cells[:50])


def suggest_excluding_tables(
    table_names: Iterable[str], tables: Sequence[JoinedTable]
) -> SuggestedFix:
    """Return a fix that sets data.table to all `tables` except those in `table_names`."""
    table_names = list(table_names)
    remaining_names = tuple(table.name for table in tables if table.name not in table_names)
    return SuggestedFix(
        f"exclude {format_sample(table_names)}", {"table": remaining_names or "none"}
    )


def _sample_columns(rows: list[Row], image_index: ImageIndex) -> list[_ColumnSample]:
    sampled_rows = rows[:: len(rows) // _MAX_SAMPLED_ROWS + 1]
    samples = []
    for column in range(max(len(row.cells) for row in sampled_rows)):
        cells = {row.get_cell(column) for row in sampled_rows}
        matching_cells = {cell for cell in cells if cell in image_index}
        samples.append(_ColumnSample(column, cells, matching_cells))
    return samples


def _separate_header(
    table: Table, rows: list[Row], file_column: int, image_index: ImageIndex, params: DataParams
) -> tuple[list[str], list[Row]]:
    """Split `rows` into the header, which may be empty, and the data rows."""
    first_match_index = next(
        (index for index, row in enumerate(rows) if row.get_cell(file_column) in image_index), 0
    )
    data_rows = rows[first_match_index : first_match_index + HEADER_DETECTION_ROW_COUNT]
    are_files_numbered = all(_has_digit(row.get_cell(file_column)) for row in data_rows)
    data_cells = collect_column_cells(data_rows)
    is_data_row = partial(_is_data_row, file_column, data_cells, are_files_numbered)
    header, start_index = find_header(table, rows, first_match_index, is_data_row, params)
    # Concatenated files repeat the header.
    return header, [row for row in rows[start_index:] if row.cells != header]


def _is_data_row(
    file_column: int, data_cells: set[tuple[int, str]], are_files_numbered: bool, row: Row
) -> bool:
    """Return whether `row`, which matches no image, is data and not a header or a title."""
    if len(row.cells) <= file_column:
        return False
    has_recurring_value = any(
        (column, cell) in data_cells and not cell.isdecimal()
        for column, cell in enumerate(row.cells)
    )
    if has_image_suffix(row.get_cell(file_column)) or has_recurring_value:
        return True
    if are_files_numbered and not _has_digit(row.get_cell(file_column)):
        return False
    return any(cell.isdecimal() for cell in row.cells)


def _has_digit(cell: str) -> bool:
    return bool(re.search(r"\d", cell))


def _select_file_column(
    table: JoinedTable, samples: list[_ColumnSample], find_images: _ImageFinder, params: DataParams
) -> int | None:
    """Return the index of the column that references the images. Raise if it is ambiguous."""
    if params.file_column != "auto" and table.column_count > 1:
        column = table.resolve_column_reference(params.file_column)
        if column is None:
            raise make_missing_column_error(
                table.name, table.header, "file_column", params.file_column
            )
        return column
    candidates = _find_file_column_candidates(table, samples)
    if not candidates:
        return None
    best, *alternatives = candidates
    # If only numbers match, the real file column may be one whose file names all fail to match.
    name_columns = [sample for sample in samples if any(map(has_image_suffix, sample.cells))]
    is_uncertain = best.has_only_numeric_matches and (
        bool(name_columns) or _is_row_index_column(table, best)
    )
    are_equivalent = all(
        find_images(row, alternative.column_index) == find_images(row, best.column_index)
        for alternative in alternatives
        for row in table.rows
    )
    if are_equivalent and not is_uncertain:
        return best.column_index
    unmatched_column = name_columns[0] if is_uncertain and name_columns else None
    raise _make_ambiguous_column_error(table, candidates, unmatched_column)


def _make_ambiguous_column_error(
    table: JoinedTable, candidates: list[_ColumnSample], unmatched_column: _ColumnSample | None
) -> AmbiguousSourceError:
    detail = ""
    if unmatched_column:
        detail = f" No image matches {table.rows[-1].get_cell(unmatched_column.column_index)!r}."
    # List last the columns that look like a row index.
    columns = sorted(
        (sample.column_index for sample in candidates), key=table.is_ascending_integer_column
    )
    fixes = [
        SuggestedFix(f"use column {reference} as the file column", {"file_column": reference})
        for reference in map(table.get_column_reference, columns)
    ]
    fixes.append(SuggestedFix(f"exclude {table.file_path}", {"exclude": (table.file_path,)}))
    return AmbiguousSourceError(
        f"Which column of {table.name} names the images?{detail} Set data.file_column.", fixes
    )


def _find_file_column_candidates(
    table: JoinedTable, samples: list[_ColumnSample]
) -> list[_ColumnSample]:
    candidates = [sample for sample in samples if _is_plausible_file_column(table, sample)]
    candidates = filter_preferred(lambda sample: sample.has_paths, candidates)
    max_matches = max((len(sample.matching_cells) for sample in candidates), default=0)
    candidates = [sample for sample in candidates if len(sample.matching_cells) > 0.8 * max_matches]
    candidates = filter_preferred(lambda sample: not sample.has_only_numeric_matches, candidates)
    candidates = filter_preferred(
        lambda sample: not _is_row_index_column(table, sample), candidates
    )
    return filter_preferred(partial(_has_file_column_name, table), candidates)


def _has_file_column_name(table: JoinedTable, sample: _ColumnSample) -> bool:
    # The name of a numeric column is no evidence: `id` can also be a row index.
    return (
        not sample.has_only_numeric_matches
        and table.get_normalized_column_name(sample.column_index) in FILE_COLUMN_NAMES
    )


def _is_plausible_file_column(table: JoinedTable, sample: _ColumnSample) -> bool:
    """Reject numeric columns that match numbered files by chance, such as labels or sizes."""
    if not sample.has_only_numeric_matches:
        return True
    is_label_column = table.get_normalized_column_name(sample.column_index) in LABEL_COLUMN_NAMES
    return not is_label_column and 4 * len(sample.matching_cells) > len(sample.cells)


def _is_row_index_column(table: JoinedTable, sample: _ColumnSample) -> bool:
    return (
        bool(table.header)
        and table.get_normalized_column_name(sample.column_index) in ROW_INDEX_COLUMN_NAMES
    )


def _attach_images(
    files: SourceFiles, table: JoinedTable, matches_by_row: list[list[str]], is_ragged: bool
) -> JoinedTable:
    """Keep the rows that match exactly one image, and record an error for each invalid row."""
    excluded_files = set(files.excluded_files)
    rows, image_paths, errors, missing_rows, ambiguous_rows = [], [], [], [], []
    first_cell_by_image: dict[str, str] = {}
    for row, matches in zip(table.rows, matches_by_row, strict=True):
        cell = row.get_cell(table.file_column)
        images = [image for image in matches if image not in excluded_files]
        if not matches:
            missing_rows.append(row)
        elif len(images) > 1:
            ambiguous_rows.append((row, images))
            errors.append(
                f"{table.format_location(row)}: '{cell}' could be {format_sample(images)}"
            )
        elif not images:
            continue
        elif _has_different_directory(cell, first_cell_by_image.setdefault(images[0], cell)):
            errors.append(
                f"{table.format_location(row)}: '{cell}' and '{first_cell_by_image[images[0]]}' "
                f"both match {images[0]}"
            )
        elif is_ragged and len(row.cells) > len(table.header) > 1:
            errors.append(
                f"{table.format_location(row)}: it has {len(row.cells)} cells, but the header "
                f"has {len(table.header)}"
            )
        else:
            rows.append(row)
            image_paths.append(images[0])
    if ambiguous_rows and len(ambiguous_rows) >= len(rows):
        raise _make_ambiguous_images_error(files, table, ambiguous_rows)
    errors += _describe_missing_images(files, table, missing_rows)
    return replace(
        table,
        rows=rows,
        image_paths=image_paths,
        row_errors=errors,
        missing_image_count=len(missing_rows),
    )


def _describe_missing_images(
    files: SourceFiles, table: JoinedTable, rows: list[Row]
) -> Iterator[str]:
    """Yield an error message for each of `rows`, with the likely reason why no image matches."""
    if not rows:
        return
    other_files_by_name = {
        name: file for file in files.other_files for name in (get_basename(file), get_stem(file))
    }
    for row in rows:
        cell = row.get_cell(table.file_column)
        file = other_files_by_name.get(get_basename(normalize_cell_path(cell)))
        format_name = detect_unsupported_format(files.root, file) if file else None
        if format_name:
            reason = (
                f"{file} is a {format_name} file, which is unsupported. Convert it to PNG or TIFF"
            )
        elif is_absolute_path(cell) or cell.startswith(".."):
            reason = (
                f"no image matches '{cell}'. DVC does not track files outside data.source, so "
                "copy it there"
            )
        else:
            reason = f"no image matches '{cell}'"
        yield f"{table.format_location(row)}: {reason}"


def _has_different_directory(cell: str, other_cell: str) -> bool:
    """Compare the directories of two paths from the innermost, as far as both specify them."""
    if cell == other_cell:
        return False
    names, other_names = (
        normalize_cell_path(path).casefold().split("/")[:-1] for path in (cell, other_cell)
    )
    name_pairs = zip(reversed(names), reversed(other_names), strict=False)
    return any(name != other_name for name, other_name in name_pairs)


def _make_ambiguous_images_error(
    files: SourceFiles, table: JoinedTable, ambiguous_rows: list[tuple[Row, list[str]]]
) -> AmbiguousSourceError:
    """Return an error with one fix per image set: the matches with one directory and suffix."""
    first_row, first_matches = ambiguous_rows[0]
    all_sets = {_get_image_set_key(image) for _, images in ambiguous_rows for image in images}
    fixes = []
    for index, example in enumerate(first_matches[:4]):
        selected_sets = {
            _get_image_set_key(images[min(index, len(images) - 1)]) for _, images in ambiguous_rows
        }
        other_sets = all_sets - selected_sets
        other_images = [image for image in files.images if _get_image_set_key(image) in other_sets]
        if other_images:
            fixes.append(files.suggest_exclusion(f"use images such as {example}", other_images))
    return AmbiguousSourceError(
        f"Each name in {table.name} matches several images: "
        f"'{first_row.get_cell(table.file_column)}' could be {format_sample(first_matches)}. "
        "Set data.exclude to remove the unintended ones.",
        fixes,
    )


def _get_image_set_key(image: str) -> tuple[str, str]:
    return get_directory(image), get_suffix(image)
