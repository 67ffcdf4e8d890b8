"""Writing annotations in the export formats of Label Studio and COCO."""

import json
import zlib


def make_label_studio_task(url, *result_values, **data):
    """Return a task in Label Studio's JSON format, with one annotation per result value.

    A value of None is a skipped annotation. `data` adds fields to the task's data.
    """
    annotations = [
        {
            "id": zlib.crc32(f"{url}{annotator_id}".encode()),
            "completed_by": annotator_id,
            "was_cancelled": value is None,
            "result": [{"from_name": "kind", "to_name": "image", "value": value}] if value else [],
        }
        for annotator_id, value in enumerate(result_values, 1)
    ]
    prediction = {"result": [{"from_name": "kind", "value": {"choices": ["predicted"]}}]}
    return {"data": {"image": url, **data}, "annotations": annotations, "predictions": [prediction]}


def make_upload_path(image):
    """Return the URL path under which Label Studio would serve `image` after an upload."""
    return f"/data/upload/3/{len(image) * 0x1234567:08x}-{image.rpartition('/')[2]}"


def write_label_studio_json(source, tasks):
    source.write_lines("project.json", json.dumps(tasks).replace("/", "\\/"))


def write_label_studio_json_min(source, tasks):
    write_label_studio_json(source, list(_flatten_label_studio_tasks(tasks)))


def write_label_studio_csv(source, tasks):
    records = list(_flatten_label_studio_tasks(tasks))
    header = sorted({key for record in records for key in record})
    value_rows = ([record.get(key) for key in header] for record in records)
    rows = (
        [json.dumps(value) if isinstance(value, dict | list) else value for value in values]
        for values in value_rows
    )
    source.write_csv("project.csv", header, *rows)


def write_coco_json(source, labels_by_image, **annotation_fields):
    """Write a COCO file with one annotation per label, each with the `annotation_fields`."""
    names = sorted({name for labels in labels_by_image.values() for name in labels})
    content = {
        "images": [
            {"id": image_id, "file_name": image, "width": 8, "height": 8}
            for image_id, image in enumerate(labels_by_image)
        ],
        "categories": [{"id": 10 + index, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {"image_id": image_id, "category_id": 10 + names.index(name), **annotation_fields}
            for image_id, labels in enumerate(labels_by_image.values())
            for name in labels
        ],
    }
    source.write_lines("annotations/all.json", json.dumps(content))


def _flatten_label_studio_tasks(tasks):
    """Yield one record per annotation, as in the JSON-MIN and CSV exports.

    A single choice becomes a string. An unannotated task yields a record without an annotator.
    """
    for task_id, task in enumerate(tasks):
        annotations = [
            annotation for annotation in task["annotations"] if not annotation["was_cancelled"]
        ]
        if not annotations:
            yield task["data"] | {"id": task_id, "annotator": None, "annotation_id": None}
        for annotation in annotations:
            record = task["data"] | {"id": task_id}
            for value in (result["value"] for result in annotation["result"]):
                choices = value.get("choices", [])
                record["kind"] = choices[0] if len(choices) == 1 else value if choices else [value]
            metadata = {
                "annotator": annotation["completed_by"],
                "annotation_id": annotation["id"],
                "created_at": f"2025-01-01T10:00:{task_id:02}Z",
                "lead_time": 1.5,
            }
            yield record | metadata
