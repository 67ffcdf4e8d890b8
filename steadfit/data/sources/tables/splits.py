"""Reading split assignments from tables: from a split column, or from the table's name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import (
    IGNORE_TABLE_SPLITS_FIX,
    AmbiguousSourceError,
    SuggestedFix,
    make_invalid_rows_error,
)
from steadfit.data.labels.parsing import parse_boolean
from steadfit.data.manifest import SplitProvenance
from steadfit.data.sources.tables.columns import (
    LABEL_COLUMN_NAMES,
    SPLIT_COLUMN_NAMES,
    make_missing_column_error,
)
from steadfit.data.sources.tables.joins import JoinedTable, suggest_excluding_tables
from steadfit.data.split_names import (
    HELD_OUT_SPLITS,
    detect_sibling_splits,
    find_split_component,
    map_names_to_splits,
    parse_split_hint,
)
from steadfit.runtime.errors import format_list, format_sample

_UNASSIGNED_VALUES = ("", "unassigned")  # Vertex AI writes UNASSIGNED


class SplitAssignment(NamedTuple):
    """The split that a table assigns to an image."""

    split: str  # train, val, test, or trainval, which train or val overrides
    provenance: SplitProvenance
    is_from_unlabeled_table: bool = False


@dataclass
class SplitAssignments:
    """The split assignments from all tables of a source."""

    by_image: dict[str, SplitAssignment] = field(default_factory=dict)
    # Without an entry in `by_image`, these default to train, unless they are in a split directory.
    unassigned_images: set[str] = field(default_factory=set)
    # The split column of each table that assigns splits, or None if the table's name does.
    column_by_table: dict[str, int | None] = field(default_factory=dict)


def read_split_assignments(
    tables: Sequence[JoinedTable],
    label_tables: Collection[str],
    params: DataParams,
    image_count: int,
) -> SplitAssignments:
    """Read the splits that `tables` assign. Raise if an image is assigned to two splits.

    `label_tables` names the tables that provide labels. `image_count` is the source's total.
    """
    assignments = SplitAssignments()
    if params.split_column is None:
        return assignments
    splits_by_table = _infer_splits_from_table_names(tables, label_tables, params, image_count)
    conflicts = []
    for table in tables:
        column = _select_split_column(table, params)
        if column is not None:
            table_assignments = _read_split_column(table, column)
            assignments.unassigned_images.update(table.image_paths)
        elif table.name in splits_by_table:
            assignment = SplitAssignment(
                splits_by_table[table.name],
                SplitProvenance(file=table.name),
                is_from_unlabeled_table=table.name not in label_tables,
            )
            table_assignments = [(image, assignment) for image in table.image_paths]
        else:
            continue
        assignments.column_by_table[table.name] = column
        conflicts += _merge_assignments(assignments.by_image, table_assignments)
    has_split_column = any(column is not None for column in assignments.column_by_table.values())
    if tables and params.split_column != "auto" and not has_split_column:
        raise make_missing_column_error(
            tables[0].name, tables[0].header, "split_column", params.split_column
        )
    if conflicts:
        list_names = [name for name in assignments.column_by_table if name not in label_tables]
        fixes = [
            suggest_excluding_tables(names, tables) for names in _list_exclusion_options(list_names)
        ]
        raise AmbiguousSourceError(
            f"These images have two splits:{format_list(conflicts)}",
            [*fixes, IGNORE_TABLE_SPLITS_FIX],
        )
    return assignments


def find_candidate_split_columns(table: JoinedTable, params: DataParams) -> list[int]:
    """Return the columns whose name or values suggest that they contain splits."""
    used_columns = {table.file_column, *map(table.resolve_column_reference, params.label_column)}
    other_columns = (column for column in range(table.column_count) if column not in used_columns)
    return [column for column in other_columns if _is_likely_split_column(table, column)]


def _merge_assignments(
    by_image: dict[str, SplitAssignment], new_assignments: list[tuple[str, SplitAssignment]]
) -> list[str]:
    """Add `new_assignments` to `by_image` in place, and return one message per conflict."""
    conflicts = []
    for image, assignment in new_assignments:
        previous = by_image.setdefault(image, assignment)
        splits = {previous.split, assignment.split}
        if "trainval" in splits and "test" not in splits:
            by_image[image] = assignment if previous.split == "trainval" else previous
        elif len(splits) > 1:
            conflicts.append(
                f"{image}: {previous.split} by {previous.provenance}, "
                f"and {assignment.split} by {assignment.provenance}"
            )
    return conflicts


def _list_exclusion_options(list_names: list[str]) -> list[list[str]]:
    """Return the sets of split lists whose exclusion could resolve a conflict.

    Lists with the same directory and number, such as train1 and test1, are one fold.
    """
    fold_by_name = {name: "".join(re.findall(r"\d+|[^/]*/", name)) for name in list_names}
    folds = list(dict.fromkeys(fold_by_name.values()))
    if len(folds) > 1:
        return [[name for name in list_names if fold_by_name[name] != fold] for fold in folds[:5]]
    return [[name] for name in list_names[:3]]


# Splits from a column.


def _is_likely_split_column(table: JoinedTable, column: int) -> bool:
    name, values = table.get_normalized_column_name(column), _get_assigned_values(table, column)
    if name in LABEL_COLUMN_NAMES or table.get_column_name(column) in table.declared_label_columns:
        return False
    if not 0 < len(values) <= 12:
        return False
    splits = detect_sibling_splits(values)
    are_all_splits = len(splits) == len(values)
    are_mostly_splits = len(set(splits.values())) > 1 and 2 * len(splits) > len(values)
    has_conventional_name = name in SPLIT_COLUMN_NAMES and bool(map_names_to_splits(values))
    has_unambiguous_name = name in ("split", "partition") and len(values) > 1
    signals = (are_all_splits, are_mostly_splits, has_conventional_name, has_unambiguous_name)
    return any(signals) or bool(_get_flag_column_split(table, column))


def _get_assigned_values(table: JoinedTable, column: int) -> set[str]:
    values = table.distinct_values[column]
    return {value for value in values if value.lower() not in _UNASSIGNED_VALUES}


def _get_flag_column_split(table: JoinedTable, column: int) -> str | None:
    """Return the split that true denotes in a boolean column such as is_valid, or None."""
    hint = parse_split_hint(table.get_column_name(column))
    if not hint or set(hint.other_words) - {"is", "in", "for"}:
        return None
    if set(map(parse_boolean, table.distinct_values[column])) != {True, False}:
        return None
    flag_names = map(table.get_column_name, table.binary_columns)
    has_other_flags = not all(map(parse_split_hint, flag_names))
    is_one_hot_class = has_other_flags and table.is_one_hot(table.binary_columns)
    return None if is_one_hot_class else hint.split


def _select_split_column(table: JoinedTable, params: DataParams) -> int | None:
    """Return the index of the split column, or None if there is none. Raise if it is ambiguous."""
    if params.split_column != "auto":
        return table.resolve_column_reference(params.split_column or "")
    candidates = find_candidate_split_columns(table, params)
    if not candidates:
        return None
    values = table.distinct_values[candidates[0]]
    if len(candidates) == 1 and map_names_to_splits(values):
        return candidates[0]
    references = [table.get_column_reference(column) for column in candidates]
    fixes = [
        SuggestedFix(f"use column {reference} as the split column", {"split_column": reference})
        for reference in references
    ]
    raise AmbiguousSourceError(
        f"Does the column {' or '.join(references)} of {table.name} "
        f"({format_sample(sorted(values))}) define the splits? Use the values train, val and "
        "test in it, or set data.split_column.",
        [*fixes, IGNORE_TABLE_SPLITS_FIX],
    )


def _read_split_column(table: JoinedTable, column: int) -> list[tuple[str, SplitAssignment]]:
    """Return (image, assignment) for each row with a split. Raise for an invalid value."""
    splits_by_value = _map_values_to_splits(table, column)
    reference = table.get_column_reference(column)
    invalid_values = _get_assigned_values(table, column) - splits_by_value.keys()
    if invalid_values:
        row_errors = [
            f"{table.format_location(row)}: '{row.get_cell(column)}' in the column {reference} "
            "is not train, val or test"
            for row in table.rows
            if row.get_cell(column) in invalid_values
        ]
        raise make_invalid_rows_error(row_errors, [IGNORE_TABLE_SPLITS_FIX])
    provenance = SplitProvenance(file=table.name, column=reference)
    assignments = {
        value: SplitAssignment(split, provenance) for value, split in splits_by_value.items()
    }
    pairs = zip(table.image_paths, (row.get_cell(column) for row in table.rows), strict=True)
    return [(image, assignments[value]) for image, value in pairs if value in assignments]


def _map_values_to_splits(table: JoinedTable, column: int) -> dict[str, str]:
    """Map the booleans, numeric codes or split names in `column` to splits."""
    values, flag_split = table.distinct_values[column], _get_flag_column_split(table, column)
    if flag_split in ("train", "trainval"):
        return {value: "train" if parse_boolean(value) else "test" for value in values}
    if flag_split:
        held_out_split = map_names_to_splits([flag_split])[flag_split]
        return {value: held_out_split if parse_boolean(value) else "train" for value in values}
    if values in ({"0", "1", "2"}, {"1", "2", "3"}):
        return dict(zip(sorted(values), ("train", "val", "test"), strict=True))
    return map_names_to_splits(values)


# Splits from a table's name.


def _infer_splits_from_table_names(
    tables: Sequence[JoinedTable],
    label_tables: Collection[str],
    params: DataParams,
    image_count: int,
) -> dict[str, str]:
    """Map each table name that denotes a split to that split. Raise if a name is ambiguous."""
    components = {table.name: find_split_component(table.name) for table in tables}
    splits_by_component = map_names_to_splits(components.values())
    splits_by_table = {
        name: splits_by_component[component] for name, component in components.items() if component
    }
    if len(label_tables) == 1:
        [label_table] = (table for table in tables if table.name in label_tables)
        splits_by_table = _adjust_for_single_label_table(splits_by_table, label_table, image_count)
    unambiguous_components = detect_sibling_splits(set(components.values()))
    ambiguous_names = [
        name
        for name, split in splits_by_table.items()
        if split in HELD_OUT_SPLITS and components[name] not in unambiguous_components
    ]
    if ambiguous_names and "" in components.values() and params.table == ("auto",):
        name = ambiguous_names[0]
        raise AmbiguousSourceError(
            f"Does the name of {name} mean that its images are in the {splits_by_table[name]} "
            "split?",
            [
                SuggestedFix("use the table names as splits", {"table": tuple(components)}),
                IGNORE_TABLE_SPLITS_FIX,
            ],
        )
    return splits_by_table


def _adjust_for_single_label_table(
    splits_by_table: dict[str, str], table: JoinedTable, image_count: int
) -> dict[str, str]:
    """Relax the split in the name of the only label table, which must also label train."""
    hint = parse_split_hint(find_split_component(table.name))
    if hint is None:
        return splits_by_table
    if splits_by_table[table.name] == "train":
        return splits_by_table | {table.name: "trainval"}
    has_most_images = 2 * len(set(table.image_paths)) > image_count
    if hint.other_words or has_most_images:
        return {name: split for name, split in splits_by_table.items() if name != table.name}
    return splits_by_table
