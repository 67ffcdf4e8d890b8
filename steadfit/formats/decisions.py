"""The annotation log of `steadfit review`: one JSON line per event.

The log is append-only, and an undo is another event. Two logs therefore merge by set union.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict

from steadfit.runtime.errors import SteadfitError, summarize_error
from steadfit.runtime.migrations import (
    Migrations,
    add_format_version,
    apply_migrations,
    stored_as,
)

DECISIONS_PATH = Path("data/decisions/decisions.jsonl")
DECISION_MIGRATIONS: Migrations = ()

Label = tuple[str, ...]  # one class, one value, or any number of tags


class _LogRecord(BaseModel):
    """The base class of serialized records.

    An event's id is the hash of its JSON line, and undo events reference that id. Changing a
    field's stored key, position or default would change the ids, and so cancel every undo.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True)


class ImageAnnotation(_LogRecord):
    """A label for one image, which also applies to its exact duplicates."""

    image_key: Annotated[str, stored_as("image")]  # the content hash, in hexadecimal
    label: Label | None = None  # None drops the image
    # The source's labels for the image and its duplicates, at the time of the annotation.
    source_labels: Annotated[tuple[Label, ...], stored_as("was")] = ()
    # Whether the image was sampled at random, and shown without a suggested label.
    is_random_sample: Annotated[bool, stored_as("drawn")] = False
    split: str | None = None  # selects one duplicate, if the source has them in several splits


class AnnotationEvent(_LogRecord):
    """One user action: annotating images, adding or renaming a class or tag, or an undo."""

    sequence_number: Annotated[int, stored_as("number")]  # the previous maximum plus 1
    task: str
    annotations: Annotated[tuple[ImageAnnotation, ...], stored_as("marks")] = ()
    added_name: Annotated[str | None, stored_as("add")] = None  # a new class or tag
    rename: tuple[str, str] | None = None  # the old name and the new name
    undone_event_id: Annotated[str | None, stored_as("undo")] = None

    @cached_property
    def json_line(self) -> str:
        return self.model_dump_json(exclude_defaults=True, by_alias=True)

    @cached_property
    def id(self) -> str:
        """The first 16 hex digits of the SHA-256 of `json_line`."""
        return hashlib.sha256(self.json_line.encode()).hexdigest()[:16]


def serialize_events(events: Iterable[AnnotationEvent]) -> bytes:
    """Return the content of a log file: a version header, then `events` in canonical order."""
    lines = [
        json.dumps(add_format_version({}, DECISION_MIGRATIONS)),
        *(event.json_line for event in _sort_events(events)),
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def parse_events(content: bytes, source_path: Path) -> list[AnnotationEvent]:
    """Parse the `content` of a log file. Errors name `source_path`."""
    try:
        header, *lines = content.splitlines()
        apply_migrations(json.loads(header), DECISION_MIGRATIONS, source_path)
        return [AnnotationEvent.model_validate_json(line) for line in lines]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SteadfitError(
            f"{source_path} is corrupt ({summarize_error(error)}). Delete it, then run "
            "`steadfit review`, which restores every decision recorded on this machine."
        ) from error


@dataclass(frozen=True)
class ResolvedAnnotation:
    """The combined result of all annotations of one image."""

    source_labels: tuple[Label, ...]
    first_label: Label | None = None  # the first label assigned in review
    label: Label | None = None  # the most recent label
    is_random_sample: bool = False
    is_verified: bool = False  # the image was annotated when it already had a label
    dropped_splits: frozenset[str | None] = frozenset()  # the element None means all splits
    last_sequence_number: int = 0

    def apply_annotation(
        self, annotation: ImageAnnotation, sequence_number: int
    ) -> "ResolvedAnnotation":
        """Return the state after `annotation`, which belongs to the event `sequence_number`."""
        was_labeled = bool(self.source_labels) or (
            self.label is not None and self.last_sequence_number != sequence_number
        )
        state = replace(
            self, last_sequence_number=sequence_number, is_verified=self.is_verified or was_labeled
        )
        if annotation.label is None:
            return replace(state, dropped_splits=self.dropped_splits | {annotation.split})
        dropped_splits = self.dropped_splits - {None, annotation.split}
        state = replace(state, label=annotation.label, dropped_splits=dropped_splits)
        if self.first_label is None:
            return replace(
                state, first_label=annotation.label, is_random_sample=annotation.is_random_sample
            )
        return state


@dataclass
class Decisions:
    """The state that results from replaying one task's events."""

    resolved_annotations: dict[int, ResolvedAnnotation] = field(default_factory=dict)  # by key
    # An ordered set of the added names and the labels' values, by first use.
    label_values: dict[str, None] = field(default_factory=dict)
    renames: list[tuple[str, str]] = field(default_factory=list)
    events: list[AnnotationEvent] = field(default_factory=list)  # those that are in effect

    @classmethod
    def from_events(cls, events: Iterable[AnnotationEvent], task: str) -> "Decisions":
        """Replay the `events` of `task` in canonical order, skipping those that were undone."""
        task_events = [event for event in _sort_events(events) if event.task == task]
        undone_ids = {event.undone_event_id for event in task_events}
        decisions = cls()
        for event in task_events:
            if event.undone_event_id is None and event.id not in undone_ids:
                decisions.apply_event(event)
        return decisions

    def apply_event(self, event: AnnotationEvent) -> None:
        """Update the state in place with `event`, which must not be an undo."""
        self.events.append(event)
        names = [event.added_name] if event.added_name else []
        for annotation in event.annotations:
            image_key = int(annotation.image_key, 16)
            state = self.resolved_annotations.get(image_key)
            if state is None or state.source_labels != annotation.source_labels:
                state = ResolvedAnnotation(annotation.source_labels)
            state = state.apply_annotation(annotation, event.sequence_number)
            self.resolved_annotations[image_key] = state
            names += annotation.label or ()
        self.label_values |= dict.fromkeys(names)
        if event.rename:
            self._record_rename(*event.rename)

    def apply_renames(self, label: Label) -> Label:
        """Return the source label `label` with all renames applied, in order."""
        for old_name, new_name in self.renames:
            label = _rename_in_label(label, old_name, new_name)
        return label

    def _record_rename(self, old_name: str, new_name: str) -> None:
        def rename_label(label: Label | None) -> Label | None:
            return label and _rename_in_label(label, old_name, new_name)

        self.renames.append((old_name, new_name))
        self.label_values = dict.fromkeys(
            new_name if name == old_name else name for name in self.label_values
        )
        for image_key, state in self.resolved_annotations.items():
            self.resolved_annotations[image_key] = replace(
                state, first_label=rename_label(state.first_label), label=rename_label(state.label)
            )


def _sort_events(events: Iterable[AnnotationEvent]) -> list[AnnotationEvent]:
    return sorted(events, key=lambda event: (event.sequence_number, event.json_line))


def _rename_in_label(label: Label, old_name: str, new_name: str) -> Label:
    return tuple(sorted({new_name if name == old_name else name for name in label}))
