"""Builds the JSON responses of the review API."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from steadfit.data.labels import get_label_reader_type
from steadfit.formats.decisions import AnnotationEvent
from steadfit.review.background import BackgroundWorker
from steadfit.review.probe import ProbeSnapshot
from steadfit.review.session import ReviewSession
from steadfit.runtime.errors import SteadfitError, pluralize
from steadfit.tasks import get_task_type

PAGE_SIZE = 120  # images

JsonObject = dict[str, Any]


class BrowseQuery(BaseModel):
    """The filters, sort order and page offset of the Browse tab."""

    status: Literal["all", "labeled", "unlabeled", "mispredicted", "edited", "dropped"] = "all"
    label_name: str | None = None  # a class or tag that the label must contain
    predicted_class: str | None = None
    split: Literal["train", "val", "test"] | None = None
    similar_to: int | None = Field(None, ge=0)  # sort by similarity to this row
    offset: int = Field(0, ge=0)


def is_suggestion_hidden(session: ReviewSession, row: int) -> bool:
    """Return whether `row` is an unlabeled holdout image, whose label a suggestion would bias."""
    return session.image_set.label_states[row].label is None and session.image_set.is_holdout(row)


def build_image_view(session: ReviewSession, row: int) -> JsonObject:
    """Return the id, size, label state and suggestion of the image at `row`."""
    entry, state = session.image_set.entries[row], session.image_set.label_states[row]
    superseded_view = None
    if annotation := state.superseded_annotation:
        superseded_view = {"label": None if annotation.dropped_splits else annotation.label}
    return {
        "image": row,
        "id": entry.sample.id,
        "width": entry.image_info.width,
        "height": entry.image_info.height,
        "label": state.label,
        "original_label": state.original_label,
        "is_dropped": state.is_dropped,
        "split": _get_split(session, row),
        "last_event_number": state.last_event_number,
        "is_suggestion_hidden": is_suggestion_hidden(session, row),
        "suggestion": _build_suggestion_view(session, row),
        "superseded_annotation": superseded_view,
    }


def build_state_view(session: ReviewSession, worker: BackgroundWorker) -> JsonObject:
    """Return the state that the page polls: counts, progress, the estimate and warnings."""
    image_set, features = session.image_set, session.features
    label_counts = Counter(state.label for state in image_set.label_states if not state.is_dropped)
    name_counts: Counter[str] = Counter()
    for label, count in label_counts.items():
        name_counts.update(dict.fromkeys(label or (), count))
    estimate, probe = worker.estimate, session.probe
    stand_in_name = (
        probe.metadata.architecture.name if probe and not probe.is_pipeline_model else None
    )
    history = worker.history.estimates if estimate else []
    events = image_set.decisions.events
    return {
        "project": session.root.name,
        "task": build_task_view(image_set.task),
        "label_names": [
            {"name": name, "count": name_counts[name]} for name in image_set.label_names
        ],
        "image_count": len(image_set.entries),
        "labeled_count": label_counts.total() - label_counts[None],
        "unlabeled_count": label_counts[None],
        "issue_count": len(session.list_issues()),
        "extraction_progress": None if features.is_complete else features.ready_count,
        "model_version": worker.model_version,
        "is_fitting": worker.fitted_label_version != image_set.version,
        "estimate": estimate and estimate._asdict(),
        "stand_in_backbone": stand_in_name,
        "estimate_history": [point._asdict() for point in history],
        "last_event": build_event_view(events[-1]) if events else None,
        "notes": [*session.notes, *filter(None, [session.probe_error, worker.error_message])],
    }


def build_task_view(task_name: str) -> JsonObject:
    """Return what the page needs to know about a task: its input, nouns and metric."""
    task_type, reader_type = get_task_type(task_name), get_label_reader_type(task_name)
    return {
        "input_kind": _get_input_kind(task_name),
        "has_label_names": reader_type.has_class_names,
        "has_confusion_matrix": _has_confusion_matrix(task_name),
        "noun": task_type.singular_noun,
        "label_names_title": task_type.plural_noun.capitalize(),
        "metric_title": task_type.primary_metric_title,
        "per_image_metric_title": task_type.metric.title,
        "is_metric_ratio": task_type.metric.is_ratio,
    }


def build_event_view(event: AnnotationEvent) -> JsonObject:
    """Return the id of `event` and a description, such as "dropping 2 images"."""
    if event.added_name:
        description = f"adding {event.added_name}"
    elif event.rename:
        description = "renaming {} to {}".format(*event.rename)
    else:
        labels = {annotation.label for annotation in event.annotations}
        count = len(event.annotations)
        description = pluralize(count, "decision")
        if labels == {None}:
            description = f"dropping {pluralize(count, 'image')}"
        elif len(labels) == 1:
            label = ", ".join(event.annotations[0].label or ()) or "no tags"
            description = f"labeling {pluralize(count, 'image')} {label}"
    return {"id": event.id, "description": description}


def build_browse_view(session: ReviewSession, query: BrowseQuery) -> JsonObject:
    """Return one page of the images that match `query`, and the total number of matches."""
    label_states = session.image_set.label_states
    rows = list(filter(_get_status_predicate(session, query.status), range(len(label_states))))
    if query.label_name is not None:
        rows = [row for row in rows if query.label_name in (label_states[row].label or ())]
    if query.split:
        rows = [row for row in rows if _get_split(session, row) == query.split]
    if query.predicted_class is not None:
        predicted_classes = _get_predicted_classes(session.probe)
        rows = [row for row in rows if predicted_classes.get(row) == query.predicted_class]
    if query.similar_to is not None:
        similarity_index = session.similarity_index
        if similarity_index is None or not similarity_index.ready_mask[query.similar_to]:
            image_id = session.image_set.entries[query.similar_to].sample.id
            raise SteadfitError(f"The features of {image_id} are still being computed.")
        rows = similarity_index.sort_by_similarity(query.similar_to, rows)
    page_rows = rows[query.offset : query.offset + PAGE_SIZE]
    images = [build_image_view(session, row) for row in page_rows]
    return {"total_count": len(rows), "images": images}


def build_confusion_view(session: ReviewSession) -> list[JsonObject]:
    """Return the nonzero cells of the out-of-sample confusion matrix, largest first."""
    label_states = session.image_set.label_states
    cell_counts = Counter(
        (label_states[row].label, predicted_class)
        for row, predicted_class in _get_predicted_classes(session.probe).items()
        if label_states[row].is_labeled
    )
    return [
        {"actual": label[0], "predicted": predicted_class, "count": count}
        for (label, predicted_class), count in cell_counts.most_common()
        if label
    ]


def _get_input_kind(task_name: str) -> Literal["single_choice", "multiple_choice", "numeric"]:
    reader_type = get_label_reader_type(task_name)
    if not reader_type.has_class_names:
        return "numeric"
    return "multiple_choice" if reader_type.allows_multiple_values else "single_choice"


def _has_confusion_matrix(task_name: str) -> bool:
    return _get_input_kind(task_name) == "single_choice"


def _build_suggestion_view(session: ReviewSession, row: int) -> JsonObject | None:
    probe = session.probe
    if probe is None or is_suggestion_hidden(session, row):
        return None
    prediction = probe.predict_row(row)
    if prediction is None:
        return None
    label = probe.suggest_label(row) or ()
    if prediction.value is None and not set(label) <= set(session.image_set.label_names):
        # The name was changed after the fit. Accepting the suggestion would recreate the old one.
        return None
    return {"label": label, "confidence": prediction.confidence}


def _get_split(session: ReviewSession, row: int) -> str | None:
    """Return the split that the probe assigned to `row`, or else the source's split."""
    probe = session.probe
    assigned_split = probe.split_by_row.get(row) if probe else None
    return assigned_split or session.image_set.entries[row].sample.split


def _get_status_predicate(session: ReviewSession, status: str) -> Callable[[int], bool]:
    states = session.image_set.label_states
    if status == "mispredicted":
        return _find_mispredicted_rows(session.probe).__contains__
    predicates: dict[str, Callable[[int], bool]] = {
        "all": lambda row: not states[row].is_dropped,
        "labeled": lambda row: states[row].is_labeled,
        "unlabeled": lambda row: states[row].label is None and not states[row].is_dropped,
        "edited": lambda row: states[row].last_event_number > 0,
        "dropped": lambda row: states[row].is_dropped,
    }
    return predicates[status]


def _find_mispredicted_rows(probe: ProbeSnapshot | None) -> set[int]:
    if probe is None:
        return set()
    return {
        row
        for split, result in probe.results.out_of_sample.items()
        for row in probe.rows_by_split[split][~result.prediction_arrays.is_correct].tolist()
    }


def _get_predicted_classes(probe: ProbeSnapshot | None) -> dict[int, str]:
    """Return the out-of-sample predicted class of each labeled image, by row."""
    if probe is None or not _has_confusion_matrix(probe.metadata.task):
        return {}
    classes = np.array(probe.metadata.classes, object)
    predicted_classes: dict[int, str] = {}
    for split, result in probe.results.out_of_sample.items():
        rows = probe.rows_by_split[split].tolist()
        predicted_classes.update(
            zip(rows, classes[result.prediction_arrays.predicted], strict=True)
        )
    return predicted_classes
