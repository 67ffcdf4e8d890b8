"""Selecting the label columns of a source's tables, from data.label_column or by detection."""

import re
from collections.abc import Sequence
from dataclasses import replace

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import PARENT_DIRECTORY_LABEL_FIX, AmbiguousSourceError, SuggestedFix
from steadfit.data.labels.parsing import parse_number
from steadfit.data.sources.tables.columns import (
    LABEL_STUDIO_METADATA_COLUMN_NAMES,
    ROW_INDEX_COLUMN_NAMES,
    find_label_columns_by_name,
    make_missing_column_error,
)
from steadfit.data.sources.tables.joins import JoinedTable, suggest_excluding_tables
from steadfit.data.sources.tables.labels import (
    ROW_COUNT_KEYWORD,
    LabelColumnSpec,
    extract_nested_field,
)
from steadfit.data.sources.tables.splits import find_candidate_split_columns
from steadfit.data.split_names import find_split_component, parse_split_name
from steadfit.runtime.errors import SteadfitError, format_sample

_MAX_SUGGESTED_COLUMNS = 8


def select_label_columns(
    tables: Sequence[JoinedTable], params: DataParams
) -> list[LabelColumnSpec]:
    """Select the label columns in one table, and return the matching spec of each labeled table.

    A table that lacks those columns, or in which they are empty, is unlabeled.
    """
    if not tables or not params.label_column or params.label_pattern:
        return []
    tables_train_first = sorted(tables, key=lambda table: parse_split_name(table.name) != "train")
    if params.label_column == ("auto",):
        primary_spec = _detect_spec(tables_train_first, params)
    else:
        primary_spec = _resolve_requested_spec(tables_train_first, params.label_column)
    if primary_spec is None:
        return []
    specs = (
        primary_spec if table is primary_spec.table else _transfer_spec(primary_spec, table, tables)
        for table in tables
    )
    return [spec for spec in specs if spec and _has_labels(spec)]


def suggest_directory_labels(tables: Sequence[JoinedTable], params: DataParams) -> SuggestedFix:
    """Return a fix that ignores the labels in `tables`, but keeps any splits that they define."""
    description = "use the directory names as labels"
    if any(
        find_split_component(table.name) or find_candidate_split_columns(table, params)
        for table in tables
    ):
        return SuggestedFix(description, {"label_column": "none"})
    label_column_reset = {} if params.label_column == ("auto",) else {"label_column": "auto"}
    return SuggestedFix(description, {"table": "none"} | label_column_reset)


def _has_labels(spec: LabelColumnSpec) -> bool:
    value_sets = (spec.table.get_nonempty_values(column) - {"-1"} for column in spec.column_indices)
    return spec.counted_value is not None or any(value_sets)


# Resolving an explicit data.label_column.


def _resolve_requested_spec(
    tables: list[JoinedTable], references: tuple[str, ...]
) -> LabelColumnSpec:
    for resolve_spec in (_resolve_columns, _resolve_nested_field, _resolve_row_count):
        for table in tables:
            spec = resolve_spec(table, references)
            if spec:
                return spec
    widest_table = max(tables, key=lambda table: table.column_count)
    raise make_missing_column_error(
        widest_table.name, widest_table.header, "label_column", ", ".join(references)
    )


def _resolve_columns(table: JoinedTable, references: tuple[str, ...]) -> LabelColumnSpec | None:
    """Resolve one column, several multi-hot columns, or several columns of tags."""
    columns = tuple(
        column for column in map(table.resolve_column_reference, references) if column is not None
    )
    if len(columns) < len(references):
        return None
    if len(columns) == 1:
        return LabelColumnSpec(table, columns)
    if all(map(table.is_binary_column, columns)):
        return LabelColumnSpec(table, columns, is_multi_hot=True)
    if not _has_tag_values(table, columns):
        invalid_column = next(column for column in columns if not table.is_binary_column(column))
        values = sorted(table.get_nonempty_values(invalid_column), reverse=True)
        raise SteadfitError(
            "data.label_column takes one column, several columns of 0 and 1, or several columns "
            f"of tags. In {table.name}, {table.get_column_reference(invalid_column)} has "
            f"{format_sample(values)}. Regression supports only one target."
        )
    return LabelColumnSpec(table, columns)


def _has_tag_values(table: JoinedTable, columns: Sequence[int]) -> bool:
    """Accept names, or integer codes with empty cells. Reject measurements and binary flags."""
    cells = {cell for column in columns for cell in table.get_nonempty_values(column)}
    numbers = [parse_number(cell) for cell in cells]
    if None in numbers:
        return not any(
            table.is_binary_column(column) and "0" in table.distinct_values[column]
            for column in columns
        )
    has_empty_cells = any("" in table.distinct_values[column] for column in columns)
    return has_empty_cells and not any((number or 0) % 1 for number in numbers)


def _resolve_nested_field(
    table: JoinedTable, references: tuple[str, ...]
) -> LabelColumnSpec | None:
    """Resolve a reference such as `meta.species`, where the cells of `meta` contain JSON."""
    column_name, *keys = references[0].split(".")
    column, field_path = table.find_column(column_name), tuple(keys)
    if len(references) > 1 or column is None or not field_path:
        return None
    cells = table.distinct_values[column]
    has_field = any(extract_nested_field(cell, field_path) for cell in cells)
    return LabelColumnSpec(table, (column,), field_path=field_path) if has_field else None


def _resolve_row_count(table: JoinedTable, references: tuple[str, ...]) -> LabelColumnSpec | None:
    """Resolve `count` or `count:VALUE`, which label each image with its number of rows."""
    keyword, _, value = references[0].partition(":")
    if keyword != ROW_COUNT_KEYWORD or table.column_count < 2:
        return None
    has_value = not value or any(value in values for values in table.distinct_values)
    return LabelColumnSpec(table, (), counted_value=value) if has_value else None


# Detecting the label columns when data.label_column is auto.


def _detect_spec(tables: list[JoinedTable], params: DataParams) -> LabelColumnSpec | None:
    """Return the only plausible spec, or None if there is none. Raise if there are several."""
    table_candidates = [(table, _find_candidate_columns(table, params)) for table in tables]
    table, columns = max(
        table_candidates, key=lambda pair: (bool(_find_named_label_columns(*pair)), bool(pair[1]))
    )
    specs = _list_candidate_specs(table, columns)
    if len(specs) < 2:
        return specs[0] if specs else None

    fixes = [spec.suggested_fix for spec in specs[:_MAX_SUGGESTED_COLUMNS]]
    has_row_per_box = (
        len(table.rows) > 2 * len(set(table.image_paths)) or "bbox" in table.declared_label_columns
    )
    if has_row_per_box:
        fixes.insert(1, LabelColumnSpec(table, (), counted_value="").suggested_fix)
    fixes += [suggest_directory_labels(tables, params), PARENT_DIRECTORY_LABEL_FIX]
    similar_tables = [other.name for other in tables if other.column_count == table.column_count]
    if len(similar_tables) < len(tables):
        fixes.append(suggest_excluding_tables(similar_tables, tables))
    references = [
        table.get_column_reference(spec.column_indices[0])
        for spec in specs
        if len(spec.column_indices) == 1
    ]
    raise AmbiguousSourceError(
        f"Which column of {table.name} contains the labels: {', '.join(references)}? "
        "Set data.label_column.",
        fixes,
    )


def _list_candidate_specs(table: JoinedTable, columns: list[int]) -> list[LabelColumnSpec]:
    """Return the plausible specs for the candidate `columns`, the most likely first."""
    binary_columns = tuple(column for column in table.binary_columns if column in columns)
    multi_hot_spec = LabelColumnSpec(table, binary_columns, is_multi_hot=True)
    named_columns = _find_named_label_columns(table, columns)
    if table.is_one_hot(binary_columns):  # then no single binary column is a label
        other_columns = [column for column in columns if column not in binary_columns]
        named_columns = [column for column in named_columns if column in other_columns]
        named_specs = _make_column_specs(table, named_columns)
        return named_specs or [multi_hot_spec, *_make_column_specs(table, other_columns)]

    specs = [multi_hot_spec] if len(binary_columns) > 1 and not named_columns else []
    tag_columns = _find_tag_columns(table, columns, named_columns)
    if tag_columns:
        specs.append(LabelColumnSpec(table, tag_columns))
    if named_columns:
        return specs + _make_column_specs(table, named_columns)
    return specs + _make_column_specs(table, columns, is_fallback=bool(table.header))


def _make_column_specs(
    table: JoinedTable, columns: list[int], is_fallback: bool = False
) -> list[LabelColumnSpec]:
    """Return one single-column spec for each of `columns`."""
    return [LabelColumnSpec(table, (column,), is_fallback=is_fallback) for column in columns]


def _find_tag_columns(
    table: JoinedTable, columns: list[int], named_columns: list[int]
) -> tuple[int, ...]:
    """Return a series of tag columns, such as label, label2 and label3, or unnamed ones.

    The last column of a series has empty cells, or values in common with the first.
    """
    if not columns:
        return ()
    base_names = {
        column: re.sub(r"\d+", "", table.get_normalized_column_name(column)) for column in columns
    }
    first_column = (named_columns or columns)[0]
    series = tuple(column for column in columns if base_names[column] == base_names[first_column])
    if len(series) < 2 or all(map(table.is_binary_column, series)):
        return ()
    if not _has_tag_values(table, series):
        return ()
    last_values = table.distinct_values[series[-1]]
    is_tag_series = "" in last_values or last_values & table.get_nonempty_values(first_column)
    return series if is_tag_series else ()


def _find_candidate_columns(table: JoinedTable, params: DataParams) -> list[int]:
    """Return the nonempty columns that contain no file, split, group or metadata."""
    all_columns = range(table.column_count)
    nonempty_columns = [column for column in all_columns if table.get_nonempty_values(column)]
    empty_columns = (column for column in all_columns if column not in nonempty_columns)
    if "label" in map(table.get_normalized_column_name, empty_columns):
        return []  # the table has not been labeled yet
    used_columns = {
        table.file_column,
        table.find_column(params.group),
        *find_candidate_split_columns(table, params),
    }
    return [
        column
        for column in nonempty_columns
        if column not in used_columns and not _is_metadata_column(table, column)
    ]


def _is_metadata_column(table: JoinedTable, column: int) -> bool:
    """Return whether `column` is a row index or Label Studio metadata."""
    name = table.get_normalized_column_name(column)
    if _is_label_studio_export(table) and name in LABEL_STUDIO_METADATA_COLUMN_NAMES:
        return True
    if len(table.distinct_values[column]) < len(table.rows):
        return False
    if table.header:
        return name in ROW_INDEX_COLUMN_NAMES or name == "id"
    return table.is_ascending_integer_column(column)


def _is_label_studio_export(table: JoinedTable) -> bool:
    return table.find_column("annotation_id") is not None


def _find_named_label_columns(table: JoinedTable, columns: list[int]) -> list[int]:
    """Return the `columns` that the format declares as labels, or else those with label names."""
    if table.declared_label_columns:
        return [
            column
            for column in columns
            if table.get_column_name(column).partition(".")[0] in table.declared_label_columns
        ]
    if _is_label_studio_export(table):
        return []  # its `label` column may be uploaded task data, not an annotation
    return find_label_columns_by_name({column: table.get_column_name(column) for column in columns})


# Applying the selected columns to the other tables.


def _transfer_spec(
    spec: LabelColumnSpec, table: JoinedTable, tables: Sequence[JoinedTable]
) -> LabelColumnSpec | None:
    """Return the equivalent of `spec` for another `table`, matching columns by name or position."""
    if spec.counted_value is not None:
        return replace(spec, table=table) if table.header == spec.table.header else None
    non_file_columns = [
        column for column in range(table.column_count) if column != table.file_column
    ]
    if table.header and spec.table.header:
        return _transfer_spec_by_name(spec, table, non_file_columns, tables)
    has_same_file_column = table.file_column == spec.table.file_column
    if has_same_file_column and table.column_count > min(spec.column_indices):
        columns = tuple(column for column in spec.column_indices if column < table.column_count)
        return replace(spec, table=table, column_indices=columns)
    if len(non_file_columns) == 1:
        return replace(spec, table=table, column_indices=tuple(non_file_columns))
    return None


def _transfer_spec_by_name(
    spec: LabelColumnSpec, table: JoinedTable, columns: list[int], tables: Sequence[JoinedTable]
) -> LabelColumnSpec | None:
    names = set(map(spec.table.get_normalized_column_name, spec.column_indices))
    matching_columns = tuple(
        column for column in columns if table.get_normalized_column_name(column) in names
    )
    if matching_columns:
        return replace(spec, table=table, column_indices=matching_columns)
    other_label_columns = _find_named_label_columns(table, columns)
    if other_label_columns:
        reference = table.get_column_reference(other_label_columns[0])
        raise AmbiguousSourceError(
            f"{spec.table.name} has its labels in {spec.provenance.column_description}, but "
            f"{table.name} has the column {reference} instead. Use the same name in both.",
            [suggest_excluding_tables([table.name], tables)],
        )
    return None
