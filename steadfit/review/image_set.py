"""The current label state of a source's images, and the validated edits that change it."""

import threading
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from steadfit.data.decisions import LabelState, SourceImage, resolve_label_state
from steadfit.data.labels import get_label_reader_type
from steadfit.data.labels.base import MAX_CLASS_COUNT, normalize_name, sort_class_names
from steadfit.data.labels.parsing import has_literal_syntax, is_unlabeled_marker
from steadfit.data.manifest import Label
from steadfit.data.scan import compute_hash64
from steadfit.data.split_names import HELD_OUT_SPLITS
from steadfit.formats.decisions import AnnotationEvent, Decisions, ImageAnnotation
from steadfit.review.store import DecisionStore
from steadfit.runtime.errors import SteadfitError

HOLDOUT_FRACTION = 0.25  # of the images that are labeled in review
_MAX_LABEL_NAME_LENGTH = 200


class EditConflictError(SteadfitError):
    """An edit is based on a state that another event has since changed."""


class LabelEdit(NamedTuple):
    """A new label for the image at `row`. A `label` of None drops the image."""

    row: int
    label: Sequence[str] | None
    is_random_sample: bool = False
    expected_event_number: int | None = None  # the `last_event_number` that the user saw


class ImageSet:
    """A source's images and their labels after all decisions, indexed by row.

    Thread-safe. Each edit replaces the list `label_states`, so a reference to it is a snapshot.
    """

    decisions: Decisions
    label_states: list[LabelState]
    version: int  # the number of stored events that `label_states` reflects

    def __init__(
        self,
        entries: list[SourceImage],
        task: str,
        class_order: Sequence[str],
        store: DecisionStore,
    ) -> None:
        self.entries, self.task, self.store = entries, task, store
        self.lock = threading.RLock()
        content_hashes = [entry.image_info.content_hash for entry in entries]
        # Uniform in [0, 1), and a function of each image's content only.
        self.random_values = [
            compute_hash64(b"review", content_hash.to_bytes(8)) / 2**64
            for content_hash in content_hashes
        ]
        self.rows_by_hash: dict[int, list[int]] = defaultdict(list)
        for row, content_hash in enumerate(content_hashes):
            self.rows_by_hash[content_hash].append(row)
        unique_rows = (rows[0] for rows in self.rows_by_hash.values())
        self.shuffled_unique_rows = sorted(unique_rows, key=self.random_values.__getitem__)
        source_names = {name for entry in entries for name in entry.sample.label_values}
        self._source_names = sort_class_names(source_names, class_order)
        self._replay_events()

    @property
    def label_names(self) -> list[str]:
        """The class or tag names. New names come last, so keyboard shortcuts stay stable."""
        if not get_label_reader_type(self.task).has_class_names:
            return []
        source_names = [self.decisions.apply_renames((name,))[0] for name in self._source_names]
        return list(dict.fromkeys([*source_names, *self.decisions.label_values]))

    def is_holdout(self, row: int) -> bool:
        """Return whether `row` is reserved for the estimate: no active sampling, no suggestion.

        The holdout is fixed in advance, because uncertainty sampling leaves only easy images.
        """
        return (
            self.random_values[row] < HOLDOUT_FRACTION
            or self.entries[row].sample.split in HELD_OUT_SPLITS
        )

    def list_unlabeled_rows(self) -> list[int]:
        """Return the unlabeled rows in shuffled order, one per set of exact duplicates."""
        label_states = self.label_states
        return [
            row
            for row in self.shuffled_unique_rows
            if label_states[row].label is None
            and not (label_states[row].is_dropped or self.entries[row].source_labels)
        ]

    def list_affected_rows(self, event: AnnotationEvent) -> list[int]:
        """Return the rows that `event` annotates, including their exact duplicates."""
        return [
            row
            for annotation in event.annotations
            for row in self.rows_by_hash.get(int(annotation.image_key, 16), [])
        ]

    def record_decisions(self, edits: Sequence[LabelEdit]) -> AnnotationEvent:
        """Record `edits` as one event. If any of them is invalid, raise and record nothing."""
        with self.lock:
            labels = _parse_labels([edit.label for edit in edits], self.task, self.label_names)
            annotations = tuple(map(self._create_annotation, edits, labels))
            return self._record_event(edits, annotations=annotations)

    def add_label_name(self, name: str) -> AnnotationEvent:
        """Add a class or tag that no image has yet."""
        with self.lock:
            name = _parse_label_name(name, self.task, self.label_names)
            if name in self.label_names:
                raise SteadfitError(f"The label name '{name}' already exists.")
            return self._record_event(added_name=name)

    def rename_label(self, old_name: str, new_name: str) -> AnnotationEvent:
        """Rename a class or tag. If `new_name` already exists, merge the two."""
        with self.lock:
            if old_name not in self.label_names:
                raise SteadfitError(f"Cannot rename '{old_name}': no such class or tag exists.")
            other_names = [name for name in self.label_names if name != old_name]
            new_name = _parse_label_name(new_name, self.task, other_names)
            return self._record_event(rename=(old_name, new_name))

    def undo_event(self, event_id: str) -> AnnotationEvent:
        """Record an undo of `event_id`, and return the event that was undone."""
        with self.lock:
            matches = (event for event in reversed(self.decisions.events) if event.id == event_id)
            undone_event = next(matches, None)
            if undone_event is None:
                raise EditConflictError("That edit has already been undone.")
            self._record_event(undone_event_id=event_id)
            return undone_event

    def sync_with_store(self) -> None:
        """Load the events of other processes, and update the DVC-tracked log file."""
        with self.lock:
            self.store.record_event()
            self._replay_if_stale()

    def _create_annotation(self, edit: LabelEdit, label: Label | None) -> ImageAnnotation:
        entry = self.entries[edit.row]
        is_random_sample = edit.is_random_sample and self.is_holdout(edit.row)
        return ImageAnnotation(
            image_key=f"{entry.image_info.content_hash:016x}",
            label=label,
            source_labels=entry.source_labels,
            is_random_sample=is_random_sample or entry.sample.split in HELD_OUT_SPLITS,
            split=entry.split_scope,
        )

    def _record_event(self, edits: Iterable[LabelEdit] = (), **fields: Any) -> AnnotationEvent:
        """Store and apply an event with `fields`, unless one of `edits` is stale."""

        def create_event(sequence_number: int) -> AnnotationEvent:
            self._replay_if_stale()
            for edit in edits:
                last_event_number = self.label_states[edit.row].last_event_number
                if edit.expected_event_number not in (None, last_event_number):
                    raise EditConflictError(
                        f"{self.entries[edit.row].sample.id} was edited in another tab or process. "
                        "Check its current label, then retry."
                    )
            return AnnotationEvent(sequence_number=sequence_number, task=self.task, **fields)

        event = self.store.record_event(create_event)
        assert event is not None
        if not event.annotations:
            self._replay_events()
            return event
        self.decisions.apply_event(event)
        label_states = list(self.label_states)
        for row in self.list_affected_rows(event):
            label_states[row] = resolve_label_state(self.entries[row], self.decisions)
        self.label_states, self.version = label_states, len(self.store.events)
        return event

    def _replay_if_stale(self) -> None:
        if len(self.store.events) != self.version:
            self._replay_events()

    def _replay_events(self) -> None:
        self.decisions = Decisions.from_events(self.store.events.values(), self.task)
        self.label_states = [resolve_label_state(entry, self.decisions) for entry in self.entries]
        self.version = len(self.store.events)


def _parse_labels(
    labels: Sequence[Sequence[str] | None], task: str, existing_names: Iterable[str]
) -> list[Label | None]:
    """Return `labels` in canonical spelling. Raise now for any that extract would reject later.

    A name outside `existing_names` becomes a new class or tag.
    """
    label_reader, names = get_label_reader_type(task), list(existing_names)
    # The values are the source locations that the reader quotes in its error messages.
    raw_labels = dict.fromkeys((tuple(label) for label in labels if label is not None), "A label")
    for label in raw_labels:
        if validation_error := label_reader.get_validation_error(label):
            raise SteadfitError(f"An image {validation_error}.")
    if not label_reader.has_class_names:
        canonical_labels = label_reader.canonicalize_labels(raw_labels)
    else:
        canonical_names = {}
        for name in dict.fromkeys(name for label in raw_labels for name in label):
            canonical_names[name] = _parse_label_name(name, task, names)
            if canonical_names[name] not in names:
                names.append(canonical_names[name])
        canonical_labels = {
            label: tuple(sorted({canonical_names[name] for name in label})) for label in raw_labels
        }
    return [None if label is None else canonical_labels[tuple(label)] for label in labels]


def _parse_label_name(name: str, task: str, existing_names: Collection[str]) -> str:
    """Return `name` stripped and NFC-normalized. Raise if it is not a valid class or tag name."""
    if not get_label_reader_type(task).has_class_names:
        raise SteadfitError(f"data.task is {task!r}, which has no class or tag names.")
    if name in existing_names:
        return name
    name = unicodedata.normalize("NFC", name).strip()
    if name not in existing_names and (error := _get_name_error(name, task, existing_names)):
        raise SteadfitError(f"Invalid label name {name[:_MAX_LABEL_NAME_LENGTH]!r}: {error}.")
    return name


def _get_name_error(name: str, task: str, existing_names: Collection[str]) -> str | None:
    if not name or len(name) > _MAX_LABEL_NAME_LENGTH:
        return f"it must have 1 to {_MAX_LABEL_NAME_LENGTH} characters"
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        return "it contains a line break, another control character or a surrogate"
    if is_unlabeled_marker(name):
        return "it is reserved for unlabeled images"
    if has_literal_syntax(name):
        return "it would be parsed as a list"
    if get_label_reader_type(task).allows_multiple_values and ";" in name:
        return "it contains ';', the tag separator"
    if len(existing_names) >= MAX_CLASS_COUNT:
        return f"the limit of {MAX_CLASS_COUNT:,} names is reached"
    normalized_name = normalize_name(name)
    collisions = [other for other in existing_names if normalize_name(other) == normalized_name]
    if collisions:
        return f"it differs from '{collisions[0]}' only in case or formatting"
    return None
