"""Reading the label of each image from the label columns of one table."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix, make_invalid_rows_error
from steadfit.data.labels.parsing import (
    is_unlabeled_marker,
    parse_boolean,
    parse_label_items,
    parse_literal,
)
from steadfit.data.manifest import Label, LabelProvenance
from steadfit.data.source_files import SourceFiles
from steadfit.data.sources.tables.columns import ANNOTATION_ID_COLUMN_NAMES
from steadfit.data.sources.tables.joins import JoinedTable
from steadfit.data.sources.tables.table import Row, get_json_field, to_cell_text
from steadfit.runtime.errors import format_list, pluralize

# As data.label_column, this labels each image with its row count, unless a column has this name.
ROW_COUNT_KEYWORD = "count"
_MINUS_ONE_VALUES = ("-1", "-1.0")


class LabelEntry(NamedTuple):
    """The label of an image, and its location in a table, such as `labels.csv, line 3`."""

    label: Label | None
    source_location: str


@dataclass(frozen=True)
class LabelColumnSpec:
    """Specifies which columns of `table` contain the labels, and how they are encoded."""

    table: JoinedTable
    column_indices: tuple[int, ...]
    is_multi_hot: bool = False  # each column is named after a class or tag, and contains 0 or 1
    counted_value: str | None = None  # if set, count the rows with this value ("" for all rows)
    field_path: tuple[str, ...] = ()  # the keys that lead to the label, in cells that contain JSON
    is_fallback: bool = False  # selected only because no other column remains

    @property
    def provenance(self) -> LabelProvenance:
        references = (
            ".".join([self.table.get_column_reference(column), *self.field_path])
            for column in self.column_indices
        )
        return LabelProvenance(
            (self.table.name,),
            tuple(references),
            has_indicator_columns=self.is_multi_hot,
            is_row_count=self.counted_value is not None,
            is_fallback_column=self.is_fallback,
        )

    @property
    def suggested_fix(self) -> SuggestedFix:
        """The param overrides that select this spec."""
        provenance = self.provenance
        description = f"use {provenance.column_description}"
        if provenance.is_row_count:
            return SuggestedFix(description, {"label_column": ROW_COUNT_KEYWORD, "task": "number"})
        return SuggestedFix(description, {"label_column": provenance.columns})

    def read_labels(self, files: SourceFiles) -> dict[str, LabelEntry]:
        """Return the label of each image, merged from its rows. Raise if annotators disagree."""
        if self.is_multi_hot:
            self._check_no_unknown_flags()
        rows_by_image = defaultdict(list)
        for image, row in zip(self.table.image_paths, self.table.rows, strict=True):
            rows_by_image[image].append(row)
        entries, conflicts = {}, {}
        for image, rows in rows_by_image.items():
            labels, location = self._read_annotations(rows), self.table.format_location(*rows)
            entries[image] = LabelEntry(labels[0] if labels else None, location)
            if len(labels) > 1 and len(set(map(_canonicalize_label, labels))) > 1:
                label_list = " and ".join(repr(", ".join(label)) for label in labels)
                conflicts[image] = f"{location}: {image} has {label_list}"
        if conflicts:
            raise AmbiguousSourceError(
                f"Annotators disagree on {pluralize(len(conflicts), 'image')}. Keep one annotation "
                f"per image.{format_list(list(conflicts.values()))}",
                files.suggest_image_exclusions(list(conflicts)),
            )
        return entries

    def _read_annotations(self, rows: list[Row]) -> list[Label]:
        """Return one label per annotation. Without an annotation id column, all `rows` are one."""
        if self._annotation_id_column is None:
            return [self._read_label(rows)]
        rows_by_annotation = defaultdict(list)
        for row in rows:
            rows_by_annotation[row.get_cell(self._annotation_id_column)].append(row)
        labels_by_id = {
            annotation_id: self._read_label(annotation_rows)
            for annotation_id, annotation_rows in rows_by_annotation.items()
        }
        nonempty_labels = [
            label
            for label in labels_by_id.values()
            if label and not all(map(is_unlabeled_marker, label))
        ]
        if nonempty_labels:
            return nonempty_labels
        # An empty annotation counts only if all are empty. A row without an id is not annotated.
        return [label for annotation_id, label in labels_by_id.items() if annotation_id][:1]

    @cached_property
    def _annotation_id_column(self) -> int | None:
        for name in ANNOTATION_ID_COLUMN_NAMES:
            column = self.table.find_column(name)
            if column is not None and column not in self.column_indices:
                return column
        return None

    def _read_label(self, rows: list[Row]) -> Label:
        if self.counted_value is not None:
            return (str(sum(map(self._is_counted_row, rows))),)
        if self.is_multi_hot:
            names = (
                self.table.get_column_name(column) or str(column + 1)
                for row in rows
                for column in self.column_indices
                if parse_boolean(row.get_cell(column))
            )
            return tuple(dict.fromkeys(names))
        values = (self._read_value(row, column) for row in rows for column in self.column_indices)
        return tuple(dict.fromkeys(filter(None, values)))

    def _is_counted_row(self, row: Row) -> bool:
        if self.counted_value:
            return self.counted_value in row.cells
        # An image without boxes has one row whose label columns are empty.
        label_columns = map(self.table.header.index, self.table.declared_label_columns)
        return not self.table.declared_label_columns or any(map(row.get_cell, label_columns))

    def _read_value(self, row: Row, column: int) -> str:
        cell = row.get_cell(column)
        return extract_nested_field(cell, self.field_path) if self.field_path else cell

    def _check_no_unknown_flags(self) -> None:
        """Raise if the columns contain both -1 and 0. Then -1 means unknown, and not negative."""
        table = self.table
        cells = {cell for column in self.column_indices for cell in table.distinct_values[column]}
        if cells.isdisjoint(_MINUS_ONE_VALUES) or cells.isdisjoint(("0", "0.0", "0,0")):
            return
        raise make_invalid_rows_error(
            [
                f"{table.format_location(row)}: {table.get_column_reference(column)} is -1 among "
                "0 and 1, which means 'unknown'. Write 0 or 1, or remove the row"
                for row in table.rows
                for column in self.column_indices
                if row.get_cell(column) in _MINUS_ONE_VALUES
            ]
        )


def extract_nested_field(cell: str, field_path: tuple[str, ...]) -> str:
    """Parse `cell` as a JSON or Python literal, and return the value at `field_path` as text."""
    value = parse_literal(cell)
    for key in field_path:
        value = get_json_field(value, key)
    return to_cell_text(value)


def _canonicalize_label(label: Label) -> frozenset[tuple[str, ...]]:
    """Return the set of items in `label`, so that order and list syntax compare equal."""
    return frozenset(item for cell in label for item in parse_label_items(cell))
