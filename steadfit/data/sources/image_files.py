"""Reader for image files, with labels and splits from tables, directories and file names."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import IGNORE_TABLE_SPLITS_FIX, AmbiguousSourceError, SuggestedFix
from steadfit.data.labels.parsing import is_unlabeled_marker
from steadfit.data.manifest import LabelProvenance, Manifest, Omissions, Sample, SplitProvenance
from steadfit.data.source_files import (
    DirectoryTree,
    SourceFiles,
    get_basename,
    get_directory,
    list_path_prefixes,
)
from steadfit.data.sources.class_directories import find_class_directories
from steadfit.data.sources.context import SourceContext
from steadfit.data.sources.tables.annotations import (
    EMPTY_LABEL_ENTRY,
    TableAnnotations,
    read_table_annotations,
)
from steadfit.data.sources.tables.discovery import DiscoveredTables, discover_tables
from steadfit.data.sources.tables.joins import suggest_excluding_tables
from steadfit.data.sources.tables.label_columns import (
    select_label_columns,
    suggest_directory_labels,
)
from steadfit.data.sources.tables.labels import LabelEntry
from steadfit.data.sources.tables.readers import TEXT_TABLE_SUFFIXES
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.runtime.errors import format_list, format_sample
from steadfit.runtime.images.discovery import get_suffix

_LabelsByImage = dict[str, LabelEntry]


@dataclass(frozen=True)
class _SplitResolver:
    """Resolves the split of an image from the tables and the split directories."""

    annotations: TableAnnotations
    tree: DirectoryTree
    class_directories: frozenset[str] = frozenset()  # only those that are named like a split

    def find_split_directory(self, image: str) -> str:
        """Return the directory that determines the split of `image`, or "" if there is none."""
        directory = get_directory(image)
        class_ancestors = [path for path in self.class_directories if directory.startswith(path)]
        return self.tree.find_split_directory(directory, max(class_ancestors, default=""))

    def resolve_split(self, image: str) -> tuple[str | None, SplitProvenance | None]:
        """Return the split of `image` and its provenance. Tables take precedence."""
        assignment = self.annotations.split_assignments.by_image.get(image)
        directory = self.find_split_directory(image)
        if assignment and assignment.split != "trainval":
            return assignment.split, assignment.provenance
        if directory:
            return self.tree.splits[directory], SplitProvenance(directory=directory)
        return self.annotations.get_split(image), None

    def get_split_or_train(self, image: str) -> str:
        split, _ = self.resolve_split(image)
        return split or "train"


def read_image_files(context: SourceContext) -> Manifest | None:
    """Read the labels and splits of the source's image files, or return None if it has none."""
    files, params = context.files, context.params
    if not files.images:
        return None
    tables = discover_tables(context)
    label_specs = select_label_columns(tables.joined_tables, params)
    annotations = read_table_annotations(
        tables.joined_tables, label_specs, files, params, len(files.images)
    )
    if params.label_column and not params.label_pattern:  # otherwise no table must provide labels
        _check_no_unmatched_tables(files, tables, annotations)
        _check_no_unused_tables(tables, annotations, params)

    tree = DirectoryTree(files.images)
    labels, label_provenance = _resolve_labels(context, tables, _SplitResolver(annotations, tree))
    resolver = _SplitResolver(annotations, tree, _find_classes_named_like_splits(labels, tree))
    _check_no_conflicting_splits(labels, resolver, params)
    unlisted_images = _find_unlisted_images(labels, annotations)
    samples, split_provenance = _build_samples(files, labels, resolver, unlisted_images)
    return Manifest(
        samples,
        files,
        label_provenance,
        split_provenance,
        _collect_omissions(files, tables, annotations, unlisted_images),
        annotations.unused_columns,
        used_params=_find_used_params(context, tables),
        has_categorical_labels=not (label_provenance.files or label_provenance.uses_label_pattern),
    )


def _check_no_unmatched_tables(
    files: SourceFiles, tables: DiscoveredTables, annotations: TableAnnotations
) -> None:
    """Raise if a likely label table matches no image, and no other table provides labels."""
    if tables.unmatched_tables and not annotations.label_provenance.files:
        raise AmbiguousSourceError(
            f"{tables.unmatched_tables[0]} names none of the images, such as {files.images[0]}. "
            "Fix the file names in it, or set data.table.",
            [suggest_excluding_tables(tables.unmatched_tables, tables.joined_tables)],
        )


def _check_no_unused_tables(
    tables: DiscoveredTables, annotations: TableAnnotations, params: DataParams
) -> None:
    """Raise if a table references images but provides no labels, splits or groups."""
    joined_tables, used_tables = tables.joined_tables, annotations.used_tables
    unused_tables = [
        table.name for table in joined_tables if table.name not in used_tables and table.rows
    ]
    is_explicit = params.split_column is None or (params.table != ("auto",) and used_tables)
    if unused_tables and not is_explicit:
        reason = "lacks the label column" if annotations.label_provenance.files else "has no labels"
        fixes = [suggest_excluding_tables(unused_tables, joined_tables)]
        if used_tables and not annotations.split_assignments.by_image:
            fixes.append(suggest_excluding_tables(sorted(used_tables), joined_tables))
        raise AmbiguousSourceError(
            f"{unused_tables[0]} names the images, but {reason} and defines no split. "
            "Set data.table.",
            fixes,
        )


def _resolve_labels(
    context: SourceContext, tables: DiscoveredTables, resolver: _SplitResolver
) -> tuple[_LabelsByImage, LabelProvenance]:
    """Take the labels from data.label_pattern if it is set, and otherwise from the tables.

    A split in which no table labels any image takes its labels from class directories.
    """
    files, annotations, pattern = context.files, resolver.annotations, context.params.label_pattern
    if pattern:
        labels = _match_label_pattern(files, pattern, resolver.tree)
        return labels, LabelProvenance(uses_label_pattern=True)
    table_splits = set(map(resolver.get_split_or_train, annotations.labels))
    remaining_images = [
        image for image in files.images if resolver.get_split_or_train(image) not in table_splits
    ]
    table_classes = {value for entry in annotations.labels.values() for value in entry.label or ()}
    directories_by_image = find_class_directories(files, remaining_images, table_classes)
    labels_by_directory = {
        directory: LabelEntry((get_basename(directory),), "")
        for directory in directories_by_image.values()
    }
    directory_classes = set(map(get_basename, labels_by_directory))
    if annotations.labels and directory_classes and table_classes.isdisjoint(directory_classes):
        _check_no_second_dataset(context, tables, annotations, directories_by_image)
        return annotations.labels, annotations.label_provenance
    labels = annotations.labels | {
        image: labels_by_directory[directory] for image, directory in directories_by_image.items()
    }
    return labels, replace(annotations.label_provenance, directories=tuple(labels_by_directory))


def _check_no_second_dataset(
    context: SourceContext,
    tables: DiscoveredTables,
    annotations: TableAnnotations,
    directories_by_image: dict[str, str],
) -> None:
    """Raise for class directories that have no class in common with the tables.

    They are accepted if data.table is set, or if a table assigns all their images to splits.
    """
    files, params = context.files, context.params
    if params.table != ("auto",):
        return
    if annotations.split_assignments.by_image.keys() >= directories_by_image.keys():
        return
    class_directory = next(iter(directories_by_image.values()))
    top_level_name = class_directory.removeprefix(files.common_prefix).partition("/")[0]
    top_directory = f"{files.common_prefix}{top_level_name}/"
    top_directory_images = files.list_images_in(top_directory)
    unlabeled_images = [image for image in top_directory_images if image not in annotations.labels]
    is_separate = len(unlabeled_images) == len(top_directory_images)
    images_to_exclude = [*directories_by_image, *(unlabeled_images if is_separate else [])]
    class_names = sorted(set(map(get_basename, directories_by_image.values())))
    raise AmbiguousSourceError(
        f"{annotations.label_provenance.files[0]} labels some images, and "
        f"{top_directory if is_separate else class_directory} has class directories with other "
        f"names ({format_sample(class_names)}). Which dataset should be used?",
        [
            files.suggest_exclusion("use only the images in the table", images_to_exclude),
            suggest_directory_labels(tables.joined_tables, params),
        ],
    )


def _match_label_pattern(files: SourceFiles, pattern: str, tree: DirectoryTree) -> _LabelsByImage:
    """Label each image with the first group of the regex `pattern`, or with its entire match."""
    labels: _LabelsByImage = {}
    unmatched_by_split, matched_splits = defaultdict(list), set()
    regex = re.compile(pattern)
    for image in files.images:
        image_id = image.removeprefix(files.common_prefix)
        if is_unlabeled_marker(image_id.partition("/")[0]) and "/" in image_id:
            continue
        split = tree.splits.get(tree.find_split_directory(get_directory(image)))
        match = regex.search(image_id)
        label = match and match[1 if regex.groups else 0]
        if label:
            labels[image] = LabelEntry((label,), "")
            matched_splits.add(split)
        else:
            unmatched_by_split[split].append(image)
    # A held-out split without any match is unlabeled, like the test set of a competition.
    unlabeled_splits = set(HELD_OUT_SPLITS) - matched_splits
    unmatched_images = [
        image
        for split, images in unmatched_by_split.items()
        if split not in unlabeled_splits
        for image in images
    ]
    if unmatched_images:
        fixes = []
        if len(unmatched_images) < len(labels) / 10:
            fixes.append(files.suggest_exclusion("exclude the unmatched images", unmatched_images))
        raise AmbiguousSourceError(
            f"data.label_pattern, '{pattern}', misses {len(unmatched_images):,} images:"
            f"{format_list(unmatched_images, 5)}",
            fixes,
        )
    return labels


def _find_classes_named_like_splits(labels: _LabelsByImage, tree: DirectoryTree) -> frozenset[str]:
    """Return the split directories whose name is the label of all their images (train/, bus/)."""
    labels_by_directory = defaultdict(set)
    pairs = {(get_directory(image), entry.label) for image, entry in labels.items()}
    for directory, label in pairs:
        for path in list_path_prefixes(directory):
            labels_by_directory[path].add(label)
    return frozenset(
        path for path in tree.splits if labels_by_directory[path] == {(get_basename(path),)}
    )


def _check_no_conflicting_splits(
    labels: _LabelsByImage, resolver: _SplitResolver, params: DataParams
) -> None:
    """Raise if a table reassigns an image of a val or test directory. Those of train/ may move."""
    if params.split_column != "auto" or params.table != ("auto",):
        return
    for image, assignment in resolver.annotations.split_assignments.by_image.items():
        directory = resolver.find_split_directory(image) if image in labels else ""
        if not directory or assignment.split == "trainval":
            continue
        if resolver.tree.splits[directory] not in ("train", assignment.split):
            used_tables = tuple(sorted(resolver.annotations.used_tables))
            raise AmbiguousSourceError(
                f"Do the splits come from {assignment.provenance}, or from directories such as "
                f"{directory}? They differ on {image}.",
                [
                    SuggestedFix("use the tables", {"table": used_tables}),
                    SuggestedFix("use the directories", IGNORE_TABLE_SPLITS_FIX.overrides),
                ],
            )


def _find_unlisted_images(labels: _LabelsByImage, annotations: TableAnnotations) -> set[str]:
    """If a file list defines train, return the images in no list that are next to listed ones."""
    assignments = annotations.split_assignments.by_image
    has_train_list = any(
        assignment.is_from_unlabeled_table and assignment.split.startswith("train")
        for assignment in assignments.values()
    )
    if not has_train_list:
        return set()
    listed_directories = set(map(get_directory, assignments))
    return {
        image
        for image in labels
        if image not in assignments and get_directory(image) in listed_directories
    }


def _build_samples(
    files: SourceFiles, labels: _LabelsByImage, resolver: _SplitResolver, unlisted_images: set[str]
) -> tuple[tuple[Sample, ...], tuple[SplitProvenance, ...]]:
    """Return the samples, labeled ones first, and the provenance of the held-out splits."""
    samples, provenances = [], set()
    unlabeled_images = [image for image in files.images if image not in labels]
    for image in (*labels, *unlabeled_images):
        if image in unlisted_images:
            continue
        label, source_location = labels.get(image, EMPTY_LABEL_ENTRY)
        split, provenance = resolver.resolve_split(image)
        if provenance and split in HELD_OUT_SPLITS and label:
            provenances.add(provenance)
        image_id, path = image.removeprefix(files.common_prefix), f"{files.root}/{image}"
        user_group = resolver.annotations.user_groups.get(image)
        samples.append(Sample(image_id, label, path, split, user_group, source_location, image))
    return tuple(samples), tuple(sorted(provenances))


def _collect_omissions(
    files: SourceFiles,
    tables: DiscoveredTables,
    annotations: TableAnnotations,
    unlisted_images: set[str],
) -> Omissions:
    used_files = {
        table.file_path for table in tables.joined_tables if table.name in annotations.used_tables
    }
    return Omissions(
        unread_files=tuple(file for file in files.other_files if file not in used_files),
        excluded_files=tuple(files.excluded_files),
        unlisted_images=tuple(sorted(unlisted_images)),
        skipped_rows=tuple(error for table in tables.joined_tables for error in table.row_errors),
    )


def _find_used_params(context: SourceContext, tables: DiscoveredTables) -> frozenset[str]:
    """Return the data.* keys that can affect how this source is read."""
    params = context.params
    usage = {
        "label_pattern": True,
        "table": tables.joined_tables or tables.unmatched_tables,
        "file_column": tables.joined_tables,
        "split_column": tables.joined_tables or params.split_column is None,
        "label_column": tables.joined_tables and not params.label_pattern,
        "encoding": any(
            get_suffix(file) in TEXT_TABLE_SUFFIXES for file in context.files.other_files
        ),
    }
    return frozenset(key for key, is_used in usage.items() if is_used)
