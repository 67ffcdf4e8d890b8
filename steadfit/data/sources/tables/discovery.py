"""Finding the tables among a source's non-image files that reference its images."""

import re
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.data.source_files import get_basename, get_stem
from steadfit.data.sources.context import SourceContext
from steadfit.data.sources.tables.columns import find_label_columns_by_name
from steadfit.data.sources.tables.delimited import check_table_encoding
from steadfit.data.sources.tables.image_index import ImageIndex, has_image_suffix
from steadfit.data.sources.tables.joins import (
    JoinedTable,
    has_image_reference,
    join_table_to_images,
)
from steadfit.data.sources.tables.readers import (
    LIST_FILE_SUFFIXES,
    TABLE_SUFFIXES,
    list_table_files,
    open_tables,
)
from steadfit.data.sources.tables.table import Table, UnreadableTableError
from steadfit.data.split_names import parse_split_name
from steadfit.runtime.errors import format_sample
from steadfit.runtime.images.discovery import get_suffix

# Unsupported text formats, which can still be searched for image names.
_SEARCHABLE_SUFFIXES = {
    *(".json", ".xml", ".yaml", ".yml", ".toml"),
    *(".arff", ".tab", ".psv", ".manifest"),
}
_EXTENSIONLESS_LABEL_FILE_PATTERN = re.compile(
    r"(^|/)[^/.]*(label|annot|class|target|truth)[^/.]*$", re.IGNORECASE
)
# Unsupported binary formats, which may contain labels but cannot be searched.
_BINARY_LABEL_FILE_PATTERN = re.compile(
    r"(\.(ods|numbers|xlsb|feather|arrow|(csv|tsv|jsonl?)\.(gz|bz2|xz|zip))"
    r"|(label|split|anno|setid)[^/]*\.(mat|pkl|pickle|npy|h5|hdf5|db|sqlite3?|rds|rdata|dta|sav))$",
    re.IGNORECASE,
)
_CLASS_LIST_PATTERN = re.compile(r"class|label|categor|names|synset", re.IGNORECASE)


@dataclass
class DiscoveredTables:
    """The result of `discover_tables`."""

    joined_tables: list[JoinedTable] = field(default_factory=list)
    unmatched_tables: list[str] = field(default_factory=list)  # likely labels, matching no image
    unsupported_files: list[str] = field(default_factory=list)  # possible labels, not parseable


def discover_tables(context: SourceContext) -> DiscoveredTables:
    """Join the source's tables to its images. Raise if an unsupported file may contain labels."""
    files, result = context.files, DiscoveredTables()
    candidates = list_table_files(context)
    is_auto = context.params.table == ("auto",)
    if is_auto:
        candidates += [file for file in files.other_files if _is_unsupported_format(file)]
    if not candidates:
        return result
    image_index = context.memo.get_or_compute(
        "index", partial(ImageIndex, [*files.images, *files.excluded_files])
    )
    for file in _remove_sidecar_files(candidates, image_index) if is_auto else candidates:
        if not is_auto:
            _add_requested_file(context, file, image_index, result)
        elif not _is_unsupported_format(file):
            _add_file_if_relevant(context, file, image_index, result)
        elif _BINARY_LABEL_FILE_PATTERN.search(file) or _has_image_names(
            context, file, image_index
        ):
            result.unsupported_files.append(file)
    if result.unsupported_files:
        raise _make_unsupported_format_error(context, result.unsupported_files)
    return result


def is_sample_submission(table: Table, context: SourceContext) -> bool:
    """Return whether `table` is the sample submission of a competition.

    Its labels are constant, or else its name contains `sample` and the source has named splits.
    """
    name = get_basename(table.file_path).lower()
    if "submission" not in name:
        return False
    distinct_labels = {tuple(row.cells[1:]) for row in islice(table.iter_rows(), 1, None)}
    if len(distinct_labels) <= 1:
        return True
    paths = (*context.files.images, *context.files.other_files)
    components = {component for path in paths for component in path.split("/")[:-1]}
    components |= set(map(get_basename, list_table_files(context)))
    return "sample" in name and any(map(parse_split_name, components))


def _is_unsupported_format(file: str) -> bool:
    """Return whether `file` could contain labels, by its name, but is not a supported table."""
    if get_suffix(file) in TABLE_SUFFIXES:
        return False
    return get_suffix(file) in _SEARCHABLE_SUFFIXES or bool(
        _BINARY_LABEL_FILE_PATTERN.search(file) or _EXTENSIONLESS_LABEL_FILE_PATTERN.search(file)
    )


def _remove_sidecar_files(files: list[str], image_index: ImageIndex) -> list[str]:
    """Remove per-image files, such as captions or bounding boxes, that have an image's stem."""
    sidecar_files = {
        file
        for file in files
        if get_stem(file) in image_index and not parse_split_name(get_stem(file))
    }
    if len(sidecar_files) > 2:
        return [file for file in files if file not in sidecar_files]
    return files


def _add_requested_file(
    context: SourceContext, file: str, image_index: ImageIndex, result: DiscoveredTables
) -> None:
    """Add all tables of a file that data.table names to `result`."""
    tables = open_tables(context, file, image_index.score_match)
    if not tables:
        result.unsupported_files.append(file)
    for table in tables:
        joined_table = _join_table(context, table, image_index)
        if joined_table:
            result.joined_tables.append(joined_table)
        else:
            result.unmatched_tables.append(table.name)


def _add_file_if_relevant(
    context: SourceContext, file: str, image_index: ImageIndex, result: DiscoveredTables
) -> None:
    """Add the relevant tables of `file` to `result`.

    A .txt or .json file is often unrelated, so its parse errors count only if it names images.
    """
    suffix = get_suffix(file)
    try:
        tables = open_tables(context, file, image_index.score_match)
        if suffix == ".json" and (not tables or tables[0].undecodable_line):
            if _has_image_names(context, file, image_index):
                result.unsupported_files.append(file)
            return
        for table in tables:
            _add_table_if_relevant(context, table, image_index, result)
    except UnreadableTableError:
        if suffix in LIST_FILE_SUFFIXES and not _has_leading_image_name(context, file, image_index):
            return
        if suffix != ".json" or _has_image_names(context, file, image_index):
            raise


def _add_table_if_relevant(
    context: SourceContext, table: Table, image_index: ImageIndex, result: DiscoveredTables
) -> None:
    image_count = len(context.files.images)
    if get_suffix(table.file_path) in LIST_FILE_SUFFIXES and not _is_image_list(table, image_index):
        if "label" in table.file_path.lower() and _is_likely_label_table(table, image_count):
            result.unmatched_tables.append(table.name)
        return
    if "submission" in get_basename(table.file_path).lower():
        _check_submission_is_ignorable(context, table, image_index)
        return
    joined_table = _join_table(context, table, image_index)
    if joined_table and not _is_class_list(joined_table):
        result.joined_tables.append(joined_table)
    elif not joined_table and _is_pixel_table(table, image_count):
        raise _make_pixel_table_error(context, table)
    elif not joined_table and _is_likely_label_table(table, image_count):
        result.unmatched_tables.append(table.name)


def _join_table(
    context: SourceContext, table: Table, image_index: ImageIndex
) -> JoinedTable | None:
    params = context.params
    check_table_encoding(table, params.encoding)
    key = table.name, params.encoding, params.file_column, params.exclude
    return context.memo.get_or_compute(
        key, partial(join_table_to_images, context, table, image_index)
    )


def _check_submission_is_ignorable(
    context: SourceContext, table: Table, image_index: ImageIndex
) -> None:
    """Raise if a submission file could contain either true labels or a model's predictions."""
    if is_sample_submission(table, context) or not has_image_reference(table, image_index):
        return
    raise AmbiguousSourceError(
        f"{table.name} names the images. Does it contain their labels, or a model's predictions?",
        [
            context.files.suggest_exclusion("exclude it as predictions", [table.file_path]),
            SuggestedFix("use it as labels", {"table": table.name}),
        ],
    )


def _is_pixel_table(table: Table, image_count: int) -> bool:
    """Look for a label column, many integer columns, and far more rows than `image_count`."""
    first_rows = list(islice(table.iter_rows(), 2))
    if len(first_rows) < 2 or not find_label_columns_by_name(dict(enumerate(first_rows[0].cells))):
        return False
    has_pixels = sum(map(str.isdecimal, first_rows[1].cells)) > 8
    return has_pixels and any(islice(table.iter_rows(), 2 * image_count, None))


def _is_image_list(table: Table, image_index: ImageIndex) -> bool:
    """Return whether most rows name an image. A README may mention one, but is no list."""
    rows = list(islice(table.iter_rows(), 200))
    image_row_count = sum(
        any(cell in image_index or has_image_suffix(cell) for cell in row.cells) for row in rows
    )
    return 2 * image_row_count > len(rows)


def _is_class_list(table: JoinedTable) -> bool:
    """Detect a file such as classes.txt, whose 0, 1 and 2 match numbered images by chance."""
    has_only_integers = table.column_count == 1 and all(
        cell.isdecimal() for cell in table.distinct_values[0]
    )
    name = get_basename(table.file_path)
    has_class_list_name = bool(_CLASS_LIST_PATTERN.search(name))
    return has_only_integers and has_class_list_name and not parse_split_name(name)


def _is_likely_label_table(table: Table, image_count: int) -> bool:
    """Return whether `table` contains image file names, or has about one row per image."""
    rows = list(islice(table.iter_rows(), 2 * image_count))
    has_file_names = any(has_image_suffix(cell) for row in rows[:10] for cell in row.cells)
    return has_file_names or 0.9 * image_count <= len(rows) <= 1.1 * image_count + 1


def _has_image_names(context: SourceContext, file: str, image_index: ImageIndex) -> bool:
    """Return whether the text of `file` names more than two of the images."""
    with context.get_path(file).open(encoding="utf-8", errors="replace") as text_file:
        text = text_file.read(2**26).replace("\\/", "/")
    quoted_names = set(re.findall(r'[">]([^"<>\n]{1,500})(?=["<])', text))
    tokens = re.split(r"""[\s"'<>,:;=|\[\]]+""", text[: 2**20])
    unquoted_names = set(filter(has_image_suffix, tokens))
    names = {name for name in quoted_names | unquoted_names if not name.isdecimal()}
    return sum(name in image_index for name in names) > 2


def _has_leading_image_name(context: SourceContext, file: str, image_index: ImageIndex) -> bool:
    with context.get_path(file).open(encoding="utf-8", errors="replace") as text_file:
        tokens = re.split(r"[\s,;]", text_file.read(500))[:4]
    return any(len(token) > 2 and token in image_index for token in tokens)


def _make_pixel_table_error(context: SourceContext, table: Table) -> AmbiguousSourceError:
    files = context.files
    return AmbiguousSourceError(
        f"{table.name} contains pixels. Are the image files next to it "
        f"({format_sample(files.images)}) only figures?",
        [
            files.suggest_exclusion("exclude the image files", files.images),
            files.suggest_exclusion(f"exclude {table.file_path}", [table.file_path]),
        ],
    )


def _make_unsupported_format_error(
    context: SourceContext, files: list[str]
) -> AmbiguousSourceError:
    is_binary = _BINARY_LABEL_FILE_PATTERN.search(files[0])
    evidence = "may contain labels" if is_binary else "names the images"
    return AmbiguousSourceError(
        f"{format_sample(files)} {evidence}, in an unsupported format. Save it as CSV, .xlsx or "
        "JSON Lines, with one row per image.",
        [context.files.suggest_exclusion(f"exclude {format_sample(files)}", files)],
    )
