"""Normalize a manifest's labels, groups and splits, independently of the source format."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from steadfit.core.params import DataParams
from steadfit.data.labels import get_label_reader_type
from steadfit.data.labels.multilabel import VECTOR_SEPARATOR_PATTERN
from steadfit.data.labels.parsing import (
    TaxonomyPath,
    is_unlabeled_marker,
    parse_boolean,
    parse_label_items,
)
from steadfit.data.manifest import Label, Manifest, Sample
from steadfit.data.scan import ImageInfo
from steadfit.data.source_files import normalize_unicode
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.runtime.errors import SteadfitError, format_sample


def clean_labels(manifest: Manifest, params: DataParams) -> Manifest:
    """Normalize Unicode, expand list cells, mark unlabeled samples, and apply data.class_names."""
    manifest = _normalize_manifest_unicode(manifest)
    if params.task == "auto" and not manifest.label_provenance.has_indicator_columns:
        # An empty cell, unlike `[]`, does not indicate a multilabel task.
        manifest = _replace_labels(manifest, {(): None})
    if manifest.label_provenance.files:
        manifest = _expand_list_cells(manifest, params.task)
    manifest = _mark_unlabeled_samples(manifest, params.task)
    if params.class_names:
        manifest = _apply_class_names_param(manifest, params)
    return manifest


def resolve_groups_and_splits(manifest: Manifest, params: DataParams) -> Manifest:
    """Apply a data.group pattern, and clear a sole split. Call this once labels are final."""
    if params.group and any(sample.group is None for sample in manifest.labeled_samples):
        manifest = apply_group_pattern(manifest, params.group)
    splits = {sample.split for sample in manifest.labeled_samples}
    if len(splits) != 1 or None in splits:
        return manifest
    # If all labeled samples have the same split, that split's name carries no information.
    samples = (
        sample._replace(split=None) if sample.split in splits else sample
        for sample in manifest.samples
    )
    return replace(manifest, samples=tuple(samples))


def apply_class_names(
    manifest: Manifest, names_by_code: dict[str, str], mapping_name: str, task: str
) -> Manifest:
    """Replace label codes with names. The order of `names_by_code` becomes the class order.

    `mapping_name` identifies the mapping in error messages, such as "data.class_names".
    """
    label_codes = {label: _parse_codes(label, names_by_code) for label in _collect_labels(manifest)}
    used_codes = {code for codes in label_codes.values() for code in codes}
    unknown_codes = sorted(used_codes - names_by_code.keys())
    if unknown_codes:
        raise SteadfitError(
            f"{mapping_name} has no entry for {format_sample(unknown_codes)}. It names only the "
            f"labels {format_sample(list(names_by_code))}."
        )
    replacements = {
        label: tuple(dict.fromkeys(names_by_code[code] for code in codes))
        for label, codes in label_codes.items()
    }
    manifest = _mark_unlabeled_samples(_replace_labels(manifest, replacements), task)
    is_single_label = all(len(label) == 1 for label in _collect_labels(manifest))
    return replace(
        manifest, class_order=tuple(names_by_code.values()), has_categorical_labels=is_single_label
    )


def map_codes_to_names(names: Collection[str]) -> dict[str, str]:
    """Key each of `names` by its index: "0", "1", and so on."""
    return {str(code): name for code, name in enumerate(names)}


def merge_duplicate_labels(
    scanned_samples: list[tuple[Sample, ImageInfo]], manifest: Manifest, task: str
) -> list[tuple[Sample, ImageInfo]]:
    """Merge exact duplicates in several directories into one sample with all their labels.

    Do nothing if `task` allows one value per image, or the labels of `manifest` are from tables.
    """
    if manifest.label_provenance.files or not get_label_reader_type(task).allows_multiple_values:
        return scanned_samples
    duplicate_sets = defaultdict(list)
    for sample, info in scanned_samples:
        duplicate_sets[info.content_hash, sample.split].append((sample, info))
    merged_samples = []
    for duplicates in duplicate_sets.values():
        tags = tuple(sorted({tag for sample, _ in duplicates for tag in sample.label_values}))
        if len(tags) > 1:
            first_sample, info = duplicates[0]
            merged_samples.append((first_sample._replace(label=tags), info))
        else:
            merged_samples += duplicates
    return merged_samples


def _collect_labels(manifest: Manifest) -> set[Label]:
    return {sample.label_values for sample in manifest.labeled_samples}


def _replace_labels(manifest: Manifest, replacements: Mapping[Label, Label | None]) -> Manifest:
    replacements = {old: new for old, new in replacements.items() if old != new}
    if not replacements:
        return manifest
    samples = (
        sample._replace(label=replacements[sample.label])
        if sample.label in replacements
        else sample
        for sample in manifest.samples
    )
    return replace(manifest, samples=tuple(samples))


def _normalize_manifest_unicode(manifest: Manifest) -> Manifest:
    samples = []
    for sample in manifest.samples:
        if not (sample.id.isascii() and (sample.group or "").isascii()):
            group = sample.group and normalize_unicode(sample.group)
            sample = sample._replace(id=normalize_unicode(sample.id), group=group)
        samples.append(sample)
    replacements = {
        label: tuple(map(normalize_unicode, label)) for label in _collect_labels(manifest)
    }
    return _replace_labels(replace(manifest, samples=tuple(samples)), replacements)


def _expand_list_cells(manifest: Manifest, task: str) -> Manifest:
    """Expand a cell such as `["oak", "elm"]` or `[1, 0, 1]` into two label values."""
    labels = _collect_labels(manifest)
    cell_items = {cell: parse_label_items(cell) for label in labels for cell in label}
    item_names = _shorten_taxonomy_paths({item for items in cell_items.values() for item in items})
    cell_values = {cell: [item_names[item] for item in items] for cell, items in cell_items.items()}
    has_class_names = get_label_reader_type(task).has_class_names
    if has_class_names and not manifest.label_provenance.has_indicator_columns:
        cell_values |= _decode_multi_hot_cells(cell_values, task)
    replacements = {
        label: tuple(dict.fromkeys(value for cell in label for value in cell_values[cell]))
        for label in labels
    }
    return _replace_labels(manifest, replacements)


def _shorten_taxonomy_paths(paths: set[TaxonomyPath]) -> dict[TaxonomyPath, str]:
    """Name each path by its leaf if that is unique, or else by the full path."""
    leaf_counts = Counter(path[-1] for path in paths)
    return {path: path[-1] if leaf_counts[path[-1]] == 1 else "/".join(path) for path in paths}


def _decode_multi_hot_cells(cell_values: dict[str, list[str]], task: str) -> dict[str, list[str]]:
    """Map each cell to the indices of its ones, if all cells are 0/1 vectors of one length."""
    vectors = {}
    for cell, values in cell_values.items():
        if values and not is_unlabeled_marker(cell):
            vectors[cell] = values if len(values) > 1 else _split_vector_cell(values[0], task)
    lengths = {len(vector) for vector in vectors.values()}
    if len(lengths) != 1 or lengths == {1}:
        return {}
    elements = (element for vector in vectors.values() for element in vector)
    if not all(re.fullmatch(r"[01](\.0*)?|True|False", element) for element in elements):
        return {}
    return {
        cell: [str(index) for index, element in enumerate(vector) if parse_boolean(element)]
        for cell, vector in vectors.items()
    }


def _split_vector_cell(cell: str, task: str) -> list[str]:
    """Split a cell such as `0 1 1 0` into its elements, if `task` may read it as a vector."""
    if task != "auto":
        return get_label_reader_type(task).split_vector_cell(cell)
    # A number with a decimal comma, such as `0,1`, is not a vector.
    return [cell] if re.fullmatch(r"\d,\d", cell) else VECTOR_SEPARATOR_PATTERN.split(cell)


def _mark_unlabeled_samples(manifest: Manifest, task: str) -> Manifest:
    """Set `label` to None where it is only a marker such as `unsorted`, or is missing."""
    # Under `auto`, empty labels are kept as evidence for `detect_non_default_task`.
    keeps_empty_label = task == "auto" or get_label_reader_type(task).allows_empty_label
    replacements: dict[Label, Label | None] = {}
    for label in _collect_labels(manifest):
        values = tuple(value for value in label if not is_unlabeled_marker(value))
        replacements[label] = values if values or (keeps_empty_label and not label) else None
    manifest = _replace_labels(manifest, replacements)

    # A val or test split in which no image has a tag is unlabeled, like a competition's test set.
    labeled_splits = {sample.split for sample in manifest.labeled_samples if sample.label}
    unlabeled_splits = set(HELD_OUT_SPLITS) - labeled_splits
    samples = (
        sample._replace(label=None) if sample.split in unlabeled_splits else sample
        for sample in manifest.samples
    )
    return replace(manifest, samples=tuple(samples))


def _apply_class_names_param(manifest: Manifest, params: DataParams) -> Manifest:
    if not get_label_reader_type(params.task).has_class_names:
        params.validate_unused_params({"class_names": f"data.task is {params.task}"}, "data.")
    names = params.class_names
    names_by_code = names if isinstance(names, dict) else map_codes_to_names(names)
    return apply_class_names(manifest, names_by_code, "data.class_names", params.task)


def _parse_codes(label: Label, known_codes: Collection[str]) -> list[str]:
    """Split `label` into codes, reading a spreadsheet's `1.0` and a directory's `01` as `1`."""
    codes = []
    for cell in label:
        tokens = re.findall(r"[^;|,\s]+", cell)
        is_code_list = all(token in known_codes or token[-1].isdecimal() for token in tokens)
        if cell in known_codes or not is_code_list:
            tokens = [cell]
        for token in tokens:
            integer_match = re.fullmatch(r"0*(\d+)(\.0)?", token)
            codes.append(integer_match[1] if integer_match and token not in known_codes else token)
    return codes


def apply_group_pattern(manifest: Manifest, group_pattern: str) -> Manifest:
    """Set each missing `group` from the match of `group_pattern` in the sample's id."""
    try:
        pattern = re.compile(group_pattern)
    except re.error as error:
        raise SteadfitError(
            f"data.group is '{group_pattern}', which is neither a table column nor a valid regular "
            f"expression: {error}."
        ) from error
    samples = []
    for sample in manifest.samples:
        match = pattern.search(sample.id) if sample.group is None else None
        if match:
            sample = sample._replace(group=(match[1] if pattern.groups else match[0]) or None)
        samples.append(sample)
    unmatched_ids = [
        sample.id for sample in samples if sample.label is not None and not sample.group
    ]
    if unmatched_ids:
        raise SteadfitError(
            f"data.group is '{group_pattern}', which is not a table column, and as a regular "
            f"expression does not match {len(unmatched_ids):,} images "
            f"({format_sample(unmatched_ids)})."
        )
    return replace(manifest, samples=tuple(samples))
