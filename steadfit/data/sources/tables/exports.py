"""Converting JSON to a table: a list of records, or a Label Studio, COCO or Vertex AI export."""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

from steadfit.data.labels.parsing import UNLABELED_MARKER
from steadfit.data.sources.tables.table import Table, build_table_from_records, get_json_field

_JsonRecord = dict[str, Any]
_VERTEX_SPLIT_KEY = "aiplatform.googleapis.com/ml_use"


def parse_json_table(file: str, content: Any) -> Table | None:
    """Convert the parsed JSON `content` to a table, or return None for an unknown structure."""
    if isinstance(content, dict) and content.keys() >= {"images", "annotations", "categories"}:
        return _parse_coco(file, content)
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        return None
    if content and all(map(_is_label_studio_task, content)):
        return _parse_label_studio(file, content)
    if content and all("imageGcsUri" in record for record in content):
        return _parse_vertex(file, content)
    return build_table_from_records(file, content)


def _is_label_studio_task(record: _JsonRecord) -> bool:
    has_annotations = "annotations" in record or "completions" in record
    return has_annotations and isinstance(record.get("data"), dict)


def _parse_label_studio(file: str, tasks: list[_JsonRecord]) -> Table:
    """Build one row per annotation and one column per control tag, as Label Studio's CSV has."""
    rows: list[_JsonRecord] = []
    control_names: dict[str, None] = {}
    for task in tasks:
        annotations = _select_annotations(task)
        for number, annotation in enumerate(annotations, 1):
            results = _group_results_by_control(annotation)
            control_names |= dict.fromkeys(results)
            rows.append(task["data"] | results | {"annotation_id": annotation.get("id", number)})
        if not annotations:
            rows.append(task["data"] | {"annotation_id": None})
    if not control_names:
        raise ValueError("none of its tasks has been annotated")
    table = build_table_from_records(file, rows)
    return replace(table, declared_label_columns=tuple(control_names))


def _select_annotations(task: _JsonRecord) -> list[_JsonRecord]:
    """Return the submitted annotations of `task`, or only its ground truth if it has one."""
    # Drafts and a model's predictions are stored under other keys, and are ignored.
    annotations = [
        annotation
        for annotation in task.get("annotations") or task.get("completions") or []
        if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]
    ground_truth = [annotation for annotation in annotations if annotation.get("ground_truth")]
    return ground_truth or annotations


def _group_results_by_control(annotation: _JsonRecord) -> dict[str, list[_JsonRecord]]:
    values_by_control = defaultdict(list)
    for result in annotation.get("result") or []:
        if "from_name" in result:  # a relation between two boxes has no from_name
            values_by_control[str(result["from_name"])].append(result["value"])
    return values_by_control


def _parse_coco(file: str, content: _JsonRecord) -> Table:
    """Build one row per annotation.

    Bounding boxes are not image-level labels, so they add a second label column, `bbox`. That
    makes the table ambiguous, and the user must select the labels.
    """
    category_names = {category["id"]: category["name"] for category in content["categories"]}
    annotations_by_image = defaultdict(list)
    for annotation in content["annotations"]:
        if annotation["category_id"] not in category_names:
            raise ValueError(f"it has no category with the id {annotation['category_id']}")
        annotations_by_image[annotation["image_id"]].append(annotation)
    has_boxes = any(
        _has_bounding_box(annotation, image)
        for image in content["images"]
        for annotation in annotations_by_image[image["id"]]
    )
    rows = []
    for image in content["images"]:
        metadata = {key: value for key, value in image.items() if key != "id" and "url" not in key}
        label_rows = _build_coco_rows(annotations_by_image[image["id"]], category_names, has_boxes)
        rows += [label_row | metadata for label_row in label_rows]
    label_columns = ("category", "bbox") if has_boxes else ("category",)
    return replace(build_table_from_records(file, rows), declared_label_columns=label_columns)


def _build_coco_rows(
    annotations: list[_JsonRecord], category_names: dict[Any, str], has_boxes: bool
) -> list[_JsonRecord]:
    if not annotations:
        return [{"category": "" if has_boxes else UNLABELED_MARKER}]
    rows = []
    for annotation in annotations:
        row = {"category": category_names[annotation["category_id"]]}
        if has_boxes:
            # Wrapped in an object, so that the four coordinates cannot be parsed as four tags.
            row["bbox"] = json.dumps({"box": annotation.get("bbox")})
        rows.append(row)
    return rows


def _has_bounding_box(annotation: _JsonRecord, image: _JsonRecord) -> bool:
    """Return whether `annotation` has a nonempty box other than the entire image."""
    image_box = [0, 0, image.get("width"), image.get("height")]
    box = annotation.get("bbox") or []
    return any(box) and box != image_box


def _parse_vertex(file: str, records: list[_JsonRecord]) -> Table:
    if not any(key.startswith("classificationAnnotation") for record in records for key in record):
        return build_table_from_records(file, records)
    rows = []
    for record in records:
        labels = record.get("classificationAnnotations") or record.get("classificationAnnotation")
        row = {
            "file": record["imageGcsUri"],
            "label": get_json_field(labels, "displayName") or UNLABELED_MARKER,
        }
        split = get_json_field(record.get("dataItemResourceLabels"), _VERTEX_SPLIT_KEY)
        rows.append(row | {"split": split} if split else row)
    return build_table_from_records(file, rows)
