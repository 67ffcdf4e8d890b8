"""Apply the decisions from `steadfit review` to a manifest, matching images by content hash."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from steadfit.core.params import DataParams
from steadfit.data.decoding import ImageDecoder
from steadfit.data.labels import get_label_reader_type
from steadfit.data.labels.cleaning import merge_duplicate_labels, resolve_groups_and_splits
from steadfit.data.manifest import Label, Manifest, Sample
from steadfit.data.scan import ImageInfo, scan_images
from steadfit.data.validation.trainability import validate_for_training, validate_labels
from steadfit.formats.decisions import Decisions, ResolvedAnnotation
from steadfit.runtime.errors import format_sample, pluralize


class SourceImage(NamedTuple):
    """An image before any decision is applied, with its label in canonical form."""

    sample: Sample
    image_info: ImageInfo
    source_labels: tuple[Label, ...]  # the labels of all its exact duplicates
    split_scope: str | None  # its split, if its exact duplicates span several splits


class LabelState(NamedTuple):
    """An image's label and status after all decisions are applied."""

    label: Label | None
    original_label: Label | None  # the first label that it had
    is_train_only: bool = False  # selected for labeling, not sampled at random
    is_dropped: bool = False
    is_checked: bool = False  # reviewed while it already had a label
    # The annotation that no longer applies, because the source's label changed after it.
    superseded_annotation: ResolvedAnnotation | None = None
    last_event_number: int = 0  # of the last event that annotated the image; 0 if none did

    @property
    def is_labeled(self) -> bool:
        return self.label is not None and not self.is_dropped


@dataclass(frozen=True)
class AnnotatedManifest:
    """A manifest with decisions applied. Dropped images stay in it, so that they get a split."""

    manifest: Manifest
    label_states: dict[str, LabelState]  # by sample id, for annotated images only
    notes: tuple[str, ...] = ()

    def get_label_state(self, sample: Sample) -> LabelState:
        return self.label_states.get(sample.id) or LabelState(sample.label, sample.label)


def apply_decisions(
    manifest: Manifest, decisions: Decisions, params: DataParams, decoder: ImageDecoder
) -> AnnotatedManifest:
    """Relabel the samples of `manifest` by `decisions`, and validate the result for training."""
    if not decisions.events:
        return AnnotatedManifest(manifest, {})
    images, skip_reasons = scan_source_images(manifest, params, decoder)
    image_states = [(image, resolve_label_state(image, decisions)) for image in images]
    unreadable_samples = [sample for sample in manifest.samples if sample.id in skip_reasons]
    annotated = apply_label_states(manifest, image_states, decisions, params, unreadable_samples)
    active_samples = tuple(
        sample
        for sample in annotated.manifest.samples
        if not annotated.get_label_state(sample).is_dropped
    )
    validate_for_training(replace(annotated.manifest, samples=active_samples), params)
    return replace(annotated, notes=_summarize_decisions(image_states, decisions))


def apply_label_states(
    manifest: Manifest,
    image_states: Sequence[tuple[SourceImage, LabelState]],
    decisions: Decisions,
    params: DataParams,
    unreadable_samples: Sequence[Sample] = (),
) -> AnnotatedManifest:
    """Replace the samples of `manifest` with `image_states`, followed by `unreadable_samples`."""
    samples = [
        image.sample._replace(label=state.label)
        for image, state in image_states
        if state.label is not None or not state.is_dropped
    ]
    samples += unreadable_samples
    label_states = {
        image.sample.id: state for image, state in image_states if state.last_event_number
    }

    class_order = [decisions.apply_renames((name,))[0] for name in manifest.class_order]
    labels = (sample.label_values for sample in samples)
    manifest = replace(
        manifest,
        samples=tuple(samples),
        class_order=get_label_reader_type(params.task).extend_class_order(class_order, labels),
        has_categorical_labels=True,
        label_provenance=replace(manifest.label_provenance, uses_decisions=bool(label_states)),
    )
    return AnnotatedManifest(resolve_groups_and_splits(manifest, params), label_states)


def scan_source_images(
    manifest: Manifest, params: DataParams, decoder: ImageDecoder
) -> tuple[list[SourceImage], dict[str, str]]:
    """Return every readable image, labeled or not, and each unreadable one's error by id."""
    reader_type = get_label_reader_type(params.task)
    scanned_samples, skip_reasons = scan_images(list(manifest.samples), decoder)
    scanned_samples = merge_duplicate_labels(scanned_samples, manifest, params.task)
    labeled_samples = [sample for sample, _ in scanned_samples if sample.label is not None]
    label_locations = validate_labels(reader_type, labeled_samples)
    canonical_labels = reader_type.canonicalize_labels(label_locations, manifest.class_order)
    # A source split without labels, such as a competition's test set, is not used for evaluation.
    labeled_splits = {sample.split for sample in manifest.labeled_samples}

    samples = []
    labels_by_hash: dict[int, set[Label]] = defaultdict(set)
    splits_by_hash: dict[int, set[str]] = defaultdict(set)
    for sample, info in scanned_samples:
        split = sample.split if sample.split in labeled_splits else None
        label = None if sample.label is None else canonical_labels[sample.label]
        samples.append(sample._replace(label=label, split=split))
        splits_by_hash[info.content_hash].add(split or "train")
        if label is not None:
            labels_by_hash[info.content_hash].add(label)

    images = []
    for sample, (_, info) in zip(samples, scanned_samples, strict=True):
        spans_splits = len(splits_by_hash[info.content_hash]) > 1
        split_scope = (sample.split or "train") if spans_splits else None
        source_labels = tuple(sorted(labels_by_hash[info.content_hash]))
        images.append(SourceImage(sample, info, source_labels, split_scope))
    return images, skip_reasons


def resolve_label_state(image: SourceImage, decisions: Decisions) -> LabelState:
    """Combine the source's label for `image` with its annotation in `decisions`.

    A source label that changed after the annotation, and conflicts with it, takes precedence.
    """
    source_label = image.sample.label
    if source_label is not None:
        source_label = decisions.apply_renames(source_label)
    annotation = decisions.resolved_annotations.get(image.image_info.content_hash)
    if annotation is None:
        return LabelState(source_label, source_label)
    is_dropped = not annotation.dropped_splits.isdisjoint((None, image.split_scope))
    has_changed = source_label is not None and image.source_labels != annotation.source_labels
    if has_changed and (is_dropped or annotation.label not in (None, source_label)):
        return LabelState(
            source_label,
            source_label,
            superseded_annotation=annotation,
            last_event_number=annotation.last_sequence_number,
        )

    is_first_labeled_in_review = not annotation.source_labels and annotation.first_label is not None
    if is_first_labeled_in_review:
        original_label = annotation.first_label
    elif annotation.source_labels and (source_label is None or has_changed):
        original_label = decisions.apply_renames(annotation.source_labels[0])
    else:
        original_label = source_label
    return LabelState(
        label=source_label if annotation.label is None else annotation.label,
        original_label=original_label,
        is_train_only=is_first_labeled_in_review and not annotation.is_random_sample,
        is_dropped=is_dropped,
        is_checked=annotation.is_verified,
        last_event_number=annotation.last_sequence_number,
    )


def _summarize_decisions(
    image_states: Sequence[tuple[SourceImage, LabelState]], decisions: Decisions
) -> tuple[str, ...]:
    """Return notes on the applied, superseded and unmatched decisions, and on renames."""
    counts = dict.fromkeys(("labeled", "relabeled", "confirmed", "dropped"), 0)
    superseded_ids = []
    for image, state in image_states:
        if state.superseded_annotation:
            superseded_ids.append(image.sample.id)
        elif state.is_dropped:
            counts["dropped"] += 1
        elif state.last_event_number and image.sample.label is None:
            counts["labeled"] += 1
        elif state.last_event_number:
            counts["confirmed" if state.label == state.original_label else "relabeled"] += 1

    details = ", ".join(f"{count:,} {effect}" for effect, count in counts.items() if count)
    notes = [f"Applied {pluralize(sum(counts.values()), 'decision')}: {details or 'none matches'}."]
    notes += [f"Renamed '{old_name}' to '{new_name}'." for old_name, new_name in decisions.renames]
    if superseded_ids:
        notes.append(
            f"For {pluralize(len(superseded_ids), 'image')} ({format_sample(superseded_ids)}), the "
            "source's label changed after your decision, and takes precedence. `steadfit review` "
            "shows both."
        )
    source_hashes = {image.image_info.content_hash for image, _ in image_states}
    missing_hashes = decisions.resolved_annotations.keys() - source_hashes
    if missing_hashes:
        notes.append(
            f"This source has no image for {pluralize(len(missing_hashes), 'other decision')}."
        )
    return tuple(notes)
