"""Exports of annotation tools, and table cells that contain lists or objects."""

import io
import json
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from tests.support.exports import (
    make_label_studio_task,
    make_upload_path,
    write_coco_json,
    write_label_studio_csv,
    write_label_studio_json,
    write_label_studio_json_min,
)
from tests.support.sources import (
    get_split_ids,
    join_tags,
    make_alternating_labels,
    make_alternating_tags,
    make_noise_image,
)


@pytest.fixture(
    params=[write_label_studio_json, write_label_studio_json_min, write_label_studio_csv]
)
def export_tasks(request, source):
    """Return a function that writes tasks in one of Label Studio's export formats."""
    return lambda tasks: request.param(source, list(tasks))


def make_uploaded_task(image, *result_values, **data):
    return make_label_studio_task(make_upload_path(image), *result_values, **data)


def write_shard(path, image_count, features=None, **columns):
    """Write a Parquet file with embedded images, `columns`, and Hugging Face `features`."""

    def make_image_cell(index):
        buffer = io.BytesIO()
        Image.fromarray(make_noise_image(f"{path.name}{index}")[..., 0]).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    table = pa.table({"image": list(map(make_image_cell, range(image_count))), **columns})
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    parquet.write_table(table.replace_schema_metadata(metadata), path)


def test_label_studio_classes_leave_unannotated_images_unlabeled(source, export_tasks):
    *images, skipped_image, unannotated_image = source.write_images("img/{}.png", 14)
    labels = make_alternating_labels(images)
    tasks = [make_uploaded_task(image, {"choices": [label]}) for image, label in labels.items()]
    export_tasks(
        [make_uploaded_task(skipped_image, None), *tasks, make_uploaded_task(unannotated_image)]
    )
    dataset = source.run_extract()
    assert (dataset.label_by_id, dataset.result.unlabeled_count) == (labels, 2)


def test_label_studio_multiple_choices_become_tags(source, export_tasks):
    *images, untagged_image, unannotated_image = source.write_images("img/{}.png", 22)
    tags_by_image = make_alternating_tags(images)
    tasks = [make_uploaded_task(image, {"choices": tags}) for image, tags in tags_by_image.items()]
    export_tasks(
        [*tasks, make_uploaded_task(untagged_image, {}), make_uploaded_task(unannotated_image)]
    )
    [dataset] = source.assert_extract_fails("look like tags").values()
    assert dataset.label_by_id == join_tags(tags_by_image) | {untagged_image: ""}
    assert dataset.result.unlabeled_count == 1


@pytest.mark.parametrize("result_key", ["number", "rating"])
def test_label_studio_numbers_become_regression_targets(source, export_tasks, result_key):
    targets = {image: index % 5 for index, image in enumerate(source.write_images("im{}.png", 12))}
    export_tasks(make_uploaded_task(image, {result_key: value}) for image, value in targets.items())
    expected = {image: str(value) for image, value in targets.items()}
    assert source.run_extract(task="number").label_by_id == expected


def test_taxonomy_uses_leaf_names_unless_they_collide(source, export_tasks):
    paths_by_label = {
        "oak": ["tree", "oak"],
        "tree/other": ["tree", "other"],
        "herb/other": ["herb", "other"],
    }
    labels = dict(zip(source.write_images("im{}.png", 12), [*paths_by_label] * 4, strict=True))
    export_tasks(
        make_uploaded_task(image, {"taxonomy": [paths_by_label[label]]})
        for image, label in labels.items()
    )
    assert source.run_extract().label_by_id == labels


@pytest.mark.parametrize("task", ["auto", "tags"])
def test_conflicting_annotations_are_not_merged(source, export_tasks, task):
    conflicting_image, *images = source.write_images("im{}.png", 13)
    labels = make_alternating_labels(images)
    tasks = [
        make_uploaded_task(image, {"choices": [label]}, {"choices": [label]})
        for image, label in labels.items()
    ]
    tasks.append(make_uploaded_task(conflicting_image, {"choices": ["oak"]}, {"choices": ["elm"]}))
    export_tasks(tasks)
    message = "(?s)disagree on 1 image.*im0.png has"
    [dataset] = source.assert_extract_fails(message, task=task).values()
    assert dataset.label_by_id == labels


def test_ground_truth_overrides_other_annotations(source):
    labels = make_alternating_labels(source.write_images("im{}.png", 12))
    tasks = [
        make_label_studio_task(image, {"choices": ["ash"]}, {"choices": [label]})
        for image, label in labels.items()
    ]
    for task in tasks:
        task["annotations"][1]["ground_truth"] = True
    write_label_studio_json(source, tasks)
    assert source.run_extract().label_by_id == labels


def test_label_field_in_task_data_is_not_used_as_annotation(source, export_tasks):
    labels = make_alternating_labels(source.write_images("im{}.png", 12))
    export_tasks(
        make_uploaded_task(image, {"choices": [label]}, label="ab"[index % 3 == 0])
        for index, (image, label) in enumerate(labels.items())
    )
    # Only the full JSON export separates annotations from task data.
    is_full_json = "annotations" in next(source.root.glob("project.*")).read_text()
    if is_full_json:
        dataset = source.run_extract()
    else:
        dataset = source.assert_extract_fails("Which column")["-S data.label_column=kind"]
    assert dataset.label_by_id == labels


def test_label_studio_boxes_require_explicit_label_column(source, export_tasks):
    box = {"x": 1, "y": 2, "width": 30, "height": 40}
    labels = make_alternating_labels(source.write_images("im{}.png", 12))
    export_tasks(
        make_uploaded_task(image, box | {"rectanglelabels": [label]})
        for image, label in labels.items()
    )
    source.assert_extract_fails("COLUMN.FIELD|Which column")
    assert source.run_extract(label_column="kind.rectanglelabels").label_by_id == labels


@pytest.mark.parametrize(
    "make_url",
    [
        lambda image: f"/data/local-files/?d=home/{quote(image)}",
        lambda image: f"http://localhost:8080/data/local-files/?d={quote(image, safe='')}",
        lambda image: f"s3://bucket/{quote(image)}",
        lambda image: make_upload_path(image.replace(" ", "_").replace("(", "").replace(")", "")),
    ],
)
def test_urls_resolve_to_original_files(source, make_url):
    labels = make_alternating_labels(source.write_images("3/été ({}).png", 8))
    rows = ((make_url(image), label) for image, label in labels.items())
    source.write_csv("t.csv", ["image", "label"], *rows)
    assert source.run_extract().label_by_id == labels


@pytest.mark.parametrize("annotation_fields", [{}, {"bbox": []}, {"bbox": [0, 0, 8, 8]}])
def test_coco_provides_image_level_labels(source, annotation_fields):
    *images, unannotated_image = source.write_images("{}.png", 21)
    labels = make_alternating_labels(images)
    label_lists = {image: [label] for image, label in labels.items()}
    write_coco_json(source, label_lists | {unannotated_image: []}, **annotation_fields)
    assert source.run_extract().label_by_id == labels
    tags_by_image = make_alternating_tags(images)
    write_coco_json(source, tags_by_image | {unannotated_image: []}, **annotation_fields)
    assert source.run_extract(task="tags").label_by_id == join_tags(tags_by_image)


def test_coco_boxes_suggest_tags_or_counts(source):
    *images, empty_image = source.write_images("{}.png", 21)
    tags_by_image = make_alternating_tags(images) | {empty_image: []}
    write_coco_json(source, tags_by_image, bbox=[1, 1, 3, 3])
    tag_dataset, count_dataset = source.assert_extract_fails("Which column").values()
    assert tag_dataset.label_by_id == join_tags(tags_by_image)
    expected_counts = {image: str(len(tags)) for image, tags in tags_by_image.items()}
    assert count_dataset.label_by_id == expected_counts


def test_vertex_jsonl_provides_labels_and_splits(source):
    *images, unannotated_image = source.write_images("img/{}.png", 21)
    tags_by_image = make_alternating_tags(images)
    records = [
        {
            "imageGcsUri": f"gs://bucket/{image}",
            "classificationAnnotations": [{"displayName": tag, "other": {"a": 1}} for tag in tags],
            "dataItemResourceLabels": {
                "aiplatform.googleapis.com/ml_use": "test" if image in images[15:] else "training"
            },
        }
        for image, tags in tags_by_image.items()
    ]
    records.append({"imageGcsUri": f"gs://b/{unannotated_image}"})
    source.write_lines("data.jsonl", *map(json.dumps, records))
    dataset = source.run_extract(task="tags")
    assert dataset.label_by_id == join_tags(tags_by_image)
    assert get_split_ids(dataset, "test") == set(images[15:])


def test_vertex_csv_supports_variable_tag_count(source):
    images = source.write_images("img/{}.png", 20)
    splits = ["TRAINING"] * 10 + ["UNASSIGNED"] * 5 + ["TEST"] * 5
    tags_by_image = make_alternating_tags(images)
    rows = (
        [split, f"gs://b/{image}", *tags_by_image[image]]
        for split, image in zip(splits, images, strict=True)
    )
    source.write_csv("t.csv", *rows)
    dataset = next(iter(source.assert_extract_fails("Which column").values()))
    assert dataset.label_by_id == join_tags(tags_by_image)
    assert get_split_ids(dataset, "test") == set(images[15:])


def test_numbered_label_columns_are_suggested_as_tags(source):
    tags_by_image = make_alternating_tags(source.write_images("{}.png", 20))
    rows = ([image, *tags] for image, tags in tags_by_image.items())
    source.write_csv("t.csv", ["file", "label", "label2", "label3"], *rows)
    dataset = next(iter(source.assert_extract_fails("Which column").values()))
    assert dataset.label_by_id == join_tags(tags_by_image)


def test_multiple_regression_columns_are_rejected(source):
    images = source.write_images("im{}.png", 12)
    source.write_label_table("t.csv", "file,x,y", images, "{image},{n}.5,{n}")
    source.assert_extract_fails("takes one column", label_column=["x", "y"], task="number")


@pytest.mark.parametrize(
    "format_tags",
    [
        json.dumps,
        repr,
        lambda tags: repr(tuple(tags)),
        lambda tags: repr(set(tags)),
        lambda tags: str(np.array(tags)),
        lambda tags: f"[{', '.join(tags)}]",
        lambda tags: json.dumps({"labels": tags}),
    ],
)
def test_list_cell_is_parsed_as_tags(source, format_tags):
    tags_by_image = make_alternating_tags(source.write_images("{}.png", 20))
    rows = ((image, format_tags(tags)) for image, tags in tags_by_image.items())
    source.write_csv("t.csv", ["file", "label"], *rows)
    [dataset] = source.assert_extract_fails("look like tags").values()
    assert dataset.label_by_id == join_tags(tags_by_image)


@pytest.mark.parametrize(
    "format_vector",
    [
        str,
        lambda vector: str(np.array(vector, float)),
        lambda vector: str(list(map(bool, vector))),
        lambda vector: " ".join(map(str, vector)),
        lambda vector: "".join(map(str, vector)),
    ],
)
def test_multi_hot_cell_is_parsed_as_tags(source, format_vector):
    tags_by_image = make_alternating_tags(source.write_images("im{}.png", 20))
    tag_names = ["elm", "oak", "red ash"]
    rows = (
        [image, format_vector([int(name in tags) for name in tag_names])]
        for image, tags in tags_by_image.items()
    )
    source.write_csv("t.csv", ["file", "label"], *rows)
    source.assert_extract_fails("look like tags")
    dataset = source.run_extract(task="tags", class_names=tag_names)
    assert dataset.label_by_id == join_tags(tags_by_image)


@pytest.mark.parametrize("task", ["auto", "class", "tags"])
@pytest.mark.parametrize(
    "cell_template",
    [
        '{{"name": "{}", "score": 0.5}}',
        '["{}"',
        'c("{}", "ash")',
        "[0.25, 0.{code}]",
        "tensor([{code}, 1])",
        "({}, ash)",
        "'{}', 'ash'",
    ],
)
def test_structured_cell_other_than_name_list_is_rejected(source, cell_template, task):
    labels = make_alternating_labels(source.write_images("im{}.png", 12))
    rows = (
        (image, cell_template.format(label, code=ord(label[0]))) for image, label in labels.items()
    )
    source.write_csv("t.csv", ["file", "label"], *rows)
    assert not source.assert_extract_fails("(?s)JSON or Python.*t.csv, line 2", task=task)


def test_tags_from_several_rows_are_merged(source):
    tags_by_image = make_alternating_tags(source.write_images("{}.png", 20))
    rows = [
        (image, ";".join(chunk))
        for image, tags in tags_by_image.items()
        for chunk in (tags[:2], tags[2:])
        if chunk
    ]
    source.write_csv("t.csv", ["file", "tags"], *rows)
    dataset = source.run_extract(task="tags")
    assert dataset.classes == ("elm", "oak", "red ash")
    assert dataset.label_by_id == join_tags(tags_by_image)


@pytest.mark.parametrize("file_name", ["t.jsonl", "t.json", "t.parquet", "t.csv"])
def test_label_column_selects_nested_field(source, file_name):
    labels = make_alternating_labels(source.write_images("im{}.png", 12))
    records = [
        {"file": image, "meta": {"by": "me", "tree": {"name": label}}}
        for image, label in labels.items()
    ]
    frame, path = pd.DataFrame(records), source.root / file_name
    if "json" in file_name:
        frame.to_json(path, orient="records", lines=file_name == "t.jsonl")
    else:
        (frame.to_csv if file_name == "t.csv" else frame.to_parquet)(path)
    assert source.run_extract(label_column="meta.tree.name").label_by_id == labels


@pytest.mark.parametrize("index_name", ["file", None])
def test_parquet_index_is_read_as_column(source, index_name):
    labels = make_alternating_labels(source.write_images("im{}.png", 12))
    pd.DataFrame({"label": labels}).rename_axis(index_name).to_parquet(source.root / "t.parquet")
    assert source.run_extract().label_by_id == labels


def test_long_integer_ids_in_jsonl_are_not_rounded(source):
    labels = make_alternating_labels(source.write_images("123456789012345678901{}.png", 10))
    records = [{"id": int(image[:-4]), "label": label} for image, label in labels.items()]
    source.write_lines("t.jsonl", *map(json.dumps, records))
    assert source.run_extract().label_by_id == labels


def test_truncated_export_is_reported(source):
    tasks = [
        make_label_studio_task(image, {"choices": ["a"]})
        for image in source.write_class_images("CLASS/{}.png")
    ]
    source.write_lines("project.json", json.dumps(tasks)[:-40])
    source.assert_extract_fails("project.json cannot be read as a table")


def test_shards_support_nested_features(source):
    class_label = {"_type": "ClassLabel", "names": ["oak", "elm"]}
    integer = {"_type": "Value", "dtype": "int64"}
    features = {
        "label": class_label,
        "objects": {"box": [[integer]], "feature": [class_label]},
        "masks": [{}],
    }
    write_shard(
        source.root / "train.parquet",
        12,
        features,
        label=[0, 1] * 6,
        objects=[{"box": [[1, 2]], "feature": [1]}, {"box": [], "feature": [0, 1]}] * 6,
        masks=[[{"bytes": b"\xff"}]] * 12,
    )
    assert source.run_extract().label_by_id["train.parquet/0"] == "oak"
    tags_by_id = source.run_extract(label_column="objects.feature", task="tags").label_by_id
    assert (tags_by_id["train.parquet/0"], tags_by_id["train.parquet/1"]) == ("elm", "oak;elm")


@pytest.mark.parametrize("extra_stem", ["challenge-00000-of-00001", "extra"])
def test_shards_of_unknown_split_are_not_added_to_train(source, extra_stem):
    for stem in ("train-00000-of-00001", "test-00000-of-00001", extra_stem):
        write_shard(source.root / f"{stem}.parquet", 8, label=[0, 1] * 4)
    [dataset] = source.assert_extract_fails(f"8 images of {extra_stem}.parquet").values()
    assert (len(dataset.label_by_id), len(get_split_ids(dataset, "test"))) == (16, 8)
