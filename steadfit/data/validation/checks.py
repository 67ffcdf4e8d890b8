"""Checks that reject a manifest which may have been misread, with suggested param overrides.

They inspect the manifest rather than the source format, so they also cover unknown formats. A check
is skipped if a param already resolves the ambiguity that it detects.
"""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from steadfit.core.params import DataParams
from steadfit.data.ambiguity import (
    IGNORE_TABLE_SPLITS_FIX,
    LABEL_PATTERN_FIXES,
    PARENT_DIRECTORY_LABEL_FIX,
    UNASSIGNED_TO_TRAIN_FIX,
    AmbiguousSourceError,
    SuggestedFix,
    suggest_class_directories,
)
from steadfit.data.labels import get_label_reader_type
from steadfit.data.labels.parsing import has_literal_syntax
from steadfit.data.manifest import Label, Manifest, Sample
from steadfit.data.scan import ImageInfo
from steadfit.data.source_files import (
    DirectoryTree,
    SourceFiles,
    get_basename,
    get_directory,
    get_parent_directory,
    list_path_prefixes,
)
from steadfit.data.split_names import HELD_OUT_SPLITS, is_generic_name, parse_split_name
from steadfit.data.validation.non_samples import find_figure_files, find_mask_pairs
from steadfit.data.validation.sentinels import find_sentinel_values
from steadfit.data.validation.unread_files import (
    find_candidate_data_files,
    find_sidecar_label_files,
    find_unextracted_zips,
    find_unsupported_images,
)
from steadfit.runtime.errors import SteadfitError, format_list, format_sample, pluralize
from steadfit.runtime.images.discovery import get_suffix


def validate_manifest(manifest: Manifest, params: DataParams) -> None:
    """Run the checks that apply to every manifest, and raise the first failure."""
    for check in (
        _check_image_formats,
        _check_no_unread_class_directories,
        _check_no_unread_class_archives,
        _check_no_sidecar_labels,
        _check_no_nested_class_directories,
        _check_no_segmentation_masks,
        _check_no_shared_subdirectories,
        _check_no_figure_directories,
        _check_table_matches_class_directories,
        _check_source_split_coverage,
        _check_no_unused_split_directories,
        _check_no_structured_labels,
        _check_no_sentinel_labels,
    ):
        check(manifest, params)


# Unread files


def _check_image_formats(manifest: Manifest, _: DataParams) -> None:
    # With a label table, the table's reader reports the rows whose images are missing.
    if not manifest.label_provenance.files:
        formats = find_unsupported_images(manifest.files, manifest.omissions.unread_files)
        check_no_unsupported_images(manifest.files, formats)


def check_no_unsupported_images(files: SourceFiles, formats: dict[str, str]) -> None:
    """Raise unless `formats`, which maps unsupported image files to format names, is empty."""
    if formats:
        raise AmbiguousSourceError(
            f"{' and '.join(sorted(set(formats.values())))} files are not supported, and "
            f"{_format_directories(formats)} has {len(formats):,} of them "
            f"({format_sample(list(formats))}). Convert them to PNG, TIFF or JPEG.",
            [files.suggest_exclusion("exclude them", formats)],
        )


def _check_no_unread_class_directories(manifest: Manifest, _: DataParams) -> None:
    """Raise if a sibling of the class directories contains data files but no images."""
    class_parents = set(map(get_parent_directory, manifest.label_provenance.directories))
    if not class_parents or not manifest.omissions.unread_files:
        return
    image_counts = DirectoryTree(manifest.files.images).image_counts
    files_by_directory = defaultdict(list)
    for file in manifest.omissions.unread_files:
        for directory in list_path_prefixes(get_directory(file)):
            if get_parent_directory(directory) in class_parents and directory not in image_counts:
                files_by_directory[directory].append(file)
    for directory, unread_files in files_by_directory.items():
        data_files = find_candidate_data_files(unread_files)
        if data_files:
            raise AmbiguousSourceError(
                f"Is {directory} a class? It contains no images, only "
                f"{get_suffix(data_files[0]) or 'other'} files ({format_sample(data_files)}), "
                "which are not supported. Convert them to PNG, TIFF or JPEG.",
                [manifest.files.suggest_exclusion(f"exclude {directory}", unread_files)],
            )


def _check_no_unread_class_archives(manifest: Manifest, _: DataParams) -> None:
    """Raise if a zip next to the class directories contains images and was not extracted."""
    class_parents = set(map(get_parent_directory, manifest.label_provenance.directories))
    sibling_files = [
        file for file in manifest.omissions.unread_files if get_directory(file) in class_parents
    ]
    zip_files = find_unextracted_zips(manifest.files, sibling_files)
    if zip_files:
        raise AmbiguousSourceError(
            f"Is {zip_files[0]} a class? It contains images, but an archive inside a source is not "
            "read. Extract it into a directory of the same name.",
            [manifest.files.suggest_exclusion(f"exclude {format_sample(zip_files)}", zip_files)],
        )


def _check_no_sidecar_labels(manifest: Manifest, _: DataParams) -> None:
    if manifest.label_provenance.files or manifest.label_provenance.uses_label_pattern:
        return
    sidecar_files = find_sidecar_label_files(manifest.files, manifest.omissions.unread_files)
    if sidecar_files:
        raise AmbiguousSourceError(
            f"Each image has a {get_suffix(sidecar_files[0])} file of the same name in "
            f"{_format_directories(sidecar_files)} ({format_sample(sidecar_files)}), and their "
            "contents look like labels. Sidecar label files are not supported: merge them into one "
            "table.",
            [manifest.files.suggest_exclusion("they contain no labels", sidecar_files)],
        )


# Class directories


def _check_no_nested_class_directories(manifest: Manifest, _: DataParams) -> None:
    """Raise if a class directory seems to contain the real classes, like data/ next to docs/."""
    class_directories, files = manifest.label_provenance.directories, manifest.files
    if not class_directories:
        return
    tree = DirectoryTree(files.images)
    class_names_by_parent = defaultdict(set)
    for directory in class_directories:
        class_names_by_parent[get_parent_directory(directory)].add(get_basename(directory))
    for directory in class_directories:
        parent = get_parent_directory(directory)
        nested_classes = _find_nested_classes(tree, directory, class_names_by_parent[parent])
        if nested_classes:
            siblings = [
                sibling
                for sibling in class_directories
                if get_parent_directory(sibling) == parent and sibling != directory
            ]
            sibling_images = files.list_images_in(*siblings)
            raise AmbiguousSourceError(
                f"Is {directory} a class like {siblings[0]}, or does it contain the classes "
                f"({format_sample(list(map(get_basename, nested_classes)))})?",
                [
                    files.suggest_exclusion(f"read only {directory}", sibling_images),
                    files.suggest_exclusion(
                        f"exclude {directory}", files.list_images_in(directory)
                    ),
                    PARENT_DIRECTORY_LABEL_FIX,
                    suggest_class_directories(parent, files.common_prefix),
                ],
            )


def _find_nested_classes(tree: DirectoryTree, directory: str, class_names: set[str]) -> list[str]:
    """Return the subdirectories of `directory` if they are more likely classes than it is.

    `class_names` holds the names of `directory` and its siblings.
    """
    children = tree.children[directory]
    if len(class_names) < 2 or not children:
        return []
    split_directories = [child for child in children if child in tree.splits]
    if split_directories:
        split_children = (tree.children[path] for path in split_directories)
        return next((paths for paths in split_children if len(paths) > 1), [])
    name = get_basename(directory)
    repeated_names = class_names.intersection(map(get_basename, children)) - {name}
    # Numeric names repeat by chance, as in 3/1/.
    repeats_siblings = len(repeated_names) > 1 and not name.isdecimal()
    parent_image_count = tree.image_counts[get_parent_directory(directory)]
    has_nearly_all_images = tree.image_counts[directory] > 0.95 * parent_image_count
    if len(children) > 1 and (repeats_siblings or has_nearly_all_images or is_generic_name(name)):
        return children
    return []


def _check_no_segmentation_masks(manifest: Manifest, _: DataParams) -> None:
    pairs = find_mask_pairs(manifest.files, {sample.file for sample in manifest.labeled_samples})
    if pairs:
        raise AmbiguousSourceError(
            f"{len(pairs):,} images look like segmentation masks of images with the same names, "
            f"such as {pairs[0].mask} of {pairs[0].image}. Set data.exclude, or rename them if "
            "they are not masks.",
            [manifest.files.suggest_exclusion("exclude the masks", (pair.mask for pair in pairs))],
        )


def _check_no_shared_subdirectories(manifest: Manifest, _: DataParams) -> None:
    """Raise if either directory level could be the class, as with photo/dog/ and sketch/dog/."""
    class_directories = manifest.label_provenance.directories
    if not class_directories:
        return
    tree = DirectoryTree(manifest.files.images)
    classes_by_name = defaultdict(set)  # by subdirectory name, the classes that contain one
    image_counts: Counter[str] = Counter()  # by subdirectory name
    for directory in class_directories:
        for subdirectory in _list_named_subdirectories(tree, directory):
            classes_by_name[get_basename(subdirectory)].add(get_basename(directory))
            image_counts[get_basename(subdirectory)] += tree.image_counts[subdirectory]
    class_names = sorted(set(map(get_basename, class_directories)))
    shared_names = [
        name
        for name, classes in classes_by_name.items()
        if len(classes) > max(1, len(class_names) / 2)
    ]
    shared_image_count = sum(image_counts[name] for name in shared_names)
    if len(shared_names) > 1 and 2 * shared_image_count > len(manifest.labeled_samples):
        first_directory, common_prefix = class_directories[0], manifest.files.common_prefix
        raise AmbiguousSourceError(
            f"The directories {format_sample(class_names)} each contain the same subdirectories "
            f"({format_sample(shared_names)}). Which level is the class? Set data.label_pattern.",
            [
                PARENT_DIRECTORY_LABEL_FIX,
                suggest_class_directories(first_directory, common_prefix),
                suggest_class_directories(get_parent_directory(first_directory), common_prefix),
            ],
        )


def _list_named_subdirectories(tree: DirectoryTree, directory: str) -> list[str]:
    """List the descendants of `directory`, except splits and generic names such as images/."""
    subdirectories = []
    for child in tree.children[directory]:
        if child not in tree.splits and not is_generic_name(get_basename(child)):
            subdirectories.append(child)
        subdirectories += _list_named_subdirectories(tree, child)
    return subdirectories


def _check_no_figure_directories(manifest: Manifest, params: DataParams) -> None:
    if params.task != "auto" or manifest.label_provenance.files:
        return
    files_by_label = defaultdict(list)
    for sample in manifest.labeled_samples:
        files_by_label[sample.label_values].append(sample.file)
    figure_files = find_figure_files(list(files_by_label.values()))
    if figure_files:
        directories = _format_directories(figure_files)
        raise AmbiguousSourceError(
            f"{directories} seems to contain figures rather than a class: it has only "
            f"{pluralize(len(figure_files), 'image')} ({format_sample(figure_files)}). If it is a "
            "class, set data.task=class.",
            [manifest.files.suggest_exclusion(f"exclude {directories}", figure_files)],
        )


def _check_table_matches_class_directories(manifest: Manifest, params: DataParams) -> None:
    """Raise if an auto-detected table, maybe stale or of metadata, overrides class directories."""
    provenance = manifest.label_provenance
    is_explicit = params.label_column != ("auto",) or params.table != ("auto",)
    if is_explicit or not provenance.columns or not manifest.files.images:
        return
    class_names = _find_candidate_class_names(manifest)
    conflict = _describe_label_conflict(manifest, class_names) if len(class_names) > 1 else None
    if conflict:
        table_defines_splits = any(split.file for split in manifest.split_provenance)
        disabled_param = "label_column" if table_defines_splits else "table"
        raise AmbiguousSourceError(
            f"Do the labels come from {provenance.files[0]}, or from the directories "
            f"({format_sample(sorted(class_names))})? {conflict}",
            [
                SuggestedFix(provenance.column_description, {"label_column": provenance.columns}),
                SuggestedFix("the directories", {disabled_param: "none"}),
            ],
        )


def _find_candidate_class_names(manifest: Manifest) -> set[str]:
    """Return the names of the table's image directories that could be class names."""
    table_samples = _list_table_samples(manifest)
    table_labels = {value for sample in table_samples for value in sample.label_values}
    return {
        name
        for name in set(map(_get_directory_name, table_samples))
        if name in table_labels or not (parse_split_name(name) or is_generic_name(name))
    }


def _describe_label_conflict(manifest: Manifest, class_names: set[str]) -> str | None:
    """Return how the table conflicts with the directories `class_names`, or None."""
    table_samples = _list_table_samples(manifest)
    if class_names != {value for sample in table_samples for value in sample.label_values}:
        return "They differ." if manifest.label_provenance.is_fallback_column else None
    conflicting_ids = [
        sample.id
        for sample in table_samples
        if (name := _get_directory_name(sample)) in class_names and sample.label != (name,)
    ]
    if conflicting_ids:
        return f"They differ on {format_sample(conflicting_ids)}."
    missing_count = sum(
        _get_directory_name(sample) in class_names for sample in manifest.unlabeled_samples
    )
    if missing_count > len(table_samples):
        return f"The table has no label for {missing_count:,} of their images."
    return None


def _list_table_samples(manifest: Manifest) -> list[Sample]:
    return [sample for sample in manifest.labeled_samples if sample.source_location]


def _get_directory_name(sample: Sample) -> str:
    return get_basename(get_directory(sample.id))


# Splits


def _check_source_split_coverage(manifest: Manifest, params: DataParams) -> None:
    """Raise if the source defines train, and images in no split would silently be added to it."""
    files, provenance = manifest.files, manifest.label_provenance
    unassigned_files = [sample.file for sample in manifest.labeled_samples if sample.split is None]
    has_train = any(sample.split == "train" for sample in manifest.labeled_samples)
    if not unassigned_files or not has_train or params.split_column is None:
        return
    if unassigned_files[0] in files.images:
        location = _format_directories(unassigned_files)
    else:
        location = format_sample(sorted(set(unassigned_files)))
    fixes = [files.suggest_exclusion(f"exclude {location}", unassigned_files)]
    if not any(split.file for split in manifest.split_provenance):
        fixes.append(UNASSIGNED_TO_TRAIN_FIX)
    elif provenance.columns:
        fixes.append(SuggestedFix(UNASSIGNED_TO_TRAIN_FIX.description, {"table": provenance.files}))
    raise AmbiguousSourceError(
        f"The source defines splits, but {pluralize(len(unassigned_files), 'image')} of {location} "
        "would be in no split. Move them into train, val or test.",
        fixes,
    )


def _check_no_unused_split_directories(manifest: Manifest, params: DataParams) -> None:
    """Raise if a directory such as final_test/ contains several classes, and so may be a split."""
    if params.split_column is None or params.label_pattern or params.table != ("auto",):
        return
    direct_counts: dict[str, Counter[Label]] = defaultdict(Counter)
    for sample in manifest.labeled_samples:
        if sample.split is None:
            direct_counts[get_directory(sample.id)][sample.label_values] += 1
    subtree_counts: dict[str, Counter[Label]] = defaultdict(Counter)
    for directory, label_counts in direct_counts.items():
        for ancestor in list_path_prefixes(directory):
            subtree_counts[ancestor] += label_counts
    for directory, label_counts in subtree_counts.items():
        split = parse_split_name(get_basename(directory))
        if (
            split in HELD_OUT_SPLITS
            and len(label_counts) > 1
            and label_counts.total() < len(manifest.labeled_samples)
        ):
            raise AmbiguousSourceError(
                f"Is {directory} a split? If so, rename it to {split}/.",
                [SuggestedFix("it is not a split", IGNORE_TABLE_SPLITS_FIX.overrides)],
            )


# Label values


def _check_no_structured_labels(manifest: Manifest, _: DataParams) -> None:
    """Raise on literals that `clean_labels` did not expand: boxes, scores or corrupt text."""
    if not manifest.label_provenance.files:
        return
    cells = {cell for sample in manifest.labeled_samples for cell in sample.label_values}
    literals = set(filter(has_literal_syntax, cells))
    if literals:
        invalid_samples = [
            sample
            for sample in manifest.labeled_samples
            if literals.intersection(sample.label_values)
        ]
        raise SteadfitError(
            "These labels are JSON or Python literals that are truncated, or contain more than "
            "names, such as bounding boxes or scores. To select one field, set "
            f"data.label_column=COLUMN.FIELD.{format_list(_format_rows(invalid_samples), 5)}"
        )


def _check_no_sentinel_labels(manifest: Manifest, params: DataParams) -> None:
    """Raise on a likely sentinel value, such as -1 among 0 and 1, or 99999 among ratings."""
    # Under `auto`, only the manifest can rule out that the labels are quantities.
    if params.task == "auto":
        is_categorical = manifest.has_categorical_labels
    else:
        is_categorical = get_label_reader_type(params.task).has_class_names
    if is_categorical or manifest.label_provenance.is_row_count:
        return
    samples = [sample for sample in manifest.labeled_samples if len(sample.label_values) == 1]
    sentinels = find_sentinel_values(Counter(sample.label_values[0] for sample in samples))
    sentinel_samples = [sample for sample in samples if sample.label_values[0] in sentinels]
    if not sentinel_samples:
        return
    if params.task == "auto":
        remedy = "set data.task=class"
    else:
        remedy = "shift or rescale the column, because one outlier dominates the loss"
    raise AmbiguousSourceError(
        f"{format_sample(sorted(sentinels))} is an outlier among the labels, like a sentinel for "
        "'unknown' or a typo. Correct these labels, or clear their cells. If they are correct, "
        f"{remedy}.{format_list(_format_rows(sentinel_samples))}",
        manifest.files.suggest_image_exclusions([sample.file for sample in sentinel_samples]),
    )


def check_has_labels(manifest: Manifest) -> None:
    """Raise if no sample is labeled. Only training and scoring need this check."""
    if manifest.labeled_samples:
        return
    files, other_files = manifest.files, manifest.files.other_files
    sample_ids = [sample.id for sample in manifest.samples]
    if manifest.label_provenance.files:
        raise SteadfitError(f"No image has a label yet in {manifest.label_provenance}.")
    fixes = list(LABEL_PATTERN_FIXES)
    if not any(sample.split == "train" for sample in manifest.samples):
        fixes.append(PARENT_DIRECTORY_LABEL_FIX)
    other_files_note = ""
    if other_files:
        fixes.append(files.suggest_exclusion("the images are only figures", files.images))
        other_files_note = f" No labels were read from {format_sample(other_files)}."
    raise AmbiguousSourceError(
        f"The images have no labels ({format_sample(sample_ids)}).{other_files_note} Put them in "
        "one directory per class, add a label table, label them with `steadfit review`, or set "
        "data.label_pattern if their file names contain the labels.",
        fixes,
        is_first_fix_likely=False,
    )


def check_no_cross_class_duplicates(scanned_samples: Sequence[tuple[Sample, ImageInfo]]) -> None:
    """Raise if over 5% of images are in several class directories. Fewer are labeling errors."""
    first_samples: dict[tuple[int, str | None], Sample] = {}
    conflicts = {}
    for sample, info in scanned_samples:
        first_sample = first_samples.setdefault((info.content_hash, sample.split), sample)
        if first_sample.label != sample.label:
            conflicts[info.content_hash] = f"{first_sample.id} and {sample.id}"
    if len(conflicts) > max(2, len(first_samples) / 20):
        raise AmbiguousSourceError(
            f"{len(conflicts):,} of {len(first_samples):,} images are in several class "
            "directories, which suggests a multilabel task. Set data.task."
            f"{format_list(list(conflicts.values()), 3)}",
            [
                SuggestedFix("as tags", {"task": "tags"}),
                SuggestedFix("as classes", {"task": "class"}),
            ],
        )


# Message formatting


def _format_directories(files: Iterable[str]) -> str:
    """List the directories of `files`, or their common ancestor if there are more than three."""
    directories = sorted({get_directory(file) or "./" for file in files})
    ancestor = posixpath.commonpath(directories)
    return f"{ancestor}/" if ancestor and len(directories) > 3 else format_sample(directories)


def _format_rows(samples: list[Sample]) -> list[str]:
    return [
        f"{sample.display_location} has {', '.join(sample.label_values)[:80]}" for sample in samples
    ]
