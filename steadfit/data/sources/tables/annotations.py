"""Merging the labels, splits and groups from all tables of a source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import make_invalid_rows_error
from steadfit.data.manifest import LabelProvenance, Sample, SplitProvenance
from steadfit.data.source_files import SourceFiles
from steadfit.data.sources.tables.columns import ROW_INDEX_COLUMN_NAMES, normalize_column_name
from steadfit.data.sources.tables.joins import JoinedTable, suggest_excluding_tables
from steadfit.data.sources.tables.labels import LabelColumnSpec, LabelEntry
from steadfit.data.sources.tables.splits import SplitAssignments, read_split_assignments
from steadfit.data.split_names import HELD_OUT_SPLITS

EMPTY_LABEL_ENTRY = LabelEntry(None, "")


@dataclass(frozen=True)
class TableAnnotations:
    """The labels, splits and groups that a source's tables define, keyed by image path."""

    labels: dict[str, LabelEntry]
    split_assignments: SplitAssignments
    user_groups: dict[str, str]
    label_provenance: LabelProvenance
    used_tables: frozenset[str]  # the tables that provide labels, splits or groups
    unused_columns: tuple[str, ...]

    def get_split(self, image: str) -> str | None:
        """Return the split that the tables assign to `image`, with trainval mapped to train."""
        assignment = self.split_assignments.by_image.get(image)
        if assignment:
            return "train" if assignment.split == "trainval" else assignment.split
        return "train" if image in self.split_assignments.unassigned_images else None

    def get_split_provenances(self) -> set[SplitProvenance]:
        """Return the tables and columns that assign images to val or test."""
        return {
            assignment.provenance
            for assignment in self.split_assignments.by_image.values()
            if assignment.split in HELD_OUT_SPLITS
        }

    def annotate_sample(self, sample: Sample, image: str) -> Sample:
        """Return `sample` with the label, split and group of the image path `image`."""
        label, source_location = self.labels.get(image, EMPTY_LABEL_ENTRY)
        return sample._replace(
            label=label,
            source_location=source_location,
            split=self.get_split(image),
            group=self.user_groups.get(image),
        )


def read_table_annotations(
    tables: Sequence[JoinedTable],
    label_specs: Sequence[LabelColumnSpec],
    files: SourceFiles,
    params: DataParams,
    image_count: int,
) -> TableAnnotations:
    """Validate `tables` and merge their annotations. `image_count` is the source's total."""
    label_tables = tuple(spec.table.name for spec in label_specs)
    for table in tables:
        # A table without labels may reference missing images, as a competition's test.csv does.
        max_error_count = 0 if table.name in label_tables else table.missing_image_count
        if len(table.row_errors) > max_error_count:
            raise make_invalid_rows_error(
                table.row_errors, [suggest_excluding_tables([table.name], tables)]
            )
    labels = _merge_labels(label_specs, tables, files)
    assignments = read_split_assignments(tables, label_tables, params, image_count)
    if params.table != ("auto",):  # the images of explicitly selected tables default to train
        assignments.unassigned_images.update(labels)
    group_tables = [table for table in tables if table.find_column(params.group) is not None]
    provenance = label_specs[0].provenance if label_specs else LabelProvenance()
    used_tables = [
        *label_tables,
        *assignments.column_by_table,
        *(table.name for table in group_tables),
    ]
    return TableAnnotations(
        labels,
        assignments,
        _read_user_groups(group_tables, labels, params),
        replace(provenance, files=label_tables),
        frozenset(used_tables),
        _find_unused_columns(tables, label_specs, assignments, params),
    )


def _merge_labels(
    label_specs: Sequence[LabelColumnSpec], tables: Sequence[JoinedTable], files: SourceFiles
) -> dict[str, LabelEntry]:
    """Merge the labels of all tables. Raise if two tables label an image differently."""
    labels: dict[str, LabelEntry] = {}
    table_by_image: dict[str, str] = {}
    errors, conflicting_tables = [], set()
    for spec in label_specs:
        for image, entry in spec.read_labels(files).items():
            previous = labels.get(image, EMPTY_LABEL_ENTRY)
            if previous.label is None:
                labels[image], table_by_image[image] = entry, spec.table.name
            elif entry.label is not None and set(previous.label) != set(entry.label):
                errors.append(
                    f"{image} has two labels: {_format_entry(previous)} and {_format_entry(entry)}"
                )
                conflicting_tables |= {table_by_image[image], spec.table.name}
    if errors:
        table_names = sorted(conflicting_tables)[:5]
        raise make_invalid_rows_error(
            errors, [suggest_excluding_tables([name], tables) for name in table_names]
        )
    return labels


def _format_entry(entry: LabelEntry) -> str:
    return f"{', '.join(entry.label or ())!r} ({entry.source_location})"


def _read_user_groups(
    tables: Sequence[JoinedTable], labels: dict[str, LabelEntry], params: DataParams
) -> dict[str, str]:
    """Map each image to its data.group value. Raise for missing or conflicting values."""
    groups: dict[str, str] = {}
    errors = []
    for table in tables:
        column = table.find_column(params.group) or 0
        for image, row in zip(table.image_paths, table.rows, strict=True):
            group = row.get_cell(column)
            requires_group = not labels or labels.get(image, EMPTY_LABEL_ENTRY).label
            if not group and requires_group:
                errors.append(f"{table.format_location(row)}: {image} has no group")
            elif group and groups.setdefault(image, group) != group:
                errors.append(
                    f"{table.format_location(row)}: {image} is in two groups, "
                    f"'{groups[image]}' and '{group}'"
                )
    if errors:
        raise make_invalid_rows_error(errors)
    return groups


def _find_unused_columns(
    tables: Sequence[JoinedTable],
    label_specs: Sequence[LabelColumnSpec],
    assignments: SplitAssignments,
    params: DataParams,
) -> tuple[str, ...]:
    """Return the names of the columns that contain no file, label, split, group or row index."""
    label_columns_by_table = {spec.table.name: spec.column_indices for spec in label_specs}
    names = []
    for table in tables:
        used_columns = {
            table.file_column,
            table.find_column(params.group),
            assignments.column_by_table.get(table.name),
            *label_columns_by_table.get(table.name, ()),
        }
        names += [
            name
            for column, name in enumerate(table.header)
            if column not in used_columns
            and normalize_column_name(name) not in ROW_INDEX_COLUMN_NAMES
        ]
    return tuple(dict.fromkeys(names))
