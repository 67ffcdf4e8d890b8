"""Label tables: parses one into edits for `--apply`, and writes one for `--export`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from steadfit.core.io import create_temp_directory, write_csv
from steadfit.core.params import DataParams
from steadfit.data.labels import LabelReader, get_label_reader_type
from steadfit.data.labels.parsing import parse_boolean, parse_label_items
from steadfit.data.manifest import Label
from steadfit.data.source_files import SourceFiles, normalize_unicode
from steadfit.data.sources.context import Memo, SourceContext
from steadfit.data.sources.tables.readers import open_tables
from steadfit.data.sources.tables.table import Row
from steadfit.review.image_set import ImageSet, LabelEdit
from steadfit.runtime.errors import SteadfitError, format_list

_ID_COLUMN_NAMES = ("id", "file")

# The table's line number for each label of an image. The label None is a drop.
_LineByLabel = dict[Label | None, int]
# Maps an id cell to the image's row in the `ImageSet`, or to None.
_RowLookup = Callable[[str], int | None]


def read_label_edits(path: Path, image_set: ImageSet, params: DataParams) -> list[LabelEdit]:
    """Parse the table at `path` into one edit per image. Raise if any line is invalid.

    A line with an empty label and no drop is skipped, except for tags, where it means no tags.
    """
    entries, reader_type = image_set.entries, get_label_reader_type(image_set.task)
    row_by_id = {entry.sample.id: row for row, entry in enumerate(entries)}

    def find_row(cell: str) -> int | None:
        image_id = normalize_unicode(cell)
        return row_by_id.get(image_id, row_by_id.get(image_id.replace("\\", "/")))

    labels_by_row: dict[int, _LineByLabel] = defaultdict(dict)
    table_hashes, errors = set(), []
    for line_number, record in _read_records(path, params, find_row):
        row, is_drop = find_row(record["id"]), parse_boolean(record.get("drop", ""))
        if row is None:
            errors.append(f"line {line_number}: the source has no image {record['id']!r}")
            continue
        table_hashes.add(entries[row].image_info.content_hash)
        if is_drop is None:
            errors.append(f"line {line_number}: drop must be true or false, not {record['drop']!r}")
        elif is_drop:
            labels_by_row[row][None] = line_number
        elif record.get("label") or ("label" in record and reader_type.allows_empty_label):
            labels_by_row[row][_parse_label_cell(record["label"], reader_type)] = line_number
    errors += _find_conflicting_lines(labels_by_row, image_set)
    if errors:
        raise SteadfitError(f"Nothing was recorded. Fix {path}:{format_list(errors)}")
    random_hashes = _infer_random_sample(table_hashes, image_set)
    return [
        LabelEdit(
            row, label, is_random_sample=entries[row].image_info.content_hash in random_hashes
        )
        for row, [label] in labels_by_row.items()
    ]


def export_labels(path: Path, image_set: ImageSet) -> int:
    """Write the current labels to `path` as CSV, and return the number of labeled images.

    For tags, unlabeled images are omitted, because an empty cell means an image with no tags.
    """
    samples, label_states = [entry.sample for entry in image_set.entries], image_set.label_states
    optional_columns = []
    if any(sample.split for sample in samples):
        optional_columns.append("split")
    if any(sample.group for sample in samples):
        optional_columns.append("group")
    allows_empty_label = get_label_reader_type(image_set.task).allows_empty_label
    csv_rows = []
    for sample, state in zip(samples, label_states, strict=True):
        if state.is_labeled or not allows_empty_label:
            label = ";".join(state.label or ()) if state.is_labeled else ""
            cells = {"split": sample.split or "train", "group": sample.group}
            csv_rows.append([sample.id, label, *(cells[column] for column in optional_columns)])
    write_csv(path, ["file", "label", *optional_columns], csv_rows)
    return sum(state.is_labeled for state in label_states)


def _read_records(
    path: Path, params: DataParams, find_row: _RowLookup
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each line's number and its cells by column name. Skip lines above the header."""
    table_rows = iter(_read_table_rows(path, params, find_row))
    for header in table_rows:
        columns = [cell.lower() for cell in header.cells]
        columns = ["id" if column in _ID_COLUMN_NAMES else column for column in columns]
        if "id" in columns and {"label", "drop"} & set(columns):
            break
    else:
        raise SteadfitError(f"{path} needs a header with `id` and `label`, or `id` and `drop`.")
    if duplicates := [column for column in ("id", "label", "drop") if columns.count(column) > 1]:
        raise SteadfitError(f"{path} has two columns for `{duplicates[0]}`. Remove one.")
    for table_row in table_rows:
        if len(table_row.cells) > len(columns):
            raise SteadfitError(
                f"{path}, line {table_row.line_number} has more cells than the header. Quote any "
                "label that contains the delimiter."
            )
        record = {column: table_row.get_cell(index) for index, column in enumerate(columns)}
        yield table_row.line_number, record


def _read_table_rows(path: Path, params: DataParams, find_row: _RowLookup) -> list[Row]:
    """Read `path` with the extract stage's table reader, so that all of its formats work."""
    if not path.is_file():
        raise SteadfitError(f"{path} does not exist.")
    with create_temp_directory() as temp_directory:
        files = SourceFiles(path.parent.absolute(), [], [path.name])
        context = SourceContext(files, DataParams(encoding=params.encoding), temp_directory, Memo())
        tables = open_tables(context, path.name, lambda cell: find_row(cell) is not None)
        if len(tables) != 1:
            raise SteadfitError(f"{path} must contain exactly one table, but has {len(tables)}.")
        if tables[0].undecodable_line:
            raise SteadfitError(f"{path} is not {params.encoding} text. Save it as 'CSV UTF-8'.")
        return list(tables[0].iter_rows())


def _parse_label_cell(cell: str, reader_type: type[LabelReader]) -> Label:
    if not reader_type.allows_multiple_values:
        return (cell,)
    tags = (tag.strip() for item in parse_label_items(cell) for tag in item[-1].split(";"))
    return tuple(sorted(set(tags) - {""}))


def _find_conflicting_lines(
    labels_by_row: dict[int, _LineByLabel], image_set: ImageSet
) -> list[str]:
    """Return an error for each image that has several labels in the table.

    Exact duplicates count as one image, unless they are in different splits.
    """
    labels_by_image: dict[tuple[int, str | None], _LineByLabel] = defaultdict(dict)
    for row, line_by_label in labels_by_row.items():
        entry = image_set.entries[row]
        labels_by_image[entry.image_info.content_hash, entry.split_scope] |= line_by_label
    return [
        f"lines {' and '.join(map(str, sorted(line_by_label.values())))} differ for the same "
        "image or its exact duplicate"
        for line_by_label in labels_by_image.values()
        if len(line_by_label) > 1
    ]


def _infer_random_sample(table_hashes: set[int], image_set: ImageSet) -> set[int]:
    """Return the longest prefix of `--next`'s holdout order that `table_hashes` covers to 75%.

    The user may have selected the table's other images, so they are not an unbiased sample.
    """
    holdout_hashes = [
        image_set.entries[row].image_info.content_hash
        for row in image_set.list_unlabeled_rows()
        if image_set.is_holdout(row)
    ]
    match_count = prefix_length = 0
    for length, content_hash in enumerate(holdout_hashes, 1):
        match_count += content_hash in table_hashes
        if content_hash in table_hashes and match_count >= 0.75 * length:
            prefix_length = length
    return set(holdout_hashes[:prefix_length])
